// The calls that block: unary ones, and the wait for the daemon to be there. Each runs in a scope of its own,
// inside the thread's, which closing the client cancels too.
#include "client/lib/blocking_rpc.h"

#include <time.h>

#include "client/lib/client.h"
#include "common/base/status_facts.h"
#include "common/base/system.h"

#define REASON_TIMEOUT (200 * PD_MILLISECOND)
#define RETRY_PAUSE (50 * PD_MILLISECOND)
enum { ATTEMPTS_PER_LOOKUP = 20 };

// ---- Waits ----

static void on_closing(pd_cancel_hook *hook, pd_status *reason) {
  pd_cancel_fire(&PD_CONTAINER_OF(hook, pd_client_wait, on_closing)->scope->cancel, pd_status_retain(reason));
}

pd_status *pd_client_begin_wait(pd_client *client, int64_t timeout_ms, pd_client_wait *wait) {
  *wait = (pd_client_wait){.client = client};
  PD_TRY(pd_scope_new(timeout_ms, &wait->scope));
  pd_status *status = pd_client_begin_work(client);
  if (status) {
    pd_scope_free(wait->scope);
    return status;
  }
  pd_cancel_add_or_run(&client->closing, &wait->on_closing, on_closing);
  return NULL;
}

void pd_client_end_wait(pd_client_wait *wait) {
  pd_cancel_remove(&wait->client->closing, &wait->on_closing);
  pd_scope_free(wait->scope);
  pd_client_end_work(wait->client);
}

// Gives up at `deadline`, or at the scope's if that comes first. Empties `request`.
static pd_status *ask(const pd_client_wait *wait, int64_t deadline, pd_rpc_options options,
                      pd_writer *request, pd_rpc_reply reply) {
  pd_status *status = pd_scope_check(wait->scope);
  if (status) {
    pd_writer_clear(request);
    return status;
  }
  deadline = PD_MIN(deadline, wait->scope->deadline);
  options.timeout = deadline == INT64_MAX ? 0 : PD_MAX(deadline - pd_now(), 1);
  options.cancel = &wait->scope->cancel;
  status = pd_rpc_ask(wait->client->channel, &options, request, reply);
  if (pd_status_code(status) != PD_DEADLINE_EXCEEDED || pd_now() < wait->scope->deadline) return status;
  pd_status_release(status);
  return pd_timed_out(wait->scope->timeout_ms);
}

// ---- Reaching the daemon ----

// A daemon that wants TLS, or a certificate, hangs up without a word, and gRPC does not say which.
static pd_status *suggest_tls(const pd_client *client, pd_status *status) {
  const char *message = pd_status_message(status);
  bool hung_up = strstr(message, "Socket closed") || strstr(message, "reset by peer") ||
                 strstr(message, "Broken pipe") || strstr(message, "handshake failed");
  if (pd_status_code(status) != PD_UNAVAILABLE || !hung_up) return status;
  return pd_status_prefix(status, !client->tls ? "it hung up, as a daemon that needs TLS does"
                                               : "check that it uses TLS, and that each side trusts the "
                                                 "other's certificate");
}

// Consumes `obstacle`, which is NULL once the daemon has answered.
static void note_obstacle(pd_client *client, pd_status *obstacle) {
  pthread_mutex_lock(&client->mutex);
  pd_status *earlier = client->obstacle;
  client->obstacle = obstacle;
  pthread_mutex_unlock(&client->mutex);
  pd_status_release(earlier);
}

pd_status *pd_client_obstacle(pd_client *client) {
  pthread_mutex_lock(&client->mutex);
  pd_status *obstacle = pd_status_retain(client->obstacle);
  pthread_mutex_unlock(&client->mutex);
  return obstacle;
}

pd_status *pd_client_explain_timeout(pd_client *client, pd_status *status) {
  pd_status *obstacle = pd_status_code(status) == PD_DEADLINE_EXCEEDED ? pd_client_obstacle(client) : NULL;
  if (!obstacle) return status;
  pd_status *explained = pd_error(PD_DEADLINE_EXCEEDED, "%s: cannot reach %s: %s", pd_status_message(status),
                                  PD_ADDRESS_TEXT(&client->address), pd_status_message(obstacle));
  pd_status_release(obstacle);
  pd_status_release(status);
  return explained;
}

