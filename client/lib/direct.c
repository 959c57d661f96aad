#include "client/lib/direct.h"

#include <errno.h>
#include <poll.h>

#include "client/lib/client.h"
#include "common/base/alloc.h"
#include "common/base/silence.h"
#include "common/base/system.h"

// Nothing can interrupt a dial, and the shared connection is there to fall back on, so it is given little
// time.
#define DIAL_TIMEOUT (200 * PD_MILLISECOND)
#define PAUSE_AFTER_FAILED_DIAL (10 * PD_SECOND)
// How much one run reads before the others, and the caller's deadline, have their turn.
#define BYTES_AT_A_TIME (8 * PD_MIB)
// Further threads share the client's connection, so that they cannot use up the daemon's.
enum { MAX_CONNECTIONS = 8 };
enum { CALL_ID = 1, MAX_PIECES = 64 };

typedef struct direct_run {
  const pd_run_spec *spec;
  pd_cancel *cancel;  // or NULL
  int64_t deadline;   // 0: none
  pd_done_fn *done;
  pd_result *result;
  pd_writer frames;
  size_t written;
  bool is_in_chunk;
  bool is_answered;
  pd_status *answer;
} direct_run;

typedef struct pd_direct_connection {
  pd_link in_pool;
  pd_client *client;
  uint64_t incarnation;
  pd_star_link link;
  direct_run run;
  pd_star_parser parser;
} direct_connection;

// ---- Frames ----

static pd_status *on_frame(void *context, const pd_star_header *header, pd_bytes meta, char **out_payload) {
  direct_run *run = context;
  bool is_expected = header->type == PD_STAR_CHUNK || header->type == PD_STAR_DONE;
  PD_REQUIRE(is_expected && header->call == CALL_ID && !run->is_answered,
             "the daemon sent a frame of type %u that does not belong", header->type);
  if (header->type == PD_STAR_DONE) {
    run->is_answered = true;
    run->answer = pd_star_read_done(meta);
    return NULL;
  }
  pd_chunk chunk;
  PD_TRY(pd_read_chunk(pd_reader_of(meta), NULL, &chunk));
  PD_TRY(pd_result_add_chunk(run->result, &chunk, header->payload_size, out_payload));
  run->is_in_chunk = true;
  return NULL;
}

static void on_frame_end(void *context) {
  direct_run *run = context;
  if (run->is_in_chunk) pd_result_chunk_arrived(run->result);
  run->is_in_chunk = false;
}

// ---- The pool ----

static void close_connection(direct_connection *connection) {
  pd_star_link_close(&connection->link);
  pd_free(connection);
}

void pd_direct_pool_empty_locked(pd_direct_pool *pool) {
  for (; pool->idle.first; pool->count--)
    close_connection(PD_CONTAINER_OF(pd_list_pop(&pool->idle), direct_connection, in_pool));
  pool->next_dial_at = 0;
}

static pd_status *open_link(pd_client *client, const pd_star_port *port, pd_star_link *out_link) {
  PD_TRY(pd_client_begin_work(client));  // Closing the client frees its certificates.
  pd_star_dial_options options = {.incarnation = port->incarnation,
                                  .timeout = DIAL_TIMEOUT,
                                  .tls = client->tls,
                                  .tls_host = client->address.host,
                                  .cancel = &client->closing};
  pd_status *status = pd_star_dial(&port->address, &options, out_link);
  pd_client_end_work(client);
  return status;
}

// The connection has been counted in the pool already.
static direct_connection *dial(pd_client *client) {
  static const pd_star_handler handler = {.on_frame = on_frame, .on_frame_end = on_frame_end};
  pthread_mutex_lock(&client->mutex);
  pd_star_port port = client->star_port;
  pthread_mutex_unlock(&client->mutex);
  direct_connection *connection = pd_malloc(sizeof *connection);
  pd_status *status = connection ? open_link(client, &port, &connection->link) : pd_out_of_memory();
  if (!status) {
    connection->client = client;
    connection->incarnation = port.incarnation;
    pd_star_parser_init(&connection->parser, &handler, &connection->run);
    pd_watch_for_silence(connection->link.socket);
    return connection;
  }
  pd_status_release(status);
  pd_free(connection);
  pthread_mutex_lock(&client->mutex);
  client->direct.count--;
  client->direct.next_dial_at = pd_now() + PAUSE_AFTER_FAILED_DIAL;
  pthread_mutex_unlock(&client->mutex);
  return NULL;
}

