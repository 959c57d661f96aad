#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/kernels/framework/support.h"
#include "tests/unit/graphs.h"

// ---- Ops for the tests ----

static _Atomic int64_t recorded_sum;
static atomic_int recorded_count;
static _Atomic(pd_context *) parked[2000];
static atomic_int parked_count;
static atomic_bool slow_is_quick;
static _Atomic int64_t update_duration;

static pd_status *record(pd_context *context) {
  recorded_sum += pd_tensor_int(context->inputs[0], 0);
  recorded_count++;
  return NULL;
}

static pd_status *slow(pd_context *context) {
  if (!slow_is_quick) usleep(300);
  pd_output_forward(context, 0, 0);
  return NULL;
}

// It spins, since a sleep would show that its thread has time to spare.
static pd_status *slow_update(PD_UNUSED pd_context *context) {
  for (int64_t end = pd_now() + update_duration; pd_now() < end;) {
  }
  return NULL;
}

static pd_status *refuse(pd_context *context) {
  return pd_error((pd_code)pd_attr_int(pd_attrs_of(context), "code"), "failed on purpose");
}

static void park(pd_context *context) {
  parked[parked_count++] = context;
}

static void resume(pd_context *context) {
  context->outputs[0] = pd_tensor_retain(context->inputs[0]);
  pd_context_finish(context, NULL);
}

typedef struct later_task {
  pd_task task;
  pd_context *context;
} later_task;

static void finish_later(pd_task *task) {
  pd_context *context = PD_CONTAINER_OF(task, later_task, task)->context;
  pd_free(task);
  resume(context);
}

static void start_later(pd_context *context) {
  later_task *later = pd_malloc(sizeof *later);
  if (!later) {
    pd_context_finish(context, pd_out_of_memory());
    return;
  }
  later->context = context;
  pd_pool_submit(context->pool, &later->task, finish_later);
}

#define THROUGH "x:int32 -> y:int32"
static const pd_op_def ops[] = {
    PD_OP("Record", "x:int32 ->", "", .compute = record, .flags = PD_OP_CHEAP),
    PD_OP("Slow", THROUGH, "", .compute = slow),
    PD_OP("Fail", THROUGH, "code:int", .compute = refuse, .flags = PD_OP_CHEAP),
    PD_OP("SlowUpdate", "variable:resource x:int32 ->", "", .compute = slow_update),
    PD_OP("Park", THROUGH, "", .start = park),
    PD_OP("AtOnce", THROUGH, "", .start = resume),
    PD_OP("Later", THROUGH, "", .start = start_later),
};
static const pd_op_family test_ops = {"test", ops, PD_COUNT_OF(ops)};

static void clean_up(pd_runtime *runtime, pd_plan *plan) {
  pd_plan_release(plan);
  ck_assert_uint_eq(pd_steps_count(&runtime->steps), 0);
  pd_runtime_free(runtime);
}

// ---- Asynchronous kernels ----

static int observed_async;

static void count_async(PD_UNUSED void *context, const pd_node_event *event) {
  observed_async += pd_kernel_is_async(event->node->kernel) && event->end - event->start >= PD_MILLISECOND;
}

TEST(asynchronous_kernels_hold_no_thread_and_complete_like_others) {
  enum { WAITERS = 1000 };
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  for (int i = 0; i < WAITERS; i++) {
    add_node(&graph, "park%d = Park one", i);
    add_node(&graph, "record%d = Record park%d", i, i);
  }
  pd_plan *plan = compile(runtime, &graph);
  test_run run = {.observe = count_async};
  start_run(&run, runtime, plan);
  while (!parked[WAITERS - 1]) usleep(100);
  pd_tensor *input = parked[0]->inputs[0];
  ck_assert_int_eq(input->refs, WAITERS + 1);
  usleep(1000);
  for (int i = 0; i < WAITERS; i++) resume(parked[i]);
  ASSERT_OK(finish_run(&run));
  ck_assert(recorded_sum == WAITERS && observed_async == WAITERS && input->refs == 1);
  clean_up(runtime, plan);
}

