#include "server/store/files/private_files.h"

#include <assert.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/text.h"
#include "server/store/files/file_root.h"

enum { MAX_PRIVATE_PATHS = 16 };  // Each comes from a setting of its own, and there are fewer of those.

static struct { const char *role, *path; } private_paths[MAX_PRIVATE_PATHS];
static size_t private_count;

void pd_keep_private(const char *role, const char *path) {
  if (!path) return;
  assert(private_count < MAX_PRIVATE_PATHS);
  private_paths[private_count].role = role;
  private_paths[private_count++].path = path;
}

// NULL unless `place` itself is private. Files are compared anew each time, since keys are replaced while the
// daemon runs, and by identity, so that another name for one does not pass.
static const char *role_of(const char *place) {
  struct stat facts, private_facts;
  if (stat(place, &facts) != 0) return NULL;
  for (size_t i = 0; i < private_count; i++) {
    if (stat(private_paths[i].path, &private_facts) == 0 && facts.st_dev == private_facts.st_dev &&
        facts.st_ino == private_facts.st_ino) {
      return private_paths[i].role;
    }
  }
  return NULL;
}

static pd_status *check_itself(const char *place, const char *path) {
  const char *role = role_of(place);
  if (!role) return NULL;
  return pd_error(PD_PERMISSION_DENIED, "cannot use %s: clients may not read this daemon's %s", path, role);
}

// `place` has no links in it, and is cut short on the way up through its folders.
static pd_status *check_upwards(char *place, const char *path) {
  const char *root = pd_file_root();
  for (char *slash; (slash = strrchr(place, '/')); *slash = '\0') {
    PD_TRY(check_itself(place, path));
    if (root && strcmp(place, root) == 0) break;
  }
  return NULL;
}

pd_status *pd_check_not_private(const char *path) {
  char place[PATH_MAX];
  return private_count && realpath(path, place) ? check_upwards(place, path) : NULL;
}

// Whether the open file behind `link` has lost its name to the file that `path` now leads to, as happens when
// a new version is renamed into place. That name is put in `out_place`, which has PATH_MAX bytes.
static bool was_replaced(const char *link, const char *path, char *out_place) {
  char target[PATH_MAX];
  ssize_t size = readlink(link, target, sizeof target);
  if (size < 0 || !realpath(path, out_place)) return false;
  pd_bytes rest = {target, (size_t)size};
  return pd_text_skip(&rest, out_place) && pd_bytes_is(rest, " (deleted)");
}

pd_status *pd_check_descriptor_not_private(int descriptor, const char *path) {
  if (!private_count) return NULL;
  char link[32], place[PATH_MAX];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  PD_TRY(check_itself(link, path));
  // A file without a name, as that of a table on disk is, can still be opened through /proc.
  if (!realpath(link, place) && !was_replaced(link, path, place))
    return pd_error(PD_PERMISSION_DENIED, "cannot use %s: /proc does not show which folder it is in", path);
  return check_upwards(place, path);
}
