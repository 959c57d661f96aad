#include "server/service/tables/request.h"

#include <inttypes.h>

#include "common/embedding/applied.h"
#include "common/embedding/keys.h"
#include "common/tensor/narrowing.h"
#include "server/store/embedding/change.h"

// A TableCall has no field that grows, apart from names.
#define MAX_MESSAGE_BYTES (64 * PD_KIB)

// ---- Methods ----

// What a method's call has besides the method.
enum {
  ONE_ENTRY = 1 << 0,
  ANY_ENTRIES = 1 << 1,
  KEYS = 1 << 2,
  BAGS = 1 << 3,       // if the caller wishes
  GRADIENTS = 1 << 4,  // in `rows`
  TEAM = 1 << 5,
  OTHER = 1 << 6,
};

static const unsigned method_has[PD_TABLE_METHOD_COUNT] = {
    [PD_TABLE_METHOD(READ)] = ANY_ENTRIES | KEYS | BAGS,
    [PD_TABLE_METHOD(PULL)] = ANY_ENTRIES | KEYS | BAGS,
    [PD_TABLE_METHOD(PUSH)] = ANY_ENTRIES | KEYS | BAGS | GRADIENTS,
    [PD_TABLE_METHOD(JOIN)] = TEAM,
    [PD_TABLE_METHOD(STAGE)] = ANY_ENTRIES | KEYS | GRADIENTS | TEAM,
    [PD_TABLE_METHOD(COMMIT)] = ANY_ENTRIES | TEAM,
    [PD_TABLE_METHOD(DISCARD)] = TEAM,
    [PD_TABLE_METHOD(IMPORT)] = ONE_ENTRY | KEYS,
    [PD_TABLE_METHOD(EXPORT)] = ONE_ENTRY,
    [PD_TABLE_METHOD(REMOVE)] = ONE_ENTRY | KEYS,
    [PD_TABLE_METHOD(SWEEP)] = ONE_ENTRY,
    [PD_TABLE_METHOD(CONFIGURE)] = ONE_ENTRY,
    [PD_TABLE_METHOD(CLONE)] = ONE_ENTRY | OTHER,
    [PD_TABLE_METHOD(SWAP)] = ONE_ENTRY | OTHER,
    [PD_TABLE_METHOD(CHECK)] = ANY_ENTRIES,
    [PD_TABLE_METHOD(DESCRIBE)] = 0,
    [PD_TABLE_METHOD(CREATE)] = OTHER,
    [PD_TABLE_METHOD(DELETE)] = OTHER,
    [PD_TABLE_METHOD(ACCEPT_LOSS)] = OTHER,
    [PD_TABLE_METHOD(SAVE)] = 0,
    [PD_TABLE_METHOD(FOLLOW)] = 0,
    [PD_TABLE_METHOD(MAP)] = 0,
    [PD_TABLE_METHOD(VARIABLE)] = 0,
};

#define METHOD_NAME(NAME, Name, name) [PD_TABLE_METHOD(NAME)] = "Table" #Name,

const char *pd_table_method_name(int method) {
  static const char *const names[PD_TABLE_METHOD_COUNT] = {PD_FOR_EACH_TABLE_METHOD(METHOD_NAME)};
  return method >= 0 && method < PD_TABLE_METHOD_COUNT ? names[method] : NULL;
}

// ---- Feeds ----

#define FEED_FORM(name, dtype, element) \
  { {name, sizeof(name) - 1}, dtype, sizeof(element) }

