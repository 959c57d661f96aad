#include <dirent.h>
#include <snappy-c.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "server/store/checkpoint/checksum.h"
#include "server/store/checkpoint/merge.h"
#include "server/store/checkpoint/reader.h"
#include "server/store/checkpoint/writer.h"
#include "tests/unit/test.h"

TEST(checksums_of_pieces_add_up_to_the_standard_check_value) {
  const char *text = "123456789";
  for (size_t cut = 0; cut <= 9; cut++) {
    uint32_t head = pd_checksum_extend(0, text, cut), tail = pd_checksum_extend(0, text + cut, 9 - cut);
    ck_assert_uint_eq(pd_checksum_extend(head, text + cut, 9 - cut), 0xE3069283);
    ck_assert_uint_eq(pd_checksum_shift(head, 9 - cut) ^ tail, 0xE3069283);
  }
}

// ---- Files ----

static char directory[] = "/tmp/checkpoint-test-XXXXXX";
static pd_cancel cancel;
static pd_pool *pool;

static void enter_directory(void) {
  ck_assert(mkdtemp(directory) && chdir(directory) == 0);
  pd_cancel_init(&cancel);
  ASSERT_OK(pd_pool_new("file", 1, &pool));
}

static int count_files(bool and_remove) {
  int count = 0;
  DIR *listing = opendir(".");
  for (struct dirent *file; (file = readdir(listing));) {
    if (file->d_name[0] == '.') continue;
    count++;
    if (and_remove) unlink(file->d_name);
  }
  closedir(listing);
  return count;
}

static void leave_directory(void) {
  count_files(true);
  ck_assert(chdir("/") == 0 && rmdir(directory) == 0);
  pd_pool_free(pool);
  pd_cancel_destroy(&cancel);
}

// Saves one element of the string vector "t".
static pd_status *save_word(const char *prefix, const char *spec, const char *word) {
  pd_slice slice;
  pd_tensor *value = NULL;
  pd_bundle_writer *writer = NULL;
  pd_status *status = pd_slice_parse(pd_bytes_of(spec), &slice);
  if (!status) status = pd_tensor_new(PD_STRING, PD_DIMS(1), &value);
  if (!status) status = pd_tensor_set_string(value, 0, pd_bytes_of(word));
  if (!status) status = pd_bundle_writer_new(prefix, &cancel, &writer);
  if (!status) status = pd_bundle_add_tensor(writer, pd_bytes_of("t"), &slice, value);
  if (!status) status = pd_bundle_commit(writer);
  pd_bundle_writer_free(writer);
  pd_tensor_release(value);
  return status;
}

// Fails the test if "t" can be read and does not end with the word.
static pd_status *restore_word(const char *prefix, const char *word) {
  pd_bundle_reader reader;
  pd_tensor *value = NULL;
  pd_status *status = pd_bundle_open(&reader, prefix, &cancel, pool);
  if (!status) status = pd_bundle_read(&reader, pd_bytes_of("t"), PD_STRING, NULL, &value);
  ck_assert(status || pd_bytes_is(pd_tensor_string(value, value->count - 1), word));
  pd_tensor_release(value);
  pd_bundle_close(&reader);
  return status;
}

static pd_status *merge_words(void) {
  return pd_bundle_merge(
      &(pd_merge_spec){.prefixes = (char *[]){"a", "b"}, .count = 2, .destination = "c", .cancel = &cancel});
}

