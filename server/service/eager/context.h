// A context is what one TensorFlow 2 client keeps on this task: a session, tensors and functions.
// Thread-safe.
//
// Clients exit without a word, so a context goes when no call has used it for its keep-alive time. One that
// is closed fails what it still runs, and is freed when that has ended.
#pragma once

#include "server/runtime/runtime.h"
#include "server/service/eager/functions.h"
#include "server/service/eager/handles.h"

typedef struct pd_eager_context {
  // Read-only. The id is also that of the step in which its eager sends and receives meet.
  uint64_t id;
  int64_t keep_alive;  // 0: for ever
  pd_session *session;

  pd_handles handles;
  pd_eager_functions functions;
  pd_programs ops;
  _Atomic uint64_t view;  // counts the updates of its cluster
  _Atomic int64_t last_used;
  atomic_bool closed;
  atomic_int refs;

  pthread_mutex_t mutex;     // guards the next two, and updates
  pd_hash_table open_steps;  // The steps that have had runs, until they are cleaned up.
  pd_list open_steps_by_age;

  pd_hash_entry entry;  // The mutex of pd_eager_contexts guards this and `recency`.
  pd_link recency;
} pd_eager_context;

typedef struct pd_eager_contexts {
  pd_runtime *runtime;
  struct pd_coordination *coordination;  // which a new context may turn on
  pthread_mutex_t changing;              // Held while contexts are made or closed. Take it before `mutex`.
  pthread_mutex_t mutex;                 // guards the next two
  pd_hash_table by_id;
  pd_list by_recency;
} pd_eager_contexts;

typedef struct pd_eager_context_spec {
  uint64_t id, view;
  int64_t keep_alive;
  pd_session_spec session;  // without a handle
  bool closes_others;
} pd_eager_context_spec;

void pd_eager_contexts_init(pd_eager_contexts *contexts, pd_runtime *runtime);
void pd_eager_contexts_destroy(pd_eager_contexts *contexts);

// Gives a new reference. Replaces a context with the same id, unless that has a later view, which is
// INVALID_ARGUMENT. At the limit, closes the least recently used.
PD_MUST_USE pd_status *pd_eager_contexts_create(pd_eager_contexts *contexts,
                                                const pd_eager_context_spec *spec,
                                                pd_eager_context **out_context);

// A new reference. ABORTED if there is none, by which TensorFlow knows that this task has lost its state.
PD_MUST_USE pd_status *pd_eager_contexts_find(pd_eager_contexts *contexts, uint64_t id,
                                              pd_eager_context **out_context);
void pd_eager_context_release(pd_eager_context *context);  // accepts NULL

// Does nothing if the id is unknown, or the context has a later view.
void pd_eager_contexts_close(pd_eager_contexts *contexts, uint64_t id, uint64_t view);

// Closes those whose keep-alive time has run out, except for any that a call is using.
void pd_eager_contexts_expire(pd_eager_contexts *contexts, int64_t now);

// Moves to `view`, which must be the next, and to the optional `cluster`, whose contents it may take.
PD_MUST_USE pd_status *pd_eager_context_update(pd_eager_context *context, uint64_t view, pd_cluster *cluster);

// As pd_step_begin_run. The context remembers the step, and cleans it up when it closes unless
// pd_eager_context_clean_up has done so before.
PD_MUST_USE pd_status *pd_eager_context_begin_run(pd_eager_context *context, int64_t step_id,
                                                  pd_step **out_step);
void pd_eager_context_clean_up(pd_eager_context *context, int64_t step_id);
