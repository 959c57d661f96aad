#include "server/kernels/array/indexing.h"

#include "server/kernels/framework/rows.h"

// ---- Gathering ----

PD_INLINE void copy_rows(char *to, const char *table, const int64_t *ids, int64_t count, size_t row_bytes) {
  int64_t ahead = pd_rows_ahead(row_bytes);
  for (int64_t i = 0; i < count; i++, to += row_bytes) {
    if (i + ahead < count) pd_prefetch_row(table + (size_t)ids[i + ahead] * row_bytes, row_bytes);
    memcpy(to, table + (size_t)ids[i] * row_bytes, row_bytes);
  }
}

static void gather_rows(const pd_gather *job, char *to, const char *table, const int64_t *ids,
                        int64_t count) {
  pd_dtype dtype = job->params->dtype;
  size_t row_bytes = (size_t)job->row_size * pd_dtype_size(dtype);
  if (pd_dtype_has_blobs(dtype)) {
    for (int64_t i = 0; i < count; i++)
      pd_elements_copy(dtype, to + (size_t)i * row_bytes, table + (size_t)ids[i] * row_bytes, job->row_size);
    return;
  }
  // With a constant size the copy is a few moves instead of a call.
  switch (row_bytes) {
    case 4: copy_rows(to, table, ids, count, 4); break;
    case 8: copy_rows(to, table, ids, count, 8); break;
    case 16: copy_rows(to, table, ids, count, 16); break;
    case 32: copy_rows(to, table, ids, count, 32); break;
    case 64: copy_rows(to, table, ids, count, 64); break;
    case 128: copy_rows(to, table, ids, count, 128); break;
    case 256: copy_rows(to, table, ids, count, 256); break;
    default: copy_rows(to, table, ids, count, row_bytes);
  }
}

static void gather_range(void *context, int64_t begin, int64_t end) {
  const pd_gather *job = context;
  for (int64_t count, at = begin; at < end; at += count) {
    int64_t table = at / job->ids_per_batch, first_id = at % job->ids_per_batch;
    count = PD_MIN(job->ids_per_batch - first_id, end - at);
    gather_rows(job, (char *)job->output + (size_t)(at * job->row_size) * pd_dtype_size(job->params->dtype),
                pd_tensor_at(job->params, table * job->rows * job->row_size),
                job->ids + table / job->outer * job->ids_per_batch + first_id, count);
  }
}

void pd_gather_run(pd_pool *pool, pd_gather job) {
  if (!job.row_size) return;
  size_t row_cost = PD_MAX((size_t)job.row_size * pd_dtype_size(job.params->dtype), PD_CACHE_LINE);
  pd_parallel_for(pool, job.batches * job.outer * job.ids_per_batch, 2 * row_cost, gather_range, &job);
}

pd_status *pd_output_gathered(pd_context *context, uint32_t output, const pd_tensor *params, int first_axis,
                              int end_axis, const int64_t *ids, int64_t count) {
  pd_dims dims = pd_tensor_dims(params), row = pd_dims_slice(dims, end_axis, dims.rank);
  pd_shape shape = pd_shape_of(pd_dims_slice(dims, 0, first_axis));
  pd_shape_add(&shape, count);
  pd_shape_extend(&shape, row);
  PD_TRY(pd_output_new(context, output, pd_shape_dims(&shape)));
  pd_gather_run(context->pool, (pd_gather){.params = params,
                                           .output = context->outputs[output]->data,
                                           .ids = ids,
                                           .batches = 1,
                                           .outer = pd_axis_outer(dims, first_axis),
                                           .rows = pd_dims_product(pd_dims_slice(dims, first_axis, end_axis)),
                                           .row_size = pd_dims_product(row),
                                           .ids_per_batch = count});
  return NULL;
}

// ---- Indices of several axes ----

pd_status *pd_check_index_policy(pd_kernel *kernel, PD_UNUSED const pd_kernel_setup *setup) {
  pd_bytes policy = pd_attr_bytes(&kernel->attrs, "bad_indices_policy");
  PD_REQUIRE(!policy.size || pd_bytes_is(policy, "DEFAULT") || pd_bytes_is(policy, "ERROR") ||
                 pd_bytes_is(policy, "IGNORE"),
             "bad_indices_policy is '%.*s', and must be DEFAULT, ERROR or IGNORE", PD_BYTES_ARGS(policy));
  return NULL;
}

// -1 if the index is outside `dims`.
PD_INLINE int64_t flatten(const int64_t *index, pd_dims dims) {
  int64_t id = 0;
  for (int axis = 0; axis < dims.rank; axis++) {
    if ((uint64_t)index[axis] >= (uint64_t)dims.sizes[axis]) return -1;
    id = id * dims.sizes[axis] + index[axis];
  }
  return id;
}

pd_status *pd_input_flat_indices(pd_context *context, uint32_t input, int64_t count, pd_dims dims, int depth,
                                 pd_tensor **out_ids) {
  PD_TRY(pd_input_to_int64(context, input));
  bool ignores = pd_bytes_is(pd_attr_bytes(pd_attrs_of(context), "bad_indices_policy"), "IGNORE");
  pd_tensor *flat;
  PD_TRY(pd_tensor_new(PD_INT64, PD_DIMS(count), &flat));
  const int64_t *index = context->inputs[input]->data;
  int64_t *ids = flat->data;
  for (int64_t i = 0; i < count; i++, index += depth) {
    ids[i] = flatten(index, pd_dims_slice(dims, 0, depth));
    if (PD_LIKELY(ids[i] >= 0 || ignores)) continue;
    pd_tensor_release(flat);
    return pd_invalid("indices[%" PRId64 "] = %s does not index into the shape %s", i,
                      PD_DIMS_TEXT(((pd_dims){depth, index})), PD_DIMS_TEXT(dims));
  }
  *out_ids = flat;
  return NULL;
}
