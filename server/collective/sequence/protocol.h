// The messages of the step-sequence protocol. Its two sides, leader.h and member.h, are state machines that
// know no network, clock or lock.
//
// A sequence is a run of step ids from a random start below 2^56, and is named by its first. The leader has
// one for each key, in memory only. Each member keeps one question open at the leader, which answers it when
// there is news and every second or so. Steps themselves need no message.
//
// 1. The leader draws a new sequence when a member reports a failure of the current one, or comes back with a
//    new incarnation. After its own restart, it does so when a member reports a sequence from before.
// 2. A member whose step has failed grants no more ids of that sequence. Its calls wait for the next one.
// 3. A member that learns of a new sequence fails its running steps, and answers its waiting calls, or else
//    its next one, with ABORTED. Nobody is told of a key's first sequence.
// 4. Groups form again in each sequence, so they never hold a member's former life.
// 5. For a task that joins late, the leader asks the others how far they are, and starts it there.
// 6. A call may give its caller's previous step id. If that is not in the current sequence, the call gets
//    ABORTED, after a change of sequence if one is needed. This covers lost answers, calls that were on their
//    way, and the restart of all daemons at once.
//
// These invariants follow. tests/unit/sequence_test.c checks them in a simulation of late, lost and reordered
// messages, partial failures and restarts.
//
// - No task uses an id twice. Within a sequence, ids go out in the order in which whole requests arrive.
//   Between sequences it holds by chance: two of a million steps each overlap with a probability of 3 in
//   10^11.
// - Each caller gets ABORTED before its first step in any sequence but the first. So the n-th step of a
//   sequence is the n-th since each caller resynchronised, and no step mixes the data of two rounds.
// - Once faults stop, all members reach one sequence and go on.
#pragma once

#include "common/base/status.h"

// A member's question. All that it points to is borrowed.
typedef struct pd_sequence_report {
  const char *task;
  uint64_t incarnation;
  int64_t sequence;    // the last that it followed, or 0
  int64_t next;        // the lowest id in it that has not been retired
  pd_status *failure;  // why that sequence cannot go on, or NULL
} pd_sequence_report;

// The leader's answer. Likewise borrowed.
typedef struct pd_sequence_news {
  int64_t sequence;
  int64_t start;      // where this member begins in it
  pd_status *change;  // why it replaced another; NULL for the first
} pd_sequence_news;
