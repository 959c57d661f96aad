#include "server/service/observe/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/base/version.h"
#include "common/wire/message.h"
#include "paramd/v1/paramd.pb-c.h"
#include "server/base/nested_fields.h"
#include "server/collective/sequence/methods.h"
#include "server/durable/snapshots.h"
#include "server/net/admission.h"
#include "server/net/peers.h"
#include "server/runtime/graph/catalog.h"
#include "server/service/eager/context.h"
#include "server/service/follower/follower.h"
#include "server/service/observe/draft.h"
#include "server/store/disk/disk.h"
#include "server/trace/calls.h"
#include "server/trace/profiler.h"
#include "server/trace/waiting.h"

static double seconds(int64_t duration) {
  return (double)PD_MAX(duration, 0) / (double)PD_SECOND;
}

// Ids have 64 bits, which JavaScript's numbers do not hold.
static json_t *id_text(int64_t id) {
  return json_sprintf("%" PRId64, id);
}

// ---- Calls ----

static json_t *describe_calls(pd_draft *draft, const pd_call_counts *counts) {
  json_t *latency = json_array(), *errors = json_object();
  for (int i = 0; i < PD_LATENCY_BUCKETS; i++)
    pd_draft_append(draft, latency, json_integer((json_int_t)counts->by_latency[i]));
  for (pd_code code = PD_CANCELLED; code <= PD_UNAUTHENTICATED; code++) {
    if (counts->errors[code]) pd_draft_count(draft, errors, pd_code_name(code), counts->errors[code]);
  }
  return json_pack("{ss sI sf sI sI so so}", "method", counts->method, "calls", (json_int_t)counts->calls,
                   "seconds", seconds((int64_t)counts->nanoseconds), "received_bytes",
                   (json_int_t)counts->received_bytes, "sent_bytes", (json_int_t)counts->sent_bytes, "errors",
                   errors, "latency", latency);
}

static void add_calls(pd_draft *draft) {
  json_t *bounds = pd_draft_list(draft, "latency_bounds_seconds");
  json_t *list = pd_draft_list(draft, "calls");
  for (int i = 0; i < PD_LATENCY_BUCKETS - 1; i++)
    pd_draft_append(draft, bounds, json_real(seconds(pd_latency_bound(i))));
  pd_call_counts counts;
  for (size_t i = 0; pd_call_meter_read(i, &counts); i++)
    pd_draft_append(draft, list, describe_calls(draft, &counts));
}

// ---- Waits ----

typedef struct wait_row {
  int64_t since, step_id;
  const char *kind, *key, *peer, *address, *node, *op;
} wait_row;

static void gather_wait(void *context, const pd_waiting *waiting) {
  pd_draft_rows *rows = context;
  pd_draft *draft = rows->draft;
  const pd_wait_facts *facts = &waiting->facts;
  wait_row row = {.since = waiting->since,
                  .step_id = facts->step_id,
                  .kind = facts->kind,
                  .key = pd_draft_text(draft, facts->key),
                  .peer = pd_draft_text(draft, facts->peer),
                  .address = pd_draft_optional(draft, facts->address),
                  .node = pd_draft_optional(draft, facts->node),
                  .op = pd_draft_optional(draft, facts->op)};
  pd_draft_gather(rows, &row, sizeof row);
}

static int oldest_first(const void *a, const void *b) {
  return PD_COMPARE(((const wait_row *)a)->since, ((const wait_row *)b)->since);
}

static void add_waits(pd_draft *draft) {
  pd_draft_rows rows = {.draft = draft};
  pd_waiting_each(gather_wait, &rows);
  size_t shown = pd_draft_rank(&rows, sizeof(wait_row), oldest_first);
  json_t *list = pd_draft_list(draft, "waits");
  json_t *by_kind = pd_draft_object(draft, "waits_by_kind");
  pd_draft_count(draft, draft->live, "waits", rows.count);
  for (size_t i = 0; i < rows.count; i++) {
    const wait_row *row = (const wait_row *)rows.items + i;
    pd_draft_count(draft, by_kind, row->kind, 1);
    if (i >= shown) continue;
    pd_draft_append(draft, list,
                    json_pack("{ss ss ss ss ss ss so sf}", "kind", row->kind, "key", row->key, "peer",
                              row->peer, "address", row->address, "node", row->node, "op", row->op, "step_id",
                              id_text(row->step_id), "age_seconds", seconds(draft->now - row->since)));
  }
  pd_free(rows.items);
}

