// The visits that change keys: pulls, pushes, imports and removals; see visit.h.
#include "common/embedding/keys.h"
#include "server/store/embedding/disk_rows.h"
#include "server/store/embedding/touch.h"

enum { SWEPT_PER_KEY = 4 };  // so that at most about a quarter of the records are too old

// It looks again, because a key may repeat after all. NULL if the key had to be dropped.
static pd_record *find_or_make_row(const pd_visit *visit, pd_key_bin *bin, uint32_t index) {
  pd_stripe *stripe = pd_visit_stripe(visit, index);
  int64_t key = visit->keys[index];
  pd_record *record = pd_stripe_find(stripe, PD_EMBEDDING_ROWS, key);
  if (record) return record;
  record = pd_stripe_add(stripe, PD_EMBEDDING_ROWS, key, &bin->effects);
  if (!record) return NULL;
  pd_row_initialize(&visit->format, &visit->set->config, key, pd_record_payload(record), bin->scratch);
  return record;
}

// ---- Pulls ----

PD_INLINE void pull_row(const pd_visit *visit, pd_stripe *stripe, pd_record *record, uint32_t index) {
  if (record->last_used != stripe->rules.now) pd_stripe_open(stripe, PD_EMBEDDING_ROWS, record);
  if (visit->output) pd_visit_copy_out(visit, stripe, record, index);
}

// Marks an index in `missing`, of which the two high bits are free.
#define IS_ADMITTED ((uint32_t)1 << 31)
#define IS_COUNTED ((uint32_t)1 << 30)
_Static_assert(PD_MAX_BATCH_KEYS <= IS_COUNTED, "the marks are not part of an index");

// Counts a sighting of a key without a row, if it is a candidate already. Returns its mark.
static uint32_t count_sighting(pd_stripe *stripe, int64_t key) {
  if (stripe->rules.admit_after == 1) return IS_ADMITTED;
  pd_record *record = pd_stripe_find(stripe, PD_EMBEDDING_CANDIDATES, key);
  if (!record) return 0;
  uint32_t *sightings = pd_stripe_open(stripe, PD_EMBEDDING_CANDIDATES, record);
  if (*sightings < UINT32_MAX) ++*sightings;
  if (*sightings < stripe->rules.admit_after) return IS_COUNTED;
  pd_stripe_remove_key(stripe, PD_EMBEDDING_CANDIDATES, key);
  return IS_ADMITTED;
}

// Does nothing if the key has repeated, and is known by now.
static void add_candidate(pd_stripe *stripe, int64_t key, pd_side_effects *effects) {
  if (pd_stripe_find(stripe, PD_EMBEDDING_ROWS, key) || pd_stripe_find(stripe, PD_EMBEDDING_CANDIDATES, key))
    return;
  pd_record *record = pd_stripe_add(stripe, PD_EMBEDDING_CANDIDATES, key, effects);
  if (record) *(uint32_t *)pd_record_payload(record) = 1;
}

// Fetches what it takes to find the key on that shelf, or to add it.
PD_INLINE void prefetch_index(const pd_visit *visit, int kind, uint32_t index) {
  const pd_shelf *shelf = &pd_visit_stripe(visit, index)->shelves[kind];
  if (!shelf->count) return;
  uint32_t tag = pd_tag_of_hash(shelf->hashing, visit->hashes[index]);
  __builtin_prefetch(pd_shelf_segment(shelf, tag));
  __builtin_prefetch(pd_shelf_bucket(shelf, tag, 0));
}

static void pull_missing(const pd_visit *visit, pd_key_bin *bin) {
  uint32_t *missing = visit->missing + bin->begin;
  for (uint32_t i = 0; i < bin->missing_count; i++) {
    if (i + PD_ROWS_AHEAD < bin->missing_count)
      prefetch_index(visit, PD_EMBEDDING_CANDIDATES, missing[i + PD_ROWS_AHEAD]);
    missing[i] |= count_sighting(pd_visit_stripe(visit, missing[i]), visit->keys[missing[i]]);
  }
  for (uint32_t i = 0; i < bin->missing_count; i++) {
    if (i + PD_ROWS_AHEAD < bin->missing_count && missing[i + PD_ROWS_AHEAD] & IS_ADMITTED)
      prefetch_index(visit, PD_EMBEDDING_ROWS, missing[i + PD_ROWS_AHEAD] & ~IS_ADMITTED);
    uint32_t index = missing[i] & ~(IS_ADMITTED | IS_COUNTED);
    pd_stripe *stripe = pd_visit_stripe(visit, index);
    pd_record *record = missing[i] & IS_ADMITTED ? find_or_make_row(visit, bin, index) : NULL;
    if (missing[i] == index) add_candidate(stripe, visit->keys[index], &bin->effects);
    if (!visit->output) continue;
    if (record) {
      pd_visit_copy_out(visit, stripe, record, index);
    } else {
      memset(pd_visit_output_row(visit, index), 0, visit->dim * sizeof(float));
    }
  }
}

