// The random numbers of a load. They are the same in every run.
#pragma once

#include "common/base/macros.h"

// Moves `*state` on.
uint64_t pd_draw_bits(uint64_t *state);

// From 0 up to, but not including, 1.
double pd_draw_fraction(uint64_t *state);

// An id below `rows`, which is below 2^31. The id of rank k is drawn in proportion to k^-exponent, so an
// exponent of 0 is uniform. The frequent ids are spread over the range.
int64_t pd_draw_id(uint64_t *state, int64_t rows, double exponent);
