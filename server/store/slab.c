#include "server/store/slab.h"

#include "common/base/alloc.h"

#define MIN_BLOCK PD_SMALL_BLOCK_SIZE
#define HUGE_PAGE (2 * PD_MIB)
#define MAX_BLOCK (8 * PD_MIB)
#define MOST_IN_SMALL_BLOCKS (8 * HUGE_PAGE)  // From here on, a whole page adds at most an eighth.

// This header takes the first cache line of each block.
typedef struct pd_slab_block {
  struct pd_slab_block *older;
  size_t size;
  bool is_small;
  pd_shared_page *page;  // of a small one
} pd_slab_block;

// Returns whether the owner agrees to the new size. If it does, it has counted the slab as that size.
static bool ask_owner(pd_slab *slab, size_t new_bytes) {
  return !slab->may_resize || slab->may_resize(slab, new_bytes);
}

// A new block doubles a small slab, so that blocks soon fill huge pages, and grows a large one by about an
// eighth. It is smaller if the owner allows no more, but always has room for four pieces of this size.
static bool add_block_locked(pd_slab *slab, size_t piece) {
  size_t least = MIN_BLOCK;
  while (least < 4 * piece + PD_CACHE_LINE) least *= 2;
  size_t size = least;
  size_t soon = PD_MAX(slab->bytes, slab->expected_bytes);
  bool is_small = slab->shares_pages && least == MIN_BLOCK && soon < MOST_IN_SMALL_BLOCKS;
  while (!is_small && 2 * size <= PD_MIN(soon, HUGE_PAGE)) size *= 2;
  while (!is_small && size < PD_MIN(slab->bytes / 8, MAX_BLOCK)) size *= 2;
  for (; !ask_owner(slab, slab->bytes + size); size /= 2) {
    if (size == least) return false;
  }
  pd_shared_page *page = NULL;
  pd_slab_block *block = is_small ? pd_small_block_alloc(&page) : pd_block_alloc(size);
  if (!block) {
    ask_owner(slab, slab->bytes);
    return false;
  }
  *block = (pd_slab_block){slab->newest, size, is_small, page};
  slab->newest = block;
  slab->used = PD_CACHE_LINE;
  slab->bytes += size;
  return true;
}

void *pd_slab_alloc(pd_slab *slab, size_t size) {
  size = pd_align_up(size, PD_CACHE_LINE);
  void *piece = NULL;
  pthread_mutex_lock(&slab->mutex);
  bool fits = slab->newest && slab->newest->size - slab->used >= size;
  if (fits || add_block_locked(slab, size)) {
    piece = (char *)slab->newest + slab->used;
    slab->used += size;
  }
  pthread_mutex_unlock(&slab->mutex);
  return piece;
}

void *pd_slab_resize_loose(pd_slab *slab, void *piece, size_t size, size_t new_size) {
  pthread_mutex_lock(&slab->mutex);
  size_t new_bytes = slab->bytes - size + new_size;
  void *resized = ask_owner(slab, new_bytes) ? pd_realloc(piece, new_size) : NULL;
  if (resized) {
    slab->bytes = new_bytes;
  } else {
    ask_owner(slab, slab->bytes);
  }
  pthread_mutex_unlock(&slab->mutex);
  return resized;
}

bool pd_slab_count_more(pd_slab *slab, size_t bytes) {
  pthread_mutex_lock(&slab->mutex);
  bool is_allowed = ask_owner(slab, slab->bytes + bytes);
  if (is_allowed) slab->bytes += bytes;
  pthread_mutex_unlock(&slab->mutex);
  return is_allowed;
}

void pd_slab_count_less(pd_slab *slab, size_t bytes) {
  pthread_mutex_lock(&slab->mutex);
  ask_owner(slab, slab->bytes - bytes);
  slab->bytes -= bytes;
  pthread_mutex_unlock(&slab->mutex);
}

void pd_slab_expect(pd_slab *slab, size_t bytes) {
  slab->expected_bytes = slab->bytes + bytes;
}

void pd_slab_trim(pd_slab *slab) {
  pthread_mutex_lock(&slab->mutex);
  pd_slab_block *block = slab->newest;
  if (block && !block->is_small) {
    size_t size = pd_block_footprint(slab->used), new_bytes = slab->bytes - block->size + size;
    ask_owner(slab, new_bytes);
    pd_block_shrink(block, block->size, size);
    block->size = size;
    slab->bytes = new_bytes;
  }
  pthread_mutex_unlock(&slab->mutex);
}

void pd_slab_destroy(pd_slab *slab) {
  for (pd_slab_block *older, *block = slab->newest; block; block = older) {
    older = block->older;
    if (block->is_small) {
      pd_small_block_free(block, block->page);
    } else {
      pd_block_free(block, block->size);
    }
  }
  pthread_mutex_destroy(&slab->mutex);
}
