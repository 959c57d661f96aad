// Takes over the state of other daemons, and divides their embedding tables among a new number of shards.
// Reads their snapshots and write-ahead logs, and changes nothing there. Waits for the disk.
#pragma once

#include "server/durable/entry.h"

typedef struct pd_restore_spec {
  const char *sources;     // with commas between them: state directories, or the folders of snapshots
  int shard, shard_count;  // this daemon's new place; with a count of 0, the one source is taken as it is
  const char *scratch_in;  // a directory for scratch files; NULL means the system's
  bool accepts_loss;       // see reshard.h
} pd_restore_spec;

// Reads the settings --restore-from and --reshard, either of which may be NULL. The spec borrows from them.
PD_MUST_USE pd_status *pd_restore_spec_parse(const char *sources, const char *reshard,
                                             pd_restore_spec *out_spec);

// INVALID_ARGUMENT if a source is `state_dir` or a folder in it.
PD_MUST_USE pd_status *pd_restore_check_apart(const pd_restore_spec *spec, const char *state_dir);

// With a shard count, reshard.h says what this daemon takes.
//
// Nothing falls back to an older snapshot, since that would put the shards out of step unnoticed. After an
// error the store may hold some of the state.
PD_MUST_USE pd_status *pd_restore(const pd_state_owner *owner, const pd_restore_spec *spec);
