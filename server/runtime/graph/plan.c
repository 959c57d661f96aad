#include "server/runtime/graph/plan.h"

#include "common/base/alloc.h"
#include "server/base/tf_hash.h"
#include "server/runtime/graph/catalog.h"
#include "server/runtime/graph/function.h"
#include "server/runtime/graph/graph.h"
#include "server/runtime/graph/missing_ops.h"
#include "server/runtime/runtime.h"

enum { MAX_SLOTS = 1 << 28 };

typedef struct sent_key {
  pd_hash_entry entry;
  pd_bytes text;  // the kernel's
} sent_key;

static pd_status *lay_out_frame(pd_plan *plan, pd_graph_frame *frame) {
  const pd_frame_plan *counts = &frame->counts;
  pd_arena *arena = &plan->arena;
  pd_frame_plan *planned = frame->plan = pd_arena_alloc(arena, 1, sizeof *planned);
  if (!planned) return pd_out_of_memory();
  *planned = (pd_frame_plan){
      .nodes = pd_arena_alloc(arena, counts->node_count, sizeof(pd_node)),
      .initial_states = pd_arena_alloc(arena, counts->node_count, sizeof(pd_node_state)),
      .sources = pd_arena_alloc(arena, counts->source_count, sizeof(uint32_t)),
      .children = pd_arena_alloc(arena, counts->child_count, sizeof(pd_frame_plan *)),
      .enters = pd_arena_alloc(arena, counts->enter_count, sizeof(pd_node *)),
      .exits = pd_arena_alloc(arena, counts->exit_count, sizeof(pd_node *)),
      .child_count = counts->child_count,
      .parallel_iterations = counts->parallel_iterations,
      .name = pd_arena_copy(arena, frame->name),
      .name_hash = pd_tf_hash(frame->name),
  };
  if (!planned->nodes || !planned->initial_states || !planned->sources || !planned->children ||
      !planned->enters || !planned->exits || !planned->name) {
    return pd_out_of_memory();
  }
  if (frame->parent) frame->parent->plan->children[frame->index_in_parent] = planned;
  return NULL;
}

static pd_node_state initial_state(const pd_graph_node *node) {
  pd_node_state state = {.pending = (uint32_t)node->def->n_input};
  if (pd_graph_role(node) != PD_ROLE_MERGE) return state;
  state.pending -= node->kernel->input_count - 1;
  for (size_t i = 0; i < node->def->n_input; i++) {
    const pd_graph_edge *edge = &node->in_edges[i];
    if (edge->input != PD_CONTROL_EDGE && pd_graph_role(edge->source) != PD_ROLE_NEXT_ITERATION)
      state.merge_chances++;
  }
  return state;
}

static pd_status *lay_out_node(pd_plan *plan, pd_graph_node *node) {
  pd_frame_plan *frame = node->frame->plan;
  pd_kernel *kernel = node->kernel;
  const pd_op_def *def = kernel->op->def;
  uint32_t index = frame->node_count++;
  // A node is laid out a second time after fusion, and then keeps the copy of its name.
  const char *name = node->planned ? node->planned->name : NULL;
  pd_node *planned = node->planned = &frame->nodes[index];
  *planned = (pd_node){.kernel = kernel,
                       .first_slot = frame->slot_count,
                       .input_count = kernel->input_count,
                       .output_count = kernel->output_count,
                       .cost = def->flags & PD_OP_CHEAP ? 0 : PD_COST_UNKNOWN,
                       .flags = (uint8_t)def->flags,
                       .role = (uint8_t)def->role,
                       .name = name ? name : pd_arena_copy(&plan->arena, pd_bytes_of(node->def->name))};
  if (!planned->name) return pd_out_of_memory();
  frame->initial_states[index] = initial_state(node);
  frame->slot_count += planned->input_count + planned->output_count;
  if (frame->slot_count > MAX_SLOTS) {
    return pd_error(PD_RESOURCE_EXHAUSTED, "the graph has more than %d inputs and outputs", MAX_SLOTS);
  }
  if (!node->def->n_input) frame->sources[frame->source_count++] = index;
  if (def->role == PD_ROLE_ENTER) {
    pd_frame_plan *loop = node->output_frame->plan;
    planned->is_invariant = pd_attr_bool(&kernel->attrs, "is_constant");
    planned->child_frame = node->output_frame->index_in_parent;
    planned->border_index = loop->enter_count;
    loop->enters[loop->enter_count++] = planned;
  } else if (def->role == PD_ROLE_EXIT) {
    planned->border_index = frame->exit_count;
    frame->exits[frame->exit_count++] = planned;
  }
  return NULL;
}

