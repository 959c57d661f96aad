#include "common/star/parser.h"

// A payload of this size is likely to be followed by another, so little is read ahead of it.
#define LARGE_PAYLOAD (32 * PD_KIB)
#define SHORT_READ_AHEAD ((size_t)512)

void pd_star_parser_init(pd_star_parser *parser, const pd_star_handler *handler, void *context) {
  memset(parser, 0, offsetof(pd_star_parser, buffer));
  parser->handler = handler;
  parser->context = context;
  parser->awaits_hello = handler->on_hello != NULL;
}

int pd_star_parser_spaces(pd_star_parser *parser, struct iovec out_spaces[2]) {
  int count = 0;
  size_t room = sizeof parser->buffer - parser->buffered;
  if (parser->payload_left && parser->payload) {
    out_spaces[count++] = (struct iovec){parser->payload, parser->payload_left};
    if (parser->after_large_payload) room = SHORT_READ_AHEAD;
  }
  out_spaces[count++] = (struct iovec){parser->buffer + parser->buffered, room};
  return count;
}

// Counts up to `available` bytes towards the payload, copying them from `source` unless that is NULL.
static size_t take_payload(pd_star_parser *parser, const char *source, size_t available) {
  size_t size = PD_MIN(available, parser->payload_left);
  if (parser->payload && source) memcpy(parser->payload, source, size);
  if (parser->payload) parser->payload += size;
  parser->payload_left -= size;
  if (!parser->payload_left && parser->handler->on_frame_end) parser->handler->on_frame_end(parser->context);
  return size;
}

// Sets `*out_used` to 0 if the header or the meta is not all here.
static pd_status *take_frame(pd_star_parser *parser, pd_bytes rest, size_t *out_used) {
  pd_star_header header;
  *out_used = 0;
  if (rest.size < sizeof header) return NULL;
  memcpy(&header, rest.data, sizeof header);
  PD_REQUIRE(header.type >= PD_STAR_RUN && header.type <= PD_STAR_PEER && !header.reserved,
             "a frame has the unknown type %u", header.type | (unsigned)header.reserved << 8);
  PD_REQUIRE(header.meta_size <= PD_STAR_MAX_META, "a frame has %u bytes of meta, and the limit is %d",
             header.meta_size, PD_STAR_MAX_META);
  PD_REQUIRE(header.type == PD_STAR_CHUNK || header.type == PD_STAR_PEER || !header.payload_size,
             "a frame of type %u has a payload", header.type);
  size_t size = sizeof header + header.meta_size;
  if (rest.size < size) return NULL;
  parser->payload = NULL;
  parser->payload_left = header.payload_size;
  parser->after_large_payload = header.payload_size >= LARGE_PAYLOAD;
  pd_status *status = parser->handler->on_frame(
      parser->context, &header, (pd_bytes){rest.data + sizeof header, header.meta_size}, &parser->payload);
  if (status) {
    parser->payload_left = 0;
    return status;
  }
  *out_used = size + take_payload(parser, rest.data + size, rest.size - size);
  return NULL;
}

static pd_status *take_hello(pd_star_parser *parser, pd_bytes rest, size_t *out_used) {
  pd_star_hello hello;
  *out_used = rest.size < sizeof hello ? 0 : sizeof hello;
  if (!*out_used) return NULL;
  memcpy(&hello, rest.data, sizeof hello);
  PD_REQUIRE(memcmp(hello.magic, (char[])PD_STAR_MAGIC, sizeof hello.magic) == 0, "it does not speak Star");
  parser->awaits_hello = false;
  return parser->handler->on_hello(parser->context, &hello);
}

pd_status *pd_star_parser_advance(pd_star_parser *parser, size_t size) {
  if (parser->payload_left && parser->payload) size -= take_payload(parser, NULL, size);
  pd_bytes rest = {parser->buffer, parser->buffered + size};
  pd_status *status = NULL;
  for (size_t used = 1; rest.size && used; rest = (pd_bytes){rest.data + used, rest.size - used}) {
    if (parser->payload_left) {
      used = take_payload(parser, rest.data, rest.size);
    } else {
      status = parser->awaits_hello ? take_hello(parser, rest, &used) : take_frame(parser, rest, &used);
      if (status) break;
    }
  }
  memmove(parser->buffer, rest.data, rest.size);
  parser->buffered = rest.size;
  return status;
}
