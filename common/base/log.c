#include "common/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "common/base/text.h"

enum { MAX_MESSAGE = 2400 };

void pd_log(pd_log_level level, const char *format, ...) {
  static const char *const level_names[] = {"info", "warning", "error"};
  char message[MAX_MESSAGE], line[4 * MAX_MESSAGE + 64];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  pd_text_make_utf8(message, strlen(message));

  struct timespec now;
  struct tm calendar;
  clock_gettime(CLOCK_REALTIME, &now);
  size_t size = strftime(line, sizeof line, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &calendar));
  size += (size_t)snprintf(line + size, sizeof line - size, ".%03ldZ %s: ", now.tv_nsec / 1000000,
                           level_names[level]);
  for (const uint8_t *at = (const uint8_t *)message; *at; at++) {
    bool is_c1_control = at[0] == 0xC2 && at[1] < 0xA0;
    at += is_c1_control;
    if (is_c1_control || *at < 0x20 || *at == 0x7F) {
      size += (size_t)snprintf(line + size, sizeof line - size, "\\x%02x", *at);
    } else {
      line[size++] = (char)*at;
    }
  }
  line[size++] = '\n';
  fwrite(line, 1, size, stderr);
}