PD_VECTORISED static void pull_bin(const pd_visit *visit, pd_key_bin *bin) {
  pd_touch_rows(visit, bin, bin->begin, bin->end, visit->format.value_bytes, pd_visit_output_or_null,
                pull_row);
  pull_missing(visit, bin);
}

// ---- Pushes ----

PD_INLINE void push_row(const pd_visit *visit, pd_stripe *stripe, pd_record *record, uint32_t index) {
  float *row = pd_stripe_open(stripe, PD_EMBEDDING_ROWS, record);
  visit->optimizer.apply(&visit->optimizer, row, row + visit->dim, pd_visit_gradient(visit, index));
}

// The visit's `scratch` is that of the bin.
PD_INLINE void push_narrow_row(const pd_visit *visit, pd_stripe *stripe, pd_record *record, uint32_t index) {
  const pd_row_format *format = &visit->format;
  void *row = pd_stripe_open(stripe, PD_EMBEDDING_ROWS, record);
  format->narrowing->widen(visit->scratch, row, format->dim);
  visit->optimizer.apply(&visit->optimizer, visit->scratch, pd_row_state(format, row),
                         pd_visit_gradient(visit, index));
  pd_row_write_trained(format, row, visit->scratch, visit->noise, record->key);
}

PD_INLINE void push_bin_with(const pd_visit *visit, pd_key_bin *bin, pd_touch_fn *push) {
  pd_touch_rows(visit, bin, bin->begin, bin->end, visit->format.bytes, pd_visit_gradient, push);
  for (uint32_t i = 0; i < bin->missing_count; i++) {
    uint32_t index = visit->missing[bin->begin + i];
    pd_stripe *stripe = pd_visit_stripe(visit, index);
    pd_record *record = stripe->rules.admit_after == 1 ? find_or_make_row(visit, bin, index) : NULL;
    if (record) push(visit, stripe, record, index);
  }
}

static void push_bin(const pd_visit *visit, pd_key_bin *bin) {
  if (!visit->format.narrowing) {
    push_bin_with(visit, bin, push_row);
    return;
  }
  pd_visit of_bin = *visit;
  of_bin.scratch = bin->scratch;
  push_bin_with(&of_bin, bin, push_narrow_row);
}

// ---- Imports ----

// Ages have 32 bits, and no `max_age` is near this.
PD_INLINE void import_age(const pd_visit *visit, pd_record *record, uint32_t index) {
  if (visit->change->ages) record->last_used -= (uint32_t)PD_MIN(visit->change->ages[index], INT32_MAX);
}

PD_INLINE uint32_t imported_row_count(const pd_visit *visit) {
  return visit->count - (uint32_t)visit->change->candidate_count;
}

PD_INLINE void import_row(const pd_visit *visit, pd_stripe *stripe, pd_record *record, uint32_t index) {
  if (index >= imported_row_count(visit)) return;  // It becomes a candidate; see import_candidates.
  const pd_embedding_change *change = visit->change;
  const pd_row_format *format = &visit->format;
  void *row = pd_stripe_open(stripe, PD_EMBEDDING_ROWS, record);
  pd_row_write(format, row, change->values + index * format->dim);
  float *state = pd_row_state(format, row);
  if (change->state) {
    memcpy(state, change->state + index * format->state_size, format->state_size * sizeof *state);
  } else {
    pd_embedding_initial_state(&visit->set->config, state);
  }
  import_age(visit, record, index);
}

// The record is on the shelf of this kind afterwards. NULL if the key had to be dropped.
static pd_record *find_or_add(const pd_visit *visit, pd_key_bin *bin, int kind, uint32_t index) {
  pd_stripe *stripe = pd_visit_stripe(visit, index);
  pd_record *record = pd_stripe_find(stripe, kind, visit->keys[index]);
  return record ? record : pd_stripe_add(stripe, kind, visit->keys[index], &bin->effects);
}

static void import_candidates(const pd_visit *visit, pd_key_bin *bin) {
  uint32_t row_count = imported_row_count(visit);
  for (uint32_t i = bin->begin; i < bin->end; i++) {
    uint32_t index = visit->order[i];
    pd_record *record = index >= row_count ? find_or_add(visit, bin, PD_EMBEDDING_CANDIDATES, index) : NULL;
    if (!record) continue;
    uint32_t *sightings = pd_stripe_open(pd_visit_stripe(visit, index), PD_EMBEDDING_CANDIDATES, record);
    *sightings = (uint32_t)visit->change->sightings[index - row_count];
    import_age(visit, record, index);
  }
}

