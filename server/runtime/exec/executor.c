#include "server/runtime/exec/executor.h"

#include <sys/resource.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/runtime/exec/dataflow.h"
#include "server/runtime/exec/events.h"
#include "server/runtime/graph/function.h"
#include "server/runtime/runtime.h"
#include "server/store/variable/variable.h"
#include "server/trace/profiler.h"

// Handing a node to the pool and getting it back costs about a quarter of this.
#define EXPENSIVE (80 * PD_MICROSECOND)
// A node that used to be cheap may not be with an input of this size.
#define LARGE_INPUT (512 * PD_KIB)
// Movers may stay with the driver if together they take no longer than this.
#define BRIEF_MOVER_TIME (1500 * PD_MICROSECOND)
// A profile of the expensive ops takes the nodes that cost this much, and also those that have a variable or
// a sizeable input.
#define WORTH_PROFILING (10 * PD_MICROSECOND)
// A thread drives one run, with the runs inside it, for about this long. The rest then goes to the back of
// the pool's queue.
#define DRIVING_SLICE (2 * PD_MILLISECOND)
// What each node and each run is taken to use of that time, in nanoseconds, on top of its kernels.
#define NODE_OVERHEAD ((int64_t)20)
#define RUN_OVERHEAD ((int64_t)200)
enum {
  MEASURE_EVERY = 64,     // runs, for cheap nodes: reading the clock twice costs as much as they do
  SIZEABLE_INPUT = 1024,  // elements
  MAX_NESTING = 8,        // of runs driven from inside another's kernel, on one stack
};

typedef struct run_state run_state;

// A node that is out of the driver's hands: on the pool, or asynchronous.
typedef struct node_flight {
  pd_context context;
  pd_task task;
  struct node_flight *next;  // in the inbox
  run_state *run;
  pd_iteration *iteration;
  pd_node *node;
  pd_status *status;
  int64_t start, end;
  bool is_mover;
  pd_waiting waiting;
  pd_resource *awaited;
} node_flight;

struct run_state {
  pd_run_options options;
  const pd_run_options *observed;   // its own or a caller's, whichever has an observer; else NULL
  const pd_run_options *outermost;  // its own, unless it is nested
  // This is NULL while no thread drives the run. Otherwise it is a stack of completed flights, which ends in
  // &inbox_end.
  _Atomic(node_flight *) inbox;
  pd_run_store store;

  // The rest belongs to the driver.
  pd_dataflow flow;
  pd_context context;  // for inline nodes
  pd_task resume;
  size_t in_flight;
  int64_t mover_time;  // what its movers have taken so far
  int64_t start;       // 0 unless the profiler was on
  bool measures_all, failed;
  pd_profile_level profile_level;
  bool is_watched;  // by either of `measures_all` and `profile_level`
};

static node_flight inbox_end;
static _Thread_local int nesting;
static _Thread_local int64_t slice_left;
static _Thread_local bool is_spare_slice;  // thread_has_time_to_spare has said yes in this slice

// The caller undoes this with `nesting--`. Nested runs share one slice of time, so calls and loops cannot
// hold a thread for longer.
static void nest(void) {
  if (nesting++ > 0) return;
  slice_left = DRIVING_SLICE;
  is_spare_slice = false;
}

// ---- Movers: see executor.h ----

PD_INLINE bool works_on_resource(const pd_kernel *kernel) {
  if (!kernel->input_count) return false;
  return kernel->inputs[0].dtype == PD_RESOURCE || kernel->inputs[0].passing != PD_PASS_VALUE;
}

// A thread that has not slept since it was last asked has calls waiting, and needs the pool's help. That is
// no help if it was pre-empted, since the cores are then all busy.
static bool thread_has_time_to_spare(void) {
  static _Thread_local int64_t switches_when_last_asked;
  if (is_spare_slice) return true;
  struct rusage usage = {0};
  getrusage(RUSAGE_THREAD, &usage);
  int64_t switches = usage.ru_nvcsw + usage.ru_nivcsw;
  is_spare_slice = switches != switches_when_last_asked;
  switches_when_last_asked = switches;
  return is_spare_slice;
}

