// One line per event on standard error. Control characters are escaped, so a name that a client chose
// cannot forge a line or drive a terminal. Thread-safe.
#pragma once

#include "common/base/macros.h"

typedef enum pd_log_level { PD_LOG_DEBUG, PD_LOG_INFO, PD_LOG_WARNING, PD_LOG_ERROR } pd_log_level;

typedef enum pd_log_format {
  PD_LOG_AUTO,  // the journal's if standard error goes there, else text
  PD_LOG_TEXT,
  PD_LOG_JSON,
  PD_LOG_JOURNAL,  // a priority in front, and no time
} pd_log_format;

// Until then the log has PD_LOG_INFO and above, in the format PD_LOG_AUTO.
void pd_log_configure(pd_log_level lowest, pd_log_format format);

void pd_log(pd_log_level level, const char *format, ...) PD_PRINTF(2, 3);