// ---- Graphs, contexts and peers ----

static void gather_graph(void *context, const pd_catalog_facts *facts) {
  pd_draft_rows *rows = context;
  pd_catalog_facts row = *facts;
  row.name = pd_draft_optional(rows->draft, facts->name);
  row.session = pd_draft_optional(rows->draft, facts->session);
  pd_draft_gather(rows, &row, sizeof row);
}

static int most_run_first(const void *a, const void *b) {
  return PD_COMPARE(((const pd_catalog_facts *)b)->runs, ((const pd_catalog_facts *)a)->runs);
}

static void add_graphs(pd_draft *draft) {
  pd_draft_rows rows = {.draft = draft};
  pd_catalog_each(gather_graph, &rows);
  size_t shown = pd_draft_rank(&rows, sizeof(pd_catalog_facts), most_run_first);
  size_t bytes = 0;
  json_t *list = pd_draft_list(draft, "graphs");
  for (size_t i = 0; i < rows.count; i++) {
    const pd_catalog_facts *row = (const pd_catalog_facts *)rows.items + i;
    bytes += row->bytes;
    if (i >= shown) continue;
    pd_draft_append(
        draft, list,
        json_pack("{sI ss ss ss sI sI}", "id", (json_int_t)row->id, "kind", row->kind, "name", row->name,
                  "session", row->session, "nodes", (json_int_t)row->nodes, "runs", (json_int_t)row->runs));
  }
  pd_draft_count(draft, draft->live, "graphs", rows.count);
  pd_draft_count(draft, draft->memory_by_kind, "graphs", bytes);
  pd_free(rows.items);
}

static void add_contexts(pd_draft *draft) {
  pd_eager_contexts *contexts = draft->sources->contexts;
  json_t *list = pd_draft_list(draft, "contexts");
  pthread_mutex_lock(&contexts->mutex);
  pd_draft_count(draft, draft->live, "contexts", contexts->by_id.count);
  for (pd_link *link = contexts->by_recency.last; link && json_array_size(list) < draft->limit;
       link = link->previous) {
    pd_eager_context *context = PD_CONTAINER_OF(link, pd_eager_context, recency);
    pthread_mutex_lock(&context->handles.mutex);
    json_int_t tensors = (json_int_t)context->handles.by_id.count;
    pthread_mutex_unlock(&context->handles.mutex);
    pd_draft_append(draft, list,
                    json_pack("{so sI sI sf}", "id", json_sprintf("%" PRIu64, context->id), "view",
                              (json_int_t)context->view, "tensors", tensors, "idle_seconds",
                              seconds(draft->now - context->last_used)));
  }
  pthread_mutex_unlock(&contexts->mutex);
}

static void gather_peer(void *context, const pd_peer_facts *facts) {
  pd_draft_rows *rows = context;
  pd_peer_facts row = *facts;
  row.name = pd_draft_optional(rows->draft, facts->name);
  row.address = pd_draft_optional(rows->draft, facts->address);
  row.error_message = pd_draft_optional(rows->draft, facts->error_message);
  pd_draft_gather(rows, &row, sizeof row);
}

static int troubled_first(const void *left, const void *right) {
  const pd_peer_facts *a = left, *b = right;
  if (a->is_connected != b->is_connected) return a->is_connected ? 1 : -1;
  return strverscmp(a->name, b->name);
}

