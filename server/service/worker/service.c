#include "server/service/worker/service.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/wire/message.h"
#include "server/collective/collectives.h"
#include "server/net/rpc/unary.h"
#include "server/net/worker_codec.h"
#include "server/service/worker/cluster_codec.h"
#include "server/service/worker/registration.h"
#include "server/service/worker/step_stats.h"
#include "server/store/containers.h"
#include "server/store/embedding/table.h"
#include "server/store/growth.h"
#include "tensorflow/worker.pb-c.h"

enum { DEVICE_ATTRIBUTES = 1 };  // GetStatusResponse

// ---- Devices and sessions ----

static pd_status *get_status(void *context, PD_UNUSED const void *request, pd_writer *reply) {
  pd_worker_service *service = context;
  return pd_write_devices(reply, DEVICE_ATTRIBUTES, service->runtime->default_session);
}

static pd_status *create_session(void *context, const void *message, PD_UNUSED pd_writer *reply) {
  pd_worker_service *service = context;
  const Tensorflow__CreateWorkerSessionRequest *request = message;
  const Tensorflow__ServerDef *server = request->server_def;
  pd_session_spec spec = {.handle = request->session_handle,
                          .isolated = request->isolate_session_state,
                          .master_task = request->master_task,
                          .master_incarnation = request->master_incarnation};
  pd_cluster cluster = {0};
  pd_status *status = NULL;
  if (server && server->cluster && server->cluster->n_job) {
    status = pd_read_cluster(server->cluster, &cluster);
    spec.cluster = &cluster;
    spec.job = server->job_name;
    spec.replica = server->replica;
    spec.task = server->task_index;
  }
  if (!status) status = pd_runtime_create_session(service->runtime, &spec);
  pd_cluster_clear(&cluster);
  pd_abandon_partial_runs(service, false);
  return status;
}

static pd_status *delete_session(void *context, const void *message, PD_UNUSED pd_writer *reply) {
  pd_worker_service *service = context;
  const Tensorflow__DeleteWorkerSessionRequest *request = message;
  pd_runtime_delete_session(service->runtime, pd_bytes_of(request->session_handle));
  pd_abandon_partial_runs(service, false);
  return NULL;
}

// ---- Graphs ----

// A master that has not called CreateWorkerSession uses the default session, whose handle is empty.
static pd_status *find_session(pd_worker_service *service, bool created, const char *handle,
                               pd_session **out_session) {
  return pd_runtime_find_session(service->runtime, pd_bytes_of(created ? handle : ""), out_session);
}

static pd_status *register_graph(void *context, const void *message, pd_writer *reply) {
  pd_worker_service *service = context;
  const Tensorflow__RegisterGraphRequest *request = message;
  static const Tensorflow__GraphDef empty = TENSORFLOW__GRAPH_DEF__INIT;
  const Tensorflow__GraphDef *graph = request->graph_def ? request->graph_def : &empty;
  PD_TRY(pd_check_debug_watches(request));
  pd_session *session;
  PD_TRY(find_session(service, request->create_worker_session_called, request->session_handle, &session));
  // Random, not counted, so that a handle from before a restart cannot name another graph.
  char handle[17];
  snprintf(handle, sizeof handle, "%016" PRIx64, pd_random_id());
  pd_plan *plan = NULL;
  pd_status *status = pd_plan_compile(session, graph, &plan);
  if (!status && pd_is_from_old_master(graph, session)) pd_plan_use_old_frame_ids(plan);
  if (!status && !pd_growth_has_room_for_graph(false)) status = pd_growth_refusal("another graph");
  if (!status) status = pd_session_add_graph(session, handle, plan);
  pd_plan_release(plan);
  pd_session_release(session);
  Tensorflow__RegisterGraphResponse response = TENSORFLOW__REGISTER_GRAPH_RESPONSE__INIT;
  response.graph_handle = handle;
  pd_write_message(reply, &response.base);
  return status;
}

static pd_status *deregister_graph(void *context, const void *message, PD_UNUSED pd_writer *reply) {
  pd_worker_service *service = context;
  const Tensorflow__DeregisterGraphRequest *request = message;
  pd_session *session;
  PD_TRY(find_session(service, request->create_worker_session_called, request->session_handle, &session));
  bool found = pd_session_remove_graph(session, pd_bytes_of(request->graph_handle));
  pd_session_release(session);
  return found ? NULL : pd_unknown_graph(pd_bytes_of(request->graph_handle));
}

