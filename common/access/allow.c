#include "common/access/allow.h"

#include <arpa/inet.h>

#include "common/base/alloc.h"
#include "common/base/log_limit.h"
#include "common/base/text.h"

// IPv4 is held as ::ffff:a.b.c.d, which is also how a socket that takes both kinds reports it.
enum { ADDRESS_BITS = 128, IPV4_OFFSET = 96 };

typedef struct network {
  struct in6_addr address;
  unsigned prefix;
} network;

struct pd_allow_list {
  size_t count;
  network networks[];
};

// Returns the number of bits that were written, or 0 if it is not an address.
static unsigned parse_address(pd_bytes text, struct in6_addr *out_address) {
  char copy[INET6_ADDRSTRLEN] = {0};
  if (text.size >= sizeof copy) return 0;
  pd_copy(copy, text.data, text.size);
  if (inet_pton(AF_INET6, copy, out_address) == 1) return ADDRESS_BITS;
  *out_address = (struct in6_addr){.s6_addr = {[10] = 0xff, [11] = 0xff}};
  return inet_pton(AF_INET, copy, out_address->s6_addr + IPV4_OFFSET / 8) == 1 ? ADDRESS_BITS - IPV4_OFFSET
                                                                               : 0;
}

static pd_status *parse_network(pd_bytes text, network *out_network) {
  bool has_prefix = memchr(text.data, '/', text.size) != NULL;
  pd_bytes address = pd_text_take(&text, '/');
  if (address.size >= 2 && address.data[0] == '[' && address.data[address.size - 1] == ']')
    address = (pd_bytes){address.data + 1, address.size - 2};
  unsigned bits = parse_address(address, &out_network->address);
  PD_REQUIRE(bits, "write a numeric address or network, such as 10.1.2.3, 10.0.0.0/8 or fd00::/8");
  uint64_t prefix = bits;
  PD_REQUIRE(!has_prefix || pd_text_to_number(text, bits, &prefix),
             "the length after '/' must be a number from 0 to %u", bits);
  out_network->prefix = ADDRESS_BITS - bits + (unsigned)prefix;
  return NULL;
}

static bool is_separator(char c) {
  return c == ',' || c == ' ' || (c >= '\t' && c <= '\r');
}

static pd_status *parse_all(pd_bytes text, pd_allow_list *list) {
  for (size_t begin = 0, end = 0; begin < text.size; begin = ++end) {
    while (end < text.size && !is_separator(text.data[end])) end++;
    pd_bytes entry = {text.data + begin, end - begin};
    if (!entry.size) continue;
    PD_TRY(pd_status_prefix(parse_network(entry, &list->networks[list->count++]), "bad network '%.*s'",
                            PD_BYTES_ARGS(entry)));
  }
  PD_REQUIRE(list->count, "the list is empty, and would refuse everybody");
  return NULL;
}

pd_status *pd_allow_list_parse(pd_bytes text, pd_allow_list **out_list) {
  pd_allow_list *list = pd_calloc(1, sizeof *list + (text.size / 2 + 1) * sizeof(network));
  if (!list) return pd_out_of_memory();
  pd_status *status = parse_all(text, list);
  if (status) {
    pd_free(list);
  } else {
    *out_list = list;
  }
  return status;
}

// ::/0 has every IPv6 address and no IPv4 address.
static bool contains(const network *own, const struct in6_addr *address) {
  if (IN6_IS_ADDR_V4MAPPED(address) && own->prefix < IPV4_OFFSET) return false;
  unsigned whole = own->prefix / 8, rest = own->prefix % 8;
  return memcmp(own->address.s6_addr, address->s6_addr, whole) == 0 &&
         (!rest || (own->address.s6_addr[whole] ^ address->s6_addr[whole]) >> (8 - rest) == 0);
}

pd_status *pd_allow_check(const pd_allow_list *list, const char *host, const char *port) {
  if (!list) return NULL;
  struct in6_addr address;
  bool is_address = parse_address((pd_bytes){host, strcspn(host, "%")}, &address) != 0;
  for (size_t i = 0; is_address && i < list->count; i++) {
    if (contains(&list->networks[i], &address)) return NULL;
  }
  pd_bytes shown = pd_bytes_of(host);
  pd_text_skip(&shown, "::ffff:");
  static pd_log_limit limit;
  pd_log_limited(&limit, PD_LOG_WARNING, "refused %s on the %s port: it is not in --allow", shown.data, port);
  return pd_error(PD_PERMISSION_DENIED, "%s is not in this daemon's --allow list", shown.data);
}
