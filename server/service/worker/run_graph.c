// RunGraph. A call puts its feeds into the step's rendezvous, starts the graph and waits for its fetches.
//
// The calls of a partial run share one execution: the first starts it, each waits for its own fetches only,
// and the last also waits for the end. An ordinary call is both the first and the last.
#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/log_limit.h"
#include "server/net/quota.h"
#include "server/net/worker_codec.h"
#include "server/runtime/exec/executor.h"
#include "server/service/worker/partition_graph.h"
#include "server/service/worker/service.h"
#include "server/service/worker/step_stats.h"

// A client finishes or cleans up each of its partial runs, so only a broken one reaches this.
enum { MAX_PARTIAL_RUNS = 10000 };

// One run of a graph, with all that its calls have in common.
typedef struct graph_execution {
  atomic_int
      refs;  // One for each call, one while it runs, and one while it is among the service's partial runs.
  pd_hash_entry entry;
  pd_session *session;
  pd_plan *plan;
  pd_step *step;      // Held for as long as the execution lives.
  pd_status *status;  // The run's outcome, which is set before `ended` fires.
  // Fires when the run ends, and so wakes the fetches that would otherwise wait for ever. Its reason is the
  // run's error, or pd_would_block() if there was none.
  pd_cancel ended;
  pd_step_stats *stats;  // NULL unless the run is traced.
  // NULL in a partial run. Otherwise the one call, which outlives the run because it waits for the end.
  pd_rpc_call *only_call;
} graph_execution;

typedef struct run_call run_call;

typedef struct awaited_fetch {
  pd_waiter waiter;
  run_call *call;
  pd_status *status;
  pd_tensor *tensor;
} awaited_fetch;

// In the call's arena.
struct run_call {
  pd_worker_service *service;
  pd_rpc_call *rpc;
  size_t feed_bytes;  // Only those of the elements, since names would hide how much a small feed has grown.
  pd_run_graph_request request;
  pd_tensor **feeds;
  awaited_fetch *fetches;
  graph_execution *execution;
  bool waits_for_end;
  atomic_size_t
      awaited;  // Counts the fetches, the end of the run, and `start` itself. At 0 the call is answered.
  pd_cancel_hook on_cancel, on_end;
};

// ---- Executions ----

static void release_execution(graph_execution *execution) {
  if (!execution || atomic_fetch_sub(&execution->refs, 1) != 1) return;
  if (execution->step) pd_step_release(execution->step);
  pd_step_stats_free(execution->stats);
  pd_plan_release(execution->plan);
  pd_session_release(execution->session);
  pd_status_release(execution->status);
  pd_cancel_destroy(&execution->ended);
  pd_free(execution);
}

static void on_run_done(void *context, pd_status *status) {
  graph_execution *execution = context;
  execution->status = status;
  pd_step_end_run(execution->step);
  pd_cancel_fire(&execution->ended, status ? pd_status_retain(status) : pd_would_block());
  release_execution(execution);
}

static void on_node(void *context, const pd_node_event *event) {
  pd_step_stats_add(((graph_execution *)context)->stats, event);
}

static void on_wait(void *context) {
  pd_rpc_call *call = ((graph_execution *)context)->only_call;
  if (call) pd_rpc_stop_expecting(call);
}

static pd_status *new_execution(pd_runtime *runtime, const pd_run_graph_request *request,
                                graph_execution **out_execution) {
  graph_execution *execution = *out_execution = pd_calloc(1, sizeof *execution);
  if (!execution) return pd_out_of_memory();
  execution->refs = 1;
  pd_cancel_init(&execution->ended);
  if (request->record_timeline) PD_TRY(pd_step_stats_new(&execution->stats));
  PD_TRY(pd_runtime_find_session(runtime, request->session_handle, &execution->session));
  execution->plan = pd_session_find_graph(execution->session, request->graph_handle);
  return execution->plan ? NULL : pd_unknown_graph(request->graph_handle);
}

// ---- Partial runs ----

static graph_execution *find_partial_locked(pd_worker_service *service, int64_t step_id) {
  pd_hash_entry *entry = pd_hash_table_find(&service->partial_runs, pd_hash_number((uint64_t)step_id));
  return entry ? PD_CONTAINER_OF(entry, graph_execution, entry) : NULL;
}