const pd_table_feed_form pd_table_feed_forms[PD_TABLE_FEED_COUNT] = {
    [PD_FEED_CALL] = FEED_FORM(PD_TABLES_CALL, PD_UINT8, uint8_t),
    [PD_FEED_ENTRIES] = FEED_FORM(PD_TABLES_ENTRIES, PD_UINT8, uint8_t),
    [PD_FEED_NAMES] = FEED_FORM(PD_TABLES_NAMES, PD_UINT8, uint8_t),
    [PD_FEED_KEYS] = FEED_FORM(PD_TABLES_KEYS, PD_INT64, int64_t),
    [PD_FEED_ROWS] = FEED_FORM(PD_TABLES_ROWS, PD_FLOAT32, float),
    [PD_FEED_SPLITS] = FEED_FORM(PD_TABLES_SPLITS, PD_INT64, int64_t),
    [PD_FEED_WEIGHTS] = FEED_FORM(PD_TABLES_WEIGHTS, PD_FLOAT32, float),
    [PD_FEED_AGES] = FEED_FORM(PD_TABLES_AGES, PD_INT64, int64_t),
    [PD_FEED_SIGHTINGS] = FEED_FORM(PD_TABLES_SIGHTINGS, PD_INT64, int64_t),
    [PD_FEED_COMPANIONS] = FEED_FORM(PD_TABLES_COMPANIONS, PD_UINT8, uint8_t),
    [PD_FEED_SAVE] = FEED_FORM(PD_TABLES_SAVE, PD_UINT8, uint8_t),
    [PD_FEED_FOLLOW] = FEED_FORM(PD_TABLES_FOLLOW, PD_UINT8, uint8_t),
    [PD_FEED_VARIABLE] = FEED_FORM(PD_TABLES_VARIABLE, PD_UINT8, uint8_t),
    [PD_FEED_VALUE] = FEED_FORM(PD_TABLES_VALUE, PD_DTYPE_INVALID, uint8_t),
    [PD_FEED_INDICES] = FEED_FORM(PD_TABLES_INDICES, PD_INT64, int64_t),
};

pd_status *pd_table_request_feed(pd_table_request *request, const pd_chunk *chunk, size_t size,
                                 char **out_space) {
  pd_bytes name = pd_short_tensor_name(chunk->name);
  int feed = 0;
  while (feed < PD_TABLE_FEED_COUNT && !pd_bytes_equal(name, pd_table_feed_forms[feed].name)) feed++;
  PD_REQUIRE(feed < PD_TABLE_FEED_COUNT, "a table call has no such feed");
  pd_assembly *assembly = &request->feeds[feed];
  if (!assembly->started || pd_chunk_is_first(chunk)) {
    PD_TRY(pd_assembly_begin(assembly, chunk, size, &request->arena));
    PD_REQUIRE(!assembly->dead, "it is dead");
    pd_dtype wanted = pd_table_feed_forms[feed].dtype;
    PD_REQUIRE(!wanted || assembly->dtype == wanted, "it has type %s, and a table call takes %s",
               pd_dtype_name(assembly->dtype), pd_dtype_name(wanted));
  }
  return pd_assembly_claim(assembly, size, out_space);
}

const void *pd_table_feed_data(const pd_table_request *request, pd_table_feed feed) {
  return request->feeds[feed].data;
}

size_t pd_table_feed_count(const pd_table_request *request, pd_table_feed feed) {
  return request->feeds[feed].size / pd_table_feed_forms[feed].element_size;
}

static pd_status *check_feeds_are_whole(const pd_table_request *request) {
  for (int feed = 0; feed < PD_TABLE_FEED_COUNT; feed++) {
    const pd_assembly *assembly = &request->feeds[feed];
    PD_REQUIRE(assembly->claimed == assembly->size, "the feed '%s' has %zu of its %zu bytes",
               pd_table_feed_forms[feed].name.data, assembly->claimed, assembly->size);
  }
  return NULL;
}

void pd_table_request_clear(pd_table_request *request) {
  for (int feed = 0; feed < PD_TABLE_FEED_COUNT; feed++) pd_tensor_release(request->feeds[feed].storage);
  pd_arena_clear(&request->arena);
}

// ---- The message ----

static pd_status *parse_message(pd_table_request *request, const Paramd__V1__TableCall **out_message) {
  const pd_assembly *feed = &request->feeds[PD_FEED_CALL];
  PD_REQUIRE(feed->size, "the feed '" PD_TABLES_CALL "' is missing");
  PD_REQUIRE(feed->size <= MAX_MESSAGE_BYTES,
             "the feed '" PD_TABLES_CALL "' has %zu bytes, and the limit is %zu", feed->size,
             MAX_MESSAGE_BYTES);
  const Paramd__V1__TableCall *message;
  PD_TRY(pd_message_parse(&paramd__v1__table_call__descriptor,
                          pd_reader_of((pd_bytes){feed->data, feed->size}), &request->arena, &message));
  if (!pd_table_method_name((int)message->method))
    return pd_error(PD_UNIMPLEMENTED, "this daemon has no table method %d", (int)message->method);
  *out_message = message;
  return NULL;
}

