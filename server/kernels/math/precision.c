#include "server/kernels/math/precision.h"

#include "common/tensor/float16.h"

pd_status *pd_scalar_from_attr(const pd_context *context, const char *name, pd_dtype dtype,
                               pd_tensor **out_scalar) {
  float value = pd_attr_float(pd_attrs_of(context), name);
  PD_TRY(pd_tensor_new(dtype, PD_SCALAR, out_scalar));
  void *data = (*out_scalar)->data;
  if (dtype == PD_FLOAT32) {
    *(float *)data = value;
  } else if (dtype == PD_FLOAT64) {
    *(double *)data = value;
  } else {
    pd_narrow(dtype, data, &value, 1);
  }
  return NULL;
}

typedef struct conversion {
  pd_tensor *to;
  const pd_tensor *from;
} conversion;

static void convert_range(void *context, int64_t begin, int64_t end) {
  const conversion *job = context;
  void *to = pd_tensor_at(job->to, begin), *from = pd_tensor_at(job->from, begin);
  if (job->to->dtype == PD_FLOAT32) {
    pd_widen(job->from->dtype, to, from, (size_t)(end - begin));
  } else {
    pd_narrow(job->to->dtype, to, from, (size_t)(end - begin));
  }
}

static pd_status *convert(pd_pool *pool, pd_tensor **tensor, pd_dtype dtype) {
  conversion job = {.from = *tensor};
  PD_TRY(pd_tensor_new(dtype, pd_tensor_dims(job.from), &job.to));
  pd_parallel_for(pool, job.to->count, 16, convert_range, &job);
  pd_tensor_release(*tensor);
  *tensor = job.to;
  return NULL;
}

pd_status *pd_compute_in_float32(pd_context *context, pd_compute_fn *compute) {
  const pd_kernel *kernel = context->kernel;
  for (uint32_t i = 0; i < kernel->input_count; i++) {
    if (pd_dtype_is_narrow(kernel->inputs[i].dtype))
      PD_TRY(convert(context->pool, &context->inputs[i], PD_FLOAT32));
  }
  PD_TRY(compute(context));
  for (uint32_t i = 0; i < kernel->output_count; i++) {
    if (pd_dtype_is_narrow(kernel->outputs[i].dtype))
      PD_TRY(convert(context->pool, &context->outputs[i], kernel->outputs[i].dtype));
  }
  return NULL;
}
