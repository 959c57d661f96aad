// Exporting in pages; see table.h. Keys go in the order of their salted hash, which snapshots keep. A key's
// place in that order never changes, so a cursor stays good whatever happens to the table.
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/alloc.h"
#include "server/store/census.h"
#include "server/store/embedding/disk_rows.h"

// A key's rank is the high bits of its hash. A cursor has the next rank, and below it a few bits that tell
// one salt from another.
enum { RANK_BITS = 43, SALT_BITS = 8 };
#define BYTES_READ_AT_ONCE (512 * PD_KIB)  // of rows on disk, about
#define END_RANK ((uint64_t)1 << RANK_BITS)

typedef struct ranked_record {
  uint64_t rank;
  const pd_record *record;
  int kind;
} ranked_record;

typedef struct export_job {
  const pd_embedding *table;
  pd_stripe_set *set;
  pd_embedding_page *page;
  uint64_t rank;  // All keys below it have been given.
  bool is_page_full;
  bool holds_stripes;
  ranked_record *found;  // room for a segment of each shelf

  // Of a shard on disk: the rows that stand in for a segment.
  uint64_t end;
  size_t cached_count, stored_count;  // The cached ones are in `found`.
  uint32_t *slots;                    // of the others; room for a segment
  char *stored;                       // their records
} export_job;

static uint64_t hash_of_rank(uint64_t rank) {
  return rank << (64 - RANK_BITS);
}

static uint64_t salt_bits(const pd_stripe_set *set) {
  return pd_mix(set->hashing.salt) >> (64 - SALT_BITS);
}

// The segment that has the job's next rank, or NULL. `*end` is lowered to the first rank beyond it.
static const pd_segment *next_segment(const export_job *job, const pd_shelf *shelf, uint64_t *end) {
  uint32_t tag = pd_tag_of_hash(shelf->hashing, hash_of_rank(job->rank));
  const pd_segment *segment = shelf->count ? pd_shelf_segment(shelf, tag) : NULL;
  uint64_t span = END_RANK >> (shelf->hashing.stripe_bits + (segment ? segment->depth : 0));
  *end = PD_MIN(*end, (job->rank / span + 1) * span);
  return segment;
}

// Adds the segment's records from the job's rank up to `end` to those found, and returns their new number.
static size_t gather(export_job *job, const pd_stripe *stripe, int kind, const pd_segment *segment,
                     uint64_t end, size_t count) {
  const pd_shelf *shelf = &stripe->shelves[kind];
  uint32_t first_tag = pd_tag_of_hash(shelf->hashing, hash_of_rank(job->rank));
  uint32_t last_tag = pd_tag_of_hash(shelf->hashing, hash_of_rank(end - 1));
  size_t first = count, near = count;
  for (const pd_index_slot *slot = segment->slots; slot <= segment->slots + shelf->slot_mask; slot++) {
    if (slot->record != PD_NO_RECORD && slot->tag >= first_tag && slot->tag <= last_tag)
      job->found[near++].record = pd_shelf_record(shelf, slot->record);
  }
  for (size_t i = first; i < near; i++) {
    const pd_record *record = job->found[i].record;
    uint64_t rank = pd_hash_of_key(shelf->hashing, record->key) >> (64 - RANK_BITS);
    if (rank >= job->rank && !pd_stripe_is_too_old(stripe, record))
      job->found[count++] = (ranked_record){rank, record, kind};
  }
  return count;
}

// ---- Rows on disk ----

static uint64_t rank_of_key(const export_job *job, int64_t key) {
  return pd_hash_of_key(job->set->hashing, key) >> (64 - RANK_BITS);
}

static void note_entry(void *context, const pd_key_entry *entry) {
  export_job *job = context;
  uint64_t rank = rank_of_key(job, entry->key);
  if (rank < job->rank || rank >= job->end) return;
  if (job->cached_count + job->stored_count >= PD_SEGMENT_SLOTS) {
    job->stored_count++;
  } else if (entry->slot == PD_NO_SLOT) {
    job->found[job->cached_count++].record =
        pd_shelf_find_record(&job->set->stripes->shelves[PD_EMBEDDING_ROWS], entry->key);
  } else {
    job->slots[job->stored_count++] = entry->slot;
  }
}

