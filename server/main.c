// The daemon: reads its settings, puts the layers together, and keeps house until it is told to stop.
#include <event2/event.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "common/base/version.h"
#include "server/identity.h"
#include "server/kernels/kernels.h"
#include "server/kernels/simd/simd.h"
#include "server/kernels/star_run_graph.h"
#include "server/service/native/service.h"
#include "server/service/peers.h"
#include "server/service/standard.h"
#include "server/service/worker_service.h"

enum { EXIT_BAD_SETTINGS = 2, TICKS_BETWEEN_TRIMS = 5, DEFAULT_STEP_TIMEOUT = 60 };
#define SHUTDOWN_GRACE (2 * PD_SECOND)
// Long enough for the slowest worker of a step to come for its tensors.
#define OWNERLESS_STEP_LIMIT (1800 * PD_SECOND)

typedef struct daemon_state {
  pd_identity identity;
  pd_rpc *rpc;
  pd_peers *peers;
  pd_runtime *runtime;
  pd_rpc_server *server;
  pd_worker_service *worker;
  pd_native_service *native;
  pd_cancel stopping;
  struct event_base *events;
  struct event *terminate, *interrupt, *tick;
  unsigned ticks;
} daemon_state;

// Before any other thread starts, so that they all inherit it.
static void prepare_process(void) {
  signal(SIGPIPE, SIG_IGN);
  pd_flush_denormals();
  pd_set_memory_budget(pd_usable_memory());
  // After one EMFILE gRPC never accepts a connection again.
  struct rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) == 0)
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
  // gRPC allocates and frees a message's worth of buffers for each call. Returning them to the system would
  // cost a page fault for every 4 KiB of the next.
  mallopt(M_MMAP_THRESHOLD, 16 * PD_MIB);
  mallopt(M_TRIM_THRESHOLD, 64 * PD_MIB);
  mallopt(M_TOP_PAD, 16 * PD_MIB);
}

static void on_signal(evutil_socket_t number, PD_UNUSED short what, void *context) {
  pd_log(PD_LOG_INFO, "%s: shutting down", number == SIGTERM ? "SIGTERM" : "SIGINT");
  event_base_loopbreak(((daemon_state *)context)->events);
}

static void on_tick(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *context) {
  daemon_state *daemon = context;
  pd_peers_check(daemon->peers);
  pd_shared_steps_expire(&daemon->native->native.steps, pd_now());
  pd_steps_expire(&daemon->runtime->steps, pd_now() - OWNERLESS_STEP_LIMIT);
  if (++daemon->ticks % TICKS_BETWEEN_TRIMS == 0) pd_block_trim();
}

static pd_status *watch_events(daemon_state *daemon) {
  daemon->events = event_base_new();
  if (daemon->events) {
    daemon->terminate = evsignal_new(daemon->events, SIGTERM, on_signal, daemon);
    daemon->interrupt = evsignal_new(daemon->events, SIGINT, on_signal, daemon);
    daemon->tick = event_new(daemon->events, -1, EV_PERSIST, on_tick, daemon);
  }
  bool watching = daemon->terminate && daemon->interrupt && daemon->tick &&
                  event_add(daemon->terminate, NULL) == 0 && event_add(daemon->interrupt, NULL) == 0 &&
                  event_add(daemon->tick, &(struct timeval){1, 0}) == 0;
  return watching ? NULL : pd_error(PD_INTERNAL, "cannot set up the event loop");
}

