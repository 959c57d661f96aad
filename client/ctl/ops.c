// paramctl ops: this build's op tables.
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "client/ctl/ctl.h"
#include "server/kernels/kernels.h"

enum { LINE_WIDTH = 100 };

// In the order of pd_op_families.
#define FAMILY(name) #name,
static const char *const family_names[] = {
#include "families.inc"
};

static const char *family_of(const pd_op *op) {
  for (size_t i = 0;; i++) {
    for (size_t j = 0; j < pd_op_families[i]->count; j++) {
      if (op->def == &pd_op_families[i]->ops[j]) return family_names[i];
    }
  }
}

// ---- One op ----

static json_t *describe_args(const pd_op *op, pd_arg_decls decls) {
  json_t *args = json_array();
  for (const pd_arg_decl *arg = decls.args; arg < decls.args + decls.count; arg++) {
    bool is_counted = arg->count_attr >= 0;
    json_t *type =
        json_sprintf("%s%s%s%s", arg->passing == PD_PASS_REF ? "ref " : "",
                     is_counted ? op->attrs[arg->count_attr].name : "", is_counted ? " * " : "",
                     arg->type_attr < 0 ? pd_dtype_name(arg->dtype) : op->attrs[arg->type_attr].name);
    json_array_append_new(args, json_pack("{ss so}", "name", arg->name, "type", type));
  }
  return args;
}

static void write_item(FILE *stream, pd_attr_kind kind, const pd_attr_item *item) {
  switch (kind) {
    case PD_ATTR_INT: fprintf(stream, "%" PRId64, item->number); break;
    case PD_ATTR_BOOL: fputs(item->number ? "true" : "false", stream); break;
    case PD_ATTR_TYPE: fputs(pd_dtype_name(item->number), stream); break;
    case PD_ATTR_FLOAT: fprintf(stream, "%g", item->real); break;
    case PD_ATTR_SHAPE: fputs(item->shape.rank < 0 ? "?" : PD_DIMS_TEXT(item->shape), stream); break;
    default: pd_print_text(stream, item->bytes, true);
  }
}

static json_t *default_text(const pd_attr_decl *attr) {
  char text[512] = "";
  FILE *stream = fmemopen(text, sizeof text - 1, "w");
  if (!stream) return NULL;
  fputs(attr->is_list ? "[" : "", stream);
  for (size_t i = 0; i < attr->default_value.count; i++) {
    fputs(i ? ", " : "", stream);
    write_item(stream, attr->kind, &attr->default_value.items[i]);
  }
  fputs(attr->is_list ? "]" : "", stream);
  fclose(stream);
  return pd_json_text(text);
}

// Empty if anything is allowed.
static json_t *allowed_values(const pd_attr_decl *attr) {
  json_t *values = json_array();
  for (int dtype = 0; attr->kind == PD_ATTR_TYPE && dtype < PD_DTYPE_COUNT; dtype++) {
    if (pd_dtype_in(dtype, attr->allowed_types))
      json_array_append_new(values, json_string(pd_dtype_name(dtype)));
  }
  for (size_t i = 0; i < attr->allowed_strings.count; i++) {
    json_array_append_new(values, pd_json_text(attr->allowed_strings.items[i].bytes.data));
  }
  return values;
}

static json_t *describe_op(const pd_op *op) {
  json_t *attrs = json_array();
  for (const pd_attr_decl *attr = op->attrs; attr < op->attrs + op->attr_count; attr++) {
    json_array_append_new(
        attrs,
        json_pack("{ss so so? so? so}", "name", attr->name, "type",
                  json_sprintf(attr->is_list ? "list(%s)" : "%s", pd_attr_kind_names[attr->kind]), "default",
                  attr->has_default ? default_text(attr) : NULL, "minimum",
                  attr->has_minimum ? json_integer(attr->minimum) : NULL, "allowed", allowed_values(attr)));
  }
  return json_pack("{ss ss so so so}", "name", op->def->name, "family", family_of(op), "inputs",
                   describe_args(op, op->inputs), "outputs", describe_args(op, op->outputs), "attrs", attrs);
}

