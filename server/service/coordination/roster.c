#include "server/service/coordination/roster.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/log_limit.h"
#include "common/base/system.h"
#include "server/base/cluster.h"

enum { MAX_TASKS = 1 << 16 };  // far more than any job has

typedef struct listed_task {
  pd_hash_entry entry;
  pd_task_state state;
  pd_status *failure;  // NULL unless it has failed
  uint64_t incarnation;
  int64_t last_heartbeat;
  int index;
  char job[];
} listed_task;

void pd_roster_init(pd_roster *roster) {
  *roster = (pd_roster){.mutex = PTHREAD_MUTEX_INITIALIZER};
}

void pd_roster_destroy(pd_roster *roster) {
  for (pd_hash_entry *next, *entry = pd_hash_table_drain(&roster->tasks); entry; entry = next) {
    next = entry->next;
    listed_task *task = PD_CONTAINER_OF(entry, listed_task, entry);
    pd_status_release(task->failure);
    pd_free(task);
  }
  pthread_mutex_destroy(&roster->mutex);
}

void pd_roster_configure(pd_roster *roster, int64_t heartbeat_timeout, bool allows_restarts) {
  pthread_mutex_lock(&roster->mutex);
  roster->heartbeat_timeout = heartbeat_timeout;
  roster->allows_restarts = allows_restarts;
  pthread_mutex_unlock(&roster->mutex);
}

// ---- With the mutex held ----

static uint64_t hash_of(const Tensorflow__CoordinatedTask *name) {
  return pd_hash(pd_bytes_of(name->job_name), (uint64_t)name->task_id);
}

static listed_task *find_locked(pd_roster *roster, const Tensorflow__CoordinatedTask *name) {
  PD_HASH_EACH_MATCH (entry, &roster->tasks, hash_of(name)) {
    listed_task *task = PD_CONTAINER_OF(entry, listed_task, entry);
    if (task->index == name->task_id && strcmp(task->job, name->job_name) == 0) return task;
  }
  return NULL;
}

static void set_state(listed_task *task, pd_task_state state) {
  pd_status_release(task->failure);
  task->failure = NULL;
  task->state = state;
}

static void connect_task(listed_task *task, uint64_t incarnation, int64_t now) {
  set_state(task, PD_TASK_CONNECTED);
  task->incarnation = incarnation;
  task->last_heartbeat = now;
}

static pd_status *add_locked(pd_roster *roster, const Tensorflow__CoordinatedTask *name, uint64_t incarnation,
                             int64_t now) {
  pd_bytes job = pd_bytes_of(name->job_name);
  PD_TRY(pd_job_name_check(job));
  if (roster->tasks.count == MAX_TASKS) {
    return pd_error(PD_RESOURCE_EXHAUSTED, "the coordination service has %d tasks, which is the limit",
                    MAX_TASKS);
  }
  listed_task *task = pd_calloc(1, sizeof *task + job.size + 1);
  if (!task) return pd_out_of_memory();
  pd_copy(task->job, job.data, job.size);
  task->index = name->task_id;
  connect_task(task, incarnation, now);
  pd_hash_table_insert(&roster->tasks, &task->entry, hash_of(name));
  return NULL;
}

// Consumes `failure`.
static void fail_task(listed_task *task, pd_status *failure) {
  static pd_log_limit limit;
  pd_log_limited(&limit, PD_LOG_WARNING, "coordination service: /job:%s/task:%d has failed: %s", task->job,
                 task->index, pd_status_message(failure));
  set_state(task, PD_TASK_FAILED);
  task->failure = failure;
}

// For a call that finds its task failed, or known under another incarnation.
static pd_status *refuse(listed_task *task) {
  if (!task->failure) fail_task(task, pd_error(PD_ABORTED, "it has restarted"));
  return pd_error(PD_ABORTED, "/job:%s/task:%d has failed, and must be reset before it registers again: %s",
                  task->job, task->index, pd_status_message(task->failure));
}

