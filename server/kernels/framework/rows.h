// Work on randomly placed rows of large tables: prefetched, and split across threads by row id, so that
// repeats of a row are applied in order.
#pragma once

#include "server/base/pool.h"
#include "server/store/variable/variable.h"

// How many rows ahead to prefetch: enough to cover the latency of memory with rows of a cache line or so.
enum { PD_PREFETCH_ROWS = 8 };

// Short rows are done sooner, so more of them must be on their way.
PD_INLINE int pd_rows_ahead(size_t row_bytes) {
  return row_bytes <= PD_CACHE_LINE ? 2 * PD_PREFETCH_ROWS : PD_PREFETCH_ROWS;
}

// Beyond the first eight lines of a row, the hardware's own prefetcher has caught on. The commonest widths
// take no loop, which would cost a tenth of a gather.
PD_INLINE void pd_prefetch_row(const char *row, size_t bytes) {
  __builtin_prefetch(row);
  if (bytes <= PD_CACHE_LINE) return;
  __builtin_prefetch(row + PD_CACHE_LINE);
  if (bytes <= 2 * PD_CACHE_LINE) return;
  __builtin_prefetch(row + 2 * PD_CACHE_LINE);
  __builtin_prefetch(row + 3 * PD_CACHE_LINE);
  for (size_t at = 4 * PD_CACHE_LINE; at < PD_MIN(bytes, 8 * PD_CACHE_LINE); at += PD_CACHE_LINE)
    __builtin_prefetch(row + at);
}

// Changes `count` elements at the same place in each table, using as many of `operand`.
typedef void pd_span_fn(const void *context, void *const *tables, const void *operand, size_t count);

typedef struct pd_row_job {
  pd_rows rows;  // a negative id is passed over; the others are in range
  int table_count;
  pd_tensor *tables[PD_MAX_UPDATED];  // of the operand's type
  int64_t row_size;                   // in elements
  const pd_tensor *operand;           // one row for each id
  bool operand_is_fixed;              // or one value for all
  pd_span_fn *apply;
  const void *context;
} pd_row_job;

void pd_apply_to_rows(pd_pool *pool, const pd_row_job *job);
