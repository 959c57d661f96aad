// Appending to the log, and waiting for it; see wal.h.
#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "server/durable/wal/state.h"

pd_status *pd_wal_new(const pd_wal_options *options, pd_wal **out_wal) {
  pd_wal *wal = *out_wal = pd_malloc(sizeof *wal);
  if (!wal) return pd_out_of_memory();
  *wal = (pd_wal){.options = *options,
                  .ring_blocks = PD_MAX(options->buffer_bytes, PD_BLOCK_MIN_SIZE) / PD_WAL_BLOCK_SIZE,
                  .file = {.descriptor = -1},
                  .mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                  .has_progress = PTHREAD_COND_INITIALIZER,
                  .alarm = UINT64_MAX,
                  .has_failed = true};
  pd_condition_init(&wal->has_work);
  wal->ring = pd_block_alloc(wal->ring_blocks * sizeof *wal->ring);
  if (!wal->ring) return pd_out_of_memory();
  PD_TRY(pd_pool_new("pd-wal-answer", 1, &wal->answerer));
  PD_TRY(pd_thread_start(&wal->writer, "pd-wal", pd_wal_run_writer, wal));
  wal->has_writer = true;
  return NULL;
}

void pd_wal_free(pd_wal *wal) {
  if (!wal) return;
  pthread_mutex_lock(&wal->mutex);
  wal->is_stopping = true;
  pthread_cond_signal(&wal->has_work);
  pthread_mutex_unlock(&wal->mutex);
  if (wal->has_writer) pthread_join(wal->writer, NULL);
  pd_pool_free(wal->answerer);
  pd_segment_close(&wal->file);
  if (wal->ring) pd_block_free(wal->ring, wal->ring_blocks * sizeof *wal->ring);
  pd_status_release(wal->refusal);
  pd_status_release(wal->last_failure);
  pthread_cond_destroy(&wal->has_work);
  pthread_cond_destroy(&wal->has_progress);
  pthread_mutex_destroy(&wal->mutex);
  pd_free(wal);
}

pd_wal_mode pd_wal_mode_of(const pd_wal *wal) {
  return wal->options.mode;
}

// ---- Failing ----

static bool needs_mending_locked(const pd_wal *wal) {
  return wal->mended_drops != wal->drops;
}

// With a timer the lost changes have been answered, so they stay in memory, and calls may see them.
static uint64_t count_drop_locked(pd_wal *wal) {
  wal->drops++;
  wal->holds_calls_back = wal->options.mode == PD_WAL_SYNC;
  return wal->reserved + 1;
}

void pd_wal_set_refusal_locked(pd_wal *wal, pd_status *cause) {
  pd_status *refusal = NULL;
  if (cause) {
    // The cause's own code could mean something else to a client, such as a missing table.
    refusal = pd_error(pd_status_code(cause) == PD_RESOURCE_EXHAUSTED ? PD_RESOURCE_EXHAUSTED : PD_INTERNAL,
                       "changes are refused, because the write-ahead log cannot take them: %s",
                       pd_status_message(cause));
    pd_status_release(cause);
  }
  if (refusal) pd_log(PD_LOG_ERROR, "%s", pd_status_message(refusal));
  if (!refusal && wal->refusal) pd_log(PD_LOG_INFO, "the write-ahead log takes changes again");
  if (refusal && !wal->refusal) wal->refusing_spells++;
  pd_status_release(wal->refusal);
  wal->refusal = refusal;
  wal->refuses = refusal != NULL;
}

void pd_wal_fail_locked(pd_wal *wal, pd_status *cause) {
  count_drop_locked(wal);
  if (wal->has_failed) {
    pd_status_release(cause);
    return;
  }
  wal->has_failed = true;
  pd_wal_set_refusal_locked(wal, cause);
  pd_status_release(wal->last_failure);
  wal->last_failure = pd_status_retain(wal->refusal);
  wal->lost_from = wal->durable;
  wal->failures++;
  pd_wal_wake_locked(wal);
}

