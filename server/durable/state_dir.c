#include "server/durable/state_dir.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "server/durable/manifest.h"
#include "server/durable/wal/segments.h"
#include "server/store/files/file_root.h"

#define FOLDER_PREFIX "snapshot-"
#define FOLDER_FORMAT FOLDER_PREFIX "%08" PRIu64
#define POINTER_NAME "checkpoint"
#define POINTER_START "model_checkpoint_path: \""
// Leaves room for the names of the files in a snapshot.
enum { MAX_PATH_SIZE = PATH_MAX - 256 };

static const char *path_in(const pd_state_dir *dir, const char *name, pd_folder_path *buffer) {
  snprintf(buffer->text, sizeof buffer->text, "%s/%s", dir->path, name);
  return buffer->text;
}
#define PATH_IN(dir, name) path_in(dir, name, &(pd_folder_path){{0}})

const char *pd_state_dir_folder(const pd_state_dir *dir, uint64_t number, const char *suffix,
                                pd_folder_path *buffer) {
  snprintf(buffer->text, sizeof buffer->text, "%s/" FOLDER_FORMAT "%s", dir->path, number, suffix);
  return buffer->text;
}

// Only a name that paramd would have written counts: other files are somebody else's.
static bool is_folder_name(const char *name, const char *suffix, uint64_t *out_number) {
  pd_bytes rest = pd_bytes_of(name);
  if (!pd_text_skip(&rest, FOLDER_PREFIX) ||
      !pd_text_to_number(pd_text_take(&rest, '.'), INT64_MAX, out_number))
    return false;
  char expected[64];
  snprintf(expected, sizeof expected, FOLDER_FORMAT "%s", *out_number, suffix);
  return strcmp(name, expected) == 0;
}

typedef pd_status *visit_fn(void *context, const char *folder, const char *name);

static pd_status *visit_names(const char *folder, visit_fn *visit, void *context) {
  DIR *listing = opendir(folder);
  if (!listing) return pd_file_error("list", folder);
  pd_status *status = NULL;
  while (!status) {
    errno = 0;  // readdir gives NULL both at the end and after an error
    const struct dirent *entry = readdir(listing);
    if (!entry) break;
    if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
      status = visit(context, folder, entry->d_name);
  }
  if (!status && errno) status = pd_file_error("list", folder);
  closedir(listing);
  return status;
}

// ---- Opening ----

// An empty set of files is an easy way to make a directory and its parents, and to sync their names.
static pd_status *make_directory(const char *path) {
  char *resolved = pd_file_root_resolve(path);
  char *inside = resolved ? pd_format("%s/" POINTER_NAME, resolved) : NULL;
  pd_free(resolved);
  pd_file_set *no_files = NULL;
  pd_cancel never;
  pd_cancel_init(&never);
  pd_status *status = inside ? pd_file_set_new(inside, &no_files) : pd_out_of_memory();
  if (!status) status = pd_file_set_commit(no_files, &never);
  pd_cancel_destroy(&never);
  pd_file_set_free(no_files);
  pd_free(inside);
  return status;
}

// Looks at the `checkpoint` file of a directory that has no snapshot. If paramd wrote it, there has been one.
// If somebody else did, the directory is refused, since paramd would overwrite the file.
static pd_status *inspect_pointer(pd_state_dir *dir) {
  const char *path = PATH_IN(dir, POINTER_NAME);
  if (dir->has_been_used || access(path, F_OK) != 0) return NULL;
  char *text;
  size_t size;
  PD_TRY(pd_read_file(path, PD_MIB, &text, &size));
  dir->has_been_used = pd_text_skip(&(pd_bytes){text, size}, POINTER_START FOLDER_PREFIX);
  pd_free(text);
  if (dir->has_been_used) return NULL;
  return pd_error(PD_FAILED_PRECONDITION,
                  "%s was not written by paramd: snapshots need a directory of their own, apart from "
                  "TensorFlow's checkpoints",
                  path);
}

// A lock on a file, since one on a directory would not reach an NFS server.
static pd_status *take_lock(pd_state_dir *dir, pd_state_dir_use use) {
  const char *path = PATH_IN(dir, "lock");
  bool owns = use == PD_STATE_DIR_OWN;
  int access_flags = owns ? O_RDWR | O_CREAT : O_RDONLY;
  dir->lock = open(path, access_flags | O_CLOEXEC | O_NONBLOCK, 0666);
  if (dir->lock < 0 && !owns && errno == ENOENT) return NULL;  // no daemon is using the directory
  if (dir->lock < 0) return pd_file_error("open", path);
  if (flock(dir->lock, (owns ? LOCK_EX : LOCK_SH) | LOCK_NB) == 0) return NULL;
  if (errno != EWOULDBLOCK) return pd_file_error("lock", path);
  return pd_error(PD_FAILED_PRECONDITION, "%s is in use by another paramd", dir->path);
}

