// A TensorProto that decodes must encode to one that decodes to the same bytes.
#include <stdlib.h>

#include "common/tensor/codec.h"
#include "tests/fuzz/fuzz.h"

// Decodes `proto` from two pieces, and returns it encoded again, or NULL.
static char *reencode(pd_bytes proto, size_t *out_size) {
  pd_bytes halves[] = {{proto.data, proto.size / 2},
                       {proto.data + proto.size / 2, proto.size - proto.size / 2}};
  pd_tensor *tensor = NULL;
  pd_status_release(pd_tensor_decode(pd_reader_of_pieces(halves, 2), &tensor));
  char *flat = NULL;
  if (tensor && tensor->count < 4096) {
    pd_writer writer = {0};
    pd_tensor_encode(&writer, tensor);
    *out_size = pd_writer_size(&writer);
    if (*out_size != pd_tensor_encoded_size(tensor)) abort();
    flat = malloc(*out_size);
    pd_writer_flatten(&writer, flat);
    pd_writer_clear(&writer);
  }
  pd_tensor_release(tensor);
  return flat;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  size_t first_size = 0, second_size = 0;
  char *first = reencode(pd_fuzz_input(data, size), &first_size);
  char *second = first ? reencode((pd_bytes){first, first_size}, &second_size) : NULL;
  if (!pd_bytes_equal((pd_bytes){first, first_size}, (pd_bytes){second, second_size})) abort();
  free(first);
  free(second);
  return 0;
}
