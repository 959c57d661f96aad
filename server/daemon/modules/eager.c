// EagerService and CoordinationService, for TensorFlow 2 clients.
#include "common/base/system.h"
#include "server/daemon/daemon.h"
#include "server/service/eager/service.h"

static pd_status *start(pd_daemon *daemon) {
  PD_TRY(pd_coordination_new(daemon->rpc, daemon->server, &daemon->stopping, &daemon->coordination));
  return pd_eager_service_new(daemon->runtime, daemon->coordination, daemon->server, &daemon->eager);
}

static void tick(pd_daemon *daemon) {
  pd_eager_service_expire(daemon->eager, pd_now());
  pd_coordination_check(daemon->coordination, pd_now());
}

static pd_status *stop(pd_daemon *daemon) {
  pd_eager_service_free(daemon->eager);
  pd_coordination_free(daemon->coordination);
  return NULL;
}

const pd_module pd_eager_module = {.start = start, .tick = tick, .stop = stop};
