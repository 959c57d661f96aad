#include "server/snapshot/snapshots.h"

#include <inttypes.h>
#include <time.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "server/snapshot/load.h"

// Every worker of a large job may ask at once.
enum { MAX_WAITING_REQUESTS = 10000 };

struct pd_snapshots {
  pd_snapshot_options options;
  pthread_t thread;
  bool has_thread;

  // Only for whichever thread takes the snapshots.
  pd_state_dir dir;
  pd_saved newest;
  pd_folder_path newest_folder;

  pthread_mutex_t mutex;  // guards the rest
  pthread_cond_t changed;
  pd_list waiting, served;  // the requests for the next snapshot, and for the one in hand
  bool is_finishing;
  pd_snapshot_stats stats;
  time_t saved_until;
};

pd_snapshot_stats pd_snapshots_stats(pd_snapshots *snapshots) {
  if (!snapshots) return (pd_snapshot_stats){0};
  pthread_mutex_lock(&snapshots->mutex);
  pd_snapshot_stats stats = snapshots->stats;
  stats.unsaved_seconds = time(NULL) - snapshots->saved_until;
  pthread_mutex_unlock(&snapshots->mutex);
  stats.unsaved_seconds = PD_MAX(stats.unsaved_seconds, 0);
  return stats;
}

static pd_snapshot_report report_newest(pd_snapshots *own, int64_t started) {
  const pd_manifest *manifest = own->newest.manifest;
  pd_snapshot_report report = {
      .number = manifest->number,
      .base = pd_manifest_base(manifest),
      .folder = pd_state_dir_folder(&own->dir, manifest->number, "", &own->newest_folder),
      .bytes = own->newest.bytes,
      .duration = pd_now() - started};
  for (size_t i = 0; i < manifest->n_entries; i++) {
    switch (manifest->entries[i]->kind_case) {
      case PD_ENTRY_KIND(VARIABLE): report.variables++; break;
      case PD_ENTRY_KIND(GRAPH): report.graphs++; break;
      default: report.tables++;
    }
  }
  return report;
}

#define REPORT_FORMAT "%s (variables: %zu, tables: %zu, graphs: %zu) in %.2f s"
#define REPORT_ARGS(report) \
  (report).folder, (report).variables, (report).tables, (report).graphs, (double)(report).duration / PD_SECOND

static pd_status *take(pd_snapshots *own, bool full, pd_cancel *cancel, pd_snapshot_report *out_report) {
  int64_t started = pd_now();
  PD_TRY(pd_status_retain(pd_cancel_reason(cancel)));
  pd_saved saved;
  PD_TRY(
      pd_snapshot_save(&own->options.owner, &own->dir, full ? NULL : own->newest.manifest, cancel, &saved));
  pd_saved_clear(&own->newest);
  own->newest = saved;
  *out_report = report_newest(own, started);
  pd_state_dir_prune(&own->dir, (size_t)own->options.keep, out_report->base);
  pd_log(PD_LOG_INFO, "saved " REPORT_FORMAT ", writing %" PRIu64 " bytes", REPORT_ARGS(*out_report),
         saved.bytes);
  return NULL;
}

static pd_status *take_now(pd_snapshots *own) {
  pd_cancel never;
  pd_cancel_init(&never);
  pd_status *status = take(own, false, &never, &(pd_snapshot_report){0});
  pd_cancel_destroy(&never);
  return status;
}

// ---- The thread ----

static pd_snapshot_request *request_of(pd_link *link) {
  return PD_CONTAINER_OF(link, pd_snapshot_request, link);
}

static void move_locked(pd_snapshot_request *request, pd_list *to) {
  if (request->list) pd_list_remove(request->list, &request->link);
  if (to) pd_list_append(to, &request->link);
  request->list = to;
}

// Unlocks while it works.
static void serve_locked(pd_snapshots *own) {
  bool full = false;
  PD_LIST_EACH (link, &own->waiting) {
    full |= request_of(link)->full;
    move_locked(request_of(link), &own->served);
  }
  pthread_mutex_unlock(&own->mutex);
  pd_snapshot_report report;
  pd_status *status =
      pd_status_prefix(take(own, full, own->options.stopping, &report), "the snapshot failed");
  if (status && !pd_cancel_reason(own->options.stopping))
    pd_log(PD_LOG_ERROR, "%s. The earlier ones are kept", pd_status_message(status));
  pthread_mutex_lock(&own->mutex);
  ++*(status ? &own->stats.failed : &own->stats.completed);
  if (!status) {
    own->stats.newest = report.number;
    own->saved_until = own->newest.manifest->unix_seconds;
  }
  while (own->served.first) {
    pd_snapshot_request *request = request_of(own->served.first);
    move_locked(request, NULL);
    pthread_mutex_unlock(&own->mutex);
    request->done(request, status, &report);
    pthread_mutex_lock(&own->mutex);
  }
  pd_status_release(status);
}

