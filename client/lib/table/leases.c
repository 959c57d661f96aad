// Renews the leases of the process's temporary tables, on a thread that exists while there are any.
#include "client/lib/table/upkeep.h"
#include "common/base/system.h"

// Several renewals in a row may fail before a lease runs out.
#define RENEWAL_PERIOD (PD_LEASE_MS * PD_MILLISECOND / 12)

static struct {
  pthread_mutex_t mutex;
  pthread_cond_t emptied;
  pd_list tables;  // not retained
  bool has_thread;
} leases = {.mutex = PTHREAD_MUTEX_INITIALIZER};

// A table whose last reference has gone is about to leave the list.
static bool retain_unless_closed(pd_sharded_table *table) {
  int refs = table->refs;
  while (refs && !atomic_compare_exchange_weak(&table->refs, &refs, refs + 1)) continue;
  return refs;
}

// Unlocks for each table. Any call that names a table renews its lease.
static void renew_all_locked(void) {
  for (size_t left = leases.tables.count; left && leases.tables.first; left--) {
    pd_sharded_table *table = PD_CONTAINER_OF(leases.tables.first, pd_sharded_table, lease);
    pd_list_move_to_end(&leases.tables, &table->lease);
    if (!retain_unless_closed(table)) continue;
    pthread_mutex_unlock(&leases.mutex);
    pd_patience briefly = pd_patience_for_tidying();
    pd_status_release(pd_sharded_check(table, &briefly, NULL));
    pd_sharded_table_close(table);
    pthread_mutex_lock(&leases.mutex);
  }
}

static void *renew_now_and_then(PD_UNUSED void *unused) {
  pthread_mutex_lock(&leases.mutex);
  while (leases.tables.count) {
    if (!pd_condition_wait_for(&leases.emptied, &leases.mutex, RENEWAL_PERIOD)) renew_all_locked();
  }
  leases.has_thread = false;
  pthread_mutex_unlock(&leases.mutex);
  return NULL;
}

// The tables stay the parent's, and the child has no thread.
static void start_afresh_in_child(void) {
  while (leases.tables.first) pd_list_pop(&leases.tables);
  leases.has_thread = false;
  pthread_mutex_init(&leases.mutex, NULL);
  pd_condition_init(&leases.emptied);
}

static void prepare_for_first_lease(void) {
  pd_condition_init(&leases.emptied);
  pthread_atfork(NULL, NULL, start_afresh_in_child);
}

pd_status *pd_lease_begin(pd_sharded_table *table) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, prepare_for_first_lease);
  pd_status *status = NULL;
  pthread_mutex_lock(&leases.mutex);
  if (!leases.has_thread) {
    pthread_t thread;
    status = pd_thread_start(&thread, "pd-leases", renew_now_and_then, NULL);
    leases.has_thread = !status;
    if (!status) pthread_detach(thread);
  }
  if (!status) pd_list_append(&leases.tables, &table->lease);
  pthread_mutex_unlock(&leases.mutex);
  return status;
}

bool pd_lease_end(pd_sharded_table *table) {
  pthread_mutex_lock(&leases.mutex);
  bool had_lease = table->lease.linked;
  if (had_lease) pd_list_remove(&leases.tables, &table->lease);
  if (had_lease && !leases.tables.count) pthread_cond_signal(&leases.emptied);
  pthread_mutex_unlock(&leases.mutex);
  return had_lease;
}
