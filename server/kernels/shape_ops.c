// Ops that read or change a tensor's shape and leave its elements where they are.
#include "server/kernels/handle.h"

static pd_status *output_shape(pd_context *context, const pd_tensor *value) {
  return pd_output_ints(context, 0, PD_DIMS(value->rank), value->sizes);
}

static pd_status *output_size(pd_context *context, const pd_tensor *value) {
  return pd_output_ints(context, 0, PD_SCALAR, &value->count);
}

static pd_status *shape(pd_context *context) {
  return pd_input_borrow(context, 0, output_shape);
}

static pd_status *size(pd_context *context) {
  return pd_input_borrow(context, 0, output_size);
}

static pd_status *variable_shape(pd_context *context) {
  return pd_handle_borrow(context, PD_DTYPE_INVALID, output_shape);
}

// The axis with a size of -1 takes what the others leave. Between empty shapes, zeros are left out of that
// sum.
static pd_status *infer_size(const pd_tensor *tensor, pd_shape *wanted) {
  int open_axis = -1;
  bool has_zero = false;
  int64_t known = 1, available = 1;
  for (int i = 0; i < wanted->rank; i++) {
    PD_REQUIRE(wanted->sizes[i] != -1 || open_axis < 0, "only one size may be -1, and the shape is %s",
               PD_DIMS_TEXT(pd_shape_dims(wanted)));
    if (wanted->sizes[i] == -1) open_axis = i;
    has_zero |= wanted->sizes[i] == 0;
    if (wanted->sizes[i] > 0 && __builtin_mul_overflow(known, wanted->sizes[i], &known)) known = INT64_MAX;
  }
  if (open_axis < 0) return NULL;
  for (int i = 0; i < tensor->rank; i++)
    available *= has_zero ? PD_MAX(tensor->sizes[i], 1) : tensor->sizes[i];
  wanted->sizes[open_axis] = available / known;
  return NULL;
}

static pd_status *reshape(pd_context *context) {
  pd_tensor *tensor = context->inputs[0];
  pd_shape wanted = {0};
  if (context->inputs[1]->rank) {
    PD_TRY(pd_input_shape(context, 1, &wanted));
  } else {
    pd_shape_add(&wanted, pd_tensor_int(context->inputs[1], 0));
  }
  pd_shape inferred = wanted;
  int64_t count;
  PD_TRY(infer_size(tensor, &inferred));
  PD_TRY(pd_dims_count(pd_shape_dims(&inferred), &count));
  PD_REQUIRE(count == tensor->count,
             "a tensor of shape %s, with %" PRId64 " values, cannot take the shape %s", PD_SHAPE_TEXT(tensor),
             tensor->count, PD_DIMS_TEXT(pd_shape_dims(&wanted)));
  return pd_tensor_view(tensor, 0, pd_shape_dims(&inferred), &context->outputs[0]);
}

static const pd_op_def ops[] = {
    PD_OP("Shape", "input:~T -> output:out_type", "T:type out_type:type{index}=int32", .compute = shape,
          .flags = PD_OP_CHEAP),
    PD_OP("Size", "input:~T -> output:out_type", "T:type out_type:type{index}=int32", .compute = size,
          .flags = PD_OP_CHEAP),
    PD_OP("VariableShape", "input:resource -> output:out_type", "out_type:type{index}=int32",
          .compute = variable_shape, .flags = PD_OP_CHEAP),
    PD_OP("Reshape", "tensor:T shape:Tshape -> output:T", "T:type Tshape:type{index}=int32",
          .compute = reshape, .flags = PD_OP_CHEAP),
};
PD_OP_FAMILY(shape, ops);
