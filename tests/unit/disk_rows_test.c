// Tables on disk, with tiny caches, against tables in memory.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "server/store/disk/disk.h"
#include "server/store/embedding/filling.h"
#include "tests/unit/embedding_support.h"

#define TINY_CACHES (16 * PD_KIB)
enum { KEYS = 6000, MOST_KEYS = 200, SLOT_BYTES = 16 + 4 * (TEST_DIM + 1) + 4 };

// Files of rows have no names, so nothing is left in the folder.
static void use_disk(size_t cache_bytes) {
  pd_disk_set_folder(P_tmpdir);
  pd_disk_limit_caches(cache_bytes);
  pd_embedding_use_stripes(1);  // With more, the salt decides what `max_bytes` evicts.
}

static pd_embedding *new_table_on_disk(pd_embedding_config config) {
  config.on_disk = 1;
  return new_table(config);
}

// Everything must have been given back.
static void end_with(pd_embedding *table) {
  pd_resource_release(table);
  pd_disk_stop();
  ck_assert_uint_eq(pd_disk_counters.file_bytes, 0);
  ck_assert_uint_eq(pd_disk_counters.cache_bytes, 0);
}

static void push_range(pd_embedding *table, size_t first, size_t end) {
  for (size_t at = first; at < end; at += MOST_KEYS)
    push_keys(table, all_keys() + at, PD_MIN(end - at, MOST_KEYS));
}

static pd_status *try_lookup(pd_embedding *table, const int64_t *keys, size_t count, bool training,
                             bool may_block, float *out_values) {
  pd_embedding_batch batch = batch_of(keys, count);
  return pd_embedding_lookup(table, &(pd_embedding_call){.may_block = may_block}, &batch, training,
                             out_values);
}

// The only file of rows.
static int find_descriptor(void) {
  for (int descriptor = 0; descriptor < 1024; descriptor++) {
    char link[64], target[256] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, "/rows-")) return descriptor;
  }
  return -1;
}

static size_t space_on_disk(void) {
  struct stat facts;
  ck_assert_int_eq(fstat(find_descriptor(), &facts), 0);
  return (size_t)facts.st_blocks * 512;
}

// ---- Scans, read a piece at a time ----

typedef struct slow_scan {
  pd_embedding_scan *scan;
  pd_embedding_scan_info info;
  pd_row_format format;
  key_state *states;  // Ages are last uses, and a removed key has one sighting.
  int64_t rows;
} slow_scan;

static slow_scan begin_scan(pd_embedding *table, pd_embedding_scan_spec spec) {
  slow_scan scan = {.format = *pd_embedding_format_of(table), .states = calloc(TEST_KEYS, sizeof(key_state))};
  ASSERT_OK(pd_embedding_scan_begin(table, &spec, &scan.info, &scan.scan));
  pd_embedding_header_clear(&scan.info.header);
  return scan;
}

static bool read_piece(slow_scan *scan) {
  pd_embedding_piece piece;
  ASSERT_OK(pd_embedding_scan_next(scan->scan, &piece));
  int repeats = 0;
  for (size_t i = 0; i < piece.count; i++) {
    key_state *state = &scan->states[piece.keys[i]];
    repeats += state->kind != KEY_UNKNOWN;
    if (piece.kind == PD_EMBEDDING_REMOVED) {
      state->sightings = 1;
    } else if (piece.kind == PD_EMBEDDING_CANDIDATES) {
      *state =
          (key_state){.kind = KEY_IS_CANDIDATE, .age = piece.last_used[i], .sightings = piece.sightings[i]};
    } else {
      *state = (key_state){.kind = KEY_HAS_ROW, .age = piece.last_used[i]};
      memcpy(state->row, (const char *)piece.rows + i * scan->format.bytes, scan->format.bytes);
      scan->rows++;
    }
  }
  ck_assert_int_eq(repeats, 0);
  return piece.count;
}

// The caller frees what it returns.
static key_state *end_scan(slow_scan *scan) {
  while (read_piece(scan)) continue;
  pd_embedding_scan_end(scan->scan, true);
  scan->scan = NULL;
  if (scan->info.is_full) ck_assert_int_eq(scan->rows, scan->info.rows);
  return scan->states;
}

// ---- The model ----

