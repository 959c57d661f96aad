#include "server/store/embedding/shelf.h"

#include "common/base/alloc.h"
#include "server/store/pile.h"

#define MAX_CHUNK_BYTES (60 * PD_KIB)        // unless one record is larger
#define MAX_CACHE_CHUNK_BYTES (16 * PD_KIB)  // Hundreds of caches may share a small budget.
enum {
  MAX_DEPTH = 21,  // the other bits of a tag pick the bucket
  MIN_SLOTS = 16,
};

const pd_index_slot pd_empty_bucket[PD_BUCKET_SLOTS] = {
    [0 ... PD_BUCKET_SLOTS - 1] = {.record = PD_NO_RECORD}};

// A chunk holds the largest power of two of records that fits.
static int chunk_bits_for(size_t record_bytes, size_t most_bytes) {
  int bits = 0;
  while (record_bytes << (bits + 1) <= most_bytes) bits++;
  return bits;
}

void pd_shelf_init(pd_shelf *shelf, pd_slab *slab, pd_key_hashing hashing, size_t payload_bytes) {
  size_t record_bytes = pd_align_up(sizeof(pd_record) + payload_bytes, _Alignof(pd_record));
  *shelf = (pd_shelf){.chunk_bits = chunk_bits_for(record_bytes, MAX_CHUNK_BYTES),
                      .record_bytes = record_bytes,
                      .hashing = hashing,
                      .slab = slab,
                      .payload_bytes = payload_bytes};
}

void pd_shelf_init_cache(pd_shelf *shelf, pd_slab *slab, pd_key_hashing hashing, size_t payload_bytes,
                         size_t note_bytes) {
  pd_shelf_init(shelf, slab, hashing, payload_bytes + note_bytes);
  shelf->payload_bytes = payload_bytes;
  shelf->chunk_bits = chunk_bits_for(shelf->record_bytes, MAX_CACHE_CHUNK_BYTES);
  shelf->is_cache = true;
}

// For any segment or chunk but the first.
static void *allocate_piece(const pd_shelf *shelf, size_t size, size_t number, void *previous) {
  return shelf->is_cache ? pd_pile_add(shelf->slab, size, number, previous)
                         : pd_slab_alloc(shelf->slab, size);
}

// ---- The index ----

static size_t segment_bytes(size_t slot_count) {
  return sizeof(pd_segment) + slot_count * sizeof(pd_index_slot);
}

static bool is_full(const pd_shelf *shelf, const pd_segment *segment) {
  return segment->count >= (shelf->slot_mask + 1) * 4 / 5;
}

static void empty_segment(const pd_shelf *shelf, pd_segment *segment, int depth) {
  memset(segment->slots, 0xFF, (shelf->slot_mask + 1) * sizeof *segment->slots);
  segment->count = 0;
  segment->depth = depth;
}

// A bucket fills from its start, so this is also its first empty slot. Counting needs no branch, where a
// search would have one that the processor cannot predict.
static uint32_t count_taken(const pd_index_slot *bucket) {
  uint32_t count = 0;
  for (int i = 0; i < PD_BUCKET_SLOTS; i++) count += bucket[i].record != PD_NO_RECORD;
  return count;
}

static void place(const pd_shelf *shelf, pd_index_slot slot) {
  pd_segment *segment = pd_shelf_segment(shelf, slot.tag);
  uint32_t at = pd_shelf_home(shelf, slot.tag);
  while (pd_bucket_is_full(&segment->slots[at])) at = (at + PD_BUCKET_SLOTS) & shelf->slot_mask;
  segment->slots[at + count_taken(&segment->slots[at])] = slot;
  segment->count++;
}

static void place_all(const pd_shelf *shelf, const pd_index_slot *slots, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (slots[i].record != PD_NO_RECORD) place(shelf, slots[i]);
  }
}

static bool start_index(pd_shelf *shelf) {
  pd_segment **directory = pd_malloc(sizeof *directory);
  if (!directory) return false;
  directory[0] = pd_slab_resize_loose(shelf->slab, NULL, 0, segment_bytes(MIN_SLOTS));
  if (!directory[0]) {
    pd_free(directory);
    return false;
  }
  shelf->directory = directory;
  shelf->segment_count = 1;
  shelf->newest_segment = directory[0];
  directory[0]->older = NULL;
  shelf->slot_mask = MIN_SLOTS - 1;
  empty_segment(shelf, directory[0], 0);
  return true;
}

static bool double_only_segment(pd_shelf *shelf) {
  size_t old_count = shelf->slot_mask + 1;
  pd_segment *segment = pd_slab_resize_loose(shelf->slab, shelf->directory[0], segment_bytes(old_count),
                                             segment_bytes(2 * old_count));
  if (!segment) return false;
  pd_index_slot old[PD_SEGMENT_SLOTS / 2];
  memcpy(old, segment->slots, old_count * sizeof *old);
  shelf->directory[0] = shelf->newest_segment = segment;
  shelf->slot_mask = (uint32_t)(2 * old_count - 1);
  empty_segment(shelf, segment, 0);
  place_all(shelf, old, old_count);
  return true;
}