// Lists about as many rows as the page has room for, and at most a segment's. It lowers `*end` to fit.
static void list_rows_on_disk(export_job *job, const pd_disk_rows *disk, size_t room, uint64_t *end) {
  size_t most = PD_MIN(PD_MIN(room, PD_SEGMENT_SLOTS / 2), BYTES_READ_AT_ONCE / disk->file.slot_bytes);
  int bits = 0;
  while (disk->key_index.count >> bits > PD_MAX(most, 1)) bits++;
  do {
    uint64_t span = END_RANK >> PD_MIN(bits, RANK_BITS);
    job->end = *end = PD_MIN(*end, (job->rank / span + 1) * span);
    job->cached_count = job->stored_count = 0;
    pd_key_index_each(&disk->key_index, hash_of_rank(job->rank),
                      PD_MIN(bits, pd_key_index_depth(&disk->key_index)), note_entry, job);
    bits++;
  } while (job->cached_count + job->stored_count > PD_SEGMENT_SLOTS);
}

// Reads the listed slots, and spreads their records out so that they are aligned.
static pd_status *read_stored(export_job *job, const pd_row_file *file) {
  size_t stride = pd_align_up(file->slot_bytes, _Alignof(pd_record));
  pd_free(job->stored);
  job->stored = pd_malloc(job->stored_count * stride);
  if (!job->stored) return pd_out_of_memory();
  job->set->long_changes++;
  pd_status *status = pd_row_file_read(file, job->slots, (uint32_t)job->stored_count, job->stored);
  job->set->long_changes--;
  for (size_t i = job->stored_count; i-- > 0 && !status;) {
    job->found[job->cached_count + i].record =
        memmove(job->stored + i * stride, job->stored + i * file->slot_bytes, file->record_bytes);
  }
  return status;
}

// As gather, for the rows of a shard on disk. They do not enter its cache.
static pd_status *gather_from_disk(export_job *job, const pd_stripe *stripe, size_t room, uint64_t *end,
                                   size_t *out_count) {
  list_rows_on_disk(job, stripe->disk, room, end);
  if (job->stored_count) PD_TRY(read_stored(job, &stripe->disk->file));
  for (size_t i = 0; i < job->cached_count + job->stored_count; i++) {
    const pd_record *record = job->found[i].record;
    if (!pd_stripe_is_too_old(stripe, record))
      job->found[(*out_count)++] = (ranked_record){rank_of_key(job, record->key), record, PD_EMBEDDING_ROWS};
  }
  return NULL;
}

// ---- Pages ----

static int compare_ranks(const void *a, const void *b) {
  uint64_t first = ((const ranked_record *)a)->rank, second = ((const ranked_record *)b)->rank;
  return (first > second) - (first < second);
}

static void copy_row(const pd_row_format *format, const void *row, const pd_embedding_page *page, size_t at) {
  if (page->stored_rows) {
    memcpy((char *)page->stored_rows + at * format->bytes, row, format->bytes);
    return;
  }
  pd_row_read(format, row, page->values + at * format->dim);
  size_t state_size = page->state ? format->state_size : 0;
  if (state_size)
    memcpy(page->state + at * state_size, pd_row_state(format, row), state_size * sizeof(float));
}

// Candidates fill `keys` and `ages` from the end, until the number of rows is known.
static void add_to_page(const export_job *job, const pd_stripe *stripe, const ranked_record *found) {
  pd_embedding_page *page = job->page;
  size_t at;
  if (found->kind == PD_EMBEDDING_ROWS) {
    at = page->row_count++;
    copy_row(&job->table->format, pd_record_payload(found->record), page, at);
  } else {
    at = page->capacity - ++page->candidate_count;
    page->sightings[at] = *(const uint32_t *)pd_record_payload(found->record);
  }
  page->keys[at] = found->record->key;
  if (page->ages) page->ages[at] = pd_stripe_age_of(stripe, found->record);
}

