// gRPC's credentials, which later releases declare in a header of their own.
#pragma once

#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif
