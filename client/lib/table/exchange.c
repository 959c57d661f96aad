// Running a fan-out: what the handles tell the shards, and what they learn from the answers.
#include "client/lib/table/fanout.h"
#include "common/base/system.h"

enum { TIDYING_TIMEOUT_MS = 1000, FAREWELL_TIMEOUT_MS = 10000, MAX_DIM = 1 << 16 };

pd_patience pd_patience_of(int64_t timeout_ms) {
  int64_t deadline = timeout_ms ? pd_now() + PD_MIN(timeout_ms, INT32_MAX) * PD_MILLISECOND : INT64_MAX;
  return (pd_patience){pd_scope_current(), timeout_ms, deadline, .is_interruptible = true};
}

pd_patience pd_patience_for_tidying(void) {
  return (pd_patience){.timeout_ms = TIDYING_TIMEOUT_MS,
                       .deadline = pd_now() + TIDYING_TIMEOUT_MS * PD_MILLISECOND};
}

// ---- Before sending ----

static bool moves_position(pd_wire_method method) {
  switch (method) {
    case PD_METHOD(PUSH):
    case PD_METHOD(COMMIT):
    case PD_METHOD(IMPORT):
    case PD_METHOD(REMOVE):
    case PD_METHOD(SWEEP):
    case PD_METHOD(CONFIGURE):
    case PD_METHOD(SWAP): return true;
    default: return false;
  }
}

// What the entries of all of a table's shards have in common.
static pd_table_entry common_entry_locked(const pd_fanout *fanout, pd_target *target) {
  pd_sharded_table *table = target->table;
  pd_table_entry entry = {.table_id = table->id,
                          .sender = fanout->sender,
                          .number = fanout->number,
                          .floor = fanout->floor,
                          .shard_count = table->shard_count,
                          .dim = (uint32_t)table->dim,
                          .name_size = (uint32_t)table->name_size,
                          .learning_rate = target->learning_rate,
                          .factor = target->factor};
  for (uint32_t shard = 0; !target->has_step_heard && shard < table->shard_count; shard++)
    target->step_heard = PD_MAX(target->step_heard, table->shards[shard].step);
  target->has_step_heard = true;
  entry.step_heard = target->step_heard;
  bool needs_number = target->method == PD_METHOD(PULL) || moves_position(target->method);
  if (needs_number && !fanout->sender && !fanout->is_trial) {
    pd_list_append(&table->open_numbers, &target->open_number.link);
    entry.sender = table->sender;
    entry.number = target->open_number.number = ++table->last_number;
    entry.floor = PD_CONTAINER_OF(table->open_numbers.first, pd_open_number, link)->number;
  }
  return entry;
}

static void write_entries(const pd_fanout *fanout, pd_target *target) {
  pd_sharded_table *table = target->table;
  pthread_mutex_lock(&table->mutex);
  pd_table_entry entry = common_entry_locked(fanout, target);
  if (target->companion)
    *target->companion =
        (pd_applied_range){entry.table_id, entry.sender, entry.floor, entry.number, entry.number};
  for (uint32_t shard = 0; shard < table->shard_count; shard++) {
    const pd_section *section = &target->sections[shard];
    if (!section->is_needed) continue;
    entry.shard = shard;
    entry.seen = table->shards[shard].seen;
    entry.seen_next = table->shards[shard + 1 == table->shard_count ? 0 : shard + 1].seen;
    entry.key_count = (uint32_t)section->key_count;
    entry.bag_count = (uint32_t)section->bag_count;
    entry.flags = section->flags | (fanout->is_trial ? PD_ENTRY_IS_TRIAL : 0);
    section->request->entries[section->index] = entry;
  }
  if (target->method == PD_METHOD(CHECK)) table->has_unwitnessed_change = false;
  pthread_mutex_unlock(&table->mutex);
}

void pd_request_forget_outcome(pd_daemon_request *request) {
  pd_status_release(request->status);
  pd_status_release(request->setback);
  pd_result_free(request->result);
  request->status = request->setback = NULL;
  request->result = NULL;
  request->answer = NULL;
}

// Forgets any earlier run, and makes the call message the first feed.
static pd_status *prepare_request(pd_daemon_request *request) {
  pd_request_forget_outcome(request);
  request->failed_attempts = 0;
  Paramd__V1__TableCall call = request->call;
  if (request->cluster && !request->sizes.entries && !call.other) {
    call.partitions = &request->shard;
    call.n_partitions = 1;
  }
  Paramd__V1__TableTeam team;
  if (request->cluster && call.team) {
    team = *call.team;
    team.partition = request->shard;
    call.team = &team;
  }
  size_t size = protobuf_c_message_get_packed_size(&call.base);
  uint8_t *bytes = pd_scratch_alloc(request->fanout->scratch, size, 1);
  if (!bytes) return pd_out_of_memory();
  protobuf_c_message_pack(&call.base, bytes);
  request->feed_lengths[0] = (int64_t)size;
  request->feeds[0] = (pd_value){PD_TABLES_CALL, PD_UINT8, 1, request->feed_lengths, bytes, size, false};
  return NULL;
}

