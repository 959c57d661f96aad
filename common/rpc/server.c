#include "common/rpc/server.h"

#include <errno.h>
#include <grpc/grpc_security.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/rpc/internal.h"

// Calls posted for each method on each thread. gRPC queues what arrives beyond them.
enum { POSTED_CALLS = 4 };

typedef struct route {
  struct route *next;
  const pd_rpc_method *method;  // NULL in the route that takes unknown methods
  void *service;
  void *registration;
  pd_call_meter *meter;  // NULL without an observer
} route;

struct pd_rpc_server {
  pd_rpc *rpc;
  grpc_server *server;
  pd_rpc_refuse_fn *refuse;
  const pd_rpc_observer *observer;
  route *routes;
  route unknown;
  pd_rpc_tally open_calls;
  pd_rpc_tally pending;  // all calls, posted ones included, and the shutdown
  pd_rpc_event stopped;
};

typedef struct stream_step {
  pd_rpc_event event;
  pd_rpc_then_fn *then;
  void *context;
} stream_step;

struct pd_rpc_call {
  pd_rpc_server *server;
  const route *route;
  grpc_completion_queue *queue;
  pd_rpc_event arrived, closed, answered;
  atomic_int refs;            // one until the answer is sent, and one for the handler or the close watch
  atomic_bool close_claimed;  // whoever sets this asks gRPC for the close
  int was_cancelled;
  stream_step reading, writing;
  bool sent_headers;
  int64_t start;
  size_t received_bytes, sent_bytes;

  grpc_call *call;
  grpc_metadata_array metadata;
  grpc_call_details details;
  grpc_byte_buffer *request_buffer, *outgoing_buffer;
  pd_reader request;
  pd_arena request_arena, arena;
  pd_cancel cancel;
};

// ---- Calls ----

static void release_call(pd_rpc_call *call) {
  if (atomic_fetch_sub(&call->refs, 1) != 1) return;
  pd_rpc_server *server = call->server;
  pd_rpc_drop_request(call);
  if (call->call) {
    grpc_call_unref(call->call);
    atomic_fetch_sub(&server->open_calls.count, 1);
  }
  grpc_metadata_array_destroy(&call->metadata);
  if (!call->route->method) grpc_call_details_destroy(&call->details);
  pd_cancel_destroy(&call->cancel);
  pd_arena_clear(&call->arena);
  pd_free(call);
  atomic_fetch_sub(&server->pending.count, 1);
}

static void on_answered(pd_rpc_event *event, PD_UNUSED bool ok) {
  pd_rpc_call *call = PD_CONTAINER_OF(event, pd_rpc_call, answered);
  if (call->outgoing_buffer) grpc_byte_buffer_destroy(call->outgoing_buffer);
  release_call(call);
}

static void on_closed(pd_rpc_event *event, PD_UNUSED bool ok) {
  pd_rpc_call *call = PD_CONTAINER_OF(event, pd_rpc_call, closed);
  if (call->was_cancelled) {
    // The client's timer starts before ours, so its cancellation comes a little ahead of the deadline.
    gpr_timespec soon =
        gpr_time_add(gpr_now(call->details.deadline.clock_type), gpr_time_from_millis(50, GPR_TIMESPAN));
    bool late = gpr_time_cmp(soon, call->details.deadline) >= 0;
    pd_cancel_fire(&call->cancel, late ? pd_error(PD_DEADLINE_EXCEEDED, "the call passed its deadline")
                                       : pd_error(PD_CANCELLED, "the call was cancelled"));
  }
  release_call(call);
}

static grpc_op close_op(pd_rpc_call *call) {
  return (grpc_op){.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                   .data.recv_close_on_server.cancelled = &call->was_cancelled};
}

// The batch may complete on the network thread before gRPC has finished with the call on this one.
static void start_batch(pd_rpc_call *call, const grpc_op *ops, size_t count, pd_rpc_event *event) {
  atomic_fetch_add(&call->refs, 1);
  pd_rpc_start_batch(call->call, ops, count, event);
  release_call(call);
}

