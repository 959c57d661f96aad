// Tunes the C library's heap for gRPC's buffers, which the memory budget does not count. Thread-safe.
//
// gRPC allocates and frees a message's worth of buffers for each call. The heap keeps them, because returning
// them to the system would cost a page fault for every 4 KiB of the next message.
//
// Each connection also holds empty buffers for its next read, about a megabyte once it has had a large
// message. Releases before 2026 ignore the setting that limits them. On the heap they are resident, since
// they have been used before, so a crowd of connections could take any amount of memory. Therefore the heap
// grows only while little is resident beyond the live bytes. After that, buffers that do not fit in it are
// mapped one by one, and an empty one takes no memory.
#pragma once

#include <stddef.h>

// For a daemon, before it has other threads. Without it the rest does nothing, since a library must leave its
// program's heap alone.
void pd_heap_tune(void);

// Decides anew whether the heap may grow. Call it now and then.
void pd_heap_review(void);

// gRPC has received a message of this size. Enough bytes lead to a review.
void pd_heap_note_message(size_t size);
