#include "server/store/files/s3/s3.h"

#include "common/base/log.h"
#include "server/store/files/file_root.h"
#include "server/store/files/private_files.h"
#include "server/store/files/s3/client.h"
#include "server/store/files/s3/libcurl.h"
#include "server/store/files/s3/path.h"

static pd_s3_config config;

pd_status *pd_s3_check(const char *roots) {
  PD_TRY(pd_s3_check_roots(roots));
  pd_s3_config trial;
  pd_status *status = pd_s3_config_load(&trial);
  pd_s3_config_clear(&trial);
  return status;
}

static void protect(const char *path) {
  pd_keep_private("credentials for S3", path);
  if (path && pd_file_root_contains(path))
    pd_log(PD_LOG_WARNING, "%s is inside --file-root, so clients can read and replace S3's credentials",
           path);
}

pd_status *pd_s3_start(const char *roots, pd_cancel *stopping) {
  PD_TRY(pd_s3_check_roots(roots));
  PD_TRY(pd_s3_config_load(&config));
  pd_s3_credentials credentials;
  PD_TRY(pd_s3_credentials_load(&config, &credentials));
  pd_s3_credentials_clear(&credentials);
  PD_TRY(pd_libcurl_load());
  pd_s3_clients_start(&config, stopping);
  pd_s3_set_roots(roots);
  pd_log(PD_LOG_INFO, "clients may name objects inside %s, at %s://%s%s in region %s", roots, config.scheme,
         config.host, config.base_path, config.region);
  if (!config.verifies_server) pd_log(PD_LOG_WARNING, "S3_VERIFY_SSL is off, so anybody can pose as S3");
  protect(config.credentials_file);
  protect(config.config_file);
  return NULL;
}

void pd_s3_stop(void) {
  pd_s3_set_roots(NULL);
  pd_s3_clients_stop();
  pd_s3_config_clear(&config);
}
