#include "server/store/checkpoint/sorted_table.h"

#include <snappy-c.h>

#include "common/base/alloc.h"
#include "server/store/checkpoint/checksum.h"

#define MAGIC 0xDB4775248B80FB57U
#define BLOCK_SIZE (256 * PD_KIB)
enum {
  HANDLES_SIZE = 40,  // of the footer: two blocks' offsets and sizes, padded
  FOOTER_SIZE = HANDLES_SIZE + 8,
  TRAILER_SIZE = 5,       // after each block: its compression, and a checksum
  RESTART_INTERVAL = 16,  // one key in this many is whole; the others share a prefix with the key before
  MAX_KEY_GROWTH = 4 * RESTART_INTERVAL,  // keys, in full, may take this many times their block's size
};
enum { PLAIN = 0, SNAPPY = 1 };  // the byte that names a block's compression

static size_t shared_length(pd_bytes a, pd_bytes b) {
  size_t length = 0;
  while (length < a.size && length < b.size && a.data[length] == b.data[length]) length++;
  return length;
}

int pd_sorted_key_compare(pd_bytes a, pd_bytes b) {
  int order = a.size && b.size ? memcmp(a.data, b.data, PD_MIN(a.size, b.size)) : 0;
  return order ? order : (a.size > b.size) - (a.size < b.size);
}

// ---- Building ----

typedef struct block_builder {
  pd_writer records, restarts;
  size_t count;
  pd_bytes last_key;
} block_builder;

static void write_fixed32(pd_writer *writer, size_t value) {
  uint32_t fixed = (uint32_t)value;
  pd_write_raw(writer, (pd_bytes){(const char *)&fixed, sizeof fixed});
}

static void add_record(block_builder *block, pd_sorted_record record) {
  size_t shared = 0;
  if (block->count % RESTART_INTERVAL == 0) {
    write_fixed32(&block->restarts, block->records.size);
  } else {
    shared = shared_length(block->last_key, record.key);
  }
  pd_write_varint(&block->records, shared);
  pd_write_varint(&block->records, record.key.size - shared);
  pd_write_varint(&block->records, record.value.size);
  pd_write_raw(&block->records, (pd_bytes){record.key.data + shared, record.key.size - shared});
  pd_write_raw(&block->records, record.value);
  block->last_key = record.key;
  block->count++;
}

// Moves the block to the file, and appends its place there to `handle`.
static void finish_block(block_builder *block, pd_writer *file, pd_writer *handle) {
  size_t start = file->size;
  if (!block->count) write_fixed32(&block->restarts, 0);
  pd_write_raw(file, (pd_bytes){block->records.bytes, block->records.size});
  pd_write_raw(file, (pd_bytes){block->restarts.bytes, block->restarts.size});
  write_fixed32(file, block->restarts.size / sizeof(uint32_t));
  pd_write_varint(handle, start);
  pd_write_varint(handle, file->size - start);
  pd_write_varint(file, PLAIN);
  file->failed |= block->records.failed || block->restarts.failed || handle->failed;
  if (!file->failed)
    write_fixed32(file, pd_checksum_mask(pd_checksum_extend(0, file->bytes + start, file->size - start)));
  pd_writer_clear(&block->records);
  pd_writer_clear(&block->restarts);
  block->count = 0;
}

pd_status *pd_sorted_table_build(const pd_sorted_record *records, size_t count, pd_writer *file) {
  block_builder data = {0}, directory = {0};
  pd_writer handles = {0};
  for (size_t i = 0; i < count; i++) {
    add_record(&data, records[i]);
    if (data.records.size < BLOCK_SIZE && i + 1 < count) continue;
    finish_block(&data, file, &handles);
    add_record(&directory, (pd_sorted_record){records[i].key, {handles.bytes, handles.size}});
    pd_writer_clear(&handles);
  }
  finish_block(&data, file, &handles);  // the format's block of filters, empty
  finish_block(&directory, file, &handles);
  char footer[FOOTER_SIZE] = {0};
  pd_copy(footer, handles.bytes, handles.size);
  memcpy(footer + HANDLES_SIZE, &(uint64_t){MAGIC}, sizeof(uint64_t));
  pd_write_raw(file, (pd_bytes){footer, sizeof footer});
  pd_writer_clear(&handles);
  return pd_writer_check(file);
}

// ---- Parsing ----

#define DATA_LOSS_ERROR(...) pd_error(PD_DATA_LOSS, __VA_ARGS__)

static uint32_t fixed32_at(const char *at) {
  uint32_t value;
  memcpy(&value, at, sizeof value);
  return value;
}

// Replaces a compressed block with its content, which the table then owns.
static pd_status *decompress_block(pd_sorted_table *table, size_t offset, pd_bytes *block) {
  size_t size;
  // Validating comes first, so that a size which the data does not bear out is never allocated.
  if (snappy_validate_compressed_buffer(block->data, block->size) != SNAPPY_OK ||
      snappy_uncompressed_length(block->data, block->size, &size) != SNAPPY_OK) {
    return DATA_LOSS_ERROR("the block at byte %zu is not valid Snappy data", offset);
  }
  char *content = pd_arena_alloc(&table->arena, size + 1, 1);
  if (!content)
    return pd_status_prefix(pd_out_of_memory(), "the block at byte %zu expands to %zu bytes", offset, size);
  if (snappy_uncompress(block->data, block->size, content, &size) != SNAPPY_OK)
    return DATA_LOSS_ERROR("the block at byte %zu is not valid Snappy data", offset);
  *block = (pd_bytes){content, size};
  return NULL;
}

