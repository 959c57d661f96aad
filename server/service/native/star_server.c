#include "server/service/native/star_server.h"

#include <errno.h>
#include <event2/event.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/log_limit.h"
#include "common/base/system.h"
#include "common/star/socket.h"
#include "server/service/native/star_door.h"

// How long a connection may wait for the gate's DNS lookups. A client learns the Star port over gRPC, where
// it has already waited for them, so one round is enough here.
#define GATE_PATIENCE (2 * PD_SECOND)

struct pd_star_server {
  pd_native *native;
  pd_star_policy policy;
  int listener;
  struct event *acceptable, *retry;  // on the first loop
  unsigned accepted;

  pthread_mutex_t mutex;  // guards the next two
  pd_list clients;
  pthread_cond_t client_left;

  int loop_count;
  pd_loop *loops[];
};

typedef struct star_client {
  pd_link link;
  pd_star_server *server;
  pd_star_door *door;
} star_client;

static void on_client_finished(void *context) {
  star_client *client = context;
  pd_star_server *server = client->server;
  pthread_mutex_lock(&server->mutex);
  pd_list_remove(&server->clients, &client->link);
  pd_star_door_free(client->door);
  pd_free(client);
  pthread_cond_broadcast(&server->client_left);
  pthread_mutex_unlock(&server->mutex);
}

static bool is_below_connection_limit(pd_star_server *server, const pd_address *peer) {
  size_t limit = (size_t)server->policy.max_connections;
  pthread_mutex_lock(&server->mutex);
  bool is_full = limit && server->clients.count >= limit;
  pthread_mutex_unlock(&server->mutex);
  if (is_full) {
    static pd_log_limit refusals;
    pd_log_limited(&refusals, PD_LOG_WARNING,
                   "refused %s on the Star port: %zu connections are open, which is the limit",
                   PD_ADDRESS_TEXT(peer), limit);
  }
  return !is_full;
}

// Takes the socket. On the first loop.
static pd_status *add_client(pd_star_server *server, int socket) {
  pd_address peer = pd_socket_peer(socket);
  pd_star_link link = {.socket = socket};
  if (!is_below_connection_limit(server, &peer)) {
    pd_star_link_close(&link);
    return NULL;
  }
  star_client *client = pd_calloc(1, sizeof *client);
  if (!client) {
    pd_star_link_close(&link);
    return pd_out_of_memory();
  }
  pd_status *status =
      server->policy.tls ? pd_tls_stream_new(server->policy.tls, socket, NULL, &link.tls) : NULL;
  if (status) {
    pd_star_link_close(&link);
    pd_free(client);
    return status;
  }
  client->server = server;
  pd_loop *loop = server->loops[server->accepted % (unsigned)server->loop_count];
  server->accepted++;
  pd_star_door_options options = {server->native, on_client_finished, client, PD_ADDRESS_TEXT(&peer)};
  status = pd_star_door_new(loop, link, &options, &client->door);
  if (status) {
    pd_free(client);
    return status;
  }
  pthread_mutex_lock(&server->mutex);
  pd_list_append(&server->clients, &client->link);
  pd_star_start(pd_star_door_connection(client->door));
  pthread_mutex_unlock(&server->mutex);
  return NULL;
}

// Consumes `failure`, which may be NULL.
static void log_failure(pd_status *failure) {
  if (!failure) return;
  static pd_log_limit limit;
  pd_log_limited(&limit, PD_LOG_WARNING, "cannot accept a Star connection: %s", pd_status_message(failure));
  pd_status_release(failure);
}

// A connection that waits for the gate's verdict. Nothing is read from it meanwhile.
typedef struct newcomer {
  pd_task task;
  pd_star_server *server;
  int socket;
  pd_status *refusal;
} newcomer;

static void carry_out_verdict(pd_task *task) {
  newcomer *waiting = PD_CONTAINER_OF(task, newcomer, task);
  if (waiting->refusal) {
    close(waiting->socket);
  } else {
    log_failure(add_client(waiting->server, waiting->socket));
  }
  pd_status_release(waiting->refusal);
  pd_free(waiting);
}

