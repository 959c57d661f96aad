#include "server/service/native/graphs.h"

#include <stdio.h>

#include "common/base/alloc.h"
#include "common/base/log.h"
#include "common/native/chunk.h"
#include "common/wire/message.h"
#include "server/durable/graph_source.h"
#include "server/runtime/graph/catalog.h"
#include "server/store/growth.h"

// Clients need not deregister, so beyond this many graphs the least recently used is dropped. Its client
// registers it again.
enum { MAX_GRAPHS = 100000 };
// Keeping all graphs in the order of their use would need one lock for all runs. So an eviction compares
// only this many.
enum { EVICTION_SAMPLE = 32 };
#define MAX_SMALL_GRAPH_DEF (2 * PD_KIB)

pd_status *pd_native_graphs_init(pd_native_graphs *graphs, pd_runtime *runtime) {
  *graphs = (pd_native_graphs){.lock = PD_SPLIT_LOCK_INITIALIZER};
  return pd_session_new(runtime, &(pd_session_spec){.handle = "paramd.v1"}, &graphs->session);
}

static pd_native_graph *graph_of(pd_link *link) {
  return PD_CONTAINER_OF(link, pd_native_graph, link);
}

void pd_native_graphs_destroy(pd_native_graphs *graphs) {
  pd_hash_table_drain(&graphs->by_handle);
  while (graphs->all.first) pd_native_graph_release(graph_of(pd_list_pop(&graphs->all)));
  pd_session_release(graphs->session);
}

void pd_native_graph_release(pd_native_graph *graph) {
  if (!graph || atomic_fetch_sub(&graph->refs, 1) != 1) return;
  pd_plan_release(graph->plan);
  pd_hash_table_drain(&graph->feeds_by_name);
  pd_arena_clear(&graph->arena);
  pd_free(graph);
}

// A new reference, or NULL.
static pd_native_graph *find_locked(pd_native_graphs *graphs, pd_bytes handle) {
  PD_HASH_EACH_MATCH (entry, &graphs->by_handle, pd_hash(handle, 0)) {
    pd_native_graph *graph = PD_CONTAINER_OF(entry, pd_native_graph, entry);
    if (!pd_bytes_is(handle, graph->facts.handle)) continue;
    if (graph->last_used != graphs->additions) graph->last_used = graphs->additions;
    atomic_fetch_add(&graph->refs, 1);
    return graph;
  }
  return NULL;
}

static pd_native_graph *find(pd_native_graphs *graphs, pd_bytes handle) {
  pthread_mutex_t *held = pd_split_lock_bank(&graphs->lock, pd_this_bank());
  pd_native_graph *graph = find_locked(graphs, handle);
  pd_split_unlock(&graphs->lock, held);
  return graph;
}

static pd_status *unknown(pd_bytes handle) {
  return pd_error(PD_NOT_FOUND, PD_UNKNOWN_HANDLE_FORMAT, PD_BYTES_ARGS(handle));
}

pd_status *pd_native_graph_find(pd_native_graphs *graphs, pd_bytes handle, pd_native_graph **out_graph) {
  *out_graph = find(graphs, handle);
  return *out_graph ? NULL : unknown(handle);
}

// The registry's reference passes to the caller.
static pd_native_graph *unlist_locked(pd_native_graphs *graphs, pd_native_graph *graph) {
  pd_hash_table_remove(&graphs->by_handle, &graph->entry);
  pd_list_remove(&graphs->all, &graph->link);
  pd_resource_key source = pd_graph_source_key(pd_bytes_of(graph->facts.handle));
  if (graphs->keeps_sources) pd_store_remove(graphs->session->store, &source);
  return graph;
}

