#include "server/store/files/private_files.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/test.h"

// Renames a new file into place, as programs do that update one, and returns its descriptor.
static int replace(const char *name) {
  int descriptor = open("new", O_CREAT | O_EXCL | O_RDONLY | O_CLOEXEC, 0600);
  ck_assert(descriptor >= 0 && rename("new", name) == 0);
  return descriptor;
}

TEST(a_file_that_is_replaced_once_it_is_open_is_judged_by_its_name) {
  char folder[] = "/tmp/paramd-private-XXXXXX";
  ck_assert(mkdtemp(folder) && chdir(folder) == 0);
  pd_keep_private("--tls-key", "key");
  int old_rows = replace("rows"), old_key = replace("key");
  replace("rows");
  int key = replace("key");
  ASSERT_OK(pd_check_descriptor_not_private(old_rows, "rows"));
  ASSERT_ERROR(pd_check_descriptor_not_private(old_key, "key"), PD_PERMISSION_DENIED, "--tls-key");
  // It was opened through a link that leads to a public file by now.
  ASSERT_ERROR(pd_check_descriptor_not_private(old_key, "rows"), PD_PERMISSION_DENIED, "/proc");

  // The name that has been replaced was a second one of the key.
  ck_assert(link("key", "alias") == 0);
  close(key);
  key = open("alias", O_RDONLY | O_CLOEXEC);
  replace("alias");
  ASSERT_ERROR(pd_check_descriptor_not_private(key, "alias"), PD_PERMISSION_DENIED, "--tls-key");
  ck_assert(unlink("rows") == 0 && unlink("key") == 0 && unlink("alias") == 0 && rmdir(folder) == 0);
}
