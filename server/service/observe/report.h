// What the daemon knows about itself at one moment, as one JSON object. The status page, /metrics and
// paramctl all show this, so they cannot disagree. docs/observing.md describes it.
#pragma once

#include <jansson.h>

#include "common/wire/writer.h"

enum { PD_REPORT_ROWS = 100, PD_MAX_REPORT_ROWS = 100000 };

// All that it points to outlives it.
typedef struct pd_report_sources {
  const char *task, *address;
  int64_t started;
  struct pd_runtime *runtime;
  struct pd_peers *peers;
  struct pd_eager_contexts *contexts;
  struct pd_snapshots *snapshots;  // optional
} pd_report_sources;

// Each list has its `limit` most notable rows, and totals cover all. One thread at a time. It may wait for a
// fraction of a second.
PD_MUST_USE pd_status *pd_report_make(const pd_report_sources *sources, size_t limit, json_t **out_report);

void pd_write_report(pd_writer *writer, const json_t *report);

// In Prometheus's text format.
void pd_write_metrics(pd_writer *writer, const json_t *report);
