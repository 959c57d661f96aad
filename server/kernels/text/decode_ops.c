// Decoding the contents of a file: raw numbers, a serialised tensor, base64 and compressed bytes.
#define ZLIB_CONST
#include <limits.h>
#include <zlib.h>

#include "common/base/alloc.h"
#include "common/tensor/codec.h"
#include "server/kernels/text/texts.h"
#include "server/runtime/runtime.h"

// ---- Raw numbers ----

// The two parts of a complex number keep their places.
static void swap_byte_order(pd_tensor *tensor) {
  size_t width = pd_dtype_size(tensor->dtype) / (pd_dtype_in(tensor->dtype, PD_COMPLEXES) ? 2 : 1);
  char *end = (char *)tensor->data + pd_tensor_bytes(tensor);
  for (char *number = tensor->data; number < end; number += width) {
    for (char *low = number, *high = number + width - 1; low < high; low++, high--) {
      char byte = *low;
      *low = *high;
      *high = byte;
    }
  }
}

// Each string becomes a row of `row_size` bytes, for which it is cut or filled with zeros.
static pd_status *output_raw_rows(pd_context *context, size_t row_size) {
  const pd_tensor *input = context->inputs[0];
  pd_dtype dtype = context->kernel->outputs[0].dtype;
  size_t width = pd_dtype_size(dtype);
  PD_REQUIRE(row_size % width == 0, "%zu bytes are not a multiple of %zu, the size of a %s", row_size, width,
             pd_dtype_name(dtype));
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_tensor_dims(input));
  pd_shape_add(&shape, (int64_t)(row_size / width));
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(&shape)));
  pd_tensor *output = context->outputs[0];
  uint8_t *bytes = output->data;
  for (int64_t i = 0; i < input->count; i++) {
    pd_bytes given = pd_tensor_string(input, i);
    size_t size = PD_MIN(given.size, row_size);
    uint8_t *row = bytes + (size_t)i * row_size;
    pd_copy(row, given.data, size);
    memset(row + size, 0, row_size - size);
  }
  if (!pd_attr_bool(pd_attrs_of(context), "little_endian")) swap_byte_order(output);
  // C gives no meaning to a bool above 1.
  for (int64_t i = 0; dtype == PD_BOOL && i < output->count; i++) bytes[i] = bytes[i] != 0;
  return NULL;
}

static pd_status *decode_raw(pd_context *context) {
  PD_TRY(pd_leave_long_texts_to_pool(context));
  const pd_tensor *input = context->inputs[0];
  size_t size = input->count ? pd_tensor_string(input, 0).size : 0;
  for (int64_t i = 1; i < input->count; i++) {
    PD_REQUIRE(pd_tensor_string(input, i).size == size,
               "the strings must have one size, but the first has %zu bytes and number %" PRId64 " has %zu",
               size, i, pd_tensor_string(input, i).size);
  }
  return output_raw_rows(context, size);
}

static pd_status *decode_padded_raw(pd_context *context) {
  // A short input may make a long output, so its size says nothing of the work.
  if (!context->may_block) return pd_would_block();
  int64_t size;
  PD_TRY(pd_input_int(context, 1, &size));
  PD_REQUIRE(size > 0, "fixed_length must be positive, not %" PRId64, size);
  return output_raw_rows(context, (size_t)size);
}

// ---- A serialised tensor ----

static pd_status *parse_tensor(pd_context *context) {
  if (!context->may_block) return pd_would_block();  // One value may stand for a whole tensor.
  pd_bytes serialised;
  PD_TRY(pd_input_string(context, 0, &serialised));
  pd_dtype dtype, wanted = context->kernel->outputs[0].dtype;
  pd_status *status = pd_tensor_peek(pd_reader_of(serialised), &dtype, &(pd_shape){0});
  PD_TRY(pd_status_prefix(pd_status_recode(status, PD_UNIMPLEMENTED, PD_INVALID_ARGUMENT),
                          "serialized is not a tensor of type %s", pd_dtype_name(wanted)));
  PD_REQUIRE(dtype == wanted, "serialized is a tensor of type %s, but out_type is %s", pd_dtype_name(dtype),
             pd_dtype_name(wanted));
  return pd_tensor_decode(pd_reader_of(serialised), &context->outputs[0]);
}

