// Holds a daemon's numbered changes back for a bounded time, so that a save can bring all shards to one
// moment. Thread-safe, but one thread at a time closes it, waits and opens it.
//
// Each daemon closes its barrier, and lists the changes that it has applied lately. The saving client sends
// all of them the union of the lists. Each lets just those changes through, begins its scans once it has them
// all, and opens the barrier.
//
// While it is open, a change only counts itself in and out, in its thread's bank. A closed barrier opens by
// itself at its deadline, on a thread of its own, whatever has become of the save.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/base/bank.h"
#include "common/embedding/applied.h"
#include "server/base/pool.h"
#include "server/service/tables/request.h"

// Embedded in a call, and zeroed at first.
typedef struct pd_barrier_pass {
  pd_task task;
  const pd_table_request *request;
  atomic_int *counted_in;  // NULL unless the call has passed
} pd_barrier_pass;

// The companions (see wire.h) of the changes that were applied in one period.
typedef struct pd_companion_list {
  pd_applied_list applied;
  size_t merged_count;
  int64_t first_at, last_at;
} pd_companion_list;

typedef struct pd_barrier {
  pd_pool *pool;
  atomic_bool is_closed;

  pthread_mutex_t mutex;  // guards the rest, apart from the banks
  pthread_cond_t changed;
  int64_t deadline;
  bool holds_runs;
  const pd_applied_list *admitted;  // NULL until it is known
  pd_list held_changes, held_runs;
  pd_companion_list companions, older_companions;

  // Only for the thread that closes it.
  pthread_t timer;
  bool has_timer;

  // The changes that have passed and not left.
  struct {
    char padding[PD_CACHE_LINE - sizeof(atomic_int)];
    atomic_int count;
  } banks[PD_BANKS];
} pd_barrier;

void pd_barrier_init(pd_barrier *barrier, pd_pool *pool);
void pd_barrier_destroy(pd_barrier *barrier);  // once it is open, and all calls have ended

// ---- For calls ----

// Returns false if the change is held back. `again` is then called on the pool, and should enter again.
PD_MUST_USE bool pd_barrier_enter(pd_barrier *barrier, pd_barrier_pass *pass, const pd_table_request *request,
                                  void (*again)(pd_task *task));

// Accepts a pass that has not entered.
void pd_barrier_leave(pd_barrier *barrier, pd_barrier_pass *pass, bool was_applied);

// The run of a graph only waits to start. Returns true if `run` will be called on the pool later.
PD_MUST_USE bool pd_barrier_holds_run(pd_barrier *barrier, pd_task *task, void (*run)(pd_task *task));

// ---- For a save ----

// It must be open. After `duration` it is open again.
PD_MUST_USE pd_status *pd_barrier_close(pd_barrier *barrier, int64_t duration, bool holds_runs);

// Lets the changes in this list pass, which has been merged, and lasts until pd_barrier_open.
void pd_barrier_admit(pd_barrier *barrier, const pd_applied_list *applied);

// Waits until no change is in flight and `is_ready`, which is optional. Returns false if it opens first.
PD_MUST_USE bool pd_barrier_await(pd_barrier *barrier, bool (*is_ready)(void *context), void *context);

// Returns whether it was still closed.
bool pd_barrier_open(pd_barrier *barrier);

// Adds the companions of the changes since `since`, a pd_now, and perhaps of some before.
PD_MUST_USE pd_status *pd_barrier_list_companions(pd_barrier *barrier, int64_t since, pd_applied_list *list);
