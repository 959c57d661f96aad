#include "common/star/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/system.h"
#include "common/star/frame.h"

typedef pd_status *use_fn(int socket, const struct addrinfo *address, void *context);

// Tries `use` on a new socket for each address of the host, until it succeeds.
static pd_status *open_first(const char *host, int port, use_fn *use, void *context, int *out_socket) {
  char service[8];
  snprintf(service, sizeof service, "%d", port);
  struct addrinfo *found;
  int failure = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
  if (failure) return pd_error(PD_UNAVAILABLE, "%s", gai_strerror(failure));
  pd_status *status = NULL;
  for (const struct addrinfo *at = found; at; at = at->ai_next) {
    pd_status_release(status);
    *out_socket = socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    status =
        *out_socket < 0 ? pd_error(PD_UNAVAILABLE, "%s", strerror(errno)) : use(*out_socket, at, context);
    if (!status) break;
    if (*out_socket >= 0) close(*out_socket);
    *out_socket = -1;
  }
  freeaddrinfo(found);
  return status;
}

static pd_address describe(int socket, bool far_end) {
  struct sockaddr_storage raw;
  socklen_t size = sizeof raw;
  pd_address address = {"unknown", 0};
  char service[8] = "0";
  if ((far_end ? getpeername : getsockname)(socket, (struct sockaddr *)&raw, &size) == 0) {
    getnameinfo((struct sockaddr *)&raw, size, address.host, sizeof address.host, service, sizeof service,
                NI_NUMERICHOST | NI_NUMERICSERV);
  }
  address.port = (int)strtol(service, NULL, 10);
  return address;
}

pd_address pd_socket_peer(int socket) {
  return describe(socket, true);
}

static pd_status *start_listening(int socket, const struct addrinfo *address, PD_UNUSED void *context) {
  setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
  if (address->ai_family == AF_INET6) setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
  bool listening = bind(socket, address->ai_addr, address->ai_addrlen) == 0 &&
                   listen(socket, SOMAXCONN) == 0 && fcntl(socket, F_SETFL, O_NONBLOCK) == 0;
  return listening
             ? NULL
             : pd_error(errno == EADDRINUSE ? PD_FAILED_PRECONDITION : PD_UNAVAILABLE, "%s", strerror(errno));
}

pd_status *pd_socket_listen(pd_address *address, int *out_socket) {
  // With both of localhost's addresses to choose from, a port in use on one would go unnoticed.
  const char *host = strcmp(address->host, "localhost") == 0 ? "127.0.0.1" : address->host;
  pd_status *status = open_first(host, address->port, start_listening, NULL, out_socket);
  if (pd_status_code(status) == PD_UNAVAILABLE && strcmp(host, "::") == 0) {  // no IPv6 here
    pd_status_release(status);
    status = open_first("0.0.0.0", address->port, start_listening, NULL, out_socket);
  }
  if (!status) address->port = describe(*out_socket, false).port;
  return status;
}

typedef struct dialling {
  uint64_t incarnation;
  int64_t timeout;
} dialling;

static pd_status *shake_hands(int socket, const struct addrinfo *address, void *context) {
  const dialling *own = context;
  // The send time-out also bounds connect.
  struct timeval limit = {own->timeout / PD_SECOND, own->timeout % PD_SECOND / PD_MICROSECOND};
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  pd_star_hello hello = {PD_STAR_MAGIC, PD_STAR_VERSION, PD_STAR_VERSION};
  pd_star_greeting greeting;
  errno = 0;
  if (connect(socket, address->ai_addr, address->ai_addrlen) != 0 ||
      send(socket, &hello, sizeof hello, MSG_NOSIGNAL) != sizeof hello ||
      recv(socket, &greeting, sizeof greeting, MSG_WAITALL) != sizeof greeting) {
    return pd_error(PD_UNAVAILABLE, "%s",
                    errno == EINPROGRESS || errno == EAGAIN || !errno ? "no answer" : strerror(errno));
  }
  const char *problem = memcmp(greeting.magic, hello.magic, sizeof hello.magic) != 0
                            ? "it does not speak Star"
                        : greeting.version != PD_STAR_VERSION      ? "it speaks another version of Star"
                        : greeting.incarnation != own->incarnation ? "another daemon answers there"
                                                                   : NULL;
  return problem ? pd_error(PD_UNAVAILABLE, "%s", problem) : NULL;
}

pd_status *pd_star_dial(const pd_address *address, uint64_t incarnation, int64_t timeout, int *out_socket) {
  return open_first(address->host, address->port, shake_hands, &(dialling){incarnation, timeout}, out_socket);
}
