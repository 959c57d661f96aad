#include "common/base/text.h"

bool pd_text_skip(pd_bytes *text, const char *prefix) {
  size_t size = strlen(prefix);
  if (text->size < size || memcmp(text->data, prefix, size) != 0) return false;
  *text = (pd_bytes){text->data + size, text->size - size};
  return true;
}

pd_bytes pd_text_take(pd_bytes *text, char separator) {
  if (!text->size) return *text;
  const char *found = memchr(text->data, separator, text->size);
  pd_bytes taken = {text->data, found ? (size_t)(found - text->data) : text->size};
  size_t used = taken.size + (found != NULL);
  *text = (pd_bytes){text->data + used, text->size - used};
  return taken;
}

static bool is_space(char c) {
  return c == ' ' || (c >= '\t' && c <= '\r');
}

pd_bytes pd_text_trim(pd_bytes text) {
  while (text.size && is_space(text.data[0])) text = (pd_bytes){text.data + 1, text.size - 1};
  while (text.size && is_space(text.data[text.size - 1])) text.size--;
  return text;
}

bool pd_text_to_number(pd_bytes text, uint64_t limit, uint64_t *out_value) {
  uint64_t value = 0;
  for (size_t i = 0; i < text.size; i++) {
    unsigned digit = (unsigned)(text.data[i] - '0');
    if (digit > 9 || __builtin_mul_overflow(value, 10, &value)) return false;
    if (__builtin_add_overflow(value, digit, &value)) return false;
  }
  *out_value = value;
  return text.size > 0 && value <= limit;
}

// The length of the UTF-8 character at `at`, or 0 if there is none.
static size_t character_size(const uint8_t *at, size_t available) {
  if (at[0] < 0x80) return at[0] != 0;
  if (at[0] < 0xC2 || at[0] > 0xF4) return 0;
  size_t size = at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
  if (size > available) return 0;
  uint32_t code = at[0] & (0x7FU >> size);
  for (size_t i = 1; i < size; i++) {
    if ((at[i] & 0xC0) != 0x80) return 0;
    code = code << 6 | (at[i] & 0x3FU);
  }
  static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
  bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < smallest[size] || code > 0x10FFFF || surrogate ? 0 : size;
}

void pd_text_make_utf8(char *text, size_t size) {
  for (size_t at = 0; at < size;) {
    size_t length = character_size((const uint8_t *)text + at, size - at);
    if (!length) text[at] = '?';
    at += length ? length : 1;
  }
}
