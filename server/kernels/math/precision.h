// Moving between float types, for kernels that are not plain element-wise loops.
#pragma once

#include "server/kernels/support.h"

// A float attr as a new scalar of any float type.
PD_MUST_USE pd_status *pd_scalar_from_attr(const pd_context *context, const char *name, pd_dtype dtype,
                                           pd_tensor **out_scalar);

// Runs `compute` with 16-bit float inputs made float32, and narrows its outputs. So it must give them the
// type of input 0, not the declared one.
PD_MUST_USE pd_status *pd_compute_in_float32(pd_context *context, pd_compute_fn *compute);
