#include "server/durable/reshard.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/embedding/keys.h"
#include "common/wire/message.h"
#include "server/durable/embedding_header.h"
#include "server/durable/merge.h"
#include "server/durable/table_index.h"

// What becomes of an entry of a source. The first is the default.
typedef enum entry_fate {
  FATE_FOLLOWS_SOURCE,  // It goes, as it is, to the daemon that takes the rest of its source.
  FATE_TAKEN,           // This daemon takes it as it is.
  FATE_MERGED,          // This daemon takes some of its keys.
  FATE_PASSED_OVER,
} entry_fate;

typedef struct entry_plan {
  entry_fate fate;
  pd_embedding *new_shard;  // to merge into; the store holds it
  int64_t clock_shift;
  bool had_more_shards;
} entry_plan;

typedef struct source_plan {
  pd_table_index tables;
  entry_plan *plans;  // for each of `tables`
} source_plan;

typedef struct reshard_job {
  const pd_state_owner *owner;
  pd_loader *loaders;
  source_plan *sources;
  size_t source_count;
  int shard, shard_count;
  bool accepts_loss;

  // The table that is being planned. The arrays have room for a shard from each source.
  pd_old_shard *old_shards;
  entry_plan **old_plans;
  size_t old_count;
  const char *folder_without_shard;  // of the first source that has none, or NULL
  bool shards_would_meet;            // if each followed its source
} reshard_job;

static pd_status *name_table(pd_status *status, const pd_manifest_entry *entry) {
  return pd_status_prefix(status, "the embedding table '%.*s'",
                          PD_BYTES_ARGS(pd_bytes_of_field(entry->name)));
}

// Consumes `loss`, which may be NULL.
static pd_status *refuse_or_accept(const reshard_job *job, pd_status *loss) {
  if (!loss) return NULL;
  pd_status *refusal = NULL;
  if (job->accepts_loss) {
    pd_log(PD_LOG_WARNING, "%s. That loss is accepted", pd_status_message(loss));
  } else {
    refusal = pd_error(PD_FAILED_PRECONDITION, "%s. To go on all the same, give --reshard-accept-loss",
                       pd_status_message(loss));
  }
  pd_status_release(loss);
  return refusal;
}

static size_t heir_of_source(const reshard_job *job, size_t source) {
  return source % (size_t)job->shard_count;
}

// ---- Planning: one table at a time, from the manifests alone ----

static void forget_old_shards(reshard_job *job) {
  for (size_t i = 0; i < job->old_count; i++) pd_embedding_header_clear(&job->old_shards[i].header);
  job->old_count = 0;
  job->folder_without_shard = NULL;
  job->shards_would_meet = false;
}

static pd_status *gather_old_shards(reshard_job *job, const pd_manifest_entry *table) {
  bool heir_has_shard[PD_MAX_SHARDS] = {false};
  for (size_t i = 0; i < job->source_count; i++) {
    const pd_loader *loader = &job->loaders[i];
    source_plan *source = &job->sources[i];
    size_t place = pd_table_index_place(&source->tables, table);
    if (place == source->tables.count) {
      if (!job->folder_without_shard) job->folder_without_shard = loader->folder;
      continue;
    }
    job->shards_would_meet |= heir_has_shard[heir_of_source(job, i)];
    heir_has_shard[heir_of_source(job, i)] = true;
    job->old_plans[job->old_count] = &source->plans[place];
    pd_old_shard *old = &job->old_shards[job->old_count++];
    old->folder = loader->folder;
    PD_TRY(pd_header_from_entry(loader->saved.manifest, source->tables.entries[place], &old->header));
  }
  return NULL;
}

static int64_t most_shards(const reshard_job *job) {
  int64_t most = 0;
  for (size_t i = 0; i < job->old_count; i++)
    most = PD_MAX(most, job->old_shards[i].header.config.shard_count);
  return most;
}

// Shard I of N is the hashes from I / N up to (I + 1) / N of the whole range.
static bool shares_keys(const reshard_job *job, const pd_embedding_config *old) {
  return old->shard * job->shard_count < (job->shard + 1) * old->shard_count &&
         job->shard * old->shard_count < (old->shard + 1) * job->shard_count;
}

