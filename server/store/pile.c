#include "server/store/pile.h"

#include "common/base/alloc.h"
#include "common/base/shared_pages.h"

#define BYTES_ON_HEAP (4 * PD_MIB)
#define LARGEST_PIECE_ON_HUGE_PAGES (64 * PD_KIB)  // Larger ones would leave too much of a page over.

static size_t pieces_on_heap(size_t piece_bytes) {
  return piece_bytes > LARGEST_PIECE_ON_HUGE_PAGES ? SIZE_MAX : BYTES_ON_HEAP / piece_bytes;
}

// For a piece that is not on the heap.
static size_t place_in_page(size_t piece_bytes, size_t number) {
  return (number - pieces_on_heap(piece_bytes)) % (PD_HUGE_PAGE / piece_bytes);
}

void *pd_pile_add(pd_slab *slab, size_t piece_bytes, size_t number, void *below) {
  if (number < pieces_on_heap(piece_bytes)) return pd_slab_resize_loose(slab, NULL, 0, piece_bytes);
  if (place_in_page(piece_bytes, number)) return (char *)below + piece_bytes;
  if (!pd_slab_count_more(slab, PD_HUGE_PAGE)) return NULL;
  void *page = pd_block_alloc(PD_HUGE_PAGE);
  if (!page) pd_slab_count_less(slab, PD_HUGE_PAGE);
  return page;
}

size_t pd_pile_remove(size_t piece_bytes, size_t number, void *piece) {
  if (number < pieces_on_heap(piece_bytes)) {
    pd_free(piece);
    return piece_bytes;
  }
  if (place_in_page(piece_bytes, number)) return 0;
  pd_block_free(piece, PD_HUGE_PAGE);
  return PD_HUGE_PAGE;
}

size_t pd_pile_round_down(size_t piece_bytes, size_t count) {
  return count < pieces_on_heap(piece_bytes) ? count : count - place_in_page(piece_bytes, count);
}
