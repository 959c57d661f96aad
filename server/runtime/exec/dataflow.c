#include "server/runtime/exec/dataflow.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "server/base/tf_hash.h"

typedef struct invariant {
  bool arrived;
  pd_tensor *value;
} invariant;

// One execution of a loop, or the root.
struct pd_frame {
  pd_link link;
  const pd_frame_plan *plan;
  pd_iteration *parent;  // NULL for the root
  uint32_t index_in_parent;
  uint64_t id;
  char *path;                     // NULL in the root, and unless frames have their old ids
  pd_iteration *oldest, *newest;  // chained through `successor`; the first stays until every Enter has come
  uint32_t live_iterations, pending_enters;
  bool *exited;            // by Exit
  invariant invariants[];  // by Enter
};

// ---- Ready nodes and edges ----

PD_INLINE void schedule(pd_dataflow *flow, pd_iteration *iteration) {
  if (iteration->scheduled || iteration->held_back) return;
  iteration->scheduled = true;
  iteration->next_scheduled = NULL;
  pd_iteration **end_of_queue =
      flow->first_scheduled ? &flow->last_scheduled->next_scheduled : &flow->first_scheduled;
  *end_of_queue = iteration;
  flow->last_scheduled = iteration;
}

PD_INLINE void make_ready(pd_dataflow *flow, pd_iteration *iteration, uint32_t index) {
  iteration->ready[iteration->ready_tail++] = index;
  iteration->unfinished++;
  schedule(flow, iteration);
}

// Returns whether this arrival settles the Merge's data inputs.
static bool decide_merge(pd_node_state *state, bool live) {
  if (state->merge_decided) return false;
  if (!live) state->merge_chances--;
  if (!live && state->merge_chances != 0) return false;
  state->merge_decided = true;
  state->dead = !live;
  return true;
}

// With `may_move`, an output's last edge takes it and leaves NULL.
PD_INLINE void follow_edges(pd_dataflow *flow, pd_iteration *to, const pd_node *node, pd_tensor **outputs,
                            bool dead, bool may_move) {
  for (const pd_edge *edge = node->edges, *end = edge + node->edge_count; edge < end; edge++) {
    pd_node_state *state = &to->states[edge->target];
    if (edge->output == PD_CONTROL_EDGE) {
      if (dead && !edge->to_merge) state->dead = true;
    } else {
      pd_tensor *value = outputs[edge->output];
      if (PD_UNLIKELY(edge->to_merge) && !decide_merge(state, value != NULL)) continue;
      if (PD_UNLIKELY(!value)) {
        state->dead = true;
      } else if (may_move && edge->is_last_use) {
        to->slots[edge->slot] = value;
        outputs[edge->output] = NULL;
      } else {
        to->slots[edge->slot] = pd_tensor_retain(value);
      }
    }
    if (--state->pending == 0) make_ready(flow, to, edge->target);
  }
}

// For the nodes on a loop's borders, which have one output. Borrows `value`.
static void pass_value(pd_dataflow *flow, pd_iteration *to, const pd_node *node, pd_tensor *value) {
  follow_edges(flow, to, node, &value, value == NULL, false);
}

// ---- Iterations and frames ----

static pd_iteration *add_iteration(pd_dataflow *flow, pd_frame *frame) {
  const pd_frame_plan *plan = frame->plan;
  size_t pointer_bytes = ((size_t)plan->slot_count + plan->child_count) * sizeof(void *);
  size_t state_bytes = plan->node_count * sizeof(pd_node_state);
  size_t ready_bytes = plan->node_count * sizeof(uint32_t);
  pd_iteration *iteration = pd_malloc(sizeof *iteration + pointer_bytes + state_bytes + ready_bytes);
  if (!iteration) return NULL;
  char *memory = (char *)(iteration + 1);
  *iteration = (pd_iteration){
      .frame = frame,
      .nodes = plan->nodes,
      .frame_id = frame->id,
      .number = frame->newest ? frame->newest->number + 1 : 0,
      .slots = memset(memory, 0, pointer_bytes),
      .children = (pd_frame **)memory + plan->slot_count,
      .states = memcpy(memory + pointer_bytes, plan->initial_states, state_bytes),
      .ready = (uint32_t *)(memory + pointer_bytes + state_bytes),
      .held_back = frame->parent && frame->live_iterations >= plan->parallel_iterations,
  };
  pd_iteration **end_of_chain = frame->newest ? &frame->newest->successor : &frame->oldest;
  *end_of_chain = iteration;
  frame->newest = iteration;
  frame->live_iterations++;
  for (uint32_t i = 0; i < plan->enter_count; i++) {
    if (frame->invariants[i].arrived)
      pass_value(flow, iteration, plan->enters[i], frame->invariants[i].value);
  }
  return iteration;
}

static void drop_oldest_iteration(pd_frame *frame) {
  pd_iteration *iteration = frame->oldest;
  frame->oldest = iteration->successor;
  frame->live_iterations--;
  for (uint32_t i = 0; i < frame->plan->slot_count; i++) pd_tensor_release(iteration->slots[i]);
  pd_free(iteration);
}

// Up to TensorFlow 2.2, a loop's id is the hash of a path that names each loop around it with its iteration.
// Returns false if memory is exhausted.
static bool identify_loop(const pd_dataflow *flow, pd_frame *loop) {
  const pd_iteration *parent = loop->parent;
  if (!flow->has_old_frame_ids) {
    loop->id = pd_frame_id(parent->frame_id, parent->number, loop->plan->name_hash);
    return true;
  }
  const char *outer_path = parent->frame->path ? parent->frame->path : "";
  loop->path = pd_format("%s;%" PRIu64 ";%s", outer_path, parent->number, loop->plan->name);
  if (loop->path) loop->id = pd_tf_hash(pd_bytes_of(loop->path));
  return loop->path != NULL;
}

