// Ops that repeat or reorder the elements of one tensor.
#include "server/kernels/array/array.h"

// ---- Repeating ----

static pd_status *tile(pd_context *context) {
  const pd_tensor *input = context->inputs[0];
  pd_dims dims = pd_tensor_dims(input);
  pd_shape multiples, shape = {.rank = dims.rank};
  PD_TRY(pd_input_per_axis(context, 1, dims, &multiples));
  for (int axis = 0; axis < dims.rank; axis++) {
    PD_REQUIRE(multiples.sizes[axis] >= 0, "multiples[%d] is %" PRId64 ", and cannot be negative", axis,
               multiples.sizes[axis]);
    PD_REQUIRE(!__builtin_mul_overflow(dims.sizes[axis], multiples.sizes[axis], &shape.sizes[axis]),
               "multiples[%d] makes too many elements", axis);
  }
  int64_t count;
  PD_TRY(pd_dims_count(pd_shape_dims(&shape), &count));
  pd_walk walk = {0};
  for (int axis = 0; axis < dims.rank; axis++) {
    pd_walk_add_axis(&walk, multiples.sizes[axis], PD_STRIDES(0));
    pd_walk_add_axis(&walk, dims.sizes[axis], PD_STRIDES(pd_axis_stride(dims, axis)));
  }
  return pd_output_walked(context, 0, 0, input, pd_shape_dims(&shape), &walk);
}

static pd_status *broadcast_to(pd_context *context) {
  const pd_tensor *input = context->inputs[0];
  pd_shape wanted, both;
  int64_t count;
  PD_TRY(pd_input_shape(context, 1, &wanted));
  PD_TRY(pd_dims_count(pd_shape_dims(&wanted), &count));
  pd_walk walk;
  PD_TRY(pd_broadcast((pd_dims[]){pd_tensor_dims(input), pd_shape_dims(&wanted)}, 2, &both, &walk));
  PD_REQUIRE(pd_dims_equal(pd_shape_dims(&both), pd_shape_dims(&wanted)),
             "input has shape %s, which cannot be broadcast to %s", PD_SHAPE_TEXT(input),
             PD_DIMS_TEXT(pd_shape_dims(&wanted)));
  return pd_output_walked(context, 0, 0, input, pd_shape_dims(&wanted), &walk);
}

// ---- Transposing ----

// When the innermost axis moves, elements go in square blocks, so that both sides use whole cache lines.
enum { BLOCK = 16 };

// A row of the output is contiguous there, and a column in the input.
typedef struct transpose_job {
  pd_tensor *to;
  const pd_tensor *from;
  int64_t rows, columns, to_stride, from_stride;
} transpose_job;

PD_INLINE void transpose_band(const transpose_job job, size_t size, char *to, const char *from,
                              int64_t rows) {
  for (int64_t first = 0; first < job.columns; first += BLOCK) {
    int64_t end = PD_MIN(first + BLOCK, job.columns);
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t column = first; column < end; column++) {
        memcpy(to + (size_t)(row * job.to_stride + column) * size,
               from + (size_t)(column * job.from_stride + row) * size, size);
      }
    }
  }
}

// Each element of the walk is a band of up to BLOCK rows, and operand 2 the first of them.
static void transpose_bands(void *context, const pd_walk_run *run) {
  const transpose_job *job = context;
  for (int64_t i = 0; i < run->count; i++) {
    const char *from = pd_tensor_at(job->from, run->offsets[0] + i * run->strides[0]);
    char *to = pd_tensor_at(job->to, run->offsets[1] + i * run->strides[1]);
    int64_t rows = PD_MIN(job->rows - (run->offsets[2] + i * run->strides[2]), BLOCK);
    switch (pd_dtype_size(job->to->dtype)) {
      case 1: transpose_band(*job, 1, to, from, rows); break;
      case 2: transpose_band(*job, 2, to, from, rows); break;
      case 4: transpose_band(*job, 4, to, from, rows); break;
      case 8: transpose_band(*job, 8, to, from, rows); break;
      default: transpose_band(*job, 16, to, from, rows);
    }
  }
}

