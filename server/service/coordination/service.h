// TensorFlow's coordination service, tensorflow.CoordinationService, as a job with one client uses it.
//
// The client turns it on when it makes its contexts. Every worker and ps then registers with the leader,
// which is ps 0 under ParameterServerStrategy, and sends it heartbeats. The client asks the leader which
// tasks have failed. paramd can be the leader, or one of the other tasks.
//
// In such a job a task does nothing about another's failure, so the leader tells nobody unasked. Barriers,
// and the exchange of devices in WaitForAllTasks, are for jobs in which every task is a client, and are not
// served.
#pragma once

#include "server/net/rpc/server.h"
#include "server/runtime/session.h"
#include "tensorflow/coordination.pb-c.h"

typedef struct pd_coordination pd_coordination;

// Adds its methods to `server`. Calls that wait fail when `stopping` fires. Free the service after the server
// and before `rpc`, also if this fails.
PD_MUST_USE pd_status *pd_coordination_new(pd_rpc *rpc, pd_rpc_server *server, pd_cancel *stopping,
                                           pd_coordination **out_coordination);
void pd_coordination_free(pd_coordination *coordination);  // accepts NULL

// Takes the part that `config` gives to the task of `session`, if any, and keeps it after the session has
// gone. `config` may be NULL. `default_leader` is a task's name, or empty. Thread-safe, and does not wait.
// Errors: UNIMPLEMENTED for an unknown kind of service; INVALID_ARGUMENT for a leader outside the cluster.
PD_MUST_USE pd_status *pd_coordination_join(pd_coordination *coordination,
                                            const Tensorflow__CoordinationServiceConfig *config,
                                            const char *default_leader, const pd_session *session);

// Notices the tasks whose heartbeats have stopped. Call about once a second.
void pd_coordination_check(pd_coordination *coordination, int64_t now);
