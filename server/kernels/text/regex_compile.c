// Pattern to steps, in one pass. Jumps are relative, so a finished part can be moved or repeated as it is.
#include "common/base/alloc.h"
#include "common/base/text.h"
#include "server/kernels/text/regex.h"

enum { MAX_STEPS = 20000, MAX_DEPTH = 100, MAX_REPEATS = 1000, LAST_CHARACTER = 0x10FFFF };
#define NO_ATOM SIZE_MAX

typedef struct group {
  size_t start, branch_start;
  int32_t number;  // -1 if it is not recorded
} group;

typedef struct compiler {
  pd_regex *regex;
  pd_bytes rest;
  size_t atom;  // where the part starts that a repetition would apply to
  int depth;
  group open[MAX_DEPTH];
} compiler;

static pd_status *insert(pd_regex *regex, size_t at, pd_regex_code code, int32_t x, int32_t y) {
  PD_REQUIRE(regex->count < MAX_STEPS, "it needs more than %d steps", MAX_STEPS);
  if (!pd_reserve(&regex->steps, &regex->capacity, regex->count + 1, sizeof *regex->steps))
    return pd_out_of_memory();
  memmove(&regex->steps[at + 1], &regex->steps[at], (regex->count++ - at) * sizeof *regex->steps);
  regex->steps[at] = (pd_regex_step){code, x, y};
  return NULL;
}

static pd_status *emit(pd_regex *regex, pd_regex_code code, int32_t x, int32_t y) {
  return insert(regex, regex->count, code, x, y);
}

static bool next_is_one_of(const compiler *own, const char *choices) {
  return own->rest.size && own->rest.data[0] && strchr(choices, own->rest.data[0]);
}

static pd_status *take_character(compiler *own, int32_t *out_character) {
  PD_REQUIRE(own->rest.size, "it ends too early");
  size_t size = 0;
  *out_character = pd_utf8_take(own->rest, &size);
  own->rest = (pd_bytes){own->rest.data + size, own->rest.size - size};
  PD_REQUIRE(*out_character >= 0, "it is not valid UTF-8");
  return NULL;
}

// ---- Characters and classes ----

static pd_status *take_hex(compiler *own, int32_t *out_character) {
  bool in_braces = pd_text_skip(&own->rest, "{");
  int32_t value = 0, digits = 0, digit;
  for (;
       (in_braces || digits < 2) && value <= LAST_CHARACTER && next_is_one_of(own, "0123456789abcdefABCDEF");
       digits++) {
    PD_TRY(take_character(own, &digit));
    value = 16 * value + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
  }
  PD_REQUIRE(value <= LAST_CHARACTER && (in_braces ? digits && pd_text_skip(&own->rest, "}") : digits == 2),
             "\\x lacks a valid number");
  *out_character = value;
  return NULL;
}

// A character that stands for itself, or an escape for one.
static pd_status *take_literal(compiler *own, int32_t *out_character) {
  static const char letters[] = "afnrtv", controls[] = "\a\f\n\r\t\v";
  if (pd_text_skip(&own->rest, "\\x")) return take_hex(own, out_character);
  if (!pd_text_skip(&own->rest, "\\")) return take_character(own, out_character);
  if (next_is_one_of(own, "pPCQ01234567"))
    return pd_error(PD_UNIMPLEMENTED, "the escape \\%c is not supported", own->rest.data[0]);
  int32_t c;
  PD_TRY(take_character(own, &c));
  const char *letter = c < 0x80 ? memchr(letters, c, sizeof letters - 1) : NULL;
  bool is_punctuation = c < 0x80 && (c < '0' || c > '9') && ((c | 0x20) < 'a' || (c | 0x20) > 'z');
  PD_REQUIRE(letter || is_punctuation, "it has an unknown escape");
  *out_character = letter ? (uint8_t)controls[letter - letters] : c;
  return NULL;
}

#define NAMED(name, ranges)            \
  {                                    \
    "[:" name ":]", "[:^" name ":]", { \
      ranges, sizeof(ranges) - 1       \
    }                                  \
  }

// The first three are also valid outside brackets.
enum { ESCAPED_CLASSES = 3 };
static const struct named_class {
  const char *name, *opposite;
  pd_bytes ranges;  // the first and last character of each, in order
} named_classes[] = {
    {"\\d", "\\D", {"09", 2}},
    {"\\s", "\\S", {"\t\n\f\r  ", 6}},
    {"\\w", "\\W", {"09AZ__az", 8}},
    NAMED("alnum", "09AZaz"),
    NAMED("alpha", "AZaz"),
    NAMED("ascii", "\0\x7F"),
    NAMED("blank", "\t\t  "),
    NAMED("cntrl", "\0\x1F\x7F\x7F"),
    NAMED("digit", "09"),
    NAMED("graph", "!~"),
    NAMED("lower", "az"),
    NAMED("print", " ~"),
    NAMED("punct", "!/:@[`{~"),
    NAMED("space", "\t\r  "),
    NAMED("upper", "AZ"),
    NAMED("word", "09AZ__az"),
    NAMED("xdigit", "09AFaf"),
};

