// A tensor on its way in. Its storage is allocated from the first chunk, and content is read straight into
// it. Errors speak of "it"; the caller puts the tensor's name in front.
#pragma once

#include "common/native/chunk.h"

// Zeroed at first.
typedef struct pd_assembly {
  bool started, dead;
  pd_dtype dtype;
  pd_dims dims;
  size_t size, claimed;  // bytes of content: all, and those that chunks have announced
  char *data;
  pd_tensor *storage;  // behind `data`, unless the caller has set that
} pd_assembly;

static inline bool pd_chunk_is_first(const pd_chunk *chunk) {
  return chunk->dtype || chunk->dead;
}

// The storage that the chunk, which brings `data_size` bytes, makes necessary: 0 unless it is a sound first
// one.
size_t pd_assembly_bytes(const pd_chunk *chunk, size_t data_size);

// Checks the description in the first chunk, which brings `data_size` bytes. `dims` goes in the arena.
PD_MUST_USE pd_status *pd_assembly_begin(pd_assembly *assembly, const pd_chunk *chunk, size_t data_size,
                                         pd_arena *arena);

// Where a chunk's `size` bytes go. Allocates the storage, unless `data` is set.
PD_MUST_USE pd_status *pd_assembly_claim(pd_assembly *assembly, size_t size, char **out_space);

// Takes the tensor, or NULL if it is dead, from an assembly with its own storage. Fails unless it is whole.
PD_MUST_USE pd_status *pd_assembly_finish(pd_assembly *assembly, pd_tensor **out_tensor);

void pd_assembly_clear(pd_assembly *assembly);
