#include <grpc/slice_buffer.h>
#include <stdlib.h>
#include <time.h>

#include "common/base/alloc.h"
#include "common/base/heap.h"
#include "common/base/log_limit.h"
#include "common/base/system.h"
#include "common/rpc/burst.h"
#include "common/rpc/internal.h"
#include "common/rpc/library.h"

static _Thread_local pd_rpc_thread *this_thread;

// A thread that holds writes only looks for an event. One that waits holds none meanwhile, because gRPC also
// writes from inside the wait, and then sleeps on a condition variable while another thread polls.
static grpc_event next_event(grpc_completion_queue *queue) {
  if (pd_burst_holds_writes())
    return grpc_completion_queue_next(queue, gpr_inf_past(GPR_CLOCK_MONOTONIC), NULL);
  pd_burst_allow_holding(false);
  grpc_event event = grpc_completion_queue_next(queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
  pd_burst_allow_holding(true);
  return event;
}

static void *poll_queue(void *argument) {
  this_thread = argument;
  for (;;) {
    grpc_event done = next_event(this_thread->queue);
    if (done.type != GRPC_OP_COMPLETE) pd_burst_end();
    if (done.type == GRPC_QUEUE_SHUTDOWN) return NULL;
    pd_rpc_event *event = done.tag;
    if (done.type == GRPC_OP_COMPLETE) event->handle(event, done.success);
    pd_burst_end_if_old();
  }
}

void pd_rpc_log_for_library(bool is_error, const char *message, size_t size) {
  static pd_log_limit errors;  // each failed TLS handshake is one
  if (is_error) {
    pd_log_limited(&errors, PD_LOG_WARNING, "gRPC: %.*s", (int)size, message);
  } else {
    pd_log(PD_LOG_INFO, "gRPC: %.*s", (int)size, message);
  }
}

static void start_library(void) {
  pd_rpc_configure_library();
  grpc_init();
}

pd_status *pd_rpc_new(int threads, pd_rpc **out_rpc) {
  pd_rpc *rpc = pd_calloc(1, sizeof *rpc + (size_t)threads * sizeof(pd_rpc_thread));
  if (!rpc) return pd_out_of_memory();
  start_library();
  while (rpc->thread_count < threads) {
    pd_rpc_thread *thread = &rpc->threads[rpc->thread_count++];
    *thread = (pd_rpc_thread){.rpc = rpc, .queue = grpc_completion_queue_create_for_next(NULL)};
    pd_status *status = pd_thread_start(&thread->thread, "pd-grpc", poll_queue, thread);
    if (status) {
      pd_rpc_free(rpc);
      return status;
    }
    thread->started = true;
  }
  *out_rpc = rpc;
  return NULL;
}

// gRPC counts its users, and this is one more.
void pd_rpc_keep_library(void) {
  start_library();
}

bool pd_rpc_release_library(int64_t patience) {
  grpc_shutdown();
  // A closed channel counts as a user until one of gRPC's threads has freed it.
  for (int64_t start = pd_now(); grpc_is_initialized();) {
    if (pd_now() - start > patience) return false;
    nanosleep(&(struct timespec){0, PD_MILLISECOND}, NULL);
  }
  return true;
}

void pd_rpc_use_tls(pd_rpc *rpc, const pd_tls *tls) {
  rpc->client_tls = tls;
}

void pd_rpc_free(pd_rpc *rpc) {
  if (!rpc) return;
  pd_rpc_tally_wait(&rpc->client_calls, -1);
  for (int i = 0; i < rpc->thread_count; i++) grpc_completion_queue_shutdown(rpc->threads[i].queue);
  for (int i = 0; i < rpc->thread_count; i++) {
    if (rpc->threads[i].started) pthread_join(rpc->threads[i].thread, NULL);
    grpc_completion_queue_destroy(rpc->threads[i].queue);
  }
  grpc_shutdown();
  pd_free(rpc);
}

// Polling keeps the cost to calls at one atomic addition, and only shutting down waits.
bool pd_rpc_tally_wait(pd_rpc_tally *tally, int64_t patience) {
  for (int64_t start = pd_now(); atomic_load(&tally->count) > 0;) {
    if (patience >= 0 && pd_now() - start > patience) return false;
    nanosleep(&(struct timespec){0, PD_MILLISECOND}, NULL);
  }
  return true;
}

grpc_completion_queue *pd_rpc_pick_queue(pd_rpc *rpc) {
  if (this_thread && this_thread->rpc == rpc) return this_thread->queue;
  return rpc->threads[atomic_fetch_add(&rpc->next_thread, 1) % (unsigned)rpc->thread_count].queue;
}

// How much of a message gRPC takes in before it is asked to read it. A thousand calls that are held back can
// fill a quarter of the memory budget.
static int unread_window(void) {
  return (int)PD_MIN(PD_MAX(pd_memory_budget() / 4096, 64 * PD_KIB), 8 * PD_MIB);
}

grpc_channel_args pd_rpc_args(const pd_rpc_setting *particular, size_t count,
                              grpc_arg storage[PD_RPC_MAX_ARGS]) {
  const pd_rpc_setting common[] = {
      {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1},
      {GRPC_ARG_MAX_SEND_MESSAGE_LENGTH, -1},
      {GRPC_ARG_ENABLE_CHANNELZ, 0},
      // Every call passes through every filter, so have only these. A TensorFlow peer may compress.
      {GRPC_ARG_MINIMAL_STACK, 1},
      {GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 1},
#ifdef GRPC_ARG_ENABLE_DEADLINE_CHECKS  // Later releases always check.
      {GRPC_ARG_ENABLE_DEADLINE_CHECKS, 1},
#endif
      // A fixed window and large frames move tensors for less CPU than probing the link does.
      {GRPC_ARG_HTTP2_BDP_PROBE, 0},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, unread_window()},
      // Each connection keeps a read buffer, which grows to this. See heap.h for releases that ignore it.
      {GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, PD_MIN(2 * unread_window(), 4 << 20)},
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
  };
  size_t total = PD_COUNT_OF(common) + count;
  for (size_t i = 0; i < total; i++) {
    const pd_rpc_setting *setting = i < count ? &particular[i] : &common[i - count];
    storage[i] =
        (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)setting->key, .value.integer = setting->value};
  }
  return (grpc_channel_args){total, storage};
}

