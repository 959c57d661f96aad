// NOLINTBEGIN(misc-no-recursion): bounded by PD_MAX_MESSAGE_DEPTH
#include "client/formats/pbtxt.h"

#include <ctype.h>
#include <stdio.h>

#include "client/formats/scanner.h"
#include "common/wire/message.h"

typedef struct parser {
  pd_scanner scanner;
  pd_writer *out;
  int depth;
} parser;

// A field of a message that is dropped.
static const pd_field_schema any_field = {"", 1, PD_FIELD_UNUSED, true, NULL};

// `schema` is NULL for a message that is dropped.
static pd_status *parse_fields(parser *own, const pd_message_schema *schema, int closer);

// Makes a bytes field of what was written from `start` on. Only then is its size known.
static pd_status *wrap_in_field(pd_writer *out, size_t start, uint32_t number) {
  size_t size = out->size - start;
  pd_write_field_header(out, number, size);
  PD_TRY(pd_writer_check(out));
  char header[16], *body = out->bytes + start;
  size_t header_size = out->size - start - size;
  memcpy(header, body + size, header_size);
  memmove(body + header_size, body, size);
  memcpy(body, header, header_size);
  return NULL;
}

static bool at_message(parser *own) {
  int c = pd_scan_peek(&own->scanner);
  return c == '{' || c == '<';
}

static pd_status *parse_message(parser *own, const pd_message_schema *schema) {
  char closer = pd_scan_accept(&own->scanner, '<') ? '>' : '}';
  if (closer == '}') PD_TRY(pd_scan_expect(&own->scanner, '{'));
  if (++own->depth == PD_MAX_MESSAGE_DEPTH) {
    return pd_scan_error(&own->scanner, "messages are nested more than %d deep", PD_MAX_MESSAGE_DEPTH);
  }
  PD_TRY(parse_fields(own, schema, closer));
  own->depth--;
  return pd_scan_expect(&own->scanner, closer);
}

// Strings that follow each other are joined.
static pd_status *parse_strings(parser *own) {
  do {
    PD_TRY(pd_scan_string(&own->scanner, own->out));
  } while (pd_scan_at_string(&own->scanner));
  return NULL;
}

static pd_status *skip_value(parser *own) {
  if (at_message(own)) return parse_message(own, NULL);
  if (!pd_scan_at_string(&own->scanner)) {
    return pd_scan_word(&own->scanner).size ? NULL : pd_scan_unexpected(&own->scanner, "a value");
  }
  size_t start = own->out->size;
  PD_TRY(parse_strings(own));
  own->out->size = start;
  return NULL;
}

static pd_status *parse_real(parser *own, const pd_field_schema *field) {
  pd_bytes word = pd_scan_word(&own->scanner);
  double value;
  bool has_suffix = word.size && tolower((uint8_t)word.data[word.size - 1]) == 'f';
  if (!pd_word_to_real(word, &value) &&
      !(has_suffix && pd_word_to_real((pd_bytes){word.data, word.size - 1}, &value))) {
    return pd_scan_unexpected(&own->scanner, "a number");
  }
  if (field->kind == PD_FIELD_FLOAT) {
    pd_write_varint(own->out, PD_TAG(field->number, FIXED32));
    pd_write_raw(own->out, (pd_bytes){(const char *)&(float){(float)value}, sizeof(float)});
  } else {
    pd_write_varint(own->out, PD_TAG(field->number, FIXED64));
    pd_write_raw(own->out, (pd_bytes){(const char *)&value, sizeof value});
  }
  return NULL;
}

static pd_status *parse_varint(parser *own, const pd_field_schema *field) {
  static const struct {
    const char *wanted;
    int64_t minimum;
    uint64_t maximum;
  } kinds[] = {
      [PD_FIELD_INT32] = {"an int32", INT32_MIN, INT32_MAX},
      [PD_FIELD_INT64] = {"an int64", INT64_MIN, INT64_MAX},
      [PD_FIELD_UINT32] = {"a uint32", 0, UINT32_MAX},
      [PD_FIELD_UINT64] = {"a uint64", 0, UINT64_MAX},
      [PD_FIELD_BOOL] = {"true or false", 0, 1},
      [PD_FIELD_DTYPE] = {"a type such as DT_FLOAT", INT32_MIN, INT32_MAX},
  };
  pd_bytes word = pd_scan_word(&own->scanner);
  uint64_t value;
  bool flag;
  if (field->kind == PD_FIELD_BOOL && pd_word_to_bool(word, &flag)) {
    value = flag;
  } else if (!(field->kind == PD_FIELD_DTYPE && pd_dtype_enum_number(word, &value)) &&
             !pd_word_to_integer(word, true, kinds[field->kind].minimum, kinds[field->kind].maximum,
                                 &value)) {
    return pd_scan_unexpected(&own->scanner, kinds[field->kind].wanted);
  }
  // Also a 0, which matters in a list or a oneof.
  pd_write_varint(own->out, PD_TAG(field->number, VARINT));
  pd_write_varint(own->out, value);
  return NULL;
}

