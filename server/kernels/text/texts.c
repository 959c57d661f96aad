#include "server/kernels/text/texts.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/text.h"
#include "server/kernels/framework/cast.h"
#include "server/store/growth.h"

#define LONG_TEXTS (64 * PD_KIB)

pd_status *pd_string_space(pd_tensor *tensor, int64_t element, size_t size, char **out_space) {
  pd_blob **slot = pd_tensor_at(tensor, element), *blob = pd_blob_new((pd_bytes){NULL, size});
  if (!blob) return pd_out_of_memory();
  pd_blob_release(*slot);
  *slot = blob;
  *out_space = blob->bytes;
  return NULL;
}

pd_status *pd_input_string(const pd_context *context, uint32_t input, pd_bytes *out_text) {
  PD_TRY(pd_input_check_rank(context, input, 0));
  *out_text = pd_tensor_string(context->inputs[input], 0);
  return NULL;
}

void pd_write_format(pd_writer *writer, const char *format, ...) {
  char small[64];
  va_list arguments;
  va_start(arguments, format);
  int size = vsnprintf(small, sizeof small, format, arguments);
  va_end(arguments);
  if (size < 0) {
    writer->failed = true;
  } else if ((size_t)size < sizeof small) {
    pd_write_raw(writer, (pd_bytes){small, (size_t)size});
  } else {
    char *space = pd_write_space(writer, (size_t)size + 1);
    if (!space) return;
    va_start(arguments, format);
    vsnprintf(space, (size_t)size + 1, format, arguments);
    va_end(arguments);
    writer->size--;  // the terminator
  }
}

pd_status *pd_output_texts(pd_context *context, pd_dims dims, pd_text_fn *write, void *state) {
  PD_TRY(pd_output_new(context, 0, dims));
  pd_tensor *output = context->outputs[0];
  pd_writer writer = {0};
  pd_status *status = NULL;
  for (int64_t i = 0; !status && i < output->count; i++) {
    writer.size = 0;
    status = write(context, state, i, &writer);
    if (!status) status = pd_writer_check(&writer);
    if (!status) status = pd_tensor_set_string(output, i, pd_written(&writer));
  }
  pd_writer_clear(&writer);
  return status;
}

pd_status *pd_leave_long_texts_to_pool(const pd_context *context) {
  return context->may_block || pd_tensor_string_bytes(context->inputs[0]) < LONG_TEXTS ? NULL
                                                                                       : pd_would_block();
}

// ---- Parsing numbers ----

static bool parse_integer(pd_bytes text, pd_dtype dtype, void *out) {
  size_t size = pd_dtype_size(dtype);
  bool is_signed = dtype == PD_INT32 || dtype == PD_INT64;
  bool is_negative = is_signed && pd_text_skip(&text, "-");
  size_t value_bits = 8 * size - (is_signed ? 1 : 0);
  uint64_t largest = UINT64_MAX >> (64 - value_bits);
  uint64_t limit = is_negative ? largest + 1 : largest, value;
  if (!is_negative) pd_text_skip(&text, "+");
  if (!pd_text_to_number(text, limit, &value)) return false;
  if (is_negative) value = -value;
  memcpy(out, &value, size);
  return true;
}

// White space or a terminator follows `text`, so strtod stops there at the latest.
static bool parse_float(pd_bytes text, pd_dtype dtype, void *out) {
  char *end;
  if (dtype == PD_FLOAT32) {
    *(float *)out = strtof(text.data, &end);
  } else {
    *(double *)out = strtod(text.data, &end);
  }
  return text.size && end == text.data + text.size;
}

bool pd_parse_number(pd_bytes text, pd_dtype dtype, void *out_number) {
  text = pd_text_trim(text);
  return dtype == PD_FLOAT32 || dtype == PD_FLOAT64 ? parse_float(text, dtype, out_number)
                                                    : parse_integer(text, dtype, out_number);
}

// ---- Showing tensors ----

// C's escapes, leaving UTF-8 as it is.
static void write_escaped(pd_writer *writer, pd_bytes text) {
  static const char special[] = "\n\r\t\"'\\", letters[] = "nrt\"'\\";
  for (size_t i = 0; i < text.size; i++) {
    uint8_t c = (uint8_t)text.data[i];
    const char *found = memchr(special, c, sizeof special - 1);
    if (found) {
      pd_write_format(writer, "\\%c", letters[found - special]);
    } else if (c < 0x20 || c == 0x7F) {
      pd_write_format(writer, "\\%03o", c);
    } else {
      pd_write_raw(writer, pd_bytes_between(text, i, i + 1));
    }
  }
}

