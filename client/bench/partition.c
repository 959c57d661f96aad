#include "client/bench/partition.h"

#include "server/kernels/kernels.h"
#include "server/runtime/runtime.h"

static size_t count_names(const char *const *names) {
  size_t count = 0;
  while (names && names[count]) count++;
  return count;
}

pd_status *pd_bench_prune(const pd_subgraph_spec *spec, pd_arena *arena, Tensorflow__GraphDef **out_graph,
                          pd_signature *out_signature) {
  const void *bytes;
  size_t size;
  PD_TRY(pd_builder_graph_def(spec->builder, &bytes, &size));
  PD_TRY(pd_message_parse(&tensorflow__graph_def__descriptor, pd_reader_of((pd_bytes){bytes, size}), arena,
                          out_graph));
  Paramd__V1__RegisterGraphRequest request = {.n_feeds = count_names(spec->feeds),
                                              .feeds = (char **)spec->feeds,
                                              .n_fetches = count_names(spec->fetches),
                                              .fetches = (char **)spec->fetches,
                                              .n_targets = count_names(spec->targets),
                                              .targets = (char **)spec->targets,
                                              .clear_devices = true};
  pd_runtime *runtime;
  PD_TRY(pd_runtime_new(&(pd_runtime_spec){.job = "ps",
                                           .cluster = &(pd_cluster){0},
                                           .device_count = 1,
                                           .threads = 1,
                                           .op_families = pd_op_families},
                        &runtime));
  pd_status *status =
      pd_rewrite_graph(runtime->default_session, &request, *out_graph, arena, arena, out_signature);
  pd_runtime_free(runtime);
  return status;
}

// The pruner's nodes have names that TensorFlow does not take. `name` may be a control input.
static void make_name_valid(char *name) {
  if (strncmp(name + (name[0] == '^'), "_paramd/", strlen("_paramd/")) != 0) return;
  for (; *name; name++) {
    if (strchr("():", *name)) *name = '.';
  }
}

static const Tensorflow__AttrValue *find_attr(const Tensorflow__NodeDef *node, const char *name) {
  size_t i = 0;
  while (strcmp(node->attr[i]->key, name) != 0) i++;
  return node->attr[i]->value;
}

// Turns an _Arg node into a _Recv, or a _Retval into a _Send.
static pd_status *end_at_client(Tensorflow__NodeDef *node, bool is_feed, const pd_signature *signature,
                                const Tensorflow__DeviceAttributes *device, pd_arena *arena) {
  const pd_endpoint *tensor = &(is_feed ? signature->feeds : signature->fetches)[find_attr(node, "index")->i];
  pd_builder *builder = pd_builder_new();
  pd_builder_node(builder, node->name, is_feed ? "_Recv" : "_Send",
                  is_feed ? NULL : PD_NAMES(node->input[0]));
  pd_builder_attr_type(builder, is_feed ? "tensor_type" : "T", tensor->dtype);
  pd_builder_attr_string(builder, "tensor_name", tensor->name);
  pd_builder_attr_string(builder, "send_device", device->name);
  pd_builder_attr_string(builder, "recv_device", device->name);
  pd_builder_attr_int(builder, "send_device_incarnation", (int64_t)device->incarnation);
  pd_builder_attr_bool(builder, "client_terminated", true);
  const void *bytes;
  size_t size;
  Tensorflow__GraphDef *single;
  pd_status *status = pd_builder_graph_def(builder, &bytes, &size);
  if (!status)
    status = pd_message_parse(&tensorflow__graph_def__descriptor, pd_reader_of((pd_bytes){bytes, size}),
                              arena, &single);
  if (!status) *node = *single->node[0];
  pd_builder_free(builder);
  return status;
}

pd_status *pd_bench_partition(const pd_subgraph_spec *spec, const Tensorflow__DeviceAttributes *device,
                              pd_arena *arena, Tensorflow__GraphDef **out_graph,
                              pd_signature *out_signature) {
  PD_TRY(pd_bench_prune(spec, arena, out_graph, out_signature));
  for (size_t i = 0; i < (*out_graph)->n_node; i++) {
    Tensorflow__NodeDef *node = (*out_graph)->node[i];
    bool is_feed = strcmp(node->op, "_Arg") == 0;
    if (is_feed || strcmp(node->op, "_Retval") == 0)
      PD_TRY(end_at_client(node, is_feed, out_signature, device, arena));
    node->device = device->name;
    make_name_valid(node->name);
    for (size_t j = 0; j < node->n_input; j++) make_name_valid(node->input[j]);
  }
  return NULL;
}
