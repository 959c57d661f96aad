#include "server/kernels/kernels.h"

// The Makefile writes families.inc, with a line for each file NAME_ops.c.
#define FAMILY(name) extern const pd_op_family pd_##name##_ops;
#include "families.inc"
#undef FAMILY

#define FAMILY(name) &pd_##name##_ops,
const pd_op_family *const pd_op_families[] = {
#include "families.inc"
    NULL};
