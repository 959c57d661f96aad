#include "server/store/files/storage.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/text.h"
#include "server/store/files/backend.h"
#include "server/store/files/file_root.h"
#include "server/store/files/private_files.h"
#include "server/store/files/s3/path.h"

bool pd_is_bucket_path(const char *path) {
  return strncmp(path, PD_S3_SCHEME, strlen(PD_S3_SCHEME)) == 0;
}

static const pd_storage_methods *storage_of(const char *path) {
  return pd_is_bucket_path(path) ? &pd_bucket_storage : &pd_disk_storage;
}

static pd_status *confine_to_disk(const char *path, char **out_path) {
  const char *separator = strstr(path, "://");
  if (!separator || strchr(path, '/') != separator + 1) return pd_file_root_confine(path, out_path);
  return pd_error(PD_UNIMPLEMENTED,
                  "cannot use %s: paramd reads and writes local files and s3:// paths only. Use the "
                  "storage's S3 interface, or mount it on every task, for example with gcsfuse or NFS",
                  path);
}

pd_status *pd_confine_path(pd_bytes given, char **out_path) {
  bool is_file_url = pd_text_skip(&given, "file://");
  PD_REQUIRE(given.size, "the path is empty");
  PD_REQUIRE(!memchr(given.data, '\0', given.size), "the path '%.*s' contains a NUL", PD_BYTES_ARGS(given));
  char *path = pd_strdup(given);
  if (!path) return pd_out_of_memory();
  bool is_in_bucket = !is_file_url && pd_is_bucket_path(path);
  pd_status *status = is_in_bucket ? pd_s3_check_object(path) : confine_to_disk(path, out_path);
  if (is_in_bucket && !status) {
    *out_path = path;
  } else {
    pd_free(path);
  }
  return status;
}

pd_status *pd_file_reader_open(const char *path, pd_cancel *cancel, pd_file_reader **out_reader) {
  const pd_storage_methods *storage = storage_of(path);
  char *copy = pd_strdup(pd_bytes_of(path));
  if (!copy) return pd_out_of_memory();
  pd_file_reader *reader;
  pd_status *status = storage->open(copy, cancel, &reader);
  if (status) {
    pd_free(copy);
    return status;
  }
  *reader = (pd_file_reader){storage, copy, reader->size, cancel};
  *out_reader = reader;
  return NULL;
}

pd_status *pd_file_reader_open_for_client(const char *path, pd_cancel *cancel, pd_file_reader **out_reader) {
  pd_file_reader *reader = NULL;
  PD_TRY(pd_file_reader_open(path, cancel, &reader));
  pd_status *status =
      pd_is_bucket_path(path) ? NULL : pd_check_descriptor_not_private(pd_disk_descriptor_of(reader), path);
  if (status) {
    pd_file_reader_close(reader);
  } else {
    *out_reader = reader;
  }
  return status;
}

void pd_file_reader_close(pd_file_reader *reader) {
  if (!reader) return;
  char *path = reader->path;
  reader->storage->close(reader);
  pd_free(path);
}

pd_status *pd_file_reader_read(pd_file_reader *reader, uint64_t offset, void *out_bytes, size_t size) {
  PD_TRY(pd_status_retain(pd_cancel_reason(reader->cancel)));
  if (offset > reader->size || size > reader->size - offset) {
    return pd_error(PD_OUT_OF_RANGE, "cannot read %zu bytes at %" PRIu64 " in %s, which has %" PRIu64, size,
                    offset, reader->path, reader->size);
  }
  return size ? reader->storage->read(reader, offset, out_bytes, size) : NULL;
}

pd_status *pd_storage_list(const char *folder, pd_cancel *cancel, pd_folder_visitor *visit, void *context) {
  return storage_of(folder)->list(folder, cancel, visit, context);
}

pd_status *pd_storage_remove(const char *path, pd_cancel *cancel) {
  return storage_of(path)->remove(path, cancel);
}

pd_status *pd_storage_remove_folder(const char *folder, pd_cancel *cancel) {
  return storage_of(folder)->remove_folder(folder, cancel);
}

bool pd_storage_is_same(const char *a, const char *b) {
  return pd_is_bucket_path(a) || pd_is_bucket_path(b) ? strcmp(a, b) == 0 : pd_file_is_same(a, b);
}
