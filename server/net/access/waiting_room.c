#include "server/net/access/waiting_room.h"

#include "common/base/alloc.h"
#include "common/base/system.h"

// While somebody waits, the thread looks this often for answers from DNS.
#define REVIEW_INTERVAL (10 * PD_MILLISECOND)
// This keeps a large cluster to 100 lookups a second.
#define TIME_PER_NAME (10 * PD_MILLISECOND)

// More than there can be waiters, so one is always free to be reused.
enum { REMEMBERED_ADDRESSES = 2 * PD_MAX_WAITERS };

typedef struct pd_unknown_address {
  pd_ip address;
  int64_t first_call, last_call;  // both are 0 in an unused entry
  int waiter_count;
} unknown_address;

struct pd_waiting_room {
  pd_hosts *hosts;
  pd_waiting_times times;
  pthread_t thread;

  pthread_mutex_t mutex;  // guards the rest
  pthread_cond_t changed;
  pd_list waiters;
  bool wants_lookups;  // somebody has waited since the last round began
  bool is_closed;
  unknown_address addresses[REMEMBERED_ADDRESSES];
};

// ---- Waiting ----

// An address that has long been quiet starts afresh, since it may belong to a new pod by now.
static unknown_address *note_call_locked(pd_waiting_room *room, const pd_ip *address, int64_t now) {
  unknown_address *quietest = NULL;
  for (unknown_address *entry = room->addresses; entry < room->addresses + REMEMBERED_ADDRESSES; entry++) {
    if (entry->last_call && pd_ip_equal(&entry->address, address)) {
      if (now - entry->last_call > room->times.lag) entry->first_call = now;
      entry->last_call = now;
      return entry;
    }
    if (!entry->waiter_count && (!quietest || entry->last_call < quietest->last_call)) quietest = entry;
  }
  if (quietest) *quietest = (unknown_address){.address = *address, .first_call = now, .last_call = now};
  return quietest;
}

bool pd_waiting_room_enter(pd_waiting_room *room, pd_waiter *waiter) {
  pthread_mutex_lock(&room->mutex);
  waiter->came_at = pd_now();
  waiter->history = note_call_locked(room, &waiter->address, waiter->came_at);
  bool has_entered = !room->is_closed && room->waiters.count < PD_MAX_WAITERS && waiter->history &&
                     waiter->history->waiter_count < PD_MAX_WAITERS_PER_ADDRESS;
  if (has_entered) {
    waiter->history->waiter_count++;
    pd_list_append(&room->waiters, &waiter->link);
    room->wants_lookups = true;
    if (room->waiters.count == 1) pthread_cond_signal(&room->changed);
  }
  pthread_mutex_unlock(&room->mutex);
  return has_entered;
}

static void let_go_locked(pd_waiting_room *room, pd_waiter *waiter, pd_waiting_outcome outcome,
                          const char *unresolved) {
  pd_list_remove(&room->waiters, &waiter->link);
  waiter->history->waiter_count--;
  waiter->on_outcome(waiter, outcome, unresolved);
}

// `progress` is from before this call, so that a lookup which it counts has its addresses in the set.
static void review_locked(pd_waiting_room *room, pd_waiter *waiter, const pd_hosts_progress *progress) {
  if (pd_hosts_contain(room->hosts, &waiter->address)) {
    waiter->history->last_call = 0;
    let_go_locked(room, waiter, PD_WAITER_FOUND, NULL);
    return;
  }
  int64_t now = pd_now(), since_first_call = now - waiter->history->first_call;
  bool is_looked_up = progress->fresh_since >= waiter->came_at;
  // A name without an address is a sign that DNS is behind, so it is worth a longer wait.
  int64_t hold = progress->unresolved ? room->times.lag : room->times.hold;
  bool is_worth_waiting = !is_looked_up || since_first_call < hold;
  if (is_worth_waiting && now - waiter->came_at < waiter->patience) {
    room->wants_lookups = true;
    return;
  }
  bool may_lag = !is_looked_up || progress->unresolved || since_first_call < room->times.lag;
  let_go_locked(room, waiter, may_lag ? PD_WAITER_UNSURE : PD_WAITER_STRANGER, progress->unresolved);
}

static void *attend(void *context) {
  pd_waiting_room *room = context;
  int64_t next_possible_round = 0, next_routine_round = 0;
  pthread_mutex_lock(&room->mutex);
  while (!room->is_closed) {
    pd_hosts_progress progress = pd_hosts_progress_of(room->hosts);
    PD_LIST_EACH (link, &room->waiters)
      review_locked(room, PD_CONTAINER_OF(link, pd_waiter, link), &progress);

    int64_t now = pd_now(), next_round = room->wants_lookups ? next_possible_round : next_routine_round;
    if (now < next_round) {
      pd_condition_wait_for(&room->changed, &room->mutex,
                            room->waiters.count ? REVIEW_INTERVAL : next_round - now);
      continue;
    }
    next_possible_round = now + PD_MAX(room->times.between_lookups, (int64_t)progress.names * TIME_PER_NAME);
    next_routine_round = PD_MAX(now + room->times.address_life, next_possible_round);
    room->wants_lookups = false;
    pthread_mutex_unlock(&room->mutex);
    pd_hosts_refresh(room->hosts);
    pthread_mutex_lock(&room->mutex);
  }
  pthread_mutex_unlock(&room->mutex);
  return NULL;
}

size_t pd_waiting_room_count(pd_waiting_room *room) {
  pthread_mutex_lock(&room->mutex);
  size_t count = room->waiters.count;
  pthread_mutex_unlock(&room->mutex);
  return count;
}

// ---- Life ----

pd_status *pd_waiting_room_new(pd_hosts *hosts, const pd_waiting_times *times, pd_waiting_room **out_room) {
  pd_waiting_room *room = pd_malloc(sizeof *room);
  if (!room) return pd_out_of_memory();
  *room = (pd_waiting_room){.hosts = hosts, .times = *times, .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&room->changed);
  pd_status *status = pd_thread_start(&room->thread, "pd-access", attend, room);
  if (status) {
    pd_free(room);
    return status;
  }
  *out_room = room;
  return NULL;
}

void pd_waiting_room_close(pd_waiting_room *room) {
  pthread_mutex_lock(&room->mutex);
  room->is_closed = true;
  PD_LIST_EACH (link, &room->waiters)
    let_go_locked(room, PD_CONTAINER_OF(link, pd_waiter, link), PD_WAITER_UNSURE, NULL);
  pthread_cond_signal(&room->changed);
  pthread_mutex_unlock(&room->mutex);
}

void pd_waiting_room_free(pd_waiting_room *room) {
  if (!room) return;
  pd_waiting_room_close(room);
  pthread_join(room->thread, NULL);
  pthread_cond_destroy(&room->changed);
  pthread_mutex_destroy(&room->mutex);
  pd_free(room);
}
