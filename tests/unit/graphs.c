#include "tests/unit/graphs.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/system.h"
#include "common/tensor/codec.h"
#include "server/kernels/kernels.h"
#include "server/kernels/math/chain.h"

enum { MAX_NODES = 4096, MAX_WORDS = 16, MAX_FAMILIES = 256 };

static ProtobufCBinaryData scalar_proto(const char *text, pd_arena *arena) {
  float real = strtof(text + 2, NULL);
  int32_t whole = (int32_t)real;
  pd_tensor *tensor;
  ASSERT_OK(pd_tensor_new_from(text[0] == 'f'   ? PD_FLOAT32
                               : text[0] == 'i' ? PD_INT32
                                                : PD_BOOL,
                               PD_SCALAR, text[0] == 'f' ? (void *)&real : &whole, &tensor));
  pd_writer writer = {0};
  pd_tensor_encode(&writer, tensor);
  ProtobufCBinaryData proto = {writer.size,
                               (uint8_t *)pd_arena_copy(arena, (pd_bytes){writer.bytes, writer.size})};
  pd_writer_clear(&writer);
  pd_tensor_release(tensor);
  return proto;
}

static Tensorflow__AttrValue__ListValue *type_list(char *text, pd_arena *arena) {
  Tensorflow__AttrValue__ListValue *list = pd_arena_alloc(arena, 1, sizeof *list);
  tensorflow__attr_value__list_value__init(list);
  list->type = pd_arena_alloc(arena, MAX_WORDS, sizeof *list->type);
  for (char *name, *rest = text; (name = strtok_r(rest, "[,]", &rest));)
    list->type[list->n_type++] = (int32_t)pd_dtype_from_name(pd_bytes_of(name));
  return list;
}

static Tensorflow__AttrValue *attr_value(char *text, pd_arena *arena) {
  Tensorflow__AttrValue *value = pd_arena_alloc(arena, 1, sizeof *value);
  if (pd_dtype_from_name(pd_bytes_of(text))) {
    *value = (Tensorflow__AttrValue){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_TYPE,
                                     .type = (int32_t)pd_dtype_from_name(pd_bytes_of(text))};
  } else if (strcmp(text, "true") == 0 || strcmp(text, "false") == 0) {
    *value = (Tensorflow__AttrValue){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_B, .b = text[0] == 't'};
  } else if (text[0] == '\'') {
    *value = (Tensorflow__AttrValue){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_S,
                                     .s = {strlen(text + 1), (uint8_t *)text + 1}};
  } else if (text[0] == '$') {
    value->value_case = TENSORFLOW__ATTR_VALUE__VALUE_PLACEHOLDER;
    value->placeholder = text + 1;
  } else if (text[0] == '@') {
    value->value_case = TENSORFLOW__ATTR_VALUE__VALUE_FUNC;
    value->func = pd_arena_alloc(arena, 1, sizeof *value->func);
    tensorflow__name_attr_list__init(value->func);
    value->func->name = text + 1;
  } else if (text[0] == '[') {
    value->value_case = TENSORFLOW__ATTR_VALUE__VALUE_LIST;
    value->list = type_list(text, arena);
  } else if (text[0] == '?') {
    *value = (Tensorflow__AttrValue){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_SHAPE,
                                     .shape = {2, (uint8_t *)"\x18\x01"}};
  } else if (text[1] == ':') {
    *value = (Tensorflow__AttrValue){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_TENSOR,
                                     .tensor = scalar_proto(text, arena)};
  } else {
    *value =
        (Tensorflow__AttrValue){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_I, .i = strtoll(text, NULL, 10)};
  }
  return value;
}

void add_node(test_graph *graph, const char *format, ...) {
  pd_arena *arena = &graph->arena;
  char line[512], *rest;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  if (!graph->def.node) graph->def.node = pd_arena_alloc(arena, MAX_NODES, sizeof(void *));
  Tensorflow__NodeDef *node = graph->def.node[graph->def.n_node++] = pd_arena_alloc(arena, 1, sizeof *node);
  tensorflow__node_def__init(node);
  node->name = strtok_r(pd_arena_copy(arena, pd_bytes_of(line)), " ", &rest);
  node->op = strtok_r(NULL, " =", &rest);
  node->input = pd_arena_alloc(arena, MAX_WORDS, sizeof(void *));
  node->attr = pd_arena_alloc(arena, MAX_WORDS, sizeof(void *));
  for (char *word; (word = strtok_r(NULL, " ", &rest));) {
    char *equals = strchr(word, '=');
    if (!equals) {
      node->input[node->n_input++] = word;
      continue;
    }
    *equals = '\0';
    Tensorflow__AttrEntry *entry = node->attr[node->n_attr++] = pd_arena_alloc(arena, 1, sizeof *entry);
    *entry = (Tensorflow__AttrEntry){.key = word, .value = attr_value(equals + 1, arena)};
    entry->base.descriptor = &tensorflow__attr_entry__descriptor;
    entry->value->base.descriptor = &tensorflow__attr_value__descriptor;
  }
}

