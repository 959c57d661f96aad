// The files of a save. All numbers are little-endian, and checksums are zlib's CRC-32.
//
//   save.manifest         a pd_manifest_head, and then a SaveManifest of saves.proto, of at most 64 MiB
//   part-ID-DAEMON.data   what one daemon wrote
//
// The manifest gives a file, a range and a checksum for each variable, and for each scan of each shard. A
// scan is a run of blocks. A block is a pd_block_head, and then arrays with that many elements:
//
//   rows         i64 keys; u32 last uses; for each key, `dim` values, zeros up to a multiple of 4 bytes,
//                and f32 optimizer state
//   candidates   i64 keys; u32 last uses; u32 sightings
//   kept         i64 keys
//
// Values have the table's dtype. Those of int8 are an f32 scale, an f32 offset and then bytes, each of which
// stands for offset + scale * byte.
//
// A shard's first scan is whole, and a later one's keys replace the earlier ones'. If the shard has removed
// any key since, the later scan also lists all keys that it has kept. A key's age is the shard's `pushes`
// less its last use, modulo 2^32. One that is older than a `max_age` other than 0 counts as absent.
//
// The code for these files knows no store or service, and all of it waits for the disk or the network:
//
//   folder.h   the manifest, and the files that it names
//   writer.h   writes one daemon's part
//   reader.h   makes shards and values of a save, for any number of daemons
#pragma once

#include <isa-l/crc.h>

#include "common/embedding/saves.h"

#define PD_SAVE_MANIFEST_NAME "save.manifest"
#define PD_SAVE_MAGIC "PDSAVE\r\n"
// Format 2 adds rows that are not float32. A save without any has format 1, so that older daemons can read
// it.
enum { PD_SAVE_FORMAT = 2 };

// A SaveManifest follows it, up to the end of the file.
typedef struct pd_manifest_head {
  char magic[8];
  uint32_t format, crc32;  // of that message
} pd_manifest_head;

typedef enum pd_block_kind {
  PD_BLOCK_ROWS,        // keys, last uses, and each key's row, as in row_format.h
  PD_BLOCK_CANDIDATES,  // keys, last uses and sightings
  PD_BLOCK_KEPT,        // keys that have not changed since the scan before
} pd_block_kind;

// A scan is a run of blocks. Each is this head, and then its arrays, one after another.
typedef struct pd_block_head {
  uint32_t kind, count;
} pd_block_head;

#define PD_MAX_BLOCK_BYTES PD_MIB  // of the arrays together

static inline uint32_t pd_save_crc32(uint32_t so_far, pd_bytes bytes) {
  return bytes.size ? crc32_gzip_refl(so_far, (const unsigned char *)bytes.data, bytes.size) : so_far;
}