// A batch may be on its way to the disk. Its calls must not be told that they failed, so this waits for it.
uint64_t pd_wal_fail(pd_wal *wal, pd_status *cause) {
  pthread_mutex_lock(&wal->mutex);
  wal->is_about_to_fail = true;
  while (wal->is_writing) pthread_cond_wait(&wal->has_progress, &wal->mutex);
  wal->is_about_to_fail = false;
  pd_wal_fail_locked(wal, cause);
  uint64_t position = wal->reserved + 1;
  pthread_mutex_unlock(&wal->mutex);
  wal->options.on_news(wal->options.context);
  return position;
}

void pd_wal_refuse_at_start(pd_wal *wal, pd_status *cause) {
  pthread_mutex_lock(&wal->mutex);
  pd_wal_set_refusal_locked(wal, cause);
  wal->last_failure = pd_status_retain(wal->refusal);
  pthread_mutex_unlock(&wal->mutex);
}

void pd_wal_note_mended(pd_wal *wal, uint64_t drops) {
  pthread_mutex_lock(&wal->mutex);
  wal->mended_drops = drops;
  if (!needs_mending_locked(wal)) {
    wal->end = wal->durable;
    wal->holds_calls_back = false;
    pd_wal_wake_locked(wal);
  }
  pthread_mutex_unlock(&wal->mutex);
}

// ---- Appending ----

pd_status *pd_wal_admit(pd_wal *wal, size_t bytes, bool may_block) {
  if (PD_UNLIKELY(wal->refuses)) {
    pthread_mutex_lock(&wal->mutex);
    pd_status *refusal = pd_status_retain(wal->refusal);
    pthread_mutex_unlock(&wal->mutex);
    return refusal;
  }
  // The last quarter is for the appends of other threads that have been admitted meanwhile.
  bool fits = pd_wal_backlog(wal) + bytes <= pd_wal_capacity(wal) - pd_wal_full_batch(wal);
  return may_block || fits ? NULL : pd_would_block();
}

static pd_wal_block *block_at(const pd_wal *wal, uint64_t position) {
  return &wal->ring[pd_wal_ring_index(wal, position / PD_WAL_PAYLOAD_SIZE)];
}

static bool has_room_at(const pd_wal *wal, uint64_t position) {
  return position < wal->durable + pd_wal_capacity(wal);
}

// Returns false if the log has failed.
static bool wait_for_room(pd_open_append *append) {
  pd_wal *wal = append->wal;
  pthread_mutex_lock(&wal->mutex);
  append->filled = append->position;
  pthread_cond_signal(&wal->has_work);
  while (!wal->has_failed && !has_room_at(wal, append->position))
    pthread_cond_wait(&wal->has_progress, &wal->mutex);
  bool has_failed = wal->has_failed;
  pthread_mutex_unlock(&wal->mutex);
  return !has_failed;
}

static void copy_into_ring(pd_record_sink *sink, const void *bytes, size_t size) {
  pd_open_append *append = PD_CONTAINER_OF(sink, pd_open_append, sink);
  for (size_t done = 0; done < size;) {
    if (!has_room_at(append->wal, append->position) && !wait_for_room(append)) return;
    size_t offset = append->position % PD_WAL_PAYLOAD_SIZE;
    size_t count = PD_MIN(size - done, PD_WAL_PAYLOAD_SIZE - offset);
    pd_wal_block *block = block_at(append->wal, append->position);
    memcpy(block->payload + offset, (const char *)bytes + done, count);
    if (count == PD_WAL_PAYLOAD_SIZE) {
      // The bytes are in this core's cache, and the writer would have to fetch them.
      block->checksum = pd_wal_payload_checksum(block);
      block->number = PD_BLOCK_IS_SUMMED;
    }
    done += count;
    append->position += count;
  }
}

// Returns the end of the reserved place.
static uint64_t reserve_locked(pd_wal *wal, pd_open_append *append, uint64_t size) {
  // An empty ring is filled from its start again, which is likely to be in the processor's cache.
  if (wal->reserved == wal->durable && !wal->open_appends.first)
    wal->ring_start = wal->reserved / PD_WAL_PAYLOAD_SIZE;
  append->position = append->filled = wal->reserved;
  pd_list_append(&wal->open_appends, &append->link);
  wal->records++;
  uint64_t end = append->position + size;
  wal->reserved = end;
  wal->end = end;
  return end;
}

