// An element of a string tensor. TensorFlow's C interface fixes its layout, and has only inline functions for
// it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The two lowest bits of the first byte say which form it has. The first field of each form has the size
// above those bits.
typedef union pd_tf_string {
  struct {
    uint8_t tagged_size;
    char bytes[23];  // with a terminator
  } small;
  struct {
    size_t tagged_size, capacity;
    char *bytes;  // from malloc, with a terminator after `capacity` bytes at the latest
  } large;
  struct {
    uint32_t tagged_size, distance;  // from this element to its bytes
  } offset;
  struct {
    size_t tagged_size;
    const char *bytes;
  } view;
} pd_tf_string;

const char *pd_tf_string_bytes(const pd_tf_string *string, size_t *out_size);

// Copies the bytes into an element that is empty. False without memory.
bool pd_tf_string_fill(pd_tf_string *string, const void *bytes, size_t size);
