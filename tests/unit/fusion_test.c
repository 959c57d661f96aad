// A plan gives the same bits, and the same errors, with its element-wise chains joined as with them apart.
#include <stdio.h>

#include "tests/unit/graphs.h"

enum { ARGUMENTS = 10, RESULTS = 2, GRAPHS = 60 };

typedef struct outcome {
  pd_call_frame frame;
  pd_tensor *results[RESULTS];
  pd_status *status;
} outcome;

static void keep_result(pd_call_frame *frame, uint32_t index, pd_tensor *value) {
  PD_CONTAINER_OF(frame, outcome, frame)->results[index] = value;
}

static void ignore_node(PD_UNUSED void *context, PD_UNUSED const pd_node_event *event) {}

// Each run gets copies, so that it may write over them. An observed run keeps its nodes apart.
static void run_on(pd_runtime *runtime, pd_plan *plan, pd_tensor *const *arguments, bool apart,
                   outcome *out) {
  pd_tensor *copies[ARGUMENTS] = {0};
  for (int i = 0; i < ARGUMENTS; i++) {
    if (arguments[i]) ASSERT_OK(pd_tensor_clone(arguments[i], &copies[i]));
  }
  *out = (outcome){.frame = {.arguments = copies,
                             .argument_count = ARGUMENTS,
                             .result_count = RESULTS,
                             .set_result = keep_result}};
  test_run run = {.call_frame = &out->frame, .observe = apart ? ignore_node : NULL};
  start_run(&run, runtime, plan);
  out->status = finish_run(&run);
  for (int i = 0; i < ARGUMENTS; i++) pd_tensor_release(copies[i]);
}

static void assert_same_and_clear(outcome *joined, outcome *apart) {
  ck_assert_str_eq(pd_status_message(joined->status), pd_status_message(apart->status));
  for (int i = 0; i < RESULTS; i++) {
    const pd_tensor *a = joined->results[i], *b = apart->results[i];
    ck_assert(
        joined->status ||
        (a && b ? pd_tensor_same_shape(a, b) && memcmp(a->data, b->data, pd_tensor_bytes(a)) == 0 : a == b));
    pd_tensor_release(joined->results[i]);
    pd_tensor_release(apart->results[i]);
  }
  pd_status_release(joined->status);
  pd_status_release(apart->status);
}

static void add_arguments(test_graph *graph) {
  for (int i = 0; i < ARGUMENTS; i++) add_node(graph, "a%d = _Arg T=float32 index=%d", i, i);
}

static pd_tensor *random_tensor(uint64_t *random, pd_dims dims) {
  pd_tensor *tensor;
  ASSERT_OK(pd_tensor_new(PD_FLOAT32, dims, &tensor));
  for (int64_t i = 0; i < tensor->count; i++)
    ((float *)tensor->data)[i] = (float)random_below(random, 2000) / 1000 - 1;
  return tensor;
}

static void add_random_nodes(test_graph *graph, uint64_t *random, int count) {
  static const char *const unary[] = {"Neg", "Tanh", "Abs"}, *const binary[] = {"AddV2", "Sub", "Mul",
                                                                                "Maximum"};
  add_node(graph, "half = Const dtype=float32 value=f:0.5");
  add_node(graph, "n0 = Sub half %s T=float32", random_below(random, 4) ? "a0" : "half");
  for (int i = 1; i <= count; i++) {
    char previous[16], other[16] = "half";
    snprintf(previous, sizeof previous, "n%d", i - 1);
    uint64_t kind = random_below(random, 12), swaps = random_below(random, 2);
    if (kind < 5) snprintf(other, sizeof other, "a%d", (int)random_below(random, ARGUMENTS));
    if (kind == 5)
      snprintf(other, sizeof other, "n%d", swaps ? i - 1 : (int)random_below(random, (uint64_t)i));
    const char *control = random_below(random, 16) ? "" : "^a1";
    if (kind > 7) {
      add_node(graph, "n%d = %s %s %s T=float32", i, unary[random_below(random, PD_COUNT_OF(unary))],
               previous, control);
    } else {
      add_node(graph, "n%d = %s %s %s %s T=float32", i, binary[random_below(random, PD_COUNT_OF(binary))],
               swaps ? other : previous, swaps ? previous : other, control);
    }
  }
  add_node(graph, "r0 = _Retval n%d T=float32 index=0", count);
  add_node(graph, "r1 = _Retval n%d T=float32 index=1", (int)random_below(random, (uint64_t)count));
}

