#include "common/rpc/client.h"

#include <errno.h>
#include <grpc/support/alloc.h>
#include <stdio.h>

#include "common/base/alloc.h"
#include "common/base/status_facts.h"
#include "common/base/text.h"
#include "common/rpc/credentials.h"
#include "common/rpc/internal.h"
#include "common/rpc/socket_hook.h"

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
  bool waits_for_connection;
  gpr_timespec deadline;
  pd_address *out_peer;
  pd_rpc_pacer *pacer;

  // All of a call's events come from one queue, and so on one thread. It is freed when both of these hold.
  bool has_ended;  // `done` has been called
  bool has_sent;   // no `sent` event is to come
  pd_rpc_event sent, received;

  // For streams.
  const pd_rpc_streamer *streamer;
  bool stays_open, sent_last, has_received_all, has_status;
  bool read_failed;
  pd_status *local_failure;

  grpc_call *call;
  grpc_metadata header;
  size_t header_count;  // 0 or 1
  grpc_metadata_array initial_metadata, trailing_metadata;
  grpc_byte_buffer *request, *reply;
  grpc_status_code code;
  grpc_slice details;
} client_call;

static grpc_channel_credentials *credentials_for(const pd_tls *tls) {
  if (!tls) return grpc_insecure_credentials_create();
  grpc_ssl_pem_key_cert_pair identity = {tls->key, tls->certificate};
  return grpc_ssl_credentials_create(tls->authorities, tls->key ? &identity : NULL, NULL, NULL);
}

static pd_status *new_channel(pd_rpc *rpc, bool is_local, const char *address, const pd_tls *tls,
                              pd_rpc_channel **out_channel) {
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
  char *target =
      pd_format(is_local ? "unix:%s" : "dns:///%s", address);  // a host called "unix" is still a host
  if (!channel || !target) {
    pd_free(channel);
    pd_free(target);
    return pd_out_of_memory();
  }
  grpc_arg storage[PD_RPC_MAX_ARGS];
  grpc_channel_args args = pd_rpc_args(settings, PD_COUNT_OF(settings), storage);
  if (tls && tls->server_name) {
    storage[args.num_args++] = (grpc_arg){
        .type = GRPC_ARG_STRING, .key = GRPC_SSL_TARGET_NAME_OVERRIDE_ARG, .value.string = tls->server_name};
  }
  grpc_arg hook = pd_rpc_socket_hook_new(NULL, NULL);
  if (!is_local) storage[args.num_args++] = hook;  // It watches for TCP peers that vanish.
  grpc_channel_credentials *credentials = credentials_for(tls);
  *channel = (pd_rpc_channel){rpc, grpc_channel_create(target, credentials, &args)};
  grpc_channel_credentials_release(credentials);
  pd_rpc_socket_hook_release(&hook);
  pd_free(target);
  *out_channel = channel;
  return NULL;
}

pd_status *pd_rpc_channel_new(pd_rpc *rpc, const char *address, pd_rpc_channel **out_channel) {
  return new_channel(rpc, false, address, rpc->client_tls, out_channel);
}

pd_status *pd_rpc_channel_new_with(pd_rpc *rpc, const char *address, const pd_tls *tls,
                                   pd_rpc_channel **out_channel) {
  return new_channel(rpc, false, address, tls, out_channel);
}

pd_status *pd_rpc_channel_new_local(pd_rpc *rpc, const char *path, const pd_tls *tls,
                                    pd_rpc_channel **out_channel) {
  return new_channel(rpc, true, path, tls, out_channel);
}

void pd_rpc_channel_free(pd_rpc_channel *channel) {
  if (channel) grpc_channel_destroy(channel->channel);
  pd_free(channel);
}

bool pd_rpc_channel_is_connected(pd_rpc_channel *channel) {
  return grpc_channel_check_connectivity_state(channel->channel, 0) == GRPC_CHANNEL_READY;
}

void pd_rpc_channel_retry_now(pd_rpc_channel *channel) {
  grpc_channel_reset_connect_backoff(channel->channel);
}

bool pd_rpc_wait_for_calls(pd_rpc *rpc, int64_t patience) {
  return pd_rpc_tally_wait(&rpc->client_calls, patience);
}