// Makes the new shard, without keys yet.
static pd_status *plan_merge(reshard_job *job, const pd_manifest_entry *table) {
  PD_TRY(pd_check_entry_device(job->owner, table));
  pd_status *loss = pd_check_no_lost_changes(job->old_shards, job->old_count);
  // The caller names the table in an error, but not in a warning.
  PD_TRY(refuse_or_accept(job, job->accepts_loss ? name_table(loss, table) : loss));
  pd_embedding_header header = pd_merge_old_shards(
      job->old_shards, job->old_count, pd_bytes_of_field(table->name), job->shard, job->shard_count);
  int64_t pushes = header.clocks.pushes;
  pd_resource_key key = pd_entry_key(job->owner, table, &pd_embedding_kind);
  pd_resource *new_shard;
  PD_TRY(pd_embedding_begin_restoring(&key, &header, &new_shard));
  pd_resource *stored = pd_store_add(job->owner->store, new_shard);
  pd_resource_release(stored);
  if (stored != new_shard)
    return pd_error(PD_FAILED_PRECONDITION, "two containers have it, and in this job they would be one");
  for (size_t i = 0; i < job->old_count; i++) {
    const pd_embedding_header *old = &job->old_shards[i].header;
    *job->old_plans[i] = (entry_plan){.fate = shares_keys(job, &old->config) ? FATE_MERGED : FATE_PASSED_OVER,
                                      .new_shard = (pd_embedding *)stored,
                                      .clock_shift = pushes - old->clocks.pushes,
                                      .had_more_shards = old->config.shard_count > job->shard_count};
  }
  return NULL;
}

static pd_status *plan_table(reshard_job *job, const pd_manifest_entry *table) {
  PD_TRY(gather_old_shards(job, table));
  if (job->old_shards[0].header.identity.lease_ms) {
    pd_log(PD_LOG_INFO, "the temporary embedding table '%.*s' is left out",
           PD_BYTES_ARGS(pd_bytes_of_field(table->name)));
    for (size_t i = 0; i < job->old_count; i++) job->old_plans[i]->fate = FATE_PASSED_OVER;
    return NULL;
  }
  size_t old_shard_count = (size_t)most_shards(job);
  if (old_shard_count > job->source_count) {
    return pd_error(PD_FAILED_PRECONDITION, "it has %zu shards, and --restore-from names only %zu",
                    old_shard_count, job->source_count);
  }
  bool is_on_all_sources = old_shard_count == job->source_count;
  if (is_on_all_sources && job->folder_without_shard)
    return pd_error(PD_FAILED_PRECONDITION, "%s has no shard of it", job->folder_without_shard);
  if (!is_on_all_sources && (old_shard_count == 1 || !job->shards_would_meet)) return NULL;

  PD_TRY(pd_check_old_shards(job->old_shards, job->old_count));
  if (old_shard_count != (size_t)job->shard_count) return plan_merge(job, table);
  // With as many shards as before, each stays what it was, and its clients can go on.
  for (size_t i = 0; i < job->old_count; i++) {
    bool is_ours = job->old_shards[i].header.config.shard == job->shard;
    job->old_plans[i]->fate = is_ours ? FATE_TAKEN : FATE_PASSED_OVER;
  }
  return NULL;
}

static bool is_in_earlier_source(const reshard_job *job, size_t source, const pd_manifest_entry *table) {
  for (size_t i = 0; i < source; i++) {
    if (pd_table_index_find(&job->sources[i].tables, table)) return true;
  }
  return false;
}

static pd_status *plan_all(reshard_job *job) {
  for (size_t i = 0; i < job->source_count; i++) {
    source_plan *source = &job->sources[i];
    PD_TRY(pd_table_index_init(&source->tables, job->loaders[i].saved.manifest));
    source->plans = pd_calloc(source->tables.count + 1, sizeof *source->plans);
    if (!source->plans) return pd_out_of_memory();
  }
  for (size_t i = 0; i < job->source_count; i++) {
    const pd_table_index *tables = &job->sources[i].tables;
    for (size_t j = 0; j < tables->count; j++) {
      if (is_in_earlier_source(job, i, tables->entries[j])) continue;
      pd_status *status = plan_table(job, tables->entries[j]);
      forget_old_shards(job);
      PD_TRY(name_table(status, tables->entries[j]));
    }
  }
  return NULL;
}

