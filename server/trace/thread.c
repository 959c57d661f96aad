#include "server/trace/thread.h"

#include <sys/syscall.h>
#include <unistd.h>

uint32_t pd_this_thread_id(void) {
  static _Thread_local uint32_t id;
  if (PD_UNLIKELY(!id)) id = (uint32_t)syscall(SYS_gettid);  // glibc has gettid only from 2.30.
  return id;
}
