#include "server/store/file_root.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/text.h"

static enum { ANYWHERE, NOWHERE, BELOW_ROOT } policy;
static char root[PATH_MAX];

pd_status *pd_file_root_set(const char *directory) {
  struct stat facts;
  PD_REQUIRE(realpath(directory, root) && stat(root, &facts) == 0, "cannot use %s: %s", directory,
             strerror(errno));
  PD_REQUIRE(S_ISDIR(facts.st_mode), "%s is not a directory", directory);
  policy = BELOW_ROOT;
  return NULL;
}

void pd_file_root_refuse_all(void) {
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

static bool move_to(location *at, const char *existing) {
  char resolved[PATH_MAX];
  if (!realpath(existing, resolved)) return false;
  at->size = strcmp(resolved, "/") == 0 ? 0 : strlen(resolved);
  memcpy(at->path, resolved, at->size);
  at->path[at->size] = '\0';
  return true;
}

// Returns false if the path gets too long, or meets a link that leads nowhere.
static bool follow(location *at, pd_bytes rest) {
  while (rest.size) {
    pd_bytes part = pd_text_take(&rest, '/');
    if (!part.size || pd_bytes_is(part, ".")) continue;
    if (pd_bytes_is(part, "..")) {
      if (at->size) at->size = (size_t)(strrchr(at->path, '/') - at->path);
      at->path[at->size] = '\0';
      continue;
    }
    if (at->size + 1 + part.size >= sizeof at->path) return false;
    at->path[at->size++] = '/';
    memcpy(at->path + at->size, part.data, part.size);
    at->size += part.size;
    at->path[at->size] = '\0';
    struct stat facts;
    if (lstat(at->path, &facts) == 0 && S_ISLNK(facts.st_mode) && !move_to(at, at->path)) return false;
  }
  return true;
}

static bool locate(pd_bytes path, location *out_location) {
  return move_to(out_location, path.size && path.data[0] == '/' ? "/" : ".") && follow(out_location, path);
}

static bool starts_at_root(const char *path) {
  size_t size = strcmp(root, "/") == 0 ? 0 : strlen(root);
  return strncmp(path, root, size) == 0 && (path[size] == '/' || !path[size]);
}

bool pd_file_root_contains(const char *path) {
  location at;
  return policy == BELOW_ROOT && locate(pd_bytes_of(path), &at) && starts_at_root(at.path);
}

// One text for every cause, so that it tells nothing about what lies outside.
static pd_status *outside(const char *path) {
  return pd_error(PD_PERMISSION_DENIED,
                  "cannot use %s: it does not lead to a place inside %s, this daemon's --file-root", path,
                  root);
}

pd_status *pd_file_root_confine(const char *path, char **out_path) {
  if (policy == NOWHERE) {
    return pd_error(PD_PERMISSION_DENIED,
                    "cannot use %s: this daemon listens beyond loopback, and so uses no file that a client "
                    "names. Start it with --file-root DIR to allow the files inside DIR",
                    path);
  }
  if (policy == ANYWHERE) {
    *out_path = pd_strdup(pd_bytes_of(path));
  } else {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    location directory;
    if (!locate((pd_bytes){path, strlen(path) - strlen(name)}, &directory) ||
        !starts_at_root(directory.path) || !pd_file_root_contains(path))
      return outside(path);
    *out_path = pd_format("%s/%s", directory.path, name);
  }
  return *out_path ? NULL : pd_out_of_memory();
}

pd_status *pd_file_root_check_derived(const char *path) {
  return policy != BELOW_ROOT || !starts_at_root(path) || pd_file_root_contains(path) ? NULL : outside(path);
}
