#include "server/service/worker/registration.h"

#include <stdlib.h>

#include "common/base/alloc.h"

// The version of graphs that TensorFlow 2.1 and 2.2 produce. That of 1.14 is 38, and that of 2.3 is 440.
enum { PRODUCER_OF_2_2 = 175 };

// ---- Debug watches ----

static pd_status *refuse_watch(const char *node) {
  return pd_error(
      PD_UNIMPLEMENTED,
      "paramd does not dump tensors for tfdbg, and RunOptions.debug_options watches its node '%s'. "
      "Watch only the nodes of TensorFlow tasks, for instance with node_name_regex_allowlist, or "
      "fetch the tensor",
      node);
}

static int compare_names(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

pd_status *pd_check_debug_watches(const Tensorflow__RegisterGraphRequest *request) {
  const Tensorflow__DebugOptions *options = request->debug_options;
  const Tensorflow__GraphDef *graph = request->graph_def;
  if (!options || !options->n_debug_tensor_watch_opts || !graph) return NULL;
  // A debugger usually watches each node of a large graph by name, so the names are sorted and searched.
  const char **watched = pd_calloc(options->n_debug_tensor_watch_opts, sizeof *watched);
  if (!watched) return pd_out_of_memory();
  size_t count = 0;
  bool watches_all = false;
  for (size_t i = 0; i < options->n_debug_tensor_watch_opts; i++) {
    const Tensorflow__DebugTensorWatch *watch = options->debug_tensor_watch_opts[i];
    if (!watch->n_debug_ops || !watch->n_debug_urls) continue;  // It asks for nothing.
    watched[count++] = watch->node_name;
    watches_all |= strcmp(watch->node_name, "*") == 0;
  }
  qsort(watched, count, sizeof *watched, compare_names);
  pd_status *status = NULL;
  for (size_t i = 0; i < graph->n_node && !status; i++) {
    const char *name = graph->node[i]->name;
    if (watches_all || bsearch(&name, watched, count, sizeof *watched, compare_names))
      status = refuse_watch(name);
  }
  pd_free(watched);
  return status;
}

// ---- The master's version ----

// Since about 2.2, a master notes on each _Send and _Recv which edge they stand for.
static bool names_its_edges(const Tensorflow__GraphDef *graph) {
  for (size_t i = 0; i < graph->n_node; i++) {
    const Tensorflow__NodeDef *node = graph->node[i];
    for (size_t j = 0; j < node->n_attr; j++) {
      if (strcmp(node->attr[j]->key, "_src") == 0) return true;
    }
  }
  return false;
}

// No request gives the master's version. The graph's is not enough, since a graph that imports an older one
// takes on that one's version. So what only newer masters send counts too.
bool pd_is_from_old_master(const Tensorflow__GraphDef *graph, const pd_session *session) {
  if (!graph->versions || graph->versions->producer > PRODUCER_OF_2_2) return false;
  if (session->master_task && session->master_task[0]) return false;
  return graph->versions->producer == PRODUCER_OF_2_2 || !names_its_edges(graph);
}
