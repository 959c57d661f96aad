#include "client/formats/tensor_argument.h"

#include <errno.h>
#include <strings.h>

#include "client/formats/literal.h"
#include "client/formats/npy.h"

static pd_status *read_npy_file(const char *path, pd_tensor **out_tensor) {
  FILE *stream = fopen(path, "re");
  if (!stream)
    return pd_error(errno == ENOENT ? PD_NOT_FOUND : PD_INVALID_ARGUMENT, "cannot read %s: %s", path,
                    strerror(errno));
  pd_status *status = pd_npy_read(stream, out_tensor);
  fclose(stream);
  return pd_status_prefix(status, "%s", path);
}

// The file that a value names, or NULL for a literal.
static const char *file_of(const char *value) {
  size_t size = strlen(value);
  if (value[0] == '@') return value + 1;
  return size > 4 && strcasecmp(value + size - 4, ".npy") == 0 ? value : NULL;
}

pd_status *pd_tensor_argument_load(const char *value, pd_dtype dtype, pd_tensor **out_tensor) {
  const char *path = file_of(value);
  if (!path) return pd_literal_parse(pd_bytes_of(value), dtype, out_tensor);
  PD_TRY(read_npy_file(path, out_tensor));
  return pd_npy_restore_type(dtype, out_tensor);
}
