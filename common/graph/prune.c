#include "common/graph/prune.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "common/graph/node_def.h"
#include "common/native/chunk.h"

typedef Tensorflow__NodeDef node_def;

// Stands for the number of an output where an input is "^node".
#define CONTROL_INPUT UINT32_MAX

typedef struct fed_output {
  uint32_t output;
  node_def *argument;  // the _Arg node that replaces it
  struct fed_output *next;
} fed_output;

typedef struct given_node {
  node_def *def;
  fed_output *fed_outputs;
  bool is_needed;
} given_node;

typedef struct graph_pruner {
  const pd_op_registry *ops;
  pd_arena *scratch, *kept;
  int32_t producer;   // the graph's version
  given_node *given;  // sorted by name
  size_t given_count;
  node_def **needed;  // the pruned graph's nodes, and also the queue of those whose inputs are to be followed
  size_t needed_count;
} graph_pruner;

// ---- Nodes by name ----

static bool starts_with(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_placeholder(const node_def *def) {
  return strcmp(def->op, "Placeholder") == 0 || strcmp(def->op, "PlaceholderV2") == 0;
}

// This includes PlaceholderWithDefault, which need not be fed.
static bool is_any_placeholder(const node_def *def) {
  return starts_with(def->op, "Placeholder");
}

static int compare_given_nodes(const void *a, const void *b) {
  return strcmp(((const given_node *)a)->def->name, ((const given_node *)b)->def->name);
}

// The name is a pd_bytes, which has no terminator.
static int compare_name_to_node(const void *name, const void *node) {
  const pd_bytes *wanted = name;
  const char *node_name = ((const given_node *)node)->def->name;
  int order = strncmp(wanted->data, node_name, wanted->size);
  if (order) return order;
  return node_name[wanted->size] == '\0' ? 0 : -1;
}

// `added_count` is how many nodes pruning will add.
static pd_status *index_nodes(graph_pruner *pruner, const Tensorflow__GraphDef *graph, size_t added_count) {
  given_node *given = pd_arena_alloc(pruner->scratch, graph->n_node, sizeof *given);
  pruner->needed = pd_arena_alloc(pruner->scratch, graph->n_node + added_count, sizeof(node_def *));
  if (!given || !pruner->needed) return pd_out_of_memory();
  for (size_t i = 0; i < graph->n_node; i++) given[i].def = graph->node[i];
  qsort(given, graph->n_node, sizeof *given, compare_given_nodes);
  for (size_t i = 1; i < graph->n_node; i++) {
    PD_REQUIRE(compare_given_nodes(&given[i - 1], &given[i]) != 0, "two nodes have the name '%s'",
               given[i].def->name);
  }
  pruner->given = given;
  pruner->given_count = graph->n_node;
  return NULL;
}

// Reads "node", "node:1" or "^node". NULL if there is no such node.
static given_node *find_source(const graph_pruner *pruner, const char *tensor, uint32_t *out_output) {
  pd_bytes name = pd_bytes_of(tensor);
  const char *colon = strrchr(tensor, ':');
  uint64_t output = 0;
  *out_output = 0;
  if (pd_text_skip(&name, "^")) {
    *out_output = CONTROL_INPUT;
  } else if (colon && pd_text_to_number(pd_bytes_of(colon + 1), INT32_MAX, &output)) {
    name.size = (size_t)(colon - tensor);
    *out_output = (uint32_t)output;
  }
  return bsearch(&name, pruner->given, pruner->given_count, sizeof(given_node), compare_name_to_node);
}

// ---- The types and shapes of feeds and fetches ----

void pd_write_producer_with_scalars(pd_writer *graph_def) {
  enum { GRAPH_VERSIONS = 4, VERSIONS_PRODUCER = 1 };
  pd_write_field_header(graph_def, GRAPH_VERSIONS,
                        pd_number_field_size(VERSIONS_PRODUCER, PD_FIRST_PRODUCER_WITH_SCALARS));
  pd_write_number_field(graph_def, VERSIONS_PRODUCER, PD_FIRST_PRODUCER_WITH_SCALARS);
}

// An output's type as the node's attrs give it by TensorFlow's conventions, or PD_DTYPE_INVALID.
static pd_dtype type_from_attrs(const node_def *def, uint32_t output) {
  const char *type_attr = pd_node_def_is_receive(def) ? "tensor_type" : "dtype";
  const Tensorflow__AttrValue *type =
      pd_node_def_find_attr(def, type_attr, TENSORFLOW__ATTR_VALUE__VALUE_TYPE);
  const Tensorflow__AttrValue *types =
      pd_node_def_find_attr(def, "output_types", TENSORFLOW__ATTR_VALUE__VALUE_LIST);
  int64_t dtype = PD_DTYPE_INVALID;
  if (types && output < types->list->n_type) {
    dtype = types->list->type[output];
  } else if (type && output == 0) {
    dtype = type->type;
  }
  return pd_dtype_in(dtype, PD_ALL_DTYPES) ? (pd_dtype)dtype : PD_DTYPE_INVALID;
}

static pd_status *type_from_op(const pd_op *op, const pd_attrs *attrs, uint32_t output, pd_dtype *out_dtype) {
  int64_t earlier_outputs = 0;
  for (size_t i = 0; i < op->outputs.count; i++) {
    const pd_arg_decl *arg = &op->outputs.args[i];
    int64_t length = pd_arg_length(attrs, arg), index_in_arg = output - earlier_outputs;
    if (index_in_arg < length) {
      *out_dtype = pd_arg_dtype(attrs, arg, index_in_arg);
      return NULL;
    }
    earlier_outputs += PD_MAX(length, 0);
  }
  return pd_invalid("its node has only %" PRId64 " outputs", earlier_outputs);
}

static pd_status *copy_shape(pd_dims shape, pd_arena *arena, pd_dims *out_copy) {
  pd_bytes sizes = {(const char *)shape.sizes, (size_t)PD_MAX(shape.rank, 0) * sizeof(int64_t)};
  *out_copy = (pd_dims){shape.rank, (const int64_t *)pd_arena_copy(arena, sizes)};
  return out_copy->sizes ? NULL : pd_out_of_memory();
}

static pd_status *read_type_and_shape(const graph_pruner *pruner, const node_def *def, uint32_t output,
                                      pd_endpoint *endpoint) {
  // A fed node never runs, so it may be of an op that paramd lacks, such as an iterator. A receive may still
  // lack the attrs that the daemon fills in. For both, it is enough that an attr gives the type.
  if (!pd_op_find(pruner->ops, def->op) || (pd_node_def_is_receive(def) && output == 0)) {
    endpoint->dtype = type_from_attrs(def, output);
    if (endpoint->dtype != PD_DTYPE_INVALID) return NULL;
  }
  const pd_op *op;
  PD_TRY(pd_op_get(pruner->ops, def->op, &op));
  pd_attrs attrs = {op->attr_count, op->attrs, NULL};
  PD_TRY(pd_attrs_resolve(&attrs, def->attr, def->n_attr, pruner->scratch));
  PD_TRY(type_from_op(op, &attrs, output, &endpoint->dtype));
  PD_REQUIRE(endpoint->dtype != PD_VARIANT, "it is a variant, which cannot leave its task");
  if (!is_any_placeholder(def)) return NULL;
  pd_dims shape = pd_attr_shape(&attrs, "shape");
  endpoint->may_mean_scalar = shape.rank == 0 && pruner->producer < PD_FIRST_PRODUCER_WITH_SCALARS &&
                              strcmp(def->op, "Placeholder") == 0;
  return endpoint->may_mean_scalar ? NULL : copy_shape(shape, pruner->kept, &endpoint->shape);
}

static pd_status *describe_endpoint(const graph_pruner *pruner, const char *name, pd_endpoint *out_endpoint) {
  uint32_t output;
  const given_node *source = find_source(pruner, name, &output);
  if (!source || output == CONTROL_INPUT) return pd_error(PD_NOT_FOUND, "the graph has no such tensor");
  const char *full_name = pd_arena_format(pruner->kept, "%s:%u", source->def->name, output);
  if (!full_name) return pd_out_of_memory();
  PD_REQUIRE(strlen(full_name) <= PD_MAX_TENSOR_NAME, "its name is longer than %d bytes", PD_MAX_TENSOR_NAME);
  *out_endpoint = (pd_endpoint){.name = full_name, .shape = PD_ANY_SHAPE};
  return read_type_and_shape(pruner, source->def, output, out_endpoint);
}

static int compare_endpoints(const void *a, const void *b) {
  return strcmp(((const pd_endpoint *)a)->name, ((const pd_endpoint *)b)->name);
}

// `role` is "feed" or "fetch".
static pd_status *describe_endpoints(const graph_pruner *pruner, const char *role, char *const *names,
                                     size_t count, pd_endpoint **out_endpoints) {
  pd_endpoint *endpoints = pd_arena_alloc(pruner->kept, count, sizeof *endpoints);
  if (!endpoints) return pd_out_of_memory();
  for (size_t i = 0; i < count; i++) {
    pd_status *status = describe_endpoint(pruner, names[i], &endpoints[i]);
    if (status) return pd_status_prefix(status, "the %s '%s'", role, names[i]);
  }
  qsort(endpoints, count, sizeof *endpoints, compare_endpoints);
  for (size_t i = 1; i < count; i++) {
    PD_REQUIRE(compare_endpoints(&endpoints[i - 1], &endpoints[i]) != 0, "the %s '%s' is listed twice", role,
               endpoints[i].name);
  }
  *out_endpoints = endpoints;
  return NULL;
}

// ---- The nodes of feeds and fetches ----

// `op` is "_Arg" or "_Retval". The node gets a name such as "_paramd/Arg(x:0)".
static pd_status *add_endpoint_node(graph_pruner *pruner, const char *op, const pd_endpoint *endpoint,
                                    size_t index, node_def **out_def) {
  node_def *def = pd_arena_alloc(pruner->scratch, 1, sizeof *def);
  char *name =
      pd_arena_format(pruner->scratch, PD_ADDED_NODE_PREFIX "%s(%s)", op + strlen("_"), endpoint->name);
  *out_def = def;
  if (!def || !name) return pd_out_of_memory();
  tensorflow__node_def__init(def);
  def->name = name;
  def->op = (char *)op;
  pruner->needed[pruner->needed_count++] = def;
  PD_TRY(pd_node_def_set_type(def, "T", (int32_t)endpoint->dtype, pruner->scratch));
  return pd_node_def_set_int(def, "index", (int64_t)index, pruner->scratch);
}

static pd_status *add_feed(graph_pruner *pruner, const pd_endpoint *feed, size_t index) {
  fed_output *fed = pd_arena_alloc(pruner->scratch, 1, sizeof *fed);
  if (!fed) return pd_out_of_memory();
  given_node *source = find_source(pruner, feed->name, &fed->output);
  fed->next = source->fed_outputs;
  source->fed_outputs = fed;
  return add_endpoint_node(pruner, "_Arg", feed, index, &fed->argument);
}

static pd_status *add_fetch(graph_pruner *pruner, const pd_endpoint *fetch, size_t index) {
  node_def *def;
  PD_TRY(add_endpoint_node(pruner, "_Retval", fetch, index, &def));
  def->input = pd_arena_alloc(pruner->scratch, 1, sizeof(char *));
  if (!def->input) return pd_out_of_memory();
  def->input[0] = (char *)fetch->name;
  def->n_input = 1;
  return NULL;
}

// ---- Finding what is needed ----

static pd_status *mark_needed(graph_pruner *pruner, given_node *node) {
  if (node->is_needed) return NULL;
  const node_def *def = node->def;
  PD_REQUIRE(!is_placeholder(def), "the placeholder '%s' is needed, and is not among the feeds", def->name);
  bool is_reserved = strcmp(def->op, "_Arg") == 0 || strcmp(def->op, "_Retval") == 0 ||
                     starts_with(def->name, PD_ADDED_NODE_PREFIX);
  PD_REQUIRE(!is_reserved,
             "node '%s': _Arg, _Retval and names that start with " PD_ADDED_NODE_PREFIX
             " are the daemon's own",
             def->name);
  node->is_needed = true;
  pruner->needed[pruner->needed_count++] = node->def;
  return NULL;
}

// Points an input at its feed's node, or else marks its source as needed. An input whose source is missing is
// left for the compiler to name.
static pd_status *follow_input(graph_pruner *pruner, char **input) {
  uint32_t output;
  given_node *source = find_source(pruner, *input, &output);
  if (!source) return NULL;
  const fed_output *fed = source->fed_outputs;
  if (output == CONTROL_INPUT && fed && is_any_placeholder(source->def)) {
    *input = pd_arena_format(pruner->scratch, "^%s", fed->argument->name);
    return *input ? NULL : pd_out_of_memory();
  }
  while (fed && fed->output != output) fed = fed->next;
  if (!fed) return mark_needed(pruner, source);
  *input = fed->argument->name;
  return NULL;
}

static int compare_texts(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static pd_status *add_targets(graph_pruner *pruner, char *const *names, size_t count,
                              const char ***out_targets) {
  const char **targets = pd_arena_alloc(pruner->kept, count, sizeof *targets);
  if (!targets) return pd_out_of_memory();
  for (size_t i = 0; i < count; i++) {
    uint32_t output;
    given_node *target = find_source(pruner, names[i], &output);
    if (!target) return pd_error(PD_NOT_FOUND, "the target '%s': the graph has no such node", names[i]);
    targets[i] = pd_arena_copy(pruner->kept, pd_bytes_of(target->def->name));
    if (!targets[i]) return pd_out_of_memory();
    bool is_fed_placeholder = target->fed_outputs && is_placeholder(target->def);
    if (!is_fed_placeholder) PD_TRY(mark_needed(pruner, target));
  }
  qsort(targets, count, sizeof *targets, compare_texts);
  *out_targets = targets;
  return NULL;
}

// ---- The result ----

static int compare_defs(const void *a, const void *b) {
  return strcmp((*(node_def *const *)a)->name, (*(node_def *const *)b)->name);
}

static int compare_attrs(const void *a, const void *b) {
  return strcmp((*(Tensorflow__AttrEntry *const *)a)->key, (*(Tensorflow__AttrEntry *const *)b)->key);
}

// Attrs are a map, which protobuf writes in any order.
static void make_canonical(Tensorflow__GraphDef *graph) {
  qsort(graph->node, graph->n_node, sizeof(node_def *), compare_defs);
  for (size_t i = 0; i < graph->n_node; i++) {
    node_def *def = graph->node[i];
    if (def->n_attr) qsort(def->attr, def->n_attr, sizeof *def->attr, compare_attrs);
    def->base.n_unknown_fields = 0;
  }
  graph->versions = NULL;
  graph->base.n_unknown_fields = 0;
}

pd_status *pd_prune_graph(const pd_op_registry *ops, const Paramd__V1__RegisterGraphRequest *request,
                          Tensorflow__GraphDef *graph, pd_arena *scratch, pd_arena *kept,
                          pd_signature *out_signature) {
  PD_REQUIRE(request->n_fetches || request->n_targets, "a graph needs at least one fetch or target");
  graph_pruner pruner = {.ops = ops,
                         .scratch = scratch,
                         .kept = kept,
                         .producer = graph->versions ? graph->versions->producer : 0};
  pd_signature signature = {
      .feed_count = request->n_feeds, .fetch_count = request->n_fetches, .target_count = request->n_targets};
  PD_TRY(index_nodes(&pruner, graph, request->n_feeds + request->n_fetches));
  PD_TRY(describe_endpoints(&pruner, "feed", request->feeds, request->n_feeds, &signature.feeds));
  PD_TRY(describe_endpoints(&pruner, "fetch", request->fetches, request->n_fetches, &signature.fetches));
  for (size_t i = 0; i < signature.feed_count; i++) PD_TRY(add_feed(&pruner, &signature.feeds[i], i));
  for (size_t i = 0; i < signature.fetch_count; i++) PD_TRY(add_fetch(&pruner, &signature.fetches[i], i));
  PD_TRY(add_targets(&pruner, request->targets, request->n_targets, &signature.targets));
  // The list grows as its nodes' inputs are followed.
  for (size_t i = 0; i < pruner.needed_count; i++) {
    node_def *def = pruner.needed[i];
    if (request->clear_devices) def->device = "";
    for (size_t j = 0; j < def->n_input; j++) PD_TRY(follow_input(&pruner, &def->input[j]));
  }
  graph->node = pruner.needed;
  graph->n_node = pruner.needed_count;
  make_canonical(graph);
  *out_signature = signature;
  return NULL;
}
