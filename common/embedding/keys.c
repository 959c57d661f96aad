#include "common/embedding/keys.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/system.h"

// Distinct keys are numbered from 1, in the order of their first appearance.
typedef struct numbering {
  uint32_t count;
  int64_t *keys;      // by number
  uint32_t *repeats;  // by number: how often it appears
  uint32_t *places;   // by number: its part, and then its place in the groups
  uint32_t *numbers;  // by position
  uint32_t *slots;    // a hash table of numbers
  size_t mask;
} numbering;

// Whether a key is new cannot be predicted, so nothing branches on that: an empty slot leads to keys[0],
// which is made to match.
static void number_keys(numbering *out, const int64_t *keys, uint32_t count) {
  const uint64_t salt = pd_random_id();  // so that no choice of keys is slow
  numbering own = *out;
  for (uint32_t at = 0; at < count; at++) {
    int64_t key = keys[at];
    own.keys[0] = own.keys[own.count + 1] = key;
    size_t slot = pd_mix((uint64_t)key ^ salt) & own.mask;
    while (own.keys[own.slots[slot]] != key) slot = (slot + 1) & own.mask;
    uint32_t is_new = own.slots[slot] == 0;
    own.count += is_new;
    uint32_t number = own.slots[slot] + is_new * own.count;
    own.slots[slot] = own.numbers[at] = number;
    own.repeats[number]++;
  }
  out->count = own.count;
}

// Two counting sorts. Each counts two places up, so that placing the items moves each start to where it
// belongs.
static void sort(pd_key_groups *groups, const numbering *own, uint32_t count, pd_key_part_fn *part_of,
                 uint32_t parts) {
  uint32_t *part_starts = memset(groups->part_starts, 0, (parts + 2) * sizeof *part_starts),
           *starts = groups->starts;
  for (uint32_t number = 1; number <= own->count; number++) {
    own->places[number] = part_of(own->keys[number], parts);
    part_starts[own->places[number] + 2]++;
  }
  for (uint32_t part = 0; part < parts; part++) part_starts[part + 2] += part_starts[part + 1];
  for (uint32_t number = 1; number <= own->count; number++) {
    uint32_t place = own->places[number] = part_starts[own->places[number] + 1]++;
    groups->keys[place] = own->keys[number];
    starts[place + 2] = own->repeats[number];
  }
  starts[0] = starts[1] = 0;
  for (uint32_t place = 0; place < own->count; place++) starts[place + 2] += starts[place + 1];
  for (uint32_t at = 0; at < count; at++) groups->positions[starts[own->places[own->numbers[at]] + 1]++] = at;
  groups->count = own->count;
}

pd_status *pd_key_groups_init(pd_key_groups *groups, const int64_t *keys, size_t count,
                              pd_key_part_fn *part_of, uint32_t parts) {
  *groups = (pd_key_groups){0};
  PD_REQUIRE(count <= PD_MAX_BATCH_KEYS, "%zu keys are too many for one call: the limit is %zu", count,
             PD_MAX_BATCH_KEYS);
  size_t room = count + 2, slots = 2;
  while (slots < 2 * count) slots *= 2;
  int64_t *kept = pd_malloc(room * sizeof(int64_t) + (2 * room + parts + 2) * sizeof(uint32_t));
  int64_t *scratch = pd_malloc(room * sizeof(int64_t) + (3 * room + slots) * sizeof(uint32_t));
  if (!kept || !scratch) {
    pd_free(kept);
    pd_free(scratch);
    return pd_out_of_memory();
  }
  uint32_t *rest = (uint32_t *)(kept + room);
  *groups =
      (pd_key_groups){.keys = kept, .starts = rest, .positions = rest + room, .part_starts = rest + 2 * room};
  rest = memset(scratch + room, 0, (slots + room) * sizeof *rest);
  numbering own = {.keys = scratch,
                   .slots = rest,
                   .mask = slots - 1,
                   .repeats = rest + slots,
                   .places = rest + slots + room,
                   .numbers = rest + slots + 2 * room};
  number_keys(&own, keys, (uint32_t)count);
  sort(groups, &own, (uint32_t)count, part_of, parts);
  pd_free(scratch);
  return NULL;
}

void pd_key_groups_clear(pd_key_groups *groups) {
  pd_free(groups->keys);
  *groups = (pd_key_groups){0};
}

pd_status *pd_check_bag_splits(const int64_t *splits, size_t bag_count, size_t key_count) {
  PD_REQUIRE(bag_count <= PD_MAX_BATCH_KEYS, "%zu bags are too many for one call: the limit is %zu",
             bag_count, PD_MAX_BATCH_KEYS);
  PD_REQUIRE(splits[0] == 0, "splits must start at 0, not %" PRId64, splits[0]);
  for (size_t bag = 0; bag < bag_count; bag++) {
    PD_REQUIRE(splits[bag] <= splits[bag + 1],
               "splits must not fall, but splits[%zu] is %" PRId64 " and the next is %" PRId64, bag,
               splits[bag], splits[bag + 1]);
  }
  PD_REQUIRE((size_t)splits[bag_count] == key_count,
             "splits must end at the number of keys, %zu, not %" PRId64, key_count, splits[bag_count]);
  return NULL;
}
