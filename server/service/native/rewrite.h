// Turns a plain GraphDef, with the names of its feeds, fetches and targets, into one that the runtime can
// run: pruned, with _Arg nodes for the feeds, _Retval nodes for the fetches, and its _Send and _Recv nodes
// completed.
#pragma once

#include "paramd/v1/paramd.pb-c.h"
#include "server/runtime/session.h"

enum { PD_HANDLE_SIZE = 32 };

// A feed or a fetch.
typedef struct pd_endpoint {
  const char *name;  // with its index, as in "x:0"
  pd_dtype dtype;
  pd_dims shape;  // a pattern
} pd_endpoint;

// Feeds and fetches are in the order of their _Arg and _Retval indices, which is that of their names.
typedef struct pd_signature {
  char handle[PD_HANDLE_SIZE + 1];
  pd_endpoint *feeds, *fetches;
  const char **targets;
  size_t feed_count, fetch_count, target_count, node_count;
  int64_t collective_key;
  bool sends_to_other_tasks;
} pd_signature;

// Changes `graph` in place, using `scratch`, in which it must live. The signature lives in `kept`.
PD_MUST_USE pd_status *pd_rewrite_graph(pd_session *session, const Paramd__V1__RegisterGraphRequest *request,
                                        Tensorflow__GraphDef *graph, pd_arena *scratch, pd_arena *kept,
                                        pd_signature *out_signature);