static pd_frame *add_frame(pd_dataflow *flow, const pd_frame_plan *plan, pd_iteration *parent,
                           uint32_t index_in_parent) {
  pd_frame *frame = pd_calloc(1, sizeof *frame + plan->enter_count * sizeof(invariant) + plan->exit_count);
  if (!frame) return NULL;
  frame->plan = plan;
  frame->parent = parent;
  frame->index_in_parent = index_in_parent;
  frame->pending_enters = plan->enter_count;
  frame->exited = (bool *)(frame->invariants + plan->enter_count);
  pd_list_append(&flow->frames, &frame->link);
  if (parent && !identify_loop(flow, frame)) return NULL;
  return add_iteration(flow, frame) ? frame : NULL;
}

static void drop_frame(pd_dataflow *flow, pd_frame *frame) {
  while (frame->oldest) drop_oldest_iteration(frame);
  for (uint32_t i = 0; i < frame->plan->enter_count; i++) pd_tensor_release(frame->invariants[i].value);
  pd_list_remove(&flow->frames, &frame->link);
  pd_free(frame->path);
  pd_free(frame);
}

// Drops the loop's finished iterations, and returns whether that ends it.
static bool retire_iterations(pd_dataflow *flow, pd_frame *frame) {
  while (frame->oldest && !frame->oldest->unfinished && !frame->pending_enters) drop_oldest_iteration(frame);
  if (!frame->oldest) return true;
  pd_iteration *newest = frame->newest;
  if (newest->held_back && frame->live_iterations <= frame->plan->parallel_iterations) {
    newest->held_back = false;
    if (newest->ready_head < newest->ready_tail) schedule(flow, newest);
  }
  return false;
}

// Drops a loop that has ended, and returns the iteration that it ran in.
static pd_iteration *leave_loop(pd_dataflow *flow, pd_frame *frame) {
  pd_iteration *parent = frame->parent;
  for (uint32_t i = 0; i < frame->plan->exit_count; i++) {
    if (!frame->exited[i]) pass_value(flow, parent, frame->plan->exits[i], NULL);
  }
  parent->children[frame->index_in_parent] = NULL;
  parent->unfinished--;
  drop_frame(flow, frame);
  return parent;
}

// ---- Loop borders ----

static pd_status *enter(pd_dataflow *flow, pd_iteration *from, const pd_node *node, pd_tensor *value) {
  pd_frame *loop = from->children[node->child_frame];
  if (!loop) {
    loop = add_frame(flow, from->frame->plan->children[node->child_frame], from, node->child_frame);
    if (!loop) return pd_out_of_memory();
    from->children[node->child_frame] = loop;
    from->unfinished++;
  }
  if (node->is_invariant)
    loop->invariants[node->border_index] = (invariant){true, value ? pd_tensor_retain(value) : NULL};
  // An invariant goes to every iteration, and any other value only to the first.
  for (pd_iteration *to = loop->oldest; to; to = to->successor) {
    pass_value(flow, to, node, value);
    if (!node->is_invariant) break;
  }
  loop->pending_enters--;
  if (retire_iterations(flow, loop)) leave_loop(flow, loop);
  return NULL;
}

static pd_status *cross_border(pd_dataflow *flow, pd_iteration *from, const pd_node *node, pd_tensor *value) {
  pd_frame *frame = from->frame;
  if (node->role == PD_ROLE_ENTER) return enter(flow, from, node, value);
  if (!value) return NULL;
  if (node->role == PD_ROLE_EXIT) {
    PD_REQUIRE(!frame->exited[node->border_index], "a value left the loop in more than one iteration");
    frame->exited[node->border_index] = true;
    pass_value(flow, frame->parent, node, value);
    return NULL;
  }
  pd_iteration *next = from->successor ? from->successor : add_iteration(flow, frame);
  if (!next) return pd_out_of_memory();
  pass_value(flow, next, node, value);
  return NULL;
}

// ---- The interface ----

pd_status *pd_dataflow_init(pd_dataflow *flow, const pd_frame_plan *plan) {
  *flow = (pd_dataflow){.has_old_frame_ids = plan->has_old_frame_ids};
  pd_frame *root = add_frame(flow, plan, NULL, 0);
  if (!root) return pd_out_of_memory();
  for (uint32_t i = 0; i < plan->source_count; i++) make_ready(flow, root->oldest, plan->sources[i]);
  return NULL;
}

void pd_dataflow_clear(pd_dataflow *flow) {
  PD_LIST_EACH (link, &flow->frames) {
    drop_frame(flow, PD_CONTAINER_OF(link, pd_frame, link));
  }
  *flow = (pd_dataflow){0};
}

pd_status *pd_dataflow_finish(pd_dataflow *flow, pd_iteration *iteration, const pd_node *node, bool dead) {
  pd_tensor **outputs = iteration->slots + node->first_slot + node->input_count;
  if (PD_UNLIKELY(node->role == PD_ROLE_ENTER || node->role == PD_ROLE_EXIT ||
                  node->role == PD_ROLE_NEXT_ITERATION)) {
    PD_TRY(cross_border(flow, iteration, node, outputs[0]));
  } else {
    follow_edges(flow, iteration, node, outputs, dead, true);
  }
  for (uint32_t i = 0; i < node->output_count; i++) {
    pd_tensor_release(outputs[i]);
    outputs[i] = NULL;
  }
  if (--iteration->unfinished) return NULL;
  // The end of a loop may end the loops around it too.
  pd_frame *frame = iteration->frame;
  while (frame->parent && retire_iterations(flow, frame)) frame = leave_loop(flow, frame)->frame;
  return NULL;
}
