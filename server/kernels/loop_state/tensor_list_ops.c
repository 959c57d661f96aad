// Tensor lists: TensorFlow 2's TensorArray, and what a loop keeps for its gradient.
#include "server/kernels/framework/collection.h"
#include "server/kernels/loop_state/tensor_array.h"

// ---- Shapes ----

// A vector in which -1 is an unknown size, or the scalar -1 for an unknown rank.
static pd_status *read_pattern(const pd_context *context, uint32_t input, pd_shape *out_pattern) {
  const pd_tensor *given = context->inputs[input];
  *out_pattern = (pd_shape){.rank = -1};
  if (!given->rank && pd_tensor_int(given, 0) == -1) return NULL;
  PD_TRY(pd_input_shape(context, input, out_pattern));
  for (int i = 0; i < out_pattern->rank; i++)
    PD_REQUIRE(out_pattern->sizes[i] >= -1, "element_shape has the size %" PRId64, out_pattern->sizes[i]);
  return NULL;
}

// Adds what `dims`, itself a pattern, knows.
static pd_status *refine(pd_shape *pattern, pd_dims dims) {
  if (dims.rank < 0) return NULL;
  pd_shape merged = {0};
  for (int i = 0; i < dims.rank; i++)
    pd_shape_add(&merged, i < pattern->rank ? PD_MAX(pattern->sizes[i], dims.sizes[i]) : dims.sizes[i]);
  PD_REQUIRE(pd_dims_match(pd_shape_dims(pattern), pd_shape_dims(&merged)) &&
                 pd_dims_match(dims, pd_shape_dims(&merged)),
             "the list's elements have the shape %s, not %s", PD_DIMS_TEXT(pd_shape_dims(pattern)),
             PD_DIMS_TEXT(dims));
  *pattern = merged;
  return NULL;
}

// What the list and an `element_shape` input know of the elements.
static pd_status *known_shape(const pd_context *context, const pd_collection *list, uint32_t input,
                              pd_shape *out_shape) {
  PD_TRY(read_pattern(context, input, out_shape));
  return refine(out_shape, pd_shape_dims(&list->element_shape));
}

static pd_status *check_known(const pd_shape *shape) {
  PD_REQUIRE(pd_dims_are_known(pd_shape_dims(shape)),
             "the elements are not set, and their shape, %s, is too vague for zeros",
             PD_DIMS_TEXT(pd_shape_dims(shape)));
  return NULL;
}

// ---- What the ops share ----

static pd_dtype element_type(const pd_context *context) {
  return pd_attr_type(pd_attrs_of(context), "element_dtype");
}

static pd_status *input_list(const pd_context *context, const pd_collection **out_list) {
  PD_TRY(pd_input_collection(context, 0, true, out_list));
  pd_dtype wanted = element_type(context);
  PD_REQUIRE(!wanted || wanted == (*out_list)->dtype, "the list holds %s, not %s",
             pd_dtype_name((*out_list)->dtype), pd_dtype_name(wanted));
  return NULL;
}

static pd_status *changed_list(pd_context *context, pd_collection **out_list) {
  const pd_collection *original;
  PD_TRY(input_list(context, &original));
  return pd_output_changed_collection(context, out_list);
}

static pd_status *new_list(pd_context *context, uint32_t shape_input, pd_collection **out_list) {
  pd_collection model = {.is_list = true, .dtype = element_type(context), .max_count = -1};
  PD_TRY(read_pattern(context, shape_input, &model.element_shape));
  return pd_collection_new(&model, &context->outputs[0], out_list);
}

static pd_status *check_index(const pd_collection *list, int64_t index) {
  PD_REQUIRE(index >= 0 && (size_t)index < list->count, "index %" PRId64 " is outside a list of %zu elements",
             index, list->count);
  return NULL;
}

static pd_status *put(pd_collection *list, int64_t index, bool may_grow, pd_tensor *item) {
  pd_dims pattern = pd_shape_dims(&list->element_shape);
  PD_REQUIRE(pd_dims_match(pattern, pd_tensor_dims(item)), "the list's elements have the shape %s, not %s",
             PD_DIMS_TEXT(pattern), PD_SHAPE_TEXT(item));
  if (may_grow && index >= (int64_t)list->count) PD_TRY(pd_collection_resize(list, index + 1));
  PD_TRY(check_index(list, index));
  return pd_collection_set(list, (size_t)index, item);
}

static pd_status *put_slice(pd_collection *list, int64_t index, pd_tensor *whole, int64_t first_element,
                            pd_dims dims) {
  pd_tensor *slice;
  PD_TRY(pd_tensor_view(whole, first_element, dims, &slice));
  pd_status *status = put(list, index, true, slice);
  pd_tensor_release(slice);
  return status;
}