static void add_rows(json_t *rows, const char *role, const json_t *items) {
  size_t index;
  json_t *item;
  json_array_foreach(items, index, item) {
    json_t *row = json_pack("[s O O]", role, json_object_get(item, "name"), json_object_get(item, "type"));
    const json_t *minimum = json_object_get(item, "minimum");
    if (minimum) {
      json_array_append(row, json_object_get(item, "default"));
      json_array_append_new(row, json_is_null(minimum)
                                     ? json_incref(json_object_get(item, "allowed"))
                                     : json_sprintf("at least %lld", json_integer_value(minimum)));
    }
    json_array_append_new(rows, row);
  }
}

static void print_op(const json_t *op) {
  printf("%s (%s)\n", json_string_value(json_object_get(op, "name")),
         json_string_value(json_object_get(op, "family")));
  json_t *rows = json_array();
  add_rows(rows, "input", json_object_get(op, "inputs"));
  add_rows(rows, "output", json_object_get(op, "outputs"));
  add_rows(rows, "attr", json_object_get(op, "attrs"));
  pd_print_table("ROLE NAME TYPE DEFAULT ALLOWED", rows);
}

static pd_status *find_op(pd_ctl *ctl, const pd_op_registry *registry, const char *name,
                          const pd_op **out_op) {
  *out_op = pd_op_find(registry, name);
  for (size_t i = 0; !*out_op && i < registry->count; i++) {
    if (strcasecmp(registry->ops[i].def->name, name) == 0) *out_op = &registry->ops[i];
  }
  if (*out_op) return NULL;
  ctl->exit_code = PD_EXIT_REFUSED;
  return pd_error(PD_NOT_FOUND, "this build has no op '%s'; `paramctl ops` lists them", name);
}

// ---- All ops ----

static int compare_names(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void print_family(const char *family, const char *const *names, size_t count, bool markdown) {
  int width = printf(markdown ? "| `%s_ops.c` |" : "%s:", family);
  for (size_t i = 0; i < count; i++) {
    if (!markdown && width + (int)strlen(names[i]) >= LINE_WIDTH) width = printf("\n   ") - 1;
    // Markdown would take the underscore of _Send for emphasis.
    width += printf(" %s%s%s", markdown && names[i][0] == '_' ? "\\" : "", names[i],
                    markdown && i + 1 < count ? "," : "");
  }
  puts(markdown ? " |" : "");
}

static pd_status *print_families(pd_ctl *ctl, size_t total) {
  const char **names = pd_arena_alloc(&ctl->arena, total, sizeof *names);
  if (!names) return pd_out_of_memory();
  if (ctl->options.markdown) puts("| File | Ops |\n|---|---|");
  for (size_t i = 0; pd_op_families[i]; i++) {
    const pd_op_family *family = pd_op_families[i];
    for (size_t j = 0; j < family->count; j++) names[j] = family->ops[j].name;
    qsort(names, family->count, sizeof *names, compare_names);
    print_family(family_names[i], names, family->count, ctl->options.markdown);
  }
  printf("\n%zu ops. `paramctl ops NAME` shows an op's signature and types.\n", total);
  return NULL;
}

static pd_status *show_ops(pd_ctl *ctl, const pd_op_registry *registry) {
  const pd_ctl_options *options = &ctl->options;
  pd_words names = options->operands;
  PD_REQUIRE(!options->markdown || (!options->json && !names.count),
             "--markdown takes neither --json nor names");
  if (!names.count && !options->json) return print_families(ctl, registry->count);
  json_t *ops = json_array();
  json_object_set_new(ctl->result, "ops", ops);
  for (size_t i = 0; i < (names.count ? names.count : registry->count); i++) {
    const pd_op *op = names.count ? NULL : &registry->ops[i];
    if (!op) PD_TRY(find_op(ctl, registry, names.items[i], &op));
    json_array_append_new(ops, describe_op(op));
    if (options->json) continue;
    if (i) putchar('\n');
    print_op(json_array_get(ops, i));
  }
  return NULL;
}

pd_status *pd_ctl_ops(pd_ctl *ctl) {
  pd_op_registry registry;
  pd_status *status = pd_op_registry_init(&registry, pd_op_families);
  if (!status) status = show_ops(ctl, &registry);
  pd_op_registry_clear(&registry);
  return status;
}
