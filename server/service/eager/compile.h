// Finds or compiles the program for an operation.
//
// An op becomes a graph of one node between _Arg and _Retval nodes, so it runs on the executor like any other
// and takes its kernel from the same caches.
#pragma once

#include "server/service/eager/context.h"

// Gives a new reference. With `may_block` false it returns pd_would_block() rather than compile a function.
// Errors: those of pd_plan_compile; NOT_FOUND for an unknown name; UNIMPLEMENTED for the work of a worker.
PD_MUST_USE pd_status *pd_program_for(pd_eager_context *context, const pd_operation *operation,
                                      bool may_block, pd_program *out_program);

// Consumes `status`, and returns it with what to do about an operation that only a worker can run.
PD_NEW_ERROR pd_status *pd_refer_to_worker(pd_status *status);
