#include "server/replication/member/report.h"

#include <inttypes.h>

#include "server/replication/member/state.h"

// ---- Describing ----

static pd_status *describe_members(const pd_map *map, pd_arena *arena, pd_member_report *report) {
  pd_reported_member *members = pd_arena_alloc(arena, map->member_count + 1, sizeof *members);
  if (!members) return pd_out_of_memory();
  for (size_t i = 0; i < map->member_count; i++) {
    const pd_map_member *listed = map->members[i];
    members[i] = (pd_reported_member){.id = listed->identity.id,
                                      .address = pd_arena_copy(arena, pd_bytes_of(listed->address)),
                                      .zone = pd_arena_copy(arena, pd_bytes_of(listed->zone)),
                                      .state = pd_map_state_name(listed->state),
                                      .is_down = listed->state == PD_MAP_DOWN,
                                      .is_full = listed->is_full};
    if (!members[i].address || !members[i].zone) return pd_out_of_memory();
  }
  report->members = members;
  report->member_count = map->member_count;
  return NULL;
}

// Leaves out a member that has been removed from the map.
static void add_index(const pd_map *map, uint64_t id, uint32_t *indices, pd_reported_members *list) {
  list->indices = indices;
  if (pd_map_find_member(map, id)) indices[list->count++] = (uint32_t)pd_map_member_index(map, id);
}

static const char *list_addresses(const pd_map *map, pd_reported_members members, pd_arena *arena) {
  const char *text = members.count ? "" : "members that have gone";
  for (size_t i = 0; i < members.count && text; i++)
    text =
        pd_arena_format(arena, "%s%s%s", text, i ? " and " : "", map->members[members.indices[i]]->address);
  return text;
}

static const char *explain_trouble(const pd_map *map, uint32_t number, pd_map_health health,
                                   pd_reported_members holders, pd_arena *arena) {
  const char *addresses = list_addresses(map, holders, arena);
  if (!addresses) return NULL;
  if (health == PD_MAP_UNPLACED)
    return pd_arena_format(arena, "partition %u has not been placed yet", number);
  if (health == PD_MAP_RECOVERING) return pd_arena_format(arena, "partition %u is being taken over", number);
  return pd_arena_format(
      arena,
      "every copy of partition %u is %s: it was on %s. %s with `paramctl forget --partition %u`, and then "
      "restore the tables or accept the loss",
      number, health == PD_MAP_LOST ? "lost" : "down", addresses,
      health == PD_MAP_LOST ? "Give it up" : "Start one of them with its state directory, or give it up",
      number);
}

static void describe_stream(pd_member *member, uint32_t number, pd_reported_partition *partition) {
  pd_hosted *hosted = &member->hosted[number];
  pd_hosted_lock(hosted);
  pd_replica_view view = pd_replica_view_of(hosted->replica);
  pthread_mutex_unlock(&hosted->mutex);
  if (!view.is_leading) return;
  partition->unacknowledged_bytes = view.unacknowledged_bytes;
  partition->lag = view.waiting_since ? PD_MAX(pd_member_now() - view.waiting_since, 0) : 0;
  partition->has_learner = view.learner && pd_map_find_member(&member->map, view.learner);
  if (!partition->has_learner) return;
  partition->learner = (uint32_t)pd_map_member_index(&member->map, view.learner);
  partition->copied_bytes = hosted->copied_bytes;
  partition->bytes_to_copy = hosted->bytes_to_copy;
}

static pd_status *describe_partition(const pd_map *map, uint32_t number, pd_arena *arena,
                                     pd_reported_partition *out_partition) {
  const pd_map_partition *placed = pd_map_partition_at(map, number);
  pd_map_health health = pd_map_health_of(map, number);
  *out_partition = (pd_reported_partition){.epoch = placed->epoch,
                                           .primary = -1,
                                           .missing_copies = pd_map_missing_copies(map, number),
                                           .is_lost = health == PD_MAP_LOST};
  uint32_t *indices =
      pd_arena_alloc(arena, placed->in_sync_count + placed->wanted_count + 1, sizeof *indices);
  if (!indices) return pd_out_of_memory();
  for (uint32_t i = 0; i < placed->in_sync_count; i++)
    add_index(map, placed->in_sync[i].member, indices, &out_partition->in_sync);
  for (uint32_t i = 0; i < placed->wanted_count; i++)
    add_index(map, placed->wanted[i].member, indices + placed->in_sync_count, &out_partition->wanted);
  if (health == PD_MAP_SERVED) {
    out_partition->primary = (int)indices[0];
    return NULL;
  }
  out_partition->trouble = explain_trouble(map, number, health, out_partition->in_sync, arena);
  return out_partition->trouble ? NULL : pd_out_of_memory();
}

static bool is_forming(const pd_map *map) {
  for (uint32_t i = 0; i < map->settings.partition_count; i++) {
    if (pd_map_partition_at(map, i)->epoch) return false;
  }
  return true;
}

