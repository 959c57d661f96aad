#include "tests/bench/bare_server.h"

#include <err.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void require(bool condition, const char *complaint) {
  if (!condition) errx(EXIT_FAILURE, "%s", complaint);
}

void check(pd_status *status) {
  if (status) require(false, pd_status_message(status));
}

struct sockaddr_in loopback(long port) {
  return (struct sockaddr_in){
      .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int tcp_socket(void) {
  int descriptor = socket(AF_INET, SOCK_STREAM, 0);
  require(setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0,
          "cannot make a socket");
  return descriptor;
}

int listen_for_tcp(void) {
  struct sockaddr_in address = loopback(0);
  int listener = tcp_socket();
  require(bind(listener, &address, sizeof address) == 0 && listen(listener, 16) == 0 &&
              getsockname(listener, &address, &(socklen_t){sizeof address}) == 0,
          "cannot listen");
  fprintf(stderr, "listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
  return listener;
}

static pd_status *refuse(PD_UNUSED pd_bytes path) {
  return pd_error(PD_UNIMPLEMENTED, "this server has only one method");
}

void serve_grpc_for_ever(const pd_rpc_method *only_method) {
  pd_rpc *rpc;
  pd_rpc_server *server;
  pd_address address;
  check(pd_address_parse(pd_bytes_of("127.0.0.1:0"), &address));
  check(pd_rpc_new(1, &rpc));
  check(pd_rpc_server_new(rpc, refuse, &server));
  check(pd_rpc_server_add(server, only_method, 1, NULL));
  check(pd_rpc_server_listen(server, &address));
  check(pd_rpc_server_start(server));
  fprintf(stderr, "listening on %s\n", PD_ADDRESS_TEXT(&address));
  pause();
}
