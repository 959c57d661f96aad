#include <ftw.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/embedding/keys.h"
#include "server/base/tf_hash.h"
#include "server/durable/graph_source.h"
#include "server/durable/load.h"
#include "server/durable/snapshots.h"
#include "server/runtime/exec/rendezvous.h"
#include "server/store/checkpoint/checksum.h"
#include "server/store/embedding/change.h"
#include "server/store/lookup/lookup.h"
#include "tests/unit/test.h"

// In memory, so that hundreds of snapshots wait for no disk.
static char directory[] = "/dev/shm/snapshot-test-XXXXXX";
static pd_state_owner owner = {.job = "ps", .device_count = 1};
static pd_state_dir dir;
static pd_cancel cancel;
static pd_embedding *embedding;  // borrowed from the store that set_up filled

enum { RESOURCE_COUNT = 6, KEY_COUNT = 40, CHANGED_KEY = 3 };  // That key is in shard 0 of 2.

static pd_resource_key key_of(const pd_resource_kind *kind, const char *name) {
  return (pd_resource_key){kind->code, 0, pd_bytes_of("ps"), pd_bytes_of(name)};
}

static void add(pd_resource *resource) {
  pd_resource_release(pd_store_add(owner.store, resource));
}

static void add_variable(const char *name, pd_tensor *value) {
  pd_resource_key key = key_of(&pd_resource_variable_kind, name);
  pd_update update = {.count = 1};
  ASSERT_OK(
      pd_variable_new(&pd_resource_variable_kind, &key, value->dtype, PD_ANY_SHAPE, &update.variables[0]));
  ASSERT_OK(pd_update_lock(&update, true));
  pd_update_replace(&update, value);
  pd_update_unlock(&update);
  add(&update.variables[0]->resource);
}

static void add_lookup_tables(pd_tensor *numbers) {
  pd_tensor *reserved[2];
  for (int i = 0; i < 2; i++)
    ASSERT_OK(pd_tensor_new_from(PD_INT64, PD_SCALAR, &(int64_t){-1 - i}, &reserved[i]));
  for (int is_dense = 0; is_dense < 2; is_dense++) {
    pd_resource_key key = key_of(&pd_lookup_kind, is_dense ? "dense" : "packed");
    pd_lookup_spec spec = {.style = is_dense ? PD_LOOKUP_DENSE : PD_LOOKUP_MUTABLE,
                           .key_dtype = PD_INT64,
                           .value_dtype = PD_INT64};
    pd_dense_options options = {reserved[0], reserved[1], 4, 0.8F, pd_tf_hash};
    pd_resource *table;
    ASSERT_OK(is_dense ? pd_dense_table_new(&key, &spec, &options, &table)
                       : pd_packed_table_new(&key, &spec, &table));
    ASSERT_OK(((pd_lookup *)table)->methods->insert((pd_lookup *)table, numbers, numbers, true));
    add(table);
  }
  for (int i = 0; i < 2; i++) pd_tensor_release(reserved[i]);
}

static void apply_numbered(pd_embedding *table, uint64_t number, int64_t key, float value) {
  pd_table_entry entry = {.sender = number ? 1 : 0, .number = number};
  pd_embedding_change change = {
      .kind = PD_CHANGE_IMPORT, .batch = {.keys = &key, .count = 1}, .values = &value};
  ASSERT_OK(pd_embedding_apply(table, &(pd_embedding_call){.entry = &entry, .may_block = true}, &change));
}

static void set_row(int64_t key, float value) {
  apply_numbered(embedding, 0, key, value);
}

// A store with a resource of each kind, and an empty state directory.
static void set_up(void) {
  ck_assert(mkdtemp(directory) && chdir(directory) == 0 && freopen("log", "w", stderr));
  pd_cancel_init(&cancel);
  ASSERT_OK(pd_pool_new("file", 1, &owner.file_pool));
  ASSERT_OK(pd_store_new(&owner.store));
  ASSERT_OK(pd_state_dir_open("state", PD_STATE_DIR_OWN, &dir));
  pd_tensor *numbers, *text;
  ASSERT_OK(pd_tensor_new_from(PD_INT64, PD_DIMS(3), (int64_t[]){1, 2, 3}, &numbers));
  ASSERT_OK(pd_tensor_new(PD_STRING, PD_SCALAR, &text));
  ASSERT_OK(pd_tensor_set_string(text, 0, pd_bytes_of("text")));
  add_variable("numbers", numbers);
  add_variable("text", text);
  add_lookup_tables(numbers);
  pd_resource *resource;
  ASSERT_OK(pd_graph_source_new(pd_bytes_of("handle"), text, &resource));
  add(resource);
  pd_resource_key key = key_of(&pd_embedding_kind, "e");
  ASSERT_OK(pd_embedding_new(&key, &(pd_embedding_config){.dim = 1, .shard_count = 1, .admit_after = 1}, NULL,
                             &resource));
  add(resource);
  embedding = (pd_embedding *)resource;
  for (int i = 0; i < KEY_COUNT; i++) apply_numbered(embedding, (uint64_t)i + 1, i, 0);
  pd_tensor_release(numbers);
  pd_tensor_release(text);
}

