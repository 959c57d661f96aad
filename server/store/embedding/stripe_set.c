// Making, dividing and locking the stripes of a shard; see stripe.h.
#include <time.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/store/containers.h"
#include "server/store/embedding/disk_rows.h"
#include "server/store/growth.h"

// A shard is divided before its records take more than this, so that copying them is quick.
#define MOST_BYTES_IN_ONE_STRIPE (256 * PD_KIB)
// One that got this far undivided, for lack of memory, stays so.
#define MOST_BYTES_TO_DIVIDE (4 * PD_MIB)
#define PATIENCE PD_MILLISECOND  // of a call that may not block
enum { SPINS = 400 };            // A stripe is held for microseconds, so a waiter spins before it sleeps.
enum { MANY_PARTITIONS = 8 };

static atomic_uint chosen_stripe_count;  // 0 until it is first needed

void pd_embedding_use_stripes(uint32_t count) {
  chosen_stripe_count = count;
}

// A member of a cluster usually has several shards of each table.
static bool is_one_of_many(const pd_embedding *table) {
  return table->shard_count >= MANY_PARTITIONS &&
         pd_partition_of_container(table->resource.key.container) >= 0;
}

// Each change passes through all stripes, however few keys it has. Shards that are many need fewer of them,
// because calls also work on different shards at once.
static uint32_t stripes_of_large_set(const pd_stripe_set *set) {
  uint32_t count = chosen_stripe_count;
  if (!count) {
    uint32_t cores = (uint32_t)pd_usable_cores();
    for (count = 1; count < PD_MIN(2 * cores, PD_MAX_STRIPES);) count *= 2;
    chosen_stripe_count = count;
  }
  return is_one_of_many(set->owner) ? PD_MAX(count / 4, 1) : count;
}

// ---- Memory ----

static size_t size_of_owner(const pd_stripe_set *set, size_t slab_bytes) {
  return sizeof(pd_embedding) + sizeof *set + set->stripe_count * sizeof(pd_stripe) + slab_bytes;
}

// The requests that bring imported rows will soon be freed, so their bytes are not held against the table.
// Otherwise it could not take in the export of a full table with the same budget. Nor are the caches of
// tables on disk, which will make way.
static bool may_resize(pd_slab *slab, size_t new_bytes) {
  pd_stripe_set *set = PD_CONTAINER_OF(slab, pd_stripe_set, slab);
  pd_embedding *owner = set->owner;
  int64_t more_live = (int64_t)new_bytes - (int64_t)slab->bytes - owner->importing_bytes;
  more_live -= (int64_t)pd_disk_counters.cache_bytes;
  return pd_growth_try_resize(&owner->resource, size_of_owner(set, new_bytes), more_live);
}

void pd_stripe_set_give_to(pd_stripe_set *set, pd_embedding *owner) {
  pthread_mutex_lock(&set->slab.mutex);
  if (set->owner != owner) pd_growth_resize(&set->owner->resource, sizeof *owner);
  set->owner = owner;
  pd_growth_resize(&owner->resource, size_of_owner(set, set->slab.bytes));
  pthread_mutex_unlock(&set->slab.mutex);
}

pd_stripe_set *pd_stripe_set_new(pd_embedding *owner, const pd_embedding_config *config,
                                 pd_key_hashing hashing, const pd_stripe_rules *rules) {
  uint32_t count = 1U << hashing.stripe_bits;
  pd_stripe_set *set = pd_malloc(sizeof *set + count * sizeof(pd_stripe));
  if (!set) return NULL;
  *set = (pd_stripe_set){
      .hashing = hashing,
      .stripe_count = count,
      .lineage = pd_random_id(),
      .config = *config,
      .refs = 1,
      .slab = {.mutex = PTHREAD_MUTEX_INITIALIZER, .may_resize = may_resize, .shares_pages = true},
      .owner = owner};
  for (pd_stripe *stripe = set->stripes; stripe < set->stripes + count; stripe++) {
    *stripe =
        (pd_stripe){.lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP, .set = set, .rules = *rules};
    for (int kind = 0; kind < PD_SHELVES; kind++)
      pd_shelf_init(&stripe->shelves[kind], &set->slab, hashing, pd_payload_bytes(config, kind));
  }
  if (may_resize(&set->slab, 0)) return set;
  pd_stripe_set_release(set);
  return NULL;
}

