// What the files of this folder share. All of it is for the follower's thread, unless it says otherwise.
#pragma once

#include "client/lib/for_daemon.h"
#include "common/base/system.h"
#include "paramd/v1/follow.pb-c.h"
#include "server/service/follower/follower.h"
#include "server/service/tables/shards.h"

enum { PD_NO_SCAN = -1 };

// A daemon of a fixed list, or a partition.
typedef struct pd_source_place {
  pd_follower *follower;
  uint32_t number;
  pd_list shards;  // of pd_followed_shard, in the order of the next call
  int64_t due_at, listing_due_at;
  int64_t answered_as_of;  // when the last call that was answered began
  bool has_listed;
  pd_status *trouble;

  // The call that is under way, if any.
  pd_source_call *call;
  int64_t asked_at;
  bool asks_for_listing;
  // Under the follower's mutex, once that has ended.
  pd_link in_answered;
  pd_status *outcome;
} pd_source_place;

// One shard of the source.
typedef struct pd_followed_shard {
  pd_link in_place;
  struct pd_followed_table *table;
  uint32_t number;
  pd_source_place *place;  // NULL until one has listed it
  bool awaits_news;        // The call under way asks about it.

  Paramd__V1__TablePosition seen;
  Paramd__V1__ChangeCursor cursor;
  int64_t
      complete_at;  // The mirror has all that the shard had at this pd_now. 0 until its first scan is over.
  // While it is behind: once the cursor has reached the offset, it is complete as of the time.
  uint64_t goal_offset;
  int64_t goal_time;

  bool has_given_rows;
  bool is_incomplete;  // The mirror could not take some of its rows, and no scan has ended since.
  bool needs_scan;     // besides any that is under way
  int64_t scan_not_before;
  int64_t scan_cursor, scan_began_at;
  uint32_t scan_mark;  // 0 if the mirror had none of its rows

  bool is_lost;
  pd_status *trouble;
} pd_followed_shard;

typedef struct pd_followed_table {
  pd_hash_entry by_name;
  pd_link in_follower;
  pd_embedding *mirror;  // a reference; it has the name and the id
  int64_t listed_at;     // first
  bool is_served;        // The mirror is in the store.
  bool has_changed;      // A shard has been listed that has had a change.
  bool has_stale_rows;
  uint32_t *stale_marks;  // for pd_mirror_drop_stale_rows
  uint32_t shard_count;
  pd_followed_shard shards[];
} pd_followed_table;

struct pd_follower {
  // Read-only.
  pd_follower_gate gate;
  pd_follower_options options;
  int64_t started_at;
  pd_scope *scope;  // of the calls to the source
  pthread_t thread;
  bool has_thread;

  pd_list tables;
  pd_hash_table tables_by_name;
  pd_source_place *places;
  uint32_t place_count;
  uint64_t scans, received_rows;

  // For any thread.
  pd_cancel stopping;
  atomic_bool has_caught_up;
  _Atomic int64_t complete_at;  // the earliest of all shards'

  pthread_mutex_t mutex;  // guards the rest
  pthread_cond_t wake;
  pd_list answered_places;
  pd_follower_counts counts;
  pd_status *trouble;
};

static inline const char *pd_followed_name(const pd_followed_table *table) {
  return ((const pd_resource *)table->mirror)->key.name.data;
}

// Consumes `trouble`, which may be NULL.
static inline void pd_replace_trouble(pd_status **place, pd_status *trouble) {
  pd_status_release(*place);
  *place = trouble;
}

// ---- follower.c ----

// Tells the other threads how far it has come. A `complete_at` of 0 means that it has not caught up since it
// last told them. Consumes `trouble`, and logs it if it is new.
void pd_follower_publish(pd_follower *follower, int64_t complete_at, pd_follower_counts counts,
                         pd_status *trouble);

// Returns after `duration`, or when a call has ended, or when the follower stops.
void pd_follower_wait(pd_follower *follower, int64_t duration);

// ---- polling.c and from_save.c. Each runs until the follower stops. ----

void pd_follow_daemons(pd_follower *follower);
void pd_follow_save(pd_follower *follower);

// ---- tables.c ----

bool pd_follower_wants(const pd_follower *follower, pd_bytes name);

// NOT_FOUND, naming a table that was chosen and is not served, if there is one.
PD_MUST_USE pd_status *pd_follower_check_chosen(const pd_follower *follower);

// The config of the mirror of a table with these settings.
PD_MUST_USE pd_status *pd_mirror_config(const pd_follower *follower,
                                        const Paramd__V1__TableSettings *settings,
                                        pd_embedding_config *out_config);

// All followers of a table have the same salt, so that an export can go on at another.
static inline uint64_t pd_mirror_salt(uint64_t table_id) {
  return pd_mix(table_id) | 1;
}

pd_followed_table *pd_followed_table_find(const pd_follower *follower, pd_bytes name);  // or NULL
void pd_followed_table_remove(pd_follower *follower, pd_followed_table *table);

// Follows a shard that the place has listed, unless it does already, or does not want to.
PD_MUST_USE pd_status *pd_follower_take_listed_shard(pd_source_place *place,
                                                     const Paramd__V1__TableShard *listed);

// Drops stale rows, serves the tables that are whole, and publishes how far the follower has come.
void pd_follower_take_stock(pd_follower *follower);

// ---- news.c ----

// Comes before a call asks about the shard.
void pd_followed_shard_prepare(pd_followed_shard *shard, int64_t now);

// Takes all news of an answer of the place. Returns whether there is more to ask for at once.
bool pd_follower_take_news(pd_source_place *place, const Paramd__V1__FollowAnswer *answer);
