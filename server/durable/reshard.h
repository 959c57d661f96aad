// Gives this daemon its share of the state of several old ones. Waits for the disk.
//
// An embedding table that had a shard on each source is divided again, and this daemon takes the keys of its
// new shard; merge.h says what that shard is otherwise like. All else that source number I holds goes, as it
// is, to the daemon whose shard is I modulo the count. A table with fewer shards is divided too if two of
// them would otherwise meet on one daemon. Temporary tables are left out, since their owners cannot follow
// them.
//
// Each new daemon decides from the same manifests, so they agree without talking to one another.
#pragma once

#include "server/durable/load.h"

// The sources are open, and in the order in which the user has listed them. After an error the owner's store
// may hold some of the state.
//
// Without `accepts_loss` it is FAILED_PRECONDITION if an old shard has lost changes, if fewer shards would
// evict rows, or if two resources of one name would meet. With it, those are warnings.
PD_MUST_USE pd_status *pd_reshard(const pd_state_owner *owner, pd_loader *sources, size_t source_count,
                                  int shard, int shard_count, bool accepts_loss);
