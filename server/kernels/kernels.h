// All the ops that paramd runs.
#pragma once

#include "server/runtime/op.h"

// Ends with NULL.
extern const pd_op_family *const pd_op_families[];
