// The distinct elements of a vector, in the order in which they first appear.
#include <math.h>

#include "server/kernels/cast.h"
#include "server/kernels/support.h"

// Floats compare as numbers: the two zeros are one, and a NaN equals nothing.
static bool float_key(const pd_tensor *x, int64_t i, uint64_t *out_key) {
  double value;
  pd_cast_elements(PD_FLOAT64, &value, x->dtype, pd_tensor_at(x, i), 1);
  if (value == 0) value = 0;
  memcpy(out_key, &value, sizeof value);
  return !isnan(value);
}

// Equal elements have equal keys, and apart from strings only they do. Returns false if it equals nothing.
PD_INLINE bool key_of(const pd_tensor *x, int64_t i, uint64_t *out_key) {
  if (pd_dtype_in(x->dtype, PD_FLOATS)) return float_key(x, i, out_key);
  *out_key = x->dtype == PD_INT64    ? ((const uint64_t *)x->data)[i]
             : x->dtype == PD_STRING ? pd_hash(pd_tensor_string(x, i), 0)
                                     : (uint64_t)pd_tensor_int(x, i);
  return true;
}

typedef struct distinct {
  uint64_t key;
  int64_t first;  // where in the input
} distinct;

// `slots` is an open-addressing table of 1 + an index into `found`. Returns how many are distinct.
static int64_t number_elements(const pd_tensor *x, pd_tensor *numbers, uint32_t *slots, size_t mask,
                               distinct *found) {
  uint32_t count = 0;
  for (int64_t i = 0; i < x->count; i++) {
    uint64_t key;
    uint32_t unlisted = 0, *slot = &unlisted;
    if (key_of(x, i, &key)) {
      for (size_t at = pd_hash_number(key); *(slot = &slots[at & mask]); at++) {
        const distinct *seen = &found[*slot - 1];
        if (seen->key == key && (x->dtype != PD_STRING ||
                                 pd_bytes_equal(pd_tensor_string(x, i), pd_tensor_string(x, seen->first))))
          break;
      }
    }
    if (!*slot) {
      found[count] = (distinct){key, i};
      *slot = ++count;
    }
    if (numbers->dtype == PD_INT32) {
      ((int32_t *)numbers->data)[i] = (int32_t)(*slot - 1);
    } else {
      ((int64_t *)numbers->data)[i] = *slot - 1;
    }
  }
  return count;
}

static pd_status *output_distinct(pd_context *context, const distinct *found, int64_t count) {
  const pd_tensor *x = context->inputs[0];
  PD_TRY(pd_output_new(context, 0, PD_DIMS(count)));
  pd_tensor *y = context->outputs[0];
  for (int64_t i = 0; i < count; i++) {
    if (x->dtype == PD_INT64) {
      ((uint64_t *)y->data)[i] = found[i].key;
    } else {
      pd_elements_copy(x->dtype, pd_tensor_at(y, i), pd_tensor_at(x, found[i].first), 1);
    }
  }
  return NULL;
}

static pd_status *unique(pd_context *context) {
  const pd_tensor *x = context->inputs[0];
  PD_TRY(pd_input_check_rank(context, 0, 1));
  PD_REQUIRE(x->count <= INT32_MAX, "x has %" PRId64 " elements, and the limit is %d", x->count, INT32_MAX);
  PD_TRY(pd_output_new(context, 1, pd_tensor_dims(x)));
  int64_t slot_count = 16;
  while (slot_count < 3 * x->count) slot_count *= 2;
  pd_tensor *slots = NULL, *found = NULL;
  pd_status *status = pd_tensor_new_zeros(PD_UINT32, PD_DIMS(slot_count), &slots);
  if (!status)
    status = pd_tensor_new(PD_INT64, PD_DIMS(x->count, sizeof(distinct) / sizeof(int64_t)), &found);
  if (!status) {
    int64_t count = number_elements(x, context->outputs[1], slots->data, (size_t)slot_count - 1, found->data);
    status = output_distinct(context, found->data, count);
  }
  pd_tensor_release(slots);
  pd_tensor_release(found);
  return status;
}

static const pd_op_def ops[] = {
    PD_OP("Unique", "x:T -> y:T idx:out_idx", "T:type{real,bool,string} out_idx:type{index}=int32",
          .compute = unique),
};
PD_OP_FAMILY(unique, ops);
