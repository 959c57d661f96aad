// The Makefile compiles this file, on x86-64 only, with AVX2 and FMA.
#define SIMD_TABLE pd_simd_avx2
#define SIMD_NAME "AVX2+FMA"
#include "server/kernels/simd/hot_loops.inc"