typedef struct opened_block {
  size_t begin, end;  // of its stored form, in the file
  pd_bytes records;
} opened_block;

// Reads a handle, and checks and decompresses the block that it points to.
static pd_status *open_block(pd_sorted_table *table, pd_bytes file, pd_reader *handle,
                             opened_block *out_block) {
  uint64_t offset, size;
  if (!pd_read_varint(handle, &offset) || !pd_read_varint(handle, &size) || offset > file.size ||
      size > file.size - offset || file.size - offset - size < TRAILER_SIZE) {
    return DATA_LOSS_ERROR("a block lies outside the file");
  }
  pd_bytes block = {file.data + offset, size};
  // After the block come a byte that names its compression, and a checksum that covers that byte too.
  if (!pd_checksum_matches(pd_checksum_extend(0, block.data, size + 1), fixed32_at(block.data + size + 1)))
    return DATA_LOSS_ERROR("the block at byte %zu does not match its checksum", (size_t)offset);
  uint8_t compression = (uint8_t)block.data[size];
  if (compression == SNAPPY) {
    PD_TRY(decompress_block(table, offset, &block));
  } else if (compression != PLAIN) {
    return DATA_LOSS_ERROR("the block at byte %zu has the unknown compression %d", (size_t)offset,
                           compression);
  }
  // A block ends with the offsets of its whole keys, and then their count.
  if (block.size < sizeof(uint32_t))
    return DATA_LOSS_ERROR("the block at byte %zu is malformed", (size_t)offset);
  uint64_t restart_count = fixed32_at(block.data + block.size - sizeof(uint32_t));
  uint64_t restart_bytes = (restart_count + 1) * sizeof(uint32_t);
  if (restart_bytes > block.size)
    return DATA_LOSS_ERROR("the block at byte %zu is malformed", (size_t)offset);
  *out_block = (opened_block){offset, offset + size, {block.data, block.size - restart_bytes}};
  return NULL;
}

// Takes the first record from a block. Its key lacks the prefix that it shares with the key before.
static pd_status *take_record(pd_bytes *block, uint64_t *out_shared, pd_sorted_record *out_record) {
  pd_reader reader = pd_reader_of(*block);
  uint64_t key_size, value_size;
  if (!pd_read_varint(&reader, out_shared) || !pd_read_varint(&reader, &key_size) ||
      !pd_read_varint(&reader, &value_size) || key_size > reader.left ||
      value_size > reader.left - key_size) {
    return DATA_LOSS_ERROR("a record reaches past its block");
  }
  const char *key = block->data + block->size - reader.left;
  *out_record = (pd_sorted_record){{key, key_size}, {key + key_size, value_size}};
  *block = (pd_bytes){key + key_size + value_size, reader.left - key_size - value_size};
  return NULL;
}

static pd_status *add_records(pd_sorted_table *table, pd_bytes block) {
  size_t key_budget = block.size * MAX_KEY_GROWTH;
  for (pd_bytes previous = {0}; block.size;) {
    uint64_t shared;
    pd_sorted_record record;
    PD_TRY(take_record(&block, &shared, &record));
    size_t size = shared + record.key.size;
    if (shared > previous.size || size > key_budget) return DATA_LOSS_ERROR("a key is malformed");
    key_budget -= size;
    char *key = pd_arena_alloc(&table->arena, size + 1, 1);
    if (!key || !pd_reserve(&table->records, &table->capacity, table->count + 1, sizeof record))
      return pd_out_of_memory();
    pd_copy(key, previous.data, shared);
    pd_copy(key + shared, record.key.data, record.key.size);
    record.key = (pd_bytes){key, size};
    previous = record.key;
    if (table->count && pd_sorted_key_compare(table->records[table->count - 1].key, record.key) >= 0)
      return DATA_LOSS_ERROR("its keys are out of order");
    table->records[table->count++] = record;
  }
  return NULL;
}

pd_status *pd_sorted_table_parse(pd_bytes file, pd_sorted_table *table) {
  if (file.size < FOOTER_SIZE ||
      memcmp(file.data + file.size - sizeof(uint64_t), &(uint64_t){MAGIC}, sizeof(uint64_t)) != 0) {
    return DATA_LOSS_ERROR("it is cut short, or is not an index");
  }
  pd_reader handles = pd_reader_of((pd_bytes){file.data + file.size - FOOTER_SIZE, HANDLES_SIZE});
  opened_block filters, directory;
  PD_TRY(open_block(table, file, &handles, &filters));
  PD_TRY(open_block(table, file, &handles, &directory));
  // Blocks must follow one another, so that no byte is summed twice.
  for (size_t read_up_to = 0; directory.records.size;) {
    uint64_t shared;
    pd_sorted_record record;
    opened_block block;
    PD_TRY(take_record(&directory.records, &shared, &record));
    pd_reader handle = pd_reader_of(record.value);
    PD_TRY(open_block(table, file, &handle, &block));
    if (block.begin < read_up_to || !block.records.size)
      return DATA_LOSS_ERROR("its blocks are empty or out of order");
    read_up_to = block.end;
    PD_TRY(add_records(table, block.records));
  }
  return NULL;
}

void pd_sorted_table_clear(pd_sorted_table *table) {
  pd_free(table->records);
  pd_arena_clear(&table->arena);
  *table = (pd_sorted_table){0};
}

const pd_sorted_record *pd_sorted_table_find(const pd_sorted_table *table, pd_bytes key) {
  for (size_t low = 0, high = table->count; low < high;) {
    size_t middle = low + (high - low) / 2;
    int order = pd_sorted_key_compare(table->records[middle].key, key);
    if (!order) return &table->records[middle];
    if (order < 0) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return NULL;
}
