#include "common/base/log_limit.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/base/system.h"

#define PERIOD (60 * PD_SECOND)
enum { LINES_PER_PERIOD = 10, MAX_TEXT = 2048 };

void pd_log_limited(pd_log_limit *limit, pd_log_level level, const char *format, ...) {
  int64_t now = pd_now(), end = limit->period_end, left_out = 0;
  if (now >= end && atomic_compare_exchange_strong(&limit->period_end, &end, now + PERIOD))
    left_out = atomic_exchange(&limit->events, 0) - LINES_PER_PERIOD;
  if (atomic_fetch_add(&limit->events, 1) >= LINES_PER_PERIOD) return;
  char text[MAX_TEXT];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (left_out > 0) {
    pd_log(level, "%s (%" PRId64 " like it were not logged)", text, left_out);
  } else {
    pd_log(level, "%s", text);
  }
}