// ---- Base64, in the alphabet for URLs ----

// -1 if it is not a digit.
static int base64_value(char digit) {
  if (digit >= 'A' && digit <= 'Z') return digit - 'A';
  if (digit >= 'a' && digit <= 'z') return digit - 'a' + 26;
  if (digit >= '0' && digit <= '9') return digit - '0' + 52;
  if (digit == '-') return 62;
  return digit == '_' ? 63 : -1;
}

// Padding is optional, but counts only where it completes a group of four.
static pd_bytes without_padding(pd_bytes text) {
  if (!text.size || text.size % 4) return text;
  for (int i = 0; i < 2 && text.data[text.size - 1] == '='; i++) text.size--;
  return text;
}

static pd_status *set_from_base64(pd_tensor *output, int64_t element, pd_bytes digits) {
  PD_REQUIRE(digits.size % 4 != 1, "%zu digits are not a length that base64 can have", digits.size);
  if (!digits.size) return NULL;
  char *next;
  PD_TRY(pd_string_space(output, element, digits.size * 3 / 4, &next));
  uint32_t bits = 0;
  for (size_t at = 0, bit_count = 0; at < digits.size; at++) {
    int value = base64_value(digits.data[at]);
    PD_REQUIRE(value >= 0, "byte %zu is 0x%02x, and web-safe base64 has only letters, digits, '-' and '_'",
               at, (uint8_t)digits.data[at]);
    bits = bits << 6 | (uint32_t)value;
    bit_count += 6;
    if (bit_count < CHAR_BIT) continue;
    bit_count -= CHAR_BIT;
    *next++ = (char)(bits >> bit_count);
  }
  return NULL;
}

static pd_status *decode_base64(pd_context *context) {
  PD_TRY(pd_leave_long_texts_to_pool(context));
  const pd_tensor *input = context->inputs[0];
  PD_TRY(pd_output_new(context, 0, pd_tensor_dims(input)));
  for (int64_t i = 0; i < input->count; i++)
    PD_TRY(set_from_base64(context->outputs[0], i, without_padding(pd_tensor_string(input, i))));
  return NULL;
}

// ---- zlib and gzip ----

enum { GZIP_WINDOW_BITS = MAX_WBITS + 16, INFLATE_STEP = 32 * 1024 };

typedef struct inflater {
  z_stream stream;
  bool is_gzip;
  pd_cancel *cancel;
} inflater;

static void *allocate_for_zlib(PD_UNUSED void *opaque, uInt count, uInt size) {
  return pd_malloc((size_t)count * size);
}

static void free_for_zlib(PD_UNUSED void *opaque, void *memory) {
  pd_free(memory);
}

// Gives the size of the content, and writes that to `out_content` unless it is NULL. As in TensorFlow, a
// stream that is cut short gives what it has, gzip members are joined, and what follows a zlib stream is
// left.
static pd_status *inflate_all(inflater *decoder, pd_bytes packed, char *out_content, size_t *out_size) {
  z_stream *stream = &decoder->stream;
  inflateReset(stream);
  Bytef piece[INFLATE_STEP];
  const Bytef *end = (const Bytef *)packed.data + packed.size;
  stream->next_in = (const Bytef *)packed.data;
  for (*out_size = 0;;) {
    PD_TRY(pd_status_retain(pd_cancel_reason(decoder->cancel)));
    stream->avail_in = (uInt)PD_MIN(end - stream->next_in, INFLATE_STEP);
    stream->next_out = piece;
    stream->avail_out = sizeof piece;
    int result = inflate(stream, Z_NO_FLUSH);
    if (result == Z_MEM_ERROR) return pd_out_of_memory();
    if (result != Z_OK && result != Z_STREAM_END && result != Z_BUF_ERROR) {
      return pd_error(PD_DATA_LOSS, "it is not valid %s data: %s", decoder->is_gzip ? "gzip" : "zlib",
                      stream->msg ? stream->msg : zError(result));
    }
    size_t size = sizeof piece - stream->avail_out;
    if (out_content) memcpy(out_content + *out_size, piece, size);
    *out_size += size;
    if (!out_content && *out_size > sizeof piece && !pd_fits_budget(*out_size)) {
      return pd_error(PD_RESOURCE_EXHAUSTED,
                      "its %zu bytes expand to at least %zu, which is more than the memory budget has left",
                      packed.size, *out_size);
    }
    if (result == Z_BUF_ERROR || (result == Z_STREAM_END && !decoder->is_gzip)) return NULL;
    if (result == Z_STREAM_END) inflateReset(stream);
  }
}