static void move_candidates_down(const pd_embedding_page *page) {
  size_t from = page->capacity - page->candidate_count, bytes = page->candidate_count * sizeof(int64_t);
  if (!bytes) return;
  memmove(page->keys + page->row_count, page->keys + from, bytes);
  memmove(page->ages + page->row_count, page->ages + from, bytes);
  memmove(page->sightings, page->sightings + from, bytes);
}

// Gives the keys up to the end of the next segment, or as many of them as fit.
static pd_status *export_segment(export_job *job, const pd_stripe *stripe) {
  int kinds = job->page->ages ? PD_SHELVES : 1;
  const pd_segment *segments[PD_SHELVES];
  uint64_t end = END_RANK;
  for (int kind = 0; kind < kinds; kind++)
    segments[kind] =
        pd_stripe_is_on_disk(stripe, kind) ? NULL : next_segment(job, &stripe->shelves[kind], &end);
  size_t count = 0, room = job->page->capacity - job->page->row_count - job->page->candidate_count;
  if (stripe->disk) PD_TRY(gather_from_disk(job, stripe, room, &end, &count));
  for (int kind = 0; kind < kinds; kind++) {
    if (segments[kind]) count = gather(job, stripe, kind, segments[kind], end, count);
  }
  if (count > room) {
    qsort(job->found, count, sizeof *job->found, compare_ranks);
    end = job->found[room].rank;
    job->is_page_full = true;
  }
  for (size_t i = 0; i < count; i++) {
    if (job->found[i].rank < end) add_to_page(job, stripe, &job->found[i]);
  }
  job->rank = end;
  return NULL;
}

static pd_status *fill_page(export_job *job) {
  pd_embedding_page *page = job->page;
  if (page->cursor && ((uint64_t)page->cursor & ((1U << SALT_BITS) - 1)) != salt_bits(job->set)) {
    return pd_error(PD_FAILED_PRECONDITION,
                    "the cursor %" PRId64
                    " is not one of this table's, or the table has been replaced during the "
                    "export: start again",
                    page->cursor);
  }
  page->row_count = page->candidate_count = 0;
  while (job->rank < END_RANK && !job->is_page_full) {
    pd_stripe *stripe = &job->set->stripes[pd_stripe_of_hash(job->set->hashing, hash_of_rank(job->rank))];
    if (!job->holds_stripes) pd_stripe_lock_to_read(stripe);
    pd_status *status = export_segment(job, stripe);
    if (!job->holds_stripes) pd_stripe_unlock(stripe);
    PD_TRY(status);
  }
  // Keys of one rank cannot be told apart by a cursor, so they must share a page.
  if (job->is_page_full && !page->row_count && !page->candidate_count)
    return pd_invalid("a limit of %zu is too low for the next page", page->capacity);
  move_candidates_down(page);
  page->cursor = job->rank == END_RANK ? -1 : (int64_t)(job->rank << SALT_BITS | salt_bits(job->set));
  return NULL;
}

static pd_status *export_page(export_job job) {
  job.rank = (uint64_t)job.page->cursor >> SALT_BITS;
  PD_REQUIRE(job.rank < END_RANK, "%" PRId64 " is not the cursor of a page", job.page->cursor);
  size_t most_found = (size_t)PD_SHELVES * PD_SEGMENT_SLOTS;
  job.found = pd_malloc(most_found * sizeof *job.found + PD_SEGMENT_SLOTS * sizeof *job.slots);
  if (!job.found) return pd_out_of_memory();
  job.slots = (uint32_t *)(job.found + most_found);
  pd_status *status = fill_page(&job);
  pd_free(job.found);
  pd_free(job.stored);
  return status;
}

pd_status *pd_embedding_export(pd_embedding *table, pd_embedding_page *page) {
  if (table->incomplete_shards) return pd_mirror_lacks_rows();
  pd_stripe_set *set = pd_embedding_retain_set(table);
  pd_status *status = export_page((export_job){.table = table, .set = set, .page = page});
  pd_stripe_set_release(set);
  if (!status) pd_count_read(&table->resource, page->row_count * table->dim * sizeof(float));
  return status;
}

pd_status *pd_embedding_export_held(const pd_embedding *table, pd_stripe_set *set, pd_embedding_page *page) {
  return export_page((export_job){.table = table, .set = set, .page = page, .holds_stripes = true});
}
