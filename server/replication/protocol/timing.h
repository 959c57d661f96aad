// The protocol's durations. Safety rests on only the first two.
#pragma once

#include "common/base/system.h"

// A primary may serve reads for this long after sending a heartbeat that all its copies answer.
#define PD_LEASE_TIME (300 * PD_MILLISECOND)
// A new primary waits this long for the old one's lease to end. Clocks may differ in speed by a tenth.
#define PD_LEASE_WAIT (330 * PD_MILLISECOND)

#define PD_HEARTBEAT_INTERVAL (75 * PD_MILLISECOND)

// A peer that is silent for this long has failed. A member that hears nobody adds the second duration, since
// the fault is probably its own, and the others should win.
#define PD_SILENCE_LIMIT (2 * PD_SECOND)
#define PD_LONELY_EXTRA PD_SECOND

// A gap of this length between events means that the member itself has stood still.
#define PD_STANDSTILL (500 * PD_MILLISECOND)

// A primary asks a copy where it is if it has made no progress for this long.
#define PD_PROBE_INTERVAL (250 * PD_MILLISECOND)
// It gives up a copy that answers heartbeats but makes no progress. A learner has longer: it holds no call
// up, and may have much to list or remove.
#define PD_STALL_LIMIT (10 * PD_SECOND)
#define PD_LEARNER_STALL_LIMIT (60 * PD_SECOND)

// Before a proposal or a transfer is tried again.
#define PD_RETRY_DELAY (200 * PD_MILLISECOND)

// A member that was marked as down, and does not hear all its peers, comes back after this long anyway.
#define PD_RETURN_DELAY (10 * PD_SECOND)

// A member that has refused a move takes none for a time, which doubles with each refusal up to a limit.
#define PD_FIRST_REFUSAL (10 * PD_SECOND)
#define PD_LONGEST_REFUSAL (640 * PD_SECOND)

// The planner lets failovers go first, and members that start together join. Each of its deputies waits
// longer. All of them check the plan now and then.
#define PD_PLAN_DELAY (200 * PD_MILLISECOND)
#define PD_DEPUTY_DELAY (3 * PD_SECOND)
#define PD_PLAN_INTERVAL (5 * PD_SECOND)

// A member that has come up, and is wanted nowhere, checks the plan itself after the first of these. It keeps
// data that nobody wants for the second, in case only a deputy plans.
#define PD_PLAN_WAIT PD_SECOND
#define PD_UNWANTED_GRACE (8 * PD_SECOND)
