// libparamd: the C client of paramd. Build with `pkg-config --cflags --libs paramd`.
//
// Connect, register a graph with its feeds and fetches, and run it as often as you like.
//
// - Errors. A function that can fail returns a status. It is NULL on success, and otherwise yours to release.
// - Threads. Clients, subgraphs and calls may be used from any number of threads; a builder from one at a
//   time. Callbacks run on the library's threads. They may start calls, but must not block.
// - Restarts. A client reconnects by itself, and registers its graphs again when the daemon has lost them.
//   It never repeats a run that may have been applied: that fails with PD_UNAVAILABLE, and you decide. Calls
//   on embedding tables are repeated, and count once.
// - Waiting. A call waits for as long as the daemon is connected, unless a `timeout_ms` or a scope ends it.
//   A time-out covers the whole call: connecting, registering and every round trip.
// - Options. Zero a struct and set what you need, or pass NULL. `reserved` keeps room for later fields.
#ifndef PARAMD_H
#define PARAMD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#ifndef PD_OWN_SOURCE  // paramd's own sources have these from common/

// gRPC's and TensorFlow's codes.
typedef enum pd_code {
  PD_OK = 0,
  PD_CANCELLED = 1,
  PD_UNKNOWN = 2,
  PD_INVALID_ARGUMENT = 3,
  PD_DEADLINE_EXCEEDED = 4,
  PD_NOT_FOUND = 5,
  PD_ALREADY_EXISTS = 6,
  PD_PERMISSION_DENIED = 7,
  PD_RESOURCE_EXHAUSTED = 8,
  PD_FAILED_PRECONDITION = 9,
  PD_ABORTED = 10,
  PD_OUT_OF_RANGE = 11,
  PD_UNIMPLEMENTED = 12,
  PD_INTERNAL = 13,
  PD_UNAVAILABLE = 14,
  PD_DATA_LOSS = 15,
  PD_UNAUTHENTICATED = 16,
} pd_code;

// TensorFlow's numbers.
typedef enum pd_dtype {
  PD_DTYPE_INVALID = 0,
  PD_FLOAT32 = 1,
  PD_FLOAT64 = 2,
  PD_INT32 = 3,
  PD_UINT8 = 4,
  PD_INT16 = 5,
  PD_INT8 = 6,
  PD_STRING = 7,
  PD_COMPLEX64 = 8,
  PD_INT64 = 9,
  PD_BOOL = 10,
  PD_QINT8 = 11,
  PD_QUINT8 = 12,
  PD_QINT32 = 13,
  PD_BFLOAT16 = 14,
  PD_QINT16 = 15,
  PD_QUINT16 = 16,
  PD_UINT16 = 17,
  PD_COMPLEX128 = 18,
  PD_FLOAT16 = 19,
  PD_RESOURCE = 20,
  PD_UINT32 = 22,
  PD_UINT64 = 23,
} pd_dtype;

typedef struct pd_status pd_status;

// These three accept NULL. The message lives as long as the status.
pd_code pd_status_code(const pd_status *status);
const char *pd_status_message(const pd_status *status);
void pd_status_release(pd_status *status);

const char *pd_code_name(pd_code code);
const char *pd_dtype_name(int64_t dtype);

#endif  // PD_OWN_SOURCE

// ---- Values ----

// A named tensor, borrowed. `data` holds the elements in row-major order. For strings it holds all their
// lengths as protobuf varints, and then all their bytes.
typedef struct pd_value {
  const char *name;  // "x" means "x:0"
  pd_dtype dtype;
  int rank;
  const int64_t *shape;
  const void *data;
  size_t size;  // of `data`, in bytes
  bool dead;    // on a branch that was not taken; then only `name` counts
} pd_value;

// ---- Scopes ----

// One deadline, and one way to cancel, for all the calls that a thread starts while it is in the scope:
// pd_connect, pd_register, pd_deregister, runs and the calls on tables, blocking or not. They end with
// PD_DEADLINE_EXCEEDED or PD_CANCELLED, and may have been applied. Their clients and tables stay usable.
typedef struct pd_scope pd_scope;

// The time runs from now; 0: no limit. The new scope also ends with the one that this thread is in.
pd_status *pd_scope_new(int64_t timeout_ms, pd_scope **out_scope);