// Notes the size of the node's inputs, and returns whether they are much larger than the last time.
static bool have_inputs_grown(pd_node *node, pd_tensor *const *inputs) {
  size_t bytes = 0;
  for (uint32_t i = 0; i < node->input_count; i++) bytes += inputs[i] ? pd_tensor_bytes(inputs[i]) : 0;
  uint32_t last_bytes = atomic_load_explicit(&node->input_bytes, memory_order_relaxed);
  atomic_store_explicit(&node->input_bytes, (uint32_t)PD_MIN(bytes, UINT32_MAX), memory_order_relaxed);
  return bytes > last_bytes + (size_t)last_bytes / 2;
}

// Whether the driver should run this mover itself. The run's context is set up for the node.
static bool stays_with_driver(const run_state *run, pd_node *node) {
  if (have_inputs_grown(node, run->context.inputs)) return false;
  int64_t expected = atomic_load_explicit(&run->options.plan->mover_time, memory_order_relaxed);
  return expected && expected <= BRIEF_MOVER_TIME && thread_has_time_to_spare();
}

static void note_mover_time(run_state *run, pd_node *node, int64_t duration) {
  run->mover_time += duration;
  // Its next inputs then count as grown. The plan's time would forget a mover on a branch that is seldom
  // taken.
  if (duration > BRIEF_MOVER_TIME) atomic_store_explicit(&node->input_bytes, 0, memory_order_relaxed);
}

// ---- One node ----

static pd_status *read_variable_inputs(pd_context *context) {
  const pd_kernel *kernel = context->kernel;
  for (uint32_t i = 0; i < kernel->input_count; i++) {
    pd_tensor *input = context->inputs[i];
    if (!input || input->dtype != PD_VARIABLE_REF || kernel->inputs[i].passing != PD_PASS_VALUE) continue;
    PD_TRY(pd_variable_read(pd_variable_ref_of(input), context->may_block, &context->inputs[i]));
    pd_tensor_release(input);
  }
  return NULL;
}

PD_INLINE pd_status *check_outputs(const pd_node *node, pd_tensor *const *outputs) {
  for (uint32_t i = 0; i < node->output_count; i++) {
    pd_port port = node->kernel->outputs[i];
    if (PD_LIKELY(outputs[i] && outputs[i]->dtype == port.dtype)) continue;
    if (!outputs[i]) {
      if (!(node->flags & PD_OP_DEAD_OUTPUTS))
        return pd_error(PD_INTERNAL, "the kernel did not set output %u", i);
    } else if (outputs[i]->dtype != PD_VARIABLE_REF || port.passing == PD_PASS_VALUE) {
      return pd_invalid("output %u has type %s, but the node declares %s", i,
                        pd_dtype_name(outputs[i]->dtype), pd_dtype_name(port.dtype));
    }
  }
  return NULL;
}

static void record_time(pd_node *node, int64_t start, int64_t end) {
  if (node->flags & PD_OP_CHEAP) return;
  // The sample is capped, so that one pre-empted execution does not make a node expensive.
  int64_t sample = PD_MIN(end - start, 3 * EXPENSIVE);
  int64_t old = atomic_load_explicit(&node->cost, memory_order_relaxed);
  int64_t average = old == PD_COST_UNKNOWN ? sample : (3 * old + sample) / 4;
  atomic_store_explicit(&node->cost, (uint32_t)average, memory_order_relaxed);
}

static void report(const run_state *run, const pd_node_event *event, bool to_profiler) {
  if (run->observed) run->observed->observe(run->observed->context, event);
  if (to_profiler) pd_profile_node(run->options.plan, event);
}

static void fail(run_state *run, const pd_node *node, pd_status *status) {
  run->failed = true;
  if (run->options.plan->function) status = pd_function_blame(status, run->options.plan->function);
  pd_step_fail(run->options.step, pd_status_at_node(status, node->name));
}

// `ran` is false for a dead node that was passed over.
PD_INLINE void complete(run_state *run, pd_iteration *iteration, const pd_node *node, pd_status *status,
                        bool dead, bool ran) {
  pd_tensor **inputs = iteration->slots + node->first_slot;
  if (ran && !status) status = check_outputs(node, inputs + node->input_count);
  for (uint32_t i = 0; i < node->input_count; i++) {
    pd_tensor_release(inputs[i]);
    inputs[i] = NULL;
  }
  if (PD_LIKELY(!status && !run->failed)) status = pd_dataflow_finish(&run->flow, iteration, node, dead);
  if (PD_UNLIKELY(status)) fail(run, node, status);
}

// ---- Flights ----

static void drive(run_state *run, bool on_pool);

