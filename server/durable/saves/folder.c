#include "server/durable/saves/folder.h"

#include <fnmatch.h>
#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/embedding/keys.h"
#include "common/embedding/wire.h"
#include "common/tensor/tensor.h"
#include "server/store/embedding/change.h"
#include "server/store/embedding/history.h"
#include "server/store/files/file_set.h"
#include "server/store/files/storage.h"

#define MAX_MANIFEST_BYTES (64 * PD_MIB)
enum { MAX_LISTED_NAMES = 1 << 20 };

// It also matches the name that a part has on the disk while it is written.
#define HEX4 "[0-9a-f][0-9a-f][0-9a-f][0-9a-f]"
#define PART_PATTERN "part-" HEX4 HEX4 HEX4 HEX4 "-[0-9][0-9][0-9][0-9].data*"

// ---- Paths ----

pd_status *pd_save_path(const char *location, const char *folder, const char *file, char **out_path) {
  PD_REQUIRE(location[0], "the location is empty");
  pd_save_location parts = pd_save_location_of(location);
  pd_bytes name = folder[0] ? pd_bytes_of(folder) : parts.name;
  char *path = pd_format("%.*s%.*s/%s", PD_BYTES_ARGS(parts.parent), PD_BYTES_ARGS(name), file);
  pd_status *status = path ? pd_confine_path(pd_bytes_of(path), out_path) : pd_out_of_memory();
  pd_free(path);
  return status;
}

char *pd_save_part_name(pd_arena *arena, uint64_t id, uint32_t daemon) {
  return pd_arena_format(arena, "part-%016" PRIx64 "-%04" PRIu32 ".data", id, daemon);
}

static pd_status *open_file(const char *location, const char *folder, const char *file, pd_cancel *cancel,
                            pd_file_reader **out_reader) {
  char *path;
  PD_TRY(pd_save_path(location, folder, file, &path));
  pd_status *status = pd_file_reader_open(path, cancel, out_reader);
  pd_free(path);
  return status;
}

// ---- Checking a manifest ----

static pd_status *malformed(const char *what, ProtobufCBinaryData name) {
  return pd_error(PD_DATA_LOSS, "the manifest is malformed in the %s '%.*s'", what,
                  PD_BYTES_ARGS(pd_bytes_of_field(name)));
}

static bool is_sound_extent(const pd_stored_extent *extent) {
  return extent && pd_is_plain_file_name(pd_bytes_of(extent->file)) &&
         (!extent->folder[0] || pd_is_plain_file_name(pd_bytes_of(extent->folder))) &&
         extent->size <= INT64_MAX && extent->offset <= INT64_MAX - extent->size;
}

static bool is_count(int64_t count) {
  return count >= 0 && count <= PD_MAX_EMBEDDING_STEP;
}

static bool is_sound_shard(const pd_stored_shard *shard, const pd_stored_shard *first) {
  bool is_sound = shard->settings && shard->n_scans && shard->era < PD_LAST_ERA && is_count(shard->pushes) &&
                  is_count(shard->step) && is_count(shard->rows) && is_count(shard->candidates) &&
                  shard->settings->dim == first->settings->dim &&
                  strcmp(shard->settings->dtype, first->settings->dtype) == 0 &&
                  strcmp(shard->settings->optimizer, first->settings->optimizer) == 0;
  for (size_t i = 0; i < shard->n_scans; i++) is_sound &= is_sound_extent(shard->scans[i]->blocks);
  return is_sound;
}

pd_status *pd_check_stored_table(const pd_stored_table *table) {
  bool is_sound = table->id && table->name.len >= 1 && table->name.len <= PD_MAX_TABLE_NAME &&
                  table->n_shards >= 1 && table->n_shards <= PD_MAX_SHARDS;
  for (size_t i = 0; i < table->n_shards && is_sound; i++)
    is_sound = is_sound_shard(table->shards[i], table->shards[0]);
  return is_sound ? NULL : malformed("table", table->name);
}

pd_status *pd_check_stored_variable(const pd_stored_variable *variable) {
  bool is_sound = is_sound_extent(variable->value) && variable->n_shape <= PD_MAX_RANK &&
                  variable->device <= INT32_MAX &&
                  pd_dtype_in(variable->dtype, PD_ALL_DTYPES & ~PD_SET(PD_RESOURCE));
  if (!is_sound) return malformed("variable", variable->name);
  // A string's length has as many bytes as its element in memory.
  size_t bytes = 0;
  pd_status *status = pd_tensor_count_bytes((pd_dtype)variable->dtype,
                                            (pd_dims){(int)variable->n_shape, variable->shape}, &bytes);
  is_sound = !status &&
             (variable->dtype == PD_STRING ? variable->value->size >= bytes : variable->value->size == bytes);
  pd_status_release(status);
  return is_sound ? NULL : malformed("variable", variable->name);
}

