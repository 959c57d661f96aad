// Reaching the rows of a tensor through ids: gathering them, and turning indices of several axes into ids.
#pragma once

#include "server/kernels/array/array.h"

// The params as [batches, outer, rows, row_size], and the output as [batches, outer, ids_per_batch,
// row_size]. The ids are in range.
typedef struct pd_gather {
  const pd_tensor *params;
  void *output;
  const int64_t *ids;
  int64_t batches, outer, rows, row_size, ids_per_batch;
} pd_gather;

void pd_gather_run(pd_pool *pool, pd_gather job);

// The axes of `params` in [first_axis, end_axis) count as one, of which the output has the indices `ids`.
PD_MUST_USE pd_status *pd_output_gathered(pd_context *context, uint32_t output, const pd_tensor *params,
                                          int first_axis, int end_axis, const int64_t *ids, int64_t count);

// The `init` of an op with the attr bad_indices_policy.
PD_MUST_USE pd_status *pd_check_index_policy(pd_kernel *kernel, const pd_kernel_setup *setup);

// The input holds `count` indices into the first `depth` axes of `dims`. Gives a new int64 vector with the
// row-major position of each in those axes. One that is out of range is an error, or -1 if the policy is to
// ignore it.
PD_MUST_USE pd_status *pd_input_flat_indices(pd_context *context, uint32_t input, int64_t count, pd_dims dims,
                                             int depth, pd_tensor **out_ids);
