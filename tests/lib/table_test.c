// Sharded tables from C, where a leak would show. tests/python has the arithmetic.
#include "client/lib/internal.h"
#include "tests/lib/daemon.h"
#include "tests/unit/test.h"

enum { SHARDS = 2, COUNT = 5 };

static test_daemon servers[SHARDS];
static pd_client *clients[SHARDS];
static int64_t ids[COUNT] = {1, 2, 3, 1, INT64_MIN};
static const int64_t splits[] = {0, 1, 1, COUNT};
static float ones[COUNT] = {1, 1, 1, 1, 1};

static pd_sharded_table *begin(void) {
  for (int i = 0; i < SHARDS; i++) {
    daemon_start(&servers[i]);
    ASSERT_OK(pd_connect(servers[i].address, NULL, &clients[i]));
  }
  pd_table_spec spec;
  pd_table_spec_init(&spec, "items", 1);
  spec.init_scale = 0;
  pd_sharded_table *table;
  ASSERT_OK(pd_sharded_table_open(clients, SHARDS, &spec, &table));
  return table;
}

// The table outlives its clients, but can then only be closed.
static void end(pd_sharded_table *table) {
  for (int i = 0; i < SHARDS; i++) pd_client_close(clients[i]);
  ASSERT_ERROR(pd_sharded_table_sweep(table, NULL), PD_CANCELLED, "closed");
  pd_sharded_table_close(table);
  for (int i = 0; i < SHARDS; i++) daemon_stop(&servers[i]);
}

TEST(a_table_is_pushed_pulled_and_exported) {
  pd_sharded_table *table = begin();
  pd_table_keys plain = {.keys = ids, .count = COUNT},
                bags = {.keys = ids, .count = COUNT, .splits = splits, .bag_count = 3, .mean = true};
  float values[COUNT];
  ASSERT_OK(pd_sharded_table_push(table, &plain, ones, 1));
  ASSERT_OK(pd_sharded_table_push(table, &bags, ones, 4));
  ASSERT_OK(pd_sharded_table_pull(table, &plain, true, values));
  ck_assert_mem_eq(values, ((float[]){-7, -2, -2, -7, -2}), sizeof values);
  ASSERT_OK(pd_sharded_table_pull(table, &bags, false, values));
  ck_assert(values[0] == -7 && values[1] == 0 && values[2] == -3.25F);

  ASSERT_OK(pd_sharded_table_import(table, &(pd_table_rows){1, ids, ones, NULL}, 0));
  ASSERT_OK(pd_sharded_table_remove(table, ids + 1, 1));
  float total = 0;
  for (int64_t cursor = 0, key; cursor >= 0;) {
    pd_table_rows page = {.keys = &key, .values = values};
    ASSERT_OK(pd_sharded_table_export(table, &cursor, 1, &page));
    total += page.count ? values[0] : 0;
  }
  ck_assert(total == 1 - 2 - 2);
  ASSERT_OK(pd_sharded_table_destroy(table));
  ASSERT_ERROR(pd_sharded_table_pull(table, &plain, true, values), PD_NOT_FOUND,
               "of the table 'items', at 127.0.0.1");
  end(table);
}

TEST(bad_arguments_are_refused) {
  pd_sharded_table *table = begin(), *other;
  ASSERT_ERROR(pd_sharded_table_open(clients, 1, &(pd_table_spec){.name = "a"}, &other), PD_INVALID_ARGUMENT,
               "spec_init");
  ASSERT_ERROR(pd_sharded_table_pull(table, &(pd_table_keys){.count = 1}, true, ones), PD_INVALID_ARGUMENT,
               "NULL");
  ASSERT_ERROR(
      pd_sharded_table_push(
          table, &(pd_table_keys){.keys = ids, .count = 2, .splits = splits, .bag_count = 3}, ones, 1),
      PD_INVALID_ARGUMENT, "must end at");
  ASSERT_ERROR(pd_sharded_table_export(table, &(int64_t){-1}, 1, &(pd_table_rows){0}), PD_INVALID_ARGUMENT,
               "cursor");
  end(table);
}
