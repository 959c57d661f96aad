#include "server/base/cluster.h"

#include <inttypes.h>

#include "common/base/alloc.h"
#include "common/cluster/address.h"

enum { MAX_JOB_NAME_BYTES = 1024 };

void pd_cluster_clear(pd_cluster *cluster) {
  pd_free(cluster->tasks);
  pd_arena_clear(&cluster->texts);
  *cluster = (pd_cluster){0};
}

pd_status *pd_job_name_check(pd_bytes job) {
  PD_REQUIRE(job.size, "a job's name cannot be empty");
  PD_REQUIRE(job.size <= MAX_JOB_NAME_BYTES, "a job's name has %zu bytes, and the limit is %d", job.size,
             MAX_JOB_NAME_BYTES);
  // These two separate the components of device names and rendezvous keys.
  PD_REQUIRE(!memchr(job.data, '/', job.size) && !memchr(job.data, ';', job.size),
             "the job name '%.*s' cannot contain '/' or ';'", PD_BYTES_ARGS(job));
  return NULL;
}

pd_status *pd_cluster_add(pd_cluster *cluster, pd_bytes job, int64_t index, pd_bytes address) {
  PD_TRY(pd_job_name_check(job));
  PD_REQUIRE(index >= 0 && index <= INT32_MAX, "job '%.*s' has the impossible task index %" PRId64,
             PD_BYTES_ARGS(job), index);
  pd_address parsed;
  PD_TRY(pd_status_prefix(pd_address_parse(address, &parsed), "task %" PRId64 " of job '%.*s'", index,
                          PD_BYTES_ARGS(job)));
  pd_cluster_task task = {pd_arena_copy(&cluster->texts, job), (int)index,
                          pd_arena_copy(&cluster->texts, pd_bytes_of(PD_ADDRESS_TEXT(&parsed)))};
  if (!task.job || !task.address ||
      !pd_reserve(&cluster->tasks, &cluster->capacity, cluster->count + 1, sizeof task)) {
    return pd_out_of_memory();
  }
  cluster->tasks[cluster->count++] = task;
  return NULL;
}

const pd_cluster_task *pd_cluster_find(const pd_cluster *cluster, pd_bytes job, int index) {
  for (size_t i = 0; i < cluster->count; i++) {
    const pd_cluster_task *task = &cluster->tasks[i];
    if (task->index == index && pd_bytes_is(job, task->job)) return task;
  }
  return NULL;
}