// Unlists the least recently used of the first few graphs, and moves the others to the end. Returns NULL if
// there is none.
static pd_native_graph *evict_locked(pd_native_graphs *graphs, bool only_small) {
  pd_native_graph *oldest = NULL;
  int sampled = 0;
  for (size_t unseen = graphs->all.count; unseen && sampled < EVICTION_SAMPLE; unseen--) {
    pd_native_graph *graph = graph_of(graphs->all.first);
    pd_list_move_to_end(&graphs->all, &graph->link);
    if (only_small && !graph->is_small) continue;
    sampled++;
    if (!oldest || graph->last_used < oldest->last_used) oldest = graph;
  }
  return oldest ? unlist_locked(graphs, oldest) : NULL;
}

// Gives a new reference to `fresh`, or to its equal that another thread added first. Consumes `source`, which
// is optional.
static pd_native_graph *add(pd_native_graphs *graphs, pd_native_graph *fresh, pd_resource *source) {
  pd_bytes handle = pd_bytes_of(fresh->facts.handle);
  pthread_mutex_t *held = pd_split_lock_whole(&graphs->lock);
  pd_native_graph *graph = find_locked(graphs, handle), *evicted = NULL;
  if (!graph) {
    graph = fresh;
    fresh->last_used = graphs->additions++;
    atomic_fetch_add(&fresh->refs, 2);  // One is the registry's, and one the caller's.
    pd_hash_table_insert(&graphs->by_handle, &fresh->entry, pd_hash(handle, 0));
    pd_list_append(&graphs->all, &fresh->link);
  }
  if (source) pd_resource_release(pd_store_add(graphs->session->store, source));
  if (graphs->all.count > MAX_GRAPHS) evicted = evict_locked(graphs, false);
  pd_split_unlock(&graphs->lock, held);
  if (evicted)
    pd_log(PD_LOG_WARNING, "%d graphs are registered: dropped the least recently used, %s", MAX_GRAPHS,
           evicted->facts.handle);
  pd_native_graph_release(evicted);
  return graph;
}

static pd_status *index_feeds(pd_native_graph *graph) {
  graph->feed_names = pd_arena_alloc(&graph->arena, graph->signature.feed_count, sizeof *graph->feed_names);
  if (!graph->feed_names) return pd_out_of_memory();
  for (size_t i = 0; i < graph->signature.feed_count; i++) {
    pd_native_feed_name *feed = &graph->feed_names[i];
    feed->name = pd_short_tensor_name(pd_bytes_of(graph->signature.feeds[i].name));
    pd_hash_table_insert(&graph->feeds_by_name, &feed->entry, pd_hash(feed->name, 0));
  }
  return NULL;
}

// Keeps the request as a resource, from which a snapshot can register the graph again.
static pd_status *make_source(const Paramd__V1__RegisterGraphRequest *request, const char *handle,
                              pd_resource **out_source) {
  pd_blob *bytes = pd_blob_new((pd_bytes){NULL, protobuf_c_message_get_packed_size(&request->base)});
  if (!bytes) return pd_out_of_memory();
  protobuf_c_message_pack(&request->base, (uint8_t *)bytes->bytes);
  pd_tensor *tensor = NULL;
  pd_status *status = pd_tensor_new_from(PD_STRING, PD_SCALAR, &bytes, &tensor);
  if (!status) status = pd_graph_source_new(pd_bytes_of(handle), tensor, out_source);
  pd_tensor_release(tensor);
  pd_blob_release(bytes);
  return status;
}

// A graph with constants is never small, since a few bytes of GraphDef can stand for a tensor of any size.
// Any function is taken to have some.
static bool has_constants(const Tensorflow__GraphDef *def) {
  for (size_t i = 0; i < def->n_node; i++) {
    if (strcmp(def->node[i]->op, "Const") == 0) return true;
  }
  return def->library && def->library->n_function;
}

// A client may need a new small graph to read or delete what has filled the daemon. So in a full daemon a
// new small graph replaces the least recently used small one.
static pd_status *make_room(pd_native_graphs *graphs, const pd_native_graph *fresh) {
  if (pd_growth_has_room_for_graph(false)) return NULL;
  if (!fresh->is_small) return pd_growth_refusal("another graph");
  if (pd_growth_has_room_for_graph(true)) return NULL;
  pthread_mutex_t *held = pd_split_lock_whole(&graphs->lock);
  pd_native_graph *evicted = evict_locked(graphs, true);
  pd_split_unlock(&graphs->lock, held);
  if (!evicted) return pd_growth_refusal("another graph");
  if (!atomic_exchange(&graphs->has_dropped_for_room, true)) {
    pd_log(PD_LOG_WARNING,
           "there is no memory for more graphs: from now on, new small ones replace the least recently used");
  }
  pd_native_graph_release(evicted);
  return NULL;
}

