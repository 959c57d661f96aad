// Single faults in a quiet cluster, and how long they hold calls up on the virtual clock.
#include <stdio.h>

#include "common/base/mix.h"
#include "tests/simulation/world.h"

enum { MEMBERS = 4 };

void settle(void) {
  int64_t deadline = world.now + 60 * PD_SECOND;
  run_for(PD_SECOND / 2);
  for (const char *unrest; (unrest = find_unrest()); run_for(PD_SECOND / 4))
    EXPECT(world.now < deadline, "the cluster does not come to rest: %s", unrest);
}

static void kill_one(void) {
  end_process(&world.machines[0], false);
}

// The second dies just after the takeovers, before any copy can have been built again.
static void kill_two_in_a_row(void) {
  kill_one();
  run_for(random_time(0, 100 * PD_MILLISECOND));
  end_process(&world.machines[1], false);
  start_process(&world.machines[MEMBERS]);
}

static void freeze_one(void) {
  world.machines[0].frozen_until = world.now + 5 * PD_SECOND;
  run_for(5 * PD_SECOND);
}

// It still reaches etcd, but must not win there.
static void cut_one_off(void) {
  for (int i = 1; i < MEMBERS; i++) {
    network_cut(&world.machines[0], &world.machines[i], 5 * PD_SECOND, true);
    network_cut(&world.machines[i], &world.machines[0], 5 * PD_SECOND, true);
  }
  run_for(4 * PD_SECOND);
  EXPECT(!pd_map_uses_member(&world.map, world.machines[0].disk.identity.id),
         "the member that is cut off has won");
}

static void freeze_all(void) {
  for (int i = 0; i < MEMBERS; i++) world.machines[i].frozen_until = world.now + 3 * PD_SECOND;
  int64_t revision = world.map.revision;
  run_for(5 * PD_SECOND);
  EXPECT(world.map.revision == revision, "members that have all stood still blame each other");
}

static void join_one(void) {
  start_process(&world.machines[MEMBERS]);
}

static void start_and_wait_until_ready(machine *host, int64_t limit) {
  start_process(host);
  for (int64_t deadline = world.now + limit; !pd_membership_view_of(host->membership).is_ready;) {
    EXPECT(world.now < deadline, "a member is never ready");
    run_for(10 * PD_MILLISECOND);
  }
}

// The planners come late, so for seconds the newcomer is wanted nowhere.
static void join_while_planners_are_away(void) {
  for (int i = 0; i < MEMBERS; i++) world.machines[i].cut_from_etcd_until = world.now + 4 * PD_SECOND;
  machine *newcomer = &world.machines[MEMBERS];
  start_and_wait_until_ready(newcomer, 20 * PD_SECOND);
  EXPECT(pd_map_uses_member(&world.map, newcomer->disk.identity.id),
         "a member is ready before it has its share");
}

static void drain_one(void) {
  world.machines[0].is_draining = true;
  pd_membership_drain(world.machines[0].membership);
}

static void restart_each(void) {
  for (int i = 0; i < MEMBERS; i++) {
    machine *host = &world.machines[i];
    pd_membership_leave(host->membership);
    for (int64_t deadline = world.now + 5 * PD_SECOND; !pd_membership_view_of(host->membership).may_stop;) {
      EXPECT(world.now < deadline, "a member may never stop");
      run_for(10 * PD_MILLISECOND);
    }
    end_process(host, true);
    run_for(random_time(0, PD_SECOND));
    start_and_wait_until_ready(host, 5 * PD_SECOND);
  }
  EXPECT(!world.counts.failovers, "a rolling restart has needed a failover");
}

static void stop_etcd(void) {
  world.etcd_down_until = world.now + 10 * PD_SECOND;
  run_for(PD_SECOND);
  network_reset(&world.machines[0], &world.machines[1]);
  run_for(8 * PD_SECOND);
  world.are_clients_stopping = true;
}

static const struct scene {
  const char *name;
  void (*play)(void);
  uint32_t copies;
  durability durability;
  int64_t limit;  // in milliseconds
} scenes[] = {
    {"a kill", kill_one, 2, NO_DIRECTORY, 800},
    {"two kills in a row, with three copies", kill_two_in_a_row, 3, NO_DIRECTORY, 900},
    {"a freeze", freeze_one, 2, LOG_SYNCED, 4000},
    {"a cut", cut_one_off, 2, LOG_SYNCED, 4000},
    {"a freeze of all for 3 s", freeze_all, 2, LOG_SYNCED, 3500},
    {"a join", join_one, 2, LOG_SYNCED, 200},
    {"a join while the planners are away", join_while_planners_are_away, 2, LOG_SYNCED, 200},
    {"a drain", drain_one, 2, LOG_SYNCED, 200},
    {"a rolling restart", restart_each, 2, LOG_SYNCED, 200},
    {"a rolling restart, with one copy", restart_each, 1, LOG_SYNCED, 200},
    {"a rolling restart, without directories", restart_each, 2, NO_DIRECTORY, 200},
    {"a reset while etcd is down", stop_etcd, 2, LOG_SYNCED, 200},
};

static int64_t longest_call_in(const struct scene *scene, uint64_t seed) {
  world = (world_state){.seed = seed,
                        .random = pd_mix(seed),
                        .copies = scene->copies,
                        .durability = scene->durability,
                        .partition_count = 8,
                        .machine_count = MEMBERS + 1};
  begin_world();
  for (int i = 0; i < MEMBERS; i++) start_process(&world.machines[i]);
  settle();
  run_for(PD_SECOND);
  clients_begin();
  run_for(random_time(PD_SECOND / 4, PD_SECOND / 2));
  scene->play();
  run_for(PD_SECOND);
  settle();
  EXPECT(!world.counts.excused_losses, "%s loses changes", scene->name);
  EXPECT(world.longest_call < scene->limit * PD_MILLISECOND, "%s holds a call up for %.3f s", scene->name,
         (double)world.longest_call / PD_SECOND);
  end_world();
  return world.longest_call;
}

void run_scenes(uint64_t seeds) {
  for (size_t i = 0; i < PD_COUNT_OF(scenes); i++) {
    int64_t longest = 0;
    for (uint64_t seed = 1; seed <= seeds; seed++) {
      int64_t call_time = longest_call_in(&scenes[i], seed);
      longest = PD_MAX(longest, call_time);
    }
    printf("The longest call takes %.3f simulated s in %s.\n", (double)longest / PD_SECOND, scenes[i].name);
  }
}
