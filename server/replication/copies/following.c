// The journal of the partitions' resources. It passes each change on to the write-ahead log, if there is one,
// and to the partition's stream. A record is in the stream before any call can see that its change is over.
#include "common/base/alloc.h"
#include "server/durable/table_records.h"
#include "server/replication/copies/state.h"

static _Thread_local bool is_applying;

void pd_partition_begin_applying(pd_partition *partition) {
  pthread_mutex_lock(&partition->applying);
  is_applying = true;
}

void pd_partition_end_applying(pd_partition *partition) {
  is_applying = false;
  pthread_mutex_unlock(&partition->applying);
}

static void stream(pd_partition *partition, pd_record_subject subject) {
  if (!is_applying) pd_partition_stream(partition, subject);
}

// ---- Contents ----

static pd_status *admit(pd_partition *partition, size_t bytes, bool may_block) {
  if (PD_UNLIKELY(!partition->takes_changes && !is_applying))
    return pd_error(PD_UNAVAILABLE, "this member is not the primary of partition %u", partition->number);
  pd_wal_journal *log = partition->all->log;
  return log ? pd_wal_admit(log->wal, bytes, may_block) : NULL;
}

static pd_status *admit_event(pd_embedding_listener *listener, size_t bytes, bool may_block) {
  return admit(PD_CONTAINER_OF(listener, pd_partition, listener), bytes, may_block);
}

static pd_status *admit_update(pd_journal *hooks, size_t bytes, bool may_block) {
  return admit(PD_CONTAINER_OF(hooks, pd_partition, hooks), bytes, may_block);
}

static void on_event(pd_embedding_listener *listener, const pd_embedding_event *event) {
  pd_partition *partition = PD_CONTAINER_OF(listener, pd_partition, listener);
  pd_wal_journal *log = partition->all->log;
  if (log) log->listener.on_event(&log->listener, event);
  if (!event->is_spoilt) {
    stream(partition, pd_subject_of_event(event));
  } else if (!is_applying) {
    pd_partition_break(partition, pd_out_of_memory());
  }
}

static uint64_t note_update(pd_journal *hooks, const pd_update *update) {
  pd_partition *partition = PD_CONTAINER_OF(hooks, pd_partition, hooks);
  pd_wal_journal *log = partition->all->log;
  uint64_t position = log ? log->hooks.note_update(&log->hooks, update) : 0;
  stream(partition, (pd_record_subject){.kind = PD_RECORD_VARIABLES, .update = update});
  return position;
}

void pd_partition_note_witness(pd_partition *partition, pd_embedding *table) {
  pd_record_subject subject = {.kind = PD_RECORD_WITNESS, .resource = (pd_resource *)table};
  pd_status *refusal = admit(partition, 0, false);
  if (!refusal && pd_embedding_take_new_witness(table, &subject.witnessed)) {
    if (partition->all->log) pd_journal_note_record(partition->all->log, &subject);
    stream(partition, subject);
  }
  pd_status_release(refusal);
}

void pd_partition_follow(pd_partition *partition, pd_resource *resource) {
  resource->journal = &partition->hooks;
  if (resource->kind == &pd_embedding_kind)
    pd_embedding_listen((pd_embedding *)resource, &partition->listener);
}

void pd_partition_set_hooks(pd_partition *partition) {
  partition->hooks = (pd_journal){.admit = admit_update, .note_update = note_update};
  partition->listener = (pd_embedding_listener){.on_event = on_event, .admit = admit_event};
}

// ---- Adding ----

static pd_partition *partition_of_key(pd_partitions *partitions, const pd_resource_key *key) {
  return &partitions->items[pd_partition_of_container(key->container)];
}

static pd_resource *add_and_log(pd_partition *partition, pd_resource *resource) {
  pd_wal_journal *log = partition->all->log;
  if (log) return log->hooks.add(&log->hooks, resource);
  pd_partition_follow(partition, resource);
  return pd_store_add_unnoted(pd_store_of(partition), resource);
}

static bool stream_table_record(void *partition, pd_record_subject subject) {
  if (subject.kind == PD_RECORD_COPY_PIECE && !pd_partition_wait_for_room(partition)) return false;
  stream(partition, subject);
  return true;
}

