// What the daemon knows about itself at one moment, as one JSON object. The status page, /metrics and
// paramctl all show this, so they cannot disagree. Users read it as /status.json, and are told that members
// may be added. Counts run from the daemon's start. Step ids and keys are strings, since they have 64 bits.
//
//   task, address, version, incarnation, threads, uptime_seconds, cpu_seconds, runs, delayed_reads,
//   profiling, stopping, unix_seconds                     the process
//   live, waits_by_kind, memory, matching_resources       totals
//   snapshots, wal, disk_rows                             durable state, and the tables on disk
//   cluster, follower                                     only on a member, and only on a follower
//   calls                                                 by method
//   waits, resources, graphs, contexts, peers, sequences  the tables of the status page
//
// The table in metrics.c says what each figure means. The `latency` of a method has a count for each of
// `latency_bounds_seconds`, and one for the rest. A resource's rates cover the time since an earlier report,
// whoever asked for it, and at least half a second. Lists are cut to a limit, and names and keys to 1,024
// bytes. The resources that stay are the largest, the busiest now and the busiest since the start, and the
// partitions that stay are those in trouble.
#pragma once

#include <jansson.h>

#include "common/base/cancel.h"
#include "common/wire/writer.h"
#include "server/service/observe/rates.h"

enum { PD_REPORT_ROWS = 100, PD_MAX_REPORT_ROWS = 100000 };

// All that it points to outlives it.
typedef struct pd_report_sources {
  const char *task, *address;
  int64_t started;
  struct pd_runtime *runtime;
  struct pd_peers *peers;
  struct pd_eager_contexts *contexts;
  struct pd_snapshots *snapshots;  // optional
  struct pd_member *member;        // optional
  struct pd_follower *follower;    // optional
  pd_cancel *draining;
  pd_rates *rates;  // each report brings it up to date
} pd_report_sources;

// Which rows a report is to have. Its totals cover all.
typedef struct pd_report_query {
  size_t limit;  // each list has this many of its most notable rows
  // These choose among the resources, and are optional.
  const char *filter;  // Text that the name must contain, in upper or lower case.
  pd_bytes sort;       // such as "size", or "-size" for the highest first
} pd_report_query;

// One thread at a time. It may wait for a fraction of a second. INVALID_ARGUMENT for an unknown `sort`.
PD_MUST_USE pd_status *pd_report_make(const pd_report_sources *sources, const pd_report_query *query,
                                      json_t **out_report);

// The report's "cluster" alone, with all its rows. The daemon must be a member of one.
PD_MUST_USE pd_status *pd_cluster_report_make(const pd_report_sources *sources, json_t **out_cluster);

void pd_write_report(pd_writer *writer, const json_t *report);

// In Prometheus's text format.
void pd_write_metrics(pd_writer *writer, const json_t *report);
