// LevelDB's table format, in which a checkpoint's index is kept: records sorted by key, in checksummed
// blocks, then a block that says where those are, then a footer. Tables are built and parsed in memory.
// A block that is parsed may be compressed with Snappy, and one that is built never is.
#pragma once

#include "common/wire/writer.h"

typedef struct pd_sorted_record {
  pd_bytes key, value;
} pd_sorted_record;

// The order of keys: by unsigned bytes, a prefix first.
int pd_sorted_key_compare(pd_bytes a, pd_bytes b);

// Fills an empty writer. Keys must strictly increase.
PD_MUST_USE pd_status *pd_sorted_table_build(const pd_sorted_record *records, size_t count, pd_writer *file);

typedef struct pd_sorted_table {
  pd_sorted_record *records;  // values borrow from the file, or from the arena
  size_t count, capacity;
  pd_arena arena;  // the keys, and the blocks that were compressed
} pd_sorted_table;

// Fills a zeroed table; clear it either way. Errors: DATA_LOSS; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_sorted_table_parse(pd_bytes file, pd_sorted_table *table);
void pd_sorted_table_clear(pd_sorted_table *table);

// NULL if there is no such key.
const pd_sorted_record *pd_sorted_table_find(const pd_sorted_table *table, pd_bytes key);