// Row i goes to `indices[i]`, or without those to i.
static pd_status *put_rows(pd_collection *list, pd_tensor *rows, const pd_tensor *indices) {
  PD_REQUIRE(rows->rank, "tensor must have at least one axis");
  PD_REQUIRE(!indices || (indices->rank == 1 && indices->count == rows->sizes[0]),
             "indices must be a vector with one number for each of %" PRId64 " rows", rows->sizes[0]);
  pd_dims row = pd_dims_slice(pd_tensor_dims(rows), 1, rows->rank);
  if (!indices) PD_TRY(pd_collection_resize(list, rows->sizes[0]));
  for (int64_t i = 0; i < rows->sizes[0]; i++)
    PD_TRY(put_slice(list, indices ? pd_tensor_int(indices, i) : i, rows, i * pd_dims_product(row), row));
  return NULL;
}

static pd_status *output_element(pd_context *context, uint32_t output, const pd_collection *list,
                                 int64_t index) {
  PD_TRY(check_index(list, index));
  if (list->items[index]) {
    context->outputs[output] = pd_tensor_retain(list->items[index]);
    return NULL;
  }
  pd_shape shape;
  PD_TRY(known_shape(context, list, context->kernel->input_count - 1, &shape));
  for (size_t i = 0; i < list->count && !pd_dims_are_known(pd_shape_dims(&shape)); i++) {
    if (list->items[i]) PD_TRY(refine(&shape, pd_tensor_dims(list->items[i])));
  }
  PD_TRY(check_known(&shape));
  return pd_output_zeros(context, output, pd_shape_dims(&shape));
}

// Stacks the elements at `indices`, or without those all.
static pd_status *output_stacked(pd_context *context, const pd_collection *list, const pd_tensor *indices) {
  int64_t count = indices ? indices->count : (int64_t)list->count;
  pd_shape element, shape = {0};
  PD_TRY(known_shape(context, list, context->kernel->input_count - 1, &element));
  for (int64_t i = 0; i < count; i++) {
    int64_t index = indices ? pd_tensor_int(indices, i) : i;
    PD_TRY(check_index(list, index));
    if (list->items[index]) PD_TRY(refine(&element, pd_tensor_dims(list->items[index])));
  }
  PD_TRY(check_known(&element));
  pd_shape_add(&shape, count);
  pd_shape_extend(&shape, pd_shape_dims(&element));
  PD_TRY(pd_output_zeros(context, 0, pd_shape_dims(&shape)));
  for (int64_t i = 0; i < count; i++) {
    const pd_tensor *item = list->items[indices ? pd_tensor_int(indices, i) : i];
    if (item)
      pd_elements_copy(item->dtype, pd_tensor_at(context->outputs[0], i * item->count), item->data,
                       item->count);
  }
  return NULL;
}

// ---- Making ----

static pd_status *empty(pd_context *context) {
  pd_collection *list;
  PD_TRY(new_list(context, 0, &list));
  return pd_input_int(context, 1, &list->max_count);
}

static pd_status *reserve(pd_context *context) {
  pd_collection *list;
  int64_t count;
  PD_TRY(pd_input_int(context, 1, &count));
  PD_TRY(new_list(context, 0, &list));
  return pd_collection_resize(list, count);
}

static pd_status *from_tensor(pd_context *context) {
  pd_collection *list;
  PD_TRY(new_list(context, 1, &list));
  return put_rows(list, context->inputs[0], NULL);
}

static pd_status *scatter(pd_context *context) {
  pd_collection *list;
  int64_t count;
  PD_TRY(pd_input_int(context, 3, &count));
  PD_TRY(new_list(context, 2, &list));
  if (count != -1) PD_TRY(pd_collection_resize(list, count));
  PD_TRY(put_rows(list, context->inputs[0], context->inputs[1]));
  PD_REQUIRE(count == -1 || list->count == (size_t)count,
             "index %zu is outside a list of %" PRId64 " elements", list->count - 1, count);
  return NULL;
}

