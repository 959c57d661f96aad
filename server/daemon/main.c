// The daemon: reads its settings, starts its modules, and keeps house until it is told to stop.
#include <event2/event.h>
#include <event2/thread.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/system.h"
#include "common/base/version.h"
#include "server/daemon/daemon.h"
#include "server/daemon/modules/stop_guard.h"

// They start from the top and stop from the bottom. Each is a pd_NAME_module, defined in modules/.
#define FOR_EACH_MODULE(MODULE)                                                \
  MODULE(process)    /* limits and malloc, before there are threads */         \
  MODULE(limits)     /* the memory budget */                                   \
  MODULE(access)     /* --allow, TLS and --file-root */                        \
  MODULE(s3)         /* --s3-root, and how its buckets are reached */          \
  MODULE(stop_guard) /* signals, and a way out of a stop that is stuck */      \
  MODULE(lifetime)   /* --idle-exit and draining */                            \
  MODULE(runtime)    /* network threads, peers, pool and store */              \
  MODULE(disk)       /* for tables that keep rows on disk */                   \
  MODULE(admission)  /* back-pressure */                                       \
  MODULE(observe)    /* HTTP, and the log of long waits */                     \
  MODULE(collective) /* groups, step sequences and links to members */         \
  MODULE(member)     /* with --etcd: threads and links */                      \
  MODULE(state)      /* loads --state-dir; its stop takes the last snapshot */ \
  MODULE(port)       /* the gRPC port; once it has stopped, nothing runs */    \
  MODULE(worker)     /* WorkerService */                                       \
  MODULE(eager)      /* EagerService and CoordinationService */                \
  MODULE(tables)     /* calls on embedding tables, teams and leases */         \
  MODULE(follower)   /* with --follow or --follow-save: fills the tables */    \
  MODULE(saves)      /* saves and restores that clients coordinate */          \
  MODULE(native)     /* paramd.v1 and Star */                                  \
  MODULE(members)    /* the calls that collectives need */                     \
  MODULE(snapshots)  /* on a timer and on request */                           \
  MODULE(joining)    /* with --etcd: takes part in the cluster */              \
  MODULE(reports)    /* the profiler's services, and what HTTP shows */        \
  MODULE(health)     /* probes the gRPC port */                                \
  MODULE(serving)    /* takes calls; its stop fails those that still wait */   \
  MODULE(systemd)    /* readiness, status and watchdog */

#define MODULE_DECLARATION(name) extern const pd_module pd_##name##_module;
#define MODULE_ADDRESS(name) &pd_##name##_module,
#define MODULE_NAME(name) #name,
FOR_EACH_MODULE(MODULE_DECLARATION)
static const pd_module *const modules[] = {FOR_EACH_MODULE(MODULE_ADDRESS)};
static const char *const module_names[] = {FOR_EACH_MODULE(MODULE_NAME)};

enum { EXIT_BAD_SETTINGS = 2 };

static int report(pd_status *status, int exit_code) {
  if (!status) return EXIT_SUCCESS;
  pd_log(PD_LOG_ERROR, "%s", pd_status_message(status));
  pd_status_release(status);
  return exit_code;
}

static pd_status *configure(pd_daemon *daemon, int argc, char **argv) {
  pd_settings *settings = &daemon->settings;
  PD_TRY(pd_settings_load(argc - 1, argv + 1, environ, settings));
  if (settings->help || settings->version) return NULL;
  pd_log_configure((pd_log_level)settings->log_level, (pd_log_format)settings->log_format);
  if (settings->threads < 0) settings->threads = pd_usable_cores();
  PD_TRY(pd_identity_resolve(settings, getenv("TF_CONFIG"), &daemon->identity));
  for (size_t i = 0; i < PD_COUNT_OF(modules); i++) {
    if (modules[i]->check) PD_TRY(modules[i]->check(daemon));
  }
  return NULL;
}

static void on_tick(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *daemon) {
  for (size_t i = 0; i < PD_COUNT_OF(modules); i++) {
    if (modules[i]->tick) modules[i]->tick(daemon);
  }
}

static pd_status *start_and_serve(pd_daemon *daemon) {
  if (evthread_use_pthreads() != 0 || !(daemon->events = event_base_new()))
    return pd_error(PD_INTERNAL, "cannot set up the event loop");
  for (size_t i = 0; i < PD_COUNT_OF(modules); i++) {
    if (modules[i]->start) PD_TRY(modules[i]->start(daemon));
  }
  daemon->ready = true;
  struct event *tick = event_new(daemon->events, -1, EV_PERSIST, on_tick, daemon);
  bool served =
      tick && event_add(tick, &(struct timeval){1, 0}) == 0 && event_base_dispatch(daemon->events) == 0;
  if (tick) event_free(tick);
  return served ? NULL : pd_error(PD_INTERNAL, "the event loop failed");
}

static int run(pd_daemon *daemon) {
  pd_cancel_init(&daemon->draining);
  pd_cancel_init(&daemon->stopping);
  int exit_code = report(start_and_serve(daemon), EXIT_FAILURE);
  pd_cancel_fire(&daemon->draining, pd_shutting_down());
  for (size_t i = PD_COUNT_OF(modules); i-- > 0;) {
    pd_stop_guard_watch(module_names[i], 0);
    if (modules[i]->stop) exit_code |= report(modules[i]->stop(daemon), EXIT_FAILURE);
  }
  if (daemon->events) event_base_free(daemon->events);
  pd_cancel_destroy(&daemon->stopping);
  pd_cancel_destroy(&daemon->draining);
  return exit_code;
}

static int act(pd_daemon *daemon) {
  const pd_identity *identity = &daemon->identity;
  if (daemon->settings.help) {
    pd_settings_print_help(stdout);
  } else if (daemon->settings.version) {
    puts("paramd " PD_VERSION);
  } else if (daemon->settings.check_config) {
    printf("# The settings are valid: /job:%s/replica:0/task:%d would listen on %s.\n", identity->job,
           identity->task, PD_ADDRESS_TEXT(&identity->listen));
    pd_settings_print(&daemon->settings, stdout);
  } else {
    return run(daemon);
  }
  return EXIT_SUCCESS;
}

int main(int argc, char **argv) {
  pd_daemon daemon = {0};
  int exit_code = report(configure(&daemon, argc, argv), EXIT_BAD_SETTINGS);
  if (exit_code == EXIT_SUCCESS) exit_code = act(&daemon);
  pd_cluster_clear(&daemon.identity.cluster);
  pd_settings_clear(&daemon.settings);
  return exit_code;
}
