// Runs the steps of a pattern over a text.
#include "common/base/alloc.h"
#include "server/kernels/text/regex.h"

// One way through the pattern so far.
typedef struct path {
  int32_t step;
  pd_regex_match match;
} path;

// In order of preference. No step appears twice, which bounds its length.
typedef struct path_list {
  path *paths;
  size_t count;
} path_list;

struct pd_matcher {
  const pd_regex *regex;
  path_list current, next;
  path *pending;   // the second choices of forks
  uint64_t round;  // counts the positions of all searches
  uint64_t reached_in[];
};

int32_t pd_utf8_take(pd_bytes text, size_t *at) {
  static const int32_t smallest[] = {0, 0x80, 0x800, 0x10000};
  uint8_t lead = (uint8_t)text.data[(*at)++];
  if (lead < 0x80) return lead;
  size_t extra = lead >= 0xF0 ? 3 : lead >= 0xE0 ? 2 : 1;
  if (lead < 0xC0 || lead > 0xF4 || extra > text.size - *at) return -1;
  int32_t character = lead & 0x3F >> extra;
  for (size_t i = 0; i < extra; i++) {
    if ((text.data[*at + i] & 0xC0) != 0x80) return -1;
    character = character << 6 | (text.data[*at + i] & 0x3F);
  }
  if (character < smallest[extra] || character > 0x10FFFF) return -1;
  *at += extra;
  return character;
}

pd_matcher *pd_matcher_new(const pd_regex *regex) {
  size_t count = regex->count;
  pd_matcher *own = pd_malloc(sizeof *own + count * (sizeof(uint64_t) + 3 * sizeof(path)));
  if (!own) return NULL;
  path *paths = (path *)&own->reached_in[count];
  *own = (pd_matcher){
      .regex = regex, .current = {paths, 0}, .next = {paths + count, 0}, .pending = paths + 2 * count};
  memset(own->reached_in, 0, count * sizeof(uint64_t));
  return own;
}

static bool is_word_byte(char c) {
  return c == '_' || (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

static bool holds(int32_t assertion, pd_bytes text, size_t at) {
  if (assertion == '^') return at == 0;
  if (assertion == '$') return at == text.size;
  bool is_boundary =
      (at > 0 && is_word_byte(text.data[at - 1])) != (at < text.size && is_word_byte(text.data[at]));
  return is_boundary == (assertion == 'b');
}

// Follows a path through the steps that take no character, and adds where it can arrive to the next list.
static void follow(pd_matcher *own, const path *start, pd_bytes text, size_t at) {
  own->pending[0] = *start;
  for (size_t waiting = 1; waiting;) {
    path way = own->pending[--waiting];
    while (own->reached_in[way.step] != own->round) {
      own->reached_in[way.step] = own->round;
      const pd_regex_step *step = &own->regex->steps[way.step];
      switch (step->code) {
        case PD_REGEX_FORK:
          own->pending[waiting++] = (path){way.step + step->y, way.match};
          way.step += step->x;
          break;
        case PD_REGEX_JUMP: way.step += step->x; break;
        case PD_REGEX_MARK:
          way.match.bounds[step->x] = at;
          way.step++;
          break;
        case PD_REGEX_ASSERT: way.step += holds(step->x, text, at); break;
        default: own->next.paths[own->next.count++] = way;
      }
    }
  }
}

static bool takes(const pd_regex_step *step, int32_t character) {
  bool is_in = false;
  for (int32_t i = 1; i <= step->x; i++) is_in |= character >= step[i].x && character <= step[i].y;
  return character >= 0 && is_in == (step->code == PD_REGEX_IN);
}

static bool search(pd_matcher *own, pd_bytes text, size_t at, bool whole, pd_regex_match *out_match) {
  bool found = false;
  own->next.count = 0;
  own->round++;
  for (;;) {
    if (!found && (!whole || at == 0)) follow(own, &(path){0}, text, at);
    path_list ready = own->next;
    own->next = (path_list){own->current.paths, 0};
    own->current = ready;
    own->round++;
    bool at_end = at == text.size;
    int32_t character = at_end ? -1 : pd_utf8_take(text, &at);
    for (path *way = ready.paths; way < ready.paths + ready.count; way++) {
      const pd_regex_step *step = &own->regex->steps[way->step];
      if (step->code == PD_REGEX_MATCH && (at_end || !whole)) {
        found = true;
        *out_match = way->match;
        break;  // the paths after it could give only a less preferred match
      }
      if (step->code == PD_REGEX_MATCH || !takes(step, character)) continue;
      way->step += step->x + 1;
      follow(own, way, text, at);
    }
    if (at_end || (!own->next.count && (found || whole))) return found;
  }
}

bool pd_matcher_matches_all(pd_matcher *matcher, pd_bytes text) {
  return search(matcher, text, 0, true, &(pd_regex_match){{0}});
}

bool pd_matcher_find(pd_matcher *matcher, pd_bytes text, size_t from, pd_regex_match *out_match) {
  return search(matcher, text, from, false, out_match);
}
