#include "server/durable/merge.h"

#include <inttypes.h>

#include "common/base/log.h"
#include "common/embedding/keys.h"

// The highest era that the shard is in, or has heard of.
static uint64_t highest_era(const pd_old_shard *shard) {
  const pd_history *history = &shard->header.history;
  return PD_MAX(pd_position_era(history->position), pd_position_era(history->witnessed));
}

static pd_status *check_same_table(const pd_old_shard *shard, const pd_old_shard *first) {
  const pd_embedding_config *config = &shard->header.config;
  pd_embedding_config wanted = first->header.config;
  wanted.shard = config->shard;
  wanted.admit_after = config->admit_after;
  wanted.max_age = config->max_age;
  wanted.max_bytes = config->max_bytes;
  PD_TRY(pd_status_prefix(pd_embedding_config_compare(config, &wanted), "in %s", shard->folder));
  if (shard->header.identity.id == first->header.identity.id) return NULL;
  return pd_error(PD_FAILED_PRECONDITION,
                  "%s and %s have shards of different tables with this name, whose ids are %016" PRIx64
                  " and %016" PRIx64,
                  first->folder, shard->folder, first->header.identity.id, shard->header.identity.id);
}

pd_status *pd_check_old_shards(const pd_old_shard *shards, size_t count) {
  bool is_seen[PD_MAX_SHARDS] = {false};
  for (const pd_old_shard *shard = shards; shard < shards + count; shard++) {
    PD_TRY(check_same_table(shard, shards));
    int64_t index = shard->header.config.shard;
    if (is_seen[index])
      return pd_error(PD_FAILED_PRECONDITION, "%s has its shard %" PRId64 " a second time", shard->folder,
                      index);
    is_seen[index] = true;
    if (highest_era(shard) == PD_LAST_ERA)
      return pd_error(PD_FAILED_PRECONDITION, "it has used up its eras; clone it, and reshard the clone");
  }
  for (int64_t index = 0; index < shards->header.config.shard_count; index++) {
    if (!is_seen[index]) return pd_error(PD_FAILED_PRECONDITION, "no source has its shard %" PRId64, index);
  }
  return NULL;
}

// Each shard is the witness of the next.
pd_status *pd_check_no_lost_changes(const pd_old_shard *shards, size_t count) {
  const pd_old_shard *by_index[PD_MAX_SHARDS];
  for (size_t i = 0; i < count; i++) by_index[shards[i].header.config.shard] = &shards[i];
  for (const pd_old_shard *witness = shards; witness < shards + count; witness++) {
    const pd_old_shard *next = by_index[((size_t)witness->header.config.shard + 1) % count];
    if (pd_history_has_reached(&next->header.history, witness->header.history.witnessed)) continue;
    return pd_error(PD_DATA_LOSS, "its shard %" PRId64 " in %s lacks changes that %s knows it has had",
                    next->header.config.shard, next->folder, witness->folder);
  }
  return NULL;
}

// A limit of 0 is none.
static int64_t more_lenient(int64_t limit, int64_t other) {
  return limit && other ? PD_MAX(limit, other) : 0;
}

// Returns whether they were the same already.
static bool merge_limits(pd_embedding_config *merged, const pd_embedding_config *other) {
  bool are_same = merged->admit_after == other->admit_after && merged->max_age == other->max_age &&
                  merged->max_bytes == other->max_bytes;
  merged->admit_after = PD_MIN(merged->admit_after, other->admit_after);
  merged->max_age = more_lenient(merged->max_age, other->max_age);
  merged->max_bytes = more_lenient(merged->max_bytes, other->max_bytes);
  return are_same;
}

pd_embedding_header pd_merge_old_shards(const pd_old_shard *shards, size_t count, pd_bytes name, int shard,
                                        int shard_count) {
  pd_embedding_header merged = {.identity = shards->header.identity, .config = shards->header.config};
  merged.config.shard = shard;
  merged.config.shard_count = shard_count;
  uint64_t era = 0;
  int64_t lowest_step = INT64_MAX;
  bool limits_agree = true;
  for (const pd_old_shard *old = shards; old < shards + count; old++) {
    limits_agree &= merge_limits(&merged.config, &old->header.config);
    merged.clocks.pushes = PD_MAX(merged.clocks.pushes, old->header.clocks.pushes);
    merged.clocks.step = PD_MAX(merged.clocks.step, old->header.clocks.step);
    lowest_step = PD_MIN(lowest_step, old->header.clocks.step);
    era = PD_MAX(era, highest_era(old));
  }
  pd_history_begin_era(&merged.history, era + 1);
  merged.ledger.horizon = merged.history.position.count;
  merged.clocks.step_base = merged.clocks.step - merged.clocks.pushes;

  if (lowest_step != merged.clocks.step) {
    pd_log(PD_LOG_WARNING,
           "the embedding table '%.*s': its shards are at steps from %" PRId64 " to %" PRId64
           ". It goes on from the highest, and its keys keep their ages",
           PD_BYTES_ARGS(name), lowest_step, merged.clocks.step);
  }
  if (!limits_agree) {
    pd_log(PD_LOG_WARNING,
           "the embedding table '%.*s': its shards differ in admit_after, max_age or max_bytes. It takes the "
           "most lenient of each",
           PD_BYTES_ARGS(name));
  }
  return merged;
}