static pd_status *check_name(const char *what, size_t size) {
  PD_REQUIRE(size >= 1 && size <= PD_MAX_TABLE_NAME, "the name of a %s must have from 1 to %d bytes, not %zu",
             what, PD_MAX_TABLE_NAME, size);
  return NULL;
}

static pd_status *check_team(const Paramd__V1__TableCall *message) {
  const Paramd__V1__TableTeam *team = message->team;
  PD_REQUIRE(team, "the call has no `team`");
  PD_TRY(check_name("team", team->name.len));
  PD_REQUIRE(team->size >= 1 && team->size <= PD_MAX_TEAM_SIZE,
             "a team must have from 1 to %d ranks, not %" PRIu32, PD_MAX_TEAM_SIZE, team->size);
  PD_REQUIRE(team->rank < team->size, "there is no rank %" PRIu32 " in a team of %" PRIu32, team->rank,
             team->size);
  PD_REQUIRE(team->timeout_ms >= 0, "the team's timeout_ms is negative");
  if (message->method == PD_TABLE_METHOD(JOIN)) {
    PD_REQUIRE(team->nonce, "the team's nonce is 0");
  } else {
    PD_REQUIRE(team->id, "the team's id is 0: join first");
  }
  return NULL;
}

static pd_status *check_message(const Paramd__V1__TableCall *message) {
  unsigned has = method_has[message->method];
  if (has & TEAM) PD_TRY(check_team(message));
  PD_REQUIRE(message->other || !(has & OTHER), "the call has no `other`");
  if (message->other) {
    PD_TRY(check_name("table", message->other->name.len));
    PD_REQUIRE(message->other->lease_ms >= 0, "lease_ms is negative");
  }
  PD_REQUIRE(message->step >= 0 && message->step <= PD_MAX_EMBEDDING_STEP,
             "step must be from 0 to %" PRId64 ", not %" PRId64, PD_MAX_EMBEDDING_STEP, message->step);
  return NULL;
}

// ---- Entries ----

pd_status *pd_status_at_shard(pd_status *status, pd_bytes name, uint32_t shard, uint32_t shard_count) {
  if (pd_status_names_table(status, name))
    return pd_status_prefix(status, "shard %" PRIu32 " of %" PRIu32, shard, shard_count);
  return pd_status_prefix(status, "the embedding table '%.*s', shard %" PRIu32 " of %" PRIu32,
                          PD_BYTES_ARGS(name), shard, shard_count);
}

static pd_status *check_entry(const pd_table_entry *entry, int method) {
  unsigned has = method_has[method];
  uint32_t allowed_flags = PD_ENTRY_IS_REPEAT;
  if (has & BAGS) allowed_flags |= PD_ENTRY_HAS_BAGS;
  if (entry->flags & PD_ENTRY_HAS_BAGS) allowed_flags |= PD_ENTRY_HAS_WEIGHTS;
  if (method == PD_TABLE_METHOD(STAGE)) allowed_flags |= PD_ENTRY_IS_ABSENT;
  if (method == PD_TABLE_METHOD(PUSH) || method == PD_TABLE_METHOD(COMMIT))
    allowed_flags |= PD_ENTRY_IS_TRIAL;
  if (has & (BAGS | GRADIENTS))
    allowed_flags |= entry->flags & PD_ENTRY_AS_FLOAT16 ? PD_ENTRY_AS_FLOAT16 : PD_ENTRY_AS_BFLOAT16;
  PD_REQUIRE(!(entry->flags & ~allowed_flags), "the flags 0x%" PRIx32 " do not fit the method %s",
             entry->flags, pd_table_method_name(method));
  PD_REQUIRE((entry->dim || method == PD_TABLE_METHOD(CHECK)) && entry->dim <= PD_EMBEDDING_MAX_DIM,
             "dim must be from 1 to %d, not %" PRIu32, PD_EMBEDDING_MAX_DIM, entry->dim);
  PD_REQUIRE(entry->key_count <= PD_MAX_BATCH_KEYS && entry->bag_count <= PD_MAX_BATCH_KEYS,
             "a call takes at most %zu keys or bags for a table", PD_MAX_BATCH_KEYS);
  PD_REQUIRE(!entry->key_count || has & KEYS, "the method %s takes no keys", pd_table_method_name(method));
  PD_REQUIRE(!entry->key_count || !(entry->flags & PD_ENTRY_IS_ABSENT), "it is absent, and yet has keys");
  PD_REQUIRE(!entry->bag_count || entry->flags & PD_ENTRY_HAS_BAGS, "it has a bag_count without the flag");
  PD_REQUIRE(entry->step_heard >= 0 && entry->step_heard <= PD_MAX_EMBEDDING_STEP,
             "step_heard must be from 0 to %" PRId64 ", not %" PRId64, PD_MAX_EMBEDDING_STEP,
             entry->step_heard);
  return NULL;
}

