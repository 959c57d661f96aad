#include "common/base/alloc.h"
#include "common/tensor/codec.h"
#include "tests/unit/test.h"

static void count_release(void *count) {
  ++*(int *)count;
}

static pd_tensor *new_variant(int *releases) {
  pd_blob *blob = pd_variant_new(releases, count_release);
  pd_tensor *tensor;
  ASSERT_OK(pd_tensor_new_from(PD_VARIANT, PD_SCALAR, &blob, &tensor));
  pd_blob_release(blob);
  return tensor;
}

TEST(a_variants_value_goes_with_its_last_copy) {
  int releases = 0;
  pd_tensor *first = new_variant(&releases), *copy;
  ASSERT_OK(pd_tensor_clone(first, &copy));
  pd_tensor_release(first);
  ck_assert_int_eq(releases, 0);
  ck_assert_ptr_eq(pd_blob_attachment(*(pd_blob **)copy->data, count_release), &releases);
  ck_assert_ptr_null(pd_blob_attachment(*(pd_blob **)copy->data, pd_free));
  pd_tensor_release(copy);
  ck_assert_int_eq(releases, 1);
}

TEST(an_encoded_variant_is_refused) {
  int releases = 0;
  pd_tensor *tensor = new_variant(&releases), *decoded;
  pd_writer writer = {0};
  pd_tensor_encode(&writer, tensor);
  ck_assert_uint_eq(writer.size, pd_tensor_encoded_size(tensor));
  pd_reader reader = pd_reader_of((pd_bytes){writer.bytes, writer.size});
  ASSERT_ERROR(pd_tensor_decode(reader, &decoded), PD_UNIMPLEMENTED, "variant");
  ASSERT_ERROR(pd_content_decode(PD_VARIANT, PD_SCALAR, reader, &decoded), PD_UNIMPLEMENTED, "variant");
  pd_writer_clear(&writer);
  pd_tensor_release(tensor);
}
