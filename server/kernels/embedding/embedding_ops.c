// paramd's own ops for embedding tables. Each name begins with HashEmbedding, and all but Handle take the
// handle as their first input. Keys are int64, may repeat, and may have any shape where there are no bags. A
// key of another shard is INVALID_ARGUMENT. DestroyResourceOp deletes a table.
//
//   Create        Its attrs are the settings, with shard and shard_count. Does nothing if the table exists.
//   Lookup        Changes the table only with the attr `training`.
//   PooledLookup  Bag b is keys[splits[b]:splits[b + 1]]. The weights may be empty. The combiner "mean"
//                 divides by the number of keys.
//   Apply         Takes one step. PooledApply does so from a gradient for each bag.
//   Import        An empty state resets it. The count of steps moves forward to `step`.
//   Export        The cursor is 0 at first, and -1 after the last page. A page is cut to a quarter of the
//                 free memory. Training may go on.
#include "common/base/alloc.h"
#include "common/embedding/keys.h"
#include "common/embedding/seed.h"
#include "server/kernels/framework/logging.h"
#include "server/kernels/framework/resources.h"
#include "server/runtime/session.h"
#include "server/store/embedding/change.h"
#include "server/store/embedding/stream.h"

// Few keys can stand for many bytes, which the executor cannot tell from the inputs. A call below this is
// usually brief, and the executor places it by the time that it last took.
#define MAX_INLINE_BYTES (2 * PD_MIB)

enum { TABLE, KEYS, SPLITS, WEIGHTS };

// ---- Naming and making ----

static pd_status *make_handle(pd_kernel *kernel, const pd_kernel_setup *setup) {
  pd_handle_spec spec = {.kind = &pd_embedding_kind};
  PD_TRY(pd_resource_key_of_node(kernel, setup, spec.kind, &spec.key));
  pd_tensor *handle;
  PD_TRY(pd_handle_new(setup->session, &spec, &handle));
  kernel->state = handle;
  return NULL;
}

static void release_handle(pd_kernel *kernel) {
  pd_tensor_release(kernel->state);
}

static pd_status *give_handle(pd_context *context) {
  context->outputs[0] = pd_tensor_retain(context->kernel->state);
  return NULL;
}

static pd_status *read_config(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  pd_embedding_config *config = kernel->state = pd_arena_alloc(&kernel->arena, 1, sizeof *config);
  if (!config) return pd_out_of_memory();
  for (const pd_embedding_field *field = pd_embedding_fields; field->name; field++) {
    void *value = (char *)config + field->offset;
    if (field->choices) {
      PD_TRY(pd_embedding_config_choose(config, field, pd_attr_bytes(&kernel->attrs, field->name)));
    } else if (field->is_float) {
      *(float *)value = pd_attr_float(&kernel->attrs, field->name);
    } else {
      *(int64_t *)value = pd_attr_int(&kernel->attrs, field->name);
    }
  }
  return pd_embedding_config_check(config);
}

static pd_status *output_number(pd_context *context, uint32_t output, int64_t number) {
  return pd_output_ints(context, output, PD_SCALAR, &number);
}

static pd_status *create(pd_context *context) {
  pd_embedding_config config = *(const pd_embedding_config *)context->kernel->state;
  bool has_seed = config.seed != PD_NO_SEED;
  pd_resource_key key;
  pd_resource *table;
  PD_TRY(pd_handle_resolve(context, TABLE, &pd_embedding_kind, &key, &table));
  if (!table) {
    PD_TRY(pd_before_naming(context));
    if (!has_seed) config.seed = pd_seed_of_name(key.name);
    PD_TRY(pd_embedding_new(&key, &config, NULL, &table));
    table = pd_store_add(context->session->store, table);
  }
  pd_after_naming(context);
  pd_embedding_config existing = pd_embedding_config_of((pd_embedding *)table);
  pd_resource_release(table);
  if (!has_seed) config.seed = existing.seed;
  PD_TRY(pd_status_prefix(pd_embedding_config_compare(&existing, &config),
                          "the embedding table '%.*s' exists already", PD_BYTES_ARGS(key.name)));
  return output_number(context, 0, (int64_t)pd_embedding_state_size(&config));
}

// ---- Batches ----

static int64_t dim_of(const pd_embedding *table) {
  return (int64_t)pd_embedding_dim_of(table);
}

static int64_t state_size_of(const pd_embedding *table) {
  return (int64_t)pd_embedding_state_size_of(table);
}

static pd_status *name_table(const pd_embedding *table, pd_status *status) {
  return pd_status_prefix(status, "the embedding table '%s'", ((const pd_resource *)table)->key.name.data);
}

static pd_embedding_call call_of(const pd_context *context) {
  return (pd_embedding_call){.pool = context->pool, .may_block = context->may_block};
}

