// What belongs to the whole process. It comes before any other thread starts, so that they all inherit it.
#include <signal.h>
#include <sys/resource.h>

#include "common/base/alloc.h"
#include "common/base/heap.h"
#include "common/base/system.h"
#include "server/daemon/daemon.h"

enum { TICKS_BETWEEN_TRIMS = 5 };

static pd_status *start(PD_UNUSED pd_daemon *daemon) {
  signal(SIGPIPE, SIG_IGN);
  signal(SIGXFSZ, SIG_IGN);  // a write past the limit on file sizes fails instead
  pd_flush_denormals();
  // After one EMFILE gRPC never accepts a connection again.
  struct rlimit files;
  if (getrlimit(RLIMIT_NOFILE, &files) == 0)
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
  pd_heap_tune();
  return NULL;
}

static void tick(PD_UNUSED pd_daemon *daemon) {
  static unsigned ticks;
  if (++ticks % TICKS_BETWEEN_TRIMS == 0) pd_block_trim();
  pd_heap_review();
}

const pd_module pd_process_module = {.start = start, .tick = tick};
