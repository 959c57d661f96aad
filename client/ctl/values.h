// A tensor's elements, for people and for scripts.
#pragma once

#include <jansson.h>

#include "common/tensor/tensor.h"

// Prints a literal to standard output. Of a large tensor it shows only the ends of each axis.
void pd_print_tensor(const pd_tensor *tensor);

// Nested arrays. What JSON cannot hold is a string ("NaN", "Infinity", "-Infinity", or a uint64 above the
// largest int64), a [real, imaginary] pair, or {"hex": ...} for bytes that are not UTF-8.
// Errors: RESOURCE_EXHAUSTED for a tensor that belongs in a file.
PD_MUST_USE pd_status *pd_tensor_to_json(const pd_tensor *tensor, json_t **out_value);
