// Finding and reading whole files, on the file threads. TensorFlow runs a variable's initialiser on the
// variable's task, so one that loads pretrained rows does so on a ps.
#include <stdlib.h>

#include "common/base/alloc.h"
#include "server/kernels/framework/file_access.h"
#include "server/kernels/text/texts.h"
#include "server/runtime/runtime.h"
#include "server/store/files/matching.h"

// A cancellation is noticed between two reads.
#define READ_SIZE (64 * PD_MIB)

static pd_status *read_contents(pd_file_reader *file, pd_tensor *output) {
  if (!file->size) return NULL;
  char *space = NULL;
  PD_TRY(pd_status_prefix(pd_string_space(output, 0, file->size, &space),
                          "cannot read the %" PRIu64 " bytes of %s", file->size, file->path));
  for (uint64_t offset = 0; offset < file->size; offset += READ_SIZE)
    PD_TRY(pd_file_reader_read(file, offset, space + offset, PD_MIN(file->size - offset, READ_SIZE)));
  return NULL;
}

static pd_status *read_file(pd_context *context) {
  PD_TRY(pd_input_check_rank(context, 0, 0));
  PD_TRY(pd_output_new(context, 0, PD_SCALAR));
  char *path;
  PD_TRY(pd_confine_path(pd_tensor_string(context->inputs[0], 0), &path));
  pd_file_reader *file = NULL;
  pd_status *status = pd_file_reader_open_for_client(path, &context->step->cancel, &file);
  if (!status) status = read_contents(file, context->outputs[0]);
  pd_file_reader_close(file);
  pd_free(path);
  return status;
}

static int compare_paths(const void *a, const void *b) {
  return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static pd_status *output_matches(pd_context *context, pd_path_list *matches) {
  const pd_tensor *patterns = context->inputs[0];
  PD_REQUIRE(patterns->rank <= 1, "pattern must be a scalar or a vector, but has shape %s",
             PD_SHAPE_TEXT(patterns));
  for (int64_t i = 0; i < patterns->count; i++)
    PD_TRY(pd_match_paths(pd_tensor_string(patterns, i), &context->step->cancel, matches));
  if (matches->count) qsort(matches->paths, matches->count, sizeof *matches->paths, compare_paths);
  PD_TRY(pd_output_new(context, 0, PD_DIMS((int64_t)matches->count)));
  for (size_t i = 0; i < matches->count; i++)
    PD_TRY(pd_tensor_set_string(context->outputs[0], (int64_t)i, pd_bytes_of(matches->paths[i])));
  return NULL;
}

static pd_status *match_files(pd_context *context) {
  pd_path_list matches = {0};
  pd_status *status = output_matches(context, &matches);
  pd_path_list_clear(&matches);
  return status;
}

static void start_reading(pd_context *context) {
  pd_start_on_file_thread(context, read_file);
}

static void start_matching(pd_context *context) {
  pd_start_on_file_thread(context, match_files);
}

static const pd_op_def ops[] = {
    PD_OP("ReadFile", "filename:string -> contents:string", "", .start = start_reading),
    PD_OP("MatchingFiles", "pattern:string -> filenames:string", "", .start = start_matching),
};
PD_OP_FAMILY(file, ops);
