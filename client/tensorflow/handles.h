// The clients, tables and teams that kernels use. All kernels of a process that describe the same one share
// it.
//
// A description is an attr that paramd/tensorflow/_descriptions.py writes: NAME=VALUE fields, each followed
// by a NUL. SavedModels store descriptions, so a field keeps its meaning for good, and one that must not be
// ignored needs a higher `format`. A table's own fields are followed by the description of each of its
// daemons, which begins with the field `daemon`.
//
// If the environment variable PARAMD_FOLLOWERS has addresses, with commas between them, a table is read from
// those instead, with the settings of its first daemon.
//
// Nothing connects until a kernel runs, since TensorFlow also makes kernels that it never runs. An attempt
// that fails is not remembered. A handle is closed with its last kernel.
#pragma once

#include "client/tensorflow/kernel.h"

typedef struct pd_tf_handle pd_tf_handle;

// Each gives a reference, or NULL with the reason in `status`. A daemon's `settings` are its fields but the
// first.
pd_tf_handle *pd_tf_find_daemon(const char *address, const char *settings, size_t size, TF_Status *status);
pd_tf_handle *pd_tf_find_table(const char *description, size_t size, TF_Status *status);
pd_tf_handle *pd_tf_find_team(const char *description, size_t size, TF_Status *status);
void pd_tf_handle_release(pd_tf_handle *handle);  // accepts NULL

// Gives the handle's pd_client, pd_sharded_table or pd_team, or NULL with the reason in `status`. It may
// block.
void *pd_tf_handle_open(pd_tf_handle *handle, TF_Status *status);

// The width of a table's rows, once it is open.
int64_t pd_tf_table_dim(const pd_tf_handle *table);

// A team is for one thread at a time.
void pd_tf_team_lock(pd_tf_handle *team);
void pd_tf_team_unlock(pd_tf_handle *team);
