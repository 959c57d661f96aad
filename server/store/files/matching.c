#include "server/store/files/matching.h"

#include <fnmatch.h>
#include <locale.h>
#include <pthread.h>

#include "common/base/alloc.h"
#include "server/store/files/confined.h"
#include "server/store/files/files.h"
#include "server/store/files/private_files.h"
#include "server/store/files/storage.h"

#define WILDCARDS "*?[\\"

void pd_path_list_clear(pd_path_list *list) {
  pd_free(list->paths);
  pd_arena_clear(&list->arena);
  *list = (pd_path_list){0};
}

static pd_status *add_path(pd_path_list *list, const char *folder, const char *name, const char *suffix) {
  const char *path = pd_arena_format(&list->arena, "%s%s%s", folder, name, suffix);
  if (!path || !pd_reserve(&list->paths, &list->capacity, list->count + 1, sizeof path))
    return pd_out_of_memory();
  list->paths[list->count++] = path;
  return NULL;
}

// It lasts as long as the process. On a system that lacks it, it is NULL, and a wildcard takes bytes.
static locale_t utf8_locale;

static void load_utf8_locale(void) {
  utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
}

// TensorFlow runs in Python's locale, where '?' and '[...]' take a character of UTF-8. The daemon's is "C".
static bool name_matches(const char *component, const char *name) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_utf8_locale);
  locale_t usual = uselocale(utf8_locale);
  bool matches = fnmatch(component, name, 0) == 0;
  uselocale(usual);
  return matches;
}

// The search of one folder for one component of the pattern.
typedef struct folder_search {
  const char *folder;  // as the client spells it, with a slash at its end
  const char *component;
  bool is_last;  // Otherwise only folders match, and they get a slash.
  pd_path_list *found;
} folder_search;

static pd_status *consider_entry(void *context, const pd_folder_entry *entry) {
  const folder_search *search = context;
  if ((!search->is_last && !entry->is_folder) || !name_matches(search->component, entry->name)) return NULL;
  return add_path(search->found, search->folder, entry->name, search->is_last ? "" : "/");
}

// Confines a name inside the folder, since a root may be listed but does not count as inside itself.
static pd_status *confine_folder(const folder_search *search, char **out_folder) {
  char *inside = pd_format("%s%s", search->folder, search->component), *confined = NULL;
  pd_status *status = inside ? pd_confine_path(pd_bytes_of(inside), &confined) : pd_out_of_memory();
  pd_free(inside);
  if (status) return status;
  *out_folder = pd_directory_of(confined);
  pd_free(confined);
  return *out_folder ? NULL : pd_out_of_memory();
}

static pd_status *search_folder(folder_search *search, bool is_named_in_full, pd_cancel *cancel) {
  char *folder = NULL;
  bool is_on_disk = !pd_is_bucket_path(search->folder);
  pd_status *status = confine_folder(search, &folder);
  if (!status && is_on_disk) status = pd_check_not_private(folder);
  if (!status) status = pd_storage_list(folder, cancel, consider_entry, search);
  pd_free(folder);
  // A file has nothing in it. Once a wildcard has led here, a closed folder or a link that the root refuses
  // is passed over too.
  pd_code code = pd_status_code(status);
  bool is_empty = code == PD_FAILED_PRECONDITION || (code == PD_PERMISSION_DENIED && !is_named_in_full);
  if (!is_on_disk || !is_empty) return status;
  pd_status_release(status);
  return NULL;
}

// Goes down from `start` a level at a time. `components` is the rest of the pattern, and is cut up.
static pd_status *descend(const char *start, char *components, pd_cancel *cancel, pd_path_list *matches) {
  pd_path_list folders = {0};
  pd_status *status = add_path(&folders, start, "", "");
  char *position, *next = strtok_r(components, "/", &position);
  for (bool is_first = true; next && folders.count && !status; is_first = false) {
    const char *component = next;
    next = strtok_r(NULL, "/", &position);
    pd_path_list deeper = {0};
    for (size_t i = 0; i < folders.count && !status; i++) {
      folder_search search = {folders.paths[i], component, !next, next ? &deeper : matches};
      status = search_folder(&search, is_first, cancel);
    }
    pd_path_list_clear(&folders);
    folders = deeper;
  }
  pd_path_list_clear(&folders);
  return status;
}

static pd_status *add_if_on_disk(const char *pattern, pd_path_list *matches) {
  char *path;
  PD_TRY(pd_confine_path(pd_bytes_of(pattern), &path));
  pd_status *status = pd_check_not_private(path);
  if (!status && pd_confined_stat(path, &(struct stat){0}) == 0) status = add_path(matches, pattern, "", "");
  pd_free(path);
  return status;
}

static pd_status *match(char *pattern, pd_arena *arena, pd_cancel *cancel, pd_path_list *matches) {
  size_t plain_size = strcspn(pattern, WILDCARDS);
  if (!pattern[plain_size]) {
    if (!pd_is_bucket_path(pattern)) return add_if_on_disk(pattern, matches);
    // Only a listing of its parent shows a folder in a bucket.
    if (pattern[plain_size - 1] == '/') plain_size--;
  }
  const char *slash = memrchr(pattern, '/', plain_size);
  size_t start_size = slash ? (size_t)(slash - pattern) + 1 : 0;
  const char *start = slash ? pd_arena_copy(arena, (pd_bytes){pattern, start_size}) : "./";
  return start ? descend(start, pattern + start_size, cancel, matches) : pd_out_of_memory();
}

pd_status *pd_match_paths(pd_bytes pattern, pd_cancel *cancel, pd_path_list *matches) {
  if (!pattern.size) return NULL;
  PD_REQUIRE(!memchr(pattern.data, '\0', pattern.size), "the pattern '%.*s' contains a NUL",
             PD_BYTES_ARGS(pattern));
  pd_arena arena = {0};
  char *copy = pd_arena_copy(&arena, pattern);
  pd_status *status = copy ? match(copy, &arena, cancel, matches) : pd_out_of_memory();
  pd_arena_clear(&arena);
  return status;
}
