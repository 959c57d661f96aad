// Who may use the daemon, and which files they may name. It starts before any port is opened.
#include <unistd.h>

#include "common/access/tls.h"
#include "common/base/alloc.h"
#include "common/base/log.h"
#include "server/daemon/daemon.h"
#include "server/net/access/gate.h"
#include "server/store/files/file_root.h"
#include "server/store/files/private_files.h"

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
  pd_gate_free(access->gate);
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

// ---- Callers ----

static bool is_this_task(const pd_identity *identity, const pd_cluster_task *task) {
  return task->index == identity->task && strcmp(task->job, identity->job) == 0;
}

static pd_status *add_cluster_hosts(const pd_identity *identity, pd_hosts *hosts) {
  // No other machine can call a daemon on loopback, so its names need no lookups.
  if (pd_address_is_loopback(&identity->listen)) return NULL;
  for (size_t i = 0; i < identity->cluster.count; i++) {
    const pd_cluster_task *task = &identity->cluster.tasks[i];
    pd_address address;
    PD_TRY(pd_address_parse(pd_bytes_of(task->address), &address));
    if (!pd_address_is_loopback(&address))
      PD_TRY(pd_hosts_add(hosts, address.host, !is_this_task(identity, task)));
  }
  return NULL;
}

static void log_who_is_served(const pd_daemon *daemon) {
  const pd_identity *identity = &daemon->identity;
  const pd_allow_list *allow = daemon->access.allow;
  const char *users = daemon->settings.local_users == PD_LOCAL_USERS_ALL ? "every user of this machine"
                      : geteuid() == 0                                   ? "root on this machine"
                                       : "this user and root on this machine";
  if (allow) {
    pd_log(PD_LOG_INFO, "gRPC and Star serve only %s", pd_allow_list_text(allow));
  } else if (daemon->settings.etcd) {
    pd_log(PD_LOG_INFO,
           "gRPC and Star serve only the members' hosts, and %s. To serve clients elsewhere, give their "
           "network, as in --allow 10.0.0.0/24," PD_ALLOW_DEFAULT,
           users);
  } else if (identity->is_sparse || identity->cluster.count <= 1) {
    pd_log(pd_address_is_loopback(&identity->listen) ? PD_LOG_INFO : PD_LOG_WARNING,
           "%s names no callers, so gRPC and Star serve only %s. To serve others, give their network or "
           "user, as in --allow 10.0.0.0/24,uid:1000," PD_ALLOW_DEFAULT,
           identity->is_sparse       ? "a sparseCluster"
           : identity->cluster.count ? "a cluster of one task"
                                     : "--listen without a cluster",
           users);
  } else {
    pd_log(PD_LOG_INFO, "gRPC and Star serve only the cluster's hosts, and %s", users);
  }
}

static struct {
  pd_cancel_hook hook;
  pd_gate *gate;
} on_draining;

// A caller that is being held would hold up the stop.
static void stop_holding(PD_UNUSED pd_cancel_hook *hook, PD_UNUSED pd_status *reason) {
  pd_gate_stop_holding(on_draining.gate);
}

static pd_status *start_gate(pd_daemon *daemon) {
  pd_access *access = &daemon->access;
  if (daemon->settings.tls_client_ca && !access->allow) return NULL;
  pd_hosts *hosts = pd_hosts_new();
  pd_status *status = hosts ? add_cluster_hosts(&daemon->identity, hosts) : pd_out_of_memory();
  if (status) {
    pd_hosts_free(hosts);
    return status;
  }
  PD_TRY(pd_gate_new(access->allow, (pd_local_users)daemon->settings.local_users, hosts, &access->gate));
  on_draining.gate = access->gate;
  pd_cancel_add_or_run(&daemon->draining, &on_draining.hook, stop_holding);
  log_who_is_served(daemon);
  return NULL;
}

// ---- The module ----

// Ops that read a file as such refuse it, but saving and restoring may go anywhere inside the root.
static void protect(const char *flag, const char *path) {
  pd_keep_private(flag, path);
  if (path && pd_file_root_contains(path))
    pd_log(PD_LOG_WARNING, "%s %s is inside --file-root, so clients can read and replace it", flag, path);
}

// Whoever is neither the daemon's user nor root must not get at that user's files. Returns NULL if no such
// caller can be served. A local user can call from any address of the machine, so any --allow may let one in.
static const char *reason_to_distrust_callers(const pd_daemon *daemon) {
  const pd_settings *settings = &daemon->settings;
  if (!pd_address_is_loopback(&daemon->identity.listen)) return "listens beyond loopback";
  if (settings->allow || settings->local_users == PD_LOCAL_USERS_ALL || settings->tls_client_ca)
    return "may serve other users of its machine";
  return NULL;
}

static pd_status *start(pd_daemon *daemon) {
  const pd_settings *settings = &daemon->settings;
  PD_TRY(load(settings, &daemon->access));
  if (settings->tls_cert) {
    pd_log(PD_LOG_INFO, "gRPC and Star use TLS, and %s",
           settings->tls_client_ca ? "clients need a certificate" : "clients need no certificate");
  }
  if (settings->file_root) pd_log(PD_LOG_INFO, "clients may name files inside %s", pd_file_root());
  protect("--tls-key", settings->tls_key);
  protect("--etcd-key", settings->etcd_key);
  protect("--follow-key", settings->follow_key);
  protect("--state-dir", settings->state_dir);
  protect("--config", settings->config);
  const char *reason = reason_to_distrust_callers(daemon);
  if (!settings->file_root && settings->s3_root) {
    // A client could otherwise read the credentials' file as a vocabulary.
    pd_file_root_refuse_all("has credentials for S3 to protect");
  } else if (!settings->file_root && reason) {
    pd_file_root_refuse_all(reason);
    pd_log(PD_LOG_WARNING,
           "this daemon %s and has no --file-root, so it will refuse to use saves and checkpoints, read "
           "vocabularies and write profiles",
           reason);
  }
  return start_gate(daemon);
}

static pd_status *stop(pd_daemon *daemon) {
  pd_cancel_remove(&daemon->draining, &on_draining.hook);
  clear(&daemon->access);
  return NULL;
}

const pd_module pd_access_module = {.check = check, .start = start, .stop = stop};