// The first pass only measures. So a bomb takes no memory from others, and a large file no more than its own.
static pd_status *set_inflated(inflater *decoder, pd_bytes packed, pd_tensor *output, int64_t element) {
  size_t size;
  PD_TRY(inflate_all(decoder, packed, NULL, &size));
  if (!size) return NULL;
  char *content;
  PD_TRY(pd_string_space(output, element, size, &content));
  return inflate_all(decoder, packed, content, &size);
}

static pd_status *check_compression(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  pd_bytes type = pd_attr_bytes(&kernel->attrs, "compression_type");
  PD_REQUIRE(!type.size || pd_bytes_is(type, "ZLIB") || pd_bytes_is(type, "GZIP"),
             "compression_type must be '', 'ZLIB' or 'GZIP', not '%.*s'", PD_BYTES_ARGS(type));
  return NULL;
}

static pd_status *decode_compressed(pd_context *context) {
  pd_bytes type = pd_attr_bytes(pd_attrs_of(context), "compression_type");
  if (!type.size) {
    pd_output_forward(context, 0, 0);
    return NULL;
  }
  if (!context->may_block) return pd_would_block();  // A byte may expand to a thousand.
  const pd_tensor *input = context->inputs[0];
  PD_TRY(pd_output_new(context, 0, pd_tensor_dims(input)));
  inflater decoder = {.stream = {.zalloc = allocate_for_zlib, .zfree = free_for_zlib},
                      .is_gzip = pd_bytes_is(type, "GZIP"),
                      .cancel = &context->step->cancel};
  if (inflateInit2(&decoder.stream, decoder.is_gzip ? GZIP_WINDOW_BITS : MAX_WBITS) != Z_OK)
    return pd_out_of_memory();
  pd_status *status = NULL;
  for (int64_t i = 0; i < input->count && !status; i++) {
    status = pd_status_prefix(set_inflated(&decoder, pd_tensor_string(input, i), context->outputs[0], i),
                              "cannot decompress string %" PRId64, i);
  }
  inflateEnd(&decoder.stream);
  return status;
}

#define RAW_TYPES "floats,signed,uint8,uint16"

static const pd_op_def ops[] = {
    PD_OP("DecodeRaw", "bytes:string -> output:out_type",
          "out_type:type{" RAW_TYPES ",complex,bool} little_endian:bool=true", .compute = decode_raw),
    PD_OP("DecodePaddedRaw", "input_bytes:string fixed_length:int32 -> output:out_type",
          "out_type:type{" RAW_TYPES "} little_endian:bool=true", .compute = decode_padded_raw),
    PD_OP("ParseTensor", "serialized:string -> output:out_type", "out_type:type", .compute = parse_tensor),
    PD_OP("DecodeBase64", "input:string -> output:string", "", .compute = decode_base64),
    PD_OP("DecodeCompressed", "bytes:string -> output:string", "compression_type:string=''",
          .compute = decode_compressed, .init = check_compression),
};
PD_OP_FAMILY(decode, ops);