static bool double_directory(pd_shelf *shelf) {
  size_t size = (size_t)2 << shelf->depth;
  pd_segment **directory =
      shelf->depth < MAX_DEPTH ? pd_realloc(shelf->directory, size * sizeof *directory) : NULL;
  if (!directory) return false;
  for (size_t i = size; i-- > 0;) directory[i] = directory[i / 2];
  shelf->directory = directory;
  shelf->depth++;
  return true;
}

// Splits the segment that `tag` belongs in. The next bit of each tag decides which half it goes to.
static bool split(pd_shelf *shelf, uint32_t tag) {
  pd_segment *low = pd_shelf_segment(shelf, tag);
  if (low->depth == shelf->depth && !double_directory(shelf)) return false;
  pd_segment *high =
      allocate_piece(shelf, segment_bytes(PD_SEGMENT_SLOTS), shelf->segment_count, shelf->newest_segment);
  if (!high) return false;
  high->older = shelf->newest_segment;
  shelf->newest_segment = high;
  shelf->segment_count++;
  pd_index_slot old[PD_SEGMENT_SLOTS];
  memcpy(old, low->slots, sizeof old);
  int depth = low->depth + 1;
  empty_segment(shelf, low, depth);
  empty_segment(shelf, high, depth);
  // Each half has `span` entries in the directory. Those of the high half have a prefix that ends in 1.
  size_t span = (size_t)1 << (shelf->depth - depth);
  uint32_t high_prefix = (tag >> (32 - depth)) | 1;
  size_t first = high_prefix * span;
  for (size_t i = 0; i < span; i++) shelf->directory[first + i] = high;
  place_all(shelf, old, PD_SEGMENT_SLOTS);
  return true;
}

static bool make_room_in_index(pd_shelf *shelf, uint32_t tag) {
  if (!shelf->directory) return start_index(shelf);
  while (is_full(shelf, pd_shelf_segment(shelf, tag))) {
    bool is_small = shelf->slot_mask + 1 < PD_SEGMENT_SLOTS;
    if (!(is_small ? double_only_segment(shelf) : split(shelf, tag))) return false;
  }
  return true;
}

// Where in its segment the slot of this record is.
static uint32_t locate(const pd_shelf *shelf, uint32_t number, pd_segment **out_segment) {
  uint32_t tag = pd_shelf_tag(shelf, pd_shelf_record(shelf, number)->key);
  pd_segment *segment = *out_segment = pd_shelf_segment(shelf, tag);
  uint32_t at = pd_shelf_home(shelf, tag);
  while (segment->slots[at].record != number) at = (at + 1) & shelf->slot_mask;
  return at;
}

// Closes the gap by moving later slots back, so that there are no tombstones.
static void unplace(const pd_shelf *shelf, uint32_t number) {
  pd_segment *segment;
  uint32_t gap = locate(shelf, number, &segment), mask = shelf->slot_mask;
  pd_index_slot *slots = segment->slots;
  for (uint32_t at = (gap + 1) & mask; slots[at].record != PD_NO_RECORD; at = (at + 1) & mask) {
    // A slot may not move to before its home, where probes for it start.
    uint32_t past_home = (at - pd_shelf_home(shelf, slots[at].tag)) & mask;
    uint32_t past_gap = (at - gap) & mask;
    if (past_home < past_gap) continue;
    slots[gap] = slots[at];
    gap = at;
  }
  slots[gap].record = PD_NO_RECORD;
  segment->count--;
}

uint32_t pd_shelf_find(const pd_shelf *shelf, int64_t key) {
  if (!shelf->count) return PD_NO_RECORD;
  uint32_t tag = pd_shelf_tag(shelf, key);
  const pd_index_slot *slots = pd_shelf_segment(shelf, tag)->slots;
  uint32_t at = pd_shelf_home(shelf, tag);
  // Buckets without the tag are passed over whole, which settles the search for nearly all new keys.
  for (; pd_bucket_guess(&slots[at], tag) == PD_NO_RECORD; at = (at + PD_BUCKET_SLOTS) & shelf->slot_mask) {
    if (!pd_bucket_is_full(&slots[at])) return PD_NO_RECORD;
  }
  for (;; at++) {
    pd_index_slot slot = slots[at & shelf->slot_mask];
    if (slot.record == PD_NO_RECORD) return PD_NO_RECORD;
    if (slot.tag == tag && pd_shelf_record(shelf, slot.record)->key == key) return slot.record;
  }
}

pd_record *pd_shelf_find_record(const pd_shelf *shelf, int64_t key) {
  uint32_t number = pd_shelf_find(shelf, key);
  return number == PD_NO_RECORD ? NULL : pd_shelf_record(shelf, number);
}

// ---- Records ----

