#include "server/durable/snapshots.h"

#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <time.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "server/durable/keeper.h"
#include "server/durable/replay.h"
#include "server/store/growth.h"

// Every worker of a large job may ask at once.
enum { MAX_WAITING_REQUESTS = 10000 };

// Tells later whether the covered state has changed since `time`.
typedef struct state_mark {
  int64_t time;
  uint64_t fingerprint;
} state_mark;

struct pd_snapshots {
  pd_snapshot_options options;
  pthread_t thread;
  bool has_thread;
  pd_notes notes;

  // Only for whichever thread takes the snapshots.
  pd_state_dir dir;
  pd_saved newest;
  pd_folder_path newest_folder;
  pd_wal_keeper keeper;
  bool has_warned_of[PD_UNCOVERED_KINDS];

  pthread_mutex_t mutex;  // guards the rest
  pthread_cond_t changed;
  pd_list waiting, served;  // the requests for the next snapshot, and for the one in hand
  bool is_finishing;
  bool has_wal_news;
  uint64_t replay_start;  // the position in the log of the newest snapshot
  pd_snapshot_stats stats;
  state_mark saved;  // from just before the newest snapshot, or from the start
  bool has_noted_stop;
  pd_uncovered_list uncovered_at_stop;
};

static state_mark mark_state(const pd_snapshots *snapshots) {
  int64_t now = pd_now();
  return (state_mark){now, pd_covered_fingerprint(snapshots->options.owner.store)};
}

pd_snapshot_stats pd_snapshots_stats(pd_snapshots *snapshots) {
  if (!snapshots) return (pd_snapshot_stats){.wal.mode = PD_WAL_OFF};
  pthread_mutex_lock(&snapshots->mutex);
  pd_snapshot_stats stats = snapshots->stats;
  stats.last_failure = pd_status_retain(stats.last_failure);
  state_mark saved = snapshots->saved;
  uint64_t replay_start = snapshots->replay_start;
  pthread_mutex_unlock(&snapshots->mutex);
  state_mark present = mark_state(snapshots);
  stats.interval = snapshots->options.interval;
  stats.has_changed = present.fingerprint != saved.fingerprint;
  stats.unsaved = stats.has_changed ? present.time - saved.time : 0;
  pd_wal *wal = snapshots->keeper.wal;
  stats.wal = wal ? pd_wal_stats_of(wal) : (pd_wal_stats){.mode = PD_WAL_OFF};
  if (wal) stats.replay_bytes = PD_MAX(pd_wal_end(wal), replay_start) - replay_start;
  // With a timer, changes are answered before they are durable.
  if (stats.wal.mode == PD_WAL_TIMER && stats.wal.unsynced_bytes) {
    stats.has_changed = true;
    stats.unsaved = PD_MAX(stats.unsaved, stats.wal.unsynced_for);
  }
  return stats;
}

pd_wal *pd_snapshots_wal(const pd_snapshots *snapshots) {
  return snapshots ? snapshots->keeper.wal : NULL;
}

