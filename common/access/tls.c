#include "common/access/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "common/base/utf8.h"

#define MAX_PEM_FILE (16 * PD_MIB)

const char *pd_tls_take_error(void) {
  const char *reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason ? reason : "no reason given";
}

// Leaves out the blank lines and the space around lines that pasting adds, which PEM readers refuse.
static pd_status *read_pem(const char *path, char **out_text) {
  char *raw;
  size_t size;
  PD_TRY(pd_read_file(path, MAX_PEM_FILE, &raw, &size));
  pd_bytes rest = {0};
  pd_status *status = pd_utf8_text((pd_bytes){raw, size}, &rest);
  char *end = *out_text = pd_malloc(size + 2);
  while (end && rest.size) {
    pd_bytes line = pd_text_trim(pd_text_take(&rest, '\n'));
    if (!line.size) continue;
    end = mempcpy(end, line.data, line.size);
    *end++ = '\n';
  }
  if (end) *end = '\0';
  OPENSSL_cleanse(raw, size);
  pd_free(raw);
  if (status) return pd_status_prefix(status, "%s is not in PEM form", path);
  return end ? NULL : pd_out_of_memory();
}

typedef int use_certificate_fn(SSL_CTX *context, X509 *certificate, int index);

static int present_certificate(SSL_CTX *context, X509 *certificate, int index) {
  return index ? (int)SSL_CTX_add1_chain_cert(context, certificate)
               : SSL_CTX_use_certificate(context, certificate);
}

static int use_as_authority(SSL_CTX *context, X509 *certificate, PD_UNUSED int index) {
  return X509_STORE_add_cert(SSL_CTX_get_cert_store(context), certificate);
}

static pd_status *load_certificates(SSL_CTX *context, const char *path, use_certificate_fn *use,
                                    char **out_text) {
  PD_TRY(read_pem(path, out_text));
  BIO *input = BIO_new_mem_buf(*out_text, -1);
  if (!input) return pd_out_of_memory();
  int count = 0;
  bool usable = true;
  for (X509 *certificate; usable && (certificate = PEM_read_bio_X509(input, NULL, NULL, NULL)); count++) {
    usable = use(context, certificate, count) == 1;
    X509_free(certificate);
  }
  BIO_free(input);
  PD_REQUIRE(usable && ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE,
             "%s has a certificate that cannot be used: %s", path, pd_tls_take_error());
  ERR_clear_error();
  PD_REQUIRE(count, "%s has no certificate in PEM form, which starts with -----BEGIN CERTIFICATE-----", path);
  return NULL;
}

static pd_status *load_key(pd_tls *tls, const pd_tls_files *files) {
  PD_TRY(read_pem(files->key, &tls->key));
  PD_REQUIRE(!strstr(tls->key, "BEGIN ENCRYPTED") && !strstr(tls->key, ",ENCRYPTED"),
             "%s is encrypted; `openssl pkey` writes a key without its passphrase", files->key);
  BIO *input = BIO_new_mem_buf(tls->key, -1);
  if (!input) return pd_out_of_memory();
  EVP_PKEY *key = PEM_read_bio_PrivateKey(input, NULL, NULL, "");
  BIO_free(input);
  bool found = key != NULL;
  bool matches =
      found && SSL_CTX_use_PrivateKey(tls->context, key) == 1 && SSL_CTX_check_private_key(tls->context) == 1;
  EVP_PKEY_free(key);
  ERR_clear_error();
  PD_REQUIRE(found, "%s has no private key in PEM form", files->key);
  PD_REQUIRE(matches, "%s is not the key of the first certificate in %s", files->key, files->certificate);
  return NULL;
}

const char *pd_tls_find_system_authorities(void) {
  static const char *const paths[] = {
      "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu and Arch
      "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Red Hat, Fedora and Amazon Linux
      "/etc/ssl/ca-bundle.pem",                             // SUSE
  };
  for (size_t i = 0; i < PD_COUNT_OF(paths); i++) {
    if (access(paths[i], R_OK) == 0) return paths[i];
  }
  return NULL;
}

