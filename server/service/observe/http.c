#include "server/service/observe/http.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/star/socket.h"
#include "server/base/nested_fields.h"

// Probes, a scraper and a few browsers need far fewer. A newcomer beyond the limit closes the connection that
// has been quiet for longest, so idle ones cannot lock a probe out.
enum { MAX_CONNECTIONS = 64, MAX_REQUEST_BYTES = 8192, IDLE_SECONDS = 30 };
enum { HTTP_FORBIDDEN = 403 };

// The page runs only its own script, and loads nothing from anywhere else.
#define CONTENT_POLICY                                                                                    \
  "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri " \
  "'none'"

struct pd_http_server {
  pd_http_options options;
  int socket;  // until `listener` has it
  struct evhttp *http;
  struct evconnlistener *listener;
  struct event *sweeper;
  // evhttp does not report a connection until its first request, so the server tracks each by a reference to
  // its bufferevent. The least recently used comes first.
  struct bufferevent *connections[MAX_CONNECTIONS];
  size_t connection_count;
  pd_status *status;  // of the start
};

// ---- Connections ----

static struct bufferevent *take_connection(pd_http_server *server, size_t index) {
  struct bufferevent *taken = server->connections[index];
  server->connection_count--;
  size_t later_count = server->connection_count - index;
  memmove(&server->connections[index], &server->connections[index + 1], later_count * sizeof taken);
  return taken;
}

// evhttp frees the bufferevent of a closed connection. Our reference keeps it alive, but its callbacks are
// gone.
static void forget_closed(pd_http_server *server) {
  for (size_t i = server->connection_count; i-- > 0;) {
    bufferevent_event_cb on_event;
    bufferevent_getcb(server->connections[i], NULL, NULL, &on_event, NULL);
    if (!on_event) bufferevent_decref(take_connection(server, i));
  }
}

static struct bufferevent *on_connection(struct event_base *base, void *context) {
  pd_http_server *server = context;
  forget_closed(server);
  if (server->connection_count == MAX_CONNECTIONS) {
    struct bufferevent *quietest = take_connection(server, 0);
    shutdown(bufferevent_getfd(quietest), SHUT_RDWR);
    bufferevent_decref(quietest);
    // Accept no more for a millisecond, so that the loop can close that one first.
    evconnlistener_disable(server->listener);
    event_add(server->sweeper, &(struct timeval){0, 1000});
  }
  // The bufferevent closes the socket, after it has stopped watching it. evhttp would close it while our
  // reference keeps its events in the loop, and by their removal the number might be another thread's.
  struct bufferevent *added = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
  if (!added) return NULL;
  // evhttp goes on reading while it writes an answer, so its input needs a bound.
  bufferevent_setwatermark(added, EV_READ, 0, 2 * MAX_REQUEST_BYTES);
  bufferevent_incref(added);
  server->connections[server->connection_count++] = added;
  return added;
}

static void note_use(pd_http_server *server, struct bufferevent *connection) {
  for (size_t i = 0; i < server->connection_count; i++) {
    if (server->connections[i] != connection) continue;
    take_connection(server, i);
    server->connections[server->connection_count++] = connection;
    return;
  }
}

// When descriptors have run out the listener would spin, so it is stopped. The sweeper starts it again.
static void on_accept_error(struct evconnlistener *listener, PD_UNUSED void *unused) {
  evconnlistener_disable(listener);
}

static void sweep(PD_UNUSED evutil_socket_t unused, PD_UNUSED short what, void *context) {
  pd_http_server *server = context;
  forget_closed(server);
  evconnlistener_enable(server->listener);
  event_add(server->sweeper, &(struct timeval){1, 0});
}

// ---- Requests ----

static pd_status *check_and_write_page(const pd_http_server *server, struct evhttp_request *request,
                                       pd_writer *body, const char **out_type) {
  char *host;
  ev_uint16_t port;
  evhttp_connection_get_peer(evhttp_request_get_connection(request), &host, &port);
  PD_TRY(pd_allow_check(server->options.allow, host, "HTTP"));
  if (!(evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD)))
    return pd_error(PD_UNIMPLEMENTED, "this port is read-only: it takes GET and HEAD");
  const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request);
  const char *path = evhttp_uri_get_path(uri), *query = evhttp_uri_get_query(uri);
  return pd_write_page(&server->options, path ? path : "", pd_bytes_of(query ? query : ""), body, out_type);
}

