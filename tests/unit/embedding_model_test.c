// Random calls on an embedding table, beside a plain model of it, and from many threads beside a mirror.
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/base/alloc.h"
#include "common/base/mix.h"
#include "tests/unit/embedding_support.h"

enum { MAX_BATCH = 3000 };

// ---- Random calls ----

typedef struct random_call {
  pd_embedding_change change;  // A lookup has the kind PD_CHANGE_PULL.
  bool training;
  int64_t keys[MAX_BATCH], splits[MAX_BATCH + 1], ages[MAX_BATCH], sightings[MAX_BATCH];
  float weights[MAX_BATCH], state[MAX_BATCH], rows[MAX_BATCH * TEST_DIM];
} random_call;

static float random_float(uint64_t *random) {
  return (float)random_below(random, 2001) / 1000 - 1;
}

static size_t rows_of(const pd_embedding_batch *batch) {
  return batch->splits ? batch->bag_count : batch->count;
}

static void draw_batch(random_call *call, uint64_t *random, uint64_t key_limit, bool may_have_bags) {
  size_t count = random_below(random, random_below(random, 4) ? 200 : MAX_BATCH);
  pd_embedding_batch *batch = &call->change.batch;
  *batch = (pd_embedding_batch){.keys = call->keys, .count = count, .is_distinct = !random_below(random, 3)};
  uint64_t first = random_below(random, key_limit);
  for (size_t i = 0; i < count; i++) {
    call->keys[i] = (int64_t)(batch->is_distinct ? (first + i) % TEST_KEYS
                                                 : random_below(random, 1 + random_below(random, key_limit)));
    call->weights[i] = i % 2 ? 1 : random_float(random);
    call->state[i] = fabsf(random_float(random));
    call->ages[i] = (int64_t)random_below(random, 30);
    call->sightings[i] = 1 + (int64_t)random_below(random, 3);
  }
  if (may_have_bags && !random_below(random, 3)) {
    batch->splits = call->splits;
    batch->weights = random_below(random, 2) ? call->weights : NULL;
    call->splits[0] = 0;
    for (size_t end = 0; end < count; call->splits[++batch->bag_count] = (int64_t)end) {
      end += random_below(random, 9);
      end = PD_MIN(end, count);
    }
  }
  for (size_t i = 0; i < rows_of(batch) * TEST_DIM; i++) call->rows[i] = random_float(random);
}

static void draw_call(random_call *call, uint64_t *random, uint64_t key_limit, bool may_limit_bytes) {
  uint64_t choice = random_below(random, 100);
  pd_embedding_change *change = &call->change;
  if (choice < 40) {
    *change = (pd_embedding_change){.kind = PD_CHANGE_PULL};
    call->training = choice < 32;
  } else if (choice < 80) {
    *change = (pd_embedding_change){.kind = PD_CHANGE_PUSH, .gradients = call->rows, .learning_rate = 0.25F};
  } else if (choice < 88) {
    *change = (pd_embedding_change){.kind = PD_CHANGE_IMPORT,
                                    .values = call->rows,
                                    .state = choice % 2 ? call->state : NULL,
                                    .ages = choice % 4 < 2 ? call->ages : NULL,
                                    .sightings = call->sightings};
  } else if (choice < 94) {
    *change = (pd_embedding_change){.kind = PD_CHANGE_REMOVE};
  } else if (choice < 96) {
    *change = (pd_embedding_change){.kind = PD_CHANGE_SWEEP};
    return;
  } else {
    *change = (pd_embedding_change){.kind = PD_CHANGE_CONFIGURE};
    change->admit_after = 1 + (int64_t)random_below(random, 3);
    change->max_age = 12 * (int64_t)random_below(random, 4);
    change->max_bytes = may_limit_bytes ? (const int64_t[]){0, 30000, 200000, 600000}[choice % 4] : -1;
    return;
  }
  draw_batch(call, random, key_limit, choice < 80);
  if (change->kind == PD_CHANGE_IMPORT)
    change->candidate_count = change->batch.count / 4 * random_below(random, 2);
}

// A lookup leaves its values in `rows`.
static pd_status *make_call(pd_embedding *table, pd_embedding_call *how, random_call *call) {
  if (call->change.kind != PD_CHANGE_PULL) return try_change(table, how, call->change);
  PD_TRY(pd_embedding_check_batch(table, &call->change.batch));
  return pd_embedding_lookup(table, how, &call->change.batch, call->training, call->rows);
}

// ---- The model ----

typedef struct model {
  pd_embedding_config config;
  key_state keys[TEST_KEYS];
} model;

static void forget_old_keys(model *table) {
  for (int key = 0; key < TEST_KEYS && table->config.max_age; key++) {
    if (table->keys[key].age > table->config.max_age) table->keys[key] = (key_state){0};
  }
}