// Puts this thread in `scope`, or in none with NULL. Returns the scope that it was in, to go back to.
pd_scope *pd_scope_enter(pd_scope *scope);

// From any thread, but not from a signal handler. Calls that start in the scope later fail at once.
void pd_scope_cancel(pd_scope *scope);

// Once no thread is in it. Calls in flight go on. Accepts NULL.
void pd_scope_free(pd_scope *scope);

// For a program that handles signals on the thread that waits, as Python does. While this thread is blocked
// in a call on tables, it calls `is_interrupted` after each signal, and ten times a second. True ends the
// call with PD_CANCELLED. NULL asks nobody. Returns the thread's previous function.
typedef bool pd_interrupt_fn(void);
pd_interrupt_fn *pd_set_interrupt_check(pd_interrupt_fn *is_interrupted);

// ---- Clients ----

typedef struct pd_client pd_client;

typedef enum pd_path {
  PD_PATH_AUTO,  // Star if its port can be reached, else gRPC
  PD_PATH_STAR,
  PD_PATH_GRPC,
} pd_path;

// PEM files, which pd_connect reads. With all of it zeroed, the system's authorities are trusted.
typedef struct pd_tls_options {
  const char *ca_file;               // the authorities that may have signed the daemon's certificate
  const char *cert_file, *key_file;  // for a daemon that asks for the client's certificate
  const char *server_name;           // the name in the daemon's certificate, if it is not the target's host
  void *reserved[4];
} pd_tls_options;

typedef struct pd_client_options {
  pd_path path;
  int64_t connect_timeout_ms;  // how long to wait for the daemon, at first and after losing it; 0: 10 seconds
  bool lazy;                   // pd_connect returns at once, and the first call connects
  const pd_tls_options *tls;   // NULL: no TLS. Otherwise both paths use it.
  void *reserved[7];
} pd_client_options;

// `target` is the daemon's HOST:PORT. PD_UNAVAILABLE, with the reason, if it cannot be reached.
pd_status *pd_connect(const char *target, const pd_client_options *options, pd_client **out_client);

// The path that calls take now, or PD_PATH_AUTO while there is no connection.
pd_path pd_client_path(pd_client *client);

// The replicated cluster as this member sees it, in JSON: the "cluster" of the daemon's report. Free it with
// pd_cluster_report_free. PD_FAILED_PRECONDITION if the daemon is in no cluster.
pd_status *pd_cluster_report(pd_client *client, char **out_json);
void pd_cluster_report_free(char *json);

// Cancels the calls in flight and waits for their callbacks, so do not call it from one. Accepts NULL.
// The client's subgraphs and tables can then only be freed. What closing a table has started gets half a
// second to finish.
void pd_client_close(pd_client *client);

// The first half of pd_client_close, which must still follow. Other threads may go on using the client until
// then, and their calls fail with PD_CANCELLED.
void pd_client_shut_down(pd_client *client);

// ---- Building graphs ----

// Writes a TensorFlow GraphDef, with TensorFlow's op and attr names. The daemon checks it when it is
// registered. No function here fails: the first error is kept for pd_builder_graph_def. Names that they
// return live as long as the builder.
typedef struct pd_builder pd_builder;

pd_builder *pd_builder_new(void);  // NULL without memory, which the other functions accept
void pd_builder_free(pd_builder *builder);

// Adds the nodes of a binary GraphDef, such as one that TensorFlow wrote.
void pd_builder_add_graph_def(pd_builder *builder, const void *graph_def, size_t size);
void pd_builder_load(pd_builder *builder, const char *path);

// Adds a node and returns its name; a `name` of NULL makes one up. Inputs are "node", "node:1" or "^node", in
// a list that ends with NULL, such as PD_NAMES("a", "b"). The list itself may be NULL.
const char *pd_builder_node(pd_builder *builder, const char *name, const char *op, const char *const *inputs);
#define PD_NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

