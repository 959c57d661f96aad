// Keeps a shard's cache within its share; see disk_rows.h. A hand goes round the shelf, counts down at each
// row that it passes, and puts out those that are at zero: the generalized CLOCK (Smith, 1978).
#include "common/base/log_limit.h"
#include "server/store/embedding/disk_rows.h"

// It makes this much more room than a call needs, so that writes are large and most calls need none.
#define MAX_SPARE_BYTES (256 * PD_KIB)
enum { SHARE_PER_SPARE_ROW = 16, ROWS_PUT_OUT_AT_ONCE = 1024, ROWS_AHEAD = 8 };
enum { MIN_ROWS_TO_PREPARE = 64 };  // Fewer are not worth waking a thread.

// With its part of the index.
static size_t bytes_per_row(const pd_disk_rows *disk) {
  return pd_cache_shelf(disk)->record_bytes + PD_RECORD_OVERHEAD - sizeof(pd_record);
}

static void declare(pd_disk_rows *disk, size_t new_rows) {
  size_t size = bytes_per_row(disk);
  pd_row_cache_declare(&disk->cache, pd_cache_shelf(disk)->count * size,
                       (disk->key_index.count + new_rows) * size);
}

void pd_cache_declare(pd_disk_rows *disk) {
  declare(disk, 0);
}

void pd_cache_ask_for_tending_if_sparse(pd_disk_rows *disk) {
  if (disk->has_asked_for_tending || !pd_row_file_has_spare_space(&disk->file)) return;
  disk->has_asked_for_tending = true;
  pd_disk_tend_soon();
}

static size_t allowed_rows(pd_disk_rows *disk, size_t new_rows) {
  declare(disk, new_rows);
  size_t rows = pd_row_cache_share(&disk->cache) / bytes_per_row(disk);
  // A shard that fits its share stays in memory.
  return rows >= disk->key_index.count + new_rows ? rows : pd_shelf_round_down(pd_cache_shelf(disk), rows);
}

bool pd_cache_has_room(pd_disk_rows *disk, size_t more, size_t new_rows) {
  return pd_cache_shelf(disk)->count + more <= allowed_rows(disk, new_rows);
}

// ---- Putting rows out ----

// Rows to put out, by their places on the shelf. These descend, so that removing one moves none of the rest.
typedef struct leaving_rows {
  uint32_t count, places[ROWS_PUT_OUT_AT_ONCE];
  uint32_t dirty_count, newest_epoch;
  const void *dirty[ROWS_PUT_OUT_AT_ONCE];
  uint32_t slots[ROWS_PUT_OUT_AT_ONCE];  // of the dirty ones
} leaving_rows;

// Moves the hand down until it has found `most` rows, or is at the bottom.
static void choose_rows(pd_disk_rows *disk, size_t most, bool only_clean, leaving_rows *rows) {
  const pd_shelf *shelf = pd_cache_shelf(disk);
  rows->count = rows->dirty_count = rows->newest_epoch = 0;
  while (disk->hand && rows->count < PD_MIN(most, ROWS_PUT_OUT_AT_ONCE)) {
    const pd_record *record = pd_shelf_record(shelf, --disk->hand);
    if (disk->hand >= ROWS_AHEAD)
      __builtin_prefetch(pd_cache_note_of(shelf, pd_shelf_record(shelf, disk->hand - ROWS_AHEAD)));
    pd_cache_note *note = pd_cache_note_of(shelf, record);
    bool is_dirty = note->slot == PD_NO_SLOT;
    if (note->turn == (uint16_t)disk->turn || (is_dirty && only_clean)) continue;
    if (!only_clean && atomic_load_explicit(&note->is_awaited, memory_order_relaxed)) {
      atomic_store_explicit(&note->is_awaited, false, memory_order_relaxed);
      continue;
    }
    uint8_t passes = atomic_load_explicit(&note->passes, memory_order_relaxed);
    if (passes && !only_clean) {
      atomic_store_explicit(&note->passes, passes - 1, memory_order_relaxed);
      continue;
    }
    rows->places[rows->count++] = disk->hand;
    __builtin_prefetch(record);
    if (is_dirty) rows->dirty[rows->dirty_count++] = record;
  }
  for (uint32_t i = 0; i < rows->dirty_count; i++)
    rows->newest_epoch = PD_MAX(rows->newest_epoch, ((const pd_record *)rows->dirty[i])->changed);
}

// Fetches what removing the row will touch. The `nth` last row of the shelf will take its place.
static void prefetch_removal(const pd_disk_rows *disk, uint32_t place, uint32_t nth) {
  const pd_shelf *shelf = pd_cache_shelf(disk);
  const pd_record *record = pd_shelf_record(shelf, place);
  __builtin_prefetch(pd_key_index_entry_at(&disk->key_index, pd_cache_note_of(shelf, record)->number));
  __builtin_prefetch(pd_shelf_bucket(shelf, pd_shelf_tag(shelf, record->key), 0));
  if (nth > shelf->count) return;
  const pd_record *moving = pd_shelf_record(shelf, shelf->count - nth);
  __builtin_prefetch(pd_shelf_bucket(shelf, pd_shelf_tag(shelf, moving->key), 0));
}