// Consumes a reference, and accepts NULL.
static void abandon(graph_execution *execution) {
  if (!execution) return;
  if (!pd_cancel_reason(&execution->ended))
    pd_step_fail(execution->step, pd_error(PD_CANCELLED, "the partial run was abandoned"));
  release_execution(execution);
}

void pd_abandon_partial_run(pd_worker_service *service, int64_t step_id) {
  pthread_mutex_lock(&service->mutex);
  graph_execution *execution = find_partial_locked(service, step_id);
  if (execution) pd_hash_table_remove(&service->partial_runs, &execution->entry);
  pthread_mutex_unlock(&service->mutex);
  abandon(execution);
}

void pd_abandon_partial_runs(pd_worker_service *service, bool all) {
  // Failing a step runs callbacks, so the executions are first chained together and abandoned after the
  // unlock.
  pd_hash_entry *removed = NULL;
  pthread_mutex_lock(&service->mutex);
  for (pd_hash_entry *next, *entry = pd_hash_table_next(&service->partial_runs, NULL); entry; entry = next) {
    next = pd_hash_table_next(&service->partial_runs, entry);
    if (!all && !PD_CONTAINER_OF(entry, graph_execution, entry)->session->closed) continue;
    pd_hash_table_remove(&service->partial_runs, entry);
    entry->next = removed;
    removed = entry;
  }
  pthread_mutex_unlock(&service->mutex);
  for (pd_hash_entry *next; removed; removed = next) {
    next = removed->next;
    abandon(PD_CONTAINER_OF(removed, graph_execution, entry));
  }
}

// The call comes with a fresh execution. If its step has one already, the call joins that, and the fresh one
// goes to `out_unused` for release outside the lock. Otherwise the fresh one becomes the step's.
static pd_status *join_partial_locked(pd_worker_service *service, run_call *call,
                                      graph_execution **out_unused) {
  const pd_run_graph_request *request = &call->request;
  graph_execution *earlier = find_partial_locked(service, request->step_id), *fresh = call->execution;
  if (earlier) {
    PD_REQUIRE(earlier->plan == fresh->plan, "step %" PRId64 " is a partial run of another graph",
               request->step_id);
    *out_unused = fresh;
    call->execution = earlier;
    if (request->is_last_partial_run) {
      // The last call takes over the table's reference.
      pd_hash_table_remove(&service->partial_runs, &earlier->entry);
    } else {
      atomic_fetch_add(&earlier->refs, 1);
    }
    return NULL;
  }
  if (service->partial_runs.count >= MAX_PARTIAL_RUNS) {
    return pd_error(PD_RESOURCE_EXHAUSTED, "%d partial runs are unfinished, which is the limit",
                    MAX_PARTIAL_RUNS);
  }
  PD_TRY(pd_step_begin_run(&service->runtime->steps, request->step_id, &fresh->step));
  if (request->is_last_partial_run) return NULL;
  atomic_fetch_add(&fresh->refs, 1);
  pd_hash_table_insert(&service->partial_runs, &fresh->entry, pd_hash_number((uint64_t)request->step_id));
  return NULL;
}

static pd_status *join_step(pd_worker_service *service, run_call *call, bool *out_is_first) {
  *out_is_first = true;
  if (!call->request.is_partial)
    return pd_step_begin_run(&service->runtime->steps, call->request.step_id, &call->execution->step);
  graph_execution *unused = NULL;
  pthread_mutex_lock(&service->mutex);
  pd_status *status = join_partial_locked(service, call, &unused);
  pthread_mutex_unlock(&service->mutex);
  *out_is_first = unused == NULL;
  release_execution(unused);
  return status;
}

// ---- Answering ----

static void write_trace(const run_call *call, pd_writer *reply) {
  const graph_execution *execution = call->execution;
  if (call->request.record_costs) {
    static pd_log_limit limit;
    pd_log_limited(&limit, PD_LOG_WARNING,
                   "a step asks for a cost graph (build_cost_model), which will lack this task's nodes");
  }
  if (execution->stats)
    pd_write_step_stats(reply, PD_RUN_STEP_STATS, execution->stats, execution->plan, execution->session);
  if (call->request.record_partition_graphs)
    pd_write_partition_graph(reply, PD_RUN_PARTITION_GRAPH, execution->plan, execution->session);
}

