// The tasks of a job are grouped into units, and each thread is dealt a contiguous share of them.
// A thread works through its own share from the front, then steals from the back of the others'.
//
// The caller waits for units, never for threads: a worker that is asleep, or has lost its core, has
// its share stolen. A job cannot end while a unit is unreported, so a worker may read the job from
// when it takes a unit until it reports, and at no other time.
#define _GNU_SOURCE
#include "pool.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum {
  CACHE_LINE = 128, // two lines of 64 bytes, as processors fetch them in pairs
  MAX_UNITS_PER_THREAD = 256,
  MAX_PARTS = 128,
  ENOUGH_TASKS_PER_THREAD = 12,
  WORKER_STACK_BYTES = 8 << 20,
  SPINS_PER_CLOCK_READ = 32,
  // A worker offers its core to others, then sleeps: soon if no call is running, else later.
  WORKER_YIELDS_AFTER_NS = 50000,
  WORKER_SLEEPS_IDLE_AFTER_NS = 200000,
  WORKER_SLEEPS_BUSY_AFTER_NS = 2000000,
  // The caller never yields, which could cost it a time slice at each kernel. It sleeps, so that a
  // worker that was preempted in the middle of a task can finish on this core.
  CALLER_SLEEPS_AFTER_NS = 300000,
};

struct member {
  _Alignas(CACHE_LINE) _Atomic uint64_t share; // first unit in the low half, end in the high half
  atomic_bool asleep;
  sem_t alarm;
  pthread_t thread;
  bool is_started;
  struct pool *pool;
  int64_t index; // 0 is the caller
};

struct pool {
  struct pool *next;
  int64_t size;
  atomic_bool is_closing;
  _Alignas(CACHE_LINE) atomic_bool lent;
  _Alignas(CACHE_LINE) struct job job;
  int64_t tasks_per_unit;
  _Alignas(CACHE_LINE) _Atomic int64_t unreported_units;
  struct member members[];
};

static _Atomic(struct pool *) pools;
static pthread_mutex_t users_lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t users;

// Sleeping and waking. Each side stores and then loads, in sequential consistency, so either the
// sleeper sees that it is `ready` or the waker sees that it is asleep.

static void sleep_unless(struct member *self, bool ready(struct member *)) {
  atomic_store(&self->asleep, true);
  if (ready(self) && atomic_exchange(&self->asleep, false))
    return;
  while (sem_wait(&self->alarm) != 0) {
  }
}

static void wake(struct member *member) {
  if (atomic_load(&member->asleep) && atomic_exchange(&member->asleep, false))
    sem_post(&member->alarm);
}

static bool spin_until(struct member *self, bool ready(struct member *)) {
  for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
    if (ready(self))
      return true;
    spin_hint();
  }
  return false;
}

// Taking and running units.

static int64_t share_first(uint64_t share) { return (uint32_t)share; }
static int64_t share_end(uint64_t share) { return (int64_t)(share >> 32); }
static uint64_t make_share(int64_t first, int64_t end) { return (uint64_t)(end << 32 | first); }

// Returns a unit of `owner`'s share, or -1 if there is none left.
static int64_t take_from(struct member *owner, bool front) {
  uint64_t share = atomic_load_explicit(&owner->share, memory_order_relaxed);
  for (;;) {
    int64_t first = share_first(share), end = share_end(share);
    if (first == end)
      return -1;
    uint64_t rest = front ? make_share(first + 1, end) : make_share(first, end - 1);
    if (atomic_compare_exchange_weak(&owner->share, &share, rest))
      return front ? first : end - 1;
  }
}

// `distance` is how far round the pool the last unit was found, so empty shares are seen only once.
static int64_t take_unit(struct member *self, int64_t *distance) {
  struct pool *pool = self->pool;
  int64_t unit = take_from(self, true);
  while (unit < 0 && *distance < pool->size) {
    unit = take_from(&pool->members[(self->index + *distance) % pool->size], false);
    *distance += unit < 0;
  }
  return unit;
}

// `first` and `end` count parts, of which each task has exactly `job->parts`.
static void run_parts(const struct job *job, int64_t first, int64_t end, int64_t thread) {
  enter_kernel_mode(job->flush_denormals);
  char *scratch = job->scratch + thread * job->scratch_stride;
  int64_t parts = job->parts;
  for (int64_t i = first; i < end && i < job->tasks * parts; i++)
    job->kernel(job->arguments, i / parts | (i % parts) << 48 | (parts - 1) << 56, scratch);
}

static void work(struct member *self) {
  struct pool *pool = self->pool;
  int64_t done = 0, distance = 1;
  for (int64_t unit; (unit = take_unit(self, &distance)) >= 0; done++) {
    int64_t first = unit * pool->tasks_per_unit;
    run_parts(&pool->job, first, first + pool->tasks_per_unit, self->index);
  }
  if (done > 0 && atomic_fetch_sub(&pool->unreported_units, done) == done && self->index != 0)
    wake(&pool->members[0]);
}

// Workers.

static bool has_share(struct member *self) {
  uint64_t share = atomic_load(&self->share);
  return share_first(share) != share_end(share);
}

static bool is_called(struct member *self) {
  return has_share(self) || atomic_load(&self->pool->is_closing);
}

static void await_share(struct member *self) {
  int64_t start = now_ns();
  while (!spin_until(self, is_called)) {
    int64_t waited = now_ns() - start;
    if (waited > WORKER_SLEEPS_IDLE_AFTER_NS &&
        (waited > WORKER_SLEEPS_BUSY_AFTER_NS || !atomic_load(&self->pool->lent))) {
      sleep_unless(self, is_called);
      return;
    }
    if (waited > WORKER_YIELDS_AFTER_NS)
      sched_yield();
  }
}

