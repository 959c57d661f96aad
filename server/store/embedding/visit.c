// Planning a visit; see visit.h. read_keys.c and change_keys.c carry it out.
#include "server/store/embedding/visit.h"

#include "common/base/alloc.h"

// Larger bins cost less, and smaller ones let more calls work on the shard at once.
enum { MIN_BIN_KEYS_ALONE = 1024, MIN_BIN_KEYS_IN_COMPANY = 128 };
#define MIN_BIN_BYTES_ALONE (512 * PD_KIB)  // Narrow rows are quicker, so their bins may have more keys.

// Bins share one scratch row, unless they may run at once. Then each has cache lines of its own.
static size_t scratch_stride(const pd_visit *visit) {
  size_t floats = pd_row_scratch_size(&visit->format);
  return visit->pool && floats ? floats + PD_CACHE_LINE / sizeof(float) : 0;
}

pd_status *pd_visit_allocate(pd_visit *visit) {
  size_t count = visit->count;
  size_t scratch_floats = (PD_MAX_STRIPES - 1) * scratch_stride(visit) + pd_row_scratch_size(&visit->format);
  visit->bins = pd_malloc(PD_MAX_STRIPES * sizeof *visit->bins +
                          count * (sizeof(uint64_t) + 2 * sizeof(uint32_t)) + scratch_floats * sizeof(float));
  if (!visit->bins) return pd_out_of_memory();
  visit->hashes = (uint64_t *)(visit->bins + PD_MAX_STRIPES);
  visit->order = (uint32_t *)(visit->hashes + count);
  visit->missing = visit->order + count;
  visit->scratch = (float *)(visit->missing + count);
  return NULL;
}

void pd_visit_free(pd_visit *visit) {
  for (uint32_t i = 0; i < visit->bin_count; i++) pd_free(visit->bins[i].dropped.keys);
  pd_free(visit->bins);
}

static void choose_bins(pd_visit *visit) {
  size_t bytes = visit->count * (visit->dim * sizeof(float) + visit->format.bytes);
  uint32_t threads = visit->pool ? (uint32_t)pd_pool_parts(visit->pool, bytes) : 1;
  // The table has one reference to its set, and each call one.
  bool is_alone = atomic_load_explicit(&visit->set->refs, memory_order_relaxed) <= 2;
  size_t record_bytes = visit->set->stripes->shelves[PD_EMBEDDING_ROWS].record_bytes;
  size_t least_keys =
      is_alone ? PD_MAX(MIN_BIN_KEYS_ALONE, MIN_BIN_BYTES_ALONE / PD_MAX(record_bytes, 2 * PD_CACHE_LINE))
               : MIN_BIN_KEYS_IN_COMPANY;
  uint32_t count = visit->set->stripe_count;
  while (threads == 1 && count > 1 && visit->count < count * least_keys) count /= 2;
  visit->bin_count = count;
  visit->stripes_per_bin = visit->set->stripe_count / count;
  visit->bins_at_once = PD_MIN(threads, PD_MAX(count / 2, 1));
}

// A counting sort, which keeps the order of the keys within a bin.
void pd_visit_plan(pd_visit *visit, pd_stripe_set *set) {
  visit->set = set;
  choose_bins(visit);
  const int64_t *keys = visit->keys;
  uint64_t *hashes = visit->hashes;
  uint32_t *order = visit->order, count = visit->count;
  if (visit->bin_count == 1) {
    for (uint32_t index = 0; index < count; index++) {
      hashes[index] = pd_hash_of_key(set->hashing, keys[index]);
      order[index] = index;
    }
    visit->bins[0] = (pd_key_bin){.end = count, .scratch = visit->scratch};
    return;
  }
  const pd_key_hashing by_bin = {set->hashing.salt, __builtin_ctz(visit->bin_count)};
  uint32_t cursors[PD_MAX_STRIPES] = {0};
  for (uint32_t index = 0; index < count; index++) {
    hashes[index] = pd_hash_of_key(by_bin, keys[index]);
    cursors[pd_stripe_of_hash(by_bin, hashes[index])]++;
  }
  for (uint32_t bin = 0, begin = 0; bin < visit->bin_count; bin++) {
    visit->bins[bin] = (pd_key_bin){
        .begin = begin, .end = begin + cursors[bin], .scratch = visit->scratch + bin * scratch_stride(visit)};
    cursors[bin] = begin;
    begin = visit->bins[bin].end;
  }
  for (uint32_t index = 0; index < count; index++)
    order[cursors[pd_stripe_of_hash(by_bin, hashes[index])]++] = index;
}

// Each item is said to be large enough for a thread of its own, since choose_bins has found that it is.
void pd_visit_in_parallel(const pd_visit *visit, uint32_t count, pd_range_fn *body, void *context) {
  pd_parallel_for(visit->pool, count, SIZE_MAX, body, context);
}
