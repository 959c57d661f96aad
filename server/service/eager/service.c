// The methods that make, change and close contexts.
#include "server/service/eager/service.h"

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/net/rpc/unary.h"
#include "server/service/eager/context.h"
#include "server/service/worker/cluster_codec.h"
#include "tensorflow/eager.pb-c.h"

enum { CREATED_DEVICES = 2, UPDATED_DEVICES = 1 };  // CreateContextResponse and UpdateContextResponse

static bool has_cluster(const Tensorflow__Eager__Server *server) {
  return server && server->cluster && server->cluster->n_job;
}

static pd_status *join_coordination(pd_eager_service *service,
                                    const Tensorflow__Eager__Server__Config *config,
                                    const pd_eager_context *context) {
  if (!config || !config->experimental) return NULL;
  pd_status *status = pd_coordination_join(service->coordination, config->experimental->coordination_config,
                                           config->experimental->collective_group_leader, context->session);
  if (status) pd_eager_contexts_close(service, context->id, context->view);
  return status;
}

static pd_status *create_context(void *service, const void *message, pd_writer *reply) {
  const Tensorflow__Eager__CreateContextRequest *request = message;
  const Tensorflow__Eager__Server *server = request->server_def;
  pd_eager_context_spec spec = {
      .id = request->context_id,
      .view = request->context_view_id,
      .keep_alive = PD_MIN(PD_MAX(request->keep_alive_secs, 0), INT32_MAX) * PD_SECOND,
      .session = {.peers_are_up = true},
      .closes_others = request->clear_existing_contexts};
  const Tensorflow__Eager__Server__Config *config = server ? server->default_session_config : NULL;
  spec.session.isolated = config && config->isolate_session_state;
  pd_cluster cluster = {0};
  pd_status *status = NULL;
  if (has_cluster(server)) {
    status = pd_read_cluster(server->cluster, &cluster);
    spec.session.cluster = &cluster;
    spec.session.job = server->job_name;
    spec.session.replica = server->replica;
    spec.session.task = server->task_index;
  }
  pd_eager_context *context = NULL;
  if (!status) status = pd_eager_contexts_create(service, &spec, &context);
  if (!status) status = join_coordination(service, config, context);
  if (!status) status = pd_write_devices(reply, CREATED_DEVICES, context->session);
  pd_eager_context_release(context);
  pd_cluster_clear(&cluster);
  return status;
}

// A request that lists no devices concerns only tasks that this one does not talk to. Then only the view
// changes.
static pd_status *update_context(void *service, const void *message, pd_writer *reply) {
  const Tensorflow__Eager__UpdateContextRequest *request = message;
  pd_eager_context *context;
  PD_TRY(pd_eager_contexts_find(service, request->context_id, &context));
  bool concerns_us = request->n_cluster_device_attributes > 0;
  bool changes_cluster = concerns_us && has_cluster(request->server_def);
  pd_cluster cluster = {0};
  pd_status *status = changes_cluster ? pd_read_cluster(request->server_def->cluster, &cluster) : NULL;
  if (!status)
    status = pd_eager_context_update(context, request->context_view_id, changes_cluster ? &cluster : NULL);
  if (!status && concerns_us) status = pd_write_devices(reply, UPDATED_DEVICES, context->session);
  pd_cluster_clear(&cluster);
  pd_eager_context_release(context);
  return status;
}

static pd_status *keep_alive(void *service, const void *message, pd_writer *reply) {
  const Tensorflow__Eager__KeepAliveRequest *request = message;
  pd_eager_context *context;
  PD_TRY(pd_eager_contexts_find(service, request->context_id, &context));
  Tensorflow__Eager__KeepAliveResponse response = TENSORFLOW__EAGER__KEEP_ALIVE_RESPONSE__INIT;
  response.context_view_id = context->view;
  pd_write_message(reply, &response.base);
  pd_eager_context_release(context);
  return NULL;
}

// An item is answered only when it is done, so nothing that a client has had answered is left to wait for.
static pd_status *wait_for_queue(void *service, const void *message, PD_UNUSED pd_writer *reply) {
  const Tensorflow__Eager__WaitQueueDoneRequest *request = message;
  pd_eager_context *context;
  PD_TRY(pd_eager_contexts_find(service, request->context_id, &context));
  pd_eager_context_release(context);
  return request->n_op_id ? pd_error(PD_UNIMPLEMENTED, "WaitQueueDone cannot wait for particular operations")
                          : NULL;
}

static pd_status *close_context(void *service, const void *message, PD_UNUSED pd_writer *reply) {
  const Tensorflow__Eager__CloseContextRequest *request = message;
  pd_eager_contexts_close(service, request->context_id, request->context_view_id);
  return NULL;
}

// Each defines handle_METHOD. Freeing a context's variables can take long, so what may do that runs on the
// pool.
#define HANDLER_ON_THIS_THREAD(method, type) \
  PD_UNARY_HANDLER(method, tensorflow__eager__##type##__descriptor, NULL)
#define HANDLER_ON_POOL(method, type)                               \
  PD_UNARY_HANDLER(method, tensorflow__eager__##type##__descriptor, \
                   ((pd_eager_service *)service)->runtime->pool)

HANDLER_ON_POOL(create_context, create_context_request)
HANDLER_ON_POOL(update_context, update_context_request)
HANDLER_ON_THIS_THREAD(keep_alive, keep_alive_request)
HANDLER_ON_THIS_THREAD(wait_for_queue, wait_queue_done_request)
HANDLER_ON_POOL(close_context, close_context_request)

#define METHOD_ROW(name, handler) \
  { .path = "/tensorflow.eager.EagerService/" name, .handle = (handler) }

static const pd_rpc_method methods[] = {
    METHOD_ROW("CreateContext", handle_create_context),
    METHOD_ROW("UpdateContext", handle_update_context),
    METHOD_ROW("Enqueue", pd_handle_enqueue),
    METHOD_ROW("StreamingEnqueue", pd_handle_streaming_enqueue),
    METHOD_ROW("WaitQueueDone", handle_wait_for_queue),
    METHOD_ROW("RunComponentFunction", pd_handle_run_component),
    METHOD_ROW("KeepAlive", handle_keep_alive),
    METHOD_ROW("CloseContext", handle_close_context),
};

pd_status *pd_eager_service_new(pd_runtime *runtime, pd_coordination *coordination, pd_rpc_server *server,
                                pd_eager_service **out_service) {
  pd_eager_service *service = *out_service = pd_malloc(sizeof *service);
  if (!service) return pd_out_of_memory();
  pd_eager_contexts_init(service, runtime);
  service->coordination = coordination;
  return pd_rpc_server_add(server, methods, PD_COUNT_OF(methods), service);
}

void pd_eager_service_free(pd_eager_service *service) {
  if (service) pd_eager_contexts_destroy(service);
  pd_free(service);
}

void pd_eager_service_expire(pd_eager_service *service, int64_t now) {
  pd_eager_contexts_expire(service, now);
}
