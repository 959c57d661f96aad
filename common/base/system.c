#include "common/base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "common/base/alloc.h"
#include "common/base/cgroup.h"
#include "common/base/mix.h"

int64_t pd_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * PD_SECOND + now.tv_nsec;
}

uint64_t pd_random_id(void) {
  static _Thread_local uint64_t state;
  if (!state && getrandom(&state, sizeof state, 0) != sizeof state)
    state = (uint64_t)pd_now() * (uint64_t)syscall(SYS_gettid);
  uint64_t id = 0;
  while (!id) id = pd_mix(++state);
  return id;
}

pd_status *pd_thread_start(pthread_t *out_thread, const char *name, void *(*run)(void *), void *argument) {
  int error = pthread_create(out_thread, NULL, run, argument);
  if (error) return pd_error(PD_RESOURCE_EXHAUSTED, "cannot start the thread %s: %s", name, strerror(error));
  char short_name[16];
  snprintf(short_name, sizeof short_name, "%s", name);
  pthread_setname_np(*out_thread, short_name);
  return NULL;
}

void pd_condition_init(pthread_cond_t *condition) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(condition, &attributes);
  pthread_condattr_destroy(&attributes);
}

bool pd_condition_wait_for(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t duration) {
  struct timespec until;
  clock_gettime(CLOCK_MONOTONIC, &until);
  int64_t nanoseconds = until.tv_nsec + PD_MAX(duration, 0);
  until = (struct timespec){until.tv_sec + nanoseconds / PD_SECOND, nanoseconds % PD_SECOND};
  return pthread_cond_timedwait(condition, mutex, &until) != ETIMEDOUT;
}

static pd_status *read_all(int file, size_t limit, char **data, size_t *size) {
  for (size_t capacity = 0;;) {
    if (!pd_reserve(data, &capacity, *size + 4 * PD_KIB, 1)) return pd_out_of_memory();
    ssize_t got = read(file, *data + *size, capacity - *size - 1);
    if (got < 0 && errno == EINTR) continue;
    PD_REQUIRE(got >= 0, "%s", strerror(errno));
    *size += (size_t)got;
    (*data)[*size] = '\0';
    PD_REQUIRE(*size <= limit, "it is larger than %zu bytes", limit);
    if (got == 0) return NULL;
  }
}

pd_status *pd_read_file(const char *path, size_t limit, char **out_data, size_t *out_size) {
  *out_data = NULL;
  *out_size = 0;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) {
    pd_code code = errno == ENOENT   ? PD_NOT_FOUND
                   : errno == EACCES ? PD_PERMISSION_DENIED
                                     : PD_INVALID_ARGUMENT;
    return pd_error(code, "cannot read %s: %s", path, strerror(errno));
  }
  pd_status *status = read_all(file, limit, out_data, out_size);
  close(file);
  if (!status) return NULL;
  pd_free(*out_data);
  *out_data = NULL;
  return pd_status_prefix(status, "cannot read %s", path);
}

int pd_usable_cores(void) {
  cpu_set_t allowed;
  long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                   : sysconf(_SC_NPROCESSORS_ONLN);
  double quota = pd_cgroup_cores("");
  // A fraction of a core counts as one.
  return PD_MAX((int)(PD_MIN((double)count, quota) + 0.999), 1);
}

size_t pd_usable_memory(void) {
  double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
  double limit = pd_cgroup_memory("");
  return (size_t)PD_MIN(installed, limit);
}

void pd_flush_denormals(void) {
#if defined(__x86_64__)
  enum { FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x40 };
  _mm_setcsr(_mm_getcsr() | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
#elif defined(__aarch64__)
  uint64_t control;
  __asm__ volatile("mrs %0, fpcr" : "=r"(control));
  __asm__ volatile("msr fpcr, %0" : : "r"(control | (uint64_t)1 << 24));
#endif
}

size_t pd_resident_bytes(void) {
  char *text, *second;
  size_t size;
  pd_status *status = pd_read_file("/proc/self/statm", PD_KIB, &text, &size);
  pd_status_release(status);
  if (status) return 0;
  // The second number in the file is the count of resident pages.
  (void)strtoull(text, &second, 10);
  size_t pages = strtoull(second, NULL, 10);
  pd_free(text);
  return pages * (size_t)sysconf(_SC_PAGESIZE);
}
