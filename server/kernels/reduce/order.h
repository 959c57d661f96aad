// Sorting numbers of any real type, by way of unsigned keys that have the same order.
#pragma once

#include "common/tensor/dtype.h"

// Only keys made from one type can be compared. Both zeros get one key, and NaN gets the highest.
void pd_order_keys(uint64_t *keys, pd_dtype dtype, const void *numbers, size_t count);

typedef struct pd_keyed {
  uint64_t key;
  int64_t index;
} pd_keyed;

// Ascending and stable, in linear time. `spare` has room for as many items.
void pd_sort_keyed(pd_keyed *items, pd_keyed *spare, size_t count);
