// An array of tensors, each written once and by default read once. The caller holds its lock.
//
// A gradient array adds up repeated writes, and reads as zeros where nothing was written.
#pragma once

#include "server/kernels/loop_state/run_resource.h"

typedef struct pd_array_element {
  pd_tensor *value;  // NULL: zeros, unless it is unwritten or cleared
  pd_dims dims;      // once it is written; in the array's arena
  bool written, read, cleared;
} pd_array_element;

typedef struct pd_tensor_array {
  pd_run_resource base;
  pd_dtype dtype;
  pd_dims element_dims;  // what is known of them; in the arena
  bool dynamic_size, clear_after_read, identical_shapes, is_gradient;
  int64_t split_size;  // the number of pieces that the original was split into, or -1
  pd_array_element *elements;
  size_t count, capacity;
  struct pd_array_gradient *gradients;
  pd_arena arena;
} pd_tensor_array;

extern const pd_resource_kind pd_tensor_array_kind;

// `*out_array` is borrowed from the run.
PD_MUST_USE pd_status *pd_tensor_array_new(const pd_context *context, pd_dtype dtype, pd_dims element_dims,
                                           int64_t size, pd_tensor_array **out_array, pd_tensor **out_handle);

// Drops the elements.
void pd_tensor_array_close(pd_tensor_array *array);

PD_MUST_USE pd_status *pd_tensor_array_check_dtype(const pd_tensor_array *array, pd_dtype dtype);

// Adds to what is known of the elements' shape. INVALID_ARGUMENT if the two disagree.
PD_MUST_USE pd_status *pd_tensor_array_learn_dims(pd_tensor_array *array, pd_dims dims);

// Borrows `value`.
PD_MUST_USE pd_status *pd_tensor_array_write(pd_tensor_array *array, int64_t index, pd_tensor *value);
PD_MUST_USE pd_status *pd_tensor_array_read(pd_tensor_array *array, int64_t index, pd_tensor **out_value);

// The handle of the array's gradient for `source`, made on first use, with `leading` before each shape.
PD_MUST_USE pd_status *pd_tensor_array_gradient(const pd_context *context, pd_tensor_array *array,
                                                pd_bytes source, pd_dims leading, pd_tensor **out_handle);

static inline bool pd_dims_are_known(pd_dims dims) {
  for (int i = 0; i < dims.rank; i++) {
    if (dims.sizes[i] < 0) return false;
  }
  return dims.rank >= 0;
}
