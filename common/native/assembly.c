#include "common/native/assembly.h"

#include <inttypes.h>

size_t pd_assembly_bytes(const pd_chunk *chunk, size_t data_size) {
  if (chunk->dead || !pd_dtype_in(chunk->dtype, PD_ALL_DTYPES)) return 0;
  if (chunk->size) return chunk->size;
  if (pd_dtype_has_blobs((pd_dtype)chunk->dtype)) return data_size;
  size_t size;
  pd_status *status = pd_tensor_count_bytes((pd_dtype)chunk->dtype, pd_shape_dims(&chunk->shape), &size);
  if (status) size = 0;
  pd_status_release(status);
  return size;
}

pd_status *pd_assembly_begin(pd_assembly *assembly, const pd_chunk *chunk, size_t data_size,
                             pd_arena *arena) {
  PD_REQUIRE(!assembly->started, "it is given twice");
  PD_REQUIRE(pd_chunk_is_first(chunk), "its first chunk has no dtype");
  assembly->started = true;
  assembly->dead = chunk->dead;
  if (chunk->dead) return NULL;
  PD_REQUIRE(pd_dtype_in(chunk->dtype, PD_ALL_DTYPES) && chunk->dtype != PD_VARIANT,
             "its type number, %" PRId64 ", is not supported", chunk->dtype);
  assembly->dtype = (pd_dtype)chunk->dtype;
  pd_dims dims = pd_shape_dims(&chunk->shape);
  PD_TRY(pd_tensor_count_bytes(assembly->dtype, dims, &assembly->size));
  if (pd_dtype_has_blobs(assembly->dtype)) assembly->size = chunk->size ? chunk->size : data_size;
  PD_REQUIRE(!chunk->size || chunk->size == assembly->size,
             "it has %" PRIu64 " bytes, and a %s tensor of shape %s needs %zu", chunk->size,
             pd_dtype_name(assembly->dtype), PD_DIMS_TEXT(dims), assembly->size);
  if (!dims.rank) return NULL;
  int64_t *sizes = pd_arena_alloc(arena, (size_t)dims.rank, sizeof *sizes);
  if (!sizes) return pd_out_of_memory();
  assembly->dims = (pd_dims){dims.rank, memcpy(sizes, dims.sizes, (size_t)dims.rank * sizeof *sizes)};
  return NULL;
}

static pd_status *wrong_size(const pd_assembly *assembly, size_t size) {
  PD_REQUIRE(!assembly->dead, "it is dead, and yet has content");
  return pd_invalid("it has %zu bytes, and this %s tensor of shape %s needs %zu", size,
                    pd_dtype_name(assembly->dtype), PD_DIMS_TEXT(assembly->dims), assembly->size);
}

pd_status *pd_assembly_claim(pd_assembly *assembly, size_t size, char **out_space) {
  *out_space = NULL;
  if (size > assembly->size - assembly->claimed) return wrong_size(assembly, assembly->claimed + size);
  if (assembly->dead) return NULL;
  if (!assembly->data) {
    bool encoded = pd_dtype_has_blobs(assembly->dtype);
    PD_TRY(pd_tensor_new(encoded ? PD_UINT8 : assembly->dtype,
                         encoded ? PD_DIMS((int64_t)assembly->size) : assembly->dims, &assembly->storage));
    assembly->data = assembly->storage->data;
  }
  *out_space = assembly->data + assembly->claimed;
  assembly->claimed += size;
  return NULL;
}

pd_status *pd_assembly_finish(pd_assembly *assembly, pd_tensor **out_tensor) {
  *out_tensor = NULL;
  if (assembly->claimed != assembly->size) return wrong_size(assembly, assembly->claimed);
  if (assembly->dead) return NULL;
  if (pd_dtype_has_blobs(assembly->dtype)) {
    return pd_content_decode(assembly->dtype, assembly->dims,
                             pd_reader_of((pd_bytes){assembly->data, assembly->size}), out_tensor);
  }
  if (assembly->dtype == PD_BOOL) {
    for (size_t i = 0; i < assembly->size; i++) assembly->data[i] = (char)(assembly->data[i] != 0);
  }
  *out_tensor = assembly->storage;
  assembly->storage = NULL;
  return NULL;
}

void pd_assembly_clear(pd_assembly *assembly) {
  pd_tensor_release(assembly->storage);
  assembly->storage = NULL;
}
