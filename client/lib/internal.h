// libparamd for paramd's own programs: include this, not paramd.h, beside the headers of common/.
#pragma once

#include "common/base/arena.h"
#include "common/base/status.h"
#include "common/tensor/tensor.h"
#include "common/wire/message.h"

#define PD_INTERNAL
#include "client/lib/paramd.h"

// A blocking call to a unary method of paramd.v1.Paramd, such as PD_NATIVE_METHOD("ListGraphs"). Stores a
// pointer to the reply, which lives in `arena`, at `out_reply`.
#define PD_NATIVE_METHOD(name) "/paramd.v1.Paramd/" name
PD_MUST_USE pd_status *pd_client_ask(pd_client *client, const char *method, const ProtobufCMessage *request,
                                     const ProtobufCMessageDescriptor *reply_type, pd_arena *arena,
                                     void *out_reply);
