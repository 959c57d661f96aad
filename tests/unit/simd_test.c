// Each instruction set's loops, at every length around their width.
#include "server/kernels/simd/simd.h"

#include <math.h>

#include "tests/unit/test.h"

enum { LONGEST = 70, ARRAYS = 5 };

static const pd_simd_loops *variant(int index) {
  return index ? pd_simd : &pd_simd_portable;
}

static void fill(float arrays[ARRAYS][LONGEST], uint64_t seed) {
  for (int i = 0; i < ARRAYS * LONGEST; i++)
    arrays[i / LONGEST][i % LONGEST] = 0.5F + (float)random_below(&seed, 1000) / 1000;
}

LOOP_TEST(elementwise_loops_are_exact_and_work_in_place, 2) {
  for (size_t count = 0; count < LONGEST; count++) {
    for (int op = 1; op < PD_HOT_BINARY_COUNT + PD_HOT_UNARY_COUNT - 1; op++) {
      float before[ARRAYS][LONGEST], after[ARRAYS][LONGEST];
      fill(before, count);
      fill(after, count);
      pd_operands operands = (pd_operands)(count % 3);
      int out = operands == PD_X_FIXED && op < PD_HOT_BINARY_COUNT;
      if (op < PD_HOT_BINARY_COUNT) {
        variant(_i)->binary[op](after[out], after[0], after[1], count, operands);
      } else {
        variant(_i)->unary[op - PD_HOT_BINARY_COUNT + 1](after[0], after[0], count);
      }
      for (size_t i = 0; i < LONGEST; i++) {
        float x = before[0][out ? 0 : i], y = before[1][operands == PD_Y_FIXED ? 0 : i];
        const float results[] = {0,           x + y,       x - y,    x * y,       x / y,
                                 fminf(x, y), fmaxf(x, y), sqrtf(x), 1 / sqrtf(x)};
        if (after[out][i] != (i < count ? results[op] : before[out][i]))
          ck_abort_msg("op %d, %zu of %zu", op, i, count);
      }
    }
  }
}

LOOP_TEST(rules_agree_with_float64, 2 * PD_RULE_COUNT) {
  pd_rule rule = (pd_rule)(_i / 2);
  float narrow_values[PD_HYPER_COUNT];
  double wide_values[PD_HYPER_COUNT];
  for (int i = 0; i < PD_HYPER_COUNT; i++)
    wide_values[i] = narrow_values[i] = i == PD_HYPER_lr_power ? -0.5F : i == PD_HYPER_epsilon ? 2 : 0.25F;
  for (size_t count = 0; count < LONGEST; count++) {
    float narrow[ARRAYS][LONGEST];
    double wide[ARRAYS][LONGEST];
    fill(narrow, count);
    for (int i = 0; i < ARRAYS * LONGEST; i++)
      wide[i / LONGEST][i % LONGEST] = narrow[i / LONGEST][i % LONGEST];
    pd_rule_settings settings = {narrow_values, count % 2, count % 3, count % 5};
    variant(_i % 2)->rules[rule]((void *[]){narrow[0], narrow[1], narrow[2], narrow[3]}, narrow[4], count,
                                 &settings);
    settings.hyperparameters = wide_values;
    pd_rule_loop_for(rule, PD_FLOAT64)((void *[]){wide[0], wide[1], wide[2], wide[3]}, wide[4], count,
                                       &settings);
    for (int i = 0; i < ARRAYS * LONGEST; i++) {
      if (!(fabs(wide[i / LONGEST][i % LONGEST] - narrow[i / LONGEST][i % LONGEST]) < 1e-5))
        ck_abort_msg("%d of %zu", i, count);
    }
  }
}
