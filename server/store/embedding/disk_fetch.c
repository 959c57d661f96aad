// Brings the rows of a call into the cache; see disk_rows.h.
#include "common/base/alloc.h"
#include "server/store/embedding/disk_rows.h"
#include "server/store/embedding/visit.h"

#define BYTES_READ_AT_ONCE (512 * PD_KIB)  // unless one row is larger
// After a lookup with this many misses, the next is not tried without the disk.
enum { MANY_MISSES = 8 };
// A row takes about a microsecond from the page cache, and waking a thread takes tens.
enum { MIN_ROWS_FOR_THREADS = 192, PARTS = 4 };
enum { ROWS_AHEAD = 8 };

// ---- Finding out what is missing ----

typedef struct key_survey {
  bool pins;         // the cached rows, for this turn
  bool counts_uses;  // Only one survey of a call should.
  bool is_lookup;
  size_t cached_count, unknown_count;
  size_t missed_count;
  uint32_t *missed;  // optional: for their numbers in the key index
} key_survey;

static void note_cached(const pd_disk_rows *disk, key_survey *survey, pd_cache_note *note) {
  survey->cached_count++;
  if (survey->pins) note->turn = (uint16_t)disk->turn;
  if (!survey->is_lookup && note->slot != PD_NO_SLOT) pd_row_file_prefetch_books(&disk->file, note->slot);
  if (!survey->counts_uses) return;
  // A pull and its push are one use, or no row would seem to be used only once.
  bool was_awaited = atomic_load_explicit(&note->is_awaited, memory_order_relaxed);
  if (was_awaited != survey->is_lookup)
    atomic_store_explicit(&note->is_awaited, survey->is_lookup, memory_order_relaxed);
  uint8_t passes = atomic_load_explicit(&note->passes, memory_order_relaxed);
  if (passes + PD_PASSES_PER_USE <= PD_MAX_PASSES && (survey->is_lookup || !was_awaited))
    atomic_store_explicit(&note->passes, passes + PD_PASSES_PER_USE, memory_order_relaxed);
}

// The keys go through each stage together, so that their misses of the processor's cache overlap.
static void survey_burst(const pd_disk_rows *disk, const int64_t *keys, uint32_t count, key_survey *survey) {
  const pd_shelf *shelf = pd_cache_shelf(disk);
  uint32_t tags[PD_KEY_INDEX_BURST], numbers[PD_KEY_INDEX_BURST], uncached_count = 0;
  const pd_record *guesses[PD_KEY_INDEX_BURST];
  int64_t uncached[PD_KEY_INDEX_BURST];
  for (uint32_t i = 0; i < count; i++) {
    tags[i] = pd_shelf_tag(shelf, keys[i]);
    __builtin_prefetch(pd_shelf_bucket(shelf, tags[i], 0));
  }
  for (uint32_t i = 0; i < count; i++) {
    uint32_t place = pd_bucket_guess(pd_shelf_bucket(shelf, tags[i], 0), tags[i]);
    guesses[i] = place == PD_NO_RECORD ? NULL : pd_shelf_record(shelf, place);
    if (!guesses[i]) continue;
    __builtin_prefetch(guesses[i]);
    __builtin_prefetch(pd_cache_note_of(shelf, guesses[i]));
  }
  for (uint32_t i = 0; i < count; i++) {
    bool is_right = guesses[i] && guesses[i]->key == keys[i];
    const pd_record *record = is_right ? guesses[i] : pd_shelf_find_record(shelf, keys[i]);
    if (record) {
      note_cached(disk, survey, pd_cache_note_of(shelf, record));
    } else {
      uncached[uncached_count++] = keys[i];
    }
  }
  if (!uncached_count) return;
  pd_key_index_find_all(&disk->key_index, uncached, uncached_count, numbers);
  for (uint32_t i = 0; i < uncached_count; i++) {
    if (numbers[i] == PD_NO_ENTRY) {
      survey->unknown_count++;
      continue;
    }
    if (survey->missed) survey->missed[survey->missed_count] = numbers[i];
    survey->missed_count++;
  }
}

