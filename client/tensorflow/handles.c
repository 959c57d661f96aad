#include "client/tensorflow/handles.h"

#include <argz.h>
#include <envz.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { DESCRIPTION_FORMAT = 1 };

typedef struct handle_kind {
  const char *required_field;
  void *(*open)(pd_tf_handle *handle, TF_Status *status);
  void (*close)(void *object);  // NULL: the handle stays for as long as the process
} handle_kind;

struct pd_tf_handle {
  const handle_kind *kind;
  size_t refs;  // guarded by `registry_mutex`
  _Atomic(void *) object;
  pthread_mutex_t team_mutex;

  // Only a table has these.
  pd_tf_handle **daemons;
  size_t daemon_count;
  _Atomic int64_t dim;

  size_t size;
  char description[];
};

static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static void *registry;  // a search tree of all handles

// ---- Descriptions ----

static const char *text_field(const pd_tf_handle *handle, const char *name) {
  return envz_get(handle->description, handle->size, name);
}

// One that is missing is 0.
static uint64_t number_field(const pd_tf_handle *handle, const char *name) {
  const char *text = text_field(handle, name);
  return text ? strtoull(text, NULL, 10) : 0;
}

static bool check_description(const pd_tf_handle *handle, TF_Status *status) {
  const char *required = handle->kind->required_field;
  if (!handle->size || handle->description[handle->size - 1] || !text_field(handle, required)) {
    return pd_tf_fail(status, PD_INVALID_ARGUMENT,
                      "an attr describes no %s: make the op with paramd.tensorflow", required);
  }
  if (number_field(handle, "format") <= DESCRIPTION_FORMAT) return true;
  return pd_tf_fail(status, PD_UNIMPLEMENTED,
                    "the %s '%s' is described in a format that needs a newer paramd", required,
                    text_field(handle, required));
}

// ---- The registry ----

static int compare_handles(const void *left_pointer, const void *right_pointer) {
  const pd_tf_handle *left = left_pointer, *right = right_pointer;
  if (left->kind != right->kind) return strcmp(left->kind->required_field, right->kind->required_field);
  if (left->size != right->size) return left->size < right->size ? -1 : 1;
  return memcmp(left->description, right->description, left->size);
}

// NOLINTBEGIN(misc-no-recursion): a table releases its daemons, which have none of their own
static void free_handle(pd_tf_handle *handle) {
  if (handle->object) handle->kind->close(handle->object);
  for (size_t i = 0; i < handle->daemon_count; i++) pd_tf_handle_release(handle->daemons[i]);
  free((void *)handle->daemons);
  pthread_mutex_destroy(&handle->team_mutex);
  free(handle);
}

void pd_tf_handle_release(pd_tf_handle *handle) {
  if (!handle) return;
  pthread_mutex_lock(&registry_mutex);
  bool is_last = --handle->refs == 0 && handle->kind->close;
  if (is_last) tdelete(handle, &registry, compare_handles);
  pthread_mutex_unlock(&registry_mutex);
  if (is_last) free_handle(handle);
}
// NOLINTEND(misc-no-recursion)

// A NULL `description` is one for which there was no memory.
static pd_tf_handle *new_handle(const handle_kind *kind, const char *description, size_t size,
                                TF_Status *status) {
  pd_tf_handle *handle = description ? calloc(1, sizeof *handle + size) : NULL;
  if (!handle) {
    pd_tf_out_of_memory(status);
    return NULL;
  }
  handle->kind = kind;
  handle->size = size;
  memcpy(handle->description, description, size);
  pthread_mutex_init(&handle->team_mutex, NULL);
  if (check_description(handle, status)) return handle;
  free_handle(handle);
  return NULL;
}

