// The report's "cluster": the map as this member has it, and how its own partitions fare.
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/system.h"
#include "server/replication/member/report.h"
#include "server/service/observe/draft.h"

// From the worst to the best, which is the order in which a report with too few rows lists partitions.
typedef enum condition { LOST, UNAVAILABLE, DEGRADED, MOVING, IN_PLACE, CONDITION_COUNT } condition;
static const char *const condition_names[CONDITION_COUNT] = {"lost", "unavailable", "degraded", "moving",
                                                             "ok"};

// How many partitions a member has.
typedef struct holdings {
  json_int_t primaries, copies, wanted;
  json_int_t sole_copies;  // those of its primaries that have no other copy
} holdings;

typedef struct cluster_survey {
  pd_member_report report;
  size_t partition_count;  // 0 while the cluster is forming
  holdings *by_member;
  json_int_t by_condition[CONDITION_COUNT], missing_copies, moving_partitions;
} cluster_survey;

// ---- Counting ----

static bool contains(pd_reported_members members, uint32_t index) {
  for (size_t i = 0; i < members.count; i++) {
    if (members.indices[i] == index) return true;
  }
  return false;
}

static bool is_moving(const pd_reported_partition *partition) {
  pd_reported_members wanted = partition->wanted;
  if (partition->primary < 0 || !wanted.count) return false;
  for (size_t i = 0; i < wanted.count; i++) {
    if (!contains(partition->in_sync, wanted.indices[i])) return true;
  }
  return partition->in_sync.count != wanted.count || (uint32_t)partition->primary != wanted.indices[0];
}

static condition condition_of(const pd_reported_partition *partition) {
  if (partition->primary < 0) return partition->is_lost ? LOST : UNAVAILABLE;
  if (partition->missing_copies) return DEGRADED;
  return is_moving(partition) ? MOVING : IN_PLACE;
}

static void count_partitions(cluster_survey *survey) {
  for (size_t number = 0; number < survey->partition_count; number++) {
    const pd_reported_partition *partition = &survey->report.partitions[number];
    survey->by_condition[condition_of(partition)]++;
    survey->missing_copies += partition->missing_copies;
    survey->moving_partitions += is_moving(partition);
    if (partition->primary >= 0) {
      survey->by_member[partition->primary].primaries++;
      survey->by_member[partition->primary].sole_copies +=
          partition->missing_copies + 1 == survey->report.copies;
    }
    for (size_t i = 0; i < partition->in_sync.count; i++)
      survey->by_member[partition->in_sync.indices[i]].copies++;
    for (size_t i = 0; i < partition->wanted.count; i++)
      survey->by_member[partition->wanted.indices[i]].wanted++;
  }
}

// ---- Rows ----

static json_t *id_text(uint64_t id) {
  return json_sprintf("%016" PRIx64, id);
}

static double seconds(int64_t duration) {
  return (double)duration / (double)PD_SECOND;
}

static json_t *address_of(pd_draft *draft, const pd_member_report *report, size_t member) {
  return json_string(pd_draft_optional(draft, report->members[member].address));
}

static json_t *addresses_of(pd_draft *draft, const pd_member_report *report, pd_reported_members members) {
  json_t *list = json_array();
  for (size_t i = 0; i < members.count; i++)
    pd_draft_append(draft, list, address_of(draft, report, members.indices[i]));
  return list;
}

static json_t *describe_partition(pd_draft *draft, const pd_member_report *report, size_t number) {
  const pd_reported_partition *partition = &report->partitions[number];
  bool has_primary = partition->primary >= 0;
  json_t *row =
      json_pack("{sI ss sI so so so ss*}", "number", (json_int_t)number, "state",
                condition_names[condition_of(partition)], "epoch", (json_int_t)partition->epoch, "primary",
                has_primary ? address_of(draft, report, (size_t)partition->primary) : json_null(), "in_sync",
                addresses_of(draft, report, partition->in_sync), "wanted",
                addresses_of(draft, report, partition->wanted), "trouble",
                partition->trouble ? pd_draft_optional(draft, partition->trouble) : NULL);
  if (!has_primary || report->members[partition->primary].id != report->own_id) return row;
  pd_draft_set(draft, row, "lag_seconds", json_real(seconds(partition->lag)));
  pd_draft_count(draft, row, "unacknowledged_bytes", partition->unacknowledged_bytes);
  if (partition->has_learner) {
    pd_draft_set(draft, row, "copying",
                 json_pack("{so sI sI}", "to", address_of(draft, report, partition->learner), "copied_bytes",
                           (json_int_t)partition->copied_bytes, "total_bytes",
                           (json_int_t)PD_MAX(partition->bytes_to_copy, partition->copied_bytes)));
  }
  return row;
}

static json_t *list_partitions(pd_draft *draft, const cluster_survey *survey) {
  // Each condition gets the rows that the worse ones leave, and the list is then in the order of the numbers.
  size_t rows_for[CONDITION_COUNT], rows_left = draft->limit;
  for (int each = 0; each < CONDITION_COUNT; each++) {
    rows_for[each] = PD_MIN((size_t)survey->by_condition[each], rows_left);
    rows_left -= rows_for[each];
  }
  json_t *list = json_array();
  for (size_t number = 0; number < survey->partition_count; number++) {
    size_t *rows = &rows_for[condition_of(&survey->report.partitions[number])];
    if (!*rows) continue;
    --*rows;
    pd_draft_append(draft, list, describe_partition(draft, &survey->report, number));
  }
  return list;
}

