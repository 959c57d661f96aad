#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/alloc.h"
#include "server/replication/protocol/membership_state.h"

static pd_status *check_options(const pd_membership_options *options) {
  PD_REQUIRE(options->copies >= 1 && options->copies <= PD_MAP_MAX_COPIES, "--copies must be from 1 to %d",
             PD_MAP_MAX_COPIES);
  PD_REQUIRE(options->partition_count >= 1 && options->partition_count <= PD_MAP_MAX_PARTITIONS,
             "--partitions must be from 1 to %d", PD_MAP_MAX_PARTITIONS);
  PD_REQUIRE(options->address[0] && strlen(options->address) < PD_MAP_MAX_TEXT,
             "--advertise must have from 1 to %d bytes", PD_MAP_MAX_TEXT - 1);
  PD_REQUIRE(!options->zone || strlen(options->zone) < PD_MAP_MAX_TEXT, "--zone must have at most %d bytes",
             PD_MAP_MAX_TEXT - 1);
  PD_REQUIRE(options->star_port <= UINT16_MAX, "%u is not a port", options->star_port);
  PD_REQUIRE(options->identity.id && options->new_cluster_id, "a member and a cluster need ids");
  return NULL;
}

pd_status *pd_membership_new(const pd_membership_options *options, pd_membership **out_membership) {
  PD_TRY(check_options(options));
  pd_membership *membership = pd_calloc(1, sizeof *membership);
  // Not from the counting allocator, which would touch them all. They take 10 MB at most.
  pd_replica *replicas = calloc(options->partition_count, sizeof *replicas);
  if (!membership || !replicas) {
    pd_free(membership);
    free(replicas);
    return pd_out_of_memory();
  }
  membership->map = options->map;
  membership->set.host = options->host;
  membership->set.context = options->context;
  membership->set.id = options->identity.id;
  membership->set.replicas = replicas;
  membership->cluster_id = options->cluster_id;
  membership->new_cluster_id = options->new_cluster_id;
  membership->copies = options->copies;
  membership->partition_count = options->partition_count;
  membership->recovery = options->recovery;

  pd_map_member *record = &membership->record;
  record->identity = options->identity;
  record->is_durable = options->is_durable;
  record->star_port = options->star_port;
  snprintf(record->address, sizeof record->address, "%s", options->address);
  snprintf(record->zone, sizeof record->zone, "%s", options->zone ? options->zone : "");
  for (uint32_t partition = 0; partition < options->partition_count; partition++) {
    if (!pd_partition_set_has(&options->held, partition)) continue;
    pd_partition_set_put(&record->held, partition, true);
    pd_membership_replica(membership, partition)->has_data = true;
    pd_replica_set_active(&membership->set, partition, true);
  }
  *out_membership = membership;
  return NULL;
}

static bool is_active(const pd_membership *membership, uint32_t partition) {
  return membership->set.active[partition / 64] >> (partition % 64) & 1;
}

void pd_membership_free(pd_membership *membership) {
  if (!membership) return;
  for (uint32_t partition = 0; partition < membership->partition_count; partition++)
    if (is_active(membership, partition)) pd_kept_reset(&membership->set.replicas[partition].kept, 0);
  for (size_t i = 0; i < membership->peer_count; i++) pd_free(membership->peers[i].leases);
  pd_free(membership->peers);
  pd_free(membership->plan);
  free(membership->set.replicas);
  pd_status_release(membership->failure);
  pd_free(membership);
}

// A replica's memory is first touched here. In a large cluster, most of a member's replicas are never used.
pd_replica *pd_membership_replica(pd_membership *membership, uint32_t partition) {
  pd_replica *replica = &membership->set.replicas[partition];
  if (!replica->set) replica->set = &membership->set;
  return replica;
}

// ---- For the other files ----

pd_replica *pd_membership_lock(pd_membership *membership, uint32_t partition) {
  membership->set.host->lock(membership->set.context, partition);
  return pd_membership_replica(membership, partition);
}

void pd_membership_unlock(pd_membership *membership, uint32_t partition) {
  membership->set.host->unlock(membership->set.context, partition);
}

void pd_membership_explain(pd_membership *membership, const char *format, ...) {
  if (!membership->set.host->explain) return;
  char text[2 * PD_MAP_MAX_TEXT];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  membership->set.host->explain(membership->set.context, text);
}

void pd_membership_tick_by(pd_membership *membership, int64_t time) {
  if (time > membership->now) membership->next_tick = PD_MIN(membership->next_tick, time);
}

const char *pd_membership_address_of(const pd_membership *membership, uint64_t member) {
  const pd_map_member *record = pd_map_find_member(membership->map, member);
  return record ? record->address : "a removed member";
}

void pd_membership_set_time(pd_membership *membership, int64_t now) {
  if (now - membership->now > PD_STANDSTILL) membership->awake_since = now;
  membership->now = PD_MAX(membership->now, now);
}

