// The records that make an embedding table elsewhere: in the write-ahead log, or at the copies of a
// partition.
#pragma once

#include "server/durable/records/records.h"

// All that the subject refers to is borrowed for the call. Returning false ends the table early, which is no
// error.
typedef bool pd_record_taker(void *context, pd_record_subject subject);

// Gives `take` a record of `kind` with the table's header, and then a PD_RECORD_COPY_PIECE for each piece of
// its keys. The end of a copy is the caller's to add. It may go beyond the memory budget meanwhile.
// Errors: those of a scan.
PD_MUST_USE pd_status *pd_table_to_records(pd_resource *table, pd_record_kind kind, pd_record_taker *take,
                                           void *context);