// Leaves the flight in the inbox, and returns whether that made this thread the driver.
static bool hand_back(node_flight *flight, pd_status *status) {
  run_state *run = flight->run;
  flight->status = status;
  flight->end = pd_now();
  bool profiling = pd_profile_level_now() != PD_PROFILE_OFF;
  if (PD_UNLIKELY(run->observed || profiling)) {
    pd_node_event event = {flight->node, flight->start, flight->end, &flight->context};
    report(run, &event, profiling);
  }
  node_flight *top = atomic_load_explicit(&run->inbox, memory_order_relaxed);
  do {
    flight->next = top ? top : &inbox_end;
  } while (!atomic_compare_exchange_weak(&run->inbox, &top, flight));
  return top == NULL;
}

static void stop_waiting(node_flight *flight) {
  pd_waiting_end(&flight->waiting);
  pd_resource_release(flight->awaited);
  flight->awaited = NULL;
}

void pd_context_waits_for(pd_context *context, pd_wait_facts facts) {
  node_flight *flight = PD_CONTAINER_OF(context, node_flight, context);
  stop_waiting(flight);
  facts.node = flight->node->name;
  facts.op = context->kernel->op->def->name;
  facts.step_id = context->step->id;
  pd_waiting_begin(&flight->waiting, &facts);
  const pd_run_options *outermost = flight->run->outermost;
  if (outermost->on_wait) outermost->on_wait(outermost->context);
}

pd_waiting *pd_context_waiting(pd_context *context) {
  return &PD_CONTAINER_OF(context, node_flight, context)->waiting;
}

void pd_context_waits_on(pd_context *context, const char *kind, pd_resource *resource) {
  pd_resource_retain(resource);
  pd_context_waits_for(context, (pd_wait_facts){.kind = kind, .key = resource->key.name});
  PD_CONTAINER_OF(context, node_flight, context)->awaited = resource;
}

void pd_context_finish(pd_context *context, pd_status *status) {
  node_flight *flight = PD_CONTAINER_OF(context, node_flight, context);
  run_state *run = flight->run;
  stop_waiting(flight);
  if (hand_back(flight, status)) drive(run, false);
}

// Runs on the pool, where waiting for a lock is allowed. Returns whether this thread became the driver.
static bool fly(node_flight *flight) {
  pd_context *context = &flight->context;
  pd_status *status = pd_status_retain(pd_cancel_reason(&context->step->cancel));
  flight->start = pd_now();
  if (!status) status = read_variable_inputs(context);
  if (!status && pd_kernel_is_async(context->kernel)) {
    context->kernel->op->def->start(context);
    return false;
  }
  if (!status && !(flight->node->flags & PD_OP_ON_DRIVER)) status = context->kernel->compute(context);
  return hand_back(flight, status);
}

static void fly_on_pool(pd_task *task) {
  node_flight *flight = PD_CONTAINER_OF(task, node_flight, task);
  run_state *run = flight->run;
  nest();
  if (fly(flight)) drive(run, true);
  nesting--;
}

// Copies the run's context, which is set up for the node. Fails the run if there is no memory.
static node_flight *new_flight(run_state *run, pd_iteration *iteration, pd_node *node) {
  node_flight *flight = pd_malloc(sizeof *flight);
  if (!flight) {
    fail(run, node, pd_out_of_memory());
    return NULL;
  }
  *flight = (node_flight){.context = run->context, .run = run, .iteration = iteration, .node = node};
  run->in_flight++;
  return flight;
}

static void land_all(run_state *run, node_flight *stack) {
  node_flight *in_order = NULL;
  for (node_flight *next; stack != &inbox_end; stack = next) {
    next = stack->next;
    stack->next = in_order;
    in_order = stack;
  }
  for (node_flight *next, *flight = in_order; flight; flight = next) {
    next = flight->next;
    if (!flight->status && flight->node->flags & PD_OP_ON_DRIVER)
      flight->status = flight->node->kernel->compute(&flight->context);
    record_time(flight->node, flight->start, flight->end);
    // A mover takes longer on the pool, where its bytes are further away and it may wait for a lock.
    if (flight->is_mover) note_mover_time(run, flight->node, (flight->end - flight->start) * 2 / 3);
    complete(run, flight->iteration, flight->node, flight->status, flight->context.is_dead, true);
    run->in_flight--;
    pd_free(flight);
  }
}

