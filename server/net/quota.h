// One connection's portion of the free memory, so that a client that is slow or paused holds up only itself.
// Thread-safe.
//
// Admission (admission.h) serves all callers in one line, and a single client with many calls could fill it.
// So a call first charges its bytes to a quota of its connection, and only then asks admission for them. A
// charge that does not fit waits in the quota's own line. A quota that holds nothing takes a charge of any
// size.
//
// A charge is either a guess, for bytes that are yet to be read or computed, or firm, for bytes that exist. A
// guess may never come true, as when a client opens a stream and sends nothing. So when a quota's line stands
// still its oldest guesses lapse, and their tickets too. Firm charges never lapse.
//
// A quota is an eighth of the free memory. A connection has one for the answers that are being computed or
// are unread, and one for the requests that are being read. Runs with small answers never wait for the first.
// gRPC clients choose the order in which they read, so together they may go on until they hold half as much
// as is free. A Star connection is not read while it has 4,096 unread answers, or more than 8 that exceed 64
// MiB or its quota.
#pragma once

#include <pthread.h>

#include "server/net/admission.h"

// Fewer bytes than this are not worth a charge.
#define PD_LEAST_CHARGE (16 * PD_KIB)

// Asks for an unknown amount. It counts as PD_LEAST_GUESS, and a quota has one such guess at a time.
#define PD_UNKNOWN_SIZE SIZE_MAX

typedef enum pd_quota_kind {
  // Once its line has stood still, the sender is taken to be paused. Until something arrives, its further
  // guesses take no room from admission.
  PD_QUOTA_OF_REQUESTS,
  PD_QUOTA_OF_ANSWERS,
  // For a client that reads answers in an order of its own, and so may wait for a call that is behind unread
  // ones. Such quotas may exceed their allowance until together they hold half as much as is free.
  PD_QUOTA_OF_ANSWERS_IN_ANY_ORDER,
} pd_quota_kind;

// Its fields are private.
typedef struct pd_quota {
  pd_link link;  // among all quotas
  pd_quota_kind kind;
  pthread_mutex_t mutex;  // Guards the rest, and the charges.
  size_t held;
  pd_list guesses, line;  // Both have the oldest first.
  bool has_blind_guess;
  int checks_without_progress;
} pd_quota;

void pd_quota_init(pd_quota *quota, pd_quota_kind kind);
void pd_quota_destroy(pd_quota *quota);  // Needs all its charges to have ended.

// What any quota may hold: an eighth of the free memory.
size_t pd_quota_allowance(void);
bool pd_fits_quota_allowance(size_t size);  // This is cheaper than comparing with that.

// What to charge for an answer that is guessed to have `size` bytes, or PD_UNKNOWN_SIZE. It may be 0.
size_t pd_charge_for_answer(size_t size);

// Lets guesses lapse in all quotas. Call it each second.
void pd_quotas_check(void);

// Embedded in the call, and zeroed at first. Its fields are private. Its quota outlives it.
typedef struct pd_charge {
  pd_link link;
  pd_list *list;  // NULL if the charge is firm, has lapsed or has ended.
  _Atomic(pd_quota *) quota;
  size_t held, wanted;
  bool is_blind;
  pd_ticket *ticket;
  pd_admitted_fn *admitted;
} pd_charge;

// As pd_ticket_ask, once the quota has taken the guess. A ticket that must wait for the quota gives up the
// room that it holds. A charge that has not ended yet takes the new size, and does not wait for its quota
// again.
PD_MUST_USE bool pd_charge_ask(pd_charge *charge, pd_quota *quota, size_t size, pd_ticket *ticket,
                               pd_admitted_fn *admitted);

// Returns whether it was in its quota's line. If so `admitted` will not be called. Otherwise its ticket may
// be waiting.
PD_MUST_USE bool pd_charge_withdraw(pd_charge *charge);

// Neither of these is for a charge that waits.

// Makes it a firm charge of `size` bytes, whether or not they fit.
void pd_charge_set(pd_charge *charge, pd_quota *quota, size_t size);

// Returns how much room the charge's ticket was last asked for, which is the caller's to settle. Returns 0 if
// it has ended already, and costs one load then.
size_t pd_charge_end(pd_charge *charge);
