// HOST:PORT, as people write it.
#pragma once

#include "common/base/status.h"

typedef struct pd_address {
  char host[256];  // without brackets
  int port;
} pd_address;

// Takes a name, an IPv4 address or a bracketed IPv6 address. Spaces around it and "grpc://" are dropped.
// Nothing is resolved.
PD_MUST_USE pd_status *pd_address_parse(pd_bytes text, pd_address *out_address);

bool pd_address_is_loopback(const pd_address *address);

// The text lives until the end of the enclosing block.
typedef struct pd_address_text {
  char text[272];
} pd_address_text;
const char *pd_address_format(const pd_address *address, pd_address_text *buffer);
#define PD_ADDRESS_TEXT(address) pd_address_format(address, &(pd_address_text){{0}})