// These apply to the node that was added last. A rank or a size of -1 is unknown.
void pd_builder_device(pd_builder *builder, const char *device);
void pd_builder_attr_type(pd_builder *builder, const char *attr, pd_dtype dtype);
void pd_builder_attr_int(pd_builder *builder, const char *attr, int64_t value);
void pd_builder_attr_float(pd_builder *builder, const char *attr, float value);
void pd_builder_attr_bool(pd_builder *builder, const char *attr, bool value);
void pd_builder_attr_string(pd_builder *builder, const char *attr, const char *value);
void pd_builder_attr_shape(pd_builder *builder, const char *attr, int rank, const int64_t *shape);
void pd_builder_attr_tensor(pd_builder *builder, const char *attr, const pd_value *value);
void pd_builder_attr_types(pd_builder *builder, const char *attr, const pd_dtype *dtypes, size_t count);
void pd_builder_attr_ints(pd_builder *builder, const char *attr, const int64_t *values, size_t count);
void pd_builder_attr_strings(pd_builder *builder, const char *attr,
                             const char *const *values);  // ends with NULL

// Short forms: a node whose attr T is `dtype`; a Placeholder; a resource variable's handle; a Const named as
// its value is; and unnamed scalar constants.
const char *pd_builder_op(pd_builder *builder, const char *name, const char *op, pd_dtype dtype,
                          const char *const *inputs);
const char *pd_builder_placeholder(pd_builder *builder, const char *name, pd_dtype dtype, int rank,
                                   const int64_t *shape);
const char *pd_builder_variable(pd_builder *builder, const char *name, pd_dtype dtype, int rank,
                                const int64_t *shape);
const char *pd_builder_constant(pd_builder *builder, const pd_value *value);
const char *pd_builder_float(pd_builder *builder, float value);
const char *pd_builder_int(pd_builder *builder, int32_t value);

// The GraphDef so far, valid until the builder is changed or freed.
pd_status *pd_builder_graph_def(pd_builder *builder, const void **out_graph_def, size_t *out_size);

// ---- Subgraphs ----

// A graph that is registered on one daemon.
typedef struct pd_subgraph pd_subgraph;

typedef struct pd_subgraph_spec {
  pd_builder *builder;    // either this
  const void *graph_def;  // or a binary GraphDef
  size_t graph_def_size;
  // Each list ends with NULL, or is NULL. Every run must give all the feeds, and gets all the fetches.
  const char *const *feeds, *const *fetches, *const *targets;
  bool clear_devices;  // run every node on CPU:0, instead of refusing those that are placed on another task
  // For a graph with collective ops: any number but 0, the same on all members of the group. Each run then
  // takes the next step id of the sequence that they share. PD_ABORTED means that the sequence has changed
  // and nothing has run; all members get it once, and must agree again on where they are.
  int64_t collective_key;
  int64_t timeout_ms;  // of pd_register, and of pd_deregister; 0: none
  void *reserved[2];
} pd_subgraph_spec;

pd_status *pd_register(pd_client *client, const pd_subgraph_spec *spec, pd_subgraph **out_subgraph);

// A graph that somebody else registered. If the daemon does not have it, runs fail with PD_NOT_FOUND.
pd_status *pd_subgraph_open(pd_client *client, const char *handle, pd_subgraph **out_subgraph);

const char *pd_subgraph_handle(const pd_subgraph *subgraph);

// For a graph with a collective key, and a caller that joins a group which may be under way: its next run on
// that key ends the sequence unless that has just begun, so that all members get PD_ABORTED.
void pd_request_new_sequence(pd_subgraph *subgraph);

// Removes the graph from the daemon, for all of its users.
pd_status *pd_deregister(pd_subgraph *subgraph);

// Leaves the graph on the daemon, and calls in flight go on. Accepts NULL.
void pd_subgraph_free(pd_subgraph *subgraph);

// ---- Running ----

// The fetches of a run.
typedef struct pd_result pd_result;

size_t pd_result_count(const pd_result *result);
const pd_value *pd_result_at(const pd_result *result, size_t index);        // in the order of their arrival
const pd_value *pd_result_find(const pd_result *result, const char *name);  // NULL if there is none
void pd_result_free(pd_result *result);                                     // accepts NULL

// The id that the run took from its collective key's sequence, or 0.
int64_t pd_result_step_id(const pd_result *result);

// Memory of yours that a fetch is read straight into. A fetch that does not fit fails the call with
// PD_OUT_OF_RANGE, although the graph has run.
typedef struct pd_fetch_buffer {
  const char *name;
  void *data;
  size_t capacity;  // in bytes
} pd_fetch_buffer;

