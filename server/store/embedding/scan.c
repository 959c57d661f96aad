#include "server/store/embedding/scan.h"

#include "common/base/alloc.h"
#include "server/store/embedding/stripe.h"

#define PIECE_BYTES PD_MIB
enum { RECORDS_PER_LOCK = 16384, RESTORED_AT_ONCE = 16384, PREFETCH_KEYS = 8 };

struct pd_embedding_scan {
  pd_embedding *table;
  size_t removed_counts[PD_STRIPES];  // when it began
  int removed_stripe;                 // the place in those lists
  size_t removed_at;
  int kind, stripe;  // the section that is being read; `kind` ends at 2

  // The piece.
  size_t count, capacity;
  int64_t *keys;
  uint32_t *last_used;
  char *payloads;
};

// With the gate held for writing, no call is in any stripe.
static pd_status *begin_locked(pd_embedding_scan *scan, bool changes_only, pd_embedding_scan_info *out_info) {
  pd_embedding *table = scan->table;
  if (table->scan_until) {
    return pd_error(PD_FAILED_PRECONDITION, "the embedding table '%s' is already being saved",
                    table->resource.key.name.data);
  }
  bool is_full = !changes_only || !table->completed_epoch;
  for (int i = 0; i < PD_STRIPES; i++) {
    pd_stripe *stripe = &table->stripes[i];
    is_full |= stripe->unlisted_epoch > table->completed_epoch;
    scan->removed_counts[i] = stripe->removed_count;
    for (int kind = 0; kind < 2; kind++) stripe->sections[kind].scanned = 0;
  }
  scan->removed_stripe = is_full ? PD_STRIPES : 0;
  table->scan_spoilt = false;
  table->scan_after = is_full ? 0 : table->completed_epoch;
  table->scan_until = table->epoch++;
  pd_embedding_stats stats = pd_embedding_stats_of(table);
  *out_info = (pd_embedding_scan_info){is_full, stats.step, stats.rows, stats.candidates};
  return NULL;
}

pd_status *pd_embedding_scan_begin(pd_embedding *table, bool changes_only, pd_embedding_scan_info *out_info,
                                   pd_embedding_scan **out_scan) {
  size_t each = sizeof(int64_t) + sizeof(uint32_t) + (table->dim + table->state_size) * sizeof(float);
  size_t capacity = PD_MAX(PIECE_BYTES / each, 1);
  pd_embedding_scan *scan = pd_malloc(sizeof *scan + capacity * each);
  if (!scan) return pd_out_of_memory();
  *scan = (pd_embedding_scan){.table = table, .capacity = capacity, .keys = (int64_t *)(scan + 1)};
  scan->last_used = (uint32_t *)(scan->keys + capacity);
  scan->payloads = (char *)(scan->last_used + capacity);
  pthread_rwlock_wrlock(&table->gate);
  pd_status *status = begin_locked(scan, changes_only, out_info);
  pthread_rwlock_unlock(&table->gate);
  if (status) {
    pd_free(scan);
    return status;
  }
  pd_resource_retain(&table->resource);
  *out_scan = scan;
  return NULL;
}

static void read_removed(pd_embedding_scan *scan) {
  while (scan->removed_stripe < PD_STRIPES && scan->count < scan->capacity) {
    pd_stripe *stripe = &scan->table->stripes[scan->removed_stripe];
    size_t end = scan->removed_counts[scan->removed_stripe];
    pd_stripe_lock(stripe);
    while (scan->removed_at < end && scan->count < scan->capacity)
      scan->keys[scan->count++] = stripe->removed[scan->removed_at++];
    pd_stripe_unlock(stripe);
    if (scan->removed_at < end) return;
    scan->removed_stripe++;
    scan->removed_at = 0;
  }
}

static void add_to_piece(pd_embedding_scan *scan, const pd_record *record, const void *payload,
                         size_t bytes) {
  scan->keys[scan->count] = record->key;
  scan->last_used[scan->count] = record->last_used;
  memcpy(scan->payloads + scan->count++ * bytes, payload, bytes);
}

