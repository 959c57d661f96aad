// Reads snapshots into a store that nobody uses yet. Waits for the disk.
#pragma once

#include "server/durable/embedding_tables.h"
#include "server/durable/notes.h"
#include "server/durable/save.h"
#include "server/durable/values.h"

// One snapshot's folder. Errors name the file.
typedef struct pd_loader {
  const pd_state_owner *owner;
  char *folder, *prefix;
  pd_saved saved;
  pd_cancel never;
  pd_bundle_reader checkpoint;
  pd_rows_reader rows;
  pd_loaded_values values;
  bool has_left_out;  // an entry whose key was taken
} pd_loader;

// Reads the manifest and the index. Close it also after an error.
PD_MUST_USE pd_status *pd_loader_open(pd_loader *loader, const pd_state_owner *owner, const char *folder);

// Accepts one that is zeroed.
void pd_loader_close(pd_loader *loader);

// Adds the entry's resource to `store`. If one has its key already, that stays, with a warning.
// Errors: those of pd_bundle_read; FAILED_PRECONDITION for a device that the owner lacks; UNIMPLEMENTED for a
// kind of entry from a later paramd.
PD_MUST_USE pd_status *pd_loader_add(pd_loader *loader, const pd_manifest_entry *entry, pd_store *store);

// For an entry of a kind that this paramd knows.
const pd_resource_kind *pd_kind_of_entry(const pd_manifest_entry *entry);

// FAILED_PRECONDITION if the owner lacks the entry's device.
PD_MUST_USE pd_status *pd_check_entry_device(const pd_state_owner *owner, const pd_manifest_entry *entry);

// Between these two the thread may go beyond the memory budget, since state that once fitted can come back a
// little larger, and the loading itself takes some. The second passes `status` on. It gives
// RESOURCE_EXHAUSTED if more than `tolerance` stays beyond the budget, and otherwise sees to it that calls
// have room.
void pd_begin_loading(void);
PD_MUST_USE pd_status *pd_end_loading(pd_status *status, size_t tolerance);

// What recovery has found of the write-ahead log. The fields are as in replay.h and keeper.h.
typedef struct pd_recovered_wal {
  uint64_t end, origin, kept_from;
  bool has_replayed;
  bool has_fallen_back;  // to an older snapshot, so updates may be missing
} pd_recovered_wal;

// Loads the newest snapshot that is not damaged into the owner's store, replays the log, and repairs the
// directory. With no snapshot, a directory that never had one gives a zeroed `out_saved`, and any other is
// DATA_LOSS. After an error the directory is as it was. Clear `out_saved` also then. `notes` is
// optional, and gets those of the log.
PD_MUST_USE pd_status *pd_recover(const pd_state_owner *owner, pd_state_dir *dir, pd_notes *notes,
                                  pd_saved *out_saved, pd_recovered_wal *out_wal);