static int remove_path(const char *path, PD_UNUSED const struct stat *facts, PD_UNUSED int type,
                       PD_UNUSED struct FTW *at) {
  return remove(path);
}

static void tear_down(void) {
  pd_state_dir_close(&dir);
  pd_store_free(owner.store);
  pd_pool_free(owner.file_pool);
  ck_assert_int_eq(nftw(directory, remove_path, 8, FTW_DEPTH | FTW_PHYS), 0);
}

// Two snapshots, the second with only the change that sets CHANGED_KEY's row to 7.
static void save_twice(void) {
  pd_saved first, second;
  ASSERT_OK(pd_snapshot_save(&owner, &dir, NULL, &cancel, &first));
  set_row(CHANGED_KEY, 7);
  ASSERT_OK(pd_snapshot_save(&owner, &dir, first.manifest, &cancel, &second));
  ck_assert_uint_eq(pd_manifest_base(second.manifest), 1);
  pd_saved_clear(&first);
  pd_saved_clear(&second);
}

static pd_embedding *find_embedding(pd_store *store) {
  pd_resource_key key = key_of(&pd_embedding_kind, "e");
  return (pd_embedding *)pd_store_find(store, &key);
}

static void check_store(pd_store *store, int shard_count) {
  pd_resource_list list;
  ASSERT_OK(pd_store_list(store, &list));
  ck_assert_uint_eq(list.count, RESOURCE_COUNT);
  pd_resource_list_clear(&list);
  int64_t rows = 0;
  for (int key = 0; key < KEY_COUNT; key++) rows += pd_key_shard(key, (uint32_t)shard_count) == 0;
  pd_embedding *table = find_embedding(store);
  float value = 0;
  pd_embedding_batch batch = {.keys = &(int64_t){CHANGED_KEY}, .count = 1};
  ASSERT_OK(pd_embedding_check_batch(table, &batch));
  ASSERT_OK(pd_embedding_lookup(table, &(pd_embedding_call){.may_block = true}, &batch, false, &value));
  ck_assert(value == 7 && pd_embedding_stats_of(table).rows == rows);
  pd_resource_release(table);
}

// Into a new store, from the directory or else as shard 0 of `shard_count` from `sources`, with the
// allocation after `successes` failing.
static pd_status *load(const char *sources, int shard_count, int64_t successes, bool *out_failed) {
  pd_state_owner fresh = owner;
  ASSERT_OK(pd_store_new(&fresh.store));
  pd_saved saved = {0};
  pd_fail_allocation_after(successes);
  pd_status *status =
      sources ? pd_restore(&fresh, &(pd_restore_spec){.sources = sources, .shard_count = shard_count})
              : pd_recover(&fresh, &dir, NULL, &saved, &(pd_recovered_wal){0});
  *out_failed = pd_fail_allocation_after(-1);
  if (!status && successes >= 0) check_store(fresh.store, shard_count);
  pd_saved_clear(&saved);
  pd_store_free(fresh.store);
  return status;
}

TEST(a_save_that_runs_out_of_memory_leaves_no_trace_and_loses_no_change) {
  set_up();
  int64_t successes = 0;
  for (bool failed = true; failed; successes++) {
    pd_saved first, second;
    set_row(CHANGED_KEY, 0);
    ASSERT_OK(pd_snapshot_save(&owner, &dir, NULL, &cancel, &first));
    pd_state_dir_prune(&dir, 1, first.manifest->number);
    set_row(CHANGED_KEY, 7);
    pd_fail_allocation_after(successes);
    pd_status *status = pd_snapshot_save(&owner, &dir, first.manifest, &cancel, &second);
    failed = pd_fail_allocation_after(-1);
    if (status) {
      ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "");
      ck_assert(dir.count == 1 && access(PD_PARTIAL_FOLDER(&dir, dir.next_number), F_OK) != 0);
      ASSERT_OK(pd_snapshot_save(&owner, &dir, first.manifest, &cancel, &second));
    }
    ck_assert_uint_eq(pd_manifest_base(second.manifest), first.manifest->number);
    ASSERT_OK(load(NULL, 1, INT64_MAX, &(bool){false}));
    pd_saved_clear(&first);
    pd_saved_clear(&second);
  }
  ck_assert_int_gt(successes, 50);
  tear_down();
}

