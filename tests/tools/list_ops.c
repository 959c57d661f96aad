// Prints every op's parsed declaration as JSON, for the tests that compare them with TensorFlow's.
#include <jansson.h>

#include "server/kernels/kernels.h"

static json_t *describe_item(pd_attr_kind kind, const pd_attr_item *item) {
  switch (kind) {
    case PD_ATTR_FLOAT: return json_sprintf("%.9g", item->real);  // JSON has no infinity
    case PD_ATTR_STRING: return json_stringn(item->bytes.data, item->bytes.size);
    case PD_ATTR_SHAPE: return json_integer(item->shape.rank);
    default: return json_integer(item->number);
  }
}

static json_t *describe_value(pd_attr_kind kind, pd_attr_value value) {
  json_t *items = json_array();
  for (size_t i = 0; i < value.count; i++) json_array_append_new(items, describe_item(kind, &value.items[i]));
  return items;
}

static json_t *describe_attrs(const pd_op *op) {
  json_t *attrs = json_object();
  for (const pd_attr_decl *attr = op->attrs; attr < op->attrs + op->attr_count; attr++) {
    json_object_set_new(
        attrs, attr->name,
        json_pack("{ss sb so so sI so}", "kind", pd_attr_kind_names[attr->kind], "is_list", attr->is_list,
                  "default",
                  attr->has_default ? describe_value(attr->kind, attr->default_value) : json_null(),
                  "minimum", attr->has_minimum ? json_integer(attr->minimum) : json_null(), "types",
                  (json_int_t)attr->allowed_types, "choices",
                  describe_value(PD_ATTR_STRING, attr->allowed_strings)));
  }
  return attrs;
}

static json_t *describe_args(const pd_op *op, pd_arg_decls decls) {
  json_t *args = json_array();
  for (const pd_arg_decl *arg = decls.args; arg < decls.args + decls.count; arg++) {
    json_array_append_new(
        args, json_pack("[s s i s b]", arg->name, arg->type_attr < 0 ? "" : op->attrs[arg->type_attr].name,
                        arg->dtype, arg->count_attr < 0 ? "" : op->attrs[arg->count_attr].name,
                        arg->passing == PD_PASS_REF));
  }
  return args;
}

int main(void) {
  pd_op_registry registry;
  pd_status *status = pd_op_registry_init(&registry, pd_op_families);
  if (status) {
    fprintf(stderr, "%s\n", pd_status_message(status));
    return 1;
  }
  json_t *ops = json_object();
  for (const pd_op *op = registry.ops; op < registry.ops + registry.count; op++) {
    json_object_set_new(ops, op->def->name,
                        json_pack("{so so so}", "inputs", describe_args(op, op->inputs), "outputs",
                                  describe_args(op, op->outputs), "attrs", describe_attrs(op)));
  }
  json_dumpf(ops, stdout, 0);
  json_decref(ops);
  pd_op_registry_clear(&registry);
  return 0;
}
