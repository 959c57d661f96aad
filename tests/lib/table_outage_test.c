// Calls on tables while connections break and daemons restart, freeze or die.
#include <stdatomic.h>
#include <unistd.h>

#include "client/lib/client.h"
#include "tests/lib/proxy.h"
#include "tests/lib/table_rig.h"

enum { SHARDS = 2, WORKERS = 3 };

// ---- Dropped connections ----

static test_proxy *proxies[SHARDS];
static pd_client *proxied[WORKERS][SHARDS];

static void begin_with_proxies(int path) {
  rig_begin(SHARDS, path);
  for (int shard = 0; shard < SHARDS; shard++) {
    proxies[shard] = proxy_start(&daemons[shard], (uint64_t)shard << 32);
    for (int worker = 0; worker < WORKERS; worker++)
      proxied[worker][shard] = rig_connect(proxy_address(proxies[shard]));
  }
}

static void end_with_proxies(void) {
  for (int shard = 0; shard < SHARDS; shard++) {
    for (int worker = 0; worker < WORKERS; worker++) pd_client_close(proxied[worker][shard]);
    proxy_stop(proxies[shard]);
  }
  rig_end();
}

static pd_sharded_table *open_proxied(int worker, const char *name, int64_t admit_after) {
  pd_table_spec spec = counting_spec(name);
  spec.admit_after = admit_after;
  pd_sharded_table *table;
  ASSERT_OK(pd_sharded_table_open(proxied[worker], SHARDS, &spec, &table));
  return table;
}

enum { ROUNDS = 25 };

static void push_through_cuts(int worker) {
  pd_sharded_table *items = open_proxied(worker, "items", 1), *users = open_proxied(worker, "users", 1);
  pd_sharded_table *sighted = open_proxied(worker, "sighted", WORKERS * ROUNDS + 1);
  pd_table_access both[] = {adding_one(items), adding_one(users)};
  float rows[2 * COUNTED_KEYS];
  for (int round = 0; round < ROUNDS; round++) {
    awaited *in_flight = awaited_new();
    ASSERT_OK(pd_tables_push_async(both, 2, on_done, in_flight));
    ASSERT_OK(add_one(items));
    ASSERT_OK(pd_sharded_table_pull(sighted, &both->keys, true, rows));
    ASSERT_OK(await(in_flight));
  }
  pd_sharded_table_close(items);
  pd_sharded_table_close(users);
  pd_sharded_table_close(sighted);
}

LOOP_TEST(pushes_and_sightings_count_once_while_connections_are_cut, PATHS) {
  begin_with_proxies(_i);
  for (int shard = 0; shard < SHARDS; shard++) proxy_cut_one_in(proxies[shard], 25);
  run_threads(WORKERS, push_through_cuts);
  for (int shard = 0; shard < SHARDS; shard++) {
    proxy_cut_one_in(proxies[shard], 0);
    ck_assert_uint_ge(proxy_cut_count(proxies[shard]), 5);
  }
  pd_sharded_table *items = open_counting("items", SHARDS), *users = open_counting("users", SHARDS), *sighted;
  assert_counts(items, 2 * WORKERS * ROUNDS);
  assert_counts(users, WORKERS * ROUNDS);
  ck_assert_int_eq(stats_of(items).step, 2 * WORKERS * ROUNDS);
  // The keys are one sighting short of admission.
  ASSERT_OK(pd_sharded_table_attach(clients, SHARDS, "sighted", NULL, &sighted));
  ck_assert_int_eq(stats_of(sighted).rows, 0);
  ASSERT_OK(pd_sharded_table_pull(sighted, &(pd_table_keys){counted_keys, .count = COUNTED_KEYS}, true,
                                  (float[2 * COUNTED_KEYS]){0}));
  ck_assert_int_eq(stats_of(sighted).rows, COUNTED_KEYS);
  pd_sharded_table_close(items);
  pd_sharded_table_close(users);
  pd_sharded_table_close(sighted);
  end_with_proxies();
}