int pd_rpc_count_calls(pd_rpc *rpc) {
  return atomic_load_explicit(&rpc->client_calls.count, memory_order_relaxed);
}

// ---- What both kinds of call share ----

static void on_cancel(pd_cancel_hook *hook, PD_UNUSED pd_status *reason) {
  client_call *call = PD_CONTAINER_OF(hook, client_call, hook);
  grpc_call_cancel(call->call, NULL);
  if (call->pacer) call->pacer->on_cancel(call->pacer);
}

// Makes the call from `request`, which it empties.
static pd_status *open_call(pd_rpc_channel *channel, const pd_rpc_options *options, pd_writer *request,
                            client_call **out_call) {
  grpc_byte_buffer *buffer;
  PD_TRY(pd_rpc_make_buffer(request, &buffer));
  client_call *call = *out_call = pd_malloc(sizeof *call);
  if (!call) {
    grpc_byte_buffer_destroy(buffer);
    return pd_out_of_memory();
  }
  gpr_timespec deadline = options->timeout ? gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                                          gpr_time_from_nanos(options->timeout, GPR_TIMESPAN))
                                           : gpr_inf_future(GPR_CLOCK_MONOTONIC);
  *call = (client_call){
      .rpc = channel->rpc,
      .cancel = options->cancel,
      .request = buffer,
      .waits_for_connection = options->wait_for_connection,
      .deadline = deadline,
      .out_peer = options->out_peer,
      .pacer = options->pacer,
      .call = grpc_channel_create_call(channel->channel, NULL, 0, pd_rpc_pick_queue(channel->rpc),
                                       grpc_slice_from_static_string(options->path), NULL, deadline, NULL)};
  if (options->header) {
    call->header.key = grpc_slice_from_static_string(options->header->name);
    call->header.value = grpc_slice_from_static_string(options->header->value);
    call->header_count = 1;
  }
  atomic_fetch_add(&channel->rpc->client_calls.count, 1);
  if (call->cancel) pd_cancel_add_or_run(call->cancel, &call->hook, on_cancel);
  return NULL;
}

// For a call that gRPC calls a success, that was not cancelled, and whose reply is not known to be whole.
static pd_status *doubt_success(const client_call *call) {
  if (gpr_time_cmp(gpr_now(GPR_CLOCK_MONOTONIC), call->deadline) >= 0)
    return pd_error(PD_DEADLINE_EXCEEDED, "Deadline Exceeded");
  if (call->read_failed) return pd_error(PD_UNAVAILABLE, "a part of the reply was lost");
  return call->streamer ? NULL : pd_error(PD_INTERNAL, "the peer answered without a message");
}

// gRPC gives the reason why it could not connect only as text, with the C library's words for errno in it.
static bool says_connection_refused(const pd_status *status) {
  return pd_status_code(status) == PD_UNAVAILABLE &&
         strstr(pd_status_message(status), strerror(ECONNREFUSED));
}

// The status of a call that has ended. The cancellation token is not used afterwards.
static pd_status *take_status(client_call *call) {
  if (call->cancel) pd_cancel_remove(call->cancel, &call->hook);
  if (call->local_failure) return call->local_failure;
  // A unary call's one message is its whole reply.
  if (call->code == GRPC_STATUS_OK && !call->streamer && call->reply) return NULL;
  pd_status *reason = call->cancel ? pd_cancel_reason(call->cancel) : NULL;
  if (reason) return pd_status_retain(reason);
  if (call->code == GRPC_STATUS_OK) return doubt_success(call);
  pd_code code = call->code > 0 && (int)call->code <= PD_UNAUTHENTICATED ? (pd_code)call->code : PD_UNKNOWN;
  pd_status *status = pd_error(code, "%.*s", PD_BYTES_ARGS(pd_rpc_slice_bytes(&call->details)));
  return says_connection_refused(status) ? pd_status_with_fact(status, PD_CONNECTION_REFUSED) : status;
}

static void free_buffer(grpc_byte_buffer **buffer) {
  if (*buffer) grpc_byte_buffer_destroy(*buffer);
  *buffer = NULL;
}

