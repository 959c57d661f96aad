// What all kernels of the op library need: registering, attrs, inputs, outputs and errors.
//
// Kernels block the thread that TensorFlow gives them, since its C interface for asynchronous ones aborts.
// One kernel may run on many threads at once. A function here that returns false has put the reason in
// `status`.
#pragma once

#include "client/tensorflow/tf_api.h"

// ---- Errors ----

// Always returns false.
__attribute__((format(printf, 3, 4))) bool pd_tf_fail(TF_Status *status, pd_code code, const char *format,
                                                      ...);
bool pd_tf_out_of_memory(TF_Status *status);

// Returns whether a call of libparamd has succeeded, and releases its `outcome`.
bool pd_tf_check(pd_status *outcome, TF_Status *status);

// ---- Ops ----

// An op with its one kernel, which is for the CPU.
typedef struct pd_tf_op {
  const char *name;
  const char *const *inputs, *const *outputs, *const *attrs;  // in TensorFlow's syntax; each ends with NULL
  bool is_stateful;
  // In a graph, TensorFlow turns any other op's UNAVAILABLE into INTERNAL. That suits the ops on tables,
  // which have waited out an outage already: ClusterCoordinator would blame the worker, and repeat the step
  // for ever.
  bool may_be_unavailable;
  size_t kernel_size;  // of the zeroed memory that the three functions get as `kernel`
  bool (*create)(void *kernel, TF_OpKernelConstruction *construction, TF_Status *status);  // optional
  bool (*compute)(void *kernel, TF_OpKernelContext *context, TF_Status *status);
  void (*destroy)(void *kernel);  // optional; also called after `create` has failed
} pd_tf_op;

void pd_tf_register(const pd_tf_op *op, void *(*create)(TF_OpKernelConstruction *));
void *pd_tf_create_kernel(const pd_tf_op *op, TF_OpKernelConstruction *construction);

// Registers the op when TensorFlow loads the library. TensorFlow passes no context to the function that makes
// a kernel, so each op needs one of its own.
#define PD_TF_REGISTER_OP(op)                                       \
  static void *create_##op(TF_OpKernelConstruction *construction) { \
    return pd_tf_create_kernel(&(op), construction);                \
  }                                                                 \
  __attribute__((constructor)) static void register_##op(void) {    \
    pd_tf_register(&(op), create_##op);                             \
  }

// ---- Attrs ----

// Bytes from malloc, with a terminator after them. They may have NULs inside too.
typedef struct pd_tf_text {
  char *data;
  size_t size;
} pd_tf_text;

typedef struct pd_tf_texts {
  size_t count;
  char **items;  // Each has a terminator, and the list ends with NULL.
  size_t *sizes;
} pd_tf_texts;

bool pd_tf_int_attr(TF_OpKernelConstruction *construction, const char *attr, int64_t *out_number,
                    TF_Status *status);

// The caller frees the results, even after a failure.
bool pd_tf_text_attr(TF_OpKernelConstruction *construction, const char *attr, pd_tf_text *out_text,
                     TF_Status *status);
bool pd_tf_texts_attr(TF_OpKernelConstruction *construction, const char *attr, pd_tf_texts *out_texts,
                      TF_Status *status);
void pd_tf_texts_free(pd_tf_texts *texts);

// ---- Inputs and outputs ----

enum { PD_TF_MAX_RANK = 254 };  // TensorFlow's limit

// An input, whose data lives until the kernel returns.
typedef struct pd_tf_input {
  pd_dtype dtype;
  int rank;
  const void *data;
  size_t count;  // of elements
} pd_tf_input;

// `out_shape` is NULL, or has room for PD_TF_MAX_RANK numbers.
bool pd_tf_get_input(TF_OpKernelContext *context, size_t index, pd_tf_input *out_input, int64_t *out_shape,
                     TF_Status *status);

// The output has the type that the node declares. Strings start empty, and other elements are undefined.
bool pd_tf_allocate_output(TF_OpKernelContext *context, size_t index, int rank, const int64_t *shape,
                           void **out_data, TF_Status *status);
