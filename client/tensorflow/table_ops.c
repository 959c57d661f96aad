// The ops on embedding tables: ParamdLookup, ParamdPush and ParamdStringKeys.
#include <stdlib.h>

#include "client/tensorflow/handles.h"
#include "client/tensorflow/tf_string.h"

// ---- What lookups and pushes share ----

typedef struct table_kernel {
  size_t count;
  pd_tf_handle **tables;  // one for each input of keys
  pd_tf_handle *team;     // only of a push, and optional
} table_kernel;

static bool find_tables(table_kernel *kernel, const pd_tf_texts *descriptions, TF_Status *status) {
  kernel->tables = calloc(descriptions->count, sizeof *kernel->tables);
  if (!kernel->tables) return pd_tf_out_of_memory(status);
  for (size_t i = 0; i < descriptions->count; i++) {
    kernel->tables[i] = pd_tf_find_table(descriptions->items[i], descriptions->sizes[i], status);
    if (!kernel->tables[i]) return false;
    kernel->count++;
  }
  return true;
}

static bool create_table_kernel(void *kernel, TF_OpKernelConstruction *construction, TF_Status *status) {
  int64_t input_count = 0;
  pd_tf_texts descriptions = {0};
  bool is_ok = pd_tf_int_attr(construction, "N", &input_count, status) &&
               pd_tf_texts_attr(construction, "tables", &descriptions, status);
  if (is_ok && descriptions.count != (size_t)input_count) {
    is_ok = pd_tf_fail(status, PD_INVALID_ARGUMENT, "there are %zu tables for %zu tensors of keys",
                       descriptions.count, (size_t)input_count);
  }
  is_ok = is_ok && find_tables(kernel, &descriptions, status);
  pd_tf_texts_free(&descriptions);
  return is_ok;
}

static void destroy_table_kernel(void *pointer) {
  table_kernel *kernel = pointer;
  for (size_t i = 0; i < kernel->count; i++) pd_tf_handle_release(kernel->tables[i]);
  free((void *)kernel->tables);
  pd_tf_handle_release(kernel->team);
}

// Sets the table and the keys of an access. `out_shape` is as for pd_tf_get_input.
static bool begin_access(const table_kernel *kernel, TF_OpKernelContext *context, size_t index,
                         pd_table_access *access, int64_t *out_shape, int *out_rank, TF_Status *status) {
  pd_tf_input keys;
  access->table = pd_tf_handle_open(kernel->tables[index], status);
  if (!access->table || !pd_tf_get_input(context, index, &keys, out_shape, status)) return false;
  access->keys = (pd_table_keys){.keys = keys.data, .count = keys.count};
  *out_rank = keys.rank;
  return true;
}

typedef bool access_fn(const table_kernel *kernel, TF_OpKernelContext *context, pd_table_access *accesses,
                       TF_Status *status);

static bool with_accesses(const table_kernel *kernel, TF_OpKernelContext *context, access_fn *function,
                          TF_Status *status) {
  pd_table_access *accesses = calloc(kernel->count, sizeof *accesses);
  bool is_ok = accesses ? function(kernel, context, accesses, status) : pd_tf_out_of_memory(status);
  free(accesses);
  return is_ok;
}

// ---- ParamdLookup ----

static bool pull(const table_kernel *kernel, TF_OpKernelContext *context, pd_table_access *accesses,
                 TF_Status *status) {
  pd_tf_input training;
  if (!pd_tf_get_input(context, kernel->count, &training, NULL, status)) return false;
  if (training.rank != 0)
    return pd_tf_fail(status, PD_INVALID_ARGUMENT, "training must be a scalar, but has rank %d",
                      training.rank);
  for (size_t i = 0; i < kernel->count; i++) {
    int64_t shape[PD_TF_MAX_RANK + 1];
    int rank;
    void *rows;
    if (!begin_access(kernel, context, i, &accesses[i], shape, &rank, status)) return false;
    shape[rank] = pd_tf_table_dim(kernel->tables[i]);
    if (!pd_tf_allocate_output(context, i, rank + 1, shape, &rows, status)) return false;
    accesses[i].values = rows;
  }
  return pd_tf_check(pd_tables_pull(accesses, kernel->count, *(const bool *)training.data), status);
}

static bool compute_lookup(void *kernel, TF_OpKernelContext *context, TF_Status *status) {
  return with_accesses(kernel, context, pull, status);
}

static const pd_tf_op lookup_op = {
    .name = "ParamdLookup",
    .inputs = PD_NAMES("keys: N * int64", "training: bool"),
    .outputs = PD_NAMES("rows: N * float"),
    .attrs = PD_NAMES("N: int >= 1", "tables: list(string)"),
    .is_stateful = true,
    .kernel_size = sizeof(table_kernel),
    .create = create_table_kernel,
    .compute = compute_lookup,
    .destroy = destroy_table_kernel,
};
PD_TF_REGISTER_OP(lookup_op)