static void end_append(pd_wal *wal, pd_open_append *append) {
  int64_t now = pd_now();
  pthread_mutex_lock(&wal->mutex);
  pd_list_remove(&wal->open_appends, &append->link);
  if (!wal->waiting_since && wal->end > wal->batch_end) wal->waiting_since = now;
  // A writer that dozes wakes soon enough by itself.
  if (wal->writer_needs_signal || pd_wal_backlog(wal) >= pd_wal_full_batch(wal))
    pthread_cond_signal(&wal->has_work);
  pthread_mutex_unlock(&wal->mutex);
}

uint64_t pd_wal_append(pd_wal *wal, pd_record_encoder *encode, const void *subject, bool is_optional) {
  uint64_t size = pd_record_size(encode, subject);
  pd_open_append append = {.sink = {copy_into_ring}, .wal = wal};
  pthread_mutex_lock(&wal->mutex);
  if (PD_UNLIKELY(wal->has_failed)) {
    uint64_t position = is_optional ? wal->reserved + 1 : count_drop_locked(wal);
    pthread_mutex_unlock(&wal->mutex);
    if (!is_optional) wal->options.on_news(wal->options.context);
    return position;
  }
  uint64_t end = reserve_locked(wal, &append, sizeof size + size);
  pthread_mutex_unlock(&wal->mutex);
  copy_into_ring(&append.sink, &size, sizeof size);
  encode(&append.sink, subject);
  end_append(wal, &append);
  return end;
}

uint64_t pd_wal_pad_locked(pd_wal *wal) {
  size_t used = wal->reserved % PD_WAL_PAYLOAD_SIZE;
  if (!used) return wal->reserved;
  pd_wal_block *block = block_at(wal, wal->reserved);
  block->padding = (uint32_t)(PD_WAL_PAYLOAD_SIZE - used);
  memset(block->payload + used, 0, block->padding);
  wal->reserved += block->padding;
  return wal->reserved;
}

// ---- Waiting ----

uint64_t pd_wal_end(const pd_wal *wal) {
  return wal->end;
}

uint64_t pd_wal_durable(const pd_wal *wal) {
  return wal->durable;
}

uint64_t pd_wal_failures(const pd_wal *wal) {
  return wal->failures;
}

// A call that has seen two failures is taken to have lost.
static bool is_safe_locked(const pd_wal *wal, const pd_wal_waiter *waiter, uint64_t position) {
  uint64_t failures_since = wal->failures - waiter->failures;
  return failures_since ? failures_since == 1 && position <= wal->lost_from : position <= wal->durable;
}

bool pd_wal_has_kept(pd_wal *wal, const pd_wal_waiter *waiter, uint64_t position) {
  pthread_mutex_lock(&wal->mutex);
  bool is_safe = is_safe_locked(wal, waiter, position);
  pthread_mutex_unlock(&wal->mutex);
  return is_safe;
}

pd_status *pd_wal_is_taking_back(void) {
  return pd_error(PD_UNAVAILABLE, "the daemon is taking back changes that its write-ahead log has lost");
}

// Returns false if the waiter must go on waiting.
static bool settle_locked(const pd_wal *wal, pd_wal_waiter *waiter) {
  bool is_safe = is_safe_locked(wal, waiter, waiter->position);
  if (!is_safe && wal->failures == waiter->failures && !wal->has_failed) return false;
  waiter->status = is_safe ? NULL : pd_status_retain(wal->last_failure);
  return true;
}

static bool must_hold_back(const pd_wal *wal, bool writes) {
  return wal->holds_calls_back || (writes && !wal->refuses && pd_wal_backlog(wal) > pd_wal_capacity(wal) / 2);
}

static pd_wal_waiter *waiter_of(pd_link *link) {
  return PD_CONTAINER_OF(link, pd_wal_waiter, task.link);
}

void pd_wal_wake_locked(pd_wal *wal) {
  pthread_cond_broadcast(&wal->has_progress);
  PD_LIST_EACH (link, &wal->waiters) {
    pd_wal_waiter *waiter = waiter_of(link);
    if (!settle_locked(wal, waiter)) continue;
    pd_list_remove(&wal->waiters, link);
    pd_pool_submit(wal->answerer, &waiter->task, waiter->done);
  }
  while (wal->held_calls.first && !must_hold_back(wal, true)) {
    pd_wal_waiter *waiter = waiter_of(pd_list_pop(&wal->held_calls));
    pd_pool_submit(wal->answerer, &waiter->task, waiter->done);
  }
}