static pd_status *start(daemon_state *daemon, const pd_settings *settings) {
  pd_identity *identity = &daemon->identity;
  int threads = settings->threads > 0 ? settings->threads : pd_usable_cores();
  pd_cancel_init(&daemon->stopping);
  PD_TRY(watch_events(daemon));
  // gRPC's threads hand its one poller back and forth, so each further one makes every call cost more.
  PD_TRY(pd_rpc_new((threads + 1) / 2, &daemon->rpc));
  PD_TRY(pd_peers_new(daemon->rpc, &daemon->peers));
  pd_runtime_spec spec = {.job = identity->job,
                          .task = identity->task,
                          .cluster = &identity->cluster,
                          .device_count = PD_MAX(settings->devices, 1),
                          .threads = threads,
                          .op_families = pd_op_families,
                          .transport = pd_peers_transport(daemon->peers)};
  PD_TRY(pd_runtime_new(&spec, &daemon->runtime));
  PD_TRY(pd_rpc_server_new(daemon->rpc, pd_refuse_method, &daemon->server));
  PD_TRY(pd_worker_service_new(daemon->runtime, daemon->server, &daemon->worker));
  PD_TRY(pd_rpc_server_listen(daemon->server, &identity->listen));
  pd_native_options native = {
      identity->listen, threads,
      (settings->step_timeout > 0 ? settings->step_timeout : DEFAULT_STEP_TIMEOUT) * PD_SECOND};
  native.star_address.port = PD_MAX(settings->star_port, 0);
  PD_TRY(pd_native_service_new(daemon->runtime, daemon->server, &native, &daemon->native));
  PD_TRY(pd_add_health_service(daemon->server, &daemon->stopping));
  PD_TRY(pd_add_reflection_service(daemon->server));
  PD_TRY(pd_rpc_server_start(daemon->server));
  pd_log(
      PD_LOG_INFO,
      "paramd " PD_VERSION
      " is /job:%s/replica:0/task:%d (devices: %d, threads: %d, kernels: %s, Star port: %d), listening on %s",
      identity->job, identity->task, spec.device_count, threads, pd_simd->name,
      daemon->native->star_address.port, PD_ADDRESS_TEXT(&identity->listen));
  return NULL;
}

// Also after a failed start.
static void stop(daemon_state *daemon) {
  // UNAVAILABLE tells TensorFlow that the ps was pre-empted, and that it may come back.
  pd_cancel_fire(&daemon->stopping, pd_error(PD_UNAVAILABLE, "paramd is shutting down"));
  if (daemon->runtime)
    pd_steps_shut_down(&daemon->runtime->steps, pd_status_retain(pd_cancel_reason(&daemon->stopping)));
  pd_rpc_server_free(daemon->server, SHUTDOWN_GRACE);
  pd_native_service_free(daemon->native, SHUTDOWN_GRACE);
  pd_worker_service_free(daemon->worker);
  if (daemon->runtime) pd_steps_wait_until_released(&daemon->runtime->steps);
  pd_star_run_graph_close_clients();
  pd_peers_free(daemon->peers);
  pd_rpc_free(daemon->rpc);
  pd_runtime_free(daemon->runtime);
  pd_cancel_destroy(&daemon->stopping);
  struct event *events[] = {daemon->terminate, daemon->interrupt, daemon->tick};
  for (size_t i = 0; i < PD_COUNT_OF(events); i++) {
    if (events[i]) event_free(events[i]);
  }
  if (daemon->events) event_base_free(daemon->events);
}

static int report(pd_status *status, int exit_code) {
  if (!status) return EXIT_SUCCESS;
  pd_log(PD_LOG_ERROR, "%s", pd_status_message(status));
  pd_status_release(status);
  return exit_code;
}

int main(int argc, char **argv) {
  pd_settings settings;
  pd_status *status = pd_settings_parse(argc - 1, argv + 1, &settings);
  if (status) return report(status, EXIT_BAD_SETTINGS);
  if (settings.help) pd_settings_print_help(stdout);
  if (settings.version) puts("paramd " PD_VERSION);
  if (settings.help || settings.version) return EXIT_SUCCESS;

  daemon_state daemon = {0};
  int exit_code =
      report(pd_identity_resolve(&settings, getenv("TF_CONFIG"), &daemon.identity), EXIT_BAD_SETTINGS);
  if (exit_code == EXIT_SUCCESS) {
    prepare_process();
    exit_code = report(start(&daemon, &settings), EXIT_FAILURE);
    if (exit_code == EXIT_SUCCESS) event_base_dispatch(daemon.events);
    stop(&daemon);
  }
  pd_cluster_clear(&daemon.identity.cluster);
  return exit_code;
}
