// How libparamd works inside.
//
// A call is submitted to whichever path is up, or waits while a thread of the client's own connects. Each
// submission is one attempt, and ends in pd_call_attempt_ended. Only an attempt that certainly ran nothing,
// because the daemon did not know the handle, is followed by another.
//
// All clients of a process share a few threads: one for gRPC, and libevent loops for Star and for deadlines.
#pragma once

#include "client/lib/blocking_rpc.h"
#include "client/lib/direct.h"
#include "client/lib/result.h"
#include "client/lib/scope.h"
#include "common/base/hash_table.h"
#include "common/cluster/address.h"
#include "common/star/connection.h"
#include "paramd/v1/paramd.pb-c.h"

// What a client's calls on one collective key give as their previous step id.
typedef struct pd_sequence_mark {
  struct pd_sequence_mark *next;
  int64_t key;
  _Atomic int64_t previous_step_id;
} pd_sequence_mark;

// A hash of a client's address and certificates. Clients that have the same one lead to the same daemon.
typedef struct pd_daemon_key {
  uint64_t low, high;
} pd_daemon_key;

// Where the daemon's Star port was found.
typedef struct pd_star_port {
  pd_address address;
  uint64_t incarnation;
} pd_star_port;

// See cluster/cluster.h.
typedef struct pd_cluster pd_cluster;
typedef struct pd_cluster_hold pd_cluster_hold;

struct pd_client {
  // Read-only.
  pd_address address;
  pd_daemon_key daemon_key;
  pd_path wanted_path;
  int64_t connect_timeout;
  const pd_tls *tls;
  pd_tls *owned_tls;  // `tls` if the client must free it, else NULL
  pd_rpc_channel *channel;
  pd_loop *loop;

  atomic_int refs;  // its user, and its subgraphs
  pd_cancel closing;
  atomic_bool is_welcome;     // the daemon has answered, and has not been UNAVAILABLE since
  atomic_bool was_reached;    // it has answered at some time
  atomic_bool was_silent;     // it was given up on when it was last asked whether it is a cluster's member
  _Atomic int64_t failed_at;  // when a call last passed it over for another follower, or 0

  pd_cluster_hold *clusters;  // those that it has been the first address of; cluster.c guards the list

  pthread_mutex_t mutex;  // guards the rest; taken before a Star connection's
  pd_path path;           // PD_PATH_AUTO while there is no connection
  bool connecting;
  pd_list waiting;      // calls that wait for the connection
  pd_status *obstacle;  // why the latest attempt to reach the daemon failed; NULL after a success
  pd_star_connection *star;
  pd_hash_table star_calls;
  uint32_t last_star_id;
  pd_star_port star_port;
  pd_direct_pool direct;
  pd_sequence_mark *marks;
  int farewells;  // calls that nobody waits for, but which get a moment to finish before closing
  int busy;  // what closing must wait for: calls, posted tasks, the connecting thread and the Star connection
  pthread_cond_t idle;

  pd_call *receiving;  // the call whose payload is being read; only the loop uses it
};

struct pd_subgraph {
  atomic_int refs;  // its user, and its calls
  pd_client *client;
  char *handle;
  pd_writer registration;  // a RegisterGraphRequest; empty if somebody else registered it
  pd_sequence_mark *mark;  // the client's; NULL without a collective key
  size_t fetch_count;      // 0 if somebody else registered it
  int64_t timeout_ms;      // of deregistering
};

struct pd_call {
  atomic_int refs;  // the run, its user, and a posted cancellation
  pd_subgraph *subgraph;
  pd_run_spec spec;
  pd_done_fn *done;
  pd_result *result;
  pd_cancel cancel;
  pd_scope *scope;  // retained, or NULL
  pd_cancel_hook on_closing, on_scope_cancelled, on_cancel;
  pd_task withdrawal;
  struct event *deadline;
  bool registered_again;
  int64_t previous_step_id;

  // Under the client's mutex.
  pd_link waiting;
  pd_hash_entry star_entry;
  uint32_t star_id;  // 0 unless it is among the Star calls

  // How far a gRPC attempt has got in sending the feeds.
  size_t next_feed;
  pd_outgoing feed;
};

// ---- client.c ----

void pd_client_release(pd_client *client);

// Counts something that closing waits for. Fails once the client is closed.
PD_MUST_USE pd_status *pd_client_begin_work(pd_client *client);
void pd_client_end_work(pd_client *client);

// Counts a farewell, such as the deletion of a temporary table that has been closed.
void pd_client_count_farewell(pd_client *client, int change);

// Waits until there is none, but only briefly.
void pd_client_await_farewells(pd_client *client);

static inline bool pd_is_same_daemon(const pd_client *a, const pd_client *b) {
  return a->daemon_key.low == b->daemon_key.low && a->daemon_key.high == b->daemon_key.high;
}

// Starts an attempt, or queues the call for the connection.
void pd_client_submit(pd_client *client, pd_call *call);

// ---- ask.c ----

// A thread's wait for the daemon, which closing the client ends and waits for.
typedef struct pd_client_wait {
  pd_client *client;
  pd_scope *scope;  // inside the thread's
  pd_cancel_hook on_closing;
} pd_client_wait;

// `wait` must stay where it is until it has ended.
PD_MUST_USE pd_status *pd_client_begin_wait(pd_client *client, int64_t timeout_ms, pd_client_wait *wait);
void pd_client_end_wait(pd_client_wait *wait);

// Waits for the daemon for up to the client's `connect_timeout`, and gives its status. `out_peer` is
// optional, and its host becomes the numeric address that answered.
PD_MUST_USE pd_status *pd_client_reach(const pd_client_wait *wait, pd_arena *arena, pd_address *out_peer,
                                       Paramd__V1__GetStatusResponse **out_status);

// Why the latest attempt to reach the daemon failed, or NULL if it succeeded.
PD_MUST_USE pd_status *pd_client_obstacle(pd_client *client);

// Consumes `status`. If it is a time-out while the daemon cannot be reached, adds the reason for that.
PD_MUST_USE pd_status *pd_client_explain_timeout(pd_client *client, pd_status *status);

// pd_client_ask for a request that is already serialised.
PD_MUST_USE pd_status *pd_client_ask_raw(pd_client *client, const char *method, const pd_writer *request,
                                         int64_t timeout_ms, pd_rpc_reply reply);

// ---- call.c ----

// Refuses only what could not be put on the wire. The daemon checks the rest.
PD_MUST_USE pd_status *pd_run_spec_check(const pd_run_spec *spec);

// Consumes `status`.
void pd_call_attempt_ended(pd_call *call, pd_status *status);

pd_run_head pd_call_head(const pd_call *call);
pd_outgoing pd_outgoing_of_value(const pd_value *value);

// ---- star_path.c and grpc_path.c ----

// Takes the link.
PD_MUST_USE pd_status *pd_star_path_open_locked(pd_client *client, pd_star_link link);
void pd_star_path_start_locked(pd_client *client, pd_call *call);

// The frames of a whole run. They borrow the feeds.
void pd_star_write_call(pd_writer *frames, uint32_t id, const pd_run_head *head, const pd_run_spec *spec);

// For the calls on a Star connection that has ended. `reason` is borrowed, and NULL if the stream just ended.
PD_NEW_ERROR pd_status *pd_star_path_lost(const pd_client *client, const pd_status *reason);

// On the loop. Returns whether the call was in flight on Star; its attempt is then the caller's to end.
bool pd_star_path_withdraw_locked(pd_client *client, pd_call *call);

void pd_grpc_path_start(pd_client *client, pd_call *call);