static direct_connection *take_connection(pd_client *client) {
  pd_direct_pool *pool = &client->direct;
  pthread_mutex_lock(&client->mutex);
  pd_link *idle = pool->idle.last;
  if (idle) pd_list_remove(&pool->idle, idle);
  bool may_dial = !idle && client->path == PD_PATH_STAR && pool->count < MAX_CONNECTIONS &&
                  pd_now() >= pool->next_dial_at;
  pool->count += may_dial;
  pthread_mutex_unlock(&client->mutex);
  if (idle) return PD_CONTAINER_OF(idle, direct_connection, in_pool);
  return may_dial ? dial(client) : NULL;
}

static void put_back(direct_connection *connection, bool is_sound) {
  pd_client *client = connection->client;
  pthread_mutex_lock(&client->mutex);
  bool is_kept =
      is_sound && client->path == PD_PATH_STAR && connection->incarnation == client->star_port.incarnation;
  if (is_kept) {
    pd_list_append(&client->direct.idle, &connection->in_pool);
  } else {
    client->direct.count--;
  }
  pthread_mutex_unlock(&client->mutex);
  if (!is_kept) close_connection(connection);
}

// ---- Writing and reading ----

static bool has_output(const direct_connection *connection) {
  const direct_run *run = &connection->run;
  return run->written < pd_writer_size(&run->frames) || pd_star_link_has_output(&connection->link);
}

// Lists what is left to write: the writer's own bytes, with its loans between them.
static int unwritten_pieces(const direct_run *run, struct iovec out_pieces[MAX_PIECES]) {
  const pd_writer *frames = &run->frames;
  size_t to_skip = run->written, own_start = 0;
  int count = 0;
  for (size_t i = 0; i <= frames->loan_count; i++) {
    bool has_loan = i < frames->loan_count;
    size_t own_end = has_loan ? frames->loans[i].offset : frames->size;
    pd_bytes pair[2] = {{frames->bytes + own_start, own_end - own_start},
                        has_loan ? frames->loans[i].bytes : (pd_bytes){0}};
    own_start = own_end;
    for (const pd_bytes *piece = pair; piece < pair + 2; piece++) {
      size_t skipped = PD_MIN(to_skip, piece->size);
      to_skip -= skipped;
      if (skipped == piece->size) continue;
      out_pieces[count++] = (struct iovec){(char *)piece->data + skipped, piece->size - skipped};
      if (count == MAX_PIECES) return count;
    }
  }
  return count;
}

// For a read or a write that has given `outcome`, which is 0 or -1. NULL if it may just be tried again.
static pd_status *explain(const direct_connection *connection, ssize_t outcome) {
  if (outcome < 0 && (errno == EAGAIN || errno == EINTR)) return NULL;
  pd_status *reason = outcome < 0 ? pd_star_link_error(&connection->link) : NULL;
  pd_status *status = pd_star_path_lost(connection->client, reason);
  pd_status_release(reason);
  return status;
}

static pd_status *write_some(direct_connection *connection) {
  struct iovec pieces[MAX_PIECES];
  ssize_t written = pd_star_link_write(&connection->link, pieces, unwritten_pieces(&connection->run, pieces));
  if (written < 0) return explain(connection, written);
  connection->run.written += (size_t)written;
  return NULL;
}

