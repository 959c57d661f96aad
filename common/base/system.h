// What the operating system gives this process: time, randomness, threads, cores and memory.
#pragma once

#include <pthread.h>

#include "common/base/status.h"

#define PD_MICROSECOND ((int64_t)1000)
#define PD_MILLISECOND (1000 * PD_MICROSECOND)
#define PD_SECOND (1000 * PD_MILLISECOND)

// Monotonic nanoseconds. All durations are in nanoseconds.
int64_t pd_now(void);

// Never 0. Differs between threads and processes; not for secrets.
uint64_t pd_random_id(void);

// `name` shows in top and perf, cut to 15 bytes.
PD_MUST_USE pd_status *pd_thread_start(pthread_t *out_thread, const char *name, void *(*run)(void *),
                                       void *argument);

// A condition whose time-outs go by pd_now, so that setting the system's clock cannot stretch them.
void pd_condition_init(pthread_cond_t *condition);

// Waits on such a condition, and no other, for at most `duration`. Returns false on a time-out.
bool pd_condition_wait_for(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t duration);

// Both respect the limits of the process's control group.
int pd_usable_cores(void);
size_t pd_usable_memory(void);

// How much of this process is in memory. 0 if that cannot be read.
size_t pd_resident_bytes(void);

// Makes this thread, and those that it starts later, treat denormal floats as zero, as TensorFlow's do.
void pd_flush_denormals(void);

// Reads a whole file of at most `limit` bytes and adds a terminator. Free it with pd_free.
PD_MUST_USE pd_status *pd_read_file(const char *path, size_t limit, char **out_data, size_t *out_size);
