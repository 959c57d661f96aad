// Each file registers its own tests with TEST; main.c makes a suite of each file.
#pragma once

#include <check.h>

#include "common/base/status.h"

void register_test(const char *file, const TTest *test, int repeats);

// The body runs `repeats` times, each in a process of its own, with `_i` counting from 0.
#define LOOP_TEST(name, repeats)                                   \
  static void name(int _i);                                        \
  __attribute__((constructor)) static void register_##name(void) { \
    static const TTest test = {#name, name, __FILE__, __LINE__};   \
    register_test(__FILE__, &test, repeats);                       \
  }                                                                \
  static void name(PD_UNUSED int _i)

// For the repeats of a long test that has few threads or none. TSan makes it ten times slower, and needs only
// some.
#ifdef __SANITIZE_THREAD__
#define FEWER_UNDER_TSAN(repeats) (((repeats) + 2) / 3)
#else
#define FEWER_UNDER_TSAN(repeats) (repeats)
#endif

#define TEST(name) LOOP_TEST(name, 1)

// Both consume the status.
#define ASSERT_OK(expression) check_status(expression, PD_OK, "", __FILE__, __LINE__)
#define ASSERT_ERROR(expression, code, fragment) check_status(expression, code, fragment, __FILE__, __LINE__)
void check_status(pd_status *status, pd_code code, const char *fragment, const char *file, int line);

// A seeded number in [0, limit).
uint64_t random_below(uint64_t *state, uint64_t limit);
