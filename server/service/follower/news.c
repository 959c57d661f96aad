// What the source's news of a shard does to the mirror of its table.
#include <inttypes.h>

#include "common/base/log_limit.h"
#include "server/service/follower/state.h"
#include "server/store/embedding/mirror.h"

#define FATE(name) PARAMD__V1__SHARD_NEWS__FATE__##name
// A scan that has failed, for want of memory for instance, costs the source as much as any other.
#define PAUSE_AFTER_FAILED_SCAN (5 * PD_SECOND)
#define BYTES_PER_CHANGE (32 * PD_KIB)  // so that reads never wait for long

static pd_log_limit log_limit;

// Consumes `status`, which may be NULL.
static pd_status *status_at_shard(pd_status *status, const pd_followed_shard *shard) {
  const pd_followed_table *table = shard->table;
  return pd_status_at_shard(status, pd_bytes_of(pd_followed_name(table)), shard->number, table->shard_count);
}

// ---- Rows ----

// Removes the keys if there are no values.
static pd_status *change_mirror(pd_embedding *mirror, const int64_t *keys, size_t count,
                                const float *values) {
  size_t dim = pd_embedding_dim_of(mirror), most = PD_MAX(BYTES_PER_CHANGE / (dim * sizeof(float) + 32), 1);
  pd_status *first_failure = NULL;
  // Rows that it has are kept up to date even if there is no room for new ones.
  for (size_t done = 0; done < count; done += most) {
    pd_embedding_change change = {
        .kind = values ? PD_CHANGE_IMPORT : PD_CHANGE_REMOVE,
        .batch = {.keys = keys + done, .count = PD_MIN(most, count - done), .is_distinct = true},
        .values = values ? values + done * dim : NULL};
    pd_status *status = pd_embedding_check_change(mirror, &change);
    if (!status) status = pd_embedding_apply(mirror, &(pd_embedding_call){.may_block = true}, &change);
    if (first_failure) pd_status_release(status);
    if (!first_failure) first_failure = status;
  }
  return first_failure;
}

// Accepts NULL. The arena of a parsed message aligns its arrays.
static pd_status *set_rows(pd_followed_shard *shard, const Paramd__V1__FollowedRows *rows) {
  if (!rows) return NULL;
  pd_embedding *mirror = shard->table->mirror;
  size_t count = rows->keys.len / sizeof(int64_t);
  PD_REQUIRE(rows->values.len == count * pd_embedding_dim_of(mirror) * sizeof(float),
             "the source has sent %zu bytes of values for %zu keys", rows->values.len, count);
  shard->has_given_rows |= count > 0;
  shard->place->follower->received_rows += count;
  return change_mirror(mirror, (const void *)rows->keys.data, count, (const void *)rows->values.data);
}

static pd_status *take_contents(pd_followed_shard *shard, const Paramd__V1__ShardNews *news) {
  pd_embedding *mirror = shard->table->mirror;
  pd_embedding_config config;
  PD_TRY(pd_mirror_config(shard->place->follower, news->description->settings, &config));
  PD_TRY(pd_mirror_take_settings(mirror, &config, news->description->step));
  PD_TRY(change_mirror(mirror, (const void *)news->removed_keys.data,
                       news->removed_keys.len / sizeof(int64_t), NULL));
  PD_TRY(set_rows(shard, news->changed));
  return set_rows(shard, news->scanned);
}

// ---- Scans ----

static void set_incomplete(pd_followed_shard *shard, bool is_incomplete) {
  if (shard->is_incomplete != is_incomplete)
    pd_mirror_count_incomplete_shard(shard->table->mirror, is_incomplete);
  shard->is_incomplete = is_incomplete;
}

// Consumes `cause`. The mirror now lacks something that only a scan can bring.
static void scan_again_later(pd_followed_shard *shard, pd_status *cause) {
  set_incomplete(shard, true);
  pd_replace_trouble(&shard->trouble, status_at_shard(cause, shard));
  if (shard->scan_cursor != PD_NO_SCAN || !shard->needs_scan)
    shard->scan_not_before = pd_now() + PAUSE_AFTER_FAILED_SCAN;
  shard->scan_cursor = PD_NO_SCAN;
  shard->needs_scan = true;
}

// The source must be listing the shard's changes before a scan begins.
static bool may_begin_scan(const pd_followed_shard *shard, int64_t now) {
  return shard->needs_scan && shard->scan_cursor == PD_NO_SCAN && shard->cursor.list_id && !shard->is_lost &&
         now >= shard->scan_not_before;
}

void pd_followed_shard_prepare(pd_followed_shard *shard, int64_t now) {
  shard->awaits_news = true;
  if (!may_begin_scan(shard, now)) return;
  shard->needs_scan = false;
  shard->scan_cursor = 0;
  shard->scan_began_at = now;
  shard->scan_mark = 0;
  pd_status *status = shard->has_given_rows ? pd_mirror_mark(shard->table->mirror, &shard->scan_mark) : NULL;
  if (status) scan_again_later(shard, status);
}

// A gap in the changes does not cut a scan short, so a follower that is too slow for them still gets
// everything, only later.
static void end_scan(pd_followed_shard *shard) {
  pd_followed_table *table = shard->table;
  table->stale_marks[shard->number] = shard->scan_mark;
  table->has_stale_rows |= shard->scan_mark != 0;
  shard->complete_at = shard->scan_began_at;
  shard->place->follower->scans++;
  set_incomplete(shard, false);
  pd_replace_trouble(&shard->trouble, NULL);
}

// ---- One shard ----

