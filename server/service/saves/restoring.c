// The steps of a restore on one daemon. Loading reads and checks everything, and changes nothing. The client
// then swaps the drafts in with ordinary table calls.
#include <inttypes.h>
#include <math.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "server/durable/saves/reader.h"
#include "server/replication/copies/variables.h"
#include "server/service/saves/job.h"

typedef struct loaded_variable {
  pd_tensor *value;
  // The one that the daemon has. Or else a new one, in no store yet, so that its memory is counted.
  pd_resource *variable;
} loaded_variable;

typedef struct pd_restoring {
  pd_resource **drafts;
  loaded_variable *variables;
  size_t draft_count, variable_count;
  size_t offered_count;  // of the drafts, from the first on, that have been put in the store
} pd_restoring;

// ---- Loading ----

// For a draft that has evicted rows. `max_bytes` is for each shard, so fewer shards have less room, which is
// easily overlooked. With as much room as was saved, the table only evicts what it would have in training.
static pd_status *check_room(const pd_stored_table *saved, const pd_embedding_config *config) {
  int64_t saved_limit = saved->shards[0]->settings->max_bytes;
  if (saved_limit <= 0) {
    return pd_error(PD_FAILED_PRECONDITION,
                    "its rows do not fit its max_bytes. It was saved without one, so lift the limit first");
  }
  double same_room = ceil((double)saved_limit * (double)saved->n_shards / (double)config->shard_count);
  if ((double)config->max_bytes >= same_room) return NULL;
  return pd_error(PD_FAILED_PRECONDITION,
                  "its rows do not fit its max_bytes, which is for each shard. To give it the room that it "
                  "had when it was saved, first make or configure it with a max_bytes of %.0f",
                  same_room);
}

static pd_status *load_draft(pd_save_job *job, pd_save_reader *reader, const Paramd__V1__DraftToLoad *wanted,
                             pd_save_answer *answer) {
  const Paramd__V1__TableShard *draft = wanted->draft;
  PD_REQUIRE(draft && draft->id && draft->lease_ms > 0 && draft->name.len >= 1 &&
                 draft->name.len <= PD_MAX_TABLE_NAME,
             "its draft needs a name, an id and a lease");
  pd_embedding_config config;
  PD_TRY(pd_config_of_shard(draft, &config));
  pd_resource_key key = pd_shard_key(job->options->tables, pd_bytes_of_field(draft->name), draft->shard);
  pd_resource *shard;
  PD_TRY(pd_save_read_shard(reader, wanted->source, &key,
                            &(pd_embedding_identity){draft->id, draft->lease_ms}, &config, &shard));
  job->restoring->drafts[job->restoring->draft_count++] = shard;
  int64_t evictions = pd_embedding_stats_of((pd_embedding *)shard).evictions;
  answer->evicted_rows += evictions;
  return evictions ? check_room(wanted->source, &config) : NULL;
}

// Its users rely on its type and its shape.
static pd_status *check_fits(pd_variable *variable, const pd_tensor *value) {
  if (variable->dtype != value->dtype) {
    return pd_error(PD_FAILED_PRECONDITION, "it was saved as %s, and is now %s", pd_dtype_name(value->dtype),
                    pd_dtype_name(variable->dtype));
  }
  pthread_rwlock_rdlock(&variable->lock);
  pd_dims dims = variable->value ? pd_tensor_dims(variable->value) : variable->declared_shape;
  pd_status *status = NULL;
  if (!pd_dims_match(dims, pd_tensor_dims(value))) {
    status = pd_error(PD_FAILED_PRECONDITION, "it was saved with shape %s, and now has %s",
                      PD_SHAPE_TEXT(value), PD_DIMS_TEXT(dims));
  }
  pthread_rwlock_unlock(&variable->lock);
  return status;
}

static pd_status *load_variable(pd_save_job *job, pd_save_reader *reader, const pd_stored_variable *saved) {
  if (saved->device >= (uint32_t)job->options->device_count) {
    return pd_error(PD_FAILED_PRECONDITION, "it was on CPU:%" PRIu32 ", which this daemon does not have",
                    saved->device);
  }
  loaded_variable *loaded = &job->restoring->variables[job->restoring->variable_count++];
  PD_TRY(pd_save_read_value(reader, saved, &loaded->value));
  pd_resource_key key = pd_save_job_variable_key(job, saved);
  loaded->variable = pd_store_find(job->options->tables->store, &key);
  if (loaded->variable) return check_fits((pd_variable *)loaded->variable, loaded->value);
  const pd_resource_kind *kind = saved->is_ref ? &pd_ref_variable_kind : &pd_resource_variable_kind;
  return pd_variable_new_with_value(kind, &key, loaded->value, &loaded->variable);
}

static pd_status *load_all(pd_save_job *job, pd_save_reader *reader, const pd_save_call *call,
                           pd_save_answer *answer) {
  for (size_t i = 0; i < call->n_variables; i++) {
    PD_TRY(pd_status_prefix(load_variable(job, reader, call->variables[i]), "the variable '%.*s'",
                            PD_BYTES_ARGS(pd_bytes_of_field(call->variables[i]->name))));
  }
  for (size_t i = 0; i < call->n_drafts; i++) {
    const Paramd__V1__DraftToLoad *wanted = call->drafts[i];
    PD_REQUIRE(wanted->source, "a draft has no source");
    PD_TRY(pd_status_prefix(load_draft(job, reader, wanted, answer), "the embedding table '%.*s'",
                            PD_BYTES_ARGS(pd_bytes_of_field(wanted->source->name))));
  }
  return NULL;
}

