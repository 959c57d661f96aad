#include "server/service/native/rewrite.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/alloc.h"
#include "common/base/text.h"
#include "common/native/chunk.h"
#include "common/wire/message.h"
#include "server/runtime/runtime.h"

typedef Tensorflow__NodeDef node_def;
typedef Tensorflow__AttrValue attr_value;

// The nodes that this adds start with it.
#define OWN_PREFIX "_paramd/"

typedef struct fed_output {
  uint32_t output;
  node_def *argument;
  struct fed_output *next;
} fed_output;

typedef struct node {
  node_def *def;
  fed_output *fed;
  bool needed;
} node;

typedef struct rewriter {
  pd_session *session;
  pd_arena *scratch, *kept;
  node *nodes;  // by name
  size_t node_count;
  node_def **result;
  size_t result_count;
} rewriter;

// ---- Names and attrs ----

static int compare_nodes(const void *a, const void *b) {
  return strcmp(((const node *)a)->def->name, ((const node *)b)->def->name);
}

static int compare_name_to_node(const void *name, const void *element) {
  const pd_bytes *wanted = name;
  const char *other = ((const node *)element)->def->name;
  int order = strncmp(wanted->data, other, wanted->size);
  return order ? order : -(other[wanted->size] != '\0');
}

// Reads "node", "node:1" or "^node". NULL if there is no such node.
static node *find_source(const rewriter *own, const char *tensor, uint32_t *out_output) {
  pd_bytes name = pd_bytes_of(tensor);
  const char *colon = strrchr(tensor, ':');
  uint64_t output;
  *out_output = pd_text_skip(&name, "^") ? PD_CONTROL_EDGE : 0;
  if (!*out_output && colon && pd_text_to_number(pd_bytes_of(colon + 1), INT32_MAX, &output)) {
    name.size = (size_t)(colon - tensor);
    *out_output = (uint32_t)output;
  }
  return bsearch(&name, own->nodes, own->node_count, sizeof(node), compare_name_to_node);
}

static char *kept_text(pd_arena *arena, char *text) {
  char *copy = text ? pd_arena_copy(arena, pd_bytes_of(text)) : NULL;
  pd_free(text);
  return copy;
}

static attr_value *find_attr(const node_def *def, const char *name, Tensorflow__AttrValue__ValueCase kind) {
  for (size_t i = def->n_attr; i-- > 0;) {
    attr_value *value = def->attr[i]->value;
    if (strcmp(def->attr[i]->key, name) == 0) return value && value->value_case == kind ? value : NULL;
  }
  return NULL;
}

// Adds an attr, which wins over an earlier one of its name.
static pd_status *set_attr(const rewriter *own, node_def *def, const char *name, attr_value value) {
  Tensorflow__AttrEntry **entries = pd_arena_alloc(own->scratch, def->n_attr + 1, sizeof(void *));
  Tensorflow__AttrEntry *entry = pd_arena_alloc(own->scratch, 1, sizeof *entry);
  attr_value *copy = pd_arena_alloc(own->scratch, 1, sizeof *copy);
  if (!entries || !entry || !copy) return pd_out_of_memory();
  value.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&tensorflow__attr_value__descriptor);
  *copy = value;
  *entry = (Tensorflow__AttrEntry){PROTOBUF_C_MESSAGE_INIT(&tensorflow__attr_entry__descriptor), (char *)name,
                                   copy};
  pd_copy(entries, def->attr, def->n_attr * sizeof(void *));
  entries[def->n_attr++] = entry;
  def->attr = entries;
  return NULL;
}

static attr_value int_attr(int64_t number) {
  return (attr_value){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_I, .i = number};
}

// ---- Feeds and fetches ----

static bool is_placeholder(const node_def *def) {
  return strcmp(def->op, "Placeholder") == 0 || strcmp(def->op, "PlaceholderV2") == 0;
}

static bool is_receive(const node_def *def) {
  return strcmp(def->op, "_Recv") == 0 || strcmp(def->op, "_HostRecv") == 0;
}