// `walk` is over the input, in the output's order, and its innermost axis is not the input's.
static void transpose_in_blocks(const pd_walk *walk, pd_pool *pool, pd_tensor *to, const pd_tensor *from) {
  int inner = walk->rank - 1;
  transpose_job job = {to, from, .columns = walk->sizes[inner], .from_stride = walk->strides[inner][0]};
  pd_walk bands = {0};
  for (int axis = 0; axis < inner; axis++) {
    int64_t to_stride = pd_axis_stride((pd_dims){walk->rank, walk->sizes}, axis);
    if (walk->strides[axis][0] == 1) {
      job.rows = walk->sizes[axis];
      job.to_stride = to_stride;
      pd_walk_add_axis(&bands, (job.rows + BLOCK - 1) / BLOCK, PD_STRIDES(BLOCK, BLOCK * to_stride, BLOCK));
    } else {
      pd_walk_add_axis(&bands, walk->sizes[axis], PD_STRIDES(walk->strides[axis][0], to_stride));
    }
  }
  size_t band_bytes = (size_t)(PD_MIN(job.rows, BLOCK) * job.columns) * pd_dtype_size(to->dtype);
  pd_walk_all(&bands, pool, 2 * band_bytes, transpose_bands, &job);
}

static pd_status *transpose(pd_context *context) {
  const pd_tensor *x = context->inputs[0];
  pd_dims dims = pd_tensor_dims(x);
  pd_shape perm, shape = {0};
  PD_TRY(pd_input_per_axis(context, 1, dims, &perm));
  pd_walk walk = {0};
  bool taken[PD_MAX_RANK] = {0};
  for (int i = 0; i < dims.rank; i++) {
    int axis;
    PD_TRY(pd_status_prefix(pd_resolve_axis(perm.sizes[i], dims.rank, &axis), "perm"));
    PD_REQUIRE(!taken[axis], "perm is %s, which has axis %d twice", PD_DIMS_TEXT(pd_shape_dims(&perm)), axis);
    taken[axis] = true;
    pd_shape_add(&shape, dims.sizes[axis]);
    pd_walk_add_axis(&walk, dims.sizes[axis], PD_STRIDES(pd_axis_stride(dims, axis)));
  }
  if (walk.is_empty || walk.rank < 2 || walk.strides[walk.rank - 1][0] == 1 || pd_dtype_has_blobs(x->dtype))
    return pd_output_walked(context, 0, 0, x, pd_shape_dims(&shape), &walk);
  PD_TRY(pd_output_new(context, 0, pd_shape_dims(&shape)));
  transpose_in_blocks(&walk, context->pool, context->outputs[0], x);
  return NULL;
}

static void conjugate_range(void *context, int64_t begin, int64_t end) {
  pd_tensor *tensor = context;
  if (tensor->dtype == PD_COMPLEX64) {
    for (int64_t i = begin; i < end; i++) ((float *)tensor->data)[2 * i + 1] *= -1;
  } else {
    for (int64_t i = begin; i < end; i++) ((double *)tensor->data)[2 * i + 1] *= -1;
  }
}

static pd_status *conjugate_transpose(pd_context *context) {
  PD_TRY(transpose(context));
  pd_tensor *transposed = context->outputs[0];
  if (!pd_dtype_in(transposed->dtype, PD_COMPLEXES)) return NULL;
  if (!pd_tensor_is_exclusive(transposed)) {
    PD_TRY(pd_tensor_clone(transposed, &context->outputs[0]));
    pd_tensor_release(transposed);
  }
  pd_tensor *y = context->outputs[0];
  pd_parallel_for(context->pool, y->count, pd_dtype_size(y->dtype), conjugate_range, y);
  return NULL;
}

// ---- Reversing ----

static pd_status *output_reversed(pd_context *context, const bool *reversed) {
  const pd_tensor *input = context->inputs[0];
  pd_dims dims = pd_tensor_dims(input);
  pd_walk walk = {0};
  for (int axis = 0; axis < dims.rank; axis++) {
    int64_t stride = pd_axis_stride(dims, axis);
    if (reversed[axis]) walk.start[0] += (dims.sizes[axis] - 1) * stride;
    pd_walk_add_axis(&walk, dims.sizes[axis], PD_STRIDES(reversed[axis] ? -stride : stride));
  }
  return pd_output_walked(context, 0, 0, input, dims, &walk);
}

