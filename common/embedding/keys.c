#include "common/embedding/keys.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/base/system.h"

#define REPEAT UINT32_MAX  // in place of the part of a key that has appeared before

// Goes backwards, so that each chain runs forwards. `heads` has 2^bits slots.
static void chain_repeats(pd_key_groups *groups, const int64_t *keys, uint32_t count, uint32_t *heads,
                          int bits, uint32_t *parts_at) {
  const uint64_t salt = pd_random_id();  // so that no choice of keys is slow
  const size_t mask = ((size_t)1 << bits) - 1;
  memset(heads, 0xFF, (mask + 1) * sizeof *heads);
  for (uint32_t at = count; at-- > 0;) {
    size_t slot = pd_key_mix((uint64_t)keys[at] ^ salt) & mask;
    while (heads[slot] != PD_NO_POSITION && keys[heads[slot]] != keys[at]) slot = (slot + 1) & mask;
    groups->next[at] = heads[slot];
    if (heads[slot] != PD_NO_POSITION) parts_at[heads[slot]] = REPEAT;
    parts_at[at] = 0;
    heads[slot] = at;
  }
}

static void sort_by_part(pd_key_groups *groups, const int64_t *keys, uint32_t count, pd_key_part_fn *part_of,
                         uint32_t parts, uint32_t *parts_at) {
  // Counted two places up: placing the keys then moves each start to where it belongs.
  uint32_t *starts = memset(groups->part_starts, 0, (parts + 2) * sizeof *starts);
  for (uint32_t at = 0; at < count; at++) {
    if (parts_at[at] == REPEAT) continue;
    parts_at[at] = part_of(keys[at], parts);
    starts[parts_at[at] + 2]++;
  }
  for (uint32_t part = 0; part < parts; part++) starts[part + 2] += starts[part + 1];
  for (uint32_t at = 0; at < count; at++) {
    if (parts_at[at] == REPEAT) continue;
    uint32_t place = starts[parts_at[at] + 1]++;
    groups->keys[place] = keys[at];
    groups->first[place] = at;
  }
  groups->count = starts[parts];
}

pd_status *pd_key_groups_init(pd_key_groups *groups, const int64_t *keys, size_t count,
                              pd_key_part_fn *part_of, uint32_t parts) {
  *groups = (pd_key_groups){0};
  PD_REQUIRE(count <= PD_MAX_BATCH_KEYS, "%zu keys are too many for one call: the limit is %zu", count,
             PD_MAX_BATCH_KEYS);
  int bits = 1;
  while (((size_t)1 << bits) < 3 * count) bits++;
  int64_t *memory = pd_malloc(count * sizeof(int64_t) + (2 * count + parts + 2) * sizeof(uint32_t));
  uint32_t *scratch = pd_malloc((count + ((size_t)1 << bits)) * sizeof *scratch);
  if (!memory || !scratch) {
    pd_free(memory);
    pd_free(scratch);
    return pd_out_of_memory();
  }
  uint32_t *numbers = (uint32_t *)(memory + count);
  *groups = (pd_key_groups){
      .keys = memory, .first = numbers, .next = numbers + count, .part_starts = numbers + 2 * count};
  chain_repeats(groups, keys, (uint32_t)count, scratch + count, bits, scratch);
  sort_by_part(groups, keys, (uint32_t)count, part_of, parts, scratch);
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
