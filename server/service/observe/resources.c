// The report's list of variables, tables and queues: what each holds, and how much it is used.
#include <time.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/service/observe/draft.h"
#include "server/store/accumulator.h"
#include "server/store/census.h"
#include "server/store/embedding/table.h"
#include "server/store/lookup.h"
#include "server/store/queue.h"
#include "server/store/variable.h"

// For all locks together. A resource that stays locked is shown as it was last seen.
#define LOCK_PATIENCE (200 * PD_MILLISECOND)
// The strings of a tensor, and the elements of a queue, are estimated from this many.
enum { SAMPLES = 256 };

typedef struct row {
  pd_resource *resource;
  const char *kind, *shape;
  pd_dtype dtype;
  int64_t items;         // entries, elements or gradients; -1 if it has none to count
  size_t bytes, unique;  // the second is what the allocator holds for it, and for none before it
  uint64_t traffic;
  bool is_shown;
} row;

typedef struct survey {
  pd_draft *draft;
  struct timespec patience;
  pd_table seen;  // storage that has been counted: variables with equal initial values share it
} survey;

static size_t bytes_of_strings(const pd_tensor *tensor) {
  if (!pd_dtype_has_blobs(tensor->dtype) || !tensor->count) return 0;
  int64_t samples = PD_MIN(tensor->count, SAMPLES);
  size_t bytes = 0;
  for (int64_t i = 0; i < samples; i++) {
    const pd_blob *blob = ((pd_blob *const *)tensor->data)[i * tensor->count / samples];
    if (blob) bytes += sizeof *blob + blob->size;
  }
  return (size_t)((double)bytes * (double)tensor->count / (double)samples);
}

static bool is_first_sight(survey *own, const pd_tensor *storage) {
  uint64_t hash = pd_hash_number((uintptr_t)storage);
  if (pd_table_find(&own->seen, hash)) return false;
  pd_table_entry *entry = pd_arena_alloc(&own->draft->arena, 1, sizeof *entry);
  if (entry) pd_table_insert(&own->seen, entry, hash);
  own->draft->failed |= !entry;
  return true;
}

static void add_tensor(survey *own, row *into, const pd_tensor *tensor) {
  if (!tensor) return;
  size_t strings = bytes_of_strings(tensor);
  into->bytes += pd_tensor_bytes(tensor) + strings;
  const pd_tensor *storage = tensor->storage == PD_STORAGE_VIEW ? tensor->owner : tensor;
  if (!is_first_sight(own, storage)) return;
  size_t size = pd_tensor_bytes(storage);
  into->unique += strings + (storage->storage == PD_STORAGE_BLOCK ? pd_block_footprint(size) : size);
}

static bool lock_patiently(const survey *own, row *into, pthread_rwlock_t *lock) {
  if (pthread_rwlock_timedrdlock(lock, &own->patience) == 0) return true;
  into->bytes = into->unique = into->resource->census.last_seen_bytes;
  return false;
}

static void set_shape(const survey *own, row *into, pd_dims dims) {
  into->shape = pd_draft_optional(own->draft, PD_DIMS_TEXT(dims));
}

static void describe_variable(survey *own, row *into) {
  pd_variable *variable = (pd_variable *)into->resource;
  into->dtype = variable->dtype;
  if (!lock_patiently(own, into, &variable->lock)) return;
  if (variable->value) set_shape(own, into, pd_tensor_dims(variable->value));
  add_tensor(own, into, variable->value);
  pthread_rwlock_unlock(&variable->lock);
}

static void describe_table(survey *own, row *into) {
  pd_lookup *table = (pd_lookup *)into->resource;
  into->dtype = table->spec.value_dtype;
  set_shape(own, into, pd_shape_dims(&table->spec.value_shape));
  if (!lock_patiently(own, into, &table->lock)) return;
  into->items = table->size;
  add_tensor(own, into, table->keys);
  add_tensor(own, into, table->values);
  size_t index_bytes = table->spec.style == PD_LOOKUP_DENSE ? 0 : pd_packed_table_index_bytes(table);
  into->bytes += index_bytes;
  into->unique += index_bytes;
  pthread_rwlock_unlock(&table->lock);
}

static void describe_embedding(survey *own, row *into) {
  const pd_embedding *table = (const pd_embedding *)into->resource;
  pd_embedding_stats stats = pd_embedding_stats_of(table);
  into->dtype = PD_FLOAT32;
  set_shape(own, into, PD_DIMS(pd_embedding_config_of(table)->dim));
  into->items = stats.rows;
  into->bytes = into->unique = (size_t)stats.bytes;
}

// Nothing changes under the mutex, so there are no waits to serve afterwards.
static void describe_queue(PD_UNUSED survey *own, row *into) {
  pd_queue *queue = (pd_queue *)into->resource;
  pthread_mutex_lock(&queue->monitor.mutex);
  size_t samples = PD_MIN(queue->count, SAMPLES), bytes = 0;
  for (size_t i = 0; i < samples; i++) {
    const pd_element *element = queue->ring[(queue->head + i * queue->count / samples) % queue->ring_size];
    for (size_t j = 0; j < element->width; j++)
      bytes += pd_tensor_bytes(element->components[j]) + bytes_of_strings(element->components[j]);
  }
  into->items = (int64_t)queue->count;
  if (samples) into->bytes = into->unique = (size_t)((double)bytes * (double)queue->count / (double)samples);
  pthread_mutex_unlock(&queue->monitor.mutex);
}

