// Stacks, on which a loop saves values for its gradient.
#include "common/base/alloc.h"
#include "server/kernels/loop_state/run_resource.h"

typedef struct stack {
  pd_run_resource base;
  pd_dtype dtype;
  int64_t max_size;  // negative: any
  pd_tensor **values;
  size_t count, capacity;
} stack;

static void clear(stack *own) {
  while (own->count) pd_tensor_release(own->values[--own->count]);
}

static void free_stack(pd_resource *resource) {
  stack *own = (stack *)resource;
  clear(own);
  pd_free(own->values);
  pd_run_resource_free(&own->base);
}

// These handles mean nothing to another task, so any code serves that no other kind has.
static const pd_resource_kind stack_kind = {0x537461636b, "N10tensorflow5StackE", free_stack};

static pd_status *create(pd_context *context) {
  int64_t max_size;
  pd_run_resource *made;
  PD_TRY(pd_input_int(context, 0, &max_size));
  PD_TRY(pd_run_resource_new(context, &stack_kind, sizeof(stack), &made, &context->outputs[0]));
  stack *own = (stack *)made;
  own->dtype = pd_attr_type(pd_attrs_of(context), "elem_type");
  own->max_size = max_size;
  return NULL;
}

static pd_status *push(pd_context *context, pd_run_resource *resource) {
  stack *own = (stack *)resource;
  pd_tensor *value = context->inputs[1];
  PD_REQUIRE(value->dtype == own->dtype, "the stack holds %s, not %s", pd_dtype_name(own->dtype),
             pd_dtype_name(value->dtype));
  PD_REQUIRE((int64_t)own->count != own->max_size, "the stack is full: its max_size is %" PRId64,
             own->max_size);
  if (!pd_reserve(&own->values, &own->capacity, own->count + 1, sizeof(pd_tensor *)))
    return pd_out_of_memory();
  own->values[own->count++] = pd_tensor_retain(value);
  pd_output_forward(context, 0, 1);
  return NULL;
}

static pd_status *pop(pd_context *context, pd_run_resource *resource) {
  stack *own = (stack *)resource;
  PD_REQUIRE(own->count, "the stack is empty");
  context->outputs[0] = own->values[--own->count];
  return NULL;
}

static pd_status *close_stack(PD_UNUSED pd_context *context, pd_run_resource *resource) {
  clear((stack *)resource);
  resource->closed = true;
  return NULL;
}

// `stack_name` is only a label, and `swap_memory` concerns GPUs.
static const pd_op_def ops[] = {
    PD_OP("StackV2", "max_size:int32 -> handle:resource", "elem_type:type stack_name:string=''",
          .compute = create, .flags = PD_OP_CHEAP),
    PD_OP("StackPushV2", "handle:resource elem:T -> output:T", "T:type swap_memory:bool=false",
          PD_USING(&stack_kind, push, false), .flags = PD_OP_CHEAP),
    PD_OP("StackPopV2", "handle:resource -> elem:elem_type", "elem_type:type",
          PD_USING(&stack_kind, pop, false), .flags = PD_OP_CHEAP),
    PD_OP("StackCloseV2", "handle:resource ->", "", PD_USING(&stack_kind, close_stack, true)),
};
PD_OP_FAMILY(stack, ops);
