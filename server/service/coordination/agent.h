// This task's presence at a leader of the coordination service that is another task: it registers there, and
// sends heartbeats. A thread does so, from the first pd_agent_join on. Thread-safe.
//
// An agent never says goodbye. A coordinator takes a task that has disconnected for a healthy one, so it is
// by the missing heartbeats that it learns that a ps has stopped.
#pragma once

#include "common/rpc/rpc.h"

#define PD_COORDINATION_METHOD(name) "/tensorflow.CoordinationService/" name

typedef struct pd_agent pd_agent;

// `rpc` outlives the agent.
PD_MUST_USE pd_status *pd_agent_new(pd_rpc *rpc, pd_agent **out_agent);
void pd_agent_free(pd_agent *agent);  // accepts NULL

// Returns at once, and registers as soon as the leader answers, clearing any failure that it has on record
// for this task. It replaces an earlier leader.
PD_MUST_USE pd_status *pd_agent_join(pd_agent *agent, const char *leader_address, const char *job, int task,
                                     int64_t heartbeat_timeout);
