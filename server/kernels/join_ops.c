// Ops that join tensors along an axis.
#include "server/kernels/support.h"

typedef struct join_job {
  pd_tensor *const *parts;
  uint32_t part_count;
  pd_tensor *output;
  int64_t outer;  // the product of the sizes before the axis
} join_job;

static void join_range(void *context, int64_t begin, int64_t end) {
  const join_job *job = context;
  int64_t at = begin * (job->output->count / job->outer);
  for (int64_t row = begin; row < end; row++) {
    for (uint32_t i = 0; i < job->part_count; i++) {
      int64_t width = job->parts[i]->count / job->outer;
      pd_elements_copy(job->output->dtype, pd_tensor_at(job->output, at),
                       pd_tensor_at(job->parts[i], row * width), width);
      at += width;
    }
  }
}

static pd_status *join(pd_context *context, uint32_t part_count, const pd_shape *shape, int axis) {
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(shape)));
  pd_tensor *output = context->outputs[0];
  if (!output->count) return NULL;
  join_job job = {context->inputs, part_count, output,
                  pd_dims_product(pd_dims_slice(pd_tensor_dims(output), 0, axis))};
  pd_parallel_for(context->pool, job.outer, 2 * pd_tensor_bytes(output) / (size_t)job.outer, join_range,
                  &job);
  return NULL;
}

static pd_status *pack(pd_context *context) {
  uint32_t count = context->kernel->input_count;
  pd_dims first = pd_tensor_dims(context->inputs[0]);
  int axis;
  PD_TRY(pd_resolve_axis(pd_attr_int(pd_attrs_of(context), "axis"), first.rank + 1, &axis));
  for (uint32_t i = 1; i < count; i++) {
    PD_REQUIRE(pd_dims_equal(first, pd_tensor_dims(context->inputs[i])),
               "values[0] has shape %s, but values[%u] has shape %s", PD_DIMS_TEXT(first), i,
               PD_SHAPE_TEXT(context->inputs[i]));
  }
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_dims_slice(first, 0, axis));
  pd_shape_add(&shape, count);
  pd_shape_extend(&shape, pd_dims_slice(first, axis, first.rank));
  return join(context, count, &shape, axis);
}

static pd_status *concat(pd_context *context) {
  uint32_t count = context->kernel->input_count - 1;
  const pd_tensor *first = context->inputs[0], *axis_input = context->inputs[count];
  if (axis_input->rank != 1 || axis_input->count != 1) PD_TRY(pd_input_check_rank(context, count, 0));
  int axis;
  PD_TRY(pd_resolve_axis(pd_tensor_int(axis_input, 0), first->rank, &axis));
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_tensor_dims(first));
  int64_t total = 0;
  for (uint32_t i = 0; i < count; i++) {
    const pd_tensor *part = context->inputs[i];
    shape.sizes[axis] = -1;
    PD_REQUIRE(pd_dims_match(pd_shape_dims(&shape), pd_tensor_dims(part)),
               "values[0] has shape %s and values[%u] %s, which may differ only along axis %d",
               PD_SHAPE_TEXT(first), i, PD_SHAPE_TEXT(part), axis);
    PD_REQUIRE(!__builtin_add_overflow(total, part->sizes[axis], &total), "the result has too many elements");
  }
  shape.sizes[axis] = total;
  return join(context, count, &shape, axis);
}

static const pd_op_def ops[] = {
    PD_OP("Pack", "values:N*T -> output:T", "N:int>=1 T:type axis:int=0", .compute = pack),
    PD_OP("ConcatV2", "values:N*T axis:Tidx -> output:T", "N:int>=2 T:type Tidx:type{index}=int32",
          .compute = concat),
};
PD_OP_FAMILY(join, ops);
