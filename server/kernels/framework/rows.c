#include "server/kernels/framework/rows.h"

enum {
  BATCH_ROWS = 256,
  WIDE_ROWS_AHEAD = 4,  // This is few, since most of each row is in the second cache by then.
};
#define LINE_PAIR (2 * PD_CACHE_LINE)  // A processor that misses one line of these may fetch both.

typedef struct split_job {
  const pd_row_job *job;
  uint64_t parts;
} split_job;

// Whether the row belongs to one of these parts. Sixteen neighbouring ids go to the same part, so that two
// threads do not write to one cache line of a narrow table.
PD_INLINE bool is_in_parts(int64_t id, uint64_t parts, int64_t first_part, int64_t end_part) {
  if (parts == 1) return id >= 0;
  uint64_t neighbourhood = (uint64_t)id >> 4;
  uint64_t hash32 = pd_hash_number(neighbourhood) >> 32;
  int64_t part = (int64_t)(hash32 * parts >> 32);
  return id >= 0 && part >= first_part && part < end_part;
}

// `places` index the ids and the operand. Each row of a large table misses the TLB, and the fewer
// instructions a row takes, the more of those misses overlap. So the job is read into locals, and
// `table_count` is a constant.
PD_INLINE void apply_batch_to(const pd_row_job *job, int table_count, const int64_t *places, int count) {
  size_t row_size = (size_t)job->row_size, row_bytes = row_size * pd_dtype_size(job->operand->dtype);
  size_t operand_step = job->operand_is_fixed ? 0 : row_bytes;
  const char *operand = job->operand->data;
  const int64_t *ids = job->rows.ids;
  char *tables[PD_MAX_UPDATED];
  for (int t = 0; t < table_count; t++) tables[t] = job->tables[t]->data;
  // Wide rows take so many instructions that their misses overlap only in a pass of their own.
  bool is_wide = row_bytes > LINE_PAIR;
  for (int i = 0; is_wide && i < count; i++) {
    size_t offset = (size_t)ids[places[i]] * row_bytes;
    for (int t = 0; t < table_count; t++) {
      __builtin_prefetch(tables[t] + offset);
      __builtin_prefetch(tables[t] + offset + LINE_PAIR);
    }
  }
  int ahead = is_wide ? WIDE_ROWS_AHEAD : pd_rows_ahead(row_bytes);
  for (int i = -ahead; i < count; i++) {
    if (i + ahead < count) {
      size_t offset = (size_t)ids[places[i + ahead]] * row_bytes;
      for (int t = 0; t < table_count; t++) pd_prefetch_row(tables[t] + offset, row_bytes);
    }
    if (i < 0) continue;
    size_t place = (size_t)places[i], offset = (size_t)ids[place] * row_bytes;
    void *rows[PD_MAX_UPDATED];
    for (int t = 0; t < table_count; t++) rows[t] = tables[t] + offset;
    job->apply(job->context, rows, operand + place * operand_step, row_size);
  }
}

static void apply_batch(const pd_row_job *job, const int64_t *places, int count) {
  switch (job->table_count) {
    case 1: apply_batch_to(job, 1, places, count); break;
    case 2: apply_batch_to(job, 2, places, count); break;
    case 3: apply_batch_to(job, 3, places, count); break;
    default: apply_batch_to(job, job->table_count, places, count);
  }
}

static void apply_parts(void *context, int64_t first_part, int64_t end_part) {
  const split_job *split = context;
  const pd_rows rows = split->job->rows;
  for (int64_t next = 0; next < rows.count;) {
    int64_t places[BATCH_ROWS];
    int count = 0;
    for (; next < rows.count && count < BATCH_ROWS; next++) {
      if (is_in_parts(rows.ids[next], split->parts, first_part, end_part)) places[count++] = next;
    }
    apply_batch(split->job, places, count);
  }
}

void pd_apply_to_rows(pd_pool *pool, const pd_row_job *job) {
  if (!job->row_size) return;
  size_t row_bytes = PD_MAX((size_t)job->row_size * pd_dtype_size(job->operand->dtype), PD_CACHE_LINE);
  size_t bytes = (size_t)job->rows.count * row_bytes * ((size_t)job->table_count + 1);
  int parts = pd_pool_parts(pool, bytes);
  pd_parallel_for(pool, parts, bytes, apply_parts, &(split_job){job, (uint64_t)parts});
}
