#include "common/base/cancel.h"

void pd_cancel_init(pd_cancel *cancel) {
  *cancel = (pd_cancel){.mutex = PTHREAD_MUTEX_INITIALIZER, .hook_returned = PTHREAD_COND_INITIALIZER};
}

void pd_cancel_destroy(pd_cancel *cancel) {
  pd_status_release(pd_cancel_reason(cancel));
  pthread_cond_destroy(&cancel->hook_returned);
  pthread_mutex_destroy(&cancel->mutex);
}

void pd_cancel_fire(pd_cancel *cancel, pd_status *reason) {
  pthread_mutex_lock(&cancel->mutex);
  if (pd_cancel_reason(cancel)) {
    pthread_mutex_unlock(&cancel->mutex);
    pd_status_release(reason);
    return;
  }
  atomic_store_explicit(&cancel->reason, reason, memory_order_release);
  cancel->firing_thread = pthread_self();
  while (cancel->hooks.first) {
    pd_cancel_hook *hook = PD_CONTAINER_OF(pd_list_pop(&cancel->hooks), pd_cancel_hook, link);
    cancel->running = hook;
    pthread_mutex_unlock(&cancel->mutex);
    hook->run(hook, reason);
    pthread_mutex_lock(&cancel->mutex);
    cancel->running = NULL;
    pthread_cond_broadcast(&cancel->hook_returned);
  }
  pthread_mutex_unlock(&cancel->mutex);
}

bool pd_cancel_add(pd_cancel *cancel, pd_cancel_hook *hook, pd_cancel_fn *run) {
  pthread_mutex_lock(&cancel->mutex);
  bool added = !pd_cancel_reason(cancel);
  hook->run = run;
  if (added) pd_list_append(&cancel->hooks, &hook->link);
  pthread_mutex_unlock(&cancel->mutex);
  return added;
}

void pd_cancel_add_or_run(pd_cancel *cancel, pd_cancel_hook *hook, pd_cancel_fn *run) {
  if (!pd_cancel_add(cancel, hook, run)) run(hook, pd_cancel_reason(cancel));
}

void pd_cancel_remove(pd_cancel *cancel, pd_cancel_hook *hook) {
  pthread_mutex_lock(&cancel->mutex);
  if (hook->link.linked) pd_list_remove(&cancel->hooks, &hook->link);
  while (cancel->running == hook && !pthread_equal(cancel->firing_thread, pthread_self())) {
    pthread_cond_wait(&cancel->hook_returned, &cancel->mutex);
  }
  pthread_mutex_unlock(&cancel->mutex);
}
