#include "server/service/coordination/key_values.h"

#include "common/base/alloc.h"
#include "common/base/text.h"
#include "common/wire/message.h"
#include "tensorflow/coordination.pb-c.h"

// The store is for a job's settings and signals, and no snapshot or limit on growth knows of it.
#define MAX_BYTES (16 * PD_MIB)

typedef struct stored_pair {
  pd_hash_entry entry;
  size_t bytes;  // of the whole allocation
  pd_bytes value;
  char path[];  // followed by the value
} stored_pair;

// In its call's arena.
typedef struct waiting_call {
  pd_link link;
  pd_rpc_call *call;
  const char *key;  // as the client spelled it
  char *path;
} waiting_call;

void pd_key_values_init(pd_key_values *store) {
  *store = (pd_key_values){.mutex = PTHREAD_MUTEX_INITIALIZER};
}

void pd_key_values_destroy(pd_key_values *store) {
  for (pd_hash_entry *next, *entry = pd_hash_table_drain(&store->pairs); entry; entry = next) {
    next = entry->next;
    pd_free(PD_CONTAINER_OF(entry, stored_pair, entry));
  }
  pd_status_release(store->closed);
  pthread_mutex_destroy(&store->mutex);
}

// Drops, in place, the slashes that do not count. Accepts NULL.
static char *normalize(char *key) {
  if (!key) return NULL;
  char *end = key;
  for (const char *at = key; *at; at++) {
    bool separates = end != key && at[1] != '/' && at[1] != '\0';
    if (*at != '/' || separates) *end++ = *at;
  }
  *end = '\0';
  return key;
}

static stored_pair *find_locked(pd_key_values *store, const char *path) {
  PD_HASH_EACH_MATCH (entry, &store->pairs, pd_hash(pd_bytes_of(path), 0)) {
    stored_pair *pair = PD_CONTAINER_OF(entry, stored_pair, entry);
    if (strcmp(pair->path, path) == 0) return pair;
  }
  return NULL;
}

static void remove_locked(pd_key_values *store, stored_pair *pair) {
  pd_hash_table_remove(&store->pairs, &pair->entry);
  store->bytes -= pair->bytes;
  pd_free(pair);
}

static void write_pair(pd_writer *reply, const char *key, pd_bytes value) {
  Tensorflow__KeyValueEntry pair = TENSORFLOW__KEY_VALUE_ENTRY__INIT;
  pair.key = (char *)key;
  pair.value = (ProtobufCBinaryData){value.size, (uint8_t *)value.data};
  Tensorflow__KeyValueResponse response = TENSORFLOW__KEY_VALUE_RESPONSE__INIT;
  response.kv = &pair;
  pd_write_message(reply, &response.base);
}

static waiting_call *waiter_of(pd_link *link) {
  return PD_CONTAINER_OF(link, waiting_call, link);
}

// ---- Changes ----

static pd_status *put_locked(pd_key_values *store, const char *path, pd_bytes value, bool may_overwrite) {
  stored_pair *earlier = find_locked(store, path);
  if (earlier && !may_overwrite) return pd_error(PD_ALREADY_EXISTS, "Config key %s already exists.", path);
  size_t path_bytes = strlen(path) + 1, bytes = sizeof(stored_pair) + path_bytes + value.size;
  if (store->bytes - (earlier ? earlier->bytes : 0) + bytes > MAX_BYTES) {
    return pd_error(PD_RESOURCE_EXHAUSTED, "the keys and values of the coordination service may take %zu MiB",
                    (size_t)(MAX_BYTES / PD_MIB));
  }
  stored_pair *pair = pd_malloc(bytes);
  if (!pair) return pd_out_of_memory();
  *pair = (stored_pair){.bytes = bytes, .value = {pair->path + path_bytes, value.size}};
  pd_copy(pair->path, path, path_bytes);
  pd_copy(pair->path + path_bytes, value.data, value.size);
  if (earlier) remove_locked(store, earlier);
  pd_hash_table_insert(&store->pairs, &pair->entry, pd_hash(pd_bytes_of(path), 0));
  store->bytes += bytes;
  return NULL;
}

