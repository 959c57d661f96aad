// Feature crosses: for each row of a batch, every choice of one value from each column, joined or hashed.
#include "server/kernels/sparse/sparse.h"
#include "server/kernels/text/hashes.h"
#include "server/kernels/text/texts.h"

typedef struct column {
  const pd_tensor *values;
  const int64_t *indices;  // NULL for a dense column
  int64_t begin, end;      // its values in the current row
  int64_t chosen;
} column;

typedef struct crossing {
  column *columns;
  uint32_t count;
  int64_t rows;
  pd_bytes separator;
  uint64_t buckets;  // 0: as many as there are positive numbers
  uint64_t first_hash;
  bool is_salted, is_strong;  // the ways of SparseCrossHashed
  uint64_t salt[2];
} crossing;

// Lays out the sparse columns and then the dense ones, and gives the number of the input after them.
static pd_status *read_columns(pd_context *context, pd_arena *scratch, crossing *own,
                               uint32_t *out_next_input) {
  const pd_attrs *attrs = pd_attrs_of(context);
  uint32_t sparse_count = (uint32_t)pd_attr_int(attrs, "N");
  size_t value_count = pd_attr_find(attrs, "sparse_types")->count;
  PD_REQUIRE(value_count == sparse_count, "there are %" PRIu32 " tensors of indices, but %zu of values",
             sparse_count, value_count);
  own->count = sparse_count + (uint32_t)pd_attr_find(attrs, "dense_types")->count;
  own->columns = pd_arena_alloc(scratch, own->count, sizeof *own->columns);
  if (!own->columns) return pd_out_of_memory();
  for (uint32_t i = 0; i < own->count; i++) {
    pd_sparse input = {0};
    if (i < sparse_count) {
      PD_TRY(pd_input_sparse(context, i, sparse_count, &input));
    } else {
      input.values = context->inputs[2 * sparse_count + i];
      input.dims = pd_tensor_dims(input.values);
    }
    PD_REQUIRE(input.dims.rank == 2, "column %" PRIu32 " must be a matrix, but has shape %s", i,
               PD_DIMS_TEXT(input.dims));
    PD_REQUIRE(!i || input.dims.sizes[0] == own->rows,
               "column %" PRIu32 " has shape %s, but the batch has %" PRId64 " rows", i,
               PD_DIMS_TEXT(input.dims), own->rows);
    PD_REQUIRE(input.values->dtype == PD_STRING || pd_attr_type(attrs, "internal_type") != PD_STRING,
               "column %" PRIu32 " has numbers, but internal_type is string", i);
    own->rows = input.dims.sizes[0];
    own->columns[i] = (column){.values = input.values, .indices = input.indices};
  }
  *out_next_input = 2 * sparse_count + own->count;
  return NULL;
}

// ---- Going through the rows ----

static void rewind_columns(crossing *own) {
  for (uint32_t i = 0; i < own->count; i++) own->columns[i].end = 0;
}

// The next row after `row` that can have crosses, or the number of rows. A batch may be far larger than its
// entries, so empty rows are not visited. As in TensorFlow, an entry that is out of order ends its column.
static int64_t next_row(const crossing *own, int64_t row) {
  int64_t next = own->rows;
  for (const column *at = own->columns; at < own->columns + own->count; at++) {
    if (at->end == at->values->count) return own->rows;
    int64_t first = at->indices ? at->indices[2 * at->end] : row + 1;
    if (first <= row) return own->rows;
    if (at->indices || !own->columns->indices) next = PD_MIN(next, first);
  }
  return next;
}

// Gives the number of crosses in the row, or INT64_MAX if that overflows.
static int64_t enter_row(crossing *own, int64_t row) {
  int64_t crosses = 1;
  for (column *at = own->columns; at < own->columns + own->count; at++) {
    at->chosen = at->begin = at->indices ? at->end : row * at->values->sizes[1];
    at->end = at->indices ? at->begin : at->begin + at->values->sizes[1];
    while (at->indices && at->end < at->values->count && at->indices[2 * at->end] == row) at->end++;
    if (__builtin_mul_overflow(crosses, at->end - at->begin, &crosses)) crosses = INT64_MAX;
  }
  return crosses;
}

// The last column varies fastest.
static void choose_next(crossing *own) {
  for (uint32_t i = own->count; i-- > 0;) {
    if (++own->columns[i].chosen < own->columns[i].end) return;
    own->columns[i].chosen = own->columns[i].begin;
  }
}

// ---- One cross ----

static uint64_t hash_value(const crossing *own, const column *from) {
  bool is_number = from->values->dtype == PD_INT64;
  if (is_number && !own->is_strong && !(own->is_salted && from->indices))
    return (uint64_t)pd_tensor_int(from->values, from->chosen);
  // TensorFlow hashes only the low half of a number.
  pd_bytes bytes = is_number ? (pd_bytes){pd_tensor_at(from->values, from->chosen), sizeof(int32_t)}
                             : pd_tensor_string(from->values, from->chosen);
  return own->is_strong ? pd_keyed_hash(own->salt, bytes) : pd_fingerprint(bytes);
}

