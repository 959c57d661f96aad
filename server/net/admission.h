// Back-pressure: decides when a door may take in more bytes. Thread-safe.
//
// A call asks for room before it reads, and its ticket holds that room until the call is over. The tickets
// together hold at most half of what is left of the memory budget; the other half is for what the calls
// compute. Whoever does not fit waits in line, unread, so that its sender slows down. Those who already hold
// room go first, since they free none until they have the rest.
//
// Admission only delays. When nobody else could free memory, the first in line goes ahead, and the allocator
// refuses it if it does not fit. The calls that hold room may themselves be waiting, for a peer or for a call
// that is in line, so when the line stands still the oldest tickets lapse. A ticket whose bytes are on the
// network lapses much later, since a slow link is the likelier cause.
//
// The room is accounted by bank (bank.h), under a split lock. While nobody waits and each bank holds no more
// than an equal share of what all may hold, any order would admit everybody, so a call needs only its bank. A
// call that goes beyond that joins the lock, and the rules above then look at all banks.
//
// Each door asks for what it can know:
//
// - Star asks for each feed of 32 KiB or more, and the whole connection waits meanwhile. What can never fit
//   is refused at the header of its first chunk.
// - paramd.v1 on gRPC asks for a guess for the first message, and then for the size that each feed announces.
// - WorkerService and EagerService ask for a guess: about the largest recent message of that method, and at
//   least 8 MiB. A TensorFlow 2 worker's stream asks only after a message of 64 KiB or more. Tensors that a
//   step pulls from a peer go first, and are counted apart.
// - A run asks again for its answer, if that may be 16 KiB or more. The guess comes from the graph's earlier
//   answers and the size of its feeds, and is 8 MiB at first. A run that waits for another call gives it
//   back.
//
// Room lapses when the line has stood still for 0.1 s with no work queued, or for 3 s if its bytes are on the
// network. No standstill lasts over 10 s.
#pragma once

#include <stdatomic.h>

#include "server/base/pool.h"

typedef struct pd_ticket pd_ticket;

// Runs on any thread, and must do no more than wake the call.
typedef void pd_admitted_fn(pd_ticket *ticket);

// It is embedded in the call, and zeroed at first. Only `is_urgent` is for the call to touch.
struct pd_ticket {
  pd_link link;
  pd_list *list;
  size_t held, wanted;
  int64_t placed_at;        // When it was placed in its list,
  int64_t round;            // and in which round of lapsing.
  atomic_uint bank_number;  // Its bank plus one. It is 0 until its first use, and then stays.
  pd_admitted_fn *admitted;
  // Set this before use if a running step waits for the bytes. Such tickets go first, and are counted apart,
  // so that the tickets of the waiting steps cannot keep them out.
  bool is_urgent;
};

// For a door that learns a message's size only by reading it. Zeroed at first.
typedef struct pd_size_guess {
  _Atomic size_t recent;
} pd_size_guess;
#define PD_LEAST_GUESS (8 * PD_MIB)
size_t pd_size_guess_get(const pd_size_guess *guess);  // about the largest of the recent ones
void pd_size_guess_note(pd_size_guess *guess, size_t size);

// Asks for `size` more bytes, which are about to be read. Returns true if the ticket has them now. Otherwise
// `admitted` is called once, unless the wait is withdrawn, and perhaps before this returns.
PD_MUST_USE bool pd_ticket_ask(pd_ticket *ticket, size_t size, pd_admitted_fn *admitted);

// Returns whether it was waiting. If so `admitted` will not be called.
PD_MUST_USE bool pd_ticket_withdraw(pd_ticket *ticket);

// Gives up the ticket's room and returns true, unless it is waiting. It admits nobody on this thread.
bool pd_ticket_lapse(pd_ticket *ticket);

// Do not call the next four functions while the ticket waits.

// The read is over, and `actual` bytes take the place of those that were asked for.
void pd_ticket_settle(pd_ticket *ticket, size_t asked, size_t actual);

// The read of `size` of the bytes is over, and their room goes to a ticket that has never been used.
void pd_ticket_move(pd_ticket *from, pd_ticket *to, size_t size);

// A reply is being written, and will free memory. The ticket need not be in use.
void pd_ticket_depart(pd_ticket *ticket);

void pd_ticket_return(pd_ticket *ticket);  // it can then be used again

// Starts the thread that moves a line which stands still. While `pool` has tasks queued, memory is expected
// to come free, and tickets lapse much later.
PD_MUST_USE pd_status *pd_admission_start(pd_pool *pool);
void pd_admission_stop(void);  // once nobody waits; also if it was not started

typedef struct pd_admission_counts {
  size_t waiting;    // now
  uint64_t delayed;  // ever
} pd_admission_counts;
pd_admission_counts pd_admission_count(void);
