// TLS over a non-blocking Star socket, behind calls that look like readv and sendmsg. Not thread-safe.
//
// What it accepts for writing it encrypts at once into a buffer of its own, so the caller never has to offer
// the same bytes again, and may withdraw the rest. A server shakes hands in its first reads.
#pragma once

#include <sys/uio.h>

#include "common/access/tls.h"

typedef struct pd_tls_stream pd_tls_stream;

// A client gives the `host` that it has connected to; a server gives NULL. The socket stays the caller's.
PD_MUST_USE pd_status *pd_tls_stream_new(const pd_tls *tls, int socket, const char *host,
                                         pd_tls_stream **out_stream);
void pd_tls_stream_free(pd_tls_stream *stream);  // accepts NULL

// Takes a client's handshake as far as it can go now. Returns 1 once it is done, and else as a read does.
int pd_tls_stream_shake_hands(pd_tls_stream *stream);

// These return the number of bytes, or -1 with errno set. After EPROTO, pd_tls_stream_problem has the reason.
// A short read has taken all that had arrived.
ssize_t pd_tls_stream_read(pd_tls_stream *stream, const struct iovec *spaces, int count);
ssize_t pd_tls_stream_write(pd_tls_stream *stream, const struct iovec *pieces, int count);
const char *pd_tls_stream_problem(const pd_tls_stream *stream);

// Whether encrypted bytes wait for the socket. A write, even of nothing, sends them. Reading can add some.
bool pd_tls_stream_has_output(const pd_tls_stream *stream);