// All that it points to, the arrays included, must stay as it is until the run has finished.
typedef struct pd_run_spec {
  const pd_value *feeds;
  size_t feed_count;
  const pd_fetch_buffer *buffers;
  size_t buffer_count;
  int64_t timeout_ms;  // 0: none. A call that times out, or is cancelled, may have been applied.
  // With a `graph_count` other than 0, the daemon expects that many calls with this `step_id`, and their
  // _Send and _Recv nodes meet.
  int64_t step_id;
  int32_t graph_count;
  // Optional: called for each fetch as soon as it is whole. The value lives as long as the result.
  void (*on_fetch)(void *context, const pd_value *fetch);
  void *context;
  void *reserved[4];
} pd_run_spec;

// Blocks. `out_result` may be NULL, and is only set on success.
pd_status *pd_run(pd_subgraph *subgraph, const pd_run_spec *spec, pd_result **out_result);

typedef struct pd_call pd_call;

// Gets the spec's context, and owns the status or, on success, the result.
typedef void pd_done_fn(void *context, pd_status *status, pd_result *result);

// Either fails now and never calls `done`, or calls it exactly once, possibly before returning. `out_call`
// may be NULL; otherwise release the call when you no longer want to cancel it.
pd_status *pd_run_async(pd_subgraph *subgraph, const pd_run_spec *spec, pd_done_fn *done, pd_call **out_call);

// Ends the call soon with PD_CANCELLED, unless it has finished.
void pd_call_cancel(pd_call *call);
void pd_call_release(pd_call *call);  // accepts NULL

// ---- Embedding tables ----

// One table over several daemons: rows of floats under int64 keys, made on first use, with their optimizer on
// the daemon. A call sorts its keys by shard, sends each distinct key once, and asks the shards in parallel.
//
// A call rides out a lost connection or a restart, and is applied exactly once. If it fails after all, the
// error names the shard and its address, and the other shards may have applied it. PD_DATA_LOSS means that a
// shard has lost its state or gone back in time: restore its state, delete the table, or accept the loss.
//
// Wherever a function takes the clients of a table's daemons, they may instead be those of any members of a
// replicated cluster, in any order. Make them lazy if some may be down. The library then connects to all
// members as clients[0] does, and follows the cluster's map for as long as that client is open. A table has a
// shard for each of the cluster's partitions.
typedef struct pd_sharded_table pd_sharded_table;

// A new table then takes its seed from its name, and one that exists keeps its own.
#define PD_SEED_FROM_NAME INT64_MIN

// Start from pd_table_spec_init. The fields are the attrs of the op HashEmbeddingCreate.
typedef struct pd_table_spec {
  const char *name;
  int64_t dim;
  const char *initializer;  // "normal" or "uniform"
  int64_t seed;             // PD_SEED_FROM_NAME at first
  float init_mean, init_scale;
  const char *optimizer;  // "sgd", "adagrad", "rowwise_adagrad", "adam" or "ftrl"
  float initial_accumulator, epsilon, beta1, beta2, l1, l2;
  int64_t admit_after;  // a key gets its row in the training pull that sees it for this time
  int64_t max_age;      // a key that is unused for more pushes than this is dropped; 0: never
  int64_t max_bytes;    // of each shard; 0: no limit
  // Of opening the table, and of each call on it. With 0, a call fails only after an outage of 60 seconds.
  int64_t timeout_ms;
  float weight_decay;  // a pushed row's gradient first gains this times the row
  // How values are stored: "float32", "bfloat16", "float16", or "int8" for rows that are only set and read.
  const char *dtype;
  int64_t on_disk;  // 1 keeps only hot rows in memory, and the rest in each daemon's state directory
  void *reserved[5];
} pd_table_spec;

void pd_table_spec_init(pd_table_spec *spec, const char *name, int64_t dim);

// Shard i is on clients[i], so all users list the daemons in the same order. Makes the table if no
// daemon has it; PD_FAILED_PRECONDITION if it exists with another spec. An open that fails changes nothing.
pd_status *pd_sharded_table_open(pd_client *const *clients, size_t client_count, const pd_table_spec *spec,
                                 pd_sharded_table **out_table);

