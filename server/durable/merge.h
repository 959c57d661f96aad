// What a shard that comes from resharding has besides its keys.
//
//   id, settings   those of the old shards, which must agree
//   limits         the most lenient of theirs, so that a half-done `configure` drops no row
//   clocks         the highest of theirs. Each key keeps the age that it had by its old shard's clock.
//   position       the start of a new era, since no client has seen this shard
//   ledger         empty, with its horizon at that position. A change that was first sent to the old shards
//                  may be in some of this shard's keys and not in others, so a repeat of it is ABORTED.
#pragma once

#include "server/store/embedding/scan.h"

typedef struct pd_old_shard {
  const char *folder;  // of its snapshot, for messages
  pd_embedding_header header;
} pd_old_shard;

// FAILED_PRECONDITION unless these are all the shards of one table, each once, in any order.
PD_MUST_USE pd_status *pd_check_old_shards(const pd_old_shard *shards, size_t count);

// For shards that have been checked. DATA_LOSS if one has gone back in time.
PD_MUST_USE pd_status *pd_check_no_lost_changes(const pd_old_shard *shards, size_t count);

// For shards that have been checked. The header holds no memory. It logs a warning, which names the table as
// `name`, if the shards disagree about their limits or their steps.
pd_embedding_header pd_merge_old_shards(const pd_old_shard *shards, size_t count, pd_bytes name, int shard,
                                        int shard_count);
