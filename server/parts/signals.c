// SIGTERM and SIGINT stop the daemon. One that comes while it starts is acted on once it has.
#include <event2/event.h>
#include <signal.h>

#include "common/base/log.h"
#include "server/daemon.h"

static struct watched_signal {
  int number;
  const char *name;
  struct event *event;
} signals[] = {{SIGTERM, "SIGTERM", NULL}, {SIGINT, "SIGINT", NULL}};

void pd_daemon_exit(pd_daemon *daemon, const char *reason) {
  pd_log(PD_LOG_INFO, "%s: shutting down", reason);
  event_base_loopbreak(daemon->events);
}

static void on_signal(evutil_socket_t number, PD_UNUSED short what, void *daemon) {
  for (size_t i = 0; i < PD_COUNT_OF(signals); i++) {
    if (signals[i].number == number) pd_daemon_exit(daemon, signals[i].name);
  }
}

static pd_status *start(pd_daemon *daemon) {
  for (struct watched_signal *own = signals; own < signals + PD_COUNT_OF(signals); own++) {
    own->event = evsignal_new(daemon->events, own->number, on_signal, daemon);
    if (!own->event || event_add(own->event, NULL) != 0)
      return pd_error(PD_INTERNAL, "cannot watch for %s", own->name);
  }
  return NULL;
}

static pd_status *stop(PD_UNUSED pd_daemon *daemon) {
  for (size_t i = 0; i < PD_COUNT_OF(signals); i++) {
    if (signals[i].event) event_free(signals[i].event);
  }
  return NULL;
}

const pd_part pd_signals_part = {.start = start, .stop = stop};
