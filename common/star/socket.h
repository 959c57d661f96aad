// Star's TCP connections. Listening and dialling block.
#pragma once

#include "common/base/cancel.h"
#include "common/cluster/address.h"
#include "common/star/tls_stream.h"

// A connected socket, and the TLS on it, if any.
typedef struct pd_star_link {
  int socket;
  pd_tls_stream *tls;
  int awaited_bytes;  // 0 unless pd_star_link_await has raised the socket's low-water mark
} pd_star_link;

// Sets `socket` to -1. Does nothing if it is that already.
void pd_star_link_close(pd_star_link *link);

// As readv and sendmsg, through the TLS if there is one.
ssize_t pd_star_link_read(const pd_star_link *link, const struct iovec *spaces, int count);
ssize_t pd_star_link_write(const pd_star_link *link, struct iovec *pieces, int count);

// Says that the peer is sure to send `size` more bytes without waiting for us. The socket then becomes
// readable only when many of them have come, instead of for each packet. Call it after each run of reads,
// with 0 if nothing is sure.
void pd_star_link_await(pd_star_link *link, size_t size);

// From errno, after a read or a write has failed: UNAUTHENTICATED if TLS did, else UNAVAILABLE.
PD_NEW_ERROR pd_status *pd_star_link_error(const pd_star_link *link);

static inline bool pd_star_link_has_output(const pd_star_link *link) {
  return link->tls && pd_tls_stream_has_output(link->tls);
}

// A non-blocking listener. Replaces a port of 0 with the one that it got. The host "::" stands for every
// interface.
PD_MUST_USE pd_status *pd_socket_listen(pd_address *address, int *out_socket);

// For the log.
pd_address pd_socket_peer(int socket);

typedef struct pd_star_dial_options {
  uint64_t incarnation;  // of the daemon that must answer
  uint16_t link_kind;    // optional: what to ask for in place of Star's version; see frame.h
  int64_t timeout;       // for each of the host's addresses
  const pd_tls *tls;     // optional
  const char *tls_host;  // what the certificate must name, if not the host that is dialled
  pd_cancel *cancel;     // optional; it cannot end the lookup of a name, so use it with a numeric address
  // Optional. It says whether the error shows that the daemon has gone: nobody listens there, or another.
  bool *out_is_gone;
} pd_star_dial_options;

// Connects and shakes hands, trying each of the host's addresses. The error is that of the last.
PD_MUST_USE pd_status *pd_star_dial(const pd_address *address, const pd_star_dial_options *options,
                                    pd_star_link *out_link);
