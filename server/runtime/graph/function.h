// Functions, compiled. The body of each instance becomes a plan, which runs with a call frame.
//
// All that a graph can call is compiled with it, and belongs to its outermost plan. So a run needs no library
// and no lock, and functions that call each other need no counts.
//
// A function is compiled once for each device and binding of its attrs, and those that the graph cannot reach
// may hold anything. A body keeps the nodes that its results and control outputs need, and those that
// TensorFlow calls stateful. An unknown op counts as stateful, so it is refused even if nothing uses it. A
// node runs on the caller's device, unless it names another CPU device that this task has.
#pragma once

#include "common/graph/library.h"
#include "server/runtime/graph/plan.h"

// The types of a function's arguments, or of its results, with lists flattened.
typedef struct pd_function_ports {
  uint32_t count;
  int32_t *dtypes;
  uint32_t *starts;  // of each ArgDef, and then `count`
} pd_function_ports;

typedef struct pd_function {
  const char *name;
  pd_function_ports arguments, results;
  pd_plan *plan;  // set by the end of the compilation
  struct pd_function *next;
} pd_function;

// One compilation. Not thread-safe.
struct pd_compiler {
  pd_session *session;
  pd_library library;
  pd_plan *outermost;
};

// The function's signature is ready at once, and its body is compiled later.
// Errors: those of pd_library_instantiate; INVALID_ARGUMENT; NOT_FOUND for an unsupported type.
PD_MUST_USE pd_status *pd_function_get(pd_compiler *compiler, const Tensorflow__NameAttrList *call,
                                       int device, pd_function **out_function);

// As above, for a kernel's `init` and an item of one of its `func` attrs.
PD_MUST_USE pd_status *pd_function_of_attr(const pd_kernel *kernel, const pd_kernel_setup *setup,
                                           pd_bytes call, pd_function **out_function);

// The function that the node has as its op, or NULL.
const Tensorflow__FunctionDef *pd_compiler_called_by_name(const pd_compiler *compiler,
                                                          const Tensorflow__NodeDef *node);

// Replaces such a node with an equivalent StatefulPartitionedCall, in `arena`.
PD_MUST_USE pd_status *pd_function_spell_out_call(pd_compiler *compiler, int device, pd_arena *arena,
                                                  const Tensorflow__NodeDef **node);

// The instance's body as a graph with _Arg and _Retval nodes, without the nodes that nothing needs. It
// borrows from the library and `arena`.
PD_MUST_USE pd_status *pd_function_body(pd_compiler *compiler, const pd_instance *instance, pd_arena *arena,
                                        Tensorflow__GraphDef *out_graph);

// An _Arg node, or with `input`, which it borrows, a _Retval node. It lives in `arena`.
PD_MUST_USE pd_status *pd_function_border_node(pd_arena *arena, uint32_t index, int32_t dtype, char *input,
                                               Tensorflow__NodeDef **out_node);

// Consumes `status`, and returns it with the function's name. Accepts NULL.
PD_MUST_USE pd_status *pd_function_blame(pd_status *status, const pd_function *function);
