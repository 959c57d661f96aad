#include "client/tensorflow/tf_string.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the tag is elsewhere on a big-endian processor");

enum { SMALL, LARGE, OFFSET, VIEW };
enum { TAG_BITS = 2, TAG_MASK = 3 };

const char *pd_tf_string_bytes(const pd_tf_string *string, size_t *out_size) {
  switch (string->small.tagged_size & TAG_MASK) {
    case SMALL: *out_size = string->small.tagged_size >> TAG_BITS; return string->small.bytes;
    case LARGE: *out_size = string->large.tagged_size >> TAG_BITS; return string->large.bytes;
    case OFFSET:
      *out_size = string->offset.tagged_size >> TAG_BITS;
      return (const char *)string + string->offset.distance;
    default: *out_size = string->view.tagged_size >> TAG_BITS; return string->view.bytes;
  }
}

bool pd_tf_string_fill(pd_tf_string *string, const void *bytes, size_t size) {
  char *copy;
  if (size < sizeof string->small.bytes) {
    copy = string->small.bytes;
    string->small.tagged_size = (uint8_t)(size << TAG_BITS | SMALL);
  } else {
    copy = malloc(size + 1);
    if (!copy) return false;
    string->large.tagged_size = size << TAG_BITS | LARGE;
    string->large.capacity = size;
    string->large.bytes = copy;
  }
  memcpy(copy, bytes, size);
  copy[size] = '\0';
  return true;
}
