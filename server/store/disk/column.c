#include "server/store/disk/column.h"

#include "common/base/alloc.h"
#include "server/store/pile.h"

static bool grow(pd_column *column, pd_slab *slab) {
  size_t chunk = column->bytes / PD_COLUMN_CHUNK_BYTES, old_size = column->bytes % PD_COLUMN_CHUNK_BYTES;
  size_t size = chunk ? PD_COLUMN_CHUNK_BYTES : PD_MAX(2 * old_size, PD_CACHE_LINE);
  if (!pd_reserve(&column->chunks, &column->chunk_list_capacity, chunk + 1, sizeof(char *))) return false;
  char *grown = chunk ? pd_pile_add(slab, size, chunk, column->chunks[chunk - 1])
                      : pd_slab_resize_loose(slab, old_size ? column->chunks[0] : NULL, old_size, size);
  if (!grown) return false;
  column->chunks[chunk] = grown;
  column->bytes += size - old_size;
  return true;
}

bool pd_column_reserve(pd_column *column, pd_slab *slab, size_t count, size_t element_bytes) {
  while (column->bytes < count * element_bytes) {
    if (!grow(column, slab)) return false;
  }
  return true;
}

void pd_column_destroy(pd_column *column) {
  size_t chunk = pd_align_up(column->bytes, PD_COLUMN_CHUNK_BYTES) / PD_COLUMN_CHUNK_BYTES;
  while (chunk--) pd_pile_remove(PD_COLUMN_CHUNK_BYTES, chunk, column->chunks[chunk]);
  pd_free(column->chunks);
}
