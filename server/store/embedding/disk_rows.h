// The rows of a shard that is `on_disk`, for the files of this folder.
//
// Such a shard has one stripe. Its shelf of rows is only a cache, a key index lists all its rows, and a file
// has those that are not cached. Candidates stay in memory. A call first fetches its rows into the cache, and
// then runs as on any other shard, so where a row lies changes no result. All that can fail because of the
// disk fails in the fetch, before anything has changed.
//
// A cached row is clean if the file has it too, and otherwise dirty. A scan takes the dirty rows from the
// shelf, and all others from the file, which keeps them for it.
//
// The stripe's lock guards all of this.
#pragma once

#include "server/store/disk/disk.h"
#include "server/store/disk/key_index.h"
#include "server/store/disk/row_file.h"
#include "server/store/embedding/shard.h"

typedef struct pd_disk_rows {
  pd_stripe *stripe;
  pd_key_index key_index;  // An entry's slot is PD_NO_SLOT while its row is cached.
  pd_row_file file;        // of records with their payloads
  pd_row_cache cache;
  pd_slab cache_slab;    // A cache can shrink, so it does not count as state.
  size_t counted_bytes;  // of that, in pd_disk_counters

  uint64_t turn;        // counts fetches, tendings and removals, which can undo a fetch
  uint32_t hand;        // The rows below this place on the shelf are the next to be looked at.
  bool is_out_of_room;  // The last fetch was refused for a full disk.
  bool has_asked_for_tending;
  uint32_t expected_rows;  // how many the last lookup has read
  pd_task preparing;       // makes room for the next, while `is_preparing`
  bool is_preparing;
  atomic_bool expects_misses;  // The last lookup had many. It needs no lock.
} pd_disk_rows;

// It follows the payload of a cached row.
typedef struct pd_cache_note {
  uint32_t number;  // in the key index
  uint32_t slot;    // PD_NO_SLOT if the row is dirty
  uint16_t turn;    // the low bits of the last that wanted it, which will not put it out
  // How many times the hand will pass it. Readers count uses too, under the lock for reading.
  _Atomic uint8_t passes;
  atomic_bool is_awaited;  // It has been looked up, so a push may follow. The hand passes it once for that.
} pd_cache_note;

// A use is worth several passes, so that the hand goes round quickly and rows that are used once leave soon.
enum { PD_PASSES_PER_USE = 3, PD_MAX_PASSES = 7 * PD_PASSES_PER_USE };

PD_INLINE pd_shelf *pd_cache_shelf(const pd_disk_rows *disk) {
  return &disk->stripe->shelves[PD_EMBEDDING_ROWS];
}

PD_INLINE pd_cache_note *pd_cache_note_of(const pd_shelf *shelf, const pd_record *record) {
  return (pd_cache_note *)((char *)pd_record_payload(record) + shelf->payload_bytes);
}

// How many records of this kind any stripe has. They are numbered from 0.
PD_INLINE uint32_t pd_stripe_count(const pd_stripe *stripe, int kind) {
  return pd_stripe_is_on_disk(stripe, kind) ? stripe->disk->key_index.count : stripe->shelves[kind].count;
}

// Whether a record on a shelf of any stripe is a row that the file has too.
PD_INLINE bool pd_stripe_is_clean(const pd_stripe *stripe, int kind, const pd_record *record) {
  return pd_stripe_is_on_disk(stripe, kind) &&
         pd_cache_note_of(&stripe->shelves[kind], record)->slot != PD_NO_SLOT;
}

// ---- The books, in disk_rows.c ----

// For the empty stripe of a new set, which nobody else has yet. Errors as pd_row_cache_add.
PD_MUST_USE pd_status *pd_disk_rows_attach(pd_stripe *stripe);
void pd_disk_rows_free(pd_disk_rows *disk);  // accepts NULL

// As pd_shelf_add. The row is dirty.
PD_MUST_USE pd_record *pd_disk_rows_add(pd_disk_rows *disk, int64_t key);

// Comes before a change to a cached row.
void pd_disk_rows_make_dirty(pd_disk_rows *disk, pd_record *record);

// These take the row's number in the key index, and never wait for the disk.
void pd_disk_rows_remove(pd_disk_rows *disk, uint32_t number);
uint32_t pd_disk_rows_age(const pd_disk_rows *disk, uint32_t number);  // may be 0 unless it tracks ages

// Limits need the age of each row without the disk. A shard that is made with limits tracks them. Any other
// must begin before it gets limits, which reads its file. It waits for locks.
PD_MUST_USE pd_status *pd_disk_rows_track_ages(pd_embedding *table);

// ---- Making room, in disk_cache.c ----

// Whether the cache's share has room for `more` rows, of which `new_rows` are not in the key index yet.
bool pd_cache_has_room(pd_disk_rows *disk, size_t more, size_t new_rows);

// Puts rows out until it has, or has only rows of this turn. It may wait for the disk, and fails if it needs
// to write and cannot.
PD_MUST_USE pd_status *pd_cache_make_room(pd_disk_rows *disk, size_t more, size_t new_rows);

// Makes room for the next lookup on another thread, once the lock has been given up. After a change, that
// passes the time in which the log is synced and the client computes.
void pd_cache_prepare_soon(pd_disk_rows *disk);

// Tells the other caches of its present size.
void pd_cache_declare(pd_disk_rows *disk);

// For when rows have been removed, so that empty parts of the file go back to the disk.
void pd_cache_ask_for_tending_if_sparse(pd_disk_rows *disk);

// Fits pd_row_cache.
void pd_cache_tend_and_release(pd_row_cache *cache);

// ---- Fetching, in disk_fetch.c ----

typedef struct pd_fetch {
  const int64_t *keys;
  size_t count;
  bool is_lookup;
  bool is_change;  // It may add rows, and fails if the disk is full. A read goes on even then.
  bool may_block;  // If not, it gives pd_would_block() rather than use the disk.
  // It gives up the lock while it reads. A passage cannot allow that, so it comes after pd_disk_rows_warm.
  bool may_unlock;
} pd_fetch;

// With the stripe locked for writing. Afterwards all of these keys that have rows are cached, until the lock
// is given up.
PD_MUST_USE pd_status *pd_disk_rows_fetch(pd_disk_rows *disk, const pd_fetch *fetch);

// Fetches the keys of a change that is about to begin, while other calls go on. It takes the lock itself.
void pd_disk_rows_warm(pd_embedding *table, pd_fetch fetch);

// As pd_visit_read, which gives pd_would_block() in place of false.
struct pd_visit;
PD_MUST_USE pd_status *pd_disk_rows_read(struct pd_visit *visit, bool may_block);
