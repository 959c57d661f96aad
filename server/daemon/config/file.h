// The syntax of a config file: lines of KEY = VALUE, in UTF-8. A value is taken as it is written, or refused.
//
// - An entry may also be `key: value`, `key value`, `--key=value` or `export PARAMD_KEY=value`.
// - A comment is a line that starts with #, ; or //, or a # after a blank and the rest of its line.
// - Single or double quotes keep spaces and #. In double quotes, \" and \\ are escapes. Variables are not
//   expanded.
// - A value goes on over several lines within quotes, after a leading { or [, after a backslash, or indented
//   after a comma.
// - `key =` is the same as leaving the line out. A [paramd] heading is ignored, and there are no others.
// - CRLF or CR, a byte-order mark and a missing last newline make no difference.
#pragma once

#include <stdio.h>

#include "common/base/arena.h"
#include "common/base/status.h"

typedef struct pd_config_entry {
  int line;  // from 1
  pd_bytes key, value;
  bool has_value;  // false for a key on its own
} pd_config_entry;

typedef pd_status *pd_config_entry_fn(void *context, const pd_config_entry *entry);

// Calls `take` for each entry, and stops at the first error, whose message begins with the line. The entries'
// texts are in `arena`.
PD_MUST_USE pd_status *pd_config_parse(pd_bytes content, pd_arena *arena, pd_config_entry_fn *take,
                                       void *context);

// Whether the value begins with a curly quote, which neither this syntax nor a shell takes for a quote.
bool pd_config_is_in_curly_quotes(pd_bytes value);

// Prints the value so that pd_config_parse reads it back, with quotes if it needs them.
void pd_config_print_value(pd_bytes value, FILE *stream);