// ---- Driving ----

// Runs a node here, or starts it. Returns pd_would_block() if it belongs on the pool, else NULL.
PD_INLINE pd_status *try_inline(run_state *run, pd_iteration *iteration, pd_node *node, int64_t cost,
                                bool *out_is_mover) {
  pd_context *context = &run->context;
  const pd_kernel *kernel = node->kernel;
  bool has_variable = false, has_sizeable_input = false, has_large_input = false;
  for (uint32_t i = 0; i < node->input_count; i++) {
    const pd_tensor *input = context->inputs[i];
    if (PD_LIKELY(!input || (input->dtype != PD_VARIABLE_REF && input->count < SIZEABLE_INPUT))) continue;
    has_sizeable_input = true;
    has_variable |= input->dtype == PD_VARIABLE_REF;
    has_large_input |= pd_tensor_bytes(input) >= LARGE_INPUT;
  }
  bool may_be_slow = !(node->flags & PD_OP_CHEAP) && !pd_kernel_is_async(kernel);
  bool is_expensive = may_be_slow && (cost > EXPENSIVE || has_large_input);
  *out_is_mover = is_expensive && (has_large_input || works_on_resource(kernel));
  if (is_expensive && !(*out_is_mover && stays_with_driver(run, node))) return pd_would_block();

  bool measure = is_expensive || (may_be_slow && cost > EXPENSIVE / 40), to_profiler = false;
  if (PD_UNLIKELY(run->is_watched)) {
    bool is_notable = has_sizeable_input || cost > WORTH_PROFILING ||
                      (node->input_count && kernel->inputs[0].dtype == PD_RESOURCE);
    to_profiler = run->profile_level == PD_PROFILE_ALL || (run->profile_level && may_be_slow && is_notable);
    measure |= run->measures_all || to_profiler;
  }
  int64_t start = measure || pd_kernel_is_async(kernel) ? pd_now() : 0;
  pd_status *status = has_variable ? read_variable_inputs(context) : NULL;
  if (PD_UNLIKELY(pd_kernel_is_async(kernel)) && !status) {
    node_flight *flight = new_flight(run, iteration, node);
    if (!flight) return NULL;
    flight->start = start;
    kernel->op->def->start(&flight->context);
    return NULL;
  }
  if (!status) status = kernel->compute(context);
  if (PD_UNLIKELY(status) && status == pd_would_block()) return status;
  if (measure) {
    pd_node_event event = {node, start, pd_now(), context};
    record_time(node, start, event.end);
    if (is_expensive) {
      note_mover_time(run, node, event.end - start);
      slice_left -= event.end - start;
    }
    report(run, &event, to_profiler);
  }
  complete(run, iteration, node, status, context->is_dead, true);
  return NULL;
}

static void hand_over(run_state *run, pd_iteration *iteration, pd_node *node, bool is_mover,
                      node_flight **kept) {
  node_flight *flight = new_flight(run, iteration, node);
  if (!flight) return;
  flight->context.may_block = true;
  flight->is_mover = is_mover;
  if (kept && !*kept) {
    *kept = flight;
  } else {
    pd_pool_submit(run->context.pool, &flight->task, fly_on_pool);
  }
}

// Returns false if the slice of time ran out first. A thread of the pool passes `kept`, and gets there the
// first expensive node, to run it itself.
static bool run_ready_nodes(run_state *run, int64_t *slice, node_flight **kept) {
  pd_context *context = &run->context;
  pd_iteration *iteration;
  for (uint32_t index; run->flow.first_scheduled && !run->failed;) {
    if (PD_UNLIKELY(*slice < 0)) return false;
    run->failed = pd_cancel_reason(&context->step->cancel) != NULL;
    if (run->failed || !pd_dataflow_take(&run->flow, &iteration, &index)) break;
    pd_node *node = (pd_node *)&iteration->nodes[index];
    *slice -= NODE_OVERHEAD;
    context->is_dead = iteration->states[index].dead && node->role != PD_ROLE_TRIGGER;
    if (PD_UNLIKELY(context->is_dead) && !(node->flags & PD_OP_RUNS_DEAD)) {
      complete(run, iteration, node, NULL, true, false);
      continue;
    }
    context->kernel = node->kernel;
    context->inputs = iteration->slots + node->first_slot;
    context->outputs = context->inputs + node->input_count;
    context->frame_id = iteration->frame_id;
    context->iteration = iteration->number;
    context->read_mode = node->read_mode;
    int64_t cost = atomic_load_explicit(&node->cost, memory_order_relaxed);
    if (node->kernel->compute) *slice -= PD_MIN(cost, EXPENSIVE);
    bool is_mover;
    if (try_inline(run, iteration, node, cost, &is_mover)) hand_over(run, iteration, node, is_mover, kept);
  }
  return true;
}