static pd_status *parse_value(parser *own, const pd_field_schema *field) {
  size_t start = own->out->size;
  switch (field->kind) {
    case PD_FIELD_UNUSED: return skip_value(own);
    case PD_FIELD_FLOAT:
    case PD_FIELD_DOUBLE: return parse_real(own, field);
    case PD_FIELD_MESSAGE: PD_TRY(parse_message(own, field->message)); break;
    case PD_FIELD_BYTES: PD_TRY(parse_strings(own)); break;
    default: return parse_varint(own, field);
  }
  return wrap_in_field(own->out, start, field->number);
}

// What follows a field's name: one value, or a list of them.
static pd_status *parse_values(parser *own, const pd_field_schema *field) {
  pd_scanner *scanner = &own->scanner;
  bool needs_colon = field->kind != PD_FIELD_MESSAGE && field->kind != PD_FIELD_UNUSED;
  if (!pd_scan_accept(scanner, ':') && needs_colon) return pd_scan_unexpected(scanner, "':'");
  if (!pd_scan_accept(scanner, '[')) return parse_value(own, field);
  if (!field->repeated) return pd_scan_error(scanner, "'%s' takes one value, not a list", field->name);
  while (!pd_scan_accept(scanner, ']')) {
    PD_TRY(parse_value(own, field));
    if (!pd_scan_accept(scanner, ',') && pd_scan_peek(scanner) != ']') {
      return pd_scan_unexpected(scanner, "',' or ']'");
    }
  }
  return NULL;
}

static pd_status *find_field(parser *own, const pd_message_schema *schema, pd_bytes name,
                             const pd_field_schema **out_field) {
  for (*out_field = schema->fields; (*out_field)->name; ++*out_field) {
    if (pd_bytes_is(name, (*out_field)->name)) return NULL;
  }
  char names[400] = "";
  for (const pd_field_schema *field = schema->fields; field->name; field++) {
    size_t used = strlen(names);
    snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "", field->name);
  }
  return pd_scan_error(&own->scanner, "%s has no field '%.*s'; it has %s", schema->name,
                       (int)PD_MIN(name.size, 100), name.data, names);
}

// `seen` has a bit for the number of each field so far.
static pd_status *check_not_set(parser *own, const pd_message_schema *schema, const pd_field_schema *field,
                                uint32_t *seen) {
  if (!field->repeated && *seen >> field->number & 1) {
    return pd_scan_error(&own->scanner, "'%s' is given twice in %s", field->name, schema->name);
  }
  if (schema->is_oneof && *seen) {
    return pd_scan_error(&own->scanner, "%s holds one value, and '%s' is a second", schema->name,
                         field->name);
  }
  *seen |= 1U << field->number;
  return NULL;
}

static pd_status *parse_fields(parser *own, const pd_message_schema *schema, int closer) {
  pd_scanner *scanner = &own->scanner;
  for (uint32_t seen = 0; pd_scan_peek(scanner) != closer;) {
    pd_bytes name = pd_scan_word(scanner);
    if (!name.size) {
      return pd_scan_unexpected(scanner, closer == '}'   ? "a field or '}'"
                                         : closer == '>' ? "a field or '>'"
                                                         : "a field");
    }
    const pd_field_schema *field = &any_field;
    if (schema) {
      PD_TRY(find_field(own, schema, name, &field));
      PD_TRY(check_not_set(own, schema, field, &seen));
    }
    PD_TRY(parse_values(own, field));
    if (!pd_scan_accept(scanner, ',')) pd_scan_accept(scanner, ';');
  }
  return NULL;
}

pd_status *pd_pbtxt_parse(const pd_message_schema *schema, pd_bytes text, pd_writer *out_binary) {
  PD_TRY(parse_fields(&(parser){.scanner = {.text = text}, .out = out_binary}, schema, PD_SCAN_END));
  return pd_writer_check(out_binary);
}
// NOLINTEND(misc-no-recursion)
