#include "server/kernels/linalg/matmul.h"

#include <cblas.h>
#include <limits.h>

#include "server/kernels/framework/convert.h"
#include "server/kernels/framework/loops.h"
#include "server/kernels/framework/walk.h"
#include "server/kernels/linalg/openblas.h"
#include "server/runtime/exec/step.h"

enum {
  MAX_TILE = 1024,  // rows or columns. This bounds BLAS's buffers, and the wait for a cancelled step.
  MIN_TILE = 16,
  TINY_WORK = 256,    // multiplications, below which a plain loop beats a call to BLAS
  WORK_PER_BYTE = 2,  // multiplications in the time that memory delivers a byte
};

// Element [i, j], after any transposition, is at `data + i * row_step + j * column_step`.
typedef struct matrix {
  const void *data;
  int64_t row_step, column_step;
  int stored_width;
  CBLAS_TRANSPOSE form;
} matrix;

// out[m, n] = x[m, k] y[k, n]
typedef struct product_tile {
  matrix x, y;
  void *out;
  int m, n, k, out_width;
} product_tile;

// Defines a product that does not call BLAS, for integers and for tiny tiles.
#define DEFINE_PLAIN_LOOP(dtype, Element, name)                                                   \
  static void name##_##dtype(const product_tile *given) {                                         \
    const product_tile tile = *given;                                                             \
    for (int i = 0; i < tile.m; i++) {                                                            \
      Element *out = (Element *)tile.out + (int64_t)i * tile.out_width;                           \
      memset(out, 0, (size_t)tile.n * sizeof(Element));                                           \
      for (int p = 0; p < tile.k; p++) {                                                          \
        Element x = ((const Element *)tile.x.data)[i * tile.x.row_step + p * tile.x.column_step]; \
        const Element *y = (const Element *)tile.y.data + p * tile.y.row_step;                    \
        PD_INDEPENDENT_ITERATIONS                                                                 \
        for (int j = 0; j < tile.n; j++) out[j] += x * y[j * tile.y.column_step];                 \
      }                                                                                           \
    }                                                                                             \
  }
PD_FOR_FLOAT_TYPES(DEFINE_PLAIN_LOOP, loop)
DEFINE_PLAIN_LOOP(PD_INT32, int32_t, loop)
DEFINE_PLAIN_LOOP(PD_INT64, int64_t, loop)

// Defines the product for a real type. It uses gemv for one row or column, where gemm would spend longer on
// packing the matrix than on multiplying it.
#define DEFINE_REAL_BLAS(dtype, gemm, gemv)                                                          \
  static void blas_##dtype(const product_tile *tile) {                                               \
    if ((int64_t)tile->m * tile->n <= TINY_WORK / tile->k) {                                         \
      loop_##dtype(tile);                                                                            \
      return;                                                                                        \
    }                                                                                                \
    pd_openblas_enter();                                                                             \
    if (tile->n == 1) {                                                                              \
      bool plain = tile->x.form == CblasNoTrans;                                                     \
      gemv(CblasRowMajor, tile->x.form, plain ? tile->m : tile->k, plain ? tile->k : tile->m, 1,     \
           tile->x.data, tile->x.stored_width, tile->y.data, (int)tile->y.row_step, 0, tile->out,    \
           tile->out_width);                                                                         \
    } else if (tile->m == 1) {                                                                       \
      bool plain = tile->y.form == CblasNoTrans;                                                     \
      gemv(CblasRowMajor, plain ? CblasTrans : CblasNoTrans, plain ? tile->k : tile->n,              \
           plain ? tile->n : tile->k, 1, tile->y.data, tile->y.stored_width, tile->x.data,           \
           (int)tile->x.column_step, 0, tile->out, 1);                                               \
    } else {                                                                                         \
      gemm(CblasRowMajor, tile->x.form, tile->y.form, tile->m, tile->n, tile->k, 1, tile->x.data,    \
           tile->x.stored_width, tile->y.data, tile->y.stored_width, 0, tile->out, tile->out_width); \
    }                                                                                                \
    pd_openblas_leave();                                                                             \
  }
DEFINE_REAL_BLAS(PD_FLOAT32, cblas_sgemm, cblas_sgemv)
DEFINE_REAL_BLAS(PD_FLOAT64, cblas_dgemm, cblas_dgemv)

#define DEFINE_COMPLEX_BLAS(dtype, Element, gemm)                                                           \
  static void blas_##dtype(const product_tile *tile) {                                                      \
    pd_openblas_enter();                                                                                    \
    gemm(CblasRowMajor, tile->x.form, tile->y.form, tile->m, tile->n, tile->k, &(Element){1}, tile->x.data, \
         tile->x.stored_width, tile->y.data, tile->y.stored_width, &(Element){0}, tile->out,                \
         tile->out_width);                                                                                  \
    pd_openblas_leave();                                                                                    \
  }