static pd_status *read_some(direct_connection *connection) {
  // TLS may hold bytes of which the socket knows nothing, so it is read until it has no more.
  for (size_t total = 0; !connection->run.is_answered && (total < BYTES_AT_A_TIME || connection->link.tls);) {
    struct iovec spaces[2] = {0};
    int count = pd_star_parser_spaces(&connection->parser, spaces);
    ssize_t got = pd_star_link_read(&connection->link, spaces, count);
    if (got <= 0) {
      PD_TRY(explain(connection, got));
      break;
    }
    PD_TRY(pd_star_parser_advance(&connection->parser, (size_t)got));
    if ((size_t)got < spaces[0].iov_len + spaces[1].iov_len) break;
    total += (size_t)got;
  }
  pd_star_link_await(&connection->link, connection->parser.payload_left);
  return NULL;
}

// ---- Runs ----

// Consumes `failure`, which is NULL if the daemon has answered.
static void finish(direct_connection *connection, pd_status *failure) {
  direct_run run = connection->run;
  // A daemon may refuse a call before it has all of it, and the stream is then in the middle of a frame.
  put_back(connection, !failure && !has_output(connection) && !connection->parser.buffered);
  pd_writer_clear(&run.frames);
  pd_status *status = run.is_answered ? run.answer : pd_status_retain(failure);
  pd_status_release(failure);
  if (!status) status = pd_result_check(run.result, 0);
  if (status) pd_result_free(run.result);
  run.done(run.spec->context, status, status ? NULL : run.result);
}

bool pd_direct_start(pd_direct_runs *runs, pd_client *client, const char *handle, const pd_run_spec *spec,
                     pd_cancel *cancel, pd_done_fn *done) {
  direct_connection *connection = runs->count < PD_MAX_DIRECT_RUNS ? take_connection(client) : NULL;
  if (!connection) return false;
  direct_run *run = &connection->run;
  *run = (direct_run){.spec = spec, .cancel = cancel, .done = done, .result = pd_result_new(spec)};
  if (spec->timeout_ms) run->deadline = pd_now() + spec->timeout_ms * PD_MILLISECOND;
  pd_star_write_call(&run->frames, CALL_ID, &(pd_run_head){.handle = pd_bytes_of(handle)}, spec);
  pd_status *failure = run->result ? pd_writer_check(&run->frames) : pd_out_of_memory();
  if (!failure) failure = write_some(connection);
  if (failure) {
    finish(connection, failure);
  } else {
    runs->connections[runs->count++] = connection;
  }
  return true;
}

static pd_status *move_on(direct_connection *connection, int events) {
  PD_TRY(pd_status_retain(pd_cancel_reason(&connection->client->closing)));
  if (connection->run.cancel) PD_TRY(pd_status_retain(pd_cancel_reason(connection->run.cancel)));
  if (!events && connection->run.deadline && pd_now() >= connection->run.deadline)
    return pd_timed_out(connection->run.spec->timeout_ms);
  if (events & ~POLLOUT) PD_TRY(read_some(connection));
  return events & POLLOUT && !connection->run.is_answered ? write_some(connection) : NULL;
}

bool pd_direct_serve(pd_direct_runs *runs, int64_t duration) {
  struct pollfd sockets[PD_MAX_DIRECT_RUNS];
  int count = runs->count;
  for (int i = 0; i < count; i++) {
    const direct_connection *connection = runs->connections[i];
    sockets[i] =
        (struct pollfd){connection->link.socket, has_output(connection) ? POLLIN | POLLOUT : POLLIN, 0};
  }
  int milliseconds = (int)((PD_MAX(duration, 0) + PD_MILLISECOND - 1) / PD_MILLISECOND);
  if (poll(sockets, (nfds_t)count, milliseconds) < 0) return false;
  runs->count = 0;
  for (int i = 0; i < count; i++) {
    direct_connection *connection = runs->connections[i];
    pd_status *failure = move_on(connection, sockets[i].revents);
    if (failure || connection->run.is_answered) {
      finish(connection, failure);
    } else {
      runs->connections[runs->count++] = connection;
    }
  }
  return true;
}

void pd_direct_abandon(pd_direct_runs *runs, pd_status *reason) {
  while (runs->count) finish(runs->connections[--runs->count], pd_status_retain(reason));
  pd_status_release(reason);
}
