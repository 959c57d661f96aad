// One line per event on standard error. Control characters are escaped, so a name that a client chose
// cannot forge a line or drive a terminal. Thread-safe.
#pragma once

#include "common/base/macros.h"

typedef enum pd_log_level { PD_LOG_INFO, PD_LOG_WARNING, PD_LOG_ERROR } pd_log_level;

void pd_log(pd_log_level level, const char *format, ...) PD_PRINTF(2, 3);
