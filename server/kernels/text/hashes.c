#include "server/kernels/text/hashes.h"

// Little-endian, and padded with zeros at the end of the bytes.
static uint64_t word_at(pd_bytes bytes, size_t at) {
  uint64_t word = 0;
  if (at < bytes.size) memcpy(&word, bytes.data + at, PD_MIN(bytes.size - at, sizeof word));
  return word;
}

#define MURMUR_FACTOR 0xC6A4A7935BD1E995U

static uint64_t fold(uint64_t x) {
  return x ^ x >> 47;
}

static uint64_t murmur_add(uint64_t hash, uint64_t word) {
  return (hash ^ fold(word * MURMUR_FACTOR) * MURMUR_FACTOR) * MURMUR_FACTOR;
}

static uint64_t murmur_finish(uint64_t hash) {
  return fold(fold(hash) * MURMUR_FACTOR);
}

uint64_t pd_fingerprint_pair(uint64_t first, uint64_t second) {
  return murmur_finish(murmur_add(first ^ MURMUR_FACTOR, second));
}

uint64_t pd_murmur_hash(pd_bytes bytes) {
  uint64_t hash = 0xDECAFCAFFE ^ bytes.size * MURMUR_FACTOR;
  size_t at = 0;
  for (; bytes.size - at >= 8; at += 8) hash = murmur_add(hash, word_at(bytes, at));
  return murmur_finish(at < bytes.size ? (hash ^ word_at(bytes, at)) * MURMUR_FACTOR : hash);
}

static uint64_t rotate(uint64_t x, int bits) {
  return x << bits | x >> (64 - bits);
}

static void sip_rounds(uint64_t v[4], int rounds) {
  while (rounds--) {
    v[0] += v[1];
    v[2] += v[3];
    v[1] = rotate(v[1], 13) ^ v[0];
    v[3] = rotate(v[3], 16) ^ v[2];
    v[0] = rotate(v[0], 32) + v[3];
    v[2] += v[1];
    v[1] = rotate(v[1], 17) ^ v[2];
    v[3] = rotate(v[3], 21) ^ v[0];
    v[2] = rotate(v[2], 32);
  }
}

uint64_t pd_keyed_hash(const uint64_t key[2], pd_bytes bytes) {
  uint64_t v[4] = {key[0] ^ 0x736F6D6570736575, key[1] ^ 0x646F72616E646F6D, key[0] ^ 0x6C7967656E657261,
                   key[1] ^ 0x7465646279746573};
  for (size_t at = 0; at <= bytes.size; at += 8) {
    uint64_t word = word_at(bytes, at);
    // The last word has the size in its top byte.
    if (bytes.size - at < 8) word |= (uint64_t)bytes.size << 56;
    v[3] ^= word;
    sip_rounds(v, 2);
    v[0] ^= word;
  }
  v[2] ^= 0xFF;
  sip_rounds(v, 4);
  return v[0] ^ v[1] ^ v[2] ^ v[3];
}
