// The inside of a pd_embedding, for the files of this folder.
#pragma once

#include "server/store/embedding/changed_keys.h"
#include "server/store/embedding/stream.h"
#include "server/store/embedding/stripe.h"

struct pd_embedding {
  pd_resource resource;
  // Read-only.
  size_t dim, state_size;
  pd_row_format format;
  uint32_t shard, shard_count;
  bool is_on_disk;

  _Atomic int64_t named_at;               // the pd_now of the last call, if it has a lease
  _Atomic int64_t evictions;              // since `header.evictions`
  _Atomic int64_t importing_bytes;        // of the rows that calls in flight are importing
  _Atomic int64_t quiet_until;            // Evictions are not logged before this pd_now.
  atomic_uint incomplete_shards;          // of the table that it mirrors; see mirror.h
  _Atomic(pd_change_list *) change_list;  // NULL until it has been followed

  // It guards the rest, apart from the header's identity. It may be taken while stripes are locked, and is
  // never held while waiting for one.
  pthread_mutex_t mutex;
  pd_embedding_header header;  // as it is after the changes that have begun
  pd_stripe_set *set;
  pd_embedding_listener *listener;
  pd_table_receipt told;   // as of the last event that it has had
  uint64_t told_sequence;  // of that event
  uint64_t version;
  uint32_t saved_epoch;  // the last of this set that a completed snapshot covers, or 0
  bool is_being_saved, is_retired;
};

static inline size_t pd_payload_bytes(const pd_embedding_config *config, int kind) {
  if (kind == PD_EMBEDDING_CANDIDATES) return sizeof(uint32_t);
  return pd_row_format_of(config).bytes;
}

// Checks the config, and that `max_bytes` is enough to be of use.
PD_MUST_USE pd_status *pd_embedding_check_settings(const pd_embedding_config *config);

pd_stripe_rules pd_rules_of_header(const pd_embedding_header *header, uint32_t epoch);

static inline pd_table_receipt pd_receipt_of_header(const pd_embedding_header *header) {
  return (pd_table_receipt){header->history.position, header->history.witnessed, header->clocks.step};
}

// A new reference to the present set. The caller holds the mutex.
static inline pd_stripe_set *pd_embedding_retain_set_locked(pd_embedding *table) {
  atomic_fetch_add_explicit(&table->set->refs, 1, memory_order_relaxed);
  return table->set;
}

// The same, for a caller who does not.
PD_MUST_USE pd_stripe_set *pd_embedding_retain_set(pd_embedding *table);

// Once a set has been replaced it must stay as it is, and once it has been given away it is another table's.
bool pd_embedding_has_set(pd_embedding *table, const pd_stripe_set *set);

// Tells followers of keys whose rows have been made, changed or removed.
static inline void pd_note_changed_keys(pd_embedding *table, const int64_t *keys, size_t count) {
  pd_change_list *list = table->change_list;
  if (PD_UNLIKELY(list)) pd_change_list_append(list, keys, count);
}

// As pd_embedding_export, for a caller who holds all stripes of the set.
PD_MUST_USE pd_status *pd_embedding_export_held(const pd_embedding *table, pd_stripe_set *set,
                                                pd_embedding_page *page);

// RESOURCE_EXHAUSTED, naming the table.
PD_NEW_ERROR pd_status *pd_embedding_cannot_grow(const pd_embedding *table);

// RESOURCE_EXHAUSTED, for a mirror with incomplete shards.
PD_NEW_ERROR pd_status *pd_mirror_lacks_rows(void);

// NOT_FOUND.
PD_NEW_ERROR pd_status *pd_embedding_was_deleted(void);

// Sets the limits that the change gives, unless that is an error. It writes no other field.
PD_MUST_USE pd_status *pd_embedding_configure(const pd_embedding_change *change, pd_embedding_config *config);

// Copies the fields that initial values depend on.
void pd_embedding_take_initializer(const pd_embedding_config *from, pd_embedding_config *config);
