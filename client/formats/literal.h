// A tensor as people type it: 1.5, [[1, 2], [3, 4]], true, 1+2j or ["a", "b"].
#pragma once

#include "common/tensor/tensor.h"

// A string needs quotes only in a list, or if it starts with a quote or a bracket.
// Errors: INVALID_ARGUMENT, also for ragged lists and for a number that `dtype` cannot hold;
// RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_literal_parse(pd_bytes text, pd_dtype dtype, pd_tensor **out_tensor);