DEFINE_COMPLEX_BLAS(PD_COMPLEX64, pd_complex64, cblas_cgemm)
DEFINE_COMPLEX_BLAS(PD_COMPLEX128, pd_complex128, cblas_zgemm)

static void (*const multipliers[PD_DTYPE_COUNT])(const product_tile *) = {
    [PD_INT32] = loop_PD_INT32, [PD_INT64] = loop_PD_INT64, PD_FOR_INEXACT_TYPES(PD_LOOP_ENTRY, blas)};

pd_dtype pd_matmul_dtype(pd_dtype dtype) {
  if (multipliers[pd_working_dtype(dtype)]) return pd_working_dtype(dtype);
  return pd_dtype_size(dtype) == sizeof(int64_t) ? PD_INT64 : PD_INT32;
}

typedef struct product {
  pd_factor x, y;
  pd_tensor *out;
  int64_t m, n, k;
  pd_shape shape;
  pd_walk batches;
  int64_t tile_rows, tile_columns, tiles_down, tiles_across;
  pd_cancel *cancel;
} product;

static int64_t rows_of(pd_factor factor) {
  return factor.tensor->sizes[factor.tensor->rank - (factor.form == PD_MATRIX_PLAIN ? 2 : 1)];
}

static int64_t columns_of(pd_factor factor) {
  return factor.tensor->sizes[factor.tensor->rank - (factor.form == PD_MATRIX_PLAIN ? 1 : 2)];
}

static CBLAS_TRANSPOSE blas_form(pd_matrix_form form) {
  if (form == PD_MATRIX_PLAIN) return CblasNoTrans;
  return form == PD_MATRIX_ADJOINT ? CblasConjTrans : CblasTrans;
}

// One matrix of the factor, from [row, column] on.
static matrix matrix_from(pd_factor factor, int64_t batch, int64_t row, int64_t column) {
  int64_t width = factor.tensor->sizes[factor.tensor->rank - 1];
  bool plain = factor.form == PD_MATRIX_PLAIN;
  matrix result = {.row_step = plain ? width : 1,
                   .column_step = plain ? 1 : width,
                   .stored_width = (int)width,
                   .form = blas_form(factor.form)};
  result.data = pd_tensor_at(factor.tensor, batch * rows_of(factor) * columns_of(factor) +
                                                row * result.row_step + column * result.column_step);
  return result;
}

static void multiply_tiles(void *context, int64_t begin, int64_t end) {
  const product *plan = context;
  for (int64_t item = begin; item < end && !pd_cancel_reason(plan->cancel); item++) {
    int64_t column = item % plan->tiles_across * plan->tile_columns, band = item / plan->tiles_across;
    int64_t row = band % plan->tiles_down * plan->tile_rows, batch = band / plan->tiles_down;
    int64_t x_batch = 0, y_batch = 0, rest = batch;
    for (int axis = plan->batches.rank; axis-- > 0; rest /= plan->batches.sizes[axis]) {
      x_batch += rest % plan->batches.sizes[axis] * plan->batches.strides[axis][0];
      y_batch += rest % plan->batches.sizes[axis] * plan->batches.strides[axis][1];
    }
    multipliers[plan->out->dtype](
        &(product_tile){matrix_from(plan->x, x_batch, row, 0), matrix_from(plan->y, y_batch, 0, column),
                        pd_tensor_at(plan->out, (batch * plan->m + row) * plan->n + column),
                        (int)PD_MIN(plan->m - row, plan->tile_rows),
                        (int)PD_MIN(plan->n - column, plan->tile_columns), (int)plan->k, (int)plan->n});
  }
}

static pd_dims batch_dims(pd_factor factor) {
  return pd_dims_slice(pd_tensor_dims(factor.tensor), 0, factor.tensor->rank - 2);
}

static pd_status *lay_out(pd_factor x, pd_factor y, product *out_plan) {
  PD_REQUIRE(columns_of(x) == rows_of(y),
             "the matrix sizes do not fit: shapes %s%s and %s%s give %" PRId64 " columns against %" PRId64
             " rows",
             PD_SHAPE_TEXT(x.tensor), x.form ? " transposed" : "", PD_SHAPE_TEXT(y.tensor),
             y.form ? " transposed" : "", columns_of(x), rows_of(y));
  *out_plan = (product){.x = x, .y = y, .m = rows_of(x), .n = columns_of(y), .k = columns_of(x)};
  PD_TRY(pd_broadcast((pd_dims[]){batch_dims(x), batch_dims(y)}, 2, &out_plan->shape, &out_plan->batches));
  pd_shape_extend(&out_plan->shape, PD_DIMS(out_plan->m, out_plan->n));
  return NULL;
}

