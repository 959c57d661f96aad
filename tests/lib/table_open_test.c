// Opening tables: races, refusals, and shards that are lost or have gone back.
#include <stdatomic.h>

#include "common/embedding/keys.h"
#include "tests/lib/table_rig.h"

enum { SHARDS = 2, RACERS = 6, RACES = 15 };

static pd_status *try_open(pd_client *const *listed, size_t count, const pd_table_spec *spec) {
  pd_sharded_table *table = NULL;
  pd_status *status = pd_sharded_table_open(listed, count, spec, &table);
  pd_sharded_table_close(table);
  return status;
}

static pd_status *try_attach(const char *name, pd_attach_options options) {
  pd_sharded_table *table = NULL;
  pd_status *status = pd_sharded_table_attach(clients, SHARDS, name, &options, &table);
  pd_sharded_table_close(table);
  return status;
}

// ---- Races ----

static pthread_barrier_t start_line;
static uint64_t ids[RACES][RACERS];

// Each trains as soon as it has opened, so the slower ones may find a changed table with a shard yet to be
// seen.
static void race_to_open(int racer) {
  for (int race = 0; race < RACES; race++) {
    char name[] = {(char)('a' + race), '\0'};
    pthread_barrier_wait(&start_line);
    pd_sharded_table *table = open_counting(name, MAX_DAEMONS);
    ids[race][racer] = pd_sharded_table_id(table);
    ASSERT_OK(add_one(table));
    pthread_barrier_wait(&start_line);
    assert_counts(table, RACERS);
    pd_sharded_table_close(table);
  }
}

LOOP_TEST(clients_that_make_a_table_at_once_get_the_same_one, PATHS) {
  rig_begin(MAX_DAEMONS, _i);
  pthread_barrier_init(&start_line, NULL, RACERS);
  run_threads(RACERS, race_to_open);
  for (int race = 0; race < RACES; race++) {
    for (int racer = 0; racer < RACERS; racer++)
      ck_assert(ids[race][racer] && ids[race][racer] == ids[race][0]);
  }
  rig_end();
}

static atomic_int winners[RACES];

static void race_with_crossed_lists(int racer) {
  pd_client *listed[] = {clients[racer], clients[1 - racer]};
  for (int race = 0; race < RACES; race++) {
    char name[] = {(char)('a' + race), '\0'};
    pd_table_spec spec = counting_spec(name);
    pthread_barrier_wait(&start_line);
    pd_status *status = try_open(listed, SHARDS, &spec);
    if (status) ASSERT_ERROR(status, PD_FAILED_PRECONDITION, "its shard is");
    winners[race] += !status;
  }
}

TEST(crossed_opens_leave_a_whole_table_or_nothing) {
  rig_begin(SHARDS, 0);
  pthread_barrier_init(&start_line, NULL, 2);
  run_threads(2, race_with_crossed_lists);
  pd_table_info *tables;
  size_t count, won = 0;
  ASSERT_OK(pd_list_tables(clients, SHARDS, &tables, &count));
  for (size_t i = 0; i < count; i++)
    ck_assert(tables[i].shards_found == SHARDS && winners[tables[i].spec.name[0] - 'a'] == 1);
  for (int race = 0; race < RACES; race++) won += (size_t)winners[race];
  ck_assert_uint_eq(count, won);
  pd_table_list_free(tables);
  rig_end();
}

// ---- Refusals ----

LOOP_TEST(a_refused_open_leaves_nothing_behind, PATHS) {
  rig_begin(MAX_DAEMONS, _i);
  pd_table_spec spec = counting_spec("items"), other = spec;
  ASSERT_OK(try_open(clients + 1, SHARDS, &spec));
  ASSERT_ERROR(try_open(clients, MAX_DAEMONS, &spec), PD_FAILED_PRECONDITION, "its shard is 0, not 1");
  ASSERT_ERROR(try_open(clients + 1, 1, &spec), PD_FAILED_PRECONDITION, "its shard_count is 2, not 1");
  other.weight_decay = 0.5F;
  ASSERT_ERROR(try_open(clients + 1, SHARDS, &other), PD_FAILED_PRECONDITION,
               "its weight_decay is 0, not 0.5");
  other = counting_spec("unsound");
  other.optimizer = "magic";
  ASSERT_ERROR(try_open(clients, MAX_DAEMONS, &other), PD_INVALID_ARGUMENT, "magic");
  ASSERT_ERROR(try_attach("misspelt", (pd_attach_options){0}), PD_NOT_FOUND, "there is no table 'misspelt'");
  ck_assert(count_tables(1) == 0 && count_tables(MAX_DAEMONS) == 1);
  rig_end();
}

// The second daemon's memory runs out, so it refuses a shard after the first has made its own.
TEST(an_open_that_a_later_daemon_refuses_takes_back_its_shards) {
  daemons[1] = (test_daemon){.flag = "--memory-budget", .flag_value = "32MiB"};
  rig_begin(SHARDS, 0);
  pd_table_spec wide = counting_spec("filler");
  wide.dim = 1024;
  pd_sharded_table *filler;
  ASSERT_OK(pd_sharded_table_open(clients + 1, 1, &wide, &filler));
  static float rows[COUNTED_KEYS * 1024];
  pd_status *status = NULL;
  while (!status) {
    for (int i = 0; i < COUNTED_KEYS; i++) counted_keys[i] += COUNTED_KEYS;
    status = pd_sharded_table_pull(filler, &(pd_table_keys){counted_keys, .count = COUNTED_KEYS}, true, rows);
  }
  ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "'filler'");
  pd_sharded_table_close(filler);

  status = NULL;
  size_t made = 0;
  for (char name[16]; !status; made += !status) {
    snprintf(name, sizeof name, "table%zu", made);
    pd_table_spec spec = counting_spec(name);
    status = try_open(clients, SHARDS, &spec);
  }
  ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "shard 1 of ");
  ck_assert_uint_eq(count_tables(1), made);
  rig_end();
}

