#include "client/tensorflow/values.h"

#include <stdlib.h>
#include <string.h>

#include "client/tensorflow/tf_string.h"

// ---- Strings, which libparamd carries as all their lengths in varints, and then all their bytes ----

enum { MAX_VARINT_SIZE = 10, VARINT_BITS = 7, VARINT_GOES_ON = 0x80 };

static uint8_t *write_varint(uint8_t *at, size_t number) {
  for (; number >= VARINT_GOES_ON; number >>= VARINT_BITS) *at++ = (uint8_t)(number | VARINT_GOES_ON);
  *at++ = (uint8_t)number;
  return at;
}

static bool read_varint(const uint8_t **at, const uint8_t *end, size_t *out_number) {
  *out_number = 0;
  for (int shift = 0; *at < end && shift < 64; shift += VARINT_BITS) {
    uint8_t byte = *(*at)++;
    *out_number |= (size_t)(byte % VARINT_GOES_ON) << shift;
    if (byte < VARINT_GOES_ON) return true;
  }
  return false;
}

static bool encode_strings(const pd_tf_string *strings, size_t count, pd_value *feed, TF_Status *status) {
  size_t capacity = count * MAX_VARINT_SIZE + 1, size;
  for (size_t i = 0; i < count; i++) {
    pd_tf_string_bytes(&strings[i], &size);
    capacity += size;
  }
  uint8_t *start = malloc(capacity), *at = start;
  if (!start) return pd_tf_out_of_memory(status);
  for (size_t i = 0; i < count; i++) {
    pd_tf_string_bytes(&strings[i], &size);
    at = write_varint(at, size);
  }
  for (size_t i = 0; i < count; i++) {
    const char *bytes = pd_tf_string_bytes(&strings[i], &size);
    if (size) at = mempcpy(at, bytes, size);
  }
  feed->data = start;
  feed->size = (size_t)(at - start);
  return true;
}

static bool fail_as_malformed(const pd_value *fetch, TF_Status *status) {
  return pd_tf_fail(status, PD_INTERNAL, "the content of the fetch '%s' does not fit its shape", fetch->name);
}

static bool decode_strings(const pd_value *fetch, pd_tf_string *strings, size_t count, TF_Status *status) {
  const uint8_t *lengths = fetch->data, *end = lengths + fetch->size, *bytes = lengths;
  size_t size;
  for (size_t i = 0; i < count; i++) {
    if (!read_varint(&bytes, end, &size)) return fail_as_malformed(fetch, status);
  }
  for (size_t i = 0; i < count; i++) {
    if (!read_varint(&lengths, end, &size) || size > (size_t)(end - bytes))
      return fail_as_malformed(fetch, status);
    if (!pd_tf_string_fill(&strings[i], bytes, size)) return pd_tf_out_of_memory(status);
    bytes += size;
  }
  return true;
}

// ---- Feeds ----

// The elements of the other types, resources and variants, are pointers into this process.
static bool can_travel(pd_dtype dtype) {
  return dtype == PD_STRING || TF_DataTypeSize(dtype);
}

bool pd_tf_feed_of_input(TF_OpKernelContext *context, size_t index, const char *name, pd_value *out_feed,
                         TF_Status *status) {
  pd_tf_input input;
  int64_t shape[PD_TF_MAX_RANK];
  if (!pd_tf_get_input(context, index, &input, shape, status)) return false;
  if (!can_travel(input.dtype))
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the feed '%s' must be numbers or strings", name);
  int64_t *own_shape = calloc((size_t)input.rank + 1, sizeof *shape);
  if (!own_shape) return pd_tf_out_of_memory(status);
  memcpy(own_shape, shape, (size_t)input.rank * sizeof *shape);
  *out_feed = (pd_value){.name = name, .dtype = input.dtype, .rank = input.rank, .shape = own_shape};
  if (input.dtype == PD_STRING) return encode_strings(input.data, input.count, out_feed, status);
  out_feed->data = input.data;
  out_feed->size = input.count * TF_DataTypeSize(input.dtype);
  return true;
}

void pd_tf_feed_free(pd_value *feed) {
  free((void *)feed->shape);
  if (feed->dtype == PD_STRING) free((void *)feed->data);
}

// ---- Fetches ----

bool pd_tf_output_of_fetch(TF_OpKernelContext *context, size_t index, const pd_value *fetch,
                           TF_Status *status) {
  if (fetch->dead)
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the fetch '%s' is on a branch that was not taken",
                      fetch->name);
  if (!can_travel(fetch->dtype))
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the fetch '%s' must be numbers or strings", fetch->name);
  pd_dtype wanted = TF_ExpectedOutputDataType(context, (int)index);
  if (fetch->dtype != wanted) {
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "the fetch '%s' is %s, not %s", fetch->name,
                      pd_dtype_name(fetch->dtype), pd_dtype_name(wanted));
  }
  void *data;
  if (!pd_tf_allocate_output(context, index, fetch->rank, fetch->shape, &data, status)) return false;
  size_t count = 1;
  for (int axis = 0; axis < fetch->rank; axis++) count *= (size_t)fetch->shape[axis];
  if (!count) return true;
  if (wanted == PD_STRING) return decode_strings(fetch, data, count, status);
  if (fetch->size != count * TF_DataTypeSize(wanted)) return fail_as_malformed(fetch, status);
  memcpy(data, fetch->data, fetch->size);
  return true;
}