static void read_set_aside_locked(pd_embedding_scan *scan, pd_section *section) {
  size_t payload_bytes = section->shelf.payload_bytes;
  while (section->set_aside_count && scan->count < scan->capacity) {
    const char *copy = section->set_aside + --section->set_aside_count * (sizeof(pd_record) + payload_bytes);
    pd_record record;
    memcpy(&record, copy, sizeof record);
    add_to_piece(scan, &record, copy + sizeof record, payload_bytes);
  }
}

// Returns whether the section has no more to give.
static bool read_section_locked(pd_embedding_scan *scan, pd_section *section) {
  const pd_shelf *shelf = &section->shelf;
  read_set_aside_locked(scan, section);
  for (int seen = 0; seen < RECORDS_PER_LOCK && section->scanned < shelf->end && scan->count < scan->capacity;
       seen++, section->scanned++) {
    const pd_record *record = pd_shelf_record(shelf, section->scanned);
    if (pd_scan_wants(scan->table, record))
      add_to_piece(scan, record, pd_shelf_payload(shelf, section->scanned), shelf->payload_bytes);
  }
  return section->scanned == shelf->end && !section->set_aside_count;
}

static void read_records(pd_embedding_scan *scan) {
  // The copies in the stripes ahead would otherwise pile up until the scan gets there.
  for (int i = scan->stripe + 1; i < PD_STRIPES && scan->count < scan->capacity; i++) {
    pd_stripe *stripe = &scan->table->stripes[i];
    pd_stripe_lock(stripe);
    read_set_aside_locked(scan, &stripe->sections[scan->kind]);
    pd_stripe_unlock(stripe);
  }
  while (scan->stripe < PD_STRIPES && scan->count < scan->capacity) {
    pd_stripe *stripe = &scan->table->stripes[scan->stripe];
    pd_stripe_lock(stripe);
    scan->stripe += read_section_locked(scan, &stripe->sections[scan->kind]);
    pd_stripe_unlock(stripe);
  }
}

pd_status *pd_embedding_scan_next(pd_embedding_scan *scan, pd_embedding_piece *out_piece) {
  scan->count = 0;
  read_removed(scan);
  *out_piece = (pd_embedding_piece){.kind = PD_EMBEDDING_REMOVED, .count = scan->count, .keys = scan->keys};
  while (!scan->count && scan->kind < 2) {
    read_records(scan);
    *out_piece = (pd_embedding_piece){
        .kind = scan->kind, .count = scan->count, .keys = scan->keys, .last_used = scan->last_used};
    if (scan->kind == PD_EMBEDDING_ROWS) out_piece->rows = (const float *)scan->payloads;
    if (scan->kind == PD_EMBEDDING_CANDIDATES) out_piece->sightings = (const uint32_t *)scan->payloads;
    if (scan->stripe == PD_STRIPES) {
      scan->kind++;
      scan->stripe = 0;
    }
  }
  if (!scan->table->scan_spoilt) return NULL;
  return pd_error(
      PD_RESOURCE_EXHAUSTED,
      "there was no memory to keep the rows of the embedding table '%s' that changed while it was saved",
      scan->table->resource.key.name.data);
}

static void drop_removals(pd_stripe *stripe, size_t count) {
  stripe->removed_count -= count;
  if (stripe->removed_count) {
    memmove(stripe->removed, stripe->removed + count, stripe->removed_count * sizeof *stripe->removed);
    return;
  }
  pd_free(stripe->removed);
  stripe->removed = NULL;
  stripe->removed_capacity = 0;
}

