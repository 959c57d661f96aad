// What the shards that keep rows on disk share: a folder, threads that may wait for it, and the memory for
// their caches. Thread-safe.
//
// The caches together get three quarters of the memory that other state leaves, so the rest can grow while
// they make way. They divide it by the square roots of their shards' sizes, which keeps small tables in
// memory. A shard that is in use keeps to its share by itself, and a task on those threads tends the others.
//
//   key_index.h   lists a shard's keys     row_file.h   holds its rows     column.h   the index's arrays
//
// server/store/embedding/disk_rows.h makes a shard of these.
#pragma once

#include <stdatomic.h>

#include "common/base/list.h"
#include "server/base/pool.h"

// Comes before there are other threads. `path` is borrowed. Without one, no table can be on disk.
void pd_disk_set_folder(const char *path);
const char *pd_disk_folder(void);

// Joins the threads, once no call is running.
void pd_disk_stop(void);

// For calls on shards on disk. It exists once a cache has been added.
pd_pool *pd_disk_pool(void);

// For work that no call waits for. Returns false once the threads have been stopped.
PD_MUST_USE bool pd_disk_submit(pd_task *task, void (*run)(pd_task *task));

// For tests: the caches get at most this much together.
void pd_disk_limit_caches(size_t bytes);

// Of all shards.
typedef struct pd_disk_counts {
  _Atomic uint64_t hits, misses;  // rows that calls found in a cache, and rows that were read for them
  _Atomic uint64_t device_reads;  // rows that the kernel could not give at once
  _Atomic uint64_t read_bytes, written_bytes;
  _Atomic uint64_t failed_reads, failed_writes;
  _Atomic uint64_t cache_bytes, file_bytes;  // at present
} pd_disk_counts;

extern pd_disk_counts pd_disk_counters;

// ---- Caches ----

// Its owner sets the two functions, and zeroes the rest.
typedef struct pd_row_cache {
  // Comes with a lock held. Returns false if the cache is about to be removed.
  bool (*try_retain)(struct pd_row_cache *cache);
  // Brings it within its share, frees what it can, and gives that reference up. It may wait.
  void (*tend_and_release)(struct pd_row_cache *cache);

  pd_link link;
  uint64_t tended_in;         // the last round of tending
  size_t bytes, whole_bytes;  // see pd_row_cache_declare
} pd_row_cache;

// FAILED_PRECONDITION without a folder.
PD_MUST_USE pd_status *pd_row_cache_add(pd_row_cache *cache);
void pd_row_cache_remove(pd_row_cache *cache);

// Says what its rows take, and what all rows of its shard would. This and the next need its owner's lock.
void pd_row_cache_declare(pd_row_cache *cache, size_t bytes, size_t whole_bytes);

// What its rows may take at present.
size_t pd_row_cache_share(const pd_row_cache *cache);

// Has all caches tended soon.
void pd_disk_tend_soon(void);

// Says that a cache has freed memory for good, which should go back to the system.
void pd_disk_note_freed(size_t bytes);
