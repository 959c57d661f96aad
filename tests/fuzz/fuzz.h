// What libFuzzer calls in each NAME_fuzz.c. Its starting inputs are in seeds/NAME/.
#pragma once

#include "common/base/alloc.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// Keeps a large shape in a short input from looking like a leak to the fuzzer.
static inline pd_bytes pd_fuzz_input(const uint8_t *data, size_t size) {
  pd_set_memory_budget(64 * PD_MIB);
  return (pd_bytes){(const char *)data, size};
}
