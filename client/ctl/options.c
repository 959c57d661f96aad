#include "client/ctl/options.h"

#include <math.h>

#include "client/formats/scanner.h"
#include "common/base/text.h"

typedef enum kind { SWITCH, TEXT, LIST, NUMBER, SECONDS } kind;

typedef struct flag {
  const char *name, *value_name;
  kind kind;
  size_t offset;
  unsigned group;  // 0: every command takes it
  const char *help;
} flag;

#define FIELD(name) offsetof(pd_ctl_options, name)

static const flag table[] = {
    {"feed", "NAME", LIST, FIELD(feeds), PD_FLAGS_REGISTER, "a tensor that each run gives; repeatable"},
    {"fetch", "NAME", LIST, FIELD(fetches), PD_FLAGS_REGISTER, "a tensor that each run gets; repeatable"},
    {"feed", "NAME=VALUE", LIST, FIELD(feeds), PD_FLAGS_RUN, "the same as NAME=VALUE alone"},
    {"fetch", "NAME[=FILE]", LIST, FIELD(fetches), PD_FLAGS_RUN,
     "a tensor to print, or to save as .npy; repeatable"},
    {"out", "FOLDER", TEXT, FIELD(out), PD_FLAGS_RUN,
     "save the fetches there as .npy files, instead of printing them"},
    {"target-node", "NAME", LIST, FIELD(target_nodes), PD_FLAGS_GRAPH,
     "a node to run for its effect; repeatable"},
    {"clear-devices", "", SWITCH, FIELD(clear_devices), PD_FLAGS_GRAPH,
     "run every node on CPU:0, wherever it is placed"},
    {"timeout", "SECONDS", SECONDS, FIELD(timeout_ms), PD_FLAGS_RUN,
     "give up on the run after this long (default: never)"},
    {"step-id", "N", NUMBER, FIELD(step_id), PD_FLAGS_RUN, "the step that this run is a part of"},
    {"graph-count", "N", NUMBER, FIELD(graph_count), PD_FLAGS_RUN,
     "how many runs the daemon gets for that step (default: 1)"},
    {"markdown", "", SWITCH, FIELD(markdown), PD_FLAGS_OPS, "print the list as a Markdown table"},
    {"job", "NAME", TEXT, FIELD(job), PD_FLAGS_CHECK,
     "only the nodes that are placed on this job, such as ps"},
    {"target", "HOST:PORT", TEXT, FIELD(target), PD_FLAGS_DAEMON, "the daemon (default: 127.0.0.1:2222)"},
    {"path", "auto|star|grpc", TEXT, FIELD(path), PD_FLAGS_DAEMON,
     "how to reach it (default: auto, which prefers star)"},
    {"connect-timeout", "SECONDS", SECONDS, FIELD(connect_timeout_ms), PD_FLAGS_DAEMON,
     "how long to wait for it (default: 3)"},
    {"json", "", SWITCH, FIELD(json), 0, "print one JSON object, also for an error"},
    {"help", "", SWITCH, FIELD(help), 0, "print this text"},
};

static bool is_taken(const flag *own, unsigned groups) {
  return !own->group || own->group & groups;
}

// As paramd does, it takes '_' for '-'.
static bool is_spelling_of(pd_bytes given, const char *name) {
  if (given.size != strlen(name)) return pd_bytes_is(given, "h") && strcmp(name, "help") == 0;
  for (size_t i = 0; i < given.size; i++) {
    if (given.data[i] != name[i] && !(given.data[i] == '_' && name[i] == '-')) return false;
  }
  return true;
}

static bool is_flag(const char *argument) {
  return argument[0] == '-' && argument[1];
}

static const flag *find(const char *argument, unsigned groups) {
  pd_bytes rest = pd_bytes_of(argument + (argument[1] == '-' ? 2 : 1)), name = pd_text_take(&rest, '=');
  for (const flag *own = table; own < table + PD_COUNT_OF(table); own++) {
    if (is_taken(own, groups) && is_spelling_of(name, own->name)) return own;
  }
  return NULL;
}

// The value of the flag at `*index`, or NULL. Moves on if that is the next argument.
static char *take_value(const flag *own, int count, char *const *arguments, int *index) {
  char *equals = strchr(arguments[*index], '=');
  if (equals) return equals + 1;
  bool follows = own->kind != SWITCH && *index + 1 < count && strncmp(arguments[*index + 1], "--", 2) != 0;
  return follows ? arguments[++*index] : NULL;
}

int pd_options_find_command(int count, char *const *arguments) {
  int i = 0;
  for (; i < count && is_flag(arguments[i]); i++) {
    const flag *own = find(arguments[i], ~0U);
    if (own) take_value(own, count, arguments, &i);
  }
  return i;
}

static pd_status *store(const flag *own, char *value, pd_ctl_options *options) {
  void *field = (char *)options + own->offset;
  if (own->kind == SWITCH) {
    PD_REQUIRE(!value, "--%s takes no value", own->name);
    *(bool *)field = true;
    return NULL;
  }
  PD_REQUIRE(value && *value, "--%s needs a value: %s", own->name, own->value_name);
  pd_bytes word = pd_text_trim(pd_bytes_of(value));
  if (own->kind == TEXT) {
    *(const char **)field = value;
  } else if (own->kind == LIST) {
    pd_words *list = field;
    list->items[list->count++] = value;
  } else if (own->kind == NUMBER) {
    uint64_t bits;
    PD_REQUIRE(pd_word_to_integer(word, false, INT64_MIN, INT64_MAX, &bits),
               "--%s must be a whole number, not '%s'", own->name, value);
    *(pd_optional_number *)field = (pd_optional_number){true, (int64_t)bits};
  } else {
    double seconds;
    PD_REQUIRE(pd_word_to_real(word, &seconds) && seconds > 0 && seconds <= 1e9,
               "--%s must be a number of seconds above 0, such as 2.5, not '%s'", own->name, value);
    *(int64_t *)field = (int64_t)ceil(seconds * 1000);
  }
  return NULL;
}

pd_status *pd_options_parse(int count, char *const *arguments, unsigned groups, pd_arena *arena,
                            pd_ctl_options *out_options) {
  pd_ctl_options *options = out_options;
  *options = (pd_ctl_options){.target = "127.0.0.1:2222", .path = "auto", .connect_timeout_ms = 3000};
  pd_words *lists[] = {&options->operands, &options->feeds, &options->fetches, &options->target_nodes};
  for (size_t i = 0; i < PD_COUNT_OF(lists); i++) {
    lists[i]->items = pd_arena_alloc(arena, (size_t)count + 1, sizeof(char *));
    if (!lists[i]->items) return pd_out_of_memory();
  }
  // It reads on after an error, since a later --json says how to report that.
  pd_status *first_error = NULL;
  for (int i = 0; i < count; i++) {
    if (!is_flag(arguments[i])) {
      options->operands.items[options->operands.count++] = arguments[i];
      continue;
    }
    const flag *own = find(arguments[i], groups);
    pd_status *status = own ? store(own, take_value(own, count, arguments, &i), options)
                            : pd_invalid("unknown flag %s; --help lists the command's flags", arguments[i]);
    if (first_error) {
      pd_status_release(status);
    } else {
      first_error = status;
    }
  }
  return first_error;
}

void pd_options_print_help(FILE *stream, unsigned groups) {
  for (const flag *own = table; own < table + PD_COUNT_OF(table); own++) {
    if (!is_taken(own, groups)) continue;
    int width = fprintf(stream, "  --%s %s", own->name, own->value_name);
    fprintf(stream, "%*s%s\n", 30 - width, "", own->help);
  }
}
