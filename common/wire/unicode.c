#include "common/wire/unicode.h"

#include "common/base/text.h"

enum { BYTE_ORDER_MARK = 0xFEFF, HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00, SURROGATE_COUNT = 0x400 };

// The number of bytes that a character takes, or 0 if there is no such character.
static size_t utf8_size(uint32_t code) {
  if (code > 0x10FFFF || code - HIGH_SURROGATES < 2 * SURROGATE_COUNT) return 0;
  return code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
}

bool pd_write_utf8(pd_writer *writer, uint32_t code) {
  size_t size = utf8_size(code);
  if (!size) return false;
  char bytes[4];
  for (size_t i = size - 1; i > 0; i--, code >>= 6) bytes[i] = (char)(0x80 | (code & 0x3F));
  bytes[0] = (char)(size == 1 ? code : 0xFF00U >> size | code);
  pd_write_raw(writer, (pd_bytes){bytes, size});
  return true;
}

bool pd_read_utf8(pd_bytes *text, uint32_t *out_code) {
  if (!text->size) return false;
  const uint8_t *at = (const uint8_t *)text->data;
  size_t size = at[0] < 0x80 ? 1 : at[0] < 0xC0 ? 0 : at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
  if (!size || size > text->size || at[0] > 0xF4) return false;
  uint32_t code = size == 1 ? at[0] : at[0] & (0x7FU >> size);
  for (size_t i = 1; i < size; i++) {
    if ((at[i] & 0xC0) != 0x80) return false;
    code = code << 6 | (at[i] & 0x3FU);
  }
  if (utf8_size(code) != size) return false;
  *out_code = code;
  *text = (pd_bytes){text->data + size, text->size - size};
  return true;
}

typedef struct encoding {
  size_t width;
  bool big_endian;
} encoding;

static uint32_t unit_at(pd_bytes bytes, size_t index, encoding own) {
  uint32_t unit = 0;
  for (size_t i = 0; i < own.width; i++) {
    unit = unit << 8 | (uint8_t)bytes.data[index * own.width + (own.big_endian ? i : own.width - 1 - i)];
  }
  return unit;
}

// Without a mark, text shows by starting with two ASCII characters.
static bool is_in(pd_bytes bytes, encoding own) {
  if (bytes.size < own.width) return false;
  uint32_t first = unit_at(bytes, 0, own);
  if (first == BYTE_ORDER_MARK) return true;
  return bytes.size >= 2 * own.width && first - 1 < 0x7F && unit_at(bytes, 1, own) - 1 < 0x7F;
}

static pd_status *convert(pd_bytes bytes, encoding own, pd_writer *utf8) {
  PD_REQUIRE(bytes.size % own.width == 0, "the UTF-%zu text ends within a character", 8 * own.width);
  size_t count = bytes.size / own.width;
  for (size_t i = 0; i < count; i++) {
    uint32_t code = unit_at(bytes, i, own), high = code - HIGH_SURROGATES;
    uint32_t low =
        high < SURROGATE_COUNT && i + 1 < count ? unit_at(bytes, i + 1, own) - LOW_SURROGATES : ~0U;
    if (low < SURROGATE_COUNT) {
      code = 0x10000 + high * SURROGATE_COUNT + low;
      i++;
    }
    PD_REQUIRE(pd_write_utf8(utf8, code), "the text is not valid UTF-%zu at byte %zu", 8 * own.width,
               i * own.width);
  }
  return pd_writer_check(utf8);
}

pd_status *pd_unicode_to_utf8(pd_bytes bytes, pd_writer *storage, pd_bytes *out_text) {
  static const encoding wide[] = {{4, false}, {4, true}, {2, false}, {2, true}};
  for (size_t i = 0; i < PD_COUNT_OF(wide); i++) {
    if (!is_in(bytes, wide[i])) continue;
    PD_TRY(convert(bytes, wide[i], storage));
    bytes = (pd_bytes){storage->bytes, storage->size};
    break;
  }
  pd_text_skip(&bytes, "\xEF\xBB\xBF");
  *out_text = bytes;
  return NULL;
}
