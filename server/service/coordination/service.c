#include "server/service/coordination/service.h"

#include "common/base/alloc.h"
#include "common/base/log_limit.h"
#include "common/base/system.h"
#include "server/net/rpc/unary.h"
#include "server/service/coordination/agent.h"
#include "server/service/coordination/key_values.h"
#include "server/service/coordination/roster.h"

enum { DEFAULT_HEARTBEAT_TIMEOUT_MS = 10000 };  // TensorFlow's
enum { MIN_HEARTBEAT_TIMEOUT_MS = 100 };        // so that no client can make the agent spin
enum { TASK_STATE = 1 };                        // GetTaskStateResponse

struct pd_coordination {
  pd_agent *agent;
  pd_cancel *stopping;
  pd_cancel_hook on_stopping;

  // The leader's.
  atomic_bool is_leader;
  uint64_t incarnation;
  pd_roster roster;
  pd_key_values key_values;
};

// ---- Joining ----

static pd_status *lead(pd_coordination *coordination, const Tensorflow__CoordinationServiceConfig *config,
                       int64_t heartbeat_timeout, const pd_session *session) {
  pd_roster_configure(&coordination->roster, heartbeat_timeout, config->allow_new_incarnation_to_reconnect);
  if (!atomic_exchange(&coordination->is_leader, true))
    pd_log(PD_LOG_INFO, "this task is the leader of the coordination service");
  if (!config->enable_health_check) return NULL;
  Tensorflow__CoordinatedTask name = TENSORFLOW__COORDINATED_TASK__INIT;
  name.job_name = (char *)session->job;
  name.task_id = session->task;
  // The leader needs no heartbeats to know that it is alive, so its last one lies at the end of time.
  pd_roster_disconnect(&coordination->roster, &name);
  return pd_roster_register(&coordination->roster, &name, coordination->incarnation, INT64_MAX);
}

pd_status *pd_coordination_join(pd_coordination *coordination,
                                const Tensorflow__CoordinationServiceConfig *config,
                                const char *default_leader, const pd_session *session) {
  if (!config || !config->service_type[0] || config->force_disable) return NULL;
  if (strcmp(config->service_type, "standalone") != 0) {
    return pd_error(PD_UNIMPLEMENTED, "paramd knows only the coordination service 'standalone', not '%s'",
                    config->service_type);
  }
  int64_t timeout_ms =
      config->heartbeat_timeout_in_ms > 0 ? config->heartbeat_timeout_in_ms : DEFAULT_HEARTBEAT_TIMEOUT_MS;
  int64_t timeout = PD_MIN(PD_MAX(timeout_ms, MIN_HEARTBEAT_TIMEOUT_MS), INT32_MAX) * PD_MILLISECOND;

  // Where no leader is named, it is task 0 of this task's own job.
  const char *leader_name = config->service_leader[0] ? config->service_leader : default_leader;
  pd_device_name leader;
  PD_TRY(pd_device_name_parse(pd_bytes_of(leader_name), &leader));
  pd_bytes job = leader.job.size ? leader.job : pd_bytes_of(session->job);
  int index = PD_MAX(leader.task, 0);
  if (pd_bytes_is(job, session->job) && index == session->task)
    return lead(coordination, config, timeout, session);

  if (!config->enable_health_check) return NULL;
  const pd_cluster_task *task = pd_cluster_find(session->cluster, job, index);
  PD_REQUIRE(task, "the leader of the coordination service, /job:%.*s/task:%d, is not in the cluster",
             PD_BYTES_ARGS(job), index);
  return pd_agent_join(coordination->agent, task->address, session->job, session->task, timeout);
}

// ---- The states of tasks ----

// A coordinator knows by these words that the leader has restarted, and a task that it should try again.
static pd_status *check_leads(const pd_coordination *coordination) {
  return coordination->is_leader ? NULL : pd_error(PD_INTERNAL, "Coordination service is not enabled.");
}

static pd_status *check_named(const Tensorflow__CoordinatedTask *name) {
  return name ? NULL : pd_invalid("the request names no task");
}