pd_status *pd_unknown_graph(pd_bytes handle) {
  return pd_error(PD_ABORTED,
                  "Graph handle is not found: %.*s. It was deregistered, or this task has restarted",
                  PD_BYTES_ARGS(handle));
}

// ---- Clean-up ----

static pd_status *clean_up_step(void *context, const void *message, PD_UNUSED pd_writer *reply) {
  pd_worker_service *service = context;
  const Tensorflow__CleanupGraphRequest *request = message;
  pd_steps_clean_up(&service->runtime->steps, request->step_id);
  pd_collectives_clean_up(service->runtime->collectives, request->step_id);
  pd_abandon_partial_run(service, request->step_id);
  return NULL;
}

static pd_status *clean_up_containers(void *context, const void *message, PD_UNUSED pd_writer *reply) {
  pd_worker_service *service = context;
  const Tensorflow__CleanupAllRequest *request = message;
  pd_runtime *runtime = service->runtime;
  for (size_t i = 0; i < request->n_container; i++)
    PD_TRY(pd_check_container_is_open(pd_bytes_of(request->container[i])));
  // Embedding tables stay, since they are shared with jobs that know nothing of this one.
  if (!request->n_container)
    pd_store_clear_container(runtime->store, pd_bytes_of(runtime->job), &pd_embedding_kind);
  for (size_t i = 0; i < request->n_container; i++)
    pd_store_clear_container(runtime->store, pd_bytes_of(request->container[i]), &pd_embedding_kind);
  return NULL;
}

// The acknowledgement frees a cached RecvTensor reply. paramd caches none and never asks for one.
static pd_status *mark_received(PD_UNUSED void *context, PD_UNUSED const void *message,
                                PD_UNUSED pd_writer *reply) {
  return NULL;
}

// ---- The service ----

// Each defines handle_METHOD. Methods that compile, or that free graphs or variables, can take long and so
// run on the pool.
#define HANDLER_ON_THIS_THREAD(method, type) PD_UNARY_HANDLER(method, tensorflow__##type##__descriptor, NULL)
#define HANDLER_ON_POOL(method, type) \
  PD_UNARY_HANDLER(method, tensorflow__##type##__descriptor, ((pd_worker_service *)service)->runtime->pool)

HANDLER_ON_THIS_THREAD(get_status, empty)
HANDLER_ON_POOL(create_session, create_worker_session_request)
HANDLER_ON_POOL(delete_session, delete_worker_session_request)
HANDLER_ON_POOL(register_graph, register_graph_request)
HANDLER_ON_POOL(deregister_graph, deregister_graph_request)
HANDLER_ON_THIS_THREAD(clean_up_step, cleanup_graph_request)
HANDLER_ON_POOL(clean_up_containers, cleanup_all_request)
HANDLER_ON_THIS_THREAD(mark_received, mark_recv_finished_request)

static const pd_rpc_method methods[] = {
    {PD_WORKER_METHOD("GetStatus"), handle_get_status},
    {PD_WORKER_METHOD("CreateWorkerSession"), handle_create_session},
    {PD_WORKER_METHOD("DeleteWorkerSession"), handle_delete_session},
    {PD_WORKER_METHOD("RegisterGraph"), handle_register_graph},
    {PD_WORKER_METHOD("DeregisterGraph"), handle_deregister_graph},
    {PD_WORKER_METHOD("RunGraph"), pd_handle_run_graph},
    {PD_WORKER_METHOD("CleanupGraph"), handle_clean_up_step},
    {PD_WORKER_METHOD("CleanupAll"), handle_clean_up_containers},
    {PD_WORKER_METHOD("RecvTensor"), pd_handle_recv_tensor},
    {PD_WORKER_METHOD("Logging"), pd_handle_logging},
    {PD_WORKER_METHOD("MarkRecvFinished"), handle_mark_received},
};

pd_status *pd_worker_service_new(pd_runtime *runtime, pd_rpc_server *server,
                                 pd_worker_service **out_service) {
  pd_worker_service *service = *out_service = pd_malloc(sizeof *service);
  if (!service) return pd_out_of_memory();
  service->runtime = runtime;
  service->partial_runs = (pd_hash_table){0};
  pd_request_ids_init(&service->request_ids);
  pthread_mutex_init(&service->mutex, NULL);
  return pd_rpc_server_add(server, methods, PD_COUNT_OF(methods), service);
}

void pd_worker_service_free(pd_worker_service *service) {
  if (!service) return;
  pd_abandon_partial_runs(service, true);
  pd_hash_table_drain(&service->partial_runs);
  pd_free(service);
}