static int troubled_first(const void *left, const void *right, void *context) {
  const pd_member_report *report = context;
  const pd_reported_member *a = &report->members[*(const size_t *)left],
                           *b = &report->members[*(const size_t *)right];
  int order = PD_COMPARE(strcmp(a->state, "up") == 0, strcmp(b->state, "up") == 0);
  return order ? order : strverscmp(a->address, b->address);
}

static json_t *list_members(pd_draft *draft, cluster_survey *survey) {
  pd_member_report *report = &survey->report;
  size_t *order = pd_arena_alloc(&draft->arena, report->member_count + 1, sizeof *order);
  if (!order) return NULL;
  for (size_t i = 0; i < report->member_count; i++) order[i] = i;
  qsort_r(order, report->member_count, sizeof *order, troubled_first, report);
  json_t *list = json_array();
  for (size_t i = 0; i < PD_MIN(report->member_count, draft->limit); i++) {
    const pd_reported_member *member = &report->members[order[i]];
    const holdings *held = &survey->by_member[order[i]];
    pd_draft_append(
        draft, list,
        json_pack("{so so ss ss sb sI sI sI}", "id", id_text(member->id), "address",
                  address_of(draft, report, order[i]), "zone", pd_draft_optional(draft, member->zone),
                  "state", member->state, "is_full", member->is_full, "primaries", held->primaries, "copies",
                  held->copies, "wanted", held->wanted));
  }
  return list;
}

// ---- Totals ----

static json_t *count_states(pd_draft *draft, const pd_member_report *report) {
  json_t *counts = json_pack("{si si si si}", "up", 0, "down", 0, "leaving", 0, "draining", 0);
  for (size_t i = 0; i < report->member_count; i++)
    pd_draft_count(draft, counts, report->members[i].state, 1);
  return counts;
}

static json_t *describe_own(const cluster_survey *survey) {
  const pd_member_report *report = &survey->report;
  holdings held = {0};
  const char *state = "joining";
  for (size_t i = 0; i < report->member_count; i++) {
    if (report->members[i].id != report->own_id) continue;
    held = survey->by_member[i];
    state = report->members[i].state;
  }
  int64_t lag = 0;
  uint64_t unacknowledged_bytes = 0, bytes_left = 0;
  for (size_t number = 0; number < survey->partition_count; number++) {
    const pd_reported_partition *partition = &report->partitions[number];
    lag = PD_MAX(lag, partition->lag);
    unacknowledged_bytes += partition->unacknowledged_bytes;
    if (partition->has_learner)
      bytes_left += partition->bytes_to_copy - PD_MIN(partition->copied_bytes, partition->bytes_to_copy);
  }
  return json_pack("{so ss sI sI sI sI sf sI sI sI sI}", "id", id_text(report->own_id), "state", state,
                   "primaries", held.primaries, "copies", held.copies, "wanted", held.wanted, "sole_copies",
                   held.sole_copies, "lag_seconds", seconds(lag), "unacknowledged_bytes",
                   (json_int_t)unacknowledged_bytes, "bytes_left_to_copy", (json_int_t)bytes_left,
                   "copied_bytes", (json_int_t)report->copied_bytes, "failovers",
                   (json_int_t)report->failovers);
}

static json_t *describe_cluster(pd_draft *draft) {
  cluster_survey survey = {0};
  const pd_member_report *report = &survey.report;
  pd_status *status = pd_member_describe(draft->sources->member, &draft->arena, &survey.report);
  pd_status_release(status);
  if (status) return NULL;
  survey.partition_count = report->partitions ? report->partition_count : 0;
  survey.by_member = pd_arena_alloc(&draft->arena, report->member_count + 1, sizeof *survey.by_member);
  if (!survey.by_member) return NULL;
  count_partitions(&survey);

  bool is_settled = !survey.moving_partitions && !survey.by_condition[LOST] &&
                    !survey.by_condition[UNAVAILABLE] &&
                    pd_member_awaits_nothing(draft->sources->member, report);
  const char *etcd_problem = report->etcd_problem ? pd_draft_optional(draft, report->etcd_problem) : NULL;
  return json_pack("{ss so sI sI sI sb ss* sb sb so sI sI sI sI so so so}", "name",
                   pd_draft_optional(draft, report->prefix), "id", id_text(report->cluster_id), "revision",
                   (json_int_t)report->revision, "copies", (json_int_t)report->copies, "partition_count",
                   (json_int_t)report->partition_count, "etcd_reachable", !etcd_problem, "etcd_problem",
                   etcd_problem, "is_forming", !report->partitions, "is_settled", is_settled,
                   "members_by_state", count_states(draft, report), "missing_copies", survey.missing_copies,
                   "unavailable_partitions", survey.by_condition[LOST] + survey.by_condition[UNAVAILABLE],
                   "lost_partitions", survey.by_condition[LOST], "moving_partitions",
                   survey.moving_partitions, "own", describe_own(&survey), "members",
                   list_members(draft, &survey), "partitions", list_partitions(draft, &survey));
}

void pd_draft_cluster(pd_draft *draft) {
  if (draft->sources->member) pd_draft_set(draft, draft->root, "cluster", describe_cluster(draft));
}

pd_status *pd_cluster_report_make(const pd_report_sources *sources, json_t **out_cluster) {
  pd_draft draft = {.sources = sources, .limit = PD_MAX_REPORT_ROWS};
  *out_cluster = describe_cluster(&draft);
  pd_arena_clear(&draft.arena);
  if (*out_cluster && !draft.failed) return NULL;
  json_decref(*out_cluster);
  return pd_out_of_memory();
}