static void write_incarnation(const pd_coordination *coordination, pd_writer *reply) {
  Tensorflow__LeaderResponse response = TENSORFLOW__LEADER_RESPONSE__INIT;
  response.leader_incarnation = coordination->incarnation;
  pd_write_message(reply, &response.base);
}

static pd_status *register_task(void *service, const void *message, pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__RegisterTaskRequest *request = message;
  PD_TRY(check_leads(coordination));
  PD_TRY(check_named(request->source_task));
  write_incarnation(coordination, reply);
  return pd_roster_register(&coordination->roster, request->source_task, request->incarnation, pd_now());
}

static pd_status *note_heartbeat(void *service, const void *message, pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__HeartbeatRequest *request = message;
  PD_TRY(check_leads(coordination));
  PD_TRY(check_named(request->source_task));
  write_incarnation(coordination, reply);
  return pd_roster_note_heartbeat(&coordination->roster, request->source_task, request->incarnation,
                                  pd_now());
}

// A worker that has lost its leader resets itself when it gets its next context, and refuses that context if
// the reset fails. So this succeeds also on a leader that has restarted and has no context yet.
static pd_status *disconnect_task(void *service, const void *message, PD_UNUSED pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__DisconnectRequest *request = message;
  PD_TRY(check_named(request->source_task));
  pd_roster_disconnect(&coordination->roster, request->source_task);
  return NULL;
}

static pd_status *fail_task(void *service, const void *message, PD_UNUSED pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__ReportErrorToServiceRequest *request = message;
  PD_TRY(check_leads(coordination));
  PD_TRY(check_named(request->error_origin));
  PD_REQUIRE(request->error_code > PD_OK && request->error_code <= PD_UNAUTHENTICATED,
             "%d is not the code of an error", request->error_code);
  return pd_roster_fail(&coordination->roster, request->error_origin,
                        pd_error((pd_code)request->error_code, "%s", request->error_message));
}

static pd_status *log_failure(PD_UNUSED void *service, const void *message, PD_UNUSED pd_writer *reply) {
  static pd_log_limit limit;
  const Tensorflow__ReportErrorToTaskRequest *request = message;
  pd_log_limited(&limit, PD_LOG_WARNING, "the coordination service reports a failed task: %s",
                 request->error_message);
  return NULL;
}

static pd_status *get_task_states(void *service, const void *message, pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__GetTaskStateRequest *request = message;
  PD_TRY(check_leads(coordination));
  // After a step fails, a coordinator may wait for barely one timeout, so the last check is not recent
  // enough.
  pd_roster_expire(&coordination->roster, pd_now());
  for (size_t i = 0; i < request->n_source_task; i++) {
    Tensorflow__CoordinatedTaskStateInfo info = TENSORFLOW__COORDINATED_TASK_STATE_INFO__INIT;
    Tensorflow__CoordinationServiceError origin = TENSORFLOW__COORDINATION_SERVICE_ERROR__INIT;
    info.task = origin.source_task = request->source_task[i];
    pd_status *failure;
    info.state = (int32_t)pd_roster_state_of(&coordination->roster, info.task, &failure);
    if (failure) {
      info.error_code = (int32_t)pd_status_code(failure);
      info.error_message = (char *)pd_status_message(failure);
      info.error_payload = &origin;
    }
    pd_write_field_header(reply, TASK_STATE, tensorflow__coordinated_task_state_info__get_packed_size(&info));
    pd_write_message(reply, &info.base);
    pd_status_release(failure);
  }
  return NULL;
}

// ---- Keys and values ----

static pd_status *insert_key(void *service, const void *message, PD_UNUSED pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__InsertKeyValueRequest *request = message;
  PD_TRY(check_leads(coordination));
  PD_REQUIRE(request->kv, "the request has no key");
  return pd_key_values_insert(&coordination->key_values, request->kv->key,
                              pd_bytes_of_field(request->kv->value), request->allow_overwrite);
}

static pd_status *delete_key(void *service, const void *message, PD_UNUSED pd_writer *reply) {
  pd_coordination *coordination = service;
  const Tensorflow__KeyRequest *request = message;
  PD_TRY(check_leads(coordination));
  return pd_key_values_delete(&coordination->key_values, request->key);
}

