// NumPy's .npy files, read into and written from a tensor's own memory.
#pragma once

#include <stdio.h>

#include "common/tensor/tensor.h"

// Reads versions 1 to 3, in either byte order and either axis order. Unicode strings become UTF-8.
// Errors: INVALID_ARGUMENT, also for objects, records and types that TensorFlow lacks; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_npy_read(FILE *stream, pd_tensor **out_tensor);

// Where NumPy lacks the type, the file has pd_npy_stand_in's. Strings are written as bytes, and one that ends
// with a NUL is refused, since NumPy would drop it.
PD_MUST_USE pd_status *pd_npy_write(FILE *stream, const pd_tensor *tensor);

// float32 for bfloat16, the plain integers for quantised types, and otherwise `dtype` itself.
pd_dtype pd_npy_stand_in(pd_dtype dtype);

// Replaces `*tensor` with one of `dtype` if it has the type that stands in for that.
PD_MUST_USE pd_status *pd_npy_restore_type(pd_dtype dtype, pd_tensor **tensor);
