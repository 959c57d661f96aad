// Protobuf's text format, as in the graph.pbtxt that TensorFlow writes.
#pragma once

#include "client/formats/graph_schema.h"
#include "common/wire/writer.h"

// Appends the binary form of the message in `text`, which is UTF-8.
// Errors: INVALID_ARGUMENT, with a line and a column; RESOURCE_EXHAUSTED.
PD_MUST_USE pd_status *pd_pbtxt_parse(const pd_message_schema *schema, pd_bytes text, pd_writer *out_binary);
