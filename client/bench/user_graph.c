// The plan for --graph: a load on the user's graph, with the feeds that the command line names.
#include "client/bench/partition.h"
#include "client/bench/plan.h"
#include "client/formats/graph_file.h"
#include "client/formats/tensor_argument.h"
#include "common/base/text.h"

// The signature was made from the names, so a name that matches no other feed is that of the last.
static const pd_endpoint *find_feed(const pd_signature *signature, const char *name) {
  pd_bytes wanted = pd_short_tensor_name(pd_bytes_of(name));
  const pd_endpoint *last = &signature->feeds[signature->feed_count - 1];
  for (const pd_endpoint *feed = signature->feeds; feed < last; feed++) {
    if (pd_bytes_equal(pd_short_tensor_name(pd_bytes_of(feed->name)), wanted)) return feed;
  }
  return last;
}

// `value` is NULL for a random one.
static pd_status *add_feed(pd_bench_plan *plan, const pd_endpoint *feed, const char *value) {
  if (value) {
    pd_tensor *tensor;
    PD_TRY(pd_tensor_argument_load(value, feed->dtype, &tensor));
    return pd_bench_feed_fixed(plan, feed->name, tensor);
  }
  PD_REQUIRE(feed->shape.rank >= 0 || feed->may_mean_scalar,
             "the graph does not give its shape, so it needs a value");
  pd_shape shape = {0};
  for (int i = 0; i < feed->shape.rank; i++)
    pd_shape_add(&shape, feed->shape.sizes[i] < 0 ? plan->options->batch : feed->shape.sizes[i]);
  return pd_bench_feed_random(plan, feed->name, feed->dtype, pd_shape_dims(&shape), 0, 1);
}

pd_status *pd_bench_plan_user_graph(pd_bench_plan *plan) {
  const pd_bench_options *options = plan->options;
  pd_graph_file file;
  PD_TRY(pd_graph_file_read(options->graph, &plan->arena, &file));
  pd_builder_add_graph_def(plan->builder, file.binary.data, file.binary.size);
  PD_TRY(pd_bench_plan_reserve(plan, options->feeds.count));
  plan->fetches = options->fetches;
  plan->targets = options->target_nodes;
  plan->setup = options->init_nodes;

  const char **names = pd_arena_alloc(&plan->arena, options->feeds.count + 1, sizeof *names);
  if (!names) return pd_out_of_memory();
  for (size_t i = 0; i < options->feeds.count; i++) {
    pd_bytes argument = pd_bytes_of(options->feeds.items[i]);
    names[i] = pd_arena_copy(&plan->arena, pd_text_trim(pd_text_take(&argument, '=')));
    if (!names[i]) return pd_out_of_memory();
  }
  pd_subgraph_spec spec = pd_bench_call_spec(plan);
  spec.feeds = names;
  Tensorflow__GraphDef *unused;
  pd_signature signature;
  PD_TRY(pd_bench_prune(&spec, &plan->arena, &unused, &signature));
  for (size_t i = 0; i < options->feeds.count; i++) {
    const char *equals = strchr(options->feeds.items[i], '=');
    pd_status *status = add_feed(plan, find_feed(&signature, names[i]), equals ? equals + 1 : NULL);
    if (status) return pd_status_prefix(status, "the feed '%s'", names[i]);
  }
  return NULL;
}
