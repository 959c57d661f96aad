// What the floors have in common. Any failure ends the program.
#pragma once

#include <netinet/in.h>

#include "server/net/rpc/server.h"

void require(bool condition, const char *complaint);
void check(pd_status *status);

struct sockaddr_in loopback(long port);
int tcp_socket(void);  // with TCP_NODELAY

// Both take a free port on loopback, and log the address for floors.py.
int listen_for_tcp(void);
void serve_grpc_for_ever(const pd_rpc_method *only_method);
