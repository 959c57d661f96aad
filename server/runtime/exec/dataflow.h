// The bookkeeping of one run: which nodes are ready, in which iteration of which loop, and with what values.
// It runs nothing and knows no threads; the executor lets one thread at a time use it.
//
// A NULL value is dead. A node with a dead input is dead, and so are its outputs, except that a Merge needs
// only one live input. Deadness stops at NextIteration, and leaves through an Exit only when the loop is
// over.
#pragma once

#include "server/runtime/graph/plan.h"

typedef struct pd_frame pd_frame;

// One pass over a frame's nodes, in a single allocation. Each node becomes ready at most once in it.
typedef struct pd_iteration {
  pd_frame *frame;
  const pd_node *nodes;
  uint64_t frame_id, number;
  pd_tensor **slots;
  pd_node_state *states;
  uint32_t *ready;  // node indices; those from `ready_head` up to `ready_tail` have not been taken
  uint32_t ready_head, ready_tail;
  pd_frame **children;
  uint32_t unfinished;  // nodes that are ready or running, and loops inside it
  bool scheduled;       // in the queue of iterations with ready nodes
  bool held_back;       // by parallel_iterations
  struct pd_iteration *next_scheduled, *successor;
} pd_iteration;

typedef struct pd_dataflow {
  pd_iteration *first_scheduled, *last_scheduled;
  pd_list frames;
  bool has_old_frame_ids;
} pd_dataflow;

// Makes the nodes without inputs ready. Clear the dataflow also after an error.
PD_MUST_USE pd_status *pd_dataflow_init(pd_dataflow *flow, const pd_frame_plan *plan);

// Releases every value that is left.
void pd_dataflow_clear(pd_dataflow *flow);

// Takes the next ready node, or returns false. Its slots are the caller's until pd_dataflow_finish.
static inline bool pd_dataflow_take(pd_dataflow *flow, pd_iteration **out_iteration, uint32_t *out_index) {
  pd_iteration *iteration = *out_iteration = flow->first_scheduled;
  if (!iteration) return false;
  *out_index = iteration->ready[iteration->ready_head++];
  if (iteration->ready_head == iteration->ready_tail) {
    flow->first_scheduled = iteration->next_scheduled;
    iteration->scheduled = false;
  }
  return true;
}

// Passes the node's outputs along its edges. The iteration may be gone afterwards. After an error the
// dataflow is fit only for clearing.
PD_MUST_USE pd_status *pd_dataflow_finish(pd_dataflow *flow, pd_iteration *iteration, const pd_node *node,
                                          bool dead);
