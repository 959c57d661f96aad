#include "server/kernels/reduce/convert.h"

#include "server/kernels/cast.h"

static void convert_range(void *context, int64_t begin, int64_t end) {
  const pd_tensor *const *pair = context, *to = pair[0], *from = pair[1];
  pd_cast_elements(to->dtype, pd_tensor_at(to, begin), from->dtype, pd_tensor_at(from, begin),
                   (size_t)(end - begin));
}

pd_status *pd_convert_tensor(pd_pool *pool, pd_tensor **tensor, pd_dtype dtype) {
  pd_tensor *from = *tensor, *to;
  if (from->dtype == dtype) return NULL;
  PD_TRY(pd_tensor_new(dtype, pd_tensor_dims(from), &to));
  pd_parallel_for(pool, from->count, 16, convert_range, (const pd_tensor *[]){to, from});
  pd_tensor_release(from);
  *tensor = to;
  return NULL;
}
