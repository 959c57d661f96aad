// Shapes. A pd_dims borrows its sizes; a pd_shape holds them, for building one on the stack.
#pragma once

#include "common/base/status.h"

enum { PD_MAX_RANK = 32 };

typedef struct pd_dims {
  int rank;  // -1: unknown, in attrs only
  const int64_t *sizes;
} pd_dims;

typedef struct pd_shape {
  int rank;  // may pass PD_MAX_RANK while it is built; no tensor can then be made from it
  int64_t sizes[PD_MAX_RANK];
} pd_shape;

#define PD_SCALAR ((pd_dims){0, NULL})
#define PD_ANY_SHAPE ((pd_dims){-1, NULL})
#define PD_DIMS(...) \
  ((pd_dims){(int)PD_COUNT_OF(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__}})

static inline pd_dims pd_shape_dims(const pd_shape *shape) {
  return (pd_dims){shape->rank, shape->sizes};
}

// The axes from `begin` up to, but not including, `end`.
static inline pd_dims pd_dims_slice(pd_dims dims, int begin, int end) {
  return (pd_dims){end - begin, end > begin ? dims.sizes + begin : NULL};
}

static inline void pd_shape_add(pd_shape *shape, int64_t size) {
  if (shape->rank < PD_MAX_RANK) shape->sizes[shape->rank] = size;
  shape->rank++;
}

static inline void pd_shape_extend(pd_shape *shape, pd_dims dims) {
  for (int i = 0; i < dims.rank; i++) pd_shape_add(shape, dims.sizes[i]);
}

static inline bool pd_dims_equal(pd_dims a, pd_dims b) {
  if (a.rank != b.rank) return false;
  for (int i = 0; i < a.rank; i++) {
    if (a.sizes[i] != b.sizes[i]) return false;
  }
  return true;
}

// For a tensor's dims or any slice of them, which cannot overflow.
static inline int64_t pd_dims_product(pd_dims dims) {
  int64_t product = 1;
  for (int i = 0; i < dims.rank; i++) product *= dims.sizes[i];
  return product;
}

// The number of elements. INVALID_ARGUMENT for a negative size, too high a rank, or sizes whose product,
// leaving out zeros, overflows.
PD_MUST_USE pd_status *pd_dims_count(pd_dims dims, int64_t *out_count);

// Whether `dims` fits `pattern`, in which -1 stands for any size or rank.
bool pd_dims_match(pd_dims pattern, pd_dims dims);

// "[2,3]", for a message. The text lives until the end of the enclosing block.
typedef struct pd_dims_text {
  char text[160];
} pd_dims_text;
const char *pd_dims_format(pd_dims dims, pd_dims_text *buffer);
#define PD_DIMS_TEXT(dims) pd_dims_format(dims, &(pd_dims_text){{0}})
