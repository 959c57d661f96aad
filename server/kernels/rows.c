#include "server/kernels/rows.h"

typedef struct split_job {
  const pd_row_job *job;
  uint64_t parts;
} split_job;

// Neighbouring ids share a part, so that two threads do not write to one cache line of a narrow table.
PD_INLINE bool is_own(int64_t id, uint64_t parts, int64_t first_part, int64_t end_part) {
  if (parts == 1) return id >= 0;
  int64_t part = (int64_t)((pd_hash_number((uint64_t)id >> 4) >> 32) * parts >> 32);
  return id >= 0 && part >= first_part && part < end_part;
}

static void apply_parts(void *context, int64_t first_part, int64_t end_part) {
  const split_job *split = context;
  const pd_row_job job = *split->job;
  const int64_t *ids = job.rows.ids;
  size_t row_bytes = (size_t)job.row_size * pd_dtype_size(job.operand->dtype);
  size_t operand_step = job.operand_is_fixed ? 0 : row_bytes;
  int64_t ahead = PD_PREFETCH_ROWS * (int64_t)split->parts;
  for (int64_t i = -ahead; i < job.rows.count; i++) {
    if (i + ahead < job.rows.count && is_own(ids[i + ahead], split->parts, first_part, end_part)) {
      for (int t = 0; t < job.table_count; t++)
        pd_prefetch_row((char *)job.tables[t]->data + (size_t)ids[i + ahead] * row_bytes, row_bytes);
    }
    if (i < 0 || !is_own(ids[i], split->parts, first_part, end_part)) continue;
    void *rows[PD_MAX_UPDATED];
    for (int t = 0; t < job.table_count; t++)
      rows[t] = (char *)job.tables[t]->data + (size_t)ids[i] * row_bytes;
    job.apply(job.context, rows, (const char *)job.operand->data + (size_t)i * operand_step,
              (size_t)job.row_size);
  }
}

void pd_apply_to_rows(pd_pool *pool, const pd_row_job *job) {
  if (!job->row_size) return;
  size_t row_bytes = PD_MAX((size_t)job->row_size * pd_dtype_size(job->operand->dtype), PD_CACHE_LINE);
  size_t bytes = (size_t)job->rows.count * row_bytes * ((size_t)job->table_count + 1);
  int parts = pd_pool_parts(pool, bytes);
  pd_parallel_for(pool, parts, bytes, apply_parts, &(split_job){job, (uint64_t)parts});
}