// A fed node never runs, so it may be of an op that paramd lacks, such as an iterator, if its attrs tell its
// type.
static pd_dtype declared_type(const node_def *def, uint32_t output) {
  const attr_value *types = find_attr(def, "output_types", TENSORFLOW__ATTR_VALUE__VALUE_LIST);
  const attr_value *type =
      find_attr(def, is_receive(def) ? "tensor_type" : "dtype", TENSORFLOW__ATTR_VALUE__VALUE_TYPE);
  int64_t dtype = types && output < types->list->n_type ? types->list->type[output]
                  : type && !output                     ? type->type
                                                        : 0;
  return pd_dtype_in(dtype, PD_ALL_DTYPES) ? (pd_dtype)dtype : PD_DTYPE_INVALID;
}

static pd_status *read_type(const rewriter *own, const node_def *def, uint32_t output,
                            pd_endpoint *endpoint) {
  const pd_op *op = pd_op_find(&own->session->runtime->ops, def->op);
  // A receive's other attrs are not complete yet.
  if (is_receive(def) && !output && (endpoint->dtype = declared_type(def, 0))) return NULL;
  if (!op) {
    endpoint->dtype = declared_type(def, output);
    return endpoint->dtype
               ? NULL
               : pd_error(PD_NOT_FOUND, "Op type not registered '%s': this paramd has no kernel for it",
                          def->op);
  }
  pd_attrs attrs = {op->attr_count, op->attrs, NULL};
  PD_TRY(pd_attrs_resolve(&attrs, def->attr, def->n_attr, own->scratch));
  int64_t index = output;
  for (const pd_arg_decl *arg = op->outputs.args; !endpoint->dtype; arg++) {
    PD_REQUIRE(arg < op->outputs.args + op->outputs.count, "its node has only %" PRId64 " outputs",
               output - index);
    const pd_attr_value *types = arg->type_attr >= 0 ? &attrs.values[arg->type_attr] : NULL;
    int64_t length = arg->count_attr >= 0 ? attrs.values[arg->count_attr].items[0].number
                     : types              ? (int64_t)types->count
                                          : 1;
    if (index < length)
      endpoint->dtype = types ? (pd_dtype)types->items[arg->count_attr >= 0 ? 0 : index].number : arg->dtype;
    index -= PD_MAX(length, 0);
  }
  PD_REQUIRE(endpoint->dtype != PD_VARIANT, "it is a variant, which cannot leave its task");
  if (strncmp(def->op, "Placeholder", strlen("Placeholder")) != 0) return NULL;
  pd_dims shape = pd_attr_shape(&attrs, "shape");
  pd_bytes sizes = {(const char *)shape.sizes, (size_t)PD_MAX(shape.rank, 0) * sizeof(int64_t)};
  endpoint->shape = (pd_dims){shape.rank, (const int64_t *)pd_arena_copy(own->kept, sizes)};
  return endpoint->shape.sizes ? NULL : pd_out_of_memory();
}

static pd_status *describe(const rewriter *own, const char *name, pd_endpoint *endpoint) {
  uint32_t output;
  const node *source = find_source(own, name, &output);
  if (!source || output == PD_CONTROL_EDGE) return pd_error(PD_NOT_FOUND, "the graph has no such tensor");
  *endpoint = (pd_endpoint){kept_text(own->kept, pd_format("%s:%u", source->def->name, output)),
                            .shape = PD_ANY_SHAPE};
  if (!endpoint->name) return pd_out_of_memory();
  PD_REQUIRE(strlen(endpoint->name) <= PD_MAX_TENSOR_NAME, "its name is longer than %d bytes",
             PD_MAX_TENSOR_NAME);
  return read_type(own, source->def, output, endpoint);
}