void pd_membership_wake(pd_membership *membership) {
  membership->set.host->wake(membership->set.context);
}

// ---- Events ----

// Calls `visit` for each active replica, under its lock.
static void visit_replicas(pd_membership *membership, void (*visit)(pd_membership *, pd_replica *)) {
  for (uint32_t word = 0; word * 64 < membership->partition_count; word++) {
    for (uint64_t bits = membership->set.active[word]; bits; bits &= bits - 1) {
      uint32_t partition = word * 64 + (uint32_t)__builtin_ctzll(bits);
      visit(membership, pd_membership_lock(membership, partition));
      pd_membership_unlock(membership, partition);
    }
  }
}

static void withdraw(PD_UNUSED pd_membership *membership, pd_replica *replica) {
  pd_leading_stop(replica);
}

// A member that is wanted nowhere may only have come before the planner has seen it.
static bool knows_its_share(pd_membership *membership) {
  if (membership->census.is_wanted || !pd_map_partition_at(membership->map, 0)->epoch) return true;
  return membership->now - membership->up_since >= PD_PLAN_WAIT && pd_membership_is_plan_written(membership);
}

static void take_part(pd_membership *membership) {
  membership->census = (pd_census){0};
  pd_heartbeats_begin_tick(membership);
  visit_replicas(membership, pd_steer);
  pd_heartbeats_end_tick(membership);
  pd_planner_tick(membership);
  pd_forgetting_tick(membership);

  const pd_census *census = &membership->census;
  if (!membership->is_ready)
    membership->is_ready = membership->up_since && !census->is_catching_up && knows_its_share(membership);
  membership->last_census = *census;
  // Partitions that were passed over in this tick can have the transfers that have ended in it.
  if (census->transfers < membership->transfer_count) pd_membership_wake(membership);
  membership->transfer_count = census->transfers;
}

int64_t pd_membership_tick(pd_membership *membership, int64_t now) {
  pd_membership_set_time(membership, now);
  membership->next_tick = membership->now + PD_HEARTBEAT_INTERVAL;
  if (!membership->has_map || membership->failure) return membership->next_tick;

  // A member whose memory is full must still keep its leases, and be able to give partitions up.
  size_t overdraft = pd_set_overdraft(PD_UNLIMITED_OVERDRAFT);
  pd_joining_tick(membership);
  if (membership->failure) {
    membership->set.start = 0;
    visit_replicas(membership, withdraw);
  } else if (membership->has_joined) {
    take_part(membership);
  }
  pd_set_overdraft(overdraft);
  return membership->next_tick;
}

static void count_members(pd_membership *membership) {
  membership->up_count = membership->roomy_count = 0;
  for (size_t i = 0; i < membership->map->member_count; i++) {
    const pd_map_member *member = membership->map->members[i];
    membership->up_count += member->state == PD_MAP_UP;
    membership->roomy_count += member->state == PD_MAP_UP && !member->is_full;
  }
}

void pd_membership_take_map(pd_membership *membership, int64_t now) {
  const pd_map *map = membership->map;
  pd_membership_set_time(membership, now);
  membership->has_map = true;
  if (map->members_revision != membership->seen_members_revision ||
      map->member_count != membership->seen_member_count) {
    membership->seen_members_revision = map->members_revision;
    membership->seen_member_count = map->member_count;
    count_members(membership);
    pd_planner_take_members(membership);
  }
  for (uint32_t partition = 0; partition < membership->partition_count; partition++) {
    const pd_map_partition *entry = pd_map_partition_at(map, partition);
    if (entry->revision <= membership->seen_revision) continue;
    if (pd_map_find_copy(entry, membership->set.id) || pd_map_find_wish(entry, membership->set.id))
      pd_replica_set_active(&membership->set, partition, true);
  }
  membership->seen_revision = map->revision;
  pd_membership_wake(membership);
}

// ---- Requests and questions ----

void pd_membership_drain(pd_membership *membership) {
  membership->is_draining = true;
  pd_membership_wake(membership);
}

void pd_membership_leave(pd_membership *membership) {
  membership->is_leaving = true;
  pd_membership_wake(membership);
}

void pd_membership_set_log_failed(pd_membership *membership, bool has_failed) {
  if (membership->has_log_failed == has_failed) return;
  membership->has_log_failed = has_failed;
  pd_membership_wake(membership);
}

pd_membership_view pd_membership_view_of(const pd_membership *membership) {
  const pd_census *census = &membership->last_census;
  return (pd_membership_view){
      .failure = membership->failure,
      .has_joined = membership->has_joined,
      .identity = membership->record.identity,
      .is_ready = membership->is_ready,
      .holds_nothing = membership->has_joined && !census->is_used,
      .may_stop = membership->is_leaving && (membership->failure || !census->is_needed_to_stay),
      .failovers = membership->failovers};
}
