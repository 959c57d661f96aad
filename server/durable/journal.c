#include "server/durable/journal.h"

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/durable/coverage.h"
#include "server/durable/graph_source.h"
#include "server/durable/records/records.h"
#include "server/durable/table_records.h"
#include "server/store/containers.h"
#include "server/store/deleted_tables.h"
#include "server/store/embedding/filling.h"

#define NOTE_LIFETIME (3600 * PD_SECOND)

static pd_wal_journal *journal_of(pd_journal *hooks) {
  return PD_CONTAINER_OF(hooks, pd_wal_journal, hooks);
}

pd_wal_journal *pd_journal_of(const pd_store *store) {
  pd_journal *hooks = pd_store_journal(store);
  return hooks ? journal_of(hooks) : NULL;
}

static bool is_about_values(const pd_record_subject *subject) {
  const pd_resource_kind *kind = subject->resource ? subject->resource->kind : NULL;
  return subject->update || (kind && kind != &pd_embedding_kind && kind != &pd_graph_source_kind);
}

// A client registers a graph again by itself, and witnesses and notes only help after a crash. So none of
// these is worth refusing a call for.
static uint64_t append(pd_wal_journal *journal, pd_record_subject subject) {
  subject.job = journal->job;
  bool is_optional = subject.kind == PD_RECORD_WITNESS || subject.kind == PD_RECORD_NOTE ||
                     (subject.resource && subject.resource->kind == &pd_graph_source_kind);
  uint64_t position = pd_wal_append(journal->wal, pd_record_encode, &subject, is_optional);
  if (is_about_values(&subject)) pd_journal_mark_raise(&journal->values_end, position);
  return position;
}

// What a failed log has lost lies beyond its end, and has been taken back before any new call starts.
uint64_t pd_journal_end_of_values(const pd_wal_journal *journal) {
  uint64_t values_end = journal->values_end, end = pd_wal_end(journal->wal);
  return PD_MIN(values_end, end);
}

// Consumes `cause`.
static uint64_t fail(pd_wal_journal *journal, const pd_resource *resource, pd_status *cause) {
  return pd_wal_fail(journal->wal,
                     pd_status_prefix(cause, "cannot log a change to '%s'", resource->key.name.data));
}

static pd_status *admit(pd_journal *hooks, size_t bytes, bool may_block) {
  return pd_wal_admit(journal_of(hooks)->wal, bytes, may_block);
}

static uint64_t end_of(pd_journal *hooks) {
  return pd_wal_end(journal_of(hooks)->wal);
}

// ---- Contents ----

static pd_status *admit_event(pd_embedding_listener *listener, size_t bytes, bool may_block) {
  return pd_wal_admit(PD_CONTAINER_OF(listener, pd_wal_journal, listener)->wal, bytes, may_block);
}

static void on_event(pd_embedding_listener *listener, const pd_embedding_event *event) {
  pd_wal_journal *journal = PD_CONTAINER_OF(listener, pd_wal_journal, listener);
  pd_resource *table = (pd_resource *)event->table;
  table->logged_at = event->is_spoilt ? fail(journal, table, pd_out_of_memory())
                                      : append(journal, pd_subject_of_event(event));
}

void pd_journal_note_record(pd_wal_journal *journal, const pd_record_subject *subject) {
  uint64_t position = append(journal, *subject);
  if (subject->kind != PD_RECORD_WITNESS) ((pd_resource *)subject->resource)->logged_at = position;
}

void pd_journal_note_witness(pd_wal_journal *journal, pd_embedding *table) {
  pd_record_subject subject = {.kind = PD_RECORD_WITNESS, .resource = (pd_resource *)table};
  pd_status *refusal = pd_wal_admit(journal->wal, 0, false);
  if (!refusal && pd_embedding_take_new_witness(table, &subject.witnessed)) append(journal, subject);
  pd_status_release(refusal);
}

static uint64_t note_update(pd_journal *hooks, const pd_update *update) {
  return append(journal_of(hooks), (pd_record_subject){.kind = PD_RECORD_VARIABLES, .update = update});
}

