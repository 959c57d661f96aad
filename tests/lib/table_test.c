// One sharded table's calls, and what they refuse.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/alloc.h"
#include "tests/lib/table_rig.h"

enum { SHARDS = 2, COUNT = 5 };

static int64_t ids[COUNT] = {1, 2, 3, 1, INT64_MIN};
static const int64_t splits[] = {0, 1, 1, COUNT};
static float ones[COUNT] = {1, 1, 1, 1, 1};

static pd_sharded_table *begin(int path) {
  rig_begin(SHARDS, path);
  pd_table_spec spec = counting_spec("items");
  spec.dim = 1;
  return open_table(&spec, SHARDS);
}

// The table outlives its clients, but can then only be closed.
static void end(pd_sharded_table *table) {
  rig_end();
  ASSERT_ERROR(pd_sharded_table_sweep(table, NULL), PD_CANCELLED, "closed");
  pd_sharded_table_close(table);
}

LOOP_TEST(a_table_is_pushed_pulled_and_exported, PATHS) {
  pd_sharded_table *table = begin(_i);
  pd_table_keys plain = {.keys = ids, .count = COUNT},
                bags = {.keys = ids, .count = COUNT, .splits = splits, .bag_count = 3, .mean = true};
  float values[COUNT];
  ASSERT_OK(pd_sharded_table_push(table, &plain, ones, 1));
  ASSERT_OK(pd_sharded_table_push(table, &bags, ones, 4));
  ASSERT_OK(pd_sharded_table_pull(table, &plain, true, values));
  ck_assert_mem_eq(values, ((float[]){-7, -2, -2, -7, -2}), sizeof values);
  ASSERT_OK(pd_sharded_table_pull(table, &bags, false, values));
  ck_assert(values[0] == -7 && values[1] == 0 && values[2] == -3.25F);

  // The last of a repeated key wins.
  ASSERT_OK(pd_sharded_table_import(table, &(pd_table_rows){2, (int64_t[]){1, 1}, (float[]){9, 1}, NULL}, 0));
  ASSERT_OK(pd_sharded_table_remove(table, ids + 1, 1));
  float total = 0;
  for (int64_t cursor = 0, key; cursor >= 0;) {
    pd_table_rows page = {.keys = &key, .values = values};
    ASSERT_OK(pd_sharded_table_export(table, &cursor, 1, &page));
    total += page.count ? values[0] : 0;
  }
  ck_assert(total == 1 - 2 - 2);
  ASSERT_OK(pd_sharded_table_destroy(table));
  ASSERT_ERROR(pd_sharded_table_pull(table, &plain, true, values), PD_NOT_FOUND, "was deleted");
  ASSERT_ERROR(pd_sharded_table_accept_loss(table), PD_NOT_FOUND, "the daemon at 127.0.0.1");
  end(table);
}

TEST(bad_arguments_are_refused) {
  pd_sharded_table *table = begin(0), *other;
  ASSERT_ERROR(pd_sharded_table_open(clients, 1, &(pd_table_spec){.name = "a"}, &other), PD_INVALID_ARGUMENT,
               "spec_init");
  char long_name[2000] = "";
  memset(long_name, 'n', sizeof long_name - 1);
  ASSERT_ERROR(pd_sharded_table_attach(clients, 1, long_name, NULL, &other), PD_INVALID_ARGUMENT,
               "the limit is 1024");
  ASSERT_ERROR(pd_sharded_table_pull(table, &(pd_table_keys){.count = 1}, true, ones), PD_INVALID_ARGUMENT,
               "NULL");
  ASSERT_ERROR(pd_sharded_table_pull(table, &(pd_table_keys){ids, .count = SIZE_MAX}, true, ones),
               PD_INVALID_ARGUMENT, "keys for the table 'items', which is the limit");
  ASSERT_ERROR(
      pd_sharded_table_push(
          table, &(pd_table_keys){.keys = ids, .count = 2, .splits = splits, .bag_count = 3}, ones, 1),
      PD_INVALID_ARGUMENT, "must end at");
  ASSERT_ERROR(pd_sharded_table_push(table, &(pd_table_keys){ids, 1, .mean = true}, ones, 1),
               PD_INVALID_ARGUMENT, "need splits");
  ASSERT_ERROR(pd_sharded_table_push(table, &(pd_table_keys){ids, .count = 1}, ones, NAN),
               PD_INVALID_ARGUMENT, "learning_rate must be finite");
  ASSERT_ERROR(pd_sharded_table_export(table, &(int64_t){-1}, 1, &(pd_table_rows){0}), PD_INVALID_ARGUMENT,
               "cursor");
  ck_assert_int_eq(stats_of(table).step, 0);
  end(table);
}

