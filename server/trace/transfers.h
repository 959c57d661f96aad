// Tensors that this process has fetched from peers: events for the profiler, and the log that
// WorkerService.Logging hands to a master that traces a step. Thread-safe.
#pragma once

#include "common/base/macros.h"

typedef struct pd_transfer {
  const char *method;  // a string literal
  pd_bytes name;       // of the tensor
  pd_bytes from, to;   // devices
  int64_t step_id, start, end;
  size_t bytes;
} pd_transfer;

// Whether anybody would hear of one.
bool pd_transfers_are_watched(void);
void pd_transfer_report(const pd_transfer *transfer);

// The log is on while it has been enabled more often than disabled. At its limit the oldest entry goes.
void pd_transfer_log_enable(bool enable);
void pd_transfer_log_clear(void);

// Visits a step's entries, oldest first, and removes them.
void pd_transfer_log_take(int64_t step_id, void (*visit)(void *context, const pd_transfer *transfer),
                          void *context);
