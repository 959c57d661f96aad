// The daemon's command line. Each setting is declared once, in a table in settings.c.
#pragma once

#include <stdio.h>

#include "common/base/status.h"

// The texts borrow from the arguments. What was not given is NULL, -1 or false.
typedef struct pd_settings {
  const char *cluster, *ps_hosts, *worker_hosts, *job, *listen;
  int task, devices, threads, star_port, step_timeout;
  bool help, version;
} pd_settings;

// Takes "--name value" and "--name=value", with '-' or '_' inside names.
PD_MUST_USE pd_status *pd_settings_parse(int count, char *const *arguments, pd_settings *out_settings);

void pd_settings_print_help(FILE *stream);