pd_status *pd_check_save_manifest(const pd_save_manifest *manifest) {
  for (size_t i = 0; i < manifest->n_tables; i++) {
    const pd_stored_table *table = manifest->tables[i];
    PD_TRY(pd_check_stored_table(table));
    for (size_t shard = 0; shard < table->n_shards; shard++) {
      if (table->shards[shard]->daemon >= manifest->n_daemons) return malformed("table", table->name);
    }
  }
  for (size_t i = 0; i < manifest->n_variables; i++) {
    const pd_stored_variable *variable = manifest->variables[i];
    PD_TRY(pd_check_stored_variable(variable));
    if (variable->daemon >= manifest->n_daemons) return malformed("variable", variable->name);
  }
  return NULL;
}

static uint32_t format_of(const pd_save_manifest *manifest) {
  for (size_t i = 0; i < manifest->n_tables; i++) {
    if (manifest->tables[i]->shards[0]->settings->dtype[0]) return PD_SAVE_FORMAT;
  }
  return 1;
}

// ---- Reading it ----

static pd_status *parse_manifest(pd_file_reader *file, pd_arena *arena, pd_save_manifest **out_manifest) {
  pd_manifest_head head = {0};
  if (file->size >= sizeof head) PD_TRY(pd_file_reader_read(file, 0, &head, sizeof head));
  if (memcmp(head.magic, PD_SAVE_MAGIC, sizeof head.magic) != 0 || !head.format)
    return pd_error(PD_DATA_LOSS, "%s is damaged, or is not the manifest of a save", file->path);
  if (head.format > PD_SAVE_FORMAT) {
    return pd_error(PD_UNIMPLEMENTED,
                    "%s has format %" PRIu32 ", and this paramd reads up to %d: it needs a newer release",
                    file->path, head.format, PD_SAVE_FORMAT);
  }
  if (file->size > sizeof head + MAX_MANIFEST_BYTES)
    return pd_error(PD_DATA_LOSS, "%s is damaged: it is too long", file->path);
  size_t size = (size_t)file->size - sizeof head;
  char *bytes = pd_arena_alloc(arena, size + 1, 1);
  if (!bytes) return pd_out_of_memory();
  PD_TRY(pd_file_reader_read(file, sizeof head, bytes, size));
  if (pd_save_crc32(0, (pd_bytes){bytes, size}) != head.crc32)
    return pd_error(PD_DATA_LOSS, "%s is damaged: its checksum is wrong", file->path);
  pd_status *status = pd_message_parse(&paramd__v1__save_manifest__descriptor,
                                       pd_reader_of((pd_bytes){bytes, size}), arena, out_manifest);
  PD_TRY(pd_status_recode(status, PD_INVALID_ARGUMENT, PD_DATA_LOSS));
  return pd_check_save_manifest(*out_manifest);
}

pd_status *pd_save_read_manifest(const char *location, pd_cancel *cancel, pd_arena *arena,
                                 pd_save_manifest **out_manifest) {
  pd_file_reader *file = NULL;
  pd_status *status = open_file(location, "", PD_SAVE_MANIFEST_NAME, cancel, &file);
  if (pd_status_code(status) == PD_NOT_FOUND) return pd_status_prefix(status, "there is no complete save");
  if (!status) status = parse_manifest(file, arena, out_manifest);
  pd_file_reader_close(file);
  return status;
}

// ---- Finding its files ----

pd_status *pd_save_lacks_file(const pd_stored_extent *extent) {
  if (!extent->folder[0]) return pd_error(PD_DATA_LOSS, "the save lacks its file %s", extent->file);
  return pd_error(
      PD_DATA_LOSS,
      "the save builds on '%s' beside it, which is missing or has been replaced: that has no file %s",
      extent->folder, extent->file);
}

typedef struct found_file {
  pd_hash_entry entry;
  const pd_stored_extent *extent;  // the first that names it
  uint64_t size;
} found_file;

typedef struct file_search {
  const char *location;
  pd_cancel *cancel;
  pd_arena arena;
  pd_hash_table files;
} file_search;