LOOP_TEST(a_load_that_runs_out_of_memory_does_not_fall_back, 3) {
  set_up();
  save_twice();
  bool failed = true;
  for (int64_t successes = 0; failed; successes++) {
    pd_status *status = load(_i ? "state/snapshot-00000002" : NULL, PD_MAX(_i, 1), successes, &failed);
    ASSERT_ERROR(status, failed && status ? PD_RESOURCE_EXHAUSTED : PD_OK, "");
    ck_assert_uint_eq(dir.count, 2);
  }
  tear_down();
}

static pd_embedding_header header_of(pd_embedding *table) {
  pd_embedding_scan_info info;
  pd_embedding_scan *scan;
  ASSERT_OK(pd_embedding_scan_begin(table, &(pd_embedding_scan_spec){0}, &info, &scan));
  pd_embedding_scan_end(scan, false);
  return info.header;
}

static bool are_same_sets(const pd_number_set *a, const pd_number_set *b) {
  return a->count == b->count &&
         (!a->count || memcmp(a->ranges, b->ranges, a->count * sizeof *a->ranges) == 0);
}

TEST(every_field_of_a_header_comes_back) {
  set_up();
  pd_embedding_header header = {
      .identity = {.id = UINT64_MAX, .lease_ms = 2},
      .config = {.dim = 1, .shard_count = 1, .admit_after = 1, .weight_decay = 0.1F},
      .clocks = {.pushes = 9, .step = 4, .step_base = -5, .swapped_at = 3},
      .salt = 7,
      .sequence = 8,
      .evictions = 9,
      .history = {.witnessed = {10, 11}, .forgotten_count = 1},
      .ledger = {.horizon = 2}};
  for (uint64_t i = 1; i < 20; i++) {
    header.history.owns_branch = i % 3;
    pd_change_id change = {.sender = 1 + i % 3, .number = i, .floor = i / 2};
    pd_ledger_record(&header.ledger, &change, pd_history_advance(&header.history).count);
    if (i % 5 == 0) pd_ledger_mark_incomplete(&header.ledger, &change);
  }
  pd_resource_key key = key_of(&pd_embedding_kind, "e");
  pd_resource *table;
  ASSERT_OK(pd_embedding_begin_restoring(&key, &header, &table));
  pd_embedding_end_restoring((pd_embedding *)table, false);
  pd_embedding_header before = header_of((pd_embedding *)table);
  pd_store_remove(owner.store, &key);
  add(table);

  pd_saved saved;
  ASSERT_OK(pd_snapshot_save(&owner, &dir, NULL, &cancel, &saved));
  pd_saved_clear(&saved);
  pd_store_free(owner.store);
  ASSERT_OK(pd_store_new(&owner.store));
  ASSERT_OK(pd_recover(&owner, &dir, NULL, &saved, &(pd_recovered_wal){0}));
  pd_saved_clear(&saved);
  pd_embedding *loaded = find_embedding(owner.store);
  pd_embedding_header after = header_of(loaded);
  pd_resource_release(loaded);

  ck_assert(after.identity.id == UINT64_MAX && after.identity.lease_ms == 2);
  ASSERT_OK(pd_embedding_config_compare(&after.config, &before.config));
  ck_assert_mem_eq(&after.clocks, (&(pd_embedding_clocks){9, 4, -5, 3}), sizeof after.clocks);
  ck_assert(after.salt == 7 && after.sequence == 8 && after.evictions == 9 && after.ledger.horizon == 2);
  ck_assert(after.history.position.branch == before.history.position.branch &&
            after.history.position.count == 19);
  ck_assert(after.history.witnessed.branch == 10 && after.history.witnessed.count == 11);
  ck_assert(after.history.past_count == 6 && after.history.forgotten_count == 1);
  ck_assert_mem_eq(after.history.past, before.history.past, 6 * sizeof(pd_table_position));
  ck_assert_uint_eq(after.ledger.accounts.count, 3);
  for (const pd_ledger_account *a = after.ledger.oldest, *b = before.ledger.oldest; a;
       a = a->newer, b = b->newer) {
    ck_assert(a->sender == b->sender && a->floor == b->floor);
    ck_assert(a->latest_count == b->latest_count && a->horizon == b->horizon);
    ck_assert(are_same_sets(&a->applied, &b->applied) && are_same_sets(&a->incomplete, &b->incomplete));
  }
  pd_embedding_header_clear(&before);
  pd_embedding_header_clear(&after);
  tear_down();
}