TEST(every_kind_of_change_survives_the_loss_of_its_answer) {
  begin_with_proxies(0);
  pd_sharded_table *table = open_proxied(0, "items", 1), *copy;
  proxy_lose_next_answer(proxies[1]);
  ASSERT_OK(add_one(table));
  proxy_lose_next_answer(proxies[1]);
  ASSERT_OK(pd_sharded_table_clone(table, "copy", &copy));
  assert_counts(copy, 1);
  proxy_lose_next_answer(proxies[1]);
  ASSERT_OK(pd_sharded_table_configure(table, -1, 7, -1));
  proxy_lose_next_answer(proxies[1]);
  ASSERT_OK(pd_sharded_table_remove(table, counted_keys, COUNTED_KEYS));
  ck_assert(stats_of(table).rows == 0 && stats_of(table).step == 1);
  proxy_lose_next_answer(proxies[1]);
  ASSERT_OK(pd_sharded_table_destroy(copy));
  ck_assert(proxy_cut_count(proxies[1]) == 5 && count_tables(SHARDS) == 1);
  pd_sharded_table_close(copy);
  pd_sharded_table_close(table);
  end_with_proxies();
}

// ---- Restarts ----

static pd_sharded_table *shared_table;
static atomic_int pushes;
static atomic_bool restarts_are_over;

static void *push_until_restarts_are_over(PD_UNUSED void *unused) {
  for (; !restarts_are_over; pushes++) ASSERT_OK(add_one(shared_table));
  return NULL;
}

// There are more threads than direct connections. A daemon dies with the thread that starts it, so that is
// the main one.
LOOP_TEST(threads_that_share_a_handle_ride_out_restarts, PATHS) {
  rig_begin_with_state(SHARDS, _i);
  shared_table = open_counting("items", SHARDS);
  pthread_t threads[10];
  for (size_t i = 0; i < PD_COUNT_OF(threads); i++)
    ck_assert(pthread_create(&threads[i], NULL, push_until_restarts_are_over, NULL) == 0);
  for (int restart = 0; restart < 3; restart++) {
    for (int goal = pushes + 30; pushes < goal;) usleep(1000);
    rig_restart(restart % SHARDS);
  }
  restarts_are_over = true;
  for (size_t i = 0; i < PD_COUNT_OF(threads); i++) pthread_join(threads[i], NULL);
  assert_counts(shared_table, (float)pushes);
  pd_sharded_table_close(shared_table);
  rig_end();
}

LOOP_TEST(a_push_that_a_killed_daemon_never_read_is_applied_by_the_next, PATHS) {
  rig_begin_with_state(SHARDS, _i);
  pd_sharded_table *table = open_counting("items", SHARDS);
  ASSERT_OK(add_one(table));
  rig_restart(1);
  assert_counts(table, 1);
  daemon_freeze(&daemons[1]);
  pd_table_access access = adding_one(table);
  awaited *call = awaited_new();
  ASSERT_OK(pd_tables_push_async(&access, 1, on_done, call));
  daemon_kill(&daemons[1]);
  daemon_start(&daemons[1]);
  ASSERT_OK(await(call));
  assert_counts(table, 2);
  pd_sharded_table_close(table);
  rig_end();
}

// ---- Giving up ----

// A busy machine may miss a short time-out while all is well.
static pd_sharded_table *attach_hastily(const char *name) {
  for (pd_sharded_table *table;;) {
    pd_status *status =
        pd_sharded_table_attach(clients, SHARDS, name, &(pd_attach_options){.timeout_ms = 500}, &table);
    if (!status) return table;
    ASSERT_ERROR(status, PD_DEADLINE_EXCEEDED, "500 ms");
  }
}

LOOP_TEST(a_time_out_tells_a_slow_daemon_from_one_that_is_down, PATHS) {
  rig_begin(SHARDS, _i);
  pd_sharded_table *items = open_counting("items", SHARDS), *patient = open_counting("patient", SHARDS);
  pd_sharded_table *hasty = attach_hastily("items");
  pd_table_access both[] = {adding_one(patient), adding_one(hasty)};
  daemon_freeze(&daemons[0]);
  ASSERT_ERROR(pd_tables_push(both, 2), PD_DEADLINE_EXCEEDED,
               "shard 0 of the table 'patient', and shards of 1 more");
  daemon_kill(&daemons[0]);
  ASSERT_ERROR(add_one(hasty), PD_UNAVAILABLE, "gave up after 500 ms: cannot reach");
  daemon_start(&daemons[0]);
  ASSERT_ERROR(add_one(items), PD_DATA_LOSS, "table 'items', shard 0 of");
  pd_sharded_table_close(hasty);
  pd_sharded_table_close(patient);
  pd_sharded_table_close(items);
  rig_end();
}

