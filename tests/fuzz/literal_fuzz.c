// Any text is read or refused, as each type.
#include "client/formats/literal.h"

#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  for (pd_dtype dtype = PD_DTYPE_INVALID; dtype < PD_DTYPE_COUNT; dtype++) {
    pd_tensor *tensor = NULL;
    pd_status_release(pd_literal_parse(pd_fuzz_input(data, size), dtype, &tensor));
    if (tensor && (tensor->dtype != dtype || (size_t)tensor->count > size + 1)) abort();
    pd_tensor_release(tensor);
  }
  return 0;
}