// With the digits that the type is sure to hold, or with all of them if those would read back differently.
static void write_float(pd_writer *writer, double value, bool is_double) {
  char text[32];
  snprintf(text, sizeof text, "%.*g", is_double ? 15 : 6, value);
  if ((is_double ? strtod(text, NULL) : strtof(text, NULL)) != value)
    snprintf(text, sizeof text, "%.*g", is_double ? 17 : 9, value);
  pd_write_text(writer, text);
}

static bool is_showable(pd_dtype dtype) {
  return pd_dtype_in(dtype, PD_REALS | PD_SET(PD_BOOL) | PD_SET(PD_STRING));
}

static void write_element(pd_writer *writer, const pd_tensor *tensor, int64_t element, const char *quote) {
  const void *at = pd_tensor_at(tensor, element);
  if (!is_showable(tensor->dtype)) {
    pd_write_text(writer, "?");
  } else if (tensor->dtype == PD_STRING) {
    pd_write_text(writer, quote);
    write_escaped(writer, pd_tensor_string(tensor, element));
    pd_write_text(writer, quote);
  } else if (pd_dtype_in(tensor->dtype, PD_FLOATS)) {
    double value;
    pd_cast_elements(PD_FLOAT64, &value, tensor->dtype, at, 1);
    write_float(writer, value, tensor->dtype == PD_FLOAT64);
  } else {
    int64_t value;
    pd_cast_elements(PD_INT64, &value, tensor->dtype, at, 1);
    pd_write_format(writer, tensor->dtype == PD_UINT64 ? "%" PRIu64 : "%" PRId64, value);
  }
}

static void write_repeated(pd_writer *writer, const char *text, int times) {
  for (int i = 0; i < times; i++) pd_write_text(writer, text);
}

// How many of the inner axes start anew at an element. The outermost does not count.
static int axes_starting_at(pd_dims dims, int64_t element) {
  int count = 0;
  for (int axis = dims.rank - 1; axis > 0 && element % dims.sizes[axis] == 0; axis--) {
    element /= dims.sizes[axis];
    count++;
  }
  return count;
}

static int64_t shown_count(const pd_tensor *tensor, int64_t limit) {
  return limit < 0 ? tensor->count : PD_MIN(limit, tensor->count);
}

void pd_write_first_values(pd_writer *writer, const pd_tensor *tensor, int64_t limit) {
  limit = shown_count(tensor, limit);
  pd_dims dims = is_showable(tensor->dtype) ? pd_tensor_dims(tensor) : PD_SCALAR;
  for (int64_t i = 0; i < limit && !writer->failed; i++) {
    int starting = axes_starting_at(dims, i);
    if (i) write_repeated(writer, starting ? "]" : " ", PD_MAX(starting, 1));
    write_repeated(writer, "[", starting);
    write_element(writer, tensor, i, "");
  }
  if (limit && dims.rank > 1) {
    if (!axes_starting_at(dims, limit)) pd_write_text(writer, "...");
    write_repeated(writer, "]", dims.rank - 1);
  }
  if (limit < tensor->count) pd_write_text(writer, "...");
}

static void write_gap(pd_writer *writer, int axis, int rank) {
  write_repeated(writer, "\n", rank - axis - 1);
  write_repeated(writer, " ", axis == rank - 1 ? 1 : axis + 1);
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than PD_MAX_RANK
static void write_edges(pd_writer *writer, const pd_tensor *tensor, int64_t limit, int axis, int64_t entry) {
  if (axis == tensor->rank) {
    write_element(writer, tensor, entry, "\"");
    return;
  }
  int64_t size = tensor->sizes[axis];
  pd_write_text(writer, "[");
  for (int64_t i = 0; i < size && !writer->failed; i++) {
    bool is_left_out = i == limit && size - limit > limit;
    if (i || is_left_out) write_gap(writer, axis, tensor->rank);
    if (is_left_out) {
      pd_write_text(writer, "...");
      i = size - limit - 1;
    } else {
      write_edges(writer, tensor, limit, axis + 1, entry * size + i);
    }
  }
  pd_write_text(writer, "]");
}

void pd_write_edge_values(pd_writer *writer, const pd_tensor *tensor, int64_t limit) {
  if (tensor->rank && !is_showable(tensor->dtype)) {
    pd_write_text(writer, "[");
    pd_write_first_values(writer, tensor, limit);
    pd_write_text(writer, "]");
  } else if (tensor->rank == 0 && limit == 0) {
    pd_write_text(writer, "...");
  } else {
    write_edges(writer, tensor, shown_count(tensor, limit), 0, 0);
  }
}
