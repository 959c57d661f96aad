// Chooses the algorithm for a share, and starts it.
//
//   The group             All-reduce                   All-gather    Broadcast
//   has a stock member    TensorFlow's ring            its ring      its tree
//   paramd, up to 64 KiB  up and down a tree of fan 8  each to all   the source to all
//   paramd, larger        a ring of 256 KiB sections   the same      a chain of sections
//
// Daemons learn from CompleteGroup that all members are paramd, also under a stock leader. The order of
// merging is fixed, so equal inputs give equal sums.
#pragma once

#include "server/collective/transfer/share.h"

// The share has its roster. It goes on as its slices arrive, and ends when all that it has sent and expected
// is settled.
void pd_share_run(pd_share *share);
