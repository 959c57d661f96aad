// The least that the `rows` workload can cost: a server that applies Adagrad to 4,096 rows of a 1M x 64 table
// and answers with 4,096 rows. It has one thread, and no graph, locks or limits. floors.py drives it.
//
//   rows-floor tcp    a request is the pushed ids, the pulled ids and the gradients; an answer is the rows
//   rows-floor grpc   a request is a RunGraphRequest with those three feeds; an answer is the rows
//
// It logs its address, and serves until it is killed.
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/heap.h"
#include "common/base/shared_pages.h"
#include "tests/bench/bare_server.h"

enum {
  ROWS = 1000000,
  WIDTH = 64,
  BATCH = 4096,
  AHEAD = 8,  // How many rows ahead to prefetch. Neither other distances nor sorting the ids were faster.
  ROWS_PER_READ = 1024,  // The gradients of one read from TCP stay in the second cache.
  HALF_PAGE_ROWS = 8,
};

typedef float row[WIDTH];

static row *weights, *squares, *answer_rows, *gradient_rows;
// The ids after a batch stay 0, so that prefetching needs no test for the end.
static int64_t pushed[BATCH + AHEAD], pulled[BATCH + AHEAD];

// ---- The work ----

static row *new_rows(size_t count) {
  row *rows = pd_map_pages(pd_align_up(count * sizeof(row), PD_HUGE_PAGE));
  require(rows, "out of memory");
  for (size_t i = 0; i < count; i++) {
    for (int column = 0; column < WIDTH; column++) rows[i][column] = 0.5F;
  }
  return rows;
}

static void prefetch(const float *values) {
  for (size_t at = 0; at < WIDTH; at += PD_CACHE_LINE / sizeof *values) __builtin_prefetch(values + at);
}

// `gradient` need not be aligned.
static void update(int place, const char *restrict gradient) {
  prefetch(weights[pushed[place + AHEAD]]);
  prefetch(squares[pushed[place + AHEAD]]);
  float *restrict weight = weights[pushed[place]], *restrict square = squares[pushed[place]];
  for (size_t column = 0; column < WIDTH; column++) {
    float value;
    memcpy(&value, gradient + column * sizeof value, sizeof value);
    square[column] += value * value;
    weight[column] -= 0.1F * value / sqrtf(square[column]);
  }
}

static void gather(void) {
  for (int place = 0; place < BATCH; place++) {
    prefetch(weights[pulled[place + AHEAD]]);
    memcpy(answer_rows[place], weights[pulled[place]], sizeof(row));
  }
}

static void check_ids(void) {
  bool is_outside = false;
  for (int place = 0; place < BATCH; place++)
    is_outside |= ((uint64_t)pushed[place] >= ROWS) | ((uint64_t)pulled[place] >= ROWS);
  require(!is_outside, "an id is outside the table");
}

// ---- TCP ----

static bool receive(int connection, void *bytes, size_t size) {
  return recv(connection, bytes, size, MSG_WAITALL) == (ssize_t)size;
}

// Returns false when the client has gone.
static bool serve_tcp_call(int connection) {
  if (!receive(connection, pushed, BATCH * sizeof *pushed)) return false;
  if (!receive(connection, pulled, BATCH * sizeof *pulled)) return false;
  check_ids();
  for (int first = 0; first < BATCH; first += ROWS_PER_READ) {
    if (!receive(connection, gradient_rows, ROWS_PER_READ * sizeof(row))) return false;
    for (int i = 0; i < ROWS_PER_READ; i++) update(first + i, (const char *)gradient_rows[i]);
  }
  gather();
  return send(connection, answer_rows, BATCH * sizeof(row), MSG_NOSIGNAL) == BATCH * sizeof(row);
}

static void serve_tcp(void) {
  int listener = listen_for_tcp();
  for (int connection; (connection = accept(listener, NULL, NULL)) >= 0; close(connection)) {
    while (serve_tcp_call(connection)) {
    }
  }
}

// ---- gRPC ----

// Field numbers of RunGraphRequest, NamedTensorProto and TensorProto.
enum { REQUEST_SEND = 3, NAMED_TENSOR = 2, TENSOR_CONTENT = 4 };

// Reads up to the next field with this number, and returns its body.
static pd_reader next_field(pd_reader *message, uint32_t number) {
  pd_field field;
  do {
    require(pd_read_field(message, &field), "a request lacks a field");
  } while (field.tag != PD_TAG(number, BYTES));
  return field.body;
}

static pd_reader next_feed(pd_reader *request, size_t size) {
  pd_reader named = next_field(request, REQUEST_SEND), tensor = next_field(&named, NAMED_TENSOR);
  pd_reader content = next_field(&tensor, TENSOR_CONTENT);
  require(content.left == size, "a feed has the wrong size");
  return content;
}

static void read_ids(pd_reader *request, int64_t *ids) {
  pd_reader content = next_feed(request, BATCH * sizeof *ids);
  pd_read_raw(&content, ids, content.left);
}

// The gradients are used where gRPC has put them. Only a row that lies in two of its buffers is copied.
static void update_from(pd_reader gradients) {
  for (int place = 0; place < BATCH;) {
    int whole_rows = (int)(PD_MIN(gradients.piece.size, gradients.left) / sizeof(row));
    for (int i = 0; i < whole_rows; i++) update(place++, gradients.piece.data + i * sizeof(row));
    pd_read_raw(&gradients, NULL, whole_rows * sizeof(row));
    if (pd_read_raw(&gradients, gradient_rows, sizeof(row))) update(place++, (const char *)gradient_rows);
  }
}

static void keep_answer_rows(PD_UNUSED void *owner) {}

// The client has one call in flight, so the rows of the last answer are no longer in use.
static void serve_grpc_call(PD_UNUSED void *service, pd_rpc_call *call) {
  pd_reader request = pd_rpc_request(call);
  read_ids(&request, pushed);
  read_ids(&request, pulled);
  check_ids();
  update_from(next_feed(&request, BATCH * sizeof(row)));
  gather();
  pd_writer reply = {0};
  pd_write_loan(&reply, (pd_bytes){(const char *)answer_rows, BATCH * sizeof(row)}, keep_answer_rows, NULL);
  pd_rpc_answer(call, NULL, &reply);
}

static void serve_grpc(void) {
  static const pd_rpc_method method = {"/tensorflow.WorkerService/RunGraph", serve_grpc_call};
  // As in the daemon, gRPC's buffers are not returned to the system after each call.
  pd_heap_tune();
  serve_grpc_for_ever(&method);
}

int main(int argc, char **argv) {
  require(argc == 2 && (strcmp(argv[1], "tcp") == 0 || strcmp(argv[1], "grpc") == 0), "say tcp or grpc");
  weights = new_rows(ROWS);
  squares = new_rows(ROWS);
  // Some AMD processors copy several times slower to an address that is a few bytes further into its page, as
  // the kernel would from the start of a page to just after gRPC's header.
  answer_rows = new_rows(BATCH + HALF_PAGE_ROWS) + HALF_PAGE_ROWS;
  gradient_rows = new_rows(ROWS_PER_READ);
  (strcmp(argv[1], "tcp") == 0 ? serve_tcp : serve_grpc)();
  return EXIT_FAILURE;
}