static void get_key(pd_coordination *coordination, pd_rpc_call *call, bool waits) {
  const Tensorflow__KeyRequest *request = NULL;
  pd_status *status = check_leads(coordination);
  if (!status)
    status = pd_message_parse(&tensorflow__key_request__descriptor, pd_rpc_request(call), pd_rpc_arena(call),
                              &request);
  pd_rpc_drop_request(call);
  if (status) {
    pd_rpc_answer(call, status, NULL);
  } else {
    pd_key_values_get(&coordination->key_values, request->key, waits, call);
  }
}

static void handle_get_key(void *service, pd_rpc_call *call) {
  get_key(service, call, true);
}

static void handle_try_key(void *service, pd_rpc_call *call) {
  get_key(service, call, false);
}

// ---- The service ----

// Each defines handle_METHOD. None waits for the pool, where a heartbeat could be late.
#define HANDLER(method, type) PD_UNARY_HANDLER(method, tensorflow__##type##__descriptor, NULL)

HANDLER(register_task, register_task_request)
HANDLER(note_heartbeat, heartbeat_request)
HANDLER(disconnect_task, disconnect_request)
HANDLER(fail_task, report_error_to_service_request)
HANDLER(log_failure, report_error_to_task_request)
HANDLER(get_task_states, get_task_state_request)
HANDLER(insert_key, insert_key_value_request)
HANDLER(delete_key, key_request)

static const pd_rpc_method methods[] = {
    {PD_COORDINATION_METHOD("RegisterTask"), handle_register_task},
    {PD_COORDINATION_METHOD("Heartbeat"), handle_note_heartbeat},
    {PD_COORDINATION_METHOD("ResetTask"), handle_disconnect_task},
    {PD_COORDINATION_METHOD("ShutdownTask"), handle_disconnect_task},
    {PD_COORDINATION_METHOD("ReportErrorToService"), handle_fail_task},
    {PD_COORDINATION_METHOD("ReportErrorToTask"), handle_log_failure},
    {PD_COORDINATION_METHOD("GetTaskState"), handle_get_task_states},
    {PD_COORDINATION_METHOD("InsertKeyValue"), handle_insert_key},
    {PD_COORDINATION_METHOD("GetKeyValue"), handle_get_key},
    {PD_COORDINATION_METHOD("TryGetKeyValue"), handle_try_key},
    {PD_COORDINATION_METHOD("DeleteKeyValue"), handle_delete_key},
};

static void on_stopping(pd_cancel_hook *hook, pd_status *reason) {
  pd_key_values_close(&PD_CONTAINER_OF(hook, pd_coordination, on_stopping)->key_values, reason);
}

pd_status *pd_coordination_new(pd_rpc *rpc, pd_rpc_server *server, pd_cancel *stopping,
                               pd_coordination **out_coordination) {
  pd_coordination *coordination = *out_coordination = pd_calloc(1, sizeof *coordination);
  if (!coordination) return pd_out_of_memory();
  coordination->stopping = stopping;
  coordination->incarnation = pd_random_id();
  pd_roster_init(&coordination->roster);
  pd_key_values_init(&coordination->key_values);
  pd_cancel_add_or_run(stopping, &coordination->on_stopping, on_stopping);
  PD_TRY(pd_agent_new(rpc, &coordination->agent));
  return pd_rpc_server_add(server, methods, PD_COUNT_OF(methods), coordination);
}

void pd_coordination_free(pd_coordination *coordination) {
  if (!coordination) return;
  pd_cancel_remove(coordination->stopping, &coordination->on_stopping);
  pd_agent_free(coordination->agent);
  pd_key_values_destroy(&coordination->key_values);
  pd_roster_destroy(&coordination->roster);
  pd_free(coordination);
}

void pd_coordination_check(pd_coordination *coordination, int64_t now) {
  pd_roster_expire(&coordination->roster, now);
  pd_key_values_tidy(&coordination->key_values);
}