static int compare_texts(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static pd_status *describe_all(const rewriter *own, const char *what, char *const *names, size_t count,
                               pd_endpoint **out_endpoints) {
  pd_endpoint *endpoints = *out_endpoints = pd_arena_alloc(own->kept, count, sizeof *endpoints);
  if (!endpoints) return pd_out_of_memory();
  for (size_t i = 0; i < count; i++)
    PD_TRY(pd_status_prefix(describe(own, names[i], &endpoints[i]), "the %s '%s'", what, names[i]));
  qsort(endpoints, count, sizeof *endpoints, compare_texts);
  for (size_t i = 1; i < count; i++) {
    PD_REQUIRE(strcmp(endpoints[i - 1].name, endpoints[i].name) != 0, "the %s '%s' is listed twice", what,
               endpoints[i].name);
  }
  return NULL;
}

static pd_status *add_border_node(rewriter *own, const char *op, const pd_endpoint *endpoint, size_t index,
                                  node_def **out_def) {
  node_def *def = *out_def = pd_arena_alloc(own->scratch, 1, sizeof *def);
  char *name = kept_text(own->scratch, pd_format(OWN_PREFIX "%s(%s)", op + 1, endpoint->name));
  if (!def || !name) return pd_out_of_memory();
  tensorflow__node_def__init(def);
  def->name = name;
  def->op = (char *)op;
  own->result[own->result_count++] = def;
  PD_TRY(set_attr(
      own, def, "T",
      (attr_value){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_TYPE, .type = (int32_t)endpoint->dtype}));
  return set_attr(own, def, "index", int_attr((int64_t)index));
}

static pd_status *add_feed(rewriter *own, const pd_endpoint *feed, size_t index) {
  fed_output *fed = pd_arena_alloc(own->scratch, 1, sizeof *fed);
  if (!fed) return pd_out_of_memory();
  node *source = find_source(own, feed->name, &fed->output);
  fed->next = source->fed;
  source->fed = fed;
  return add_border_node(own, "_Arg", feed, index, &fed->argument);
}

static pd_status *add_fetch(rewriter *own, const pd_endpoint *fetch, size_t index) {
  node_def *def;
  PD_TRY(add_border_node(own, "_Retval", fetch, index, &def));
  def->input = pd_arena_alloc(own->scratch, 1, sizeof(char *));
  if (!def->input) return pd_out_of_memory();
  def->input[def->n_input++] = (char *)fetch->name;
  return NULL;
}

// ---- Pruning ----

static pd_status *need(rewriter *own, node *wanted) {
  if (wanted->needed) return NULL;
  const node_def *def = wanted->def;
  PD_REQUIRE(!is_placeholder(def), "the placeholder '%s' is needed, and is not among the feeds", def->name);
  PD_REQUIRE(strcmp(def->op, "_Arg") != 0 && strcmp(def->op, "_Retval") != 0 &&
                 strncmp(def->name, OWN_PREFIX, strlen(OWN_PREFIX)) != 0,
             "node '%s': _Arg, _Retval and names that start with " OWN_PREFIX " are the daemon's own",
             def->name);
  wanted->needed = true;
  own->result[own->result_count++] = wanted->def;
  return NULL;
}

// Points an input at its feed, or else keeps its source. One that is missing is left for the compiler to
// name.
static pd_status *follow_input(rewriter *own, char **input) {
  uint32_t output;
  node *source = find_source(own, *input, &output);
  if (!source) return NULL;
  const fed_output *fed = source->fed;
  if (output == PD_CONTROL_EDGE && fed &&
      strncmp(source->def->op, "Placeholder", strlen("Placeholder")) == 0) {
    *input = kept_text(own->scratch, pd_format("^%s", fed->argument->name));
    return *input ? NULL : pd_out_of_memory();
  }
  while (fed && fed->output != output) fed = fed->next;
  if (!fed) return need(own, source);
  *input = fed->argument->name;
  return NULL;
}

static pd_status *add_targets(rewriter *own, const Paramd__V1__RegisterGraphRequest *request,
                              pd_signature *signature) {
  signature->targets = pd_arena_alloc(own->kept, request->n_targets, sizeof(char *));
  if (!signature->targets) return pd_out_of_memory();
  for (size_t i = 0; i < request->n_targets; i++) {
    uint32_t output;
    node *target = find_source(own, request->targets[i], &output);
    if (!target)
      return pd_error(PD_NOT_FOUND, "the target '%s': the graph has no such node", request->targets[i]);
    signature->targets[signature->target_count] = pd_arena_copy(own->kept, pd_bytes_of(target->def->name));
    if (!signature->targets[signature->target_count++]) return pd_out_of_memory();
    if (!target->fed || !is_placeholder(target->def)) PD_TRY(need(own, target));
  }
  qsort(signature->targets, signature->target_count, sizeof(char *), compare_texts);
  return NULL;
}

// ---- The handle ----

static int compare_defs(const void *a, const void *b) {
  return strcmp((*(node_def *const *)a)->name, (*(node_def *const *)b)->name);
}

static int compare_attrs(const void *a, const void *b) {
  return strcmp((*(Tensorflow__AttrEntry *const *)a)->key, (*(Tensorflow__AttrEntry *const *)b)->key);
}

// Neither the order of nodes nor that of attrs counts: protobuf writes maps in any order.
static pd_status *compute_handle(Tensorflow__GraphDef *graph, pd_signature *signature) {
  qsort(graph->node, graph->n_node, sizeof(node_def *), compare_defs);
  for (size_t i = 0; i < graph->n_node; i++) {
    node_def *def = graph->node[i];
    if (def->n_attr) qsort(def->attr, def->n_attr, sizeof(void *), compare_attrs);
    def->base.n_unknown_fields = 0;
  }
  graph->base.n_unknown_fields = 0;
  pd_writer bytes = {0};
  pd_write_message(&bytes, &graph->base);
  for (size_t i = 0; i < signature->feed_count; i++) {
    pd_write_varint(&bytes, pd_shape_encoded_size(signature->feeds[i].shape));
    pd_shape_encode(&bytes, signature->feeds[i].shape);
  }
  XXH128_hash_t hash = XXH3_128bits_withSeed(bytes.bytes, bytes.size, (uint64_t)signature->collective_key);
  snprintf(signature->handle, sizeof signature->handle, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
  pd_status *status = pd_writer_check(&bytes);
  pd_writer_clear(&bytes);
  return status;
}

// ---- Devices ----

static pd_status *check_placement(const rewriter *own, const node_def *def) {
  pd_device_name name;
  PD_TRY(pd_device_name_parse(pd_bytes_of(def->device), &name));
  const pd_session *session = own->session;
  PD_REQUIRE(pd_session_is_local(session, &name) && (!name.type.size || pd_bytes_is(name.type, "CPU")),
             "it is placed on %s, and this daemon has the CPUs of /job:%s/task:%d; ask to clear devices to "
             "run it here",
             def->device, session->job, session->task);
  return NULL;
}

// Spells out a device attr, so that both ends make the same key. `*out_ordinal` is -1 for another task's
// device.
static pd_status *complete_device(const rewriter *own, node_def *def, const char *attr, int *out_ordinal) {
  const attr_value *given = find_attr(def, attr, TENSORFLOW__ATTR_VALUE__VALUE_S);
  pd_device_name name;
  PD_TRY(pd_device_name_parse(given ? pd_bytes_of_field(given->s) : (pd_bytes){0}, &name));
  const pd_session *session = own->session;
  bool local = pd_session_is_local(session, &name);
  *out_ordinal = -1;
  if (local)
    PD_TRY(pd_session_find_device(session, given ? pd_bytes_of_field(given->s) : (pd_bytes){0}, out_ordinal));
  char *full =
      kept_text(own->scratch, pd_format("/job:%.*s/replica:%d/task:%d/device:%.*s:%d",
                                        PD_BYTES_ARGS(name.job.size ? name.job : pd_bytes_of(session->job)),
                                        PD_MAX(name.replica, 0), local ? session->task : PD_MAX(name.task, 0),
                                        PD_BYTES_ARGS(name.type.size ? name.type : pd_bytes_of("CPU")),
                                        PD_MAX(name.ordinal, 0)));
  if (!full) return pd_out_of_memory();
  return set_attr(
      own, def, attr,
      (attr_value){.value_case = TENSORFLOW__ATTR_VALUE__VALUE_S, .s = {strlen(full), (uint8_t *)full}});
}

static pd_status *complete_edge(const rewriter *own, node_def *def, pd_signature *signature) {
  bool sends = strcmp(def->op, "_Send") == 0 || strcmp(def->op, "_HostSend") == 0;
  if (!sends && !is_receive(def)) return NULL;
  int sender, receiver;
  PD_TRY(complete_device(own, def, "send_device", &sender));
  PD_TRY(complete_device(own, def, "recv_device", &receiver));
  PD_REQUIRE((sends ? sender : receiver) >= 0, "its %s is on another task",
             sends ? "send_device" : "recv_device");
  signature->sends_to_other_tasks |= receiver < 0;
  // Another task's incarnation changes when it restarts. A 0 makes the transport ask for it.
  return set_attr(own, def, "send_device_incarnation",
                  int_attr(sender < 0 ? 0 : (int64_t)own->session->runtime->incarnations[sender]));
}

static pd_status *place(const rewriter *own, node_def *def, pd_signature *signature) {
  pd_status *status = check_placement(own, def);
  if (!status) status = complete_edge(own, def, signature);
  return status ? pd_status_at_node(pd_status_prefix(status, "node '%s'", def->name), def->name) : NULL;
}

// ---- All of it ----

static pd_status *index_nodes(rewriter *own, const Tensorflow__GraphDef *graph, size_t extra) {
  own->nodes = pd_arena_alloc(own->scratch, graph->n_node, sizeof *own->nodes);
  own->result = pd_arena_alloc(own->scratch, graph->n_node + extra, sizeof(node_def *));
  if (!own->nodes || !own->result) return pd_out_of_memory();
  for (; own->node_count < graph->n_node; own->node_count++)
    own->nodes[own->node_count].def = graph->node[own->node_count];
  qsort(own->nodes, own->node_count, sizeof *own->nodes, compare_nodes);
  for (size_t i = 1; i < own->node_count; i++) {
    PD_REQUIRE(compare_nodes(&own->nodes[i - 1], &own->nodes[i]) != 0, "two nodes have the name '%s'",
               own->nodes[i].def->name);
  }
  return NULL;
}

pd_status *pd_rewrite_graph(pd_session *session, const Paramd__V1__RegisterGraphRequest *request,
                            Tensorflow__GraphDef *graph, pd_arena *scratch, pd_arena *kept,
                            pd_signature *out_signature) {
  rewriter own = {.session = session, .scratch = scratch, .kept = kept};
  pd_signature *signature = out_signature;
  *signature = (pd_signature){.feed_count = request->n_feeds, .fetch_count = request->n_fetches};
  PD_REQUIRE(request->n_fetches || request->n_targets, "a graph needs at least one fetch or target");
  PD_TRY(index_nodes(&own, graph, request->n_feeds + request->n_fetches));
  PD_TRY(describe_all(&own, "feed", request->feeds, request->n_feeds, &signature->feeds));
  PD_TRY(describe_all(&own, "fetch", request->fetches, request->n_fetches, &signature->fetches));
  for (size_t i = 0; i < signature->feed_count; i++) PD_TRY(add_feed(&own, &signature->feeds[i], i));
  for (size_t i = 0; i < signature->fetch_count; i++) PD_TRY(add_fetch(&own, &signature->fetches[i], i));
  PD_TRY(add_targets(&own, request, signature));
  for (size_t i = 0; i < own.result_count; i++) {
    node_def *def = own.result[i];
    if (request->clear_devices) def->device = "";
    for (size_t j = 0; j < def->n_input; j++) PD_TRY(follow_input(&own, &def->input[j]));
  }
  graph->node = own.result;
  graph->n_node = signature->node_count = own.result_count;
  signature->collective_key = request->collective_key;
  PD_TRY(compute_handle(graph, signature));
  for (size_t i = 0; i < graph->n_node; i++) PD_TRY(place(&own, graph->node[i], signature));
  return NULL;
}
