// The index of a checkpoint in TensorFlow's bundle format.
//
// A bundle is PREFIX.index and its shards, PREFIX.data-00000-of-00002 and so on, which hold tensors' bytes
// end to end. The index is a sorted table: a header under the empty key, and an entry under each tensor's
// name. A tensor that was saved in slices has an entry that lists them, and each slice an entry under
// pd_slice_key.
#pragma once

#include "server/store/checkpoint/slice.h"
#include "server/store/checkpoint/sorted_table.h"
#include "server/store/files/file_set.h"

// To be freed with pd_free. NULL when memory is exhausted.
PD_MUST_USE char *pd_index_path(const char *prefix);
PD_MUST_USE char *pd_shard_path(const char *prefix, int shard, int shard_count);

typedef struct pd_index_entry {
  pd_bytes key;
  int dtype;  // may be one that paramd lacks
  pd_dims shape;
  size_t slice_count;       // if not 0, the entry has no data of its own
  const pd_extent *slices;  // `shape.rank` extents for each
  int shard;
  uint64_t offset, size;  // their sum fits an int64
  uint32_t checksum;      // masked
} pd_index_entry;

// ---- Reading ----

typedef struct pd_index {
  char *path, *bytes;
  int shard_count;
  pd_sorted_table table;  // record 0 is the header
} pd_index;

// Fills a zeroed index; clear it either way. Errors name the file: NOT_FOUND; DATA_LOSS; INVALID_ARGUMENT for
// a later version of the format; UNIMPLEMENTED for a big-endian one.
PD_MUST_USE pd_status *pd_index_load(const char *prefix, pd_cancel *cancel, pd_index *index);
void pd_index_clear(pd_index *index);

// Checks the shape, the slices and the shard. The entry borrows from the record and from `arena`.
PD_MUST_USE pd_status *pd_index_decode(const pd_index *index, const pd_sorted_record *record, pd_arena *arena,
                                       pd_index_entry *out_entry);

// OUT_OF_RANGE, as in TensorFlow, if the entry's bytes reach past the end of its shard.
PD_MUST_USE pd_status *pd_index_check_shard(const pd_index_entry *entry, const char *shard_path,
                                            uint64_t shard_size);

// ---- Writing ----

// A zeroed builder is empty.
typedef struct pd_index_builder {
  pd_index_entry *entries;
  size_t count, capacity;
  pd_arena arena;
} pd_index_builder;

// Copies the entry and all that it points to. Entries may come in any order.
PD_MUST_USE pd_status *pd_index_add(pd_index_builder *builder, const pd_index_entry *entry);

// Creates the index as one of `files`. Entries that list slices of one tensor are joined; any other repeat of
// a key is INVALID_ARGUMENT.
PD_MUST_USE pd_status *pd_index_write(pd_index_builder *builder, const char *prefix, int shard_count,
                                      pd_file_set *files);
void pd_index_builder_clear(pd_index_builder *builder);