// Consumes `status`.
static void answer(run_call *call, pd_status *status) {
  const pd_run_graph_request *request = &call->request;
  pd_writer reply = {0};
  for (size_t i = 0; call->feeds && i < request->feed_count; i++) pd_tensor_release(call->feeds[i]);
  for (size_t i = 0; call->fetches && i < request->fetch_count; i++) {
    if (!status) pd_write_fetched(&reply, request->fetch_keys[i], call->fetches[i].tensor);
    pd_tensor_release(call->fetches[i].tensor);
    pd_status_release(call->fetches[i].status);
  }
  if (!status && request->fetch_count)
    pd_answer_guess_note(&call->execution->plan->answer_size, call->feed_bytes, pd_writer_size(&reply));
  if (!status && call->waits_for_end) write_trace(call, &reply);
  pd_rpc_note_unsent(call->rpc, pd_writer_size(&reply));
  pd_rpc_stop_expecting(call->rpc);
  release_execution(call->execution);
  if (status && request->store_errors_in_response_body) {
    pd_write_run_error(&reply, status);
    pd_rpc_answer_in_body(call->rpc, status, &reply);
  } else {
    pd_rpc_answer(call->rpc, status, &reply);
  }
}

static pd_status *outcome(const run_call *call) {
  if (call->waits_for_end && call->execution->status) return pd_status_retain(call->execution->status);
  for (size_t i = 0; i < call->request.fetch_count; i++) {
    const awaited_fetch *fetch = &call->fetches[i];
    pd_bytes key = call->request.fetch_keys[i];
    PD_REQUIRE(fetch->status != pd_would_block(), "the graph finished without sending %.*s",
               PD_BYTES_ARGS(key));
    if (fetch->status) return pd_status_retain(fetch->status);
    if (!fetch->tensor)
      return pd_error(PD_INTERNAL,
                      "The tensor returned for %.*s was not valid: it is on a branch that was not taken",
                      PD_BYTES_ARGS(key));
  }
  return NULL;
}

static void stop_awaiting_one(run_call *call) {
  if (atomic_fetch_sub(&call->awaited, 1) != 1) return;
  pd_cancel_remove(pd_rpc_cancel(call->rpc), &call->on_cancel);
  answer(call, outcome(call));
}

static void on_fetched(pd_waiter *waiter, pd_status *status, pd_tensor *tensor) {
  awaited_fetch *fetch = PD_CONTAINER_OF(waiter, awaited_fetch, waiter);
  fetch->status = status;
  fetch->tensor = tensor;
  stop_awaiting_one(fetch->call);
}

static void on_end(pd_cancel_hook *hook, PD_UNUSED pd_status *reason) {
  stop_awaiting_one(PD_CONTAINER_OF(hook, run_call, on_end));
}

static void on_cancel(pd_cancel_hook *hook, pd_status *reason) {
  pd_step_fail(PD_CONTAINER_OF(hook, run_call, on_cancel)->execution->step, pd_status_retain(reason));
}

// ---- Starting ----

static bool is_fed(const pd_run_graph_request *request, pd_bytes key) {
  for (size_t i = 0; i < request->feed_count; i++) {
    if (pd_bytes_equal(request->feeds[i].name, key)) return true;
  }
  return false;
}