TEST(random_graphs_agree) {
  static const int64_t lengths[] = {0, 1, 7, 1025, 150001};
  pd_runtime *runtime = start_runtime(NULL);
  uint32_t nodes_saved = 0;
  for (uint64_t seed = 0; seed < GRAPHS; seed++) {
    uint64_t random = seed << 32;
    test_graph graph = {0};
    add_arguments(&graph);
    add_random_nodes(&graph, &random, 1 + (int)random_below(&random, 40));
    pd_plan *plan = compile(runtime, &graph);
    nodes_saved += plan->root->node_count - plan->fused_root->node_count;
    int64_t length = lengths[seed % PD_COUNT_OF(lengths)];
    pd_tensor *arguments[ARGUMENTS];
    for (int i = 0; i < ARGUMENTS; i++) {
      uint64_t kind = random_below(&random, 12);
      arguments[i] = seed % 7 == 0 && kind == 0
                         ? NULL
                         : random_tensor(&random, kind > 5 || seed % 6 == 0 ? PD_SCALAR
                                                  : kind == 1 && seed % 2   ? PD_DIMS(2, 1)
                                                                            : PD_DIMS(length));
    }
    outcome joined, apart;
    run_on(runtime, plan, arguments, false, &joined);
    run_on(runtime, plan, arguments, true, &apart);
    ck_assert_msg(!joined.status, "seed %d: %s", (int)seed, pd_status_message(joined.status));
    assert_same_and_clear(&joined, &apart);
    for (int i = 0; i < ARGUMENTS; i++) pd_tensor_release(arguments[i]);
    pd_plan_release(plan);
  }
  ck_assert_uint_gt(nodes_saved, 10 * (uintmax_t)GRAPHS);
  pd_runtime_free(runtime);
}

// These chains have a way of their own, which needs no loops.
TEST(arithmetic_on_scalars_agrees) {
  static const char *const operations[] = {"AddV2", "Sub", "Mul", "RealDiv"};
  pd_runtime *runtime = start_runtime(NULL);
  for (uint64_t seed = 0; seed < GRAPHS; seed++) {
    uint64_t random = seed << 32;
    test_graph graph = {0};
    add_arguments(&graph);
    add_node(&graph, "half = Const dtype=float32 value=f:0.5");
    add_node(&graph, "third = Const dtype=float32 value=f:0.3333");
    add_node(&graph, "n0 = Sub half %s T=float32", seed % 4 ? "a0" : "third");
    for (int i = 1; i <= 8; i++) {
      char previous[16];
      snprintf(previous, sizeof previous, "n%d", i - 1);
      const char *others[] = {"a0", "a1", "a2", "half", "third", previous};
      const char *other = others[random_below(&random, PD_COUNT_OF(others))];
      bool swaps = random_below(&random, 2);
      add_node(&graph, "n%d = %s %s %s T=float32", i,
               operations[random_below(&random, PD_COUNT_OF(operations))], swaps ? other : previous,
               swaps ? previous : other);
    }
    add_node(&graph, "r0 = _Retval n8 T=float32 index=0");
    pd_plan *plan = compile(runtime, &graph);
    ck_assert_uint_lt(plan->fused_root->node_count, plan->root->node_count);
    pd_tensor *arguments[ARGUMENTS];
    for (int i = 0; i < ARGUMENTS; i++) arguments[i] = random_tensor(&random, PD_SCALAR);
    outcome joined, apart;
    run_on(runtime, plan, arguments, false, &joined);
    run_on(runtime, plan, arguments, true, &apart);
    ck_assert(!joined.status && joined.results[0]);
    assert_same_and_clear(&joined, &apart);
    for (int i = 0; i < ARGUMENTS; i++) pd_tensor_release(arguments[i]);
    pd_plan_release(plan);
  }
  pd_runtime_free(runtime);
}

TEST(an_error_names_the_link_that_has_it) {
  pd_runtime *runtime = start_runtime(NULL);
  test_graph graph = {0};
  add_arguments(&graph);
  add_node(&graph, "first = Neg a0 T=float32");
  add_node(&graph, "middle = AddV2 first a1 T=float32");
  add_node(&graph, "last = Neg middle T=float32");
  pd_plan *plan = compile(runtime, &graph);
  ck_assert_uint_eq(plan->fused_root->node_count, ARGUMENTS + 1);
  uint64_t random = 0;
  pd_tensor *arguments[ARGUMENTS] = {random_tensor(&random, PD_DIMS(2)), random_tensor(&random, PD_DIMS(3))};
  outcome joined, apart;
  run_on(runtime, plan, arguments, false, &joined);
  run_on(runtime, plan, arguments, true, &apart);
  ASSERT_ERROR(pd_status_retain(joined.status), PD_INVALID_ARGUMENT, "{{node middle}}");
  assert_same_and_clear(&joined, &apart);
  pd_tensor_release(arguments[0]);
  pd_tensor_release(arguments[1]);
  pd_plan_release(plan);
  pd_runtime_free(runtime);
}
