// Prints what a load measured, for people or as JSON.
#pragma once

#include "client/bench/load.h"

void pd_bench_report(const pd_bench_options *options, const pd_bench_totals *totals);
