// Looking keys up; see table.h. A lookup for training first reads as any other does, beside other readers.
// Only what it has to change then takes a turn among the changes.
#include "common/base/alloc.h"
#include "server/store/census.h"
#include "server/store/embedding/batch.h"
#include "server/store/embedding/disk_rows.h"
#include "server/store/embedding/edit.h"

// Some keys of a lookup, and where their rows go.
typedef struct lookup {
  pd_embedding *table;
  pd_embedding_call *call;
  const int64_t *keys;
  uint32_t count;
  bool is_distinct;
  float *output;
  const uint32_t *places;  // optional: the row of `output` for each key
} lookup;

static pd_visit visit_of(const lookup *job) {
  return (pd_visit){.dim = job->table->dim,
                    .format = job->table->format,
                    .keys = job->keys,
                    .count = job->count,
                    .pool = job->call->may_block ? job->call->pool : NULL,
                    .output = job->output,
                    .places = job->places};
}

// Takes the present set and the receipt. Gives no set if each key of a lookup for training is a change
// anyway.
static pd_status *begin_reading(const lookup *job, bool training, pd_stripe_set **out_set) {
  pd_embedding *table = job->table;
  pthread_mutex_lock(&table->mutex);
  const pd_embedding_header *header = &table->header;
  bool is_retired = table->is_retired, tracks_use = header->config.max_age || header->config.max_bytes;
  *out_set = is_retired || (training && tracks_use) ? NULL : pd_embedding_retain_set_locked(table);
  job->call->receipt = pd_receipt_of_header(header);
  job->call->sequence = header->sequence;
  pthread_mutex_unlock(&table->mutex);
  return is_retired ? pd_embedding_was_deleted() : NULL;
}

// Consumes `set`. The caller frees the visit.
static pd_status *read_keys(const lookup *job, pd_stripe_set *set, pd_visit *visit) {
  pd_status *status = pd_visit_allocate(visit);
  if (!status) {
    pd_visit_plan(visit, set);
    if (job->table->is_on_disk) {
      status = pd_disk_rows_read(visit, job->call->may_block);
    } else if (!pd_visit_read(visit, job->call->may_block)) {
      status = pd_would_block();
    }
  }
  pd_stripe_set_release(set);
  return status;
}

static pd_status *read_only(const lookup *job) {
  pd_stripe_set *set;
  PD_TRY(begin_reading(job, false, &set));
  pd_visit visit = visit_of(job);
  visit.leaves_missing = job->table->incomplete_shards != 0;
  pd_status *status = read_keys(job, set, &visit);
  for (uint32_t i = 0; visit.leaves_missing && i < visit.bin_count && !status; i++) {
    if (visit.bins[i].missing_count) status = pd_mirror_lacks_rows();
  }
  pd_visit_free(&visit);
  return status;
}

pd_status *pd_embedding_read_present(pd_embedding *table, const int64_t *keys, size_t count,
                                     float *out_values, bool *out_is_missing) {
  lookup job = {table, &(pd_embedding_call){.may_block = true}, keys, (uint32_t)count, true, out_values,
                NULL};
  pd_stripe_set *set;
  PD_TRY(begin_reading(&job, false, &set));
  pd_visit visit = visit_of(&job);
  visit.leaves_missing = true;
  pd_status *status = read_keys(&job, set, &visit);
  memset(out_is_missing, 0, count * sizeof *out_is_missing);
  for (const pd_key_bin *bin = visit.bins; !status && bin < visit.bins + visit.bin_count; bin++) {
    for (uint32_t i = 0; i < bin->missing_count; i++) out_is_missing[visit.missing[bin->begin + i]] = true;
  }
  pd_visit_free(&visit);
  return status;
}

// ---- Training ----

