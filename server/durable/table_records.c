#include "server/durable/table_records.h"

#include "common/base/alloc.h"
#include "server/durable/embedding_header.h"

static pd_status *give_records(pd_record_subject first, pd_embedding_scan *scan, pd_record_taker *take,
                               void *context) {
  if (!take(context, first)) return NULL;
  for (;;) {
    pd_embedding_piece piece;
    PD_TRY(pd_embedding_scan_next(scan, &piece));
    pd_record_subject subject = {.kind = PD_RECORD_COPY_PIECE, .resource = first.resource, .piece = &piece};
    if (!piece.count || !take(context, subject)) return NULL;
  }
}

pd_status *pd_table_to_records(pd_resource *table, pd_record_kind kind, pd_record_taker *take,
                               void *context) {
  size_t overdraft = pd_set_overdraft(PD_UNLIMITED_OVERDRAFT);
  pd_embedding_scan_info info;
  pd_embedding_scan *scan;
  pd_status *status =
      pd_embedding_scan_begin((pd_embedding *)table, &(pd_embedding_scan_spec){0}, &info, &scan);
  if (!status) {
    pd_arena arena = {0};
    pd_record_subject first = {.kind = kind,
                               .resource = table,
                               .header = &info.header,
                               .config = pd_config_to_text(&info.header.config, &arena)};
    status = first.config ? give_records(first, scan, take, context) : pd_out_of_memory();
    pd_arena_clear(&arena);
    pd_embedding_header_clear(&info.header);
    pd_embedding_scan_end(scan, false);
  }
  pd_set_overdraft(overdraft);
  return status;
}
