// The hash functions whose values TensorFlow fixes, since they pick the rows of saved tables.
#pragma once

#include "common/base/macros.h"

// FarmHash's Fingerprint64.
uint64_t pd_fingerprint(pd_bytes bytes);

// The fingerprint of a pair of fingerprints.
uint64_t pd_fingerprint_pair(uint64_t first, uint64_t second);

// MurmurHash64A, with TensorFlow's seed.
uint64_t pd_murmur_hash(pd_bytes bytes);

// SipHash-2-4.
uint64_t pd_keyed_hash(const uint64_t key[2], pd_bytes bytes);