static pd_status *pull_distinct(const lookup *job) {
  const pd_embedding_change change = {.kind = PD_CHANGE_PULL,
                                      .batch = {.keys = job->keys, .count = job->count, .is_distinct = true}};
  pd_visit visit = visit_of(job);
  pd_edit edit = {.passage = {.table = job->table}, .call = job->call, .change = &change, .visit = &visit};
  pd_status *status = pd_edit_keys(&edit);
  if (!edit.was_refused) return status || edit.verdict == PD_LEDGER_NEW ? status : read_only(job);
  pd_status_release(status);
  return read_only(job);
}

static uint32_t place_of(const lookup *job, uint32_t index) {
  return job->places ? job->places[index] : index;
}

// Each key is pulled to its first place, and copied from there to the others.
static pd_status *pull(const lookup *job) {
  if (job->is_distinct) return pull_distinct(job);
  pd_distinct_keys distinct;
  PD_TRY(pd_distinct_keys_init(&distinct, job->keys, job->count));
  uint32_t *first_places = distinct.firsts;
  for (uint32_t i = 0; i < distinct.count; i++) first_places[i] = place_of(job, distinct.firsts[i]);
  pd_status *status = pull_distinct(
      &(lookup){job->table, job->call, distinct.keys, distinct.count, true, job->output, first_places});
  size_t dim = job->table->dim;
  for (uint32_t i = 0; i < job->count && !status; i++) {
    size_t place = place_of(job, i), first = first_places[distinct.numbers[i]];
    if (place != first) memcpy(job->output + place * dim, job->output + first * dim, dim * sizeof(float));
  }
  pd_distinct_keys_clear(&distinct);
  return status;
}

// The visit has read all other keys. Its arrays are used again for the list of the missing ones.
static pd_status *pull_missing(const lookup *job, pd_visit *visit) {
  int64_t *keys = (int64_t *)visit->hashes;
  uint32_t *places = visit->order, count = 0;
  for (const pd_key_bin *bin = visit->bins; bin < visit->bins + visit->bin_count; bin++) {
    for (uint32_t i = 0; i < bin->missing_count; i++, count++) {
      places[count] = visit->missing[bin->begin + i];
      keys[count] = job->keys[places[count]];
    }
  }
  return count ? pull(&(lookup){job->table, job->call, keys, count, job->is_distinct, job->output, places})
               : NULL;
}

static pd_status *read_for_training(const lookup *job) {
  pd_stripe_set *set;
  PD_TRY(begin_reading(job, true, &set));
  if (!set) return pull(job);
  pd_visit visit = visit_of(job);
  visit.leaves_missing = true;
  pd_status *status = read_keys(job, set, &visit);
  if (!status) status = pull_missing(job, &visit);
  pd_visit_free(&visit);
  return status;
}

// ---- Any lookup ----

static pd_status *look_up(const lookup *job, bool training) {
  return training ? read_for_training(job) : read_only(job);
}

static pd_status *look_up_bags(pd_embedding *table, pd_embedding_call *call, const pd_embedding_batch *batch,
                               bool training, float *out_sums) {
  pd_distinct_keys distinct;
  PD_TRY(pd_distinct_keys_init(&distinct, batch->keys, batch->count));
  float *rows = pd_malloc(distinct.count * table->dim * sizeof *rows);
  pd_status *status =
      rows ? look_up(&(lookup){table, call, distinct.keys, distinct.count, true, rows, NULL}, training)
           : pd_out_of_memory();
  if (!status) pd_pool_bags(batch, &distinct, rows, table->dim, out_sums);
  pd_free(rows);
  pd_distinct_keys_clear(&distinct);
  return status;
}

pd_status *pd_embedding_lookup(pd_embedding *table, pd_embedding_call *call, const pd_embedding_batch *batch,
                               bool training, float *out_values) {
  lookup job = {table, call, batch->keys, (uint32_t)batch->count, batch->is_distinct, out_values, NULL};
  PD_TRY(batch->splits ? look_up_bags(table, call, batch, training, out_values) : look_up(&job, training));
  pd_count_read(&table->resource, batch->count * table->dim * sizeof(float));
  return NULL;
}