static void free_call(client_call *call) {
  pd_rpc *rpc = call->rpc;
  free_buffer(&call->reply);
  free_buffer(&call->request);
  grpc_slice_unref(call->details);
  grpc_metadata_array_destroy(&call->initial_metadata);
  grpc_metadata_array_destroy(&call->trailing_metadata);
  grpc_call_unref(call->call);
  pd_free(call);
  atomic_fetch_sub(&rpc->client_calls.count, 1);
}

static void note_ended(client_call *call) {
  call->has_ended = true;
  if (call->has_sent) free_call(call);
}

static void note_sent(client_call *call) {
  call->has_sent = true;
  if (call->has_ended) free_call(call);
}

// The batch may complete on the network thread before gRPC has finished with the call on this one.
static void start_batch(client_call *call, const grpc_op *ops, size_t count, pd_rpc_event *event) {
  grpc_call *started = call->call;
  grpc_call_ref(started);
  pd_rpc_start_batch(started, ops, count, event);
  grpc_call_unref(started);
}

// Everything that a call does, in an order that lets a stream take consecutive ones.
enum { SEND_HEADERS, SEND_MESSAGE, SEND_CLOSE, RECEIVE_HEADERS, RECEIVE_MESSAGE, RECEIVE_STATUS, OP_COUNT };