TEST(a_table_takes_its_seed_from_its_name_and_keeps_its_own) {
  rig_begin(SHARDS, 0);
  pd_table_spec spec = counting_spec("seeded"), first, second;
  spec.seed = 5;
  pd_sharded_table *tables[] = {open_table(&spec, SHARDS), open_counting("seeded", SHARDS),
                                open_counting("a", SHARDS), open_counting("b", SHARDS)};
  pd_sharded_table_spec(tables[1], &spec);
  pd_sharded_table_spec(tables[2], &first);
  pd_sharded_table_spec(tables[3], &second);
  ck_assert(spec.seed == 5 && first.seed != second.seed && first.seed != PD_SEED_FROM_NAME);
  for (size_t i = 0; i < PD_COUNT_OF(tables); i++) pd_sharded_table_close(tables[i]);
  rig_end();
}

// ---- Losses ----

static void assert_nobody_gets_in(pd_sharded_table *table, int lost_shard) {
  char blamed[128];
  snprintf(blamed, sizeof blamed, "the daemon at %s: the embedding table 'items', shard %d of",
           daemons[lost_shard].address, lost_shard);
  pd_table_spec spec = counting_spec("items");
  ASSERT_ERROR(read_counts(table, (float[2 * COUNTED_KEYS]){0}), PD_DATA_LOSS, blamed);
  ASSERT_ERROR(try_open(clients, SHARDS, &spec), PD_DATA_LOSS, blamed);
  ASSERT_ERROR(try_attach("items", (pd_attach_options){.read_only = true}), PD_DATA_LOSS, blamed);
  ASSERT_ERROR(try_attach("items", (pd_attach_options){.id = pd_sharded_table_id(table)}), PD_DATA_LOSS,
               blamed);
}

static void assert_counts_by_shard(pd_sharded_table *table, const float expected[SHARDS]) {
  float rows[2 * COUNTED_KEYS];
  ASSERT_OK(read_counts(table, rows));
  for (int key = 0; key < COUNTED_KEYS; key++)
    ck_assert(rows[2 * key] == expected[pd_key_shard(key, SHARDS)]);
}

// `_i` also picks the shard.
LOOP_TEST(a_shard_that_has_gone_back_is_refused_until_it_is_restored, SHARDS) {
  rig_begin_with_state(SHARDS, _i);
  pd_sharded_table *table = open_counting("items", SHARDS);
  ASSERT_OK(add_one(table));
  rig_copy_state(_i, "older");
  for (int i = 0; i < 2; i++) ASSERT_OK(add_one(table));
  rig_restart_from(_i, "older");
  assert_nobody_gets_in(table, _i);
  rig_restart_from(_i, "first");
  assert_counts(table, 3);
  pd_sharded_table_close(table);
  rig_end();
}

LOOP_TEST(a_lost_shard_is_made_anew_only_when_the_loss_is_accepted, SHARDS) {
  rig_begin(SHARDS, _i);
  pd_sharded_table *table = open_counting("items", SHARDS), *other_user = open_counting("items", SHARDS);
  ASSERT_OK(add_one(table));
  ASSERT_OK(add_one(other_user));
  rig_restart(_i);
  assert_nobody_gets_in(table, _i);
  ASSERT_OK(_i ? pd_sharded_table_accept_loss(table)
               : try_attach("items", (pd_attach_options){.accept_loss = true}));
  ASSERT_OK(add_one(other_user));
  assert_counts_by_shard(table, _i ? (float[]){3, 1} : (float[]){1, 3});
  ck_assert_int_eq(stats_of(table).step, 3);
  pd_sharded_table_close(table);
  pd_sharded_table_close(other_user);
  rig_end();
}

// No later push tells the witness of the last change: closing does, or the change itself.
LOOP_TEST(the_loss_of_the_last_change_is_noticed_by_the_next_job, 2) {
  rig_begin_with_state(SHARDS, 0);
  pd_sharded_table *table = open_counting("items", SHARDS);
  ASSERT_OK(add_one(table));
  rig_copy_state(1, "older");
  ASSERT_OK(_i ? add_one(table) : pd_sharded_table_remove(table, counted_keys, 1));
  if (_i) pd_sharded_table_close(table);
  await_farewells();
  rig_restart_from(1, "older");
  ASSERT_ERROR(try_attach("items", (pd_attach_options){0}), PD_DATA_LOSS, "shard 1 of ");
  if (!_i) pd_sharded_table_close(table);
  rig_end();
}

TEST(a_table_that_cannot_be_opened_can_be_deleted_and_made_again) {
  rig_begin(SHARDS, 0);
  pd_sharded_table *old = open_counting("items", SHARDS);
  ASSERT_OK(add_one(old));
  rig_restart(0);
  bool found;
  ASSERT_OK(pd_delete_table(clients, SHARDS, "items", &found));
  ck_assert(found);
  ASSERT_OK(pd_delete_table(clients, SHARDS, "items", &found));
  ck_assert(!found);
  pd_sharded_table *fresh = open_counting("items", SHARDS);
  ASSERT_ERROR(add_one(old), PD_NOT_FOUND, "was deleted");
  ASSERT_OK(pd_sharded_table_destroy(old));
  assert_counts(fresh, 0);
  pd_sharded_table_close(old);
  pd_sharded_table_close(fresh);
  rig_end();
}