static void want_locked(pd_wal *wal, uint64_t position) {
  if (position <= wal->wanted) return;
  wal->wanted = position;
  pthread_cond_signal(&wal->has_work);
}

void pd_wal_await(pd_wal *wal, pd_wal_waiter *waiter, uint64_t position, void (*done)(pd_task *task)) {
  waiter->position = position;
  waiter->status = NULL;
  waiter->done = done;
  // `failures` is read last, since `durable` jumps over what was lost when the log is resumed.
  bool is_settled =
      wal->options.mode == PD_WAL_TIMER || (position <= wal->durable && waiter->failures == wal->failures);
  if (!is_settled) {
    pthread_mutex_lock(&wal->mutex);
    is_settled = settle_locked(wal, waiter);
    if (!is_settled) {
      pd_list_append(&wal->waiters, &waiter->task.link);
      want_locked(wal, position);
    }
    pthread_mutex_unlock(&wal->mutex);
  }
  if (is_settled) done(&waiter->task);
}

bool pd_wal_hold_back(pd_wal *wal, pd_wal_waiter *waiter, bool writes, void (*done)(pd_task *task)) {
  if (PD_LIKELY(!must_hold_back(wal, writes))) return false;
  waiter->status = NULL;
  waiter->done = done;
  pthread_mutex_lock(&wal->mutex);
  bool is_held = must_hold_back(wal, writes);
  if (is_held) pd_list_append(&wal->held_calls, &waiter->task.link);
  pthread_mutex_unlock(&wal->mutex);
  return is_held;
}

// ---- For its owner ----

uint64_t pd_wal_cut(pd_wal *wal) {
  pthread_mutex_lock(&wal->mutex);
  while (!wal->has_failed && !has_room_at(wal, wal->reserved))
    pthread_cond_wait(&wal->has_progress, &wal->mutex);
  uint64_t position = wal->has_failed ? 0 : pd_wal_pad_locked(wal);
  if (position) {
    wal->cut = position;
    pthread_cond_signal(&wal->has_work);
  }
  pthread_mutex_unlock(&wal->mutex);
  return position;
}

pd_status *pd_wal_flush(pd_wal *wal, uint64_t failures) {
  pthread_mutex_lock(&wal->mutex);
  uint64_t end = wal->end;
  want_locked(wal, end);
  while (!wal->has_failed && (wal->durable < end || wal->cut))
    pthread_cond_wait(&wal->has_progress, &wal->mutex);
  bool has_lost = wal->failures != failures || needs_mending_locked(wal);
  pd_status *status = has_lost ? pd_status_retain(wal->last_failure) : NULL;
  pthread_mutex_unlock(&wal->mutex);
  return status;
}

void pd_wal_set_alarm(pd_wal *wal, uint64_t position) {
  pthread_mutex_lock(&wal->mutex);
  wal->alarm = position;
  pthread_mutex_unlock(&wal->mutex);
}

pd_wal_stats pd_wal_stats_of(pd_wal *wal) {
  pthread_mutex_lock(&wal->mutex);
  bool is_behind = wal->end > wal->durable;
  int64_t since = wal->batch_since ? wal->batch_since : wal->waiting_since;
  pd_wal_stats stats = {.mode = wal->options.mode,
                        .records = wal->records,
                        .written_bytes = wal->written_bytes,
                        .syncs = wal->syncs,
                        .failures = wal->failures,
                        .sync_time = wal->sync_time,
                        .unsynced_bytes = is_behind ? wal->end - wal->durable : 0,
                        .unsynced_for = is_behind && since ? pd_now() - since : 0,
                        .refusal = pd_status_retain(wal->refusal),
                        .refusing_spells = wal->refusing_spells,
                        .has_failed = wal->has_failed,
                        .drops = wal->drops,
                        .needs_mending = needs_mending_locked(wal)};
  pthread_mutex_unlock(&wal->mutex);
  return stats;
}
