#include "common/base/status.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "common/base/alloc.h"
#include "common/base/status_facts.h"
#include "common/base/text.h"

enum { MAX_BODY = 1500, MAX_NODE_NAME = 400 };
#define NODE_OPENING "\n\t [[{{node "

struct pd_status {
  atomic_int refs;  // 0 in the static ones
  pd_code code;
  const char *message;
  size_t body_size;  // of `message`, up to the count of cut bytes and the node suffix
  size_t cut_size;
  const char *suffix;  // inside `message`; empty if no node is named
  unsigned facts;
};

static pd_status out_of_memory = {0, PD_RESOURCE_EXHAUSTED, "out of memory", 13, 0, "", 0};
static pd_status would_block = {0, PD_INTERNAL, "would block", 11, 0, "", 0};

pd_status *pd_out_of_memory(void) {
  return &out_of_memory;
}

pd_status *pd_would_block(void) {
  return &would_block;
}

// `body` holds the first MAX_BODY bytes, at most, of a text of `full_size`.
static pd_status *assemble(pd_code code, const char *body, size_t body_size, size_t full_size,
                           const char *suffix) {
  body_size = PD_MIN(body_size, MAX_BODY);
  char note[48] = "";
  if (full_size > body_size) snprintf(note, sizeof note, "... (%zu more bytes)", full_size - body_size);
  size_t suffix_at = body_size + strlen(note), size = suffix_at + strlen(suffix);
  pd_status *status = pd_malloc(sizeof *status + size + 1);
  if (!status) return &out_of_memory;
  char *message = (char *)(status + 1);
  memcpy(message, body, body_size);
  snprintf(message + body_size, size - body_size + 1, "%s%s", note, suffix);
  pd_text_make_utf8(message, size);
  *status = (pd_status){1, code, message, body_size, full_size - body_size, message + suffix_at, 0};
  return status;
}

// Consumes `original`, and returns the new `result` with its facts.
static pd_status *in_place_of(pd_status *original, pd_status *result) {
  if (result != &out_of_memory) result->facts = original->facts;
  pd_status_release(original);
  return result;
}

pd_status *pd_error(pd_code code, const char *format, ...) {
  char body[MAX_BODY + 1];
  va_list arguments;
  va_start(arguments, format);
  int written = vsnprintf(body, sizeof body, format, arguments);
  va_end(arguments);
  size_t size = (size_t)PD_MAX(written, 0);
  return assemble(code, body, size, size, "");
}

pd_status *pd_status_prefix(pd_status *status, const char *format, ...) {
  if (!status || status == &would_block) return status;
  // A long context, such as a name that a client chose, must leave room for the cause.
  char context[MAX_NODE_NAME], body[MAX_BODY + 1];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(context, sizeof context, format, arguments);
  va_end(arguments);
  size_t size =
      (size_t)snprintf(body, sizeof body, "%s: %.*s", context, (int)status->body_size, status->message);
  return in_place_of(status, assemble(status->code, body, size, size + status->cut_size, status->suffix));
}

pd_status *pd_status_at_node(pd_status *status, const char *node) {
  if (!status || strstr(status->message, NODE_OPENING)) return status;
  char suffix[MAX_NODE_NAME + 32];
  snprintf(suffix, sizeof suffix, NODE_OPENING "%.*s}}]]", MAX_NODE_NAME, node);
  return in_place_of(status, assemble(status->code, status->message, status->body_size,
                                      status->body_size + status->cut_size, suffix));
}

// Consumes `status`. Nobody else holds the copy, unless it is pd_out_of_memory().
static pd_status *copy_with_code(pd_status *status, pd_code code) {
  return in_place_of(status, assemble(code, status->message, status->body_size,
                                      status->body_size + status->cut_size, status->suffix));
}

pd_status *pd_status_recode(pd_status *status, pd_code from, pd_code to) {
  return status && status->code == from ? copy_with_code(status, to) : status;
}

pd_status *pd_status_with_fact(pd_status *status, pd_status_fact fact) {
  if (!status) return NULL;
  pd_status *copy = copy_with_code(status, status->code);
  if (copy != &out_of_memory) copy->facts |= fact;
  return copy;
}

bool pd_status_has_fact(const pd_status *status, pd_status_fact fact) {
  return status && (status->facts & fact);
}

pd_code pd_status_code(const pd_status *status) {
  return status ? status->code : PD_OK;
}

const char *pd_status_message(const pd_status *status) {
  return status ? status->message : "";
}

static bool is_counted(const pd_status *status) {
  return status && status != &out_of_memory && status != &would_block;
}

pd_status *pd_status_retain(pd_status *status) {
  if (is_counted(status)) atomic_fetch_add_explicit(&status->refs, 1, memory_order_relaxed);
  return status;
}

void pd_status_release(pd_status *status) {
  if (is_counted(status) && atomic_fetch_sub(&status->refs, 1) == 1) pd_free(status);
}

const char *pd_code_name(pd_code code) {
  static const char *const names[] = {
      "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
      "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
      "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
      "DATA_LOSS", "UNAUTHENTICATED"};
  return (size_t)code < PD_COUNT_OF(names) ? names[code] : "UNKNOWN";
}
