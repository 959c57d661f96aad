// The daemon's settings. Each is a field here and a row of the table in settings.c, which makes it a flag, an
// environment variable and a key of the config file. They win over each other in that order.
#pragma once

#include <stdio.h>

#include "common/base/arena.h"
#include "common/base/status.h"

// A setting that is not given has its row's fallback. Without one, a number is -1 and anything else is zero.
typedef struct pd_settings {
  const char *cluster, *ps_hosts, *worker_hosts, *job, *listen, *collective_leader;
  int task, devices, threads, star_port;
  int64_t step_timeout, drain_timeout, idle_exit;

  size_t memory_budget;
  int max_calls, max_connections;

  const char *allow, *file_root, *s3_root;
  int local_users;  // pd_local_users
  const char *tls_cert, *tls_key, *tls_client_ca, *tls_ca, *tls_server_name;

  const char *state_dir, *restore_from, *reshard;
  bool reshard_accept_loss;
  int64_t snapshot_interval;
  int snapshot_keep;
  int wal;  // pd_wal_mode
  int64_t wal_interval;
  size_t wal_limit;

  const char *etcd, *etcd_prefix, *advertise, *zone;
  const char *etcd_ca, *etcd_cert, *etcd_key;
  int copies, partitions;
  size_t copy_rate;  // bytes a second
  int64_t handover_timeout;

  const char *follow, *follow_save, *follow_tables;
  const char *follow_ca, *follow_cert, *follow_key, *follow_server_name;
  int follow_dtype;  // 0 for each table's own, or else 1 more than a pd_embedding_dtype
  int64_t follow_max_lag;
  bool follow_accept_loss;

  const char *http;
  int log_level, log_format;  // pd_log_level and pd_log_format
  int64_t log_waits_after;

  const char *config;
  bool check_config, help, version;

  pd_arena arena;        // holds the texts
  const char **origins;  // by row: where the value was given, or NULL
} pd_settings;

// `environment` is NULL or a list like `environ`. Clear the settings also after an error.
PD_MUST_USE pd_status *pd_settings_load(int count, char *const *arguments, char *const *environment,
                                        pd_settings *out_settings);
void pd_settings_clear(pd_settings *settings);

// Whether the setting of this name, such as "copies", was given, or has its default.
bool pd_settings_was_given(const pd_settings *settings, const char *name);

// The settings that were given, as a config file that says where each came from.
void pd_settings_print(const pd_settings *settings, FILE *stream);

void pd_settings_print_help(FILE *stream);