LOOP_TEST(an_asynchronous_kernels_outputs_are_checked, 2) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_node(&graph, "parked = Park one");
  pd_plan *plan = compile(runtime, &graph);
  test_run run = {0};
  start_run(&run, runtime, plan);
  if (_i) ASSERT_OK(pd_tensor_new_zeros(PD_FLOAT32, PD_SCALAR, &parked[0]->outputs[0]));
  pd_context_finish(parked[0], NULL);
  ASSERT_ERROR(finish_run(&run), _i ? PD_INVALID_ARGUMENT : PD_INTERNAL, "[[{{node parked}}]]");
  clean_up(runtime, plan);
}

TEST(the_first_error_wins_and_the_run_waits_for_what_is_in_flight) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_node(&graph, "parked = Park one");
  add_node(&graph, "never = Record parked");
  add_node(&graph, "first = Fail one code=%d", PD_OUT_OF_RANGE);
  pd_plan *plan = compile(runtime, &graph);
  test_run run = {0};
  start_run(&run, runtime, plan);
  ck_assert(pd_cancel_reason(&run.step->cancel) && sem_trywait(&run.finished) != 0);
  pd_context_finish(parked[0], pd_invalid("second"));
  ASSERT_ERROR(finish_run(&run), PD_OUT_OF_RANGE, "failed on purpose\n\t [[{{node first}}]]");
  ck_assert_int_eq(recorded_count, 0);
  clean_up(runtime, plan);
}

// ---- Where nodes run ----

static bool slow_ran_on_pool;

static void note_place(PD_UNUSED void *context, const pd_node_event *event) {
  if (strcmp(event->node->name, "slow") == 0) slow_ran_on_pool = event->context->may_block;
}

static void run_until_place_is(bool on_pool, pd_runtime *runtime, pd_plan *plan) {
  for (int runs = 0; runs < 2 || slow_ran_on_pool != on_pool; runs++) {
    ck_assert_int_lt(runs, 500);
    test_run run = {.observe = note_place};
    start_run(&run, runtime, plan);
    ASSERT_OK(finish_run(&run));
  }
}

TEST(measured_cost_moves_a_node_between_inline_and_the_pool) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_node(&graph, "slow = Slow one");
  pd_plan *plan = compile(runtime, &graph);
  for (int phase = 0; phase < 4; phase++) {
    slow_is_quick = phase % 2;
    run_until_place_is(!slow_is_quick, runtime, plan);
  }
  clean_up(runtime, plan);
}

// Returns whether the update ran on the pool. The thread sleeps first, so that it has time to spare.
static bool run_slow_update(pd_runtime *runtime, pd_plan *plan, int64_t count) {
  pd_tensor *argument;
  ASSERT_OK(pd_tensor_new(PD_INT32, PD_DIMS(count), &argument));
  pd_call_frame frame = {.arguments = &argument, .argument_count = 1};
  test_run run = {.observe = note_place, .call_frame = &frame};
  usleep(200);
  start_run(&run, runtime, plan);
  ASSERT_OK(finish_run(&run));
  pd_tensor_release(argument);
  return slow_ran_on_pool;
}

static void update_until_inline(pd_runtime *runtime, pd_plan *plan, int64_t count) {
  for (int runs = 0; run_slow_update(runtime, plan, count); runs++) ck_assert_int_lt(runs, 500);
}

TEST(a_mover_stays_with_the_driver_only_while_it_is_brief) {
  enum { LARGE = 1 << 18 };
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "v = VarHandleOp dtype=int32 shape=?");
  add_node(&graph, "x = _Arg T=int32 index=0");
  add_node(&graph, "slow = SlowUpdate v x");
  pd_plan *plan = compile(runtime, &graph);
  update_duration = 200 * PD_MICROSECOND;
  ck_assert_msg(run_slow_update(runtime, plan, LARGE), "its cost is not known yet");
  update_until_inline(runtime, plan, LARGE);
  ck_assert_msg(run_slow_update(runtime, plan, 2 * (int64_t)LARGE), "its input has grown");
  update_until_inline(runtime, plan, LARGE);
  update_duration = 5 * PD_MILLISECOND;
  run_slow_update(runtime, plan, LARGE);
  for (int runs = 0; runs < 3; runs++) ck_assert_msg(run_slow_update(runtime, plan, LARGE), "it takes long");
  plan->mover_time = 200 * PD_MICROSECOND;  // as after a run that took another branch
  ck_assert_msg(run_slow_update(runtime, plan, LARGE), "it took long when it last ran");
  clean_up(runtime, plan);
}

