// Durable state: loads a store from its state directory, and snapshots it there on a timer, on request and at
// the end. docs/durability.md says what that promises.
//
// A thread of its own takes the snapshots, one at a time. The requests that wait when one begins all share
// it. That thread also looks after the write-ahead log, which has the changes since; see keeper.h.
#pragma once

#include "server/durable/coverage.h"
#include "server/durable/restore.h"
#include "server/durable/wal/wal.h"

typedef struct pd_snapshots pd_snapshots;

// All that it points to outlives the snapshots.
typedef struct pd_snapshot_options {
  pd_state_owner owner;
  const char *state_dir;
  int64_t interval;  // from the end of one snapshot to the start of the next; 0: no timer
  int keep;
  pd_wal_mode wal_mode;
  int64_t wal_interval;     // of its timer
  size_t wal_limit;         // So much log calls for a snapshot. 0: no limit
  pd_restore_spec restore;  // if it has sources: for a state directory that has not been used
  pd_cancel *stopping;      // ends the snapshot in hand, and fails later ones, but not the last
} pd_snapshot_options;

// Locks the directory and loads the store, which nobody uses yet. Free the snapshots also after an error.
PD_MUST_USE pd_status *pd_snapshots_open(const pd_snapshot_options *options, pd_snapshots **out_snapshots);

// NULL if the log is off, and for NULL. It lives as long as the snapshots.
pd_wal *pd_snapshots_wal(const pd_snapshots *snapshots);

// Starts the thread, and logs the store's changes from now on.
PD_MUST_USE pd_status *pd_snapshots_start(pd_snapshots *snapshots);

// Call it before sessions and eager contexts are closed. Their state is gone by the time of the last
// snapshot, which must still say that it lacks that state. Thread-safe.
void pd_snapshots_note_stop(pd_snapshots *snapshots);

// Joins the thread, after which no request may come, and takes the last snapshot on this one.
PD_MUST_USE pd_status *pd_snapshots_finish(pd_snapshots *snapshots);

// Accepts NULL.
void pd_snapshots_free(pd_snapshots *snapshots);

typedef struct pd_snapshot_stats {
  uint64_t completed, failed;  // since the start
  uint64_t failed_in_a_row;    // since the last success
  pd_status *last_failure;     // NULL after a success; the caller releases it
  int64_t interval;            // as in the options

  uint64_t newest;              // its number, or 0
  int64_t newest_unix_seconds;  // its moment
  bool newest_was_loaded;       // an earlier process took it
  bool has_fallen_back;         // At the start, a newer snapshot than the one that was loaded was damaged.

  // Whether the state that snapshots cover has changed since that moment or the start, whichever is later,
  // in ways that the log lacks.
  bool has_changed;
  int64_t unsaved;  // the time since then if it has, and else 0: what a crash would lose now

  pd_wal_stats wal;       // The caller releases its `refusal`.
  uint64_t replay_bytes;  // of the log since the newest snapshot
} pd_snapshot_stats;

// Looks at every resource. Thread-safe. NULL gives zeros.
pd_snapshot_stats pd_snapshots_stats(pd_snapshots *snapshots);

typedef struct pd_snapshot_report {
  uint64_t number, base;  // `base` is the oldest snapshot whose rows it shares, or else its own number
  const char *folder;
  uint64_t bytes;
  int64_t duration;
  size_t variables, tables, graphs;
  pd_uncovered_list uncovered;
} pd_snapshot_report;

// Embedded in the caller's own state. Set the first two fields and zero the rest.
typedef struct pd_snapshot_request {
  bool full;  // write whole embedding tables
  // On the snapshots' thread. Borrows both; the report is valid only without an error.
  void (*done)(struct pd_snapshot_request *request, pd_status *status, const pd_snapshot_report *report);
  pd_link link;
  pd_list *list;
} pd_snapshot_request;

// Asks for a snapshot that begins after this call. Either fails now, with too many waiting, or calls back
// once that snapshot is on the disk or has failed. Thread-safe.
PD_MUST_USE pd_status *pd_snapshots_request(pd_snapshots *snapshots, pd_snapshot_request *request);

// Returns true if the request was waiting, and so will not be called back. Thread-safe.
bool pd_snapshots_withdraw(pd_snapshots *snapshots, pd_snapshot_request *request);