// ---- ParamdPush ----

static bool create_push(void *pointer, TF_OpKernelConstruction *construction, TF_Status *status) {
  table_kernel *kernel = pointer;
  pd_tf_text team = {0};
  bool is_ok = create_table_kernel(kernel, construction, status) &&
               pd_tf_text_attr(construction, "team", &team, status);
  if (is_ok && team.size) {
    kernel->team = pd_tf_find_team(team.data, team.size, status);
    is_ok = kernel->team;
  }
  free(team.data);
  return is_ok;
}

static bool add_gradients(const table_kernel *kernel, TF_OpKernelContext *context, size_t index,
                          pd_table_access *access, TF_Status *status) {
  pd_tf_input gradients;
  int64_t shape[PD_TF_MAX_RANK], dim = pd_tf_table_dim(kernel->tables[index]);
  if (!pd_tf_get_input(context, kernel->count + index, &gradients, shape, status)) return false;
  access->gradients = gradients.data;
  int64_t width = gradients.rank ? shape[gradients.rank - 1] : 0;
  if (width == dim && gradients.count / (size_t)dim == access->keys.count) return true;
  pd_table_spec spec;
  pd_sharded_table_spec(access->table, &spec);
  return pd_tf_fail(
      status, PD_INVALID_ARGUMENT,
      "the %zu keys of the table '%s' need a gradient of width %zu each, but there are %zu floats in "
      "rows of %zu",
      access->keys.count, spec.name, (size_t)dim, gradients.count, (size_t)width);
}

static bool push_with_team(const table_kernel *kernel, const pd_table_access *accesses, TF_Status *status) {
  pd_tf_team_lock(kernel->team);
  pd_team *team = pd_tf_handle_open(kernel->team, status);
  bool is_ok = team && pd_tf_check(pd_team_push(team, accesses, kernel->count), status);
  pd_tf_team_unlock(kernel->team);
  return is_ok;
}

static bool push(const table_kernel *kernel, TF_OpKernelContext *context, pd_table_access *accesses,
                 TF_Status *status) {
  pd_tf_input rates;
  if (!pd_tf_get_input(context, 2 * kernel->count, &rates, NULL, status)) return false;
  if (rates.rank != 1 || rates.count != kernel->count) {
    return pd_tf_fail(status, PD_INVALID_ARGUMENT,
                      "learning_rates must be a vector of %zu, one for each table", kernel->count);
  }
  for (size_t i = 0; i < kernel->count; i++) {
    int rank;
    if (!begin_access(kernel, context, i, &accesses[i], NULL, &rank, status)) return false;
    if (!add_gradients(kernel, context, i, &accesses[i], status)) return false;
    accesses[i].learning_rate = ((const float *)rates.data)[i];
  }
  if (kernel->team) return push_with_team(kernel, accesses, status);
  return pd_tf_check(pd_tables_push(accesses, kernel->count), status);
}

static bool compute_push(void *kernel, TF_OpKernelContext *context, TF_Status *status) {
  return with_accesses(kernel, context, push, status);
}

static const pd_tf_op push_op = {
    .name = "ParamdPush",
    .inputs = PD_NAMES("keys: N * int64", "gradients: N * float", "learning_rates: float"),
    .attrs = PD_NAMES("N: int >= 1", "tables: list(string)", "team: string = ''"),
    .is_stateful = true,
    .kernel_size = sizeof(table_kernel),
    .create = create_push,
    .compute = compute_push,
    .destroy = destroy_table_kernel,
};
PD_TF_REGISTER_OP(push_op)

// ---- ParamdStringKeys ----

static bool compute_string_keys(void *kernel, TF_OpKernelContext *context, TF_Status *status) {
  (void)kernel;
  pd_tf_input input;
  int64_t shape[PD_TF_MAX_RANK];
  void *output;
  if (!pd_tf_get_input(context, 0, &input, shape, status)) return false;
  if (!pd_tf_allocate_output(context, 0, input.rank, shape, &output, status)) return false;
  const pd_tf_string *strings = input.data;
  int64_t *keys = output;
  for (size_t i = 0; i < input.count; i++) {
    size_t size;
    const char *bytes = pd_tf_string_bytes(&strings[i], &size);
    keys[i] = pd_string_key(bytes, size);
  }
  return true;
}

static const pd_tf_op string_keys_op = {
    .name = "ParamdStringKeys",
    .inputs = PD_NAMES("strings: string"),
    .outputs = PD_NAMES("keys: int64"),
    .compute = compute_string_keys,
};
PD_TF_REGISTER_OP(string_keys_op)
