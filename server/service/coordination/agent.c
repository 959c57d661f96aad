#include "server/service/coordination/agent.h"

#include <semaphore.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "common/rpc/client.h"
#include "common/wire/message.h"
#include "tensorflow/coordination.pb-c.h"

// All tasks get their contexts at once, so the leader often refuses the first try.
#define FIRST_RETRY (20 * PD_MILLISECOND)
// A heartbeat can then be lost without the task failing.
enum { HEARTBEATS_PER_TIMEOUT = 4 };

// What one pd_agent_join asked for. Once the thread has taken it, only the thread uses it.
typedef struct registration {
  pd_rpc_channel *channel;
  char *address;
  Tensorflow__CoordinatedTask name;
  int64_t heartbeat_timeout, retry_pause;
  bool is_registered, has_warned;
} registration;

struct pd_agent {
  pd_rpc *rpc;
  uint64_t incarnation;
  pd_cancel stopping;

  pthread_mutex_t mutex;  // guards the rest
  pthread_cond_t changed;
  registration *requested;  // NULL once the thread has taken it
  pthread_t thread;
  bool has_thread;
};

static void free_registration(registration *joined) {
  if (!joined) return;
  pd_rpc_channel_free(joined->channel);
  pd_free(joined->address);
  pd_free(joined->name.job_name);
  pd_free(joined);
}

// ---- Calls to the leader ----

typedef struct awaited_answer {
  sem_t arrived;
  pd_status *status;
} awaited_answer;

static void on_answer(void *context, pd_status *status, PD_UNUSED pd_reader reply) {
  awaited_answer *answer = context;
  answer->status = status;
  sem_post(&answer->arrived);
}

static pd_status *call_leader(pd_agent *agent, const registration *joined, const char *path,
                              const ProtobufCMessage *message) {
  pd_rpc_options options = {.path = path,
                            .wait_for_connection = true,
                            .timeout = joined->heartbeat_timeout / 2,
                            .cancel = &agent->stopping,
                            .ends_promptly = true};
  pd_writer request = {0};
  pd_write_message(&request, message);
  awaited_answer answer = {0};
  sem_init(&answer.arrived, 0, 0);
  pd_status *status = pd_rpc_send(joined->channel, &options, &request, on_answer, &answer);
  if (!status) {
    while (sem_wait(&answer.arrived) != 0) continue;  // A signal has interrupted it.
    status = answer.status;
  }
  sem_destroy(&answer.arrived);
  return status;
}

static pd_status *register_task(pd_agent *agent, registration *joined) {
  Tensorflow__RegisterTaskRequest request = TENSORFLOW__REGISTER_TASK_REQUEST__INIT;
  request.source_task = &joined->name;
  request.incarnation = agent->incarnation;
  pd_status *status = call_leader(agent, joined, PD_COORDINATION_METHOD("RegisterTask"), &request.base);
  if (pd_status_code(status) != PD_ABORTED) return status;
  // The leader remembers an earlier incarnation of this task, or a failure.
  pd_status_release(status);
  Tensorflow__DisconnectRequest reset = TENSORFLOW__DISCONNECT_REQUEST__INIT;
  reset.source_task = &joined->name;
  PD_TRY(call_leader(agent, joined, PD_COORDINATION_METHOD("ResetTask"), &reset.base));
  return call_leader(agent, joined, PD_COORDINATION_METHOD("RegisterTask"), &request.base);
}

static pd_status *send_heartbeat(pd_agent *agent, registration *joined) {
  Tensorflow__HeartbeatRequest request = TENSORFLOW__HEARTBEAT_REQUEST__INIT;
  request.source_task = &joined->name;
  request.incarnation = agent->incarnation;
  return call_leader(agent, joined, PD_COORDINATION_METHOD("Heartbeat"), &request.base);
}

// ---- The thread ----

