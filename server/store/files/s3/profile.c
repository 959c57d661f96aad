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
  int line_number;
  bool is_in_section;
  const char *outer;  // the section's last property that was not indented under another
  size_t outer_indent;
} section_reader;

// A comment begins with ';' or '#', at the start of the line or after a space.
static pd_bytes without_comment(pd_bytes line) {
  for (size_t at = 0; at < line.size; at++) {
    bool is_mark = line.data[at] == ';' || line.data[at] == '#';
    if (is_mark && (at == 0 || isspace((unsigned char)line.data[at - 1]))) return (pd_bytes){line.data, at};
  }
  return line;
}

static bool is_wanted(const section_reader *reader, pd_bytes title) {
  title = pd_text_trim(title);
  if (reader->kind && !(pd_text_skip(&title, reader->kind) && pd_text_trim(title).size < title.size))
    return false;
  return pd_bytes_is(pd_text_trim(title), reader->name);
}

static pd_status *add_property(section_reader *reader, size_t indent, pd_bytes name, pd_bytes value) {
  pd_aws_property *property = pd_arena_alloc(reader->arena, 1, sizeof *property);
  bool is_inner = reader->outer && indent > reader->outer_indent;
  const char *full_name = is_inner
                              ? pd_arena_format(reader->arena, "%s.%.*s", reader->outer, PD_BYTES_ARGS(name))
                              : pd_arena_copy(reader->arena, name);
  const char *copy = pd_arena_copy(reader->arena, value);
  if (!property || !full_name || !copy) return pd_out_of_memory();
  *property = (pd_aws_property){full_name, copy, reader->properties};
  reader->properties = property;
  if (!is_inner) {
    reader->outer = full_name;
    reader->outer_indent = indent;
  }
  return NULL;
}

static pd_status *read_line(section_reader *reader, pd_bytes line) {
  if (++reader->line_number == 1) pd_text_skip(&line, BYTE_ORDER_MARK);
  pd_bytes text = pd_text_trim(without_comment(line));
  if (!text.size) return NULL;
  size_t indent = (size_t)(text.data - line.data);
  bool is_title = pd_text_skip(&text, "[");
  size_t mark = strcspn(text.data, is_title ? "]" : "=:");
  PD_REQUIRE(mark < text.size, "%s: line %d is neither a [section] nor a NAME = VALUE", reader->path,
             reader->line_number);
  pd_bytes before = {text.data, mark}, after = {text.data + mark + 1, text.size - mark - 1};
  if (is_title) {
    reader->is_in_section = is_wanted(reader, before);
    reader->outer = NULL;
    return NULL;
  }
  return reader->is_in_section ? add_property(reader, indent, pd_text_trim(before), pd_text_trim(after))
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