// Gives a reference to the registered handle that equals `candidate`, and frees that unless it is the one.
static pd_tf_handle *share(pd_tf_handle *candidate, TF_Status *status) {
  if (!candidate) return NULL;
  pthread_mutex_lock(&registry_mutex);
  pd_tf_handle **node = (pd_tf_handle **)tsearch(candidate, &registry, compare_handles);
  pd_tf_handle *handle = node ? *node : NULL;
  if (handle) handle->refs++;
  pthread_mutex_unlock(&registry_mutex);
  if (handle != candidate) free_handle(candidate);
  if (!handle) pd_tf_out_of_memory(status);
  return handle;
}

// Threads open a handle side by side and the first one wins, so that none waits out another's time-out too.
void *pd_tf_handle_open(pd_tf_handle *handle, TF_Status *status) {
  void *winner = handle->object;
  if (winner) return winner;
  void *object = handle->kind->open(handle, status);
  if (!object || atomic_compare_exchange_strong(&handle->object, &winner, object)) return object;
  handle->kind->close(object);
  return winner;
}

// ---- Daemons ----

static void *open_client(pd_tf_handle *daemon, TF_Status *status) {
  pd_tls_options tls = {.ca_file = text_field(daemon, "ca_file"),
                        .cert_file = text_field(daemon, "cert_file"),
                        .key_file = text_field(daemon, "key_file"),
                        .server_name = text_field(daemon, "server_name")};
  pd_client_options options = {.path = (pd_path)number_field(daemon, "path"),
                               .connect_timeout_ms = (int64_t)number_field(daemon, "connect_timeout_ms"),
                               .lazy = true,
                               .tls = number_field(daemon, "tls") ? &tls : NULL};
  pd_client *client;
  return pd_tf_check(pd_connect(text_field(daemon, "daemon"), &options, &client), status) ? client : NULL;
}

static void close_client(void *client) {
  pd_client_close(client);
}

static const handle_kind daemon_kind = {"daemon", open_client, close_client};

// Adds a daemon's description to an argz vector. False without memory.
static bool append_daemon(pd_tf_text *text, const char *address, const char *settings, size_t size) {
  static const char first_name[] = "daemon=";
  return !argz_append(&text->data, &text->size, first_name, strlen(first_name)) &&
         !argz_add(&text->data, &text->size, address) &&
         !argz_append(&text->data, &text->size, settings, size);
}

pd_tf_handle *pd_tf_find_daemon(const char *address, const char *settings, size_t size, TF_Status *status) {
  pd_tf_text text = {0};
  bool is_whole = append_daemon(&text, address, settings, size);
  pd_tf_handle *daemon = new_handle(&daemon_kind, is_whole ? text.data : NULL, text.size, status);
  free(text.data);
  return share(daemon, status);
}

// ---- Tables ----

static pd_sharded_table *attach(pd_tf_handle *handle, pd_client **clients, TF_Status *status) {
  for (size_t i = 0; i < handle->daemon_count; i++) {
    clients[i] = pd_tf_handle_open(handle->daemons[i], status);
    if (!clients[i]) return NULL;
  }
  pd_attach_options options = {.id = number_field(handle, "id"),
                               .timeout_ms = (int64_t)number_field(handle, "timeout_ms"),
                               .read_only = number_field(handle, "read_only"),
                               .cluster_id = number_field(handle, "cluster_id")};
  const char *name = text_field(handle, "table"), *wire_dtype = text_field(handle, "wire_dtype");
  pd_sharded_table *table = NULL;
  pd_status *outcome = pd_sharded_table_attach(clients, handle->daemon_count, name, &options, &table);
  if (!pd_tf_check(outcome, status)) return NULL;
  if (wire_dtype && !pd_tf_check(pd_sharded_table_set_wire_dtype(table, wire_dtype), status)) {
    pd_sharded_table_close(table);
    return NULL;
  }
  pd_table_spec spec;
  pd_sharded_table_spec(table, &spec);
  handle->dim = spec.dim;
  return table;
}

static void *open_table(pd_tf_handle *handle, TF_Status *status) {
  pd_client **clients = calloc(handle->daemon_count, sizeof *clients);
  if (!clients) pd_tf_out_of_memory(status);
  pd_sharded_table *table = clients ? attach(handle, clients, status) : NULL;
  free((void *)clients);
  return table;
}

