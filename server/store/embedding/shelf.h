// A map from keys to records of one size, which grows in small steps. Not thread-safe.
//
// Records are numbered from 0 without gaps, and lie in chunks. The last takes the place of one that is
// removed. The index is an extendible hash table (Fagin et al., 1979): the high bits of a key's tag pick a
// segment from a directory, and the low bits a bucket in it, from which slots are probed linearly. A full
// segment splits in two, so the longest pause is that of rehashing 16 KiB.
//
// The first chunk and the first segment start tiny and grow, so a small shelf takes little memory. Adding or
// removing a key may therefore move other records.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "common/base/mix.h"
#include "server/store/slab.h"

enum { PD_SEGMENT_SLOTS = 2048, PD_BUCKET_SLOTS = 8 };  // A bucket is a cache line.

#define PD_NO_RECORD UINT32_MAX

// Its payload follows it, so that one burst from memory brings both.
typedef struct pd_record {
  int64_t key;
  uint32_t last_used;  // the low 32 bits of the shard's count of pushes
  uint32_t changed;    // the epoch of its last change
} pd_record;

typedef struct pd_index_slot {
  uint32_t tag, record;  // PD_NO_RECORD if the slot is empty
} pd_index_slot;

typedef struct pd_segment {
  uint32_t count;
  int depth;                 // how many high bits its tags have in common
  struct pd_segment *older;  // the one that was made before it
  char padding[PD_CACHE_LINE - sizeof(uint32_t) - sizeof(int) -
               sizeof(void *)];  // so that buckets are cache lines
  pd_index_slot slots[];
} pd_segment;

// What a key takes besides its payload, when its segment has just split. `max_bytes` counts keys by it.
#define PD_RECORD_OVERHEAD (sizeof(pd_record) + 20)

// How a table spreads its keys. The first `stripe_bits` of a key's hash pick its stripe, and the next 32 are
// its tag.
typedef struct pd_key_hashing {
  uint64_t salt;  // random, so that nobody can choose keys that collide
  int stripe_bits;
} pd_key_hashing;

PD_INLINE uint64_t pd_hash_of_key(pd_key_hashing hashing, int64_t key) {
  return pd_mix((uint64_t)key ^ hashing.salt);
}

PD_INLINE uint32_t pd_stripe_of_hash(pd_key_hashing hashing, uint64_t hash) {
  return (uint32_t)(hash >> 32 >> (32 - hashing.stripe_bits));
}

PD_INLINE uint32_t pd_tag_of_hash(pd_key_hashing hashing, uint64_t hash) {
  return (uint32_t)(hash >> (32 - hashing.stripe_bits));
}

typedef struct pd_shelf {
  pd_segment **directory;  // of 2^depth entries; NULL until the first key
  char **chunks;           // each for 2^chunk_bits records
  int depth, chunk_bits;
  uint32_t slot_mask;  // the number of slots in each segment, less one
  uint32_t count;
  size_t record_bytes;  // with the payload and padding

  pd_key_hashing hashing;
  pd_slab *slab;
  size_t payload_bytes;
  uint32_t capacity;  // how many records its chunks have room for
  size_t chunk_list_capacity;
  uint32_t segment_count;
  bool is_cache;  // Its segments and its chunks are two piles, so that it can shrink.
  pd_segment *newest_segment;
} pd_shelf;

void pd_shelf_init(pd_shelf *shelf, pd_slab *slab, pd_key_hashing hashing, size_t payload_bytes);
void pd_shelf_destroy(pd_shelf *shelf);

// Each record of a cache has `note_bytes` more after its payload.
void pd_shelf_init_cache(pd_shelf *shelf, pd_slab *slab, pd_key_hashing hashing, size_t payload_bytes,
                         size_t note_bytes);

// The most records, up to `count`, for which a cache takes no memory that it does not use.
size_t pd_shelf_round_down(const pd_shelf *shelf, size_t count);

// Frees most of what a cache has beyond the needs of `count` records, which are no fewer than it has.
void pd_shelf_trim(pd_shelf *shelf, size_t count);

