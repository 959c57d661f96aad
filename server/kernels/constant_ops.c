// Tensors that come from attrs, or from one repeated value.
#include "common/tensor/codec.h"
#include "server/kernels/support.h"

// An initialiser that repeats one value is as large as its table. From this size on it is expanded when it
// runs, so that the variable can have it and the graph does not hold a second copy.
#define MIN_LAZY_SIZE (16 * PD_MIB)
enum { MIN_LAZY_RATIO = 1024 };

static pd_status *constant(pd_context *context) {
  context->outputs[0] = pd_tensor_retain(context->kernel->state);
  return NULL;
}

static pd_status *lazy_constant(pd_context *context) {
  if (!context->may_block) return pd_would_block();
  return pd_tensor_decode(pd_reader_of(*(const pd_bytes *)context->kernel->state), &context->outputs[0]);
}

static pd_status *read_constant(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  pd_bytes proto = pd_attr_bytes(&kernel->attrs, "value");
  pd_dtype dtype;
  pd_shape shape;
  size_t size;
  PD_TRY(pd_tensor_peek(pd_reader_of(proto), &dtype, &shape));
  PD_REQUIRE(dtype == kernel->outputs[0].dtype, "its value has type %s, but its dtype is %s",
             pd_dtype_name(dtype), pd_dtype_name(kernel->outputs[0].dtype));
  PD_TRY(pd_tensor_check_size(dtype, pd_shape_dims(&shape), &size));
  if (size < MIN_LAZY_SIZE || size / MIN_LAZY_RATIO < proto.size) {
    pd_tensor *value;
    PD_TRY(pd_tensor_decode(pd_reader_of(proto), &value));
    kernel->state = value;
    kernel->held_bytes = PD_MAX(size, proto.size);
    return NULL;
  }
  kernel->compute = lazy_constant;
  pd_bytes *kept = kernel->state = pd_arena_alloc(&kernel->arena, 1, sizeof *kept);
  if (kept) *kept = (pd_bytes){pd_arena_copy(&kernel->arena, proto), proto.size};
  return kept && kept->data ? NULL : pd_out_of_memory();
}

static void free_constant(pd_kernel *kernel) {
  if (kernel->compute == constant) pd_tensor_release(kernel->state);
}

static pd_status *placeholder(pd_context *context) {
  return pd_invalid("You must feed a value for this placeholder, with dtype %s and shape %s",
                    pd_dtype_name(context->kernel->outputs[0].dtype),
                    PD_DIMS_TEXT(pd_attr_shape(pd_attrs_of(context), "shape")));
}

static void fill_range(void *job, int64_t begin, int64_t end) {
  const pd_context *context = job;
  const pd_tensor *output = context->outputs[0];
  pd_elements_fill(output->dtype, pd_tensor_at(output, begin), context->inputs[1]->data, end - begin);
}

// For old graphs, TensorFlow also takes a scalar as dims and a vector of one as the value.
static pd_status *fill(pd_context *context) {
  const pd_tensor *dims = context->inputs[0], *value = context->inputs[1];
  pd_shape shape = {0};
  if (dims->rank) {
    PD_TRY(pd_input_shape(context, 0, &shape));
  } else {
    pd_shape_add(&shape, pd_tensor_int(dims, 0));
  }
  if (value->rank != 1 || value->count != 1) PD_TRY(pd_input_check_rank(context, 1, 0));
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(&shape)));
  pd_parallel_for(context->pool, context->outputs[0]->count, pd_dtype_size(value->dtype), fill_range,
                  context);
  return NULL;
}

static pd_status *zeros_shaped_as(pd_context *context, const pd_tensor *model) {
  if (!context->may_block && pd_tensor_bytes(model) > PD_MIB) return pd_would_block();
  return pd_output_zeros(context, 0, pd_tensor_dims(model));
}

static pd_status *zeros_like(pd_context *context) {
  return pd_input_borrow(context, 0, zeros_shaped_as);
}

static const pd_op_def ops[] = {
    PD_OP("Const", "-> output:dtype", "value:tensor dtype:type", .compute = constant, .init = read_constant,
          .destroy = free_constant, .flags = PD_OP_CHEAP),
    PD_OP("Placeholder", "-> output:dtype", "dtype:type shape:shape=?", .compute = placeholder,
          .flags = PD_OP_CHEAP),
    PD_OP("PlaceholderV2", "-> output:dtype", "dtype:type shape:shape", .compute = placeholder,
          .flags = PD_OP_CHEAP),
    PD_OP("Fill", "dims:index_type value:T -> output:T", "T:type index_type:type{index}=int32",
          .compute = fill),
    PD_OP("ZerosLike", "x:~T -> y:T", "T:type", .compute = zeros_like),
};
PD_OP_FAMILY(constant, ops);
