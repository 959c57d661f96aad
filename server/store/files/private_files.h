// The daemon's own state, keys and settings. No op gives their bytes to a client, or lists them, even where
// --file-root is missing or has them inside it.
#pragma once

#include "common/base/status.h"

// Adds a file, or a folder with all that is in it, before any client is served. It need not exist yet. Both
// texts are borrowed for as long as clients are served. `role` names it in errors, as in "--tls-key". A NULL
// path adds nothing.
void pd_keep_private(const char *role, const char *path);

// PERMISSION_DENIED if the existing `path` leads to something private. A --file-root that lies inside a
// private folder is not private. It waits for the disk.
PD_MUST_USE pd_status *pd_check_not_private(const char *path);

// The same for a file that was opened as `path`. No link that is swapped in can mislead this one.
PD_MUST_USE pd_status *pd_check_descriptor_not_private(int descriptor, const char *path);
