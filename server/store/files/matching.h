// Finds the files and folders that a client's pattern matches, on the disk or in a bucket.
#pragma once

#include "common/base/arena.h"
#include "common/base/cancel.h"

// A zeroed list is empty.
typedef struct pd_path_list {
  const char **paths;
  size_t count, capacity;
  pd_arena arena;  // holds the texts
} pd_path_list;

// Adds the matches to `matches`, in no set order and spelt as the pattern spells them. The wildcards are
// fnmatch's, on UTF-8, and none matches a slash. They pass over links that lead out of --file-root, and do
// not enter private folders. It waits for the disk or the network.
//
// Errors: those of pd_confine_path and private_files.h, for the part before the first wildcard.
PD_MUST_USE pd_status *pd_match_paths(pd_bytes pattern, pd_cancel *cancel, pd_path_list *matches);

void pd_path_list_clear(pd_path_list *list);