static void count_bytes(pd_rpc_call *call, grpc_byte_buffer *buffer, bool is_request) {
  if (!call->route->meter || !buffer) return;
  size_t size = grpc_byte_buffer_length(buffer);
  *(is_request ? &call->received_bytes : &call->sent_bytes) += size;
  call->server->observer->on_bytes(call->route->meter, is_request ? size : 0, is_request ? 0 : size);
}

// The operations that send `outgoing_buffer`, if there is one, after the headers that must come first.
static size_t add_send_ops(pd_rpc_call *call, grpc_op *ops) {
  size_t count = 0;
  if (!call->sent_headers) ops[count++] = (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA};
  call->sent_headers = true;
  count_bytes(call, call->outgoing_buffer, false);
  if (call->outgoing_buffer)
    ops[count++] =
        (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->outgoing_buffer};
  return count;
}

static void answer(pd_rpc_call *call, pd_status *status, const pd_status *in_body, pd_writer *message) {
  if (message && !status) status = pd_rpc_make_buffer(message, &call->outgoing_buffer);
  if (message) pd_writer_clear(message);
  grpc_slice details = status ? grpc_slice_from_copied_string(pd_status_message(status)) : grpc_empty_slice();
  grpc_op ops[4];
  size_t count = add_send_ops(call, ops);
  if (call->route->meter) {
    call->server->observer->on_answer(call->route->meter, call->start, status ? status : in_body,
                                      call->received_bytes + call->sent_bytes);
  }
  ops[count++] =
      (grpc_op){.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
                .data.send_status_from_server = {.status = (grpc_status_code)pd_status_code(status),
                                                 .status_details = status ? &details : NULL}};
  if (!atomic_exchange(&call->close_claimed, true)) ops[count++] = close_op(call);
  start_batch(call, ops, count, &call->answered);
  grpc_slice_unref(details);
  pd_status_release(status);
}

void pd_rpc_answer(pd_rpc_call *call, pd_status *status, pd_writer *message) {
  answer(call, status, NULL, message);
}

void pd_rpc_answer_in_body(pd_rpc_call *call, pd_status *status, pd_writer *message) {
  answer(call, NULL, status, message);
  pd_status_release(status);
}

static pd_status *open_request(pd_rpc_call *call) {
  count_bytes(call, call->request_buffer, true);
  return pd_rpc_read_buffer(call->request_buffer, &call->request_arena, &call->request);
}

static void on_read(pd_rpc_event *event, PD_UNUSED bool ok) {
  pd_rpc_call *call = PD_CONTAINER_OF(event, pd_rpc_call, reading.event);
  pd_status *status = call->request_buffer ? open_request(call) : NULL;
  // Without memory for the request, it reads as a malformed one.
  if (status) call->request.malformed = true;
  pd_status_release(status);
  call->reading.then(call->reading.context, call->request_buffer != NULL);
}

void pd_rpc_read(pd_rpc_call *call, pd_rpc_then_fn *then, void *context) {
  pd_rpc_drop_request(call);
  call->reading = (stream_step){{on_read}, then, context};
  grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->request_buffer};
  start_batch(call, &op, 1, &call->reading.event);
}

static void on_written(pd_rpc_event *event, bool ok) {
  pd_rpc_call *call = PD_CONTAINER_OF(event, pd_rpc_call, writing.event);
  grpc_byte_buffer_destroy(call->outgoing_buffer);
  call->outgoing_buffer = NULL;
  call->writing.then(call->writing.context, ok);
}

pd_status *pd_rpc_write(pd_rpc_call *call, pd_writer *message, pd_rpc_then_fn *then, void *context) {
  PD_TRY(pd_rpc_make_buffer(message, &call->outgoing_buffer));
  call->writing = (stream_step){{on_written}, then, context};
  grpc_op ops[2];
  start_batch(call, ops, add_send_ops(call, ops), &call->writing.event);
  return NULL;
}

static void dispatch(pd_rpc_call *call) {
  const route *own = call->route;
  pd_status *status = !own->method ? call->server->refuse(pd_rpc_slice_bytes(&call->details.method))
                      : !call->request_buffer ? pd_invalid("the call to %s has no request", own->method->path)
                                              : open_request(call);
  if (status || !own->method) {
    pd_rpc_answer(call, status, NULL);
  } else {
    own->method->handle(own->service, call);
  }
}

