// One member's part in a cluster: it joins, exchanges heartbeats, notices failures, steers its replicas, and
// makes all proposals to etcd. host.h has the rules for threads, replica_state.h those that safety rests on,
// and timing.h the durations.
//
// - Members that share a partition exchange heartbeats, and the one that misses a peer proposes the new map.
//   A closed link that cannot be dialled again counts as a failure at once, and silence after a time.
// - A primary answers reads only within a lease, and its successor waits for that to end. A handover needs no
//   wait.
// - With three or more copies, the survivors of a failover exchange the changes that only some have, and stay
//   in sync.
// - A move adds the new copy before it drops the old one. Shards and variables that a returning member still
//   has unchanged are kept. Any other shard begins empty and follows the primary's changes, while its keys
//   come 256 KiB at a time. A variable is sent whole.
// - A member that has restarted takes a partition over only if no running copy can. One that may have lost
//   changes also waits for any copy that has lost less, until that returns or is forgotten.
//
// `now` is in nanoseconds, above 0, from a clock that goes on while the machine sleeps. Read it after
// whatever the call reports.
#pragma once

#include "server/replication/protocol/replica.h"

typedef struct pd_membership pd_membership;

// What a member knows of its directory when it starts.
typedef enum pd_recovery {
  PD_RECOVERY_INTACT,        // It was stopped cleanly, or its log was synced before each acknowledgement.
  PD_RECOVERY_LOST_MOMENTS,  // It crashed, with a log that is synced by a timer.
  PD_RECOVERY_LOST_MORE,     // It crashed without a log, or could not load all that it had.
} pd_recovery;

typedef struct pd_membership_options {
  // What `remember` was last given. Without that, a random id that is not 0, and the rest zeros.
  uint64_t cluster_id;
  pd_map_identity identity;
  pd_recovery recovery;
  bool is_durable;        // It has a state directory.
  pd_partition_set held;  // It has loaded data of these.

  uint64_t new_cluster_id;  // Random, and not 0. It is used if this member is the first.
  uint32_t copies, partition_count;
  const char *address, *zone;  // These are copied. The zone may be NULL.
  uint32_t star_port;

  // These outlive the membership. The host changes the map, between calls.
  const pd_map *map;
  const pd_protocol_host *host;
  void *context;
} pd_membership_options;

// It calls nothing of the host until pd_membership_take_map.
// Errors: INVALID_ARGUMENT for options beyond the map's limits; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_membership_new(const pd_membership_options *options,
                                         pd_membership **out_membership);

// Releases the kept batches, and calls nothing else of the host. Accepts NULL.
void pd_membership_free(pd_membership *membership);

// From any thread. `partition` is below the count. The replica lasts as long as the membership.
pd_replica *pd_membership_replica(pd_membership *membership, uint32_t partition);

// ---- Events. Call pd_membership_tick when the last tick said to, and after `wake`. ----

// Returns when it is next due, which is within 75 ms.
int64_t pd_membership_tick(pd_membership *membership, int64_t now);

// The map has changed. It has whole revisions only, and never goes back. The first is from a linearizable
// read of all keys, made after this process started.
void pd_membership_take_map(pd_membership *membership, int64_t now);

void pd_membership_take_outcome(pd_membership *membership, uint64_t ticket, pd_proposal_outcome outcome,
                                int64_t now);

// A message from the link for heartbeats.
void pd_membership_receive(pd_membership *membership, const pd_peer_message *message, int64_t now);

// A link to that start of a member was reset, or refused. This member proposes to go on without it. Do not
// report a link that only timed out, or that this member closed.
void pd_membership_take_reset(pd_membership *membership, uint64_t member, uint64_t start, int64_t now);

// ---- Requests. They take effect at the next ticks. ----

// Gives up all partitions, for good.
void pd_membership_drain(pd_membership *membership);

// Prepares to stop: hands over what it leads, and leaves the partitions that others have. Without a state
// directory, it drains.
void pd_membership_leave(pd_membership *membership);

// While the member's log has failed, it gives up the partitions that others have, and takes no new ones.
void pd_membership_set_log_failed(pd_membership *membership, bool has_failed);

// Removes a member that is down from the map. A partition that only it had begins again, empty.
// Errors: NOT_FOUND; FAILED_PRECONDITION unless it is down.
PD_MUST_USE pd_status *pd_membership_forget_member(pd_membership *membership, uint64_t member);

// Gives up the copies of a stranded or lost partition that are on members that are down.
// Errors: NOT_FOUND; FAILED_PRECONDITION if the partition waits for nobody.
PD_MUST_USE pd_status *pd_membership_forget_partition(pd_membership *membership, uint32_t partition);

// ---- Questions ----

typedef struct pd_membership_view {
  // If set, the member has stopped taking part, and the daemon should exit with it: its settings or its
  // directory do not fit the cluster, or another process has its id. Borrowed.
  const pd_status *failure;
  bool has_joined;
  pd_map_identity identity;  // Its start is final once it has joined.
  bool is_ready;             // It has joined, and has once had all that was wanted of it and could be had.
  bool holds_nothing;        // No partition has it in sync or wants it.
  bool may_stop;             // It is leaving, and waiting longer would do no good.
  uint64_t failovers;        // how many partitions it has taken over
} pd_membership_view;

pd_membership_view pd_membership_view_of(const pd_membership *membership);

// Whether a planner would leave the map as it is. It is false for a moment after a member has come or gone,
// and if there is no memory to tell. The first call for each revision costs as much as a plan. The member
// must have joined.
bool pd_membership_is_plan_written(pd_membership *membership);
