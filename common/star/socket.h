// Opening Star's TCP connections. These block.
#pragma once

#include "common/cluster/address.h"

// A non-blocking listener. Replaces a port of 0 with the one that it got. The host "::" stands for every
// interface.
PD_MUST_USE pd_status *pd_socket_listen(pd_address *address, int *out_socket);

// For the log.
pd_address pd_socket_peer(int socket);

// Connects and shakes hands with the daemon that has this incarnation, trying each of the host's addresses
// for at most `timeout`. UNAVAILABLE, with the last reason.
PD_MUST_USE pd_status *pd_star_dial(const pd_address *address, uint64_t incarnation, int64_t timeout,
                                    int *out_socket);