void pd_rpc_start_batch(grpc_call *call, const grpc_op *ops, size_t count, pd_rpc_event *event) {
  grpc_call_error error = grpc_call_start_batch(call, ops, count, event, NULL);
  if (error == GRPC_CALL_OK) return;
  pd_log(PD_LOG_ERROR, "gRPC refused a batch, which is a bug in paramd: %s",
         grpc_call_error_to_string(error));
  abort();
}

pd_status *pd_rpc_read_buffer(grpc_byte_buffer *buffer, pd_arena *arena, pd_reader *out_reader) {
  const grpc_slice_buffer *slices = &buffer->data.raw.slice_buffer;
  pd_heap_note_message(slices->length);
  pd_bytes *pieces = pd_arena_alloc(arena, slices->count, sizeof *pieces);
  if (!pieces) return pd_out_of_memory();
  for (size_t i = 0; i < slices->count; i++) pieces[i] = pd_rpc_slice_bytes(&slices->slices[i]);
  *out_reader = pd_reader_of_pieces(pieces, slices->count);
  return NULL;
}

static void add_own_bytes(grpc_slice_buffer *slices, const pd_writer *message, size_t begin, size_t end) {
  if (end > begin)
    grpc_slice_buffer_add(slices, grpc_slice_from_copied_buffer(message->bytes + begin, end - begin));
}

pd_status *pd_rpc_make_buffer(pd_writer *message, grpc_byte_buffer **out_buffer) {
  pd_status *status = pd_writer_check(message);
  if (!status && pd_writer_size(message) > PD_RPC_MAX_MESSAGE) {
    status = pd_error(PD_RESOURCE_EXHAUSTED,
                      "the message would be %zu bytes, and protobuf stops at %zu; partition the variable",
                      pd_writer_size(message), PD_RPC_MAX_MESSAGE);
  }
  if (!status) {
    *out_buffer = grpc_raw_byte_buffer_create(NULL, 0);
    grpc_slice_buffer *slices = &(*out_buffer)->data.raw.slice_buffer;
    size_t copied = 0;
    for (size_t i = 0; i < message->loan_count; i++) {
      const pd_loan *loan = &message->loans[i];
      add_own_bytes(slices, message, copied, loan->offset);
      grpc_slice_buffer_add(slices, grpc_slice_new_with_user_data((void *)loan->bytes.data, loan->bytes.size,
                                                                  loan->release, loan->owner));
      copied = loan->offset;
    }
    add_own_bytes(slices, message, copied, message->size);
    message->loan_count = 0;
  }
  pd_writer_clear(message);
  return status;
}