static pd_status *split(pd_context *context) {
  pd_tensor *whole = context->inputs[0];
  const pd_tensor *lengths = context->inputs[2];
  pd_collection *list;
  PD_REQUIRE(whole->rank, "tensor must have at least one axis");
  PD_TRY(pd_input_check_rank(context, 2, 1));
  PD_TRY(new_list(context, 1, &list));
  pd_shape slice = {0};
  pd_shape_extend(&slice, pd_tensor_dims(whole));
  int64_t row = 0, row_size = pd_dims_product(pd_dims_slice(pd_tensor_dims(whole), 1, whole->rank));
  for (int64_t i = 0; i < lengths->count; i++, row += slice.sizes[0]) {
    slice.sizes[0] = pd_tensor_int(lengths, i);
    PD_REQUIRE(slice.sizes[0] >= 0 && slice.sizes[0] <= whole->sizes[0] - row,
               "lengths[%" PRId64 "] is %" PRId64 ", and %" PRId64 " rows are left", i, slice.sizes[0],
               whole->sizes[0] - row);
    PD_TRY(put_slice(list, i, whole, row * row_size, pd_shape_dims(&slice)));
  }
  PD_REQUIRE(row == whole->sizes[0], "lengths add up to %" PRId64 ", and tensor has %" PRId64 " rows", row,
             whole->sizes[0]);
  return NULL;
}

// ---- Changing ----

static pd_status *push(pd_context *context) {
  pd_collection *list;
  PD_TRY(changed_list(context, &list));
  PD_REQUIRE(list->max_count == -1 || (int64_t)list->count < list->max_count,
             "the list is full, with %zu elements", list->count);
  return put(list, (int64_t)list->count, true, context->inputs[1]);
}

static pd_status *pop(pd_context *context) {
  pd_collection *list;
  PD_TRY(changed_list(context, &list));
  PD_REQUIRE(list->count, "the list is empty");
  PD_TRY(output_element(context, 1, list, (int64_t)list->count - 1));
  return pd_collection_resize(list, (int64_t)list->count - 1);
}

static pd_status *set_item(pd_context *context) {
  pd_collection *list;
  int64_t index;
  PD_TRY(pd_input_int(context, 1, &index));
  PD_TRY(changed_list(context, &list));
  return put(list, index, pd_attr_bool(pd_attrs_of(context), "resize_if_index_out_of_bounds"),
             context->inputs[2]);
}

static pd_status *scatter_into(pd_context *context) {
  pd_collection *list;
  PD_TRY(changed_list(context, &list));
  return put_rows(list, context->inputs[1], context->inputs[2]);
}

static pd_status *resize(pd_context *context) {
  pd_collection *list;
  int64_t count;
  PD_TRY(pd_input_int(context, 1, &count));
  PD_TRY(changed_list(context, &list));
  return pd_collection_resize(list, count);
}

// ---- Reading ----

static pd_status *length(pd_context *context) {
  const pd_collection *list;
  PD_TRY(input_list(context, &list));
  return pd_output_ints(context, 0, PD_SCALAR, &(int64_t){(int64_t)list->count});
}

static pd_status *element_shape(pd_context *context) {
  const pd_collection *list;
  PD_TRY(input_list(context, &list));
  const pd_shape *shape = &list->element_shape;
  return shape->rank < 0 ? pd_output_ints(context, 0, PD_SCALAR, &(int64_t){-1})
                         : pd_output_ints(context, 0, PD_DIMS(shape->rank), shape->sizes);
}

static pd_status *get_item(pd_context *context) {
  const pd_collection *list;
  int64_t index;
  PD_TRY(input_list(context, &list));
  PD_TRY(pd_input_int(context, 1, &index));
  return output_element(context, 0, list, index);
}

static pd_status *gather(pd_context *context) {
  const pd_collection *list;
  PD_TRY(input_list(context, &list));
  return output_stacked(context, list, context->inputs[1]);
}

static pd_status *stack(pd_context *context) {
  const pd_collection *list;
  PD_TRY(input_list(context, &list));
  int64_t expected = pd_attr_int(pd_attrs_of(context), "num_elements");
  PD_REQUIRE(expected == -1 || (size_t)expected == list->count, "the list has %zu elements, not %" PRId64,
             list->count, expected);
  return output_stacked(context, list, NULL);
}

// Sets the `lengths` output, and gives the shape of the elements when they are joined.
static pd_status *measure_joined(pd_context *context, const pd_collection *list, pd_shape *out_shape) {
  const pd_tensor *leading = context->inputs[2];
  PD_TRY(known_shape(context, list, 1, out_shape));
  PD_REQUIRE(out_shape->rank, "scalars cannot be concatenated");
  int64_t usual = out_shape->rank > 0 ? out_shape->sizes[0] : -1, total = 0;
  PD_TRY(pd_output_new(context, 1, PD_DIMS((int64_t)list->count)));
  int64_t *lengths = context->outputs[1]->data;
  for (int64_t i = 0; i < (int64_t)list->count; i++) {
    const pd_tensor *item = list->items[i];
    out_shape->sizes[0] = -1;
    PD_REQUIRE(!item || item->rank, "scalars cannot be concatenated");
    if (item) PD_TRY(refine(out_shape, pd_tensor_dims(item)));
    if (item) {
      lengths[i] = item->sizes[0];
    } else {
      lengths[i] = usual < 0 && i < leading->count ? pd_tensor_int(leading, i) : usual;
    }
    PD_REQUIRE(lengths[i] >= 0 && lengths[i] <= INT64_MAX - total,
               "element %" PRId64 " is not set, and has no valid length in leading_dims", i);
    total += lengths[i];
  }
  out_shape->sizes[0] = total;
  return check_known(out_shape);
}