static pd_snapshot_report report_newest(pd_snapshots *snapshots, int64_t started) {
  const pd_manifest *manifest = snapshots->newest.manifest;
  pd_snapshot_report report = {
      .number = manifest->number,
      .base = pd_manifest_base(manifest),
      .folder = pd_state_dir_folder(&snapshots->dir, manifest->number, "", &snapshots->newest_folder),
      .bytes = snapshots->newest.bytes,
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

// Each kind gets one warning in the life of the process. Every snapshot's own line has the total.
static void log_saved(pd_snapshots *snapshots, const pd_snapshot_report *report) {
  size_t uncovered_count = 0, uncovered_bytes = 0;
  for (size_t i = 0; i < report->uncovered.count; i++) {
    const pd_uncovered *uncovered = &report->uncovered.items[i];
    uncovered_count += uncovered->count;
    uncovered_bytes += uncovered->bytes;
    bool *has_warned = &snapshots->has_warned_of[uncovered->kind - pd_uncovered_kinds];
    if (*has_warned) continue;
    *has_warned = true;
    pd_log(PD_LOG_WARNING, "snapshots do not cover %s (%zu here, %zu bytes). They are kept in %s",
           uncovered->kind->what, uncovered->count, uncovered->bytes, uncovered->kind->kept_in);
  }
  char remark[80] = "";
  if (uncovered_count)
    snprintf(remark, sizeof remark, "; not covered: %zu, with %zu bytes", uncovered_count, uncovered_bytes);
  pd_log(PD_LOG_INFO, "saved " REPORT_FORMAT ", writing %" PRIu64 " bytes%s", REPORT_ARGS(*report),
         report->bytes, remark);
}

void pd_snapshots_note_stop(pd_snapshots *snapshots) {
  pd_uncovered_list uncovered = pd_list_uncovered(snapshots->options.owner.store);
  pthread_mutex_lock(&snapshots->mutex);
  snapshots->uncovered_at_stop = uncovered;
  snapshots->has_noted_stop = true;
  pthread_mutex_unlock(&snapshots->mutex);
}

static pd_uncovered_list list_uncovered(pd_snapshots *snapshots) {
  pthread_mutex_lock(&snapshots->mutex);
  bool has_noted_stop = snapshots->has_noted_stop;
  pd_uncovered_list at_stop = snapshots->uncovered_at_stop;
  pthread_mutex_unlock(&snapshots->mutex);
  return has_noted_stop ? at_stop : pd_list_uncovered(snapshots->options.owner.store);
}

static pd_status *take_snapshot(pd_snapshots *snapshots, bool full, pd_cancel *cancel,
                                pd_snapshot_report *out_report) {
  int64_t started = pd_now();
  PD_TRY(pd_status_retain(pd_cancel_reason(cancel)));
  full |= pd_keeper_before_snapshot(&snapshots->keeper, snapshots->options.keep);
  pd_saved saved;
  pd_status *status = pd_snapshot_save(&snapshots->options.owner, &snapshots->dir,
                                       full ? NULL : snapshots->newest.manifest, cancel, &saved);
  if (status) {
    pd_keeper_after_snapshot(&snapshots->keeper, false);
    return status;
  }
  pd_saved_clear(&snapshots->newest);
  snapshots->newest = saved;
  *out_report = report_newest(snapshots, started);
  pd_state_dir_prune(&snapshots->dir, (size_t)snapshots->options.keep, out_report->base);
  pd_keeper_after_snapshot(&snapshots->keeper, true);
  out_report->uncovered = list_uncovered(snapshots);
  log_saved(snapshots, out_report);
  // The scans of many small tables leave free pages between the tables' own, which malloc would keep.
  malloc_trim(0);
  return NULL;
}

static pd_status *take_now(pd_snapshots *snapshots) {
  pd_cancel never;
  pd_cancel_init(&never);
  pd_status *status = take_snapshot(snapshots, false, &never, &(pd_snapshot_report){0});
  pd_cancel_destroy(&never);
  return status;
}

// ---- The thread ----

static pd_snapshot_request *request_of(pd_link *link) {
  return PD_CONTAINER_OF(link, pd_snapshot_request, link);
}

// Takes the request out of the list that it is in, if any, and appends it to `to`, unless that is NULL.
static void move_locked(pd_snapshot_request *request, pd_list *to) {
  if (request->list) pd_list_remove(request->list, &request->link);
  if (to) pd_list_append(to, &request->link);
  request->list = to;
}

static void note_newest(pd_snapshots *snapshots, state_mark mark) {
  const pd_manifest *manifest = snapshots->newest.manifest;
  snapshots->stats.newest = manifest ? manifest->number : 0;
  snapshots->stats.newest_unix_seconds = manifest ? manifest->unix_seconds : 0;
  snapshots->saved = mark;
  snapshots->replay_start = pd_wal_start_after(manifest);
}

static void note_outcome_locked(pd_snapshots *snapshots, pd_status *status, state_mark mark) {
  pd_snapshot_stats *stats = &snapshots->stats;
  pd_status_release(stats->last_failure);
  stats->last_failure = pd_status_retain(status);
  if (status) {
    stats->failed++;
    stats->failed_in_a_row++;
    return;
  }
  stats->completed++;
  stats->failed_in_a_row = 0;
  stats->newest_was_loaded = false;
  note_newest(snapshots, mark);
}

// Takes one snapshot for all the requests that wait, and answers them. It unlocks the mutex while it works.
static void serve_locked(pd_snapshots *snapshots) {
  bool full = false;
  PD_LIST_EACH (link, &snapshots->waiting) {
    full |= request_of(link)->full;
    move_locked(request_of(link), &snapshots->served);
  }
  pthread_mutex_unlock(&snapshots->mutex);
  // The mark is made before the snapshot's moment. So an update in between is saved but counts as unsaved,
  // and the reverse cannot happen.
  state_mark mark = mark_state(snapshots);
  pd_snapshot_report report;
  pd_status *status = pd_status_prefix(take_snapshot(snapshots, full, snapshots->options.stopping, &report),
                                       "the snapshot failed");
  if (status && !pd_cancel_reason(snapshots->options.stopping))
    pd_log(PD_LOG_ERROR, "%s. The earlier ones are kept", pd_status_message(status));
  pthread_mutex_lock(&snapshots->mutex);
  note_outcome_locked(snapshots, status, mark);
  while (snapshots->served.first) {
    pd_snapshot_request *request = request_of(snapshots->served.first);
    move_locked(request, NULL);
    pthread_mutex_unlock(&snapshots->mutex);
    request->done(request, status, &report);
    pthread_mutex_lock(&snapshots->mutex);
  }
  pd_status_release(status);
}

static void on_wal_news(void *context) {
  pd_snapshots *snapshots = context;
  pthread_mutex_lock(&snapshots->mutex);
  snapshots->has_wal_news = true;
  pthread_cond_signal(&snapshots->changed);
  pthread_mutex_unlock(&snapshots->mutex);
}

// Returns how long the log can do without this thread, unless there is news. It unlocks the mutex meanwhile.
static int64_t tend_wal_locked(pd_snapshots *snapshots, bool *out_wants_snapshot) {
  snapshots->has_wal_news = false;
  pthread_mutex_unlock(&snapshots->mutex);
  bool is_well = pd_keeper_tend(&snapshots->keeper);
  *out_wants_snapshot =
      pd_keeper_wants_snapshot(&snapshots->keeper) && !pd_cancel_reason(snapshots->options.stopping);
  pthread_mutex_lock(&snapshots->mutex);
  return is_well && !snapshots->keeper.retry_at ? INT64_MAX : PD_KEEPER_PERIOD;
}

static void *run_thread(void *argument) {
  pd_snapshots *snapshots = argument;
  int64_t interval = snapshots->options.interval, idle_since = pd_now();
  pthread_mutex_lock(&snapshots->mutex);
  while (snapshots->waiting.first || !snapshots->is_finishing) {
    bool is_wanted;
    int64_t left = tend_wal_locked(snapshots, &is_wanted);
    if (interval) left = PD_MIN(left, interval - (pd_now() - idle_since));
    if (snapshots->waiting.first || is_wanted || left <= 0) {
      serve_locked(snapshots);
      idle_since = pd_now();
    } else if (snapshots->has_wal_news || snapshots->is_finishing) {
      continue;
    } else if (left != INT64_MAX) {
      pd_condition_wait_for(&snapshots->changed, &snapshots->mutex, left);
    } else {
      pthread_cond_wait(&snapshots->changed, &snapshots->mutex);
    }
  }
  pthread_mutex_unlock(&snapshots->mutex);
  return NULL;
}

pd_status *pd_snapshots_request(pd_snapshots *snapshots, pd_snapshot_request *request) {
  pthread_mutex_lock(&snapshots->mutex);
  bool has_room = snapshots->waiting.count < MAX_WAITING_REQUESTS;
  if (has_room) move_locked(request, &snapshots->waiting);
  pthread_cond_signal(&snapshots->changed);
  pthread_mutex_unlock(&snapshots->mutex);
  if (has_room) return NULL;
  return pd_error(PD_RESOURCE_EXHAUSTED, "%d calls already wait for a snapshot", MAX_WAITING_REQUESTS);
}

bool pd_snapshots_withdraw(pd_snapshots *snapshots, pd_snapshot_request *request) {
  pthread_mutex_lock(&snapshots->mutex);
  bool was_waiting = request->list != NULL;
  move_locked(request, NULL);
  pthread_mutex_unlock(&snapshots->mutex);
  return was_waiting;
}

// ---- Starting and stopping ----

static void log_recovery(pd_snapshots *snapshots, int64_t started) {
  if (!snapshots->newest.manifest) {
    pd_log(PD_LOG_INFO, "%s has no snapshot yet", snapshots->dir.path);
    return;
  }
  char taken[32] = "an unknown time";
  struct tm utc;
  if (gmtime_r(&(time_t){snapshots->newest.manifest->unix_seconds}, &utc))
    strftime(taken, sizeof taken, "%FT%TZ", &utc);
  pd_snapshot_report report = report_newest(snapshots, started);
  pd_log(PD_LOG_INFO, "loaded " REPORT_FORMAT ": the state at %s", REPORT_ARGS(report), taken);
}

// For a state directory that has no state of its own. A new log begins from the snapshot that this takes.
static pd_status *restore(pd_snapshots *snapshots, pd_recovered_wal *out_wal) {
  pd_restore_spec spec = snapshots->options.restore;
  spec.scratch_in = snapshots->dir.path;
  PD_TRY(pd_restore(&snapshots->options.owner, &spec));
  PD_TRY(pd_status_prefix(take_now(snapshots), "cannot save the restored state"));
  *out_wal = (pd_recovered_wal){.end = PD_WAL_FIRST_POSITION, .origin = snapshots->keeper.origin};
  return NULL;
}

static pd_status *open_wal(pd_snapshots *snapshots, const pd_recovered_wal *recovered) {
  const pd_snapshot_options *options = &snapshots->options;
  pd_wal_options wal_options = {.state_dir = snapshots->dir.path,
                                .job = options->owner.job,
                                .task = options->owner.task,
                                .mode = options->wal_mode,
                                .interval = options->wal_interval,
                                .buffer_bytes = pd_growth_wal_buffer_bytes(),
                                .on_news = on_wal_news,
                                .context = snapshots};
  return pd_keeper_open(&snapshots->keeper, &wal_options, recovered);
}

pd_status *pd_snapshots_open(const pd_snapshot_options *options, pd_snapshots **out_snapshots) {
  pd_snapshots *snapshots = pd_malloc(sizeof *snapshots);
  *out_snapshots = snapshots;
  if (!snapshots) return pd_out_of_memory();
  *snapshots = (pd_snapshots){.options = *options, .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&snapshots->changed);
  pd_notes_init(&snapshots->notes);
  snapshots->keeper = (pd_wal_keeper){.owner = &snapshots->options.owner,
                                      .dir = &snapshots->dir,
                                      .newest = &snapshots->newest,
                                      .notes = &snapshots->notes,
                                      .limit = options->wal_limit ? options->wal_limit : SIZE_MAX / 2};
  int64_t started = pd_now();
  PD_TRY(pd_status_prefix(pd_state_dir_open(options->state_dir, PD_STATE_DIR_OWN, &snapshots->dir),
                          "--state-dir"));
  pd_recovered_wal recovered;
  PD_TRY(pd_recover(&options->owner, &snapshots->dir, &snapshots->notes, &snapshots->newest, &recovered));
  log_recovery(snapshots, started);
  snapshots->stats.newest_was_loaded = snapshots->newest.manifest != NULL;
  snapshots->stats.has_fallen_back = recovered.has_fallen_back;
  if (options->restore.sources && (snapshots->newest.manifest || recovered.has_replayed)) {
    pd_log(PD_LOG_WARNING, "--restore-from is not used, since %s has %s of its own", snapshots->dir.path,
           snapshots->newest.manifest ? "snapshots" : "a write-ahead log");
  } else if (options->restore.sources) {
    PD_TRY(restore(snapshots, &recovered));
  }
  return open_wal(snapshots, &recovered);
}

pd_status *pd_snapshots_start(pd_snapshots *snapshots) {
  PD_TRY(pd_keeper_follow_store(&snapshots->keeper));
  note_newest(snapshots, mark_state(snapshots));
  PD_TRY(pd_thread_start(&snapshots->thread, "pd-snapshot", run_thread, snapshots));
  snapshots->has_thread = true;
  return NULL;
}

static void join_thread(pd_snapshots *snapshots) {
  pthread_mutex_lock(&snapshots->mutex);
  snapshots->is_finishing = true;
  pthread_cond_signal(&snapshots->changed);
  pthread_mutex_unlock(&snapshots->mutex);
  if (snapshots->has_thread) pthread_join(snapshots->thread, NULL);
  snapshots->has_thread = false;
}

pd_status *pd_snapshots_finish(pd_snapshots *snapshots) {
  join_thread(snapshots);
  return pd_status_prefix(take_now(snapshots),
                          "the last snapshot failed, and the updates since the one before are lost%s",
                          snapshots->keeper.wal ? ", unless the write-ahead log has them" : "");
}

void pd_snapshots_free(pd_snapshots *snapshots) {
  if (!snapshots) return;
  join_thread(snapshots);
  pd_keeper_close(&snapshots->keeper);
  pd_notes_destroy(&snapshots->notes);
  pd_saved_clear(&snapshots->newest);
  pd_status_release(snapshots->stats.last_failure);
  pd_state_dir_close(&snapshots->dir);
  pthread_cond_destroy(&snapshots->changed);
  pthread_mutex_destroy(&snapshots->mutex);
  pd_free(snapshots);
}
