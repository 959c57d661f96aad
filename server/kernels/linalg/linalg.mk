# OpenBLAS's serial build is linked statically, so the system's choice of BLAS cannot bring threads in, and so that
# openblas.c can stand between it and four functions that it calls.
OPENBLAS ?= /usr/lib/$(shell $(CC) -print-multiarch)/openblas-serial/libopenblas.a
LIBRARIES += -Wl,--wrap=blas_memory_alloc,--wrap=blas_memory_free,--wrap=gotoblas_dynamic_init
LIBRARIES += -Wl,--wrap=_gfortran_concat_string
LIBRARIES += -l:liblapacke.a $(OPENBLAS) -lm
