#include "server/durable/wal/segments.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/base/system.h"
#include "common/base/text.h"
#include "server/store/files/files.h"

#define NAME_FORMAT "%020" PRIu64 ".wal"

const char *pd_wal_folder(const char *state_dir, pd_wal_path *buffer) {
  snprintf(buffer->text, sizeof buffer->text, "%s/wal", state_dir);
  return buffer->text;
}

const char *pd_segment_path(const char *state_dir, uint64_t first_block, pd_wal_path *buffer) {
  snprintf(buffer->text, sizeof buffer->text, "%s/wal/" NAME_FORMAT, state_dir, first_block);
  return buffer->text;
}

static pd_status *sync_folder(const char *path) {
  int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return pd_file_error("open", path);
  // Some file systems cannot sync a directory, and say EINVAL.
  pd_status *status = fsync(descriptor) == 0 || errno == EINVAL ? NULL : pd_file_error("sync", path);
  close(descriptor);
  return status;
}

// ---- Reading ----

// Only a name that paramd would have written counts.
static bool is_segment_name(const char *name, uint64_t *out_first_block) {
  pd_bytes rest = pd_bytes_of(name);
  if (!pd_text_to_number(pd_text_take(&rest, '.'), PD_WAL_LAST_BLOCK, out_first_block)) return false;
  char expected[32];
  snprintf(expected, sizeof expected, NAME_FORMAT, *out_first_block);
  return strcmp(name, expected) == 0;
}

static int compare_numbers(const void *left, const void *right) {
  uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
  return (a > b) - (a < b);
}

static pd_status *add_names(DIR *listing, const char *folder, pd_segment_list *list) {
  for (;;) {
    errno = 0;  // readdir gives NULL both at the end and after an error.
    const struct dirent *entry = readdir(listing);
    if (!entry) return errno ? pd_file_error("list", folder) : NULL;
    uint64_t first_block;
    if (!is_segment_name(entry->d_name, &first_block)) continue;
    if (!pd_reserve(&list->first_blocks, &list->capacity, list->count + 1, sizeof first_block))
      return pd_out_of_memory();
    list->first_blocks[list->count++] = first_block;
  }
}

pd_status *pd_segments_list(const char *state_dir, pd_segment_list *out_list) {
  *out_list = (pd_segment_list){0};
  const char *folder = PD_WAL_FOLDER(state_dir);
  DIR *listing = opendir(folder);
  if (!listing) return errno == ENOENT ? NULL : pd_file_error("list", folder);
  pd_status *status = add_names(listing, folder, out_list);
  closedir(listing);
  if (out_list->count) qsort(out_list->first_blocks, out_list->count, sizeof(uint64_t), compare_numbers);
  return status;
}

pd_status *pd_segment_read_header(const char *state_dir, uint64_t first_block, pd_wal_header *out_header) {
  const char *path = PD_SEGMENT_PATH(state_dir, first_block);
  int descriptor;
  uint64_t size;
  PD_TRY(pd_file_open(path, &descriptor, &size));
  *out_header = (pd_wal_header){0};
  pd_status *status = pd_file_read(descriptor, path, 0, out_header, PD_MIN(size, sizeof *out_header));
  close(descriptor);
  PD_TRY(status);
  // The checksum covers the version, so damage is never taken for a later format.
  bool is_intact = size >= sizeof *out_header &&
                   memcmp(out_header->magic, PD_WAL_MAGIC, sizeof out_header->magic) == 0 &&
                   pd_checksum_matches(pd_wal_header_checksum(out_header), out_header->checksum);
  if (is_intact && out_header->version != PD_WAL_VERSION) {
    return pd_error(PD_UNIMPLEMENTED,
                    "%s has version %u of the log's format, and this paramd reads version %d", path,
                    out_header->version, PD_WAL_VERSION);
  }
  if (is_intact && out_header->first_block == first_block &&
      out_header->previous_end <= pd_wal_position_of_block(first_block) &&
      !out_header->job[sizeof out_header->job - 1])
    return NULL;
  return pd_error(PD_DATA_LOSS, "%s is damaged at offset 0: its header is not valid", path);
}

// ---- Removing ----

static pd_status *remove_segment(const char *state_dir, uint64_t first_block) {
  const char *path = PD_SEGMENT_PATH(state_dir, first_block);
  return pd_file_unlink_gradually(path) == 0 || errno == ENOENT ? NULL : pd_file_error("remove", path);
}

pd_status *pd_segments_remove_before(const char *state_dir, uint64_t position) {
  pd_segment_list list;
  pd_status *status = pd_segments_list(state_dir, &list);
  for (size_t i = 0; !status && i + 1 < list.count; i++) {
    if (pd_wal_position_of_block(list.first_blocks[i + 1]) > position) break;
    status = remove_segment(state_dir, list.first_blocks[i]);
  }
  pd_free(list.first_blocks);
  return status;
}

pd_status *pd_segments_remove_after(const char *state_dir, uint64_t position) {
  pd_segment_list list;
  pd_status *status = pd_segments_list(state_dir, &list);
  for (size_t i = list.count; !status && i-- > 0;) {
    if (pd_wal_position_of_block(list.first_blocks[i]) <= position) break;
    status = remove_segment(state_dir, list.first_blocks[i]);
    if (!status) status = sync_folder(PD_WAL_FOLDER(state_dir));
  }
  pd_free(list.first_blocks);
  return status;
}