static pd_status *find_file(file_search *search, const pd_stored_extent *extent, uint64_t *out_size) {
  uint64_t hash = pd_hash(pd_bytes_of(extent->file), 0);
  PD_HASH_EACH_MATCH (entry, &search->files, hash) {
    const found_file *found = PD_CONTAINER_OF(entry, found_file, entry);
    *out_size = found->size;
    if (strcmp(found->extent->file, extent->file) == 0 && strcmp(found->extent->folder, extent->folder) == 0)
      return NULL;
  }
  found_file *found = pd_arena_alloc(&search->arena, 1, sizeof *found);
  if (!found) return pd_out_of_memory();
  pd_file_reader *file = NULL;
  pd_status *status = open_file(search->location, extent->folder, extent->file, search->cancel, &file);
  if (pd_status_code(status) == PD_NOT_FOUND) {
    pd_status_release(status);
    return pd_save_lacks_file(extent);
  }
  PD_TRY(status);
  *found = (found_file){.extent = extent, .size = file->size};
  pd_file_reader_close(file);
  pd_hash_table_insert(&search->files, &found->entry, hash);
  *out_size = found->size;
  return NULL;
}

static pd_status *find_extent(void *search, pd_stored_extent *extent) {
  uint64_t size = 0;
  PD_TRY(find_file(search, extent, &size));
  if (extent->offset + extent->size <= size) return NULL;
  return pd_error(PD_DATA_LOSS, "the save's file %s is cut short at %" PRIu64 " bytes", extent->file, size);
}

pd_status *pd_save_find_files(const char *location, const pd_save_manifest *manifest, pd_cancel *cancel) {
  file_search search = {.location = location, .cancel = cancel};
  pd_status *status = pd_save_visit_extents(manifest, find_extent, &search);
  pd_hash_table_drain(&search.files);
  pd_arena_clear(&search.arena);
  return status;
}

// ---- Listing ----

typedef struct name_list {
  bool wants_folders;  // or else parts
  pd_arena *arena;
  char **names;  // freed with pd_free
  size_t count, capacity;
} name_list;

static pd_status *add_name(void *context, const pd_folder_entry *entry) {
  name_list *list = context;
  bool is_part = !entry->is_folder && fnmatch(PART_PATTERN, entry->name, 0) == 0;
  if (list->wants_folders ? !entry->is_folder : !is_part) return NULL;
  if (list->count == MAX_LISTED_NAMES)
    return pd_error(PD_RESOURCE_EXHAUSTED, "the folder has more than %d entries", MAX_LISTED_NAMES);
  char *name = pd_arena_copy(list->arena, pd_bytes_of(entry->name));
  if (!name || !pd_reserve(&list->names, &list->capacity, list->count + 1, sizeof name))
    return pd_out_of_memory();
  list->names[list->count++] = name;
  return NULL;
}

// A root is not a path that clients may name, but a file in it is. So the folder is confined through one.
static pd_status *list_names(const char *location, pd_cancel *cancel, name_list *list) {
  char *manifest;
  PD_TRY(pd_save_path(location, "", PD_SAVE_MANIFEST_NAME, &manifest));
  char *folder = pd_directory_of(manifest);
  pd_status *status = folder ? pd_storage_list(folder, cancel, add_name, list) : pd_out_of_memory();
  pd_free(folder);
  pd_free(manifest);
  return status;
}

pd_status *pd_save_list_folders(const char *location, pd_cancel *cancel, pd_arena *arena, char ***out_names,
                                size_t *out_count) {
  name_list list = {.wants_folders = true, .arena = arena};
  pd_status *status = list_names(location, cancel, &list);
  *out_names = pd_arena_pointers(arena, list.count);
  if (!status && !*out_names) status = pd_out_of_memory();
  if (!status) pd_copy(*out_names, list.names, list.count * sizeof *list.names);
  *out_count = status ? 0 : list.count;
  pd_free(list.names);
  return status;
}

// ---- Publishing ----

static pd_status *write_manifest(const char *path, uint32_t format, pd_bytes message, pd_cancel *cancel) {
  pd_manifest_head head = {.format = format, .crc32 = pd_save_crc32(0, message)};
  memcpy(head.magic, PD_SAVE_MAGIC, sizeof head.magic);
  pd_file_set *set;
  PD_TRY(pd_file_set_new(path, &set));
  pd_new_file *file;
  pd_status *status = pd_file_set_create(set, path, &file);
  if (!status) status = pd_new_file_append(file, (pd_bytes){(const char *)&head, sizeof head});
  if (!status) status = pd_new_file_append(file, message);
  if (!status) status = pd_file_set_commit(set, cancel);
  pd_file_set_free(set);
  return status;
}

