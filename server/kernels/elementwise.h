// Turns a table of inner loops into a kernel: broadcasting, threads, 16-bit floats and buffer reuse.
//
//   PD_EACH_NUMBER(PD_BINARY_LOOP, add, x + y)
//   const pd_binary_op pd_add = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, add)}};
//   PD_OP("AddV2", "x:T y:T -> z:T", "T:type{number}", .compute = pd_binary_compute, .data = &pd_add)
#pragma once

#include "server/kernels/simd/simd.h"
#include "server/kernels/support.h"

typedef struct pd_unary_op {
  pd_unary_loop *loops[PD_DTYPE_COUNT];
  pd_hot_unary hot;  // if set, float32 uses the loop for this processor instead
  bool gives_bool;
  unsigned cost;  // how many times slower than copying, roughly; 0 is 1
} pd_unary_op;

typedef struct pd_binary_op {
  pd_binary_loop *loops[PD_DTYPE_COUNT];
  pd_hot_binary hot;
  bool gives_bool;
  unsigned cost;
} pd_binary_op;

// For other kernels to build on.
extern const pd_binary_op pd_add, pd_subtract, pd_multiply, pd_divide, pd_minimum, pd_maximum;

// One loop on this thread, for any type that the op takes.
void pd_unary_apply(const pd_unary_op *op, pd_dtype dtype, void *out, const void *xs, size_t count);
void pd_binary_apply(const pd_binary_op *op, pd_dtype dtype, void *out, const void *xs, const void *ys,
                     size_t count, pd_operands operands);

// Kernels whose `data` is the op.
pd_compute_fn pd_unary_compute, pd_binary_compute;
