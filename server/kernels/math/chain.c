// A chain runs the loops of its links' kernels, or the same operations, so it gives the same numbers as they
// would one by one.
#include "server/kernels/math/chain.h"

#include "server/kernels/array/constant.h"
#include "server/kernels/framework/elementwise.h"

// A link that is ready to run on scalars. An operand is its constant, if it has one. Otherwise its index is
// that of an input of the chain, or PD_MAX_CHAIN_INPUTS for the previous link's result.
typedef struct scalar_step {
  pd_binary_loop *binary;
  pd_unary_loop *unary;
  const void *constants[2];
  uint32_t indices[2];
} scalar_step;

// The same for a chain of float32 sums, differences, products and quotients, such as a schedule of learning
// rates. It needs no loops, and its result stays in a register.
typedef struct arithmetic_step {
  float constant;
  uint8_t operation;    // a pd_hot_binary
  uint8_t operands[2];  // each the index of an input of the chain, or one of these two
} arithmetic_step;
enum { PREVIOUS_RESULT = PD_MAX_CHAIN_INPUTS, OWN_CONSTANT };

typedef struct fused_chain {
  const pd_chain_link *links;
  const scalar_step *steps;           // NULL for a type that is widened
  const arithmetic_step *arithmetic;  // NULL unless the chain is of that kind
  uint32_t count;
  unsigned cost;
} fused_chain;

// NULL for the previous link's result.
static pd_tensor *tensor_of(const pd_context *context, const pd_link_operand *operand) {
  return operand->source == PD_OPERAND_INPUT ? context->inputs[operand->input] : operand->constant;
}

// ---- When the inputs are scalars or have one shape: all links on a piece that stays in the cache ----

typedef struct span {
  const void *data;
  bool varies;  // or else it is one element
} span;

typedef struct chain_job {
  const pd_context *context;
  const pd_tensor *inputs[PD_MAX_CHAIN_INPUTS];  // the output may have taken one over
} chain_job;

PD_INLINE span span_of(const chain_job *job, const pd_link_operand *operand, span previous, size_t offset) {
  if (operand->source == PD_OPERAND_PREVIOUS) return previous;
  const pd_tensor *tensor =
      operand->source == PD_OPERAND_INPUT ? job->inputs[operand->input] : operand->constant;
  return (span){(const char *)tensor->data + (tensor->rank ? offset : 0), tensor->rank > 0};
}

static void run_piece(const chain_job *job, size_t offset, size_t count) {
  const fused_chain *chain = job->context->kernel->state;
  const pd_tensor *output = job->context->outputs[0];
  pd_scratch piece;
  pd_complex128 scalar;
  span value = {0};
  for (const pd_chain_link *link = chain->links, *last = link + chain->count - 1; link <= last; link++) {
    bool is_binary = link->kernel->input_count == 2;
    span x = span_of(job, &link->operands[0], value, offset),
         y = is_binary ? span_of(job, &link->operands[1], value, offset) : x;
    bool varies = x.varies || y.varies;
    void *partial = varies ? (void *)&piece : &scalar;
    void *out = link == last ? (char *)output->data + offset : partial;
    if (is_binary) {
      pd_binary_apply(link->kernel->data, output->dtype, out, x.data, y.data, varies ? count : 1,
                      pd_operands_of(x.varies, y.varies));
    } else {
      pd_unary_apply(link->kernel->data, output->dtype, out, x.data, varies ? count : 1);
    }
    value = (span){out, varies};
  }
}

static void run_range(void *context, int64_t begin, int64_t end) {
  const chain_job *job = context;
  size_t width = pd_dtype_size(job->context->outputs[0]->dtype), step = sizeof(pd_scratch) / width;
  for (size_t at = (size_t)begin; at < (size_t)end; at += step)
    run_piece(job, at * width, PD_MIN(step, (size_t)end - at));
}

// ---- When they are all scalars, finding the loops and operands would be most of the work ----

