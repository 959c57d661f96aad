#include "server/store/files/file_root.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/text.h"

#if __has_include(<linux/openat2.h>)
#include <linux/openat2.h>
#else
// The portable build has the headers of a Linux before 5.6. These are the same on every processor.
struct open_how {
  uint64_t flags, mode, resolve;
};
enum { SYS_openat2 = 437, RESOLVE_NO_SYMLINKS = 0x04, RESOLVE_BENEATH = 0x08 };
#endif

static enum { ANYWHERE, NOWHERE, BELOW_ROOT } policy;
static char root[PATH_MAX];
static const char *reason_to_refuse;

// The C library has no wrapper for openat2.
static int open_without_links(int directory, const char *path, int flags, uint64_t more_rules) {
  struct open_how how = {.flags = (uint64_t)(flags | O_CLOEXEC),
                         .mode = flags & O_CREAT ? 0666 : 0,
                         .resolve = RESOLVE_NO_SYMLINKS | more_rules};
  return (int)syscall(SYS_openat2, directory, path, &how, sizeof how);
}

// The root is opened for each use, because people remove and remake such a directory, or mount it late.
static int open_root(void) {
  return open_without_links(AT_FDCWD, root, O_PATH | O_DIRECTORY, 0);
}

static bool root_is_everything(void) {
  return strcmp(root, "/") == 0;
}

static pd_status *check_kernel(void) {
  int directory = open_root();
  PD_REQUIRE(
      directory >= 0,
      "cannot confine clients to %s: the system call openat2 failed: %s. It needs Linux 5.6, and no "
      "sandbox that blocks it, as systemd's RestrictSUIDSGID= does. --file-root / confines nothing, and "
      "works without it",
      root, strerror(errno));
  close(directory);
  return NULL;
}

pd_status *pd_file_root_set(const char *directory) {
  struct stat facts;
  PD_REQUIRE(realpath(directory, root) && stat(root, &facts) == 0, "cannot use %s: %s", directory,
             strerror(errno));
  PD_REQUIRE(S_ISDIR(facts.st_mode), "%s is not a directory", directory);
  if (!root_is_everything()) PD_TRY(check_kernel());
  policy = BELOW_ROOT;
  return NULL;
}

void pd_file_root_refuse_all(const char *reason) {
  reason_to_refuse = reason;
  policy = NOWHERE;
}

const char *pd_file_root(void) {
  return policy == BELOW_ROOT ? root : NULL;
}

// An absolute path with no link, "." or ".." in it, and no slash at its end: the top directory is empty.
typedef struct location {
  char path[PATH_MAX];
  size_t size;
} location;

static bool move_to(location *place, const char *existing) {
  char resolved[PATH_MAX];
  if (!realpath(existing, resolved)) return false;
  place->size = strcmp(resolved, "/") == 0 ? 0 : strlen(resolved);
  memcpy(place->path, resolved, place->size);
  place->path[place->size] = '\0';
  return true;
}

// Returns false if the path gets too long, or meets a link that leads nowhere.
static bool follow(location *place, pd_bytes rest) {
  while (rest.size) {
    pd_bytes component = pd_text_take(&rest, '/');
    if (!component.size || pd_bytes_is(component, ".")) continue;
    if (pd_bytes_is(component, "..")) {
      if (place->size) place->size = (size_t)(strrchr(place->path, '/') - place->path);
      place->path[place->size] = '\0';
      continue;
    }
    if (place->size + 1 + component.size >= sizeof place->path) return false;
    place->path[place->size++] = '/';
    memcpy(place->path + place->size, component.data, component.size);
    place->size += component.size;
    place->path[place->size] = '\0';
    struct stat facts;
    if (lstat(place->path, &facts) == 0 && S_ISLNK(facts.st_mode) && !move_to(place, place->path))
      return false;
  }
  return true;
}

static bool locate(pd_bytes path, location *out_location) {
  bool is_absolute = path.size && path.data[0] == '/';
  return move_to(out_location, is_absolute ? "/" : ".") && follow(out_location, path);
}

static bool starts_at_root(const char *path) {
  size_t size = root_is_everything() ? 0 : strlen(root);
  return strncmp(path, root, size) == 0 && (path[size] == '/' || !path[size]);
}

bool pd_file_root_contains(const char *path) {
  location place;
  return policy == BELOW_ROOT && locate(pd_bytes_of(path), &place) && starts_at_root(place.path);
}

// One text for every cause, so that it tells nothing about what lies outside.
pd_status *pd_file_root_refusal(const char *path) {
  return pd_error(PD_PERMISSION_DENIED,
                  "cannot use %s: it does not lead to a place inside %s, this daemon's --file-root", path,
                  root);
}

pd_status *pd_file_root_confine(const char *path, char **out_path) {
  if (policy == NOWHERE) {
    return pd_error(PD_PERMISSION_DENIED,
                    "cannot use %s: this daemon %s, and so uses no local file that a client names. Start "
                    "it with --file-root DIR to allow the files inside DIR",
                    path, reason_to_refuse);
  }
  if (policy == ANYWHERE) {
    *out_path = pd_strdup(pd_bytes_of(path));
  } else {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    location directory;
    pd_bytes before_name = {path, (size_t)(name - path)};
    if (!locate(before_name, &directory) || !starts_at_root(directory.path) || !pd_file_root_contains(path))
      return pd_file_root_refusal(path);
    *out_path = pd_format("%s/%s", directory.path, name);
  }
  return *out_path ? NULL : pd_out_of_memory();
}

bool pd_file_root_guards(const char *path) {
  return policy == BELOW_ROOT && !root_is_everything() && starts_at_root(path);
}

char *pd_file_root_resolve(const char *path) {
  location place;
  bool is_resolved = pd_file_root_guards(path) && locate(pd_bytes_of(path), &place);
  return pd_strdup(pd_bytes_of(is_resolved ? place.path : path));
}

int pd_file_root_open(const char *path, int flags) {
  if (!pd_file_root_guards(path)) return open(path, flags | O_CLOEXEC, 0666);
  location place;
  if (!locate(pd_bytes_of(path), &place) || !starts_at_root(place.path)) {
    errno = ELOOP;
    return -1;
  }
  int directory = open_root();
  if (directory < 0) return -1;
  const char *below_root = place.path + strlen(root);
  int file = open_without_links(directory, *below_root ? below_root + 1 : ".", flags, RESOLVE_BENEATH);
  // EXDEV says that a directory on the way was moved out of the root.
  int error = errno == EXDEV ? ELOOP : errno;
  close(directory);
  errno = error;
  return file;
}
