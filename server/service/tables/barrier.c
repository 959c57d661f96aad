#include "server/service/tables/barrier.h"

#include "common/base/alloc.h"
#include "common/base/system.h"

#define COMPANION_PERIOD (10 * PD_SECOND)
enum { MIN_UNMERGED_COMPANIONS = 1024, MAX_COMPANIONS = 1 << 16 };

void pd_barrier_init(pd_barrier *barrier, pd_pool *pool) {
  *barrier = (pd_barrier){.pool = pool, .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&barrier->changed);
}

void pd_barrier_destroy(pd_barrier *barrier) {
  pd_free(barrier->companions.applied.ranges);
  pd_free(barrier->older_companions.applied.ranges);
  pthread_cond_destroy(&barrier->changed);
  pthread_mutex_destroy(&barrier->mutex);
}

// ---- Companions ----

// Without memory the push is only not tied to its other tables, which is better than failing it now.
static void note_companions(pd_barrier *barrier, pd_bytes ranges) {
  int64_t now = pd_now();
  pthread_mutex_lock(&barrier->mutex);
  pd_companion_list *list = &barrier->companions;
  if (now - list->first_at > COMPANION_PERIOD || list->merged_count > MAX_COMPANIONS) {
    pd_free(barrier->older_companions.applied.ranges);
    barrier->older_companions = *list;
    *list = (pd_companion_list){.first_at = now};
  }
  list->last_at = now;
  pd_status_release(pd_applied_add(&list->applied, ranges));
  if (list->applied.count > 2 * list->merged_count + MIN_UNMERGED_COMPANIONS) {
    pd_applied_merge(&list->applied);
    list->merged_count = list->applied.count;
  }
  pthread_mutex_unlock(&barrier->mutex);
}

pd_status *pd_barrier_list_companions(pd_barrier *barrier, int64_t since, pd_applied_list *list) {
  const pd_companion_list *periods[] = {&barrier->companions, &barrier->older_companions};
  pd_status *status = NULL;
  pthread_mutex_lock(&barrier->mutex);
  for (size_t i = 0; i < PD_COUNT_OF(periods) && !status; i++) {
    if (periods[i]->last_at >= since) status = pd_applied_add(list, pd_applied_bytes(&periods[i]->applied));
  }
  pthread_mutex_unlock(&barrier->mutex);
  return status;
}

// ---- Calls ----

static bool is_admitted_locked(const pd_barrier *barrier, const pd_table_request *request) {
  for (size_t i = 0; barrier->admitted && i < request->shard_count; i++) {
    const pd_table_entry *entry = request->shards[i].entry;
    if (pd_applied_has(barrier->admitted, entry->table_id, entry->sender, entry->number)) return true;
  }
  return false;
}

// A change counts itself and then looks at the flag, and a save sets the flag and then reads the counts. So
// one of them sees the other.
bool pd_barrier_enter(pd_barrier *barrier, pd_barrier_pass *pass, const pd_table_request *request,
                      void (*again)(pd_task *task)) {
  pass->request = request;
  pass->counted_in = &barrier->banks[pd_this_bank()].count;
  atomic_fetch_add(pass->counted_in, 1);
  if (PD_LIKELY(!barrier->is_closed)) return true;
  pthread_mutex_lock(&barrier->mutex);
  bool passes = !barrier->is_closed || is_admitted_locked(barrier, request);
  if (!passes) {
    atomic_fetch_sub(pass->counted_in, 1);
    pass->counted_in = NULL;
    pass->task.run = again;
    pd_list_append(&barrier->held_changes, &pass->task.link);
    pthread_cond_broadcast(&barrier->changed);
  }
  pthread_mutex_unlock(&barrier->mutex);
  return passes;
}

void pd_barrier_leave(pd_barrier *barrier, pd_barrier_pass *pass, bool was_applied) {
  if (!pass->counted_in) return;
  const pd_assembly *companions = &pass->request->feeds[PD_FEED_COMPANIONS];
  if (companions->size && was_applied)
    note_companions(barrier, (pd_bytes){companions->data, companions->size});
  atomic_fetch_sub(pass->counted_in, 1);
  pass->counted_in = NULL;
  if (PD_LIKELY(!barrier->is_closed)) return;
  pthread_mutex_lock(&barrier->mutex);
  pthread_cond_broadcast(&barrier->changed);
  pthread_mutex_unlock(&barrier->mutex);
}