pd_status *pd_restoring_load(pd_save_job *job, const pd_save_call *call, PD_UNUSED pd_arena *arena,
                             pd_save_answer *answer) {
  pd_restoring *restoring = job->restoring = pd_arena_alloc(&job->arena, 1, sizeof *restoring);
  if (!restoring) return pd_out_of_memory();
  restoring->drafts = pd_arena_pointers(&job->arena, call->n_drafts);
  restoring->variables = pd_arena_alloc(&job->arena, call->n_variables + 1, sizeof *restoring->variables);
  if (!restoring->drafts || !restoring->variables) return pd_out_of_memory();
  pd_save_reader reader = {.location = job->location, .cancel = &job->cancel};
  pd_status *status = load_all(job, &reader, call, answer);
  pd_save_reader_close(&reader);
  return status;
}

// ---- Offering the drafts ----

static pd_status *offer(pd_save_job *job, void *context) {
  pd_resource *draft = context;
  pd_resource_retain(draft);
  pd_resource *named = (pd_resource *)pd_add_shard(job->options->tables, draft);
  pd_resource_release(named);
  return named == draft ? NULL
                        : pd_error(PD_ALREADY_EXISTS, "the draft '%s' exists already", draft->key.name.data);
}

// Adding a draft writes all of it to the log, so a disk that is too full is found before anything is
// replaced.
pd_status *pd_restoring_offer(pd_save_job *job, PD_UNUSED const pd_save_call *call, PD_UNUSED pd_arena *arena,
                              PD_UNUSED pd_save_answer *answer) {
  pd_table_service *tables = job->options->tables;
  pd_restoring *restoring = job->restoring;
  if (tables->wal) PD_TRY(pd_wal_admit(tables->wal, 0, true));
  uint64_t logged_at = 0;
  while (restoring->offered_count < restoring->draft_count) {
    PD_TRY(pd_status_retain(pd_cancel_reason(&job->cancel)));
    pd_resource *draft = restoring->drafts[restoring->offered_count];
    PD_TRY(pd_save_job_change_partition(job, &draft->key, offer, draft));
    restoring->offered_count++;
    logged_at = PD_MAX(logged_at, draft->logged_at);
  }
  return pd_save_job_await_log(job, logged_at);
}

// ---- Assigning the variables ----

static pd_status *assign(pd_store *store, const loaded_variable *loaded, pd_journal_mark *mark) {
  // If it was deleted or made anew meanwhile, this gives the one that has the name now.
  pd_variable *variable = (pd_variable *)loaded->variable;
  pd_resource_retain(&variable->resource);
  variable = (pd_variable *)pd_store_add(store, &variable->resource);
  pd_update update = {.mark = mark, .count = 1, .variables = {variable}};
  pd_status *status = check_fits(variable, loaded->value);
  if (!status) status = pd_update_lock(&update, true);
  if (!status) {
    status = pd_update_assign(&update, loaded->value, true);
    pd_update_unlock(&update);
  }
  pd_resource_release(variable);
  return pd_status_prefix(status, "the variable '%s'", loaded->variable->key.name.data);
}

// Going through the partition keeps the variable's ledger in step.
static pd_status *assign_replicated(pd_save_job *job, void *context) {
  const loaded_variable *loaded = context;
  const pd_resource_key *key = &loaded->variable->key;
  pd_variable_call call = {.method = PD_VARIABLE_METHOD(ASSIGN),
                           .name = key->name,
                           .dtype = loaded->value->dtype,
                           .value = loaded->value,
                           .may_block = true};
  uint32_t number = (uint32_t)pd_partition_of_container(key->container);
  pd_status *status =
      pd_partition_serve_variable(pd_member_partition(job->options->tables->member, number), &call);
  return pd_status_prefix(status, "the variable '%s'", key->name.data);
}

static void release_variables(pd_restoring *restoring) {
  for (size_t i = 0; i < restoring->variable_count; i++) {
    pd_tensor_release(restoring->variables[i].value);
    pd_resource_release(restoring->variables[i].variable);
  }
  restoring->variable_count = 0;
}

pd_status *pd_restoring_assign(pd_save_job *job, PD_UNUSED const pd_save_call *call,
                               PD_UNUSED pd_arena *arena, PD_UNUSED pd_save_answer *answer) {
  pd_restoring *restoring = job->restoring;
  pd_log(PD_LOG_INFO, "restoring from %s (shards: %zu, variables: %zu)", job->location,
         restoring->draft_count, restoring->variable_count);
  pd_journal_mark mark = 0;
  const pd_table_service *tables = job->options->tables;
  for (size_t i = 0; i < restoring->variable_count; i++) {
    loaded_variable *loaded = &restoring->variables[i];
    PD_TRY(tables->member
               ? pd_save_job_change_partition(job, &loaded->variable->key, assign_replicated, loaded)
               : assign(tables->store, loaded, &mark));
  }
  if (tables->member && tables->wal) mark = pd_wal_end(tables->wal);
  release_variables(restoring);
  return pd_save_job_await_log(job, mark);
}

// A draft that has been swapped in is retired already. Once swapping has begun, a client that is only slow
// must be able to finish, so the other drafts are then left to their leases. In a cluster the client deletes
// them, wherever they are by then.
void pd_restoring_end(pd_save_job *job, bool is_abandoned) {
  pd_restoring *restoring = job->restoring;
  if (!restoring) return;
  release_variables(restoring);
  bool leaves_drafts = job->partition_count || (is_abandoned && job->last_step == PD_SAVE_METHOD(ASSIGN));
  size_t removable = leaves_drafts ? 0 : restoring->offered_count;
  for (size_t i = 0; i < restoring->draft_count; i++) {
    pd_embedding *draft = (pd_embedding *)restoring->drafts[i];
    if (i < removable && pd_embedding_retire(draft, false)) pd_remove_shard(job->options->tables, draft);
    pd_resource_release(draft);
  }
}
