// .npy files. test_paramctl.py exchanges every type with NumPy.
#include "client/formats/npy.h"

#include <stdlib.h>

#include "tests/unit/test.h"

#define DATA(text) ((pd_bytes){text, sizeof(text) - 1})
#define HEADER(descr, order, shape) \
  "{'descr': '" descr "', 'fortran_order': " order ", 'shape': " shape ", }\n"

static pd_status *read_bytes(pd_bytes file, pd_tensor **out_tensor) {
  FILE *stream = fmemopen((void *)file.data, file.size, "r");
  pd_status *status = pd_npy_read(stream, out_tensor);
  fclose(stream);
  return status;
}

static pd_status *read_parts(const char *header, pd_bytes data, pd_tensor **out_tensor) {
  char file[512];
  int size = sprintf(file, "\x93NUMPY\1%c%c%c%s", 0, (int)strlen(header), 0, header);
  pd_copy(file + size, data.data, data.size);
  return read_bytes((pd_bytes){file, (size_t)size + data.size}, out_tensor);
}

TEST(byte_order_and_axis_order_are_converted) {
  pd_tensor *tensor;
  ASSERT_OK(read_parts(HEADER(">i2", "True", "(2L, 1L, 3L)"), DATA("\0\1\0\4\0\2\0\5\0\3\1\6"), &tensor));
  ck_assert(tensor->dtype == PD_INT16 && pd_dims_equal(pd_tensor_dims(tensor), PD_DIMS(2, 1, 3)));
  ck_assert_mem_eq(tensor->data, ((int16_t[]){1, 2, 3, 4, 5, 262}), 12);
  pd_tensor_release(tensor);
}

TEST(unicode_becomes_utf8_without_its_padding) {
  pd_tensor *tensor;
  ASSERT_OK(read_parts(HEADER("<U2", "False", "(2,)"), DATA("\xE9\0\0\0\0\0\0\0\0\0\0\0x\0\0\0"), &tensor));
  ck_assert(pd_bytes_is(pd_tensor_string(tensor, 0), "\u00E9"));
  ck_assert(pd_bytes_equal(pd_tensor_string(tensor, 1), DATA("\0x")));
  pd_tensor_release(tensor);
}

TEST(bad_files_are_refused_with_the_cause) {
  static const char *const cases[][3] = {
      {HEADER("|O", "False", "(1,)"), "", "pickled Python objects"},
      {"{'descr': [('a', '<i4')], 'fortran_order': False, 'shape': ()}", "", "records"},
      {HEADER("<M8[s]", "False", "()"), "", "no type for NumPy's '<M8[s]'"},
      {HEADER("<f16", "False", "()"), "", "no type for NumPy's '<f16'"},
      {HEADER("", "False", "()"), "", "no type"},
      {HEADER("<i2", "False", "(2,)"), "abc", "ends within its data"},
      {HEADER("|S2", "True", "(2,)"), "abc", "ends within its data"},
      {HEADER("<i2", "False", "(2,)"), "abcde", "goes on after"},
      {HEADER("<U1", "False", "()"), "abcd", "not valid Unicode"},
      {HEADER("<i2", "False", "(-1,)"), "", "expected a size"},
      {HEADER("<i8", "False", "(4611686018427387904,)"), "", "too large"},
      {HEADER("<i2", "Maybe", "()"), "", "True or False"},
      {"{'descr': '<i2', 'shape': ()}", "", "needs descr, fortran_order and shape"},
      {"{'shape': (), 'shape': ()}", "", "unknown or repeated"},
  };
  pd_tensor *tensor;
  for (size_t i = 0; i < PD_COUNT_OF(cases); i++) {
    ASSERT_ERROR(read_parts(cases[i][0], pd_bytes_of(cases[i][1]), &tensor), PD_INVALID_ARGUMENT,
                 cases[i][2]);
  }
  ASSERT_ERROR(read_bytes(DATA("1, 2, 3, 4, 5"), &tensor), PD_INVALID_ARGUMENT, "not a .npy file");
  ASSERT_ERROR(read_bytes(DATA("PK\3\4"), &tensor), PD_INVALID_ARGUMENT, ".npz");
  ASSERT_ERROR(read_bytes(DATA("\x93NUMPY\4\0"), &tensor), PD_INVALID_ARGUMENT, "version 4.0");
  ASSERT_ERROR(read_bytes(DATA("\x93NUMPY\2\0\0\0\0\1"), &tensor), PD_INVALID_ARGUMENT, "too long");
  ASSERT_ERROR(read_bytes(DATA("\x93NUMPY\3\0\7\0\0\0{"), &tensor), PD_INVALID_ARGUMENT, "within its header");
}

TEST(every_type_comes_back_as_it_was_written) {
  for (pd_dtype dtype = PD_FLOAT32; dtype < PD_DTYPE_COUNT; dtype++) {
    if (!pd_dtype_in(dtype, PD_ALL_DTYPES) || pd_dtype_has_blobs(dtype)) continue;
    pd_tensor *tensor, *back;
    ASSERT_OK(pd_tensor_new(dtype, PD_DIMS(3, 7001), &tensor));
    uint64_t seed = dtype;
    for (size_t i = 0; i < pd_tensor_bytes(tensor); i++) {
      ((uint8_t *)tensor->data)[i] = (uint8_t)random_below(&seed, dtype == PD_BOOL ? 2 : 127);
    }
    FILE *stream = tmpfile();
    ASSERT_OK(pd_npy_write(stream, tensor));
    rewind(stream);
    ASSERT_OK(pd_npy_read(stream, &back));
    ASSERT_OK(pd_npy_restore_type(dtype, &back));
    ck_assert(back->dtype == dtype && pd_tensor_same_shape(tensor, back));
    ck_assert(memcmp(tensor->data, back->data, pd_tensor_bytes(tensor)) == 0);
    fclose(stream);
    pd_tensor_release(tensor);
    pd_tensor_release(back);
  }
}

TEST(what_cannot_be_written_is_an_error) {
  pd_tensor *tensor;
  ASSERT_OK(pd_tensor_new(PD_STRING, PD_DIMS(2), &tensor));
  FILE *full = fopen("/dev/full", "w");
  ASSERT_ERROR(pd_npy_write(full, tensor), PD_INVALID_ARGUMENT, "No space left");
  ASSERT_OK(pd_tensor_set_string(tensor, 1, DATA("a\0")));
  ASSERT_ERROR(pd_npy_write(full, tensor), PD_INVALID_ARGUMENT, "string 1 ends with a NUL");
  fclose(full);
  pd_tensor_release(tensor);
}
