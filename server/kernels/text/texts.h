// Building the elements of string tensors, parsing them, and showing tensors as text.
#pragma once

#include "common/wire/writer.h"
#include "server/kernels/framework/support.h"

static inline pd_bytes pd_bytes_between(pd_bytes bytes, size_t begin, size_t end) {
  return (pd_bytes){bytes.data + begin, end - begin};
}

static inline bool pd_is_space(char c) {
  return c == ' ' || (c >= '\t' && c <= '\r');
}

// Makes an element `size` bytes long, and gives those bytes for the caller to fill.
PD_MUST_USE pd_status *pd_string_space(pd_tensor *tensor, int64_t element, size_t size, char **out_space);

// A scalar string input, borrowed.
PD_MUST_USE pd_status *pd_input_string(const pd_context *context, uint32_t input, pd_bytes *out_text);

// pd_would_block() if this is a network thread, and the strings of input 0 are long. The executor cannot
// tell, since it goes by the number of elements and by what the kernel has cost so far.
PD_MUST_USE pd_status *pd_leave_long_texts_to_pool(const pd_context *context);

// Reads a float32, a float64, or an integer of 32 or 64 bits, with any white space around it. A terminator
// must follow `text`, as one does in a string tensor.
bool pd_parse_number(pd_bytes text, pd_dtype dtype, void *out_number);

void pd_write_format(pd_writer *writer, const char *format, ...) PD_PRINTF(2, 3);

static inline void pd_write_text(pd_writer *writer, const char *text) {
  pd_write_raw(writer, pd_bytes_of(text));
}

// For a writer without loans.
static inline pd_bytes pd_written(const pd_writer *writer) {
  return (pd_bytes){writer->size ? writer->bytes : "", writer->size};
}

// Makes output 0, a string tensor, by calling `write` with an empty writer for each element in order.
typedef pd_status *pd_text_fn(const pd_context *context, void *state, int64_t element, pd_writer *writer);
PD_MUST_USE pd_status *pd_output_texts(pd_context *context, pd_dims dims, pd_text_fn *write, void *state);

// These two lay values out as TensorFlow does. A negative `limit` shows all.
// The first `limit` elements on one line, as in "[1 2][3...]...".
void pd_write_first_values(pd_writer *writer, const pd_tensor *tensor, int64_t limit);
// `limit` entries from both ends of each axis, in NumPy's manner.
void pd_write_edge_values(pd_writer *writer, const pd_tensor *tensor, int64_t limit);