// The source's list of changed keys ended at `list_end` when the place's call was answered.
static void note_progress(pd_followed_shard *shard, uint64_t list_end) {
  if (shard->needs_scan || shard->scan_cursor != PD_NO_SCAN) {
    shard->goal_time = 0;
    return;
  }
  if (shard->goal_time && shard->cursor.offset >= shard->goal_offset) {
    shard->complete_at = shard->goal_time;
    shard->goal_time = 0;
  }
  if (shard->cursor.offset >= list_end) {
    shard->complete_at = shard->place->asked_at;
  } else if (!shard->goal_time) {
    shard->goal_offset = list_end;
    shard->goal_time = shard->place->asked_at;
  }
}

static void take_changes(pd_followed_shard *shard, const Paramd__V1__ShardNews *news) {
  if (news->cursor->list_id != shard->cursor.list_id) shard->scan_cursor = PD_NO_SCAN;
  shard->needs_scan |= news->has_gap;
  shard->cursor = *news->cursor;
  shard->seen = *news->description->position;
  // Neither may point into the answer.
  shard->cursor.base.n_unknown_fields = shard->seen.base.n_unknown_fields = 0;
  pd_status *status = take_contents(shard, news);
  if (status) {
    scan_again_later(shard, status);
  } else if (shard->scan_cursor != PD_NO_SCAN && news->scanned) {
    shard->scan_cursor = PD_MAX(news->scan_cursor, PD_NO_SCAN);
    if (shard->scan_cursor == PD_NO_SCAN) end_scan(shard);
  }
  note_progress(shard, news->list_end);
}

static void hold_lost_shard(pd_followed_shard *shard, const char *what) {
  pd_status *loss =
      pd_error(PD_DATA_LOSS,
               "%s. The follower goes on serving the rows that it has. Restore the source's state, or "
               "accept the loss there; or restart the follower, to hold what the source has now",
               what);
  pd_replace_trouble(&shard->trouble, status_at_shard(loss, shard));
  if (!shard->is_lost) pd_log_limited(&log_limit, PD_LOG_ERROR, "%s", pd_status_message(shard->trouble));
  shard->is_lost = true;
}

static bool is_described_as_followed(const pd_followed_shard *shard, const Paramd__V1__ShardNews *news) {
  const Paramd__V1__TableShard *described = news->description;
  return described && described->settings && described->position && news->cursor &&
         described->shard == shard->number && described->shard_count == shard->table->shard_count &&
         (size_t)described->settings->dim == pd_embedding_dim_of(shard->table->mirror);
}

// Returns whether the shard has more to give at once. Its table may be gone afterwards.
static bool take_news_of_shard(pd_followed_shard *shard, const Paramd__V1__ShardNews *news) {
  pd_follower *follower = shard->place->follower;
  pd_followed_table *table = shard->table;
  bool holds_losses = table->is_served && !follower->options.accepts_loss;
  bool is_there = is_described_as_followed(shard, news);
  if (news->fate == FATE(DELETED) || (!is_there && !holds_losses)) {
    bool was_deleted = news->fate == FATE(DELETED);
    if (table->is_served) {
      pd_log_limited(&log_limit, was_deleted ? PD_LOG_INFO : PD_LOG_WARNING,
                     "dropped the table '%s', which the source has %s", pd_followed_name(table),
                     was_deleted ? "deleted" : "lost");
    }
    pd_followed_table_remove(follower, table);
    return false;
  }
  if (!is_there || (news->fate == FATE(WENT_BACK) && holds_losses)) {
    hold_lost_shard(shard, is_there ? "the source has gone back in time" : "the source has lost it");
    return false;
  }
  if (news->fate != FATE(PRESENT)) {
    pd_log_limited(&log_limit, PD_LOG_WARNING,
                   "shard %" PRIu32
                   " of the table '%s' has gone back in time at the source, and the follower goes with it",
                   shard->number, pd_followed_name(table));
  }
  if (shard->is_lost) pd_replace_trouble(&shard->trouble, NULL);
  shard->is_lost = false;
  take_changes(shard, news);
  return shard->cursor.offset < news->list_end || shard->scan_cursor != PD_NO_SCAN ||
         may_begin_scan(shard, pd_now());
}

// ---- An answer ----

// NULL if it has been dropped since the call began.
static pd_followed_shard *find_asked_shard(const pd_source_place *place, const Paramd__V1__ShardNews *news) {
  pd_followed_table *table = pd_followed_table_find(place->follower, pd_bytes_of_field(news->name));
  if (!table || pd_embedding_identity_of(table->mirror).id != news->table_id ||
      news->shard >= table->shard_count)
    return NULL;
  pd_followed_shard *shard = &table->shards[news->shard];
  return shard->place == place && shard->awaits_news ? shard : NULL;
}

bool pd_follower_take_news(pd_source_place *place, const Paramd__V1__FollowAnswer *answer) {
  bool has_more = false;
  for (size_t i = 0; i < answer->n_news; i++) {
    pd_followed_shard *shard = find_asked_shard(place, answer->news[i]);
    if (!shard) continue;
    shard->awaits_news = false;
    has_more |= take_news_of_shard(shard, answer->news[i]);
  }
  PD_LIST_EACH (link, &place->shards) {
    pd_followed_shard *shard = PD_CONTAINER_OF(link, pd_followed_shard, in_place);
    if (shard->awaits_news) note_progress(shard, shard->cursor.offset);
    shard->awaits_news = false;
  }
  place->answered_as_of = place->asked_at;
  return has_more;
}