void pd_stripe_set_release(pd_stripe_set *set) {
  if (!set || atomic_fetch_sub(&set->refs, 1) != 1) return;
  for (pd_stripe *stripe = set->stripes; stripe < set->stripes + set->stripe_count; stripe++) {
    for (int kind = 0; kind < PD_SHELVES; kind++) pd_shelf_destroy(&stripe->shelves[kind]);
    pd_disk_rows_free(stripe->disk);
    pd_free(stripe->removed);
    pthread_rwlock_destroy(&stripe->lock);
  }
  pd_slab_destroy(&set->slab);
  pd_free(set);
}

// ---- Dividing ----

bool pd_stripe_set_is_outgrown(const pd_stripe_set *set, int64_t max_bytes, size_t more_keys) {
  if (set->config.on_disk) return false;
  if (set->stripe_count > 1 || (max_bytes && (size_t)max_bytes <= 2 * MOST_BYTES_IN_ONE_STRIPE)) return false;
  const pd_shelf *shelves = set->stripes[0].shelves;
  size_t bytes = 0;
  for (int kind = 0; kind < PD_SHELVES; kind++)
    bytes += (size_t)set->counts[kind] * shelves[kind].record_bytes;
  return bytes + more_keys * shelves[PD_EMBEDDING_ROWS].record_bytes > MOST_BYTES_IN_ONE_STRIPE &&
         bytes <= MOST_BYTES_TO_DIVIDE && stripes_of_large_set(set) > 1 &&
         pd_growth_has_room(2 * bytes + PD_MIB);
}

static bool copy_shelf(pd_stripe_set *divided, const pd_shelf *shelf, int kind) {
  for (uint32_t number = 0; number < shelf->count; number++) {
    const pd_record *record = pd_shelf_record(shelf, number);
    pd_record *copy = pd_shelf_add(&pd_stripe_of_key(divided, record->key)->shelves[kind], record->key);
    if (!copy) return false;
    memcpy(copy, record, shelf->record_bytes);
  }
  divided->counts[kind] = shelf->count;
  return true;
}

pd_stripe_set *pd_stripe_set_divide(pd_stripe_set *set) {
  const pd_stripe *stripe = &set->stripes[0];
  pd_key_hashing hashing = {set->hashing.salt, __builtin_ctz(stripes_of_large_set(set))};
  pd_stripe_set *divided = pd_stripe_set_new(set->owner, &set->config, hashing, &stripe->rules);
  bool is_copied = divided != NULL;
  for (int kind = 0; kind < PD_SHELVES && is_copied; kind++)
    is_copied = copy_shelf(divided, &stripe->shelves[kind], kind);
  if (is_copied) return divided;
  pd_stripe_set_release(divided);
  pd_stripe_set_give_to(set, set->owner);
  return NULL;
}

// ---- Locks ----

static bool try_lock(pd_stripe *stripe, bool is_writer) {
  return (is_writer ? pthread_rwlock_trywrlock(&stripe->lock) : pthread_rwlock_tryrdlock(&stripe->lock)) == 0;
}

static bool lock_patiently(pd_stripe *stripe, bool is_writer) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  int64_t nanoseconds = deadline.tv_nsec + PATIENCE;
  deadline = (struct timespec){deadline.tv_sec + nanoseconds / PD_SECOND, nanoseconds % PD_SECOND};
  return (is_writer ? pthread_rwlock_timedwrlock(&stripe->lock, &deadline)
                    : pthread_rwlock_timedrdlock(&stripe->lock, &deadline)) == 0;
}

static void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

bool pd_stripe_lock(pd_stripe *stripe, bool is_writer, bool may_block) {
  if (PD_LIKELY(try_lock(stripe, is_writer))) return true;
  for (int spin = 0; spin < SPINS && !stripe->set->long_changes; spin++) {
    relax();
    if (try_lock(stripe, is_writer)) return true;
  }
  if (!may_block) return !stripe->set->long_changes && lock_patiently(stripe, is_writer);
  return (is_writer ? pthread_rwlock_wrlock(&stripe->lock) : pthread_rwlock_rdlock(&stripe->lock)) == 0;
}

void pd_stripe_lock_to_read(pd_stripe *stripe) {
  PD_UNUSED bool is_locked = pd_stripe_lock(stripe, false, true);
}

void pd_stripe_lock_to_write(pd_stripe *stripe) {
  PD_UNUSED bool is_locked = pd_stripe_lock(stripe, true, true);
}

void pd_stripe_unlock(pd_stripe *stripe) {
  pthread_rwlock_unlock(&stripe->lock);
}