// Without a list for the missed rows, it stops at the first.
static void survey_keys(const pd_disk_rows *disk, const int64_t *keys, size_t count, key_survey *survey) {
  for (size_t at = 0; at < count && (survey->missed || !survey->missed_count); at += PD_KEY_INDEX_BURST)
    survey_burst(disk, keys + at, (uint32_t)PD_MIN(count - at, PD_KEY_INDEX_BURST), survey);
}

// ---- Reading rows ----

// The missed rows of a fetch on their way from the file, a batch at a time.
typedef struct row_batch {
  pd_disk_rows *disk;
  uint64_t turn;  // of the fetch
  bool is_lookup;
  uint32_t count, *numbers, *slots;
  char *records;
  uint64_t writes;  // the file's, when the slots were looked up

  // Room is made once, while the first batch is read.
  size_t wanted_rows, new_rows;
  pd_status *lack_of_room;
  uint32_t first_reading_part;  // 1 if part 0 makes room
  atomic_bool has_failed_to_read;
} row_batch;

// Other calls may have run since the survey, so a number may now be that of any row, or of none.
static uint32_t slot_if_missing(const pd_disk_rows *disk, uint32_t number) {
  return number < disk->key_index.count ? pd_key_index_entry_at(&disk->key_index, number)->slot : PD_NO_SLOT;
}

static void look_slots_up(row_batch *batch) {
  uint32_t kept = 0;
  for (uint32_t i = 0; i < batch->count; i++) {
    batch->numbers[kept] = batch->numbers[i];
    batch->slots[kept] = slot_if_missing(batch->disk, batch->numbers[i]);
    kept += batch->slots[kept] != PD_NO_SLOT;
  }
  batch->count = kept;
  batch->writes = batch->disk->file.writes;
}

// After another turn, a row may have come in, changed, and gone out to the same slot again.
static bool is_still_good(const row_batch *batch, uint32_t at) {
  const pd_disk_rows *disk = batch->disk;
  if (slot_if_missing(disk, batch->numbers[at]) != batch->slots[at]) return false;
  return disk->turn == batch->turn ||
         pd_row_file_is_unwritten_since(&disk->file, batch->slots[at], batch->writes);
}

static pd_status *cache_rows(const row_batch *batch) {
  pd_disk_rows *disk = batch->disk;
  pd_shelf *shelf = pd_cache_shelf(disk);
  for (uint32_t i = 0; i < batch->count; i++) {
    if (i + ROWS_AHEAD < batch->count) {
      int64_t ahead;
      memcpy(&ahead, batch->records + (i + ROWS_AHEAD) * disk->file.slot_bytes, sizeof ahead);
      __builtin_prefetch(pd_shelf_bucket(shelf, pd_shelf_tag(shelf, ahead), 0));
      __builtin_prefetch(pd_key_index_entry_at(&disk->key_index, batch->numbers[i + ROWS_AHEAD]));
    }
    if (!is_still_good(batch, i)) continue;
    pd_key_entry *entry = pd_key_index_entry_at(&disk->key_index, batch->numbers[i]);
    const char *stored = batch->records + i * disk->file.slot_bytes;
    if (memcmp(stored, &entry->key, sizeof entry->key) != 0) return pd_row_file_damage();
    pd_record *record = pd_shelf_add(shelf, entry->key);
    if (!record) return pd_out_of_memory();
    memcpy(record, stored, disk->file.record_bytes);
    *pd_cache_note_of(shelf, record) = (pd_cache_note){.number = batch->numbers[i],
                                                       .slot = entry->slot,
                                                       .turn = (uint16_t)disk->turn,
                                                       .is_awaited = batch->is_lookup};
    entry->slot = PD_NO_SLOT;
  }
  return NULL;
}

static void make_room_once(row_batch *batch) {
  if (batch->wanted_rows)
    batch->lack_of_room = pd_cache_make_room(batch->disk, batch->wanted_rows, batch->new_rows);
  batch->wanted_rows = 0;
}

