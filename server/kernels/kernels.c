#include "server/kernels/kernels.h"

#define FAMILY(name) extern const pd_op_family pd_##name##_ops;
#include "server/kernels/families.inc"
#undef FAMILY

#define FAMILY(name) &pd_##name##_ops,
const pd_op_family *const pd_op_families[] = {
#include "server/kernels/families.inc"
    NULL};