static int http_code_of(const pd_status *status) {
  switch (pd_status_code(status)) {
    case PD_OK: return HTTP_OK;
    case PD_INVALID_ARGUMENT: return HTTP_BADREQUEST;
    case PD_PERMISSION_DENIED: return HTTP_FORBIDDEN;
    case PD_NOT_FOUND: return HTTP_NOTFOUND;
    case PD_UNIMPLEMENTED: return HTTP_BADMETHOD;
    default: return HTTP_SERVUNAVAIL;
  }
}

static void on_request(struct evhttp_request *request, void *context) {
  pd_http_server *server = context;
  pd_writer body = {0};
  const char *type = PD_PLAIN_TEXT;
  pd_status *status = check_and_write_page(server, request, &body, &type);
  if (status) {
    pd_writer_clear(&body);
    pd_write_text(&body, pd_status_message(status));
    pd_write_text(&body, "\n");
  }
  int code = http_code_of(status);
  struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
  evhttp_add_header(headers, "Content-Type", status ? PD_PLAIN_TEXT : type);
  evhttp_add_header(headers, "Cache-Control", "no-store");
  evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
  evhttp_add_header(headers, "Content-Security-Policy", CONTENT_POLICY);
  if (code == HTTP_BADMETHOD) evhttp_add_header(headers, "Allow", "GET, HEAD");
  if (code == HTTP_BADMETHOD || code == HTTP_FORBIDDEN) {
    evhttp_add_header(headers, "Connection", "close");
  } else {
    note_use(server, evhttp_connection_get_bufferevent(evhttp_request_get_connection(request)));
  }
  // evhttp would send a body also after HEAD.
  bool has_body = body.size && evhttp_request_get_command(request) != EVHTTP_REQ_HEAD;
  if (has_body && evbuffer_add(evhttp_request_get_output_buffer(request), body.bytes, body.size) != 0)
    code = HTTP_SERVUNAVAIL;
  evhttp_send_reply(request, code, NULL, NULL);
  pd_writer_clear(&body);
  pd_status_release(status);
}

// ---- The server ----

static pd_status *set_up(pd_http_server *server) {
  struct event_base *base = pd_loop_base(server->options.observatory->loop);
  server->http = evhttp_new(base);
  server->sweeper = evtimer_new(base, sweep, server);
  if (!server->http || !server->sweeper) return pd_out_of_memory();
  evhttp_set_max_headers_size(server->http, MAX_REQUEST_BYTES);
  evhttp_set_max_body_size(server->http, MAX_REQUEST_BYTES);
  evhttp_set_timeout(server->http, IDLE_SECONDS);
  evhttp_set_bevcb(server->http, on_connection, server);
  evhttp_set_gencb(server->http, on_request, server);
  struct evhttp_bound_socket *bound = evhttp_accept_socket_with_handle(server->http, server->socket);
  if (!bound) return pd_out_of_memory();
  server->socket = -1;
  server->listener = evhttp_bound_socket_get_listener(bound);
  evconnlistener_set_error_cb(server->listener, on_accept_error);
  sweep(-1, 0, server);
  return NULL;
}

static void start_on_loop(void *context) {
  pd_http_server *server = context;
  server->status = set_up(server);
}

pd_status *pd_http_server_new(const pd_http_options *options, pd_address *address,
                              pd_http_server **out_server) {
  pd_http_server *server = *out_server = pd_malloc(sizeof *server);
  if (!server) return pd_out_of_memory();
  *server = (pd_http_server){.options = *options, .socket = -1};
  PD_TRY(pd_socket_listen(address, &server->socket));
  pd_loop_call(options->observatory->loop, start_on_loop, server);
  return server->status;
}

static void stop_on_loop(void *context) {
  pd_http_server *server = context;
  if (server->sweeper) event_free(server->sweeper);
  if (server->http) evhttp_free(server->http);
  while (server->connection_count) bufferevent_decref(take_connection(server, 0));
}

void pd_http_server_free(pd_http_server *server) {
  if (!server) return;
  pd_loop_call(server->options.observatory->loop, stop_on_loop, server);
  if (server->socket >= 0) close(server->socket);
  pd_free(server);
}
