// Random tensors from a stream that belongs to the node: it goes on across the session's runs and graphs.
#include "common/base/system.h"
#include "server/kernels/philox.h"
#include "server/kernels/support.h"

// How far TensorFlow moves the stream for each element, whatever it really uses.
enum { BLOCKS_PER_ELEMENT = 256 };

typedef struct stream {
  pd_philox start;
  _Atomic uint64_t used_blocks;
} stream;

static pd_status *seed_stream(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  stream *own = kernel->state = pd_arena_alloc(&kernel->arena, 1, sizeof *own);
  if (!own) return pd_out_of_memory();
  own->start = (pd_philox){.key = (uint64_t)pd_attr_int(&kernel->attrs, "seed"),
                           .counter_high = (uint64_t)pd_attr_int(&kernel->attrs, "seed2")};
  if (!own->start.key && !own->start.counter_high)
    own->start = (pd_philox){.key = pd_random_id(), .counter_high = pd_random_id()};
  return NULL;
}

static pd_status *read_range(const pd_context *context, pd_random_spec *spec) {
  int64_t high;
  PD_TRY(pd_input_int(context, 1, &spec->low));
  PD_TRY(pd_input_int(context, 2, &high));
  PD_REQUIRE(spec->low < high || !context->outputs[0]->count,
             "minval, %" PRId64 ", must be below maxval, %" PRId64, spec->low, high);
  spec->range = (uint64_t)high - (uint64_t)spec->low;
  return NULL;
}

static pd_status *draw(pd_context *context) {
  stream *own = context->kernel->state;
  pd_shape shape;
  PD_TRY(pd_input_shape(context, 0, &shape));
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(&shape)));
  pd_tensor *output = context->outputs[0];
  pd_random_spec spec = {.generator = own->start,
                         .distribution = *(const pd_distribution *)context->kernel->data};
  if (context->kernel->input_count == 3) PD_TRY(read_range(context, &spec));
  pd_philox_skip(&spec.generator,
                 atomic_fetch_add(&own->used_blocks, (uint64_t)output->count * BLOCKS_PER_ELEMENT));
  pd_random_fill(context->pool, &spec, output);
  return NULL;
}

#define DRAWING(distribution)                                                           \
  .compute = draw, .init = seed_stream, .data = &(const pd_distribution){distribution}, \
  .flags = PD_OP_STATEFUL
#define SEEDS "seed:int=0 seed2:int=0 T:type{index} "

static const pd_op_def ops[] = {
    PD_OP("RandomUniform", "shape:T -> output:dtype", SEEDS "dtype:type{floats}", DRAWING(PD_UNIFORM)),
    PD_OP("RandomStandardNormal", "shape:T -> output:dtype", SEEDS "dtype:type{floats}", DRAWING(PD_NORMAL)),
    PD_OP("TruncatedNormal", "shape:T -> output:dtype", SEEDS "dtype:type{floats}",
          DRAWING(PD_TRUNCATED_NORMAL)),
    PD_OP("RandomUniformInt", "shape:T minval:Tout maxval:Tout -> output:Tout", SEEDS "Tout:type{index}",
          DRAWING(PD_UNIFORM)),
};
PD_OP_FAMILY(random, ops);
