// Any graph file is read or refused, and text that parses gives a well-formed GraphDef.
#include <stdlib.h>

#include "client/formats/graph_file.h"
#include "client/formats/pbtxt.h"
#include "common/wire/message.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  pd_bytes input = pd_fuzz_input(data, size);
  pd_arena arena = {0};
  pd_graph_file file;
  pd_status_release(pd_graph_file_parse(input, &arena, &file));

  pd_writer binary = {0};
  pd_status *status = pd_pbtxt_parse(&pd_graph_def_schema, input, &binary);
  if (!status && binary.size) {
    status = pd_message_parse(&tensorflow__graph_def__descriptor,
                              pd_reader_of((pd_bytes){binary.bytes, binary.size}), &arena, &file.graph_def);
    if (pd_status_code(status) == PD_INVALID_ARGUMENT) abort();
  }
  pd_status_release(status);
  pd_writer_clear(&binary);
  pd_arena_clear(&arena);
  return 0;
}