static uint64_t append_contents(pd_wal_journal *journal, pd_lookup *table) {
  pd_tensor *keys = NULL, *values = NULL;
  size_t overdraft = pd_set_overdraft(PD_UNLIMITED_OVERDRAFT);
  pd_status *status = table->methods->export(table, &keys, &values);
  pd_set_overdraft(overdraft);
  pd_record_subject subject = {
      .kind = PD_RECORD_LOOKUP_CONTENTS, .resource = &table->resource, .keys = keys, .values = values};
  uint64_t position = status ? fail(journal, &table->resource, status) : append(journal, subject);
  pd_tensor_release(keys);
  pd_tensor_release(values);
  return position;
}

static uint64_t note_lookup(pd_journal *hooks, pd_lookup *table, pd_lookup_change change,
                            const pd_tensor *keys, const pd_tensor *values) {
  if (change == PD_LOOKUP_REPLACED || !table->resource.is_in_journal)
    return append_contents(journal_of(hooks), table);
  pd_record_kind kind = change == PD_LOOKUP_INSERTED ? PD_RECORD_LOOKUP_INSERTION : PD_RECORD_LOOKUP_REMOVAL;
  return append(
      journal_of(hooks),
      (pd_record_subject){.kind = kind, .resource = &table->resource, .keys = keys, .values = values});
}

// ---- Notes ----

static void append_note_locked(pd_wal_journal *journal, pd_note *note) {
  note->logged_at = append(journal, (pd_record_subject){.kind = PD_RECORD_NOTE, .note = note});
}

bool pd_journal_log_note(pd_wal_journal *journal, pd_bytes name, bool may_block, uint64_t *out_position) {
  *out_position = 0;
  if (may_block ? pthread_mutex_lock(&journal->noting) : pthread_mutex_trylock(&journal->noting))
    return false;
  pd_note *note = pd_notes_find(journal->notes, name);
  pd_status *refusal = note ? pd_wal_admit(journal->wal, note->contents.size, may_block) : NULL;
  if (note && !refusal) {
    if (!note->logged_at) append_note_locked(journal, note);
    *out_position = note->logged_at;
  }
  pthread_mutex_unlock(&journal->noting);
  pd_note_release(note);
  bool would_block = refusal == pd_would_block();
  pd_status_release(refusal);
  return !would_block;
}

// A snapshot does not hold them, and the log before it will not be replayed.
static void log_notes_again(pd_wal_journal *journal) {
  pd_note *notes[PD_MAX_NOTES];
  pthread_mutex_lock(&journal->noting);
  size_t count = pd_notes_list_since(journal->notes, pd_now() - NOTE_LIFETIME, notes);
  for (size_t i = 0; i < count; i++) {
    append_note_locked(journal, notes[i]);
    pd_note_release(notes[i]);
  }
  pthread_mutex_unlock(&journal->noting);
}

// ---- Following ----

static pd_journal_overlay *overlay_for(pd_wal_journal *journal, const pd_resource_key *key) {
  return pd_partition_of_container(key->container) >= 0 ? journal->overlay : NULL;
}

// If the resource is a table that is followed already, this only waits for the changes in hand.
static void follow(pd_wal_journal *journal, pd_resource *resource) {
  pd_journal_overlay *overlay = overlay_for(journal, &resource->key);
  if (overlay) {
    overlay->follow(overlay, resource);
    return;
  }
  resource->journal = &journal->hooks;
  if (resource->kind == &pd_embedding_kind) pd_embedding_listen((pd_embedding *)resource, &journal->listener);
}

// NULL for a graph, which never changes, and for an embedding table, which has many.
static pthread_rwlock_t *lock_of(pd_resource *resource) {
  if (resource->kind == &pd_lookup_kind) return &((pd_lookup *)resource)->lock;
  bool is_variable = resource->kind == &pd_ref_variable_kind || resource->kind == &pd_resource_variable_kind;
  return is_variable ? &((pd_variable *)resource)->lock : NULL;
}

