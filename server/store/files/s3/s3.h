// Turns on s3:// paths for storage.h and file_set.h.
//
// From the top: bucket.c and bucket_set.c are the two backends. They are made of download.h, upload.h,
// listing.h and removal.h, which send requests through client.h. That retries what transfer.h attempts once,
// with sign.h for the request and answer.h for what comes back. config.h says where requests go and as whom,
// and path.h which objects they may name.
//
// A save streams each file in parts of 8 MiB, four at a time, or one if memory is short. Parts double in size
// after each thousand, and S3 checks the SHA-256 of each. Nothing shows in the bucket until all parts have
// been sent, and the index shows last. A restore reads a large tensor straight into place over eight
// connections, and reads up to 16 MiB ahead of small ones. All ranges of a shard must come from one version
// of it. A merge has S3 copy the shards in parts of 64 MiB, and then removes the originals.
//
// A request is repeated after a lost connection, silence, a 5xx or 429, an expired token, or an error inside
// a 200 answer. The pause starts at up to 0.2 s, and doubles up to 10 s.
#pragma once

#include "common/base/cancel.h"

// Checks `roots` (see path.h) and AWS's settings, but not the credentials. It changes nothing.
PD_MUST_USE pd_status *pd_s3_check(const char *roots);

// Before any other thread uses a path. It fails without credentials or libcurl, and contacts nobody.
// `stopping` interrupts every request. Both arguments last until pd_s3_stop.
PD_MUST_USE pd_status *pd_s3_start(const char *roots, pd_cancel *stopping);

// Once nothing uses a bucket any more. It does no harm without a start.
void pd_s3_stop(void);
