// What a member tells operators and clients of its cluster, and what operators can ask of it. Thread-safe.
// These take a lock that the member's own thread holds only briefly.
#pragma once

#include "common/base/arena.h"
#include "server/replication/member/member.h"

typedef struct pd_reported_member {
  uint64_t id;
  const char *address, *zone;
  const char *state;  // "up", "down", "leaving" or "draining"
  bool is_down;
  bool is_full;  // It takes no partition that it does not have.
} pd_reported_member;

// Indices into the report's members.
typedef struct pd_reported_members {
  size_t count;
  const uint32_t *indices;
} pd_reported_members;

typedef struct pd_reported_partition {
  uint64_t epoch;
  int primary;                  // an index into the members, or -1 if nobody can serve it now
  pd_reported_members in_sync;  // with the primary
  pd_reported_members wanted;   // The first is wanted as the primary.
  uint32_t missing_copies;
  const char *trouble;  // NULL if it has a primary; otherwise why not, and the way on
  bool is_lost;         // No member that had it can return.

  // The rest is known only to the primary, and is zero in the reports of other members.
  uint64_t unacknowledged_bytes;
  int64_t lag;  // how long the oldest of those bytes has waited
  bool has_learner;
  uint32_t learner;  // an index into the members
  uint64_t copied_bytes, bytes_to_copy;
} pd_reported_partition;

typedef struct pd_member_report {
  uint64_t cluster_id;  // 0 until the map has been read; it then has no members
  uint64_t own_id;
  const char *prefix;
  uint32_t copies, partition_count;
  int64_t revision;          // of the map
  const char *etcd_problem;  // NULL if etcd can be used

  const pd_reported_member *members;
  size_t member_count;
  const pd_reported_partition *partitions;  // NULL while the cluster is forming

  // Since this member started: how often it has taken a partition over from a member that failed, and what
  // it has sent to build copies.
  uint64_t failovers, copied_bytes;
} pd_member_report;

// The report lives in the arena.
PD_MUST_USE pd_status *pd_member_describe(pd_member *member, pd_arena *arena, pd_member_report *out_report);

// Whether the map still has the report's revision, no planner would change it, and this member takes calls
// for each partition that it names this member the primary of. It may cost as much as a plan.
bool pd_member_awaits_nothing(pd_member *member, const pd_member_report *report);

// That of the next report, or an earlier one. It takes no lock.
int64_t pd_member_map_revision(const pd_member *member);

// Has this member give up all its partitions, and returns before it has.
// FAILED_PRECONDITION if too few members would be left. UNAVAILABLE if etcd is out of reach.
PD_MUST_USE pd_status *pd_member_drain(pd_member *member);

// These return before the map has changed. NOT_FOUND, or FAILED_PRECONDITION unless the member is down or the
// partition has no primary. UNAVAILABLE if etcd is out of reach.
PD_MUST_USE pd_status *pd_member_forget_member(pd_member *member, const char *address);
PD_MUST_USE pd_status *pd_member_forget_partition(pd_member *member, uint32_t partition);
