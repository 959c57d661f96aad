#include "server/daemon/modules/stop_guard.h"

#include <event2/event.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/loop.h"
#include "common/base/system.h"

enum {
  PATIENCE_SECONDS = 10,  // For one stage. None waits for its callers for more than 2 s.
  SECONDS_TO_FAIL_CALLS = 2,
};

static const int signal_numbers[] = {SIGTERM, SIGINT, SIGHUP};
static const struct timeval one_second = {1, 0};

static struct {
  pd_loop *loop;
  struct event *signals[PD_COUNT_OF(signal_numbers)], *each_second;  // These run on that loop.
  struct event *signalled;                                           // This runs on the main loop.
  atomic_int last_signal, unhandled_signals;

  pthread_mutex_t mutex;  // Guards the rest.
  bool is_watching;
  const char *stage;
  int64_t seconds_left;  // It is counted down, so that a pause of the whole process does not use it up.
} guard = {.mutex = PTHREAD_MUTEX_INITIALIZER};

// ---- A stop that is stuck ----

static void watch_locked(const char *stage, int64_t extra_time) {
  if (!guard.is_watching) event_add(guard.each_second, &one_second);
  guard.is_watching = true;
  guard.stage = stage;
  guard.seconds_left = PATIENCE_SECONDS + extra_time / PD_SECOND;
}

void pd_stop_guard_watch(const char *stage, int64_t extra_time) {
  pthread_mutex_lock(&guard.mutex);
  if (guard.each_second) watch_locked(stage, extra_time);
  pthread_mutex_unlock(&guard.mutex);
}

static void *fail_calls(void *daemon) {
  pd_daemon_fail_calls(daemon);
  return NULL;
}

// No update may be answered once the snapshot has begun. Another thread sees to that, since it may get stuck
// on whatever holds up the main one.
static void fail_calls_if_possible(pd_daemon *daemon) {
  pthread_t thread;
  pd_status *status = pd_thread_start(&thread, "pd-fail-calls", fail_calls, daemon);
  if (!status) pthread_timedjoin_np(thread, NULL, &(struct timespec){time(NULL) + SECONDS_TO_FAIL_CALLS, 0});
  pd_status_release(status);
}

static void save_and_exit(pd_daemon *daemon, const char *stage) {
  pd_log(PD_LOG_WARNING, "the stop is stuck at '%s', and goes on without it", stage);
  if (!pd_cancel_reason(&daemon->stopping)) fail_calls_if_possible(daemon);
  pd_status *status = pd_daemon_save_last(daemon);
  if (status) pd_log(PD_LOG_ERROR, "%s", pd_status_message(status));
  _exit(status || !daemon->ready ? EXIT_FAILURE : EXIT_SUCCESS);
}

// It keeps the mutex to the end, so a main thread that comes free stops at its next stage.
static void count_down(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *context) {
  pd_daemon *daemon = context;
  pthread_mutex_lock(&guard.mutex);
  // Loading the state may take long, and a signal that comes meanwhile is acted on afterwards.
  bool is_starting = !daemon->ready && !pd_cancel_reason(&daemon->draining);
  if (guard.stage && !is_starting && --guard.seconds_left <= 0) save_and_exit(daemon, guard.stage);
  pthread_mutex_unlock(&guard.mutex);
}

// ---- Signals ----

static void pass_on_signal(evutil_socket_t number, PD_UNUSED short what, PD_UNUSED void *unused) {
  pthread_mutex_lock(&guard.mutex);
  if (!guard.is_watching) watch_locked("main loop", 0);
  guard.seconds_left = PD_MIN(guard.seconds_left, PATIENCE_SECONDS);  // A second signal ends the drain.
  pthread_mutex_unlock(&guard.mutex);
  guard.last_signal = number;
  guard.unhandled_signals++;
  event_active(guard.signalled, 0, 0);
}

static void act_on_signals(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *daemon) {
  for (int count = atomic_exchange(&guard.unhandled_signals, 0); count > 0; count--) {
    int number = guard.last_signal;
    pd_daemon_exit(daemon, number == SIGTERM ? "SIGTERM" : number == SIGINT ? "SIGINT" : "SIGHUP");
  }
}

static bool is_under_nohup(void) {
  struct sigaction current;
  return sigaction(SIGHUP, NULL, &current) == 0 && current.sa_handler == SIG_IGN;
}

// For the calling thread, and those that it starts later.
static void mask_signals(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  for (size_t i = 0; i < PD_COUNT_OF(signal_numbers); i++) sigaddset(&signals, signal_numbers[i]);
  pthread_sigmask(how, &signals, NULL);
}

static void receive_signals(PD_UNUSED void *unused) {
  mask_signals(SIG_UNBLOCK);
}

// ---- The module ----

static pd_status *start(pd_daemon *daemon) {
  // The kernel may pick any thread that does not block a signal, and TSan loses one that comes to gRPC's.
  mask_signals(SIG_BLOCK);
  PD_TRY(pd_loop_new("pd-stop-guard", &guard.loop));
  struct event_base *base = pd_loop_base(guard.loop);
  guard.signalled = event_new(daemon->events, -1, 0, act_on_signals, daemon);
  guard.each_second = event_new(base, -1, EV_PERSIST, count_down, daemon);
  if (!guard.signalled || !guard.each_second) return pd_out_of_memory();
  for (size_t i = 0; i < PD_COUNT_OF(signal_numbers); i++) {
    if (signal_numbers[i] == SIGHUP && is_under_nohup()) continue;
    // Freeing the event puts this back, so that one more signal does not kill the process as it ends.
    signal(signal_numbers[i], SIG_IGN);
    guard.signals[i] = evsignal_new(base, signal_numbers[i], pass_on_signal, NULL);
    if (!guard.signals[i] || event_add(guard.signals[i], NULL) != 0)
      return pd_error(PD_INTERNAL, "cannot watch for signals");
  }
  pd_loop_call(guard.loop, receive_signals, NULL);
  return NULL;
}

static void free_events(PD_UNUSED void *unused) {
  for (size_t i = 0; i < PD_COUNT_OF(signal_numbers); i++) {
    if (guard.signals[i]) event_free(guard.signals[i]);
  }
  if (guard.signalled) event_free(guard.signalled);
  if (guard.each_second) event_free(guard.each_second);
  guard.each_second = NULL;
}

static pd_status *stop(PD_UNUSED pd_daemon *daemon) {
  if (guard.loop) pd_loop_call(guard.loop, free_events, NULL);
  pd_loop_free(guard.loop);
  return NULL;
}

const pd_module pd_stop_guard_module = {.start = start, .stop = stop};
