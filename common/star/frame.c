#include "common/star/frame.h"

enum { CODE = 1, MESSAGE = 2, STEP_ID = 3 };  // the fields of a DONE frame's meta

// Returns where the header is, for end_meta.
static size_t begin_frame(pd_writer *writer, pd_star_type type, uint32_t call, size_t payload_size) {
  pd_star_header header = {.type = (uint8_t)type, .call = call, .payload_size = (uint32_t)payload_size};
  pd_write_raw(writer, (pd_bytes){(const char *)&header, sizeof header});
  return writer->size - sizeof header;
}

static void end_meta(pd_writer *writer, size_t header_at) {
  uint16_t size = (uint16_t)(writer->size - header_at - sizeof(pd_star_header));
  if (!writer->failed)
    memcpy(writer->bytes + header_at + offsetof(pd_star_header, meta_size), &size, sizeof size);
}

void pd_star_write_signal(pd_writer *writer, pd_star_type type, uint32_t call) {
  begin_frame(writer, type, call, 0);
}

void pd_star_write_run(pd_writer *writer, uint32_t call, const pd_run_head *head) {
  size_t header_at = begin_frame(writer, PD_STAR_RUN, call, 0);
  pd_write_run_head(writer, head);
  end_meta(writer, header_at);
}

void pd_star_write_done(pd_writer *writer, uint32_t call, const pd_status *status) {
  size_t header_at = begin_frame(writer, PD_STAR_DONE, call, 0);
  if (!status) return;
  pd_write_number_field(writer, CODE, pd_status_code(status));
  pd_write_bytes_field(writer, MESSAGE, pd_bytes_of(pd_status_message(status)));
  end_meta(writer, header_at);
}

void pd_star_write_stepped(pd_writer *writer, uint32_t call, int64_t step_id) {
  size_t header_at = begin_frame(writer, PD_STAR_DONE, call, 0);
  pd_write_number_field(writer, STEP_ID, (uint64_t)step_id);
  end_meta(writer, header_at);
}

void pd_star_write_peer(pd_writer *writer, pd_bytes meta, size_t payload_size) {
  size_t header_at = begin_frame(writer, PD_STAR_PEER, 0, payload_size);
  pd_write_raw(writer, meta);
  end_meta(writer, header_at);
}

void pd_star_write_tensor(pd_writer *writer, uint32_t call, pd_outgoing *tensor) {
  while (!pd_outgoing_is_sent(tensor)) {
    size_t header_at = begin_frame(writer, PD_STAR_CHUNK, call, pd_chunk_data_size(tensor));
    pd_write_chunk_head(writer, tensor);
    end_meta(writer, header_at);
    pd_write_chunk_data(writer, tensor, true);
  }
}

pd_status *pd_star_read_done(pd_bytes meta) {
  pd_reader reader = pd_reader_of(meta);
  uint64_t code = PD_OK;
  pd_bytes message = {0};
  for (pd_field field; pd_read_field(&reader, &field);) {
    if (field.tag == PD_TAG(CODE, VARINT)) code = field.value;
    if (field.tag == PD_TAG(MESSAGE, BYTES)) message = (pd_bytes){field.body.piece.data, field.body.left};
  }
  if (reader.malformed) return pd_error(PD_INTERNAL, "the daemon sent a malformed status");
  return code ? pd_error(code <= PD_UNAUTHENTICATED ? (pd_code)code : PD_UNKNOWN, "%.*s",
                         PD_BYTES_ARGS(message))
              : NULL;
}

int64_t pd_star_read_step_id(pd_bytes meta) {
  pd_reader reader = pd_reader_of(meta);
  for (pd_field field; pd_read_field(&reader, &field);) {
    if (field.tag == PD_TAG(STEP_ID, VARINT)) return (int64_t)field.value;
  }
  return 0;
}