static key_state initial_row(const model *table, int64_t key) {
  key_state state = {.kind = KEY_HAS_ROW};
  pd_embedding_initial_values(&table->config, key, state.row);
  return state;
}

static size_t row_at(const pd_embedding_batch *batch, size_t position, size_t previous_row) {
  if (!batch->splits) return position;
  while ((size_t)batch->splits[previous_row + 1] <= position) previous_row++;
  return previous_row;
}

static void model_sight(model *table, const pd_embedding_batch *batch) {
  bool is_seen[TEST_KEYS] = {false};
  for (size_t i = 0; i < batch->count; i++) {
    int64_t key = batch->keys[i];
    key_state *state = &table->keys[key];
    if (is_seen[key]) continue;
    is_seen[key] = true;
    if (state->kind != KEY_HAS_ROW) {
      *state = (key_state){.kind = KEY_IS_CANDIDATE, .sightings = state->sightings + 1};
      if (state->sightings >= table->config.admit_after) *state = initial_row(table, key);
    }
    if (table->config.max_age) state->age = 0;
  }
}

static void model_read(const model *table, const pd_embedding_batch *batch, float *out_rows) {
  memset(out_rows, 0, rows_of(batch) * TEST_DIM * sizeof *out_rows);
  for (size_t i = 0, row = 0; i < batch->count; i++) {
    row = row_at(batch, i, row);
    key_state state = table->keys[batch->keys[i]];
    if (state.kind != KEY_HAS_ROW && table->config.admit_after == 1)
      state = initial_row(table, batch->keys[i]);
    for (size_t f = 0; f < TEST_DIM; f++)
      out_rows[row * TEST_DIM + f] += (batch->weights ? batch->weights[i] : 1) * state.row[f];
  }
}

static void model_push(model *table, const pd_embedding_change *change) {
  static struct {
    bool is_pushed;
    float sum[TEST_DIM];
  } gradients[TEST_KEYS];
  const pd_embedding_batch *batch = &change->batch;
  for (int key = 0; key < TEST_KEYS; key++) table->keys[key].age += table->keys[key].kind != KEY_UNKNOWN;
  forget_old_keys(table);
  for (size_t i = 0, row = 0; i < batch->count; i++) {
    row = row_at(batch, i, row);
    gradients[batch->keys[i]].is_pushed = true;
    for (size_t f = 0; f < TEST_DIM; f++)
      gradients[batch->keys[i]].sum[f] +=
          (batch->weights ? batch->weights[i] : 1) * change->gradients[row * TEST_DIM + f];
  }
  for (size_t i = 0; i < batch->count; i++) {
    int64_t key = batch->keys[i];
    key_state *state = &table->keys[key];
    if (state->kind != KEY_HAS_ROW && table->config.admit_after == 1) *state = initial_row(table, key);
    if (gradients[key].is_pushed && state->kind == KEY_HAS_ROW) {
      const float *sum = gradients[key].sum;
      state->age = 0;
      state->row[TEST_DIM] += (sum[0] * sum[0] + sum[1] * sum[1] + sum[2] * sum[2]) / TEST_DIM;
      float rate = change->learning_rate / (sqrtf(state->row[TEST_DIM]) + table->config.epsilon);
      for (int f = 0; f < TEST_DIM; f++) state->row[f] -= rate * sum[f];
    }
    memset(&gradients[key], 0, sizeof gradients[key]);
  }
}

static void model_import(model *table, const pd_embedding_change *change) {
  size_t rows = change->batch.count - change->candidate_count;
  for (size_t i = 0; i < change->batch.count; i++) {
    key_state *state = &table->keys[change->batch.keys[i]];
    *state = (key_state){.kind = i < rows ? KEY_HAS_ROW : KEY_IS_CANDIDATE,
                         .age = change->ages ? (uint32_t)change->ages[i] : 0};
    if (i < rows) {
      memcpy(state->row, change->values + i * TEST_DIM, TEST_DIM * sizeof(float));
      state->row[TEST_DIM] = change->state ? change->state[i] : 0;
    } else {
      state->sightings = (uint32_t)change->sightings[i - rows];
    }
  }
  forget_old_keys(table);
}

static void model_change(model *table, const pd_embedding_change *change) {
  if (change->kind == PD_CHANGE_PUSH) model_push(table, change);
  if (change->kind == PD_CHANGE_IMPORT) model_import(table, change);
  for (size_t i = 0; change->kind == PD_CHANGE_REMOVE && i < change->batch.count; i++)
    table->keys[change->batch.keys[i]] = (key_state){0};
  if (change->kind == PD_CHANGE_CONFIGURE) {
    table->config.admit_after = change->admit_after;
    table->config.max_age = change->max_age;
    forget_old_keys(table);
  }
}

