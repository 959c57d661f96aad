// The keys under which nodes send and receive tensors, and the ids of the loops that those keys name.
#pragma once

#include "common/base/hash_table.h"
#include "common/base/status.h"

// "send_device;incarnation;recv_device;tensor_name;frame_id:iteration", borrowed, with its hash.
typedef struct pd_key {
  pd_bytes text;
  uint64_t hash;
} pd_key;

static inline pd_key pd_key_of(pd_bytes text) {
  return (pd_key){text, pd_hash(text, 0)};
}

// The sending device, borrowed from `text`, and its incarnation. INVALID_ARGUMENT if it is not a key.
PD_MUST_USE pd_status *pd_key_parse(pd_bytes text, pd_bytes *out_send_device, uint64_t *out_incarnation);

// The id of a loop's frame, which every task works out by itself, as TensorFlow does since 2.3. `name_hash`
// is the pd_tf_hash of its name.
uint64_t pd_frame_id(uint64_t parent_id, uint64_t parent_iteration, uint64_t name_hash);
