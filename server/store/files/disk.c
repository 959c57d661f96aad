// storage.h for files on the disk.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "server/store/files/backend.h"
#include "server/store/files/confined.h"
#include "server/store/files/file_root.h"

typedef struct disk_reader {
  pd_file_reader common;
  int descriptor;
} disk_reader;

int pd_disk_descriptor_of(pd_file_reader *reader) {
  return PD_CONTAINER_OF(reader, disk_reader, common)->descriptor;
}

static pd_status *open_file(const char *path, PD_UNUSED pd_cancel *cancel, pd_file_reader **out_reader) {
  disk_reader *reader = pd_calloc(1, sizeof *reader);
  if (!reader) return pd_out_of_memory();
  pd_status *status = pd_file_open(path, &reader->descriptor, &reader->common.size);
  if (status) {
    pd_free(reader);
    return status;
  }
  *out_reader = &reader->common;
  return NULL;
}

static pd_status *read_file(pd_file_reader *reader, uint64_t offset, char *out_bytes, size_t size) {
  return pd_file_read(pd_disk_descriptor_of(reader), reader->path, offset, out_bytes, size);
}

static void close_file(pd_file_reader *reader) {
  close(pd_disk_descriptor_of(reader));
  pd_free(PD_CONTAINER_OF(reader, disk_reader, common));
}

// Leaves errno as it was.
static bool is_link(const char *path) {
  int error = errno;
  struct stat facts;
  bool found = pd_confined_lstat(path, &facts) == 0 && S_ISLNK(facts.st_mode);
  errno = error;
  return found;
}

// It passes over what has been removed meanwhile, links that it cannot or may not follow, and devices.
static pd_status *visit_name(const char *folder, const char *name, pd_folder_visitor *visit, void *context) {
  if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0) return NULL;
  char *path = pd_format("%s/%s", folder, name);
  if (!path) return pd_out_of_memory();
  struct stat facts;
  pd_status *status = NULL;
  if (pd_confined_stat(path, &facts) != 0) {
    bool is_blocked_link = (errno == ENOTDIR || errno == EACCES) && is_link(path);
    if (errno != ENOENT && errno != ELOOP && !is_blocked_link) status = pd_file_error("look at", path);
  } else if (S_ISDIR(facts.st_mode)) {
    status = visit(context, &(pd_folder_entry){.name = name, .is_folder = true});
  } else if (S_ISREG(facts.st_mode)) {
    status = visit(context, &(pd_folder_entry){.name = name, .size = (uint64_t)facts.st_size});
  }
  pd_free(path);
  return status;
}

static pd_status *visit_names(DIR *listing, const char *folder, pd_cancel *cancel, pd_folder_visitor *visit,
                              void *context) {
  for (;;) {
    PD_TRY(pd_status_retain(pd_cancel_reason(cancel)));
    errno = 0;
    const struct dirent *entry = readdir(listing);
    if (!entry) return errno ? pd_file_error("list", folder) : NULL;
    PD_TRY(visit_name(folder, entry->d_name, visit, context));
  }
}

static pd_status *list_folder(const char *folder, pd_cancel *cancel, pd_folder_visitor *visit,
                              void *context) {
  int descriptor = pd_file_root_open(folder, O_RDONLY | O_DIRECTORY);
  if (descriptor < 0) return errno == ENOENT ? NULL : pd_file_error("list", folder);
  DIR *listing = fdopendir(descriptor);
  if (!listing) {
    pd_status *status = pd_file_error("list", folder);
    close(descriptor);
    return status;
  }
  pd_status *status = visit_names(listing, folder, cancel, visit, context);
  closedir(listing);
  return status;
}

static pd_status *remove_file(const char *path, PD_UNUSED pd_cancel *cancel) {
  return pd_confined_unlink(path) == 0 || errno == ENOENT ? NULL : pd_file_error("remove", path);
}

static pd_status *remove_folder(const char *folder, PD_UNUSED pd_cancel *cancel) {
  return pd_confined_rmdir(folder) == 0 || errno == ENOENT ? NULL : pd_file_error("remove", folder);
}

const pd_storage_methods pd_disk_storage = {.open = open_file,
                                            .read = read_file,
                                            .close = close_file,
                                            .list = list_folder,
                                            .remove = remove_file,
                                            .remove_folder = remove_folder};