static pd_status *apply_change(const pd_context *context, pd_embedding *table, pd_embedding_call *call,
                               const pd_embedding_change *change) {
  pd_status *status = pd_embedding_apply(table, call, change);
  if (pd_context_mark(context)) pd_journal_mark_raise(pd_context_mark(context), call->logged_at);
  return status;
}

static pd_status *make_change(const pd_context *context, pd_embedding *table,
                              const pd_embedding_change *change) {
  PD_TRY(name_table(table, pd_embedding_check_change(table, change)));
  pd_embedding_call call = call_of(context);
  pd_status *status = apply_change(context, table, &call, change);
  return pd_status_code(status) == PD_RESOURCE_EXHAUSTED ? status : name_table(table, status);
}

static pd_embedding_batch plain_batch(const pd_context *context) {
  const pd_tensor *keys = context->inputs[KEYS];
  return (pd_embedding_batch){.keys = keys->data, .count = (size_t)keys->count};
}

// The shape of `width` floats for each key.
static pd_shape rows_shape(const pd_context *context, int64_t width) {
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_tensor_dims(context->inputs[KEYS]));
  pd_shape_add(&shape, width);
  return shape;
}

static pd_status *check_shape(const pd_context *context, uint32_t input, const pd_shape *shape) {
  const pd_tensor *given = context->inputs[input];
  PD_REQUIRE(shape->rank <= PD_MAX_RANK, "keys has too many axes");
  PD_REQUIRE(pd_dims_equal(pd_tensor_dims(given), pd_shape_dims(shape)), "%s must have shape %s, not %s",
             pd_kernel_input_name(context->kernel, input), PD_DIMS_TEXT(pd_shape_dims(shape)),
             PD_SHAPE_TEXT(given));
  return NULL;
}

static pd_status *check_bags(const pd_context *context) {
  for (uint32_t input = KEYS; input <= WEIGHTS; input++) PD_TRY(pd_input_check_rank(context, input, 1));
  const pd_tensor *keys = context->inputs[KEYS], *splits = context->inputs[SPLITS],
                  *weights = context->inputs[WEIGHTS];
  PD_REQUIRE(splits->count > 0, "splits is empty, but must start with 0");
  PD_REQUIRE(!weights->count || weights->count == keys->count,
             "weights must be empty or have one for each of the %" PRId64 " keys, not %" PRId64, keys->count,
             weights->count);
  return pd_check_bag_splits(splits->data, (size_t)splits->count - 1, (size_t)keys->count);
}

static bool is_mean(const pd_context *context) {
  return pd_attr_find(pd_attrs_of(context), "combiner") &&
         pd_bytes_is(pd_attr_bytes(pd_attrs_of(context), "combiner"), "mean");
}

// Gives the batch weights of its own, which are divided by the sizes of the bags.
static pd_status *weigh_for_mean(pd_embedding_batch *batch) {
  float *weights = pd_malloc(batch->count * sizeof *weights);
  if (!weights) return pd_out_of_memory();
  for (size_t bag = 0; bag < batch->bag_count; bag++) {
    float size = (float)(batch->splits[bag + 1] - batch->splits[bag]);
    for (int64_t at = batch->splits[bag]; at < batch->splits[bag + 1]; at++)
      weights[at] = (batch->weights ? batch->weights[at] : 1) / size;
  }
  batch->weights = weights;
  return NULL;
}

// Also gives the shape of the values or gradients. Unless it fails, call clear_batch.
static pd_status *read_batch(const pd_context *context, const pd_embedding *table,
                             pd_embedding_batch *out_batch, pd_shape *out_shape) {
  bool is_pooled = pd_attr_find(pd_attrs_of(context), "combiner");
  *out_batch = plain_batch(context);
  size_t rows = out_batch->count + (is_pooled ? (size_t)context->inputs[SPLITS]->count : 0);
  if (!context->may_block && rows * (size_t)dim_of(table) * sizeof(float) > MAX_INLINE_BYTES)
    return pd_would_block();
  if (!is_pooled) {
    *out_shape = rows_shape(context, dim_of(table));
    return NULL;
  }
  PD_TRY(check_bags(context));
  out_batch->splits = context->inputs[SPLITS]->data;
  out_batch->bag_count = (size_t)context->inputs[SPLITS]->count - 1;
  out_batch->weights = context->inputs[WEIGHTS]->count ? context->inputs[WEIGHTS]->data : NULL;
  *out_shape = (pd_shape){2, {(int64_t)out_batch->bag_count, dim_of(table)}};
  return is_mean(context) ? weigh_for_mean(out_batch) : NULL;
}

static void clear_batch(const pd_context *context, pd_embedding_batch *batch) {
  if (is_mean(context)) pd_free((void *)batch->weights);
}

