#include "common/tensor/shape.h"

#include <inttypes.h>
#include <stdio.h>

pd_status *pd_dims_count(pd_dims dims, int64_t *out_count) {
  PD_REQUIRE(dims.rank >= 0, "a tensor cannot have an unknown rank");
  PD_REQUIRE(dims.rank <= PD_MAX_RANK, "a shape has %d dimensions, and the limit is %d", dims.rank,
             PD_MAX_RANK);
  int64_t product = 1;
  bool empty = false;
  for (int i = 0; i < dims.rank; i++) {
    PD_REQUIRE(dims.sizes[i] >= 0, "the shape %s has a negative size", PD_DIMS_TEXT(dims));
    empty |= dims.sizes[i] == 0;
    PD_REQUIRE(!__builtin_mul_overflow(product, PD_MAX(dims.sizes[i], 1), &product),
               "the shape %s has too many elements", PD_DIMS_TEXT(dims));
  }
  *out_count = empty ? 0 : product;
  return NULL;
}

bool pd_dims_match(pd_dims pattern, pd_dims dims) {
  if (pattern.rank < 0) return true;
  if (pattern.rank != dims.rank) return false;
  for (int i = 0; i < dims.rank; i++) {
    if (pattern.sizes[i] != -1 && pattern.sizes[i] != dims.sizes[i]) return false;
  }
  return true;
}

const char *pd_dims_format(pd_dims dims, pd_dims_text *buffer) {
  if (dims.rank < 0) return "<unknown>";
  enum { ROOM_FOR_ONE_MORE = 32 };
  char *at = buffer->text, *end = buffer->text + sizeof buffer->text;
  *at++ = '[';
  int shown = 0;
  for (; shown < PD_MIN(dims.rank, PD_MAX_RANK) && end - at > ROOM_FOR_ONE_MORE; shown++) {
    at += snprintf(at, (size_t)(end - at), "%s%" PRId64, shown ? "," : "", dims.sizes[shown]);
  }
  snprintf(at, (size_t)(end - at), "%s]", shown < dims.rank ? ",..." : "");
  return buffer->text;
}