static void run_on_scalars(const chain_job *job) {
  const pd_kernel *kernel = job->context->kernel;
  const fused_chain *chain = kernel->state;
  pd_complex128 result;
  const void *values[PD_MAX_CHAIN_INPUTS + 1] = {[PD_MAX_CHAIN_INPUTS] = &result};
  for (uint32_t i = 0; i < kernel->input_count; i++) values[i] = job->inputs[i]->data;
  for (const scalar_step *step = chain->steps, *end = step + chain->count; step < end; step++) {
    const void *x = step->constants[0] ? step->constants[0] : values[step->indices[0]];
    if (step->binary) {
      step->binary(&result, x, step->constants[1] ? step->constants[1] : values[step->indices[1]], 1,
                   PD_BOTH_VARY);
    } else {
      step->unary(&result, x, 1);
    }
  }
  const pd_tensor *output = job->context->outputs[0];
  memcpy(output->data, &result, pd_dtype_size(output->dtype));
}

PD_INLINE float operand_value(const arithmetic_step *step, int operand, const float *inputs, float previous) {
  uint8_t index = step->operands[operand];
  if (index == PREVIOUS_RESULT) return previous;
  return index == OWN_CONSTANT ? step->constant : inputs[index];
}

static void run_arithmetic(const chain_job *job) {
  const pd_kernel *kernel = job->context->kernel;
  const fused_chain *chain = kernel->state;
  float inputs[PD_MAX_CHAIN_INPUTS], result = 0;
  for (uint32_t i = 0; i < kernel->input_count; i++) inputs[i] = *(const float *)job->inputs[i]->data;
  for (const arithmetic_step *step = chain->arithmetic, *end = step + chain->count; step < end; step++) {
    float x = operand_value(step, 0, inputs, result), y = operand_value(step, 1, inputs, result);
    switch (step->operation) {
      case PD_HOT_ADD: result = x + y; break;
      case PD_HOT_SUBTRACT: result = x - y; break;
      case PD_HOT_MULTIPLY: result = x * y; break;
      default: result = x / y;
    }
  }
  *(float *)job->context->outputs[0]->data = result;
}

// ---- With broadcasting: one link after the other ----

static pd_status *run_apart(pd_context *context) {
  const fused_chain *chain = context->kernel->state;
  for (const pd_chain_link *link = chain->links; link < chain->links + chain->count; link++) {
    pd_tensor *inputs[2] = {0};
    for (uint32_t i = 0; i < link->kernel->input_count; i++) {
      pd_tensor *given = tensor_of(context, &link->operands[i]);
      inputs[i] = pd_tensor_retain(given ? given : context->outputs[0]);
    }
    pd_tensor_release(context->outputs[0]);
    context->outputs[0] = NULL;
    pd_context alone = *context;
    alone.kernel = link->kernel;
    alone.inputs = inputs;
    pd_status *status = link->kernel->compute(&alone);
    pd_tensor_release(inputs[0]);
    pd_tensor_release(inputs[1]);
    if (status) return pd_status_at_node(status, link->name);
  }
  return NULL;
}

static pd_status *compute(pd_context *context) {
  const fused_chain *chain = context->kernel->state;
  uint32_t input_count = context->kernel->input_count;
  chain_job job = {.context = context};
  pd_dims dims = PD_SCALAR;
  for (uint32_t i = 0; i < input_count; i++) {
    const pd_tensor *input = job.inputs[i] = context->inputs[i];
    if (input->rank && dims.rank && !pd_dims_equal(dims, pd_tensor_dims(input))) return run_apart(context);
    if (input->rank) dims = pd_tensor_dims(input);
  }
  uint32_t reused = 0;
  while (reused < input_count && !pd_output_try_reuse(context, 0, reused, dims)) reused++;
  if (reused == input_count) PD_TRY(pd_output_new(context, 0, dims));
  const pd_tensor *output = context->outputs[0];
  if (!dims.rank && chain->steps) {
    (chain->arithmetic ? run_arithmetic : run_on_scalars)(&job);
    return NULL;
  }
  pd_parallel_for(context->pool, output->count,
                  PD_MAX(pd_dtype_size(output->dtype), 4) * (chain->cost + input_count), run_range, &job);
  return NULL;
}

// ---- Joining ----

static bool can_join(const pd_kernel *kernel) {
  if (kernel->compute != pd_unary_compute && kernel->compute != pd_binary_compute) return false;
  return kernel->output_count == 1 && kernel->inputs[0].dtype == kernel->outputs[0].dtype &&
         kernel->inputs[kernel->input_count - 1].dtype == kernel->outputs[0].dtype &&
         !pd_dtype_has_blobs(kernel->outputs[0].dtype);
}

