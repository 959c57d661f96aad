// file_set.h on the disk. New files have temporary names. The commit syncs them, renames them and syncs the
// directory.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/list.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "server/store/files/backend.h"
#include "server/store/files/confined.h"
#include "server/store/files/file_root.h"

#define WRITEBACK_STEP (4 * PD_MIB)

// For a file or directory that could not be made. TensorFlow makes directories with the mode 755 whatever the
// umask, so the usual cause is a chief that runs as another user and got there first.
static pd_status *creation_error(const char *action, const char *path) {
  bool denied = errno == EACCES;
  pd_status *status = pd_file_error(action, path);
  char *parent = denied ? pd_directory_of(path) : NULL;
  struct stat about;
  if (parent && pd_confined_stat(parent, &about) == 0 && about.st_uid != geteuid() &&
      !(about.st_mode & S_IWGRP)) {
    pd_status *explained = pd_error(
        PD_PERMISSION_DENIED,
        "%s; only user %u may write in %s, and paramd is user %u. If TensorFlow made that directory, see "
        "\"Checkpoints and users\" in paramd's deployment.md",
        pd_status_message(status), about.st_uid, parent, geteuid());
    pd_status_release(status);
    status = explained;
  }
  pd_free(parent);
  return status;
}

// A file that will be renamed from `from` to `to`: a new one, or an existing one that is moved.
typedef struct disk_file {
  pd_new_file common;
  pd_link link;
  char *from, *to;
  char *backup;    // where the file that it replaces waits during the commit
  int descriptor;  // -1 unless it is new and not yet synced
  uint64_t size;
  bool is_new, has_backup, is_in_place;
} disk_file;

typedef struct disk_set {
  pd_file_set common;
  char *directory;
  size_t first_made;  // the length of the shortest path that the set made a directory at, or 0
  pd_list files;
  bool committed;
} disk_set;

static disk_set *set_of(pd_file_set *common) {
  return PD_CONTAINER_OF(common, disk_set, common);
}

static disk_file *file_of(pd_link *link) {
  return PD_CONTAINER_OF(link, disk_file, link);
}

// Some file systems cannot sync a directory, and one that may be written to need not be readable.
static pd_status *sync_directory(const char *path) {
  int descriptor = pd_file_root_open(path, O_RDONLY | O_DIRECTORY);
  if (descriptor < 0) return errno == EACCES ? NULL : pd_file_error("open", path);
  bool synced = fsync(descriptor) == 0 || errno == EINVAL || errno == ENOTSUP || errno == ENOSYS;
  pd_status *status = synced ? NULL : pd_file_error("sync", path);
  close(descriptor);
  return status;
}

static pd_status *make_directory(disk_set *set, const char *path) {
  struct stat facts;
  if (pd_confined_stat(path, &facts) == 0) return NULL;
  if (pd_confined_mkdir(path) != 0)
    return errno == EEXIST ? NULL : creation_error("make the directory", path);
  if (!set->first_made) set->first_made = strlen(path);
  char *parent = pd_directory_of(path);
  pd_status *status = parent ? sync_directory(parent) : pd_out_of_memory();
  pd_free(parent);
  return status;
}

