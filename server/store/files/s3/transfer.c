#include "server/store/files/s3/transfer.h"

#include <strings.h>

#include "common/access/tls.h"
#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "server/store/files/s3/answer.h"
#include "server/store/files/s3/sign.h"

// A page of a listing with the longest keys, all of them encoded, has about 3 MiB.
#define MAX_DOCUMENT_SIZE (8 * PD_MIB)
// A larger body is sent only once S3 has accepted the headers, so that a refusal is not lost in a reset.
#define MAX_UNANNOUNCED_SIZE PD_MIB
#define SOCKET_BUFFER_SIZE (256 * PD_KIB)

// ---- What libcurl calls ----

static size_t give_body(char *out_bytes, size_t unit, size_t count, void *context) {
  pd_s3_transfer *transfer = context;
  pd_bytes body = transfer->request->body;
  size_t size = PD_MIN(unit * count, body.size - transfer->size_sent);
  if (size) memcpy(out_bytes, body.data + transfer->size_sent, size);
  transfer->size_sent += size;
  transfer->last_progress_time = pd_now();
  return size;
}

// libcurl starts again by itself if a connection that it kept turns out to be closed.
static int rewind_body(void *context, curl_off_t offset, int origin) {
  pd_s3_transfer *transfer = context;
  if (origin != SEEK_SET || (uint64_t)offset > transfer->request->body.size) return CURL_SEEKFUNC_FAIL;
  transfer->size_sent = (size_t)offset;
  return CURL_SEEKFUNC_OK;
}

static void keep_if_named(pd_bytes name, pd_bytes value, const char *wanted, char *out_value) {
  if (name.size != strlen(wanted) || strncasecmp(name.data, wanted, name.size) != 0) return;
  size_t size = value.size < PD_S3_HEADER_CAPACITY ? value.size : 0;
  pd_copy(out_value, value.data, size);
  out_value[size] = '\0';
}

// The final answer may follow those of a proxy, and a "100 Continue". Each begins with its status line.
static size_t take_header(char *bytes, size_t unit, size_t count, void *context) {
  pd_s3_transfer *transfer = context;
  pd_s3_answer *answer = &transfer->request->answer;
  pd_bytes line = pd_text_trim((pd_bytes){bytes, unit * count});
  if (pd_text_skip(&line, "HTTP/")) {
    uint64_t http_status;
    pd_text_take(&line, ' ');
    bool is_number = pd_text_to_number(pd_text_take(&line, ' '), 999, &http_status);
    *answer = (pd_s3_answer){.http_status = is_number ? (int)http_status : 0};
  } else {
    pd_bytes name = pd_text_take(&line, ':'), value = pd_text_trim(line);
    keep_if_named(name, value, "etag", answer->etag);
    keep_if_named(name, value, "content-range", answer->content_range);
    keep_if_named(name, value, PD_S3_MARK_HEADER, answer->mark);
    keep_if_named(name, value, "x-amz-bucket-region", answer->bucket_region);
  }
  transfer->last_progress_time = pd_now();
  return unit * count;
}

// Returning less than was given ends the transfer.
static size_t take_body(char *bytes, size_t unit, size_t count, void *context) {
  pd_s3_transfer *transfer = context;
  pd_s3_request *request = transfer->request;
  size_t size = unit * count;
  bool is_object = request->destination && request->answer.http_status / 100 == 2;
  size_t room =
      is_object ? request->destination_size - request->answer.size : MAX_DOCUMENT_SIZE - transfer->body.size;
  transfer->is_too_long = size > room;
  if (transfer->is_too_long) return 0;
  if (is_object) {
    pd_copy(request->destination + request->answer.size, bytes, size);
    request->answer.size += size;
  } else {
    pd_write_raw(&transfer->body, (pd_bytes){bytes, size});
  }
  transfer->last_progress_time = pd_now();
  return transfer->body.failed ? 0 : size;
}

// ---- Setting up ----

