#include "server/config/file.h"

#include "common/base/text.h"
#include "common/wire/unicode.h"

// ---- Undoing what editors and web pages do ----

// The ASCII character that `code` stands in for, 0 if it is invisible, or -1.
static int plain_form(uint32_t code) {
  if (code == 0xA0 || (code >= 0x2000 && code <= 0x200A) || code == 0x202F || code == 0x3000) return ' ';
  if (code == 0x200B || code == 0x200E || code == 0x200F || code == 0x2060 || code == 0xFEFF) return 0;
  if (code == 0x1A) return 0;  // ends a DOS file
  if (code == 0x2018 || code == 0x2019) return '\'';
  if (code >= 0x201C && code <= 0x201E) return '"';
  return code == '\r' ? '\n' : -1;
}

// Bytes that are not UTF-8 are kept: a path may have them, and a comment.
static pd_status *copy_plainly(pd_bytes text, pd_arena *arena, pd_bytes *out_text) {
  PD_REQUIRE(!text.size || !memchr(text.data, 0, text.size), "this is not a text file");
  char *copy = pd_arena_alloc(arena, text.size + 1, 1), *end = copy;
  if (!copy) return pd_out_of_memory();
  while (text.size) {
    const char *start = text.data;
    uint32_t code = 0;
    if (!pd_read_utf8(&text, &code)) text = (pd_bytes){start + 1, text.size - 1};
    int plain = plain_form(code);
    if (plain < 0) end = mempcpy(end, start, (size_t)(text.data - start));
    if (plain > 0) *end++ = (char)plain;
    if (code == '\r') pd_text_skip(&text, "\n");
  }
  *out_text = (pd_bytes){copy, (size_t)(end - copy)};
  return NULL;
}

// ---- Entries ----

// The text ends with a terminator, and is the scanner's to overwrite.
typedef struct scanner {
  char *at;
  int line;
} scanner;

static bool is_blank(char c) {
  return c == ' ' || c == '\t' || c == '\f';
}

static void skip_blanks(scanner *own) {
  while (is_blank(*own->at)) own->at++;
}

static bool at_end_of_line(const scanner *own) {
  return !*own->at || *own->at == '\n' || *own->at == '#';
}

static bool skip_word(scanner *own, const char *word) {
  bool found = strncasecmp(own->at, word, strlen(word)) == 0;
  if (found) own->at += strlen(word);
  return found;
}

// Moves the value towards its start as it drops escapes. In double quotes, \" and \\ are escapes.
static pd_status *read_quoted(scanner *own, pd_bytes *out_value) {
  char quote = *own->at++, *start = own->at, *end = start;
  for (; *own->at != quote; own->at++) {
    PD_REQUIRE(*own->at, "the quote %c is not closed", quote);
    own->at += quote == '"' && own->at[0] == '\\' && (own->at[1] == '"' || own->at[1] == '\\');
    own->line += *own->at == '\n';
    *end++ = *own->at;
  }
  own->at++;
  *out_value = (pd_bytes){start, (size_t)(end - start)};
  skip_blanks(own);
  PD_REQUIRE(at_end_of_line(own) || *own->at == ';',
             "there is more after the closing quote; put quotes around the whole value, or leave them out");
  return NULL;
}

// It goes on to the next line after a backslash or a comma, and until a bracket that it opens with is closed.
static pd_status *read_plain(scanner *own, pd_bytes *out_value) {
  char *start = own->at, *end = start, last = 0;
  bool nests = *start == '{' || *start == '[', in_string = false;
  for (int depth = 0;; own->at++) {
    if (*own->at == '#' && !in_string && (end == start || is_blank(end[-1]) || end[-1] == '\n'))
      own->at = strchrnul(own->at, '\n');
    char c = *own->at;
    PD_REQUIRE(c || depth <= 0, "the bracket %c is not closed", *start);
    if (c == '\n' && last == '\\') {
      end = memrchr(start, '\\', (size_t)(end - start));
    } else if (!c || (c == '\n' && depth <= 0 && !(last == ',' && is_blank(own->at[1])))) {
      break;
    }
    if (nests && c == '"' && last != '\\') in_string = !in_string;
    if (nests && !in_string) depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    own->line += c == '\n';
    if (!is_blank(c)) last = c;
    *end++ = c;
  }
  *out_value = pd_text_trim((pd_bytes){start, (size_t)(end - start)});
  return NULL;
}

// The key may be written as a flag or as an environment variable, and be followed by '=', ':' or a space.
static pd_status *read_entry(scanner *own, pd_config_entry *entry) {
  if (skip_word(own, "export ")) skip_blanks(own);
  if (!skip_word(own, "--")) skip_word(own, "PARAMD_");
  entry->key = (pd_bytes){own->at, strcspn(own->at, "=: \t\f\n")};
  own->at += entry->key.size;
  PD_REQUIRE(entry->key.size && entry->key.data[0] != '{' && entry->key.data[0] != '[',
             "expected KEY = VALUE, with no sections; JSON goes after \"cluster =\"");
  skip_blanks(own);
  entry->has_value = skip_word(own, "=") || skip_word(own, ":") || !at_end_of_line(own);
  skip_blanks(own);
  return *own->at == '"' || *own->at == '\'' ? read_quoted(own, &entry->value)
                                             : read_plain(own, &entry->value);
}

static bool has_no_entry(scanner *own) {
  skip_blanks(own);
  return at_end_of_line(own) || *own->at == ';' || skip_word(own, "//") || skip_word(own, "[paramd]") ||
         skip_word(own, "---");
}

pd_status *pd_config_parse(pd_bytes content, pd_arena *arena, pd_config_entry_fn *take, void *context) {
  pd_writer converted = {0};
  pd_bytes text = {0};
  pd_status *status = pd_unicode_to_utf8(content, &converted, &content);
  if (!status) status = copy_plainly(content, arena, &text);
  pd_writer_clear(&converted);
  for (scanner own = {(char *)text.data, 1}; !status && own.at && *own.at; own.line++) {
    pd_config_entry entry = {.line = own.line};
    if (!has_no_entry(&own)) status = read_entry(&own, &entry);
    if (!status && entry.key.size) status = take(context, &entry);
    status = pd_status_prefix(status, "line %d", entry.line);
    own.at = strchrnul(own.at, '\n');
    own.at += *own.at == '\n';
  }
  return status;
}

void pd_config_print_value(pd_bytes value, FILE *stream) {
  bool is_plain = value.size && pd_text_trim(value).size == value.size && !strchr("\"'{[", value.data[0]) &&
                  !strchr(",\\", value.data[value.size - 1]) && !memchr(value.data, '#', value.size) &&
                  !memchr(value.data, '\n', value.size);
  bool has_single_quote = value.size && memchr(value.data, '\'', value.size);
  const char *quote = is_plain ? "" : has_single_quote ? "\"" : "'";
  fputs(quote, stream);
  for (size_t i = 0; i < value.size; i++) {
    if (*quote == '"' && (value.data[i] == '"' || value.data[i] == '\\')) fputc('\\', stream);
    fputc(value.data[i], stream);
  }
  fputs(quote, stream);
}
