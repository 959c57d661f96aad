// A pile is a series of pieces of one size, which are freed in the opposite order of their making. Its first
// few MiB lie on the heap, so that a small pile wastes nothing. The rest are cut from huge pages, since
// random reads of a large one would otherwise mostly miss the TLB.
//
// Its owner keeps the pieces, and numbers them from 0. Piece 0 is any allocation of pd_malloc.
#pragma once

#include "server/store/slab.h"

// Makes the piece `number`, which counts among the slab's bytes. `below` is the one before. NULL without
// memory.
PD_MUST_USE void *pd_pile_add(pd_slab *slab, size_t piece_bytes, size_t number, void *below);

// Frees the last piece. Returns the bytes that this gives back, for pd_slab_count_less.
size_t pd_pile_remove(size_t piece_bytes, size_t number, void *piece);

// The most pieces, up to `count`, that leave no huge page partly used.
size_t pd_pile_round_down(size_t piece_bytes, size_t count);
