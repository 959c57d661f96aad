// An allocator that cuts small pieces from large blocks, so that the pieces sit on huge pages and their
// memory can go back to the system. They are only freed all together. Embedding tables keep their rows in
// one, and captures their old values. Thread-safe.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/base/macros.h"

// Set the first three fields and zero the rest.
typedef struct pd_slab {
  pthread_mutex_t mutex;
  // Optional. Is asked, under the mutex, before `bytes` changes to `new_bytes`. It may refuse only growth.
  // Destroying the slab does not ask.
  bool (*may_resize)(struct pd_slab *slab, size_t new_bytes);
  bool shares_pages;  // While it is small, it grows by small blocks, which share huge pages with others.
  struct pd_slab_block *newest;
  size_t used;                   // of the newest block
  atomic_size_t expected_bytes;  // what `bytes` is about to reach
  atomic_size_t bytes;           // of all blocks, and of all else that counts among them
} pd_slab;

// Uninitialised and aligned to a cache line. NULL without memory.
PD_MUST_USE void *pd_slab_alloc(pd_slab *slab, size_t size);

// Resizes a loose piece, which lies on the heap but counts among the slab's bytes. It suits what is too small
// for a block. A new one is NULL with a `size` of 0. NULL without memory, and the piece then stays as it is.
// Give it to pd_free when the slab is destroyed.
PD_MUST_USE void *pd_slab_resize_loose(pd_slab *slab, void *piece, size_t size, size_t new_size);

// For other memory that counts among its bytes, and for a loose piece that goes before the slab does. The
// first returns false if the owner refuses.
PD_MUST_USE bool pd_slab_count_more(pd_slab *slab, size_t bytes);
void pd_slab_count_less(pd_slab *slab, size_t bytes);

// Says that pieces of about `bytes` in all are coming, so that even a small slab takes whole huge pages for
// them.
void pd_slab_expect(pd_slab *slab, size_t bytes);

// Frees what is unused of the newest block.
void pd_slab_trim(pd_slab *slab);

void pd_slab_destroy(pd_slab *slab);
