// Writes a GraphDef field by field. Protobuf reads repeated fields that follow one another as one list, so
// loaded graphs and new nodes can simply be appended.
#include <stdio.h>

#include "client/lib/internal.h"
#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/graph/prune.h"

// The numbers of the fields in TensorFlow's messages.
enum { GRAPH_NODE = 1 };
enum { NODE_NAME = 1, NODE_OP = 2, NODE_INPUT = 3, NODE_DEVICE = 4, NODE_ATTR = 5 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2 };
// An AttrValue and its ListValue use the same numbers.
enum { ATTR_LIST = 1, ATTR_STRING, ATTR_INT, ATTR_FLOAT, ATTR_BOOL, ATTR_TYPE, ATTR_SHAPE, ATTR_TENSOR };
enum { TENSOR_DTYPE = 1, TENSOR_SHAPE = 2, TENSOR_CONTENT = 4 };

struct pd_builder {
  pd_writer graph;
  pd_writer node;  // the last one, while it can still get attrs
  pd_arena names;
  size_t made_up_names;
  bool is_version_settled;  // A loaded graph keeps its own version, also if that is none.
  pd_status *failure;
};

pd_builder *pd_builder_new(void) {
  return pd_calloc(1, sizeof(pd_builder));
}

void pd_builder_free(pd_builder *builder) {
  if (!builder) return;
  pd_writer_clear(&builder->graph);
  pd_writer_clear(&builder->node);
  pd_arena_clear(&builder->names);
  pd_status_release(builder->failure);
  pd_free(builder);
}

// Consumes `status`, which may be NULL. Returns whether the builder is still good.
static bool note(pd_builder *builder, pd_status *status) {
  if (builder && !builder->failure) {
    builder->failure = status;
  } else {
    pd_status_release(status);
  }
  return builder && !builder->failure;
}

// Moves `inner` into a field of `outer`.
static void nest(pd_writer *outer, uint32_t number, pd_writer *inner) {
  pd_write_bytes_field(outer, number, (pd_bytes){inner->bytes, inner->size});
  outer->failed |= inner->failed;
  pd_writer_clear(inner);
}

static void end_node(pd_builder *builder) {
  if (builder->node.size || builder->node.failed) nest(&builder->graph, GRAPH_NODE, &builder->node);
}

pd_status *pd_builder_graph_def(pd_builder *builder, const void **out_graph_def, size_t *out_size) {
  if (!builder) return pd_out_of_memory();
  end_node(builder);
  if (builder->graph.size && !builder->is_version_settled) {
    pd_write_producer_with_scalars(&builder->graph);
    builder->is_version_settled = true;
  }
  note(builder, pd_writer_check(&builder->graph));
  *out_graph_def = builder->graph.bytes;
  *out_size = builder->graph.size;
  return pd_status_retain(builder->failure);
}

// ---- Loading ----

static pd_status *check_graph_def(pd_bytes graph_def) {
  pd_reader reader = pd_reader_of(graph_def);
  for (pd_field field; pd_read_field(&reader, &field);) {
  }
  PD_REQUIRE(!reader.malformed,
             "it is not a binary GraphDef; write one with tf.io.write_graph(..., as_text=False)");
  return NULL;
}

void pd_builder_add_graph_def(pd_builder *builder, const void *graph_def, size_t size) {
  if (!note(builder, check_graph_def((pd_bytes){graph_def, size}))) return;
  end_node(builder);
  pd_write_raw(&builder->graph, (pd_bytes){graph_def, size});
  builder->is_version_settled = true;
}

void pd_builder_load(pd_builder *builder, const char *path) {
  char *data;
  size_t size;
  pd_status *status = pd_read_file(path, INT32_MAX, &data, &size);
  if (!status) status = pd_status_prefix(check_graph_def((pd_bytes){data, size}), "%s", path);
  if (note(builder, status)) pd_builder_add_graph_def(builder, data, size);
  pd_free(data);
}

// ---- Nodes ----

const char *pd_builder_node(pd_builder *builder, const char *name, const char *op,
                            const char *const *inputs) {
  if (!note(builder, op ? NULL : pd_invalid("a node's op is NULL"))) return "";
  char made_up[160];
  // The slash keeps these apart from the names that TensorFlow makes up.
  if (!name) snprintf(made_up, sizeof made_up, "unnamed/%.100s_%zu", op, builder->made_up_names++);
  name = pd_arena_copy(&builder->names, pd_bytes_of(name ? name : made_up));
  if (!note(builder, name ? NULL : pd_out_of_memory()) || !name) return "";
  end_node(builder);
  pd_write_bytes_field(&builder->node, NODE_NAME, pd_bytes_of(name));
  pd_write_bytes_field(&builder->node, NODE_OP, pd_bytes_of(op));
  for (; inputs && *inputs; inputs++) pd_write_bytes_field(&builder->node, NODE_INPUT, pd_bytes_of(*inputs));
  return name;
}

static bool has_node(pd_builder *builder, const char *what) {
  bool is_open = builder && (builder->node.size || builder->node.failed);
  return note(builder, is_open ? NULL : pd_invalid("'%s' is set where there is no new node", what));
}

void pd_builder_device(pd_builder *builder, const char *device) {
  if (has_node(builder, "device")) pd_write_bytes_field(&builder->node, NODE_DEVICE, pd_bytes_of(device));
}

// Empties `value`, an AttrValue.
static void add_attr(pd_builder *builder, const char *attr, pd_writer *value) {
  if (has_node(builder, attr)) {
    pd_writer entry = {0};
    pd_write_bytes_field(&entry, ENTRY_KEY, pd_bytes_of(attr));
    nest(&entry, ENTRY_VALUE, value);
    nest(&builder->node, NODE_ATTR, &entry);
  }
  pd_writer_clear(value);
}

