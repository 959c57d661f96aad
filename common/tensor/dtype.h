// Element types, with TensorFlow's numbers and Python names.
#pragma once

#include "common/base/macros.h"

typedef enum pd_dtype {
  PD_DTYPE_INVALID = 0,
  PD_FLOAT32 = 1,
  PD_FLOAT64 = 2,
  PD_INT32 = 3,
  PD_UINT8 = 4,
  PD_INT16 = 5,
  PD_INT8 = 6,
  PD_STRING = 7,
  PD_COMPLEX64 = 8,
  PD_INT64 = 9,
  PD_BOOL = 10,
  PD_QINT8 = 11,
  PD_QUINT8 = 12,
  PD_QINT32 = 13,
  PD_BFLOAT16 = 14,
  PD_QINT16 = 15,
  PD_QUINT16 = 16,
  PD_UINT16 = 17,
  PD_COMPLEX128 = 18,
  PD_FLOAT16 = 19,
  PD_RESOURCE = 20,
  PD_VARIANT = 21,  // opaque: see pd_variant_new. It cannot leave the process.
  PD_UINT32 = 22,
  PD_UINT64 = 23,
  PD_DTYPE_COUNT,
  // Never on the wire: a tensor that stands for a variable while it passes between nodes.
  PD_VARIABLE_REF = 31,
} pd_dtype;

// A set of types, one bit each.
typedef uint32_t pd_dtype_set;
#define PD_SET(dtype) ((pd_dtype_set)1 << (dtype))
#define PD_FLOATS (PD_SET(PD_FLOAT16) | PD_SET(PD_BFLOAT16) | PD_SET(PD_FLOAT32) | PD_SET(PD_FLOAT64))
#define PD_COMPLEXES (PD_SET(PD_COMPLEX64) | PD_SET(PD_COMPLEX128))
#define PD_SIGNED_INTS (PD_SET(PD_INT8) | PD_SET(PD_INT16) | PD_SET(PD_INT32) | PD_SET(PD_INT64))
#define PD_UNSIGNED_INTS (PD_SET(PD_UINT8) | PD_SET(PD_UINT16) | PD_SET(PD_UINT32) | PD_SET(PD_UINT64))
#define PD_INTS (PD_SIGNED_INTS | PD_UNSIGNED_INTS)
#define PD_REALS (PD_FLOATS | PD_INTS)
#define PD_NUMBERS (PD_REALS | PD_COMPLEXES)
// What a type attr may be, and what can be encoded. A variant passes only between ops that name that type.
#define PD_ALL_DTYPES ((PD_SET(PD_DTYPE_COUNT) - 1) & ~PD_SET(PD_DTYPE_INVALID) & ~PD_SET(PD_VARIANT))

// Takes any number, such as one from the wire.
static inline bool pd_dtype_in(int64_t dtype, pd_dtype_set set) {
  return dtype >= 0 && dtype < 32 && (set >> dtype & 1);
}

// The elements of strings, resource handles and variants are pointers to counted blobs.
static inline bool pd_dtype_has_blobs(pd_dtype dtype) {
  return dtype == PD_STRING || dtype == PD_RESOURCE || dtype == PD_VARIANT;
}

// The 16-bit floats, which are computed on as float32.
static inline bool pd_dtype_is_narrow(pd_dtype dtype) {
  return dtype == PD_FLOAT16 || dtype == PD_BFLOAT16;
}

extern const uint8_t pd_dtype_sizes[32];

static inline size_t pd_dtype_size(pd_dtype dtype) {
  return pd_dtype_sizes[dtype];
}

// Takes any number.
PD_EXPORT const char *pd_dtype_name(int64_t dtype);

// PD_DTYPE_INVALID if there is no such name.
pd_dtype pd_dtype_from_name(pd_bytes name);
