// Sets up gRPC's library for paramd, whichever release it is. Only this folder includes it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Sends gRPC's log to paramd's, and turns off what only gRPC's own developers need. Call it before grpc_init.
// Thread-safe, and later calls do nothing.
void pd_rpc_configure_library(void);

// Takes each message of gRPC's log, on any thread.
void pd_rpc_log_for_library(bool is_error, const char *message, size_t size);