static pd_status *note_snapshot(void *context, PD_UNUSED const char *folder, const char *name) {
  pd_state_dir *dir = context;
  uint64_t number;
  bool is_complete = is_folder_name(name, "", &number);
  if (!is_complete && !is_folder_name(name, ".damaged", &number)) return NULL;
  dir->has_been_used = true;
  dir->next_number = PD_MAX(dir->next_number, number + 1);
  if (!is_complete) return NULL;
  if (!pd_reserve(&dir->numbers, &dir->capacity, dir->count + 1, sizeof number)) return pd_out_of_memory();
  dir->numbers[dir->count++] = number;
  return NULL;
}

static int compare_numbers(const void *left, const void *right) {
  uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
  return (a > b) - (a < b);
}

pd_status *pd_state_dir_open(const char *path, pd_state_dir_use use, pd_state_dir *out_dir) {
  *out_dir = (pd_state_dir){.lock = -1, .next_number = 1};
  if (use == PD_STATE_DIR_OWN) PD_TRY(make_directory(path));
  char absolute[PATH_MAX];
  if (!realpath(path, absolute)) return pd_file_error("open", path);
  PD_REQUIRE(strlen(absolute) <= MAX_PATH_SIZE, "the path of the state directory is too long: %s", path);
  out_dir->path = pd_strdup(pd_bytes_of(absolute));
  if (!out_dir->path) return pd_out_of_memory();
  PD_TRY(take_lock(out_dir, use));
  PD_TRY(visit_names(out_dir->path, note_snapshot, out_dir));
  if (out_dir->count) qsort(out_dir->numbers, out_dir->count, sizeof *out_dir->numbers, compare_numbers);
  return use == PD_STATE_DIR_OWN ? inspect_pointer(out_dir) : NULL;
}

void pd_state_dir_close(pd_state_dir *dir) {
  if (dir->path && dir->lock >= 0) close(dir->lock);
  pd_free(dir->path);
  pd_free(dir->numbers);
  *dir = (pd_state_dir){0};
}

bool pd_state_dir_has_state(const char *path) {
  pd_state_dir dir = {0};
  pd_status_release(visit_names(path, note_snapshot, &dir));
  pd_free(dir.numbers);
  pd_segment_list segments;
  pd_status_release(pd_segments_list(path, &segments));
  pd_free(segments.first_blocks);
  return dir.has_been_used || segments.count;
}

// ---- Removing ----

// Consumes `status`, and returns whether it was a success.
static bool succeeds_or_warns(pd_status *status) {
  if (!status) return true;
  pd_log(PD_LOG_WARNING, "%s", pd_status_message(status));
  pd_status_release(status);
  return false;
}

static pd_status *remove_file(PD_UNUSED void *context, const char *folder, const char *name) {
  pd_folder_path path;
  snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
  return pd_file_unlink_gradually(path.text) == 0 ? NULL : pd_file_error("remove", path.text);
}

// Of a symbolic link, only the link goes.
static pd_status *remove_folder(const char *path) {
  if (unlink(path) == 0 || errno == ENOENT) return NULL;
  PD_TRY(visit_names(path, remove_file, NULL));
  return rmdir(path) == 0 ? NULL : pd_file_error("remove", path);
}

static pd_status *move(const char *from, const char *to) {
  return rename(from, to) == 0 ? NULL : pd_file_error("rename", from);
}

// It first loses its name, so that no crash leaves half a snapshot that looks whole.
static pd_status *remove_snapshot(const pd_state_dir *dir, uint64_t number) {
  const char *partial = PD_PARTIAL_FOLDER(dir, number);
  PD_TRY(remove_folder(partial));
  if (rename(PD_FOLDER(dir, number), partial) != 0)
    return errno == ENOENT ? NULL : pd_file_error("remove", PD_FOLDER(dir, number));
  return remove_folder(partial);
}

