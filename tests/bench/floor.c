// The least that a call can cost: echo servers that do no other work, and their clients.
//
//   floor serve tcp|grpc               logs its address, and serves until it is killed
//   floor call tcp|grpc PORT SECONDS   keeps one call in flight, and prints each one's latency in nanoseconds
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "common/base/system.h"
#include "common/rpc/client.h"
#include "tests/bench/bare_server.h"

// About the size of an `echo` call on Star.
enum { MESSAGE_SIZE = 64, MAX_CALLS = 1 << 24 };
#define METHOD "/paramd.bench.Floor/Echo"

// ---- TCP ----

static void watch(int poller, int socket) {
  require(epoll_ctl(poller, EPOLL_CTL_ADD, socket, &(struct epoll_event){EPOLLIN, {.fd = socket}}) == 0,
          "cannot watch a socket");
}

// Three system calls for each echo: wait, receive and send.
static void serve_tcp(void) {
  int listener = listen_for_tcp(), poller = epoll_create1(0);
  watch(poller, listener);
  for (struct epoll_event event; epoll_wait(poller, &event, 1, -1) == 1;) {
    char message[MESSAGE_SIZE];
    if (event.data.fd == listener) {
      watch(poller, accept(listener, NULL, NULL));
      continue;
    }
    ssize_t size = recv(event.data.fd, message, sizeof message, 0);
    if (size <= 0 || send(event.data.fd, message, (size_t)size, MSG_NOSIGNAL) != size) close(event.data.fd);
  }
}

static void call_tcp(long port) {
  static int connection;
  struct sockaddr_in address = loopback(port);
  if (!connection) {
    connection = tcp_socket();
    require(connect(connection, &address, sizeof address) == 0, "cannot connect");
  }
  char message[MESSAGE_SIZE] = {0};
  require(send(connection, message, sizeof message, 0) == sizeof message &&
              recv(connection, message, sizeof message, MSG_WAITALL) == sizeof message,
          "the echo did not come");
}

// ---- gRPC ----

static void write_message(pd_writer *writer) {
  pd_write_raw(writer, (pd_bytes){(char[MESSAGE_SIZE]){0}, MESSAGE_SIZE});
}

static void answer(PD_UNUSED void *service, pd_rpc_call *call) {
  pd_writer reply = {0};
  write_message(&reply);
  pd_rpc_answer(call, NULL, &reply);
}

static void serve_grpc(void) {
  static const pd_rpc_method method = {METHOD, answer};
  serve_grpc_for_ever(&method);
}

static void on_answer(void *answered, pd_status *status, PD_UNUSED pd_reader reply) {
  check(status);
  sem_post(answered);
}

static void call_grpc(long port) {
  static pd_rpc_channel *channel;
  static sem_t answered;
  if (!channel) {
    pd_rpc *rpc;
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%ld", port);
    sem_init(&answered, 0, 0);
    check(pd_rpc_new(1, &rpc));
    check(pd_rpc_channel_new(rpc, address, &channel));
  }
  pd_writer request = {0};
  write_message(&request);
  check(pd_rpc_send(channel, &(pd_rpc_options){.path = METHOD}, &request, on_answer, &answered));
  sem_wait(&answered);
}

int main(int argc, char **argv) {
  bool tcp = argc >= 3 && strcmp(argv[2], "tcp") == 0;
  if (argc == 3) (tcp ? serve_tcp : serve_grpc)();
  if (argc != 5) return EXIT_FAILURE;
  static int64_t times[MAX_CALLS];
  long port = strtol(argv[3], NULL, 10);
  size_t count = 0;
  times[0] = pd_now();
  for (int64_t end = times[0] + (int64_t)(strtod(argv[4], NULL) * PD_SECOND);
       times[count] < end && count + 1 < MAX_CALLS;) {
    (tcp ? call_tcp : call_grpc)(port);
    times[++count] = pd_now();
  }
  for (size_t i = 0; i < count; i++) printf("%lld\n", (long long)(times[i + 1] - times[i]));
  return EXIT_SUCCESS;
}
