// Keeps calls going for the warm-up and the measured time, and counts them.
//
// Each call in flight has a slot. In a closed loop the thread that ends a call starts the slot's next. At a
// fixed rate the calling thread starts them all, and a call that has to wait for a slot is late from the time
// that it was due, so a stall shows in the latency of all that it held up.
#pragma once

#include <signal.h>

#include "client/bench/histogram.h"
#include "client/bench/targets.h"

typedef struct pd_bench_totals {
  uint64_t calls, errors;  // with the warm-up; a call that fails is among both
  pd_status *first_error;

  // Of the successful calls that ended in the measured time.
  pd_histogram latency;
  uint64_t bytes;  // of feeds and fetches
  double seconds;

  double cpu_per_call;  // of the process that --pid names, in nanoseconds
  uint64_t missed;      // calls that were due in the measured time, and found no slot before its end
} pd_bench_totals;

// `totals` starts zeroed. It ends early once `*interrupted` is set. Afterwards the links are disconnected.
PD_MUST_USE pd_status *pd_bench_run_load(pd_bench_targets *targets, const volatile sig_atomic_t *interrupted,
                                         pd_bench_totals *totals);
