// A graph, compiled: names, attrs, kernels and frames resolved into flat arrays. Counted, and read-only apart
// from the measured costs, so any number of steps run it at once.
#pragma once

#include "server/runtime/graph/answer_guess.h"
#include "server/runtime/graph/kernel.h"
#include "server/runtime/graph/rendezvous_key.h"

#define PD_CONTROL_EDGE UINT32_MAX
#define PD_COST_UNKNOWN UINT32_MAX

typedef struct pd_edge {
  uint32_t target;  // the node's index within its frame
  uint32_t slot;    // where the value goes in an iteration of that frame
  uint32_t output;  // of the source, or PD_CONTROL_EDGE
  bool to_merge;
  bool is_last_use;  // of that output, so the value can be moved
} pd_edge;

typedef struct pd_node {
  pd_kernel *kernel;
  const pd_edge *edges;
  uint32_t edge_count;
  uint32_t first_slot;  // its inputs, then its outputs
  uint32_t input_count, output_count;
  _Atomic uint32_t cost;         // a moving average of its nanoseconds
  _Atomic uint32_t input_bytes;  // when it last ran as a mover (executor.h)
  uint8_t flags;                 // pd_op_flag
  uint8_t role;                  // pd_op_role
  uint8_t read_mode;             // pd_read_mode
  bool is_invariant;             // an Enter whose value every iteration sees
  uint32_t child_frame;          // of an Enter: an index into its frame's children
  uint32_t border_index;         // of an Enter or Exit: an index into its loop's `enters` or `exits`
  const char *name;
} pd_node;

// Where a node stands in one iteration.
typedef struct pd_node_state {
  // Edges still to arrive. All the data edges of a Merge count as one, which arrives with the first live
  // value, or when there can be none.
  uint32_t pending;
  uint32_t dead : 1;
  uint32_t merge_decided : 1;
  uint32_t merge_chances : 30;  // data edges that may yet be live, leaving out those from NextIteration
} pd_node_state;

// The nodes outside all loops, or those of one loop.
typedef struct pd_frame_plan {
  pd_node *nodes;
  pd_node_state *initial_states;
  uint32_t node_count, slot_count;
  uint32_t *sources;  // the nodes with no inputs, which only the root has
  uint32_t source_count;
  const struct pd_frame_plan **children;
  const pd_node **enters, **exits;
  uint32_t child_count, enter_count, exit_count;
  uint32_t parallel_iterations;
  const char *name;
  uint64_t name_hash;
  bool has_old_frame_ids;  // set in the root, for all of its loops
} pd_frame_plan;

typedef struct pd_plan {
  atomic_int refs;
  _Atomic uint64_t runs;
  _Atomic int64_t mover_time;  // the nanoseconds that movers (executor.h) took in the last run with any, or 0
  pd_answer_guess answer_size;  // for the service that runs it
  pd_frame_plan *root;
  pd_frame_plan *fused_root;  // does the same with fewer nodes, for runs that nobody watches node by node
  pd_kernel **kernels;        // one reference for each node
  uint32_t kernel_count;
  pd_hash_table sent_keys;
  const struct pd_function *function;  // whose body it is, or NULL
  struct pd_function *reached;         // of an outermost plan: all that it can call, with their plans
  struct pd_catalog_entry *catalog_entry;
  pd_arena arena;
} pd_plan;

// Every error names the node. The plan keeps nothing of `graph`, and may only be run in `session`.
// Errors: INVALID_ARGUMENT; those of pd_kernel_get; RESOURCE_EXHAUSTED; UNIMPLEMENTED for a function with a
// node on another task.
PD_MUST_USE pd_status *pd_plan_compile(pd_session *session, const Tensorflow__GraphDef *graph,
                                       pd_plan **out_plan);

// As above, for the body of one function of `library`. Run it with a call frame that fits its `function`.
PD_MUST_USE pd_status *pd_plan_compile_function(pd_session *session,
                                                const Tensorflow__FunctionDefLibrary *library,
                                                const Tensorflow__NameAttrList *call, int device,
                                                pd_plan **out_plan);

// Makes its loops go by the ids that TensorFlow gave them up to 2.2. It comes before the plan's first run.
void pd_plan_use_old_frame_ids(pd_plan *plan);

static inline pd_plan *pd_plan_retain(pd_plan *plan) {
  atomic_fetch_add_explicit(&plan->refs, 1, memory_order_relaxed);
  return plan;
}

void pd_plan_release(pd_plan *plan);  // accepts NULL

// Whether a node of the plan sends under this key.
bool pd_plan_sends(const pd_plan *plan, pd_key key);
