// EagerService, for TensorFlow 2 clients.
#include "common/base/system.h"
#include "server/daemon.h"
#include "server/service/eager/service.h"

static pd_eager_service *service;

static pd_status *start(pd_daemon *daemon) {
  return pd_eager_service_new(daemon->runtime, daemon->server, &service);
}

static void tick(PD_UNUSED pd_daemon *daemon) {
  pd_eager_service_expire(service, pd_now());
}

static pd_status *stop(PD_UNUSED pd_daemon *daemon) {
  pd_eager_service_free(service);
  return NULL;
}

const pd_part pd_eager_part = {.start = start, .tick = tick, .stop = stop};
