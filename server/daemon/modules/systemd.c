// Tells systemd that the daemon is ready, what it is doing, that it is alive and that it is stopping.
// The protocol is that of sd_notify(3), which systemd keeps stable so that programs need not link its
// library.
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "server/daemon/modules/health.h"
#include "server/daemon/modules/member.h"
#include "server/runtime/runtime.h"

enum { FEEDS_IN_A_WATCHDOG_PERIOD = 4, MAX_STATUS = 512 };

static struct {
  bool is_listening, has_said_ready;
  pd_cancel_hook on_draining;
  char status[MAX_STATUS];  // the last that was sent
  uint64_t runs_at_last_tick;
} manager;

// Sends one datagram, from any thread. Returns 0 or an errno.
PD_PRINTF(1, 2) static int notify(const char *format, ...) {
  const char *name = getenv("NOTIFY_SOCKET");
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  if (!name || (name[0] != '/' && name[0] != '@') || strlen(name) >= sizeof address.sun_path) return EINVAL;
  memcpy(address.sun_path, name, strlen(name));
  if (name[0] == '@') address.sun_path[0] = 0;  // It is an abstract socket.
  socklen_t address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name));

  char message[2 * MAX_STATUS];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);

  int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (sender < 0) return errno;
  ssize_t sent =
      sendto(sender, message, strlen(message), MSG_NOSIGNAL, (struct sockaddr *)&address, address_size);
  int error = sent < 0 ? errno : 0;
  close(sender);
  return error;
}

// Returns false if systemd expects no signs of life from this process.
static bool find_watchdog_period(uint64_t *out_microseconds) {
  const char *period = getenv("WATCHDOG_USEC"), *watched = getenv("WATCHDOG_PID");
  uint64_t pid = (uint64_t)getpid();
  if (watched && !pd_text_to_number(pd_bytes_of(watched), INT32_MAX, &pid)) return false;
  return pid == (uint64_t)getpid() && period &&
         pd_text_to_number(pd_bytes_of(period), INT64_MAX, out_microseconds) && *out_microseconds > 0;
}

static void feed_watchdog(void) {
  notify("WATCHDOG=1");
}

static void on_draining(PD_UNUSED pd_cancel_hook *hook, PD_UNUSED pd_status *reason) {
  notify("STOPPING=1\nSTATUS=Shutting down");
}

static void describe(pd_daemon *daemon, char *status) {
  const pd_identity *identity = &daemon->identity;
  pd_steps_activity activity = pd_steps_get_activity(&daemon->runtime->steps);
  pd_status *failure = pd_health_check(daemon);
  if (!failure) failure = pd_daemon_check_caught_up(daemon);
  if (failure) {
    snprintf(status, MAX_STATUS, "Not serving: %s", pd_status_message(failure));
  } else {
    snprintf(status, MAX_STATUS, "Serving /job:%s/task:%d on %s: %zu runs/s, %zu steps under way, %zu MiB",
             identity->job, identity->task, PD_ADDRESS_TEXT(&identity->listen),
             (size_t)(activity.runs - manager.runs_at_last_tick), activity.held, pd_live_bytes() / PD_MIB);
  }
  manager.runs_at_last_tick = activity.runs;
  pd_status_release(failure);
  // A line break in a job's name would start another assignment.
  for (char *at = status; *at; at++) {
    if ((uint8_t)*at < ' ') *at = '?';
  }
  pd_text_make_utf8(status, strlen(status));
}

// A member of a cluster is ready once it has caught up. That takes as long as its data needs, so systemd is
// asked for more time meanwhile.
static void say_if_ready(pd_daemon *daemon) {
  pd_status *lack = pd_daemon_check_caught_up(daemon);
  manager.has_said_ready = !lack;
  pd_status_release(lack);
  describe(daemon, manager.status);
  int error = notify("%s\nSTATUS=%s", manager.has_said_ready ? "READY=1" : "EXTEND_TIMEOUT_USEC=10000000",
                     manager.status);
  if (error) pd_log(PD_LOG_WARNING, "cannot notify %s: %s", getenv("NOTIFY_SOCKET"), strerror(error));
}

static pd_status *start(pd_daemon *daemon) {
  if (!getenv("NOTIFY_SOCKET")) return NULL;
  uint64_t microseconds;
  if (find_watchdog_period(&microseconds)) {
    microseconds = PD_MIN(microseconds / FEEDS_IN_A_WATCHDOG_PERIOD + 1, PD_SECOND / PD_MICROSECOND);
    pd_health_watch((int64_t)microseconds * PD_MICROSECOND, feed_watchdog);
  } else {
    pd_health_watch(PD_SECOND, NULL);
  }
  say_if_ready(daemon);
  manager.is_listening = true;
  pd_cancel_add_or_run(&daemon->draining, &manager.on_draining, on_draining);
  return NULL;
}

static void tick(pd_daemon *daemon) {
  if (!manager.is_listening || pd_cancel_reason(&daemon->draining)) return;
  if (!manager.has_said_ready) {
    say_if_ready(daemon);
    return;
  }
  char status[MAX_STATUS];
  describe(daemon, status);
  if (strcmp(status, manager.status) == 0) return;
  memcpy(manager.status, status, sizeof status);
  notify("STATUS=%s", status);
}

const pd_module pd_systemd_module = {.start = start, .tick = tick};
