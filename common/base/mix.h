// Bits that look random, from any number.
#pragma once

#include <stdint.h>

// One step of SplitMix64, a bijection. Embedding shards and initial rows depend on it, so it can never
// change.
static inline uint64_t pd_mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15U;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
  x = (x ^ x >> 27) * 0x94D049BB133111EBU;
  return x ^ x >> 31;
}
