#include "server/net/worker_codec.h"

enum {  // RunGraphRequest
  GRAPH_HANDLE = 1,
  STEP_ID = 2,
  SEND = 3,
  RECV_KEY = 4,
  EXEC_OPTS = 5,
  IS_PARTIAL = 6,
  IS_LAST_PARTIAL_RUN = 7,
  SESSION_HANDLE = 8,
  STORE_ERRORS = 9,
  SESSION_CREATED = 10,
  RUN_REQUEST_ID = 11,
};
enum { RECV = 1, STATUS_CODE = 5, STATUS_MESSAGE = 6 };                       // RunGraphResponse
enum { RECORD_COSTS = 1, RECORD_TIMELINE = 3, RECORD_PARTITION_GRAPHS = 4 };  // ExecutorOpts
enum { NAME = 1, NAMED_TENSOR = 2 };                                          // NamedTensorProto
enum { RECV_STEP_ID = 1, RENDEZVOUS_KEY = 2, RECV_REQUEST_ID = 7 };           // RecvTensorRequest
enum { TENSOR = 1, IS_DEAD = 2, REQUIRE_ACK = 5 };                            // RecvTensorResponse

static pd_status *copy_text(pd_reader text, pd_arena *arena, pd_bytes *out_text) {
  char *copy = pd_arena_alloc(arena, text.left, 1);
  if (!copy) return pd_out_of_memory();
  *out_text = (pd_bytes){copy, text.left};
  pd_read_raw(&text, copy, text.left);
  return NULL;
}

static pd_status *read_named_tensor(pd_reader message, pd_arena *arena, pd_named_tensor *out_named) {
  for (pd_field field; pd_read_field(&message, &field);) {
    if (field.tag == PD_TAG(NAME, BYTES)) PD_TRY(pd_reader_join(field.body, arena, &out_named->name));
    if (field.tag == PD_TAG(NAMED_TENSOR, BYTES)) out_named->proto = field.body;
  }
  return pd_reader_check(&message, "NamedTensorProto");
}

static pd_status *read_feeds_and_fetches(pd_reader message, pd_arena *arena, pd_run_graph_request *request) {
  if (!request->feed_count && !request->fetch_count) return NULL;
  pd_named_tensor *feed = request->feeds = pd_arena_alloc(arena, request->feed_count, sizeof *feed);
  pd_bytes *fetch = request->fetch_keys = pd_arena_alloc(arena, request->fetch_count, sizeof *fetch);
  if (!feed || !fetch) return pd_out_of_memory();
  for (pd_field field; pd_read_field(&message, &field);) {
    if (field.tag == PD_TAG(SEND, BYTES)) PD_TRY(read_named_tensor(field.body, arena, feed++));
    if (field.tag == PD_TAG(RECV_KEY, BYTES)) PD_TRY(copy_text(field.body, arena, fetch++));
  }
  return NULL;
}

static pd_status *read_executor_options(pd_reader message, pd_run_graph_request *request) {
  for (pd_field field; pd_read_field(&message, &field);) {
    if (field.tag == PD_TAG(RECORD_COSTS, VARINT)) request->record_costs = field.value;
    if (field.tag == PD_TAG(RECORD_TIMELINE, VARINT)) request->record_timeline = field.value;
    if (field.tag == PD_TAG(RECORD_PARTITION_GRAPHS, VARINT)) request->record_partition_graphs = field.value;
  }
  return pd_reader_check(&message, "ExecutorOpts");
}

