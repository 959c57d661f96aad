#include "server/net/rpc/traffic.h"

// By the method's own name, which means the same in every service that has it. Any other is PD_RPC_SMALL.
static const struct {
  pd_rpc_traffic traffic;
  const char *const names[32];
} kinds[] = {
    {PD_RPC_BULK,
     {"RunGraph", "RegisterGraph", "Enqueue", "RunComponentFunction", "CreateContext", "UpdateContext"}},
    {PD_RPC_SESSION, {"StreamingEnqueue"}},
    {PD_RPC_CONTROL, {"GetStatus",    "GetReport",        "Check",           "KeepAlive",
                      "CleanupGraph", "CleanupAll",       "DeregisterGraph", "DeleteWorkerSession",
                      "CloseContext", "MarkRecvFinished", "ListGraphs",      "ListVariables",
                      "Snapshot",     "StartProfile",     "StopProfile",     "CollectProfile",
                      "Terminate",    "FollowSequence",   "ListSequences",   "RegisterTask",
                      "Heartbeat",    "ResetTask",        "GetTaskState"}},
};

pd_rpc_traffic pd_traffic_of(const char *path) {
  const char *name = strrchr(path, '/') + 1;
  for (size_t i = 0; i < PD_COUNT_OF(kinds); i++) {
    for (const char *const *known = kinds[i].names; *known; known++) {
      if (strcmp(name, *known) == 0) return kinds[i].traffic;
    }
  }
  return PD_RPC_SMALL;
}