// Any bin's number of new keys tells about how many the whole import has.
static void expect_rows(const pd_visit *visit, const pd_key_bin *bin) {
  if (!bin->missing_count) return;
  const pd_stripe *stripe = pd_visit_stripe(visit, visit->order[bin->begin]);
  size_t count = PD_MIN((size_t)bin->missing_count * visit->bin_count, imported_row_count(visit));
  count = PD_MIN(count, (size_t)stripe->rules.capacities[PD_EMBEDDING_ROWS]);
  pd_slab_expect(&visit->set->slab, count * stripe->shelves[PD_EMBEDDING_ROWS].record_bytes);
}

// Rows that exist are set in a pass of their own only without ages. With them, a repeated key could be too
// old at one of its places and not at the next.
static void import_bin(const pd_visit *visit, pd_key_bin *bin) {
  const uint32_t *left = visit->missing + bin->begin;
  if (visit->change->ages) {
    left = visit->order + bin->begin;
    bin->missing_count = bin->end - bin->begin;
  } else {
    pd_touch_rows(visit, bin, bin->begin, bin->end, visit->format.bytes, pd_visit_output_or_null, import_row);
  }
  expect_rows(visit, bin);
  for (uint32_t i = 0; i < bin->missing_count; i++) {
    uint32_t index = left[i];
    pd_record *record =
        index < imported_row_count(visit) ? find_or_add(visit, bin, PD_EMBEDDING_ROWS, index) : NULL;
    if (record) import_row(visit, pd_visit_stripe(visit, index), record, index);
  }
  if (visit->change->candidate_count) import_candidates(visit, bin);
}

// ---- Any change ----

static void remove_bin(const pd_visit *visit, const pd_key_bin *bin) {
  for (uint32_t i = bin->begin; i < bin->end; i++) {
    uint32_t index = visit->order[i];
    for (int kind = 0; kind < PD_SHELVES; kind++)
      pd_stripe_remove_key(pd_visit_stripe(visit, index), kind, visit->keys[index]);
  }
}

// The sweep keeps ahead of the new keys. Pushes also take it round a few times within `max_age`, as far as
// they can afford to.
static void sweep_a_little(const pd_visit *visit, const pd_key_bin *bin, pd_stripe *stripe) {
  size_t new_keys = (bin->missing_count + visit->stripes_per_bin - 1) / visit->stripes_per_bin;
  size_t affordable = (bin->end - bin->begin) / visit->stripes_per_bin;
  for (int kind = 0; kind < PD_SHELVES; kind++) {
    size_t keys = new_keys;
    if (visit->change->kind == PD_CHANGE_PUSH)
      keys += PD_MIN(pd_stripe_count(stripe, kind) / stripe->rules.max_age, affordable) + 1;
    uint32_t *cursor = &stripe->sweep_cursors[kind];
    if (!*cursor) *cursor = UINT32_MAX;
    pd_stripe_sweep(stripe, kind, cursor, keys * SWEPT_PER_KEY);
  }
}

// A key may be evicted and then be added in the same change, if it was too old or if it repeats. A copy must
// not remove it.
static void unlist_present_keys(const pd_visit *visit, pd_key_list *dropped) {
  size_t kept = 0;
  for (size_t i = 0; i < dropped->count; i++) {
    int64_t key = dropped->keys[i];
    const pd_shelf *shelves = pd_stripe_of_key(visit->set, key)->shelves;
    if (pd_shelf_find(&shelves[PD_EMBEDDING_ROWS], key) == PD_NO_RECORD &&
        pd_shelf_find(&shelves[PD_EMBEDDING_CANDIDATES], key) == PD_NO_RECORD) {
      dropped->keys[kept++] = key;
    }
  }
  dropped->count = kept;
}

static void change_bin(const pd_visit *visit, uint32_t bin_index) {
  pd_key_bin *bin = &visit->bins[bin_index];
  if (visit->lists_dropped) bin->effects.dropped = &bin->dropped;
  switch (visit->change->kind) {
    case PD_CHANGE_PULL: pull_bin(visit, bin); break;
    case PD_CHANGE_PUSH: push_bin(visit, bin); break;
    case PD_CHANGE_IMPORT: import_bin(visit, bin); break;
    default: remove_bin(visit, bin);
  }
  unlist_present_keys(visit, &bin->dropped);
  pd_stripe *stripes = visit->set->stripes + (size_t)bin_index * visit->stripes_per_bin;
  for (uint32_t i = 0; i < visit->stripes_per_bin && stripes->rules.max_age != UINT32_MAX; i++)
    sweep_a_little(visit, bin, &stripes[i]);
}

typedef struct bin_run {
  const pd_visit *visit;
  uint32_t first;
} bin_run;

static void change_bins(void *context, int64_t begin, int64_t end) {
  const bin_run *run = context;
  for (int64_t i = begin; i < end; i++) change_bin(run->visit, run->first + (uint32_t)i);
}

void pd_visit_change(pd_visit *visit, uint32_t first, uint32_t count) {
  if (count == 1) {
    change_bin(visit, first);
  } else {
    pd_visit_in_parallel(visit, count, change_bins, &(bin_run){visit, first});
  }
}
