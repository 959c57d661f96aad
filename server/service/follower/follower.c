#include "common/base/alloc.h"
#include "common/base/log_limit.h"
#include "server/service/follower/state.h"

static const char *source_of(const pd_follower *follower) {
  return follower->options.save ? follower->options.save : follower->options.addresses;
}

// ---- For other threads ----

static int64_t lag_of(const pd_follower *follower) {
  int64_t complete_at = follower->complete_at;
  return pd_now() - complete_at;
}

static bool is_ready(const pd_follower *follower) {
  return follower->has_caught_up &&
         (!follower->options.max_lag || lag_of(follower) <= follower->options.max_lag);
}

pd_follower_stats pd_follower_stats_of(pd_follower *follower) {
  pthread_mutex_lock(&follower->mutex);
  pd_follower_stats stats = {.source = source_of(follower),
                             .is_of_save = follower->options.save != NULL,
                             .is_ready = is_ready(follower),
                             .lag = lag_of(follower),
                             .counts = follower->counts,
                             .trouble = pd_status_retain(follower->trouble)};
  pthread_mutex_unlock(&follower->mutex);
  return stats;
}

pd_status *pd_follower_check_ready(pd_follower *follower) {
  if (PD_LIKELY(is_ready(follower))) return NULL;
  pd_status *trouble = pd_follower_stats_of(follower).trouble;
  pd_status *status = pd_error(
      PD_UNAVAILABLE, "this follower %s%s%s",
      follower->has_caught_up ? "is further behind than its --follow-max-lag" : "has not caught up yet",
      trouble ? ": " : "", trouble ? pd_status_message(trouble) : "");
  pd_status_release(trouble);
  return status;
}

static pd_status *check_gate(const pd_follower_gate *gate) {
  return pd_follower_check_ready(PD_CONTAINER_OF((pd_follower_gate *)gate, pd_follower, gate));
}

// ---- For its thread ----

// A trouble that goes on may have new figures in its text each time, so only its kind counts.
static void log_change_of_trouble(const pd_status *before, const pd_status *now) {
  static pd_log_limit limit;
  if (pd_status_code(before) == pd_status_code(now)) return;
  if (now) {
    pd_log_limited(&limit, PD_LOG_WARNING, "the follower cannot keep up: %s", pd_status_message(now));
  } else {
    pd_log_limited(&limit, PD_LOG_INFO, "nothing is in the follower's way any more");
  }
}

void pd_follower_publish(pd_follower *follower, int64_t complete_at, pd_follower_counts counts,
                         pd_status *trouble) {
  log_change_of_trouble(follower->trouble, trouble);
  pthread_mutex_lock(&follower->mutex);
  follower->counts = counts;
  pd_replace_trouble(&follower->trouble, trouble);
  pthread_mutex_unlock(&follower->mutex);
  if (!complete_at) return;
  follower->complete_at = complete_at;
  if (atomic_exchange(&follower->has_caught_up, true)) return;
  pd_log(PD_LOG_INFO, "the follower has caught up after %.1f s, and serves %zu tables",
         (double)(pd_now() - follower->started_at) / PD_SECOND, (size_t)counts.tables);
}

void pd_follower_wait(pd_follower *follower, int64_t duration) {
  pthread_mutex_lock(&follower->mutex);
  if (duration > 0 && !follower->answered_places.first && !pd_cancel_reason(&follower->stopping))
    pd_condition_wait_for(&follower->wake, &follower->mutex, duration);
  pthread_mutex_unlock(&follower->mutex);
}

static void *run(void *context) {
  pd_follower *follower = context;
  if (follower->options.save) {
    pd_follow_save(follower);
  } else {
    pd_follow_daemons(follower);
  }
  return NULL;
}

// ---- Life ----

pd_status *pd_follower_new(const pd_follower_options *options, pd_follower **out_follower) {
  pd_follower *follower = *out_follower = pd_malloc(sizeof *follower);
  if (!follower) return pd_out_of_memory();
  int64_t now = pd_now();
  *follower = (pd_follower){.gate = {check_gate},
                            .options = *options,
                            .started_at = now,
                            .complete_at = now,
                            .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&follower->wake);
  pd_cancel_init(&follower->stopping);
  pd_table_service_make_read_only(options->tables, &follower->gate);
  PD_TRY(pd_scope_new(0, &follower->scope));
  pd_log(PD_LOG_INFO, "this daemon is a read-only follower of %s", source_of(follower));
  PD_TRY(pd_thread_start(&follower->thread, "pd-follower", run, follower));
  follower->has_thread = true;
  return NULL;
}

void pd_follower_free(pd_follower *follower) {
  if (!follower) return;
  pd_cancel_fire(&follower->stopping, pd_error(PD_CANCELLED, "the follower is stopping"));
  if (follower->scope) pd_scope_cancel(follower->scope);
  pthread_mutex_lock(&follower->mutex);
  pthread_cond_signal(&follower->wake);
  pthread_mutex_unlock(&follower->mutex);
  if (follower->has_thread) pthread_join(follower->thread, NULL);
  pd_scope_free(follower->scope);
  pd_status_release(follower->trouble);
  pd_cancel_destroy(&follower->stopping);
  pthread_cond_destroy(&follower->wake);
  pthread_mutex_destroy(&follower->mutex);
  pd_free(follower);
}
