// A kernel's inputs as libparamd's feeds, and its fetches as the kernel's outputs.
#pragma once

#include "client/tensorflow/kernel.h"

// The feed borrows `name`, and the input's numbers. `*out_feed` starts zeroed, and is freed even after a
// failure.
bool pd_tf_feed_of_input(TF_OpKernelContext *context, size_t index, const char *name, pd_value *out_feed,
                         TF_Status *status);
void pd_tf_feed_free(pd_value *feed);

// Copies the fetch, which must have the output's type.
bool pd_tf_output_of_fetch(TF_OpKernelContext *context, size_t index, const pd_value *fetch,
                           TF_Status *status);
