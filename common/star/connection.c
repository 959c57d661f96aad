#include "common/star/connection.h"

#include <errno.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/star/outbox.h"

// How much one connection reads, or writes, before the loop's other connections get their turn.
#define TURN_BYTES (2 * PD_MIB)
#define SMALL_SEND (64 * PD_KIB)
// One call's fetches can be of any size, so reading stops only when several calls are waiting too.
#define BACKLOG_BYTES (64 * PD_MIB)
enum { BACKLOG_CALLS = 8, MAX_WAITING_CALLS = 4096, MAX_PIECES = 512 };

struct pd_star_connection {
  pd_star_options options;

  pthread_mutex_t mutex;  // guards the rest, apart from the parser, and is held while writing
  int socket;             // -1 once closed, which only the loop does
  struct event *readable, *writable;
  pd_star_outbox outbox;
  bool corked;       // the loop is handling a read, and will write afterwards
  bool loop_writes;  // `writable` is pending or active
  bool paused;       // `readable` is not
  bool broken;

  pd_star_parser parser;
};

// ---- Writing ----

// The loop then reads the end of the stream, and closes.
static void break_locked(pd_star_connection *connection) {
  if (connection->socket < 0 || connection->broken) return;
  connection->broken = true;
  pd_star_outbox_clear(&connection->outbox);
  shutdown(connection->socket, SHUT_RDWR);
  event_active(connection->readable, EV_READ, 0);
}

static void flush_locked(pd_star_connection *connection) {
  pd_star_outbox *outbox = &connection->outbox;
  for (size_t total = 0; outbox->bytes && total < TURN_BYTES;) {
    struct iovec pieces[MAX_PIECES];
    struct msghdr message = {.msg_iov = pieces,
                             .msg_iovlen = (size_t)pd_star_outbox_peek(outbox, pieces, MAX_PIECES)};
    ssize_t written = sendmsg(connection->socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (written < 0 && errno != EAGAIN && errno != EINTR) break_locked(connection);
    if (written < 0) break;
    pd_star_outbox_advance(outbox, (size_t)written);
    total += (size_t)written;
  }
  connection->loop_writes = outbox->bytes > 0;
  if (connection->loop_writes) event_add(connection->writable, NULL);
}

// On the loop.
static void push_back_locked(pd_star_connection *connection) {
  size_t calls = connection->outbox.queue.count;
  bool pause =
      connection->options.pushes_back &&
      (calls > MAX_WAITING_CALLS || (calls > BACKLOG_CALLS && connection->outbox.bytes > BACKLOG_BYTES));
  if (pause == connection->paused) return;
  connection->paused = pause;
  if (pause) {
    event_del(connection->readable);
  } else {
    event_add(connection->readable, NULL);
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
  if (connection->socket < 0 || connection->broken ||
      !pd_star_outbox_add(&connection->outbox, call, frames)) {
    break_locked(connection);
  } else if (!connection->corked && !connection->loop_writes) {
    connection->loop_writes = more_follows && connection->outbox.bytes < SMALL_SEND;
    if (connection->loop_writes) {
      event_active(connection->writable, EV_WRITE, 0);
    } else {
      flush_locked(connection);
    }
  }
  pthread_mutex_unlock(&connection->mutex);
  pd_writer_clear(frames);
}

void pd_star_withdraw(pd_star_connection *connection, uint32_t call) {
  pthread_mutex_lock(&connection->mutex);
  if (!pd_star_outbox_withdraw(&connection->outbox, call)) break_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
}

bool pd_star_has_output(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  bool has_output = connection->outbox.bytes > 0;
  pthread_mutex_unlock(&connection->mutex);
  return has_output;
}

// ---- Reading ----

static void release_socket(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  if (connection->readable) event_free(connection->readable);
  if (connection->writable) event_free(connection->writable);
  close(connection->socket);
  connection->socket = -1;
  pd_star_outbox_clear(&connection->outbox);
  pthread_mutex_unlock(&connection->mutex);
}

// Returns false when the connection is over, with the reason, if any, at `out_reason`.
static bool read_turn(pd_star_connection *connection, pd_status **out_reason) {
  for (size_t total = 0; total < TURN_BYTES;) {
    struct iovec spaces[2] = {0};
    int count = pd_star_parser_spaces(&connection->parser, spaces);
    ssize_t got = readv(connection->socket, spaces, count);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return true;
    if (got < 0) *out_reason = pd_error(PD_UNAVAILABLE, "%s", strerror(errno));
    if (got <= 0) return false;
    *out_reason = pd_star_parser_advance(&connection->parser, (size_t)got);
    if (*out_reason) return false;
    // A short read has emptied the socket, so another would only cost a call.
    if ((size_t)got < spaces[0].iov_len + spaces[1].iov_len) return true;
    total += (size_t)got;
  }
  return true;
}

static void on_readable(PD_UNUSED evutil_socket_t socket, PD_UNUSED short what, void *context) {
  pd_star_connection *connection = context;
  pthread_mutex_lock(&connection->mutex);
  connection->corked = true;
  pthread_mutex_unlock(&connection->mutex);

  pd_status *reason = NULL;
  bool open = read_turn(connection, &reason);

  pthread_mutex_lock(&connection->mutex);
  connection->corked = false;
  if (!connection->loop_writes) flush_locked(connection);
  push_back_locked(connection);
  pthread_mutex_unlock(&connection->mutex);
  if (open) return;
  release_socket(connection);
  connection->options.on_closed(connection->options.context, reason);
}

void pd_star_drop_payload(pd_star_connection *connection) {
  connection->parser.payload = NULL;
}

// ---- Life ----

static void configure(int socket) {
  // Keep-alive finds a peer that vanished without closing within about two minutes.
  static const struct {
    int level, name, value;
  } settings[] = {{IPPROTO_TCP, TCP_NODELAY, 1},
                  {SOL_SOCKET, SO_KEEPALIVE, 1},
                  {IPPROTO_TCP, TCP_KEEPIDLE, 60},
                  {IPPROTO_TCP, TCP_KEEPINTVL, 10},
                  {IPPROTO_TCP, TCP_KEEPCNT, 6}};
  for (size_t i = 0; i < PD_COUNT_OF(settings); i++)
    setsockopt(socket, settings[i].level, settings[i].name, &settings[i].value, sizeof(int));
  evutil_make_socket_nonblocking(socket);
}

pd_status *pd_star_new(pd_loop *loop, int socket, const pd_star_options *options,
                       pd_star_connection **out_connection) {
  pd_star_connection *connection = pd_malloc(sizeof *connection);
  if (!connection) {
    close(socket);
    return pd_out_of_memory();
  }
  memset(connection, 0, offsetof(pd_star_connection, parser));
  connection->options = *options;
  connection->socket = socket;
  pthread_mutex_init(&connection->mutex, NULL);
  pd_star_parser_init(&connection->parser, options->handler, options->context);
  configure(socket);
  connection->readable = event_new(pd_loop_base(loop), socket, EV_READ | EV_PERSIST, on_readable, connection);
  connection->writable = event_new(pd_loop_base(loop), socket, EV_WRITE, on_writable, connection);
  if (!connection->readable || !connection->writable) {
    release_socket(connection);
    pd_star_free(connection);
    return pd_out_of_memory();
  }
  *out_connection = connection;
  return NULL;
}

void pd_star_start(pd_star_connection *connection) {
  pthread_mutex_lock(&connection->mutex);
  if (connection->socket >= 0 && event_add(connection->readable, NULL) != 0) break_locked(connection);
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
