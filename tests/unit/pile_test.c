// Columns and caches that are large enough to lie on huge pages.
#include "common/base/alloc.h"
#include "server/store/disk/column.h"
#include "server/store/embedding/shelf.h"
#include "tests/unit/test.h"

TEST(a_large_column_keeps_its_elements_and_is_counted) {
  enum { COUNT = 9000, ELEMENT_BYTES = 1024 };
  size_t live_bytes = pd_live_bytes();
  pd_slab slab = {.mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_column column = {0};
  for (size_t i = 0; i < COUNT; i++) {
    ck_assert(pd_column_reserve(&column, &slab, i + 1, ELEMENT_BYTES));
    memset(pd_column_at(&column, i, ELEMENT_BYTES), (int)(i % 251), ELEMENT_BYTES);
  }
  size_t wrong_count = 0;
  for (size_t i = 0; i < COUNT; i++) {
    const uint8_t *element = pd_column_at(&column, i, ELEMENT_BYTES);
    wrong_count += element[0] != i % 251 || element[ELEMENT_BYTES - 1] != i % 251;
  }
  ck_assert_uint_eq(wrong_count, 0);
  ck_assert_uint_eq(slab.bytes, 10 * PD_MIB);
  pd_column_destroy(&column);
  pd_slab_destroy(&slab);
  ck_assert_uint_eq(pd_live_bytes(), live_bytes);
}

TEST(a_large_cache_shrinks_again) {
  enum { MANY = 450000, FEW = 1000 };
  size_t live_bytes = pd_live_bytes();
  pd_slab slab = {.mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_shelf shelf;
  pd_shelf_init_cache(&shelf, &slab, (pd_key_hashing){.salt = 1}, 4, 4);
  for (int64_t key = 0; key < MANY && pd_shelf_add(&shelf, key);) key++;
  ck_assert_uint_eq(shelf.count, MANY);
  ck_assert_uint_gt((size_t)shelf.segment_count * PD_SEGMENT_SLOTS * sizeof(pd_index_slot), 4 * PD_MIB);
  ck_assert_uint_lt(pd_shelf_round_down(&shelf, MANY), MANY);
  ck_assert_uint_eq(pd_shelf_round_down(&shelf, FEW), FEW);

  while (shelf.count > FEW) pd_shelf_remove(&shelf, shelf.count - 1);
  pd_shelf_trim(&shelf, FEW);
  ck_assert_uint_lt(slab.bytes, 64 * PD_KIB);
  for (uint32_t key = 0; key < FEW; key++) ck_assert_uint_eq(pd_shelf_find(&shelf, key), key);
  pd_shelf_destroy(&shelf);
  pd_slab_destroy(&slab);
  ck_assert_uint_eq(pd_live_bytes(), live_bytes);
}