static void *worker_main(void *member) {
  struct member *self = member;
  pthread_setname_np(pthread_self(), "rabbet");
  while (!atomic_load(&self->pool->is_closing)) {
    work(self);
    await_share(self);
  }
  return NULL;
}

// Workers inherit the caller's affinity, and block all signals so that the application gets them.
// One that cannot be started is like one that never wakes: the others steal its share.
static void start_workers(struct pool *pool) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  for (struct member *worker = pool->members + 1; worker < pool->members + pool->size; worker++)
    worker->is_started = pthread_create(&worker->thread, &attributes, worker_main, worker) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  pthread_attr_destroy(&attributes);
}

// The caller.

static void deal(struct pool *pool, int64_t units) {
  atomic_store_explicit(&pool->unreported_units, units, memory_order_relaxed);
  // The caller's share goes last, so that no worker steals from it before having one of its own.
  for (int64_t i = pool->size - 1; i >= 0; i--) {
    int64_t first = (units * i + pool->size - 1) / pool->size;
    int64_t end = (units * (i + 1) + pool->size - 1) / pool->size;
    if (first < end)
      atomic_store_explicit(&pool->members[i].share, make_share(first, end), memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst);
  for (int64_t i = 1; i < pool->size; i++)
    if (atomic_load(&pool->members[i].asleep) && has_share(&pool->members[i]))
      wake(&pool->members[i]);
}

static bool job_is_done(struct member *self) {
  return atomic_load(&self->pool->unreported_units) == 0;
}

static void await_job(struct member *self) {
  if (spin_until(self, job_is_done))
    return;
  int64_t start = now_ns();
  while (!spin_until(self, job_is_done))
    if (now_ns() - start > CALLER_SLEEPS_AFTER_NS)
      sleep_unless(self, job_is_done);
}

// Parts repeat some of their task's work. Compilers offer as many as add about a quarter.
int64_t rabbet_parts(int64_t tasks, int64_t most, int64_t threads) {
  int64_t best = 1;
  double soonest = INFINITY;
  for (int64_t parts = 1; parts <= most && parts <= MAX_PARTS; parts++) {
    int64_t rounds = (tasks * parts + threads - 1) / threads;
    double time = (double)rounds / (double)parts * (double)(4 * most + parts - 1);
    if (time < soonest)
      best = parts, soonest = time;
    if (rounds * threads == tasks * parts || rounds >= ENOUGH_TASKS_PER_THREAD)
      break;
  }
  return best;
}

void pool_run(struct pool *pool, const struct job *job) {
  struct job cut = *job;
  cut.parts = pool ? rabbet_parts(job->tasks, job->parts, pool->size) : 1;
  int64_t count = cut.tasks * cut.parts;
  if (!pool || count <= 1) {
    run_parts(&cut, 0, count, 0);
    return;
  }
  pool->job = cut;
  pool->tasks_per_unit = (count - 1) / (pool->size * MAX_UNITS_PER_THREAD) + 1;
  deal(pool, (count - 1) / pool->tasks_per_unit + 1);
  work(&pool->members[0]);
  await_job(&pool->members[0]);
}

// Lending pools.

static struct pool *create_lent_pool(int64_t threads) {
  size_t bytes = sizeof(struct pool) + (size_t)threads * sizeof(struct member);
  struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
  if (!pool)
    return NULL;
  memset(pool, 0, bytes);
  pool->size = threads;
  atomic_init(&pool->lent, true);
  for (int64_t i = 0; i < threads; i++) {
    pool->members[i].pool = pool;
    pool->members[i].index = i;
    sem_init(&pool->members[i].alarm, 0, 0);
  }
  return pool;
}

struct pool *pool_acquire(int64_t threads, int64_t limit) {
  struct pool *head = atomic_load(&pools);
  int64_t lent = 0;
  for (struct pool *pool = head; pool; pool = pool->next) {
    if (pool->size != threads)
      continue;
    if (!atomic_load(&pool->lent) && !atomic_exchange(&pool->lent, true))
      return pool;
    lent++;
  }
  struct pool *pool = lent < limit ? create_lent_pool(threads) : NULL;
  if (!pool)
    return NULL;
  pool->next = head;
  if (!atomic_compare_exchange_strong(&pools, &head, pool)) {
    free(pool); // another caller has just added one, which may have been the last allowed
    return NULL;
  }
  start_workers(pool);
  return pool;
}

void pool_release(struct pool *pool) {
  if (pool)
    atomic_store(&pool->lent, false);
}

static void close_pool(struct pool *pool) {
  atomic_store(&pool->is_closing, true);
  for (struct member *worker = pool->members + 1; worker < pool->members + pool->size; worker++) {
    wake(worker);
    if (worker->is_started)
      pthread_join(worker->thread, NULL);
  }
  free(pool);
}

void pool_add_user(void) {
  pthread_mutex_lock(&users_lock);
  users++;
  pthread_mutex_unlock(&users_lock);
}

void pool_remove_user(void) {
  pthread_mutex_lock(&users_lock);
  struct pool *pool = --users ? NULL : atomic_exchange(&pools, NULL);
  pthread_mutex_unlock(&users_lock);
  for (struct pool *next; pool; pool = next) {
    next = pool->next;
    close_pool(pool);
  }
}

// A child of fork has none of the workers. It starts its own when it first needs them.
static void forget_pools(void) {
  atomic_store(&pools, NULL);
  pthread_mutex_init(&users_lock, NULL);
}

__attribute__((constructor)) static void watch_for_fork(void) {
  pthread_atfork(NULL, NULL, forget_pools);
}