static pd_status *emit_ranges(pd_regex *regex, pd_bytes ranges, bool opposite) {
  const uint8_t *ends = (const uint8_t *)ranges.data;
  int32_t gap = 0;
  for (size_t i = 0; i < ranges.size; gap = ends[i + 1] + 1, i += 2)
    PD_TRY(emit(regex, PD_REGEX_RANGE, opposite ? gap : ends[i], opposite ? ends[i] - 1 : ends[i + 1]));
  return opposite ? emit(regex, PD_REGEX_RANGE, gap, LAST_CHARACTER) : NULL;
}

// A named class, a character or, in brackets, a range.
static pd_status *compile_member(compiler *own, bool in_brackets) {
  for (size_t i = 0; i < (in_brackets ? PD_COUNT_OF(named_classes) : ESCAPED_CLASSES); i++) {
    bool opposite = pd_text_skip(&own->rest, named_classes[i].opposite);
    if (opposite || pd_text_skip(&own->rest, named_classes[i].name))
      return emit_ranges(own->regex, named_classes[i].ranges, opposite);
  }
  pd_bytes ahead = own->rest;
  PD_REQUIRE(!pd_text_skip(&ahead, "[:") || !memmem(ahead.data, ahead.size, ":]", 2),
             "it names an unknown class");
  int32_t first = 0;
  PD_TRY(take_literal(own, &first));
  int32_t last = first;
  if (in_brackets && own->rest.size > 1 && own->rest.data[1] != ']' && pd_text_skip(&own->rest, "-"))
    PD_TRY(take_literal(own, &last));
  PD_REQUIRE(first <= last, "a range runs backwards");
  return emit(own->regex, PD_REGEX_RANGE, first, last);
}

static pd_status *compile_atom(compiler *own) {
  static const struct {
    const char *text;
    char kind;
  } assertions[] = {{"^", '^'}, {"\\A", '^'}, {"$", '$'}, {"\\z", '$'}, {"\\b", 'b'}, {"\\B", 'B'}};
  pd_regex *regex = own->regex;
  own->atom = regex->count;
  for (size_t i = 0; i < PD_COUNT_OF(assertions); i++) {
    if (pd_text_skip(&own->rest, assertions[i].text))
      return emit(regex, PD_REGEX_ASSERT, assertions[i].kind, 0);
  }
  bool is_dot = pd_text_skip(&own->rest, "."), in_brackets = !is_dot && pd_text_skip(&own->rest, "[");
  bool opposite = is_dot || (in_brackets && pd_text_skip(&own->rest, "^"));
  PD_TRY(emit(regex, opposite ? PD_REGEX_NOT_IN : PD_REGEX_IN, 0, 0));
  do {
    PD_TRY(is_dot ? emit(regex, PD_REGEX_RANGE, '\n', '\n') : compile_member(own, in_brackets));
  } while (in_brackets && !pd_text_skip(&own->rest, "]"));
  regex->steps[own->atom].x = (int32_t)(regex->count - own->atom - 1);
  return NULL;
}

// ---- Repetition ----

// Takes *, +, ?, {n}, {n,} or {n,m}. Other text in braces stands for itself. A `*out_most` of -1 is no limit.
static bool take_repetition(compiler *own, int32_t *out_least, int32_t *out_most) {
  pd_bytes rest = own->rest;
  *out_least = rest.data[0] == '+';
  *out_most = rest.data[0] == '?' ? 1 : -1;
  if (pd_text_skip(&own->rest, "*") || pd_text_skip(&own->rest, "+") || pd_text_skip(&own->rest, "?"))
    return true;
  if (!pd_text_skip(&rest, "{") || !memchr(rest.data, '}', rest.size)) return false;
  pd_bytes inside = pd_text_take(&rest, '}');
  bool has_comma = memchr(inside.data, ',', inside.size) != NULL;
  uint64_t least, most = 0;
  if (!pd_text_to_number(pd_text_take(&inside, ','), INT32_MAX, &least)) return false;
  if (inside.size && !pd_text_to_number(inside, INT32_MAX, &most)) return false;
  *out_least = (int32_t)least;
  *out_most = !has_comma ? (int32_t)least : inside.size ? (int32_t)most : -1;
  own->rest = rest;
  return true;
}

