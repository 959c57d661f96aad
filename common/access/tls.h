// One side's certificates, read and checked once, in the forms that gRPC and Star need. Immutable, so
// thread-safe. Wherever one is taken, NULL means no TLS.
#pragma once

#include "common/base/status.h"

// PEM files. Each is optional for a client; a server needs the first two.
typedef struct pd_tls_files {
  const char *certificate;  // followed by any intermediate ones
  const char *key;          // not encrypted
  // Who must have signed the other side's certificate. Without it a client trusts the system's authorities,
  // and a server asks for no certificate.
  const char *authorities;
  const char *server_name;  // not a file: what a client expects in place of the host that it connects to
} pd_tls_files;

typedef struct pd_tls {
  char *certificate, *key, *authorities, *server_name;  // the texts, or NULL
  struct ssl_ctx_st *context;
} pd_tls;

typedef enum pd_tls_side { PD_TLS_CLIENT, PD_TLS_SERVER } pd_tls_side;

// An error names the file and what is wrong with it.
PD_MUST_USE pd_status *pd_tls_load(const pd_tls_files *files, pd_tls_side side, pd_tls **out_tls);
void pd_tls_free(pd_tls *tls);  // accepts NULL

// These accept NULL too, whose copy is NULL.
PD_MUST_USE pd_status *pd_tls_copy(const pd_tls *tls, pd_tls **out_copy);
bool pd_tls_is_same(const pd_tls *a, const pd_tls *b);

// The file in which this system lists the authorities that it trusts, or NULL. The portable build's OpenSSL
// and libcurl cannot know it, since each distribution has a path of its own.
const char *pd_tls_find_system_authorities(void);

// OpenSSL's reason for its last failure on this thread, which it then forgets.
const char *pd_tls_take_error(void);