static void finish(run_state *run) {
  pd_run_options options = run->options;
  pd_status *status = run->failed ? pd_status_retain(pd_cancel_reason(&options.step->cancel)) : NULL;
  if (PD_UNLIKELY(run->start)) pd_profile_run(&options, run->start);
  if (PD_UNLIKELY(run->mover_time) && !run->failed)
    atomic_store_explicit(&options.plan->mover_time, run->mover_time, memory_order_relaxed);
  pd_dataflow_clear(&run->flow);
  pd_store_free(run->store);
  pd_free(run);
  options.done(options.context, status);
}

static void resume_on_pool(pd_task *task) {
  drive(PD_CONTAINER_OF(task, run_state, resume), true);
}

// Drives until the run ends, or has only nodes in flight, or goes to the pool. The caller is then no longer
// the driver and must not touch the run. It may get back a flight, which it must run.
static node_flight *drive_until_idle(run_state *run, int64_t *slice, bool on_pool) {
  node_flight *kept = NULL;
  pd_pool *pool = run->context.pool;
  for (;;) {
    run->profile_level = pd_profile_level_now();
    run->is_watched = run->measures_all || run->profile_level;
    if (atomic_load_explicit(&run->inbox, memory_order_relaxed) != &inbox_end) {
      land_all(run, atomic_exchange(&run->inbox, &inbox_end));
    }
    bool is_idle = run_ready_nodes(run, slice, on_pool ? &kept : NULL);
    if (is_idle && !run->in_flight) {
      finish(run);
      return NULL;
    }
    pd_call_frame *frame = run->options.call_frame;
    if (frame && frame->on_pause) frame->on_pause(frame);
    if (!is_idle) {
      if (kept) pd_pool_submit(pool, &kept->task, fly_on_pool);
      pd_pool_submit(pool, &run->resume, resume_on_pool);
      return NULL;
    }
    node_flight *empty = &inbox_end;
    if (atomic_compare_exchange_strong(&run->inbox, &empty, NULL)) return kept;
  }
}

static void drive(run_state *run, bool on_pool) {
  if (nesting >= MAX_NESTING) {
    pd_pool_submit(run->context.pool, &run->resume, resume_on_pool);
    return;
  }
  nest();
  slice_left -= RUN_OVERHEAD;
  for (bool is_driver = true; is_driver;) {
    node_flight *kept = drive_until_idle(run, &slice_left, on_pool);
    is_driver = kept && fly(kept);
  }
  nesting--;
}

void pd_run_start(const pd_run_options *options) {
  run_state *run = pd_malloc(sizeof *run);
  if (!run) {
    pd_step_fail(options->step, pd_out_of_memory());
    options->done(options->context, pd_out_of_memory());
    return;
  }
  unsigned earlier_runs = atomic_fetch_add_explicit(&options->plan->runs, 1, memory_order_relaxed);
  *run = (run_state){.options = *options,
                     .inbox = &inbox_end,
                     .context = {.session = options->session,
                                 .step = options->step,
                                 .call_frame = options->call_frame,
                                 .run_store = options->run_store ? options->run_store : &run->store,
                                 .pool = options->session->runtime->pool},
                     .start = pd_profile_level_now() ? pd_now() : 0};
  const run_state *outer =
      options->caller ? PD_CONTAINER_OF(options->caller, node_flight, context)->run : NULL;
  run->outermost = outer ? outer->outermost : &run->options;
  if (outer) run->observed = outer->observed;
  if (options->observe) run->observed = &run->options;
  run->measures_all = run->observed || earlier_runs % MEASURE_EVERY == 1;
  bool each_node = run->observed || pd_profile_level_now() == PD_PROFILE_ALL;
  pd_status *status =
      pd_dataflow_init(&run->flow, each_node ? options->plan->root : options->plan->fused_root);
  if (status) pd_step_fail(options->step, status);
  run->failed = pd_cancel_reason(&options->step->cancel) != NULL;
  drive(run, false);
}