// Stores the variable "v" with the value 5. The caller unlocks and releases it.
static pd_update lock_new_variable(pd_runtime *runtime, const pd_resource_kind *kind) {
  pd_resource_key key = {kind->code, 0, pd_bytes_of("ps"), pd_bytes_of("v")};
  pd_variable *variable;
  ASSERT_OK(pd_variable_new(kind, &key, PD_INT32, PD_ANY_SHAPE, &variable));
  ck_assert_ptr_eq(pd_store_add(runtime->store, &variable->resource), variable);
  pd_update update = {.count = 1, .variables = {variable}};
  pd_tensor *five;
  ASSERT_OK(pd_tensor_new_from(PD_INT32, PD_SCALAR, &(int32_t){5}, &five));
  ASSERT_OK(pd_update_lock(&update, true));
  pd_update_replace(&update, five);
  pd_tensor_release(five);
  return update;
}

TEST(an_update_of_a_locked_variable_does_not_block_the_caller) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "v = VarHandleOp dtype=int32 shape=?");
  add_node(&graph, "count = ResourceCountUpTo v T=int32 limit=9");
  add_node(&graph, "record = Record count");
  pd_plan *plan = compile(runtime, &graph);
  pd_update update = lock_new_variable(runtime, &pd_resource_variable_kind);
  test_run run = {0};
  start_run(&run, runtime, plan);
  ck_assert_int_eq(recorded_count, 0);
  pd_update_unlock(&update);
  ASSERT_OK(finish_run(&run));
  ck_assert_int_eq(recorded_sum, 5);
  pd_resource_release(update.variables[0]);
  clean_up(runtime, plan);
}

// ---- Results ----

static atomic_int results_given, results_at_pause, pauses;
static sem_t result_entered, result_may_return;

static void count_result(PD_UNUSED pd_call_frame *frame, PD_UNUSED uint32_t index, pd_tensor *value) {
  pd_tensor_release(value);
  results_given++;
}

static void note_pause(PD_UNUSED pd_call_frame *frame) {
  results_at_pause = results_given;
  pauses++;
}

TEST(a_run_that_waits_pauses_once_after_the_results_that_are_ready) {
  enum { READY = 50 };
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_node(&graph, "parked = Park one");
  for (int i = 0; i < READY; i++) add_node(&graph, "r%d = _Retval one T=int32 index=%d", i, i);
  add_node(&graph, "late = _Retval parked T=int32 index=%d", READY);
  pd_plan *plan = compile(runtime, &graph);
  pd_call_frame frame = {.result_count = READY + 1, .set_result = count_result, .on_pause = note_pause};
  test_run run = {.call_frame = &frame};
  start_run(&run, runtime, plan);
  ck_assert(pauses == 1 && results_at_pause == READY);
  resume(parked[0]);
  ASSERT_OK(finish_run(&run));
  ck_assert(pauses == 1 && results_given == READY + 1);
  clean_up(runtime, plan);
}

static void hold_first_result(pd_call_frame *frame, uint32_t index, pd_tensor *value) {
  if (index == 0) {
    sem_post(&result_entered);
    sem_wait(&result_may_return);
  }
  count_result(frame, index, value);
}

TEST(results_come_one_at_a_time_when_a_variable_is_read_on_the_pool) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "v = VariableV2 dtype=int32 shape=?");
  add_node(&graph, "held = _Retval v T=int32 index=0");
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_node(&graph, "parked = Park one");
  add_node(&graph, "other = _Retval parked T=int32 index=1");
  pd_plan *plan = compile(runtime, &graph);
  sem_init(&result_entered, 0, 0);
  sem_init(&result_may_return, 0, 0);
  pd_update update = lock_new_variable(runtime, &pd_ref_variable_kind);
  pd_call_frame frame = {.result_count = 2, .set_result = hold_first_result};
  test_run run = {.call_frame = &frame};
  start_run(&run, runtime, plan);
  pd_update_unlock(&update);
  sem_wait(&result_entered);
  resume(parked[0]);
  ck_assert_int_eq(results_given, 0);
  sem_post(&result_may_return);
  ASSERT_OK(finish_run(&run));
  ck_assert_int_eq(results_given, 2);
  pd_resource_release(update.variables[0]);
  clean_up(runtime, plan);
}