// The same table twice: first in memory, and then on disk.
typedef struct twins {
  uint64_t random;
  pd_embedding_config config;
  pd_embedding *tables[2];
  slow_scan scans[2];
  int64_t keys[MOST_KEYS];
  size_t count;
} twins;

static uint64_t draw(twins *both, uint64_t limit) {
  return random_below(&both->random, limit);
}

// Some keys are hot, and some repeat.
static void draw_keys(twins *both) {
  both->count = draw(both, MOST_KEYS + 1);
  for (size_t i = 0; i < both->count; i++) both->keys[i] = (int64_t)draw(both, draw(both, 3) ? KEYS : 100);
}

// As the service does, it first tries without blocking.
static void change_both(twins *both, pd_embedding *const *tables, pd_embedding_change change) {
  for (int side = 0; side < 2; side++) {
    pd_status *status = try_change(tables[side], &(pd_embedding_call){.may_block = draw(both, 2)}, change);
    if (status == pd_would_block())
      status = try_change(tables[side], &(pd_embedding_call){.may_block = true}, change);
    ASSERT_OK(status);
  }
}

static void look_up_in_both(twins *both, bool training) {
  float values[2][MOST_KEYS * TEST_DIM];
  for (int side = 0; side < 2; side++) {
    pd_status *status =
        try_lookup(both->tables[side], both->keys, both->count, training, draw(both, 2), values[side]);
    if (status == pd_would_block())
      status = try_lookup(both->tables[side], both->keys, both->count, training, true, values[side]);
    ASSERT_OK(status);
  }
  ck_assert(!memcmp((char *)values[0], (char *)values[1], both->count * TEST_DIM * sizeof(float)));
}

static void import_into_both(twins *both, pd_embedding *const *tables) {
  float values[MOST_KEYS * TEST_DIM];
  int64_t ages[MOST_KEYS], sightings[MOST_KEYS];
  for (size_t i = 0; i < PD_COUNT_OF(values); i++) values[i] = (float)draw(both, 1000) / 100;
  for (size_t i = 0; i < MOST_KEYS; i++) {
    ages[i] = (int64_t)draw(both, 60);
    sightings[i] = 1;
  }
  change_both(both, tables,
              (pd_embedding_change){.kind = PD_CHANGE_IMPORT,
                                    .batch = batch_of(both->keys, both->count),
                                    .candidate_count = draw(both, both->count / 4 + 1),
                                    .values = values,
                                    .ages = draw(both, 2) ? ages : NULL,
                                    .sightings = sightings});
}

static void swap_both(twins *both) {
  pd_embedding *drafts[2] = {new_table(both->config), new_table_on_disk(both->config)};
  for (int i = 0; i < 15; i++) {
    draw_keys(both);
    import_into_both(both, drafts);
  }
  for (int side = 0; side < 2; side++) {
    change_table(both->tables[side], (pd_embedding_change){.kind = PD_CHANGE_SWAP, .draft = drafts[side]});
    pd_resource_release(drafts[side]);
  }
}

static void compare_contents(pd_embedding *expected, pd_embedding *actual) {
  assert_same_contents(contents_of(&expected, 1), contents_of(&actual, 1));
}

static void compare_clone(twins *both) {
  pd_resource *clones[2];
  for (int side = 0; side < 2; side++) {
    ASSERT_OK(pd_embedding_clone(both->tables[side], &(pd_resource_key){.name = pd_bytes_of("clone")},
                                 &(pd_embedding_identity){.id = 5}, &clones[side]));
  }
  compare_contents((pd_embedding *)clones[0], (pd_embedding *)clones[1]);
  for (int side = 0; side < 2; side++) pd_resource_release(clones[side]);
}

// Snapshots follow each other, and changes go on between their beginnings and their ends.
static void advance_scans(twins *both) {
  if (!both->scans[0].scan) {
    pd_embedding_scan_spec spec = {.is_snapshot = true, .changes_only = draw(both, 4)};
    for (int side = 0; side < 2; side++) both->scans[side] = begin_scan(both->tables[side], spec);
    ck_assert_int_eq(both->scans[0].info.is_full, both->scans[1].info.is_full);
  } else if (draw(both, 2)) {
    read_piece(&both->scans[1]);
  } else {
    assert_same_contents(end_scan(&both->scans[0]), end_scan(&both->scans[1]));
  }
}

