#include "client/bench/load.h"

#include <math.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "client/bench/draw.h"
#include "common/base/alloc.h"
#include "common/base/list.h"
#include "common/base/system.h"

// The longest that the calling thread sleeps. It is also how long a slot rests after an error.
#define TICK (20 * PD_MILLISECOND)
#define PROGRESS_PERIOD PD_SECOND
// After the end it waits for the calls in flight until none has been answered for this long. A daemon that is
// short of memory holds calls back, and may need much longer to answer them all.
#define DRAIN_TIME (10 * PD_SECOND)

typedef struct running_load {
  pd_bench_targets *targets;
  int64_t begin, measure_from;
  double interval;  // between calls; 0 in a closed loop
  clockid_t cpu_clock;

  pthread_mutex_t mutex;  // guards the rest, the totals and the targets' counts
  pthread_cond_t slot_freed;
  pd_bench_totals *totals;
  pd_list free_slots;
  int64_t end;
} running_load;

typedef struct call_slot {
  pd_bench_call call;
  running_load *load;
  const pd_bench_link *link;
  pd_link free_entry;
  uint64_t random;
  pd_value *feeds;

  // Of the call in flight.
  int64_t due;
  size_t bytes, fetches;
  pd_status *wrong_fetch;
} call_slot;

// ---- Calls ----

static void on_fetch(pd_bench_call *call, const pd_value *fetch) {
  call_slot *slot = PD_CONTAINER_OF(call, call_slot, call);
  slot->bytes += fetch->size;
  slot->fetches++;
  if (!slot->wrong_fetch)
    slot->wrong_fetch = pd_bench_check_fetch(slot->load->targets->plan, slot->feeds, fetch);
}

// Consumes `status`. Returns whether the slot is to go on at once; otherwise it is free.
static bool count_call(call_slot *slot, pd_status *status) {
  running_load *load = slot->load;
  pd_bench_totals *totals = load->totals;
  pd_bench_target *target = &load->targets->targets[slot->link->target];
  int64_t answered = slot->call.answered;
  pthread_mutex_lock(&load->mutex);
  totals->calls++;
  if (status) {
    totals->errors++;
    target->failures++;
  } else {
    target->successes++;
  }
  if (!totals->first_error) totals->first_error = pd_status_retain(status);
  if (!status && answered >= load->measure_from) {
    pd_histogram_add(&totals->latency, answered - slot->due);
    totals->bytes += slot->bytes;
    totals->seconds = PD_MAX(totals->seconds, (double)(answered - load->measure_from) / PD_SECOND);
  }
  bool goes_on = !status && load->interval == 0 && answered < load->end;
  if (!goes_on) pd_list_append(&load->free_slots, &slot->free_entry);
  if (!goes_on && !status) pthread_cond_signal(&load->slot_freed);
  pthread_mutex_unlock(&load->mutex);
  pd_status_release(status);
  return goes_on;
}

static void start_call(call_slot *slot, int64_t due) {
  const pd_bench_plan *plan = slot->load->targets->plan;
  slot->due = due;
  slot->bytes = 0;
  slot->fetches = 0;
  slot->wrong_fetch = NULL;
  for (size_t i = 0; i < slot->call.feed_count; i++) {
    const pd_bench_feed *feed = &plan->feeds[i];
    size_t place = pd_draw_bits(&slot->random) % feed->places;
    slot->feeds[i] = feed->value;
    slot->feeds[i].data = (const char *)feed->value.data + place * pd_dtype_size(feed->value.dtype);
    slot->bytes += feed->value.size;
  }
  pd_status *status = slot->load->targets->driver->start(slot->link->graph, &slot->call);
  if (status) count_call(slot, status);
}

static void on_done(pd_bench_call *call, pd_status *status) {
  call_slot *slot = PD_CONTAINER_OF(call, call_slot, call);
  size_t expected = slot->load->targets->plan->signature.fetch_count;
  if (!status) status = pd_status_retain(slot->wrong_fetch);
  if (!status && slot->fetches != expected)
    status = pd_error(PD_DATA_LOSS, "a reply has %zu fetches, not %zu", slot->fetches, expected);
  pd_status_release(slot->wrong_fetch);
  if (count_call(slot, status)) start_call(slot, pd_now());
}

// ---- The calling thread ----

typedef struct cpu_sample {
  int64_t time;
  uint64_t calls;
} cpu_sample;

static cpu_sample sample_cpu_locked(const running_load *load) {
  struct timespec time = {0};
  if (load->targets->plan->options->pid) clock_gettime(load->cpu_clock, &time);
  return (cpu_sample){time.tv_sec * PD_SECOND + time.tv_nsec, load->totals->calls};
}

typedef struct progress {
  int64_t shown;
  uint64_t calls;
} progress;

// A terminal gets one line that changes, and anything else a line each time.
static void show_progress_locked(const running_load *load, progress *last, int64_t now) {
  if (now - last->shown < PROGRESS_PERIOD || load->targets->plan->options->json) return;
  const pd_bench_totals *totals = load->totals;
  double seconds = (double)(now - load->begin) / PD_SECOND;
  double rate = (double)(totals->calls - last->calls) * PD_SECOND / (double)(now - last->shown);
  bool is_warming_up = last->shown < load->measure_from - TICK;
  fprintf(stderr, "%4.0f s %10.0f calls/s %8llu errors%s%s", seconds, rate,
          (unsigned long long)totals->errors, is_warming_up ? "  (warm-up)" : "           ",
          isatty(STDERR_FILENO) ? "\r" : "\n");
  *last = (progress){now, totals->calls};
}