// The first chunk grows by 3% at a time, until it is as large as the others. The index is full long
// before the numbers run out.
static bool add_capacity(pd_shelf *shelf) {
  uint32_t chunk = shelf->capacity >> shelf->chunk_bits, per_chunk = 1U << shelf->chunk_bits;
  if (!pd_reserve(&shelf->chunks, &shelf->chunk_list_capacity, chunk + 1, sizeof(char *))) return false;
  uint32_t old = shelf->capacity, capacity = chunk ? old + per_chunk : PD_MIN(old + old / 32 + 1, per_chunk);
  char *records =
      chunk ? allocate_piece(shelf, per_chunk * shelf->record_bytes, chunk, shelf->chunks[chunk - 1])
            : pd_slab_resize_loose(shelf->slab, old ? shelf->chunks[0] : NULL, old * shelf->record_bytes,
                                   capacity * shelf->record_bytes);
  if (!records) return false;
  shelf->chunks[chunk] = records;
  shelf->capacity = capacity;
  return true;
}

pd_record *pd_shelf_add(pd_shelf *shelf, int64_t key) {
  uint32_t tag = pd_shelf_tag(shelf, key);
  if (!make_room_in_index(shelf, tag)) return NULL;
  if (shelf->count == shelf->capacity && !add_capacity(shelf)) return NULL;
  place(shelf, (pd_index_slot){tag, shelf->count});
  pd_record *record = pd_shelf_record(shelf, shelf->count++);
  record->key = key;
  return record;
}

void pd_shelf_remove(pd_shelf *shelf, uint32_t number) {
  unplace(shelf, number);
  uint32_t last = --shelf->count;
  if (number == last) return;
  pd_segment *segment;
  uint32_t at = locate(shelf, last, &segment);
  segment->slots[at].record = number;
  memcpy(pd_shelf_record(shelf, number), pd_shelf_record(shelf, last), shelf->record_bytes);
}

// ---- Freeing ----

static void free_cache_index(const pd_shelf *shelf) {
  pd_segment *segment = shelf->newest_segment;
  for (uint32_t number = shelf->segment_count; number--;) {
    pd_segment *older = segment->older;
    pd_slab_count_less(shelf->slab, pd_pile_remove(segment_bytes(shelf->slot_mask + 1), number, segment));
    segment = older;
  }
  pd_free(shelf->directory);
}

// Segments never merge, so the index is built anew. Without memory the old one stays.
static void rebuild_index(pd_shelf *shelf) {
  pd_shelf rebuilt = *shelf;
  rebuilt.directory = NULL;
  rebuilt.depth = 0;
  rebuilt.segment_count = 0;
  for (uint32_t number = 0; number < shelf->count; number++) {
    uint32_t tag = pd_shelf_tag(shelf, pd_shelf_record(shelf, number)->key);
    if (!make_room_in_index(&rebuilt, tag)) {
      free_cache_index(&rebuilt);
      return;
    }
    place(&rebuilt, (pd_index_slot){tag, number});
  }
  free_cache_index(shelf);
  // Only the index is written back, since other threads read the sizes of records without the lock.
  shelf->directory = rebuilt.directory;
  shelf->depth = rebuilt.depth;
  shelf->slot_mask = rebuilt.slot_mask;
  shelf->segment_count = rebuilt.segment_count;
  shelf->newest_segment = rebuilt.newest_segment;
}

// The first chunk stays.
static void free_cache_chunks(pd_shelf *shelf, size_t count) {
  uint32_t per_chunk = 1U << shelf->chunk_bits;
  while (shelf->capacity >= PD_MAX(count, per_chunk) + per_chunk) {
    shelf->capacity -= per_chunk;
    uint32_t chunk = shelf->capacity >> shelf->chunk_bits;
    pd_slab_count_less(shelf->slab,
                       pd_pile_remove(per_chunk * shelf->record_bytes, chunk, shelf->chunks[chunk]));
  }
}

size_t pd_shelf_round_down(const pd_shelf *shelf, size_t count) {
  size_t chunks = count >> shelf->chunk_bits;
  size_t rounded = pd_pile_round_down(shelf->record_bytes << shelf->chunk_bits, chunks + 1);
  return PD_MIN(rounded << shelf->chunk_bits, count);
}

// A segment that has just split is two fifths full. A quarter leaves a margin before the next rebuilding.
void pd_shelf_trim(pd_shelf *shelf, size_t count) {
  free_cache_chunks(shelf, count);
  if (shelf->segment_count > 1 && count < (size_t)shelf->segment_count * PD_SEGMENT_SLOTS / 4)
    rebuild_index(shelf);
}

// The first segment and the first chunk are always loose pieces of the slab.
void pd_shelf_destroy(pd_shelf *shelf) {
  if (shelf->is_cache) {
    free_cache_chunks(shelf, 0);
    free_cache_index(shelf);
  } else if (shelf->directory) {
    pd_free(shelf->directory[0]);
    pd_free(shelf->directory);
  }
  if (shelf->capacity) pd_free(shelf->chunks[0]);
  pd_free(shelf->chunks);
}