static pd_status *set_aside(const char *path) {
  char *unused = pd_format("%s.unused", path);
  if (!unused) return pd_out_of_memory();
  pd_status *status = rename(path, unused) == 0 ? NULL : pd_file_error("rename", path);
  pd_free(unused);
  return status;
}

pd_status *pd_segments_set_aside(const char *state_dir) {
  pd_segment_list list;
  pd_status *status = pd_segments_list(state_dir, &list);
  for (size_t i = 0; !status && i < list.count; i++)
    status = set_aside(PD_SEGMENT_PATH(state_dir, list.first_blocks[i]));
  if (!status && list.count) status = sync_folder(PD_WAL_FOLDER(state_dir));
  pd_free(list.first_blocks);
  return status;
}

// ---- Writing ----

// Returns false if the file system refuses.
static bool set_direct(const pd_segment_file *file, bool is_direct) {
  return fcntl(file->descriptor, F_SETFL, is_direct ? O_DIRECT : 0) == 0;
}

static pd_status *write_at(pd_segment_file *file, const void *bytes, size_t size, uint64_t offset) {
  for (size_t done = 0; done < size;) {
    ssize_t count = pwrite(file->descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
    if (count >= 0) {
      done += (size_t)count;
    } else if (errno == EINVAL && file->is_direct && set_direct(file, false)) {
      file->is_direct = false;  // Some file systems take the flag, and then refuse the write.
    } else if (errno != EINTR) {
      return pd_file_error("write", file->path.text);
    }
  }
  return NULL;
}

static pd_status *sync_file(const pd_segment_file *file) {
  return fdatasync(file->descriptor) == 0 ? NULL : pd_file_error("sync", file->path.text);
}

static pd_status *write_header_and_rename(const char *state_dir, const pd_wal_header *header,
                                          pd_segment_file *file) {
  PD_TRY(write_at(file, header, sizeof *header, 0));
  PD_TRY(sync_file(file));
  if (rename(file->path.text, PD_SEGMENT_PATH(state_dir, header->first_block)) != 0)
    return pd_file_error("rename", file->path.text);
  pd_segment_path(state_dir, header->first_block, &file->path);
  PD_TRY(sync_folder(PD_WAL_FOLDER(state_dir)));
  return sync_folder(state_dir);
}

pd_status *pd_segment_create(const char *state_dir, pd_wal_header *header, pd_segment_file *out_file) {
  header->version = PD_WAL_VERSION;
  memcpy(header->magic, PD_WAL_MAGIC, sizeof header->magic);
  header->id = pd_random_id();
  header->checksum = pd_checksum_mask(pd_wal_header_checksum(header));
  *out_file = (pd_segment_file){.descriptor = -1,
                                .id = header->id,
                                .first_block = header->first_block,
                                .end_block = header->first_block};
  const char *folder = PD_WAL_FOLDER(state_dir);
  if (mkdir(folder, 0777) != 0 && errno != EEXIST) return pd_file_error("make the directory", folder);
  snprintf(out_file->path.text, sizeof out_file->path.text, "%s/wal/next", state_dir);
  unlink(out_file->path.text);  // A crash may have left one.
  out_file->descriptor = open(out_file->path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (out_file->descriptor < 0) return pd_file_error("create", out_file->path.text);
  pd_status *status = write_header_and_rename(state_dir, header, out_file);
  if (status) {
    pd_segment_close(out_file);
  } else {
    out_file->is_direct = set_direct(out_file, true);
  }
  return status;
}

static uint64_t offset_of_block(const pd_segment_file *file, uint64_t number) {
  return (number - file->first_block + 1) * PD_WAL_BLOCK_SIZE;
}

// A batch that has failed is refused, so a restart should not find it.
static void discard_batch(pd_segment_file *file) {
  if (ftruncate(file->descriptor, (off_t)offset_of_block(file, file->end_block)) != 0) {
    pd_status *status = pd_file_error("take the refused changes out of", file->path.text);
    pd_log(PD_LOG_WARNING, "%s", pd_status_message(status));
    pd_status_release(status);
  }
  pd_segment_close(file);
}

pd_status *pd_segment_write_batch(pd_segment_file *file, const pd_block_run *runs, size_t run_count) {
  uint64_t number = file->end_block;
  pd_status *status = NULL;
  for (const pd_block_run *run = runs; run < runs + run_count && !status; run++) {
    uint64_t offset = offset_of_block(file, number);
    for (pd_wal_block *block = run->blocks; block < run->blocks + run->count; block++) {
      uint32_t payload_checksum =
          block->number == PD_BLOCK_IS_SUMMED ? block->checksum : pd_wal_payload_checksum(block);
      block->number = number++;
      block->synced = file->end_block;
      block->segment_id = file->id;
      block->checksum = pd_checksum_mask(pd_wal_block_checksum(block, payload_checksum));
    }
    status = write_at(file, run->blocks, run->count * sizeof *run->blocks, offset);
  }
  if (!status) status = sync_file(file);
  if (status) {
    discard_batch(file);
  } else {
    file->end_block = number;
  }
  return status;
}

void pd_segment_close(pd_segment_file *file) {
  if (file->descriptor >= 0) close(file->descriptor);
  file->descriptor = -1;
}
