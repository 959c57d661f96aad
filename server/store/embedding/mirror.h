// A follower's shard mirrors a whole table elsewhere. Its rows come by imports and removals (see change.h),
// and these functions do the rest. One thread changes a mirror, while any read it. They wait for locks.
#pragma once

#include "server/store/embedding/table.h"

// Takes the step, and the settings that say how an unknown key reads. Errors as pd_embedding_config_check.
PD_MUST_USE pd_status *pd_mirror_take_settings(pd_embedding *mirror, const pd_embedding_config *config,
                                               int64_t step);

// Counts one shard more, or one less, of which the mirror could not take some rows. While there is any, an
// unknown key may be one that has been trained. Reading one is then RESOURCE_EXHAUSTED, and so is an export.
void pd_mirror_count_incomplete_shard(pd_embedding *mirror, bool is_incomplete);

// Gives a mark, never 0, that tells the rows which are set afterwards from the others.
PD_MUST_USE pd_status *pd_mirror_mark(pd_embedding *mirror, uint32_t *out_mark);

// `marks` has a mark or 0 for each of the table's `shard_count` shards. Removes the rows of each that has one
// which have not been set since, and returns their number.
int64_t pd_mirror_drop_stale_rows(pd_embedding *mirror, const uint32_t *marks, uint32_t shard_count);