static void add_peers(pd_draft *draft) {
  pd_draft_rows rows = {.draft = draft};
  pd_peers_each(draft->sources->peers, gather_peer, &rows);
  size_t shown = pd_draft_rank(&rows, sizeof(pd_peer_facts), troubled_first);
  json_t *list = pd_draft_list(draft, "peers");
  pd_draft_count(draft, draft->live, "peers", rows.count);
  for (size_t i = 0; i < shown; i++) {
    const pd_peer_facts *row = (const pd_peer_facts *)rows.items + i;
    json_t *object = json_pack("{ss ss sb si sI sI sI}", "name", row->name, "address", row->address,
                               "connected", row->is_connected, "calls_in_flight", row->calls_in_flight,
                               "transfers", (json_int_t)row->transfers, "received_bytes",
                               (json_int_t)row->received_bytes, "errors", (json_int_t)row->errors);
    if (row->unreachable_since && !row->is_connected) {
      pd_draft_set(draft, object, "unreachable_seconds",
                   json_real(seconds(draft->now - row->unreachable_since)));
    }
    if (row->error_code) {
      pd_draft_set(draft, object, "last_error",
                   json_pack("{ss ss sf}", "code", pd_code_name(row->error_code), "message",
                             row->error_message, "age_seconds", seconds(draft->now - row->error_time)));
    }
    pd_draft_append(draft, list, object);
  }
  pd_free(rows.items);
}

// ---- Step sequences ----

static json_t *describe_sequence(pd_draft *draft, const Paramd__V1__SequenceInfo *info) {
  json_t *members = json_array();
  for (size_t i = 0; i < info->n_members; i++)
    pd_draft_append(draft, members, json_string(pd_draft_optional(draft, info->members[i])));
  return json_pack("{so so so sI ss sI sI so}", "key", id_text(info->key), "first_step_id",
                   id_text(info->first_step_id), "next_step_id", id_text(info->next_step_id), "changes",
                   (json_int_t)info->changes, "last_change", pd_draft_optional(draft, info->last_change),
                   "running", (json_int_t)info->running, "waiting", (json_int_t)info->waiting, "members",
                   members);
}

static void take_answer(PD_UNUSED pd_question *question) {}

// ListSequences never waits, so its answer comes on this thread.
static void add_sequences(pd_draft *draft) {
  json_t *list = pd_draft_list(draft, "sequences");
  pd_question question = {.on_answer = take_answer};
  pd_collectives_serve(draft->sources->runtime->collectives, &pd_list_sequences, (pd_reader){0}, &question);
  Paramd__V1__ListSequencesResponse *reply = NULL;
  pd_status *status = question.status ? question.status : pd_writer_check(&question.reply);
  if (!status) {
    status = pd_message_parse(&paramd__v1__list_sequences_response__descriptor,
                              pd_reader_of((pd_bytes){question.reply.bytes, question.reply.size}),
                              &draft->arena, &reply);
  }
  // Any other error means that the daemon is stopping, and has no sequences.
  draft->failed |= pd_status_code(status) == PD_RESOURCE_EXHAUSTED;
  pd_draft_set(draft, draft->root, "collective_leader",
               json_string(pd_draft_optional(draft, status ? NULL : reply->leader)));
  for (size_t i = 0; !status && i < PD_MIN(reply->n_sequences, draft->limit); i++)
    pd_draft_append(draft, list, describe_sequence(draft, reply->sequences[i]));
  pd_status_release(status);
  pd_writer_clear(&question.reply);
}

// ---- The process ----

// Comes last, since the other sections add up the kinds. `total` was read before the report itself allocated
// anything.
static void add_memory(pd_draft *draft, size_t total) {
  json_t *by_kind = draft->memory_by_kind, *value;
  pd_draft_count(draft, by_kind, "profile", pd_profile_bytes());
  size_t named = 0;
  const char *kind;
  json_object_foreach(by_kind, kind, value) named += (size_t)json_integer_value(value);
  // The kinds were measured later than the total, so they may add up to more.
  total = PD_MAX(total, named);
  pd_draft_count(draft, by_kind, "other", total - named);
  pd_draft_set(draft, draft->root, "memory",
               json_pack("{sI sI sI sO}", "total_bytes", (json_int_t)total, "budget_bytes",
                         (json_int_t)pd_memory_budget(), "resident_bytes", (json_int_t)pd_resident_bytes(),
                         "by_kind", by_kind));
}