// What the entries have not taken yet of each feed.
typedef struct feed_rest {
  const char *data;
  size_t size;
} feed_rest;

// Stores at `out_elements` a pointer to the next `count` elements of the feed.
PD_INLINE pd_status *take(feed_rest *rests, pd_table_feed feed, size_t count, const void **out_elements) {
  size_t size = count * pd_table_feed_forms[feed].element_size;
  PD_REQUIRE(size <= rests[feed].size, "the feed '%s' is too short", pd_table_feed_forms[feed].name.data);
  *out_elements = rests[feed].data;
  if (size) rests[feed] = (feed_rest){rests[feed].data + size, rests[feed].size - size};
  return NULL;
}

// The limits on entries, keys and `dim` keep all sums below 2^64.
static pd_status *decode_entry(pd_table_request *request, feed_rest *rests, pd_shard_request *shard) {
  const pd_table_entry *entry = shard->entry;
  int method = (int)request->message->method;
  PD_TRY(check_entry(entry, method));
  const void *keys, *splits = NULL, *weights = NULL, *gradients;
  PD_TRY(take(rests, PD_FEED_KEYS, entry->key_count, &keys));
  if (entry->flags & PD_ENTRY_HAS_BAGS) {
    PD_TRY(take(rests, PD_FEED_SPLITS, (size_t)entry->bag_count + 1, &splits));
    PD_TRY(pd_check_bag_splits(splits, entry->bag_count, entry->key_count));
  }
  if (entry->flags & PD_ENTRY_HAS_WEIGHTS) PD_TRY(take(rests, PD_FEED_WEIGHTS, entry->key_count, &weights));
  PD_REQUIRE(!((entry->flags ^ request->shards[0].entry->flags) & PD_ENTRY_IS_TRIAL),
             "either all entries of a call are trials, or none is");
  size_t value_count = pd_entry_row_count(entry) * entry->dim,
         floats = pd_wire_words(entry->flags, value_count);
  if (method_has[method] & GRADIENTS) PD_TRY(take(rests, PD_FEED_ROWS, floats, &gradients));
  if (method_has[method] & GRADIENTS && entry->flags & PD_ENTRY_IS_NARROW && value_count) {
    shard->widened = pd_arena_alloc(&request->arena, value_count, sizeof(float));
    if (!shard->widened) return pd_out_of_memory();
  }
  shard->keys = keys;
  shard->splits = splits;
  shard->weights = weights;
  shard->first_float = request->row_floats;
  request->row_floats += floats;
  // A narrow row still costs a cache line.
  size_t row_bytes = PD_MAX(entry->dim * sizeof(float), PD_CACHE_LINE);
  request->work_bytes += ((size_t)entry->key_count + entry->bag_count + 1) * row_bytes;
  return NULL;
}

static pd_status *count_entries(const pd_table_request *request, size_t *out_count) {
  size_t size = request->feeds[PD_FEED_ENTRIES].size, count = size / sizeof(pd_table_entry);
  PD_REQUIRE(size % sizeof(pd_table_entry) == 0,
             "the feed '" PD_TABLES_ENTRIES "' has %zu bytes, and each entry needs %zu", size,
             sizeof(pd_table_entry));
  unsigned has = method_has[request->message->method];
  const char *method = pd_table_method_name((int)request->message->method);
  PD_REQUIRE(count <= PD_MAX_TABLE_ENTRIES, "the call has %zu entries, and the limit is %d", count,
             PD_MAX_TABLE_ENTRIES);
  PD_REQUIRE(count == 1 || !(has & ONE_ENTRY), "the method %s takes one entry, not %zu", method, count);
  PD_REQUIRE(count == 0 || has & (ONE_ENTRY | ANY_ENTRIES), "the method %s takes no entries", method);
  *out_count = count;
  return NULL;
}

