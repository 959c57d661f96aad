// Connecting, choosing the path, and closing.
#include "client/lib/client.h"

#include <xxhash.h>

#include "client/lib/cluster/cluster.h"
#include "client/lib/threads.h"
#include "common/base/alloc.h"
#include "common/base/status_facts.h"
#include "common/base/system.h"
#include "common/star/socket.h"

#define DEFAULT_CONNECT_TIMEOUT (10 * PD_SECOND)
// A firewall that drops Star's packets costs each connection this long before it falls back to gRPC.
#define DIAL_TIMEOUT (2 * PD_SECOND)
// For a daemon that answers just as the time to connect runs out.
#define SHORTEST_DIAL_TIMEOUT (200 * PD_MILLISECOND)
#define FAREWELL_PATIENCE (500 * PD_MILLISECOND)

// ---- Work that closing waits for ----

pd_status *pd_client_begin_work(pd_client *client) {
  pthread_mutex_lock(&client->mutex);
  pd_status *closed = pd_cancel_reason(&client->closing);
  if (!closed) client->busy++;
  pthread_mutex_unlock(&client->mutex);
  return pd_status_retain(closed);
}

void pd_client_end_work(pd_client *client) {
  pthread_mutex_lock(&client->mutex);
  if (--client->busy == 0) pthread_cond_broadcast(&client->idle);
  pthread_mutex_unlock(&client->mutex);
}

void pd_client_count_farewell(pd_client *client, int change) {
  pthread_mutex_lock(&client->mutex);
  client->farewells += change;
  if (!client->farewells) pthread_cond_broadcast(&client->idle);
  pthread_mutex_unlock(&client->mutex);
}

void pd_client_await_farewells(pd_client *client) {
  int64_t deadline = pd_now() + FAREWELL_PATIENCE;
  pthread_mutex_lock(&client->mutex);
  while (client->farewells && pd_now() < deadline)
    pd_condition_wait_for(&client->idle, &client->mutex, deadline - pd_now());
  pthread_mutex_unlock(&client->mutex);
}

// ---- Connecting ----

// Star is dialled at the numeric address that answered on gRPC. So both paths lead to one host, however the
// name has changed, and there is no lookup that could not be cancelled.
static pd_status *dial_star(const pd_client_wait *wait, const pd_address *address, uint64_t incarnation,
                            int64_t connect_deadline, pd_star_link *out_link) {
  pd_client *client = wait->client;
  int64_t now = pd_now();
  int64_t timeout = PD_MIN(PD_MAX(connect_deadline - now, SHORTEST_DIAL_TIMEOUT), DIAL_TIMEOUT);
  pd_star_dial_options options = {.tls = client->tls,
                                  .tls_host = client->address.host,
                                  .incarnation = incarnation,
                                  .timeout = PD_MIN(timeout, wait->scope->deadline - now),
                                  .cancel = &wait->scope->cancel};
  pd_status *status = pd_star_dial(address, &options, out_link);
  if (!status) return NULL;
  pd_status *scope_ended = pd_scope_check(wait->scope);
  if (!scope_ended && client->wanted_path == PD_PATH_STAR) {
    return pd_status_with_fact(
        pd_status_prefix(status, "cannot reach the Star port %s", PD_ADDRESS_TEXT(address)), PD_NEVER_SENT);
  }
  pd_status_release(status);
  return scope_ended;
}

