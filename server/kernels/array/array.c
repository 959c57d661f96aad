#include "server/kernels/array/array.h"

#define MAX_INLINE_OUTPUT PD_MIB

// Fewer bytes are copied: that costs no more than a view, and does not keep the source alive.
#define MIN_SHARED_BYTES (4 * PD_KIB)

pd_status *pd_output_grown(pd_context *context, uint32_t output, pd_dims dims) {
  int64_t count;
  PD_TRY(pd_dims_count(dims, &count));
  size_t element_size = pd_dtype_size(context->kernel->outputs[output].dtype);
  if (!context->may_block && (size_t)count > MAX_INLINE_OUTPUT / element_size) return pd_would_block();
  return pd_output_new(context, output, dims);
}

typedef struct fill_job {
  pd_tensor *tensor;
  const void *value;
} fill_job;

static void fill_range(void *context, int64_t begin, int64_t end) {
  const fill_job *job = context;
  pd_dtype dtype = job->tensor->dtype;
  if (job->value) {
    pd_elements_fill(dtype, pd_tensor_at(job->tensor, begin), job->value, end - begin);
  } else {
    memset(pd_tensor_at(job->tensor, begin), 0, (size_t)(end - begin) * pd_dtype_size(dtype));
  }
}

pd_status *pd_output_filled(pd_context *context, uint32_t output, pd_dims dims, const void *value) {
  PD_TRY(pd_output_grown(context, output, dims));
  pd_tensor *tensor = context->outputs[output];
  pd_parallel_for(context->pool, tensor->count, pd_dtype_size(tensor->dtype), fill_range,
                  &(fill_job){tensor, value});
  return NULL;
}

pd_status *pd_output_writable(pd_context *context) {
  const pd_tensor *input = context->inputs[0];
  if (pd_output_try_reuse(context, 0, 0, pd_tensor_dims(input))) return NULL;
  PD_TRY(pd_output_new(context, 0, pd_tensor_dims(input)));
  pd_copy_tensor(context->pool, context->outputs[0], input);
  return NULL;
}

pd_status *pd_output_walked(pd_context *context, uint32_t output, uint32_t input, const pd_tensor *from,
                            pd_dims dims, const pd_walk *walk) {
  bool contiguous = !walk->is_empty && walk->rank == 1 && walk->strides[0][0] == 1;
  if (contiguous && from == context->inputs[input] &&
      (size_t)walk->sizes[0] * pd_dtype_size(from->dtype) >= MIN_SHARED_BYTES)
    return pd_tensor_view(context->inputs[input], walk->start[0], dims, &context->outputs[output]);
  // Only a lone output can be given up for another try on the pool.
  PD_TRY((context->kernel->output_count == 1 ? pd_output_grown : pd_output_new)(context, output, dims));
  pd_walk_gather(walk, context->pool, context->outputs[output], from);
  return NULL;
}

pd_status *pd_input_check_single(const pd_context *context, uint32_t input) {
  const pd_tensor *tensor = context->inputs[input];
  return tensor->rank == 1 && tensor->count == 1 ? NULL : pd_input_check_rank(context, input, 0);
}

pd_status *pd_input_per_axis(const pd_context *context, uint32_t input, pd_dims dims, pd_shape *out_values) {
  PD_TRY(pd_input_shape(context, input, out_values));
  PD_REQUIRE(out_values->rank == dims.rank, "%s has %d entries, but needs one for each axis of the shape %s",
             pd_kernel_input_name(context->kernel, input), out_values->rank, PD_DIMS_TEXT(dims));
  return NULL;
}