// ---- Reading: one source at a time, since the indexes of many would not fit in memory together ----

static pd_status *merge_keys(const reshard_job *job, pd_loader *loader, const pd_manifest_entry *entry,
                             const entry_plan *plan) {
  int64_t evictions_before = pd_embedding_stats_of(plan->new_shard).evictions;
  PD_TRY(
      name_table(pd_embedding_table_read(&loader->rows, entry, plan->new_shard, plan->clock_shift), entry));
  pd_embedding_end_restoring(plan->new_shard, false);
  int64_t evictions = pd_embedding_stats_of(plan->new_shard).evictions - evictions_before;
  if (!evictions) return NULL;
  pd_status *loss = name_table(
      pd_error(PD_DATA_LOSS,
               "%" PRId64
               " rows are dropped while %s is read, to stay within max_bytes, which is for each shard",
               evictions, loader->folder),
      entry);
  if (plan->had_more_shards) return refuse_or_accept(job, loss);
  // With more room than before, the table only evicts what it would have in training.
  pd_log(PD_LOG_WARNING, "%s", pd_status_message(loss));
  pd_status_release(loss);
  return NULL;
}

static pd_status *take_entry(const reshard_job *job, pd_loader *loader, const pd_manifest_entry *entry) {
  PD_TRY(pd_loader_add(loader, entry, job->owner->store));
  if (!loader->has_left_out || job->accepts_loss) return NULL;  // The loader has logged the warning.
  return refuse_or_accept(job, pd_error(PD_DATA_LOSS, "two sources have '%.*s', and only one can be kept",
                                        PD_BYTES_ARGS(pd_bytes_of_field(entry->name))));
}

static pd_status *read_entry(const reshard_job *job, size_t source_index, const pd_manifest_entry *entry) {
  const source_plan *source = &job->sources[source_index];
  pd_loader *loader = &job->loaders[source_index];
  entry_plan plan = {.fate = FATE_FOLLOWS_SOURCE};
  if (entry->kind_case == PD_ENTRY_KIND(EMBEDDING_TABLE))
    plan = source->plans[pd_table_index_place(&source->tables, entry)];
  if (plan.fate == FATE_MERGED) return merge_keys(job, loader, entry, &plan);
  bool is_heir = heir_of_source(job, source_index) == (size_t)job->shard;
  bool is_taken = plan.fate == FATE_TAKEN || (plan.fate == FATE_FOLLOWS_SOURCE && is_heir);
  return is_taken ? take_entry(job, loader, entry) : NULL;
}

static pd_status *read_all(const reshard_job *job) {
  for (size_t i = 0; i < job->source_count; i++) {
    const pd_manifest *manifest = job->loaders[i].saved.manifest;
    for (size_t j = 0; j < manifest->n_entries; j++) PD_TRY(read_entry(job, i, manifest->entries[j]));
    pd_rows_reader_close(&job->loaders[i].rows);
  }
  return NULL;
}

pd_status *pd_reshard(const pd_state_owner *owner, pd_loader *sources, size_t source_count, int shard,
                      int shard_count, bool accepts_loss) {
  reshard_job job = {.owner = owner,
                     .loaders = sources,
                     .sources = pd_calloc(source_count, sizeof(source_plan)),
                     .source_count = source_count,
                     .shard = shard,
                     .shard_count = shard_count,
                     .accepts_loss = accepts_loss,
                     .old_shards = pd_calloc(source_count, sizeof(pd_old_shard)),
                     .old_plans = pd_calloc(source_count, sizeof(entry_plan *))};
  pd_status *status = job.sources && job.old_shards && job.old_plans ? plan_all(&job) : pd_out_of_memory();
  if (!status) status = read_all(&job);
  for (size_t i = 0; job.sources && i < source_count; i++) {
    pd_table_index_clear(&job.sources[i].tables);
    pd_free(job.sources[i].plans);
  }
  pd_free(job.sources);
  pd_free(job.old_shards);
  pd_free(job.old_plans);
  return status;
}
