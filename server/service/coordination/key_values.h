// The leader's store of keys and values, with the calls that wait for a key. Thread-safe.
//
// Keys are like paths: slashes at either end do not count, and several in a row count as one.
#pragma once

#include "common/base/hash_table.h"
#include "server/net/rpc/server.h"

typedef struct pd_key_values {
  pthread_mutex_t mutex;  // guards the rest
  pd_hash_table pairs;
  size_t bytes;  // that the pairs take
  pd_list waiters;
  pd_status *closed;  // once set, no call waits
} pd_key_values;

void pd_key_values_init(pd_key_values *store);
void pd_key_values_destroy(pd_key_values *store);  // needs no call to be waiting

// Answers the calls that wait for this key. Errors: ALREADY_EXISTS; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_key_values_insert(pd_key_values *store, const char *key, pd_bytes value,
                                            bool may_overwrite);

// Answers `call` with a KeyValueResponse. If the key is absent, the call waits for it or is NOT_FOUND.
// `key` lasts as long as the call.
void pd_key_values_get(pd_key_values *store, const char *key, bool waits, pd_rpc_call *call);

// Removes the key, and all keys below it.
PD_MUST_USE pd_status *pd_key_values_delete(pd_key_values *store, const char *key);

// Ends the waiting calls whose clients have given up.
void pd_key_values_tidy(pd_key_values *store);

// Fails the calls that wait, now or later. Borrows `reason`. Once only.
void pd_key_values_close(pd_key_values *store, pd_status *reason);