#define SET_OPTION(transfer, name, value)                                              \
  do {                                                                                 \
    CURLcode refusal = pd_curl.easy_setopt((transfer)->handle, CURLOPT_##name, value); \
    if (refusal != CURLE_OK) return option_error(#name, refusal);                      \
  } while (0)

static pd_status *option_error(const char *name, CURLcode refusal) {
  return pd_error(PD_INTERNAL, "libcurl refuses the option %s: %s", name, pd_curl.easy_strerror(refusal));
}

// libcurl leaves out a header of its own that is given an empty value.
static pd_status *add_header(pd_s3_transfer *transfer, pd_s3_field header) {
  const char *line = pd_arena_format(&transfer->arena, "%s: %s", header.name, header.value);
  struct curl_slist *longer = line ? pd_curl.slist_append(transfer->headers, line) : NULL;
  if (!longer) return pd_out_of_memory();
  transfer->headers = longer;
  return NULL;
}

static pd_status *set_request(pd_s3_transfer *transfer, const pd_s3_config *config) {
  const pd_s3_request *request = transfer->request;
  pd_s3_signed message;
  PD_TRY(pd_s3_sign(config, &transfer->credentials, request, time(NULL), &transfer->arena, &message));
  for (size_t i = 0; i < message.header_count; i++) PD_TRY(add_header(transfer, message.headers[i]));
  if (request->body.size <= MAX_UNANNOUNCED_SIZE) PD_TRY(add_header(transfer, (pd_s3_field){"expect", ""}));
  SET_OPTION(transfer, URL, message.url);
  SET_OPTION(transfer, PATH_AS_IS, 1L);
  SET_OPTION(transfer, CUSTOMREQUEST, request->method);
  SET_OPTION(transfer, HTTPHEADER, transfer->headers);
  SET_OPTION(transfer, USERAGENT, "paramd/" PD_VERSION);
  SET_OPTION(transfer, HEADERFUNCTION, take_header);
  SET_OPTION(transfer, HEADERDATA, transfer);
  SET_OPTION(transfer, WRITEFUNCTION, take_body);
  SET_OPTION(transfer, WRITEDATA, transfer);
  if (request->destination_size > SOCKET_BUFFER_SIZE)
    SET_OPTION(transfer, BUFFERSIZE, (long)SOCKET_BUFFER_SIZE);
  if (strcmp(request->method, "PUT") != 0 && strcmp(request->method, "POST") != 0) return NULL;
  SET_OPTION(transfer, UPLOAD, 1L);
  SET_OPTION(transfer, INFILESIZE_LARGE, (curl_off_t)request->body.size);
  SET_OPTION(transfer, READFUNCTION, give_body);
  SET_OPTION(transfer, READDATA, transfer);
  SET_OPTION(transfer, SEEKFUNCTION, rewind_body);
  SET_OPTION(transfer, SEEKDATA, transfer);
  if (request->body.size > SOCKET_BUFFER_SIZE)
    SET_OPTION(transfer, UPLOAD_BUFFERSIZE, (long)SOCKET_BUFFER_SIZE);
  return NULL;
}

// Redirects are not followed, so requests go to the endpoint alone.
static pd_status *set_connection(pd_s3_transfer *transfer, const pd_s3_config *config) {
  SET_OPTION(transfer, NOSIGNAL, 1L);
  // HTTP/2 would put all parts on one connection, and it is the connections that bring speed.
  SET_OPTION(transfer, HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
  SET_OPTION(transfer, CONNECTTIMEOUT_MS, (long)(config->connect_timeout / PD_MILLISECOND));
  SET_OPTION(transfer, SSL_VERIFYPEER, config->verifies_server ? 1L : 0L);
  SET_OPTION(transfer, SSL_VERIFYHOST, config->verifies_server ? 2L : 0L);
  const char *ca_file = config->ca_file ? config->ca_file : pd_tls_find_system_authorities();
  if (ca_file || config->ca_folder) SET_OPTION(transfer, CAINFO, ca_file);
  if (config->ca_folder) SET_OPTION(transfer, CAPATH, config->ca_folder);
  // So that cancelling does not wait for a name to be looked up. A libcurl before 7.87 refuses it, and waits.
  pd_curl.easy_setopt(transfer->handle, CURLOPT_QUICK_EXIT, 1L);
  return NULL;
}

static pd_status *copy_credentials(pd_s3_transfer *transfer, const pd_s3_credentials *from) {
  pd_s3_credentials *to = &transfer->credentials;
  to->key_id = pd_arena_copy(&transfer->arena, pd_bytes_of(from->key_id));
  to->secret = pd_arena_copy(&transfer->arena, pd_bytes_of(from->secret));
  to->token = from->token ? pd_arena_copy(&transfer->arena, pd_bytes_of(from->token)) : NULL;
  return to->key_id && to->secret && (to->token || !from->token) ? NULL : pd_out_of_memory();
}

pd_status *pd_s3_transfer_new(const pd_s3_config *config, const pd_s3_credentials *credentials,
                              pd_s3_request *request, pd_s3_transfer **out_transfer) {
  request->answer = (pd_s3_answer){0};
  pd_s3_transfer *transfer = pd_malloc(sizeof *transfer);
  if (!transfer) return pd_out_of_memory();
  *transfer = (pd_s3_transfer){.handle = pd_curl.easy_init(), .request = request};
  pd_status *status = transfer->handle ? copy_credentials(transfer, credentials) : pd_out_of_memory();
  if (!status) status = set_request(transfer, config);
  if (!status) status = set_connection(transfer, config);
  if (status) {
    pd_s3_transfer_free(transfer);
    return status;
  }
  transfer->last_progress_time = pd_now();
  *out_transfer = transfer;
  return NULL;
}

void pd_s3_transfer_free(pd_s3_transfer *transfer) {
  pd_curl.easy_cleanup(transfer->handle);
  pd_curl.slist_free_all(transfer->headers);
  pd_writer_clear(&transfer->body);
  pd_arena_clear(&transfer->arena);
  pd_free(transfer);
}

// ---- The end ----

// libcurl's detailed messages are not used, since they can quote a proxy's URL with its password.
pd_status *pd_s3_transfer_judge(pd_s3_transfer *transfer, CURLcode result, bool *out_is_transient) {
  *out_is_transient = false;
  PD_TRY(pd_writer_check(&transfer->body));
  if (transfer->is_too_long) return pd_error(PD_UNKNOWN, "S3 sent more than it was asked for");
  const char *reason = pd_curl.easy_strerror(result);
  switch (result) {
    case CURLE_OK:
      return pd_s3_judge_answer(transfer->request, (pd_bytes){transfer->body.bytes, transfer->body.size},
                                &transfer->credentials, out_is_transient);
    case CURLE_OUT_OF_MEMORY: return pd_out_of_memory();
    case CURLE_URL_MALFORMAT: return pd_error(PD_FAILED_PRECONDITION, "S3's endpoint is wrong: %s", reason);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return pd_error(PD_FAILED_PRECONDITION, "%s. AWS_CA_BUNDLE names the authorities to trust for S3",
                      reason);
    default:
      *out_is_transient = true;
      return pd_error(result == CURLE_OPERATION_TIMEDOUT ? PD_DEADLINE_EXCEEDED : PD_UNKNOWN,
                      "the connection to S3 failed: %s", reason);
  }
}
