// The door for TensorFlow's graph mode: tensorflow.WorkerService.
//
//   GetStatus            The CPU devices. Their incarnations change at each start.
//   CreateWorkerSession  isolate_session_state gives private variables. A propagated cluster renames the
//                        task and its peers for that session. A master's new incarnation drops its older
//                        sessions.
//   RegisterGraph        A graph is checked and compiled once. Errors name the node.
//   RunGraph             Takes partial runs and store_errors_in_response_body. Cancelling it fails the step.
//   RecvTensor           Waits for the tensor, also before its step has started. Cancelling spares the step.
//   CleanupGraph         Drops a step's tensors, and ends its waits with ABORTED.
//   CleanupAll           Clears the named containers, or else the default one, which is named after the job.
//                        Embedding tables stay, since they may be another job's.
//   MarkRecvFinished     Is accepted, and sent to peers that ask for it.
//
// An unknown session, graph handle or incarnation is ABORTED, on which MonitoredTrainingSession recovers. So
// is a repeat of one of the last 100,000 request ids.
#pragma once

#include "server/net/rpc/server.h"
#include "server/runtime/runtime.h"
#include "server/service/worker/request_ids.h"

typedef struct pd_worker_service {
  pd_runtime *runtime;
  pd_request_ids request_ids;
  pthread_mutex_t mutex;       // guards the next
  pd_hash_table partial_runs;  // by step id
} pd_worker_service;

// Adds its methods to `server`. Free the service after the server, also if this fails.
PD_MUST_USE pd_status *pd_worker_service_new(pd_runtime *runtime, pd_rpc_server *server,
                                             pd_worker_service **out_service);
void pd_worker_service_free(pd_worker_service *service);  // accepts NULL

// ---- Between the service's own files ----

// ABORTED, on which TensorFlow registers its graphs again.
PD_NEW_ERROR pd_status *pd_unknown_graph(pd_bytes handle);

void pd_handle_run_graph(void *service, pd_rpc_call *rpc);
void pd_handle_recv_tensor(void *service, pd_rpc_call *call);

// End partial runs that no call will finish: that of one step, or those of closed sessions, or all.
void pd_abandon_partial_run(pd_worker_service *service, int64_t step_id);
void pd_abandon_partial_runs(pd_worker_service *service, bool all);
