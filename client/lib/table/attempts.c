// Getting a request answered: over a direct connection or the shared one, and again after an outage.
//
// Only the first attempt of a blocking call can be direct. The others run on the library's threads.
#include <event2/event.h>
#include <inttypes.h>
#include <time.h>

#include "client/lib/table/fanout.h"
#include "common/base/silence.h"
#include "common/base/status_facts.h"
#include "common/base/system.h"

// How long a call without a time-out goes on trying.
#define LONGEST_OUTAGE (60 * PD_SECOND)
// A connection to a host that has vanished ends after about this long, or a little later.
#define SILENCE (PD_SILENCE_LIMIT_SECONDS * PD_SECOND * 3 / 4)
// A cancellation waits for the end of a pause.
#define LONGEST_PAUSE (100 * PD_MILLISECOND)
// In a cluster, a new map also waits for that. Most failovers are over after so many attempts.
#define LONGEST_FAILOVER_PAUSE (20 * PD_MILLISECOND)
enum { FAILOVER_ATTEMPTS = 25 };
// A member may hold a call for about this long before it refuses it.
#define RECENT (2 * PD_SECOND)
// How often a waiting thread looks at its scope and its clients, and asks whether it is interrupted.
#define CANCEL_PERIOD (20 * PD_MILLISECOND)
#define INTERRUPT_PERIOD (100 * PD_MILLISECOND)

static void on_attempt_ended(void *context, pd_status *status, pd_result *result);

// ---- Starting an attempt ----

static pd_status *check_time(const pd_fanout *fanout) {
  PD_TRY(pd_scope_check(fanout->scope));
  return pd_now() >= fanout->patience.deadline ? pd_timed_out(fanout->patience.timeout_ms) : NULL;
}

static pd_scope *scope_of_attempt(const pd_daemon_request *request) {
  return request->cluster ? request->watch.attempt : request->fanout->scope;
}

static pd_status *start_shared_attempt(pd_daemon_request *request) {
  const pd_fanout *fanout = request->fanout;
  PD_TRY(check_time(fanout));
  request->attempt_began_at = pd_now();
  int64_t left = PD_MAX(fanout->patience.deadline - request->attempt_began_at, 0);
  request->spec.timeout_ms = fanout->patience.timeout_ms ? left / PD_MILLISECOND + 1 : 0;
  int64_t at_follower = pd_request_follower_timeout_ms(request);
  if (at_follower && (!request->spec.timeout_ms || at_follower < request->spec.timeout_ms))
    request->spec.timeout_ms = at_follower;
  pd_subgraph *tables;
  PD_TRY(pd_subgraph_open(pd_request_daemon(request), PD_TABLES_HANDLE, &tables));
  pd_scope *threads_scope = pd_scope_enter(scope_of_attempt(request));
  pd_status *status = pd_run_async(tables, &request->spec, on_attempt_ended, NULL);
  pd_scope_enter(threads_scope);
  pd_subgraph_free(tables);
  return status;
}

static pd_status *start_attempt(pd_daemon_request *request, pd_direct_runs *runs) {
  if (request->cluster) PD_TRY(pd_request_watch(request));
  pd_cancel *cancel = request->cluster ? &request->watch.attempt->cancel : NULL;
  request->spec.timeout_ms = pd_request_has_choice(request) ? pd_request_follower_timeout_ms(request) : 0;
  if (runs && pd_direct_start(runs, pd_request_daemon(request), PD_TABLES_HANDLE, &request->spec, cancel,
                              on_attempt_ended))
    return NULL;
  return start_shared_attempt(request);
}

void pd_request_send(pd_daemon_request *request, pd_direct_runs *runs) {
  pd_status *status = request->failed_attempts ? check_time(request->fanout) : NULL;
  if (!status && request->cluster) status = pd_request_route(request);
  if (!status && pd_request_has_choice(request)) pd_request_choose_follower(request);
  if (request->cut) {
    pd_request_send_pieces(request);
    return;
  }
  if (!status) status = start_attempt(request, runs);
  if (status) on_attempt_ended(request, status, NULL);
}

static void on_pause_over(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *context) {
  pd_daemon_request *request = context;
  pd_client *client = request->client;
  event_free(request->pause);
  pd_request_send(request, NULL);
  pd_client_end_work(client);
}

