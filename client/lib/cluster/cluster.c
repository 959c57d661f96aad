#include "client/lib/cluster/cluster.h"

#include "common/base/alloc.h"
#include "common/base/system.h"

// The clusters that are open. The mutex is taken before any cluster's, and also guards what clients hold.
static struct {
  pthread_mutex_t mutex;
  pd_list open;
} clusters = {.mutex = PTHREAD_MUTEX_INITIALIZER};

struct pd_cluster_hold {
  pd_cluster_hold *next;
  pd_cluster *cluster;
};

// ---- Contacts ----

static pd_contact *find_contact_locked(const pd_cluster *cluster, const pd_address *address) {
  PD_LIST_EACH (link, &cluster->contacts) {
    pd_contact *contact = PD_CONTAINER_OF(link, pd_contact, link);
    const pd_address *known = &contact->client->address;
    if (known->port == address->port && strcmp(known->host, address->host) == 0) return contact;
  }
  return NULL;
}

pd_status *pd_cluster_contact_locked(pd_cluster *cluster, const pd_address *address,
                                     pd_contact **out_contact) {
  *out_contact = find_contact_locked(cluster, address);
  if (*out_contact) return NULL;
  pd_contact *contact = pd_malloc(sizeof *contact);
  if (!contact) return pd_out_of_memory();
  *contact = (pd_contact){.cluster = cluster, .left_at = pd_now()};
  pd_status *status =
      pd_connect_with(PD_ADDRESS_TEXT(address), &cluster->options, cluster->tls, &contact->client);
  if (status) {
    pd_free(contact);
    return status;
  }
  pd_list_append(&cluster->contacts, &contact->link);
  *out_contact = contact;
  return NULL;
}

void pd_contact_free(pd_contact *contact) {
  pd_client_close(contact->client);  // That ends the question, if it is still asked.
  pd_result_free(contact->answer);
  pd_free(contact);
}

static pd_status *add_given_contacts(pd_cluster *cluster, pd_client *const *clients, size_t client_count) {
  pd_status *status = NULL;
  pthread_mutex_lock(&cluster->mutex);
  for (size_t i = 0; i < client_count && !status; i++) {
    pd_contact *contact;
    status = pd_cluster_contact_locked(cluster, &clients[i]->address, &contact);
    if (!status) contact->is_given = true;
  }
  pthread_mutex_unlock(&cluster->mutex);
  return status;
}

// ---- Life ----

// Once there is no scout. Calls that still come find the members' clients closed.
static void close_contacts(pd_cluster *cluster) {
  while (cluster->contacts.first)
    pd_contact_free(PD_CONTAINER_OF(pd_list_pop(&cluster->contacts), pd_contact, link));
}

static void free_cluster(pd_cluster *cluster) {
  pd_route_map_release(cluster->map);
  pd_tls_free(cluster->tls);
  pthread_cond_destroy(&cluster->wake);
  pthread_mutex_destroy(&cluster->mutex);
  pd_free(cluster);
}

static pd_status *open_cluster_locked(const pd_client *like, const pd_wire_map *map,
                                      pd_cluster **out_cluster) {
  pd_cluster *cluster = pd_malloc(sizeof *cluster);
  if (!cluster) return pd_out_of_memory();
  *cluster = (pd_cluster){.id = map->cluster_id,
                          .partition_count = map->partition_count,
                          .options = {.path = like->wanted_path,
                                      .connect_timeout_ms = like->connect_timeout / PD_MILLISECOND,
                                      .lazy = true},
                          .mutex = PTHREAD_MUTEX_INITIALIZER};
  pd_condition_init(&cluster->wake);
  pd_status *status = pd_tls_copy(like->tls, &cluster->tls);
  if (!status) status = pd_cluster_adopt_map(cluster, map);
  if (!status) status = pd_thread_start(&cluster->scout, "pd-scout", pd_scout_run, cluster);
  if (status) {
    close_contacts(cluster);
    free_cluster(cluster);
    return status;
  }
  pd_list_append(&clusters.open, &cluster->in_process);
  *out_cluster = cluster;
  return NULL;
}

