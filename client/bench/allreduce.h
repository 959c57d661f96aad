// The allreduce workload. Its calls go to all targets in step, so it has a loop and a report of its own.
#pragma once

#include <signal.h>

#include "client/bench/driver.h"

#define PD_BENCH_ALLREDUCE "allreduce"

// INVALID_ARGUMENT for flags that do not fit this workload.
PD_MUST_USE pd_status *pd_bench_allreduce_check(const pd_bench_options *options);

// Measures each size, and prints the report unless it fails. It ends early once `*interrupted` is set.
PD_MUST_USE pd_status *pd_bench_allreduce(const pd_bench_options *options, const pd_bench_driver *driver,
                                          const volatile sig_atomic_t *interrupted);