static pd_tensor *scalar_of(const pd_kernel *kernel) {
  pd_tensor *value = pd_constant_value(kernel);
  return value && !value->rank ? value : NULL;
}

// Returns false if the link has no loop for its type.
static bool resolve(const pd_chain_link *link, scalar_step *step) {
  const pd_kernel *kernel = link->kernel;
  if (kernel->input_count == 1) step->unary = pd_unary_loop_of(kernel->data, kernel->inputs->dtype);
  if (kernel->input_count == 2) step->binary = pd_binary_loop_of(kernel->data, kernel->inputs->dtype);
  for (uint32_t i = 0; i < kernel->input_count; i++) {
    const pd_link_operand *operand = &link->operands[i];
    step->constants[i] = operand->source == PD_OPERAND_CONSTANT ? operand->constant->data : NULL;
    step->indices[i] = operand->source == PD_OPERAND_INPUT ? operand->input : PD_MAX_CHAIN_INPUTS;
  }
  return step->unary || step->binary;
}

// Returns false if the link is of another kind.
static bool resolve_arithmetic(const pd_chain_link *link, arithmetic_step *step) {
  const pd_kernel *kernel = link->kernel;
  if (kernel->input_count != 2 || kernel->inputs->dtype != PD_FLOAT32) return false;
  pd_hot_binary operation = ((const pd_binary_op *)kernel->data)->hot;
  step->operation = (uint8_t)operation;
  for (int i = 0; i < 2; i++) {
    const pd_link_operand *operand = &link->operands[i];
    if (operand->source == PD_OPERAND_CONSTANT) {
      step->operands[i] = OWN_CONSTANT;
      step->constant = *(const float *)operand->constant->data;
    } else {
      step->operands[i] = operand->source == PD_OPERAND_INPUT ? (uint8_t)operand->input : PREVIOUS_RESULT;
    }
  }
  bool has_two_constants = step->operands[0] == OWN_CONSTANT && step->operands[1] == OWN_CONSTANT;
  return !has_two_constants && (operation == PD_HOT_ADD || operation == PD_HOT_SUBTRACT ||
                                operation == PD_HOT_MULTIPLY || operation == PD_HOT_DIVIDE);
}

static pd_kernel *join(const pd_chain_link *links, uint32_t count, uint32_t input_count, pd_arena *arena) {
  static const pd_op_def def = {.name = "_ElementwiseChain", .compute = compute};
  static const pd_op op = {.def = &def};
  pd_kernel *kernel = pd_arena_alloc(arena, 1, sizeof *kernel);
  fused_chain *chain = pd_arena_alloc(arena, 1, sizeof *chain);
  pd_port *ports = pd_arena_alloc(arena, input_count + 1, sizeof *ports);
  scalar_step *steps = pd_arena_alloc(arena, count, sizeof *steps);
  arithmetic_step *arithmetic = pd_arena_alloc(arena, count, sizeof *arithmetic);
  if (!kernel || !chain || !ports || !steps || !arithmetic) return NULL;
  *chain = (fused_chain){.links = links, .steps = steps, .arithmetic = arithmetic, .count = count};
  for (const pd_chain_link *link = links; link < links + count; link++) {
    const void *link_op = link->kernel->data;
    unsigned cost = link->kernel->input_count == 1 ? ((const pd_unary_op *)link_op)->cost
                                                   : ((const pd_binary_op *)link_op)->cost;
    chain->cost += PD_MAX(cost, 1);
    if (!resolve(link, steps++)) chain->steps = NULL;
    if (!resolve_arithmetic(link, arithmetic++)) chain->arithmetic = NULL;
  }
  for (uint32_t i = 0; i <= input_count; i++) ports[i] = links->kernel->outputs[0];
  *kernel = (pd_kernel){.compute = compute,
                        .state = chain,
                        .input_count = input_count,
                        .output_count = 1,
                        .inputs = ports,
                        .outputs = ports,
                        .op = &op,
                        .device = links->kernel->device};
  return kernel;
}

const pd_fuser pd_elementwise_fuser = {can_join, scalar_of, join};