// The table starts small, so it is divided on the way, and it is restarted now and then with other stripes.
LOOP_TEST(a_table_does_what_its_model_does, FEWER_UNDER_TSAN(6)) {
  enum { CALLS = 400 };
  uint64_t random = (uint64_t)_i;
  pd_embedding_use_stripes(1U << _i % 5);
  static model expected;
  static random_call call;
  expected.config = basic_config();
  pd_embedding *table = new_table(expected.config);
  for (uint64_t round = 1; round <= CALLS; round++) {
    draw_call(&call, &random, round * TEST_KEYS / CALLS, false);
    const pd_embedding_batch *batch = &call.change.batch;
    model_change(&expected, &call.change);
    ASSERT_OK(make_call(table, &(pd_embedding_call){.may_block = true}, &call));
    if (call.change.kind == PD_CHANGE_PULL) {
      static float rows[MAX_BATCH * TEST_DIM];
      if (call.training) model_sight(&expected, batch);
      model_read(&expected, batch, rows);
      int wrong = 0;
      for (size_t i = 0; i < rows_of(batch) * TEST_DIM; i++) wrong += rows[i] != call.rows[i];
      ck_assert_msg(!wrong, "seed %d, call %d: %d values differ", _i, (int)round, wrong);
    }
    if (round % 20 == 0)
      assert_same_contents(memcpy(malloc(sizeof expected.keys), expected.keys, sizeof expected.keys),
                           contents_of(&table, 1));
    if (round % 150 == 0) {
      pd_embedding_use_stripes(1U << random_below(&random, 5));
      pd_embedding *restarted = restart(table);
      pd_resource_release(table);
      table = restarted;
    }
  }
  pd_resource_release(table);
}

// ---- The mirror ----

// It keeps the events, which are replayed when the threads have finished.
typedef struct recorder {
  pd_embedding_listener listener;
  pd_embedding_event *events;
  size_t count, capacity;
  void **copies;  // all that the events point to
  size_t copy_count, copy_capacity;
} recorder;

static const void *keep(recorder *record, const void *data, size_t size) {
  if (!data) return NULL;
  void *copy = malloc(size + 1);
  if (!pd_reserve(&record->copies, &record->copy_capacity, record->copy_count + 1, sizeof copy)) abort();
  record->copies[record->copy_count++] = copy;
  return memcpy(copy, data, size);
}

static void record_event(pd_embedding_listener *listener, const pd_embedding_event *event) {
  recorder *record = PD_CONTAINER_OF(listener, recorder, listener);
  if (!pd_reserve(&record->events, &record->capacity, record->count + 1, sizeof *event)) abort();
  pd_embedding_event *copy = &record->events[record->count++];
  *copy = *event;
  pd_embedding_change *change = &copy->change;
  size_t count = change->batch.count, rows = count - change->candidate_count;
  copy->dropped = keep(record, event->dropped, event->dropped_count * sizeof(int64_t));
  change->gradients = keep(record, change->gradients, rows_of(&change->batch) * TEST_DIM * sizeof(float));
  change->batch.keys = keep(record, change->batch.keys, count * sizeof(int64_t));
  change->batch.splits = keep(record, change->batch.splits, (change->batch.bag_count + 1) * sizeof(int64_t));
  change->batch.weights = keep(record, change->batch.weights, count * sizeof(float));
  change->values = keep(record, change->values, rows * TEST_DIM * sizeof(float));
  change->state = keep(record, change->state, rows * sizeof(float));
  change->ages = keep(record, change->ages, count * sizeof(int64_t));
  change->sightings = keep(record, change->sightings, change->candidate_count * sizeof(int64_t));
}

static void clear_recorder(recorder *record) {
  for (size_t i = 0; i < record->copy_count; i++) free(record->copies[i]);
  pd_free(record->copies);
  pd_free(record->events);
}

enum { CALLERS = 6, CALLS_EACH = 120 };

typedef struct caller {
  pthread_t thread;
  pd_embedding *table;
  pd_pool *pool;
  uint64_t sender, random;
  random_call call;
} caller;

static pd_embedding *new_draft(void) {
  pd_embedding *draft = new_table(basic_config());
  push_keys(draft, all_keys(), 9000);
  return draft;
}

// Large enough for the pool's threads to share it.
static void push_everything(caller *self) {
  ASSERT_OK(try_change(self->table, &(pd_embedding_call){.pool = self->pool, .may_block = true},
                       push_of(all_keys(), TEST_KEYS)));
}

static void swap_in_draft(caller *self) {
  pd_embedding *draft = new_draft();
  change_table(self->table, (pd_embedding_change){.kind = PD_CHANGE_SWAP, .draft = draft});
  pd_resource_release(draft);
}

