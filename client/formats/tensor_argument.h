// A tensor on a command line: FILE.npy, @FILE, or a literal.
#pragma once

#include "common/tensor/tensor.h"

// A literal gets `dtype`. A file keeps its own type, unless that stands in for `dtype`.
PD_MUST_USE pd_status *pd_tensor_argument_load(const char *value, pd_dtype dtype, pd_tensor **out_tensor);