bool pd_barrier_holds_run(pd_barrier *barrier, pd_task *task, void (*run)(pd_task *task)) {
  if (PD_LIKELY(!barrier->is_closed)) return false;
  pthread_mutex_lock(&barrier->mutex);
  bool is_held = barrier->is_closed && barrier->holds_runs;
  if (is_held) {
    task->run = run;
    pd_list_append(&barrier->held_runs, &task->link);
  }
  pthread_mutex_unlock(&barrier->mutex);
  return is_held;
}

// ---- Closing and opening ----

static void release_locked(pd_barrier *barrier, pd_list *held, pd_task *task) {
  pd_list_remove(held, &task->link);
  pd_pool_submit(barrier->pool, task, task->run);
}

static void release_all_locked(pd_barrier *barrier, pd_list *held) {
  while (held->first) release_locked(barrier, held, PD_CONTAINER_OF(held->first, pd_task, link));
}

static void open_locked(pd_barrier *barrier) {
  barrier->is_closed = false;
  barrier->admitted = NULL;
  release_all_locked(barrier, &barrier->held_changes);
  release_all_locked(barrier, &barrier->held_runs);
  pthread_cond_broadcast(&barrier->changed);
}

static void *open_at_deadline(void *context) {
  pd_barrier *barrier = context;
  pthread_mutex_lock(&barrier->mutex);
  for (int64_t left; barrier->is_closed && (left = barrier->deadline - pd_now()) > 0;)
    pd_condition_wait_for(&barrier->changed, &barrier->mutex, left);
  open_locked(barrier);
  pthread_mutex_unlock(&barrier->mutex);
  return NULL;
}

pd_status *pd_barrier_close(pd_barrier *barrier, int64_t duration, bool holds_runs) {
  pthread_mutex_lock(&barrier->mutex);
  pd_status *status = pd_thread_start(&barrier->timer, "pd-barrier", open_at_deadline, barrier);
  barrier->has_timer = !status;
  barrier->deadline = pd_now() + duration;
  barrier->holds_runs = holds_runs;
  barrier->is_closed = !status;
  pthread_mutex_unlock(&barrier->mutex);
  return status;
}

void pd_barrier_admit(pd_barrier *barrier, const pd_applied_list *applied) {
  pthread_mutex_lock(&barrier->mutex);
  if (barrier->is_closed) barrier->admitted = applied;
  PD_LIST_EACH (link, &barrier->held_changes) {
    pd_barrier_pass *pass = PD_CONTAINER_OF(link, pd_barrier_pass, task.link);
    if (is_admitted_locked(barrier, pass->request))
      release_locked(barrier, &barrier->held_changes, &pass->task);
  }
  pthread_mutex_unlock(&barrier->mutex);
}

static bool has_changes_in_flight(const pd_barrier *barrier) {
  for (int bank = 0; bank < PD_BANKS; bank++) {
    if (barrier->banks[bank].count) return true;
  }
  return false;
}

bool pd_barrier_await(pd_barrier *barrier, bool (*is_ready)(void *context), void *context) {
  pthread_mutex_lock(&barrier->mutex);
  while (barrier->is_closed && (has_changes_in_flight(barrier) || (is_ready && !is_ready(context))))
    pthread_cond_wait(&barrier->changed, &barrier->mutex);
  bool is_closed = barrier->is_closed;
  pthread_mutex_unlock(&barrier->mutex);
  return is_closed;
}

bool pd_barrier_open(pd_barrier *barrier) {
  pthread_mutex_lock(&barrier->mutex);
  bool was_closed = barrier->is_closed;
  open_locked(barrier);
  pthread_mutex_unlock(&barrier->mutex);
  if (barrier->has_timer) pthread_join(barrier->timer, NULL);
  barrier->has_timer = false;
  return was_closed;
}
