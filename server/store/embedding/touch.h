// Finds the rows of a bin's keys, and does something with each. This is the daemon's hottest loop, and is
// inlined with the work that it does.
//
// Nearly all of its time goes to misses of the cache and of the TLB. Those overlap best if little comes
// between them, so the keys go through each stage a burst at a time.
#pragma once

#include "server/store/embedding/vectors.h"
#include "server/store/embedding/visit.h"

enum {
  PD_BURST_KEYS = 256,
  PD_ROWS_AHEAD = 12,  // how far ahead whole rows are fetched
  PD_MAX_PREFETCHED_BYTES = 640,
};

PD_INLINE pd_stripe *pd_visit_stripe(const pd_visit *visit, uint32_t index) {
  return &visit->set->stripes[pd_stripe_of_hash(visit->set->hashing, visit->hashes[index])];
}

PD_INLINE float *pd_visit_output_row(const pd_visit *visit, uint32_t index) {
  return visit->output + (visit->places ? visit->places[index] : index) * visit->dim;
}

PD_INLINE const float *pd_visit_output_or_null(const pd_visit *visit, uint32_t index) {
  return visit->output ? pd_visit_output_row(visit, index) : NULL;
}

PD_INLINE const float *pd_visit_gradient(const pd_visit *visit, uint32_t index) {
  return visit->summed_gradients ? visit->summed_gradients[index]
                                 : visit->change->gradients + index * visit->dim;
}

// The `dim` floats that the caller has or wants for a key, or NULL.
typedef const float *pd_caller_row_fn(const pd_visit *visit, uint32_t index);
typedef void pd_touch_fn(const pd_visit *visit, pd_stripe *stripe, pd_record *record, uint32_t index);

PD_INLINE void pd_visit_copy_out(const pd_visit *visit, PD_UNUSED pd_stripe *stripe, pd_record *record,
                                 uint32_t index) {
  pd_row_read(&visit->format, pd_record_payload(record), pd_visit_output_row(visit, index));
}

// The keys of a burst, and what is known of each so far.
typedef struct pd_key_burst {
  const uint32_t *indices;
  uint32_t count;
  uint32_t tags[PD_BURST_KEYS];
  pd_stripe *stripes[PD_BURST_KEYS];
  const pd_index_slot *buckets[PD_BURST_KEYS];
  pd_record *records[PD_BURST_KEYS];  // NULL for a key without a row; now and then that of another key
} pd_key_burst;

PD_INLINE void pd_fetch_buckets(const pd_visit *visit, pd_key_burst *burst) {
  const pd_key_hashing hashing = visit->set->hashing;
  pd_stripe *stripes = visit->set->stripes;
  const uint32_t count = burst->count;
  for (uint32_t i = 0; i < count; i++) {
    uint64_t hash = visit->hashes[burst->indices[i]];
    pd_stripe *stripe = burst->stripes[i] = &stripes[pd_stripe_of_hash(hashing, hash)];
    uint32_t tag = burst->tags[i] = pd_tag_of_hash(hashing, hash);
    burst->buckets[i] = pd_shelf_bucket(&stripe->shelves[PD_EMBEDDING_ROWS], tag, 0);
  }
  // These are loads, because a processor drops prefetches that come so thickly.
  for (uint32_t i = 0; i < count; i++) (void)*(const volatile uint32_t *)&burst->buckets[i]->tag;
}

// Each round looks at one bucket of each key that is still sought.
PD_INLINE void pd_guess_records(pd_key_burst *burst) {
  uint32_t sought[PD_BURST_KEYS], left = burst->count;
  for (uint32_t distance = 0; left; distance++) {
    uint32_t kept = 0;
    for (uint32_t at = 0; at < left; at++) {
      uint32_t i = distance ? sought[at] : at;
      const pd_shelf *shelf = &burst->stripes[i]->shelves[PD_EMBEDDING_ROWS];
      uint32_t number = pd_bucket_guess(burst->buckets[i], burst->tags[i]);
      burst->records[i] = PD_LIKELY(number != PD_NO_RECORD) ? pd_shelf_record(shelf, number) : NULL;
      if (PD_LIKELY(number != PD_NO_RECORD) || !pd_bucket_is_full(burst->buckets[i])) continue;
      burst->buckets[i] = pd_shelf_bucket(shelf, burst->tags[i], distance + 1);
      __builtin_prefetch(burst->buckets[i]);
      sought[kept++] = i;
    }
    left = kept;
  }
}

PD_INLINE void pd_prefetch_record(const pd_record *record, size_t bytes) {
  if (!record) return;
  const char *start = (const char *)record;
  for (size_t at = PD_CACHE_LINE; at < bytes; at += PD_CACHE_LINE) __builtin_prefetch(start + at);
  __builtin_prefetch(start + bytes - 1);
}

// Calls `touch` for each key from `begin` up to `end` in the visit's order that has a row, and lists the
// others as missing. It will need the first `row_bytes` of each row.
PD_INLINE void pd_touch_rows(const pd_visit *visit, pd_key_bin *bin, uint32_t begin, uint32_t end,
                             size_t row_bytes, pd_caller_row_fn *caller_row, pd_touch_fn *touch) {
  const pd_visit copy = *visit;  // The compiler knows that no store changes a copy.
  size_t bytes = PD_MIN(sizeof(pd_record) + row_bytes, PD_MAX_PREFETCHED_BYTES);
  // The processor fetches the caller's rows by itself, as long as they come in their order.
  bool is_scattered = copy.bin_count > 1 || copy.places || copy.summed_gradients;
  size_t caller_bytes = is_scattered ? PD_MIN(copy.dim * sizeof(float), PD_MAX_PREFETCHED_BYTES) : 0;
  pd_key_burst burst;
  for (uint32_t first = begin; first < end; first += PD_BURST_KEYS) {
    const uint32_t count = burst.count = PD_MIN(end - first, PD_BURST_KEYS);
    burst.indices = copy.order + first;
    pd_fetch_buckets(&copy, &burst);
    pd_guess_records(&burst);
    for (uint32_t i = 0; i < count; i++) __builtin_prefetch(burst.records[i]);
    for (uint32_t i = 0; i < PD_MIN(count, PD_ROWS_AHEAD); i++) pd_prefetch_record(burst.records[i], bytes);
    for (uint32_t i = 0; i < count; i++) {
      if (i + PD_ROWS_AHEAD < count) {
        pd_prefetch_record(burst.records[i + PD_ROWS_AHEAD], bytes);
        const char *row = (const char *)caller_row(&copy, burst.indices[i + PD_ROWS_AHEAD]);
        for (size_t at = 0; row && at < caller_bytes; at += PD_CACHE_LINE) __builtin_prefetch(row + at);
      }
      uint32_t index = burst.indices[i];
      pd_stripe *stripe = burst.stripes[i];
      pd_record *record = burst.records[i];
      if (PD_UNLIKELY(record && record->key != copy.keys[index]))
        record = pd_shelf_find_record(&stripe->shelves[PD_EMBEDDING_ROWS], copy.keys[index]);
      if (PD_LIKELY(record && !pd_stripe_is_too_old(stripe, record))) {
        touch(&copy, stripe, record, index);
      } else {
        copy.missing[bin->begin + bin->missing_count++] = index;
      }
    }
  }
}
