// Cancellation: a token that fires once, with a reason, and calls the hooks of whatever is waiting.
//
// Hooks run one at a time on the thread that fires, with no lock held. An operation that can also finish by
// itself removes its hook before it frees anything; the removal waits for a hook that is running elsewhere.
// So never remove a hook while holding a lock that the hook takes.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/base/list.h"
#include "common/base/status.h"

typedef struct pd_cancel_hook pd_cancel_hook;
typedef void pd_cancel_fn(pd_cancel_hook *hook, pd_status *reason);  // `reason` is borrowed

// Embedded in the waiting operation. Zero it before use.
struct pd_cancel_hook {
  pd_link link;
  pd_cancel_fn *run;
};

typedef struct pd_cancel {
  _Atomic(pd_status *) reason;  // NULL until fired
  pthread_mutex_t mutex;
  pthread_cond_t hook_returned;
  pd_list hooks;
  pd_cancel_hook *running;
  pthread_t firing_thread;
} pd_cancel;

void pd_cancel_init(pd_cancel *cancel);
void pd_cancel_destroy(pd_cancel *cancel);

// Consumes `reason`; the first one wins. The caller keeps the token alive until this returns.
void pd_cancel_fire(pd_cancel *cancel, pd_status *reason);

// NULL until the token fires. Borrowed from the token.
static inline pd_status *pd_cancel_reason(pd_cancel *cancel) {
  return atomic_load_explicit(&cancel->reason, memory_order_acquire);
}

// Returns false, and never calls the hook, if the token has already fired.
PD_MUST_USE bool pd_cancel_add(pd_cancel *cancel, pd_cancel_hook *hook, pd_cancel_fn *run);

// As pd_cancel_add, but calls the hook at once if the token has already fired.
void pd_cancel_add_or_run(pd_cancel *cancel, pd_cancel_hook *hook, pd_cancel_fn *run);

// Afterwards the hook is not running on another thread and will not be called. A hook may remove itself,
// and one that was never added may be removed.
void pd_cancel_remove(pd_cancel *cancel, pd_cancel_hook *hook);
