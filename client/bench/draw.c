#include "client/bench/draw.h"

#include <math.h>

#include "common/base/mix.h"

// A prime above any number of rows, so that multiplying by it permutes them.
#define SPREAD 2654435761

uint64_t pd_draw_bits(uint64_t *state) {
  return pd_mix(++*state);
}

double pd_draw_fraction(uint64_t *state) {
  return ldexp((double)(pd_draw_bits(state) >> 11), -53);
}

// The integral of x^-exponent from 1 to x, and its inverse.
static double area(double x, double exponent) {
  return exponent == 1 ? log(x) : expm1((1 - exponent) * log(x)) / (1 - exponent);
}

static double inverse_area(double y, double exponent) {
  return exp(exponent == 1 ? y : log1p((1 - exponent) * y) / (1 - exponent));
}

// Hörmann and Derflinger's rejection-inversion, which needs no table.
static int64_t zipf_rank(uint64_t *state, int64_t rows, double exponent) {
  double low = area(1.5, exponent) - 1, high = area((double)rows + 0.5, exponent);
  for (;;) {
    double y = low + pd_draw_fraction(state) * (high - low);
    double rank = fmin(fmax(round(inverse_area(y, exponent)), 1), (double)rows);
    if (y >= area(rank + 0.5, exponent) - pow(rank, -exponent)) return (int64_t)rank;
  }
}

int64_t pd_draw_id(uint64_t *state, int64_t rows, double exponent) {
  if (exponent == 0) return (int64_t)(pd_draw_bits(state) % (uint64_t)rows);
  return zipf_rank(state, rows, exponent) * SPREAD % rows;
}
