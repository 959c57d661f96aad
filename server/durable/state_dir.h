// A state directory: its lock, and the folders of its snapshots. Calls wait for the disk. Not thread-safe.
//
//   lock                       locked by the daemon that uses the directory
//   checkpoint                 points TensorFlow at the newest snapshot
//   member                     who the daemon is in its cluster; see server/replication/member/directory.h
//   wal                        the write-ahead log; see wal/segments.h
//   snapshot-00000012          complete: a folder gets this name only once all of it is on the disk
//   snapshot-00000013.partial  being written or removed
//   snapshot-00000011.damaged  failed to load, and is left to the operator
//
// A snapshot's folder has its manifest (manifest.h), the TensorFlow checkpoint `state`, and the further
// checkpoints rows-NUMBER, with the rows of embedding tables (embedding_tables.h).
#pragma once

#include <limits.h>

#include "common/base/cancel.h"

typedef struct pd_state_dir {
  char *path;  // absolute; NULL unless the directory is open
  int lock;
  uint64_t *numbers;  // of the complete snapshots, oldest first
  size_t count, capacity;
  uint64_t next_number;
  bool has_been_used;  // it has, or had, a snapshot
} pd_state_dir;

typedef enum pd_state_dir_use {
  PD_STATE_DIR_OWN,   // makes it if need be, and keeps everybody else out
  PD_STATE_DIR_READ,  // changes nothing, and keeps owners out
} pd_state_dir_use;

// Close it also after an error. FAILED_PRECONDITION if it is in use, or holds other checkpoints.
PD_MUST_USE pd_status *pd_state_dir_open(const char *path, pd_state_dir_use use, pd_state_dir *out_dir);

// Accepts one that is zeroed.
void pd_state_dir_close(pd_state_dir *dir);

// Whether it has snapshots or a write-ahead log. Needs no lock. False also if it cannot be listed.
bool pd_state_dir_has_state(const char *path);

// The path of a snapshot's folder. It lives until the end of the enclosing block.
typedef struct pd_folder_path {
  char text[PATH_MAX];
} pd_folder_path;
const char *pd_state_dir_folder(const pd_state_dir *dir, uint64_t number, const char *suffix,
                                pd_folder_path *buffer);
#define PD_FOLDER(dir, number) pd_state_dir_folder(dir, number, "", &(pd_folder_path){{0}})
#define PD_PARTIAL_FOLDER(dir, number) pd_state_dir_folder(dir, number, ".partial", &(pd_folder_path){{0}})

// ---- For its owner. What these cannot remove they log, and leave for the next time. ----

// After a load, which passed over all but the first `good_count` snapshots. Marks the others as damaged,
// removes what a crash left, and points TensorFlow at the newest.
void pd_state_dir_repair(pd_state_dir *dir, size_t good_count);

// Makes the empty partial folder of the next number.
PD_MUST_USE pd_status *pd_state_dir_begin(pd_state_dir *dir);

// Makes that folder, whose files are on the disk, the newest snapshot.
PD_MUST_USE pd_status *pd_state_dir_publish(pd_state_dir *dir, pd_cancel *cancel);

// Removes that folder, after any error.
void pd_state_dir_abandon(pd_state_dir *dir);

// Removes all but the newest `keep`. The snapshots from `base` on share files, so unless `keep` is 1 the one
// before them stays too: damage to one file must not spoil all that there is.
void pd_state_dir_prune(pd_state_dir *dir, size_t keep, uint64_t base);

// Removes a scratch directory with all its snapshots, and closes it. Accepts one that is zeroed.
void pd_state_dir_remove(pd_state_dir *dir);