static json_t *describe_process(pd_draft *draft) {
  const pd_report_sources *sources = draft->sources;
  struct timespec cpu;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
  return json_pack("{ss ss ss so si sf sf sb sb sI}", "version", PD_VERSION, "task", sources->task, "address",
                   pd_draft_optional(draft, sources->address), "incarnation",
                   json_sprintf("%016" PRIx64, sources->runtime->incarnations[0]), "threads",
                   pd_pool_threads(sources->runtime->pool), "uptime_seconds",
                   seconds(draft->now - sources->started), "cpu_seconds",
                   seconds(cpu.tv_sec * PD_SECOND + cpu.tv_nsec), "profiling",
                   pd_profile_level_now() != PD_PROFILE_OFF, "stopping",
                   pd_cancel_reason(sources->draining) != NULL, "unix_seconds", (json_int_t)time(NULL));
}

static void add_sessions_and_steps(pd_draft *draft) {
  pd_runtime *runtime = draft->sources->runtime;
  pthread_mutex_lock(&runtime->mutex);
  size_t sessions = runtime->sessions.count;
  pthread_mutex_unlock(&runtime->mutex);
  pd_draft_count(draft, draft->live, "sessions", sessions);
  pd_draft_count(draft, draft->live, "steps", pd_steps_count(&runtime->steps));
  pd_admission_counts admission = pd_admission_count();
  pd_draft_count(draft, draft->live, "held_back", admission.waiting);
  pd_draft_count(draft, draft->root, "delayed_reads", admission.delayed);
  pd_draft_count(draft, draft->root, "runs", pd_steps_get_activity(&runtime->steps).runs);
}

// ---- Snapshots ----

static json_t *describe_uncovered(pd_draft *draft) {
  pd_uncovered_list uncovered = pd_list_uncovered(draft->sources->runtime->store);
  json_t *list = json_array();
  for (size_t i = 0; i < uncovered.count; i++) {
    const pd_uncovered *state = &uncovered.items[i];
    pd_draft_append(
        draft, list,
        json_pack("{ss sI sI ss ss}", "kind", state->kind->name, "count", (json_int_t)state->count, "bytes",
                  (json_int_t)state->bytes, "what", state->kind->what, "kept_in", state->kind->kept_in));
  }
  return list;
}

static void add_wal(pd_draft *draft, const pd_wal_stats *stats, uint64_t replay_bytes) {
  static const char *const modes[] = {[PD_WAL_SYNC] = "sync", [PD_WAL_TIMER] = "timer", [PD_WAL_OFF] = "off"};
  const char *refusal = stats->refusal ? pd_draft_optional(draft, pd_status_message(stats->refusal)) : NULL;
  json_t *wal = json_pack(
      "{ss sb sb ss* sI sI sI sf sI sI sI}", "mode", modes[stats->mode], "enabled", stats->mode != PD_WAL_OFF,
      "refuses_changes", stats->refusal != NULL, "refusal", refusal, "records", (json_int_t)stats->records,
      "written_bytes", (json_int_t)stats->written_bytes, "syncs", (json_int_t)stats->syncs, "sync_seconds",
      seconds(stats->sync_time), "failures", (json_int_t)stats->failures, "unsynced_bytes",
      (json_int_t)stats->unsynced_bytes, "replay_bytes", (json_int_t)replay_bytes);
  pd_draft_set(draft, draft->root, "wal", wal);
}