typedef struct pd_attach_options {
  uint64_t id;         // optional: no other table of that name will do
  int64_t timeout_ms;  // as in pd_table_spec
  bool read_only;      // Pulls then do not train, and changes are PD_FAILED_PRECONDITION.
  bool accept_loss;    // first do as pd_sharded_table_accept_loss does
  // Optional: if a member of this cluster answers, addresses that have gone to other daemons are ignored.
  uint64_t cluster_id;
  void *reserved[3];
} pd_attach_options;

// Opens a table that exists, with the settings that it has. PD_NOT_FOUND if no daemon has it.
// The clients may also be those of followers, which only serve reads. Calls then go to any one that works.
pd_status *pd_sharded_table_attach(pd_client *const *clients, size_t client_count, const char *name,
                                   const pd_attach_options *options, pd_sharded_table **out_table);

// A random number that the table got when it was made.
uint64_t pd_sharded_table_id(const pd_sharded_table *table);

// The id of its replicated cluster, or 0 on a fixed list.
uint64_t pd_sharded_table_cluster_id(const pd_sharded_table *table);

// Writes the addresses of that cluster's members as last heard, as many as fit, with commas between them and
// a terminator. Returns how many it has written.
size_t pd_sharded_table_members(const pd_sharded_table *table, char *out_text, size_t capacity);

// Its settings, as last heard from the daemons. The strings live as long as the table.
void pd_sharded_table_spec(pd_sharded_table *table, pd_table_spec *out_spec);

// The rows and gradients of this handle's later pulls, pushes and steps travel as `dtype`: "float32",
// "bfloat16" or "float16". They are rounded to the nearest, and one that would overflow is PD_OUT_OF_RANGE.
pd_status *pd_sharded_table_set_wire_dtype(pd_sharded_table *table, const char *dtype);

// Leaves the table on the daemons unless it is a temporary one of its own, and calls in flight go on. It
// never blocks, but may start a last call, so close a table before its clients. Accepts NULL.
void pd_sharded_table_close(pd_sharded_table *table);

// Deletes the table from the daemons, for all of its users. Close it afterwards.
pd_status *pd_sharded_table_destroy(pd_sharded_table *table);

// Deletes whatever these daemons have under the name, even if it cannot be opened. `out_found` may be NULL.
pd_status *pd_delete_table(pd_client *const *clients, size_t client_count, const char *name, bool *out_found);

// After PD_DATA_LOSS: goes on with the shards as they are now, and makes those that are missing anew, empty.
// The table's other users go on too.
pd_status *pd_sharded_table_accept_loss(pd_sharded_table *table);

// The keys of a pull or a push, whose array has a row of `dim` floats for each key or, with splits, each bag.
typedef struct pd_table_keys {
  const int64_t *keys;
  size_t count;
  const int64_t *splits;  // optional: bag b has the keys from splits[b] up to splits[b + 1]
  size_t bag_count;
  const float *weights;  // optional, with splits: one for each key
  bool mean;             // with splits: a bag's sum is divided by its number of keys
  pd_scope *scope;       // optional: the call is in this scope instead of the thread's
  void *reserved[3];
} pd_table_keys;

// Without `training`, the table does not change.
pd_status *pd_sharded_table_pull(pd_sharded_table *table, const pd_table_keys *keys, bool training,
                                 float *out_values);

// One step of the optimizer, with the gradients of a repeated key summed. If any is not finite, nothing
// changes.
pd_status *pd_sharded_table_push(pd_sharded_table *table, const pd_table_keys *keys, const float *gradients,
                                 float learning_rate);

// As pd_run_async; the result is NULL. The arrays must stay as they are until `done`. Calls in flight
// together may take effect in any order.
pd_status *pd_sharded_table_pull_async(pd_sharded_table *table, const pd_table_keys *keys, bool training,
                                       float *out_values, pd_done_fn *done, void *context);
pd_status *pd_sharded_table_push_async(pd_sharded_table *table, const pd_table_keys *keys,
                                       const float *gradients, float learning_rate, pd_done_fn *done,
                                       void *context);

pd_status *pd_sharded_table_remove(pd_sharded_table *table, const int64_t *keys, size_t count);