static pd_status *concatenate(pd_context *context) {
  const pd_collection *list;
  pd_shape shape;
  PD_TRY(input_list(context, &list));
  PD_TRY(measure_joined(context, list, &shape));
  PD_TRY(pd_output_zeros(context, 0, pd_shape_dims(&shape)));
  const int64_t *lengths = context->outputs[1]->data;
  int64_t at = 0, row_size = pd_dims_product(pd_dims_slice(pd_shape_dims(&shape), 1, shape.rank));
  for (size_t i = 0; i < list->count; i++) {
    const pd_tensor *item = list->items[i];
    if (item) pd_elements_copy(item->dtype, pd_tensor_at(context->outputs[0], at), item->data, item->count);
    at += lengths[i] * row_size;
  }
  return NULL;
}

#define ELEMENT_ATTR "element_dtype:type{any}"
#define SHAPED_ATTRS ELEMENT_ATTR " shape_type:type{index}"
#define LIST_INPUT "input_handle:variant "
#define LIST_OUTPUT " -> output_handle:variant"

static const pd_op_def ops[] = {
    PD_OP("EmptyTensorList", "element_shape:shape_type max_num_elements:int32 -> handle:variant",
          SHAPED_ATTRS, .compute = empty, .flags = PD_OP_CHEAP),
    PD_OP("TensorListReserve", "element_shape:shape_type num_elements:int32 -> handle:variant", SHAPED_ATTRS,
          .compute = reserve),
    PD_OP("TensorListFromTensor", "tensor:element_dtype element_shape:shape_type" LIST_OUTPUT, SHAPED_ATTRS,
          .compute = from_tensor),
    PD_OP("TensorListScatterV2",
          "tensor:element_dtype indices:int32 element_shape:shape_type num_elements:int32" LIST_OUTPUT,
          SHAPED_ATTRS, .compute = scatter),
    PD_OP("TensorListSplit", "tensor:element_dtype element_shape:shape_type lengths:int64" LIST_OUTPUT,
          SHAPED_ATTRS, .compute = split),
    PD_OP("TensorListPushBack", LIST_INPUT "tensor:element_dtype" LIST_OUTPUT, ELEMENT_ATTR, .compute = push),
    PD_OP("TensorListPopBack", LIST_INPUT "element_shape:int32" LIST_OUTPUT " tensor:element_dtype",
          ELEMENT_ATTR, .compute = pop),
    PD_OP("TensorListSetItem", LIST_INPUT "index:int32 item:element_dtype" LIST_OUTPUT,
          ELEMENT_ATTR " resize_if_index_out_of_bounds:bool=false", .compute = set_item),
    PD_OP("TensorListScatterIntoExistingList", LIST_INPUT "tensor:element_dtype indices:int32" LIST_OUTPUT,
          ELEMENT_ATTR, .compute = scatter_into),
    PD_OP("TensorListResize", LIST_INPUT "size:int32" LIST_OUTPUT, "", .compute = resize),
    PD_OP("TensorListLength", LIST_INPUT "-> length:int32", "", .compute = length, .flags = PD_OP_CHEAP),
    PD_OP("TensorListElementShape", LIST_INPUT "-> element_shape:shape_type", "shape_type:type{index}",
          .compute = element_shape, .flags = PD_OP_CHEAP),
    // TensorFlow has Tshape from 2.21 on.
    PD_OP("TensorListGetItem", LIST_INPUT "index:int32 element_shape:Tshape -> item:element_dtype",
          ELEMENT_ATTR " Tshape:type{index}=int32", .compute = get_item),
    PD_OP("TensorListGather", LIST_INPUT "indices:int32 element_shape:int32 -> values:element_dtype",
          ELEMENT_ATTR, .compute = gather),
    PD_OP("TensorListStack", LIST_INPUT "element_shape:int32 -> tensor:element_dtype",
          ELEMENT_ATTR " num_elements:int=-1", .compute = stack),
    PD_OP("TensorListConcatV2",
          LIST_INPUT "element_shape:shape_type leading_dims:int64 -> tensor:element_dtype lengths:int64",
          SHAPED_ATTRS, .compute = concatenate),
};
PD_OP_FAMILY(tensor_list, ops);
