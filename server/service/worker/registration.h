// What a RegisterGraph request asks for beyond the nodes of its graph.
#pragma once

#include "server/runtime/session.h"
#include "tensorflow/worker.pb-c.h"

// UNIMPLEMENTED if tfdbg watches a node of the graph. Every task is sent all watches, and those of other
// tasks' nodes are fine.
PD_MUST_USE pd_status *pd_check_debug_watches(const Tensorflow__RegisterGraphRequest *request);

// Whether the master that made this partition is of TensorFlow 2.2 or earlier.
bool pd_is_from_old_master(const Tensorflow__GraphDef *graph, const pd_session *session);