TEST(a_push_that_is_not_finite_changes_no_table_of_its_group) {
  pd_sharded_table *table = begin(0), *sound = open_counting("sound", SHARDS);
  // The last one overflows only when the two gradients of key 1 are summed.
  const float cases[][COUNT] = {{0, NAN}, {0, 0, 0, 0, -INFINITY}, {FLT_MAX, 0, 0, FLT_MAX}};
  for (size_t i = 0; i < PD_COUNT_OF(cases); i++) {
    pd_table_access accesses[] = {adding_one(sound), {table, {ids, .count = COUNT}, .gradients = cases[i]}};
    ASSERT_ERROR(pd_tables_push(accesses, 2), PD_INVALID_ARGUMENT, "the table 'items' are not finite");
  }
  ck_assert(stats_of(sound).step == 0 && stats_of(table).rows == 0);
  pd_sharded_table_close(sound);
  end(table);
}

TEST(a_read_only_handle_changes_nothing_even_in_a_group_that_trains) {
  rig_begin(SHARDS, 0);
  pd_sharded_table *trained = open_counting("trained", SHARDS), *frozen = open_counting("frozen", SHARDS),
                   *reader;
  ASSERT_OK(
      pd_sharded_table_attach(clients, SHARDS, "frozen", &(pd_attach_options){.read_only = true}, &reader));
  float rows[2][2 * COUNTED_KEYS];
  pd_table_access accesses[] = {adding_one(trained), adding_one(reader)};
  for (int i = 0; i < 2; i++) accesses[i].values = rows[i];
  ASSERT_OK(pd_tables_pull(accesses, 2, true));
  ASSERT_ERROR(pd_tables_push(accesses, 2), PD_FAILED_PRECONDITION, "'frozen' was opened read-only");
  ASSERT_ERROR(pd_sharded_table_destroy(reader), PD_FAILED_PRECONDITION, "read-only");
  ck_assert(stats_of(trained).rows == COUNTED_KEYS && stats_of(trained).step == 0 &&
            stats_of(frozen).rows == 0);
  pd_sharded_table_close(reader);
  pd_sharded_table_close(frozen);
  end(trained);
}

LOOP_TEST(a_call_that_is_too_large_for_the_daemon_says_so_and_the_next_one_works, PATHS) {
  daemons[0] = (test_daemon){.flag = "--memory-budget", .flag_value = "32MiB"};
  rig_begin(1, _i);
  enum { DIM = 1024, KEYS = 10 << 10 };
  pd_table_spec spec = counting_spec("wide");
  spec.dim = DIM;
  pd_sharded_table *table = open_table(&spec, 1);
  int64_t *keys = calloc(KEYS, sizeof *keys);
  float *rows = calloc(KEYS, DIM * sizeof *rows);
  for (int i = 0; i < KEYS; i++) keys[i] = i;
  pd_table_keys all = {keys, .count = KEYS}, few = {keys, .count = 3};
  ASSERT_ERROR(pd_sharded_table_push(table, &all, rows, 1), PD_RESOURCE_EXHAUSTED, "a call with 40 MiB");
  ASSERT_ERROR(pd_sharded_table_pull(table, &all, false, rows), PD_RESOURCE_EXHAUSTED, "a call with 40 MiB");
  ASSERT_OK(pd_sharded_table_push(table, &few, rows, 1));
  ck_assert(stats_of(table).rows == 3 && stats_of(table).step == 1);
  free(keys);
  free(rows);
  end(table);
}

// Each allocation fails in turn, until a push needs no more than have succeeded.
TEST(a_push_without_memory_fails_cleanly) {
  rig_begin(1, 0);
  pd_sharded_table *table = open_counting("items", 1);
  int pushes = 0, refusals = 0;
  for (bool has_failed = true; has_failed;) {
    pd_fail_allocation_after(pushes + refusals);
    pd_status *status = add_one(table);
    has_failed = pd_fail_allocation_after(-1);
    ck_assert(!status || pd_status_code(status) == PD_RESOURCE_EXHAUSTED);
    *(status ? &refusals : &pushes) += 1;
    pd_status_release(status);
  }
  // A refusal may have come while the answer was being read.
  int64_t step = stats_of(table).step;
  ck_assert(refusals && step >= pushes && step < pushes + refusals);
  assert_counts(table, (float)step);
  end(table);
}

// Stored tables depend on these.
TEST(a_strings_key_never_changes) {
  ck_assert(pd_string_key(NULL, 0) == 0x2D06800538D394C2);
  ck_assert(pd_string_key("abc", 3) == 0x78AF5F94892F3950);
}

TEST(the_structs_of_the_first_release_keep_their_layout) {
  ck_assert(sizeof(pd_table_spec) == 168 && offsetof(pd_table_spec, timeout_ms) == 96);
  ck_assert(sizeof(pd_table_keys) == 80 && offsetof(pd_table_keys, scope) == 48);
  ck_assert(sizeof(pd_table_rows) == 32 && sizeof(pd_table_stats) == 104);
}
