#include "server/store/lookup.h"

#include "common/base/alloc.h"

#define MAX_INLINE_BYTES (32 * PD_KIB)

static void free_table(pd_resource *resource) {
  pd_lookup *table = (pd_lookup *)resource;
  table->methods->clear(table);
  pd_tensor_release(table->keys);
  pd_tensor_release(table->values);
  pthread_rwlock_destroy(&table->lock);
  pd_free(table);
}

const pd_resource_kind pd_lookup_kind = {8115731599990610490U, "N10tensorflow6lookup15LookupInterfaceE",
                                         free_table};

pd_status *pd_lookup_init(pd_lookup *table, const pd_resource_key *key, const pd_lookup_spec *spec,
                          const pd_lookup_methods *methods) {
  *table = (pd_lookup){.methods = methods,
                       .spec = *spec,
                       .key_size = pd_dims_product(pd_shape_dims(&spec->key_shape)),
                       .value_size = pd_dims_product(pd_shape_dims(&spec->value_shape)),
                       .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
  return pd_resource_init(&table->resource, &pd_lookup_kind, key);
}

bool pd_lookup_is_large(const pd_lookup *table) {
  return table->keys && pd_tensor_bytes(table->keys) + pd_tensor_bytes(table->values) > MAX_INLINE_BYTES;
}
