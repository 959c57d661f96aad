#include "server/store/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "server/store/files/confined.h"
#include "server/store/files/file_root.h"

#define FREED_AT_ONCE ((off_t)(16 * PD_MIB))

static pd_code code_of(int error) {
  switch (error) {
    case ENOENT: return PD_NOT_FOUND;
    case EEXIST: return PD_ALREADY_EXISTS;
    case EACCES:
    case EPERM:
    case EROFS: return PD_PERMISSION_DENIED;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM: return PD_RESOURCE_EXHAUSTED;
    case EISDIR:
    case ENOTDIR:
    case ENOTEMPTY: return PD_FAILED_PRECONDITION;
    case EINVAL:
    case ENAMETOOLONG: return PD_INVALID_ARGUMENT;
    case EXDEV: return PD_UNIMPLEMENTED;
    default: return PD_UNKNOWN;
  }
}

pd_status *pd_file_error(const char *action, const char *path) {
  int error = errno;
  if (error == ELOOP && pd_file_root_guards(path)) return pd_file_root_refusal(path);
  char reason[128];
  return pd_error(code_of(error), "cannot %s %s: %s", action, path, strerror_r(error, reason, sizeof reason));
}

pd_status *pd_file_open(const char *path, int *out_descriptor, uint64_t *out_size) {
  int descriptor = pd_file_root_open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
  if (descriptor < 0) return pd_file_error("open", path);
  struct stat facts;
  if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) {
    close(descriptor);
    return pd_error(PD_FAILED_PRECONDITION, "cannot open %s: it is not a regular file", path);
  }
  *out_descriptor = descriptor;
  *out_size = (uint64_t)facts.st_size;
  return NULL;
}

pd_status *pd_file_read(int descriptor, const char *path, uint64_t offset, void *out_bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = pread(descriptor, (char *)out_bytes + done, size - done, (off_t)(offset + done));
    if (count == 0) return pd_error(PD_OUT_OF_RANGE, "%s was cut short while it was being read", path);
    if (count < 0 && errno != EINTR) return pd_file_error("read", path);
    if (count > 0) done += (size_t)count;
  }
  return NULL;
}

// The kernel grants a lease only to the file's sole user. Should somebody open it during the lease, the
// signal that tells us is one that is ignored.
static bool is_open_only_here(int descriptor) {
  return fcntl(descriptor, F_SETSIG, SIGURG) == 0 && fcntl(descriptor, F_SETLEASE, F_WRLCK) == 0 &&
         fcntl(descriptor, F_SETLEASE, F_UNLCK) == 0;
}

static void shrink_if_unused(int descriptor) {
  struct stat facts;
  if (fstat(descriptor, &facts) != 0 || facts.st_nlink || !is_open_only_here(descriptor)) return;
  for (off_t size = facts.st_size - FREED_AT_ONCE; size > 0; size -= FREED_AT_ONCE) {
    if (ftruncate(descriptor, size) != 0) return;
  }
}

// The name goes first, so that nobody finds a file that has been cut short, not even after a crash.
int pd_file_unlink_gradually(const char *path) {
  int descriptor = open(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
  int result = unlink(path), error = errno;
  if (descriptor >= 0) {
    if (result == 0) shrink_if_unused(descriptor);
    close(descriptor);
  }
  errno = error;
  return result;
}

bool pd_file_is_same(const char *a, const char *b) {
  struct stat first, second;
  return pd_confined_stat(a, &first) == 0 && pd_confined_stat(b, &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

char *pd_directory_of(const char *path) {
  const char *slash = strrchr(path, '/');
  return pd_strdup(slash ? (pd_bytes){path, PD_MAX((size_t)(slash - path), 1)} : pd_bytes_of("."));
}
