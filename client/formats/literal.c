#include "client/formats/literal.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "client/formats/npy.h"
#include "client/formats/scanner.h"
#include "common/tensor/codec.h"
#include "common/tensor/float16.h"

typedef struct literal {
  pd_scanner scanner;
  pd_dtype dtype;
  pd_shape shape;  // a size is -1 until the first list on that axis has ended
  pd_writer elements;
  pd_writer lengths;  // of strings
  char separator;     // ',' or ' ', once there has been one
} literal;

static void add_bytes(literal *own, const void *bytes, size_t size) {
  pd_write_raw(&own->elements, (pd_bytes){bytes, size});
}

static pd_status *add_integer(literal *own, pd_bytes word) {
  size_t size = pd_dtype_size(own->dtype);
  bool is_signed = pd_dtype_in(pd_npy_stand_in(own->dtype), PD_SIGNED_INTS);
  uint64_t maximum = UINT64_MAX >> (64 - 8 * size + is_signed), bits;
  int64_t minimum = is_signed ? -(int64_t)maximum - 1 : 0;
  if (!pd_word_to_integer(word, false, minimum, maximum, &bits)) {
    char wanted[80];
    snprintf(wanted, sizeof wanted, "a whole number from %" PRId64 " to %" PRIu64, minimum, maximum);
    return pd_scan_unexpected(&own->scanner, wanted);
  }
  add_bytes(own, &bits, size);
  return NULL;
}

static pd_status *add_real(literal *own, pd_dtype dtype, pd_bytes word) {
  double value;
  if (!pd_word_to_real(word, &value)) return pd_scan_unexpected(&own->scanner, "a number");
  float single = (float)value;
  if (pd_dtype_is_narrow(dtype)) {
    uint16_t narrow;
    pd_narrow(dtype, &narrow, &single, 1);
    pd_widen(dtype, &single, &narrow, 1);
    add_bytes(own, &narrow, sizeof narrow);
  } else {
    add_bytes(own, dtype == PD_FLOAT32 ? (const void *)&single : &value, pd_dtype_size(dtype));
  }
  bool has_digits = !isalpha((uint8_t)word.data[word.size - 1]);
  if (has_digits && isinf(dtype == PD_FLOAT64 ? value : single)) {
    return pd_scan_error(&own->scanner, "%.*s is too large for %s", PD_BYTES_ARGS(word),
                         pd_dtype_name(own->dtype));
  }
  return NULL;
}

// 1, 2j or 1+2j.
static pd_status *add_complex(literal *own, pd_bytes word) {
  pd_bytes real = word, imaginary = pd_bytes_of("0");
  if (word.size && word.data[word.size - 1] == 'j') {
    size_t sign = word.size - 1;
    while (sign && !(strchr("+-", word.data[sign]) && tolower((uint8_t)word.data[sign - 1]) != 'e')) sign--;
    real = sign ? (pd_bytes){word.data, sign} : imaginary;
    imaginary = (pd_bytes){word.data + sign, word.size - 1 - sign};
  }
  pd_dtype part = own->dtype == PD_COMPLEX64 ? PD_FLOAT32 : PD_FLOAT64;
  PD_TRY(add_real(own, part, real));
  return add_real(own, part, imaginary);
}

static pd_status *parse_element(literal *own) {
  if (own->dtype == PD_STRING) {
    size_t start = own->elements.size;
    PD_TRY(pd_scan_string(&own->scanner, &own->elements));
    pd_write_varint(&own->lengths, own->elements.size - start);
    return NULL;
  }
  pd_bytes word = pd_scan_word(&own->scanner);
  if (pd_dtype_in(own->dtype, PD_FLOATS)) return add_real(own, own->dtype, word);
  if (pd_dtype_in(own->dtype, PD_COMPLEXES)) return add_complex(own, word);
  if (own->dtype != PD_BOOL) return add_integer(own, word);
  bool flag;
  if (!pd_word_to_bool(word, &flag)) return pd_scan_unexpected(&own->scanner, "true or false");
  add_bytes(own, &flag, sizeof flag);
  return NULL;
}

