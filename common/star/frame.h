// Star's wire format. Star carries the RunGraph call of paramd.proto on a plain TCP connection, or inside a
// TLS 1.3 session. Many calls share a connection. All numbers are little-endian. The idea comes from
// DeepRec's StarServer, but the format is paramd's own, and the two do not interoperate.
//
// The client has 10 s to send a pd_star_hello, and gets a pd_star_greeting. Frames follow. Each is a
// pd_star_header, then a protobuf message that is called its meta, and then a payload, which only CHUNK has.
// A client opens a call with RUN, under a number that none of its open calls has. It sends the feeds in CHUNK
// frames, and then START. The daemon sends the fetches in CHUNK frames, and then DONE, which frees the
// number. The meta of DONE has the gRPC code in field 1, the message in field 2, and in field 3 the step id
// that a successful run took from a sequence.
//
// Frames of different calls may interleave. The daemon sends chunks of at most 1 MiB and lets calls take
// turns, so a small call overtakes a large one, while large calls of like size go one after another. A client
// should do the same, because a daemon that is short of memory stops reading the whole connection at a feed's
// first chunk. A client must also read answers while it sends, since unread ones hold up its later calls.
//
// A mistake in a request ends that call with DONE, perhaps before all of it has been sent, and the daemon
// drops the call's remaining frames. A frame that breaks the format closes the connection, with a line in the
// log: an unknown type, too much meta, a payload where none belongs, a call that is opened twice, or a frame
// after START. When a connection closes, its calls are cancelled.
#pragma once

#include "common/native/chunk.h"

enum { PD_STAR_VERSION = 1, PD_STAR_MAX_META = 16 << 10 };
// A member of a replicated cluster asks for one of these as the version, and the connection then becomes a
// link between the two members: see server/replication/member/links.h.
enum { PD_STAR_LINK_FOR_HEARTBEATS = 0x8001, PD_STAR_LINK_FOR_DATA = 0x8002 };
#define PD_STAR_MAGIC \
  { 'P', 'D', 'S', 'T' }

// The client speaks first.
typedef struct pd_star_hello {
  char magic[4];
  uint16_t lowest_version, highest_version;
} pd_star_hello;

typedef struct pd_star_greeting {
  char magic[4];
  uint16_t version;  // 0: there is none in common, and the daemon closes
  uint16_t reserved;
  uint64_t incarnation;  // as in GetStatus, so that a client knows it has reached the same daemon
} pd_star_greeting;

typedef enum pd_star_type {
  PD_STAR_RUN = 1,    // meta: a RunGraphRequest without feeds
  PD_STAR_CHUNK = 2,  // meta: a TensorChunk without data, which is the payload
  PD_STAR_START = 3,  // all feeds have been sent
  PD_STAR_CANCEL = 4,
  PD_STAR_DONE = 5,  // meta: the status, or the id that the run took from a sequence
  PD_STAR_PEER = 6,  // between the members of a collective group, in both directions
} pd_star_type;

// Followed by the meta and then the payload.
typedef struct pd_star_header {
  uint8_t type;
  uint8_t reserved;
  uint16_t meta_size;
  uint32_t call;
  uint32_t payload_size;
} pd_star_header;

_Static_assert(sizeof(pd_star_hello) == 8 && sizeof(pd_star_greeting) == 16 && sizeof(pd_star_header) == 12,
               "these go on the wire as they are");

void pd_star_write_signal(pd_writer *writer, pd_star_type type, uint32_t call);  // START or CANCEL
void pd_star_write_run(pd_writer *writer, uint32_t call, const pd_run_head *head);
void pd_star_write_done(pd_writer *writer, uint32_t call, const pd_status *status);

void pd_star_write_stepped(pd_writer *writer, uint32_t call, int64_t step_id);  // a DONE without an error

// The caller writes the payload next.
void pd_star_write_peer(pd_writer *writer, pd_bytes meta, size_t payload_size);

// All of its chunks. The writer borrows content that has no owner.
void pd_star_write_tensor(pd_writer *writer, uint32_t call, pd_outgoing *tensor);

// The status in a DONE frame's meta.
PD_MUST_USE pd_status *pd_star_read_done(pd_bytes meta);
int64_t pd_star_read_step_id(pd_bytes meta);
