// FarmHash's Fingerprint64, whose values are fixed for ever. Few systems package the library. The algorithm
// has a formula for each of several ranges of sizes, and its steps have no meaning but to mix.
#include <endian.h>

#include "server/kernels/text/hashes.h"

#define PRIME_0 UINT64_C(0xC3A5C85C97CB3127)
#define PRIME_1 UINT64_C(0xB492B66FBE98F273)
#define PRIME_2 UINT64_C(0x9AE16A3B2F90404F)

enum { BLOCK_SIZE = 64 };

static uint64_t load_64(const char *at) {
  uint64_t word;
  memcpy(&word, at, sizeof word);
  return le64toh(word);
}

static uint64_t load_32(const char *at) {
  uint32_t word;
  memcpy(&word, at, sizeof word);
  return le32toh(word);
}

static uint64_t rotate_right(uint64_t x, int bits) {
  return x >> bits | x << (64 - bits);
}

static uint64_t fold(uint64_t x) {
  return x ^ x >> 47;
}

static uint64_t mix_two(uint64_t first, uint64_t second, uint64_t factor) {
  return fold((second ^ fold((first ^ second) * factor)) * factor) * factor;
}

// ---- Up to one block. The words that are read from the front and from the back may overlap. ----

static uint64_t hash_up_to_16(const char *data, size_t size) {
  uint64_t factor = PRIME_2 + 2 * size;
  if (size >= 8) {
    uint64_t front = load_64(data) + PRIME_2, back = load_64(data + size - 8);
    return mix_two(rotate_right(back, 37) * factor + front, (rotate_right(front, 25) + back) * factor,
                   factor);
  }
  if (size >= 4) return mix_two(size + (load_32(data) << 3), load_32(data + size - 4), factor);
  if (size == 0) return PRIME_2;
  const uint8_t *bytes = (const uint8_t *)data;
  uint64_t front = bytes[0] + ((uint64_t)bytes[size / 2] << 8),
           back = size + ((uint64_t)bytes[size - 1] << 2);
  return fold(front * PRIME_2 ^ back * PRIME_0) * PRIME_2;
}

static uint64_t hash_up_to_64(const char *data, size_t size) {
  const char *end = data + size;
  uint64_t factor = PRIME_2 + 2 * size;
  uint64_t first = load_64(data) * (size <= 32 ? PRIME_1 : PRIME_2), second = load_64(data + 8);
  uint64_t last = load_64(end - 8) * factor;
  uint64_t outer_sum =
      rotate_right(first + second, 43) + rotate_right(last, 30) + load_64(end - 16) * PRIME_2;
  uint64_t outer_hash = mix_two(outer_sum, first + rotate_right(second + PRIME_2, 18) + last, factor);
  if (size <= 32) return outer_hash;

  uint64_t third = load_64(data + 16) * factor, fourth = load_64(data + 24);
  uint64_t inner_last = (outer_sum + load_64(end - 32)) * factor;
  uint64_t inner_sum = rotate_right(third + fourth, 43) + rotate_right(inner_last, 30) +
                       (outer_hash + load_64(end - 24)) * factor;
  return mix_two(inner_sum, third + rotate_right(fourth + first, 18) + inner_last, factor);
}

// ---- Several blocks ----

typedef struct digest {
  uint64_t low, high;
} digest;

typedef struct hash_state {
  uint64_t x, y, z;
  digest front, back;  // of the two halves of the last block
} hash_state;

static digest digest_half_block(const char *half, uint64_t low_seed, uint64_t high_seed) {
  uint64_t begun = low_seed + load_64(half), last = load_64(half + 24);
  uint64_t sum = begun + load_64(half + 8) + load_64(half + 16);
  return (digest){sum + last, rotate_right(high_seed + begun + last, 21) + rotate_right(sum, 44) + begun};
}

static hash_state add_block(hash_state old, const char *block, uint64_t factor, uint64_t weight) {
  uint64_t x = rotate_right(old.x + old.y + old.front.low + load_64(block + 8), 37) * factor;
  uint64_t y = rotate_right(old.y + old.front.high + load_64(block + 48), 42) * factor;
  uint64_t z = rotate_right(old.z + old.back.low, 33) * factor;
  x ^= old.back.high * weight;
  y += old.front.low * weight + load_64(block + 40);
  return (hash_state){.x = z,
                      .y = y,
                      .z = x,
                      .front = digest_half_block(block, old.front.high * factor, x + old.back.low),
                      .back = digest_half_block(block + 32, z + old.back.high, y + load_64(block + 16))};
}

static uint64_t hash_blocks(const char *data, size_t size) {
  enum { SEED = 81, LAST_WEIGHT = 9 };
  hash_state state = {.x = SEED * PRIME_2 + load_64(data), .y = SEED * PRIME_1 + 113};
  state.z = fold(state.y * PRIME_2 + 113) * PRIME_2;
  for (size_t at = 0; size - at > BLOCK_SIZE; at += BLOCK_SIZE)
    state = add_block(state, data + at, PRIME_1, 1);

  // The last block ends with the data, so it may overlap the one before.
  uint64_t factor = PRIME_1 + 2 * (state.z & 0xFF);
  state.back.low += (size - 1) % BLOCK_SIZE;
  state.front.low += state.back.low;
  state.back.low += state.front.low;
  state = add_block(state, data + size - BLOCK_SIZE, factor, LAST_WEIGHT);
  return mix_two(mix_two(state.front.low, state.back.low, factor) + fold(state.y) * PRIME_0 + state.z,
                 mix_two(state.front.high, state.back.high, factor) + state.x, factor);
}

uint64_t pd_fingerprint(pd_bytes bytes) {
  if (bytes.size <= 16) return hash_up_to_16(bytes.data, bytes.size);
  return bytes.size <= BLOCK_SIZE ? hash_up_to_64(bytes.data, bytes.size)
                                  : hash_blocks(bytes.data, bytes.size);
}