static void take_rare_step(twins *both) {
  switch (draw(both, 6)) {
    case 0: swap_both(both); break;
    case 1: compare_clone(both); break;
    case 2: change_both(both, both->tables, (pd_embedding_change){.kind = PD_CHANGE_SWEEP}); break;
    case 3:
      change_both(both, both->tables,
                  (pd_embedding_change){.kind = PD_CHANGE_CONFIGURE,
                                        .admit_after = 1 + (int64_t)draw(both, 2),
                                        .max_age = (int64_t)draw(both, 3) * 25,
                                        .max_bytes = (int64_t)draw(both, 3) * 70000});
      break;
    default: compare_contents(both->tables[0], both->tables[1]);
  }
}

static void take_step(twins *both) {
  draw_keys(both);
  uint64_t choice = draw(both, 100);
  if (choice < 35) {
    change_both(both, both->tables, push_of(both->keys, both->count));
  } else if (choice < 75) {
    look_up_in_both(both, choice < 65);
  } else if (choice < 83) {
    import_into_both(both, both->tables);
  } else if (choice < 90) {
    change_both(both, both->tables,
                (pd_embedding_change){.kind = PD_CHANGE_REMOVE, .batch = batch_of(both->keys, both->count)});
  } else if (choice < 98) {
    advance_scans(both);
  } else {
    take_rare_step(both);
  }
}

LOOP_TEST(a_table_on_disk_equals_one_in_memory, FEWER_UNDER_TSAN(12)) {
  use_disk(_i == 11 ? 0 : TINY_CACHES << _i % 3);
  twins both = {.random = (uint64_t)_i << 32, .config = basic_config()};
  both.config.dtype = _i % 3;
  both.config.admit_after = 1 + (_i % 4 == 3);
  both.config.max_age = _i % 4 == 1 ? 40 : 0;
  both.config.max_bytes = _i % 4 == 2 ? 100000 : 0;
  both.tables[0] = new_table(both.config);
  both.tables[1] = new_table_on_disk(both.config);
  both.config = basic_config();  // Drafts have no limits.
  both.config.dtype = _i % 3;
  for (int step = 0; step < 1500; step++) {
    take_step(&both);
    pd_embedding_stats expected = pd_embedding_stats_of(both.tables[0]),
                       actual = pd_embedding_stats_of(both.tables[1]);
    if (actual.rows != expected.rows || actual.candidates != expected.candidates ||
        actual.evictions != expected.evictions || actual.sequence != expected.sequence)
      ck_abort_msg("the counts differ after step %d", step);
  }
  if (both.scans[0].scan) assert_same_contents(end_scan(&both.scans[0]), end_scan(&both.scans[1]));
  compare_contents(both.tables[0], both.tables[1]);
  ck_assert_uint_gt(pd_disk_counters.misses, 1000);
  pd_resource_release(both.tables[0]);
  end_with(both.tables[1]);
}

// ---- Threads ----

// Replays a table's events on another, as they come.
typedef struct replayer {
  pd_embedding_listener listener;
  pd_embedding *copy;
} replayer;

static void replay(pd_embedding_listener *listener, const pd_embedding_event *event) {
  pd_status *status = pd_embedding_replay(PD_CONTAINER_OF(listener, replayer, listener)->copy, event);
  if (status) ASSERT_OK(status);
}

typedef struct trainer {
  pthread_t thread;
  pd_embedding *table;
  uint64_t random;
  const key_state *still;  // what the keys from KEYS up to 2 * KEYS must read as; NULL if they may be evicted
} trainer;

static void read_still_keys(trainer *self) {
  int64_t keys[MOST_KEYS];
  float values[MOST_KEYS * TEST_DIM];
  for (size_t i = 0; i < MOST_KEYS; i++) keys[i] = KEYS + (int64_t)random_below(&self->random, KEYS);
  ASSERT_OK(try_lookup(self->table, keys, MOST_KEYS, false, true, values));
  for (size_t i = 0; i < MOST_KEYS && self->still; i++) {
    if (memcmp((char *)(values + i * TEST_DIM), (char *)self->still[keys[i]].row, sizeof(float[TEST_DIM])) !=
        0)
      ck_abort_msg("the key %d reads wrong", (int)keys[i]);
  }
}

