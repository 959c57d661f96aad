// StarRunGraph: runs a subgraph that is registered on a daemon. The daemon has an op of that name too, and
// the attrs that both have mean the same.
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "client/tensorflow/handles.h"
#include "client/tensorflow/values.h"

typedef struct star_kernel {
  pd_tf_handle *daemon;
  _Atomic(pd_subgraph *) subgraph;  // NULL until a run has opened it
  pd_tf_text handle;
  pd_tf_texts feed_names, fetch_names;
  int64_t timeout_ms;

  // With a `graph_def` the kernel registers the graph itself, and so outlasts the daemon's restarts.
  pd_tf_text graph_def;
  pd_tf_texts graph_feeds, graph_fetches, graph_targets;
  int64_t clear_devices, collective_key;
} star_kernel;

// ---- Life ----

static bool find_daemon(star_kernel *kernel, TF_OpKernelConstruction *construction, TF_Status *status) {
  pd_tf_text target = {0}, settings = {0};
  if (pd_tf_text_attr(construction, "target", &target, status) &&
      pd_tf_text_attr(construction, "client_settings", &settings, status))
    kernel->daemon = pd_tf_find_daemon(target.data, settings.data, settings.size, status);
  free(target.data);
  free(settings.data);
  return kernel->daemon;
}

static bool create(void *pointer, TF_OpKernelConstruction *construction, TF_Status *status) {
  star_kernel *kernel = pointer;
  return pd_tf_text_attr(construction, "handle", &kernel->handle, status) &&
         pd_tf_texts_attr(construction, "feed_names", &kernel->feed_names, status) &&
         pd_tf_texts_attr(construction, "fetch_names", &kernel->fetch_names, status) &&
         pd_tf_int_attr(construction, "timeout_ms", &kernel->timeout_ms, status) &&
         pd_tf_text_attr(construction, "graph_def", &kernel->graph_def, status) &&
         pd_tf_texts_attr(construction, "graph_feeds", &kernel->graph_feeds, status) &&
         pd_tf_texts_attr(construction, "graph_fetches", &kernel->graph_fetches, status) &&
         pd_tf_texts_attr(construction, "graph_targets", &kernel->graph_targets, status) &&
         pd_tf_int_attr(construction, "clear_devices", &kernel->clear_devices, status) &&
         pd_tf_int_attr(construction, "collective_key", &kernel->collective_key, status) &&
         find_daemon(kernel, construction, status);
}

static void destroy(void *pointer) {
  star_kernel *kernel = pointer;
  pd_subgraph_free(kernel->subgraph);
  pd_tf_handle_release(kernel->daemon);
  free(kernel->handle.data);
  free(kernel->graph_def.data);
  pd_tf_texts_free(&kernel->feed_names);
  pd_tf_texts_free(&kernel->fetch_names);
  pd_tf_texts_free(&kernel->graph_feeds);
  pd_tf_texts_free(&kernel->graph_fetches);
  pd_tf_texts_free(&kernel->graph_targets);
}

// As with pd_tf_handle_open, threads do this side by side, and the first one wins.
static pd_subgraph *open_subgraph(star_kernel *kernel, TF_Status *status) {
  pd_subgraph *winner = kernel->subgraph, *opened = NULL;
  if (winner) return winner;
  pd_client *client = pd_tf_handle_open(kernel->daemon, status);
  if (!client) return NULL;
  pd_subgraph_spec spec = {.graph_def = kernel->graph_def.data,
                           .graph_def_size = kernel->graph_def.size,
                           .feeds = (const char *const *)kernel->graph_feeds.items,
                           .fetches = (const char *const *)kernel->graph_fetches.items,
                           .targets = (const char *const *)kernel->graph_targets.items,
                           .clear_devices = kernel->clear_devices,
                           .collective_key = kernel->collective_key};
  pd_status *outcome = spec.graph_def_size ? pd_register(client, &spec, &opened)
                                           : pd_subgraph_open(client, kernel->handle.data, &opened);
  if (!pd_tf_check(outcome, status)) return NULL;
  if (atomic_compare_exchange_strong(&kernel->subgraph, &winner, opened)) return opened;
  pd_subgraph_free(opened);
  return winner;
}

