#include "common/star/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/status_facts.h"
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

// ---- Links ----

#define MOST_IN_ONE_PACKET (64 * PD_KIB)  // on loopback, and when a network card joins them
#define MOST_AWAITED PD_MIB               // The kernel holds these outside the memory budget.

void pd_star_link_close(pd_star_link *link) {
  pd_tls_stream_free(link->tls);
  if (link->socket >= 0) close(link->socket);
  *link = (pd_star_link){.socket = -1};
}

// A small call is one piece each way, for which the kernel has cheaper entries.
ssize_t pd_star_link_read(const pd_star_link *link, const struct iovec *spaces, int count) {
  if (link->tls) return pd_tls_stream_read(link->tls, spaces, count);
  return count == 1 ? recv(link->socket, spaces->iov_base, spaces->iov_len, 0)
                    : readv(link->socket, spaces, count);
}

ssize_t pd_star_link_write(const pd_star_link *link, struct iovec *pieces, int count) {
  if (link->tls) return pd_tls_stream_write(link->tls, pieces, count);
  if (count == 1) return send(link->socket, pieces->iov_base, pieces->iov_len, MSG_NOSIGNAL | MSG_DONTWAIT);
  return sendmsg(link->socket, &(struct msghdr){.msg_iov = pieces, .msg_iovlen = (size_t)count},
                 MSG_NOSIGNAL | MSG_DONTWAIT);
}

// Before Linux 4.18, a low-water mark above the socket's buffer was never reached. Since then the kernel
// grows the buffer to fit the mark, and lowers a mark that cannot fit, which is how it is told apart.
static bool kernel_fits_marks;

static void try_highest_mark(void) {
  int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), mark = INT_MAX;
  if (probe < 0) return;
  setsockopt(probe, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark);
  getsockopt(probe, SOL_SOCKET, SO_RCVLOWAT, &mark, &(socklen_t){sizeof mark});
  kernel_fits_marks = mark < INT_MAX;
  close(probe);
}

// TLS may have taken some of the bytes from the socket already, so with it no number is sure.
void pd_star_link_await(pd_star_link *link, size_t size) {
  int awaited = size > MOST_IN_ONE_PACKET && !link->tls ? (int)PD_MIN(size, MOST_AWAITED) : 0;
  if (awaited == link->awaited_bytes) return;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, try_highest_mark);
  if (!kernel_fits_marks) return;
  link->awaited_bytes = awaited;
  setsockopt(link->socket, SOL_SOCKET, SO_RCVLOWAT, &(int){PD_MAX(awaited, 1)}, sizeof(int));
}

pd_status *pd_star_link_error(const pd_star_link *link) {
  const char *problem = link->tls ? pd_tls_stream_problem(link->tls) : NULL;
  return problem ? pd_error(PD_UNAUTHENTICATED, "TLS failed: %s", problem)
                 : pd_error(PD_UNAVAILABLE, "%s", strerror(errno));
}

// ---- Dialling ----

// How often a wait looks at its cancellation token.
#define CANCEL_PERIOD (20 * PD_MILLISECOND)

typedef struct dialling {
  pd_star_dial_options options;
  int64_t deadline;
  pd_star_link link;
  bool is_gone;
} dialling;

static pd_status *wait_until(const dialling *attempt, short events) {
  for (int64_t left; (left = attempt->deadline - pd_now()) > 0;) {
    if (attempt->options.cancel) PD_TRY(pd_status_retain(pd_cancel_reason(attempt->options.cancel)));
    struct pollfd wanted = {.fd = attempt->link.socket, .events = events};
    if (poll(&wanted, 1, (int)(PD_MIN(left, CANCEL_PERIOD) / PD_MILLISECOND) + 1) > 0) return NULL;
  }
  return pd_error(PD_UNAVAILABLE, "no answer");
}

// After a read that gave `result`, and nothing else: sends what TLS has to say, and waits for more.
static pd_status *await_input(const dialling *attempt, ssize_t result) {
  const pd_star_link *link = &attempt->link;
  if (result == 0) return pd_error(PD_UNAVAILABLE, "the connection was closed");
  pd_status *status = errno == EAGAIN || errno == EINTR ? NULL : pd_star_link_error(link);
  if (pd_star_link_has_output(link)) pd_star_link_write(link, NULL, 0);
  return status ? status : wait_until(attempt, pd_star_link_has_output(link) ? POLLIN | POLLOUT : POLLIN);
}

static pd_status *open_link(dialling *attempt, const struct addrinfo *address) {
  pd_star_link *link = &attempt->link;
  fcntl(link->socket, F_SETFL, O_NONBLOCK);
  setsockopt(link->socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  int error = connect(link->socket, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    PD_TRY(wait_until(attempt, POLLOUT));
    getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
  }
  if (error) {
    attempt->is_gone = error == ECONNREFUSED;
    pd_status *status = pd_error(PD_UNAVAILABLE, "%s", strerror(error));
    return attempt->is_gone ? pd_status_with_fact(status, PD_CONNECTION_REFUSED) : status;
  }
  if (!attempt->options.tls) return NULL;
  PD_TRY(pd_tls_stream_new(attempt->options.tls, link->socket, attempt->options.tls_host, &link->tls));
  for (int result; (result = pd_tls_stream_shake_hands(link->tls)) != 1;)
    PD_TRY(await_input(attempt, result));
  return NULL;
}

static pd_status *greet(dialling *attempt) {
  uint16_t version = attempt->options.link_kind ? attempt->options.link_kind : PD_STAR_VERSION;
  pd_star_hello hello = {PD_STAR_MAGIC, version, version};
  while (pd_star_link_write(&attempt->link, &(struct iovec){&hello, sizeof hello}, 1) < 0) {
    PD_TRY(errno == EAGAIN ? wait_until(attempt, POLLOUT) : pd_star_link_error(&attempt->link));
  }
  pd_star_greeting greeting = {0};
  for (size_t size = 0; size < sizeof greeting;) {
    struct iovec space = {(char *)&greeting + size, sizeof greeting - size};
    ssize_t got = pd_star_link_read(&attempt->link, &space, 1);
    if (got <= 0) PD_TRY(await_input(attempt, got));
    size += (size_t)PD_MAX(got, 0);
  }
  attempt->is_gone = greeting.incarnation != attempt->options.incarnation;
  if (memcmp(greeting.magic, hello.magic, sizeof hello.magic) != 0)
    return pd_error(PD_UNAVAILABLE, "it does not speak Star");
  if (greeting.version != version) return pd_error(PD_UNAVAILABLE, "it speaks another version of Star");
  if (attempt->is_gone) return pd_error(PD_UNAVAILABLE, "another daemon answers there");
  return NULL;
}

static pd_status *shake_hands(int socket, const struct addrinfo *address, void *context) {
  dialling *attempt = context;
  attempt->deadline = pd_now() + attempt->options.timeout;
  attempt->link = (pd_star_link){.socket = socket};
  attempt->is_gone = false;
  pd_status *status = open_link(attempt, address);
  if (!status) status = greet(attempt);
  if (status) pd_tls_stream_free(attempt->link.tls);
  return status;
}

pd_status *pd_star_dial(const pd_address *address, const pd_star_dial_options *options,
                        pd_star_link *out_link) {
  dialling attempt = {.options = *options};
  if (!options->tls_host) attempt.options.tls_host = address->host;
  pd_status *status = open_first(address->host, address->port, shake_hands, &attempt, &(int){-1});
  if (options->out_is_gone) *options->out_is_gone = status && attempt.is_gone;
  PD_TRY(status);
  *out_link = attempt.link;
  return NULL;
}