// While it is held so, calls that may not block do not wait for it.
static void lock_for_long(pd_stripe *stripe) {
  pd_stripe_lock_to_write(stripe);
  stripe->set->long_changes++;
}

static void unlock_after_long(pd_stripe *stripe) {
  stripe->set->long_changes--;
  pd_stripe_unlock(stripe);
}

// The first part may make room, and each of the others reads some rows.
static void do_parts(void *context, int64_t begin, int64_t end) {
  row_batch *batch = context;
  const pd_row_file *file = &batch->disk->file;
  uint32_t skipped = batch->first_reading_part, reading_parts = PARTS - skipped;
  if (begin < skipped) {
    lock_for_long(batch->disk->stripe);
    make_room_once(batch);
    unlock_after_long(batch->disk->stripe);
  }
  uint32_t first = batch->count * (uint32_t)PD_MAX(begin - skipped, 0) / reading_parts;
  uint32_t count = batch->count * (uint32_t)(end - skipped) / reading_parts - first;
  if (!pd_row_file_try_read(file, batch->slots + first, count, batch->records + first * file->slot_bytes))
    batch->has_failed_to_read = true;
}

// After a failure it gives pd_would_block(), so that the rows are read again with the lock.
static pd_status *read_unlocked(row_batch *batch) {
  pd_pool *pool = pd_disk_pool();
  bool has_help = batch->count >= MIN_ROWS_FOR_THREADS && pool && !pd_pool_has_backlog(pool);
  if (!has_help || pd_cache_has_room(batch->disk, batch->wanted_rows, batch->new_rows)) make_room_once(batch);
  batch->first_reading_part = batch->wanted_rows != 0;
  unlock_after_long(batch->disk->stripe);
  if (has_help) {
    pd_parallel_for(pool, PARTS, SIZE_MAX, do_parts, batch);
  } else {
    do_parts(batch, 0, PARTS);
  }
  lock_for_long(batch->disk->stripe);
  return batch->has_failed_to_read ? pd_would_block() : NULL;
}

static pd_status *read_batch(row_batch *batch, const pd_fetch *fetch) {
  look_slots_up(batch);
  pd_disk_counters.misses += batch->count;
  if (!fetch->may_unlock) make_room_once(batch);
  PD_TRY(fetch->may_unlock
             ? read_unlocked(batch)
             : pd_row_file_read(&batch->disk->file, batch->slots, batch->count, batch->records));
  // The rows that a read brings are clean, so they need no room in the file to go again.
  return batch->lack_of_room && fetch->is_change ? NULL : cache_rows(batch);
}

static pd_status *read_missed(row_batch *batch, const pd_fetch *fetch, const key_survey *survey) {
  size_t slot_bytes = batch->disk->file.slot_bytes;
  size_t most = PD_MIN(survey->missed_count, PD_MAX(BYTES_READ_AT_ONCE / slot_bytes, 1));
  batch->slots = pd_malloc(most * (sizeof(uint32_t) + slot_bytes));
  if (!batch->slots) return pd_out_of_memory();
  batch->records = (char *)(batch->slots + most);
  pd_status *status = NULL;
  for (size_t at = 0; at < survey->missed_count && !status; at += most) {
    batch->numbers = survey->missed + at;
    batch->count = (uint32_t)PD_MIN(survey->missed_count - at, most);
    status = read_batch(batch, fetch);
    if (batch->lack_of_room && fetch->is_change) break;
  }
  pd_free(batch->slots);
  return status;
}

// ---- Fetching ----

