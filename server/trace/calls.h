// Counts of the calls that this process has served, by method. Thread-safe, and never reset.
#pragma once

#include "common/base/status.h"

typedef struct pd_call_meter pd_call_meter;

enum { PD_CODE_COUNT = PD_UNAUTHENTICATED + 1, PD_LATENCY_BUCKETS = 24 };

// The nanoseconds that a call in this bucket takes at most: 8 us, doubled each time. The last has no bound.
static inline int64_t pd_latency_bound(int bucket) {
  return (int64_t)8000 << bucket;
}

// The meter of a method, whose name is a string literal. Meters last as long as the process.
pd_call_meter *pd_call_meter_of(const char *method);

// As each message comes or goes, so that a long stream shows before it ends.
void pd_call_meter_move(pd_call_meter *meter, size_t received, size_t sent);

// Counts a call that has ended, and gives it to the profiler with the `bytes` that it moved in all. Borrows
// `status`.
void pd_call_meter_end(pd_call_meter *meter, int64_t start, const pd_status *status, size_t bytes);

typedef struct pd_call_counts {
  const char *method;
  uint64_t calls, nanoseconds, received_bytes, sent_bytes;
  uint64_t by_latency[PD_LATENCY_BUCKETS];  // add up to `calls`
  uint64_t errors[PD_CODE_COUNT];
} pd_call_counts;

// Returns false if there is no meter with this index.
bool pd_call_meter_read(size_t index, pd_call_counts *out_counts);