// TensorFlow's leader refuses a task that restarts before its heartbeats are missed, and does so for ever.
// Here that counts as any other restart.
static bool may_register(const pd_roster *roster, const listed_task *task, uint64_t incarnation) {
  if (task->state == PD_TASK_DISCONNECTED) return true;
  if (task->state == PD_TASK_CONNECTED) return roster->allows_restarts || task->incarnation == incarnation;
  return roster->allows_restarts && pd_status_code(task->failure) == PD_UNAVAILABLE;
}

static pd_status *register_again(const pd_roster *roster, listed_task *task, uint64_t incarnation,
                                 int64_t now) {
  if (!may_register(roster, task, incarnation)) return refuse(task);
  connect_task(task, incarnation, now);
  return NULL;
}

static pd_status *take_heartbeat(PD_UNUSED const pd_roster *roster, listed_task *task, uint64_t incarnation,
                                 int64_t now) {
  if (task->failure) return refuse(task);
  if (task->incarnation != incarnation) {
    // It may be a late one of the process that has been replaced, so the present one does not fail.
    return pd_error(PD_ABORTED, "/job:%s/task:%d has registered with another incarnation", task->job,
                    task->index);
  }
  task->last_heartbeat = now;
  return NULL;
}

// ---- The interface ----

typedef pd_status *update_fn(const pd_roster *roster, listed_task *task, uint64_t incarnation, int64_t now);

// Lists a new task as connected, or calls `update` on a listed one, with the mutex held.
static pd_status *add_or_update(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                uint64_t incarnation, int64_t now, update_fn *update) {
  pthread_mutex_lock(&roster->mutex);
  listed_task *task = find_locked(roster, name);
  pd_status *status =
      task ? update(roster, task, incarnation, now) : add_locked(roster, name, incarnation, now);
  pthread_mutex_unlock(&roster->mutex);
  return status;
}

pd_status *pd_roster_register(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                              uint64_t incarnation, int64_t now) {
  return add_or_update(roster, name, incarnation, now, register_again);
}

pd_status *pd_roster_note_heartbeat(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                    uint64_t incarnation, int64_t now) {
  return add_or_update(roster, name, incarnation, now, take_heartbeat);
}

void pd_roster_disconnect(pd_roster *roster, const Tensorflow__CoordinatedTask *name) {
  pthread_mutex_lock(&roster->mutex);
  listed_task *task = find_locked(roster, name);
  if (task) set_state(task, PD_TASK_DISCONNECTED);
  pthread_mutex_unlock(&roster->mutex);
}

pd_status *pd_roster_fail(pd_roster *roster, const Tensorflow__CoordinatedTask *name, pd_status *failure) {
  pthread_mutex_lock(&roster->mutex);
  listed_task *task = find_locked(roster, name);
  bool is_connected = task && task->state == PD_TASK_CONNECTED;
  if (is_connected) fail_task(task, failure);
  pthread_mutex_unlock(&roster->mutex);
  if (is_connected) return NULL;
  pd_status_release(failure);
  return pd_error(PD_FAILED_PRECONDITION, "/job:%s/task:%d is not connected, or has failed already",
                  name->job_name, name->task_id);
}

pd_task_state pd_roster_state_of(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                 pd_status **out_failure) {
  pthread_mutex_lock(&roster->mutex);
  const listed_task *task = find_locked(roster, name);
  pd_task_state state = task ? task->state : PD_TASK_DISCONNECTED;
  *out_failure = task ? pd_status_retain(task->failure) : NULL;
  pthread_mutex_unlock(&roster->mutex);
  return state;
}

void pd_roster_expire(pd_roster *roster, int64_t now) {
  pthread_mutex_lock(&roster->mutex);
  for (pd_hash_entry *entry = NULL; (entry = pd_hash_table_next(&roster->tasks, entry));) {
    listed_task *task = PD_CONTAINER_OF(entry, listed_task, entry);
    if (task->state != PD_TASK_CONNECTED || now - task->last_heartbeat <= roster->heartbeat_timeout) continue;
    fail_task(task, pd_error(PD_UNAVAILABLE,
                             "heartbeat timeout: /job:%s/replica:0/task:%d has sent none for %" PRId64 " ms",
                             task->job, task->index, roster->heartbeat_timeout / PD_MILLISECOND));
  }
  pthread_mutex_unlock(&roster->mutex);
}