// The first repeat comes at once, since mostly just one connection has broken.
static pd_status *repeat_soon(pd_daemon_request *request) {
  pd_client *client = request->client;
  PD_TRY(pd_client_begin_work(client));
  bool is_failover = request->cluster && request->failed_attempts <= FAILOVER_ATTEMPTS;
  int64_t pause = PD_MIN((int64_t)(request->failed_attempts - 1) * 5 * PD_MILLISECOND,
                         is_failover ? LONGEST_FAILOVER_PAUSE : LONGEST_PAUSE);
  request->pause = evtimer_new(pd_loop_base(client->loop), on_pause_over, request);
  if (request->pause && event_add(request->pause, &(struct timeval){0, pause / PD_MICROSECOND}) == 0)
    return NULL;
  if (request->pause) event_free(request->pause);
  pd_client_end_work(client);
  return pd_out_of_memory();
}

// ---- After an attempt ----

static bool may_have_been_applied(const pd_daemon_request *request, const pd_status *status) {
  if (pd_status_has_fact(status, PD_NEVER_SENT)) return false;
  return !request->cluster || (request->member && !strstr(pd_status_message(status), PD_NOT_PRIMARY));
}

static void mark_as_repeat(pd_daemon_request *request) {
  for (size_t i = 0; i < request->sizes.entries; i++) request->entries[i].flags |= PD_ENTRY_IS_REPEAT;
  pd_repeat_feed longer = request->repeat_feed;
  if (!longer.index) return;
  request->feeds[longer.index].size = longer.size;
  request->feed_lengths[longer.index] = (int64_t)longer.size;
}

static void keep_setback(pd_daemon_request *request, pd_status *status) {
  pd_status_release(request->setback);
  request->setback = pd_status_retain(status);
  request->setback_at = pd_now();
}

static void note_setback(pd_daemon_request *request, pd_status *status) {
  keep_setback(request, status);
  pd_cluster_hurry(request->cluster);
}

// Takes note of an attempt that has ended with UNAVAILABLE, and returns whether there is to be another.
static bool note_outage(pd_daemon_request *request, pd_status *status) {
  if (request->cluster) {
    note_setback(request, status);
  } else if (request->followers.count) {
    keep_setback(request, status);
  } else if (!request->client->was_reached || request->fanout->is_farewell) {
    return false;
  }
  int64_t now = pd_now();
  bool was_sent = may_have_been_applied(request, status);
  pd_repeats repeats = request->fanout->repeats;
  if (repeats == PD_REPEAT_NEVER || (repeats == PD_REPEAT_IF_CONNECTED && !was_sent)) {
    request->failed_attempts = 0;  // It is not for the length of the outage that it gives up.
    return false;
  }
  if (was_sent) mark_as_repeat(request);
  // An attempt that had a connection for long, as one that waits for a team has, ended the outage before it.
  bool is_new_outage =
      !request->failed_attempts || (was_sent && now - request->attempt_began_at > LONGEST_OUTAGE / 2);
  if (is_new_outage) request->outage_began_at = now;
  request->failed_attempts++;
  if (request->fanout->patience.timeout_ms) return true;
  if (was_sent) request->has_met_silence = now - request->attempt_began_at > SILENCE;
  // A host that refuses the connection is still there, and its daemon may be restarting.
  request->has_lost_host = !was_sent && request->has_met_silence && !request->cluster &&
                           !request->followers.count && !pd_status_has_fact(status, PD_CONNECTION_REFUSED);
  return !request->has_lost_host && now - request->outage_began_at < LONGEST_OUTAGE;
}

// What keeps the request from a daemon that should be there, or NULL if that is just slow.
static pd_status *find_obstacle(const pd_daemon_request *request) {
  pd_client *daemon = pd_request_daemon(request);
  pd_status *obstacle =
      daemon && (daemon->was_reached || request->cluster) ? pd_client_obstacle(daemon) : NULL;
  if (obstacle) return pd_status_prefix(obstacle, "cannot reach %s", PD_ADDRESS_TEXT(&daemon->address));
  return request->setback && pd_now() - request->setback_at < RECENT ? pd_status_retain(request->setback)
                                                                     : NULL;
}