static void *make_random_calls(void *context) {
  caller *self = context;
  for (uint64_t number = 1; number <= CALLS_EACH; number++) {
    if (self->sender == 1 && number % 50 == 0) push_everything(self);
    if (self->sender == 2 && number == CALLS_EACH / 3) swap_in_draft(self);
    draw_call(&self->call, &self->random, 20000, true);
    pd_table_entry entry = {.table_id = TEST_TABLE_ID,
                            .sender = self->sender,
                            .number = number,
                            .floor = number,
                            .shard_count = 1,
                            .dim = TEST_DIM};
    pd_embedding_call how = {.entry = &entry};
    pd_status *status = make_call(self->table, &how, &self->call);
    how.may_block = true;
    ASSERT_OK(status == pd_would_block() ? make_call(self->table, &how, &self->call) : status);
  }
  return NULL;
}

// Applies the events that the copy lacks, and frees it.
static void assert_replay_gives(pd_embedding *table, const recorder *record, pd_embedding *copy) {
  for (size_t i = pd_embedding_stats_of(copy).sequence; i < record->count; i++) {
    pd_embedding_event event = record->events[i];
    if (event.change.kind == PD_CHANGE_SWAP) event.change.draft = new_draft();
    ASSERT_OK(pd_embedding_replay(copy, &event));
    pd_resource_release(event.change.draft);
  }
  ASSERT_ERROR(pd_embedding_replay(copy, &record->events[0]), PD_FAILED_PRECONDITION, "needs event");
  assert_same_contents(contents_of(&table, 1), contents_of(&copy, 1));
  pd_embedding_stats want = pd_embedding_stats_of(table), got = pd_embedding_stats_of(copy);
  ck_assert(got.step == want.step && got.position.branch == want.position.branch &&
            got.position.count == want.position.count);
  // The copy's ledger knows what the table has applied.
  pd_table_entry entry = {.sender = 1, .number = CALLS_EACH / 2};
  bool was_applied;
  ASSERT_OK(pd_embedding_await(copy, &(pd_embedding_call){.entry = &entry}, &was_applied));
  ck_assert(was_applied);
  pd_resource_release(copy);
}

// One copy starts empty with other stripes, and one from a scan in the midst of it all.
LOOP_TEST(replaying_the_stream_of_many_threads_gives_the_same_bits, 4) {
  pd_embedding_use_stripes(16U >> _i);
  pd_embedding *table = new_table(basic_config());
  recorder record = {.listener = {.on_event = record_event}};
  ck_assert_uint_eq(pd_embedding_listen(table, &record.listener), 0);
  pd_pool *pool;
  ASSERT_OK(pd_pool_new("test", 3, &pool));
  static caller callers[CALLERS];
  for (uint64_t i = 0; i < CALLERS; i++) {
    callers[i] =
        (caller){.table = table, .pool = pool, .sender = i + 1, .random = pd_mix(i + 100 * (uint64_t)_i)};
    pthread_create(&callers[i].thread, NULL, make_random_calls, &callers[i]);
  }
  while (pd_embedding_stats_of(table).sequence < CALLERS * CALLS_EACH / 3) sched_yield();
  pd_embedding *late_copy = restart(table);
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i].thread, NULL);
  ck_assert_uint_eq(pd_embedding_listen(table, NULL), record.count);
  size_t dropped = 0;
  for (size_t i = 0; i < record.count; i++) dropped += record.events[i].dropped_count;
  ck_assert_uint_gt(dropped, 1000);

  pd_embedding_use_stripes(1U << _i);
  assert_replay_gives(table, &record, new_table(basic_config()));
  assert_replay_gives(table, &record, late_copy);
  clear_recorder(&record);
  pd_pool_free(pool);
  pd_resource_release(table);
}

TEST(keys_that_got_no_memory_are_left_out_of_a_copy_too) {
  pd_embedding *table = new_table(basic_config());
  recorder record = {.listener = {.on_event = record_event}};
  pd_embedding_listen(table, &record.listener);
  pd_table_entry entry = {.table_id = TEST_TABLE_ID,
                          .sender = 1,
                          .number = CALLS_EACH,
                          .floor = CALLS_EACH,
                          .shard_count = 1,
                          .dim = TEST_DIM};
  pd_fail_allocation_after(12);
  ASSERT_ERROR(try_change(table, &(pd_embedding_call){.entry = &entry}, push_of(all_keys(), 1000)),
               PD_RESOURCE_EXHAUSTED, "more keys");
  ck_assert(record.events[0].left_keys_out && record.events[0].dropped_count == 1);
  assert_replay_gives(table, &record, new_table(basic_config()));
  clear_recorder(&record);
  pd_resource_release(table);
}