// Streams a new table, or all of one that has keys but its end.
static void stream_table(pd_partition *partition, pd_resource *table, pd_record_kind kind) {
  pd_status *status = pd_table_to_records(table, kind, stream_table_record, partition);
  if (status) pd_partition_break(partition, status);
}

// `kind` is that of the record that gives the table its name.
static pd_resource *name_table(pd_partition *partition, pd_resource *table, pd_record_kind kind) {
  pthread_mutex_lock(&partition->naming);
  pd_resource *named = pd_store_find(pd_store_of(partition), &table->key);
  if (named) {
    pd_resource_release(table);
  } else {
    if (kind == PD_RECORD_NEW_TABLE) {
      stream_table(partition, table, kind);
    } else {
      stream(partition, (pd_record_subject){.kind = kind, .resource = table});
    }
    named = add_and_log(partition, table);
  }
  pthread_mutex_unlock(&partition->naming);
  return named;
}

// It waits for the other copies. Those may need the log's locks to apply what they have been sent by other
// members, and so may this one, so the log gets the table only afterwards.
static pd_resource *add_table_with_keys(pd_partition *partition, pd_resource *table) {
  pthread_mutex_lock(&partition->cloning);
  uint64_t tenure = partition->listener.tenure;
  stream_table(partition, table, PD_RECORD_COPY_BEGINNING);
  if (partition->listener.tenure != tenure)
    pd_partition_break(partition, pd_error(PD_ABORTED, "a table was being copied when the tenure began"));
  pd_resource *named = name_table(partition, table, PD_RECORD_COPY_END);
  pthread_mutex_unlock(&partition->cloning);
  return named;
}

// A variable has no record of its making: its first write has all of it.
static pd_resource *add_resource(pd_journal *hooks, pd_resource *resource) {
  pd_partition *partition = partition_of_key(PD_CONTAINER_OF(hooks, pd_partitions, hooks), &resource->key);
  if (resource->kind != &pd_embedding_kind || is_applying) return add_and_log(partition, resource);
  pd_embedding_stats stats = pd_embedding_stats_of((pd_embedding *)resource);
  return stats.rows || stats.candidates ? add_table_with_keys(partition, resource)
                                        : name_table(partition, resource, PD_RECORD_NEW_TABLE);
}

// ---- Removing ----

// No event may follow the record of the removal. A swap that has begun may have left the shard's stripes.
static void wait_for_last_event(pd_partition *partition, pd_resource *table) {
  pd_embedding_retire((pd_embedding *)table, false);
  pd_embedding_hold_swaps();
  pd_embedding_allow_swaps();
  pd_partition_follow(partition, table);
}

// Whoever removes a variable keeps its writers away.
static bool remove_resource(pd_journal *hooks, const pd_resource_key *key) {
  pd_partition *partition = partition_of_key(PD_CONTAINER_OF(hooks, pd_partitions, hooks), key);
  pd_store *store = pd_store_of(partition);
  pd_wal_journal *log = partition->all->log;
  pthread_mutex_lock(&partition->naming);
  pd_resource *resource = pd_store_find(store, key);
  if (resource) {
    if (resource->kind == &pd_embedding_kind && !is_applying) wait_for_last_event(partition, resource);
    stream(partition, pd_subject_of_removal(resource));
  }
  bool was_removed =
      resource && (log ? log->hooks.remove(&log->hooks, key) : pd_store_remove_unnoted(store, key));
  pthread_mutex_unlock(&partition->naming);
  pd_resource_release(resource);
  return was_removed;
}

// ---- For the log ----

static void follow_for_log(pd_journal_overlay *overlay, pd_resource *resource) {
  pd_partitions *partitions = PD_CONTAINER_OF(overlay, pd_partitions, overlay);
  pd_partition_follow(partition_of_key(partitions, &resource->key), resource);
}

static void on_mending(pd_journal_overlay *overlay, const pd_resource_key *key) {
  pd_partition_break(partition_of_key(PD_CONTAINER_OF(overlay, pd_partitions, overlay), key),
                     pd_error(PD_INTERNAL, "the write-ahead log has failed, and changes were taken back"));
}

void pd_partitions_set_hooks(pd_partitions *partitions) {
  partitions->hooks = (pd_journal){.add = add_resource, .remove = remove_resource};
  partitions->overlay = (pd_journal_overlay){.follow = follow_for_log, .on_mending = on_mending};
}
