// The door for TensorFlow 2: tensorflow.eager.EagerService.
//
// A client makes a context on each task, and then queues operations whose results stay here as handles. Under
// ParameterServerStrategy a worker splits each function across tasks, and calls this task's piece, a
// component, once for each step. Tensors go between tasks through WorkerService.RecvTensor.
//
//   CreateContext         Makes the session eager_ID, and replaces a context with that id whose view is not
//                         later. clear_existing_contexts closes all others, but leaves named resources.
//   UpdateContext         Moves to the next view and its cluster. Handles, functions and kernels stay.
//   Enqueue               Runs the items in order. The first that fails ends the call, but not the context.
//   RunComponentFunction  Runs a component in its caller's step. Failing or cancelling it fails that step.
//   WaitQueueDone         Returns at once, since an item is answered only when it is done.
//   KeepAlive             Gives the view. Any call keeps a context alive, and so does one that is running.
//   CloseContext          Ends the context's waits with ABORTED. An older view or an unknown id is ignored.
//
// An unknown context is ABORTED, and an unknown handle INVALID_ARGUMENT, in the words that TensorFlow's
// coordinator looks for. Removing an unknown function succeeds, because clients do that at exit.
//
// A context keeps the plans of its 4,096 most recently used ops, and 64 for each function. An op's stateful
// kernel, such as a seeded stream, lasts as long as the context, and a function's as long as its plan. A
// function goes when it has been removed as often as it was registered. An anonymous variable or table goes
// with its last handle on this task.
#pragma once

#include "server/net/rpc/server.h"
#include "server/runtime/runtime.h"
#include "server/service/coordination/service.h"

typedef struct pd_eager_contexts pd_eager_service;

// Adds its methods to `server`. Free the service after the server, also if this fails.
PD_MUST_USE pd_status *pd_eager_service_new(pd_runtime *runtime, pd_coordination *coordination,
                                            pd_rpc_server *server, pd_eager_service **out_service);
void pd_eager_service_free(pd_eager_service *service);  // accepts NULL

// Closes the contexts whose clients have gone. Call about once a second.
void pd_eager_service_expire(pd_eager_service *service, int64_t now);

// ---- Between the service's own files ----

void pd_handle_enqueue(void *service, pd_rpc_call *call);
void pd_handle_streaming_enqueue(void *service, pd_rpc_call *call);
void pd_handle_run_component(void *service, pd_rpc_call *call);
