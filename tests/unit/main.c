#include <stdio.h>
#include <stdlib.h>

#include "common/base/mix.h"
#include "tests/unit/test.h"

enum { MAX_TESTS = 2048, TIMEOUT_SECONDS = 120 };

static struct {
  const char *file;
  const TTest *test;
  int repeats;
} tests[MAX_TESTS];
static int test_count;

void register_test(const char *file, const TTest *test, int repeats) {
  if (test_count == MAX_TESTS) abort();
  tests[test_count].file = file;
  tests[test_count].test = test;
  tests[test_count++].repeats = repeats;
}

void check_status(pd_status *status, pd_code code, const char *fragment, const char *file, int line) {
  if (pd_status_code(status) != code || !strstr(pd_status_message(status), fragment)) {
    ck_abort_msg("%s:%d: expected %s '%s', got %s '%s'", file, line, pd_code_name(code), fragment,
                 pd_code_name(pd_status_code(status)), pd_status_message(status));
  }
  pd_status_release(status);
}

uint64_t random_below(uint64_t *state, uint64_t limit) {
  return pd_mix(++*state) % limit;
}

int main(void) {
  static char names[MAX_TESTS][48];
  SRunner *runner = srunner_create(NULL);
  TCase *group = NULL;
  for (int i = 0; i < test_count; i++) {
    if (!group || strcmp(tests[i].file, tests[i - 1].file) != 0) {
      const char *base = strrchr(tests[i].file, '/') + 1;
      snprintf(names[i], sizeof names[i], "%.*s", (int)(strlen(base) - strlen("_test.c")), base);
      Suite *suite = suite_create(names[i]);
      group = tcase_create(names[i]);
      tcase_set_timeout(group, TIMEOUT_SECONDS);
      suite_add_tcase(suite, group);
      srunner_add_suite(runner, suite);
    }
    tcase_add_loop_test(group, tests[i].test, 0, tests[i].repeats);
  }
  srunner_run_all(runner, CK_ENV);
  bool passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
  srunner_free(runner);
  return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
