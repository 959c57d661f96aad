// The form of a call on embedding tables: a run of a graph that every daemon has, under a fixed handle.
// proto/paramd/v1/tables.proto describes the methods.
//
// Every feed and fetch is a vector, and one that would be empty is left out. Keys, rows, splits and weights
// are those of the first entry, then those of the second, and so on.
#pragma once

#include "common/base/status.h"
#include "common/embedding/position.h"
#include "common/tensor/dtype.h"

#define PD_TABLES_HANDLE "tables"

// Feeds.
#define PD_TABLES_CALL "call"        // uint8: a TableCall
#define PD_TABLES_ENTRIES "entries"  // uint8: a pd_table_entry for each shard that the call concerns
#define PD_TABLES_NAMES "names"      // uint8: the names of the entries' tables, one after another
#define PD_TABLES_SPLITS "splits"    // int64: bag_count + 1 for each entry with bags, each time from 0
#define PD_TABLES_WEIGHTS "weights"  // float32: one for each key of an entry with weights
// uint8, of a push or a commit whose tables are not all on the same daemons: a pd_applied_range (applied.h)
// for each of its tables. With these a save can take it on all of them or on none.
#define PD_TABLES_COMPANIONS "companions"

// Feeds, or fetches.
#define PD_TABLES_SAVE "save"            // uint8: a SaveCall, or its SaveAnswer
#define PD_TABLES_FOLLOW "follow"        // uint8: a FollowCall, or its FollowAnswer
#define PD_TABLES_KEYS "keys"            // int64
#define PD_TABLES_ROWS "rows"            // float32: `dim` for each key or, with bags, for each bag
#define PD_TABLES_AGES "ages"            // int64: for each key, the pushes since it was last used
#define PD_TABLES_SIGHTINGS "sightings"  // int64: for each candidate

// Fetches. They come as spelled here, without ":0".
#define PD_TABLES_ANSWER "answer"      // uint8: a TableAnswer
#define PD_TABLES_RECEIPTS "receipts"  // uint8: a pd_table_receipt for each entry

// Those of a call on a replicated variable; see proto/paramd/v1/variables.proto.
#define PD_TABLES_VARIABLE "variable"
#define PD_TABLES_VALUE "value"
#define PD_TABLES_INDICES "indices"
#define PD_TABLES_RESULT "result"

// A daemon that is not the primary of one of a call's partitions refuses the whole call with UNAVAILABLE, and
// a message that has this in it. It promises that this attempt has changed nothing. Any other UNAVAILABLE
// does not.
#define PD_NOT_PRIMARY "is not the primary"

// Whether a message says "table 'NAME'" already, so that whoever adds context need not say it again.
bool pd_status_names_table(const pd_status *status, pd_bytes name);

enum { PD_MAX_TABLE_ENTRIES = 1 << 16, PD_MAX_TABLE_NAME = 1024, PD_MAX_TEAM_SIZE = 4096 };

enum {
  PD_ENTRY_HAS_BAGS = 1,     // Rows are sums over bags, and keys may repeat. Otherwise keys are distinct.
  PD_ENTRY_HAS_WEIGHTS = 2,  // only with bags
  PD_ENTRY_IS_ABSENT = 4,    // of a stage: this rank has no gradients for the table
  // An earlier attempt with this number may have reached the shard. If the shard can no longer tell whether
  // it did, the call is ABORTED. A first attempt is never refused for that. A repeat must have the `seen` of
  // the first attempt, since the shard goes by that to tell what it may have forgotten.
  PD_ENTRY_IS_REPEAT = 8,
  // Of a read, a pull, a push or a stage: its values or gradients have 16 bits, two in each element of
  // `rows`. An odd number of them is followed by two zero bytes.
  PD_ENTRY_AS_BFLOAT16 = 16,
  PD_ENTRY_AS_FLOAT16 = 32,
  PD_ENTRY_IS_NARROW = PD_ENTRY_AS_BFLOAT16 | PD_ENTRY_AS_FLOAT16,
  // Of all entries of a push or a commit, or of none: it changes nothing, but is refused if it would overflow
  // float16.
  PD_ENTRY_IS_TRIAL = 64,
};

// Entries and receipts are not protobuf messages, because a step has dozens and must cost next to nothing.
// They are little-endian, and have no padding.
typedef struct pd_table_entry {
  uint64_t table_id;
  pd_table_position seen;       // the latest that the caller has seen of this shard
  pd_table_position seen_next;  // and of shard (shard + 1) % shard_count, which this one keeps as its witness

  // A sender is a random id, and numbers its changes from 1. A shard applies each number once. The sender
  // will never send a number below `floor` again, so the shard may forget those. A sender of 0 has no
  // numbers.
  uint64_t sender, number, floor;

  int64_t step_heard;  // the highest step that any shard has told the caller
  uint32_t shard, shard_count;
  uint32_t dim, name_size;
  uint32_t key_count, bag_count;
  uint32_t flags;
  float learning_rate;
  double factor;  // of a commit
} pd_table_entry;

typedef struct pd_table_receipt {
  pd_table_position position;   // after the call
  pd_table_position witnessed;  // the latest position of the next shard that this one has been told
  int64_t step;
} pd_table_receipt;

_Static_assert(sizeof(pd_table_entry) == 112 && sizeof(pd_table_receipt) == 40, "these are on the wire");

static inline size_t pd_entry_row_count(const pd_table_entry *entry) {
  return entry->flags & PD_ENTRY_HAS_BAGS ? entry->bag_count : entry->key_count;
}

static inline pd_dtype pd_wire_dtype(uint32_t entry_flags) {
  if (!(entry_flags & PD_ENTRY_IS_NARROW)) return PD_FLOAT32;
  return entry_flags & PD_ENTRY_AS_FLOAT16 ? PD_FLOAT16 : PD_BFLOAT16;
}

// How many elements of `rows` so many values take.
static inline size_t pd_wire_words(uint32_t entry_flags, size_t value_count) {
  return entry_flags & PD_ENTRY_IS_NARROW ? (value_count + 1) / 2 : value_count;
}