// `*out_link` stays closed if the path is to be gRPC.
static pd_status *find_path(pd_client *client, pd_arena *arena, pd_star_link *out_link) {
  pd_client_wait wait;
  PD_TRY(pd_client_begin_wait(client, 0, &wait));
  int64_t connect_deadline = pd_now() + client->connect_timeout;
  pd_address star_address = client->address;
  bool is_ipv6_literal = strchr(star_address.host, ':');  // which may have a zone to keep
  Paramd__V1__GetStatusResponse *daemon;
  pd_status *status = pd_client_reach(&wait, arena, is_ipv6_literal ? NULL : &star_address, &daemon);
  if (!status && client->wanted_path != PD_PATH_GRPC) {
    star_address.port = (int)daemon->star_port;
    pthread_mutex_lock(&client->mutex);
    client->star_port = (pd_star_port){star_address, daemon->incarnation};
    pthread_mutex_unlock(&client->mutex);
    status = dial_star(&wait, &star_address, daemon->incarnation, connect_deadline, out_link);
  }
  pd_client_end_wait(&wait);
  return status;
}

// Blocks, and then starts or fails the calls that have waited.
static pd_status *connect_now(pd_client *client) {
  pd_arena arena = {0};
  pd_star_link link = {.socket = -1};
  pd_status *status = find_path(client, &arena, &link);
  pd_arena_clear(&arena);
  pthread_mutex_lock(&client->mutex);
  if (link.socket >= 0) status = pd_star_path_open_locked(client, link);
  pd_path found_path = link.socket >= 0 ? PD_PATH_STAR : PD_PATH_GRPC;
  client->path = status ? PD_PATH_AUTO : found_path;
  client->connecting = false;
  // The waiting calls are taken one at a time, since a cancellation may remove any of them while the mutex is
  // released. Calls that join the list meanwhile go to its back, and wait for the next connection.
  for (size_t left = client->waiting.count; left && client->waiting.first; left--) {
    pd_call *call = PD_CONTAINER_OF(pd_list_pop(&client->waiting), pd_call, waiting);
    pthread_mutex_unlock(&client->mutex);
    if (status) {
      pd_call_attempt_ended(call, pd_status_retain(status));
    } else {
      pd_client_submit(client, call);
    }
    pthread_mutex_lock(&client->mutex);
  }
  pthread_mutex_unlock(&client->mutex);
  return status;
}

static void *connect_in_background(void *client) {
  pd_status_release(connect_now(client));
  pd_client_end_work(client);
  return NULL;
}

static pd_status *wait_for_connection_locked(pd_client *client, pd_call *call) {
  if (!client->connecting) {
    pthread_t thread;
    PD_TRY(pd_thread_start(&thread, "pd-connect", connect_in_background, client));
    pthread_detach(thread);
    client->connecting = true;
    client->busy++;
  }
  pd_list_append(&client->waiting, &call->waiting);
  return NULL;
}

void pd_client_submit(pd_client *client, pd_call *call) {
  pthread_mutex_lock(&client->mutex);
  if (client->path == PD_PATH_GRPC && !pd_rpc_channel_is_connected(client->channel))
    client->path = PD_PATH_AUTO;
  pd_path path = client->path;
  pd_status *status = pd_status_retain(pd_cancel_reason(&call->cancel));
  if (!status && path == PD_PATH_STAR) pd_star_path_start_locked(client, call);
  if (!status && path == PD_PATH_AUTO) status = wait_for_connection_locked(client, call);
  pthread_mutex_unlock(&client->mutex);
  if (status) {
    pd_call_attempt_ended(call, status);
  } else if (path == PD_PATH_GRPC) {
    pd_grpc_path_start(client, call);
  }
}

// ---- Life ----

pd_status *pd_tls_load_options(const pd_tls_options *options, pd_tls **out_tls) {
  *out_tls = NULL;
  if (!options) return NULL;
  pd_tls_files files = {options->cert_file, options->key_file, options->ca_file, options->server_name};
  return pd_tls_load(&files, PD_TLS_CLIENT, out_tls);
}

pd_status *pd_connect(const char *target, const pd_client_options *options, pd_client **out_client) {
  pd_tls *tls;
  PD_TRY(pd_tls_load_options(options ? options->tls : NULL, &tls));
  pd_status *status = pd_connect_with(target, options, tls, out_client);
  if (status) {
    pd_tls_free(tls);
  } else {
    (*out_client)->owned_tls = tls;
  }
  return status;
}

