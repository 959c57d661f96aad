// A mirror gets no pushes and has no `max_age`, so its count of pushes is free to serve as the marks.
#include "server/store/embedding/mirror.h"

#include "common/embedding/keys.h"
#include "server/store/embedding/passage.h"

enum { LOOKED_AT_PER_LOCK = 1024 };

static bool reads_unknown_keys_alike(const pd_embedding_config *a, const pd_embedding_config *b) {
  return a->initializer == b->initializer && a->seed == b->seed && a->init_mean == b->init_mean &&
         a->init_scale == b->init_scale && a->admit_after == b->admit_after;
}

pd_status *pd_mirror_take_settings(pd_embedding *mirror, const pd_embedding_config *config, int64_t step) {
  pthread_mutex_lock(&mirror->mutex);
  mirror->header.clocks.step = step;
  pd_embedding_config wanted = mirror->header.config;
  pthread_mutex_unlock(&mirror->mutex);
  if (reads_unknown_keys_alike(&wanted, config)) return NULL;
  pd_embedding_take_initializer(config, &wanted);
  wanted.admit_after = config->admit_after;
  PD_TRY(pd_embedding_check_settings(&wanted));

  pd_passage passage = {.table = mirror, .may_block = true};
  PD_TRY(pd_passage_begin(&passage));
  pd_embedding_take_initializer(config, &mirror->header.config);
  mirror->header.config.admit_after = config->admit_after;
  pd_passage_set_out(&passage);
  pd_passage_move(&passage, 0, passage.set->stripe_count);
  pd_embedding_take_initializer(config, &passage.set->config);
  pd_passage_end(&passage);
  return NULL;
}

void pd_mirror_count_incomplete_shard(pd_embedding *mirror, bool is_incomplete) {
  mirror->incomplete_shards += is_incomplete ? 1 : -1;
}

pd_status *pd_mirror_lacks_rows(void) {
  return pd_error(
      PD_RESOURCE_EXHAUSTED,
      "this follower could not take all rows of the table, so it serves only keys that it has. Its log "
      "says why: give it a larger --memory-budget or another --follow-dtype");
}

pd_status *pd_mirror_mark(pd_embedding *mirror, uint32_t *out_mark) {
  pd_passage passage = {.table = mirror, .may_block = true};
  PD_TRY(pd_passage_begin(&passage));
  do {
    *out_mark = (uint32_t)++mirror->header.clocks.pushes;
  } while (!*out_mark);
  pd_passage_set_out(&passage);
  pd_passage_end(&passage);
  return NULL;
}

// Removals move records only downwards, so going from the top misses none.
static int64_t drop_in_stripe(pd_stripe *stripe, const uint32_t *marks, uint32_t shard_count) {
  const pd_shelf *shelf = &stripe->shelves[PD_EMBEDDING_ROWS];
  int64_t dropped = 0;
  for (uint32_t number = UINT32_MAX; number;) {
    pd_stripe_lock_to_write(stripe);
    number = PD_MIN(number, shelf->count);
    for (uint32_t left = PD_MIN(number, LOOKED_AT_PER_LOCK); left; left--) {
      const pd_record *record = pd_shelf_record(shelf, --number);
      uint32_t mark = marks[pd_key_shard(record->key, shard_count)];
      if (!mark || pd_stripe_age_of(stripe, record) <= stripe->rules.now - mark) continue;
      pd_stripe_remove_key(stripe, PD_EMBEDDING_ROWS, record->key);
      dropped++;
    }
    pd_stripe_unlock(stripe);
  }
  return dropped;
}

int64_t pd_mirror_drop_stale_rows(pd_embedding *mirror, const uint32_t *marks, uint32_t shard_count) {
  pd_stripe_set *set = pd_embedding_retain_set(mirror);
  int64_t dropped = 0;
  for (uint32_t i = 0; i < set->stripe_count; i++)
    dropped += drop_in_stripe(&set->stripes[i], marks, shard_count);
  pd_stripe_set_release(set);
  return dropped;
}
