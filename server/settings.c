#include "server/settings.h"

#include "common/base/text.h"

typedef enum kind { TEXT, NUMBER, SWITCH } kind;

typedef struct setting {
  const char *name, *alias, *value_name;
  kind kind;
  size_t offset;
  int minimum, maximum;
  const char *help;
} setting;

#define FIELD(name) .offset = offsetof(pd_settings, name)

static const setting table[] = {
    {"cluster", NULL, "JSON|@FILE", TEXT, FIELD(cluster),
     .help = "the cluster: {\"ps\": [\"HOST:PORT\"], \"worker\": [...]}"},
    {"job", "job_name", "NAME", TEXT, FIELD(job), .help = "this task's job"},
    {"task", "task_index", "N", NUMBER, FIELD(task), 0, INT32_MAX, "this task's index in its job"},
    {"ps_hosts", NULL, "HOST:PORT,...", TEXT, FIELD(ps_hosts), .help = "the ps job, instead of --cluster"},
    {"worker_hosts", NULL, "HOST:PORT,...", TEXT, FIELD(worker_hosts),
     .help = "the worker job, instead of --cluster"},
    {"listen", NULL, "HOST:PORT", TEXT, FIELD(listen),
     .help = "where to listen (default: from this task's cluster entry)"},
    {"star-port", NULL, "PORT", NUMBER, FIELD(star_port), 0, 65535,
     "the port of the Star path (default: any free one)"},
    {"step-timeout", NULL, "SECONDS", NUMBER, FIELD(step_timeout), 1, 1000000,
     "for all subgraphs of a paramd.v1 step to arrive (default: 60)"},
    {"devices", NULL, "N", NUMBER, FIELD(devices), 1, 1024, "CPU devices (default: 1)"},
    {"threads", NULL, "N", NUMBER, FIELD(threads), 1, 1024,
     "threads for kernels (default: the cores that the process may use)"},
    {"help", "h", "", SWITCH, FIELD(help), .help = "print this text"},
    {"version", NULL, "", SWITCH, FIELD(version), .help = "print the version"},
};

static bool is_joiner(char c) {
  return c == '-' || c == '_';
}

static bool is_spelling_of(pd_bytes given, const char *name) {
  if (!name || given.size != strlen(name)) return false;
  for (size_t i = 0; i < given.size; i++) {
    if (given.data[i] != name[i] && !(is_joiner(given.data[i]) && is_joiner(name[i]))) return false;
  }
  return true;
}

static const setting *find(pd_bytes name) {
  for (const setting *own = table; own < table + PD_COUNT_OF(table); own++) {
    if (is_spelling_of(name, own->name) || is_spelling_of(name, own->alias)) return own;
  }
  return NULL;
}

static pd_status *store(const setting *own, const char *value, pd_settings *settings) {
  void *field = (char *)settings + own->offset;
  PD_REQUIRE(value || own->kind == SWITCH, "--%s needs a value: %s", own->name, own->value_name);
  PD_REQUIRE(!value || own->kind != SWITCH, "--%s takes no value", own->name);
  if (own->kind == SWITCH) *(bool *)field = true;
  if (own->kind == TEXT) *(const char **)field = value;
  if (own->kind != NUMBER) return NULL;
  uint64_t number;
  PD_REQUIRE(pd_text_to_number(pd_text_trim(pd_bytes_of(value)), (uint64_t)own->maximum, &number) &&
                 (int)number >= own->minimum,
             "--%s must be a whole number from %d to %d, not '%s'", own->name, own->minimum, own->maximum,
             value);
  *(int *)field = (int)number;
  return NULL;
}

pd_status *pd_settings_parse(int count, char *const *arguments, pd_settings *out_settings) {
  *out_settings =
      (pd_settings){.task = -1, .devices = -1, .threads = -1, .star_port = -1, .step_timeout = -1};
  for (int i = 0; i < count; i++) {
    pd_bytes rest = pd_bytes_of(arguments[i]);
    PD_REQUIRE(pd_text_skip(&rest, "--") || pd_text_skip(&rest, "-"),
               "unexpected argument '%s'; a value with spaces needs quotes around it", arguments[i]);
    const char *value = strchr(rest.data, '=');
    pd_bytes name = pd_text_take(&rest, '=');
    const setting *own = find(name);
    PD_REQUIRE(own, "unknown flag --%.*s; --help lists the flags", PD_BYTES_ARGS(name));
    if (value) {
      value++;
    } else if (own->kind != SWITCH && i + 1 < count && strncmp(arguments[i + 1], "--", 2) != 0) {
      value = arguments[++i];
    }
    PD_TRY(store(own, value, out_settings));
  }
  return NULL;
}

void pd_settings_print_help(FILE *stream) {
  fputs(
      "Usage: paramd [FLAG...]\n\n"
      "A parameter server for TensorFlow clusters. What the flags leave open comes from TF_CONFIG.\n"
      "With neither, it is a single ps on 127.0.0.1:2222.\n\n",
      stream);
  for (const setting *own = table; own < table + PD_COUNT_OF(table); own++) {
    int width = fprintf(stream, "  --%s %s", own->name, own->value_name);
    fprintf(stream, "%*s%s", 32 - width, "", own->help);
    if (own->alias) fprintf(stream, " (also -%s%s)", own->alias[1] ? "-" : "", own->alias);
    fputc('\n', stream);
  }
}
