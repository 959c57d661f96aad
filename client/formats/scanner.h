// The tokens that protobuf's text format, a .npy header and a literal have in common: words, quoted strings
// with C's escapes, and punctuation. Spaces and # comments between them are passed over.
#pragma once

#include "common/wire/writer.h"

typedef struct pd_scanner {
  pd_bytes text;  // UTF-8, borrowed
  size_t at;
  size_t token;  // where the token that was looked at last starts, which is what errors point to
} pd_scanner;

enum { PD_SCAN_END = -1 };

// The first byte of the next token, or PD_SCAN_END.
int pd_scan_peek(pd_scanner *scanner);

// Takes the next token if it is this punctuation.
bool pd_scan_accept(pd_scanner *scanner, char mark);
PD_MUST_USE pd_status *pd_scan_expect(pd_scanner *scanner, char mark);

// Takes a name or a number, with its sign. Empty if something else comes next.
pd_bytes pd_scan_word(pd_scanner *scanner);

bool pd_scan_at_string(pd_scanner *scanner);

// Takes one quoted string and appends its bytes.
PD_MUST_USE pd_status *pd_scan_string(pd_scanner *scanner, pd_writer *out_bytes);

// Consumes `status` and puts the token's line and column in front.
PD_MUST_USE pd_status *pd_scan_locate(const pd_scanner *scanner, pd_status *status);
#define pd_scan_error(scanner, ...) pd_scan_locate(scanner, pd_invalid(__VA_ARGS__))

// "expected <wanted>, found <the token>".
PD_MUST_USE pd_status *pd_scan_unexpected(const pd_scanner *scanner, const char *wanted);

// A whole word as a number between `minimum` and `maximum`, in two's complement. "0x" starts a hexadecimal
// one, and with `octal` a 0 starts an octal one.
bool pd_word_to_integer(pd_bytes word, bool octal, int64_t minimum, uint64_t maximum, uint64_t *out_bits);

// Also takes inf, infinity and nan, in any case. A number that is too large becomes infinite.
bool pd_word_to_real(pd_bytes word, double *out_value);

// true, True, t or 1, and their opposites.
bool pd_word_to_bool(pd_bytes word, bool *out_value);