// Consumes `status`. The call's own time-out is UNAVAILABLE if a daemon that was there is down now.
static pd_status *explain_timeout(const pd_daemon_request *request, pd_status *status) {
  const pd_patience *patience = &request->fanout->patience;
  // A timer may go off a little early, so the clock cannot tell which of the two limits it was.
  bool is_own = patience->timeout_ms && patience->deadline <= request->fanout->scope->deadline;
  if (!is_own && (!request->cluster || request->member)) return status;
  pd_status *obstacle = find_obstacle(request);
  if (!is_own && !obstacle) return status;
  pd_status_release(status);
  int64_t timeout_ms = is_own ? patience->timeout_ms : request->fanout->scope->timeout_ms;
  if (obstacle) return pd_status_prefix(obstacle, "gave up after %" PRId64 " ms", timeout_ms);
  if (request->cluster) return pd_timed_out(timeout_ms);
  return pd_client_explain_timeout(request->client, pd_timed_out(timeout_ms));
}

// Consumes `status`.
static pd_status *explain(const pd_daemon_request *request, pd_status *status) {
  pd_code code = pd_status_code(status);
  if (code == PD_DEADLINE_EXCEEDED) return explain_timeout(request, status);
  if (code == PD_UNAVAILABLE && request->has_lost_host)
    return pd_status_prefix(status, "gave up on a host that has gone silent");
  if (code == PD_UNAVAILABLE && request->failed_attempts)
    return pd_status_prefix(status, "gave up after an outage of %d s", (int)(LONGEST_OUTAGE / PD_SECOND));
  if (code == PD_NOT_FOUND &&
      strstr(pd_status_message(status), "unknown graph handle '" PD_TABLES_HANDLE "'")) {
    pd_status_release(status);
    return pd_error(PD_UNIMPLEMENTED, "the daemon is older than this client's calls on tables: upgrade it");
  }
  size_t megabytes = (request->sizes.floats * sizeof(float) + request->sizes.keys * sizeof(int64_t)) / PD_MIB;
  if (code == PD_RESOURCE_EXHAUSTED && megabytes)
    return pd_status_prefix(status, "in a call with %zu MiB of keys and rows", megabytes);
  return status;
}

static bool is_still_awaited(const pd_fanout *fanout) {
  pd_status *ended = check_time(fanout);
  pd_status_release(ended);
  return !ended;
}

static void on_attempt_ended(void *context, pd_status *status, pd_result *result) {
  pd_daemon_request *request = context;
  if (request->cluster) {
    pd_request_unwatch(request);
    // Unless the caller has cancelled it, the scout has called it off, or closed the client of a former
    // member.
    if (status && !pd_cancel_reason(&request->fanout->scope->cancel))
      status = pd_status_recode(status, PD_CANCELLED, PD_UNAVAILABLE);
  }
  if (status && pd_request_has_choice(request) && is_still_awaited(request->fanout))
    status = pd_request_pass_over_follower(request, status);
  if (pd_status_code(status) == PD_UNAVAILABLE && note_outage(request, status)) {
    pd_status_release(status);
    status = repeat_soon(request);
    if (!status) return;
  }
  pd_request_end(request, explain(request, status), result);
}

// ---- Waiting ----

static void stop_if_interrupted(pd_fanout *fanout) {
  bool may_ask = fanout->patience.is_interruptible && !pd_cancel_reason(&fanout->scope->cancel);
  if (may_ask && pd_thread_is_interrupted()) pd_scope_cancel(fanout->scope);
}

static void serve_direct_runs(pd_fanout *fanout, pd_direct_runs *runs) {
  int64_t deadline = PD_MIN(fanout->patience.deadline, fanout->scope->deadline);
  int64_t now = pd_now(), asked_at = now;
  while (runs->count) {
    bool had_signal = !pd_direct_serve(runs, PD_MIN(deadline - now, CANCEL_PERIOD));
    if (!runs->count) return;
    now = pd_now();
    if (had_signal || now - asked_at >= INTERRUPT_PERIOD) {
      stop_if_interrupted(fanout);
      asked_at = now = pd_now();
    }
    pd_status *ended = check_time(fanout);
    if (ended) pd_direct_abandon(runs, ended);
  }
}

bool pd_semaphore_wait_for(sem_t *semaphore, int64_t duration) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  int64_t nanoseconds = until.tv_nsec + duration;
  until = (struct timespec){until.tv_sec + nanoseconds / PD_SECOND, nanoseconds % PD_SECOND};
  return sem_timedwait(semaphore, &until) == 0;
}

void pd_fanout_wait(pd_fanout *fanout, pd_direct_runs *runs) {
  serve_direct_runs(fanout, runs);
  if (sem_trywait(&fanout->finished) == 0) return;
  while (!pd_semaphore_wait_for(&fanout->finished, INTERRUPT_PERIOD)) stop_if_interrupted(fanout);
}
