// The inside of a membership, for the files of this folder.
#pragma once

#include "server/replication/protocol/membership.h"
#include "server/replication/protocol/placement.h"
#include "server/replication/protocol/replica_state.h"
#include "server/replication/protocol/timing.h"

// Another member that gets heartbeats: it shares a partition with this one, or is next to it by id.
typedef struct pd_watched_peer {
  uint64_t id, start;
  int64_t watched_since, heard_at;
  int64_t reset_at;       // 0 unless its link has been reset since it was last heard
  int64_t revision;       // of its map
  bool is_down;           // by the map
  bool is_needed;         // in this tick
  pd_peer_lease *leases;  // for the next heartbeat
  size_t lease_count, lease_capacity;
} pd_watched_peer;

// Each topic has one proposal in flight at most, as each partition has.
typedef enum pd_topic {
  PD_TOPIC_SELF,
  PD_TOPIC_PEERS,
  PD_TOPIC_PLAN,
  PD_TOPIC_FORGETTING,
  PD_TOPIC_COUNT
} pd_topic;

typedef struct pd_topic_state {
  uint64_t ticket;   // of the proposal in flight, or 0
  int64_t revision;  // of the map from which the last was made
  int64_t not_before;
} pd_topic_state;

// What steering has found out about all replicas, in one tick.
typedef struct pd_census {
  uint32_t transfers;
  bool is_used, is_wanted, is_catching_up, is_needed_to_stay;
} pd_census;

enum { PD_MAX_FORGOTTEN = 64 };

struct pd_membership {
  const pd_map *map;
  pd_replica_set set;
  uint64_t cluster_id, new_cluster_id;
  uint32_t copies, partition_count;
  pd_status *failure;

  int64_t now;
  int64_t awake_since;  // Silence before this says nothing, because the member itself stood still.
  int64_t next_tick;

  // What it knows of the map.
  bool has_map;
  int64_t seen_revision, seen_members_revision;
  size_t seen_member_count;
  uint32_t up_count, roomy_count;  // members that are up, and those of them that are not full

  // joining.c
  pd_map_member record;  // as it should be
  pd_recovery recovery;
  bool has_new_start, is_registered, has_joined;
  bool is_draining, is_leaving, has_log_failed;
  int64_t up_since, down_since;  // by the map; one of them is 0
  int64_t full_until, refusal_time;

  // heartbeats.c
  pd_watched_peer *peers;  // in the order of their ids
  size_t peer_count, peer_capacity;
  int64_t next_heartbeat, silence_limit;
  bool is_beating;           // in this tick
  int64_t accused_revision;  // of the last record that it has explained its doubts of

  // planner.c
  pd_placement *plan;                    // NULL unless one is being written
  uint32_t plan_written, plan_proposed;  // partitions
  int64_t next_plan_at;
  int64_t plan_checked_revision;  // of the map for which the next is known
  bool is_plan_written;

  // forgetting.c
  uint64_t forgotten[PD_MAX_FORGOTTEN];
  size_t forgotten_count;
  pd_partition_set given_up;
  bool has_given_up;

  pd_topic_state topics[PD_TOPIC_COUNT];
  uint64_t ticket_count;
  pd_census census, last_census;
  uint32_t transfer_count;  // those of the last census, and those begun since
  bool is_ready;
  uint64_t failovers;
};

// ---- membership.c ----

pd_replica *pd_membership_lock(pd_membership *membership, uint32_t partition);
void pd_membership_unlock(pd_membership *membership, uint32_t partition);
void pd_membership_explain(pd_membership *membership, const char *format, ...) PD_PRINTF(2, 3);
void pd_membership_tick_by(pd_membership *membership, int64_t time);
void pd_membership_wake(pd_membership *membership);

// Every event begins with this.
void pd_membership_set_time(pd_membership *membership, int64_t now);

// For messages. It is never NULL.
const char *pd_membership_address_of(const pd_membership *membership, uint64_t member);

// ---- proposals.c ----

// A transaction that is being put together. A zeroed one is empty.
typedef struct pd_draft {
  pd_proposed_key keys[PD_MAX_PROPOSED_KEYS];
  size_t count;
  pd_writer values;
} pd_draft;

// Each of these demands the revision that its argument has.
void pd_draft_put_settings(pd_draft *draft, const pd_map_settings *settings);
void pd_draft_put_member(pd_draft *draft, const pd_map_member *member);
void pd_draft_put_partition(pd_draft *draft, uint32_t partition, const pd_map_partition *entry);
void pd_draft_delete_member(pd_draft *draft, const pd_map_member *member);
void pd_draft_keep_member(pd_draft *draft, const pd_map *map, uint64_t id);

bool pd_topic_is_free(const pd_membership *membership, pd_topic topic);

// Empties the draft.
void pd_topic_propose(pd_membership *membership, pd_topic topic, pd_draft *draft);

// Proposes a successor of the replica's entry, under its lock, unless it is too soon after the last. Returns
// whether it has.
bool pd_propose_entry(pd_membership *membership, pd_replica *replica, const pd_map_partition *next);

// ---- joining.c ----

// Joins, or keeps the member's own record true.
void pd_joining_tick(pd_membership *membership);

// ---- heartbeats.c ----

// The calls of the second and third come between the first and the last.
void pd_heartbeats_begin_tick(pd_membership *membership);
void pd_heartbeats_watch(pd_membership *membership, uint64_t member);
void pd_heartbeats_ask_lease(pd_membership *membership, const pd_follower *follower, pd_peer_lease lease);
void pd_heartbeats_end_tick(pd_membership *membership);

pd_watched_peer *pd_heartbeats_find(const pd_membership *membership, uint64_t member);  // or NULL

// Whether something that was last heard at this time has been silent for too long.
bool pd_heartbeats_is_silence(const pd_membership *membership, int64_t heard_at);

// Whether the member's link has been reset, or it is silent.
bool pd_heartbeats_suspects(const pd_membership *membership, uint64_t member);

// Whether all peers that are not down have answered lately.
bool pd_heartbeats_hears_all(const pd_membership *membership);

// ---- steering.c and tenure.c, under the replica's lock ----

// Brings the replica into line with the map, and proposes what the map should say next.
void pd_steer(pd_membership *membership, pd_replica *replica);

// Logs what has just been proposed, unless that was a repeat. The member's address follows `what`.
void pd_steering_explain(pd_membership *membership, pd_replica *replica, const char *what, uint64_t member);

// The parts of steering for a primary. The first comes when the map makes it one, and the second when its
// entry has changed since.
void pd_tenure_begin(pd_membership *membership, pd_replica *replica);
void pd_tenure_take_entry(pd_replica *replica);
void pd_tenure_steer(pd_membership *membership, pd_replica *replica);

// ---- planner.c ----

void pd_planner_take_members(pd_membership *membership);
void pd_planner_tick(pd_membership *membership);

// ---- forgetting.c ----

void pd_forgetting_tick(pd_membership *membership);
