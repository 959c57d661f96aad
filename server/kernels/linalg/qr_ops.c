// QR decomposition, by Householder reflections as in TensorFlow, so the signs agree too. LAPACK reads our
// row-major matrix as its transpose, and the LQ decomposition of that is the transpose of our QR.
#include <lapacke.h>
#include <limits.h>

#include "common/base/alloc.h"
#include "server/kernels/framework/convert.h"
#include "server/kernels/framework/loops.h"
#include "server/kernels/linalg/openblas.h"
#include "server/runtime/exec/step.h"

enum {
  BLOCK = 64,             // workspace for each column, which is enough for LAPACK's blocked algorithms
  INLINE_WORK = 1 << 22,  // multiplications that a network thread may do
};

// One m by n matrix, of which `a` is a copy to work in. q is m by width, and r is width by n.
typedef struct qr_problem {
  int m, n, width, work_size;
  void *a, *q, *r, *factors, *work;
} qr_problem;

// Defines solve_DTYPE from two LAPACK routines. After `decompose`, `a` has r on and above its diagonal, and
// the reflections below.
#define DEFINE_SOLVER(dtype, Element, decompose, form_q)                                                  \
  static void solve_##dtype(const qr_problem *problem) {                                                  \
    int k = PD_MIN(problem->m, problem->n);                                                               \
    const Element *a = problem->a;                                                                        \
    if (k)                                                                                                \
      decompose(LAPACK_COL_MAJOR, problem->n, problem->m, problem->a, problem->n, problem->factors,       \
                problem->work, problem->work_size);                                                       \
    for (int64_t row = 0; row < problem->m; row++) {                                                      \
      if (row < k)                                                                                        \
        memcpy((Element *)problem->r + row * problem->n + row, a + row * problem->n + row,                \
               (size_t)(problem->n - row) * sizeof(Element));                                             \
      memcpy((Element *)problem->q + row * problem->width, a + row * problem->n,                          \
             (size_t)k * sizeof(Element));                                                                \
    }                                                                                                     \
    form_q(LAPACK_COL_MAJOR, problem->width, problem->m, k, problem->q, problem->width, problem->factors, \
           problem->work, problem->work_size);                                                            \
  }
DEFINE_SOLVER(PD_FLOAT32, float, LAPACKE_sgelqf_work, LAPACKE_sorglq_work)
DEFINE_SOLVER(PD_FLOAT64, double, LAPACKE_dgelqf_work, LAPACKE_dorglq_work)
DEFINE_SOLVER(PD_COMPLEX64, pd_complex64, LAPACKE_cgelqf_work, LAPACKE_cunglq_work)
DEFINE_SOLVER(PD_COMPLEX128, pd_complex128, LAPACKE_zgelqf_work, LAPACKE_zunglq_work)

static void (*const solvers[PD_DTYPE_COUNT])(const qr_problem *) = {
    PD_FOR_INEXACT_TYPES(PD_LOOP_ENTRY, solve)};

typedef struct qr_job {
  const pd_context *context;
  qr_problem sizes;
  atomic_bool out_of_memory;
} qr_job;

static void solve_range(void *context, int64_t begin, int64_t end) {
  qr_job *job = context;
  const pd_tensor *input = job->context->inputs[0];
  qr_problem problem = job->sizes;
  size_t size = pd_dtype_size(input->dtype), matrix_bytes = (size_t)problem.m * (size_t)problem.n * size;
  problem.a = pd_malloc(matrix_bytes + ((size_t)problem.width + (size_t)problem.work_size) * size);
  if (!problem.a) {
    job->out_of_memory = true;
    return;
  }
  problem.factors = (char *)problem.a + matrix_bytes;
  problem.work = (char *)problem.factors + (size_t)problem.width * size;
  for (int64_t i = begin; i < end && !pd_cancel_reason(&job->context->step->cancel); i++) {
    memcpy(problem.a, pd_tensor_at(input, i * problem.m * problem.n), matrix_bytes);
    problem.q = pd_tensor_at(job->context->outputs[0], i * problem.m * problem.width);
    problem.r = pd_tensor_at(job->context->outputs[1], i * problem.width * problem.n);
    pd_openblas_enter();
    solvers[input->dtype](&problem);
    pd_openblas_leave();
  }
  pd_free(problem.a);
}

static pd_status *new_matrices(pd_context *context, uint32_t output, int64_t rows, int64_t columns) {
  const pd_tensor *input = context->inputs[0];
  pd_shape shape = {0};
  pd_shape_extend(&shape, pd_dims_slice(pd_tensor_dims(input), 0, input->rank - 2));
  pd_shape_extend(&shape, PD_DIMS(rows, columns));
  return pd_tensor_new_zeros(input->dtype, pd_shape_dims(&shape), &context->outputs[output]);
}

static pd_status *qr(pd_context *context) {
  pd_dims dims = pd_tensor_dims(context->inputs[0]);
  PD_REQUIRE(dims.rank >= 2, "input must have at least 2 dimensions, but has shape %s", PD_DIMS_TEXT(dims));
  int64_t m = dims.sizes[dims.rank - 2], n = dims.sizes[dims.rank - 1];
  int64_t width = pd_attr_bool(pd_attrs_of(context), "full_matrices") ? m : PD_MIN(m, n);
  int64_t batches = pd_dims_product(pd_dims_slice(dims, 0, dims.rank - 2));
  double work = (double)m * (double)PD_MAX(n, width) * (double)(PD_MIN(m, n) + 1);
  if (!context->may_block && work * (double)batches > INLINE_WORK) return pd_would_block();
  PD_TRY(pd_input_to_working_dtype(context, 0));
  PD_TRY(new_matrices(context, 0, m, width));
  PD_TRY(new_matrices(context, 1, width, n));
  if (context->outputs[0]->count) {
    if (m > INT_MAX / BLOCK || n > INT_MAX / BLOCK)
      return pd_error(PD_UNIMPLEMENTED, "Qr takes at most %d rows or columns", INT_MAX / BLOCK);
    qr_job job = {context,
                  {.m = (int)m, .n = (int)n, .width = (int)width, .work_size = BLOCK * (int)PD_MAX(n, width)},
                  false};
    pd_parallel_for(context->pool, batches, (size_t)PD_MIN(4 * work, 0x1p60), solve_range, &job);
    if (job.out_of_memory) return pd_out_of_memory();
    PD_TRY(pd_status_retain(pd_cancel_reason(&context->step->cancel)));
  }
  PD_TRY(pd_output_to_declared_dtype(context, 0));
  return pd_output_to_declared_dtype(context, 1);
}

static const pd_op_def ops[] = {
    PD_OP("Qr", "input:T -> q:T r:T", "full_matrices:bool=false T:type{float16,float32,float64,complex}",
          .compute = qr),
};
PD_OP_FAMILY(qr, ops);