static void on_arrived(pd_rpc_event *event, bool ok);

static void post(pd_rpc_call *call, pd_rpc_server *server, const route *own, grpc_completion_queue *queue) {
  *call = (pd_rpc_call){.server = server,
                        .route = own,
                        .queue = queue,
                        .refs = 1,
                        .arrived = {on_arrived},
                        .closed = {on_closed},
                        .answered = {on_answered}};
  pd_cancel_init(&call->cancel);
  atomic_fetch_add(&server->pending.count, 1);
  if (own->method) {
    grpc_server_request_registered_call(server->server, own->registration, &call->call,
                                        &call->details.deadline, &call->metadata, &call->request_buffer,
                                        queue, queue, &call->arrived);
  } else {
    grpc_call_details_init(&call->details);
    grpc_server_request_call(server->server, &call->call, &call->details, &call->metadata, queue, queue,
                             &call->arrived);
  }
}

// Without memory for a successor, the call is dropped and its place posted again, so the method stays served.
static void refuse_and_repost(pd_rpc_call *call) {
  pd_rpc_server *server = call->server;
  grpc_call_cancel_with_status(call->call, GRPC_STATUS_RESOURCE_EXHAUSTED, "out of memory", NULL);
  grpc_call_unref(call->call);
  pd_rpc_drop_request(call);
  grpc_metadata_array_destroy(&call->metadata);
  if (!call->route->method) grpc_call_details_destroy(&call->details);
  post(call, server, call->route, call->queue);
  atomic_fetch_sub(&server->pending.count, 1);
}

static void on_arrived(pd_rpc_event *event, bool ok) {
  pd_rpc_call *call = PD_CONTAINER_OF(event, pd_rpc_call, arrived);
  if (!ok) {
    release_call(call);
    return;
  }
  pd_rpc_call *successor = pd_malloc(sizeof *successor);
  if (!successor) {
    refuse_and_repost(call);
    return;
  }
  post(successor, call->server, call->route, call->queue);
  atomic_fetch_add(&call->server->open_calls.count, 1);
  call->start = pd_now();
  atomic_store_explicit(&call->refs, 2, memory_order_relaxed);
  dispatch(call);
  // A call that was answered at once costs one batch. Only one that waits needs to hear of a cancellation.
  if (atomic_exchange(&call->close_claimed, true)) {
    release_call(call);
  } else {
    grpc_op op = close_op(call);
    pd_rpc_start_batch(call->call, &op, 1, &call->closed);
  }
}

pd_reader pd_rpc_request(const pd_rpc_call *call) {
  return call->request;
}

void pd_rpc_drop_request(pd_rpc_call *call) {
  if (call->request_buffer) grpc_byte_buffer_destroy(call->request_buffer);
  call->request_buffer = NULL;
  call->request = (pd_reader){0};
  pd_arena_clear(&call->request_arena);
}

pd_arena *pd_rpc_arena(pd_rpc_call *call) {
  return &call->arena;
}

pd_cancel *pd_rpc_cancel(pd_rpc_call *call) {
  return &call->cancel;
}

void pd_rpc_abandon(pd_rpc_call *call, pd_status *reason) {
  atomic_fetch_add(&call->refs, 1);
  pd_cancel_fire(&call->cancel, reason);
  release_call(call);
}

// ---- The server ----

static void on_stopped(pd_rpc_event *event, PD_UNUSED bool ok) {
  atomic_fetch_sub(&PD_CONTAINER_OF(event, pd_rpc_server, stopped)->pending.count, 1);
}

pd_status *pd_rpc_server_new(pd_rpc *rpc, pd_rpc_refuse_fn *refuse, pd_rpc_server **out_server) {
  static const pd_rpc_setting settings[] = {
      {GRPC_ARG_ALLOW_REUSEPORT, 0},         // or a second daemon would share the port silently
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},  // clients may set any keep-alive
  };
  pd_rpc_server *server = pd_calloc(1, sizeof *server);
  if (!server) return pd_out_of_memory();
  grpc_arg storage[PD_RPC_MAX_ARGS];
  grpc_channel_args args = pd_rpc_args(settings, PD_COUNT_OF(settings), storage);
  *server = (pd_rpc_server){.rpc = rpc,
                            .server = grpc_server_create(&args, NULL),
                            .refuse = refuse,
                            .routes = &server->unknown,
                            .stopped = {on_stopped}};
  for (int i = 0; i < rpc->thread_count; i++)
    grpc_server_register_completion_queue(server->server, rpc->threads[i].queue, NULL);
  *out_server = server;
  return NULL;
}