// Whoever still holds the resource may go on writing to it. Unless `is_silent`, such a write comes after the
// record of the removal, so an answer never depends on a write that a crash could undo by itself.
static void stop_following(pd_wal_journal *journal, pd_resource *resource, bool is_silent) {
  pthread_rwlock_t *lock = lock_of(resource);
  if (lock) pthread_rwlock_wrlock(lock);
  if (resource->kind == &pd_embedding_kind) {
    pd_embedding_retire((pd_embedding *)resource, false);
    pd_embedding_listen((pd_embedding *)resource, NULL);
  }
  resource->journal = NULL;
  if (!is_silent) append(journal, pd_subject_of_removal(resource));
  if (lock) pthread_rwlock_unlock(lock);
}

static bool remove_named(pd_wal_journal *journal, const pd_resource_key *key, bool is_silent) {
  pd_resource *resource = pd_store_find(journal->store, key);
  bool is_followed = resource && resource->journal;
  pd_resource_release(resource);
  if (!is_followed) return resource && pd_store_remove_unnoted(journal->store, key);
  pthread_mutex_lock(&journal->naming);
  resource = pd_store_find(journal->store, key);
  if (resource && resource->journal) stop_following(journal, resource, is_silent);
  bool was_removed = resource && pd_store_remove_unnoted(journal->store, key);
  pthread_mutex_unlock(&journal->naming);
  pd_resource_release(resource);
  return was_removed;
}

static bool remove_resource(pd_journal *hooks, const pd_resource_key *key) {
  return remove_named(journal_of(hooks), key, false);
}

// ---- Adding ----

typedef struct logged_table {
  pd_wal_journal *journal;
  pd_resource *table;
} logged_table;

static bool append_table_record(void *context, pd_record_subject subject) {
  const logged_table *logged = context;
  uint64_t position = append(logged->journal, subject);
  if (subject.kind != PD_RECORD_COPY_PIECE) logged->table->logged_at = position;
  return true;
}

// Appends a new table, or all of a copy but its end.
static void append_table(pd_wal_journal *journal, pd_resource *table, pd_record_kind kind) {
  pd_status *status = pd_table_to_records(table, kind, append_table_record, &(logged_table){journal, table});
  if (status) table->logged_at = fail(journal, table, status);
}

// `kind` is that of the record that gives the resource its name.
static pd_resource *add_with_record(pd_wal_journal *journal, pd_resource *resource, pd_record_kind kind) {
  pthread_mutex_lock(&journal->naming);
  pd_resource *named = pd_store_find(journal->store, &resource->key);
  if (named) {
    pd_resource_release(resource);
  } else {
    if (kind == PD_RECORD_NEW_TABLE || kind == PD_RECORD_PARTIAL_TABLE) {
      append_table(journal, resource, kind);
    } else {
      resource->logged_at = append(journal, (pd_record_subject){.kind = kind, .resource = resource});
    }
    follow(journal, resource);
    named = pd_store_add_unnoted(journal->store, resource);
  }
  pthread_mutex_unlock(&journal->naming);
  return named;
}

// A copy's source may have changed in any way while it was read, so the log gets the copy's own keys.
static pd_resource *add_table(pd_wal_journal *journal, pd_resource *table) {
  if (pd_embedding_is_partial((pd_embedding *)table))
    return add_with_record(journal, table, PD_RECORD_PARTIAL_TABLE);
  pd_embedding_stats stats = pd_embedding_stats_of((pd_embedding *)table);
  if (!stats.rows && !stats.candidates) return add_with_record(journal, table, PD_RECORD_NEW_TABLE);
  pthread_mutex_lock(&journal->copying);
  append_table(journal, table, PD_RECORD_COPY_BEGINNING);
  pd_resource *named = add_with_record(journal, table, PD_RECORD_COPY_END);
  pthread_mutex_unlock(&journal->copying);
  return named;
}

static pd_resource *add_resource(pd_journal *hooks, pd_resource *resource) {
  pd_wal_journal *journal = journal_of(hooks);
  if (resource->kind == &pd_embedding_kind) return add_table(journal, resource);
  if (resource->kind == &pd_graph_source_kind) return add_with_record(journal, resource, PD_RECORD_GRAPH);
  if (pd_snapshots_cover(resource)) follow(journal, resource);
  return pd_store_add_unnoted(journal->store, resource);
}

