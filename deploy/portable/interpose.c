// Joins the writes of a gRPC that is a shared library, whose calls the linker's --wrap cannot reach: see
// common/rpc/burst.h. The loader prefers a program's own functions to the C library's, so these get those
// calls.
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SEEN_BY_LIBRARIES __attribute__((visibility("default")))

__typeof__(sendmsg) pd_wrapped_sendmsg __asm__("__wrap_sendmsg");
__typeof__(sendmsg) pd_real_sendmsg __asm__("__real_sendmsg");
__typeof__(epoll_wait) pd_wrapped_epoll_wait __asm__("__wrap_epoll_wait");
__typeof__(epoll_wait) pd_real_epoll_wait __asm__("__real_epoll_wait");

// The parameters have the names that the C library gives them.
SEEN_BY_LIBRARIES ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
  return pd_wrapped_sendmsg(fd, message, flags);
}

SEEN_BY_LIBRARIES int epoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout) {
  return pd_wrapped_epoll_wait(epfd, events, maxevents, timeout);
}

ssize_t pd_real_sendmsg(int socket, const struct msghdr *message, int flags) {
  return syscall(SYS_sendmsg, socket, message, flags);
}

int pd_real_epoll_wait(int poller, struct epoll_event *events, int capacity, int timeout) {
  return epoll_pwait(poller, events, capacity, timeout, NULL);
}
