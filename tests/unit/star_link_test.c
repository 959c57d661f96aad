#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/star/socket.h"
#include "tests/unit/loopback.h"
#include "tests/unit/test.h"

enum { PATIENCE_MS = 20000 };

static char payload[PD_MIB];  // more than a new socket's buffer holds

static void send_bytes(link_ends ends, size_t size) {
  ck_assert_int_eq(send(ends.sender, payload, size, 0), size);
}

static bool becomes_readable(const pd_star_link *link, int milliseconds) {
  return poll(&(struct pollfd){.fd = link->socket, .events = POLLIN}, 1, milliseconds) == 1;
}

TEST(a_link_wakes_once_for_a_large_payload_and_then_for_any_byte) {
  link_ends ends = connect_over_loopback();
  pd_star_link link = {.socket = ends.receiver};
  pd_star_link_await(&link, sizeof payload);
  send_bytes(ends, 100);
  ck_assert(!becomes_readable(&link, 20));
  send_bytes(ends, sizeof payload - 100);
  ck_assert(becomes_readable(&link, PATIENCE_MS));
  ck_assert_int_eq(recv(link.socket, payload, sizeof payload, MSG_WAITALL), sizeof payload);

  pd_star_link_await(&link, 0);
  send_bytes(ends, 1);
  ck_assert(becomes_readable(&link, PATIENCE_MS));
  close(ends.sender);
  pd_star_link_close(&link);
}

TEST(a_link_that_awaits_a_payload_wakes_when_its_peer_goes) {
  link_ends ends = connect_over_loopback();
  pd_star_link link = {.socket = ends.receiver};
  pd_star_link_await(&link, sizeof payload);
  send_bytes(ends, 100);
  close(ends.sender);
  ck_assert(becomes_readable(&link, PATIENCE_MS));
  pd_star_link_close(&link);
}
