#include "server/service/worker/refusals.h"

#include "common/base/text.h"

pd_status *pd_refuse_method(pd_bytes path) {
  pd_bytes rest = path;
  if (pd_text_skip(&rest, "/tensorflow.CoordinationService/")) {
    return pd_error(
        PD_UNIMPLEMENTED,
        "paramd's coordination service has no %.*s: it serves the states of tasks and single keys, "
        "which is all that ParameterServerStrategy uses. Make a TensorFlow task the service's leader",
        PD_BYTES_ARGS(rest));
  }
  if (pd_text_skip(&rest, "/tensorflow.MasterService/") ||
      pd_text_skip(&rest, "/tensorflow.grpc.MasterService/")) {
    return pd_error(PD_UNIMPLEMENTED,
                    "paramd is not a session master: point the session at a TensorFlow worker of the "
                    "same cluster, as in tf.compat.v1.Session(\"grpc://WORKER_HOST:PORT\")");
  }
  return pd_error(PD_UNIMPLEMENTED, "paramd does not serve %.*s", PD_BYTES_ARGS(path));
}
