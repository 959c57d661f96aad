// The server's port.
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

#include "common/rpc/credentials.h"
#include "server/net/rpc/server_state.h"

// gRPC gives no reason for a failed bind, and is content if one of a host's addresses binds. So try first.
// An address that this machine does not have, such as ::1 without IPv6, matters only if no other works.
static pd_status *try_binding(const pd_address *address) {
  char port[8];
  snprintf(port, sizeof port, "%d", address->port);
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
  int failure = getaddrinfo(strcmp(address->host, "::") == 0 ? NULL : address->host, port, &hints, &found);
  PD_REQUIRE(!failure, "%s", gai_strerror(failure));
  int error = EADDRNOTAVAIL;
  for (const struct addrinfo *at = found; at && (!error || error == EADDRNOTAVAIL); at = at->ai_next) {
    int probe = socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (probe < 0) continue;
    setsockopt(probe, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    int result = bind(probe, at->ai_addr, at->ai_addrlen) == 0 ? 0 : errno;
    if (result != EADDRNOTAVAIL) error = result;
    close(probe);
  }
  freeaddrinfo(found);
  return error ? pd_error(PD_FAILED_PRECONDITION, "%s", strerror(error)) : NULL;
}

static grpc_server_credentials *credentials_for(const pd_tls *tls) {
  if (!tls) return grpc_insecure_server_credentials_create();
  grpc_ssl_pem_key_cert_pair identity = {tls->key, tls->certificate};
  return grpc_ssl_server_credentials_create_ex(
      tls->authorities, &identity, 1,
      tls->authorities ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                       : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
      NULL);
}

pd_status *pd_rpc_server_listen(pd_rpc_server *server, pd_address *address) {
  PD_TRY(pd_status_prefix(try_binding(address), "cannot listen on %s", PD_ADDRESS_TEXT(address)));
  grpc_server_credentials *credentials = credentials_for(server->policy.tls);
  int port = grpc_server_add_http2_port(server->server, PD_ADDRESS_TEXT(address), credentials);
  grpc_server_credentials_release(credentials);
  if (!port) return pd_error(PD_FAILED_PRECONDITION, "cannot listen on %s", PD_ADDRESS_TEXT(address));
  address->port = port;
  return NULL;
}
