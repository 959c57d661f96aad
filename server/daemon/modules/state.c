// Durable state. It is loaded before any port opens, and saved for the last time once nothing runs.
#include "common/base/alloc.h"
#include "server/daemon/modules/stop_guard.h"
#include "server/runtime/runtime.h"
#include "server/service/native/service.h"
#include "server/service/native/snapshot_call.h"
#include "server/store/growth.h"

// ---- Loading, and the last snapshot ----

static pd_status *check(const pd_daemon *daemon) {
  const pd_settings *settings = &daemon->settings;
  pd_restore_spec restore;
  PD_TRY(pd_restore_spec_parse(settings->restore_from, settings->reshard, &restore));
  return restore.sources && settings->state_dir ? pd_restore_check_apart(&restore, settings->state_dir)
                                                : NULL;
}

static pd_status *load(pd_daemon *daemon) {
  const pd_settings *settings = &daemon->settings;
  const pd_runtime *runtime = daemon->runtime;
  pd_snapshot_options options = {
      .owner = {runtime->store, runtime->job, runtime->task, runtime->device_count, runtime->file_pool},
      .state_dir = settings->state_dir,
      .interval = settings->snapshot_interval,
      .keep = settings->snapshot_keep,
      .wal_mode = (pd_wal_mode)settings->wal,
      .wal_interval = settings->wal_interval,
      .wal_limit = PD_MIN(settings->wal_limit, SIZE_MAX / 2),
      .stopping = &daemon->stopping};
  PD_TRY(pd_restore_spec_parse(settings->restore_from, settings->reshard, &options.restore));
  options.restore.accepts_loss = settings->reshard_accept_loss;
  if (options.state_dir) return pd_snapshots_open(&options, &daemon->snapshots);
  return options.restore.sources ? pd_restore(&options.owner, &options.restore) : NULL;
}

pd_status *pd_daemon_save_last(pd_daemon *daemon) {
  static bool has_tried;
  static pd_status *outcome;
  if (!has_tried && daemon->snapshots && daemon->ready) outcome = pd_snapshots_finish(daemon->snapshots);
  has_tried = true;
  return pd_status_retain(outcome);
}

static pd_status *save(pd_daemon *daemon) {
  pd_stop_guard_watch(NULL, 0);
  pd_status *status = pd_daemon_save_last(daemon);
  pd_snapshots_free(daemon->snapshots);
  return status;
}

const pd_module pd_state_module = {.check = check, .start = load, .stop = save};

// ---- Snapshots while it serves ----

static pd_status *start_snapshots(pd_daemon *daemon) {
  pd_native_graphs *graphs = &daemon->native->native.graphs;
  graphs->keeps_sources = daemon->snapshots != NULL;
  // Compiling a graph takes copies of it for a moment, for which there was room before the daemon filled.
  pd_set_overdraft(pd_memory_budget());
  pd_status *status = pd_register_loaded_graphs(graphs);
  pd_set_overdraft(0);
  PD_TRY(status);
  pd_growth_make_room_for_calls();
  PD_TRY(pd_add_snapshot_call(daemon->server, daemon->snapshots));
  return daemon->snapshots ? pd_snapshots_start(daemon->snapshots) : NULL;
}

static pd_status *note_stop(pd_daemon *daemon) {
  if (daemon->snapshots) pd_snapshots_note_stop(daemon->snapshots);
  return NULL;
}

const pd_module pd_snapshots_module = {.start = start_snapshots, .stop = note_stop};
