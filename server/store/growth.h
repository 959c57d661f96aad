// Stops state from growing early enough that a full daemon can still serve, save and load it. Thread-safe.
//
// State is what outlasts calls. It gets the memory budget less two reserves: one for calls, and with a state
// directory one for taking a snapshot. Growth has to pass two tests:
//
// - The sizes of all variables and tables add up to no more than that. Each size is what the resource would
//   take after a restart, once it has been trained and shares no tensor or string.
// - The live bytes, which also cover queues, graphs and calls, leave half of the calls' reserve free.
//
// A thread with an overdraft (see alloc.h) is loading state, and nothing here refuses it.
//
// Queues may take half of the calls' reserve, and graphs three quarters, so that a full daemon can be given
// the graph that deletes a table. A queue may always hold 512 KiB, which keeps queues of tokens moving.
// Beyond that, a paramd.v1 graph of at most 2 KiB without constants takes the place of one of its kind that
// has not been used lately, and clients register that again when they need it.
#pragma once

#include "common/tensor/tensor.h"
#include "server/store/store.h"

// Divides the present memory budget. Until then there is no limit. It comes before there are other threads.
void pd_growth_set_limit(bool takes_snapshots);

// The size of the write-ahead log's buffer, which the reserve for a state directory includes.
size_t pd_growth_wal_buffer_bytes(void);

// What all state may take.
size_t pd_growth_limit(void);

// What variables and tables may still take. Caches live in it, and make way as it shrinks.
size_t pd_growth_unclaimed_bytes(void);

// `on_growth` is called whenever they have grown, on that thread and with any locks held.
void pd_growth_watch(void (*on_growth)(void));

// ---- Variables and tables. The caller holds the lock that guards the resource's contents. ----

// Sets the size of the resource's contents, unless that is growth for which there is no room. `more_live` is
// how the live bytes are about to change: it is 0 if the memory is there already, and negative if some will
// be freed. A resource's first call also counts what the resource takes without contents.
PD_MUST_USE bool pd_growth_try_resize(pd_resource *resource, size_t size, int64_t more_live);

// The same for a change that has been made, or must be.
void pd_growth_resize(pd_resource *resource, size_t size);

// For a resource that is being freed.
void pd_growth_forget(pd_resource *resource);

// What these elements take, besides their own bytes, when no string is shared. 0 unless they are strings.
size_t pd_string_bytes(pd_dtype dtype, const void *elements, int64_t count);

static inline size_t pd_tensor_string_bytes(const pd_tensor *tensor) {
  return pd_string_bytes(tensor->dtype, tensor->data, tensor->count);
}

// ---- Other state ----

// Whether `more_live` further bytes would pass the second test.
bool pd_growth_has_room(size_t more_live);

// Whether further variables and tables of about this size would pass both tests.
bool pd_growth_has_room_for_state(size_t bytes);

// Keeps `bytes` free for graphs that clients have yet to register, so that no other state can take them. A
// negative number gives them back.
void pd_growth_keep_for_graphs(int64_t bytes);

// For a graph that has been compiled. Graphs may go somewhat further than other state, since it takes a new
// graph to export or to delete what has filled the daemon. Small ones may go further still.
bool pd_growth_has_room_for_graph(bool is_small);

// RESOURCE_EXHAUSTED: "there is no memory for <what>", with the figures and the remedy.
PD_NEW_ERROR pd_status *pd_growth_refusal(const char *format, ...) PD_PRINTF(1, 2);

// ---- Loading ----

// Comes after a load, while nothing is served. A snapshot may hold more than the limit, and has to be served
// all the same, so this raises the memory budget if calls would have no room. The limit stays.
void pd_growth_make_room_for_calls(void);
