#include "server/store/disk/disk.h"

#include <malloc.h>
#include <math.h>
#include <pthread.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/store/growth.h"

#define ROOM_FOR_A_PAGE (20 * PD_MIB)  // Clients move rows in and out in pages of 16 MiB.
#define MIN_BYTES_TO_RETURN (2 * PD_MIB)
enum { MIN_THREADS = 4, MAX_THREADS = 32, BUDGET_PER_BYTE_TO_RETURN = 32 };

pd_disk_counts pd_disk_counters;

static const char *folder;

// Sums over all caches.
static atomic_size_t cached_bytes, whole_bytes, weights;
static atomic_size_t freed_bytes, test_limit = SIZE_MAX;

static struct {
  pthread_mutex_t mutex;  // guards the rest
  pd_pool *_Atomic pool;
  pd_list caches;
  pd_task task;
  bool is_tending;
  atomic_bool is_asked;  // for another round
  uint64_t round;
} tending = {.mutex = PTHREAD_MUTEX_INITIALIZER};

void pd_disk_set_folder(const char *path) {
  folder = path;
}

const char *pd_disk_folder(void) {
  return folder;
}

pd_pool *pd_disk_pool(void) {
  return tending.pool;
}

bool pd_disk_submit(pd_task *task, void (*run)(pd_task *task)) {
  pthread_mutex_lock(&tending.mutex);
  pd_pool *pool = tending.pool;
  if (pool) pd_pool_submit(pool, task, run);
  pthread_mutex_unlock(&tending.mutex);
  return pool != NULL;
}

void pd_disk_stop(void) {
  pthread_mutex_lock(&tending.mutex);
  pd_pool *pool = atomic_exchange(&tending.pool, NULL);
  pthread_mutex_unlock(&tending.mutex);
  pd_pool_free(pool);
}

void pd_disk_limit_caches(size_t bytes) {
  test_limit = bytes;
}

// ---- Shares ----

static size_t room_for_caches(void) {
  size_t unclaimed = pd_growth_unclaimed_bytes(), limit = test_limit;
  size_t left_free = PD_MIN(PD_MAX(unclaimed / 4, ROOM_FOR_A_PAGE), unclaimed / 4 * 3);
  size_t room = unclaimed - left_free;
  return PD_MIN(room, limit);
}

// The margin keeps the tending from running at every small change.
static bool are_caches_too_large(size_t room) {
  return cached_bytes > room + room / 8;
}

static size_t weight_of(size_t bytes) {
  return (size_t)sqrt((double)bytes);
}

static void check_caches(void) {
  if (are_caches_too_large(room_for_caches())) pd_disk_tend_soon();
}

// The sums are unsigned, so adding a difference also subtracts.
void pd_row_cache_declare(pd_row_cache *cache, size_t bytes, size_t whole) {
  bool has_grown = bytes > cache->bytes;
  if (bytes != cache->bytes) cached_bytes += bytes - cache->bytes;
  if (whole != cache->whole_bytes) {
    whole_bytes += whole - cache->whole_bytes;
    weights += weight_of(whole) - weight_of(cache->whole_bytes);
  }
  cache->bytes = bytes;
  cache->whole_bytes = whole;
  if (has_grown) check_caches();
}

size_t pd_row_cache_share(const pd_row_cache *cache) {
  size_t room = room_for_caches(), all_weights = weights;
  if (whole_bytes <= room || !all_weights) return cache->whole_bytes;
  size_t share = (size_t)((double)room * (double)weight_of(cache->whole_bytes) / (double)all_weights);
  // It does not grow until the others have made way.
  return are_caches_too_large(room) ? PD_MIN(share, cache->bytes) : share;
}

// ---- Tending ----

static size_t bytes_worth_returning(void) {
  return PD_MAX(pd_memory_budget() / BUDGET_PER_BYTE_TO_RETURN, MIN_BYTES_TO_RETURN);
}

// Caches come and go while it runs, so each moves to the end of the list when it has had its turn.
static void tend_all_locked(void) {
  tending.round++;
  while (tending.caches.first) {
    pd_row_cache *cache = PD_CONTAINER_OF(tending.caches.first, pd_row_cache, link);
    if (cache->tended_in == tending.round) return;
    cache->tended_in = tending.round;
    pd_list_move_to_end(&tending.caches, &cache->link);
    if (!cache->try_retain(cache)) continue;
    pthread_mutex_unlock(&tending.mutex);
    cache->tend_and_release(cache);
    pthread_mutex_lock(&tending.mutex);
  }
}

// Each thread allocates from an arena of its own, so malloc would keep what one has freed from the others.
static void return_freed_memory(void) {
  if (freed_bytes < bytes_worth_returning()) return;
  freed_bytes = 0;
  malloc_trim(0);
}

static void tend(PD_UNUSED pd_task *task) {
  pthread_mutex_lock(&tending.mutex);
  while (atomic_exchange(&tending.is_asked, false)) {
    tend_all_locked();
    pthread_mutex_unlock(&tending.mutex);
    return_freed_memory();
    pthread_mutex_lock(&tending.mutex);
  }
  tending.is_tending = false;
  pthread_mutex_unlock(&tending.mutex);
}

void pd_disk_tend_soon(void) {
  if (tending.is_asked) return;
  pthread_mutex_lock(&tending.mutex);
  if (tending.pool) {
    tending.is_asked = true;
    if (!tending.is_tending) pd_pool_submit(tending.pool, &tending.task, tend);
    tending.is_tending = true;
  }
  pthread_mutex_unlock(&tending.mutex);
}

void pd_disk_note_freed(size_t bytes) {
  if (bytes && atomic_fetch_add(&freed_bytes, bytes) + bytes >= bytes_worth_returning()) pd_disk_tend_soon();
}

// ---- Caches ----

static pd_status *start_locked(void) {
  pd_pool *pool;
  int cores = pd_usable_cores();
  PD_TRY(pd_pool_new("disk", PD_MIN(PD_MAX(cores, MIN_THREADS), MAX_THREADS), &pool));
  tending.pool = pool;
  pd_growth_watch(check_caches);
  return NULL;
}

pd_status *pd_row_cache_add(pd_row_cache *cache) {
  if (!folder) {
    return pd_error(PD_FAILED_PRECONDITION,
                    "on_disk keeps rows in the state directory, and this daemon has none: start it with "
                    "--state-dir");
  }
  pthread_mutex_lock(&tending.mutex);
  pd_status *status = tending.pool ? NULL : start_locked();
  if (!status) pd_list_append(&tending.caches, &cache->link);
  pthread_mutex_unlock(&tending.mutex);
  return status;
}

void pd_row_cache_remove(pd_row_cache *cache) {
  pthread_mutex_lock(&tending.mutex);
  if (cache->link.linked) pd_list_remove(&tending.caches, &cache->link);
  pthread_mutex_unlock(&tending.mutex);
  pd_row_cache_declare(cache, 0, 0);
}
