// Gathers along an axis. A variable is read in place, so a lookup never holds or copies the table.
#include "server/kernels/handle.h"
#include "server/kernels/rows.h"

// The params as [batches, outer, rows, row_size], and the output as [batches, outer, ids_per_batch,
// row_size].
typedef struct gather_job {
  const pd_tensor *params;
  pd_tensor *output;
  const int64_t *ids;
  int64_t outer, rows, row_size, ids_per_batch;
} gather_job;

PD_INLINE void copy_rows(char *to, const char *table, const int64_t *ids, int64_t count, size_t row_bytes) {
  // Short rows leave more time in which to wait for memory.
  int64_t ahead = row_bytes <= PD_CACHE_LINE ? 2 * PD_PREFETCH_ROWS : PD_PREFETCH_ROWS;
  for (int64_t i = 0; i < count; i++, to += row_bytes) {
    if (i + ahead < count) pd_prefetch_row(table + (size_t)ids[i + ahead] * row_bytes, row_bytes);
    memcpy(to, table + (size_t)ids[i] * row_bytes, row_bytes);
  }
}

static void gather_rows(const gather_job *job, char *to, const char *table, const int64_t *ids,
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
    default: copy_rows(to, table, ids, count, row_bytes);
  }
}

static void gather_range(void *context, int64_t begin, int64_t end) {
  const gather_job *job = context;
  for (int64_t count, at = begin; at < end; at += count) {
    int64_t table = at / job->ids_per_batch, first_id = at % job->ids_per_batch;
    count = PD_MIN(job->ids_per_batch - first_id, end - at);
    gather_rows(job, pd_tensor_at(job->output, at * job->row_size),
                pd_tensor_at(job->params, table * job->rows * job->row_size),
                job->ids + table / job->outer * job->ids_per_batch + first_id, count);
  }
}

static pd_status *find_axes(const pd_context *context, const pd_tensor *params, int *out_batch_dims,
                            int *out_axis) {
  const pd_tensor *indices = context->inputs[1];
  PD_REQUIRE(params->rank >= 1, "params must have at least one dimension");
  int64_t batch_dims = pd_attr_int(pd_attrs_of(context), "batch_dims");
  PD_REQUIRE(batch_dims >= -indices->rank && batch_dims <= indices->rank,
             "batch_dims %" PRId64 " is not in [%d, %d]", batch_dims, -indices->rank, indices->rank);
  if (batch_dims < 0) batch_dims += indices->rank;
  int64_t axis = batch_dims;
  if (context->kernel->input_count == 3) PD_TRY(pd_input_int(context, 2, &axis));
  PD_TRY(pd_resolve_axis(axis, params->rank, out_axis));
  PD_REQUIRE(batch_dims <= *out_axis, "batch_dims %" PRId64 " is beyond axis %d", batch_dims, *out_axis);
  *out_batch_dims = (int)batch_dims;
  PD_REQUIRE(pd_dims_equal(pd_dims_slice(pd_tensor_dims(params), 0, *out_batch_dims),
                           pd_dims_slice(pd_tensor_dims(indices), 0, *out_batch_dims)),
             "params has shape %s and indices %s, which differ in the %d batch dimensions",
             PD_SHAPE_TEXT(params), PD_SHAPE_TEXT(indices), *out_batch_dims);
  return NULL;
}

static pd_status *gather_from(pd_context *context, const pd_tensor *params) {
  int batch_dims = 0, axis = 0;
  PD_TRY(find_axes(context, params, &batch_dims, &axis));
  PD_TRY(pd_input_to_int64(context, 1));
  const pd_tensor *indices = context->inputs[1];
  pd_dims dims = pd_tensor_dims(params), row = pd_dims_slice(dims, axis + 1, dims.rank);
  pd_dims ids = pd_dims_slice(pd_tensor_dims(indices), batch_dims, indices->rank);
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_dims_slice(dims, 0, axis));
  pd_shape_extend(&shape, ids);
  pd_shape_extend(&shape, row);
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(&shape)));
  if (!context->outputs[0]->count) return NULL;
  PD_TRY(pd_check_indices("indices", indices, dims.sizes[axis]));
  gather_job job = {params,
                    context->outputs[0],
                    indices->data,
                    pd_dims_product(pd_dims_slice(dims, batch_dims, axis)),
                    dims.sizes[axis],
                    pd_dims_product(row),
                    pd_dims_product(ids)};
  size_t row_cost = PD_MAX((size_t)job.row_size * pd_dtype_size(params->dtype), PD_CACHE_LINE);
  pd_parallel_for(context->pool, job.output->count / job.row_size, 2 * row_cost, gather_range, &job);
  return NULL;
}

static pd_status *gather(pd_context *context) {
  return pd_input_borrow(context, 0, gather_from);
}

static pd_status *resource_gather(pd_context *context) {
  return pd_handle_borrow(context, context->kernel->outputs[0].dtype, gather_from);
}

// Indices are always checked, whatever validate_indices says, as in TensorFlow.
static const pd_op_def ops[] = {
    PD_OP("Gather", "params:~Tparams indices:Tindices -> output:Tparams",
          "validate_indices:bool=true Tparams:type Tindices:type{int16,index}", .compute = gather),
    PD_OP("GatherV2", "params:~Tparams indices:Tindices axis:Taxis -> output:Tparams",
          "batch_dims:int=0 Tparams:type Tindices:type{int16,index} Taxis:type{index}", .compute = gather),
    PD_OP("ResourceGather", "resource:resource indices:Tindices -> output:dtype",
          "batch_dims:int=0 validate_indices:bool=true dtype:type Tindices:type{index}",
          .compute = resource_gather),
};
PD_OP_FAMILY(gather, ops);
