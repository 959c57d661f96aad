// Conversions between float32 and the two 16-bit floats, rounding to nearest even.
#pragma once

#include "common/tensor/dtype.h"

static inline uint32_t pd_float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float pd_float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float pd_bfloat16_to_float(uint16_t value) {
  return pd_float_from_bits((uint32_t)value << 16);
}

static inline uint16_t pd_float_to_bfloat16(float value) {
  uint32_t bits = pd_float_bits(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return (uint16_t)((bits >> 16 & 0x8000) | 0x7FC0);
  return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float pd_float16_to_float(uint16_t value) {
  uint32_t sign = (uint32_t)(value & 0x8000) << 16, magnitude = value & 0x7FFFU;
  if (magnitude >= 0x7C00) return pd_float_from_bits(sign | 0x7F800000 | magnitude << 13);
  if (magnitude < 0x400) return pd_float_from_bits(sign | pd_float_bits((float)magnitude * 0x1p-24F));
  return pd_float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
}

static inline uint16_t pd_float_to_float16(float value) {
  uint32_t sign = pd_float_bits(value) >> 16 & 0x8000, magnitude = pd_float_bits(value) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return (uint16_t)(sign | 0x7E00);
  if (magnitude >= pd_float_bits(65520.0F)) return (uint16_t)(sign | 0x7C00);
  if (magnitude < pd_float_bits(0x1p-14F)) {
    // The last place of 0.5 is that of a subnormal half, so this sum does the rounding.
    return (uint16_t)(sign | (pd_float_bits(pd_float_from_bits(magnitude) + 0.5F) - pd_float_bits(0.5F)));
  }
  return (uint16_t)(sign | (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13);
}

// `dtype` is PD_FLOAT16 or PD_BFLOAT16.
static inline void pd_widen(pd_dtype dtype, float *to, const uint16_t *from, size_t count) {
  for (size_t i = 0; i < count; i++) {
    to[i] = dtype == PD_FLOAT16 ? pd_float16_to_float(from[i]) : pd_bfloat16_to_float(from[i]);
  }
}

static inline void pd_narrow(pd_dtype dtype, uint16_t *to, const float *from, size_t count) {
  for (size_t i = 0; i < count; i++) {
    to[i] = dtype == PD_FLOAT16 ? pd_float_to_float16(from[i]) : pd_float_to_bfloat16(from[i]);
  }
}
