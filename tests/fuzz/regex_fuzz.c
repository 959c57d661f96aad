// The input is a pattern, a newline and a text. Matches must lie in the text, and a text that matches as a
// whole must have a match at its start.
#include <stdlib.h>

#include "common/base/text.h"
#include "server/kernels/text/regex.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  pd_bytes text = pd_fuzz_input(data, PD_MIN(size, 256));
  pd_regex regex = {0};
  pd_status *status = pd_regex_compile(&regex, pd_text_take(&text, '\n'));
  pd_matcher *matcher = status ? NULL : pd_matcher_new(&regex);
  if (matcher) {
    pd_regex_match match = {{0}};
    bool found = pd_matcher_find(matcher, text, 0, &match);
    for (size_t i = 0; i < PD_COUNT_OF(match.bounds); i += 2) {
      if (match.bounds[i] > match.bounds[i + 1] || match.bounds[i + 1] > text.size) abort();
    }
    if (pd_matcher_matches_all(matcher, text) && (!found || match.bounds[0])) abort();
  }
  pd_free(matcher);
  pd_status_release(status);
  pd_regex_clear(&regex);
  return 0;
}
