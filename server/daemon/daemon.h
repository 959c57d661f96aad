// The daemon is a list of modules, which main.c starts in order and stops in reverse.
//
// All of a module's functions are optional, and run on the main thread. What later modules need from it is in
// pd_daemon; the rest of its state is private to its file in modules/.
#pragma once

#include "common/base/cancel.h"
#include "server/daemon/identity.h"

// Each is NULL if it is off.
typedef struct pd_access {
  struct pd_allow_list *allow;             // for HTTP and the gate
  struct pd_gate *gate;                    // for gRPC and Star
  struct pd_tls *server_tls, *client_tls;  // the second is for calls to other tasks
} pd_access;

typedef struct pd_daemon {
  pd_settings settings;
  pd_identity identity;
  struct event_base *events;  // the main thread's loop, which runs once all modules have started
  atomic_bool ready;          // all modules have started
  bool is_exiting;            // it has been told to stop; only for the main thread
  pd_cancel draining;         // fires after that, once it has handed its partitions over
  pd_cancel stopping;         // fires when calls that still wait are to fail

  pd_access access;
  struct pd_rpc *rpc;
  struct pd_peers *peers;
  struct pd_runtime *runtime;
  struct pd_snapshots *snapshots;  // NULL without --state-dir
  struct pd_member *member;        // NULL without --etcd
  struct pd_rpc_server *server;
  struct pd_worker_service *worker;
  struct pd_coordination *coordination;
  struct pd_eager_contexts *eager;
  struct pd_table_service *tables;
  struct pd_follower *follower;  // NULL without --follow or --follow-save
  struct pd_native_service *native;
} pd_daemon;

typedef struct pd_module {
  // Refuses bad settings, and changes nothing. Comes before any start, and is all that --check-config runs.
  pd_status *(*check)(const pd_daemon *daemon);
  pd_status *(*start)(pd_daemon *daemon);
  // Each second.
  void (*tick)(pd_daemon *daemon);
  // Also if this module failed to start, or was never started. An error makes the exit code 1.
  pd_status *(*stop)(pd_daemon *daemon);
} pd_module;

// UNAVAILABLE, which tells TensorFlow that the ps was pre-empted, and that it may come back.
PD_NEW_ERROR pd_status *pd_shutting_down(void);

// Logs the reason, drains and leaves the main loop. From that loop only.
void pd_daemon_exit(pd_daemon *daemon, const char *reason);

// Fails the calls that still wait, and all later steps. From any thread.
void pd_daemon_fail_calls(pd_daemon *daemon);

// Takes the last snapshot, if the daemon keeps any. Later calls only give the outcome again. For the main
// thread, or for the stop guard while that is stuck.
PD_MUST_USE pd_status *pd_daemon_save_last(pd_daemon *daemon);
