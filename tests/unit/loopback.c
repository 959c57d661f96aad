#include "tests/unit/loopback.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "tests/unit/test.h"

link_ends connect_over_loopback(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
  ck_assert_int_eq(bind(listener, &address, sizeof address), 0);
  ck_assert_int_eq(listen(listener, 1), 0);
  ck_assert_int_eq(getsockname(listener, &address, &(socklen_t){sizeof address}), 0);
  ck_assert_int_eq(setsockopt(sender, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
  ck_assert_int_eq(connect(sender, &address, sizeof address), 0);
  link_ends ends = {sender, accept(listener, NULL, NULL)};
  close(listener);
  return ends;
}
