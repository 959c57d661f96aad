#include "client/formats/graph_schema.h"

#include "common/base/text.h"

#define ONE(name, number, kind) \
  { #name, number, PD_FIELD_##kind, false, NULL }
#define MANY(name, number, kind) \
  { #name, number, PD_FIELD_##kind, true, NULL }
#define ONE_OF_TYPE(name, number, type) \
  { #name, number, PD_FIELD_MESSAGE, false, &type }
#define MANY_OF_TYPE(name, number, type) \
  { #name, number, PD_FIELD_MESSAGE, true, &type }
#define FIELDS(...) ((const pd_field_schema[]){__VA_ARGS__, {0}})
#define MESSAGE(variable, name, ...) \
  static const pd_message_schema variable = {name, FIELDS(__VA_ARGS__), false}

// These two contain themselves.
static const pd_message_schema tensor, attr_value;

// ---- Tensors ----

MESSAGE(dim, "Dim", ONE(size, 1, INT64), ONE(name, 2, BYTES));
MESSAGE(shape, "TensorShapeProto", MANY_OF_TYPE(dim, 2, dim), ONE(unknown_rank, 3, BOOL));
MESSAGE(dtype_and_shape, "DtypeAndShape", ONE(dtype, 1, DTYPE), ONE_OF_TYPE(shape, 2, shape));
MESSAGE(resource_handle, "ResourceHandleProto", ONE(device, 1, BYTES), ONE(container, 2, BYTES),
        ONE(name, 3, BYTES), ONE(hash_code, 4, UINT64), ONE(maybe_type_name, 5, BYTES),
        MANY_OF_TYPE(dtypes_and_shapes, 6, dtype_and_shape));
MESSAGE(variant, "VariantTensorDataProto", ONE(type_name, 1, BYTES), ONE(metadata, 2, BYTES),
        MANY_OF_TYPE(tensors, 3, tensor));
MESSAGE(tensor, "TensorProto", ONE(dtype, 1, DTYPE), ONE_OF_TYPE(tensor_shape, 2, shape),
        ONE(version_number, 3, INT32), ONE(tensor_content, 4, BYTES), MANY(float_val, 5, FLOAT),
        MANY(double_val, 6, DOUBLE), MANY(int_val, 7, INT32), MANY(string_val, 8, BYTES),
        MANY(scomplex_val, 9, FLOAT), MANY(int64_val, 10, INT64), MANY(bool_val, 11, BOOL),
        MANY(dcomplex_val, 12, DOUBLE), MANY(half_val, 13, INT32),
        MANY_OF_TYPE(resource_handle_val, 14, resource_handle), MANY_OF_TYPE(variant_val, 15, variant),
        MANY(uint32_val, 16, UINT32), MANY(uint64_val, 17, UINT64), ONE(float8_val, 18, BYTES));

// ---- Nodes ----

MESSAGE(attr_entry, "an attr", ONE(key, 1, BYTES), ONE_OF_TYPE(value, 2, attr_value));
MESSAGE(name_attr_list, "NameAttrList", ONE(name, 1, BYTES), MANY_OF_TYPE(attr, 2, attr_entry));
MESSAGE(list_value, "ListValue", MANY(s, 2, BYTES), MANY(i, 3, INT64), MANY(f, 4, FLOAT), MANY(b, 5, BOOL),
        MANY(type, 6, DTYPE), MANY_OF_TYPE(shape, 7, shape), MANY_OF_TYPE(tensor, 8, tensor),
        MANY_OF_TYPE(func, 9, name_attr_list));

static const pd_message_schema attr_value = {
    "AttrValue",
    FIELDS(ONE_OF_TYPE(list, 1, list_value), ONE(s, 2, BYTES), ONE(i, 3, INT64), ONE(f, 4, FLOAT),
           ONE(b, 5, BOOL), ONE(type, 6, DTYPE), ONE_OF_TYPE(shape, 7, shape), ONE_OF_TYPE(tensor, 8, tensor),
           ONE(placeholder, 9, BYTES), ONE_OF_TYPE(func, 10, name_attr_list)),
    .is_oneof = true};

MESSAGE(node, "NodeDef", ONE(name, 1, BYTES), ONE(op, 2, BYTES), MANY(input, 3, BYTES), ONE(device, 4, BYTES),
        MANY_OF_TYPE(attr, 5, attr_entry), ONE(experimental_debug_info, 6, UNUSED),
        ONE(experimental_type, 7, UNUSED));

// ---- Functions ----

MESSAGE(arg_def, "ArgDef", ONE(name, 1, BYTES), ONE(description, 2, BYTES), ONE(type, 3, DTYPE),
        ONE(type_attr, 4, BYTES), ONE(number_attr, 5, BYTES), ONE(type_list_attr, 6, BYTES),
        MANY_OF_TYPE(handle_data, 7, dtype_and_shape), ONE(is_ref, 16, BOOL),
        ONE(experimental_full_type, 17, UNUSED));
MESSAGE(attr_def, "AttrDef", ONE(name, 1, BYTES), ONE(type, 2, BYTES),
        ONE_OF_TYPE(default_value, 3, attr_value), ONE(description, 4, BYTES), ONE(has_minimum, 5, BOOL),
        ONE(minimum, 6, INT64), ONE_OF_TYPE(allowed_values, 7, attr_value));
MESSAGE(op_def, "OpDef", ONE(name, 1, BYTES), MANY_OF_TYPE(input_arg, 2, arg_def),
        MANY_OF_TYPE(output_arg, 3, arg_def), MANY_OF_TYPE(attr, 4, attr_def), ONE(summary, 5, BYTES),
        ONE(description, 6, BYTES), ONE(deprecation, 8, UNUSED), ONE(is_aggregate, 16, BOOL),
        ONE(is_stateful, 17, BOOL), ONE(is_commutative, 18, BOOL), ONE(allows_uninitialized_input, 19, BOOL),
        MANY(control_output, 20, BYTES), ONE(is_distributed_communication, 21, BOOL));
MESSAGE(text_entry, "a map entry", ONE(key, 1, BYTES), ONE(value, 2, BYTES));
MESSAGE(number_entry, "a map entry", ONE(key, 1, UINT32), ONE(value, 2, UINT32));
MESSAGE(arg_attrs, "ArgAttrs", MANY_OF_TYPE(attr, 1, attr_entry));
MESSAGE(arg_attrs_entry, "a map entry", ONE(key, 1, UINT32), ONE_OF_TYPE(value, 2, arg_attrs));
MESSAGE(function, "FunctionDef", ONE_OF_TYPE(signature, 1, op_def), MANY_OF_TYPE(node_def, 3, node),
        MANY_OF_TYPE(ret, 4, text_entry), MANY_OF_TYPE(attr, 5, attr_entry),
        MANY_OF_TYPE(control_ret, 6, text_entry), MANY_OF_TYPE(arg_attr, 7, arg_attrs_entry),
        MANY_OF_TYPE(resource_arg_unique_id, 8, number_entry));
MESSAGE(gradient, "GradientDef", ONE(function_name, 1, BYTES), ONE(gradient_func, 2, BYTES));
MESSAGE(library, "FunctionDefLibrary", MANY_OF_TYPE(function, 1, function),
        MANY_OF_TYPE(gradient, 2, gradient), MANY(registered_gradients, 3, UNUSED));

// ---- Graphs ----

MESSAGE(versions, "VersionDef", ONE(producer, 1, INT32), ONE(min_consumer, 2, INT32),
        MANY(bad_consumers, 3, INT32));

const pd_message_schema pd_graph_def_schema = {
    .name = "GraphDef",
    .fields = FIELDS(MANY_OF_TYPE(node, 1, node), ONE_OF_TYPE(library, 2, library), ONE(version, 3, INT32),
                     ONE_OF_TYPE(versions, 4, versions), ONE(debug_info, 5, UNUSED))};

bool pd_dtype_enum_number(pd_bytes name, uint64_t *out_number) {
  enum { REF_OFFSET = 100 };
  static const char by_number[] =
      "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16 "
      "QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN "
      "FLOAT8_E4M3FNUZ FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4";
  if (!pd_text_skip(&name, "DT_")) return false;
  bool is_ref = name.size > 4 && memcmp(name.data + name.size - 4, "_REF", 4) == 0;
  if (is_ref) name.size -= 4;
  *out_number = is_ref ? REF_OFFSET : 0;
  for (pd_bytes rest = pd_bytes_of(by_number); rest.size; ++*out_number) {
    if (pd_bytes_equal(pd_text_take(&rest, ' '), name)) return true;
  }
  return false;
}
