// What the kinds of manifest entry share: naming, writing and reading their tensors. Not thread-safe.
#pragma once

#include "server/durable/manifest.h"
#include "server/store/checkpoint/reader.h"
#include "server/store/checkpoint/writer.h"

// The task whose state is saved or loaded. All of it outlives its users.
typedef struct pd_state_owner {
  pd_store *store;
  const char *job;  // also the name of the default container
  int task, device_count;
  pd_pool *file_pool;
} pd_state_owner;

// A copy in `arena` of a message that has been initialised, or NULL without memory.
#define PD_NEW_MESSAGE(arena, message) pd_copy_message(arena, &(message).base)
PD_MUST_USE void *pd_copy_message(pd_arena *arena, const ProtobufCMessage *message);

// An entry of no kind yet, which lives in `arena` with its texts. NULL without memory.
PD_MUST_USE pd_manifest_entry *pd_entry_new(const pd_state_owner *owner, const pd_resource_key *key,
                                            pd_arena *arena);

// Borrows from the entry and the owner.
pd_resource_key pd_entry_key(const pd_state_owner *owner, const pd_manifest_entry *entry,
                             const pd_resource_kind *kind);

// ---- Writing ----

typedef struct pd_entry_writer {
  pd_bundle_writer *bundle;
  pd_arena *arena;      // the manifest's
  pd_hash_table names;  // those that are taken; drain it at the end
} pd_entry_writer;

// Chooses a name that no other tensor of the checkpoint has. It is the resource's own name where that is
// possible, and CONTAINER/NAME@CPU:N outside the default container and device. A name that is taken gets "#"
// and a number, and bytes that are not UTF-8 become "?". The suffixes are -keys, -values, -empty_key and
// -deleted_key for a lookup table, and -ledger for an embedding table. A graph is (graphs)/HANDLE.
PD_MUST_USE pd_status *pd_entry_unique_name(pd_entry_writer *writer, const pd_manifest_entry *entry,
                                            const char *suffix, char **out_name);

// Chooses a name in the same way, and lists it among the entry's tensors.
PD_MUST_USE pd_status *pd_entry_name_tensor(pd_entry_writer *writer, pd_manifest_entry *entry,
                                            const char *suffix, pd_bytes *out_name);

PD_MUST_USE pd_status *pd_entry_write_tensor(pd_entry_writer *writer, pd_manifest_entry *entry,
                                             const char *suffix, const pd_tensor *tensor);

// ---- Reading ----

// DATA_LOSS if the entry has no such tensor, or if no checkpoint can hold `dtype`.
PD_MUST_USE pd_status *pd_entry_read_tensor(pd_bundle_reader *reader, const pd_manifest_entry *entry,
                                            size_t index, int dtype, pd_tensor **out_tensor);

// DATA_LOSS, for an entry that makes no sense although its checksum is right.
PD_NEW_ERROR pd_status *pd_entry_is_malformed(void);