// A dirty row that could not be written stays.
static void put_out(pd_disk_rows *disk, const leaving_rows *rows) {
  const pd_shelf *shelf = pd_cache_shelf(disk);
  const uint32_t *next_slot = rows->slots;
  for (uint32_t i = 0; i < rows->count; i++) {
    if (i + ROWS_AHEAD < rows->count) prefetch_removal(disk, rows->places[i + ROWS_AHEAD], ROWS_AHEAD + 1);
    const pd_record *record = pd_shelf_record(shelf, rows->places[i]);
    const pd_cache_note *note = pd_cache_note_of(shelf, record);
    uint32_t slot = note->slot == PD_NO_SLOT ? *next_slot++ : note->slot;
    if (slot == PD_NO_SLOT) continue;
    pd_key_index_entry_at(&disk->key_index, note->number)->slot = slot;
    if (disk->key_index.has_last_uses)
      *pd_key_index_last_use_at(&disk->key_index, note->number) = record->last_used;
    pd_stripe_take_off_shelf(disk->stripe, PD_EMBEDDING_ROWS, rows->places[i]);
  }
}

// The hand starts anywhere, so it goes round once more than it takes to pass every row often enough.
static pd_status *shrink_to(pd_disk_rows *disk, size_t count, bool only_clean) {
  const pd_shelf *shelf = pd_cache_shelf(disk);
  leaving_rows rows;
  pd_status *status = NULL;
  disk->hand = PD_MIN(disk->hand, shelf->count);
  for (int laps_left = only_clean ? 1 : PD_MAX_PASSES + 2; shelf->count > count && !status;) {
    if (!disk->hand && !laps_left--) break;
    if (!disk->hand) disk->hand = shelf->count;
    choose_rows(disk, shelf->count - count, only_clean, &rows);
    status = pd_row_file_write(&disk->file, rows.dirty, rows.dirty_count, rows.newest_epoch, rows.slots);
    put_out(disk, &rows);
  }
  return status;
}

static void report_failed_write(const pd_status *status) {
  static pd_log_limit limit;
  pd_disk_counters.failed_writes++;
  pd_log_limited(&limit, PD_LOG_WARNING, "%s; changes that need room in a cache are refused",
                 pd_status_message(status));
}

static pd_status *make_room(pd_disk_rows *disk, size_t more, size_t new_rows, size_t most_spare_bytes) {
  pd_shelf *shelf = pd_cache_shelf(disk);
  size_t allowed = allowed_rows(disk, new_rows);
  pd_status *status = NULL;
  if (shelf->count + more > allowed) {
    size_t spare = PD_MIN(allowed / SHARE_PER_SPARE_ROW, most_spare_bytes / shelf->record_bytes);
    size_t count = allowed - PD_MIN(more + spare, allowed);
    status = shrink_to(disk, count, false);
    if (status) {
      report_failed_write(status);
      pd_status_release(shrink_to(disk, count, true));
    }
  }
  size_t bytes = disk->cache_slab.bytes;
  pd_shelf_trim(shelf, PD_MAX(allowed, shelf->count + more));
  pd_disk_note_freed(bytes - PD_MIN(bytes, (size_t)disk->cache_slab.bytes));
  declare(disk, new_rows);
  if (shelf->count + more > allowed) return status;
  pd_status_release(status);
  return NULL;
}

pd_status *pd_cache_make_room(pd_disk_rows *disk, size_t more, size_t new_rows) {
  return make_room(disk, more, new_rows, MAX_SPARE_BYTES);
}

// ---- Making room between calls ----

// The next lookup may miss somewhat more than the last.
static size_t rows_to_prepare_for(const pd_disk_rows *disk) {
  return disk->expected_rows + disk->expected_rows / 8;
}

// The rows of the last fetch stay, since it is still their turn. A failure will meet the next call too.
static void prepare(pd_task *task) {
  pd_disk_rows *disk = PD_CONTAINER_OF(task, pd_disk_rows, preparing);
  pd_stripe_set *set = disk->stripe->set;
  pd_stripe_lock_to_write(disk->stripe);
  set->long_changes++;
  pd_status_release(make_room(disk, rows_to_prepare_for(disk), 0, 0));
  disk->expected_rows = 0;
  disk->is_preparing = false;
  set->long_changes--;
  pd_stripe_unlock(disk->stripe);
  pd_stripe_set_release(set);
}

void pd_cache_prepare_soon(pd_disk_rows *disk) {
  if (disk->is_preparing || disk->expected_rows < MIN_ROWS_TO_PREPARE) return;
  if (pd_cache_has_room(disk, rows_to_prepare_for(disk), 0)) return;
  pd_stripe_set *set = disk->stripe->set;
  set->refs++;
  disk->is_preparing = pd_disk_submit(&disk->preparing, prepare);
  if (!disk->is_preparing) set->refs--;  // The caller has another.
}

void pd_cache_tend_and_release(pd_row_cache *cache) {
  pd_disk_rows *disk = PD_CONTAINER_OF(cache, pd_disk_rows, cache);
  pd_stripe_set *set = disk->stripe->set;
  pd_stripe_lock_to_write(disk->stripe);
  set->long_changes++;
  disk->turn++;
  if (pd_row_file_has_spare_space(&disk->file)) pd_row_file_return_space(&disk->file);
  pd_status_release(pd_cache_make_room(disk, 0, 0));
  // What it could not return, it would not return the next time either.
  disk->has_asked_for_tending = pd_row_file_has_spare_space(&disk->file);
  set->long_changes--;
  pd_stripe_unlock(disk->stripe);
  pd_stripe_set_release(set);
}