void pd_rpc_server_observe(pd_rpc_server *server, const pd_rpc_observer *observer) {
  server->observer = observer;
}

pd_status *pd_rpc_server_add(pd_rpc_server *server, const pd_rpc_method *methods, size_t count,
                             void *service) {
  for (size_t i = 0; i < count; i++) {
    route *added = pd_malloc(sizeof *added);
    if (!added) return pd_out_of_memory();
    *added =
        (route){.next = server->routes,
                .method = &methods[i],
                .service = service,
                .registration = grpc_server_register_method(server->server, methods[i].path, NULL,
                                                            GRPC_SRM_PAYLOAD_READ_INITIAL_BYTE_BUFFER, 0)};
    server->routes = added;
  }
  return NULL;
}

// gRPC gives no reason for a failed bind, and is content if one of a host's addresses binds. So try first.
// An address that this machine does not have, such as ::1 without IPv6, matters only if no other works.
static pd_status *try_binding(const pd_address *address) {
  char port[8];
  snprintf(port, sizeof port, "%d", address->port);
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
  int failure = getaddrinfo(strcmp(address->host, "::") == 0 ? NULL : address->host, port, &hints, &found);
  PD_REQUIRE(!failure, "%s", gai_strerror(failure));
  int error = EADDRNOTAVAIL;
  for (const struct addrinfo *at = found; at && (!error || error == EADDRNOTAVAIL); at = at->ai_next) {
    int probe = socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (probe < 0) continue;
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    int result = bind(probe, at->ai_addr, at->ai_addrlen) == 0 ? 0 : errno;
    if (result != EADDRNOTAVAIL) error = result;
    close(probe);
  }
  freeaddrinfo(found);
  return error ? pd_error(PD_FAILED_PRECONDITION, "%s", strerror(error)) : NULL;
}

pd_status *pd_rpc_server_listen(pd_rpc_server *server, pd_address *address) {
  PD_TRY(pd_status_prefix(try_binding(address), "cannot listen on %s", PD_ADDRESS_TEXT(address)));
  grpc_server_credentials *credentials = grpc_insecure_server_credentials_create();
  int port = grpc_server_add_http2_port(server->server, PD_ADDRESS_TEXT(address), credentials);
  grpc_server_credentials_release(credentials);
  if (!port) return pd_error(PD_FAILED_PRECONDITION, "cannot listen on %s", PD_ADDRESS_TEXT(address));
  address->port = port;
  return NULL;
}

pd_status *pd_rpc_server_start(pd_rpc_server *server) {
  grpc_server_start(server->server);
  for (route *own = server->routes; own; own = own->next) {
    if (server->observer)
      own->meter = server->observer->meter_of(own->method ? own->method->path : "unknown");
    for (int i = 0; i < server->rpc->thread_count * POSTED_CALLS; i++) {
      pd_rpc_call *call = pd_malloc(sizeof *call);
      if (!call) return pd_out_of_memory();
      post(call, server, own, server->rpc->threads[i / POSTED_CALLS].queue);
    }
  }
  return NULL;
}

void pd_rpc_server_free(pd_rpc_server *server, int64_t grace) {
  if (!server) return;
  atomic_fetch_add(&server->pending.count, 1);
  grpc_server_shutdown_and_notify(server->server, server->rpc->threads[0].queue, &server->stopped);
  pd_rpc_tally_wait(&server->open_calls, grace);
  // This also closes idle connections, whose clients would otherwise hold up the shutdown for 20 s.
  grpc_server_cancel_all_calls(server->server);
  pd_rpc_tally_wait(&server->pending, -1);
  grpc_server_destroy(server->server);
  for (route *next, *own = server->routes; own != &server->unknown; own = next) {
    next = own->next;
    pd_free(own);
  }
  pd_free(server);
}
