#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/store/files/file_set.h"
#include "tests/unit/test.h"

static const off_t large_size = 100 * PD_MIB;
static char folder[] = "/tmp/paramd-large-XXXXXX";

static void enter_folder(void) {
  ck_assert(mkdtemp(folder) && chdir(folder) == 0);
}

// ---- Removing ----

// Returns a descriptor that shows the file's size, and does not count as a use of it.
static int make_large_file(void) {
  enter_folder();
  int descriptor = creat("large", 0600);
  ck_assert(ftruncate(descriptor, large_size) == 0 && close(descriptor) == 0);
  return open("large", O_PATH | O_CLOEXEC);
}

static off_t size_of(int descriptor) {
  struct stat facts;
  ck_assert_int_eq(fstat(descriptor, &facts), 0);
  return facts.st_size;
}

TEST(a_large_file_shrinks_as_it_is_removed) {
  int file = make_large_file();
  ck_assert_int_eq(pd_file_unlink_gradually("large"), 0);
  ck_assert_int_lt(size_of(file), large_size / 4);
  ck_assert(pd_file_unlink_gradually("large") != 0 && errno == ENOENT);
  ck_assert_int_eq(rmdir(folder), 0);
}

TEST(a_removed_file_stays_whole_for_its_reader) {
  make_large_file();
  int reader = open("large", O_RDONLY | O_CLOEXEC);
  ck_assert_int_eq(pd_file_unlink_gradually("large"), 0);
  ck_assert_int_eq(size_of(reader), large_size);
  ck_assert_int_eq(rmdir(folder), 0);
}

LOOP_TEST(removing_a_link_leaves_its_file_whole, 2) {
  int file = make_large_file();
  ck_assert_int_eq((_i ? symlink : link)("large", "link"), 0);
  ck_assert_int_eq(pd_file_unlink_gradually("link"), 0);
  ck_assert_int_eq(size_of(file), large_size);
  ck_assert(unlink("large") == 0 && rmdir(folder) == 0);
}

// ---- Writing ----

static unsigned failing_flags;

// It takes the place of the C library's in this whole program, and fails the calls with one of those flags.
int sync_file_range(PD_UNUSED int fd, PD_UNUSED off64_t offset, PD_UNUSED off64_t count, unsigned flags) {
  errno = EIO;
  return flags & failing_flags ? -1 : 0;
}

static pd_status *write_large_file(void) {
  static char bytes[12 * PD_MIB];
  enter_folder();
  pd_file_set *set;
  pd_new_file *file;
  ASSERT_OK(pd_file_set_new("large", &set));
  ASSERT_OK(pd_file_set_create(set, "large", &file));
  pd_status *status = pd_new_file_append(file, (pd_bytes){bytes, sizeof bytes});
  pd_file_set_free(set);
  ck_assert_int_eq(rmdir(folder), 0);
  return status;
}

TEST(an_error_that_the_wait_for_the_disk_takes_fails_the_write) {
  failing_flags = SYNC_FILE_RANGE_WAIT_AFTER;
  ASSERT_ERROR(write_large_file(), PD_UNKNOWN, "cannot write large: Input/output error");
}

TEST(a_system_that_cannot_pace_a_file_still_writes_it) {
  failing_flags = SYNC_FILE_RANGE_WRITE;
  ASSERT_OK(write_large_file());
}