static void start_free_slot_locked(running_load *load, int64_t due) {
  call_slot *next = PD_CONTAINER_OF(pd_list_pop(&load->free_slots), call_slot, free_entry);
  pthread_mutex_unlock(&load->mutex);
  start_call(next, due);
  pthread_mutex_lock(&load->mutex);
}

static void drive_locked(running_load *load, const volatile sig_atomic_t *interrupted) {
  progress last = {load->begin, 0};
  uint64_t started = 0;
  int64_t due = load->begin;
  cpu_sample first = sample_cpu_locked(load);
  // The first calls are made even if this thread was kept waiting past the end of a short run.
  for (int64_t now = load->begin; now < load->end; now = pd_now()) {
    if (*interrupted) load->end = now;
    show_progress_locked(load, &last, now);
    if (now < load->measure_from) first = sample_cpu_locked(load);
    int64_t pause = TICK;
    if (load->interval == 0) {
      for (size_t left = load->free_slots.count; left; left--) start_free_slot_locked(load, pd_now());
    } else if (due > now) {
      pause = PD_MIN(due - now, TICK);
    } else if (load->free_slots.count) {
      start_free_slot_locked(load, due);
      started++;
      // The limit keeps a very low rate from overflowing the time.
      due = load->begin + (int64_t)fmin((double)started * load->interval, 1e18);
      continue;
    }
    pd_condition_wait_for(&load->slot_freed, &load->mutex, PD_MIN(pause, load->end - now));
  }
  cpu_sample final = sample_cpu_locked(load);
  load->totals->cpu_per_call =
      (double)PD_MAX(final.time - first.time, 0) / (double)PD_MAX(final.calls - first.calls, 1);
  if (load->interval > 0 && due < load->end)
    load->totals->missed = (uint64_t)((double)(load->end - due) / load->interval);
}

// Waits for the calls that are in flight at the end. After a signal it waits for a second at most.
static void drain_locked(running_load *load, size_t slot_count, const volatile sig_atomic_t *interrupted) {
  int64_t last_answer = load->end;
  while (load->free_slots.count < slot_count) {
    int64_t deadline = *interrupted ? load->end + PD_SECOND : last_answer + DRAIN_TIME;
    if (pd_now() >= deadline) break;
    size_t free_before = load->free_slots.count;
    pd_condition_wait_for(&load->slot_freed, &load->mutex, TICK);
    if (load->free_slots.count > free_before) last_answer = pd_now();
  }
  size_t unanswered = slot_count - load->free_slots.count;
  if (unanswered && !load->totals->first_error)
    load->totals->first_error = pd_error(PD_DEADLINE_EXCEEDED, "%zu calls were never answered", unanswered);
}

pd_status *pd_bench_run_load(pd_bench_targets *targets, const volatile sig_atomic_t *interrupted,
                             pd_bench_totals *totals) {
  const pd_bench_options *options = targets->plan->options;
  size_t slot_count = targets->link_count * (size_t)options->in_flight;
  size_t feed_count = targets->plan->feed_names.count;
  clockid_t cpu_clock;
  PD_REQUIRE(clock_getcpuclockid((pid_t)options->pid, &cpu_clock) == 0, "--pid: there is no process %d",
             (int)options->pid);
  pd_arena arena = {0};
  call_slot *slots = pd_arena_alloc(&arena, slot_count, sizeof *slots);
  pd_value *feeds = pd_arena_alloc(&arena, slot_count * feed_count + 1, sizeof *feeds);
  if (!slots || !feeds) {
    pd_arena_clear(&arena);
    return pd_out_of_memory();
  }
  running_load load = {.targets = targets,
                       .begin = pd_now(),
                       .cpu_clock = cpu_clock,
                       .interval = options->rate > 0 ? PD_SECOND / options->rate : 0,
                       .mutex = PTHREAD_MUTEX_INITIALIZER,
                       .totals = totals};
  pd_condition_init(&load.slot_freed);
  load.measure_from = load.begin + (int64_t)(options->warmup_seconds * PD_SECOND);
  load.end = load.measure_from + options->duration_ms * PD_MILLISECOND;
  for (size_t i = 0; i < slot_count; i++, feeds += feed_count) {
    slots[i] = (call_slot){.call = {feeds, feed_count, .on_fetch = on_fetch, .done = on_done},
                           .load = &load,
                           .link = &targets->links[i % targets->link_count],
                           .random = (uint64_t)i << 40,
                           .feeds = feeds};
    pd_list_append(&load.free_slots, &slots[i].free_entry);
  }
  // The kernel would otherwise wake this thread up to 50 µs late, and that would count as latency.
  prctl(PR_SET_TIMERSLACK, 1);
  pthread_mutex_lock(&load.mutex);
  drive_locked(&load, interrupted);
  drain_locked(&load, slot_count, interrupted);
  totals->seconds = PD_MAX(totals->seconds, (double)(load.end - load.measure_from) / PD_SECOND);
  pthread_mutex_unlock(&load.mutex);
  pd_bench_targets_disconnect_links(targets);
  pd_arena_clear(&arena);
  return NULL;
}
