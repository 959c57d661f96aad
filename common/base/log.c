#include "common/base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/text.h"

enum { MAX_MESSAGE = 2400, LONGEST_ESCAPE = 6, MAX_LINE = LONGEST_ESCAPE * MAX_MESSAGE + 128 };

static const struct {
  const char *name;
  int priority;  // syslog's
} levels[] = {{"debug", 7}, {"info", 6}, {"warning", 4}, {"error", 3}};

static _Atomic(pd_log_level) lowest_level = PD_LOG_INFO;
static _Atomic(pd_log_format) line_format = PD_LOG_AUTO;

void pd_log_configure(pd_log_level lowest, pd_log_format format) {
  lowest_level = lowest;
  line_format = format;
}

// systemd names the journal's stream by device and inode, since a child may inherit the variable without it.
static bool goes_to_journal(void) {
  const char *stream = getenv("JOURNAL_STREAM");
  struct stat file;
  if (!stream || fstat(STDERR_FILENO, &file) != 0) return false;
  char own[48];
  snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
  return strcmp(stream, own) == 0;
}

static int start_line(char *line, pd_log_level level, pd_log_format format) {
  if (format == PD_LOG_JOURNAL) return snprintf(line, MAX_LINE, "<%d>", levels[level].priority);
  struct timespec now;
  struct tm calendar;
  char seconds[32];
  clock_gettime(CLOCK_REALTIME, &now);
  strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &calendar));
  return snprintf(
      line, MAX_LINE,
      format == PD_LOG_JSON ? "{\"time\":\"%s.%03ldZ\",\"level\":\"%s\",\"message\":\"" : "%s.%03ldZ %s: ",
      seconds, now.tv_nsec / 1000000, levels[level].name);
}

// The character at `*at` if it is a control, ends a line or turns the direction of text; `*at` is then moved
// to its last byte. Else 0.
static unsigned take_control(const uint8_t **at) {
  const uint8_t *bytes = *at;
  if (bytes[0] < 0x20 || bytes[0] == 0x7F) return bytes[0];
  if (bytes[0] == 0xC2 && bytes[1] < 0xA0) return *++*at;
  if (bytes[0] != 0xE2) return 0;
  unsigned code = 0x2000U | (bytes[1] & 0x3FU) << 6 | (bytes[2] & 0x3FU);
  if (!(code >= 0x2028 && code <= 0x202E) && !(code >= 0x2066 && code <= 0x2069)) return 0;
  *at += 2;
  return code;
}

// Allocates nothing, so that it can report that memory has run out.
void pd_log(pd_log_level level, const char *format, ...) {
  if (level < lowest_level) return;
  char message[MAX_MESSAGE], line[MAX_LINE];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  pd_text_make_utf8(message, strlen(message));

  pd_log_format style = line_format;
  if (style == PD_LOG_AUTO) style = goes_to_journal() ? PD_LOG_JOURNAL : PD_LOG_TEXT;
  bool is_json = style == PD_LOG_JSON;
  char *end = line + start_line(line, level, style);
  for (const uint8_t *at = (const uint8_t *)message; *at; at++) {
    unsigned control = take_control(&at);
    if (control) {
      end += snprintf(end, LONGEST_ESCAPE + 1, is_json || control > 0xFF ? "\\u%04x" : "\\x%02x", control);
      continue;
    }
    if (is_json && (*at == '"' || *at == '\\')) *end++ = '\\';
    *end++ = (char)*at;
  }
  end = stpcpy(end, is_json ? "\"}\n" : "\n");
  fwrite(line, 1, (size_t)(end - line), stderr);
}