// Drops all keys that are older than `max_age`, and says how many had rows. `out_evictions` may be NULL.
pd_status *pd_sharded_table_sweep(pd_sharded_table *table, int64_t *out_evictions);

// How many floats of optimizer state a row has.
size_t pd_sharded_table_state_size(const pd_sharded_table *table);

// Rows in arrays of yours.
typedef struct pd_table_rows {
  size_t count;
  int64_t *keys;
  float *values;
  float *state;  // may be NULL: an import then resets it
} pd_table_rows;

// Sets rows, and moves the count of pushes forward to `step`, which Adam needs. The last of a repeated key
// wins.
pd_status *pd_sharded_table_import(pd_sharded_table *table, const pd_table_rows *rows, int64_t step);

// The same, but refuses state that comes from another `optimizer` than the table's.
pd_status *pd_sharded_table_import_from(pd_sharded_table *table, const pd_table_rows *rows, int64_t step,
                                        const char *optimizer);

// Reads up to `capacity` more rows, perhaps none. `*cursor` is 0 at first, and -1 after the last. A row that
// exists throughout comes exactly once.
pd_status *pd_sharded_table_export(pd_sharded_table *table, int64_t *cursor, size_t capacity,
                                   pd_table_rows *rows);

// Sums over the shards, except that `step` is the highest.
typedef struct pd_table_stats {
  int64_t rows, candidates, bytes, step, evictions;
  int64_t reserved[8];
} pd_table_stats;

pd_status *pd_sharded_table_stats(pd_sharded_table *table, pd_table_stats *out_stats);

// Changes these settings for all of the table's users. One that is -1 stays as it is.
pd_status *pd_sharded_table_configure(pd_sharded_table *table, int64_t admit_after, int64_t max_age,
                                      int64_t max_bytes);

// A string's key: its XXH3 hash of 64 bits, with seed 0. It will never change.
int64_t pd_string_key(const void *text, size_t size);

// ---- Embedding tables: listing, copying and replacing ----

typedef struct pd_table_info {
  pd_table_spec spec;
  uint64_t id;
  pd_table_stats stats;  // of the shards that were found
  size_t shard_count, shards_found;
  bool is_temporary;
  void *reserved[4];
} pd_table_info;

// The tables of which these daemons have any shard, sorted by name.
pd_status *pd_list_tables(pd_client *const *clients, size_t client_count, pd_table_info **out_tables,
                          size_t *out_count);
void pd_table_list_free(pd_table_info *tables);  // accepts NULL

// Copies the table on its daemons, each shard as it is at one moment. PD_ALREADY_EXISTS if the name is taken.
// With a name of NULL the copy is temporary: it is deleted when `*out_copy` is closed, or an hour after its
// process was last heard from.
pd_status *pd_sharded_table_clone(pd_sharded_table *table, const char *name, pd_sharded_table **out_copy);

// All that a table knows of some keys, in arrays of yours. An age is the number of pushes since a key was
// used.
typedef struct pd_table_page {
  pd_table_rows rows;
  int64_t *ages;
  size_t candidate_count;  // keys that await admission
  int64_t *candidate_keys, *candidate_ages, *sightings;
  void *reserved[2];
} pd_table_page;

// As pd_sharded_table_export, with up to `capacity` rows and candidates together.
pd_status *pd_sharded_table_export_page(pd_sharded_table *table, int64_t *cursor, size_t capacity,
                                        pd_table_page *page);

// To replace a table's whole contents, begin a draft, import pages into it, and then replace. Until then the
// table is untouched. A draft is an empty temporary table with the same settings, except that a `like` which
// is not NULL gives it its seed and initializer. Close it in any case.
pd_status *pd_sharded_table_draft(pd_sharded_table *table, const pd_table_spec *like,
                                  pd_sharded_table **out_draft);
pd_status *pd_sharded_table_import_page(pd_sharded_table *table, const pd_table_page *page);
pd_status *pd_sharded_table_replace(pd_sharded_table *table, pd_sharded_table *draft, int64_t step);

// ---- Embedding tables: many in one call ----