static void close_table(void *table) {
  pd_sharded_table_close(table);
}

static const handle_kind table_kind = {"table", open_table, close_table};

// The next daemon's description from `field` on, or else the end of the table's.
static const char *next_daemon(const pd_tf_handle *table, const char *field) {
  const char *end = table->description + table->size;
  const char *found = envz_entry(field, (size_t)(end - field), "daemon");
  return found ? found : end;
}

static const char *next_field(const char *field) {
  return field + strlen(field) + 1;
}

// The handle of the same table on `followers`. It frees `table`.
static pd_tf_handle *move_to_followers(pd_tf_handle *table, const char *followers, TF_Status *status) {
  // Of two fields with one name, the first counts.
  static const char overrides[] = "read_only=1\0cluster_id=0";
  const char *first = next_daemon(table, table->description), *settings = next_field(first);
  size_t settings_size = (size_t)(next_daemon(table, settings) - settings);
  pd_tf_text text = {0};
  char *addresses = strdup(followers), *rest = addresses;
  bool is_whole =
      addresses && !argz_append(&text.data, &text.size, overrides, sizeof overrides) &&
      !argz_append(&text.data, &text.size, table->description, (size_t)(first - table->description));
  for (const char *address; is_whole && (address = strsep(&rest, ", "));)
    is_whole = !address[0] || append_daemon(&text, address, settings, settings_size);
  pd_tf_handle *moved = new_handle(&table_kind, is_whole ? text.data : NULL, text.size, status);
  free(addresses);
  free(text.data);
  free_handle(table);
  return moved;
}

static bool find_daemons(pd_tf_handle *table, TF_Status *status) {
  const char *end = table->description + table->size, *start = next_daemon(table, table->description);
  if (start == end)
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the table '%s' has no daemon's address",
                      text_field(table, "table"));
  table->daemons = calloc(argz_count(start, (size_t)(end - start)), sizeof *table->daemons);
  if (!table->daemons) return pd_tf_out_of_memory(status);
  while (start != end) {
    const char *next = next_daemon(table, next_field(start));
    pd_tf_handle *daemon = share(new_handle(&daemon_kind, start, (size_t)(next - start), status), status);
    if (!daemon) return false;
    table->daemons[table->daemon_count++] = daemon;
    start = next;
  }
  return true;
}

pd_tf_handle *pd_tf_find_table(const char *description, size_t size, TF_Status *status) {
  pd_tf_handle *table = new_handle(&table_kind, description, size, status);
  const char *followers = getenv("PARAMD_FOLLOWERS");
  if (table && followers && followers[0] && text_field(table, "daemon"))
    table = move_to_followers(table, followers, status);
  if (!table || find_daemons(table, status)) return share(table, status);
  free_handle(table);
  return NULL;
}

int64_t pd_tf_table_dim(const pd_tf_handle *table) {
  return table->dim;
}

// ---- Teams ----

// It is only called under the team's lock, so no second team is ever made that would have to be closed.
static void *open_team(pd_tf_handle *handle, TF_Status *status) {
  pd_team *team;
  pd_status *outcome =
      pd_team_new(text_field(handle, "team"), (int)number_field(handle, "rank"),
                  (int)number_field(handle, "size"), (int64_t)number_field(handle, "timeout_ms"), &team);
  return pd_tf_check(outcome, status) ? team : NULL;
}

// A team counts its steps, and its ranks drop their kernels at different times. One that began anew would be
// out of step with the others, so a team is never closed.
static const handle_kind team_kind = {"team", open_team, NULL};

pd_tf_handle *pd_tf_find_team(const char *description, size_t size, TF_Status *status) {
  return share(new_handle(&team_kind, description, size, status), status);
}

void pd_tf_team_lock(pd_tf_handle *team) {
  pthread_mutex_lock(&team->team_mutex);
}

void pd_tf_team_unlock(pd_tf_handle *team) {
  pthread_mutex_unlock(&team->team_mutex);
}
