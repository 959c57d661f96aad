// Where the paths that clients name may lead: anywhere, nowhere, or below one directory. It is chosen once,
// before any client is served. The checks wait for the disk.
#pragma once

#include "common/base/status.h"

// Fails unless `directory` is one that exists.
PD_MUST_USE pd_status *pd_file_root_set(const char *directory);

// Refuses every path, with an error that asks for --file-root.
void pd_file_root_refuse_all(void);

// The root as an absolute path without links, or NULL if there is none.
const char *pd_file_root(void);

// The path to use in place of `path`, to be freed with pd_free. It need not exist. Under a root it is
// absolute, and only its last part can be a link. That part may be given a suffix, so the root itself
// does not count as inside. PERMISSION_DENIED if the path is not allowed.
PD_MUST_USE pd_status *pd_file_root_confine(const char *path, char **out_path);

// For a name made from a confined path, before it is opened in a way that follows links. Accepts any path
// that is not below the root, since that is the daemon's own.
PD_MUST_USE pd_status *pd_file_root_check_derived(const char *path);

// Whether clients could name this path of the daemon's own.
bool pd_file_root_contains(const char *path);
