// A recording in the two formats that it leaves the daemon in. Either can be made of it, once.
#pragma once

#include "common/wire/writer.h"
#include "server/trace/recording.h"

// A paramd.v1.Profile.
PD_MUST_USE pd_status *pd_write_profile(pd_writer *writer, pd_recording *recording, const char *task);

// A tensorflow.profiler.XSpace, for TensorBoard. It has no loans.
PD_MUST_USE pd_status *pd_write_xspace(pd_writer *writer, pd_recording *recording, const char *host,
                                       bool *out_is_empty);
