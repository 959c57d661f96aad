// The special functions that the C library lacks. Each takes a bounded time, and outside its domain gives
// what TensorFlow does, which is mostly NaN.
#pragma once

// Unlike lgamma, this writes to no global.
double pd_log_gamma(double x);

double pd_digamma(double x);
double pd_polygamma(double order, double x);
double pd_hurwitz_zeta(double x, double q);

// The inverses of erf and of the standard normal distribution function.
double pd_inverse_erf(double y);
double pd_normal_quantile(double probability);

// The regularised incomplete functions.
double pd_lower_gamma(double a, double x);
double pd_upper_gamma(double a, double x);
double pd_incomplete_beta(double a, double b, double x);

// The derivative of pd_lower_gamma by a, and that of a gamma-distributed sample by its shape.
double pd_lower_gamma_slope(double a, double x);
double pd_gamma_sample_slope(double a, double sample);

// Bessel functions of order 0 or 1.
double pd_bessel_j(int order, double x);
double pd_bessel_y(int order, double x);

// The modified ones, scaled: I times exp(-|x|), and K times exp(x).
double pd_scaled_bessel_i(int order, double x);
double pd_scaled_bessel_k(int order, double x);
