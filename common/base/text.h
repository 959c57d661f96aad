// Scanning and cleaning text that came from outside.
#pragma once

#include "common/base/macros.h"

// Removes `prefix` from the front of `*text` if it is there.
bool pd_text_skip(pd_bytes *text, const char *prefix);

// Removes and returns everything before the first `separator`, and removes that too.
// Without a separator it takes the whole text.
pd_bytes pd_text_take(pd_bytes *text, char separator);

pd_bytes pd_text_trim(pd_bytes text);

// Accepts decimal digits only, with a value of at most `limit`.
bool pd_text_to_number(pd_bytes text, uint64_t limit, uint64_t *out_value);

// Replaces each NUL and each byte that is not part of valid UTF-8 with '?'.
void pd_text_make_utf8(char *text, size_t size);
