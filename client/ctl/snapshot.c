// paramctl snapshot.
#include "client/ctl/ctl.h"

pd_status *pd_ctl_snapshot(pd_ctl *ctl) {
  Paramd__V1__SnapshotRequest request = PARAMD__V1__SNAPSHOT_REQUEST__INIT;
  request.full = ctl->options.full;
  Paramd__V1__SnapshotResponse *reply;
  PD_TRY(pd_ctl_ask(ctl, PD_NATIVE_METHOD("Snapshot"), &request.base,
                    &paramd__v1__snapshot_response__descriptor, &reply));
  json_object_update_new(
      ctl->result, json_pack("{sI so sb sI sf sI sI sI}", "number", (json_int_t)reply->number, "path",
                             pd_json_text(reply->path), "incremental", reply->incremental, "bytes",
                             (json_int_t)reply->bytes, "seconds", reply->seconds, "variables",
                             (json_int_t)reply->variables, "tables", (json_int_t)reply->tables, "graphs",
                             (json_int_t)reply->graphs));
  if (ctl->options.json) return NULL;
  json_t *rows = json_array();
  static const char *const plain[] = {"number", "path", "variables", "tables", "graphs"};
  for (size_t i = 0; i < PD_COUNT_OF(plain); i++)
    json_array_append_new(rows, json_pack("[s O]", plain[i], json_object_get(ctl->result, plain[i])));
  json_array_append_new(rows, json_pack("[s s]", "kind", reply->incremental ? "incremental" : "full"));
  json_array_append_new(rows, json_pack("[s o]", "written", pd_size_text(reply->bytes)));
  json_array_append_new(rows, json_pack("[s o]", "time", json_sprintf("%.2f s", reply->seconds)));
  pd_print_table(NULL, rows);
  return NULL;
}
