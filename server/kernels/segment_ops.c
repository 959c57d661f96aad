// Reductions over the rows that share a segment id.
#include "server/kernels/update.h"

// Rows with a negative id are dropped.
static pd_status *unsorted_segment_sum(pd_context *context) {
  PD_TRY(pd_input_to_int64(context, 1));
  const pd_tensor *data = context->inputs[0], *ids = context->inputs[1];
  int64_t segments;
  PD_TRY(pd_input_int(context, 2, &segments));
  PD_REQUIRE(data->rank >= ids->rank &&
                 pd_dims_equal(pd_dims_slice(pd_tensor_dims(data), 0, ids->rank), pd_tensor_dims(ids)),
             "data has shape %s, which does not start with that of segment_ids, %s", PD_SHAPE_TEXT(data),
             PD_SHAPE_TEXT(ids));
  pd_dims row = pd_dims_slice(pd_tensor_dims(data), ids->rank, data->rank);
  pd_shape shape = {1, {segments}};
  pd_shape_extend(&shape, row);
  PD_TRY(pd_output_zeros(context, 0, pd_shape_dims(&shape)));
  const int64_t *id = ids->data;
  for (int64_t i = 0; data->count && i < ids->count; i++) {
    PD_REQUIRE(id[i] < segments, "segment_ids[%" PRId64 "] = %" PRId64 " is out of range [0, %" PRId64 ")", i,
               id[i], segments);
  }
  pd_combination how = {&pd_add, data->dtype, PD_BOTH_VARY};
  pd_apply_to_rows(context->pool, &(pd_row_job){.rows = {id, ids->count},
                                                .table_count = 1,
                                                .tables = {context->outputs[0]},
                                                .row_size = pd_dims_product(row),
                                                .operand = data,
                                                .apply = pd_combine,
                                                .context = &how});
  return NULL;
}

static const pd_op_def ops[] = {
    PD_OP("UnsortedSegmentSum", "data:T segment_ids:Tindices num_segments:Tnumsegments -> output:T",
          "T:type{number} Tindices:type{int16,index} Tnumsegments:type{index}=int32",
          .compute = unsorted_segment_sum),
};
PD_OP_FAMILY(segment, ops);