static void add_nested_attr(pd_builder *builder, const char *attr, uint32_t number, pd_writer *inner) {
  pd_writer value = {0};
  nest(&value, number, inner);
  add_attr(builder, attr, &value);
}

// A 0 is written too: it says which member of the value is set.
static void write_number(pd_writer *writer, uint32_t number, int64_t value) {
  pd_write_varint(writer, PD_TAG(number, VARINT));
  pd_write_varint(writer, (uint64_t)value);
}

static void add_number_attr(pd_builder *builder, const char *attr, uint32_t number, int64_t value) {
  pd_writer writer = {0};
  write_number(&writer, number, value);
  add_attr(builder, attr, &writer);
}

void pd_builder_attr_type(pd_builder *builder, const char *attr, pd_dtype dtype) {
  add_number_attr(builder, attr, ATTR_TYPE, dtype);
}

void pd_builder_attr_int(pd_builder *builder, const char *attr, int64_t value) {
  add_number_attr(builder, attr, ATTR_INT, value);
}

void pd_builder_attr_bool(pd_builder *builder, const char *attr, bool value) {
  add_number_attr(builder, attr, ATTR_BOOL, value);
}

void pd_builder_attr_float(pd_builder *builder, const char *attr, float value) {
  pd_writer writer = {0};
  pd_write_varint(&writer, PD_TAG(ATTR_FLOAT, FIXED32));
  pd_write_raw(&writer, (pd_bytes){(const char *)&value, sizeof value});
  add_attr(builder, attr, &writer);
}

void pd_builder_attr_string(pd_builder *builder, const char *attr, const char *value) {
  pd_writer writer = {0};
  pd_write_bytes_field(&writer, ATTR_STRING, pd_bytes_of(value));
  add_attr(builder, attr, &writer);
}

void pd_builder_attr_shape(pd_builder *builder, const char *attr, int rank, const int64_t *shape) {
  pd_writer writer = {0};
  pd_shape_encode(&writer, (pd_dims){rank, shape});
  add_nested_attr(builder, attr, ATTR_SHAPE, &writer);
}

void pd_builder_attr_tensor(pd_builder *builder, const char *attr, const pd_value *value) {
  pd_writer tensor = {0}, shape = {0};
  pd_write_number_field(&tensor, TENSOR_DTYPE, value->dtype);
  pd_shape_encode(&shape, (pd_dims){value->rank, value->shape});
  nest(&tensor, TENSOR_SHAPE, &shape);
  if (value->size) pd_write_bytes_field(&tensor, TENSOR_CONTENT, (pd_bytes){value->data, value->size});
  add_nested_attr(builder, attr, ATTR_TENSOR, &tensor);
}

void pd_builder_attr_types(pd_builder *builder, const char *attr, const pd_dtype *dtypes, size_t count) {
  pd_writer list = {0};
  for (size_t i = 0; i < count; i++) write_number(&list, ATTR_TYPE, dtypes[i]);
  add_nested_attr(builder, attr, ATTR_LIST, &list);
}

void pd_builder_attr_ints(pd_builder *builder, const char *attr, const int64_t *values, size_t count) {
  pd_writer list = {0};
  for (size_t i = 0; i < count; i++) write_number(&list, ATTR_INT, values[i]);
  add_nested_attr(builder, attr, ATTR_LIST, &list);
}

void pd_builder_attr_strings(pd_builder *builder, const char *attr, const char *const *values) {
  pd_writer list = {0};
  for (; values && *values; values++) pd_write_bytes_field(&list, ATTR_STRING, pd_bytes_of(*values));
  add_nested_attr(builder, attr, ATTR_LIST, &list);
}

// ---- Short forms ----

const char *pd_builder_op(pd_builder *builder, const char *name, const char *op, pd_dtype dtype,
                          const char *const *inputs) {
  name = pd_builder_node(builder, name, op, inputs);
  pd_builder_attr_type(builder, "T", dtype);
  return name;
}

static const char *add_shaped(pd_builder *builder, const char *name, const char *op, pd_dtype dtype,
                              pd_dims shape) {
  name = pd_builder_node(builder, name, op, NULL);
  pd_builder_attr_type(builder, "dtype", dtype);
  pd_builder_attr_shape(builder, "shape", shape.rank, shape.sizes);
  return name;
}

const char *pd_builder_placeholder(pd_builder *builder, const char *name, pd_dtype dtype, int rank,
                                   const int64_t *shape) {
  return add_shaped(builder, name, "Placeholder", dtype, (pd_dims){rank, shape});
}

const char *pd_builder_variable(pd_builder *builder, const char *name, pd_dtype dtype, int rank,
                                const int64_t *shape) {
  name = add_shaped(builder, name, "VarHandleOp", dtype, (pd_dims){rank, shape});
  pd_builder_attr_string(builder, "shared_name", name);
  return name;
}

const char *pd_builder_constant(pd_builder *builder, const pd_value *value) {
  const char *name = pd_builder_node(builder, value->name, "Const", NULL);
  pd_builder_attr_type(builder, "dtype", value->dtype);
  pd_builder_attr_tensor(builder, "value", value);
  return name;
}

const char *pd_builder_float(pd_builder *builder, float value) {
  return pd_builder_constant(builder, &(pd_value){.dtype = PD_FLOAT32, .data = &value, .size = sizeof value});
}

const char *pd_builder_int(pd_builder *builder, int32_t value) {
  return pd_builder_constant(builder, &(pd_value){.dtype = PD_INT32, .data = &value, .size = sizeof value});
}
