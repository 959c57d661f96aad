#include "server/kernels/framework/vocabulary.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/alloc.h"
#include "common/base/text.h"
#include "server/store/files/storage.h"

#define CHUNK_SIZE (256 * PD_KIB)
enum { MAX_NUMBER_SIZE = 127, MAX_QUOTED = 80 };
#define QUOTED_ARGS(text) (int)PD_MIN((text).size, MAX_QUOTED), (text).data

// ---- Lines ----

typedef struct line_reader {
  pd_file_reader *file;
  uint64_t offset;  // of the first byte that is not yet read
  char *buffer;
  size_t capacity, begin, end;  // the bytes from `begin` to `end` are read and not yet used
  bool exhausted;
} line_reader;

static pd_status *read_chunk(line_reader *reader) {
  if (reader->begin) memmove(reader->buffer, reader->buffer + reader->begin, reader->end - reader->begin);
  reader->end -= reader->begin;
  reader->begin = 0;
  if (!pd_reserve(&reader->buffer, &reader->capacity, reader->end + CHUNK_SIZE, 1)) return pd_out_of_memory();
  size_t size = PD_MIN(reader->file->size - reader->offset, CHUNK_SIZE);
  PD_TRY(pd_file_reader_read(reader->file, reader->offset, reader->buffer + reader->end, size));
  reader->offset += size;
  reader->end += size;
  reader->exhausted = size == 0;
  return NULL;
}

static pd_status *skip_byte_order_mark(line_reader *reader) {
  PD_TRY(read_chunk(reader));
  pd_bytes start = {reader->buffer, reader->end};
  PD_REQUIRE(!pd_text_skip(&start, "\xFF\xFE") && !pd_text_skip(&start, "\xFE\xFF"),
             "it is in UTF-16; save it as UTF-8");
  if (pd_text_skip(&start, "\xEF\xBB\xBF")) reader->begin = 3;
  return NULL;
}

// The line is valid until the next call. Its `data` is NULL at the end of the file.
static pd_status *next_line(line_reader *reader, bool is_first, pd_bytes *out_line) {
  char *newline;
  for (size_t searched = 0;;) {
    size_t left = reader->end - reader->begin;
    newline = memchr(reader->buffer + reader->begin + searched, '\n', left - searched);
    if (newline || reader->exhausted) break;
    searched = left;
    PD_TRY(read_chunk(reader));
  }
  char *line = reader->buffer + reader->begin, *end = newline ? newline : reader->buffer + reader->end;
  size_t size = (size_t)(end - line);
  if (size && line[size - 1] == '\r') size--;
  PD_REQUIRE(newline || !is_first || !memchr(line, '\r', size),
             "its lines end in CR alone; save it with LF or CRLF");
  reader->begin = (size_t)(end - reader->buffer);
  if (newline) reader->begin++;
  *out_line = (pd_bytes){newline || size ? line : NULL, size};
  return NULL;
}

// ---- Fields ----

static pd_status *find_column(pd_bytes line, char delimiter, int64_t column, pd_bytes *out_text) {
  pd_bytes rest = line;
  for (int64_t passed = 0; passed < column; passed++) {
    PD_REQUIRE(memchr(rest.data, delimiter, rest.size),
               "'%.*s' has too few columns: %" PRId64 " where the one at index %" PRId64
               " is needed. The delimiter is '%s'",
               QUOTED_ARGS(line), passed + 1, column, delimiter == '\t' ? "\\t" : (char[]){delimiter, '\0'});
    pd_text_take(&rest, delimiter);
  }
  *out_text = pd_text_take(&rest, delimiter);
  return NULL;
}

static bool parse_number(pd_bytes text, pd_dtype dtype, int64_t offset, void *out_number) {
  char terminated[MAX_NUMBER_SIZE + 1], *end;
  text = pd_text_trim(text);
  if (!text.size || text.size > MAX_NUMBER_SIZE) return false;
  memcpy(terminated, text.data, text.size);
  terminated[text.size] = '\0';
  if (dtype == PD_FLOAT32) {
    *(float *)out_number = strtof(terminated, &end);
  } else if (dtype == PD_FLOAT64) {
    *(double *)out_number = strtod(terminated, &end);
  } else {
    errno = 0;
    int64_t number = strtoll(terminated, &end, 10);
    if (errno || (dtype == PD_INT32 && number != (int32_t)number)) return false;
    if (dtype == PD_INT32) number += offset;
    memcpy(out_number, &number, pd_dtype_size(dtype));
  }
  return end == terminated + text.size;
}

