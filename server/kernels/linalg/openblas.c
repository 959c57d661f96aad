#include "server/kernels/linalg/openblas.h"

#include <semaphore.h>
#include <stdlib.h>

// Each call borrows a work buffer from a table of a fixed size. Every build's has at least this many.
enum { BUFFERS = 50 };

static sem_t free_buffers;

// OpenBLAS reads its settings from the environment, in a constructor of this same priority. This one runs
// first because it is linked first.
__attribute__((constructor(101))) static void configure(void) {
  sem_init(&free_buffers, 0, BUFFERS);
  setenv("OPENBLAS_NUM_THREADS", "1", 1);
#ifdef __x86_64__
  // OpenBLAS picks its loops by the processor's model number, and guesses badly for models newer than itself.
  // This picks them by instruction set, unless the environment has chosen.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    setenv("OPENBLAS_CORETYPE", "Haswell", 0);
#endif
}

void pd_openblas_enter(void) {
  while (sem_wait(&free_buffers) != 0) continue;  // A signal has interrupted it.
}

void pd_openblas_leave(void) {
  sem_post(&free_buffers);
}