static pd_status *describe_locked(pd_member *member, pd_arena *arena, pd_member_report *report) {
  const pd_map *map = &member->map;
  if (member->etcd_problem) {
    report->etcd_problem = pd_arena_copy(arena, pd_bytes_of(pd_status_message(member->etcd_problem)));
    if (!report->etcd_problem) return pd_out_of_memory();
  }
  if (!member->is_hosting) return NULL;
  pd_membership_view view = pd_membership_view_of(member->membership);
  report->own_id = view.identity.id;
  report->failovers = view.failovers;
  if (member->failure || view.failure || map->settings.partition_count != report->partition_count)
    return NULL;
  report->cluster_id = map->settings.cluster_id;
  report->revision = map->revision;
  PD_TRY(describe_members(map, arena, report));
  if (is_forming(map)) return NULL;
  pd_reported_partition *partitions = pd_arena_alloc(arena, report->partition_count, sizeof *partitions);
  if (!partitions) return pd_out_of_memory();
  for (uint32_t i = 0; i < report->partition_count; i++) {
    PD_TRY(describe_partition(map, i, arena, &partitions[i]));
    describe_stream(member, i, &partitions[i]);
  }
  report->partitions = partitions;
  return NULL;
}

pd_status *pd_member_describe(pd_member *member, pd_arena *arena, pd_member_report *out_report) {
  *out_report = (pd_member_report){.prefix = member->options.etcd_prefix,
                                   .copies = member->options.copies,
                                   .partition_count = member->options.partition_count,
                                   .copied_bytes = member->copied_bytes};
  pthread_mutex_lock(&member->mutex);
  pd_status *status = describe_locked(member, arena, out_report);
  pthread_mutex_unlock(&member->mutex);
  return status;
}

static bool has_begun_all_tenures(const pd_member *member, const pd_member_report *report) {
  for (uint32_t number = 0; number < report->partition_count; number++) {
    const pd_reported_partition *partition = &report->partitions[number];
    if (partition->primary < 0 || report->members[partition->primary].id != report->own_id) continue;
    uint64_t epoch;
    pd_verdict verdict = pd_replica_admit(member->hosted[number].replica, &epoch);
    if (verdict != PD_VERDICT_YES || epoch != partition->epoch) return false;
  }
  return true;
}

bool pd_member_awaits_nothing(pd_member *member, const pd_member_report *report) {
  if (!report->partitions || !has_begun_all_tenures(member, report)) return false;
  pthread_mutex_lock(&member->mutex);
  bool is_planned = member->map.revision == report->revision &&
                    pd_membership_view_of(member->membership).has_joined &&
                    pd_membership_is_plan_written(member->membership);
  pthread_mutex_unlock(&member->mutex);
  return is_planned;
}

int64_t pd_member_map_revision(const pd_member *member) {
  return member->map_revision;
}

// ---- Operators' requests ----

static pd_status *check_map_can_change_locked(const pd_member *member) {
  if (member->etcd_problem)
    return pd_error(PD_UNAVAILABLE, "the map cannot be changed: %s", pd_status_message(member->etcd_problem));
  bool takes_part = member->is_hosting && !member->is_stopping && !member->failure &&
                    pd_membership_view_of(member->membership).has_joined;
  return takes_part ? NULL : pd_error(PD_UNAVAILABLE, "this member is not taking part in its cluster");
}

// Unlocks, and passes `status` on.
static pd_status *end_request(pd_member *member, pd_status *status) {
  if (!status) pd_control_wake(member);
  pthread_mutex_unlock(&member->mutex);
  pd_links_flush();
  return status;
}

static pd_status *drain_locked(pd_member *member) {
  PD_TRY(check_map_can_change_locked(member));
  const pd_map *map = &member->map;
  uint64_t own_id = pd_membership_view_of(member->membership).identity.id;
  uint32_t staying = 0;
  for (size_t i = 0; i < map->member_count; i++)
    staying += map->members[i]->state == PD_MAP_UP && map->members[i]->identity.id != own_id;
  if (staying < member->options.copies) {
    return pd_error(PD_FAILED_PRECONDITION,
                    "the cluster keeps %" PRIu32 " copies, and without this member only %" PRIu32
                    " would be up: add a member first",
                    member->options.copies, staying);
  }
  pd_membership_drain(member->membership);
  return NULL;
}

pd_status *pd_member_drain(pd_member *member) {
  pthread_mutex_lock(&member->mutex);
  return end_request(member, drain_locked(member));
}

// Members that had no state directory may have left several records with one address.
static pd_status *forget_member_locked(pd_member *member, const char *address) {
  PD_TRY(check_map_can_change_locked(member));
  const pd_map *map = &member->map;
  bool is_known = false, is_forgotten = false;
  for (size_t i = 0; i < map->member_count; i++) {
    const pd_map_member *listed = map->members[i];
    if (strcmp(listed->address, address) != 0) continue;
    is_known = true;
    if (listed->state != PD_MAP_DOWN) continue;
    PD_TRY(pd_membership_forget_member(member->membership, listed->identity.id));
    is_forgotten = true;
  }
  if (!is_known) return pd_error(PD_NOT_FOUND, "the cluster has no member at %s", address);
  if (is_forgotten) return NULL;
  return pd_error(PD_FAILED_PRECONDITION, "the member at %s is not down: drain it instead", address);
}

pd_status *pd_member_forget_member(pd_member *member, const char *address) {
  pthread_mutex_lock(&member->mutex);
  return end_request(member, forget_member_locked(member, address));
}

pd_status *pd_member_forget_partition(pd_member *member, uint32_t partition) {
  pthread_mutex_lock(&member->mutex);
  pd_status *status = check_map_can_change_locked(member);
  if (!status) status = pd_membership_forget_partition(member->membership, partition);
  return end_request(member, status);
}