// NumPy prints arrays with spaces only. A mixture may be "[1 000, 2 000]", and in strings and complex numbers
// a space can mean something else.
static pd_status *parse_separator(literal *own) {
  pd_scanner *scanner = &own->scanner;
  size_t end_of_item = scanner->at;
  int next = pd_scan_peek(scanner);
  if (next == ']') return NULL;
  bool spaces_separate = own->separator != ',' && scanner->at > end_of_item && next != PD_SCAN_END &&
                         !pd_dtype_in(own->dtype, PD_SET(PD_STRING) | PD_COMPLEXES);
  if (next == ',' && own->separator == ' ') return pd_scan_unexpected(scanner, "a space, as before, or ']'");
  if (next != ',' && !spaces_separate) return pd_scan_unexpected(scanner, "',' or ']'");
  own->separator = pd_scan_accept(scanner, ',') ? ',' : ' ';
  return NULL;
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by PD_MAX_RANK
static pd_status *parse_axis(literal *own, int axis) {
  if (axis == own->shape.rank) return parse_element(own);
  pd_scanner *scanner = &own->scanner;
  PD_TRY(pd_scan_expect(scanner, '['));
  int64_t count = 0, *size = &own->shape.sizes[axis];
  for (; !pd_scan_accept(scanner, ']'); count++) {
    PD_TRY(parse_axis(own, axis + 1));
    PD_TRY(parse_separator(own));
  }
  if (*size >= 0 && *size != count) {
    return pd_scan_error(scanner, "this list has a length of %" PRId64 ", and the one before it %" PRId64,
                         count, *size);
  }
  *size = count;
  return NULL;
}

static pd_status *parse_literal(literal *own, pd_tensor **out_tensor) {
  for (pd_scanner opening = own->scanner; pd_scan_accept(&opening, '[');) {
    PD_REQUIRE(own->shape.rank < PD_MAX_RANK, "lists are nested more than %d deep", PD_MAX_RANK);
    pd_shape_add(&own->shape, -1);
  }
  PD_TRY(parse_axis(own, 0));
  if (pd_scan_peek(&own->scanner) == ',')
    return pd_scan_error(&own->scanner,
                         "a list needs brackets, as in [1, 5], and a fraction a point, as in 1.5");
  if (pd_scan_peek(&own->scanner) != PD_SCAN_END) return pd_scan_unexpected(&own->scanner, "nothing more");
  PD_TRY(pd_writer_check(&own->lengths));
  PD_TRY(pd_writer_check(&own->elements));
  pd_bytes content[] = {{own->lengths.bytes, own->lengths.size}, {own->elements.bytes, own->elements.size}};
  return pd_content_decode(own->dtype, pd_shape_dims(&own->shape), pd_reader_of_pieces(content, 2),
                           out_tensor);
}

static pd_status *take_as_string(pd_bytes text, pd_tensor **out_tensor) {
  pd_blob *blob = pd_blob_new(text);
  if (!blob) return pd_out_of_memory();
  pd_status *status = pd_tensor_new_from(PD_STRING, PD_SCALAR, &blob, out_tensor);
  pd_blob_release(blob);
  return status;
}

pd_status *pd_literal_parse(pd_bytes text, pd_dtype dtype, pd_tensor **out_tensor) {
  PD_REQUIRE(pd_dtype_in(dtype, PD_ALL_DTYPES & ~PD_SET(PD_RESOURCE)), "%s has no literals",
             pd_dtype_name(dtype));
  literal own = {.scanner = {.text = text}, .dtype = dtype};
  if (dtype == PD_STRING && !pd_scan_at_string(&own.scanner) && pd_scan_peek(&own.scanner) != '[') {
    return take_as_string(text, out_tensor);
  }
  pd_status *status = parse_literal(&own, out_tensor);
  pd_writer_clear(&own.elements);
  pd_writer_clear(&own.lengths);
  return status;
}
