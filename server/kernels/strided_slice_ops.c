// NumPy's basic indexing: ranges with strides, single indices, new axes and one ellipsis.
#include "server/kernels/support.h"
#include "server/kernels/walk.h"

typedef struct slice {
  pd_shape shape;
  pd_walk walk;  // over the sliced tensor
} slice;

// One entry of the subscript.
typedef struct subscript {
  int64_t begin, end, stride;
  bool open_begin, open_end, is_index;
} subscript;

static int64_t clamp_bound(int64_t bound, int64_t size, int64_t stride) {
  if (bound < 0) bound += size;
  return stride > 0 ? PD_MIN(PD_MAX(bound, 0), size) : PD_MIN(PD_MAX(bound, -1), size - 1);
}

static pd_status *slice_axis(slice *result, pd_dims dims, int axis, subscript entry) {
  int64_t size = dims.sizes[axis], step = pd_dims_product(pd_dims_slice(dims, axis + 1, dims.rank));
  PD_REQUIRE(entry.stride != 0, "the stride of dimension %d is 0", axis);
  if (entry.is_index) {
    PD_REQUIRE(entry.stride > 0, "a single index cannot have a negative stride");
    PD_REQUIRE(entry.begin >= -size && entry.begin < size,
               "slice index %" PRId64 " of dimension %d out of bounds", entry.begin, axis);
    result->walk.start[0] += (entry.begin < 0 ? entry.begin + size : entry.begin) * step;
    return NULL;
  }
  bool forward = entry.stride > 0;
  int64_t begin = entry.open_begin ? (forward ? 0 : size - 1) : clamp_bound(entry.begin, size, entry.stride);
  int64_t end = entry.open_end ? (forward ? size : -1) : clamp_bound(entry.end, size, entry.stride);
  int64_t count =
      (forward ? end > begin : end < begin) ? (end - begin - (forward ? 1 : -1)) / entry.stride + 1 : 0;
  result->walk.start[0] += begin * step;
  pd_walk_add_axis(&result->walk, count, (int64_t[PD_WALK_OPERANDS]){entry.stride * step});
  pd_shape_add(&result->shape, count);
  return NULL;
}

static pd_status *keep_axes(slice *result, pd_dims dims, int *axis, int end) {
  for (; *axis < end; ++*axis)
    PD_TRY(slice_axis(result, dims, *axis, (subscript){.stride = 1, .open_begin = true, .open_end = true}));
  return NULL;
}

// `first` is the input with `begin`; `end` and `strides` follow it.
static pd_status *resolve_slice(const pd_context *context, uint32_t first, pd_dims dims, slice *result) {
  pd_shape begin, end, strides;
  PD_TRY(pd_input_shape(context, first, &begin));
  PD_TRY(pd_input_shape(context, first + 1, &end));
  PD_TRY(pd_input_shape(context, first + 2, &strides));
  PD_REQUIRE(begin.rank == end.rank && begin.rank == strides.rank,
             "begin, end and strides have %d, %d and %d entries", begin.rank, end.rank, strides.rank);
  const pd_attrs *attrs = pd_attrs_of(context);
  uint64_t entries = ((uint64_t)1 << begin.rank) - 1,
           ellipses = (uint64_t)pd_attr_int(attrs, "ellipsis_mask");
  uint64_t new_axes = (uint64_t)pd_attr_int(attrs, "new_axis_mask") & ~ellipses;
  PD_REQUIRE(!(ellipses & (ellipses - 1)), "a slice can have only one ellipsis");
  int indexed = __builtin_popcountll(entries & ~ellipses & ~new_axes);
  PD_REQUIRE(indexed <= dims.rank, "the slice indexes %d dimensions of a tensor of shape %s", indexed,
             PD_DIMS_TEXT(dims));

  *result = (slice){0};
  int axis = 0;
  for (int i = 0; i < begin.rank; i++) {
    if (ellipses >> i & 1) {
      PD_TRY(keep_axes(result, dims, &axis, axis + dims.rank - indexed));
    } else if (new_axes >> i & 1) {
      pd_shape_add(&result->shape, 1);
    } else {
      subscript entry = {begin.sizes[i],
                         end.sizes[i],
                         strides.sizes[i],
                         pd_attr_int(attrs, "begin_mask") >> i & 1,
                         pd_attr_int(attrs, "end_mask") >> i & 1,
                         pd_attr_int(attrs, "shrink_axis_mask") >> i & 1};
      PD_TRY(slice_axis(result, dims, axis++, entry));
    }
  }
  return keep_axes(result, dims, &axis, dims.rank);
}

static pd_status *slice_of(pd_context *context, const pd_tensor *input) {
  slice chosen;
  PD_TRY(resolve_slice(context, 1, pd_tensor_dims(input), &chosen));
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(&chosen.shape)));
  pd_walk_gather(&chosen.walk, context->pool, context->outputs[0], input);
  return NULL;
}

static pd_status *strided_slice(pd_context *context) {
  return pd_input_borrow(context, 0, slice_of);
}

#define MASKS \
  " begin_mask:int=0 end_mask:int=0 ellipsis_mask:int=0 new_axis_mask:int=0 shrink_axis_mask:int=0"

static const pd_op_def ops[] = {
    PD_OP("StridedSlice", "input:~T begin:Index end:Index strides:Index -> output:T",
          "T:type Index:type{int16,index}" MASKS, .compute = strided_slice),
};
PD_OP_FAMILY(strided_slice, ops);