// After it has succeeded, `conclude` must follow.
static pd_status *begin(pd_fanout *fanout, const pd_patience *patience) {
  PD_TRY(pd_fanout_check_narrow_gradients(fanout));
  for (size_t i = 0; i < fanout->request_count; i++) PD_TRY(prepare_request(fanout->requests[i]));
  PD_TRY(pd_scope_check(patience->scope));
  PD_TRY(pd_scope_new_inside(patience->scope, &fanout->scope));
  fanout->patience = *patience;
  fanout->unfinished = 1;
  fanout->first_failed = NULL;
  for (pd_target *target = fanout->targets; target; target = target->next) write_entries(fanout, target);
  for (size_t i = 0; i < fanout->request_count; i++) pd_request_pack_gradients(fanout->requests[i]);
  return NULL;
}

// ---- Answers ----

pd_status *pd_request_fetch(const pd_daemon_request *request, const char *name, size_t size,
                            const void **out_data) {
  const pd_value *value = pd_result_find(request->result, name);
  size_t found = value ? value->size : 0;
  if (found != size)
    return pd_error(PD_INTERNAL, "the daemon sent %zu bytes of %s instead of %zu", found, name, size);
  *out_data = value ? value->data : NULL;
  return NULL;
}

const pd_wire_shard *pd_request_shard(const pd_daemon_request *request) {
  return request->answer && request->answer->n_shards ? request->answer->shards[0] : NULL;
}

pd_status *pd_request_check_buffers(const pd_daemon_request *request) {
  for (size_t i = 0; i < request->spec.buffer_count; i++) {
    const void *in_place;
    PD_TRY(pd_request_fetch(request, request->buffers[i].name, request->buffers[i].capacity, &in_place));
  }
  return NULL;
}

static pd_status *read_answer(pd_daemon_request *request) {
  static const Paramd__V1__TableAnswer empty = PARAMD__V1__TABLE_ANSWER__INIT;
  if (!request->result) {
    request->answer = &empty;  // Its pieces have filled its buffers.
    return NULL;
  }
  if (request->sizes.entries) PD_TRY(pd_request_check_buffers(request));
  pd_request_unpack_rows(request);
  const Paramd__V1__TableAnswer *answer = &empty;
  const pd_value *value = pd_result_find(request->result, PD_TABLES_ANSWER);
  if (value) {
    PD_TRY(pd_message_parse(&paramd__v1__table_answer__descriptor,
                            pd_reader_of((pd_bytes){value->data, value->size}), &request->fanout->answers,
                            &answer));
  }
  for (size_t i = 0; i < answer->n_shards; i++) {
    const pd_wire_settings *settings = answer->shards[i]->settings;
    if (!settings || settings->dim < 1 || settings->dim > MAX_DIM)
      return pd_error(PD_INTERNAL, "the daemon described a shard without sound settings");
  }
  request->answer = answer;
  return NULL;
}

static void take_receipts(pd_target *target) {
  pd_sharded_table *table = target->table;
  // A follower's positions are of no use, since the next call may go to another.
  if (table->followers.count && target->method == PD_METHOD(READ)) return;
  pthread_mutex_lock(&table->mutex);
  for (uint32_t shard = 0; shard < table->shard_count; shard++) {
    const pd_section *section = &target->sections[shard];
    if (!section->is_needed || !section->request->answer) continue;
    pd_sharded_hear_locked(table, shard, &section->request->receipts[section->index]);
    table->has_unwitnessed_change |= moves_position(target->method);
  }
  if (target->open_number.link.linked) pd_list_remove(&table->open_numbers, &target->open_number.link);
  pthread_mutex_unlock(&table->mutex);
}

static bool concerns_whole_call(const pd_status *status) {
  pd_code code = pd_status_code(status);
  return code == PD_UNAVAILABLE || code == PD_DEADLINE_EXCEEDED || code == PD_CANCELLED;
}

// A daemon that refuses an entry says which table and shard that is.
static bool names_its_shard(const pd_daemon_request *request, const pd_status *status) {
  return request->table_name && pd_status_names_table(status, pd_bytes_of(request->table_name));
}