enum { CHECKSUM_OFFSET = 8, BODY_OFFSET = 12 };
#define MANIFEST "state/snapshot-00000002/manifest"

// With a checksum that fits.
static void write_manifest(char *bytes, size_t size) {
  uint32_t checksum = pd_checksum_mask(pd_checksum_extend(0, bytes + BODY_OFFSET, size - BODY_OFFSET));
  memcpy(bytes + CHECKSUM_OFFSET, &checksum, sizeof checksum);
  FILE *file = fopen(MANIFEST, "wb");
  ck_assert(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

TEST(a_later_version_is_refused_and_not_taken_for_damage) {
  set_up();
  save_twice();
  char *bytes;
  size_t size;
  ASSERT_OK(pd_read_file(MANIFEST, PD_MIB, &bytes, &size));
  bytes[BODY_OFFSET + 1]++;
  write_manifest(bytes, size);
  ASSERT_ERROR(load(NULL, 1, -1, &(bool){false}), PD_UNIMPLEMENTED, "version 3 of the snapshot format");
  ck_assert_uint_eq(dir.count, 2);
  pd_free(bytes);
  tear_down();
}

TEST(no_change_to_a_manifest_crashes_the_loader) {
  set_up();
  save_twice();
  char *bytes;
  size_t size, refusals = 0;
  ASSERT_OK(pd_read_file(MANIFEST, PD_MIB, &bytes, &size));
  for (size_t bit = (size_t)8 * BODY_OFFSET; bit < 8 * size; bit++) {
    ((uint8_t *)bytes)[bit / 8] ^= 1U << bit % 8;
    write_manifest(bytes, size);
    pd_status *status = load("state/snapshot-00000002", 1 + (int)(bit % 2), -1, &(bool){false});
    refusals += status != NULL;
    pd_status_release(status);
    ((uint8_t *)bytes)[bit / 8] ^= 1U << bit % 8;
  }
  ck_assert_uint_gt(refusals, size);
  pd_free(bytes);
  tear_down();
}

typedef struct waiter {
  pd_snapshot_request request;
  sem_t *answers;
  pd_code code;
} waiter;

static void note_answer(pd_snapshot_request *request, pd_status *status,
                        PD_UNUSED const pd_snapshot_report *report) {
  waiter *asker = PD_CONTAINER_OF(request, waiter, request);
  asker->code = pd_status_code(status);
  sem_post(asker->answers);
}

TEST(requests_share_a_snapshot_and_fail_once_it_stops) {
  set_up();
  pd_state_dir_close(&dir);
  pd_snapshots *snapshots;
  ASSERT_OK(pd_snapshots_open(
      &(pd_snapshot_options){.owner = owner, .state_dir = "state", .keep = 9, .stopping = &cancel},
      &snapshots));
  sem_t answers;
  sem_init(&answers, 0, 0);
  waiter waiters[4];
  for (int i = 0; i < 4; i++) waiters[i] = (waiter){{.done = note_answer}, &answers, PD_UNKNOWN};
  for (int i = 0; i < 3; i++) ASSERT_OK(pd_snapshots_request(snapshots, &waiters[i].request));
  ck_assert(pd_snapshots_withdraw(snapshots, &waiters[1].request));
  ASSERT_OK(pd_snapshots_start(snapshots));
  for (int i = 0; i < 2; i++) sem_wait(&answers);
  ck_assert(!pd_snapshots_withdraw(snapshots, &waiters[0].request));
  pd_cancel_fire(&cancel, pd_error(PD_UNAVAILABLE, "stopping"));
  ASSERT_OK(pd_snapshots_request(snapshots, &waiters[3].request));
  set_row(CHANGED_KEY, 7);
  ASSERT_OK(pd_snapshots_finish(snapshots));
  pd_snapshots_free(snapshots);
  ck_assert(waiters[0].code == PD_OK && waiters[1].code == PD_UNKNOWN && waiters[2].code == PD_OK &&
            waiters[3].code == PD_UNAVAILABLE);
  ASSERT_OK(pd_state_dir_open("state", PD_STATE_DIR_OWN, &dir));
  ck_assert_uint_eq(dir.count, 2);
  ASSERT_OK(load(NULL, 1, INT64_MAX, &(bool){false}));
  tear_down();
}