static uint64_t hash_cross(const crossing *own) {
  uint64_t hash = own->first_hash;
  for (uint32_t i = 0; i < own->count; i++) {
    uint64_t value = hash_value(own, &own->columns[i]);
    hash = !i && own->is_salted ? value : pd_fingerprint_pair(hash, value);
  }
  return hash % (own->buckets ? own->buckets : INT64_MAX);
}

static pd_status *set_cross(const crossing *own, pd_tensor *values, int64_t place, pd_writer *writer) {
  if (values->dtype == PD_INT64) {
    ((uint64_t *)values->data)[place] = hash_cross(own);
    return NULL;
  }
  writer->size = 0;
  for (const column *at = own->columns; at < own->columns + own->count; at++) {
    if (at != own->columns) pd_write_raw(writer, own->separator);
    if (at->values->dtype == PD_INT64) {
      pd_write_format(writer, "%" PRId64, pd_tensor_int(at->values, at->chosen));
    } else {
      pd_write_raw(writer, pd_tensor_string(at->values, at->chosen));
    }
  }
  PD_TRY(pd_writer_check(writer));
  return pd_tensor_set_string(values, place, pd_written(writer));
}

static pd_status *output_crosses(pd_context *context, crossing *own) {
  int64_t total = 0, widest = 0, place = 0;
  for (int64_t row = next_row(own, -1); row < own->rows; row = next_row(own, row)) {
    int64_t crosses = enter_row(own, row);
    widest = PD_MAX(widest, crosses);
    PD_REQUIRE(crosses < INT64_MAX - total, "the number of crosses overflows");
    total += crosses;
  }
  PD_TRY(pd_output_sparse(context, 0, 1, total, PD_DIMS(own->rows, widest)));
  rewind_columns(own);
  int64_t *indices = context->outputs[0]->data;
  pd_writer writer = {0};
  pd_status *status = NULL;
  for (int64_t row = next_row(own, -1); !status && row < own->rows; row = next_row(own, row)) {
    for (int64_t i = 0, crosses = enter_row(own, row); !status && i < crosses; i++, choose_next(own)) {
      *indices++ = row;
      *indices++ = i;
      status = set_cross(own, context->outputs[1], place++, &writer);
    }
  }
  pd_writer_clear(&writer);
  return status;
}

// ---- The ops ----

// As in TensorFlow, it is out_type that decides whether to hash; Python sets hashed_output to match.
static pd_status *cross(pd_context *context, pd_arena *scratch) {
  crossing own = {.separator = pd_bytes_of("_X_"),
                  .buckets = (uint64_t)pd_attr_int(pd_attrs_of(context), "num_buckets"),
                  .first_hash = (uint64_t)pd_attr_int(pd_attrs_of(context), "hash_key")};
  uint32_t next;
  PD_TRY(read_columns(context, scratch, &own, &next));
  if (next < context->kernel->input_count) PD_TRY(pd_input_string(context, next, &own.separator));
  return output_crosses(context, &own);
}

static pd_status *cross_hashed(pd_context *context, pd_arena *scratch) {
  crossing own = {.is_salted = true};
  uint32_t next;
  int64_t buckets;
  PD_TRY(read_columns(context, scratch, &own, &next));
  PD_TRY(pd_input_int(context, next, &buckets));
  PD_TRY(pd_input_check_rank(context, next + 1, 0));
  const pd_tensor *salt = context->inputs[next + 2];
  PD_REQUIRE(salt->count == 2, "salt must have 2 elements, but has shape %s", PD_SHAPE_TEXT(salt));
  memcpy(own.salt, salt->data, sizeof own.salt);
  own.buckets = (uint64_t)PD_MAX(buckets, 0);
  own.is_strong = *(const uint8_t *)context->inputs[next + 1]->data;
  return output_crosses(context, &own);
}

#define COLUMNS "indices:N*int64 values:sparse_types shapes:N*int64 dense_inputs:dense_types "
#define CROSSES(type) "-> output_indices:int64 output_values:" type " output_shape:int64"
#define TYPES "N:int>=0 sparse_types:list(type){int64,string}>=0 dense_types:list(type){int64,string}>=0"

static const pd_op_def ops[] = {
    PD_OP("SparseCross", COLUMNS CROSSES("out_type"),
          TYPES " hashed_output:bool num_buckets:int>=0 hash_key:int out_type:type{int64,string} "
                "internal_type:type{int64,string}",
          PD_WITH_SCRATCH(cross)),
    PD_OP("SparseCrossV2", COLUMNS "sep:string " CROSSES("string"), TYPES, PD_WITH_SCRATCH(cross)),
    PD_OP("SparseCrossHashed", COLUMNS "num_buckets:int64 strong_hash:bool salt:int64 " CROSSES("int64"),
          TYPES, PD_WITH_SCRATCH(cross_hashed)),
};
PD_OP_FAMILY(sparse_cross, ops);
