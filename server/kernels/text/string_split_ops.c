// Splitting a vector of strings into a sparse matrix of tokens.
#include "common/base/alloc.h"
#include "server/kernels/text/texts.h"

typedef struct token {
  int64_t position[2];
  pd_bytes text;
} token;

typedef struct text_splitter {
  pd_bytes separator;
  bool skip_empty;
  int64_t max_splits;  // negative: no limit
  int64_t row, column;
  token *tokens;
  size_t count, capacity;
} text_splitter;

typedef pd_status *split_fn(text_splitter *splitter, pd_bytes text);

static pd_status *add_token(text_splitter *splitter, pd_bytes text) {
  if (splitter->skip_empty && !text.size) return NULL;
  if (!pd_reserve(&splitter->tokens, &splitter->capacity, splitter->count + 1, sizeof(token)))
    return pd_out_of_memory();
  splitter->tokens[splitter->count++] = (token){{splitter->row, splitter->column}, text};
  splitter->column++;
  return NULL;
}

// Splits at each of the separator's bytes, or without one into single bytes.
static pd_status *split_at_bytes(text_splitter *splitter, pd_bytes text) {
  size_t begin = 0;
  for (size_t at = 0; at < text.size; at++) {
    if (splitter->separator.size &&
        !memchr(splitter->separator.data, text.data[at], splitter->separator.size))
      continue;
    size_t end = splitter->separator.size ? at : at + 1;
    PD_TRY(add_token(splitter, pd_bytes_between(text, begin, end)));
    begin = at + 1;
  }
  return text.size && splitter->separator.size ? add_token(splitter, pd_bytes_between(text, begin, text.size))
                                               : NULL;
}

static pd_status *split_at_spaces(text_splitter *splitter, pd_bytes text) {
  for (size_t at = 0;;) {
    while (at < text.size && pd_is_space(text.data[at])) at++;
    if (splitter->column == splitter->max_splits)
      return add_token(splitter, pd_bytes_between(text, at, text.size));
    if (at == text.size) return NULL;
    size_t begin = at;
    while (at < text.size && !pd_is_space(text.data[at])) at++;
    PD_TRY(add_token(splitter, pd_bytes_between(text, begin, at)));
  }
}

// Splits at the whole separator, or without one at runs of white space.
static pd_status *split_at_text(text_splitter *splitter, pd_bytes text) {
  if (!splitter->separator.size && splitter->max_splits) return split_at_spaces(splitter, text);
  while (splitter->column != splitter->max_splits) {
    const char *found = memmem(text.data, text.size, splitter->separator.data, splitter->separator.size);
    if (!found) break;
    size_t size = (size_t)(found - text.data);
    PD_TRY(add_token(splitter, pd_bytes_between(text, 0, size)));
    text = pd_bytes_between(text, size + splitter->separator.size, text.size);
  }
  return add_token(splitter, text);
}

static pd_status *split_rows(pd_context *context, text_splitter *splitter, split_fn *split_one) {
  int64_t shape[2] = {context->inputs[0]->count, 0};
  for (; splitter->row < shape[0]; splitter->row++) {
    splitter->column = 0;
    PD_TRY(split_one(splitter, pd_tensor_string(context->inputs[0], splitter->row)));
    shape[1] = PD_MAX(shape[1], splitter->column);
  }
  int64_t count = (int64_t)splitter->count;
  PD_TRY(pd_output_new(context, 0, PD_DIMS(count, 2)));
  PD_TRY(pd_output_new(context, 1, PD_DIMS(count)));
  for (int64_t i = 0; i < count; i++) {
    memcpy(pd_tensor_at(context->outputs[0], 2 * i), splitter->tokens[i].position,
           sizeof splitter->tokens[i].position);
    PD_TRY(pd_tensor_set_string(context->outputs[1], i, splitter->tokens[i].text));
  }
  return pd_output_ints(context, 2, PD_DIMS(2), shape);
}

static pd_status *split(pd_context *context, split_fn *split_one) {
  PD_TRY(pd_leave_long_texts_to_pool(context));
  text_splitter splitter = {.skip_empty = pd_attr_bool(pd_attrs_of(context), "skip_empty"),
                            .max_splits = pd_attr_int(pd_attrs_of(context), "maxsplit")};
  PD_TRY(pd_input_check_rank(context, 0, 1));
  PD_TRY(pd_input_string(context, 1, &splitter.separator));
  pd_status *status = split_rows(context, &splitter, split_one);
  pd_free(splitter.tokens);
  return status;
}

static pd_status *string_split(pd_context *context) {
  return split(context, split_at_bytes);
}

static pd_status *string_split_v2(pd_context *context) {
  return split(context, split_at_text);
}

#define SPARSE_OUTPUTS " -> indices:int64 values:string shape:int64"

static const pd_op_def ops[] = {
    PD_OP("StringSplit", "input:string delimiter:string" SPARSE_OUTPUTS, "skip_empty:bool=true",
          .compute = string_split),
    PD_OP("StringSplitV2", "input:string sep:string" SPARSE_OUTPUTS, "maxsplit:int=-1",
          .compute = string_split_v2),
};
PD_OP_FAMILY(string_split, ops);
