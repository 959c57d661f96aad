// Makes OpenBLAS fit for a server. paramd links the build that is thread-safe, and has it start no threads of
// its own, since the pool already divides the work.
#pragma once

// Every call to BLAS or LAPACK stands between these two. Entering waits while too many threads are inside.
void pd_openblas_enter(void);
void pd_openblas_leave(void);