static void on_verdict(void *context, pd_status *refusal) {
  newcomer *waiting = context;
  waiting->refusal = refusal;
  pd_loop_post(waiting->server->loops[0], &waiting->task, carry_out_verdict);
}

// Takes the socket, and adds it as a client once the gate has let its address in.
static pd_status *screen(pd_star_server *server, int socket) {
  pd_gate *gate = server->policy.gate;
  if (!gate) return add_client(server, socket);
  pd_caller caller;
  pd_status *failure = pd_gate_identify(gate, socket, &caller);
  if (!failure && caller.is_served) return add_client(server, socket);
  newcomer *waiting = failure ? NULL : pd_malloc(sizeof *waiting);
  if (!waiting) {
    close(socket);
    return failure ? failure : pd_out_of_memory();
  }
  *waiting = (newcomer){.server = server, .socket = socket};
  pd_gate_question question = {caller, "Star", GATE_PATIENCE, on_verdict, waiting};
  if (pd_gate_ask(gate, &question, &waiting->refusal)) carry_out_verdict(&waiting->task);
  return NULL;
}

static void on_acceptable(evutil_socket_t listener, PD_UNUSED short what, void *context) {
  pd_star_server *server = context;
  int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (socket >= 0) {
    log_failure(screen(server, socket));
    return;
  }
  if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
  log_failure(pd_error(PD_RESOURCE_EXHAUSTED, "%s", strerror(errno)));
  // The connection stays in the backlog, so the listener would fire again at once. Pause it for a second.
  event_del(server->acceptable);
  event_add(server->retry, &(struct timeval){1, 0});
}

static void on_retry(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *context) {
  event_add(((pd_star_server *)context)->acceptable, NULL);
}

pd_status *pd_star_server_new(pd_native *native, int threads, const pd_star_policy *policy,
                              pd_address *address, pd_star_server **out_server) {
  pd_star_server *server = *out_server = pd_calloc(1, sizeof *server + (size_t)threads * sizeof(pd_loop *));
  if (!server) return pd_out_of_memory();
  *server = (pd_star_server){
      .native = native, .policy = *policy, .listener = -1, .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&server->client_left);
  PD_TRY(pd_status_prefix(pd_socket_listen(address, &server->listener), "cannot listen for Star on %s",
                          PD_ADDRESS_TEXT(address)));
  for (; server->loop_count < threads; server->loop_count++)
    PD_TRY(pd_loop_new("pd-star", &server->loops[server->loop_count]));
  struct event_base *base = pd_loop_base(server->loops[0]);
  server->acceptable = event_new(base, server->listener, EV_READ | EV_PERSIST, on_acceptable, server);
  server->retry = evtimer_new(base, on_retry, server);
  if (!server->acceptable || !server->retry) return pd_out_of_memory();
  return event_add(server->acceptable, NULL) == 0 ? NULL : pd_out_of_memory();
}

static void stop_accepting(void *context) {
  pd_star_server *server = context;
  if (server->acceptable) event_free(server->acceptable);
  if (server->retry) event_free(server->retry);
}

static bool is_busy_locked(pd_star_server *server) {
  PD_LIST_EACH (link, &server->clients) {
    if (pd_star_door_is_busy(PD_CONTAINER_OF(link, star_client, link)->door)) return true;
  }
  return false;
}

void pd_star_server_free(pd_star_server *server, int64_t grace) {
  if (!server) return;
  if (server->loop_count) pd_loop_call(server->loops[0], stop_accepting, server);
  if (server->listener >= 0) close(server->listener);
  pthread_mutex_lock(&server->mutex);
  for (int64_t end = pd_now() + grace; is_busy_locked(server) && pd_now() < end;) {
    pd_condition_wait_for(&server->client_left, &server->mutex, PD_MILLISECOND);
  }
  PD_LIST_EACH (link, &server->clients) {
    pd_star_close(pd_star_door_connection(PD_CONTAINER_OF(link, star_client, link)->door));
  }
  while (server->clients.count) pthread_cond_wait(&server->client_left, &server->mutex);
  pthread_mutex_unlock(&server->mutex);
  for (int i = 0; i < server->loop_count; i++) pd_loop_free(server->loops[i]);
  pd_free(server);
}