static void describe_accumulator(survey *own, row *into) {
  pd_accumulator *accumulator = (pd_accumulator *)into->resource;
  into->dtype = accumulator->spec.dtype;
  pthread_mutex_lock(&accumulator->monitor.mutex);
  into->items = accumulator->sum.count;
  if (accumulator->adding) {
    into->bytes = into->unique = into->resource->census.last_seen_bytes;
  } else {
    add_tensor(own, into, accumulator->sum.values);
    add_tensor(own, into, accumulator->sum.indices);
    add_tensor(own, into, accumulator->sum.row_counts);
  }
  pthread_mutex_unlock(&accumulator->monitor.mutex);
}

// Other kinds hold next to nothing, or last for one step.
static const struct {
  const pd_resource_kind *kind;
  const char *name, *memory;
  void (*describe)(survey *own, row *into);
} kinds[] = {
    {&pd_resource_variable_kind, "variable", "variables", describe_variable},
    {&pd_ref_variable_kind, "variable", "variables", describe_variable},
    {&pd_lookup_kind, "table", "tables", describe_table},
    {&pd_embedding_kind, "embedding", "embeddings", describe_embedding},
    {&pd_queue_kind, "queue", "queues", describe_queue},
    {&pd_accumulator_kind, "accumulator", "accumulators", describe_accumulator},
};

static void add_row(survey *own, pd_draft_rows *rows, pd_resource *resource) {
  for (size_t i = 0; i < PD_COUNT_OF(kinds); i++) {
    if (kinds[i].kind != resource->kind) continue;
    row added = {.resource = resource,
                 .kind = kinds[i].name,
                 .items = -1,
                 .traffic = resource->census.read_bytes + resource->census.written_bytes};
    kinds[i].describe(own, &added);
    resource->census.last_seen_bytes = added.bytes;
    pd_draft_count(own->draft, own->draft->memory_by_kind, kinds[i].memory, added.unique);
    pd_draft_gather(rows, &added, sizeof added);
  }
}

static int largest_first(const void *left, const void *right) {
  const row *a = left, *b = right;
  return a->bytes != b->bytes ? PD_COMPARE(b->bytes, a->bytes)
                              : PD_COMPARE(a->resource->census.id, b->resource->census.id);
}

static int busiest_first(const void *left, const void *right) {
  const row *a = left, *b = right;
  return a->traffic != b->traffic ? PD_COMPARE(b->traffic, a->traffic) : largest_first(a, b);
}

static json_t *row_json(pd_draft *draft, const row *own) {
  const pd_resource_key *key = &own->resource->key;
  pd_census_entry *census = &own->resource->census;
  json_t *object = json_pack(
      "{sI ss ss ss si ss* ss* sI sI sI sI sI}", "id", (json_int_t)census->id, "kind", own->kind, "name",
      pd_draft_text(draft, census->label ? pd_bytes_of(census->label) : key->name), "container",
      pd_draft_text(draft, key->container), "device", key->device, "dtype",
      own->dtype ? pd_dtype_name(own->dtype) : NULL, "shape", own->shape, "bytes", (json_int_t)own->bytes,
      "reads", (json_int_t)census->reads, "read_bytes", (json_int_t)census->read_bytes, "writes",
      (json_int_t)census->writes, "written_bytes", (json_int_t)census->written_bytes);
  if (own->items >= 0) pd_draft_set(draft, object, "items", json_integer(own->items));
  return object;
}

void pd_draft_resources(pd_draft *draft) {
  for (size_t i = 0; i < PD_COUNT_OF(kinds); i++)
    pd_draft_count(draft, draft->memory_by_kind, kinds[i].memory, 0);
  survey own = {.draft = draft};
  clock_gettime(CLOCK_REALTIME, &own.patience);
  int64_t nanoseconds = own.patience.tv_nsec + LOCK_PATIENCE;
  own.patience = (struct timespec){own.patience.tv_sec + nanoseconds / PD_SECOND, nanoseconds % PD_SECOND};

  pd_resource_list all;
  pd_status *status = pd_census_list(&all);
  draft->failed |= status != NULL;
  pd_status_release(status);
  pd_draft_rows rows = {.draft = draft};
  for (size_t i = 0; i < all.count; i++) add_row(&own, &rows, all.items[i]);
  pd_draft_count(draft, draft->live, "resources", rows.count);

  // The largest and the busiest.
  row *items = rows.items;
  size_t room = pd_draft_rank(&rows, sizeof *items, largest_first);
  for (size_t i = 0; i < room; i++) items[i].is_shown = true;
  pd_draft_rank(&rows, sizeof *items, busiest_first);
  json_t *list = pd_draft_list(draft, "resources");
  for (size_t i = 0; i < rows.count; i++) {
    if (i < room || items[i].is_shown) pd_draft_append(draft, list, row_json(draft, &items[i]));
  }
  pd_free(rows.items);
  pd_table_drain(&own.seen);
  pd_resource_list_clear(&all);
}