void pd_state_dir_prune(pd_state_dir *dir, size_t keep, uint64_t base) {
  size_t left = 0;
  for (size_t i = 0; i < dir->count; i++) {
    bool is_recent = i + keep >= dir->count;
    bool is_last_before_base = !is_recent && dir->numbers[i] < base && dir->numbers[i + 1] >= base;
    bool stays = is_recent || (keep > 1 && is_last_before_base);
    if (stays || !succeeds_or_warns(remove_snapshot(dir, dir->numbers[i])))
      dir->numbers[left++] = dir->numbers[i];
  }
  dir->count = left;
}

void pd_state_dir_remove(pd_state_dir *dir) {
  if (dir->path && dir->lock >= 0) {
    for (size_t i = 0; i < dir->count; i++) succeeds_or_warns(remove_snapshot(dir, dir->numbers[i]));
    succeeds_or_warns(remove_folder(dir->path));
  }
  pd_state_dir_close(dir);
}

// ---- Adding ----

// Makes the new `checkpoint` file, which takes its name when the set is committed.
static pd_status *draft_pointer(const pd_state_dir *dir, uint64_t number, pd_file_set **out_files) {
  const char *path = PATH_IN(dir, POINTER_NAME);
  char text[128];
  snprintf(text, sizeof text, POINTER_START FOLDER_FORMAT "/" PD_CHECKPOINT_NAME "\"\n", number);
  pd_new_file *file;
  PD_TRY(pd_file_set_new(path, out_files));
  PD_TRY(pd_file_set_create(*out_files, path, &file));
  return pd_new_file_append(file, pd_bytes_of(text));
}

pd_status *pd_state_dir_begin(pd_state_dir *dir) {
  const char *partial = PD_PARTIAL_FOLDER(dir, dir->next_number);
  PD_TRY(remove_folder(partial));
  return mkdir(partial, 0777) == 0 ? NULL : pd_file_error("make the directory", partial);
}

pd_status *pd_state_dir_publish(pd_state_dir *dir, pd_cancel *cancel) {
  uint64_t number = dir->next_number;
  if (!pd_reserve(&dir->numbers, &dir->capacity, dir->count + 1, sizeof number)) return pd_out_of_memory();
  pd_file_set *pointer = NULL;
  pd_status *status = draft_pointer(dir, number, &pointer);
  if (!status) status = move(PD_PARTIAL_FOLDER(dir, number), PD_FOLDER(dir, number));
  if (!status) {
    dir->next_number++;
    // This also syncs the folder's new name.
    status = pd_file_set_commit(pointer, cancel);
    // After an error the folder is removed. If even that fails it stays listed, to be pruned later.
    bool is_removed = status && succeeds_or_warns(remove_snapshot(dir, number));
    if (!is_removed) dir->numbers[dir->count++] = number;
  }
  pd_file_set_free(pointer);
  return status;
}

void pd_state_dir_abandon(pd_state_dir *dir) {
  succeeds_or_warns(remove_folder(PD_PARTIAL_FOLDER(dir, dir->next_number)));
}

// ---- Repairing ----

static pd_status *remove_leftover(void *context, const char *folder, const char *name) {
  uint64_t number;
  pd_bytes rest = pd_bytes_of(name);
  if (is_folder_name(name, ".partial", &number)) {
    succeeds_or_warns(remove_folder(PD_PARTIAL_FOLDER(context, number)));
  } else if (pd_text_skip(&rest, POINTER_NAME ".new-") || pd_text_skip(&rest, POINTER_NAME ".old-")) {
    succeeds_or_warns(remove_file(NULL, folder, name));
  }
  return NULL;
}

static pd_status *point_at(const pd_state_dir *dir, uint64_t number) {
  pd_cancel never;
  pd_cancel_init(&never);
  pd_file_set *pointer = NULL;
  pd_status *status = draft_pointer(dir, number, &pointer);
  if (!status) status = pd_file_set_commit(pointer, &never);
  pd_file_set_free(pointer);
  pd_cancel_destroy(&never);
  return status;
}

void pd_state_dir_repair(pd_state_dir *dir, size_t good_count) {
  while (dir->count > good_count) {
    dir->count--;
    uint64_t number = dir->numbers[dir->count];
    const char *damaged = pd_state_dir_folder(dir, number, ".damaged", &(pd_folder_path){{0}});
    if (succeeds_or_warns(move(PD_FOLDER(dir, number), damaged)))
      pd_log(PD_LOG_WARNING, "snapshot %" PRIu64 " is kept as %s, until somebody removes it", number,
             damaged);
  }
  succeeds_or_warns(visit_names(dir->path, remove_leftover, dir));
  if (dir->count) succeeds_or_warns(point_at(dir, dir->numbers[dir->count - 1]));
}
