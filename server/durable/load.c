#include "server/durable/load.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/wire/message.h"
#include "server/durable/embedding_header.h"
#include "server/durable/graph_source.h"
#include "server/durable/lookup_tables.h"
#include "server/durable/replay.h"
#include "server/store/growth.h"

pd_status *pd_loader_open(pd_loader *loader, const pd_state_owner *owner, const char *folder) {
  *loader = (pd_loader){.owner = owner,
                        .folder = pd_strdup(pd_bytes_of(folder)),
                        .prefix = pd_format("%s/" PD_CHECKPOINT_NAME, folder)};
  pd_cancel_init(&loader->never);
  loader->rows =
      (pd_rows_reader){.folder = loader->folder, .cancel = &loader->never, .pool = owner->file_pool};
  if (!loader->folder || !loader->prefix) return pd_out_of_memory();
  PD_TRY(pd_manifest_read(folder, &loader->saved.arena, &loader->saved.manifest));
  return pd_bundle_open(&loader->checkpoint, loader->prefix, &loader->never, owner->file_pool);
}

void pd_loader_close(pd_loader *loader) {
  if (!loader->owner) return;
  pd_rows_reader_close(&loader->rows);
  pd_bundle_close(&loader->checkpoint);
  pd_loaded_values_clear(&loader->values);
  pd_cancel_destroy(&loader->never);
  pd_saved_clear(&loader->saved);
  pd_free(loader->folder);
  pd_free(loader->prefix);
  *loader = (pd_loader){0};
}

const pd_resource_kind *pd_kind_of_entry(const pd_manifest_entry *entry) {
  switch (entry->kind_case) {
    case PD_ENTRY_KIND(VARIABLE):
      return entry->variable->is_ref ? &pd_ref_variable_kind : &pd_resource_variable_kind;
    case PD_ENTRY_KIND(LOOKUP_TABLE): return &pd_lookup_kind;
    case PD_ENTRY_KIND(GRAPH): return &pd_graph_source_kind;
    default: return &pd_embedding_kind;
  }
}

// ---- Entries. The caller of these releases the resource also after an error. ----

static pd_status *load_variable(pd_loader *loader, const pd_manifest_entry *entry,
                                pd_resource **out_resource) {
  const pd_resource_kind *kind = pd_kind_of_entry(entry);
  pd_resource_key key = pd_entry_key(loader->owner, entry, kind);
  pd_tensor *value;
  PD_TRY(pd_load_value(&loader->values, &loader->checkpoint, entry, &value));
  pd_status *status = pd_variable_new_with_value(kind, &key, value, out_resource);
  pd_tensor_release(value);
  return status;
}

static pd_status *load_lookup_table(pd_loader *loader, const pd_manifest_entry *entry,
                                    pd_resource **out_resource) {
  pd_resource_key key = pd_entry_key(loader->owner, entry, &pd_lookup_kind);
  return pd_lookup_table_load(&loader->checkpoint, entry, &key, out_resource);
}

static pd_status *load_graph(pd_loader *loader, const pd_manifest_entry *entry, pd_resource **out_resource) {
  pd_tensor *request;
  PD_TRY(pd_entry_read_tensor(&loader->checkpoint, entry, 0, PD_STRING, &request));
  pd_status *status = request->rank
                          ? pd_entry_is_malformed()
                          : pd_graph_source_new(pd_bytes_of_field(entry->name), request, out_resource);
  pd_tensor_release(request);
  return status;
}

static pd_status *load_embedding_table(pd_loader *loader, const pd_manifest_entry *entry,
                                       pd_resource **out_resource) {
  pd_resource_key key = pd_entry_key(loader->owner, entry, &pd_embedding_kind);
  pd_embedding_header header;
  pd_status *status = pd_header_from_entry(loader->saved.manifest, entry, &header);
  if (!status) status = pd_ledger_from_tensor(&loader->checkpoint, entry, &header.ledger);
  if (status) {
    pd_embedding_header_clear(&header);
    return status;
  }
  PD_TRY(pd_embedding_begin_restoring(&key, &header, out_resource));
  pd_embedding *table = (pd_embedding *)*out_resource;
  PD_TRY(pd_embedding_table_read(&loader->rows, entry, table, 0));
  pd_embedding_end_restoring(table, true);
  return NULL;
}

pd_status *pd_check_entry_device(const pd_state_owner *owner, const pd_manifest_entry *entry) {
  if (entry->device < 0) return pd_entry_is_malformed();
  if (entry->device < owner->device_count) return NULL;
  return pd_error(PD_FAILED_PRECONDITION, "it is on CPU:%d, which needs --devices %" PRId64, entry->device,
                  (int64_t)entry->device + 1);
}