static pd_status *make_directories(disk_set *set) {
  for (char *slash = set->directory; (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    pd_status *status = make_directory(set, set->directory);
    *slash = '/';
    if (status) return status;
  }
  return make_directory(set, set->directory);
}

// Goes up from the deepest. A directory in which somebody else has put a file stays.
static void remove_made_directories(disk_set *set) {
  for (char *end = strchr(set->directory, '\0'); end && (size_t)(end - set->directory) >= set->first_made;
       end = strrchr(set->directory, '/')) {
    *end = '\0';
    pd_confined_rmdir(set->directory);
  }
}

static void free_set(pd_file_set *common) {
  disk_set *set = set_of(common);
  PD_LIST_EACH (link, &set->files) {
    disk_file *file = file_of(link);
    if (file->descriptor >= 0) close(file->descriptor);
    if (file->is_new && !set->committed) pd_confined_unlink(file->from);
    pd_free(file->from);
    pd_free(file->to);
    pd_free(file->backup);
    pd_free(file);
  }
  if (set->first_made && !set->committed) remove_made_directories(set);
  pd_free(set->directory);
  pd_free(set);
}

static pd_status *new_set(const char *path, pd_file_set **out_set) {
  disk_set *set = pd_calloc(1, sizeof *set);
  if (!set) return pd_out_of_memory();
  set->directory = pd_directory_of(path);
  pd_status *status = set->directory ? make_directories(set) : pd_out_of_memory();
  if (status) {
    free_set(&set->common);
    return status;
  }
  *out_set = &set->common;
  return NULL;
}

// With no `from`, chooses a temporary name. NULL when memory is exhausted.
static disk_file *add_file(disk_set *set, const char *from, const char *to) {
  disk_file *file = pd_malloc(sizeof *file);
  if (!file) return NULL;
  uint64_t id = pd_random_id();
  *file = (disk_file){.from = from ? pd_strdup(pd_bytes_of(from)) : pd_format("%s.new-%016" PRIx64, to, id),
                      .to = pd_strdup(pd_bytes_of(to)),
                      .backup = pd_format("%s.old-%016" PRIx64, to, id),
                      .descriptor = -1};
  pd_list_append(&set->files, &file->link);
  return file->from && file->to && file->backup ? file : NULL;
}

static pd_status *create(pd_file_set *set, const char *path, pd_new_file **out_file) {
  disk_file *file = add_file(set_of(set), NULL, path);
  if (!file) return pd_out_of_memory();
  file->descriptor = pd_file_root_open(file->from, O_WRONLY | O_CREAT | O_EXCL);
  if (file->descriptor < 0) return creation_error("create", path);
  file->is_new = true;
  *out_file = &file->common;
  return NULL;
}

static pd_status *move(pd_file_set *set, const char *from, const char *to) {
  return add_file(set_of(set), from, to) ? NULL : pd_out_of_memory();
}

// Starts the file's last step on its way to the disk, and waits for the one before. With more than that in
// the disk's queue, each sync of the write-ahead log would wait behind it all.
static pd_status *send_last_step(const disk_file *file) {
  const off_t step = WRITEBACK_STEP, last = (off_t)file->size - step;
  const unsigned in_full = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  // Starting is only a hint, which a system may refuse. Whatever it meets is still there for fsync to report.
  if (sync_file_range(file->descriptor, last, step, SYNC_FILE_RANGE_WRITE) != 0 || last == 0) return NULL;
  // Waiting takes the disk's error for itself, so fsync would not report it again.
  bool has_arrived = sync_file_range(file->descriptor, last - step, step, in_full) == 0;
  return has_arrived ? NULL : pd_file_error("write", file->to);
}

static pd_status *write_all(disk_file *file, pd_bytes bytes) {
  for (size_t done = 0; done < bytes.size;) {
    ssize_t count = write(file->descriptor, bytes.data + done, bytes.size - done);
    if (count < 0 && errno != EINTR) return pd_file_error("write", file->to);
    if (count > 0) done += (size_t)count;
  }
  file->size += bytes.size;
  return NULL;
}

static pd_status *append(pd_new_file *common, pd_bytes bytes) {
  disk_file *file = PD_CONTAINER_OF(common, disk_file, common);
  for (size_t done = 0, size; done < bytes.size; done += size) {
    size = PD_MIN(bytes.size - done, WRITEBACK_STEP - file->size % WRITEBACK_STEP);
    PD_TRY(write_all(file, (pd_bytes){bytes.data + done, size}));
    if (file->size % WRITEBACK_STEP == 0) PD_TRY(send_last_step(file));
  }
  return NULL;
}

static pd_status *sync_file(disk_file *file) {
  if (!file->is_new) PD_TRY(pd_file_open(file->from, &file->descriptor, &file->size));
  const char *name = file->is_new ? file->to : file->from;
  pd_status *status = fsync(file->descriptor) == 0 ? NULL : pd_file_error("write", name);
  if (close(file->descriptor) != 0 && !status) status = pd_file_error("write", name);
  file->descriptor = -1;
  return status;
}

// The old file is kept under its backup name. That is a hard link if the file system has them, so that there
// is no moment at which the real name is missing.
static pd_status *put_in_place(disk_file *file) {
  struct stat old;
  if (pd_file_is_same(file->from, file->to)) return NULL;
  if (pd_confined_lstat(file->to, &old) == 0 && !S_ISDIR(old.st_mode)) {
    file->has_backup =
        pd_confined_link(file->to, file->backup) == 0 || pd_confined_rename(file->to, file->backup) == 0;
    if (!file->has_backup) return pd_file_error("replace", file->to);
  }
  file->is_in_place = pd_confined_rename(file->from, file->to) == 0;
  return file->is_in_place ? NULL : pd_file_error("rename a file to", file->to);
}

static void put_back(disk_file *file) {
  if (file->is_in_place && pd_confined_rename(file->to, file->from) != 0 && file->is_new)
    pd_confined_unlink(file->to);
  if (!file->has_backup) return;
  if (pd_confined_rename(file->backup, file->to) == 0) {
    pd_confined_unlink(file->backup);  // renaming a link onto its own file leaves both names
  } else {
    pd_log(PD_LOG_WARNING, "could not put back %s, which is kept as %s", file->to, file->backup);
  }
}

static pd_status *commit(pd_file_set *common) {
  disk_set *set = set_of(common);
  PD_LIST_EACH (link, &set->files) {
    PD_TRY(sync_file(file_of(link)));
    PD_TRY(pd_status_retain(pd_cancel_reason(common->cancel)));
  }
  pd_status *status = NULL;
  for (pd_link *link = set->files.first; link && !status; link = link->next)
    status = put_in_place(file_of(link));
  if (!status) status = sync_directory(set->directory);
  set->committed = !status;
  for (pd_link *link = set->files.last; link; link = link->previous) {
    if (status) {
      put_back(file_of(link));
    } else if (file_of(link)->has_backup) {
      pd_confined_unlink(file_of(link)->backup);
    }
  }
  return status;
}

const pd_file_set_methods pd_disk_set_methods = {.new_set = new_set,
                                                 .free_set = free_set,
                                                 .create = create,
                                                 .append = append,
                                                 .move = move,
                                                 .commit = commit};
