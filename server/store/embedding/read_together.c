// Reads a few keys from each of many shards; see table.h. One by one, each shard's misses of the cache would
// wait for those of the shard before.
#include "server/store/census.h"
#include "server/store/embedding/touch.h"

_Static_assert((int)PD_MAX_KEYS_READ_TOGETHER <= (int)PD_BURST_KEYS, "they are one burst");

// It never waits while it holds a stripe, so the order of the locks does not matter. Returns false if one was
// taken. The burst has those that it holds.
static bool lock_stripes(const pd_small_read *reads, size_t count, pd_stripe_set **sets,
                         pd_key_burst *burst) {
  for (size_t i = 0; i < count; i++) {
    pd_stripe_set *set = sets[i];
    for (size_t at = 0; at < reads[i].count; at++) {
      uint64_t hash = pd_hash_of_key(set->hashing, reads[i].keys[at]);
      pd_stripe *stripe = &set->stripes[pd_stripe_of_hash(set->hashing, hash)];
      if (pthread_rwlock_tryrdlock(&stripe->lock) != 0) return false;
      burst->stripes[burst->count] = stripe;
      burst->tags[burst->count++] = pd_tag_of_hash(set->hashing, hash);
    }
  }
  return true;
}

static void fetch_records(pd_key_burst *burst) {
  for (uint32_t i = 0; i < burst->count; i++) {
    burst->buckets[i] = pd_shelf_bucket(&burst->stripes[i]->shelves[PD_EMBEDDING_ROWS], burst->tags[i], 0);
    __builtin_prefetch(burst->buckets[i]);
  }
  pd_guess_records(burst);
  for (uint32_t i = 0; i < burst->count; i++) {
    size_t bytes = burst->stripes[i]->shelves[PD_EMBEDDING_ROWS].record_bytes;
    __builtin_prefetch(burst->records[i]);
    pd_prefetch_record(burst->records[i], PD_MIN(bytes, PD_MAX_PREFETCHED_BYTES));
  }
}

// The read's keys are in the burst from `first` on.
static bool copy_rows(const pd_small_read *read, const pd_key_burst *burst, size_t first) {
  const pd_row_format *format = &read->table->format;
  for (size_t at = 0; at < read->count; at++) {
    const pd_record *record = burst->records[first + at];
    if (!record || record->key != read->keys[at] || pd_stripe_is_too_old(burst->stripes[first + at], record))
      return false;
    pd_row_read(format, pd_record_payload(record), read->values + at * format->dim);
  }
  return true;
}

void pd_embedding_read_together(pd_small_read *reads, size_t count) {
  pd_stripe_set *sets[PD_MAX_KEYS_READ_TOGETHER];
  for (size_t i = 0; i < count; i++) sets[i] = pd_embedding_retain_set(reads[i].table);
  pd_key_burst burst;
  burst.count = 0;
  bool holds_all = lock_stripes(reads, count, sets, &burst);
  if (holds_all) fetch_records(&burst);
  for (size_t i = 0, first = 0; i < count; first += reads[i++].count)
    reads[i].is_done = holds_all && copy_rows(&reads[i], &burst, first);
  while (burst.count) pd_stripe_unlock(burst.stripes[--burst.count]);
  for (size_t i = 0; i < count; i++) {
    pd_embedding *table = reads[i].table;
    if (reads[i].is_done) pd_count_read(&table->resource, reads[i].count * table->dim * sizeof(float));
    pd_stripe_set_release(sets[i]);
  }
}
