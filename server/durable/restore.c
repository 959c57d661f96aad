#include "server/durable/restore.h"

#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/embedding/keys.h"
#include "server/durable/caught_up.h"
#include "server/durable/reshard.h"

typedef struct restore_job {
  const pd_state_owner *owner;
  const pd_restore_spec *spec;
  size_t count;  // of sources
  pd_loader *loaders;
  pd_state_dir *dirs;          // They keep the sources' daemons from starting meanwhile.
  pd_state_dir *scratch_dirs;  // see caught_up.h
} restore_job;

// ---- Settings ----

// Takes the next path from a list with commas. Returns an empty one at the end.
static pd_bytes take_source(pd_bytes *sources) {
  pd_bytes path = {0};
  while (sources->size && !path.size) path = pd_text_trim(pd_text_take(sources, ','));
  return path;
}

static size_t count_sources(const char *sources) {
  size_t count = 0;
  for (pd_bytes rest = pd_bytes_of(sources); take_source(&rest).size;) count++;
  return count;
}

pd_status *pd_restore_spec_parse(const char *sources, const char *reshard, pd_restore_spec *out_spec) {
  *out_spec = (pd_restore_spec){.sources = sources};
  PD_REQUIRE(sources || !reshard,
             "--reshard needs --restore-from, with the state of each of the old daemons");
  PD_REQUIRE(!sources || count_sources(sources), "--restore-from names no directory");
  PD_REQUIRE(reshard || !sources || count_sources(sources) == 1,
             "--restore-from names several daemons, so --reshard must say which shard this one becomes");
  if (!reshard) return NULL;
  pd_bytes rest = pd_bytes_of(reshard), first = pd_text_take(&rest, '/');
  uint64_t shard, count;
  PD_REQUIRE(pd_text_to_number(pd_text_trim(first), PD_MAX_SHARDS, &shard) &&
                 pd_text_to_number(pd_text_trim(rest), PD_MAX_SHARDS, &count) && shard < count,
             "--reshard must be this daemon's shard, from 0, and a count of at most %d, as in 0/3; not '%s'",
             PD_MAX_SHARDS, reshard);
  out_spec->shard = (int)shard;
  out_spec->shard_count = (int)count;
  return NULL;
}

pd_status *pd_restore_check_apart(const pd_restore_spec *spec, const char *state_dir) {
  pd_status *status = NULL;
  for (pd_bytes name, rest = pd_bytes_of(spec->sources); !status && (name = take_source(&rest)).size;) {
    char *path = pd_strdup(name), *parent = path ? pd_format("%s/..", path) : NULL;
    if (!parent) {
      status = pd_out_of_memory();
    } else if (pd_file_is_same(path, state_dir) || pd_file_is_same(parent, state_dir)) {
      status = pd_invalid(
          "--restore-from %s needs a new --state-dir, since one that has snapshots loads its own", path);
    }
    pd_free(parent);
    pd_free(path);
  }
  return status;
}

// ---- Sources ----

// A snapshot's own folder is taken as it is, and leaves the tail zeroed.
static pd_status *open_source(const pd_state_owner *owner, const char *path, pd_state_dir *dir,
                              pd_loader *loader, pd_wal_tail *tail) {
  char *manifest = pd_format("%s/" PD_MANIFEST_NAME, path);
  if (!manifest) return pd_out_of_memory();
  bool is_snapshot = access(manifest, F_OK) == 0;
  pd_free(manifest);
  if (is_snapshot) return pd_loader_open(loader, owner, path);
  PD_TRY(pd_state_dir_open(path, PD_STATE_DIR_READ, dir));
  if (dir->count) PD_TRY(pd_loader_open(loader, owner, PD_FOLDER(dir, dir->numbers[dir->count - 1])));
  PD_TRY(pd_wal_tail_open(tail, dir->path, loader->saved.manifest, UINT64_MAX));
  if (!dir->count && (dir->has_been_used || !tail->first.version))
    return pd_error(PD_NOT_FOUND, "%s has no snapshot", path);
  return pd_wal_tail_check_reach(tail, dir->path);
}

// Without resharding this takes all of the source. With it, it leaves the source's loader open.
static pd_status *take_source_at(restore_job *job, size_t index, const char *path) {
  pd_loader *loader = &job->loaders[index];
  pd_wal_tail tail = {0};
  pd_status *status = open_source(job->owner, path, &job->dirs[index], loader, &tail);
  if (!status) pd_log(PD_LOG_INFO, "restoring from %s", loader->folder ? loader->folder : path);
  if (!status && !job->spec->shard_count) {
    status = pd_load_and_replay(job->owner, loader, &tail);
  } else if (!status && (tail.end > tail.start || !loader->folder)) {
    status = pd_catch_up(job->owner, loader, &tail, job->spec->scratch_in, index, &job->scratch_dirs[index]);
  }
  pd_wal_tail_close(&tail);
  return status;
}

// ---- All of it ----

static pd_status *restore_all(restore_job *job) {
  pd_bytes rest = pd_bytes_of(job->spec->sources);
  for (size_t i = 0; i < job->count; i++) {
    char *path = pd_strdup(take_source(&rest));
    pd_status *status = path ? take_source_at(job, i, path) : pd_out_of_memory();
    pd_free(path);
    PD_TRY(status);
  }
  if (!job->spec->shard_count) return NULL;
  return pd_reshard(job->owner, job->loaders, job->count, job->spec->shard, job->spec->shard_count,
                    job->spec->accepts_loss);
}

pd_status *pd_restore(const pd_state_owner *owner, const pd_restore_spec *spec) {
  restore_job job = {.owner = owner, .spec = spec, .count = count_sources(spec->sources)};
  job.loaders = pd_calloc(job.count, sizeof *job.loaders);
  job.dirs = pd_calloc(job.count, sizeof *job.dirs);
  job.scratch_dirs = pd_calloc(job.count, sizeof *job.scratch_dirs);
  if (!job.loaders || !job.dirs || !job.scratch_dirs) {
    pd_free(job.scratch_dirs);
    pd_free(job.loaders);
    pd_free(job.dirs);
    return pd_out_of_memory();
  }
  pd_begin_loading();
  pd_status *status = restore_all(&job);
  for (size_t i = 0; i < job.count; i++) {
    pd_loader_close(&job.loaders[i]);
    pd_state_dir_close(&job.dirs[i]);
    pd_state_dir_remove(&job.scratch_dirs[i]);
  }
  pd_free(job.scratch_dirs);
  pd_free(job.loaders);
  pd_free(job.dirs);
  // Less is tolerated than at a restart, so that what is taken over here can be loaded again.
  return pd_status_prefix(pd_end_loading(status, pd_memory_budget() / 32), "--restore-from");
}
