// Splitting CSV records into columns. As in TensorFlow, a line break may come before a field or inside quotes
// and nowhere else, and a byte order mark is part of the first field.
#include "common/base/text.h"
#include "server/kernels/text/texts.h"

enum { RECORDS, FIRST_DEFAULT };
enum { MAX_QUOTED = 80 };  // bytes of a field in a message

typedef struct csv_format {
  char delimiter;
  bool has_quotes;
  pd_bytes missing;               // stands for a missing value, as an empty field does
  const pd_attr_value *selected;  // the column of each output; empty if the outputs are all the columns
} csv_format;

static pd_status *read_format(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  const pd_attrs *attrs = &kernel->attrs;
  pd_bytes delimiter = pd_attr_bytes(attrs, "field_delim");
  PD_REQUIRE(delimiter.size == 1, "field_delim must be one byte, not '%.*s'", PD_BYTES_ARGS(delimiter));
  const pd_attr_value *selected = pd_attr_find(attrs, "select_cols");
  PD_REQUIRE(!selected->count || selected->count == kernel->output_count,
             "select_cols has %zu columns, but there are %u outputs", selected->count, kernel->output_count);
  for (size_t i = 0; i < selected->count; i++) {
    PD_REQUIRE(selected->items[i].number > (i ? selected->items[i - 1].number : -1),
               "select_cols must rise strictly, from 0 or more");
  }
  csv_format *format = kernel->state = pd_arena_alloc(&kernel->arena, 1, sizeof *format);
  if (!format) return pd_out_of_memory();
  *format = (csv_format){delimiter.data[0], pd_attr_bool(attrs, "use_quote_delim"),
                         pd_attr_bytes(attrs, "na_value"), selected};
  return NULL;
}

// ---- Fields. Each function removes one from the front of `rest`, with the delimiter after it. ----

// The opening quote is gone already.
static pd_status *take_quoted_field(const csv_format *format, pd_bytes *rest, pd_writer *field) {
  for (;;) {
    PD_REQUIRE(memchr(rest->data, '"', rest->size), "a quoted field has no closing quote");
    pd_write_raw(field, pd_text_take(rest, '"'));
    if (!rest->size) return NULL;
    char next = rest->data[0];
    *rest = pd_bytes_between(*rest, 1, rest->size);
    if (next == format->delimiter) return NULL;
    PD_REQUIRE(next == '"', "a quote in a quoted field must be doubled, or end the field");
    pd_write_text(field, "\"");
  }
}

static pd_status *take_field(const csv_format *format, pd_bytes *rest, pd_writer *field) {
  if (format->has_quotes && pd_text_skip(rest, "\"")) return take_quoted_field(format, rest, field);
  pd_bytes text = pd_text_take(rest, format->delimiter);
  PD_REQUIRE(!memchr(text.data, '\r', text.size) && !memchr(text.data, '\n', text.size),
             "a field without quotes has a CR or an LF. If the file has CRLF, strip its lines first");
  PD_REQUIRE(!format->has_quotes || !memchr(text.data, '"', text.size),
             "a field that does not begin with a quote has one");
  pd_write_raw(field, text);
  return NULL;
}

// ---- Records ----

static pd_status *store_field(pd_context *context, uint32_t output, int64_t record, pd_writer *field) {
  const csv_format *format = context->kernel->state;
  pd_tensor *column = context->outputs[output];
  pd_write_raw(field, (pd_bytes){"", 1});  // the terminator that pd_parse_number needs
  PD_TRY(pd_writer_check(field));
  pd_bytes text = {field->bytes, field->size - 1};
  if (!text.size || pd_bytes_equal(text, format->missing)) {
    const pd_tensor *fallback = context->inputs[FIRST_DEFAULT + output];
    PD_REQUIRE(fallback->count, "field %u is missing, and has no default", output);
    pd_elements_copy(column->dtype, pd_tensor_at(column, record), fallback->data, 1);
    return NULL;
  }
  if (column->dtype == PD_STRING) return pd_tensor_set_string(column, record, text);
  if (pd_parse_number(text, column->dtype, pd_tensor_at(column, record))) return NULL;
  bool has_mark = pd_text_skip(&text, "\xEF\xBB\xBF");
  return pd_invalid("field %u is %s'%.*s', which is no %s", output, has_mark ? "a byte order mark and " : "",
                    (int)PD_MIN(text.size, MAX_QUOTED), text.data, pd_dtype_name(column->dtype));
}

static pd_status *decode_record(pd_context *context, int64_t record, pd_writer *field) {
  const csv_format *format = context->kernel->state;
  const pd_attr_value *selected = format->selected;
  uint32_t wanted = context->kernel->output_count, stored = 0;
  pd_bytes rest = pd_tensor_string(context->inputs[RECORDS], record);
  bool has_empty_last_field = rest.size && rest.data[rest.size - 1] == format->delimiter;
  for (int64_t column = 0;; column++) {
    while (pd_text_skip(&rest, "\r") || pd_text_skip(&rest, "\n")) {
    }
    if (!rest.size && !has_empty_last_field) break;
    if (!rest.size) has_empty_last_field = false;
    PD_REQUIRE(stored < wanted, "it has more than %u fields", wanted);
    field->size = 0;
    PD_TRY(take_field(format, &rest, field));
    if (selected->count && selected->items[stored].number != column) continue;
    PD_TRY(store_field(context, stored++, record, field));
    if (stored == selected->count) break;  // What follows the last selected column is not looked at.
  }
  PD_REQUIRE(stored == wanted, "it has %u of the %u fields that are needed", stored, wanted);
  return NULL;
}

static pd_status *decode_csv(pd_context *context) {
  PD_TRY(pd_leave_long_texts_to_pool(context));
  const pd_tensor *records = context->inputs[RECORDS];
  for (uint32_t i = 0; i < context->kernel->output_count; i++) {
    const pd_tensor *fallback = context->inputs[FIRST_DEFAULT + i];
    PD_REQUIRE(fallback->rank <= 1 && fallback->count <= 1,
               "the default of field %u must be one value or an empty vector, but has shape %s", i,
               PD_SHAPE_TEXT(fallback));
    PD_TRY(pd_output_new(context, i, pd_tensor_dims(records)));
  }
  pd_writer field = {0};
  pd_status *status = NULL;
  for (int64_t i = 0; i < records->count && !status; i++)
    status = pd_status_prefix(decode_record(context, i, &field), "record %" PRId64, i);
  pd_writer_clear(&field);
  return status;
}

static const pd_op_def ops[] = {
    PD_OP("DecodeCSV", "records:string record_defaults:OUT_TYPE -> output:OUT_TYPE",
          "OUT_TYPE:list(type){float32,float64,index,string}>=1 field_delim:string=',' "
          "use_quote_delim:bool=true na_value:string='' select_cols:list(int)=[]",
          .compute = decode_csv, .init = read_format),
};
PD_OP_FAMILY(csv, ops);
