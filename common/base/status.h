// The one error type. NULL means success and costs nothing.
//
// A status is immutable and counted, so threads can share it. A function that returns one passes ownership
// to its caller. Messages are valid UTF-8 and under 2 KB, because gRPC turns a longer one into another error.
#pragma once

#include "common/base/macros.h"

// The numbers are gRPC's and TensorFlow's. Clients retry ABORTED and UNAVAILABLE, so a permanent refusal
// must use neither.
typedef enum pd_code {
  PD_OK = 0,
  PD_CANCELLED = 1,
  PD_UNKNOWN = 2,
  PD_INVALID_ARGUMENT = 3,
  PD_DEADLINE_EXCEEDED = 4,
  PD_NOT_FOUND = 5,
  PD_ALREADY_EXISTS = 6,
  PD_PERMISSION_DENIED = 7,
  PD_RESOURCE_EXHAUSTED = 8,
  PD_FAILED_PRECONDITION = 9,
  PD_ABORTED = 10,
  PD_OUT_OF_RANGE = 11,
  PD_UNIMPLEMENTED = 12,
  PD_INTERNAL = 13,
  PD_UNAVAILABLE = 14,
  PD_DATA_LOSS = 15,
  PD_UNAUTHENTICATED = 16,
} pd_code;

typedef struct pd_status pd_status;

#define PD_NEW_ERROR PD_MUST_USE __attribute__((returns_nonnull, cold))

PD_NEW_ERROR pd_status *pd_error(pd_code code, const char *format, ...) PD_PRINTF(2, 3);
#define pd_invalid(...) pd_error(PD_INVALID_ARGUMENT, __VA_ARGS__)

// RESOURCE_EXHAUSTED, made without allocating.
PD_NEW_ERROR pd_status *pd_out_of_memory(void);

// Not a failure: the work would hold up a network thread, nothing was done, and it should be tried again on
// the pool. Always the same pointer, so compare with it. It must reach the executor unchanged.
PD_NEW_ERROR pd_status *pd_would_block(void);

// Consumes `status` and returns it with "<context>: " in front. NULL and pd_would_block() pass through.
PD_MUST_USE pd_status *pd_status_prefix(pd_status *status, const char *format, ...) PD_PRINTF(2, 3);

// Consumes `status` and adds the suffix from which TensorFlow's Python names the failing op, unless it has
// one.
PD_MUST_USE pd_status *pd_status_at_node(pd_status *status, const char *node);

// Consumes `status`, and returns it with the code `to` if it had the code `from`.
PD_MUST_USE pd_status *pd_status_recode(pd_status *status, pd_code from, pd_code to);

// These accept NULL.
PD_EXPORT pd_code pd_status_code(const pd_status *status);
PD_EXPORT const char *pd_status_message(const pd_status *status);
PD_MUST_USE pd_status *pd_status_retain(pd_status *status);
PD_EXPORT void pd_status_release(pd_status *status);

PD_EXPORT const char *pd_code_name(pd_code code);

// Returns from the calling function if `expression` fails.
#define PD_TRY(expression)                      \
  do {                                          \
    pd_status *pd_tried = (expression);         \
    if (PD_UNLIKELY(pd_tried)) return pd_tried; \
  } while (0)

// Returns INVALID_ARGUMENT from the calling function unless `condition` holds.
#define PD_REQUIRE(condition, ...)                                 \
  do {                                                             \
    if (PD_UNLIKELY(!(condition))) return pd_invalid(__VA_ARGS__); \
  } while (0)