static pd_status *find_or_compile(pd_native_graphs *graphs, const Paramd__V1__RegisterGraphRequest *request,
                                  pd_arena *scratch, pd_native_graph *draft, pd_native_graph **out_graph) {
  Tensorflow__GraphDef *def;
  PD_TRY(pd_message_parse(&tensorflow__graph_def__descriptor,
                          pd_reader_of(pd_bytes_of_field(request->graph_def)), scratch, &def));
  PD_TRY(pd_rewrite_graph(graphs->session, request, def, scratch, &draft->arena, &draft->signature,
                          &draft->facts));
  *out_graph = find(graphs, pd_bytes_of(draft->facts.handle));
  if (*out_graph) return NULL;
  PD_TRY(index_feeds(draft));
  PD_TRY(pd_plan_compile(graphs->session, def, &draft->plan));
  draft->is_small = request->graph_def.len <= MAX_SMALL_GRAPH_DEF && !has_constants(def);
  PD_TRY(make_room(graphs, draft));
  pd_catalog_add(draft->plan, "paramd.v1", draft->facts.handle, "");
  pd_resource *source = NULL;
  if (graphs->keeps_sources) PD_TRY(make_source(request, draft->facts.handle, &source));
  *out_graph = add(graphs, draft, source);
  return NULL;
}

pd_status *pd_native_graph_register(pd_native_graphs *graphs, const Paramd__V1__RegisterGraphRequest *request,
                                    pd_native_graph **out_graph) {
  pd_native_graph *draft = pd_calloc(1, sizeof *draft);
  if (!draft) return pd_out_of_memory();
  draft->refs = 1;
  pd_arena scratch = {0};
  pd_status *status = find_or_compile(graphs, request, &scratch, draft, out_graph);
  pd_arena_clear(&scratch);
  pd_native_graph_release(draft);
  return status;
}

pd_status *pd_native_graph_deregister(pd_native_graphs *graphs, pd_bytes handle) {
  pthread_mutex_t *held = pd_split_lock_whole(&graphs->lock);
  pd_native_graph *graph = find_locked(graphs, handle);
  if (graph) {
    unlist_locked(graphs, graph);
    // This drops the registry's reference. The one from find_locked may be the last, so it goes after the
    // unlock.
    atomic_fetch_sub(&graph->refs, 1);
  }
  pd_split_unlock(&graphs->lock, held);
  if (!graph) return unknown(handle);
  pd_native_graph_release(graph);
  return NULL;
}

pd_status *pd_native_graphs_list(pd_native_graphs *graphs, pd_arena *arena, pd_native_graph ***out_list,
                                 size_t *out_count) {
  pthread_mutex_lock(&graphs->lock.whole);
  pd_native_graph **list = pd_arena_alloc(arena, graphs->all.count, sizeof(pd_native_graph *));
  size_t count = 0;
  for (pd_link *link = graphs->all.first; list && link; link = link->next) {
    pd_native_graph *graph = graph_of(link);
    atomic_fetch_add(&graph->refs, 1);
    list[count++] = graph;
  }
  pthread_mutex_unlock(&graphs->lock.whole);
  *out_list = list;
  *out_count = count;
  return list ? NULL : pd_out_of_memory();
}

