// The start of a .npy file: a magic string, a version, and a Python dict that describes the array.
#pragma once

#include <stdio.h>

#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"

typedef struct pd_npy_header {
  pd_dtype dtype;
  size_t item_size;  // in the file
  bool is_unicode;   // strings of UTF-32
  bool big_endian, fortran_order;
  pd_shape shape;
} pd_npy_header;

PD_MUST_USE pd_status *pd_npy_header_read(FILE *stream, pd_npy_header *out_header);

// For little-endian, row-major data of a type that NumPy has. The stream keeps any error.
void pd_npy_header_write(FILE *stream, pd_dtype dtype, size_t item_size, pd_dims dims);

// Fails if the stream ends first, saying that it did so within `what`.
PD_MUST_USE pd_status *pd_npy_read_exactly(FILE *stream, void *out_bytes, size_t size, const char *what);