// What one call does with one table. The tables may have any widths and daemons; each daemon gets one call.
// A table may be given several times. It then sees each key once, and takes one step, by the first one's
// rate.
typedef struct pd_table_access {
  pd_sharded_table *table;
  pd_table_keys keys;      // its scope is not used
  float *values;           // where a pull puts them
  const float *gradients;  // of a push
  float learning_rate;     // of a push
  bool is_absent;          // Leaves it out: a push takes no step for it.
  size_t stride;           // floats from one row of those arrays to the next; 0: the table's `dim`
  void *reserved[1];
} pd_table_access;

// The array `accesses` need not outlast these functions. Without a team, an absent access needs no table. The
// shortest of the tables' time-outs applies.
pd_status *pd_tables_pull(const pd_table_access *accesses, size_t count, bool training);
pd_status *pd_tables_push(const pd_table_access *accesses, size_t count);
pd_status *pd_tables_pull_async(const pd_table_access *accesses, size_t count, bool training,
                                pd_done_fn *done, void *context);
pd_status *pd_tables_push_async(const pd_table_access *accesses, size_t count, pd_done_fn *done,
                                void *context);

// ---- Embedding tables: synchronous steps ----

// One of `size` workers whose gradients become one update: their mean, added up in the order of the ranks, so
// that every run gives the same bits. A worker that does not come within the time-out fails the step on all,
// with PD_ABORTED and its rank, and nothing changes. The next step starts afresh. For one thread at a time.
typedef struct pd_team pd_team;

// All workers give the same name, which no other team on their daemons has. A `timeout_ms` of 0 is 5 minutes.
pd_status *pd_team_new(const char *name, int rank, int size, int64_t timeout_ms, pd_team **out_team);
void pd_team_free(pd_team *team);  // accepts NULL

// Gradients that are summed and ready, but not applied yet.
typedef struct pd_staged_step pd_staged_step;

// With a team, it waits for all workers, who give the same tables in the same order. With NULL, it calls no
// daemon. The accesses' arrays are not needed afterwards, and their rates are not used.
pd_status *pd_tables_stage(const pd_table_access *accesses, size_t count, pd_team *team,
                           pd_staged_step **out_step);

// The Euclidean norm of the whole gradient of the table that accesses[index] names: the same on all workers,
// and not finite if any gradient is not.
double pd_staged_step_norm(const pd_staged_step *step, size_t index);

// Whether any worker has brought gradients for that table.
bool pd_staged_step_has(const pd_staged_step *step, size_t index);

// Applies the gradients, once, whichever workers call it. Both arrays have a number for each access. The
// gradients are multiplied by `factors`, which may be NULL; if any is then not finite, nothing changes. A
// table whose factor is NaN takes no step yet. A step may be committed in several parts in that way, if all
// workers do the same. A table that has been committed, or has no gradients, is passed over.
pd_status *pd_staged_step_commit(pd_staged_step *step, const float *learning_rates, const double *factors);

// Drops what has not been committed, from any thread and without blocking. A step keeps its tables and its
// team alive. Accepts NULL.
void pd_staged_step_free(pd_staged_step *step);

// Stages, and commits with the accesses' rates. An absent access needs its rate too, since other workers may
// have gradients for its table.
pd_status *pd_team_push(pd_team *team, const pd_table_access *accesses, size_t count);

// ---- Saves ----
//
// A location is a folder that all the daemons see, or an s3:// prefix. They read and write it themselves,
// within their --file-root and --s3-root. These functions block, and a scope limits them.

typedef struct pd_save_table_info {
  pd_table_spec spec;
  pd_table_stats stats;  // `bytes` are those that a restore reads
  size_t shard_count;
} pd_save_table_info;

typedef struct pd_save_variable_info {
  pd_value value;  // without `data`
  size_t daemon;   // an index into the list that was saved
} pd_save_variable_info;

typedef struct pd_save_info {
  const struct pd_save_info *next;  // in a list
  const char *location;
  const char *problem;  // NULL, except in a list: why it cannot be restored. The rest is then zero.

  uint64_t id;  // random
  int64_t unix_ms;
  int64_t bytes;             // in its own folder
  const char *const *bases;  // the names of the saves beside it that it needs; ends with NULL
  size_t daemon_count, table_count, variable_count;
  const pd_save_table_info *tables;  // sorted by name
  const pd_save_variable_info *variables;
  const void *manifest;  // all of this, as a SaveManifest of saves.proto
  size_t manifest_size;
} pd_save_info;