// As in TensorFlow, neither version looks at the axes of a scalar.
static pd_status *reverse_by_mask(pd_context *context) {
  pd_dims dims = pd_tensor_dims(context->inputs[0]);
  pd_shape mask = {0};
  if (dims.rank) PD_TRY(pd_input_per_axis(context, 1, dims, &mask));
  bool reversed[PD_MAX_RANK] = {0};
  for (int axis = 0; axis < dims.rank; axis++) reversed[axis] = mask.sizes[axis] != 0;
  return output_reversed(context, reversed);
}

static pd_status *reverse_axes(pd_context *context) {
  const pd_tensor *input = context->inputs[0];
  pd_shape axes = {0};
  if (input->rank) PD_TRY(pd_input_shape(context, 1, &axes));
  bool reversed[PD_MAX_RANK] = {0};
  for (int i = 0; i < axes.rank; i++) {
    int axis;
    PD_TRY(pd_resolve_axis(axes.sizes[i], input->rank, &axis));
    PD_REQUIRE(!reversed[axis], "axis %d is given twice", axis);
    reversed[axis] = true;
  }
  return output_reversed(context, reversed);
}

typedef struct sequence_job {
  pd_tensor *to;
  const pd_tensor *from;
  const int64_t *lengths;
  int64_t time_stride, block;  // a block is what lies inside both axes
} sequence_job;

// The walk is over blocks. Operand 0 is the index in the batch, and operand 1 that in the sequence.
static void reverse_sequence_run(void *context, const pd_walk_run *run) {
  const sequence_job *job = context;
  for (int64_t i = 0; i < run->count; i++) {
    int64_t length = job->lengths[run->offsets[0] + i * run->strides[0]];
    int64_t time = run->offsets[1] + i * run->strides[1], at = (run->position + i) * job->block;
    int64_t moved = time < length ? length - 1 - 2 * time : 0;
    pd_elements_copy(job->to->dtype, pd_tensor_at(job->to, at),
                     pd_tensor_at(job->from, at + moved * job->time_stride), job->block);
  }
}

static pd_status *reverse_sequence(pd_context *context) {
  const pd_tensor *input = context->inputs[0];
  pd_dims dims = pd_tensor_dims(input);
  int64_t time = pd_attr_int(pd_attrs_of(context), "seq_dim"),
          batch = pd_attr_int(pd_attrs_of(context), "batch_dim");
  PD_REQUIRE(time != batch && PD_MIN(time, batch) >= 0 && PD_MAX(time, batch) < dims.rank,
             "seq_dim %" PRId64 " and batch_dim %" PRId64 " must be two axes of input's shape %s", time,
             batch, PD_DIMS_TEXT(dims));
  PD_TRY(pd_input_check_rank(context, 1, 1));
  PD_TRY(pd_input_to_int64(context, 1));
  const pd_tensor *lengths = context->inputs[1];
  PD_REQUIRE(lengths->count == dims.sizes[batch],
             "seq_lengths has %" PRId64 " entries, but the batch has %" PRId64, lengths->count,
             dims.sizes[batch]);
  PD_TRY(pd_check_indices("seq_lengths", lengths, dims.sizes[time] + 1));
  PD_TRY(pd_output_new(context, 0, dims));
  if (!input->count) return NULL;
  int last = (int)PD_MAX(time, batch);
  pd_walk walk = {0};
  for (int axis = 0; axis <= last; axis++)
    pd_walk_add_axis(&walk, dims.sizes[axis], PD_STRIDES(axis == batch, axis == time));
  sequence_job job = {context->outputs[0], input, lengths->data, pd_axis_stride(dims, (int)time),
                      pd_axis_stride(dims, last)};
  pd_walk_all(&walk, context->pool, 2 * (size_t)job.block * pd_dtype_size(input->dtype), reverse_sequence_run,
              &job);
  return NULL;
}

