// The WorkerService messages that carry tensors, read and written by hand. proto/tensorflow/worker.proto has
// their schema.
#pragma once

#include "common/rpc/worker_method.h"
#include "common/tensor/codec.h"

typedef struct pd_named_tensor {
  pd_bytes name;
  pd_reader proto;
} pd_named_tensor;

typedef struct pd_run_graph_request {
  pd_bytes session_handle;  // empty if the caller created no session
  pd_bytes graph_handle;
  int64_t step_id, request_id;
  bool is_partial, is_last_partial_run, store_errors_in_response_body;
  bool record_costs, record_timeline, record_partition_graphs;
  size_t feed_count, fetch_count;
  pd_named_tensor *feeds;
  pd_bytes *fetch_keys;  // copied to the arena
} pd_run_graph_request;

typedef struct pd_recv_tensor_request {
  int64_t step_id, request_id;
  pd_bytes key;  // copied to the arena
} pd_recv_tensor_request;

// What is not copied borrows from `message` or `arena`.
PD_MUST_USE pd_status *pd_read_run_graph_request(pd_reader message, pd_arena *arena,
                                                 pd_run_graph_request *out_request);
PD_MUST_USE pd_status *pd_read_recv_tensor_request(pd_reader message, pd_arena *arena,
                                                   pd_recv_tensor_request *out_request);

// The fields of a RunGraphResponse.
enum { PD_RUN_STEP_STATS = 2, PD_RUN_PARTITION_GRAPH = 4 };
void pd_write_fetched(pd_writer *writer, pd_bytes key, pd_tensor *tensor);
void pd_write_run_error(pd_writer *writer, const pd_status *status);

void pd_write_recv_tensor_request(pd_writer *writer, const pd_recv_tensor_request *request);

// A NULL tensor is a dead one.
void pd_write_recv_tensor_response(pd_writer *writer, pd_tensor *tensor);
PD_MUST_USE pd_status *pd_read_recv_tensor_response(pd_reader message, pd_tensor **out_tensor,
                                                    bool *out_require_ack);