pd_status *pd_native_graph_find_feed(const pd_native_graph *graph, pd_bytes name, size_t *out_index) {
  pd_bytes wanted = pd_short_tensor_name(name);
  PD_HASH_EACH_MATCH (entry, &graph->feeds_by_name, pd_hash(wanted, 0)) {
    const pd_native_feed_name *feed = PD_CONTAINER_OF(entry, pd_native_feed_name, entry);
    *out_index = (size_t)(feed - graph->feed_names);
    if (pd_bytes_equal(feed->name, wanted)) return NULL;
  }
  char known[600] = "none";
  size_t size = 0, count = graph->signature.feed_count;
  for (size_t i = 0; i < count && size < sizeof known; i++) {
    size += (size_t)snprintf(known + size, sizeof known - size, "%s%s", i ? ", " : "",
                             graph->signature.feeds[i].name);
  }
  return pd_invalid("it is not one of the graph's %zu feeds: %s", count, known);
}

// ---- Graphs from a snapshot ----

static bool gets_handle(pd_native_graphs *graphs, const Paramd__V1__RegisterGraphRequest *request,
                        pd_bytes handle) {
  pd_arena arena = {0};
  Tensorflow__GraphDef *def;
  pd_graph_facts facts;
  pd_status *status = pd_message_parse(&tensorflow__graph_def__descriptor,
                                       pd_reader_of(pd_bytes_of_field(request->graph_def)), &arena, &def);
  if (!status)
    status = pd_rewrite_graph(graphs->session, request, def, &arena, &arena, &(pd_signature){0}, &facts);
  bool is_same = !status && pd_bytes_is(handle, facts.handle);
  pd_status_release(status);
  pd_arena_clear(&arena);
  return is_same;
}

// In the snapshots of 0.1.0 an empty placeholder shape is a scalar's, whatever the graph's version. Such a
// graph keeps that meaning, and so its handle, by getting a later version.
static pd_status *register_under(pd_native_graphs *graphs, const Paramd__V1__RegisterGraphRequest *request,
                                 pd_bytes handle, pd_native_graph **out_graph) {
  if (gets_handle(graphs, request, handle)) return pd_native_graph_register(graphs, request, out_graph);
  pd_writer graph_def = {0};
  pd_write_raw(&graph_def, pd_bytes_of_field(request->graph_def));
  pd_write_producer_with_scalars(&graph_def);
  Paramd__V1__RegisterGraphRequest with_scalars = *request;
  with_scalars.graph_def = (ProtobufCBinaryData){graph_def.size, (uint8_t *)graph_def.bytes};
  pd_status *status = pd_writer_check(&graph_def);
  if (!status)
    status = pd_native_graph_register(
        graphs, gets_handle(graphs, &with_scalars, handle) ? &with_scalars : request, out_graph);
  pd_writer_clear(&graph_def);
  return status;
}

static pd_status *register_source(pd_native_graphs *graphs, const pd_graph_source *source) {
  // Registering puts it back, under the handle that it gets now.
  pd_store_remove(graphs->session->store, &source->resource.key);
  pd_arena arena = {0};
  Paramd__V1__RegisterGraphRequest *request;
  pd_native_graph *graph = NULL;
  pd_status *status = pd_message_parse(&paramd__v1__register_graph_request__descriptor,
                                       pd_reader_of(pd_tensor_string(source->request, 0)), &arena, &request);
  if (!status) status = register_under(graphs, request, source->resource.key.name, &graph);
  pd_native_graph_release(graph);
  pd_arena_clear(&arena);
  if (!status || pd_status_code(status) == PD_RESOURCE_EXHAUSTED)
    return pd_status_prefix(status, "cannot register the saved graph %s", source->resource.key.name.data);
  pd_log(PD_LOG_WARNING, "dropped the saved graph %s: %s", source->resource.key.name.data,
         pd_status_message(status));
  pd_status_release(status);
  return NULL;
}

pd_status *pd_register_loaded_graphs(pd_native_graphs *graphs) {
  pd_resource_list list;
  PD_TRY(pd_store_list(graphs->session->store, &list));
  pd_status *status = NULL;
  for (size_t i = 0; i < list.count && !status; i++) {
    if (list.items[i]->kind == &pd_graph_source_kind)
      status = register_source(graphs, (pd_graph_source *)list.items[i]);
  }
  pd_resource_list_clear(&list);
  return status;
}
