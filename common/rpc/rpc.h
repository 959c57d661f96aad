// The network threads on which gRPC runs. gRPC core's API changes between releases, so its types stay inside
// this folder.
//
// Each thread polls one completion queue and runs the handlers and callbacks that come out of it. They must
// not block.
#pragma once

#include "common/base/status.h"

typedef struct pd_rpc pd_rpc;

// Protobuf, and so TensorFlow, cannot parse a larger message.
#define PD_RPC_MAX_MESSAGE ((size_t)INT32_MAX)

PD_MUST_USE pd_status *pd_rpc_new(int threads, pd_rpc **out_rpc);

// Waits for the callbacks of client calls, then joins the threads. Free servers first. Accepts NULL.
void pd_rpc_free(pd_rpc *rpc);
