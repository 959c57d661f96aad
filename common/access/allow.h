// The networks that may use a port. Immutable, so thread-safe. A NULL list allows everybody.
#pragma once

#include "common/base/status.h"

typedef struct pd_allow_list pd_allow_list;

// Takes networks such as 10.0.0.0/8 or fd00::/8, and single addresses, with commas or spaces between them.
// Free the list with pd_free.
PD_MUST_USE pd_status *pd_allow_list_parse(pd_bytes text, pd_allow_list **out_list);

// PERMISSION_DENIED unless the list has `host`, a numeric address without brackets. Refusals are logged, a
// few a minute, with the name of the `port`.
PD_MUST_USE pd_status *pd_allow_check(const pd_allow_list *list, const char *host, const char *port);