static void *run(void *argument) {
  pd_snapshots *own = argument;
  int64_t interval = own->options.interval, idle_since = pd_now();
  pthread_mutex_lock(&own->mutex);
  while (own->waiting.first || !own->is_finishing) {
    int64_t left = interval - (pd_now() - idle_since);
    if (own->waiting.first || (interval && left <= 0)) {
      serve_locked(own);
      idle_since = pd_now();
    } else if (interval) {
      pd_condition_wait_for(&own->changed, &own->mutex, left);
    } else {
      pthread_cond_wait(&own->changed, &own->mutex);
    }
  }
  pthread_mutex_unlock(&own->mutex);
  return NULL;
}

pd_status *pd_snapshots_request(pd_snapshots *snapshots, pd_snapshot_request *request) {
  pthread_mutex_lock(&snapshots->mutex);
  bool has_room = snapshots->waiting.count < MAX_WAITING_REQUESTS;
  if (has_room) move_locked(request, &snapshots->waiting);
  pthread_cond_signal(&snapshots->changed);
  pthread_mutex_unlock(&snapshots->mutex);
  return has_room
             ? NULL
             : pd_error(PD_RESOURCE_EXHAUSTED, "%d calls already wait for a snapshot", MAX_WAITING_REQUESTS);
}

bool pd_snapshots_withdraw(pd_snapshots *snapshots, pd_snapshot_request *request) {
  pthread_mutex_lock(&snapshots->mutex);
  bool was_waiting = request->list != NULL;
  move_locked(request, NULL);
  pthread_mutex_unlock(&snapshots->mutex);
  return was_waiting;
}

// ---- Starting and stopping ----

static void log_recovery(pd_snapshots *own, int64_t started) {
  if (!own->newest.manifest) {
    pd_log(PD_LOG_INFO, "%s has no snapshot yet", own->dir.path);
    return;
  }
  char taken[32] = "an unknown time";
  struct tm parts;
  if (gmtime_r(&(time_t){own->newest.manifest->unix_seconds}, &parts))
    strftime(taken, sizeof taken, "%FT%TZ", &parts);
  pd_snapshot_report report = report_newest(own, started);
  pd_log(PD_LOG_INFO, "loaded " REPORT_FORMAT ": the state at %s", REPORT_ARGS(report), taken);
  if (own->options.restore.sources)
    pd_log(PD_LOG_WARNING, "--restore-from is not used, since %s has snapshots of its own", own->dir.path);
}

pd_status *pd_snapshots_open(const pd_snapshot_options *options, pd_snapshots **out_snapshots) {
  pd_snapshots *own = *out_snapshots = pd_malloc(sizeof *own);
  if (!own) return pd_out_of_memory();
  *own = (pd_snapshots){
      .options = *options, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
  int64_t started = pd_now();
  PD_TRY(pd_status_prefix(pd_state_dir_open(options->state_dir, PD_STATE_DIR_OWN, &own->dir), "--state-dir"));
  PD_TRY(pd_recover(&options->owner, &own->dir, &own->newest));
  log_recovery(own, started);
  if (own->newest.manifest || !options->restore.sources) return NULL;
  PD_TRY(pd_restore(&options->owner, &options->restore));
  return pd_status_prefix(take_now(own), "cannot save the restored state");
}

pd_status *pd_snapshots_start(pd_snapshots *snapshots) {
  snapshots->stats.newest = snapshots->newest.manifest ? snapshots->newest.manifest->number : 0;
  snapshots->saved_until = time(NULL);
  PD_TRY(pd_thread_start(&snapshots->thread, "pd-snapshot", run, snapshots));
  snapshots->has_thread = true;
  return NULL;
}

static void join_thread(pd_snapshots *own) {
  pthread_mutex_lock(&own->mutex);
  own->is_finishing = true;
  pthread_cond_signal(&own->changed);
  pthread_mutex_unlock(&own->mutex);
  if (own->has_thread) pthread_join(own->thread, NULL);
  own->has_thread = false;
}

pd_status *pd_snapshots_finish(pd_snapshots *snapshots) {
  join_thread(snapshots);
  return pd_status_prefix(take_now(snapshots),
                          "the last snapshot failed, and the updates since the one before are lost");
}

void pd_snapshots_free(pd_snapshots *snapshots) {
  if (!snapshots) return;
  join_thread(snapshots);
  pd_saved_clear(&snapshots->newest);
  pd_state_dir_close(&snapshots->dir);
  pthread_cond_destroy(&snapshots->changed);
  pthread_mutex_destroy(&snapshots->mutex);
  pd_free(snapshots);
}
