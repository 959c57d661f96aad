// Regular expressions over UTF-8, with the syntax and the results of RE2, which TensorFlow uses.
//
// All paths through the pattern advance together (Thompson's method), so a search takes time in proportion to
// the text times the pattern, whatever they are. The C library's engine has no such bound and prefers other
// matches, and RE2 has no C interface.
#pragma once

#include "common/base/status.h"

enum { PD_REGEX_MAX_GROUPS = 10 };  // that are recorded, with the whole match as the first

typedef enum pd_regex_code {
  PD_REGEX_IN,      // takes a character that is in one of the `x` ranges that follow
  PD_REGEX_NOT_IN,  // or in none of them
  PD_REGEX_RANGE,   // from `x` to `y`
  PD_REGEX_FORK,    // goes on `x` steps further, or failing that `y`
  PD_REGEX_JUMP,
  PD_REGEX_MARK,    // records the position as bound `x` of the match
  PD_REGEX_ASSERT,  // `x` is '^', '$', 'b' or 'B'
  PD_REGEX_MATCH,
} pd_regex_code;

typedef struct pd_regex_step {
  pd_regex_code code;
  int32_t x, y;
} pd_regex_step;

// Read-only once compiled.
typedef struct pd_regex {
  pd_regex_step *steps;
  size_t count, capacity;
  int32_t groups;
} pd_regex;

// Fills a zeroed regex; clear it either way.
// Errors: INVALID_ARGUMENT; UNIMPLEMENTED for flags such as (?i), and for \p, \C, \Q and octal escapes.
PD_MUST_USE pd_status *pd_regex_compile(pd_regex *regex, pd_bytes pattern);
void pd_regex_clear(pd_regex *regex);

// Where each group begins and ends. Both are 0 for one that took no part.
typedef struct pd_regex_match {
  size_t bounds[2 * PD_REGEX_MAX_GROUPS];
} pd_regex_match;

// Working memory for one thread's searches. Free it with pd_free. NULL when memory is exhausted.
typedef struct pd_matcher pd_matcher;
PD_MUST_USE pd_matcher *pd_matcher_new(const pd_regex *regex);

bool pd_matcher_matches_all(pd_matcher *matcher, pd_bytes text);
bool pd_matcher_find(pd_matcher *matcher, pd_bytes text, size_t from, pd_regex_match *out_match);

// Takes the character at `*at`, which is inside the text. A byte that is not valid UTF-8 gives -1.
int32_t pd_utf8_take(pd_bytes text, size_t *at);