static pd_daemon_key daemon_key_of(const pd_address *address, const pd_tls *tls) {
  const pd_tls *files = tls ? tls : &(pd_tls){0};
  const char *texts[] = {address->host, files->certificate, files->authorities, files->server_name};
  uint64_t parts[PD_COUNT_OF(texts) + 2] = {(uint64_t)address->port, tls != NULL};
  for (size_t i = 0; i < PD_COUNT_OF(texts); i++) {
    if (texts[i]) parts[i + 2] = XXH3_64bits(texts[i], strlen(texts[i]));
  }
  XXH128_hash_t hash = XXH3_128bits(parts, sizeof parts);
  return (pd_daemon_key){hash.low64, hash.high64};
}

pd_status *pd_connect_with(const char *target, const pd_client_options *options, const pd_tls *tls,
                           pd_client **out_client) {
  pd_client_options given = options ? *options : (pd_client_options){0};
  pd_address address;
  PD_REQUIRE(target, "the target is NULL");
  PD_REQUIRE(given.path <= PD_PATH_GRPC && given.connect_timeout_ms >= 0,
             "the options have an unknown path or a negative time-out");
  PD_TRY(pd_address_parse(pd_bytes_of(target), &address));
  pd_rpc *rpc;
  pd_loop *loop;
  PD_TRY(pd_threads_acquire(&rpc, &loop));
  pd_client *client = pd_malloc(sizeof *client);
  if (!client) {
    pd_threads_release();
    return pd_out_of_memory();
  }
  *client = (pd_client){.address = address,
                        .daemon_key = daemon_key_of(&address, tls),
                        .wanted_path = given.path,
                        .tls = tls,
                        .loop = loop,
                        .refs = 1,
                        .connect_timeout = given.connect_timeout_ms
                                               ? PD_MIN(given.connect_timeout_ms, INT32_MAX) * PD_MILLISECOND
                                               : DEFAULT_CONNECT_TIMEOUT,
                        .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&client->idle);
  pd_cancel_init(&client->closing);
  pd_status *status = pd_rpc_channel_new_with(rpc, PD_ADDRESS_TEXT(&address), tls, &client->channel);
  if (!status && !given.lazy) status = connect_now(client);
  if (status) {
    pd_client_close(client);
    return status;
  }
  *out_client = client;
  return NULL;
}

pd_path pd_client_path(pd_client *client) {
  pthread_mutex_lock(&client->mutex);
  pd_path path = client->path;
  pthread_mutex_unlock(&client->mutex);
  return path;
}

void pd_client_shut_down(pd_client *client) {
  pd_client_await_farewells(client);
  pd_cancel_fire(&client->closing, pd_error(PD_CANCELLED, "the client is closed"));
  pthread_mutex_lock(&client->mutex);
  if (client->star) pd_star_close(client->star);
  while (client->busy) pthread_cond_wait(&client->idle, &client->mutex);
  pthread_mutex_unlock(&client->mutex);
}

void pd_client_close(pd_client *client) {
  if (!client) return;
  pd_client_shut_down(client);
  pd_clusters_leave(client);
  pd_rpc_channel_free(client->channel);
  pd_tls_free(client->owned_tls);
  pd_client_release(client);
  pd_threads_release();
}

void pd_client_release(pd_client *client) {
  if (atomic_fetch_sub(&client->refs, 1) != 1) return;
  pd_clusters_release(client);
  pd_cancel_destroy(&client->closing);
  pd_status_release(client->obstacle);
  pd_hash_table_drain(&client->star_calls);
  pthread_cond_destroy(&client->idle);
  pthread_mutex_destroy(&client->mutex);
  for (pd_sequence_mark *next; client->marks; client->marks = next) {
    next = client->marks->next;
    pd_free(client->marks);
  }
  pd_free(client);
}