// Asks until the answer is not UNAVAILABLE. The daemon may be starting or stopping, or may not know this
// host's name yet. No attempt waits for a connection, since only one that fails learns the reason.
static pd_status *ask_until_available(const pd_client_wait *wait, int64_t deadline, pd_rpc_reply reply,
                                      pd_address *out_peer) {
  pd_rpc_options options = {.path = PD_NATIVE_METHOD("GetStatus"), .out_peer = out_peer};
  for (unsigned attempt = 0;; attempt++) {
    pd_status *status =
        ask(wait, PD_MAX(deadline, pd_now() + REASON_TIMEOUT), options, &(pd_writer){0}, reply);
    if (pd_status_code(status) != PD_UNAVAILABLE) return status;
    status = suggest_tls(wait->client, status);
    note_obstacle(wait->client, pd_status_retain(status));
    if (attempt % ATTEMPTS_PER_LOOKUP == 0) pd_rpc_channel_retry_now(wait->client->channel);
    int64_t left = deadline - pd_now();
    if (left <= 0) return status;
    pd_status_release(status);
    nanosleep(&(struct timespec){.tv_nsec = PD_MIN(left, RETRY_PAUSE)}, NULL);
  }
}

pd_status *pd_client_reach(const pd_client_wait *wait, pd_arena *arena, pd_address *out_peer,
                           Paramd__V1__GetStatusResponse **out_status) {
  pd_client *client = wait->client;
  pd_rpc_reply reply = {&paramd__v1__get_status_response__descriptor, arena, out_status};
  pd_status *status = ask_until_available(wait, pd_now() + client->connect_timeout, reply, out_peer);
  client->is_welcome = !status;
  if (!status) {
    client->was_reached = true;
    note_obstacle(client, NULL);
  }
  if (pd_status_code(status) == PD_DEADLINE_EXCEEDED) {
    if (pd_now() >= wait->scope->deadline) return pd_client_explain_timeout(client, status);
    pd_status_release(status);
    status = pd_client_obstacle(client);
    if (!status) status = pd_error(PD_UNAVAILABLE, "no answer");
  }
  if (pd_status_code(status) == PD_UNIMPLEMENTED) status = pd_status_prefix(status, "it is not a paramd");
  return pd_status_with_fact(pd_status_prefix(status, "cannot reach %s", PD_ADDRESS_TEXT(&client->address)),
                             PD_NEVER_SENT);
}

// ---- Unary calls ----

static pd_status *reach_and_ask(const pd_client_wait *wait, const char *method, const pd_writer *request,
                                pd_rpc_reply reply) {
  pd_client *client = wait->client;
  Paramd__V1__GetStatusResponse *unused;
  if (!client->is_welcome || !pd_rpc_channel_is_connected(client->channel))
    PD_TRY(pd_client_reach(wait, reply.arena, NULL, &unused));
  pd_writer copy = {0};
  pd_write_raw(&copy, (pd_bytes){request->bytes, request->size});
  pd_status *status = ask(wait, INT64_MAX, (pd_rpc_options){.path = method}, &copy, reply);
  if (pd_status_code(status) == PD_UNAVAILABLE) client->is_welcome = false;
  return status;
}

pd_status *pd_client_ask_raw(pd_client *client, const char *method, const pd_writer *request,
                             int64_t timeout_ms, pd_rpc_reply reply) {
  PD_TRY(pd_writer_check(request));
  pd_client_wait wait;
  PD_TRY(pd_client_begin_wait(client, timeout_ms, &wait));
  pd_status *status = reach_and_ask(&wait, method, request, reply);
  pd_client_end_wait(&wait);
  return status;
}

pd_status *pd_client_ask(pd_client *client, const char *method, const ProtobufCMessage *request,
                         const ProtobufCMessageDescriptor *reply_type, pd_arena *arena, void *out_reply) {
  pd_writer bytes = {0};
  pd_write_message(&bytes, request);
  pd_status *status =
      pd_client_ask_raw(client, method, &bytes, 0, (pd_rpc_reply){reply_type, arena, out_reply});
  pd_writer_clear(&bytes);
  return status;
}
