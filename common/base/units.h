// Times and sizes as people write them. A fraction is fine, as is a space before the unit, in any case.
#pragma once

#include "common/base/macros.h"

// Nanoseconds from "90", "90s", "1.5 min", "1h30m" or "250ms". A number alone is seconds.
bool pd_duration_parse(pd_bytes text, int64_t *out_duration);

// Bytes from "4096", "512M" or "1.5 GiB". K, Ki and KiB are 1024, and KB is 1000; so for M, G and T.
bool pd_size_parse(pd_bytes text, size_t *out_size);

typedef struct pd_quantity_text {
  char text[32];
} pd_quantity_text;

// In the largest unit that loses nothing, such as "90s" or "512MiB".
pd_quantity_text pd_duration_text(int64_t duration);
pd_quantity_text pd_exact_size_text(size_t size);