pd_status *pd_read_run_graph_request(pd_reader message, pd_arena *arena, pd_run_graph_request *out_request) {
  pd_run_graph_request *request = out_request;
  *request = (pd_run_graph_request){0};
  bool session_created = false;
  pd_reader first_pass = message;
  for (pd_field field; pd_read_field(&first_pass, &field);) {
    switch (field.tag) {
      case PD_TAG(GRAPH_HANDLE, BYTES):
        PD_TRY(pd_reader_join(field.body, arena, &request->graph_handle));
        break;
      case PD_TAG(SESSION_HANDLE, BYTES):
        PD_TRY(pd_reader_join(field.body, arena, &request->session_handle));
        break;
      case PD_TAG(STEP_ID, VARINT): request->step_id = (int64_t)field.value; break;
      case PD_TAG(RUN_REQUEST_ID, VARINT): request->request_id = (int64_t)field.value; break;
      case PD_TAG(IS_PARTIAL, VARINT): request->is_partial = field.value; break;
      case PD_TAG(IS_LAST_PARTIAL_RUN, VARINT): request->is_last_partial_run = field.value; break;
      case PD_TAG(STORE_ERRORS, VARINT): request->store_errors_in_response_body = field.value; break;
      case PD_TAG(SESSION_CREATED, VARINT): session_created = field.value; break;
      case PD_TAG(EXEC_OPTS, BYTES): PD_TRY(read_executor_options(field.body, request)); break;
      case PD_TAG(SEND, BYTES): request->feed_count++; break;
      case PD_TAG(RECV_KEY, BYTES): request->fetch_count++; break;
      default: break;
    }
  }
  PD_TRY(pd_reader_check(&first_pass, "RunGraphRequest"));
  if (!session_created) request->session_handle = (pd_bytes){0};
  return read_feeds_and_fetches(message, arena, request);
}

pd_status *pd_read_recv_tensor_request(pd_reader message, pd_arena *arena,
                                       pd_recv_tensor_request *out_request) {
  *out_request = (pd_recv_tensor_request){0};
  for (pd_field field; pd_read_field(&message, &field);) {
    if (field.tag == PD_TAG(RECV_STEP_ID, VARINT)) out_request->step_id = (int64_t)field.value;
    if (field.tag == PD_TAG(RECV_REQUEST_ID, VARINT)) out_request->request_id = (int64_t)field.value;
    if (field.tag == PD_TAG(RENDEZVOUS_KEY, BYTES)) PD_TRY(copy_text(field.body, arena, &out_request->key));
  }
  return pd_reader_check(&message, "RecvTensorRequest");
}

void pd_write_fetched(pd_writer *writer, pd_bytes key, pd_tensor *tensor) {
  size_t size = pd_tensor_encoded_size(tensor);
  pd_write_field_header(writer, RECV,
                        pd_bytes_field_size(NAME, key.size) + pd_bytes_field_size(NAMED_TENSOR, size));
  pd_write_bytes_field(writer, NAME, key);
  pd_write_field_header(writer, NAMED_TENSOR, size);
  pd_tensor_encode(writer, tensor);
}

void pd_write_run_error(pd_writer *writer, const pd_status *status) {
  pd_write_number_field(writer, STATUS_CODE, pd_status_code(status));
  pd_write_bytes_field(writer, STATUS_MESSAGE, pd_bytes_of(pd_status_message(status)));
}

void pd_write_recv_tensor_request(pd_writer *writer, const pd_recv_tensor_request *request) {
  pd_write_number_field(writer, RECV_STEP_ID, (uint64_t)request->step_id);
  pd_write_bytes_field(writer, RENDEZVOUS_KEY, request->key);
  pd_write_number_field(writer, RECV_REQUEST_ID, (uint64_t)request->request_id);
}

void pd_write_recv_tensor_response(pd_writer *writer, pd_tensor *tensor) {
  if (tensor) {
    pd_write_field_header(writer, TENSOR, pd_tensor_encoded_size(tensor));
    pd_tensor_encode(writer, tensor);
    return;
  }
  // A dead tensor travels as a float32 of shape [0], whatever its edge's type.
  static const char empty_float32[] = {0x08, PD_FLOAT32, 0x12, 2, 0x12, 0};
  pd_write_bytes_field(writer, TENSOR, (pd_bytes){empty_float32, sizeof empty_float32});
  pd_write_number_field(writer, IS_DEAD, true);
}

pd_status *pd_read_recv_tensor_response(pd_reader message, pd_tensor **out_tensor, bool *out_require_ack) {
  pd_reader tensor = {0};
  bool is_dead = false;
  for (pd_field field; pd_read_field(&message, &field);) {
    if (field.tag == PD_TAG(TENSOR, BYTES)) tensor = field.body;
    if (field.tag == PD_TAG(IS_DEAD, VARINT)) is_dead = field.value;
    if (field.tag == PD_TAG(REQUIRE_ACK, VARINT)) *out_require_ack = field.value;
  }
  PD_TRY(pd_reader_check(&message, "RecvTensorResponse"));
  *out_tensor = NULL;
  return is_dead ? NULL : pd_tensor_decode(tensor, out_tensor);
}
