#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/arena.h"
#include "common/base/cancel.h"
#include "common/base/hash_table.h"
#include "common/base/log.h"
#include "common/base/status_facts.h"
#include "common/base/system.h"
#include "server/base/pool.h"
#include "tests/unit/test.h"

TEST(a_long_status_keeps_its_count_and_its_node) {
  pd_status *status = pd_status_prefix(pd_status_at_node(pd_invalid("%10000s", "x"), "layer/add"), "outer");
  const char *message = pd_status_message(status);
  ck_assert_uint_lt(strlen(message), 2048);
  ck_assert_str_eq(strstr(message, "..."), "... (8507 more bytes)\n\t [[{{node layer/add}}]]");
  ASSERT_ERROR(status, PD_INVALID_ARGUMENT, "outer: ");
}

TEST(a_fact_stays_with_a_status_and_is_not_read_from_its_text) {
  pd_status *plain = pd_error(PD_UNAVAILABLE, "cannot reach refused.example");
  pd_status *status = pd_status_with_fact(pd_status_retain(plain), PD_NEVER_SENT);
  status =
      pd_status_recode(pd_status_at_node(pd_status_prefix(status, "outer"), "n"), PD_UNAVAILABLE, PD_ABORTED);
  ck_assert(pd_status_has_fact(status, PD_NEVER_SENT) && !pd_status_has_fact(status, PD_CONNECTION_REFUSED));
  ck_assert(!pd_status_has_fact(plain, PD_NEVER_SENT) && !pd_status_with_fact(NULL, PD_NEVER_SENT));
  ASSERT_ERROR(status, PD_ABORTED, "outer: cannot reach");
  pd_status_release(plain);
}

TEST(a_status_is_valid_utf8) {
  ASSERT_ERROR(pd_invalid("a\xff \xc3\xa9 \xed\xa0\x80 \xc0\x80 \xc3"), PD_INVALID_ARGUMENT,
               "a? \xc3\xa9 ??? ?? ?");
}

TEST(a_log_line_escapes_control_characters) {
  int ends[2];
  char line[200] = "";
  int original = dup(STDERR_FILENO);
  ck_assert(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
  pd_log(PD_LOG_WARNING, "%s", "a\nb\x1b[2J\xc2\x9b \xc3\xa9");
  dup2(original, STDERR_FILENO);
  ck_assert_int_gt(read(ends[0], line, sizeof line - 1), 0);
  ck_assert_str_eq(strchr(line, ' '), " warning: a\\x0ab\\x1b[2J\\x9b \xc3\xa9\n");
}

TEST(the_allocator_counts_and_keeps_its_budget) {
  size_t before = pd_live_bytes();
  pd_set_memory_budget(before + 3 * PD_MIB);
  void *block = pd_block_alloc(2 * PD_MIB);
  ck_assert(block && pd_live_bytes() >= before + 2 * PD_MIB);
  ck_assert(!pd_malloc(2 * PD_MIB) && !pd_block_alloc(SIZE_MAX) && !pd_calloc(SIZE_MAX / 2, 4));
  pd_block_free(block, 2 * PD_MIB);
  pd_arena arena = {0};
  for (size_t size = 0; size < 1000; size++)
    ck_assert_uint_eq((uintptr_t)pd_arena_alloc(&arena, size, 1) % 16, 0);
  pd_arena_clear(&arena);
  ck_assert_uint_eq(pd_live_bytes(), before);
}

TEST(a_table_agrees_with_an_array) {
  enum { KEYS = 500 };
  static pd_hash_entry entries[KEYS];
  bool present[KEYS] = {0};
  pd_hash_table table = {0};
  uint64_t seed = 1;
  for (int round = 0; round < 20000; round++) {
    uint64_t key = random_below(&seed, KEYS), hash = key / 3;  // three keys share each hash
    bool found = false;
    PD_HASH_EACH_MATCH (entry, &table, hash) {
      found |= entry == &entries[key];
    }
    if (found != present[key]) ck_abort_msg("round %d", round);
    if (found) pd_hash_table_remove(&table, &entries[key]);
    if (!found) pd_hash_table_insert(&table, &entries[key], hash);
    present[key] = !found;
  }
  size_t left = table.count;
  for (pd_hash_entry *entry = pd_hash_table_drain(&table); entry; entry = entry->next, left--)
    ck_assert(present[entry - entries]);
  ck_assert_uint_eq(left, 0);
}

static void mark_range(void *context, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i++) ((char *)context)[i]++;
}

typedef struct looping_task {
  pd_task task;
  pd_pool *pool;
  char marks[1001];
} looping_task;

static void run_loop(pd_task *task) {
  looping_task *looper = PD_CONTAINER_OF(task, looping_task, task);
  pd_parallel_for(looper->pool, sizeof looper->marks, PD_MIB, mark_range, looper->marks);
}

TEST(parallel_loops_finish_when_every_thread_runs_one) {
  static looping_task tasks[64];
  pd_pool *pool;
  ASSERT_OK(pd_pool_new("test", 3, &pool));
  for (size_t i = 0; i < PD_COUNT_OF(tasks); i++) {
    tasks[i].pool = pool;
    pd_pool_submit(pool, &tasks[i].task, run_loop);
  }
  pd_pool_free(pool);
  char once[sizeof tasks[0].marks];
  memset(once, 1, sizeof once);
  for (size_t i = 0; i < PD_COUNT_OF(tasks); i++) ck_assert_mem_eq(tasks[i].marks, once, sizeof once);
}

typedef struct slow_hook {
  pd_cancel_hook hook;
  atomic_bool started;
  bool finished;
} slow_hook;

static void run_slowly(pd_cancel_hook *hook, PD_UNUSED pd_status *reason) {
  slow_hook *slow = PD_CONTAINER_OF(hook, slow_hook, hook);
  slow->started = true;
  usleep(20000);
  slow->finished = true;
}

static void *fire(void *cancel) {
  pd_cancel_fire(cancel, pd_error(PD_CANCELLED, "first"));
  return NULL;
}

TEST(removing_a_hook_waits_for_it_and_the_first_reason_wins) {
  pd_cancel cancel;
  pd_cancel_init(&cancel);
  slow_hook slow = {0}, late = {0};
  ck_assert(pd_cancel_add(&cancel, &slow.hook, run_slowly));
  pthread_t thread;
  ASSERT_OK(pd_thread_start(&thread, "test", fire, &cancel));
  while (!slow.started) sched_yield();
  pd_cancel_remove(&cancel, &slow.hook);
  ck_assert(slow.finished);
  pthread_join(thread, NULL);
  pd_cancel_fire(&cancel, pd_error(PD_ABORTED, "second"));
  ck_assert(!pd_cancel_add(&cancel, &late.hook, run_slowly) && !late.started);
  ck_assert_str_eq(pd_status_message(pd_cancel_reason(&cancel)), "first");
  pd_cancel_destroy(&cancel);
}

// With two different clocks, the wait would end at once or never.
TEST(a_wait_on_a_condition_lasts_its_duration) {
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t condition;
  pd_condition_init(&condition);
  int64_t start = pd_now();
  pthread_mutex_lock(&mutex);
  while (pd_condition_wait_for(&condition, &mutex, 5 * PD_MILLISECOND)) continue;
  pthread_mutex_unlock(&mutex);
  ck_assert_int_ge(pd_now() - start, 5 * PD_MILLISECOND);
}