static void *train(void *context) {
  trainer *self = context;
  for (int step = 0; step < 150; step++) {
    int64_t keys[MOST_KEYS];
    for (size_t i = 0; i < MOST_KEYS; i++) keys[i] = (int64_t)random_below(&self->random, KEYS);
    pull_keys(self->table, keys, MOST_KEYS);
    push_keys(self->table, keys, MOST_KEYS);
    if (step % 3 == 0) remove_keys(self->table, keys, 40);
    read_still_keys(self);
    if (step % 50 != 7) continue;
    slow_scan scan = begin_scan(self->table, (pd_embedding_scan_spec){0});
    free(end_scan(&scan));
    free(contents_of(&self->table, 1));
  }
  return NULL;
}

// The copy is in memory, or on disk too.
LOOP_TEST(threads_make_a_stream_that_a_copy_can_replay, 4) {
  use_disk(4 * TINY_CACHES);
  pd_embedding_config config = basic_config();
  config.max_bytes = _i / 2 * 300000;
  pd_embedding *table = new_table_on_disk(config);
  replayer copier = {.listener.on_event = replay,
                     .copy = _i % 2 ? new_table_on_disk(config) : new_table(config)};
  pd_embedding_listen(table, &copier.listener);
  push_range(table, 0, 2 * KEYS);
  key_state *still = contents_of(&table, 1);
  trainer trainers[6];
  for (size_t i = 0; i < PD_COUNT_OF(trainers); i++) {
    trainers[i] = (trainer){.table = table, .random = i << 32, .still = config.max_bytes ? NULL : still};
    pthread_create(&trainers[i].thread, NULL, train, &trainers[i]);
  }
  for (size_t i = 0; i < PD_COUNT_OF(trainers); i++) pthread_join(trainers[i].thread, NULL);
  compare_contents(copier.copy, table);
  ck_assert_uint_eq(pd_disk_counters.failed_reads, 0);
  free(still);
  pd_resource_release(copier.copy);
  end_with(table);
}

// ---- Scans and copies ----

// A table of this size has several pieces, so changes come in the middle of its file.
TEST(a_scan_has_its_moment_and_the_next_only_what_has_changed) {
  use_disk(16 * TINY_CACHES);
  pd_embedding *in_memory = new_table(basic_config()), *table = new_table_on_disk(basic_config());
  push_range(in_memory, 0, TEST_KEYS);
  push_range(table, 0, TEST_KEYS);
  pd_embedding_scan_spec spec = {.is_snapshot = true, .changes_only = true};
  slow_scan expected = begin_scan(in_memory, spec), scan = begin_scan(table, spec);
  do {
    push_range(table, 0, TEST_KEYS);
  } while (read_piece(&scan));
  assert_same_contents(end_scan(&expected), end_scan(&scan));
  scan = begin_scan(table, spec);
  free(end_scan(&scan));

  push_range(table, 1000, 1500);
  uint64_t read_before = pd_disk_counters.read_bytes;
  scan = begin_scan(table, spec);
  free(end_scan(&scan));
  ck_assert(!scan.info.is_full);
  ck_assert_int_eq(scan.rows, 500);
  ck_assert_uint_lt(pd_disk_counters.read_bytes - read_before, TEST_KEYS * SLOT_BYTES / 8);
  pd_resource_release(in_memory);
  end_with(table);
}

typedef struct filler {
  pd_embedding *copy;
  int64_t cursor;
} filler;

static void fill_from_portion(void *context, const pd_embedding_portion *portion) {
  filler *self = context;
  ASSERT_OK(pd_embedding_fill(self->copy, &portion->rows));
  self->cursor = portion->next_cursor;
}

TEST(a_copy_is_filled_in_portions_while_changes_go_on) {
  use_disk(TINY_CACHES);
  pd_embedding *table = new_table_on_disk(basic_config());
  push_range(table, 0, KEYS);
  pd_embedding_scan_info info;
  pd_embedding_scan *scan;
  pd_resource *copy;
  ASSERT_OK(pd_embedding_scan_begin(table, &(pd_embedding_scan_spec){0}, &info, &scan));
  pd_embedding_scan_end(scan, false);
  ASSERT_OK(pd_embedding_begin_restoring(&((pd_resource *)table)->key, &info.header, &copy));
  replayer copier = {.listener.on_event = replay, .copy = (pd_embedding *)copy};
  pd_embedding_listen(table, &copier.listener);
  uint64_t random = 0;
  for (filler filling = {.copy = copier.copy}; filling.cursor != -1;) {
    ASSERT_OK(pd_embedding_visit_portion(table, filling.cursor, 4 * PD_KIB, fill_from_portion, &filling));
    push_keys(table, all_keys() + random_below(&random, KEYS), 50);
  }
  compare_contents(table, copier.copy);
  pd_resource_release(copy);
  end_with(table);
}