void pd_embedding_scan_end(pd_embedding_scan *scan, bool completed) {
  if (!scan) return;
  pd_embedding *table = scan->table;
  char *copies[PD_STRIPES][2];  // freed once calls can go on
  pthread_rwlock_wrlock(&table->gate);
  if (completed) table->completed_epoch = table->scan_until;
  table->scan_after = table->scan_until = 0;
  for (int i = 0; i < PD_STRIPES; i++) {
    if (completed) drop_removals(&table->stripes[i], scan->removed_counts[i]);
    for (int kind = 0; kind < 2; kind++) {
      pd_section *section = &table->stripes[i].sections[kind];
      copies[i][kind] = section->set_aside;
      section->set_aside = NULL;
      section->set_aside_count = section->set_aside_capacity = 0;
    }
  }
  pthread_rwlock_unlock(&table->gate);
  for (int i = 0; i < PD_STRIPES; i++) {
    for (int kind = 0; kind < 2; kind++) pd_free(copies[i][kind]);
  }
  pd_resource_release(table);
  pd_free(scan);
}

// ---- Restoring ----

// Returns false without memory.
static bool restore_key(pd_stripe *stripe, const pd_embedding_piece *piece, size_t at) {
  int64_t key = piece->keys[at];
  for (unsigned kind = 0; kind < 2; kind++) {
    if (kind != piece->kind) pd_stripe_remove_key(stripe, &stripe->sections[kind], key);
  }
  if (piece->kind == PD_EMBEDDING_REMOVED) return true;
  pd_section *section = &stripe->sections[piece->kind];
  pd_shelf *shelf = &section->shelf;
  uint32_t number = pd_shelf_find(shelf, key);
  if (number == PD_NO_RECORD && shelf->count >= section->capacity) {
    uint32_t victim = pd_stripe_pick_victim(stripe, section);
    if ((int32_t)(pd_shelf_record(shelf, victim)->last_used - piece->last_used[at]) > 0) return true;
    pd_stripe_evict(stripe, section, victim);
  }
  if (number == PD_NO_RECORD) number = pd_stripe_add(stripe, section, key);
  if (number == PD_NO_RECORD) return false;
  const char *payloads =
      piece->kind == PD_EMBEDDING_ROWS ? (const char *)piece->rows : (const char *)piece->sightings;
  memcpy(pd_stripe_open(stripe, section, number), payloads + at * shelf->payload_bytes, shelf->payload_bytes);
  pd_shelf_record(shelf, number)->last_used = piece->last_used[at];
  return true;
}

// `groups` has the keys of the piece from `offset` on.
static bool restore_stripe(pd_stripe *stripe, const pd_embedding_piece *piece, size_t offset,
                           const pd_key_groups *groups) {
  const pd_embedding_config *config = &stripe->table->config;
  const uint32_t *bounds = &groups->part_starts[stripe - stripe->table->stripes];
  bool fitted = true;
  pd_stripe_lock(stripe);
  for (uint32_t i = bounds[0]; i < bounds[1] && fitted; i++) {
    if (i + PREFETCH_KEYS < bounds[1])
      pd_shelf_prefetch_slot(&stripe->sections[PD_EMBEDDING_ROWS].shelf, groups->keys[i + PREFETCH_KEYS]);
    if (pd_key_shard(groups->keys[i], (uint32_t)config->shard_count) != config->shard) continue;
    PD_EACH_POSITION(at, groups, i) fitted = fitted && restore_key(stripe, piece, offset + *at);
  }
  pd_stripe_unlock(stripe);
  return fitted;
}

pd_status *pd_embedding_restore(pd_embedding *table, const pd_embedding_piece *piece) {
  bool fitted = true;
  for (size_t offset = 0; offset < piece->count && fitted; offset += RESTORED_AT_ONCE) {
    pd_key_groups groups;
    PD_TRY(pd_key_groups_init(&groups, piece->keys + offset, PD_MIN(piece->count - offset, RESTORED_AT_ONCE),
                              pd_stripe_of_key, PD_STRIPES));
    pthread_rwlock_rdlock(&table->gate);
    for (int i = 0; i < PD_STRIPES && fitted; i++)
      fitted = restore_stripe(&table->stripes[i], piece, offset, &groups);
    pthread_rwlock_unlock(&table->gate);
    pd_key_groups_clear(&groups);
  }
  return fitted ? NULL : pd_embedding_cannot_grow(table);
}