TEST(a_daemon_that_was_never_reached_is_given_up_at_the_connect_time_out) {
  test_daemon gone = {0};
  daemon_start(&gone);
  daemon_kill(&gone);
  pd_client *client;
  ASSERT_OK(pd_connect(gone.address, &(pd_client_options){.lazy = true, .connect_timeout_ms = 50}, &client));
  pd_status *status = pd_sharded_table_attach(&client, 1, "items", NULL, &(pd_sharded_table *){NULL});
  ck_assert(!strstr(pd_status_message(status), "gave up"));
  ASSERT_ERROR(status, PD_UNAVAILABLE, "cannot reach");
  pd_client_close(client);
}

// ---- Cancelling ----

static pd_scope *scope;

static bool cancel_scope(void) {
  pd_scope_cancel(scope);
  return false;
}

static bool shut_client_down(void) {
  pd_client_shut_down(clients[0]);
  return false;
}

// As a signal handler may, it uses the library while the call waits.
static bool use_other_table_and_interrupt(void) {
  pd_interrupt_fn *self = pd_set_interrupt_check(NULL);
  ASSERT_OK(add_one(shared_table));
  pd_set_interrupt_check(self);
  return true;
}

// The interrupt check runs only while a call waits, which makes it the right moment to end one.
LOOP_TEST(a_call_that_waits_can_be_ended_in_every_way, 2 * PATHS) {
  rig_begin(SHARDS, _i);
  bool is_down = _i >= PATHS;
  pd_table_spec spec = counting_spec("other");
  ASSERT_OK(pd_sharded_table_open(clients + 1, 1, &spec, &shared_table));
  pd_sharded_table *table = open_counting("items", SHARDS);
  (is_down ? daemon_kill : daemon_freeze)(&daemons[0]);

  ASSERT_OK(pd_scope_new(30, &scope));
  pd_table_access access = adding_one(table);
  access.keys.scope = scope;
  ASSERT_ERROR(pd_sharded_table_push(table, &access.keys, access.gradients, 1), PD_DEADLINE_EXCEEDED,
               "30 ms");
  pd_scope_free(scope);

  ASSERT_OK(pd_scope_new(0, &scope));
  pd_scope_enter(scope);
  awaited *in_flight = awaited_new();
  ASSERT_OK(pd_tables_push_async(&access, 1, on_done, in_flight));
  pd_set_interrupt_check(cancel_scope);
  ASSERT_ERROR(add_one(table), PD_CANCELLED, "cancelled");
  ASSERT_ERROR(await(in_flight), PD_CANCELLED, "cancelled");
  pd_scope_free(pd_scope_enter(NULL));

  pd_set_interrupt_check(use_other_table_and_interrupt);
  ASSERT_ERROR(pd_sharded_table_sweep(table, NULL), PD_CANCELLED, "cancelled");
  pd_set_interrupt_check(NULL);
  assert_counts(shared_table, 1);

  pd_set_interrupt_check(shut_client_down);
  ASSERT_ERROR(add_one(table), PD_CANCELLED, "the client is closed");
  pd_set_interrupt_check(NULL);
  (is_down ? daemon_start : daemon_thaw)(&daemons[0]);
  pd_sharded_table_close(table);
  pd_sharded_table_close(shared_table);
  rig_end();
}

static void close_table_and_wake(void *context, pd_status *status, pd_result *result) {
  pd_sharded_table_close(shared_table);
  on_done(context, status, result);
}

LOOP_TEST(a_callback_may_close_its_table, PATHS) {
  rig_begin(SHARDS, _i);
  pd_sharded_table *table = open_counting("items", SHARDS);
  ASSERT_OK(pd_sharded_table_clone(table, NULL, &shared_table));
  pd_table_access access = adding_one(shared_table);
  awaited *call = awaited_new();
  ASSERT_OK(pd_tables_push_async(&access, 1, close_table_and_wake, call));
  ASSERT_OK(await(call));
  while (count_tables(SHARDS) != 1) continue;
  pd_sharded_table_close(table);
  rig_end();
}

TEST(blocking_calls_reuse_one_direct_connection) {
  rig_begin(1, 0);
  pd_sharded_table *table = open_counting("items", 1);
  // On a busy machine a dial may take too long, and the pool then pauses.
  while (!clients[0]->direct.count) ASSERT_OK(add_one(table));
  for (int i = 0; i < 10; i++) ASSERT_OK(add_one(table));
  ck_assert(clients[0]->direct.count == 1 && clients[0]->direct.idle.count == 1);
  pd_sharded_table_close(table);
  rig_end();
}