// Consumes `status`.
static pd_status *blame_partition(const pd_daemon_request *request, pd_status *status) {
  pd_address_text buffer;
  const char *address = request->member ? pd_address_format(&request->member->address, &buffer) : "";
  // When the member refuses one entry of many, it says which.
  bool has_many = request->sizes.entries > 1 && pd_method_spans_partitions(request->call.method);
  bool says_which = (has_many && !concerns_whole_call(status)) || names_its_shard(request, status);
  if (request->is_pinned || (request->member && says_which))
    return pd_status_prefix(status, "the member at %s", address);
  const char *at = request->member ? ", at " : "";
  if (!request->table_name || request->sizes.entries > 1)
    return pd_status_prefix(status, "partition %u%s%s", request->shard, at, address);
  return pd_status_prefix(status, "partition %u of the table '%s'%s%s", request->shard, request->table_name,
                          at, address);
}

pd_status *pd_request_blame(const pd_daemon_request *request, pd_status *status) {
  if (!status) return NULL;
  if (request->cluster) return blame_partition(request, status);
  pd_address_text buffer;
  const char *address = pd_address_format(&pd_request_daemon(request)->address, &buffer);
  if (request->followers.count) return pd_status_prefix(status, "the follower at %s", address);
  if (names_its_shard(request, status)) return pd_status_prefix(status, "the daemon at %s", address);
  if (request->table_name && request->sizes.entries <= 1) {
    return pd_status_prefix(status, "shard %u of the table '%s', at %s", request->shard, request->table_name,
                            address);
  }
  // When the daemon refuses one table of many, it says which.
  if (!request->table_name || !concerns_whole_call(status))
    return pd_status_prefix(status, "the daemon at %s", address);
  return pd_status_prefix(status, "shard %u of the table '%s', and shards of %zu more, at %s", request->shard,
                          request->table_name, request->sizes.entries - 1, address);
}

// A loss of data goes before any other failure, since it needs the user's decision.
static pd_status *report_failure(const pd_fanout *fanout) {
  const pd_daemon_request *first = fanout->first_failed;
  if (first) return pd_request_blame(first, pd_status_retain(first->status));
  size_t failures = 0;
  for (size_t i = 0; i < fanout->request_count; i++) {
    const pd_daemon_request *request = fanout->requests[i];
    if (!request->status) continue;
    failures++;
    bool is_first_loss = pd_status_code(request->status) == PD_DATA_LOSS &&
                         (!first || pd_status_code(first->status) != PD_DATA_LOSS);
    if (!first || is_first_loss) first = request;
  }
  if (!first) return NULL;
  pd_status *status = pd_request_blame(first, pd_status_retain(first->status));
  return failures > 1 && !first->cluster ? pd_status_prefix(status, "%zu shards failed, first", failures)
                                         : status;
}

static pd_status *conclude(pd_fanout *fanout) {
  pd_scope_free(fanout->scope);
  for (size_t i = 0; i < fanout->request_count; i++) {
    pd_daemon_request *request = fanout->requests[i];
    if (!request->status && !request->is_skipped) request->status = read_answer(request);
  }
  for (pd_target *target = fanout->targets; target; target = target->next) take_receipts(target);
  return report_failure(fanout);
}

// ---- Running ----

static void count_down(pd_fanout *fanout) {
  if (atomic_fetch_sub(&fanout->unfinished, 1) != 1) return;
  if (fanout->done) {
    fanout->done(fanout->context, conclude(fanout), NULL);
  } else {
    sem_post(&fanout->finished);
  }
}

// A cluster's requests do not go over the user's client, but closing that must end them all the same.
static void on_client_closing(pd_cancel_hook *hook, pd_status *reason) {
  pd_scope *scope = pd_scope_retain(PD_CONTAINER_OF(hook, pd_daemon_request, on_closing)->fanout->scope);
  pd_cancel_fire(&scope->cancel, pd_status_retain(reason));
  pd_scope_free(scope);
}

// Closing also waits for their callbacks. It must not wait for a blocking call, in which a signal handler may
// be what closes the client.
static pd_status *tie_to_client(pd_daemon_request *request) {
  if (request->fanout->done) {
    PD_TRY(pd_client_begin_work(request->client));
    request->is_clients_work = true;
  }
  pd_cancel_add_or_run(&request->client->closing, &request->on_closing, on_client_closing);
  return NULL;
}