// Appends a message with its defaults to the repeated field at `items`, and returns it.
static void *append(pd_arena *arena, const ProtobufCMessageDescriptor *type, void *items, size_t *count) {
  void **grown = pd_arena_alloc(arena, *count + 1, sizeof(void *)), *old;
  memcpy(&old, items, sizeof old);
  pd_copy(grown, old, *count * sizeof(void *));
  memcpy(items, &grown, sizeof grown);
  void *message = grown[(*count)++] = pd_arena_alloc(arena, 1, type->sizeof_message);
  protobuf_c_message_init(type, message);
  return message;
}

static void add_arg(Tensorflow__FunctionDef *function, char *word, pd_arena *arena) {
  Tensorflow__OpDef *signature = function->signature;
  char *rest, *name = strtok_r(word, ":", &rest), *type = strtok_r(NULL, "=", &rest),
              *value = strtok_r(NULL, "", &rest);
  Tensorflow__OpDef__ArgDef *arg = append(arena, &tensorflow__op_def__arg_def__descriptor,
                                          value ? &signature->output_arg : &signature->input_arg,
                                          value ? &signature->n_output_arg : &signature->n_input_arg);
  arg->name = name;
  arg->type = (int32_t)pd_dtype_from_name(pd_bytes_of(type));
  if (!arg->type) arg->type_attr = type;
  if (!arg->type && !signature->n_attr) {
    Tensorflow__OpDef__AttrDef *attr =
        append(arena, &tensorflow__op_def__attr_def__descriptor, &signature->attr, &signature->n_attr);
    attr->name = type;
  }
  if (!value) return;
  Tensorflow__StringEntry *result =
      append(arena, &tensorflow__string_entry__descriptor, &function->ret, &function->n_ret);
  result->key = name;
  result->value = value;
}

void add_function(test_graph *graph, const char *text) {
  pd_arena *arena = &graph->arena;
  if (!graph->def.library) graph->def.library = pd_arena_alloc(arena, 1, sizeof *graph->def.library);
  Tensorflow__FunctionDefLibrary *library = graph->def.library;
  Tensorflow__FunctionDef *function =
      append(arena, &tensorflow__function_def__descriptor, &library->function, &library->n_function);
  function->node_def = graph->def.node;
  function->n_node_def = graph->def.n_node;
  graph->def = (Tensorflow__GraphDef){.library = library};
  function->signature = pd_arena_alloc(arena, 1, sizeof *function->signature);
  tensorflow__op_def__init(function->signature);
  char *rest;
  function->signature->name = strtok_r(pd_arena_copy(arena, pd_bytes_of(text)), " ", &rest);
  for (char *word; (word = strtok_r(NULL, " ", &rest));) add_arg(function, word, arena);
}

pd_runtime *start_runtime(const pd_op_family *extra) {
  static const pd_cluster alone;
  const pd_op_family *families[MAX_FAMILIES] = {0};
  size_t count = 0;
  for (; pd_op_families[count]; count++) families[count] = pd_op_families[count];
  families[count] = extra;
  pd_runtime *runtime;
  ASSERT_OK(pd_runtime_new(&(pd_runtime_spec){.job = "ps",
                                              .cluster = &alone,
                                              .device_count = 2,
                                              .threads = 4,
                                              .op_families = families,
                                              .fuser = &pd_elementwise_fuser},
                           &runtime));
  return runtime;
}

pd_plan *compile(pd_runtime *runtime, test_graph *graph) {
  pd_plan *plan;
  ASSERT_OK(pd_plan_compile(runtime->default_session, &graph->def, &plan));
  pd_arena_clear(&graph->arena);
  *graph = (test_graph){0};
  return plan;
}

static void on_done(void *context, pd_status *status) {
  test_run *run = context;
  run->status = status;
  sem_post(&run->finished);
}

void start_run(test_run *run, pd_runtime *runtime, pd_plan *plan) {
  sem_init(&run->finished, 0, 0);
  run->step = NULL;
  pd_status *status = pd_step_begin_run(&runtime->steps, (int64_t)pd_random_id(), &run->step);
  if (status) {
    on_done(run, status);
    return;
  }
  pd_run_start(&(pd_run_options){.plan = plan,
                                 .session = runtime->default_session,
                                 .step = run->step,
                                 .call_frame = run->call_frame,
                                 .done = on_done,
                                 .observe = run->observe,
                                 .context = run});
}

pd_status *finish_run(test_run *run) {
  sem_wait(&run->finished);
  sem_destroy(&run->finished);
  if (run->step) {
    pd_step_end_run(run->step);
    pd_steps_clean_up(run->step->steps, run->step->id);
    pd_step_release(run->step);
  }
  return run->status;
}

pd_status *run_plan(pd_runtime *runtime, pd_plan *plan) {
  test_run run = {0};
  start_run(&run, runtime, plan);
  return finish_run(&run);
}