static void write_file(const char *path, const char *data, size_t size) {
  FILE *file = fopen(path, "wb");
  ck_assert(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

// Saving, merging and restoring, one after another.
LOOP_TEST(running_out_of_memory_at_any_point_changes_nothing, 3) {
  enter_directory();
  ASSERT_OK(save_word("a", "2 0,1", "first"));
  ASSERT_OK(save_word("b", "2 1,1", "new"));
  ASSERT_OK(save_word("c", "1 -", "old"));
  if (_i == 2) ASSERT_OK(merge_words());
  int files = count_files(false), successes = 0;
  for (;; successes++) {
    pd_fail_allocation_after(successes);
    pd_status *status = _i == 0   ? save_word("c", "1 -", "new")
                        : _i == 1 ? merge_words()
                                  : restore_word("c", "new");
    pd_fail_allocation_after(-1);
    if (!status) break;
    ASSERT_ERROR(status, PD_RESOURCE_EXHAUSTED, "memory");
    ASSERT_OK(restore_word("c", _i == 2 ? "new" : "old"));
    ck_assert_int_eq(count_files(false), files);
  }
  ck_assert_int_gt(successes, 5);
  ASSERT_OK(restore_word("c", "new"));
  leave_directory();
}

// Only the padding in the index's footer is not checked.
LOOP_TEST(no_changed_byte_gives_a_wrong_value, 2) {
  enter_directory();
  ASSERT_OK(save_word("c", "1 -", "word"));
  const char *path = _i ? "c.index" : "c.data-00000-of-00001";
  char *bytes;
  size_t size, unnoticed = 0;
  ASSERT_OK(pd_read_file(path, PD_KIB, &bytes, &size));
  for (size_t i = 0; i < size; i++) {
    bytes[i] ^= 4;
    write_file(path, bytes, size);
    bytes[i] ^= 4;
    pd_status *status = restore_word("c", "word");
    unnoticed += !status;
    if (status) ASSERT_ERROR(status, PD_DATA_LOSS, path);
  }
  ck_assert_uint_eq(unnoticed, _i ? 36 : 0);
  pd_free(bytes);
  leave_directory();
}

TEST(a_header_that_rules_this_reader_out_is_refused) {
  static const struct {
    const char *header, *fragment;
    pd_code code;
  } cases[] = {
      {"\x08\x01\x1a\x04\x08\x07\x10\x01", "Key t not found", PD_NOT_FOUND},  // later, but readable
      {"\x08\x01\x1a\x04\x08\x02\x10\x02", "version 2", PD_INVALID_ARGUMENT},
      {"\x08\x01\x1a\x06\x08\x03\x1a\x02\x02\x01", "version 3", PD_INVALID_ARGUMENT},
      {"\x08\x01\x10\x01", "big-endian", PD_UNIMPLEMENTED},
      {"\x08", "c.index", PD_DATA_LOSS},
  };
  enter_directory();
  for (size_t i = 0; i < PD_COUNT_OF(cases); i++) {
    pd_writer file = {0};
    ASSERT_OK(
        pd_sorted_table_build(&(pd_sorted_record){pd_bytes_of(""), pd_bytes_of(cases[i].header)}, 1, &file));
    write_file("c.index", file.bytes, file.size);
    pd_writer_clear(&file);
    ASSERT_ERROR(restore_word("c", ""), cases[i].code, cases[i].fragment);
  }
  leave_directory();
}

// Parses a table that begins with this block, under a right checksum. Both of the footer's handles name it.
static pd_status *parse_block(pd_bytes stored, uint8_t compression) {
  pd_writer empty = {0}, file = {0};
  ASSERT_OK(pd_sorted_table_build(NULL, 0, &empty));
  pd_write_raw(&file, stored);
  pd_write_varint(&file, compression);
  uint32_t checksum = pd_checksum_mask(pd_checksum_extend(0, file.bytes, file.size));
  pd_write_raw(&file, (pd_bytes){(const char *)&checksum, sizeof checksum});
  size_t footer = file.size;
  for (int i = 0; i < 4; i++) pd_write_varint(&file, i % 2 ? stored.size : 0);
  while (file.size < footer + 40) pd_write_varint(&file, 0);
  pd_write_raw(&file, (pd_bytes){empty.bytes + empty.size - 8, 8});  // the magic number
  pd_sorted_table table = {0};
  pd_status *status = pd_sorted_table_parse((pd_bytes){file.bytes, file.size}, &table);
  pd_sorted_table_clear(&table);
  pd_writer_clear(&file);
  pd_writer_clear(&empty);
  return status;
}

#define STORED(literal) ((pd_bytes){literal, sizeof(literal) - 1})

TEST(a_damaged_compressed_block_is_data_loss) {
  ASSERT_OK(parse_block(STORED("\x04\x0c\0\0\0\0"), 1));
  ASSERT_ERROR(parse_block(STORED("\x04\x0c\0\0\0\0"), 2), PD_DATA_LOSS, "unknown compression 2");
  ASSERT_ERROR(parse_block(STORED("\x02\x04\0\0"), 1), PD_DATA_LOSS, "malformed");
  pd_set_memory_budget(pd_live_bytes() + PD_MIB);
  // Empty; cut short; a copy from before the start; a size of 4 GiB.
  const pd_bytes damaged[] = {STORED(""), STORED("\x04\x0c\0\0"), STORED("\x04\x01\x09"),
                              STORED("\xff\xff\xff\xff\x0f\x0c\0\0\0\0")};
  for (size_t i = 0; i < PD_COUNT_OF(damaged); i++)
    ASSERT_ERROR(parse_block(damaged[i], 1), PD_DATA_LOSS, "not valid Snappy");
}

TEST(a_block_that_expands_past_the_budget_is_refused) {
  static char zeros[4 * PD_MIB], stored[5 * PD_MIB];
  size_t size = sizeof stored;
  ck_assert(snappy_compress(zeros, sizeof zeros, stored, &size) == SNAPPY_OK);
  pd_set_memory_budget(pd_live_bytes() + 2 * PD_MIB);
  ASSERT_ERROR(parse_block((pd_bytes){stored, size}, 1), PD_RESOURCE_EXHAUSTED, "expands to 4194304 bytes");
}

TEST(a_cancelled_restore_or_merge_stops) {
  enter_directory();
  ASSERT_OK(save_word("a", "1 -", "word"));
  pd_cancel_fire(&cancel, pd_error(PD_CANCELLED, "enough"));
  ASSERT_ERROR(restore_word("a", "word"), PD_CANCELLED, "enough");
  ASSERT_ERROR(merge_words(), PD_CANCELLED, "enough");
  leave_directory();
}

// ---- Scans ----

// Sets the variable, a vector of one number, by assignment ('a') or by a dense ('d') or sparse ('s') update.
static void write_variable(pd_variable *variable, char how, int32_t number) {
  pd_update update = {.count = 1, .variables = {variable}};
  ASSERT_OK(pd_update_lock(&update, true));
  if (how == 'a') {
    pd_tensor *value;
    ASSERT_OK(pd_tensor_new(PD_INT32, PD_DIMS(1), &value));
    pd_update_replace(&update, value);
    pd_tensor_release(value);
  } else {
    ASSERT_OK(pd_update_open(&update, how == 's' ? &(pd_rows){&(int64_t){0}, 1} : NULL, true));
  }
  *(int32_t *)variable->value->data = number;
  pd_update_unlock(&update);
}

// The scan begins at the bar, and sees the write at index `seen`.
static const struct {
  const char *writes;
  int seen;
} scan_cases[] = {{"a|a", 0}, {"a|d", 0}, {"a|s", 2}, {"as|d", 3}, {"as|a", 1}, {"a|sas", 2}, {"a|dsd", 0}};

LOOP_TEST(a_scan_sees_only_updates_in_place, PD_COUNT_OF(scan_cases)) {
  pd_variable *variable;
  pd_resource_key key = {.container = pd_bytes_of("c"), .name = pd_bytes_of("v")};
  ASSERT_OK(pd_variable_new(&pd_resource_variable_kind, &key, PD_INT32, PD_ANY_SHAPE, &variable));
  pd_variable_scan scan = {0};
  const char *writes = scan_cases[_i].writes;
  for (int i = 0; writes[i]; i++) {
    if (writes[i] == '|') {
      ASSERT_OK(pd_variable_scan_begin(&scan, &variable->live_ref));
    } else {
      write_variable(variable, writes[i], i);
    }
  }
  ck_assert_int_eq(pd_tensor_int(pd_variable_scan_lock(&scan), 0), scan_cases[_i].seen);
  pd_variable_scan_unlock(&scan);
  pd_variable_scan_end(&scan);
  pd_resource_release(variable);
}
