#include "common/star/connection.h"

#include <errno.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/silence.h"
#include "common/star/outbox.h"

// How much one connection reads, or writes, before the loop serves its other connections.
#define BYTES_AT_A_TIME (2 * PD_MIB)
#define SMALL_SEND (64 * PD_KIB)
// One call's fetches can be of any size, so reading stops only when several calls are waiting too.
enum { BACKLOG_CALLS = 8, MAX_WAITING_CALLS = 4096, MAX_PIECES = 512, HELLO_SECONDS = 10 };

struct pd_star_connection {
  pd_star_options options;

  pthread_mutex_t mutex;  // guards the rest, apart from the parser, and is held while writing
  pd_star_link link;      // its socket is -1 once closed, which only the loop does
  pd_star_link *heir;     // optional: where the link goes instead of being closed
  struct event *readable, *writable, *read_again, *hello_overdue;
  // Brings the loop back to a broken connection. `readable` cannot: libevent ignores the adding of an event
  // that is active, and deleting one cancels its activation.
  struct event *closing;
  pd_star_outbox outbox;
  bool corked;       // the loop is handling a read, and will write afterwards
  bool loop_writes;  // `writable` is pending
  bool paused;       // `readable` is not
  bool broken;
  bool put_off;  // the handler has left a frame in the parser

  pd_star_parser parser;
};

// ---- Writing ----

// The loop then reads the end of the stream, and closes.
static void break_locked(pd_star_connection *connection) {
  if (connection->link.socket < 0 || connection->broken) return;
  connection->broken = true;
  pd_star_outbox_clear(&connection->outbox);
  shutdown(connection->link.socket, SHUT_RDWR);
  event_active(connection->closing, 0, 0);
}

static bool has_output_locked(const pd_star_connection *connection) {
  return connection->outbox.bytes || (!connection->broken && pd_star_link_has_output(&connection->link));
}

static void report_output_locked(const pd_star_connection *connection) {
  const pd_star_options *options = &connection->options;
  if (options->back_pressure)
    options->back_pressure->on_output(options->context, connection->outbox.bytes, connection->loop_writes);
}

static void flush_locked(pd_star_connection *connection) {
  pd_star_outbox *outbox = &connection->outbox;
  for (size_t total = 0; has_output_locked(connection) && total < BYTES_AT_A_TIME;) {
    struct iovec pieces[MAX_PIECES];
    ssize_t written =
        pd_star_link_write(&connection->link, pieces, pd_star_outbox_peek(outbox, pieces, MAX_PIECES));
    if (written < 0 && errno != EAGAIN && errno != EINTR) break_locked(connection);
    if (written < 0) break;
    pd_star_outbox_advance(outbox, (size_t)written);
    total += (size_t)written;
  }
  connection->loop_writes = has_output_locked(connection);
  if (connection->loop_writes) event_add(connection->writable, NULL);
  report_output_locked(connection);
}

static void flush_unless_loop_will_locked(pd_star_connection *connection) {
  if (!connection->corked && !connection->loop_writes) flush_locked(connection);
}

static bool is_backed_up_locked(const pd_star_connection *connection) {
  size_t calls = connection->outbox.by_call.count;
  const pd_star_back_pressure *back_pressure = connection->options.back_pressure;
  if (!back_pressure || calls <= BACKLOG_CALLS) return false;
  return calls > MAX_WAITING_CALLS || connection->outbox.bytes > back_pressure->most_unsent_bytes();
}

// On the loop.
static void push_back_locked(pd_star_connection *connection) {
  bool pause = connection->broken || connection->put_off || is_backed_up_locked(connection);
  if (pause == connection->paused) return;
  connection->paused = pause;
  if (pause) {
    event_del(connection->readable);
    event_del(connection->read_again);
  } else {
    event_add(connection->readable, NULL);
    if (connection->link.tls) event_add(connection->read_again, &(struct timeval){0, 0});
  }
}

static void on_writable(PD_UNUSED evutil_socket_t socket, PD_UNUSED short what, void *context) {
  pd_star_connection *connection = context;
  pthread_mutex_lock(&connection->mutex);
  flush_locked(connection);
  push_back_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
}

void pd_star_send(pd_star_connection *connection, uint32_t call, pd_writer *frames, bool more_follows) {
  pthread_mutex_lock(&connection->mutex);
  if (connection->link.socket < 0 || connection->broken ||
      !pd_star_outbox_add(&connection->outbox, call, frames)) {
    break_locked(connection);
  } else if (!more_follows || connection->outbox.bytes >= SMALL_SEND) {
    flush_unless_loop_will_locked(connection);
  }
  report_output_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
  pd_writer_clear(frames);
}

void pd_star_flush(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  if (connection->link.socket >= 0) flush_unless_loop_will_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
}

void pd_star_withdraw(pd_star_connection *connection, uint32_t call) {
  pthread_mutex_lock(&connection->mutex);
  if (!pd_star_outbox_withdraw(&connection->outbox, call)) break_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
}

bool pd_star_has_output(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  bool has_output = has_output_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
  return has_output;
}

// ---- Reading ----

static void release_socket(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  struct event *events[] = {connection->readable, connection->writable, connection->read_again,
                            connection->hello_overdue, connection->closing};
  for (size_t i = 0; i < PD_COUNT_OF(events); i++) {
    if (events[i]) event_free(events[i]);
  }
  if (connection->heir) {
    *connection->heir = connection->link;
    connection->link = (pd_star_link){.socket = -1};
  }
  pd_star_link_close(&connection->link);
  pd_star_outbox_clear(&connection->outbox);
  connection->loop_writes = false;
  report_output_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
}