static pd_status *look_up(pd_context *context, pd_resource *resource) {
  pd_embedding *table = (pd_embedding *)resource;
  pd_embedding_batch batch;
  pd_shape shape;
  PD_TRY(read_batch(context, table, &batch, &shape));
  pd_tensor *values = NULL;
  pd_status *status = name_table(table, pd_embedding_check_batch(table, &batch));
  if (!status) status = pd_tensor_new(PD_FLOAT32, pd_shape_dims(&shape), &values);
  pd_embedding_call call = call_of(context);
  if (!status)
    status = pd_embedding_lookup(table, &call, &batch, pd_attr_bool(pd_attrs_of(context), "training"),
                                 values->data);
  clear_batch(context, &batch);
  if (status) {
    pd_tensor_release(values);
  } else {
    context->outputs[0] = values;
  }
  return status;
}

static pd_status *apply(pd_context *context, pd_resource *resource) {
  pd_embedding *table = (pd_embedding *)resource;
  uint32_t gradients = context->kernel->input_count - 2, learning_rate = gradients + 1;
  PD_TRY(pd_input_check_rank(context, learning_rate, 0));
  pd_embedding_change change = {.kind = PD_CHANGE_PUSH,
                                .gradients = context->inputs[gradients]->data,
                                .learning_rate = *(float *)context->inputs[learning_rate]->data};
  pd_shape shape;
  PD_TRY(read_batch(context, table, &change.batch, &shape));
  pd_status *status = check_shape(context, gradients, &shape);
  if (!status) status = make_change(context, table, &change);
  clear_batch(context, &change.batch);
  return status;
}

static pd_status *remove_keys(pd_context *context, pd_resource *resource) {
  pd_embedding_change change = {.kind = PD_CHANGE_REMOVE, .batch = plain_batch(context)};
  return make_change(context, (pd_embedding *)resource, &change);
}

// ---- The whole table ----

static pd_status *import(pd_context *context, pd_resource *resource) {
  enum { VALUES = 2, STATE, STEP };
  if (!context->may_block) return pd_would_block();
  pd_embedding *table = (pd_embedding *)resource;
  const pd_tensor *state = context->inputs[STATE];
  pd_shape values_shape = rows_shape(context, dim_of(table));
  pd_shape state_shape = rows_shape(context, state_size_of(table));
  PD_TRY(check_shape(context, VALUES, &values_shape));
  if (state->count) PD_TRY(check_shape(context, STATE, &state_shape));
  pd_embedding_change change = {.kind = PD_CHANGE_IMPORT,
                                .batch = plain_batch(context),
                                .values = context->inputs[VALUES]->data,
                                .state = state->count ? state->data : NULL};
  PD_TRY(pd_input_int(context, STEP, &change.step));
  return make_change(context, table, &change);
}

// Leaves the first `rows` of an output.
static pd_status *shorten_output(pd_context *context, uint32_t output, int64_t rows) {
  pd_tensor *whole = context->outputs[output], *shortened;
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_tensor_dims(whole));
  shape.sizes[0] = rows;
  PD_TRY(pd_tensor_view(whole, 0, pd_shape_dims(&shape), &shortened));
  context->outputs[output] = shortened;
  pd_tensor_release(whole);
  return NULL;
}

// A page takes at most a quarter of the free memory, so that a full daemon can be exported.
static int64_t most_rows_in_page(int64_t floats_per_row) {
  size_t budget = pd_memory_budget(), live = pd_live_bytes(), unused = budget - PD_MIN(live, budget);
  size_t row_bytes = sizeof(int64_t) + (size_t)floats_per_row * sizeof(float);
  return (int64_t)PD_MAX(unused / 4 / row_bytes, 1);
}

static pd_status *export(pd_context *context, pd_resource *resource) {
  if (!context->may_block) return pd_would_block();
  pd_embedding *table = (pd_embedding *)resource;
  pd_embedding_page page = {0};
  int64_t limit, state_size = state_size_of(table);
  PD_TRY(pd_input_int(context, 1, &page.cursor));
  PD_TRY(pd_input_int(context, 2, &limit));
  PD_REQUIRE(limit > 0, "limit must be at least 1, not %" PRId64, limit);
  int64_t rows = pd_embedding_stats_of(table).rows,
          affordable = most_rows_in_page(dim_of(table) + state_size);
  limit = PD_MIN(limit, PD_MIN(rows + 1, affordable));
  PD_TRY(pd_output_new(context, 0, PD_DIMS(limit)));
  PD_TRY(pd_output_new(context, 1, PD_DIMS(limit, dim_of(table))));
  PD_TRY(pd_output_new(context, 2, PD_DIMS(limit, state_size)));
  page.capacity = (size_t)limit;
  page.keys = context->outputs[0]->data;
  page.values = context->outputs[1]->data;
  page.state = context->outputs[2]->data;
  PD_TRY(pd_embedding_export(table, &page));
  for (uint32_t output = 0; output < 3; output++)
    PD_TRY(shorten_output(context, output, (int64_t)page.row_count));
  return output_number(context, 3, page.cursor);
}

