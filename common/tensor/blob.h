// An immutable, counted byte string: the element of string, resource and variant tensors.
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

// The element of a variant tensor: an empty blob that owns `value`, which is not NULL. `release` runs on the
// thread that drops the last reference, which may hold any lock. It also stands for the value's type.
// When memory is exhausted, it runs at once and the result is NULL.
PD_MUST_USE pd_blob *pd_variant_new(void *value, void (*release)(void *value));

// The blob's attachment, borrowed, if it is of the type that `release` stands for; else NULL.
static inline void *pd_blob_attachment(const pd_blob *blob, void (*release)(void *value)) {
  return blob && blob->release_attachment == release ? blob->attachment : NULL;
}

static inline pd_blob *pd_blob_retain(pd_blob *blob) {
  if (blob) atomic_fetch_add_explicit(&blob->refs, 1, memory_order_relaxed);
  return blob;
}

static inline pd_bytes pd_blob_bytes(const pd_blob *blob) {
  return blob ? (pd_bytes){blob->bytes, blob->size} : (pd_bytes){"", 0};
}