// ---- Memory and space ----

TEST(a_miss_never_waits_unless_it_may) {
  use_disk(4 * TINY_CACHES);
  pd_embedding *table = new_table_on_disk(basic_config());
  push_range(table, 0, KEYS);
  float values[100 * TEST_DIM];
  uint64_t sequence = pd_embedding_stats_of(table).sequence;
  ck_assert(try_lookup(table, all_keys() + 2000, 100, true, false, values) == pd_would_block());
  ck_assert(try_change(table, &(pd_embedding_call){0}, push_of(all_keys() + 2000, 100)) == pd_would_block());
  ck_assert_uint_eq(pd_embedding_stats_of(table).sequence, sequence);
  ck_assert_uint_eq(pd_disk_counters.misses, 0);

  pull_keys(table, all_keys() + 2000, 100);
  uint64_t misses = pd_disk_counters.misses, hits = pd_disk_counters.hits;
  ck_assert_uint_gt(misses, 0);
  ASSERT_OK(try_change(table, &(pd_embedding_call){0}, push_of(all_keys() + 2000, 100)));
  ck_assert_uint_eq(pd_disk_counters.misses, misses);
  ck_assert_uint_eq(pd_disk_counters.hits, hits + 100);
  end_with(table);
}

TEST(an_idle_cache_makes_way_for_others) {
  use_disk(2 * PD_MIB);
  pd_embedding *tables[16];
  for (size_t i = 0; i < PD_COUNT_OF(tables); i++) {
    tables[i] = new_table_on_disk(basic_config());
    push_range(tables[i], 0, TEST_KEYS / 2);
    if (!i) ck_assert_int_gt(pd_embedding_stats_of(tables[0]).cache_bytes, 1400 * PD_KIB);
  }
  pd_disk_stop();  // It finishes the tending.
  ck_assert_int_lt(pd_embedding_stats_of(tables[0]).cache_bytes, 300 * PD_KIB);
  ck_assert_uint_lt(pd_disk_counters.cache_bytes, 3 * PD_MIB);
  ck_assert_int_lt(pd_embedding_stats_of(tables[0]).bytes, 20 * TEST_KEYS / 2);
  for (size_t i = 1; i < PD_COUNT_OF(tables); i++) pd_resource_release(tables[i]);
  end_with(tables[0]);
}

TEST(the_file_stays_small_and_its_space_is_returned) {
  use_disk(4 * TINY_CACHES);
  pd_embedding *table = new_table_on_disk(basic_config());
  push_range(table, 0, TEST_KEYS);
  uint64_t random = 0;
  for (int step = 0; step < 1500; step++) {
    int64_t keys[MOST_KEYS];
    for (size_t i = 0; i < MOST_KEYS; i++) keys[i] = (int64_t)random_below(&random, TEST_KEYS);
    push_keys(table, keys, MOST_KEYS);
  }
  ck_assert_uint_gt(pd_disk_counters.written_bytes, 5 * TEST_KEYS * SLOT_BYTES);
  ck_assert_uint_le(space_on_disk(), 2 * TEST_KEYS * SLOT_BYTES);
  remove_keys(table, all_keys(), TEST_KEYS);
  pd_disk_stop();
  ck_assert_uint_le(space_on_disk(), 256 * PD_KIB);
  end_with(table);
  ck_assert_int_eq(find_descriptor(), -1);
}

// ---- Failures ----

TEST(without_a_folder_it_is_refused) {
  pd_embedding_config config = basic_config();
  config.on_disk = 1;
  pd_resource *table;
  ASSERT_ERROR(pd_embedding_new(&(pd_resource_key){.name = pd_bytes_of("items")}, &config, NULL, &table),
               PD_FAILED_PRECONDITION, "--state-dir");
}

