// The write-ahead log of a running daemon: a buffer that any thread appends records to, and a thread that
// writes them to the disk. docs/durability.md says what that promises, and format.h what the files hold.
// Thread-safe.
//
// A change is made in memory first, and appended under its resource's lock. Its call is answered once the
// log is durable up to the record's end. All that is appended during one sync shares the next.
//
// The buffer is a ring of blocks. An append takes the mutex to reserve its place, and again to say that it is
// over, and copies in between. If the ring is full it waits, so a record may be of any size. A thread that
// may not wait asks pd_wal_admit first, and calls are held back before it comes to that.
//
// If a write or a sync fails, all that was not durable is lost, and the log drops records until it is
// resumed. Memory is then ahead of the disk, which the owner must mend; see keeper.h.
#pragma once

#include "server/base/pool.h"
#include "server/durable/records/stream.h"

typedef struct pd_wal pd_wal;

// In the order of the setting's choices.
typedef enum pd_wal_mode {
  PD_WAL_SYNC,   // Answers wait for the disk.
  PD_WAL_TIMER,  // They do not.
  PD_WAL_OFF,
} pd_wal_mode;

// All that it points to outlives the log.
typedef struct pd_wal_options {
  const char *state_dir, *job;
  int task;
  pd_wal_mode mode;  // not PD_WAL_OFF
  int64_t interval;  // of the timer
  size_t buffer_bytes;
  // Called with no lock held, after a failure and when the alarm goes off. It must not wait for long.
  void (*on_news)(void *context);
  void *context;
} pd_wal_options;

// It takes no records until pd_wal_resume. Free it also after an error.
PD_MUST_USE pd_status *pd_wal_new(const pd_wal_options *options, pd_wal **out_wal);

// Writes what is left. Nobody may append or wait any more. Accepts NULL.
void pd_wal_free(pd_wal *wal);

pd_wal_mode pd_wal_mode_of(const pd_wal *wal);

// ---- Appending ----

// Comes before a change of about `bytes`. Gives the cause if changes are refused, and without `may_block`
// pd_would_block() if the append would have to wait. It takes no lock unless it refuses.
PD_MUST_USE pd_status *pd_wal_admit(pd_wal *wal, size_t bytes, bool may_block);

// Appends the record that `encode` makes of `subject`, and returns the position of its end. `encode` is
// called twice, to measure and to copy, and must take no lock. If the log has failed, the record is dropped,
// and the position is one that is not durable. With `is_optional`, a drop leaves nothing to mend.
uint64_t pd_wal_append(pd_wal *wal, pd_record_encoder *encode, const void *subject, bool is_optional);

// For a change that has been made and cannot be appended. Fails the log, consuming `cause`, and returns as
// for a dropped record.
uint64_t pd_wal_fail(pd_wal *wal, pd_status *cause);

// ---- Waiting. None of these waits for the disk. ----

uint64_t pd_wal_end(const pd_wal *wal);       // of the last record
uint64_t pd_wal_durable(const pd_wal *wal);   // All before this position is on the disk.
uint64_t pd_wal_failures(const pd_wal *wal);  // how often the log has failed

// Embedded in the caller's own state.
typedef struct pd_wal_waiter {
  pd_task task;
  uint64_t position;
  uint64_t failures;  // pd_wal_failures from before the caller made its changes
  pd_status *status;  // for the callback, which owns it: why the changes were lost, or NULL
  void (*done)(pd_task *task);
} pd_wal_waiter;

// Calls `done` when an answer may go out, or the changes up to `position` are lost. That is at once, or else
// on a thread of the log's. The caller has set `failures`.
void pd_wal_await(pd_wal *wal, pd_wal_waiter *waiter, uint64_t position, void (*done)(pd_task *task));

// For a waiter that has been told of a loss: whether the records up to an earlier `position` were safe.
bool pd_wal_has_kept(pd_wal *wal, const pd_wal_waiter *waiter, uint64_t position);

// UNAVAILABLE, for a call that has lost nothing of its own, but may have seen changes that were lost.
PD_NEW_ERROR pd_status *pd_wal_is_taking_back(void);

// Comes before a call starts. Holds it back while lost changes are taken out of memory, and, if it `writes`,
// while the buffer is more than half full. Returns false if it need not wait, and otherwise calls `done`
// later, on a thread of the log's, with no status.
PD_MUST_USE bool pd_wal_hold_back(pd_wal *wal, pd_wal_waiter *waiter, bool writes,
                                  void (*done)(pd_task *task));

// ---- For its owner, on one thread ----

// Starts a new segment, so that the earlier ones can go once a snapshot has their changes. Returns the
// position of the next record, or 0 if the log has failed.
uint64_t pd_wal_cut(pd_wal *wal);

// Waits until all that has been appended is on the disk. Fails if the log has failed more than `failures`
// times, or has dropped a record that has yet to be mended.
PD_MUST_USE pd_status *pd_wal_flush(pd_wal *wal, uint64_t failures);

// Asks for `on_news` once the log is durable up to `position`.
void pd_wal_set_alarm(pd_wal *wal, uint64_t position);

// Says that memory no longer has the first `drops` losses, as pd_wal_stats counts them. Calls go on unless
// there have been more.
void pd_wal_note_mended(pd_wal *wal, uint64_t drops);

// RESOURCE_EXHAUSTED if the disk is so full that a log which has failed should stay so.
PD_MUST_USE pd_status *pd_wal_check_disk(const pd_wal *wal);

// Starts a log that is new, or has failed and been mended, in a new segment that follows the position `end`.
// It removes the segments after that. `origin` is as in format.h. Waits for the disk.
PD_MUST_USE pd_status *pd_wal_resume(pd_wal *wal, uint64_t end, uint64_t origin);

// For a new log that could not be resumed. It refuses changes, with this cause, which it consumes.
void pd_wal_refuse_at_start(pd_wal *wal, pd_status *cause);

typedef struct pd_wal_stats {
  pd_wal_mode mode;
  uint64_t records, written_bytes, syncs, failures;  // since the start
  int64_t sync_time;                                 // of all batches, with their writes
  uint64_t unsynced_bytes;
  int64_t unsynced_for;  // the age of the oldest record that is not durable, or 0

  pd_status *refusal;        // why changes are refused, or NULL; the caller releases it
  uint64_t refusing_spells;  // how often it has begun to refuse
  bool has_failed;           // It drops records. Otherwise a refusal is only for lack of room.
  uint64_t drops;            // of records, and one for each failure
  bool needs_mending;
} pd_wal_stats;

pd_wal_stats pd_wal_stats_of(pd_wal *wal);