static void close_cluster(pd_cluster *cluster) {
  pthread_mutex_lock(&cluster->mutex);
  cluster->is_closed = true;
  pthread_cond_signal(&cluster->wake);
  pthread_mutex_unlock(&cluster->mutex);
  pthread_join(cluster->scout, NULL);
  close_contacts(cluster);
}

// ---- Holding ----

// Consumes `spare`.
static void hold_locked(pd_client *client, pd_cluster *cluster, pd_cluster_hold *spare) {
  for (const pd_cluster_hold *hold = client->clusters; hold; hold = hold->next) {
    if (hold->cluster != cluster) continue;
    pd_free(spare);
    return;
  }
  *spare = (pd_cluster_hold){client->clusters, cluster};
  client->clusters = spare;
  cluster->open_holders++;
  atomic_fetch_add(&cluster->refs, 1);
}

static bool suits(const pd_cluster *cluster, const pd_client *client) {
  return cluster->options.path == client->wanted_path && pd_tls_is_same(cluster->tls, client->tls);
}

static pd_status *find_or_open_locked(pd_client *client, const pd_wire_map *map, pd_cluster **out_cluster) {
  PD_TRY(pd_status_retain(pd_cancel_reason(&client->closing)));
  PD_LIST_EACH (link, &clusters.open) {
    pd_cluster *cluster = *out_cluster = PD_CONTAINER_OF(link, pd_cluster, in_process);
    bool is_same = cluster->id == map->cluster_id && cluster->partition_count == map->partition_count;
    if (is_same && suits(cluster, client)) return NULL;
  }
  return open_cluster_locked(client, map, out_cluster);
}

pd_status *pd_cluster_enter(pd_client *const *clients, size_t client_count, const pd_wire_map *map,
                            pd_cluster **out_cluster) {
  PD_TRY(pd_wire_map_check(map));
  pd_cluster_hold *spare = pd_malloc(sizeof *spare);
  if (!spare) return pd_out_of_memory();
  pthread_mutex_lock(&clusters.mutex);
  pd_status *status = find_or_open_locked(clients[0], map, out_cluster);
  if (status) {
    pd_free(spare);
  } else {
    hold_locked(clients[0], *out_cluster, spare);
    status = add_given_contacts(*out_cluster, clients, client_count);
  }
  pthread_mutex_unlock(&clusters.mutex);
  return status;
}

static bool has_contacts(pd_cluster *cluster, pd_client *const *clients, size_t client_count) {
  size_t found = 0;
  pthread_mutex_lock(&cluster->mutex);
  while (found < client_count && find_contact_locked(cluster, &clients[found]->address)) found++;
  pthread_mutex_unlock(&cluster->mutex);
  return found == client_count;
}

pd_cluster *pd_cluster_recall(pd_client *const *clients, size_t client_count) {
  pd_cluster *latest = NULL;
  pthread_mutex_lock(&clusters.mutex);
  PD_LIST_EACH (link, &clusters.open) {
    pd_cluster *cluster = PD_CONTAINER_OF(link, pd_cluster, in_process);
    if (suits(cluster, clients[0]) && has_contacts(cluster, clients, client_count)) latest = cluster;
  }
  bool may_hold = latest && !pd_cancel_reason(&clients[0]->closing);
  pd_cluster_hold *spare = may_hold ? pd_malloc(sizeof *spare) : NULL;
  if (spare) hold_locked(clients[0], latest, spare);
  pthread_mutex_unlock(&clusters.mutex);
  return spare ? latest : NULL;
}

// The client is shut down, so it gets no further holds.
void pd_clusters_leave(pd_client *client) {
  for (const pd_cluster_hold *hold = client->clusters; hold; hold = hold->next) {
    pthread_mutex_lock(&clusters.mutex);
    bool was_last = --hold->cluster->open_holders == 0;
    if (was_last) pd_list_remove(&clusters.open, &hold->cluster->in_process);
    pthread_mutex_unlock(&clusters.mutex);
    if (was_last) close_cluster(hold->cluster);
  }
}

void pd_clusters_release(pd_client *client) {
  for (pd_cluster_hold *next; client->clusters; client->clusters = next) {
    next = client->clusters->next;
    pd_cluster *cluster = client->clusters->cluster;
    if (atomic_fetch_sub(&cluster->refs, 1) == 1) free_cluster(cluster);
    pd_free(client->clusters);
  }
}
