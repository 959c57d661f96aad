// UTF-8, and the other encodings that editors and shells save text in.
#pragma once

#include "common/wire/writer.h"

// Returns false, and writes nothing, for a surrogate or a number beyond Unicode.
bool pd_write_utf8(pd_writer *writer, uint32_t code);

// Removes one character from the front of `*text`. Returns false, and removes nothing, if there is no valid
// one.
bool pd_read_utf8(pd_bytes *text, uint32_t *out_code);

// Gives `bytes` without a byte-order mark and, if they are UTF-16 or UTF-32, as UTF-8 in `storage`. Anything
// else is passed on as it is.
PD_MUST_USE pd_status *pd_unicode_to_utf8(pd_bytes bytes, pd_writer *storage, pd_bytes *out_text);