// Check writes to a file at each assertion, so its file must stay below the limit.
static void limit_file_sizes(rlim_t bytes) {
  struct rlimit limit;
  getrlimit(RLIMIT_FSIZE, &limit);
  limit.rlim_cur = PD_MIN(bytes, limit.rlim_max);
  signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &limit);
}

TEST(a_full_disk_refuses_changes_and_loses_nothing) {
  use_disk(4 * TINY_CACHES);
  pd_embedding *in_memory = new_table(basic_config()), *table = new_table_on_disk(basic_config());
  limit_file_sizes(300000);
  size_t count = 0;
  pd_status *status;
  while (!(status = try_change(table, &(pd_embedding_call){.may_block = true},
                               push_of(all_keys() + count, 100)))) {
    push_keys(in_memory, all_keys() + count, 100);
    count += 100;
  }
  ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "cannot write rows to the disk");
  for (size_t first = 0; first < count + 500; first += 500) {
    float expected[500 * TEST_DIM], actual[500 * TEST_DIM];
    ASSERT_OK(try_lookup(in_memory, all_keys() + first, 500, false, true, expected));
    ASSERT_OK(try_lookup(table, all_keys() + first, 500, true, true, actual));
    ck_assert(!memcmp((char *)expected, (char *)actual, sizeof actual));
  }
  ck_assert_uint_lt(pd_disk_counters.cache_bytes, 8 * TINY_CACHES);
  compare_contents(in_memory, table);
  remove_keys(table, all_keys(), 10);
  remove_keys(in_memory, all_keys(), 10);
  limit_file_sizes(RLIM_INFINITY);
  push_range(table, 0, 2 * count);
  push_range(in_memory, 0, 2 * count);
  compare_contents(in_memory, table);
  pd_resource_release(in_memory);
  end_with(table);
}

// The file is cut short, or has zeros.
LOOP_TEST(a_failed_read_is_an_error_and_changes_nothing, 2) {
  use_disk(4 * TINY_CACHES);
  pd_embedding *table = new_table_on_disk(basic_config());
  push_range(table, 0, KEYS);
  ck_assert_int_eq(ftruncate(find_descriptor(), 0), 0);
  ck_assert_int_eq(ftruncate(find_descriptor(), _i * PD_MIB), 0);
  const char *cause = "cannot read rows from the disk";
  const int64_t *cold = all_keys() + 2000;
  pd_embedding_stats before = pd_embedding_stats_of(table);
  float values[100 * TEST_DIM];
  for (int training = 0; training < 2; training++)
    ASSERT_ERROR(try_lookup(table, cold, 100, training, true, values), PD_INTERNAL, cause);
  ASSERT_ERROR(try_change(table, &(pd_embedding_call){.may_block = true}, push_of(cold, 100)), PD_INTERNAL,
               cause);
  pd_embedding_page page = {.capacity = 100, .keys = (int64_t[100]){0}, .values = values};
  ASSERT_ERROR(pd_embedding_export(table, &page), PD_INTERNAL, cause);
  slow_scan scan = begin_scan(table, (pd_embedding_scan_spec){0});
  ASSERT_ERROR(pd_embedding_scan_next(scan.scan, &(pd_embedding_piece){0}), PD_INTERNAL, cause);
  pd_embedding_scan_end(scan.scan, false);
  free(scan.states);
  ck_assert_uint_eq(pd_embedding_stats_of(table).sequence, before.sequence);
  ck_assert_int_eq(pd_embedding_stats_of(table).rows, before.rows);
  end_with(table);
}

TEST(a_failed_allocation_loses_no_row) {
  use_disk(TINY_CACHES);
  pd_embedding *in_memory = new_table(basic_config()), *table = new_table_on_disk(basic_config());
  push_range(in_memory, 0, KEYS);
  push_range(table, 0, KEYS);
  pd_disk_stop();  // so that no other thread allocates
  for (int64_t successes = 0; successes < 40; successes++) {
    pd_embedding_change push = push_of(all_keys() + successes * 100, 1000);
    pd_fail_allocation_after(successes);
    pd_status *status = try_change(table, &(pd_embedding_call){.may_block = true}, push);
    pd_fail_allocation_after(-1);
    if (status) {
      ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "");
    } else {
      change_table(in_memory, push);
    }
  }
  compare_contents(in_memory, table);
  pd_resource_release(in_memory);
  end_with(table);
}
