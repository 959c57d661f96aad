// Cuts a GraphDef down to the nodes that its fetches and targets need. Each feed becomes an _Arg node, which
// replaces the tensor that is fed, and each fetch gets a _Retval node.
#pragma once

#include "common/graph/op.h"
#include "common/wire/writer.h"
#include "paramd/v1/paramd.pb-c.h"

// The names of the _Arg and _Retval nodes start with this. No needed node of the given graph may.
#define PD_ADDED_NODE_PREFIX "_paramd/"

// Before this version of GraphDef, which is TensorFlow 1.2's, the empty shape of a Placeholder stands for any
// shape. A graph that gives no version has version 0.
enum { PD_FIRST_PRODUCER_WITH_SCALARS = 22 };

// Appends that version to a serialised GraphDef, where it replaces any other.
void pd_write_producer_with_scalars(pd_writer *graph_def);

// A feed or a fetch.
typedef struct pd_endpoint {
  const char *name;  // with its index, as in "x:0"
  pd_dtype dtype;
  pd_dims shape;  // a placeholder's, which may be partly unknown; otherwise any
  // The shape is any because the graph is from before PD_FIRST_PRODUCER_WITH_SCALARS, and gives an empty one.
  bool may_mean_scalar;
} pd_endpoint;

// Each list is sorted by name. A feed's or a fetch's place in its list is the index of its node.
typedef struct pd_signature {
  pd_endpoint *feeds, *fetches;
  const char **targets;
  size_t feed_count, fetch_count, target_count;
} pd_signature;

// Takes the feeds, fetches, targets and `clear_devices` from `request`. It changes `graph` in place, using
// `scratch`, in which the graph must live. The signature lives in `kept`.
//
// Nodes and attrs come out sorted by name, and the graph without its version or unknown fields, so that
// the way in which a client wrote it makes no difference.
PD_MUST_USE pd_status *pd_prune_graph(const pd_op_registry *ops,
                                      const Paramd__V1__RegisterGraphRequest *request,
                                      Tensorflow__GraphDef *graph, pd_arena *scratch, pd_arena *kept,
                                      pd_signature *out_signature);
