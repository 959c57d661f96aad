#include "common/base/heap.h"

#include <malloc.h>
#include <stdatomic.h>

#include "common/base/alloc.h"
#include "common/base/system.h"

#define READ_BUFFER_SIZE (64 * PD_KIB)  // gRPC reads large messages into pieces of this size.
#define LARGEST_ON_HEAP (16 * PD_MIB)
// Half of the mappings that Linux allows a process by default, so that tables and threads still get theirs.
#define MOST_MAPPED_BUFFERS 32768
#define BYTES_PER_REVIEW (8 * PD_MIB)
// This much may be resident beyond the live bytes even in a full daemon. It covers code and stacks too.
#define LEAST_UNCOUNTED (48 * PD_MIB)

static struct {
  bool is_tuned;
  _Atomic size_t received;  // in large messages since the last review
  pthread_mutex_t mutex;    // Guards `may_grow`.
  bool may_grow;
} heap = {.mutex = PTHREAD_MUTEX_INITIALIZER};

// malloc looks at the threshold only when no free piece of the heap is large enough. Small allocations still
// extend the heap, so they must not bring padding with them, which buffers would then fill.
static void allow_growth(bool is_allowed) {
  heap.may_grow = is_allowed;
  mallopt(M_MMAP_THRESHOLD, is_allowed ? LARGEST_ON_HEAP : READ_BUFFER_SIZE);
  mallopt(M_TOP_PAD, is_allowed ? LARGEST_ON_HEAP : 0);
}

void pd_heap_tune(void) {
  heap.is_tuned = true;
  mallopt(M_TRIM_THRESHOLD, 64 * PD_MIB);
  mallopt(M_MMAP_MAX, MOST_MAPPED_BUFFERS);
  allow_growth(true);
}

// Admission may give half of the free memory to messages, so the heap stops at a quarter.
static bool has_room_to_grow(void) {
  size_t budget = pd_memory_budget(), live = pd_live_bytes();
  size_t unused = budget - PD_MIN(live, budget);
  return pd_resident_bytes() <= live + LEAST_UNCOUNTED + unused / 4;
}

void pd_heap_review(void) {
  if (!heap.is_tuned || pthread_mutex_trylock(&heap.mutex) != 0) return;
  bool may_grow = has_room_to_grow();
  if (may_grow != heap.may_grow) allow_growth(may_grow);
  pthread_mutex_unlock(&heap.mutex);
}

void pd_heap_note_message(size_t size) {
  if (size < READ_BUFFER_SIZE || !heap.is_tuned) return;
  if (atomic_fetch_add(&heap.received, size) + size < BYTES_PER_REVIEW) return;
  heap.received = 0;
  pd_heap_review();
}
