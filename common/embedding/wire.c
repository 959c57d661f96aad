#include "common/embedding/wire.h"

bool pd_status_names_table(const pd_status *status, pd_bytes name) {
  static const char opening[] = "table '";
  for (const char *at = pd_status_message(status); (at = strstr(at, opening));) {
    at += strlen(opening);
    if (strnlen(at, name.size) == name.size && pd_bytes_equal((pd_bytes){at, name.size}, name) &&
        at[name.size] == '\'')
      return true;
  }
  return false;
}
