// Where a caller from an unknown address waits while the cluster's names are looked up again. Thread-safe.
//
// A new pod can call before DNS has its address, or while caches still have that of the pod before it, and
// until then nothing tells it from a stranger. TensorFlow 2 does not repeat its first calls. So an address is
// at first held, then told to try again, and only after that called a stranger.
//
// The room's thread also decides when names are looked up, so that no number of callers can flood DNS.
//
// Counted from an address's first call, its gRPC calls are held for 30 s, or for 2 minutes while some name
// has no address. One with a deadline is held for three quarters of its time. They then get UNAVAILABLE, up
// to 2 minutes and for as long as some name has no address, and PERMISSION_DENIED after that. A Star
// connection is held for 2 s. At most 256 callers wait, 32 from one address. They cause at most two rounds of
// lookups a second, and 100 names a second.
#pragma once

#include "common/base/list.h"
#include "server/net/access/hosts.h"

typedef struct pd_waiting_room pd_waiting_room;

typedef struct pd_waiting_times {
  int64_t hold;  // from an address's first call: how long its calls wait, if all names have addresses
  int64_t lag;   // from the same moment: how long DNS may be out of date
  int64_t between_lookups;  // the least time between two rounds of lookups; many names lengthen it
  int64_t address_life;     // names are looked up this often even if nobody waits, so old addresses lapse
} pd_waiting_times;

typedef enum pd_waiting_outcome {
  PD_WAITER_FOUND,     // one of the names has its address
  PD_WAITER_UNSURE,    // none has, but DNS may lag
  PD_WAITER_STRANGER,  // all names were looked up after it came, and DNS has had time to catch up
} pd_waiting_outcome;

// Embedded in the caller's own state. Set the first three fields.
typedef struct pd_waiter {
  pd_ip address;
  int64_t patience;
  // Called once, with the room locked, so it must not wait. `unresolved` is a name that has no address, or
  // NULL. It may free the waiter.
  void (*on_outcome)(struct pd_waiter *waiter, pd_waiting_outcome outcome, const char *unresolved);

  pd_link link;
  struct pd_unknown_address *history;
  int64_t came_at;
} pd_waiter;

enum { PD_MAX_WAITERS = 256, PD_MAX_WAITERS_PER_ADDRESS = 32 };

// Begins the first lookups. `hosts` outlives the room.
PD_MUST_USE pd_status *pd_waiting_room_new(pd_hosts *hosts, const pd_waiting_times *times,
                                           pd_waiting_room **out_room);

// Ends every wait before it returns, and lets nobody in afterwards.
void pd_waiting_room_close(pd_waiting_room *room);
void pd_waiting_room_free(pd_waiting_room *room);  // accepts NULL

// Returns false, and never calls back, if the room is full or closed.
PD_MUST_USE bool pd_waiting_room_enter(pd_waiting_room *room, pd_waiter *waiter);

size_t pd_waiting_room_count(pd_waiting_room *room);
