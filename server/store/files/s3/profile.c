#include "server/store/files/s3/profile.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <strings.h>

#include "common/base/text.h"
#include "server/store/files/files.h"

// A session token takes some kilobytes.
enum { MAX_LINE_SIZE = 16384 };

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

typedef struct section_reader {
  const char *path, *kind, *name;
  pd_arena *arena;
  const pd_aws_property *properties;
  pd_aws_property *last;  // the first of `properties`, once this file has added one
  int line_number;
  bool is_in_section;
  // These describe the section's last property that was not indented under another.
  bool has_outer;
  size_t outer_indent;
  const char *outer;  // its name, which is kept only in the wanted section
} section_reader;

// A comment begins with ';' or '#', at the start of the line or after a space.
static pd_bytes without_comment(pd_bytes line) {
  for (size_t at = 0; at < line.size; at++) {
    bool is_mark = line.data[at] == ';' || line.data[at] == '#';
    if (is_mark && (at == 0 || isspace((unsigned char)line.data[at - 1]))) return (pd_bytes){line.data, at};
  }
  return line;
}

// The AWS CLI puts quotes around a name that has a space in it.
static pd_bytes without_quotes(pd_bytes name) {
  bool is_quoted = name.size >= 2 && (name.data[0] == '"' || name.data[0] == '\'') &&
                   name.data[name.size - 1] == name.data[0];
  return is_quoted ? (pd_bytes){name.data + 1, name.size - 2} : name;
}

static bool is_wanted(const section_reader *reader, pd_bytes title) {
  title = pd_text_trim(title);
  if (!reader->kind) return pd_bytes_is(title, reader->name);
  if (!pd_text_skip(&title, reader->kind)) return false;
  pd_bytes name = pd_text_trim(title);
  return name.size < title.size && pd_bytes_is(without_quotes(name), reader->name);
}

static pd_status *add_property(section_reader *reader, bool is_inner, pd_bytes name, pd_bytes value) {
  pd_aws_property *property = pd_arena_alloc(reader->arena, 1, sizeof *property);
  const char *full_name = is_inner
                              ? pd_arena_format(reader->arena, "%s.%.*s", reader->outer, PD_BYTES_ARGS(name))
                              : pd_arena_copy(reader->arena, name);
  const char *copy = pd_arena_copy(reader->arena, value);
  if (!property || !full_name || !copy) return pd_out_of_memory();
  *property = (pd_aws_property){full_name, copy, reader->properties};
  reader->properties = reader->last = property;
  if (!is_inner) reader->outer = full_name;
  return NULL;
}

// The line break stays in the value, as it does for AWS's own tools.
static pd_status *continue_value(section_reader *reader, pd_bytes text) {
  reader->last->value = pd_arena_format(reader->arena, "%s\n%.*s", reader->last->value, PD_BYTES_ARGS(text));
  return reader->last->value ? NULL : pd_out_of_memory();
}

static pd_status *read_line(section_reader *reader, pd_bytes line) {
  if (++reader->line_number == 1) pd_text_skip(&line, BYTE_ORDER_MARK);
  pd_bytes text = pd_text_trim(without_comment(line));
  if (!text.size) return NULL;
  size_t indent = (size_t)(text.data - line.data);
  bool is_inner = reader->has_outer && indent > reader->outer_indent;
  bool is_title = text.data[0] == '[';
  size_t mark = strcspn(text.data, is_title ? "]" : "=:");
  if (mark >= text.size && is_inner) return reader->is_in_section ? continue_value(reader, text) : NULL;
  PD_REQUIRE(mark < text.size, "%s: line %d is neither a [section] nor a NAME = VALUE", reader->path,
             reader->line_number);
  if (is_title) {
    reader->is_in_section = is_wanted(reader, (pd_bytes){text.data + 1, mark - 1});
    reader->has_outer = false;
    return NULL;
  }
  if (!is_inner) reader->outer_indent = indent;
  reader->has_outer = true;
  pd_bytes name = {text.data, mark}, value = {text.data + mark + 1, text.size - mark - 1};
  return reader->is_in_section ? add_property(reader, is_inner, pd_text_trim(name), pd_text_trim(value))
                               : NULL;
}

static pd_status *read_lines(section_reader *reader, FILE *file) {
  char line[MAX_LINE_SIZE];
  while (fgets(line, sizeof line, file)) {
    PD_REQUIRE(strlen(line) < MAX_LINE_SIZE - 1, "%s has a line of %d bytes or more", reader->path,
               MAX_LINE_SIZE - 1);
    PD_TRY(read_line(reader, pd_bytes_of(line)));
  }
  return ferror(file) ? pd_file_error("read", reader->path) : NULL;
}

pd_status *pd_aws_section_read(const char *path, const char *kind, const char *name, pd_arena *arena,
                               const pd_aws_property **properties) {
  if (!path) return NULL;
  FILE *file = fopen(path, "re");
  if (!file) return errno == ENOENT ? NULL : pd_file_error("open", path);
  section_reader reader = {
      .path = path, .kind = kind, .name = name, .arena = arena, .properties = *properties};
  pd_status *status = read_lines(&reader, file);
  fclose(file);
  if (!status) *properties = reader.properties;
  return status;
}

const char *pd_aws_property_find(const pd_aws_property *properties, const char *name) {
  for (const pd_aws_property *property = properties; property; property = property->next) {
    if (strcasecmp(property->name, name) == 0) return *property->value ? property->value : NULL;
  }
  return NULL;
}
