// Factorisations, inverses and linear systems, which alternating least squares, second-order optimizers and
// spectral norms keep beside their variables. LAPACK does each in double precision, on column-major copies.
#include <cblas.h>
#include <complex.h>
#include <lapacke.h>
#include <limits.h>
#include <math.h>

#include "server/kernels/framework/convert.h"
#include "server/kernels/linalg/matmul.h"
#include "server/kernels/linalg/openblas.h"
#include "server/runtime/exec/step.h"

// Room for each row or column, which is enough for LAPACK's blocked algorithms.
enum { WORK_PER_ROW = 128 };

// One matrix of a batch. A scalar or a vector has sizes of 1 where it has no axis.
typedef struct matrix {
  int rank, rows, columns;
  void *data;
} matrix;

typedef struct matrix_problem {
  const pd_attrs *attrs;
  bool is_complex;
  matrix a, b, out[3];  // `a` and `b` may be overwritten
  int *pivots, work_size;
  double *reals, *real_work;  // `reals` has a number for each row
  void *work;
} matrix_problem;

typedef struct solver {
  void (*shape)(matrix_problem *problem);  // sets the sizes of the outputs
  pd_status *(*solve)(matrix_problem *problem);
  bool takes_oblongs, broadcasts;
} solver;

// Calls the real or the complex form of a LAPACK routine.
#define CALL_LAPACK(problem, name, ...)                                          \
  ((problem)->is_complex ? LAPACKE_z##name##_work(LAPACK_COL_MAJOR, __VA_ARGS__) \
                         : LAPACKE_d##name##_work(LAPACK_COL_MAJOR, __VA_ARGS__))

static double complex get(const matrix_problem *problem, const matrix *m, int64_t row, int64_t column) {
  int64_t at = column * m->rows + row;
  return problem->is_complex ? ((const double complex *)m->data)[at] : ((const double *)m->data)[at];
}

static void set(const matrix_problem *problem, const matrix *m, int64_t row, int64_t column,
                double complex value) {
  int64_t at = column * m->rows + row;
  if (problem->is_complex) {
    ((double complex *)m->data)[at] = value;
  } else {
    ((double *)m->data)[at] = creal(value);
  }
}

// Expands to loops whose body has the `row` and `column` of each cell.
#define FOR_EACH_CELL(m)                                \
  for (int column = 0; column < (m)->columns; column++) \
    for (int row = 0; row < (m)->rows; row++)

static bool is_finite(const matrix_problem *problem, const matrix *m, bool only_lower) {
  FOR_EACH_CELL(m) {
    double complex value = get(problem, m, row, column);
    if ((!only_lower || row >= column) && !(isfinite(creal(value)) && isfinite(cimag(value)))) return false;
  }
  return true;
}

static void copy(const matrix_problem *problem, const matrix *to, const matrix *from) {
  FOR_EACH_CELL(to) set(problem, to, row, column, get(problem, from, row, column));
}

// ---- Linear systems ----

static void shape_of_a(matrix_problem *problem) {
  problem->out[0] = problem->a;
}

static void shape_of_b(matrix_problem *problem) {
  problem->out[0] = problem->b;
}

// A matrix that is not positive definite gives NaN.
static pd_status *cholesky(matrix_problem *problem) {
  bool failed = CALL_LAPACK(problem, potrf, 'L', problem->a.rows, problem->a.data, problem->a.rows) != 0;
  FOR_EACH_CELL(&problem->a) {
    double complex value = 0;
    if (row >= column) value = failed ? NAN : get(problem, &problem->a, row, column);
    set(problem, problem->out, row, column, value);
  }
  return NULL;
}

// Replaces the output, which holds the right-hand sides.
static pd_status *solve_in_place(matrix_problem *problem) {
  int n = problem->a.rows;
  PD_REQUIRE(!CALL_LAPACK(problem, getrf, n, n, problem->a.data, n, problem->pivots),
             "Input matrix is not invertible.");
  char form = 'N';
  if (pd_attr_bool(problem->attrs, "adjoint")) form = problem->is_complex ? 'C' : 'T';
  CALL_LAPACK(problem, getrs, form, n, problem->out[0].columns, problem->a.data, n, problem->pivots,
              problem->out[0].data, n);
  return NULL;
}

static pd_status *invert(matrix_problem *problem) {
  FOR_EACH_CELL(&problem->a) set(problem, problem->out, row, column, row == column);
  return solve_in_place(problem);
}

static pd_status *solve(matrix_problem *problem) {
  copy(problem, problem->out, &problem->b);
  return solve_in_place(problem);
}

// A zero on the diagonal gives infinities or NaN.
static pd_status *solve_triangular(matrix_problem *problem) {
  int n = problem->a.rows;
  copy(problem, problem->out, &problem->b);
  CBLAS_UPLO half = pd_attr_bool(problem->attrs, "lower") ? CblasLower : CblasUpper;
  CBLAS_TRANSPOSE form = pd_attr_bool(problem->attrs, "adjoint") ? CblasConjTrans : CblasNoTrans;
  if (problem->is_complex) {
    cblas_ztrsm(CblasColMajor, CblasLeft, half, form, CblasNonUnit, n, problem->b.columns,
                &(double complex){1}, problem->a.data, n, problem->out[0].data, n);
  } else {
    cblas_dtrsm(CblasColMajor, CblasLeft, half, form, CblasNonUnit, n, problem->b.columns, 1, problem->a.data,
                n, problem->out[0].data, n);
  }
  return NULL;
}

// ---- Determinants ----

static void shape_of_scalars(matrix_problem *problem) {
  problem->out[0] = problem->out[1] = (matrix){0, 1, 1, NULL};
}

static pd_status *log_determinant(matrix_problem *problem) {
  int n = problem->a.rows;
  if (n) CALL_LAPACK(problem, getrf, n, n, problem->a.data, n, problem->pivots);
  double complex sign = 1;
  double logarithm = 0;
  for (int i = 0; i < n; i++) {
    double complex pivot = get(problem, &problem->a, i, i);
    sign *= (problem->pivots[i] == i + 1 ? pivot : -pivot) / cabs(pivot);
    logarithm += log(cabs(pivot));
  }
  set(problem, &problem->out[0], 0, 0, isfinite(logarithm) ? sign : 0);
  if (isnan(logarithm)) logarithm = -INFINITY;
  set(problem, &problem->out[1], 0, 0, logarithm);
  return NULL;
}

static pd_status *determinant(matrix_problem *problem) {
  PD_TRY(log_determinant(problem));
  set(problem, problem->out, 0, 0,
      get(problem, &problem->out[0], 0, 0) * exp(creal(get(problem, &problem->out[1], 0, 0))));
  return NULL;
}

// ---- Spectra. An output that was not asked for has a rank of -1, and comes out as a scalar 0. ----

static void shape_of_eigenpairs(matrix_problem *problem) {
  problem->out[0] = (matrix){1, problem->a.rows, 1, NULL};
  problem->out[1] = pd_attr_bool(problem->attrs, "compute_v") ? problem->a : (matrix){.rank = -1};
}

static pd_status *eigenpairs(matrix_problem *problem) {
  int n = problem->a.rows;
  char job = problem->out[1].rank < 0 ? 'N' : 'V';
  PD_REQUIRE(is_finite(problem, &problem->a, true) &&
                 !(problem->is_complex
                       ? LAPACKE_zheev_work(LAPACK_COL_MAJOR, job, 'L', n, problem->a.data, n, problem->reals,
                                            problem->work, problem->work_size, problem->real_work)
                       : LAPACKE_dsyev_work(LAPACK_COL_MAJOR, job, 'L', n, problem->a.data, n, problem->reals,
                                            problem->work, problem->work_size)),
             "the eigenvalues could not be found; the input may not be finite");
  for (int i = 0; i < n; i++) set(problem, problem->out, i, 0, problem->reals[i]);
  copy(problem, &problem->out[1], &problem->a);
  return NULL;
}

static void shape_of_singular_triples(matrix_problem *problem) {
  int m = problem->a.rows, n = problem->a.columns, least = PD_MIN(m, n);
  bool is_full = pd_attr_bool(problem->attrs, "full_matrices"),
       has_vectors = pd_attr_bool(problem->attrs, "compute_uv");
  problem->out[0] = (matrix){1, least, 1, NULL};
  problem->out[1] = has_vectors ? (matrix){2, m, is_full ? m : least, NULL} : (matrix){.rank = -1};
  problem->out[2] = has_vectors ? (matrix){2, n, is_full ? n : least, NULL} : (matrix){.rank = -1};
}

// LAPACK gives the adjoint of v. It lands in `b`, which has the sizes for it.
static pd_status *singular_triples(matrix_problem *problem) {
  int m = problem->a.rows, n = problem->a.columns, stride = PD_MAX(problem->b.rows, 1);
  const matrix *u = &problem->out[1], *v = &problem->out[2];
  if (!m || !n) {
    for (const matrix *basis = u; basis <= v; basis++)
      FOR_EACH_CELL(basis) set(problem, basis, row, column, row == column);
    return NULL;
  }
  char job = 'N';  // LAPACK's letters ask for no vectors, all of them, or some
  if (u->rank >= 0) job = pd_attr_bool(problem->attrs, "full_matrices") ? 'A' : 'S';
  bool failed =
      !is_finite(problem, &problem->a, false) ||
      (problem->is_complex
           ? LAPACKE_zgesvd_work(LAPACK_COL_MAJOR, job, job, m, n, problem->a.data, m, problem->reals,
                                 u->data, m, problem->b.data, stride, problem->work, problem->work_size,
                                 problem->real_work)
           : LAPACKE_dgesvd_work(LAPACK_COL_MAJOR, job, job, m, n, problem->a.data, m, problem->reals,
                                 u->data, m, problem->b.data, stride, problem->work, problem->work_size));
  for (int i = 0; i < problem->out[0].rows; i++)
    set(problem, problem->out, i, 0, failed ? NAN : problem->reals[i]);
  FOR_EACH_CELL(v) set(problem, v, row, column, failed ? NAN : conj(get(problem, &problem->b, column, row)));
  if (failed) FOR_EACH_CELL(u) set(problem, u, row, column, NAN);
  return NULL;
}

// ---- Batches ----

static pd_dims batch_of(const pd_tensor *tensor) {
  return pd_dims_slice(pd_tensor_dims(tensor), 0, tensor->rank - 2);
}

static pd_status *read_sizes(const pd_context *context, uint32_t input, matrix *out_matrix) {
  const pd_tensor *tensor = context->inputs[input];
  PD_REQUIRE(tensor->rank >= 2, "%s must have at least 2 dimensions, but has shape %s",
             pd_kernel_input_name(context->kernel, input), PD_SHAPE_TEXT(tensor));
  const int64_t *sizes = tensor->sizes + tensor->rank - 2;
  if (PD_MAX(sizes[0], sizes[1]) > INT_MAX / WORK_PER_ROW / 2)
    return pd_error(PD_UNIMPLEMENTED, "a matrix may have at most %d rows or columns",
                    INT_MAX / WORK_PER_ROW / 2);
  *out_matrix = (matrix){2, (int)sizes[0], (int)sizes[1], NULL};
  return NULL;
}

static pd_status *read_problem(const pd_context *context, matrix_problem *problem, pd_shape *out_batch) {
  const solver *kind = context->kernel->data;
  const pd_tensor *a = context->inputs[0], *b = context->inputs[context->kernel->input_count - 1];
  PD_TRY(read_sizes(context, 0, &problem->a));
  PD_REQUIRE(kind->takes_oblongs || problem->a.rows == problem->a.columns,
             "the matrices must be square, but have shape %s", PD_SHAPE_TEXT(a));
  if (context->kernel->input_count > 1) PD_TRY(read_sizes(context, 1, &problem->b));
  bool fits = !problem->b.rank || (problem->b.rows == problem->a.rows &&
                                   (kind->broadcasts || pd_dims_equal(batch_of(a), batch_of(b))));
  out_batch->rank = PD_MAX(a->rank, b->rank) - 2;
  for (int back = 1; back <= out_batch->rank; back++) {
    int64_t x = back <= a->rank - 2 ? a->sizes[a->rank - 2 - back] : 1,
            y = back <= b->rank - 2 ? b->sizes[b->rank - 2 - back] : 1;
    fits = fits && (x == y || x == 1 || y == 1);
    out_batch->sizes[out_batch->rank - back] = x == 1 ? y : x;
  }
  PD_REQUIRE(fits, "matrix has shape %s, which does not fit rhs's, %s", PD_SHAPE_TEXT(a), PD_SHAPE_TEXT(b));
  kind->shape(problem);
  return NULL;
}

static pd_status *new_output(pd_context *context, uint32_t output, pd_shape shape, const matrix *form) {
  if (form->rank < 0) shape.rank = 0;
  if (form->rank > 0) pd_shape_add(&shape, form->rows);
  if (form->rank > 1) pd_shape_add(&shape, form->columns);
  return pd_tensor_new_zeros(context->inputs[0]->dtype, pd_shape_dims(&shape), &context->outputs[output]);
}

static pd_status *make_room(matrix_problem *problem, pd_arena *scratch) {
  size_t size = problem->is_complex ? sizeof(double complex) : sizeof(double);
  if (!problem->b.rank) problem->b = (matrix){0, problem->out[2].columns, problem->out[2].rows, NULL};
  matrix *all[] = {&problem->a, &problem->b, &problem->out[0], &problem->out[1], &problem->out[2]};
  for (size_t i = 0; i < PD_COUNT_OF(all); i++) {
    all[i]->data = pd_arena_alloc(scratch, (size_t)all[i]->rows * (size_t)all[i]->columns + 1, size);
    if (!all[i]->data) return pd_out_of_memory();
  }
  size_t rows = (size_t)PD_MAX(problem->a.rows, problem->a.columns) + 1;
  problem->work_size = (int)rows * WORK_PER_ROW;
  problem->work = pd_arena_alloc(scratch, (size_t)problem->work_size, size);
  problem->pivots = pd_arena_alloc(scratch, rows, sizeof *problem->pivots);
  problem->reals = pd_arena_alloc(scratch, rows, sizeof *problem->reals);
  problem->real_work = pd_arena_alloc(scratch, 5 * rows, sizeof *problem->real_work);
  return problem->work && problem->pivots && problem->reals && problem->real_work ? NULL : pd_out_of_memory();
}

// A row-major matrix of `tensor` is the column-major one of its transpose.
static matrix transposed_in(const pd_tensor *tensor, int64_t index, const matrix *form) {
  return (matrix){2, form->columns, form->rows, pd_tensor_at(tensor, index * form->rows * form->columns)};
}

static void load(const matrix_problem *problem, const matrix *to, const pd_tensor *from, pd_dims batch,
                 int64_t index) {
  pd_dims from_batch = batch_of(from);
  int64_t source = 0, stride = 1;
  for (int back = 1; back <= from_batch.rank; back++) {
    source += index % from_batch.sizes[from_batch.rank - back] * stride;
    stride *= from_batch.sizes[from_batch.rank - back];
    index /= batch.sizes[batch.rank - back];
  }
  matrix given = transposed_in(from, source, to);
  FOR_EACH_CELL(to) set(problem, to, row, column, get(problem, &given, column, row));
}

static pd_status *solve_each(pd_context *context, matrix_problem *problem, pd_dims batch, pd_arena *scratch) {
  const solver *kind = context->kernel->data;
  PD_TRY(make_room(problem, scratch));
  for (int64_t index = 0; index < pd_dims_product(batch); index++) {
    PD_TRY(pd_status_retain(pd_cancel_reason(&context->step->cancel)));
    for (uint32_t i = 0; i < context->kernel->input_count; i++)
      load(problem, i ? &problem->b : &problem->a, context->inputs[i], batch, index);
    pd_openblas_enter();
    pd_status *status = kind->solve(problem);
    pd_openblas_leave();
    PD_TRY(status);
    for (uint32_t i = 0; i < context->kernel->output_count; i++) {
      matrix to = transposed_in(context->outputs[i], index, &problem->out[i]);
      FOR_EACH_CELL(&to) set(problem, &to, row, column, get(problem, &problem->out[i], column, row));
    }
  }
  return NULL;
}

static pd_status *solve_batch(pd_context *context) {
  const pd_kernel *kernel = context->kernel;
  matrix_problem problem = {.attrs = &kernel->attrs,
                            .is_complex = pd_dtype_in(context->inputs[0]->dtype, PD_COMPLEXES)};
  pd_shape batch;
  PD_TRY(read_problem(context, &problem, &batch));
  double side = PD_MAX(PD_MAX(problem.a.rows, problem.a.columns), problem.b.columns),
         work = 32 * side * side * side;
  for (int axis = 0; axis < batch.rank; axis++) work *= (double)batch.sizes[axis];
  if (!context->may_block && work > PD_INLINE_MULTIPLICATIONS) return pd_would_block();
  for (uint32_t i = 0; i < kernel->input_count; i++)
    PD_TRY(pd_convert_tensor(context->pool, &context->inputs[i],
                             problem.is_complex ? PD_COMPLEX128 : PD_FLOAT64));
  bool has_results = false;
  for (uint32_t i = 0; i < kernel->output_count; i++) {
    PD_TRY(new_output(context, i, batch, &problem.out[i]));
    has_results |= problem.out[i].rank >= 0 && context->outputs[i]->count > 0;
  }
  pd_arena scratch = {0};
  pd_status *status = has_results ? solve_each(context, &problem, pd_shape_dims(&batch), &scratch) : NULL;
  pd_arena_clear(&scratch);
  for (uint32_t i = 0; i < kernel->output_count && !status; i++)
    status = pd_output_to_declared_dtype(context, i);
  return status;
}

#define DECLARE_SOLVER(name, signature, attrs, ...)                                                \
  PD_OP(name, signature, attrs " T:type{float16,float32,float64,complex}", .compute = solve_batch, \
        .data = &(const solver){__VA_ARGS__})

static const pd_op_def ops[] = {
    DECLARE_SOLVER("Cholesky", "input:T -> output:T", "", .shape = shape_of_a, .solve = cholesky),
    DECLARE_SOLVER("MatrixInverse", "input:T -> output:T", "adjoint:bool=false", .shape = shape_of_a,
                   .solve = invert),
    DECLARE_SOLVER("MatrixSolve", "matrix:T rhs:T -> output:T", "adjoint:bool=false", .shape = shape_of_b,
                   .solve = solve),
    DECLARE_SOLVER("MatrixTriangularSolve", "matrix:T rhs:T -> output:T",
                   "lower:bool=true adjoint:bool=false", .shape = shape_of_b, .solve = solve_triangular,
                   .broadcasts = true),
    DECLARE_SOLVER("MatrixDeterminant", "input:T -> output:T", "", .shape = shape_of_scalars,
                   .solve = determinant),
    DECLARE_SOLVER("LogMatrixDeterminant", "input:T -> sign:T log_abs_determinant:T", "",
                   .shape = shape_of_scalars, .solve = log_determinant),
    DECLARE_SOLVER("SelfAdjointEigV2", "input:T -> e:T v:T", "compute_v:bool=true",
                   .shape = shape_of_eigenpairs, .solve = eigenpairs),
    DECLARE_SOLVER("Svd", "input:T -> s:T u:T v:T", "compute_uv:bool=true full_matrices:bool=false",
                   .shape = shape_of_singular_triples, .solve = singular_triples, .takes_oblongs = true),
};
PD_OP_FAMILY(solver, ops);
