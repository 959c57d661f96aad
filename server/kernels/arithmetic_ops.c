// The arithmetic that initialisers and optimizers are built from.
#include <tgmath.h>

#include "server/kernels/elementwise.h"

PD_EACH_NUMBER(PD_BINARY_LOOP, add, x + y)
PD_EACH_NUMBER(PD_BINARY_LOOP, subtract, x - y)
PD_EACH_NUMBER(PD_BINARY_LOOP, multiply, (x * y))
PD_EACH_INEXACT(PD_BINARY_LOOP, divide, x / y)
// Callers refuse a divisor of 0. The lowest integer over -1 would trap too, so it wraps instead.
PD_EACH_SIGNED(PD_BINARY_LOOP, divide, y == -1 ? -x : y ? x / y : 0)
PD_EACH_UNSIGNED(PD_BINARY_LOOP, divide, y ? x / y : 0)
PD_EACH_FLOAT(PD_BINARY_LOOP, minimum, PD_FLOAT_MIN(x, y))
PD_EACH_FLOAT(PD_BINARY_LOOP, maximum, PD_FLOAT_MAX(x, y))
PD_EACH_INT(PD_BINARY_LOOP, minimum, PD_MIN(x, y))
PD_EACH_INT(PD_BINARY_LOOP, maximum, PD_MAX(x, y))

const pd_binary_op pd_add = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, add)}, .hot = PD_HOT_ADD};
const pd_binary_op pd_subtract = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, subtract)}, .hot = PD_HOT_SUBTRACT};
const pd_binary_op pd_multiply = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, multiply)}, .hot = PD_HOT_MULTIPLY};
const pd_binary_op pd_divide = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, divide)}, .hot = PD_HOT_DIVIDE};
const pd_binary_op pd_minimum = {.loops = {PD_EACH_REAL(PD_LOOP_ENTRY, minimum)}, .hot = PD_HOT_MINIMUM};
const pd_binary_op pd_maximum = {.loops = {PD_EACH_REAL(PD_LOOP_ENTRY, maximum)}, .hot = PD_HOT_MAXIMUM};

PD_EACH_NUMBER(PD_UNARY_LOOP, negate, -x)
PD_EACH_NUMBER(PD_UNARY_LOOP, square, (x * x))
PD_EACH_INEXACT(PD_UNARY_LOOP, root, sqrt(x))
PD_EACH_INEXACT(PD_UNARY_LOOP, inverse_root, 1 / sqrt(x))

static const pd_unary_op negate = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, negate)}};
static const pd_unary_op square = {.loops = {PD_EACH_NUMBER(PD_LOOP_ENTRY, square)}};
static const pd_unary_op root = {.loops = {PD_EACH_INEXACT(PD_LOOP_ENTRY, root)}, .hot = PD_HOT_SQRT};
static const pd_unary_op inverse_root = {.loops = {PD_EACH_INEXACT(PD_LOOP_ENTRY, inverse_root)}, .hot = PD_HOT_RSQRT};

#define UNARY(name, types, op) PD_OP(name, "x:T -> y:T", "T:type{" types "}", .compute = pd_unary_compute, .data = &(op))
#define BINARY(name, types, op) PD_OP(name, "x:T y:T -> z:T", "T:type{" types "}", .compute = pd_binary_compute, .data = &(op))

static const pd_op_def ops[] = {
    BINARY("Add", "number", pd_add),
    BINARY("AddV2", "number", pd_add),
    BINARY("Sub", "number", pd_subtract),
    BINARY("Mul", "number", pd_multiply),
    BINARY("RealDiv", "floats,complex", pd_divide),
    BINARY("Minimum", "real", pd_minimum),
    BINARY("Maximum", "real", pd_maximum),
    UNARY("Neg", "floats,signed,complex", negate),
    UNARY("Square", "number", square),
    UNARY("Sqrt", "floats,complex", root),
    UNARY("Rsqrt", "floats,complex", inverse_root),
};
PD_OP_FAMILY(arithmetic, ops);
