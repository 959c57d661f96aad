#include "common/rpc/burst.h"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/unit/loopback.h"
#include "tests/unit/test.h"

static void send_each_byte(link_ends ends, const char *text) {
  for (; *text; text++) {
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)text, 1}, .msg_iovlen = 1};
    ck_assert_int_eq(sendmsg(ends.sender, &message, 0), 1);
  }
}

static void assert_all_sent(link_ends ends, const char *text) {
  int unsent = -1;
  ck_assert(!pd_burst_holds_writes());
  ck_assert_int_eq(ioctl(ends.sender, SIOCOUTQNSD, &unsent), 0);
  ck_assert_int_eq(unsent, 0);
  char received[16] = {0};
  ck_assert_int_eq(recv(ends.receiver, received, strlen(text), MSG_WAITALL), strlen(text));
  ck_assert_str_eq(received, text);
}

TEST(a_thread_that_did_not_ask_is_never_held) {
  link_ends ends = connect_over_loopback();
  send_each_byte(ends, "abcde");
  assert_all_sent(ends, "abcde");
}

TEST(a_thread_that_is_about_to_wait_is_not_held) {
  link_ends ends = connect_over_loopback();
  pd_burst_allow_holding(true);
  send_each_byte(ends, "ab");
  pd_burst_allow_holding(false);
  send_each_byte(ends, "cde");
  assert_all_sent(ends, "abcde");
}

TEST(the_writes_of_lone_calls_are_prompt) {
  link_ends first = connect_over_loopback(), second = connect_over_loopback();
  pd_burst_allow_holding(true);
  send_each_byte(first, "ab");
  send_each_byte(second, "cd");
  assert_all_sent(first, "ab");
  assert_all_sent(second, "cd");
}

LOOP_TEST(each_way_to_end_a_burst_sends_all_of_it, 3) {
  link_ends first = connect_over_loopback(), second = connect_over_loopback();
  pd_burst_allow_holding(true);
  send_each_byte(first, "abcde");
  send_each_byte(second, "fghij");
  ck_assert(pd_burst_holds_writes());
  if (_i == 0) pd_burst_end();
  if (_i == 1) ck_assert_int_eq(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 0), 0);
  if (_i == 2) {
    usleep(1000);
    pd_burst_end_if_old();
  }
  assert_all_sent(first, "abcde");
  assert_all_sent(second, "fghij");
}