// ---- Loops and random graphs ----

// Counts `start` down to 0. NAME/i is the counter in the body, and NAME/exit what leaves.
static void add_countdown(test_graph *graph, const char *name, const char *start, const char *one,
                          int parallel) {
  const char *n = name;
  add_node(graph, "%s/enter = Enter %s T=int32 frame_name='%s parallel_iterations=%d", n, start, n, parallel);
  add_node(graph, "%s/one = Enter %s T=int32 frame_name='%s parallel_iterations=%d is_constant=true", n, one,
           n, parallel);
  add_node(graph, "%s/merge = Merge %s/enter %s/next T=int32 N=2", n, n, n);
  add_node(graph, "%s/more = Cast %s/merge SrcT=int32 DstT=bool", n, n);
  add_node(graph, "%s/switch = Switch %s/merge %s/more T=int32", n, n, n);
  add_node(graph, "%s/i = Identity %s/switch:1 T=int32", n, n);
  add_node(graph, "%s/less = Sub %s/i %s/one T=int32", n, n, n);
  add_node(graph, "%s/next = NextIteration %s/less T=int32", n, n);
  add_node(graph, "%s/exit = Exit %s/switch T=int32", n, n);
}

// Records the sum of j over 1 <= j <= i <= 6, which is 56.
static void add_nested_loops(test_graph *graph, int parallel) {
  add_node(graph, "six = Const dtype=int32 value=i:6");
  add_node(graph, "one = Const dtype=int32 value=i:1");
  add_node(graph, "late_one = Later one");
  add_countdown(graph, "outer", "six", "late_one", parallel);
  add_countdown(graph, "inner", "outer/i", "outer/one", parallel);
  add_node(graph, "later = Later inner/i");
  add_node(graph, "record = Record later");
}

LOOP_TEST(nested_loops_with_asynchronous_bodies, 4) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_nested_loops(&graph, 1 << _i);
  pd_plan *plan = compile(runtime, &graph);
  test_run runs[16] = {0};
  for (size_t i = 0; i < PD_COUNT_OF(runs); i++) start_run(&runs[i], runtime, plan);
  for (size_t i = 0; i < PD_COUNT_OF(runs); i++) ASSERT_OK(finish_run(&runs[i]));
  ck_assert_int_eq(recorded_sum, 56 * PD_COUNT_OF(runs));
  clean_up(runtime, plan);
}

TEST(parallel_iterations_bounds_the_iterations_in_flight) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "nine = Const dtype=int32 value=i:9");
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_countdown(&graph, "loop", "nine", "one", 3);
  add_node(&graph, "parked = Park loop/i");
  pd_plan *plan = compile(runtime, &graph);
  test_run run = {0};
  start_run(&run, runtime, plan);
  for (int i = 0; i < 9; i++) {
    int allowed = PD_MIN(i + 3, 9);
    while (!parked[allowed - 1]) usleep(100);
    usleep(2000);
    ck_assert_int_eq(parked_count, allowed);
    resume(parked[i]);
  }
  ASSERT_OK(finish_run(&run));
  clean_up(runtime, plan);
}

