// Writes the plan to the map. The member that is up and has the lowest id does so, and the next two check its
// work later, in case it cannot reach etcd. Plans from old maps or from several planners do no harm.
#include "common/base/alloc.h"
#include "server/replication/protocol/membership_state.h"

enum { PLANNERS = 3 };

// Returns PLANNERS if this member is none of them.
static int rank_of(const pd_membership *membership) {
  int rank = 0;
  for (size_t i = 0; i < membership->map->member_count && rank < PLANNERS; i++) {
    const pd_map_member *member = membership->map->members[i];
    if (member->state != PD_MAP_UP) continue;
    if (member->identity.id == membership->set.id) return rank;
    rank++;
  }
  return PLANNERS;
}

static void end_plan(pd_membership *membership) {
  pd_free(membership->plan);
  membership->plan = NULL;
  membership->plan_written = membership->plan_proposed = 0;
}

void pd_planner_take_members(pd_membership *membership) {
  end_plan(membership);
  int rank = rank_of(membership);
  int64_t due = membership->now + PD_PLAN_DELAY + rank * PD_DEPUTY_DELAY;
  // Members that keep changing do not put the plan off.
  if (rank == PLANNERS)
    membership->next_plan_at = 0;
  else if (!membership->next_plan_at || due < membership->next_plan_at)
    membership->next_plan_at = due;
}

static bool is_wanted_so(const pd_map_partition *entry, const pd_placement *placement) {
  if (entry->wanted_count != placement->count) return false;
  for (uint32_t i = 0; i < placement->count; i++)
    if (entry->wanted[i].member != placement->members[i]) return false;
  return true;
}

// A partition begins only with all its copies, and is never left with none.
static bool needs_writing(const pd_membership *membership, uint32_t partition,
                          const pd_placement *placement) {
  const pd_map_partition *entry = pd_map_partition_at(membership->map, partition);
  return placement->count >= (entry->epoch ? 1 : membership->copies) && !is_wanted_so(entry, placement);
}

// Returns NULL if there is no memory.
static pd_placement *make_plan(const pd_membership *membership) {
  pd_placement *plan = pd_calloc(membership->partition_count, sizeof *plan);
  if (plan && pd_place(membership->map, plan)) return plan;
  pd_free(plan);
  return NULL;
}

bool pd_membership_is_plan_written(pd_membership *membership) {
  if (membership->plan_checked_revision == membership->map->revision) return membership->is_plan_written;
  pd_placement *plan = make_plan(membership);
  if (!plan) return false;
  membership->plan_checked_revision = membership->map->revision;
  membership->is_plan_written = true;
  for (uint32_t partition = 0; partition < membership->partition_count; partition++)
    membership->is_plan_written &= !needs_writing(membership, partition, &plan[partition]);
  pd_free(plan);
  return membership->is_plan_written;
}

static pd_map_partition planned_entry(const pd_map *map, const pd_map_partition *entry,
                                      const pd_placement *placement) {
  pd_map_partition next = *entry;
  next.wanted_count = placement->count;
  for (uint32_t i = 0; i < placement->count; i++) {
    const pd_map_wish *old = pd_map_find_wish(entry, placement->members[i]);
    next.wanted[i] = old ? *old : (pd_map_wish){placement->members[i], entry->revision};
  }
  if (entry->epoch) return next;

  next.epoch = 1;
  next.in_sync_count = placement->count;
  for (uint32_t i = 0; i < placement->count; i++) {
    const pd_map_identity *founder = &pd_map_find_member(map, placement->members[i])->identity;
    next.in_sync[i] = (pd_map_copy){.member = founder->id, .start = founder->start, .is_founder = true};
  }
  return next;
}

// Proposes the next partitions that differ from the plan. Returns false if there are none.
static bool write_some(pd_membership *membership) {
  pd_draft draft = {0};
  uint32_t partition = membership->plan_written;
  for (; partition < membership->partition_count && draft.count < PD_MAX_PROPOSED_KEYS; partition++) {
    const pd_placement *placement = &membership->plan[partition];
    if (!needs_writing(membership, partition, placement)) continue;
    const pd_map_partition *entry = pd_map_partition_at(membership->map, partition);
    pd_map_partition next = planned_entry(membership->map, entry, placement);
    pd_draft_put_partition(&draft, partition, &next);
  }
  if (!draft.count) return false;
  membership->plan_proposed = partition;
  pd_topic_propose(membership, PD_TOPIC_PLAN, &draft);
  return true;
}

// A member without a state directory has a new id at each start, so its old records would pile up.
static void remove_dead_records(pd_membership *membership) {
  pd_draft draft = {0};
  for (size_t i = 0; i < membership->map->member_count && draft.count < PD_MAX_PROPOSED_KEYS; i++) {
    const pd_map_member *member = membership->map->members[i];
    if (member->state == PD_MAP_DOWN && !member->is_durable &&
        !pd_map_uses_member(membership->map, member->identity.id))
      pd_draft_delete_member(&draft, member);
  }
  if (draft.count) pd_topic_propose(membership, PD_TOPIC_PLAN, &draft);
}

void pd_planner_tick(pd_membership *membership) {
  if (!membership->next_plan_at || !pd_topic_is_free(membership, PD_TOPIC_PLAN)) return;
  if (!membership->plan) {
    pd_membership_tick_by(membership, membership->next_plan_at);
    if (membership->now < membership->next_plan_at) return;
    membership->next_plan_at = membership->now + PD_PLAN_INTERVAL;
    end_plan(membership);
    membership->plan = make_plan(membership);
    if (!membership->plan) return;
  }
  if (write_some(membership)) return;
  end_plan(membership);
  remove_dead_records(membership);
}
