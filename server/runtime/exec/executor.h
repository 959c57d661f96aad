// Runs a plan as dataflow.
//
// One thread at a time drives a run: it takes ready nodes, runs the cheap ones itself, and propagates. So the
// counters need no atomics and the frames no locks. A node that has been measured as expensive goes to the
// pool, and an asynchronous one is started and left. When either completes, its thread becomes the driver if
// there is none, and otherwise leaves the completion in the driver's inbox. Nobody ever waits for the driver.
//
// A mover is an expensive node on a resource or with a large input, such as a gather or an update. It mostly
// moves bytes that the driver has just received or will send, and on another core that costs up to half as
// much again. So the driver runs movers too, if together they were brief in the plan's last run, their inputs
// have not grown, and its thread has time to spare.
//
// All nodes complete in the same way: record the time, check the outputs, release the inputs, propagate. The
// run ends when no node is ready or in flight. The first error fails the step, which ends its waits; no new
// node starts, and the run ends with that error once those in flight are back.
#pragma once

#include "server/runtime/graph/plan.h"
#include "server/store/store.h"
#include "server/trace/waiting.h"

typedef struct pd_node_event {
  const pd_node *node;
  int64_t start, end;
  const pd_context *context;  // with its outputs, and the inputs that it did not take
} pd_node_event;

typedef struct pd_run_options {
  // All three must outlive the run.
  pd_plan *plan;
  pd_session *session;
  pd_step *step;
  pd_call_frame *call_frame;  // optional; likewise
  pd_run_store *run_store;    // the caller's, for a nested run; else NULL
  pd_context *caller;         // the asynchronous kernel that starts a nested run; else NULL
  // Called exactly once, on any thread, possibly before pd_run_start returns. Owns `status`.
  void (*done)(void *context, pd_status *status);
  // Optional. Called for each node that ran, also in nested runs, on the thread where it ended.
  void (*observe)(void *context, const pd_node_event *event);
  // Optional. Called on any thread, each time that a node, also of a nested run, may have to wait for another
  // call or task.
  void (*on_wait)(void *context);
  void *context;
} pd_run_options;

// Drives the run on this thread for as long as its nodes are cheap.
void pd_run_start(const pd_run_options *options);

// For an asynchronous kernel, before it can finish: lists it among the waits until pd_context_finish. The
// node, op and step are filled in. A second call replaces the first.
void pd_context_waits_for(pd_context *context, pd_wait_facts facts);

// That wait, for a kernel that changes its peer, or ends it early so as to free its key.
pd_waiting *pd_context_waiting(pd_context *context);

// As pd_context_waits_for, with the resource's name as the key.
void pd_context_waits_on(pd_context *context, const char *kind, pd_resource *resource);