static pd_status *bring_in(pd_disk_rows *disk, const pd_fetch *fetch, const key_survey *survey) {
  size_t new_rows = fetch->is_change ? survey->unknown_count : 0, more = survey->missed_count + new_rows;
  if (!more) return NULL;
  if (!fetch->may_block)
    return !survey->missed_count && pd_cache_has_room(disk, more, new_rows) ? NULL : pd_would_block();
  row_batch batch = {.disk = disk,
                     .turn = disk->turn,
                     .is_lookup = fetch->is_lookup,
                     .wanted_rows = more,
                     .new_rows = new_rows};
  disk->stripe->set->long_changes++;
  pd_status *status = survey->missed_count ? read_missed(&batch, fetch, survey) : NULL;
  make_room_once(&batch);
  disk->stripe->set->long_changes--;
  if (status || !fetch->is_change) {
    pd_status_release(batch.lack_of_room);
    return status;
  }
  disk->is_out_of_room = pd_status_code(batch.lack_of_room) == PD_RESOURCE_EXHAUSTED;
  return batch.lack_of_room;
}

// If it has given up the lock, some rows may still be missing, or be so again.
static pd_status *fetch_once(pd_disk_rows *disk, const pd_fetch *fetch) {
  bool is_first_of_call = fetch->may_unlock || !fetch->may_block;
  key_survey survey = {.pins = true, .counts_uses = is_first_of_call, .is_lookup = fetch->is_lookup};
  if (fetch->may_block && fetch->count) {
    survey.missed = pd_malloc(fetch->count * sizeof *survey.missed);
    if (!survey.missed) return pd_out_of_memory();
  }
  disk->turn++;
  disk->is_out_of_room = false;
  survey_keys(disk, fetch->keys, fetch->count, &survey);
  if (fetch->may_unlock && !fetch->is_change) disk->expects_misses = survey.missed_count >= MANY_MISSES;
  if (fetch->may_unlock && fetch->is_lookup && survey.missed_count)
    disk->expected_rows = (uint32_t)survey.missed_count;
  pd_status *status = bring_in(disk, fetch, &survey);
  if (!status && !fetch->is_lookup && !fetch->may_unlock) pd_cache_prepare_soon(disk);
  if (!status && is_first_of_call) pd_disk_counters.hits += survey.cached_count;
  pd_free(survey.missed);
  pd_cache_declare(disk);
  return status;
}

pd_status *pd_disk_rows_fetch(pd_disk_rows *disk, const pd_fetch *fetch) {
  uint64_t turn = disk->turn + 1;
  pd_status *status = fetch_once(disk, fetch);
  if (!fetch->may_unlock || (!status && disk->turn == turn)) return status;
  pd_status_release(status);
  pd_fetch locked = *fetch;
  locked.may_unlock = false;
  return fetch_once(disk, &locked);
}

void pd_disk_rows_warm(pd_embedding *table, pd_fetch fetch) {
  pd_stripe_set *set = pd_embedding_retain_set(table);
  fetch.may_unlock = true;
  pd_stripe_lock_to_write(set->stripes);
  pd_status_release(fetch_once(set->stripes->disk, &fetch));
  pd_stripe_unlock(set->stripes);
  pd_stripe_set_release(set);
}

// ---- Lookups ----

// Beside other readers. Returns false if a row is not cached.
static bool read_if_cached(pd_visit *visit, bool may_block) {
  pd_stripe *stripe = visit->set->stripes;
  if (stripe->disk->expects_misses || !pd_stripe_lock(stripe, false, may_block)) return false;
  key_survey survey = {.counts_uses = true, .is_lookup = true};
  survey_keys(stripe->disk, visit->keys, visit->count, &survey);
  if (!survey.missed_count) {
    pd_visit_read_held(visit);
    pd_disk_counters.hits += survey.cached_count;
  }
  pd_stripe_unlock(stripe);
  return !survey.missed_count;
}

pd_status *pd_disk_rows_read(pd_visit *visit, bool may_block) {
  if (read_if_cached(visit, may_block)) return NULL;
  if (!may_block) return pd_would_block();
  pd_stripe *stripe = visit->set->stripes;
  pd_fetch fetch = {
      .keys = visit->keys, .count = visit->count, .is_lookup = true, .may_block = true, .may_unlock = true};
  pd_stripe_lock_to_write(stripe);
  pd_status *status = pd_disk_rows_fetch(stripe->disk, &fetch);
  if (!status) pd_visit_read_held(visit);
  pd_stripe_unlock(stripe);
  return status;
}
