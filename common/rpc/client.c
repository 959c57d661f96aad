#include "common/rpc/client.h"

#include <grpc/grpc_security.h>

#include "common/base/alloc.h"
#include "common/rpc/internal.h"

struct pd_rpc_channel {
  pd_rpc *rpc;
  grpc_channel *channel;
};

typedef struct client_call {
  pd_rpc *rpc;
  pd_rpc_event finished;
  pd_cancel *cancel;
  pd_cancel_hook hook;
  pd_rpc_done_fn *done;
  void *context;

  grpc_call *call;
  grpc_metadata_array initial_metadata, trailing_metadata;
  grpc_byte_buffer *request, *reply;
  grpc_status_code code;
  grpc_slice details;
} client_call;

pd_status *pd_rpc_channel_new(pd_rpc *rpc, const char *address, pd_rpc_channel **out_channel) {
  static const pd_rpc_setting settings[] = {
      {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
      {GRPC_ARG_ENABLE_RETRIES, 0},
      {GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1},
      {GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1},
      {GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100},
      {GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000},
      {GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000},  // a restarted pod has a new address
      {GRPC_ARG_MAX_METADATA_SIZE, 1 << 20},                 // TensorFlow's errors can be long
  };
  pd_rpc_channel *channel = pd_malloc(sizeof *channel);
  char *target = pd_format("dns:///%s", address);  // a host called "unix" is still a host
  if (!channel || !target) {
    pd_free(channel);
    pd_free(target);
    return pd_out_of_memory();
  }
  grpc_arg storage[PD_RPC_MAX_ARGS];
  grpc_channel_args args = pd_rpc_args(settings, PD_COUNT_OF(settings), storage);
  grpc_channel_credentials *credentials = grpc_insecure_credentials_create();
  *channel = (pd_rpc_channel){rpc, grpc_channel_create(target, credentials, &args)};
  grpc_channel_credentials_release(credentials);
  pd_free(target);
  *out_channel = channel;
  return NULL;
}

void pd_rpc_channel_free(pd_rpc_channel *channel) {
  if (channel) grpc_channel_destroy(channel->channel);
  pd_free(channel);
}

bool pd_rpc_channel_is_connected(pd_rpc_channel *channel) {
  return grpc_channel_check_connectivity_state(channel->channel, 0) == GRPC_CHANNEL_READY;
}

static pd_status *read_outcome(client_call *call, pd_arena *arena, pd_reader *out_reply) {
  if (call->code == GRPC_STATUS_OK) {
    return call->reply ? pd_rpc_read_buffer(call->reply, arena, out_reply)
                       : pd_error(PD_INTERNAL, "the peer answered without a message");
  }
  pd_status *reason = call->cancel ? pd_cancel_reason(call->cancel) : NULL;
  if (reason) return pd_status_retain(reason);
  pd_code code = call->code > 0 && (int)call->code <= PD_UNAUTHENTICATED ? (pd_code)call->code : PD_UNKNOWN;
  return pd_error(code, "%.*s", PD_BYTES_ARGS(pd_rpc_slice_bytes(&call->details)));
}

static void on_finished(pd_rpc_event *event, PD_UNUSED bool ok) {
  client_call *call = PD_CONTAINER_OF(event, client_call, finished);
  pd_rpc *rpc = call->rpc;
  if (call->cancel) pd_cancel_remove(call->cancel, &call->hook);
  pd_arena arena = {0};
  pd_reader reply = {0};
  pd_status *status = read_outcome(call, &arena, &reply);
  call->done(call->context, status, reply);

  pd_arena_clear(&arena);
  if (call->reply) grpc_byte_buffer_destroy(call->reply);
  grpc_byte_buffer_destroy(call->request);
  grpc_slice_unref(call->details);
  grpc_metadata_array_destroy(&call->initial_metadata);
  grpc_metadata_array_destroy(&call->trailing_metadata);
  grpc_call_unref(call->call);
  pd_free(call);
  atomic_fetch_sub(&rpc->client_calls.count, 1);
}

static void on_cancel(pd_cancel_hook *hook, PD_UNUSED pd_status *reason) {
  grpc_call_cancel(PD_CONTAINER_OF(hook, client_call, hook)->call, NULL);
}

pd_status *pd_rpc_send(pd_rpc_channel *channel, const pd_rpc_options *options, pd_writer *request,
                       pd_rpc_done_fn *done, void *context) {
  grpc_byte_buffer *buffer;
  PD_TRY(pd_rpc_make_buffer(request, &buffer));
  client_call *call = pd_malloc(sizeof *call);
  if (!call) {
    grpc_byte_buffer_destroy(buffer);
    return pd_out_of_memory();
  }
  *call = (client_call){.rpc = channel->rpc,
                        .finished = {on_finished},
                        .cancel = options->cancel,
                        .done = done,
                        .context = context,
                        .request = buffer};
  gpr_timespec deadline = options->timeout ? gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                                          gpr_time_from_nanos(options->timeout, GPR_TIMESPAN))
                                           : gpr_inf_future(GPR_CLOCK_MONOTONIC);
  atomic_fetch_add(&channel->rpc->client_calls.count, 1);
  grpc_call *started =
      grpc_channel_create_call(channel->channel, NULL, 0, pd_rpc_pick_queue(channel->rpc),
                               grpc_slice_from_static_string(options->path), NULL, deadline, NULL);
  call->call = started;
  if (call->cancel) pd_cancel_add_or_run(call->cancel, &call->hook, on_cancel);
  const grpc_op ops[] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA,
       .flags = options->wait_for_connection ? GRPC_INITIAL_METADATA_WAIT_FOR_READY : 0},
      {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = buffer},
      {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
      {.op = GRPC_OP_RECV_INITIAL_METADATA,
       .data.recv_initial_metadata.recv_initial_metadata = &call->initial_metadata},
      {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->reply},
      {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
       .data.recv_status_on_client = {.trailing_metadata = &call->trailing_metadata,
                                      .status = &call->code,
                                      .status_details = &call->details}},
  };
  // The batch may complete on the network thread before gRPC has finished with the call on this one.
  grpc_call_ref(started);
  pd_rpc_start_batch(started, ops, PD_COUNT_OF(ops), &call->finished);
  grpc_call_unref(started);
  return NULL;
}
