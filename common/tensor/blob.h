// An immutable, counted byte string: the element of string and resource tensors.
//
// NULL is the empty string, so zeroed memory is a valid tensor, and copying an element cannot fail.
#pragma once

#include <stdatomic.h>

#include "common/base/macros.h"

typedef struct pd_blob {
  _Atomic int64_t refs;
  size_t size;
  // What the blob keeps alive, if anything: the handle of an anonymous resource owns that resource.
  void *attachment;
  void (*release_attachment)(void *attachment);
  char bytes[];  // followed by a terminator
} pd_blob;

// With `bytes.data` NULL the caller fills in the bytes. Returns NULL when memory is exhausted.
PD_MUST_USE pd_blob *pd_blob_new(pd_bytes bytes);

void pd_blob_release(pd_blob *blob);

static inline pd_blob *pd_blob_retain(pd_blob *blob) {
  if (blob) atomic_fetch_add_explicit(&blob->refs, 1, memory_order_relaxed);
  return blob;
}

static inline pd_bytes pd_blob_bytes(const pd_blob *blob) {
  return blob ? (pd_bytes){blob->bytes, blob->size} : (pd_bytes){"", 0};
}