static int64_t divide_up(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

// Tiles of equal size, and at least one for each thread that is worth using.
static void choose_tiles(product *plan, int64_t batches, int parts) {
  int64_t down = divide_up(plan->m, MAX_TILE), across = divide_up(plan->n, MAX_TILE);
  while (batches * down * across < 4 * parts && batches * down * across % parts) {
    if (PD_MAX(plan->m / down, plan->n / across) < 2 * MIN_TILE) break;
    if (plan->m / down >= plan->n / across) {
      down++;
    } else {
      across++;
    }
  }
  plan->tile_rows = divide_up(plan->m, down);
  plan->tile_columns = divide_up(plan->n, across);
  plan->tiles_down = divide_up(plan->m, plan->tile_rows);
  plan->tiles_across = divide_up(plan->n, plan->tile_columns);
}

// As pd_parallel_for counts it.
static size_t cost_of(const product *plan, int64_t rows, int64_t columns) {
  double outputs = (double)rows * (double)columns, size = (double)pd_dtype_size(plan->out->dtype);
  double bytes =
      (double)plan->k * (outputs / WORK_PER_BYTE + (double)(rows + columns) * size) + outputs * size;
  return (size_t)PD_MIN(bytes, 0x1p60) + PD_CACHE_LINE;
}

pd_status *pd_matmul(const pd_context *context, pd_factor x, pd_factor y, pd_tensor **out_product) {
  product plan;
  PD_TRY(lay_out(x, y, &plan));
  if (!plan.k) return pd_tensor_new_zeros(x.tensor->dtype, pd_shape_dims(&plan.shape), out_product);
  PD_TRY(pd_tensor_new(x.tensor->dtype, pd_shape_dims(&plan.shape), out_product));
  plan.out = *out_product;
  if (!plan.out->count) return NULL;
  if (PD_MAX(PD_MAX(plan.m, plan.n), plan.k) > INT_MAX)
    return pd_error(PD_UNIMPLEMENTED, "a matrix cannot have more than %d rows or columns", INT_MAX);
  int64_t batches = plan.out->count / (plan.m * plan.n);
  // If y is a single matrix, the batches of x are as good as one tall matrix.
  if (x.form == PD_MATRIX_PLAIN && y.tensor->count == plan.k * plan.n) {
    plan.m *= batches;
    plan.batches.rank = 0;
    batches = 1;
  }
  plan.cancel = &context->step->cancel;
  choose_tiles(&plan, batches, pd_pool_parts(context->pool, cost_of(&plan, batches * plan.m, plan.n)));
  pd_parallel_for(context->pool, batches * plan.tiles_down * plan.tiles_across,
                  cost_of(&plan, plan.tile_rows, plan.tile_columns), multiply_tiles, &plan);
  return pd_status_retain(pd_cancel_reason(plan.cancel));
}

static bool is_long(pd_factor x, pd_factor y) {
  double k = (double)PD_MAX(columns_of(x), 1), work = k * (double)rows_of(x) * (double)columns_of(y);
  pd_dims xs = batch_dims(x), ys = batch_dims(y);
  for (int back = 1; back <= PD_MAX(xs.rank, ys.rank); back++)
    work *= (double)PD_MAX(back <= xs.rank ? xs.sizes[xs.rank - back] : 1,
                           back <= ys.rank ? ys.sizes[ys.rank - back] : 1);
  return work > PD_INLINE_MULTIPLICATIONS;
}

static pd_status *multiply_inputs(pd_context *context, pd_matrix_form x_form, pd_matrix_form y_form) {
  pd_tensor **inputs = context->inputs;
  if (!context->may_block && is_long((pd_factor){inputs[0], x_form}, (pd_factor){inputs[1], y_form}))
    return pd_would_block();
  for (int i = 0; i < 2; i++)
    PD_TRY(pd_convert_tensor(context->pool, &inputs[i], pd_matmul_dtype(context->kernel->outputs[0].dtype)));
  return pd_matmul(context, (pd_factor){inputs[0], x_form}, (pd_factor){inputs[1], y_form},
                   &context->outputs[0]);
}

static pd_matrix_form form_if(const pd_context *context, const char *attr, pd_matrix_form form) {
  return pd_attr_bool(pd_attrs_of(context), attr) ? form : PD_MATRIX_PLAIN;
}

pd_status *pd_multiply_matrices(pd_context *context) {
  PD_TRY(pd_input_check_rank(context, 0, 2));
  PD_TRY(pd_input_check_rank(context, 1, 2));
  return multiply_inputs(context, form_if(context, "transpose_a", PD_MATRIX_TRANSPOSED),
                         form_if(context, "transpose_b", PD_MATRIX_TRANSPOSED));
}

pd_status *pd_multiply_batches(pd_context *context) {
  const pd_tensor *x = context->inputs[0], *y = context->inputs[1];
  PD_REQUIRE(x->rank >= 2 && y->rank >= 2,
             "x and y must have at least 2 dimensions, but have shapes %s and %s", PD_SHAPE_TEXT(x),
             PD_SHAPE_TEXT(y));
  return multiply_inputs(context, form_if(context, "adj_x", PD_MATRIX_ADJOINT),
                         form_if(context, "adj_y", PD_MATRIX_ADJOINT));
}
