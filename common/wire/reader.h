// Reads the protobuf wire format from bytes that arrived in pieces, without joining them.
//
// protobuf-c needs one contiguous buffer and copies every `bytes` field, so the messages that carry tensors
// are read with this instead. A reader is a plain value: copy it to read the same bytes again.
#pragma once

#include "common/base/arena.h"
#include "common/base/status.h"

typedef enum pd_wire_type {
  PD_WIRE_VARINT = 0,
  PD_WIRE_FIXED64 = 1,
  PD_WIRE_BYTES = 2,
  PD_WIRE_FIXED32 = 5
} pd_wire_type;

// A field's number and wire type, for a `switch` on pd_field.tag. As in protobuf itself, a known number with
// another wire type is an unknown field.
#define PD_TAG(number, type) ((uint32_t)(number) << 3 | PD_WIRE_##type)

typedef struct pd_reader {
  pd_bytes piece;              // what is unread of the current piece; it may reach past `left`
  const pd_bytes *next_piece;  // borrowed
  size_t left;
  bool malformed;
} pd_reader;

typedef struct pd_field {
  uint32_t tag;
  uint64_t value;  // of a varint or fixed field
  pd_reader body;  // of a bytes field
} pd_field;

static inline pd_reader pd_reader_of(pd_bytes bytes) {
  return (pd_reader){.piece = bytes, .left = bytes.size};
}

pd_reader pd_reader_of_pieces(const pd_bytes *pieces, size_t count);

// These return false, and mark the reader malformed, if the bytes run out.
bool pd_read_varint(pd_reader *reader, uint64_t *out_value);
bool pd_read_raw(pd_reader *reader, void *out_bytes, size_t size);  // NULL skips them
bool pd_read_value(pd_reader *reader, pd_wire_type type, uint64_t *out_value);

// Returns false at the end of the message, or where it is malformed.
bool pd_read_field(pd_reader *reader, pd_field *out_field);

// INVALID_ARGUMENT, naming `message_name`, if the reader met malformed bytes.
PD_MUST_USE pd_status *pd_reader_check(const pd_reader *reader, const char *message_name);

// The unread bytes in one piece: borrowed if they already are, else joined in `arena`, which a reader of one
// piece does not need.
PD_MUST_USE pd_status *pd_reader_join(pd_reader reader, pd_arena *arena, pd_bytes *out_bytes);