static pd_status *load_entry(pd_loader *loader, const pd_manifest_entry *entry, pd_resource **out_resource) {
  PD_TRY(pd_check_entry_device(loader->owner, entry));
  switch (entry->kind_case) {
    case PD_ENTRY_KIND(VARIABLE): return load_variable(loader, entry, out_resource);
    case PD_ENTRY_KIND(LOOKUP_TABLE): return load_lookup_table(loader, entry, out_resource);
    case PD_ENTRY_KIND(GRAPH): return load_graph(loader, entry, out_resource);
    case PD_ENTRY_KIND(EMBEDDING_TABLE): return load_embedding_table(loader, entry, out_resource);
    default: return pd_error(PD_UNIMPLEMENTED, "it is of a kind that only a later paramd can load");
  }
}

pd_status *pd_loader_add(pd_loader *loader, const pd_manifest_entry *entry, pd_store *store) {
  pd_resource *resource = NULL;
  pd_status *status = load_entry(loader, entry, &resource);
  if (status) {
    pd_resource_release(resource);
    return pd_status_prefix(status, "'%.*s'", PD_BYTES_ARGS(pd_bytes_of_field(entry->name)));
  }
  pd_resource *earlier = pd_store_find(store, &resource->key);
  if (earlier && earlier->kind != &pd_graph_source_kind) {
    pd_log(PD_LOG_WARNING, "'%s' in %s is left out: an earlier snapshot in the list has one of that name",
           earlier->key.name.data, loader->folder);
    loader->has_left_out = true;
  }
  pd_resource_release(earlier);
  pd_resource_release(pd_store_add(store, resource));
  return NULL;
}

// ---- Memory ----

// Loading itself needs this much: for the checkpoints' buffers and indexes, and for the unused end of the
// newest block of the embedding table that is being filled.
#define LOADING_BYTES (16 * PD_MIB)

void pd_begin_loading(void) {
  pd_set_overdraft(pd_memory_budget() / 8 + LOADING_BYTES);
}

pd_status *pd_end_loading(pd_status *status, size_t tolerance) {
  pd_set_overdraft(0);
  size_t budget = pd_memory_budget();
  if (!status && pd_live_bytes() > budget + tolerance)
    status = pd_error(PD_RESOURCE_EXHAUSTED, "the state takes %zu MiB", pd_live_bytes() / PD_MIB);
  if (pd_status_code(status) == PD_RESOURCE_EXHAUSTED)
    return pd_status_prefix(status, "with a --memory-budget of %zu MiB", budget / PD_MIB);
  if (!status) pd_growth_make_room_for_calls();
  return status;
}

// ---- Recovering ----

static pd_status *check_task(const pd_state_owner *owner, const char *job, int64_t task) {
  if (strcmp(job, owner->job) == 0 && task == owner->task) return NULL;
  return pd_error(PD_FAILED_PRECONDITION,
                  "it is of /job:%s/task:%" PRId64
                  ", and this is /job:%s/task:%d. Each task needs a --state-dir of "
                  "its own; --restore-from takes over another's state",
                  job, task, owner->job, owner->task);
}

static pd_status *check_origin(const pd_loader *loader, uint64_t number) {
  const pd_manifest *manifest = loader->saved.manifest;
  PD_TRY(check_task(loader->owner, manifest->job, manifest->task));
  if (manifest->number == number) return NULL;
  return pd_error(PD_FAILED_PRECONDITION, "its folder has been renamed: it is snapshot %" PRIu64,
                  manifest->number);
}

static pd_status *move_all(pd_store *from, pd_store *to) {
  pd_resource_list list;
  PD_TRY(pd_store_list(from, &list));
  for (size_t i = 0; i < list.count; i++) {
    pd_store_take(from, list.items[i]);
    pd_resource_release(pd_store_add(to, list.items[i]));
  }
  pd_resource_list_clear(&list);
  return NULL;
}

// Loads into a store of its own first, so that the owner's gets all of the snapshot or none of it.
static pd_status *load_snapshot(const pd_state_owner *owner, const pd_state_dir *dir, uint64_t number,
                                pd_saved *out_saved) {
  pd_loader loader;
  pd_store *staged = NULL;
  pd_begin_loading();
  pd_status *status = pd_loader_open(&loader, owner, PD_FOLDER(dir, number));
  if (!status) status = check_origin(&loader, number);
  if (!status) status = pd_store_new(&staged);
  for (size_t i = 0; !status && i < loader.saved.manifest->n_entries; i++)
    status = pd_loader_add(&loader, loader.saved.manifest->entries[i], staged);
  pd_rows_reader_close(&loader.rows);
  status = pd_end_loading(status, pd_memory_budget() / 8);
  if (!status) status = move_all(staged, owner->store);
  if (!status) {
    *out_saved = loader.saved;
    loader.saved = (pd_saved){0};
  }
  pd_store_free(staged);
  pd_loader_close(&loader);
  return status;
}