// It goes by the name alone, since a link may make another folder this one.
static pd_status *spare_part(void *context, pd_stored_extent *extent) {
  name_list *unused = context;
  for (size_t i = 0; i < unused->count; i++) {
    if (strcmp(unused->names[i], extent->file) != 0) continue;
    unused->names[i] = unused->names[--unused->count];
    break;
  }
  return NULL;
}

static pd_status *spare_borrowed_part(void *unused, pd_stored_extent *extent) {
  return extent->folder[0] ? spare_part(unused, extent) : NULL;
}

// A folder that is no save, or that could not be restored anyway, needs nothing.
static pd_status *spare_parts_of_neighbour(pd_bytes parent, const char *name, pd_cancel *cancel,
                                           name_list *unused) {
  pd_arena arena = {0};
  const char *location = pd_arena_format(&arena, "%.*s%s", PD_BYTES_ARGS(parent), name);
  pd_save_manifest *manifest = NULL;
  pd_status *status =
      location ? pd_save_read_manifest(location, cancel, &arena, &manifest) : pd_out_of_memory();
  if (!status) status = pd_save_visit_extents(manifest, spare_borrowed_part, unused);
  pd_arena_clear(&arena);
  pd_code code = pd_status_code(status);
  if (code != PD_NOT_FOUND && code != PD_DATA_LOSS && code != PD_PERMISSION_DENIED) return status;
  pd_status_release(status);
  return NULL;
}

// The saves beside this one may be increments that build on the one that it replaces.
static pd_status *spare_parts_of_neighbours(const char *location, pd_cancel *cancel, name_list *unused) {
  pd_bytes parent = pd_save_location_of(location).parent;
  const char *folder = parent.size ? pd_arena_copy(unused->arena, parent) : ".";
  if (!folder) return pd_out_of_memory();
  name_list neighbours = {.wants_folders = true, .arena = unused->arena};
  pd_status *status = list_names(folder, cancel, &neighbours);
  if (pd_status_code(status) == PD_PERMISSION_DENIED) {  // The save is at a root, and so has no neighbours.
    pd_status_release(status);
    status = NULL;
  }
  for (size_t i = 0; i < neighbours.count && unused->count && !status; i++)
    status = spare_parts_of_neighbour(parent, neighbours.names[i], cancel, unused);
  pd_free(neighbours.names);
  return status;
}

static pd_status *remove_part(const char *location, const char *name, pd_cancel *cancel) {
  char *path;
  PD_TRY(pd_save_path(location, "", name, &path));
  pd_status *status = pd_storage_remove(path, cancel);
  pd_free(path);
  return status;
}

static void remove_unused_parts(const char *location, const pd_save_manifest *manifest, pd_cancel *cancel,
                                pd_arena *arena) {
  name_list unused = {.arena = arena};
  pd_status *status = list_names(location, cancel, &unused);
  if (!status) status = pd_save_visit_extents(manifest, spare_part, &unused);
  if (!status && unused.count) status = spare_parts_of_neighbours(location, cancel, &unused);
  for (size_t i = 0; i < unused.count && !status; i++)
    status = remove_part(location, unused.names[i], cancel);
  if (status)
    pd_log(PD_LOG_WARNING, "a save is complete, but older files are left: %s", pd_status_message(status));
  pd_status_release(status);
  pd_free(unused.names);
}

pd_status *pd_save_publish(const char *location, const pd_save_manifest *manifest, pd_cancel *cancel) {
  char *path;
  PD_TRY(pd_save_path(location, "", PD_SAVE_MANIFEST_NAME, &path));
  pd_arena arena = {0};
  pd_bytes message = pd_arena_pack(&arena, &manifest->base);
  pd_status *status = message.data ? NULL : pd_out_of_memory();
  if (message.size > MAX_MANIFEST_BYTES && !status)
    status = pd_invalid("the manifest would have more than %zu bytes: save fewer tables at once",
                        MAX_MANIFEST_BYTES);
  if (!status) status = write_manifest(path, format_of(manifest), message, cancel);
  if (!status) remove_unused_parts(location, manifest, cancel, &arena);
  pd_arena_clear(&arena);
  pd_free(path);
  return status;
}