pd_status *pd_key_values_insert(pd_key_values *store, const char *key, pd_bytes value, bool may_overwrite) {
  char *path = normalize(pd_strdup(pd_bytes_of(key)));
  if (!path) return pd_out_of_memory();
  pd_list woken = {0};
  pthread_mutex_lock(&store->mutex);
  pd_status *status = put_locked(store, path, value, may_overwrite);
  PD_LIST_EACH (link, &store->waiters) {
    if (status || strcmp(waiter_of(link)->path, path) != 0) continue;
    pd_list_remove(&store->waiters, link);
    pd_list_append(&woken, link);
  }
  pthread_mutex_unlock(&store->mutex);
  pd_free(path);
  while (woken.first) {
    const waiting_call *waiter = waiter_of(pd_list_pop(&woken));
    pd_writer reply = {0};
    write_pair(&reply, waiter->key, value);
    pd_rpc_answer(waiter->call, NULL, &reply);
  }
  return status;
}

pd_status *pd_key_values_delete(pd_key_values *store, const char *key) {
  char *path = normalize(pd_strdup(pd_bytes_of(key)));
  if (!path) return pd_out_of_memory();
  pthread_mutex_lock(&store->mutex);
  for (pd_hash_entry *next, *entry = pd_hash_table_next(&store->pairs, NULL); entry; entry = next) {
    next = pd_hash_table_next(&store->pairs, entry);
    stored_pair *pair = PD_CONTAINER_OF(entry, stored_pair, entry);
    pd_bytes rest = pd_bytes_of(pair->path);
    if (pd_text_skip(&rest, path) && (!rest.size || rest.data[0] == '/')) remove_locked(store, pair);
  }
  pthread_mutex_unlock(&store->mutex);
  pd_free(path);
  return NULL;
}

// ---- Reading and waiting ----

void pd_key_values_get(pd_key_values *store, const char *key, bool waits, pd_rpc_call *call) {
  waiting_call *waiter = pd_arena_alloc(pd_rpc_arena(call), 1, sizeof *waiter);
  char *path = normalize(pd_arena_copy(pd_rpc_arena(call), pd_bytes_of(key)));
  if (!waiter || !path) {
    pd_rpc_answer(call, pd_out_of_memory(), NULL);
    return;
  }
  *waiter = (waiting_call){.call = call, .key = key, .path = path};
  pd_writer reply = {0};
  pthread_mutex_lock(&store->mutex);
  const stored_pair *pair = find_locked(store, path);
  pd_status *status = NULL;
  if (pair) {
    write_pair(&reply, key, pair->value);
  } else if (!waits) {
    status = pd_error(PD_NOT_FOUND, "Config key %s not found.", key);
  } else if (store->closed) {
    status = pd_status_retain(store->closed);
  } else {
    pd_list_append(&store->waiters, &waiter->link);
  }
  pthread_mutex_unlock(&store->mutex);
  if (pair || status) pd_rpc_answer(call, status, &reply);
}

void pd_key_values_tidy(pd_key_values *store) {
  pd_list cancelled = {0};
  pthread_mutex_lock(&store->mutex);
  PD_LIST_EACH (link, &store->waiters) {
    if (!pd_cancel_reason(pd_rpc_cancel(waiter_of(link)->call))) continue;
    pd_list_remove(&store->waiters, link);
    pd_list_append(&cancelled, link);
  }
  pthread_mutex_unlock(&store->mutex);
  while (cancelled.first) {
    pd_rpc_call *call = waiter_of(pd_list_pop(&cancelled))->call;
    pd_rpc_answer(call, pd_status_retain(pd_cancel_reason(pd_rpc_cancel(call))), NULL);
  }
}

void pd_key_values_close(pd_key_values *store, pd_status *reason) {
  pthread_mutex_lock(&store->mutex);
  store->closed = pd_status_retain(reason);
  pd_list waiters = store->waiters;
  store->waiters = (pd_list){0};
  pthread_mutex_unlock(&store->mutex);
  while (waiters.first) pd_rpc_answer(waiter_of(pd_list_pop(&waiters))->call, pd_status_retain(reason), NULL);
}
