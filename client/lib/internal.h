// libparamd for paramd's own programs: include this, not paramd.h, beside the headers of common/.
#pragma once

#include "common/access/tls.h"
#include "common/base/arena.h"
#include "common/base/status.h"
#include "common/native/chunk.h"
#include "common/wire/message.h"

#define PD_OWN_SOURCE
#include "client/lib/paramd.h"

// Gives NULL for NULL.
PD_MUST_USE pd_status *pd_tls_load_options(const pd_tls_options *options, pd_tls **out_tls);

// pd_connect with certificates that are already loaded, and outlive the client. `options->tls` is not used.
PD_MUST_USE pd_status *pd_connect_with(const char *target, const pd_client_options *options,
                                       const pd_tls *tls, pd_client **out_client);

// A blocking call to a unary method of paramd.v1.Paramd, such as PD_NATIVE_METHOD("ListGraphs"). Stores a
// pointer to the reply, which lives in `arena`, at `out_reply`.
PD_MUST_USE pd_status *pd_client_ask(pd_client *client, const char *method, const ProtobufCMessage *request,
                                     const ProtobufCMessageDescriptor *reply_type, pd_arena *arena,
                                     void *out_reply);

// Takes a result's fetch as a tensor, without copying it. NULL if it is dead. It must not be in a buffer of
// the caller's.
PD_MUST_USE pd_status *pd_result_take(const pd_value *fetch, pd_tensor **out_tensor);

// A feed that borrows from `outgoing`, whose name must be terminated.
pd_value pd_value_of_outgoing(const pd_outgoing *outgoing);