// Each node's value, with -1 for dead, is worked out beside the graph.
LOOP_TEST(random_graphs_agree_with_direct_evaluation, 12) {
  enum { NODES = 300, RUNS = 6 };
  static const char *const delays[] = {"Slow", "AtOnce", "Later"};
  uint64_t seed = (uint64_t)_i << 32;
  int64_t values[NODES] = {1}, sum = 0;
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "n0 = Const dtype=int32 value=i:1");
  add_node(&graph, "no = Const dtype=bool value=b:0");
  add_node(&graph, "dead = Switch n0 no T=int32");
  for (int i = 1; i < NODES; i++) {
    int a = (int)random_below(&seed, (uint64_t)i), b = (int)random_below(&seed, (uint64_t)i);
    uint64_t kind = random_below(&seed, 20);
    values[i] = values[a];
    if (kind < 6) {
      add_node(&graph, "n%d = %s n%d", i, delays[kind % 3], a);
    } else if (kind < 13) {
      add_node(&graph, "n%d = AddV2 n%d n%d T=int32", i, a, b);
      values[i] = values[a] < 0 || values[b] < 0 ? -1 : values[a] + values[b];
    } else if (kind < 14) {
      add_node(&graph, "n%d = Identity dead:1 ^n%d T=int32", i, a);
      values[i] = -1;
    } else if (kind < 16) {
      add_node(&graph, "n%d = Identity n%d ^n%d T=int32", i, a, b);
      if (values[b] < 0) values[i] = -1;
    } else {
      add_node(&graph, "n%d = Merge dead:1 n%d ^n%d T=int32 N=2", i, a, b);
    }
    add_node(&graph, "record%d = Record n%d", i, i);
    sum += PD_MAX(values[i], 0);
  }
  pd_plan *plan = compile(runtime, &graph);
  test_run runs[RUNS] = {0};
  for (int i = 0; i < RUNS; i++) start_run(&runs[i], runtime, plan);
  for (int i = 0; i < RUNS; i++) ASSERT_OK(finish_run(&runs[i]));
  ck_assert_int_eq(recorded_sum, RUNS * sum);
  clean_up(runtime, plan);
}

// ---- Memory ----

// Leaks on these paths are left for LeakSanitizer to find.
TEST(each_allocation_can_fail) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_nested_loops(&graph, 2);
  add_node(&graph, "v = VarHandleOp dtype=int32 shape=?");
  add_node(&graph, "set = AssignVariableOp v outer/exit dtype=int32");
  add_node(&graph, "add = AssignAddVariableOp v one ^set dtype=int32");
  int failures = 0;
  for (bool reached = true; reached; failures++) {
    pd_plan *plan = NULL;
    recorded_sum = 0;
    pd_fail_allocation_after(failures);
    pd_status *status = pd_plan_compile(runtime->default_session, &graph.def, &plan);
    if (!status) status = run_plan(runtime, plan);
    reached = pd_fail_allocation_after(-1);
    ck_assert(status || recorded_sum == 56);
    if (status) ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "");
    pd_plan_release(plan);
  }
  ck_assert_int_gt(failures, 50);
  pd_arena_clear(&graph.arena);
  clean_up(runtime, NULL);
}

TEST(memory_is_flat_over_steps_and_sessions) {
  pd_runtime *runtime = start_runtime(&test_ops);
  test_graph graph = {0};
  add_node(&graph, "v = VarHandleOp dtype=int32 shape=?");
  add_node(&graph, "one = Const dtype=int32 value=i:1");
  add_node(&graph, "set = AssignVariableOp v one dtype=int32");
  add_node(&graph,
           "send = _Send one T=int32 tensor_name='t send_device='a recv_device='b send_device_incarnation=1");
  size_t warm = 0;
  for (int round = 0; round < 1100; round++) {
    if (round == 100) warm = pd_live_bytes();
    pd_session *session;
    pd_plan *plan;
    ASSERT_OK(pd_runtime_create_session(runtime, &(pd_session_spec){.handle = "s", .isolated = round % 2}));
    ASSERT_OK(pd_runtime_find_session(runtime, pd_bytes_of("s"), &session));
    ASSERT_OK(pd_plan_compile(session, &graph.def, &plan));
    ASSERT_OK(pd_session_add_graph(session, "g", plan));
    for (int step = 0; step < 100; step++) ASSERT_OK(run_plan(runtime, plan));
    pd_plan_release(plan);
    pd_session_release(session);
    pd_runtime_delete_session(runtime, pd_bytes_of("s"));
  }
  ck_assert_uint_le(pd_live_bytes(), warm + 4 * PD_KIB);
  pd_arena_clear(&graph.arena);
  clean_up(runtime, NULL);
}