// For a key that is not there. The caller sets the rest of the record. NULL without memory.
PD_MUST_USE pd_record *pd_shelf_add(pd_shelf *shelf, int64_t key);
void pd_shelf_remove(pd_shelf *shelf, uint32_t number);

PD_INLINE pd_record *pd_shelf_record(const pd_shelf *shelf, uint32_t number) {
  size_t in_chunk = number & ((1U << shelf->chunk_bits) - 1);
  return (pd_record *)(shelf->chunks[number >> shelf->chunk_bits] + in_chunk * shelf->record_bytes);
}

PD_INLINE void *pd_record_payload(const pd_record *record) {
  return (void *)(record + 1);
}

PD_INLINE uint32_t pd_shelf_tag(const pd_shelf *shelf, int64_t key) {
  return pd_tag_of_hash(shelf->hashing, pd_hash_of_key(shelf->hashing, key));
}

// The shelf must have a directory.
PD_INLINE pd_segment *pd_shelf_segment(const pd_shelf *shelf, uint32_t tag) {
  return shelf->directory[(uint64_t)tag >> (32 - shelf->depth)];
}

// The number of the key's record, or PD_NO_RECORD.
uint32_t pd_shelf_find(const pd_shelf *shelf, int64_t key);

pd_record *pd_shelf_find_record(const pd_shelf *shelf, int64_t key);  // NULL if it is not there

// The slot at which the search for a tag starts: the first of a bucket.
PD_INLINE uint32_t pd_shelf_home(const pd_shelf *shelf, uint32_t tag) {
  return tag & shelf->slot_mask & ~(uint32_t)(PD_BUCKET_SLOTS - 1);
}

// ---- Finding in stages ----
//
// Finding a key misses the cache for its bucket, and then for its record. These functions let a caller
// overlap the misses of many keys.

extern const pd_index_slot pd_empty_bucket[PD_BUCKET_SLOTS];

// The bucket that is `distance` buckets past the tag's home.
PD_INLINE const pd_index_slot *pd_shelf_bucket(const pd_shelf *shelf, uint32_t tag, uint32_t distance) {
  if (!shelf->count) return pd_empty_bucket;
  uint32_t at = (pd_shelf_home(shelf, tag) + distance * PD_BUCKET_SLOTS) & shelf->slot_mask;
  return &pd_shelf_segment(shelf, tag)->slots[at];
}

// The record of the first slot with this tag, or PD_NO_RECORD. Now and then it is that of another key. It has
// no branch, which would have to wait for the bucket.
PD_INLINE uint32_t pd_bucket_guess(const pd_index_slot *bucket, uint32_t tag) {
#ifdef __SSE2__
  const __m128i wanted = _mm_set1_epi32((int)tag), *pairs = (const __m128i *)bucket;
  __m128i low = _mm_packs_epi32(_mm_cmpeq_epi32(_mm_loadu_si128(pairs), wanted),
                                _mm_cmpeq_epi32(_mm_loadu_si128(pairs + 1), wanted));
  __m128i high = _mm_packs_epi32(_mm_cmpeq_epi32(_mm_loadu_si128(pairs + 2), wanted),
                                 _mm_cmpeq_epi32(_mm_loadu_si128(pairs + 3), wanted));
  // A bit for each tag and each record, of which the even ones are the tags'.
  uint32_t matches = (uint32_t)_mm_movemask_epi8(_mm_packs_epi16(low, high)) & 0x5555;
  uint32_t record = bucket[__builtin_ctz(matches | 0x4000) / 2].record;
  return record | -(uint32_t)(matches == 0);
#else
  uint32_t record = PD_NO_RECORD;
  for (int i = PD_BUCKET_SLOTS; i-- > 0;) record = bucket[i].tag == tag ? bucket[i].record : record;
  return record;
#endif
}

// If it is not, no key has been pushed past it.
PD_INLINE bool pd_bucket_is_full(const pd_index_slot *bucket) {
  return bucket[PD_BUCKET_SLOTS - 1].record != PD_NO_RECORD;
}