static pd_status *compile_repetition(compiler *own, int32_t least, int32_t most) {
  pd_regex *regex = own->regex;
  PD_REQUIRE(own->atom != NO_ATOM, "a repetition has nothing to repeat");
  PD_REQUIRE(PD_MAX(least, most) <= MAX_REPEATS && (most < 0 || least <= most),
             "a repetition has bad counts");
  bool lazy = pd_text_skip(&own->rest, "?");
  size_t source = own->atom;
  int32_t size = (int32_t)(regex->count - source), copies = most < 0 ? PD_MAX(least, 1) : most;
  own->atom = NO_ATOM;
  if (!copies) regex->count = source;
  for (int32_t i = 0; i < copies; i++) {
    if (i >= least) {
      int32_t past = (copies - i) * (size + 1) + (most < 0);
      PD_TRY(insert(regex, i ? regex->count : source++, PD_REGEX_FORK, lazy ? past : 1, lazy ? 1 : past));
    }
    for (size_t at = source; i && at < source + (size_t)size; at++)
      PD_TRY(emit(regex, regex->steps[at].code, regex->steps[at].x, regex->steps[at].y));
  }
  return most < 0 ? emit(regex, PD_REGEX_FORK, lazy ? 1 : -size, lazy ? -size : 1) : NULL;
}

// ---- Groups and branches ----

static pd_status *open_group(compiler *own, bool captures) {
  pd_regex *regex = own->regex;
  PD_REQUIRE(own->depth < MAX_DEPTH, "its groups nest more than %d deep", MAX_DEPTH);
  int32_t number = captures && regex->groups < PD_REGEX_MAX_GROUPS ? regex->groups++ : -1;
  size_t start = regex->count;
  if (number >= 0) PD_TRY(emit(regex, PD_REGEX_MARK, 2 * number, 0));
  own->open[own->depth++] = (group){start, regex->count, number};
  own->atom = NO_ATOM;
  return NULL;
}

// Ends a branch with a jump of 0, which close_group fills in.
static pd_status *next_branch(compiler *own) {
  group *inner = &own->open[own->depth - 1];
  PD_TRY(emit(own->regex, PD_REGEX_JUMP, 0, 0));
  PD_TRY(insert(own->regex, inner->branch_start, PD_REGEX_FORK, 1,
                (int32_t)(own->regex->count - inner->branch_start + 1)));
  inner->branch_start = own->regex->count;
  own->atom = NO_ATOM;
  return NULL;
}

static pd_status *close_group(compiler *own) {
  pd_regex *regex = own->regex;
  const group *inner = &own->open[--own->depth];
  for (size_t at = inner->start; at < regex->count; at++) {
    pd_regex_step *step = &regex->steps[at];
    if (step->code == PD_REGEX_JUMP && !step->x) step->x = (int32_t)(regex->count - at);
  }
  own->atom = inner->start;
  return inner->number >= 0 ? emit(regex, PD_REGEX_MARK, 2 * inner->number + 1, 0) : NULL;
}

static pd_status *compile_next(compiler *own) {
  if (pd_text_skip(&own->rest, "(?:")) return open_group(own, false);
  if (pd_text_skip(&own->rest, "(?P<")) {
    PD_REQUIRE(memchr(own->rest.data, '>', own->rest.size) && pd_text_take(&own->rest, '>').size,
               "a group lacks its name");
    return open_group(own, true);
  }
  if (pd_text_skip(&own->rest, "(?")) {
    PD_REQUIRE(next_is_one_of(own, "imsU-"), "it has an unknown kind of group");
    return pd_error(PD_UNIMPLEMENTED, "flags are not supported");
  }
  if (pd_text_skip(&own->rest, "(")) return open_group(own, true);
  if (pd_text_skip(&own->rest, "|")) return next_branch(own);
  if (pd_text_skip(&own->rest, ")")) {
    PD_REQUIRE(own->depth > 1, "a ')' closes nothing");
    return close_group(own);
  }
  int32_t least, most;
  return take_repetition(own, &least, &most) ? compile_repetition(own, least, most) : compile_atom(own);
}

static pd_status *compile_all(compiler *own) {
  PD_REQUIRE(own->rest.size <= MAX_STEPS, "it is longer than %d bytes", MAX_STEPS);
  PD_TRY(open_group(own, true));
  while (own->rest.size) PD_TRY(compile_next(own));
  PD_REQUIRE(own->depth == 1, "a ')' is missing");
  PD_TRY(close_group(own));
  return emit(own->regex, PD_REGEX_MATCH, 0, 0);
}

pd_status *pd_regex_compile(pd_regex *regex, pd_bytes pattern) {
  return pd_status_prefix(compile_all(&(compiler){.regex = regex, .rest = pattern}), "the pattern '%.*s'",
                          (int)PD_MIN(pattern.size, 200), pattern.size ? pattern.data : "");
}

void pd_regex_clear(pd_regex *regex) {
  pd_free(regex->steps);
  *regex = (pd_regex){0};
}
