// A .npy file that reads must write to one that reads and writes to the same bytes.
#include "client/formats/npy.h"

#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

// Returns the file written again, to be freed, or nothing if it is refused or large.
static pd_bytes rewrite(pd_bytes file) {
  pd_tensor *tensor = NULL;
  FILE *in = fmemopen((void *)file.data, file.size, "r");
  pd_status_release(pd_npy_read(in, &tensor));
  fclose(in);
  char *bytes = NULL;
  size_t size = 0;
  if (tensor && tensor->count < 4096) {
    FILE *out = open_memstream(&bytes, &size);
    if (pd_npy_write(out, tensor)) abort();
    fclose(out);
  }
  pd_tensor_release(tensor);
  return (pd_bytes){bytes, size};
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  pd_bytes first = rewrite(pd_fuzz_input(data, size)), second = first.size ? rewrite(first) : first;
  if (!pd_bytes_equal(first, second)) abort();
  free((void *)first.data);
  free((void *)second.data);
  return 0;
}
