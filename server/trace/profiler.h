// The process's profiler: one recording at a time, of whatever any layer reports. Thread-safe.
//
// An idle profiler costs one load where an event might be. A recording copies what it is told into buffers of
// its own, one for each thread, so it outlives the steps, graphs and contexts that it saw. Each distinct name
// is stored once in each buffer, with totals that go on counting when the buffer is full.
#pragma once

#include <stdatomic.h>

#include "common/base/status.h"

typedef enum pd_profile_level { PD_PROFILE_OFF, PD_PROFILE_EXPENSIVE, PD_PROFILE_ALL } pd_profile_level;

// The numbers are those of paramd.v1.EventKind.
typedef enum pd_event_kind {
  PD_EVENT_OP = 1,
  PD_EVENT_RUN,  // of a graph, a function or an eager op
  PD_EVENT_CALL,
  PD_EVENT_TRANSFER,
  PD_EVENT_COLLECTIVE,
  PD_EVENT_KINDS,
} pd_event_kind;

// The texts are borrowed, and optional.
typedef struct pd_event {
  pd_event_kind kind;
  pd_bytes name;         // of the node, function, method or tensor
  const char *op;        // or, for a transfer, the method that made it
  const char *function;  // that the node is in
  int device;
  int64_t step_id, start, end;
  size_t bytes;
  bool is_async;  // it did not hold the thread, so it may overlap others
} pd_event;

extern _Atomic(pd_profile_level) pd_current_profile_level;

// Check it before the work of making an event.
static inline pd_profile_level pd_profile_level_now(void) {
  return atomic_load_explicit(&pd_current_profile_level, memory_order_relaxed);
}

// Call it on the thread where the event ended. Any other lock may be held.
void pd_profile_record(const pd_event *event);

// ---- Control. Only the `owner` that started a recording, any pointer, can stop or collect it. ----

typedef struct pd_recording pd_recording;

enum { PD_DEFAULT_THREAD_EVENTS = 250000, PD_MAX_PROFILE_EVENTS = 2000000 };

typedef struct pd_profile_options {
  pd_profile_level level;
  size_t max_thread_events;
  int64_t max_duration;  // after which it stops by itself
} pd_profile_options;

// Discards a recording that was stopped and never collected. FAILED_PRECONDITION if one is going on.
PD_MUST_USE pd_status *pd_profile_start(const void *owner, const pd_profile_options *options);

// FAILED_PRECONDITION if there is nothing to stop. A recording that stopped by itself can be stopped once.
PD_MUST_USE pd_status *pd_profile_stop(const void *owner);

// Stops the recording if need be, and hands it over. FAILED_PRECONDITION if there is none.
PD_MUST_USE pd_status *pd_profile_collect(const void *owner, pd_recording **out_recording);

// Stops a recording that is past its duration, and frees one that has long waited to be collected. INT64_MAX
// ends both.
void pd_profile_expire(int64_t now);

// What the profiler holds now.
size_t pd_profile_bytes(void);
