// Opening and reading files on the disk. Everything here waits for it, and every error names the file. For a
// path that may be in a bucket, use storage.h.
#pragma once

#include "common/base/status.h"

// "cannot <action> <path>: <reason>", from errno, with the code that TensorFlow gives it.
PD_NEW_ERROR pd_status *pd_file_error(const char *action, const char *path);

// FAILED_PRECONDITION unless it is a regular file: a pipe or a device could block for ever.
PD_MUST_USE pd_status *pd_file_open(const char *path, int *out_descriptor, uint64_t *out_size);

// Reads exactly `size` bytes. OUT_OF_RANGE if the file ends first.
PD_MUST_USE pd_status *pd_file_read(int descriptor, const char *path, uint64_t offset, void *out_bytes,
                                    size_t size);

// As unlink, for a file of the daemon's own that may be large. It frees the blocks a few at a time, since a
// disk that is told of them all at once may serve nobody else for a second. A file that has another name, or
// that somebody has open, stays whole.
PD_MUST_USE int pd_file_unlink_gradually(const char *path);

// Whether both exist and are one file or directory.
bool pd_file_is_same(const char *a, const char *b);

// To be freed with pd_free. NULL when memory is exhausted.
PD_MUST_USE char *pd_directory_of(const char *path);