// Whether the entries leave this feed to the method. How much an import needs depends on the table.
static bool is_left_to_method(int method, int feed) {
  switch (method) {
    case PD_TABLE_METHOD(IMPORT):
      return feed == PD_FEED_ROWS || feed == PD_FEED_AGES || feed == PD_FEED_SIGHTINGS;
    case PD_TABLE_METHOD(PUSH):
    case PD_TABLE_METHOD(COMMIT): return feed == PD_FEED_COMPANIONS;
    case PD_TABLE_METHOD(SAVE): return feed == PD_FEED_SAVE;
    case PD_TABLE_METHOD(FOLLOW): return feed == PD_FEED_FOLLOW;
    case PD_TABLE_METHOD(VARIABLE):
      return feed == PD_FEED_VARIABLE || feed == PD_FEED_VALUE || feed == PD_FEED_INDICES;
    default: return false;
  }
}

static pd_status *check_nothing_is_left(const pd_table_request *request, const feed_rest *rests) {
  size_t companion_bytes = rests[PD_FEED_COMPANIONS].size, each = sizeof(pd_applied_range);
  PD_REQUIRE(companion_bytes % each == 0 && companion_bytes / each <= PD_MAX_TABLE_ENTRIES,
             "the feed '" PD_TABLES_COMPANIONS "' cannot have %zu bytes", companion_bytes);
  for (int feed = PD_FEED_NAMES; feed < PD_TABLE_FEED_COUNT; feed++) {
    if (is_left_to_method((int)request->message->method, feed)) continue;
    PD_REQUIRE(!rests[feed].size, "the feed '%s' has %zu bytes more than the entries need",
               pd_table_feed_forms[feed].name.data, rests[feed].size);
  }
  return NULL;
}

static pd_status *decode_entries(pd_table_request *request) {
  size_t count;
  PD_TRY(count_entries(request, &count));
  request->shards = pd_arena_alloc(&request->arena, count, sizeof *request->shards);
  if (!request->shards) return pd_out_of_memory();
  feed_rest rests[PD_TABLE_FEED_COUNT];
  for (int feed = 0; feed < PD_TABLE_FEED_COUNT; feed++)
    rests[feed] = (feed_rest){request->feeds[feed].data, request->feeds[feed].size};
  const pd_table_entry *entries = pd_table_feed_data(request, PD_FEED_ENTRIES);
  for (size_t i = 0; i < count; i++) {
    pd_shard_request *shard = &request->shards[i];
    const void *name;
    PD_TRY(check_name("table", entries[i].name_size));
    PD_TRY(take(rests, PD_FEED_NAMES, entries[i].name_size, &name));
    shard->entry = &entries[i];
    shard->name = (pd_bytes){name, entries[i].name_size};
    PD_TRY(pd_status_at_entry(decode_entry(request, rests, shard), shard));
  }
  PD_TRY(check_nothing_is_left(request, rests));
  request->shard_count = count;
  return NULL;
}

void pd_shard_request_widen(const pd_table_request *request, const pd_shard_request *shard) {
  if (!shard->widened) return;
  const float *rows = pd_table_feed_data(request, PD_FEED_ROWS);
  pd_narrowing_of(pd_wire_dtype(shard->entry->flags))
      ->widen(shard->widened, (const uint16_t *)(rows + shard->first_float),
              pd_entry_row_count(shard->entry) * shard->entry->dim);
}

pd_status *pd_table_request_decode(pd_table_request *request) {
  PD_TRY(check_feeds_are_whole(request));
  const Paramd__V1__TableCall *message;
  PD_TRY(parse_message(request, &message));
  PD_TRY(check_message(message));
  request->message = message;
  return decode_entries(request);
}