void pd_request_end(pd_daemon_request *request, pd_status *status, pd_result *result) {
  pd_fanout *fanout = request->fanout;
  request->status = status;
  request->result = result;
  if (request->whole) {
    pd_request_count_piece(request->whole);
    return;
  }
  if (fanout->done) request->has_ended = true;
  if (request->cluster) pd_cancel_remove(&request->client->closing, &request->on_closing);
  pd_daemon_request *none = NULL;
  if (status && fanout->stops_at_first_failure &&
      atomic_compare_exchange_strong(&fanout->first_failed, &none, request))
    pd_scope_cancel(fanout->scope);
  if (fanout->is_farewell) pd_client_count_farewell(request->client, -1);
  pd_client *waiting_client = request->is_clients_work ? request->client : NULL;
  request->is_clients_work = false;
  count_down(fanout);
  if (waiting_client) pd_client_end_work(waiting_client);
}

static void send_all(pd_fanout *fanout, pd_direct_runs *runs) {
  for (size_t i = 0; i < fanout->request_count; i++) {
    pd_daemon_request *request = fanout->requests[i];
    if (request->is_skipped) continue;
    fanout->unfinished++;
    if (fanout->is_farewell) pd_client_count_farewell(request->client, 1);
    pd_status *closed = request->cluster ? tie_to_client(request) : NULL;
    // Requests for each partition would take a member's direct connections by the dozen.
    bool is_one_of_many =
        request->cluster && fanout->request_count > 1 && !pd_method_spans_partitions(request->call.method);
    if (closed) {
      pd_request_end(request, closed, NULL);
    } else {
      pd_request_send(request, is_one_of_many ? NULL : runs);
    }
  }
  count_down(fanout);
}

static pd_status *run_once(pd_fanout *fanout, const pd_patience *patience) {
  PD_TRY(begin(fanout, patience));
  sem_init(&fanout->finished, 0, 0);
  pd_direct_runs runs;
  runs.count = 0;
  send_all(fanout, &runs);
  pd_fanout_wait(fanout, &runs);
  sem_destroy(&fanout->finished);
  return conclude(fanout);
}

pd_status *pd_fanout_run(pd_fanout *fanout, const pd_patience *patience) {
  fanout->is_trial = pd_fanout_needs_trial(fanout);
  if (fanout->is_trial) PD_TRY(run_once(fanout, patience));
  fanout->is_trial = false;
  return run_once(fanout, patience);
}

static pd_status *start_once(pd_fanout *fanout, const pd_patience *patience, pd_done_fn *done,
                             void *context) {
  PD_TRY(begin(fanout, patience));
  fanout->done = done;
  fanout->context = context;
  send_all(fanout, NULL);
  return NULL;
}

// What an asynchronous push keeps during its trial. It lives in the fan-out's scratch.
typedef struct awaited_push {
  pd_fanout *fanout;
  pd_patience patience;  // Its scope is retained, since the caller may let go of that.
  pd_done_fn *done;
  void *context;
} awaited_push;

static void push_after_trial(void *context, pd_status *status, PD_UNUSED pd_result *result) {
  awaited_push push = *(awaited_push *)context;
  push.fanout->is_trial = false;
  if (!status) status = start_once(push.fanout, &push.patience, push.done, push.context);
  pd_scope_free(push.patience.scope);
  if (status) push.done(push.context, status, NULL);
}

pd_status *pd_fanout_start(pd_fanout *fanout, const pd_patience *patience, pd_done_fn *done, void *context) {
  fanout->is_trial = pd_fanout_needs_trial(fanout);
  if (!fanout->is_trial) return start_once(fanout, patience, done, context);
  awaited_push *push = pd_scratch_alloc(fanout->scratch, 1, sizeof *push);
  if (!push) return pd_out_of_memory();
  *push = (awaited_push){fanout, *patience, done, context};
  pd_scope_retain(patience->scope);
  pd_status *status = start_once(fanout, patience, push_after_trial, push);
  if (status) pd_scope_free(patience->scope);
  return status;
}

static void end_farewell(void *fanout, pd_status *status, PD_UNUSED pd_result *result) {
  pd_status_release(status);
  pd_fanout_free(fanout);
}

void pd_fanout_send_farewell(pd_fanout *fanout, pd_status *prepared) {
  if (prepared) {
    end_farewell(fanout, prepared, NULL);
    return;
  }
  for (size_t i = 0; i < fanout->request_count; i++) {
    pd_daemon_request *request = fanout->requests[i];
    request->is_skipped = !request->cluster && pd_client_path(request->client) == PD_PATH_AUTO;
    request->table_name = NULL;  // Its handle may be freed before the request ends.
  }
  fanout->is_farewell = true;
  pd_patience patience = pd_patience_of(FAREWELL_TIMEOUT_MS);
  patience.scope = NULL;
  pd_status *status = pd_fanout_start(fanout, &patience, end_farewell, fanout);
  if (status) end_farewell(fanout, status, NULL);
}