static pd_status *make_room(pd_vocabulary_field *field, int64_t count) {
  if (field->entries && count < field->entries->count) return NULL;
  pd_tensor *larger;
  PD_TRY(pd_tensor_new(field->dtype, PD_DIMS(PD_MAX(2 * count, 1024)), &larger));
  if (field->entries) pd_elements_copy(field->dtype, larger->data, field->entries->data, count);
  pd_tensor_release(field->entries);
  field->entries = larger;
  return NULL;
}

static pd_status *read_field(const pd_vocabulary *vocabulary, pd_vocabulary_field *field, pd_bytes line) {
  int64_t row = vocabulary->count;
  PD_TRY(make_room(field, row));
  if (field->source == PD_LINE_NUMBER) {
    ((int64_t *)field->entries->data)[row] = row + vocabulary->offset;
    return NULL;
  }
  pd_bytes text = line;
  if (field->source >= 0) PD_TRY(find_column(line, vocabulary->delimiter, field->source, &text));
  if (field->dtype == PD_STRING) return pd_tensor_set_string(field->entries, row, text);
  PD_REQUIRE(parse_number(text, field->dtype, vocabulary->offset, pd_tensor_at(field->entries, row)),
             "'%.*s' is not a valid %s", QUOTED_ARGS(text), pd_dtype_name(field->dtype));
  return NULL;
}

static pd_status *check_field(const char *name, const pd_vocabulary_field *field) {
  pd_dtype_set allowed = PD_SET(PD_STRING) | PD_SET(PD_INT32) | PD_SET(PD_INT64);
  const char *source = "a whole line";
  if (field->source == PD_LINE_NUMBER) {
    allowed = PD_SET(PD_INT64);
    source = "a line number";
  } else if (field->source != PD_WHOLE_LINE) {
    allowed |= PD_SET(PD_FLOAT32) | PD_SET(PD_FLOAT64);
    source = "a column";
  }
  PD_REQUIRE(pd_dtype_in(field->dtype, allowed), "the table's %ss are %s, which %s cannot give", name,
             pd_dtype_name(field->dtype), source);
  return NULL;
}

// ---- Files ----

static pd_status *read_entry(pd_vocabulary *vocabulary, pd_bytes line) {
  PD_REQUIRE(line.size, "it is empty");
  PD_TRY(read_field(vocabulary, &vocabulary->key, line));
  return read_field(vocabulary, &vocabulary->value, line);
}

static pd_status *read_entries(pd_vocabulary *vocabulary, line_reader *reader) {
  PD_TRY(skip_byte_order_mark(reader));
  for (pd_bytes line; vocabulary->count != vocabulary->size;) {
    PD_TRY(next_line(reader, vocabulary->count == 0, &line));
    if (!line.data) break;
    if (!line.size && vocabulary->skips_empty_lines) continue;
    pd_status *status = read_entry(vocabulary, line);
    if (status) return pd_status_prefix(status, "line %" PRId64, vocabulary->count + 1);
    vocabulary->count++;
  }
  PD_REQUIRE(vocabulary->count >= vocabulary->size,
             "Invalid vocab_size: it is %" PRId64 ", and there are %" PRId64 " lines", vocabulary->size,
             vocabulary->count);
  return vocabulary->count ? NULL : pd_error(PD_OUT_OF_RANGE, "there are no lines to read");
}

pd_status *pd_vocabulary_read(pd_vocabulary *vocabulary, const char *path, pd_cancel *cancel) {
  PD_TRY(check_field("key", &vocabulary->key));
  PD_TRY(check_field("value", &vocabulary->value));
  line_reader reader = {0};
  PD_TRY(pd_status_prefix(pd_file_reader_open_for_client(path, cancel, &reader.file), "the vocabulary file"));
  pd_status *status = read_entries(vocabulary, &reader);
  pd_file_reader_close(reader.file);
  pd_free(reader.buffer);
  return pd_status_prefix(status, "the vocabulary file %s", path);
}
