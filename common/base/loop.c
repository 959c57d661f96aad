#include "common/base/loop.h"

#include <event2/event.h>
#include <event2/thread.h>
#include <semaphore.h>

#include "common/base/alloc.h"
#include "common/base/system.h"

struct pd_loop {
  struct event_base *base;
  struct event *posted;
  pthread_t thread;
  bool started;
  pthread_mutex_t mutex;  // guards the next
  pd_list tasks;
};

static void run_tasks(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *context) {
  pd_loop *loop = context;
  pthread_mutex_lock(&loop->mutex);
  pd_list tasks = loop->tasks;
  loop->tasks = (pd_list){0};
  pthread_mutex_unlock(&loop->mutex);
  while (tasks.first) {
    pd_task *task = PD_CONTAINER_OF(pd_list_pop(&tasks), pd_task, link);
    task->run(task);
  }
}

static void *serve(void *context) {
  event_base_loop(((pd_loop *)context)->base, EVLOOP_NO_EXIT_ON_EMPTY);
  return NULL;
}

static void enable_threads(void) {
  evthread_use_pthreads();
}

pd_status *pd_loop_new(const char *name, pd_loop **out_loop) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, enable_threads);
  pd_loop *loop = pd_malloc(sizeof *loop);
  if (!loop) return pd_out_of_memory();
  *loop = (pd_loop){.base = event_base_new(), .mutex = PTHREAD_MUTEX_INITIALIZER};
  if (loop->base) loop->posted = event_new(loop->base, -1, 0, run_tasks, loop);
  pd_status *status = loop->posted ? pd_thread_start(&loop->thread, name, serve, loop)
                                   : pd_error(PD_RESOURCE_EXHAUSTED, "cannot make an event loop");
  loop->started = !status;
  if (status) {
    pd_loop_free(loop);
    return status;
  }
  *out_loop = loop;
  return NULL;
}

static void stop(void *context) {
  event_base_loopbreak(((pd_loop *)context)->base);
}

void pd_loop_free(pd_loop *loop) {
  if (!loop) return;
  if (loop->started) {
    pd_loop_call(loop, stop, loop);
    pthread_join(loop->thread, NULL);
  }
  if (loop->posted) event_free(loop->posted);
  if (loop->base) event_base_free(loop->base);
  pd_free(loop);
}

struct event_base *pd_loop_base(const pd_loop *loop) {
  return loop->base;
}

void pd_loop_post(pd_loop *loop, pd_task *task, void (*run)(pd_task *task)) {
  task->run = run;
  // Woken under the lock: once the task has run, the loop may be freed.
  pthread_mutex_lock(&loop->mutex);
  pd_list_append(&loop->tasks, &task->link);
  if (loop->tasks.count == 1) event_active(loop->posted, 0, 0);
  pthread_mutex_unlock(&loop->mutex);
}

typedef struct waited_call {
  pd_task task;
  void (*function)(void *context);
  void *context;
  sem_t returned;
} waited_call;

static void run_waited_call(pd_task *task) {
  waited_call *call = PD_CONTAINER_OF(task, waited_call, task);
  call->function(call->context);
  sem_post(&call->returned);
}

void pd_loop_call(pd_loop *loop, void (*function)(void *context), void *context) {
  waited_call call = {.function = function, .context = context};
  sem_init(&call.returned, 0, 0);
  pd_loop_post(loop, &call.task, run_waited_call);
  while (sem_wait(&call.returned) != 0) {
  }
  sem_destroy(&call.returned);
}
