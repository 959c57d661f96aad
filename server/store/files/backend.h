// What the disk and a bucket each provide for storage.h and file_set.h, whose comments are the contract.
//
// A backend's reader, set and new file each embed the common struct. storage.c and file_set.c fill that in.
#pragma once

#include "server/store/files/file_set.h"
#include "server/store/files/storage.h"

typedef struct pd_storage_methods {
  // `path` outlives the reader. Of the common fields, it sets the size.
  pd_status *(*open)(const char *path, pd_cancel *cancel, pd_file_reader **out_reader);
  // The range is not empty, and is within the reader's size.
  pd_status *(*read)(pd_file_reader *reader, uint64_t offset, char *out_bytes, size_t size);
  void (*close)(pd_file_reader *reader);
  pd_status *(*list)(const char *folder, pd_cancel *cancel, pd_folder_visitor *visit, void *context);
  pd_status *(*remove)(const char *path, pd_cancel *cancel);
  pd_status *(*remove_folder)(const char *folder, pd_cancel *cancel);
} pd_storage_methods;

typedef struct pd_file_set_methods {
  pd_status *(*new_set)(const char *path, pd_file_set **out_set);
  void (*free_set)(pd_file_set *set);
  pd_status *(*create)(pd_file_set *set, const char *path, pd_new_file **out_file);
  pd_status *(*append)(pd_new_file *file, pd_bytes bytes);
  pd_status *(*move)(pd_file_set *set, const char *from, const char *to);
  pd_status *(*commit)(pd_file_set *set);
} pd_file_set_methods;

struct pd_file_set {
  const pd_file_set_methods *methods;
  pd_cancel *cancel;  // the one that is watched, or NULL; during the commit, the commit's
};

struct pd_new_file {
  pd_file_set *set;
};

// For a reader of pd_disk_storage, which keeps owning it.
int pd_disk_descriptor_of(pd_file_reader *reader);

extern const pd_storage_methods pd_disk_storage, pd_bucket_storage;
extern const pd_file_set_methods pd_disk_set_methods, pd_bucket_set_methods;