// ---- Running ----

static bool take_fetches(const star_kernel *kernel, TF_OpKernelContext *context, const pd_result *result,
                         TF_Status *status) {
  const pd_tf_texts *names = &kernel->fetch_names;
  if (pd_result_count(result) != names->count) {
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the graph has %zu fetches, and this node %zu outputs",
                      pd_result_count(result), names->count);
  }
  for (size_t i = 0; i < names->count; i++) {
    const pd_value *fetch = pd_result_find(result, names->items[i]);
    if (!fetch)
      return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the graph has no fetch '%s'", names->items[i]);
    if (!pd_tf_output_of_fetch(context, i, fetch, status)) return false;
  }
  return true;
}

static bool run(star_kernel *kernel, TF_OpKernelContext *context, pd_value *feeds, TF_Status *status) {
  for (size_t i = 0; i < kernel->feed_names.count; i++) {
    if (!pd_tf_feed_of_input(context, i, kernel->feed_names.items[i], &feeds[i], status)) return false;
  }
  pd_subgraph *subgraph = open_subgraph(kernel, status);
  pd_run_spec spec = {.feeds = feeds, .feed_count = kernel->feed_names.count};
  pd_result *result = NULL;
  bool is_ok = subgraph && pd_tf_check(pd_run(subgraph, &spec, &result), status) &&
               take_fetches(kernel, context, result, status);
  pd_result_free(result);
  return is_ok;
}

// A scope makes one time-out cover both the registering and the run.
static bool run_in_time(star_kernel *kernel, TF_OpKernelContext *context, pd_value *feeds,
                        TF_Status *status) {
  pd_scope *scope = NULL;
  if (kernel->timeout_ms && !pd_tf_check(pd_scope_new(kernel->timeout_ms, &scope), status)) return false;
  pd_scope *outer = pd_scope_enter(scope);
  bool is_ok = run(kernel, context, feeds, status);
  pd_scope_enter(outer);
  pd_scope_free(scope);
  return is_ok;
}

static bool compute(void *pointer, TF_OpKernelContext *context, TF_Status *status) {
  star_kernel *kernel = pointer;
  size_t feed_count = kernel->feed_names.count, fetch_count = kernel->fetch_names.count;
  int input_count = TF_NumInputs(context), output_count = TF_NumOutputs(context);
  if ((size_t)input_count != feed_count)
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "it has %d inputs and %zu feed_names", input_count,
                      feed_count);
  if ((size_t)output_count != fetch_count)
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "it has %d outputs and %zu fetch_names", output_count,
                      fetch_count);

  pd_value *feeds = calloc(feed_count + 1, sizeof *feeds);
  if (!feeds) return pd_tf_out_of_memory(status);
  bool is_ok = run_in_time(kernel, context, feeds, status);
  for (size_t i = 0; i < feed_count; i++) pd_tf_feed_free(&feeds[i]);
  free(feeds);
  return is_ok;
}

static const pd_tf_op star_op = {
    .name = "StarRunGraph",
    .inputs = PD_NAMES("feeds: Tin"),
    .outputs = PD_NAMES("fetches: Tout"),
    .attrs =
        PD_NAMES("Tin: list(type) >= 0", "Tout: list(type) >= 0", "target: string", "handle: string",
                 "feed_names: list(string)", "fetch_names: list(string)", "timeout_ms: int >= 0 = 0",
                 "client_settings: string = ''", "graph_def: string = ''", "graph_feeds: list(string) = []",
                 "graph_fetches: list(string) = []", "graph_targets: list(string) = []",
                 "clear_devices: int = 0", "collective_key: int = 0"),
    .is_stateful = true,
    .may_be_unavailable = true,
    .kernel_size = sizeof(star_kernel),
    .create = create,
    .compute = compute,
    .destroy = destroy,
};
PD_TF_REGISTER_OP(star_op)