void pd_save_info_free(pd_save_info *info);  // a list too; accepts NULL

// The lists of names end with NULL. If both are NULL, all is saved that is not temporary.
typedef struct pd_save_options {
  const char *const *tables, *const *variables;
  const char *base;  // optional: an earlier save in the same parent folder, whose unchanged rows are reused
  int64_t max_hold_ms;  // how long a daemon may hold changes back while the moment is fixed; 0: 50
  void *reserved[4];
} pd_save_options;

// Saves one moment of these daemons while training goes on. A save that was at the location stays whole until
// the new one is. `out_info` may be NULL.
pd_status *pd_save_create(pd_client *const *clients, size_t client_count, const char *location,
                          const pd_save_options *options, pd_save_info **out_info);

typedef struct pd_restore_options {
  const char *const *tables, *const *variables;  // as in pd_save_options
  const char *const *into;  // optional: for each of `tables`, the table to restore it into
  uint64_t id;              // optional: no other save at the location will do
  void *reserved[4];
} pd_restore_options;

// Replaces the contents of tables and variables, and makes those that are missing, on any number of daemons.
// Nothing changes until all has been read and checked. Open tables stay usable. `out_evicted_rows`, which may
// be NULL, gets the number of rows that did not fit a table's `max_bytes`. If that table has less room in all
// than the saved one had, the restore is PD_FAILED_PRECONDITION instead.
pd_status *pd_save_restore(pd_client *const *clients, size_t client_count, const char *location,
                           const pd_restore_options *options, int64_t *out_evicted_rows);

// These two ask the first daemon, or any member of a cluster.
//
// Describes a save, and checks that its files are there. PD_NOT_FOUND if there is no complete one.
pd_status *pd_save_inspect(pd_client *const *clients, size_t client_count, const char *location,
                           pd_save_info **out_info);

// The saves directly in a folder, the oldest first. With none, `*out_first` is NULL.
pd_status *pd_save_list(pd_client *const *clients, size_t client_count, const char *folder,
                        pd_save_info **out_first);

// ---- Replicated variables ----

// A dense variable in a replicated cluster, which no graph can reach. Its calls ride out a failover, and are
// applied exactly once. Thread-safe.
typedef struct pd_replicated_variable pd_replicated_variable;

// Gives NULL if the daemons are not a cluster's members; use a graph then. It makes no variable yet.
// `cluster_id` is as in pd_attach_options.
pd_status *pd_replicated_variable_open(pd_client *const *clients, size_t client_count, const char *name,
                                       pd_dtype dtype, uint64_t cluster_id,
                                       pd_replicated_variable **out_variable);
void pd_replicated_variable_close(pd_replicated_variable *variable);  // after its calls; accepts NULL

// As those of a table.
uint64_t pd_replicated_variable_cluster_id(const pd_replicated_variable *variable);
size_t pd_replicated_variable_members(const pd_replicated_variable *variable, char *out_text,
                                      size_t capacity);

// What each takes, and after the arrow what it gives as the fetch "result".
typedef enum pd_variable_method {
  PD_VARIABLE_INITIALIZE = 1,  // value, unless it has one
  PD_VARIABLE_SHAPE,           // -> an int64 vector
  PD_VARIABLE_READ,            // -> its value
  PD_VARIABLE_ASSIGN,          // value
  PD_VARIABLE_ADD,             // value
  PD_VARIABLE_ADD_AND_READ,    // value -> its value
  PD_VARIABLE_GATHER,          // indices -> those rows
  PD_VARIABLE_SCATTER_ADD,     // indices and value
  PD_VARIABLE_DELETE,
} pd_variable_method;

typedef struct pd_variable_request {
  pd_variable_method method;
  const pd_value *value, *indices;  // if the method takes them; the indices are int64, and no name is needed
  void *buffer;                     // optional: as a pd_fetch_buffer for the result
  size_t capacity;
  int64_t timeout_ms;  // as in pd_table_spec
  void *reserved[4];
} pd_variable_request;

// Blocks. `out_result` may be NULL, and is only set on success.
pd_status *pd_replicated_variable_call(pd_replicated_variable *variable, const pd_variable_request *call,
                                       pd_result **out_result);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif  // PARAMD_H
