// Numbers and tensors to text, and text to numbers.
#include <stdio.h>

#include "common/base/text.h"
#include "server/kernels/framework/cast.h"
#include "server/kernels/text/texts.h"

// ---- AsString ----

// These are limited because printf takes memory for them outside the counting allocator.
enum { MAX_WIDTH = 1000000, MAX_PRECISION = 10000 };

typedef struct number_format {
  int width, precision;
  bool pads_on_right;
  char pattern[16];  // takes the width, the precision and a number
} number_format;

// The end of printf's pattern.
static const char *conversion_for(pd_dtype dtype, bool shortest, bool scientific) {
  if (pd_dtype_in(dtype, PD_UNSIGNED_INTS)) return PRIu64;
  if (pd_dtype_in(dtype, PD_INTS | PD_SET(PD_BOOL))) return PRId64;
  if (shortest) return "g";
  return scientific ? "e" : "f";
}

static pd_status *choose_format(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  const pd_attrs *attrs = &kernel->attrs;
  pd_dtype dtype = pd_attr_type(attrs, "T");
  int64_t width = pd_attr_int(attrs, "width"), precision = pd_attr_int(attrs, "precision");
  bool scientific = pd_attr_bool(attrs, "scientific"), shortest = pd_attr_bool(attrs, "shortest");
  pd_bytes fill = pd_attr_bytes(attrs, "fill");
  bool is_whole = pd_dtype_in(dtype, PD_INTS | PD_SET(PD_BOOL));
  PD_REQUIRE(!is_whole || (!scientific && !shortest && precision < 0),
             "precision, scientific and shortest do not apply to %s", pd_dtype_name(dtype));
  PD_REQUIRE(!scientific || !shortest, "scientific and shortest exclude each other");
  PD_REQUIRE(!fill.size || (fill.size == 1 && fill.data[0] && strchr(" +-0#", fill.data[0])),
             "fill must be empty or one of ' +-0#', not '%s'", fill.data);
  PD_REQUIRE(width <= MAX_WIDTH && precision <= MAX_PRECISION, "width may be at most %d, and precision %d",
             MAX_WIDTH, MAX_PRECISION);
  number_format *format = kernel->state = pd_arena_alloc(&kernel->arena, 1, sizeof *format);
  if (!format) return pd_out_of_memory();
  *format = (number_format){(int)PD_MAX(width, 0), (int)PD_MAX(precision, -1), pd_bytes_is(fill, "-"), ""};
  snprintf(format->pattern, sizeof format->pattern, "%%%s*.*%s", fill.data,
           conversion_for(dtype, shortest, scientific));
  return NULL;
}

static void write_padded(pd_writer *writer, const number_format *format, pd_bytes text) {
  if (format->width && format->precision >= 0) text.size = PD_MIN(text.size, (size_t)format->precision);
  int padding = text.size < (size_t)format->width ? format->width - (int)text.size : 0;
  pd_write_format(writer, "%*s", format->pads_on_right ? 0 : padding, "");
  pd_write_raw(writer, text);
  pd_write_format(writer, "%*s", format->pads_on_right ? padding : 0, "");
}

static pd_status *write_value(const pd_context *context, PD_UNUSED void *state, int64_t element,
                              pd_writer *writer) {
  const number_format *format = context->kernel->state;
  const pd_tensor *input = context->inputs[0];
  const void *at = pd_tensor_at(input, element);
  if (input->dtype == PD_STRING) {
    write_padded(writer, format, pd_tensor_string(input, element));
  } else if (input->dtype == PD_BOOL) {
    pd_write_text(writer, *(const uint8_t *)at ? "true" : "false");
  } else if (pd_dtype_in(input->dtype, PD_INTS)) {
    pd_write_format(writer, format->pattern, format->width, format->precision, pd_tensor_int(input, element));
  } else {
    bool is_complex = pd_dtype_in(input->dtype, PD_COMPLEXES);
    double components[2];
    pd_cast_elements(is_complex ? PD_COMPLEX128 : PD_FLOAT64, components, input->dtype, at, 1);
    int component_count = is_complex ? 2 : 1;
    for (int i = 0; i < component_count; i++) {
      if (is_complex) pd_write_text(writer, i ? "," : "(");
      pd_write_format(writer, format->pattern, format->width, format->precision, components[i]);
    }
    if (is_complex) pd_write_text(writer, ")");
  }
  return NULL;
}

static pd_status *as_string(pd_context *context) {
  return pd_output_texts(context, pd_tensor_dims(context->inputs[0]), write_value, NULL);
}

// ---- StringFormat ----

static pd_status *write_template(const pd_context *context, PD_UNUSED void *state, PD_UNUSED int64_t element,
                                 pd_writer *writer) {
  const pd_attrs *attrs = pd_attrs_of(context);
  pd_bytes rest = pd_attr_bytes(attrs, "template"), placeholder = pd_attr_bytes(attrs, "placeholder");
  PD_REQUIRE(placeholder.size, "placeholder is empty");
  size_t places = 0;
  for (const char *found; (found = memmem(rest.data, rest.size, placeholder.data, placeholder.size));
       places++) {
    size_t size = (size_t)(found - rest.data);
    pd_write_raw(writer, pd_bytes_between(rest, 0, size));
    if (places < context->kernel->input_count)
      pd_write_edge_values(writer, context->inputs[places], pd_attr_int(attrs, "summarize"));
    rest = pd_bytes_between(rest, size + placeholder.size, rest.size);
  }
  pd_write_raw(writer, rest);
  PD_REQUIRE(places == context->kernel->input_count, "template has %zu placeholders for %" PRIu32 " inputs",
             places, context->kernel->input_count);
  return NULL;
}

static pd_status *string_format(pd_context *context) {
  return pd_output_texts(context, PD_SCALAR, write_template, NULL);
}

// ---- StringToNumber ----

static pd_status *string_to_number(pd_context *context) {
  const pd_tensor *input = context->inputs[0];
  PD_TRY(pd_output_new(context, 0, pd_tensor_dims(input)));
  pd_tensor *output = context->outputs[0];
  for (int64_t i = 0; i < input->count; i++) {
    pd_bytes text = pd_text_trim(pd_tensor_string(input, i));
    PD_REQUIRE(pd_parse_number(text, output->dtype, pd_tensor_at(output, i)),
               "string_tensor has '%.*s', which is no %s", PD_BYTES_ARGS(text), pd_dtype_name(output->dtype));
  }
  return NULL;
}

static const pd_op_def ops[] = {
    PD_OP(
        "AsString", "input:T -> output:string",
        "T:type{number,bool,string} precision:int=-1 scientific:bool=false shortest:bool=false width:int=-1 "
        "fill:string=''",
        .compute = as_string, .init = choose_format),
    PD_OP("StringFormat", "inputs:T -> output:string",
          "T:list(type)>=0 template:string='%s' placeholder:string='%s' summarize:int=3",
          .compute = string_format),
    PD_OP("StringToNumber", "string_tensor:string -> output:out_type",
          "out_type:type{float32,float64,index,uint32,uint64}=float32", .compute = string_to_number),
};
PD_OP_FAMILY(string_format, ops);