// Everything that can be refused is refused here, before the step is touched.
static pd_status *prepare(pd_worker_service *service, run_call *call) {
  pd_run_graph_request *request = &call->request;
  pd_arena *arena = pd_rpc_arena(call->rpc);
  PD_TRY(pd_read_run_graph_request(pd_rpc_request(call->rpc), arena, request));
  PD_TRY(pd_request_ids_note(&service->request_ids, request->request_id, "RunGraph"));
  PD_TRY(new_execution(service->runtime, request, &call->execution));
  call->feeds = pd_arena_alloc(arena, request->feed_count, sizeof(pd_tensor *));
  call->fetches = pd_arena_alloc(arena, request->fetch_count, sizeof *call->fetches);
  if (!call->feeds || !call->fetches) return pd_out_of_memory();
  pd_bytes device;
  uint64_t incarnation;
  for (size_t i = 0; i < request->fetch_count; i++) {
    pd_bytes key = request->fetch_keys[i];
    if (pd_plan_sends(call->execution->plan, pd_key_of(key)) || is_fed(request, key)) continue;
    PD_TRY(pd_key_parse(key, &device, &incarnation));
    return pd_error(PD_NOT_FOUND, "no node of the graph sends %.*s", PD_BYTES_ARGS(key));
  }
  for (size_t i = 0; i < request->feed_count; i++) {
    const pd_named_tensor *feed = &request->feeds[i];
    PD_TRY(pd_key_parse(feed->name, &device, &incarnation));
    pd_status *status = pd_tensor_decode(feed->proto, &call->feeds[i]);
    if (status) return pd_status_prefix(status, "the feed %.*s", PD_BYTES_ARGS(feed->name));
    call->feed_bytes += pd_tensor_bytes(call->feeds[i]);
  }
  return NULL;
}

static void start(run_call *call, bool is_first) {
  const pd_run_graph_request *request = &call->request;
  graph_execution *execution = call->execution;
  pd_rendezvous *rendezvous = &execution->step->rendezvous;
  call->waits_for_end = !request->is_partial || request->is_last_partial_run;
  call->awaited = request->fetch_count + (call->waits_for_end ? 1 : 0) + 1;
  pd_cancel_add_or_run(pd_rpc_cancel(call->rpc), &call->on_cancel, on_cancel);
  for (size_t i = 0; i < request->feed_count; i++) {
    pd_status *status = pd_rendezvous_send(rendezvous, pd_key_of(request->feeds[i].name), call->feeds[i]);
    call->feeds[i] = NULL;
    if (status) pd_step_fail(execution->step, status);
  }
  pd_rpc_drop_request(call->rpc);
  for (size_t i = 0; i < request->fetch_count; i++) {
    call->fetches[i].call = call;
    pd_rendezvous_receive(rendezvous, pd_key_of(request->fetch_keys[i]), &execution->ended,
                          &call->fetches[i].waiter, on_fetched);
  }
  if (call->waits_for_end) pd_cancel_add_or_run(&execution->ended, &call->on_end, on_end);
  if (is_first) {
    execution->only_call = request->is_partial ? NULL : call->rpc;
    atomic_fetch_add(&execution->refs, 1);
    pd_run_start(&(pd_run_options){.plan = execution->plan,
                                   .session = execution->session,
                                   .step = execution->step,
                                   .done = on_run_done,
                                   .observe = execution->stats ? on_node : NULL,
                                   .on_wait = on_wait,
                                   .context = execution});
  }
  stop_awaiting_one(call);
}

static void on_answer_room(void *context, bool ok) {
  run_call *call = context;
  bool is_first = false;
  pd_status *status = ok ? join_step(call->service, call, &is_first)
                         : pd_status_retain(pd_cancel_reason(pd_rpc_cancel(call->rpc)));
  if (status) {
    answer(call, status);
  } else {
    start(call, is_first);
  }
}

// The calls of a partial run wait for each other, so none of them may be held back.
static size_t guess_answer(const run_call *call) {
  if (!call->request.fetch_count || call->request.is_partial) return 0;
  return pd_charge_for_answer(pd_answer_guess_get(&call->execution->plan->answer_size, call->feed_bytes));
}

void pd_handle_run_graph(void *service, pd_rpc_call *rpc) {
  run_call *call = pd_arena_alloc(pd_rpc_arena(rpc), 1, sizeof *call);
  if (!call) {
    pd_rpc_answer(rpc, pd_out_of_memory(), NULL);
    return;
  }
  *call = (run_call){.service = service, .rpc = rpc};
  size_t request_bytes = pd_rpc_request(rpc).left;
  pd_status *status = prepare(service, call);
  if (status) {
    answer(call, status);
  } else if (pd_rpc_expect_answer(rpc, guess_answer(call), request_bytes, on_answer_room, call)) {
    on_answer_room(call, true);
  }
}
