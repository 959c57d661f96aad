// Parses and writes protobuf-c messages, safely and through our allocator.
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/wire/reader.h"
#include "common/wire/writer.h"

// protobuf-c recurses once for each level. The C++ library, and so TensorFlow, stops at the same depth.
enum { PD_MAX_MESSAGE_DEPTH = 100 };

// Stores a pointer to the message, which lives in `arena`, at `out_message`.
// Errors: INVALID_ARGUMENT if it is malformed or nested too deeply; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_message_parse(const ProtobufCMessageDescriptor *type, pd_reader bytes,
                                        pd_arena *arena, void *out_message);

void pd_write_message(pd_writer *writer, const ProtobufCMessage *message);

static inline pd_bytes pd_bytes_of_field(ProtobufCBinaryData field) {
  return (pd_bytes){(const char *)field.data, field.len};
}
