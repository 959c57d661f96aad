#include "client/tensorflow/kernel.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// ---- Errors ----

bool pd_tf_fail(TF_Status *status, pd_code code, const char *format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  TF_SetStatus(status, code, message);
  return false;
}

bool pd_tf_out_of_memory(TF_Status *status) {
  return pd_tf_fail(status, PD_RESOURCE_EXHAUSTED, "out of memory");
}

bool pd_tf_check(pd_status *outcome, TF_Status *status) {
  if (!outcome) return true;
  // To Keras and to other training loops, OUT_OF_RANGE means that the data has ended, and they stop in
  // silence.
  pd_code code = pd_status_code(outcome);
  TF_SetStatus(status, code == PD_OUT_OF_RANGE ? PD_INVALID_ARGUMENT : code, pd_status_message(outcome));
  pd_status_release(outcome);
  return false;
}

static bool is_ok(const TF_Status *status) {
  return TF_GetCode(status) == PD_OK;
}

// ---- Ops ----

typedef struct kernel_box {
  const pd_tf_op *op;
  alignas(max_align_t) char kernel[];
} kernel_box;

void *pd_tf_create_kernel(const pd_tf_op *op, TF_OpKernelConstruction *construction) {
  TF_Status *status = TF_NewStatus();
  kernel_box *box = calloc(1, sizeof *box + op->kernel_size);
  if (box) box->op = op;
  bool is_made =
      box ? !op->create || op->create(box->kernel, construction, status) : pd_tf_out_of_memory(status);
  if (!is_made) TF_OpKernelConstruction_Failure(construction, status);
  TF_DeleteStatus(status);
  return box;
}

static void compute_kernel(void *pointer, TF_OpKernelContext *context) {
  kernel_box *box = pointer;
  TF_Status *status = TF_NewStatus();
  if (!box->op->compute(box->kernel, context, status)) TF_OpKernelContext_Failure(context, status);
  TF_DeleteStatus(status);
}

static void destroy_kernel(void *pointer) {
  kernel_box *box = pointer;
  if (box && box->op->destroy) box->op->destroy(box->kernel);
  free(box);
}

// A malformed definition fails the loading of the library, and not these calls.
void pd_tf_register(const pd_tf_op *op, void *(*create)(TF_OpKernelConstruction *)) {
  if (!pd_tf_find_functions()) return;
  TF_OpDefinitionBuilder *builder = TF_NewOpDefinitionBuilder(op->name);
  for (const char *const *spec = op->inputs; spec && *spec; spec++)
    TF_OpDefinitionBuilderAddInput(builder, *spec);
  for (const char *const *spec = op->outputs; spec && *spec; spec++)
    TF_OpDefinitionBuilderAddOutput(builder, *spec);
  for (const char *const *spec = op->attrs; spec && *spec; spec++)
    TF_OpDefinitionBuilderAddAttr(builder, *spec);
  if (op->is_stateful) {
    TF_OpDefinitionBuilderSetIsStateful(builder, true);  // TensorFlow would take false for true too.
    // No kernel reads it. `run_op` in paramd/tensorflow/_ops.py says what it is for.
    TF_OpDefinitionBuilderAddAttr(builder, "attrs_hash: int = 0");
  }
  if (op->may_be_unavailable && pd_tf_set_is_communication) pd_tf_set_is_communication(builder);
  // A shape function in C can read no attr but a type, so the Python functions set the outputs' shapes.
  TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, TF_ShapeInferenceContextSetUnknownShape);

  TF_Status *status = TF_NewStatus();
  TF_RegisterOpDefinition(builder, status);
  TF_KernelBuilder *kernel = TF_NewKernelBuilder(op->name, "CPU", create, compute_kernel, destroy_kernel);
  TF_RegisterKernelBuilder(op->name, kernel, status);
  TF_DeleteStatus(status);
}

// ---- Attrs ----

bool pd_tf_int_attr(TF_OpKernelConstruction *construction, const char *attr, int64_t *out_number,
                    TF_Status *status) {
  TF_OpKernelConstruction_GetAttrInt64(construction, attr, out_number, status);
  return is_ok(status);
}

bool pd_tf_text_attr(TF_OpKernelConstruction *construction, const char *attr, pd_tf_text *out_text,
                     TF_Status *status) {
  int32_t count, size;
  TF_OpKernelConstruction_GetAttrSize(construction, attr, &count, &size, status);
  if (!is_ok(status)) return false;
  *out_text = (pd_tf_text){calloc((size_t)size + 1, 1), (size_t)size};
  if (!out_text->data) return pd_tf_out_of_memory(status);
  if (size) TF_OpKernelConstruction_GetAttrString(construction, attr, out_text->data, out_text->size, status);
  return is_ok(status);
}

bool pd_tf_texts_attr(TF_OpKernelConstruction *construction, const char *attr, pd_tf_texts *out_texts,
                      TF_Status *status) {
  int32_t list_size, total_size;
  TF_OpKernelConstruction_GetAttrSize(construction, attr, &list_size, &total_size, status);
  if (!is_ok(status)) return false;
  size_t count = list_size > 0 ? (size_t)list_size : 0, size = count ? (size_t)total_size : 0;

  // One block has the pointers, and then the strings with their terminators.
  char **items = calloc((count + 1) * sizeof *items + size + count, 1);
  size_t *sizes = calloc(count + 1, sizeof *sizes);
  *out_texts = (pd_tf_texts){count, items, sizes};
  if (!items || !sizes) return pd_tf_out_of_memory(status);
  if (!count) return true;
  TF_OpKernelConstruction_GetAttrStringList(construction, attr, items, sizes, list_size, items + count + 1,
                                            size, status);
  if (!is_ok(status)) return false;

  // TensorFlow has packed the strings, so each moves up by the terminators of those before it.
  for (size_t i = count; i--;) {
    items[i] = memmove(items[i] + i, items[i], sizes[i]);
    items[i][sizes[i]] = '\0';
  }
  return true;
}

void pd_tf_texts_free(pd_tf_texts *texts) {
  free((void *)texts->items);
  free(texts->sizes);
}

// ---- Inputs and outputs ----

bool pd_tf_get_input(TF_OpKernelContext *context, size_t index, pd_tf_input *out_input, int64_t *out_shape,
                     TF_Status *status) {
  TF_Tensor *tensor = NULL;
  TF_GetInput(context, (int)index, &tensor, status);
  if (!is_ok(status)) return false;
  *out_input = (pd_tf_input){.dtype = TF_TensorType(tensor),
                             .rank = TF_NumDims(tensor),
                             .data = TF_TensorData(tensor),
                             .count = (size_t)TF_TensorElementCount(tensor)};
  for (int axis = 0; out_shape && axis < out_input->rank; axis++) out_shape[axis] = TF_Dim(tensor, axis);
  TF_DeleteTensor(tensor);
  return true;
}

bool pd_tf_allocate_output(TF_OpKernelContext *context, size_t index, int rank, const int64_t *shape,
                           void **out_data, TF_Status *status) {
  // TensorFlow aborts on a shape that it cannot represent.
  int64_t count = 1;
  bool fits = rank <= PD_TF_MAX_RANK;
  for (int axis = 0; fits && axis < rank; axis++) fits = !__builtin_mul_overflow(count, shape[axis], &count);
  if (!fits) return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the shape of output %zu is too large", index);

  // TensorFlow works the size out from the shape, and ignores the one that it is given.
  pd_dtype dtype = TF_ExpectedOutputDataType(context, (int)index);
  TF_Tensor *tensor = TF_AllocateOutput(context, (int)index, dtype, shape, rank, 0, status);
  if (!is_ok(status)) return false;
  *out_data = TF_TensorData(tensor);
  TF_DeleteTensor(tensor);
  return true;
}