static void trust_system_authorities(SSL_CTX *context) {
  SSL_CTX_set_default_verify_paths(context);
  if (getenv(X509_get_default_cert_file_env()) || access(X509_get_default_cert_file(), R_OK) == 0) return;
  const char *path = pd_tls_find_system_authorities();
  if (path) SSL_CTX_load_verify_file(context, path);
}

static pd_status *load(pd_tls *tls, const pd_tls_files *files, pd_tls_side side) {
  PD_REQUIRE(!files->certificate == !files->key && (files->key || side == PD_TLS_CLIENT),
             "TLS needs both a certificate and its key");
  // gRPC's own threads use OpenSSL too, and may outlast a clean-up at exit.
  OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
  ERR_clear_error();
  SSL_CTX *context = tls->context = SSL_CTX_new(TLS_method());
  if (!context) return pd_error(PD_INTERNAL, "cannot set up TLS: %s", pd_tls_take_error());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_num_tickets(context, 0);
  // Star's frames say where they end, so a stream that is cut short is noticed without TLS's help.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  if (files->certificate) {
    PD_TRY(load_certificates(context, files->certificate, present_certificate, &tls->certificate));
    PD_TRY(load_key(tls, files));
  }
  if (files->authorities) {
    PD_TRY(load_certificates(context, files->authorities, use_as_authority, &tls->authorities));
  } else if (side == PD_TLS_CLIENT) {
    trust_system_authorities(context);
  }
  if (files->authorities || side == PD_TLS_CLIENT)
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
  if (!files->server_name) return NULL;
  PD_REQUIRE(*files->server_name, "the TLS server name is empty");
  tls->server_name = pd_strdup(pd_bytes_of(files->server_name));
  return tls->server_name ? NULL : pd_out_of_memory();
}

pd_status *pd_tls_load(const pd_tls_files *files, pd_tls_side side, pd_tls **out_tls) {
  pd_tls *tls = pd_calloc(1, sizeof *tls);
  if (!tls) return pd_out_of_memory();
  pd_status *status = load(tls, files, side);
  if (status) {
    pd_tls_free(tls);
  } else {
    *out_tls = tls;
  }
  return status;
}

// Returns false without memory.
static bool copy_text(const char *text, char **out_copy) {
  *out_copy = text ? pd_strdup(pd_bytes_of(text)) : NULL;
  return *out_copy || !text;
}

pd_status *pd_tls_copy(const pd_tls *tls, pd_tls **out_copy) {
  *out_copy = NULL;
  if (!tls) return NULL;
  pd_tls *copy = pd_calloc(1, sizeof *copy);
  if (!copy || !copy_text(tls->certificate, &copy->certificate) || !copy_text(tls->key, &copy->key) ||
      !copy_text(tls->authorities, &copy->authorities) || !copy_text(tls->server_name, &copy->server_name)) {
    pd_tls_free(copy);
    return pd_out_of_memory();
  }
  SSL_CTX_up_ref(tls->context);
  copy->context = tls->context;
  *out_copy = copy;
  return NULL;
}

static bool is_same_text(const char *a, const char *b) {
  return a && b ? strcmp(a, b) == 0 : a == b;
}

// The certificate decides the key.
bool pd_tls_is_same(const pd_tls *a, const pd_tls *b) {
  if (!a || !b) return a == b;
  return is_same_text(a->certificate, b->certificate) && is_same_text(a->authorities, b->authorities) &&
         is_same_text(a->server_name, b->server_name);
}

void pd_tls_free(pd_tls *tls) {
  if (!tls) return;
  SSL_CTX_free(tls->context);
  if (tls->key) OPENSSL_cleanse(tls->key, strlen(tls->key));
  pd_free(tls->certificate);
  pd_free(tls->key);
  pd_free(tls->authorities);
  pd_free(tls->server_name);
  pd_free(tls);
}
