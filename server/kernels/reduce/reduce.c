// Neighbouring axes with the same fate are merged. Each pass then folds one of the merged axes into a smaller
// tensor of totals, and the last pass writes the output; the common reductions need only that one.
#include "server/kernels/reduce/reduce.h"

// An axis is cut into chunks of about this many elements if there is too little else to share between
// threads.
enum { CHUNK_ELEMENTS = 1 << 15, ENOUGH_ITEMS = 64 };

// From [outer, length, inner] to [outer, chunks, inner].
typedef struct pass {
  pd_fold fold;
  const pd_tensor *from;
  pd_tensor *to;
  pd_axis_view view;
  int64_t chunk_length, chunks, tiles;
  pd_finish finish;
  int64_t terms;
} pass;

static int64_t divide_up(int64_t count, int64_t size) {
  return count / size + (count % size != 0);
}

static void fold_whole_runs(void *context, int64_t begin, int64_t end) {
  const pass *own = context;
  pd_totals totals;
  for (int64_t at = begin; at < end; at += PD_FOLD_TILE) {
    size_t count = (size_t)PD_MIN(end - at, PD_FOLD_TILE);
    pd_fold_start(&own->fold, &totals, count);
    pd_fold_runs(&own->fold, &totals, pd_tensor_at(own->from, at * own->view.length), count,
                 (size_t)own->view.length);
    pd_fold_finish(&own->fold, &totals, count, own->finish, own->terms, own->to->dtype,
                   pd_tensor_at(own->to, at));
  }
}

static void fold_tiles(void *context, int64_t begin, int64_t end) {
  const pass *own = context;
  pd_axis_view view = own->view;
  pd_totals totals;
  for (int64_t item = begin; item < end; item++) {
    int64_t column = item % own->tiles * PD_FOLD_TILE, out_row = item / own->tiles;
    int64_t row = out_row % own->chunks * own->chunk_length, outer = out_row / own->chunks;
    pd_fold_rows rows = {.first = pd_tensor_at(own->from, (outer * view.length + row) * view.inner + column),
                         .count = (size_t)PD_MIN(view.length - row, own->chunk_length),
                         .width = (size_t)PD_MIN(view.inner - column, PD_FOLD_TILE),
                         .stride = (size_t)view.inner};
    pd_fold_start(&own->fold, &totals, rows.width);
    pd_fold_columns(&own->fold, &totals, &rows);
    pd_fold_finish(&own->fold, &totals, rows.width, own->finish, own->terms, own->to->dtype,
                   pd_tensor_at(own->to, out_row * view.inner + column));
  }
}

static pass plan_pass(pd_fold_kind kind, const pd_tensor *from, pd_axis_view view) {
  pass plan = {.fold = pd_fold_for(kind, from->dtype),
               .from = from,
               .view = view,
               .chunk_length = view.length,
               .chunks = 1,
               .tiles = divide_up(view.inner, PD_FOLD_TILE)};
  int64_t short_length = CHUNK_ELEMENTS / PD_MIN(view.inner, PD_FOLD_TILE / 8);
  if (view.outer * plan.tiles < ENOUGH_ITEMS && view.length > 2 * short_length) {
    plan.chunk_length = short_length;
    plan.chunks = divide_up(view.length, short_length);
  }
  return plan;
}

static void run_pass(pd_pool *pool, pass *plan) {
  size_t bytes = (size_t)((plan->chunk_length + 1) * PD_MIN(plan->view.inner, PD_FOLD_TILE)) * 2 *
                 pd_dtype_size(plan->fold.loop_dtype);
  bool whole_runs = plan->view.inner == 1 && plan->chunks == 1;
  pd_parallel_for(pool, plan->view.outer * plan->chunks * plan->tiles, bytes,
                  whole_runs ? fold_whole_runs : fold_tiles, plan);
}

// Kept and reduced axes alternate, and the reduced ones have the odd numbers.
typedef struct merged_axes {
  int count;
  int64_t sizes[PD_MAX_RANK + 2];
} merged_axes;

static merged_axes merge_axes(pd_dims dims, uint64_t axes) {
  merged_axes merged = {1, {1, 1}};
  for (int axis = 0; axis < dims.rank; axis++) {
    if (dims.sizes[axis] == 1) continue;
    if ((int)(axes >> axis & 1) == merged.count % 2) merged.sizes[merged.count++] = 1;
    merged.sizes[merged.count - 1] *= dims.sizes[axis];
  }
  merged.count = PD_MAX(merged.count, 2);
  return merged;
}

// The longest goes first, since that leaves the fewest totals.
static int longest_reduced_axis(const merged_axes *merged) {
  int longest = 1;
  for (int axis = 3; axis < merged->count; axis += 2) {
    if (merged->sizes[axis] >= merged->sizes[longest]) longest = axis;
  }
  return longest;
}

pd_status *pd_reduce(pd_pool *pool, const pd_reducer *reducer, const pd_tensor *input, uint64_t axes,
                     pd_tensor *output) {
  if (!output->count) return NULL;
  merged_axes merged =
      input->count ? merge_axes(pd_tensor_dims(input), axes) : (merged_axes){2, {output->count, 0}};
  pd_fold_kind kind = reducer->kind;
  pd_tensor *totals = NULL;
  for (;;) {
    int axis = longest_reduced_axis(&merged);
    pass plan =
        plan_pass(kind, totals ? totals : input, pd_view_around((pd_dims){merged.count, merged.sizes}, axis));
    int64_t left = plan.view.outer * plan.chunks * plan.view.inner;
    pd_status *status = NULL;
    if (left == output->count) {
      plan.to = output;
      plan.finish = reducer->finish;
      plan.terms = input->count / output->count;
    } else {
      status = pd_tensor_new(plan.fold.total_dtype, PD_DIMS(left), &plan.to);
    }
    if (!status) run_pass(pool, &plan);
    pd_tensor_release(totals);
    if (status || plan.to == output) return status;
    totals = plan.to;
    merged.sizes[axis] = plan.chunks;
    if (kind == PD_FOLD_SQUARES) kind = PD_FOLD_SUM;
  }
}