static pd_status *sweep(pd_context *context, pd_resource *resource) {
  if (!context->may_block) return pd_would_block();
  pd_embedding_call call = call_of(context);
  PD_TRY(apply_change(context, (pd_embedding *)resource, &call,
                      &(pd_embedding_change){.kind = PD_CHANGE_SWEEP}));
  return output_number(context, 0, call.evictions);
}

static pd_status *give_stats(pd_context *context, pd_resource *resource) {
  pd_embedding_stats stats = pd_embedding_stats_of((pd_embedding *)resource);
  const int64_t numbers[] = {stats.rows, stats.candidates, stats.bytes, stats.step, stats.evictions};
  for (uint32_t i = 0; i < PD_COUNT_OF(numbers); i++) PD_TRY(output_number(context, i, numbers[i]));
  return NULL;
}

typedef struct table_reader {
  pd_status *(*read)(pd_context *context, pd_resource *resource);
} table_reader;

// The answer of a logged step waits for the changes that the op may have seen, also for those still in hand.
static pd_status *read_table(pd_context *context, pd_resource *resource) {
  const table_reader *reader = pd_use_options(context);
  if (!context->session->is_logged) return reader->read(context, resource);
  if (!context->may_block) return pd_would_block();
  pd_status *status = reader->read(context, resource);
  pd_embedding_wait_until_told((pd_embedding *)resource, true);
  pd_journal_mark_raise(&context->step->read_until, resource->logged_at);
  return status;
}

#define USES_TABLE(use) PD_USES_RESOURCE(pd_embedding_kind, use, NULL)
#define READS_TABLE(read) PD_USES_RESOURCE(pd_embedding_kind, read_table, &(const table_reader){read})
#define BAG_INPUTS "table:resource keys:int64 splits:int64 weights:float32"
#define COMBINER_ATTR "combiner:string{'sum','mean'}='sum'"

static const pd_op_def ops[] = {
    PD_OP("HashEmbeddingHandle", "-> table:resource", "container:string='' shared_name:string=''",
          .compute = give_handle, .init = make_handle, .destroy = release_handle,
          .flags = PD_OP_UNSHARED | PD_OP_CHEAP),
    PD_OP(
        "HashEmbeddingCreate", "table:resource -> state_size:int64",
        "dim:int dtype:string{'float32','bfloat16','float16','int8'}='float32' on_disk:int=0 "
        "shard:int=0 shard_count:int=1 "
        "initializer:string{'normal','uniform'}='normal' seed:int=-9223372036854775808 "
        "init_mean:float=0 init_scale:float=0.01 "
        "optimizer:string{'sgd','adagrad','rowwise_adagrad','adam','ftrl'}='sgd' initial_accumulator:float=0 "
        "epsilon:float=1e-8 beta1:float=0.9 beta2:float=0.999 l1:float=0 l2:float=0 weight_decay:float=0 "
        "admit_after:int=1 max_age:int=0 max_bytes:int=0",
        .compute = create, .init = read_config),
    PD_OP("HashEmbeddingLookup", "table:resource keys:int64 -> values:float32", "training:bool=true",
          READS_TABLE(look_up)),
    PD_OP("HashEmbeddingPooledLookup", BAG_INPUTS " -> values:float32", COMBINER_ATTR " training:bool=true",
          READS_TABLE(look_up)),
    PD_OP("HashEmbeddingApply", "table:resource keys:int64 gradients:float32 learning_rate:float32 ->", "",
          USES_TABLE(apply)),
    PD_OP("HashEmbeddingPooledApply", BAG_INPUTS " gradients:float32 learning_rate:float32 ->", COMBINER_ATTR,
          USES_TABLE(apply)),
    PD_OP("HashEmbeddingRemove", "table:resource keys:int64 ->", "", USES_TABLE(remove_keys)),
    PD_OP("HashEmbeddingImport", "table:resource keys:int64 values:float32 state:float32 step:int64 ->", "",
          USES_TABLE(import)),
    PD_OP("HashEmbeddingExport",
          "table:resource cursor:int64 limit:int64 -> keys:int64 values:float32 state:float32 "
          "next_cursor:int64",
          "", READS_TABLE(export)),
    PD_OP("HashEmbeddingSweep", "table:resource -> evictions:int64", "", USES_TABLE(sweep)),
    PD_OP("HashEmbeddingStats",
          "table:resource -> rows:int64 candidates:int64 bytes:int64 step:int64 evictions:int64", "",
          READS_TABLE(give_stats)),
};

PD_OP_FAMILY(embedding, ops);