// After any other error the snapshot may well be good, and falling back would throw its updates away.
static bool means_damage(pd_code code) {
  return code == PD_DATA_LOSS || code == PD_NOT_FOUND || code == PD_OUT_OF_RANGE ||
         code == PD_INVALID_ARGUMENT || code == PD_INTERNAL || code == PD_UNKNOWN;
}

// Gives how many of the directory's snapshots are left when the damaged ones at the end are passed over.
static pd_status *load_newest_good(const pd_state_owner *owner, const pd_state_dir *dir, pd_saved *out_saved,
                                   size_t *out_good_count) {
  for (*out_good_count = dir->count; *out_good_count; --*out_good_count) {
    uint64_t number = dir->numbers[*out_good_count - 1];
    pd_status *status = load_snapshot(owner, dir, number, out_saved);
    if (!status) return NULL;
    if (!means_damage(pd_status_code(status)))
      return pd_status_prefix(status, "cannot load %s", PD_FOLDER(dir, number));
    pd_log(PD_LOG_ERROR, "snapshot %" PRIu64 " is damaged: %s", number, pd_status_message(status));
    pd_status_release(status);
  }
  if (!dir->has_been_used) return NULL;
  return pd_error(PD_DATA_LOSS,
                  "%s has no snapshot that can be loaded, and is left as it is. To start without its state, "
                  "move it away",
                  dir->path);
}

static pd_status *replay_tail(const pd_state_owner *owner, pd_notes *notes, pd_wal_tail *tail) {
  if (tail->end == tail->start) return NULL;
  PD_TRY(check_task(owner, tail->first.job, tail->first.task));
  pd_begin_loading();
  return pd_end_loading(pd_wal_tail_replay(tail, &(pd_replay){.owner = owner, .notes = notes}),
                        pd_memory_budget() / 8);
}

// Consumes `status`.
static pd_status *explain_wal_error(const pd_state_dir *dir, pd_status *status) {
  if (pd_status_code(status) != PD_DATA_LOSS)
    return pd_status_prefix(status, "cannot replay %s", PD_WAL_FOLDER(dir->path));
  pd_status *explained =
      pd_error(PD_DATA_LOSS,
               "cannot replay the write-ahead log: %s. Nothing has been changed. To start without "
               "the updates since the newest snapshot, move %s away",
               pd_status_message(status), PD_WAL_FOLDER(dir->path));
  pd_status_release(status);
  return explained;
}

// Comes before the damaged snapshots are renamed, since only they explain a log that is out of reach.
static pd_status *clear_unused_wal(const pd_state_dir *dir, pd_wal_fit fit) {
  if (fit == PD_WAL_IS_STALE) return pd_segments_remove_after(dir->path, 0);
  return fit == PD_WAL_IS_OUT_OF_REACH ? pd_segments_set_aside(dir->path) : NULL;
}

static pd_status *recover_wal(const pd_state_owner *owner, const pd_state_dir *dir, pd_notes *notes,
                              const pd_manifest *snapshot, bool has_fallen_back, pd_recovered_wal *out_wal) {
  pd_wal_tail tail;
  pd_status *status = pd_wal_tail_open(&tail, dir->path, snapshot, UINT64_MAX);
  if (!status && !has_fallen_back) status = pd_wal_tail_check_reach(&tail, dir->path);
  if (!status) status = replay_tail(owner, notes, &tail);
  pd_wal_tail_close(&tail);
  PD_TRY(explain_wal_error(dir, status));
  bool follows = tail.fit == PD_WAL_FOLLOWS && tail.first.version;
  *out_wal = (pd_recovered_wal){.end = tail.end,
                                .origin = tail.origin,
                                .kept_from = follows ? tail.first.previous_end : tail.start,
                                .has_replayed = tail.end > tail.start,
                                .has_fallen_back = has_fallen_back};
  if (has_fallen_back) {
    pd_log(PD_LOG_ERROR, "fell back to snapshot %" PRIu64 ": %s", snapshot->number,
           follows ? "the updates after it have come from the write-ahead log, as far as that covers them"
                   : "the updates after it are lost");
  }
  return clear_unused_wal(dir, tail.fit);
}

pd_status *pd_recover(const pd_state_owner *owner, pd_state_dir *dir, pd_notes *notes, pd_saved *out_saved,
                      pd_recovered_wal *out_wal) {
  *out_saved = (pd_saved){0};
  size_t good_count;
  PD_TRY(load_newest_good(owner, dir, out_saved, &good_count));
  bool has_fallen_back = out_saved->manifest && good_count < dir->count;
  PD_TRY(recover_wal(owner, dir, notes, out_saved->manifest, has_fallen_back, out_wal));
  pd_state_dir_repair(dir, good_count);
  return NULL;
}