// ---- Rolling ----

// A row is all of the innermost axis that is shifted, and so moves as two pieces.
typedef struct roll_job {
  pd_tensor *to;
  const pd_tensor *from;
  int axis;
  int64_t row_size, shifts[PD_MAX_RANK];  // each in [0, size)
} roll_job;

static void roll_rows(void *context, int64_t begin, int64_t end) {
  const roll_job *job = context;
  const int64_t *sizes = job->from->sizes;
  int64_t wrapped = job->shifts[job->axis] * (job->row_size / sizes[job->axis]),
          kept = job->row_size - wrapped;
  for (int64_t row = begin; row < end; row++) {
    int64_t from = row * job->row_size, to = 0, rest = row, stride = job->row_size;
    for (int axis = job->axis; axis-- > 0; rest /= sizes[axis], stride *= sizes[axis])
      to += (rest % sizes[axis] + job->shifts[axis]) % sizes[axis] * stride;
    pd_elements_copy(job->to->dtype, pd_tensor_at(job->to, to + wrapped), pd_tensor_at(job->from, from),
                     kept);
    pd_elements_copy(job->to->dtype, pd_tensor_at(job->to, to), pd_tensor_at(job->from, from + kept),
                     wrapped);
  }
}

static pd_status *roll(pd_context *context) {
  const pd_tensor *input = context->inputs[0], *shifts = context->inputs[1], *axes = context->inputs[2];
  PD_REQUIRE(input->rank >= 1, "input must have at least one dimension");
  PD_REQUIRE(shifts->rank <= 1, "shift must be a scalar or a vector, but has shape %s",
             PD_SHAPE_TEXT(shifts));
  PD_TRY(pd_input_check_same_shape(context, 1, 2));
  roll_job job = {.from = input};
  for (int64_t i = 0; i < axes->count; i++) {
    int axis;
    PD_TRY(pd_resolve_axis(pd_tensor_int(axes, i), input->rank, &axis));
    int64_t size = PD_MAX(input->sizes[axis], 1);
    job.shifts[axis] = (job.shifts[axis] + pd_tensor_int(shifts, i) % size + size) % size;
    if (job.shifts[axis]) job.axis = PD_MAX(job.axis, axis);
  }
  PD_TRY(pd_output_new(context, 0, pd_tensor_dims(input)));
  if (!input->count) return NULL;
  int64_t rows = pd_axis_outer(pd_tensor_dims(input), job.axis);
  job.to = context->outputs[0];
  job.row_size = input->count / rows;
  pd_parallel_for(context->pool, rows, 2 * pd_tensor_bytes(input) / (size_t)rows, roll_rows, &job);
  return NULL;
}

static const pd_op_def ops[] = {
    PD_OP("Tile", "input:T multiples:Tmultiples -> output:T", "T:type Tmultiples:type{index}=int32",
          .compute = tile),
    PD_OP("BroadcastTo", "input:T shape:Tidx -> output:T", "T:type Tidx:type{index}=int32",
          .compute = broadcast_to),
    PD_OP("Transpose", "x:T perm:Tperm -> y:T", "T:type Tperm:type{index}=int32", .compute = transpose),
    PD_OP("ConjugateTranspose", "x:T perm:Tperm -> y:T", "T:type Tperm:type{index}=int32",
          .compute = conjugate_transpose),
    PD_OP("Reverse", "tensor:T dims:bool -> output:T", "T:type", .compute = reverse_by_mask),
    PD_OP("ReverseV2", "tensor:T axis:Tidx -> output:T", "Tidx:type{index}=int32 T:type",
          .compute = reverse_axes),
    PD_OP("ReverseSequence", "input:T seq_lengths:Tlen -> output:T",
          "seq_dim:int batch_dim:int=0 T:type Tlen:type{index}=int64", .compute = reverse_sequence),
    PD_OP("Roll", "input:T shift:Tshift axis:Taxis -> output:T",
          "T:type Tshift:type{index} Taxis:type{index}", .compute = roll),
};
PD_OP_FAMILY(rearrange, ops);
