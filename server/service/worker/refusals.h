// The errors for TensorFlow's services that paramd does not have. Each tells the user what to do instead.
#pragma once

#include "server/net/rpc/server.h"

// For a call to any method that the server does not know.
pd_rpc_refuse_fn pd_refuse_method;
