// Logging for events that a peer can repeat at will. Thread-safe.
#pragma once

#include <stdatomic.h>

#include "common/base/log.h"

// One for each kind of event. Zeroed at first.
typedef struct pd_log_limit {
  _Atomic int64_t period_end, events;
} pd_log_limit;

// Logs the first ten events of each minute. The next line to be logged says how many were left out.
void pd_log_limited(pd_log_limit *limit, pd_log_level level, const char *format, ...) PD_PRINTF(3, 4);
