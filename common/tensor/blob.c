#include "common/tensor/blob.h"

#include "common/base/alloc.h"

pd_blob *pd_blob_new(pd_bytes bytes) {
  pd_blob *blob = bytes.size < SIZE_MAX / 2 ? pd_malloc(sizeof *blob + bytes.size + 1) : NULL;
  if (!blob) return NULL;
  *blob = (pd_blob){.refs = 1, .size = bytes.size};
  if (bytes.data) memcpy(blob->bytes, bytes.data, bytes.size);
  blob->bytes[bytes.size] = '\0';
  return blob;
}

void pd_blob_release(pd_blob *blob) {
  if (!blob || atomic_fetch_sub(&blob->refs, 1) != 1) return;
  if (blob->attachment) blob->release_attachment(blob->attachment);
  pd_free(blob);
}

pd_blob *pd_variant_new(void *value, void (*release)(void *value)) {
  pd_blob *blob = pd_blob_new((pd_bytes){0});
  if (!blob) {
    release(value);
    return NULL;
  }
  blob->attachment = value;
  blob->release_attachment = release;
  return blob;
}