static pd_status *lay_out_edges(pd_plan *plan, pd_graph *graph, const pd_graph_node *node) {
  pd_edge *edges = pd_arena_alloc(&plan->arena, node->out_edge_count, sizeof *edges);
  pd_edge *planned = edges;
  pd_edge **last_uses = pd_arena_alloc(&graph->arena, node->kernel->output_count, sizeof(pd_edge *));
  if (!edges || !last_uses) return pd_out_of_memory();
  for (const pd_graph_edge *edge = node->out_edges; edge; edge = edge->next_from_source, planned++) {
    const pd_node *target = edge->target->planned;
    *planned = (pd_edge){.target = (uint32_t)(target - edge->target->frame->plan->nodes),
                         .output = edge->output,
                         .to_merge = target->role == PD_ROLE_MERGE};
    if (edge->output == PD_CONTROL_EDGE) continue;
    planned->slot = target->first_slot + edge->input;
    last_uses[edge->output] = planned;
  }
  for (uint32_t i = 0; i < node->kernel->output_count; i++) {
    if (last_uses[i]) last_uses[i]->is_last_use = true;
  }
  node->planned->edges = edges;
  node->planned->edge_count = node->out_edge_count;
  return NULL;
}

static bool passes_variable_on(const pd_kernel *kernel) {
  return kernel->output_count && kernel->outputs[0].passing == PD_PASS_EITHER;
}

// A read whose value only reaches gathers need not hold, or copy, the table. Targets come before sources.
static void choose_read_mode(pd_graph_node *node) {
  if (!passes_variable_on(node->kernel) || node->kernel->output_count != 1 ||
      pd_graph_role(node) != PD_ROLE_PLAIN)
    return;
  uint32_t readers = 0;
  for (const pd_graph_edge *edge = node->out_edges; edge; edge = edge->next_from_source) {
    const pd_graph_node *target = edge->target;
    if (edge->input == PD_CONTROL_EDGE) {
      node->orders_others = true;
      continue;
    }
    uint32_t reached = passes_variable_on(target->kernel) ? target->in_place_readers : 1;
    if (target->kernel->inputs[edge->input].passing != PD_PASS_EITHER || !reached) return;
    readers = PD_MIN(readers + reached, 2);
    node->orders_others |= target->orders_others;
  }
  node->in_place_readers = readers;
  if (readers)
    node->planned->read_mode = readers > 1 || node->orders_others ? PD_READ_PINNED_REF : PD_READ_REF;
}

static pd_status *note_sent_key(pd_plan *plan, const pd_kernel *kernel) {
  if (!kernel->sent_key.size) return NULL;
  sent_key *key = pd_arena_alloc(&plan->arena, 1, sizeof *key);
  if (!key) return pd_out_of_memory();
  key->text = kernel->sent_key;
  pd_hash_table_insert(&plan->sent_keys, &key->entry, pd_key_of(key->text).hash);
  return NULL;
}

static pd_status *lay_out(pd_plan *plan, pd_graph *graph, pd_frame_plan **out_root) {
  uint32_t count = graph->ordered_count;
  for (pd_graph_frame *frame = graph->frames; frame; frame = frame->next) PD_TRY(lay_out_frame(plan, frame));
  for (uint32_t i = 0; i < count; i++) PD_TRY(lay_out_node(plan, graph->order[i]));
  for (uint32_t i = 0; i < count; i++) PD_TRY(lay_out_edges(plan, graph, graph->order[i]));
  for (uint32_t i = count; i-- > 0;) choose_read_mode(graph->order[i]);
  *out_root = graph->frames->plan;
  return NULL;
}

static pd_status *fill_in(pd_plan *plan, pd_graph *graph, const pd_fuser *fuser) {
  plan->kernels = pd_arena_alloc(&plan->arena, graph->node_count, sizeof(pd_kernel *));
  if (!plan->kernels) return pd_out_of_memory();
  for (uint32_t i = 0; i < graph->node_count; i++) plan->kernels[i] = graph->nodes[i].kernel;
  plan->kernel_count = graph->node_count;
  graph->lost_kernels = true;
  for (uint32_t i = 0; i < plan->kernel_count; i++) PD_TRY(note_sent_key(plan, plan->kernels[i]));
  PD_TRY(lay_out(plan, graph, &plan->root));
  plan->fused_root = plan->root;
  bool changed = false;
  if (fuser) PD_TRY(pd_fuse_chains(fuser, graph, &plan->arena, &changed));
  return changed ? lay_out(plan, graph, &plan->fused_root) : NULL;
}

