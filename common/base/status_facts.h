// What code may need to know of a failure besides its code, so that nobody has to read its message. A fact
// stays with a status when that gets a prefix or another code, and does not leave the process.
#pragma once

#include "common/base/status.h"

typedef enum pd_status_fact {
  PD_NEVER_SENT = 1 << 0,          // There was no connection for the call, so no daemon has seen it.
  PD_CONNECTION_REFUSED = 1 << 1,  // The host answered that nothing listens on the port.
} pd_status_fact;

// Consumes `status`, and returns it with the fact. NULL passes through.
PD_MUST_USE pd_status *pd_status_with_fact(pd_status *status, pd_status_fact fact);

// Accepts NULL.
bool pd_status_has_fact(const pd_status *status, pd_status_fact fact);
