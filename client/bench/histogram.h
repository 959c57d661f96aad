// Counts durations in buckets that are under 1% wide, from a nanosecond up. A zeroed one is empty.
#pragma once

#include "common/base/macros.h"

enum {
  PD_HISTOGRAM_STEP_BITS = 7,
  PD_HISTOGRAM_BUCKETS = (64 - PD_HISTOGRAM_STEP_BITS) << PD_HISTOGRAM_STEP_BITS
};

typedef struct pd_histogram {
  uint64_t count;
  int64_t longest;
  double total;
  uint64_t buckets[PD_HISTOGRAM_BUCKETS];
} pd_histogram;

void pd_histogram_add(pd_histogram *histogram, int64_t duration);

// The duration that `fraction` of them do not exceed, rounded up to the end of its bucket. 0 if it is empty.
int64_t pd_histogram_quantile(const pd_histogram *histogram, double fraction);

// How many are in buckets that end at or below `duration`.
uint64_t pd_histogram_count_up_to(const pd_histogram *histogram, int64_t duration);