// Makes the call that is due, and returns the time from its start to the next. A refused heartbeat does not
// make it register again, since that would hide from the coordinator why its steps have failed.
static int64_t report_to_leader(pd_agent *agent, registration *joined) {
  int64_t interval = joined->heartbeat_timeout / HEARTBEATS_PER_TIMEOUT;
  bool was_registered = joined->is_registered;
  pd_status *status = was_registered ? send_heartbeat(agent, joined) : register_task(agent, joined);
  if (!status) {
    if (!was_registered)
      pd_log(PD_LOG_INFO, "registered with the coordination service at %s", joined->address);
    joined->is_registered = true;
    joined->has_warned = false;
    return interval;
  }
  int64_t pause = was_registered ? interval : joined->retry_pause;
  joined->retry_pause = PD_MIN(2 * pause, interval);
  if (pause >= interval && !joined->has_warned && !pd_cancel_reason(&agent->stopping)) {
    pd_log(PD_LOG_WARNING, "cannot %s the coordination service at %s: %s",
           was_registered ? "send a heartbeat to" : "register with", joined->address,
           pd_status_message(status));
    joined->has_warned = true;
  }
  pd_status_release(status);
  return pause;
}

static void *keep_reporting(void *context) {
  pd_agent *agent = context;
  registration *joined = NULL;
  pthread_mutex_lock(&agent->mutex);
  while (!pd_cancel_reason(&agent->stopping)) {
    registration *replaced = NULL;
    if (agent->requested) {
      replaced = joined;
      joined = agent->requested;
      agent->requested = NULL;
    }
    if (!joined) break;
    pthread_mutex_unlock(&agent->mutex);
    free_registration(replaced);
    // The wait for an answer counts as part of the pause, or one lost heartbeat would use up the timeout.
    int64_t start = pd_now();
    int64_t due = start + report_to_leader(agent, joined);
    pthread_mutex_lock(&agent->mutex);
    if (!agent->requested && !pd_cancel_reason(&agent->stopping))
      pd_condition_wait_for(&agent->changed, &agent->mutex, due - pd_now());
  }
  pthread_mutex_unlock(&agent->mutex);
  free_registration(joined);
  return NULL;
}

// ---- The interface ----

pd_status *pd_agent_new(pd_rpc *rpc, pd_agent **out_agent) {
  pd_agent *agent = *out_agent = pd_malloc(sizeof *agent);
  if (!agent) return pd_out_of_memory();
  *agent = (pd_agent){.rpc = rpc, .incarnation = pd_random_id(), .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&agent->changed);
  pd_cancel_init(&agent->stopping);
  return NULL;
}

void pd_agent_free(pd_agent *agent) {
  if (!agent) return;
  pd_cancel_fire(&agent->stopping, pd_error(PD_CANCELLED, "this task is stopping"));
  pthread_mutex_lock(&agent->mutex);
  pthread_cond_signal(&agent->changed);
  pthread_mutex_unlock(&agent->mutex);
  if (agent->has_thread) pthread_join(agent->thread, NULL);
  free_registration(agent->requested);
  pd_cancel_destroy(&agent->stopping);
  pthread_cond_destroy(&agent->changed);
  pthread_mutex_destroy(&agent->mutex);
  pd_free(agent);
}

// Consumes `joined`.
static pd_status *hand_to_thread(pd_agent *agent, registration *joined) {
  pthread_mutex_lock(&agent->mutex);
  registration *replaced = agent->requested;
  agent->requested = joined;
  pd_status *status =
      agent->has_thread ? NULL : pd_thread_start(&agent->thread, "heartbeat", keep_reporting, agent);
  agent->has_thread = !status;
  pthread_cond_signal(&agent->changed);
  pthread_mutex_unlock(&agent->mutex);
  free_registration(replaced);
  return status;
}

pd_status *pd_agent_join(pd_agent *agent, const char *leader_address, const char *job, int task,
                         int64_t heartbeat_timeout) {
  registration *joined = pd_malloc(sizeof *joined);
  if (!joined) return pd_out_of_memory();
  *joined = (registration){.address = pd_strdup(pd_bytes_of(leader_address)),
                           .name = TENSORFLOW__COORDINATED_TASK__INIT,
                           .heartbeat_timeout = heartbeat_timeout,
                           .retry_pause = FIRST_RETRY};
  joined->name.job_name = pd_strdup(pd_bytes_of(job));
  joined->name.task_id = task;
  pd_status *status = joined->address && joined->name.job_name
                          ? pd_rpc_channel_new(agent->rpc, leader_address, &joined->channel)
                          : pd_out_of_memory();
  if (!status) return hand_to_thread(agent, joined);
  free_registration(joined);
  return status;
}
