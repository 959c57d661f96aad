// Reads, lists and removes files, on the disk or in a bucket. file_set.h writes and moves them.
//
// A path that begins with "s3://" names an object in a bucket, and any other a file on the disk. Calls wait
// for the disk or the network, and every error names the path. `cancel` interrupts a wait for the network.
// A bucket can also give DEADLINE_EXCEEDED if it stays silent, and UNKNOWN if it keeps failing.
#pragma once

#include "common/base/cancel.h"

bool pd_is_bucket_path(const char *path);

// The path to use for one that a client named, to be freed with pd_free. "file://" is dropped. Use it only
// through this header and file_set.h, which keep it inside --file-root whatever happens to the disk.
// Errors: PERMISSION_DENIED unless --file-root or --s3-root allows it; UNIMPLEMENTED for another scheme;
// INVALID_ARGUMENT for an empty path or one with a NUL. It may wait for the disk, and never for the network.
PD_MUST_USE pd_status *pd_confine_path(pd_bytes given, char **out_path);

// ---- Reading ----

// Callers may read the fields.
typedef struct pd_file_reader {
  const struct pd_storage_methods *storage;
  char *path;
  uint64_t size;  // when it was opened
  pd_cancel *cancel;
} pd_file_reader;

// `cancel` outlives the reader. Errors: NOT_FOUND; FAILED_PRECONDITION for a folder, a pipe or a device.
PD_MUST_USE pd_status *pd_file_reader_open(const char *path, pd_cancel *cancel, pd_file_reader **out_reader);

// For a file whose bytes a client will get. Also PERMISSION_DENIED for one of private_files.h.
PD_MUST_USE pd_status *pd_file_reader_open_for_client(const char *path, pd_cancel *cancel,
                                                      pd_file_reader **out_reader);

void pd_file_reader_close(pd_file_reader *reader);  // accepts NULL

// Reads exactly `size` bytes. Several threads may read a file on the disk at once. An object is for one
// thread at a time: its reader splits a large read over several connections, and reads ahead of small ones.
// Errors: OUT_OF_RANGE past the end; FAILED_PRECONDITION if an object was replaced since it was opened.
PD_MUST_USE pd_status *pd_file_reader_read(pd_file_reader *reader, uint64_t offset, void *out_bytes,
                                           size_t size);

// ---- Folders ----

typedef struct pd_folder_entry {
  const char *name;  // within the folder
  bool is_folder;
  uint64_t size;  // of a file
} pd_folder_entry;

// The entry is valid during the call. An error ends the listing, which returns it.
typedef pd_status *pd_folder_visitor(void *context, const pd_folder_entry *entry);

// Visits what is directly in the folder, in no set order. A folder that does not exist is empty.
PD_MUST_USE pd_status *pd_storage_list(const char *folder, pd_cancel *cancel, pd_folder_visitor *visit,
                                       void *context);

// Succeeds if the file is already gone.
PD_MUST_USE pd_status *pd_storage_remove(const char *path, pd_cancel *cancel);

// Succeeds if the folder is already gone. FAILED_PRECONDITION if there is anything in it.
PD_MUST_USE pd_status *pd_storage_remove_folder(const char *folder, pd_cancel *cancel);

// Whether two paths of existing files name the same one.
bool pd_storage_is_same(const char *a, const char *b);