// Other threads write, and a TLS session is not for two at once. The error is at `out_reason`.
static ssize_t read_link(pd_star_connection *connection, const struct iovec *spaces, int count,
                         pd_status **out_reason) {
  const pd_star_link *link = &connection->link;
  if (link->tls) pthread_mutex_lock(&connection->mutex);
  ssize_t got = pd_star_link_read(link, spaces, count);
  if (got < 0 && errno != EAGAIN && errno != EINTR) *out_reason = pd_star_link_error(link);
  if (link->tls) pthread_mutex_unlock(&connection->mutex);
  return got;
}

// Returns false when the connection is over, with the reason, if any, at `out_reason`. That can also be
// pd_would_block().
static bool read_some(pd_star_connection *connection, pd_status **out_reason) {
  if (connection->put_off && (*out_reason = pd_star_parser_advance(&connection->parser, 0))) return false;
  for (size_t total = 0; total < BYTES_AT_A_TIME;) {
    struct iovec spaces[2] = {0};
    int count = pd_star_parser_spaces(&connection->parser, spaces);
    ssize_t got = read_link(connection, spaces, count, out_reason);
    if (got <= 0) return got < 0 && !*out_reason;
    *out_reason = pd_star_parser_advance(&connection->parser, (size_t)got);
    if (*out_reason) return false;
    // A short read has emptied the socket, so another would only cost a call.
    if ((size_t)got < spaces[0].iov_len + spaces[1].iov_len) return true;
    total += (size_t)got;
  }
  // TLS may have bytes of which the socket knows nothing. A timer lets the other sockets go first.
  if (connection->link.tls) event_add(connection->read_again, &(struct timeval){0, 0});
  return true;
}

static void finish(pd_star_connection *connection, pd_status *reason) {
  release_socket(connection);
  connection->options.on_closed(connection->options.context, reason);
}

static void read_and_write(pd_star_connection *connection, bool resumed) {
  pthread_mutex_lock(&connection->mutex);
  connection->corked = true;
  bool open = !connection->broken;
  pthread_mutex_unlock(&connection->mutex);

  pd_status *reason = NULL;
  if (!connection->put_off || (resumed && open)) {
    open = read_some(connection, &reason);
    connection->put_off = reason && reason == pd_would_block();
    open |= connection->put_off;
    pd_star_link_await(&connection->link, connection->parser.payload_left);
  }

  pthread_mutex_lock(&connection->mutex);
  connection->corked = false;
  flush_unless_loop_will_locked(connection);
  push_back_locked(connection);
  if (open && connection->broken) event_active(connection->closing, 0, 0);
  pthread_mutex_unlock(&connection->mutex);
  if (!open) finish(connection, reason);
}

static void on_readable(PD_UNUSED evutil_socket_t socket, PD_UNUSED short what, void *context) {
  read_and_write(context, false);
}

void pd_star_resume(pd_star_connection *connection) {
  read_and_write(connection, true);
}

static void on_hello_overdue(PD_UNUSED evutil_socket_t socket, PD_UNUSED short what, void *context) {
  pd_star_connection *connection = context;
  if (connection->parser.awaits_hello)
    finish(connection, pd_invalid("it has not said hello in %d seconds", HELLO_SECONDS));
}

void pd_star_keep_link(pd_star_connection *connection, pd_star_link *out_link) {
  pthread_mutex_lock(&connection->mutex);
  connection->heir = out_link;
  pthread_mutex_unlock(&connection->mutex);
}

void pd_star_drop_payload(pd_star_connection *connection) {
  connection->parser.payload = NULL;
}

// ---- Life ----

static void configure(int socket) {
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  pd_watch_for_silence(socket);
  evutil_make_socket_nonblocking(socket);
}

pd_status *pd_star_new(pd_loop *loop, pd_star_link link, const pd_star_options *options,
                       pd_star_connection **out_connection) {
  pd_star_connection *connection = pd_malloc(sizeof *connection);
  if (!connection) {
    pd_star_link_close(&link);
    return pd_out_of_memory();
  }
  memset(connection, 0, offsetof(pd_star_connection, parser));
  connection->options = *options;
  connection->link = link;
  pthread_mutex_init(&connection->mutex, NULL);
  pd_star_parser_init(&connection->parser, options->handler, options->context);
  configure(link.socket);
  struct event_base *base = pd_loop_base(loop);
  connection->readable = event_new(base, link.socket, EV_READ | EV_PERSIST, on_readable, connection);
  connection->writable = event_new(base, link.socket, EV_WRITE, on_writable, connection);
  connection->read_again = evtimer_new(base, on_readable, connection);
  connection->hello_overdue = evtimer_new(base, on_hello_overdue, connection);
  connection->closing = event_new(base, -1, 0, on_readable, connection);
  if (!connection->readable || !connection->writable || !connection->read_again ||
      !connection->hello_overdue || !connection->closing) {
    release_socket(connection);
    pd_star_free(connection);
    return pd_out_of_memory();
  }
  *out_connection = connection;
  return NULL;
}

void pd_star_start(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  if (connection->link.socket >= 0 && event_add(connection->readable, NULL) != 0) break_locked(connection);
  if (connection->link.socket >= 0 && connection->options.handler->on_hello)
    event_add(connection->hello_overdue, &(struct timeval){HELLO_SECONDS, 0});
  pthread_mutex_unlock(&connection->mutex);
}

void pd_star_close(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  break_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
}

void pd_star_free(pd_star_connection *connection) {
  pthread_mutex_destroy(&connection->mutex);
  pd_free(connection);
}
