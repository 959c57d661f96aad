// Unary gRPC calls to another process. Thread-safe.
#pragma once

#include "common/base/cancel.h"
#include "common/rpc/rpc.h"
#include "common/wire/reader.h"
#include "common/wire/writer.h"

typedef struct pd_rpc_channel pd_rpc_channel;

// Resolves and connects only when first used, ignores proxy variables, and reconnects within a second.
PD_MUST_USE pd_status *pd_rpc_channel_new(pd_rpc *rpc, const char *address, pd_rpc_channel **out_channel);

// Calls in flight go on. Accepts NULL.
void pd_rpc_channel_free(pd_rpc_channel *channel);

bool pd_rpc_channel_is_connected(pd_rpc_channel *channel);

typedef struct pd_rpc_options {
  const char *path;          // a string literal
  bool wait_for_connection;  // instead of failing while the peer is unreachable
  int64_t timeout;           // 0: none
  pd_cancel *cancel;         // optional; must outlive the call
} pd_rpc_options;

// Runs on a network thread, and owns `status`. `reply` is valid until it returns.
typedef void pd_rpc_done_fn(void *context, pd_status *status, pd_reader reply);

// Empties `request`. Either fails now and never calls `done`, or calls it exactly once.
PD_MUST_USE pd_status *pd_rpc_send(pd_rpc_channel *channel, const pd_rpc_options *options, pd_writer *request,
                                   pd_rpc_done_fn *done, void *context);
