// Enqueue and StreamingEnqueue. The items of a call run one after another, and the first to fail ends it.
//
// A stream is read one request at a time, so gRPC's flow control holds back a client that runs ahead. An idle
// stream holds no context, which can therefore expire.
#include "server/service/eager/run.h"
#include "server/service/eager/service.h"

// After this many items of one request, the rest go to the back of the pool's queue.
enum { ITEMS_IN_A_TURN = 64 };

// In the call's arena.
typedef struct queue {
  pd_eager_service *service;
  pd_rpc_call *call;
  bool is_stream;

  // For one request.
  pd_eager_context *context;
  pd_reader items;
  pd_writer reply;
  pd_status *status;
  pd_task task;

  // For one item.
  pd_arena arena;
  pd_eager_run run;
  atomic_int unmet;  // see start_operation
} queue;

// ---- Items that are done at once ----

static pd_status *release_handle(queue *own, pd_reader body) {
  pd_remote_handle handle;
  PD_TRY(pd_read_remote_handle(body, &handle));
  return pd_handles_drop(&own->context->handles, handle.id) ? NULL : pd_unknown_handle(handle.id);
}

static pd_status *keep_tensors(queue *own, pd_reader body) {
  pd_sent_tensors sent;
  int device;
  PD_TRY(pd_read_sent_tensors(body, &own->arena, &sent));
  PD_TRY(pd_session_find_device(own->context->session, sent.device, &device));
  for (size_t i = 0; i < sent.count; i++) {
    pd_tensor *tensor;
    PD_TRY(pd_status_prefix(pd_tensor_decode(sent.protos[i], &tensor), "sent tensor %zu", i));
    pd_status *status =
        pd_handles_put(&own->context->handles, (pd_handle_id){sent.op_id, (int32_t)i}, tensor);
    pd_tensor_release(tensor);
    PD_TRY(status);
  }
  return NULL;
}

static pd_status *register_function(queue *own, pd_reader body) {
  pd_registration registration;
  PD_TRY(pd_read_registration(body, &registration));
  return pd_eager_functions_register(&own->context->functions, &registration, &own->arena);
}

static pd_status *remove_function(queue *own, pd_reader body) {
  pd_bytes name;
  PD_TRY(pd_read_removal(body, &own->arena, &name));
  if (pd_eager_functions_remove(&own->context->functions, name))
    pd_programs_drop_callers(&own->context->ops, name);
  return NULL;
}

static pd_status *clean_up_function(queue *own, pd_reader body) {
  int64_t step_id;
  PD_TRY(pd_read_cleanup(body, &step_id));
  pd_eager_context_clean_up(own->context, step_id);
  return NULL;
}

static pd_status *take_item(queue *own, pd_reader item, bool *out_is_operation) {
  pd_item_kind kind;
  pd_reader body;
  PD_TRY(pd_read_item(item, &kind, &body));
  *out_is_operation = kind == PD_ITEM_OPERATION;
  switch (kind) {
    case PD_ITEM_OPERATION: return pd_read_operation(body, &own->arena, &own->run.operation);
    case PD_ITEM_DECREF: return release_handle(own, body);
    case PD_ITEM_SEND_TENSOR: return keep_tensors(own, body);
    case PD_ITEM_REGISTER_FUNCTION: return register_function(own, body);
    case PD_ITEM_REMOVE_FUNCTION: return remove_function(own, body);
    case PD_ITEM_CLEAN_UP_FUNCTION: return clean_up_function(own, body);
    case PD_ITEM_SYNC: return NULL;
    case PD_ITEM_SEND_PACKED_HANDLE: break;
  }
  return pd_error(PD_UNIMPLEMENTED,
                  "paramd takes no packed handles: place a mirrored variable on TensorFlow tasks");
}

// ---- Requests ----

static void begin_request(queue *own);

static void on_read(void *context, bool ok) {
  queue *own = context;
  if (ok) {
    begin_request(own);
  } else {
    pd_rpc_answer(own->call, NULL, NULL);
  }
}

static void on_written(void *context, bool ok) {
  queue *own = context;
  if (ok) {
    pd_rpc_read(own->call, on_read, own);
  } else {
    pd_rpc_answer(own->call, pd_error(PD_CANCELLED, "the client has gone"), NULL);
  }
}

static void end_request(queue *own) {
  pd_writer reply = own->reply;
  pd_status *status = own->status;
  pd_eager_context_release(own->context);
  if (own->is_stream && !status) {
    status = pd_rpc_write(own->call, &reply, on_written, own);
    if (!status) return;
  }
  pd_rpc_answer(own->call, status, &reply);
}

static void end_item(queue *own) {
  if (!own->status) pd_write_item_results(&own->reply, &own->run.results);
  pd_eager_run_clear(&own->run);
  pd_arena_clear(&own->arena);
}

static void work(queue *own);

static void on_operation_done(pd_eager_run *run, pd_status *status) {
  queue *own = PD_CONTAINER_OF(run, queue, run);
  own->status = status;
  end_item(own);
  if (atomic_fetch_sub(&own->unmet, 1) == 1) work(own);
}

// The start of an operation and its end meet at `unmet`, and the later one goes on. So an operation that ends
// at once, for which this returns true, adds nothing to the stack.
static bool start_operation(queue *own) {
  own->unmet = 2;
  pd_eager_run_start(&own->run);
  return atomic_fetch_sub(&own->unmet, 1) == 1;
}

static void work_on_pool(pd_task *task) {
  work(PD_CONTAINER_OF(task, queue, task));
}

static void work(queue *own) {
  pd_reader item;
  for (int turn = 0; !own->status && pd_next_item(&own->items, &item); turn++) {
    own->run = (pd_eager_run){.context = own->context,
                              .arena = &own->arena,
                              .cancel = pd_rpc_cancel(own->call),
                              .done = on_operation_done};
    bool is_operation = false;
    own->status = take_item(own, item, &is_operation);
    if (own->status || !is_operation) {
      end_item(own);
    } else if (!start_operation(own)) {
      return;
    }
    if (turn < ITEMS_IN_A_TURN) continue;
    pd_pool_submit(own->service->runtime->pool, &own->task, work_on_pool);
    return;
  }
  end_request(own);
}

static void begin_request(queue *own) {
  uint64_t context_id;
  own->context = NULL;
  own->items = pd_rpc_request(own->call);
  own->reply = (pd_writer){0};
  own->status = pd_read_context_id(own->items, &context_id);
  if (!own->status) own->status = pd_eager_contexts_find(own->service, context_id, &own->context);
  work(own);
}

static void open_queue(pd_eager_service *service, pd_rpc_call *call, bool is_stream) {
  queue *own = pd_arena_alloc(pd_rpc_arena(call), 1, sizeof *own);
  if (!own) {
    pd_rpc_answer(call, pd_out_of_memory(), NULL);
    return;
  }
  own->service = service;
  own->call = call;
  own->is_stream = is_stream;
  begin_request(own);
}

void pd_handle_enqueue(void *service, pd_rpc_call *call) {
  open_queue(service, call, false);
}

void pd_handle_streaming_enqueue(void *service, pd_rpc_call *call) {
  open_queue(service, call, true);
}
