// What the leader of the coordination service knows of each task: whether it is connected, or how it has
// failed. It has no clock or I/O of its own. Thread-safe.
//
// TensorFlow's leader fixes the list of tasks when its first client comes. A daemon outlives jobs of
// different sizes, so here a task is listed when it first calls.
#pragma once

#include <pthread.h>

#include "common/base/hash_table.h"
#include "common/base/status.h"
#include "tensorflow/coordination.pb-c.h"

// The numbers are those of TensorFlow's CoordinatedTaskState.
typedef enum pd_task_state {
  PD_TASK_DISCONNECTED = 2,
  PD_TASK_CONNECTED = 3,
  PD_TASK_FAILED = 4,
} pd_task_state;

typedef struct pd_roster {
  pthread_mutex_t mutex;  // guards the rest
  pd_hash_table tasks;
  int64_t heartbeat_timeout;
  bool allows_restarts;  // A task may register again without having been reset.
} pd_roster;

void pd_roster_init(pd_roster *roster);
void pd_roster_destroy(pd_roster *roster);

void pd_roster_configure(pd_roster *roster, int64_t heartbeat_timeout, bool allows_restarts);

// ABORTED, and the task fails, if it has failed or restarted and may not come back. RESOURCE_EXHAUSTED if
// there are too many tasks.
PD_MUST_USE pd_status *pd_roster_register(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                          uint64_t incarnation, int64_t now);

// ABORTED if the task has failed, or has another incarnation. A task that is not listed had registered with
// this leader before it restarted, and is connected again.
PD_MUST_USE pd_status *pd_roster_note_heartbeat(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                                uint64_t incarnation, int64_t now);

// Forgets the task's failure, and expects no more heartbeats of it. A task that is not listed is fine.
void pd_roster_disconnect(pd_roster *roster, const Tensorflow__CoordinatedTask *name);

// Consumes `failure`. FAILED_PRECONDITION unless the task is connected.
PD_MUST_USE pd_status *pd_roster_fail(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                      pd_status *failure);

// Also gives a new reference to the task's failure, or NULL.
pd_task_state pd_roster_state_of(pd_roster *roster, const Tensorflow__CoordinatedTask *name,
                                 pd_status **out_failure);

// Fails, with UNAVAILABLE, each connected task whose heartbeats have stopped.
void pd_roster_expire(pd_roster *roster, int64_t now);