// ---- Starting and stopping ----

pd_status *pd_journal_start(pd_wal_journal *journal, pd_store *store, const char *job, pd_wal *wal,
                            pd_notes *notes) {
  *journal =
      (pd_wal_journal){.hooks = {admit, add_resource, remove_resource, note_update, note_lookup, end_of},
                       .listener = {.on_event = on_event, .admit = admit_event},
                       .store = store,
                       .job = job,
                       .wal = wal,
                       .notes = notes,
                       .copying = PTHREAD_MUTEX_INITIALIZER,
                       .naming = PTHREAD_MUTEX_INITIALIZER,
                       .noting = PTHREAD_MUTEX_INITIALIZER};
  pd_resource_list list;
  PD_TRY(pd_store_list(store, &list));
  for (size_t i = 0; i < list.count; i++) {
    if (!pd_snapshots_cover(list.items[i])) continue;
    list.items[i]->is_in_journal = true;
    follow(journal, list.items[i]);
  }
  pd_resource_list_clear(&list);
  pd_store_set_journal(store, &journal->hooks);
  return NULL;
}

void pd_journal_stop(pd_wal_journal *journal) {
  if (journal->store) pd_store_set_journal(journal->store, NULL);
}

// ---- Snapshots ----

pd_status *pd_journal_begin_moment(pd_wal_journal *journal, pd_store *store, pd_resource_list *out_list,
                                   pd_journal_moment *out_moment) {
  *out_moment = (pd_journal_moment){0};
  if (!journal) return pd_store_list(store, out_list);
  pthread_mutex_lock(&journal->copying);
  pd_embedding_hold_swaps();
  pthread_mutex_lock(&journal->naming);
  out_moment->failures = pd_wal_failures(journal->wal);
  out_moment->position = pd_wal_cut(journal->wal);
  if (!out_moment->position) out_moment->position = journal->failed_at;
  pd_status *status = pd_store_list(store, out_list);
  pthread_mutex_unlock(&journal->naming);
  log_notes_again(journal);
  return status;
}

void pd_journal_end_moment(pd_wal_journal *journal) {
  if (!journal) return;
  pd_embedding_allow_swaps();
  pthread_mutex_unlock(&journal->copying);
}

pd_status *pd_journal_confirm_moment(pd_wal_journal *journal, pd_journal_moment *moment) {
  pd_status *loss = journal ? pd_wal_flush(journal->wal, moment->failures) : NULL;
  if (!loss || pd_wal_mode_of(journal->wal) == PD_WAL_SYNC) return loss;
  // The lost changes have been answered, and this snapshot is what saves them.
  pd_status_release(loss);
  moment->position = 0;
  return NULL;
}

// ---- Mending ----

bool pd_journal_has_lost_changes(pd_wal_journal *journal, pd_resource *resource) {
  pthread_mutex_lock(&journal->naming);
  pthread_rwlock_t *lock = lock_of(resource);
  if (lock) {
    pthread_rwlock_wrlock(lock);
    pthread_rwlock_unlock(lock);
  } else if (resource->kind == &pd_embedding_kind && resource->journal) {
    follow(journal, resource);
  }
  pthread_mutex_unlock(&journal->naming);
  return resource->kind != &pd_graph_source_kind && resource->logged_at > pd_wal_durable(journal->wal);
}

static void announce_mending(pd_wal_journal *journal, const pd_resource_key *key) {
  pd_journal_overlay *overlay = overlay_for(journal, key);
  if (overlay) overlay->on_mending(overlay, key);
}

void pd_journal_evict(pd_wal_journal *journal, const pd_resource_key *key) {
  announce_mending(journal, key);
  remove_named(journal, key, true);
}

void pd_journal_adopt(pd_wal_journal *journal, pd_resource *resource) {
  if (resource->kind == &pd_embedding_kind)
    pd_deleted_tables_forget(pd_embedding_identity_of((pd_embedding *)resource).id);
  announce_mending(journal, &resource->key);
  resource->is_in_journal = true;
  follow(journal, resource);
  pd_resource_release(pd_store_add_unnoted(journal->store, resource));
}
