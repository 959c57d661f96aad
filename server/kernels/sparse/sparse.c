#include "server/kernels/sparse/sparse.h"

#include <stdlib.h>

pd_status *pd_input_sparse(pd_context *context, uint32_t first, uint32_t step, pd_sparse *out_sparse) {
  uint32_t second = first + step, third = second + step;
  PD_TRY(pd_input_check_rank(context, first, 2));
  PD_TRY(pd_input_check_rank(context, second, 1));
  PD_TRY(pd_input_check_rank(context, third, 1));
  PD_TRY(pd_input_to_int64(context, first));
  PD_TRY(pd_input_to_int64(context, third));
  const pd_tensor *indices = context->inputs[first], *values = context->inputs[second],
                  *shape = context->inputs[third];
  const pd_kernel *kernel = context->kernel;
  PD_REQUIRE(indices->sizes[0] == values->count && indices->sizes[1] == shape->count,
             "%s has shape %s, but %s has %" PRId64 " elements and %s %" PRId64,
             pd_kernel_input_name(kernel, first), PD_SHAPE_TEXT(indices),
             pd_kernel_input_name(kernel, second), values->count, pd_kernel_input_name(kernel, third),
             shape->count);
  PD_REQUIRE(shape->count <= PD_MAX_RANK, "%s has %" PRId64 " dimensions, and the limit is %d",
             pd_kernel_input_name(kernel, third), shape->count, PD_MAX_RANK);
  pd_dims dims = {(int)shape->count, shape->data};
  for (int axis = 0; axis < dims.rank; axis++)
    PD_REQUIRE(dims.sizes[axis] >= 0, "%s, %s, has a negative size", pd_kernel_input_name(kernel, third),
               PD_DIMS_TEXT(dims));
  *out_sparse = (pd_sparse){values->count, dims, indices->data, values};
  return NULL;
}

pd_status *pd_sparse_check_bounds(const pd_sparse *sparse) {
  for (int64_t entry = 0; entry < sparse->count; entry++) {
    pd_dims index = pd_sparse_index(sparse, entry);
    for (int axis = 0; axis < index.rank; axis++) {
      PD_REQUIRE(index.sizes[axis] >= 0 && index.sizes[axis] < sparse->dims.sizes[axis],
                 "indices[%" PRId64 "] = %s is outside the shape %s", entry, PD_DIMS_TEXT(index),
                 PD_DIMS_TEXT(sparse->dims));
    }
  }
  return NULL;
}

static int compare_entries(const void *left, const void *right, void *sparse) {
  int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
  int order = pd_sparse_compare(sparse, a, b);
  return order ? order : (a > b) - (a < b);
}

int64_t *pd_sparse_order(const pd_sparse *sparse, pd_arena *scratch) {
  int64_t *order = pd_arena_alloc(scratch, (size_t)sparse->count, sizeof *order);
  if (!order) return NULL;
  bool is_sorted = true;
  for (int64_t i = 1; i < sparse->count; i++) {
    order[i] = i;
    is_sorted = is_sorted && pd_sparse_compare(sparse, i - 1, i) <= 0;
  }
  if (!is_sorted) qsort_r(order, (size_t)sparse->count, sizeof *order, compare_entries, (void *)sparse);
  return order;
}

pd_status *pd_output_sparse(pd_context *context, uint32_t first, uint32_t step, int64_t count, pd_dims dims) {
  PD_TRY(pd_output_new(context, first, PD_DIMS(count, dims.rank)));
  PD_TRY(pd_output_new(context, first + step, PD_DIMS(count)));
  uint32_t shape = first + 2 * step;
  return shape < context->kernel->output_count
             ? pd_output_ints(context, shape, PD_DIMS(dims.rank), dims.sizes)
             : NULL;
}

pd_status *pd_compute_with_scratch(pd_context *context) {
  pd_arena scratch = {0};
  pd_status *status = (*(pd_scratch_fn *const *)context->kernel->data)(context, &scratch);
  pd_arena_clear(&scratch);
  return status;
}
