// Who may use the daemon, and which files they may name. It starts before any port is opened.
#include "common/access/allow.h"
#include "common/access/tls.h"
#include "common/base/alloc.h"
#include "common/base/log.h"
#include "server/daemon.h"
#include "server/store/file_root.h"

static pd_status *load_tls(const pd_settings *settings, pd_access *access) {
  PD_REQUIRE(!settings->tls_cert == !settings->tls_key, "give both --tls-cert and --tls-key, or neither");
  if (!settings->tls_cert) {
    PD_REQUIRE(!settings->tls_ca && !settings->tls_client_ca && !settings->tls_server_name,
               "--tls-ca, --tls-client-ca and --tls-server-name need TLS on: give --tls-cert and --tls-key");
    return NULL;
  }
  pd_tls_files files = {settings->tls_cert, settings->tls_key, .authorities = settings->tls_client_ca};
  PD_TRY(pd_tls_load(&files, PD_TLS_SERVER, &access->server_tls));
  if (settings->tls_ca) files.authorities = settings->tls_ca;
  files.server_name = settings->tls_server_name;
  return pd_tls_load(&files, PD_TLS_CLIENT, &access->client_tls);
}

static pd_status *load(const pd_settings *settings, pd_access *access) {
  if (settings->allow)
    PD_TRY(pd_status_prefix(pd_allow_list_parse(pd_bytes_of(settings->allow), &access->allow), "--allow"));
  if (settings->file_root) PD_TRY(pd_status_prefix(pd_file_root_set(settings->file_root), "--file-root"));
  return load_tls(settings, access);
}

static void clear(pd_access *access) {
  pd_free(access->allow);
  pd_tls_free(access->server_tls);
  pd_tls_free(access->client_tls);
}

static pd_status *check(const pd_daemon *daemon) {
  pd_access access = {0};
  pd_status *status = load(&daemon->settings, &access);
  clear(&access);
  return status;
}

static void warn_if_exposed(const char *flag, const char *path) {
  if (path && pd_file_root_contains(path))
    pd_log(PD_LOG_WARNING, "%s %s is inside --file-root, so clients can read and replace it", flag, path);
}

static pd_status *start(pd_daemon *daemon) {
  const pd_settings *settings = &daemon->settings;
  PD_TRY(load(settings, &daemon->access));
  if (settings->tls_cert) {
    pd_log(PD_LOG_INFO, "gRPC and Star use TLS, and %s",
           settings->tls_client_ca ? "clients need a certificate" : "clients need no certificate");
  }
  if (settings->file_root) pd_log(PD_LOG_INFO, "clients may name files inside %s", pd_file_root());
  warn_if_exposed("--tls-key", settings->tls_key);
  warn_if_exposed("--state-dir", settings->state_dir);
  warn_if_exposed("--config", settings->config);
  warn_if_exposed("--state-dir", settings->state_dir);
  if (pd_address_is_loopback(&daemon->identity.listen)) return NULL;
  if (!settings->file_root) {
    pd_file_root_refuse_all();
    pd_log(PD_LOG_WARNING,
           "this daemon listens beyond loopback and has no --file-root, so it will refuse to save or restore "
           "checkpoints, read vocabularies and write profiles");
  }
  if (!settings->allow && !settings->tls_client_ca) {
    pd_log(PD_LOG_WARNING,
           "anyone who can reach this daemon can read and change its variables; --allow or --tls-client-ca "
           "limits that");
  }
  return NULL;
}

static pd_status *stop(pd_daemon *daemon) {
  clear(&daemon->access);
  return NULL;
}

const pd_part pd_access_part = {.check = check, .start = start, .stop = stop};
