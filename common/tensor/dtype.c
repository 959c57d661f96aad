#include "common/tensor/dtype.h"

const uint8_t pd_dtype_sizes[32] = {
    [PD_FLOAT32] = 4,
    [PD_FLOAT64] = 8,
    [PD_FLOAT16] = 2,
    [PD_BFLOAT16] = 2,
    [PD_COMPLEX64] = 8,
    [PD_COMPLEX128] = 16,
    [PD_INT8] = 1,
    [PD_INT16] = 2,
    [PD_INT32] = 4,
    [PD_INT64] = 8,
    [PD_UINT8] = 1,
    [PD_UINT16] = 2,
    [PD_UINT32] = 4,
    [PD_UINT64] = 8,
    [PD_QINT8] = 1,
    [PD_QUINT8] = 1,
    [PD_QINT16] = 2,
    [PD_QUINT16] = 2,
    [PD_QINT32] = 4,
    [PD_BOOL] = 1,
    [PD_STRING] = sizeof(void *),
    [PD_RESOURCE] = sizeof(void *),
    [PD_VARIANT] = sizeof(void *),
};

// By number, including the types that TensorFlow has and paramd only names.
static const char *const names[] = {"invalid",
                                    "float32",
                                    "float64",
                                    "int32",
                                    "uint8",
                                    "int16",
                                    "int8",
                                    "string",
                                    "complex64",
                                    "int64",
                                    "bool",
                                    "qint8",
                                    "quint8",
                                    "qint32",
                                    "bfloat16",
                                    "qint16",
                                    "quint16",
                                    "uint16",
                                    "complex128",
                                    "float16",
                                    "resource",
                                    "variant",
                                    "uint32",
                                    "uint64",
                                    "float8_e5m2",
                                    "float8_e4m3fn",
                                    "float8_e4m3fnuz",
                                    "float8_e4m3b11fnuz",
                                    "float8_e5m2fnuz",
                                    "int4",
                                    "uint4"};

const char *pd_dtype_name(int64_t dtype) {
  return dtype >= 0 && dtype < (int64_t)PD_COUNT_OF(names) ? names[dtype] : "an unknown type";
}

pd_dtype pd_dtype_from_name(pd_bytes name) {
  for (int dtype = 1; dtype < PD_DTYPE_COUNT; dtype++) {
    if (pd_bytes_is(name, names[dtype])) return (pd_dtype)dtype;
  }
  return PD_DTYPE_INVALID;
}