static void start_ops(client_call *call, int first, int last, pd_rpc_event *event) {
  const grpc_op ops[OP_COUNT] = {
      {.op = GRPC_OP_SEND_INITIAL_METADATA,
       .flags = call->waits_for_connection ? GRPC_INITIAL_METADATA_WAIT_FOR_READY : 0,
       .data.send_initial_metadata = {.count = call->header_count, .metadata = &call->header}},
      {.op = GRPC_OP_SEND_MESSAGE,
       .data.send_message.send_message = first <= SEND_MESSAGE ? call->request : NULL},
      {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
      {.op = GRPC_OP_RECV_INITIAL_METADATA,
       .data.recv_initial_metadata.recv_initial_metadata = &call->initial_metadata},
      {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->reply},
      {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
       .data.recv_status_on_client = {.trailing_metadata = &call->trailing_metadata,
                                      .status = &call->code,
                                      .status_details = &call->details}},
  };
  start_batch(call, ops + first, (size_t)last - (size_t)first + 1, event);
}

// ---- Unary calls ----

// gRPC gives "ipv4:10.0.0.1:2222" or "ipv6:%5B::1%5D:2222".
static void note_peer(const client_call *call) {
  char *peer = grpc_call_get_peer(call->call);
  pd_bytes rest = pd_bytes_of(peer), host = {0};
  if (pd_text_skip(&rest, "ipv4:")) {
    host = pd_text_take(&rest, ':');
  } else if (pd_text_skip(&rest, "ipv6:%5B")) {
    host = pd_text_take(&rest, '%');
  }
  if (host.size) snprintf(call->out_peer->host, sizeof call->out_peer->host, "%.*s", PD_BYTES_ARGS(host));
  gpr_free(peer);
}

static void on_unary_sent(pd_rpc_event *event, PD_UNUSED bool ok) {
  note_sent(PD_CONTAINER_OF(event, client_call, sent));
}

static void on_unary_finished(pd_rpc_event *event, PD_UNUSED bool ok) {
  client_call *call = PD_CONTAINER_OF(event, client_call, finished);
  pd_arena arena = {0};
  pd_reader reply = {0};
  pd_status *status = take_status(call);
  if (!status) status = pd_rpc_read_buffer(call->reply, &arena, &reply);
  if (!status && call->out_peer) note_peer(call);
  call->done(call->context, status, reply);
  pd_arena_clear(&arena);
  note_ended(call);
}

void pd_rpc_read_reply(pd_rpc_pacer *pacer) {
  start_ops(pacer->call, RECEIVE_MESSAGE, RECEIVE_STATUS, &pacer->call->finished);
}

// A peer sends its headers only when the reply is ready.
static void on_reply_ready(pd_rpc_event *event, bool ok) {
  pd_rpc_pacer *pacer = PD_CONTAINER_OF(event, client_call, received)->pacer;
  if (ok) {
    pacer->on_reply_ready(pacer);
  } else {
    pd_rpc_read_reply(pacer);
  }
}

pd_status *pd_rpc_send(pd_rpc_channel *channel, const pd_rpc_options *options, pd_writer *request,
                       pd_rpc_done_fn *done, void *context) {
  client_call *call;
  PD_TRY(open_call(channel, options, request, &call));
  call->finished.handle = on_unary_finished;
  call->done = done;
  call->context = context;
  call->has_sent = call->pacer || !options->ends_promptly;
  if (!call->has_sent) {
    call->sent.handle = on_unary_sent;
    start_ops(call, SEND_HEADERS, SEND_CLOSE, &call->sent);
    start_ops(call, RECEIVE_HEADERS, RECEIVE_STATUS, &call->finished);
  } else if (call->pacer) {
    call->pacer->call = call;
    call->received.handle = on_reply_ready;
    start_ops(call, SEND_HEADERS, RECEIVE_HEADERS, &call->received);
  } else {
    start_ops(call, SEND_HEADERS, RECEIVE_STATUS, &call->finished);
  }
  return NULL;
}

// ---- Streams: sending, receiving and the status are three chains of batches ----

static void end_if_over(client_call *call) {
  if (!call->has_received_all || !call->has_status) return;
  call->streamer->done(call->context, take_status(call));
  note_ended(call);
}

// Consumes `status`.
static void give_up(client_call *call, pd_status *status) {
  if (call->local_failure) {
    pd_status_release(status);
  } else {
    call->local_failure = status;
  }
  grpc_call_cancel(call->call, NULL);
}

static int last_op_of_send(const client_call *call) {
  return call->sent_last && !call->stays_open ? SEND_CLOSE : SEND_MESSAGE;
}

static void on_sent(pd_rpc_event *event, bool ok) {
  client_call *call = PD_CONTAINER_OF(event, client_call, sent);
  free_buffer(&call->request);
  if (!ok || call->sent_last || call->has_ended) {
    note_sent(call);
    return;
  }
  pd_writer request = {0};
  call->sent_last = call->streamer->next_request(call->context, &request);
  pd_status *status = pd_rpc_make_buffer(&request, &call->request);
  if (status) {
    give_up(call, status);
    note_sent(call);
  } else {
    start_ops(call, SEND_MESSAGE, last_op_of_send(call), &call->sent);
  }
}

static pd_status *deliver_reply(client_call *call) {
  pd_arena arena = {0};
  pd_reader reply;
  pd_status *status = pd_rpc_read_buffer(call->reply, &arena, &reply);
  if (!status) status = call->streamer->on_reply(call->context, reply);
  pd_arena_clear(&arena);
  free_buffer(&call->reply);
  return status;
}

static void on_received(pd_rpc_event *event, bool ok) {
  client_call *call = PD_CONTAINER_OF(event, client_call, received);
  if (call->reply) {
    pd_status *status = deliver_reply(call);
    if (!status) {
      start_ops(call, RECEIVE_MESSAGE, RECEIVE_MESSAGE, &call->received);
      return;
    }
    give_up(call, status);
  }
  call->read_failed = !ok;
  call->has_received_all = true;
  end_if_over(call);
}

static void on_stream_finished(pd_rpc_event *event, PD_UNUSED bool ok) {
  client_call *call = PD_CONTAINER_OF(event, client_call, finished);
  call->has_status = true;
  end_if_over(call);
}

pd_status *pd_rpc_stream(pd_rpc_channel *channel, const pd_rpc_options *options,
                         const pd_rpc_streamer *streamer, void *context) {
  pd_writer request = {0};
  bool is_last = streamer->next_request(context, &request);
  client_call *call;
  PD_TRY(open_call(channel, options, &request, &call));
  call->sent.handle = on_sent;
  call->received.handle = on_received;
  call->finished.handle = on_stream_finished;
  call->streamer = streamer;
  call->context = context;
  call->sent_last = is_last;
  call->stays_open = options->stays_open;
  start_ops(call, SEND_HEADERS, last_op_of_send(call), &call->sent);
  start_ops(call, RECEIVE_HEADERS, RECEIVE_MESSAGE, &call->received);
  start_ops(call, RECEIVE_STATUS, RECEIVE_STATUS, &call->finished);
  return NULL;
}