static pd_plan *new_plan(void) {
  pd_plan *plan = pd_calloc(1, sizeof *plan);
  if (plan) plan->refs = 1;
  return plan;
}

static pd_status *compile_graph(pd_compiler *compiler, const Tensorflow__GraphDef *graph, pd_plan *plan) {
  pd_graph resolved;
  pd_status *status = pd_graph_build(compiler, graph, plan->function != NULL, &resolved);
  if (!status) status = fill_in(plan, &resolved, compiler->session->runtime->fuser);
  pd_graph_clear(&resolved);
  return status;
}

static pd_status *compile_body(pd_compiler *compiler, const pd_instance *instance) {
  pd_function *function = instance->compiled;
  if (!function->plan) function->plan = new_plan();
  if (!function->plan) return pd_out_of_memory();
  function->plan->function = function;
  pd_arena arena = {0};
  Tensorflow__GraphDef body;
  pd_status *status = pd_function_body(compiler, instance, &arena, &body);
  if (!status) status = compile_graph(compiler, &body, function->plan);
  pd_arena_clear(&arena);
  return pd_function_blame(status, function);
}

// Compiles the graph's nodes, or if there is a `call`, that function of its library.
static pd_status *compile_all(pd_compiler *compiler, const Tensorflow__GraphDef *graph,
                              const Tensorflow__NameAttrList *call, int device) {
  PD_TRY(pd_library_init(&compiler->library, graph->library));
  if (call) {
    pd_function *function;
    PD_TRY(pd_function_get(compiler, call, device, &function));
    function->plan = compiler->outermost;
  } else {
    PD_TRY(compile_graph(compiler, graph, compiler->outermost));
  }
  for (const pd_instance *instance; (instance = pd_library_next(&compiler->library));)
    PD_TRY(compile_body(compiler, instance));
  return NULL;
}

static pd_status *compile(pd_session *session, const Tensorflow__GraphDef *graph,
                          const Tensorflow__NameAttrList *call, int device, pd_plan **out_plan) {
  const char *refusal = session->runtime->graph_refusal;
  if (refusal) return pd_error(PD_FAILED_PRECONDITION, "%s", refusal);
  pd_compiler compiler = {.session = session, .outermost = new_plan()};
  if (!compiler.outermost) return pd_out_of_memory();
  pd_status *status = compile_all(&compiler, graph, call, device);
  pd_library_clear(&compiler.library);
  if (status) {
    pd_plan_release(compiler.outermost);
    return pd_name_all_missing_ops(&session->runtime->ops, graph, status);
  }
  *out_plan = compiler.outermost;
  return NULL;
}

pd_status *pd_plan_compile(pd_session *session, const Tensorflow__GraphDef *graph, pd_plan **out_plan) {
  return compile(session, graph, NULL, 0, out_plan);
}

pd_status *pd_plan_compile_function(pd_session *session, const Tensorflow__FunctionDefLibrary *library,
                                    const Tensorflow__NameAttrList *call, int device, pd_plan **out_plan) {
  // The one node is where the search for unsupported ops starts.
  Tensorflow__NodeDef node = {
      .name = call->name, .op = call->name, .n_attr = call->n_attr, .attr = call->attr};
  Tensorflow__GraphDef graph = {.n_node = 1,
                                .node = &(Tensorflow__NodeDef *){&node},
                                .library = (Tensorflow__FunctionDefLibrary *)library};
  return compile(session, &graph, call, device, out_plan);
}

void pd_plan_use_old_frame_ids(pd_plan *plan) {
  plan->root->has_old_frame_ids = plan->fused_root->has_old_frame_ids = true;
}

static void free_plan(pd_plan *plan) {
  for (uint32_t i = 0; i < plan->kernel_count; i++) pd_kernel_release(plan->kernels[i]);
  pd_hash_table_drain(&plan->sent_keys);
  pd_arena_clear(&plan->arena);
  pd_free(plan);
}

void pd_plan_release(pd_plan *plan) {
  if (!plan || atomic_fetch_sub(&plan->refs, 1) != 1) return;
  pd_catalog_remove(plan);
  for (const pd_function *function = plan->reached; function; function = function->next) {
    if (function->plan && function->plan != plan) free_plan(function->plan);
  }
  free_plan(plan);
}

bool pd_plan_sends(const pd_plan *plan, pd_key key) {
  PD_HASH_EACH_MATCH (entry, &plan->sent_keys, key.hash) {
    if (pd_bytes_equal(PD_CONTAINER_OF(entry, sent_key, entry)->text, key.text)) return true;
  }
  return false;
}