static void add_snapshots(pd_draft *draft) {
  pd_snapshot_stats stats = pd_snapshots_stats(draft->sources->snapshots);
  const char *failure =
      stats.last_failure ? pd_draft_optional(draft, pd_status_message(stats.last_failure)) : NULL;
  pd_status_release(stats.last_failure);
  json_t *snapshots = json_pack(
      "{sb sf sI sI sI ss* sI sI sb sb sf so}", "enabled", draft->sources->snapshots != NULL,
      "interval_seconds", seconds(stats.interval), "completed", (json_int_t)stats.completed, "failed",
      (json_int_t)stats.failed, "failed_in_a_row", (json_int_t)stats.failed_in_a_row, "last_failure", failure,
      "newest", (json_int_t)stats.newest, "newest_unix_seconds", (json_int_t)stats.newest_unix_seconds,
      "newest_was_loaded", stats.newest_was_loaded, "has_changed", stats.has_changed, "unsaved_seconds",
      seconds(stats.unsaved), "not_covered", describe_uncovered(draft));
  pd_draft_set(draft, draft->root, "snapshots", snapshots);
  add_wal(draft, &stats.wal, stats.replay_bytes);
  pd_status_release(stats.wal.refusal);
}

static void add_rows_on_disk(pd_draft *draft) {
  const pd_disk_counts *counts = &pd_disk_counters;
  json_t *rows = json_pack(
      "{sI sI sI sI sI sI sI sI sI}", "hits", (json_int_t)counts->hits, "misses", (json_int_t)counts->misses,
      "device_reads", (json_int_t)counts->device_reads, "read_bytes", (json_int_t)counts->read_bytes,
      "written_bytes", (json_int_t)counts->written_bytes, "failed_reads", (json_int_t)counts->failed_reads,
      "failed_writes", (json_int_t)counts->failed_writes, "cache_bytes", (json_int_t)counts->cache_bytes,
      "file_bytes", (json_int_t)counts->file_bytes);
  pd_draft_set(draft, draft->root, "disk_rows", rows);
}

// ---- Following ----

static void add_follower(pd_draft *draft) {
  if (!draft->sources->follower) return;
  pd_follower_stats stats = pd_follower_stats_of(draft->sources->follower);
  const char *trouble = stats.trouble ? pd_draft_optional(draft, pd_status_message(stats.trouble)) : NULL;
  pd_status_release(stats.trouble);
  json_t *follower = json_pack(
      "{ss sb sb sf sI sI sI sI sI ss*}", "source", pd_draft_optional(draft, stats.source), "is_of_save",
      stats.is_of_save, "is_ready", stats.is_ready, "lag_seconds", seconds(stats.lag), "tables",
      (json_int_t)stats.counts.tables, "scanning_shards", (json_int_t)stats.counts.scanning_shards,
      "lost_shards", (json_int_t)stats.counts.lost_shards, "scans", (json_int_t)stats.counts.scans,
      "received_rows", (json_int_t)stats.counts.received_rows, "trouble", trouble);
  pd_draft_set(draft, draft->root, "follower", follower);
}

// ---- The whole ----

pd_status *pd_report_make(const pd_report_sources *sources, const pd_report_query *query,
                          json_t **out_report) {
  size_t total_bytes = pd_live_bytes();
  pd_draft draft = {.sources = sources,
                    .limit = PD_MIN(query->limit, PD_MAX_REPORT_ROWS),
                    .now = pd_now(),
                    .memory_by_kind = json_object()};
  draft.root = describe_process(&draft);
  draft.live = pd_draft_object(&draft, "live");
  add_sessions_and_steps(&draft);
  add_waits(&draft);
  add_calls(&draft);
  pd_status *status = pd_draft_resources(&draft, query);
  add_graphs(&draft);
  add_contexts(&draft);
  add_peers(&draft);
  add_snapshots(&draft);
  add_rows_on_disk(&draft);
  pd_draft_cluster(&draft);
  add_follower(&draft);
  add_sequences(&draft);
  add_memory(&draft, total_bytes);
  json_decref(draft.memory_by_kind);
  pd_arena_clear(&draft.arena);
  if (!status && draft.failed) status = pd_out_of_memory();
  if (status) json_decref(draft.root);
  *out_report = status ? NULL : draft.root;
  return status;
}

static int append(const char *bytes, size_t size, void *writer) {
  pd_write_raw(writer, (pd_bytes){bytes, size});
  return 0;
}

void pd_write_report(pd_writer *writer, const json_t *report) {
  size_t flags = JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(14);
  if (json_dump_callback(report, append, writer, flags) != 0) writer->failed = true;
}
