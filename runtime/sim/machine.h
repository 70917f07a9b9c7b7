// The state of a running launch. Blocks run one after another, reusing one Block.
#pragma once

#include "kernel.h"

#include <setjmp.h>

#define FOR_LANES(lane, lanes)                                                                     \
  for (unsigned rest_ = (lanes), lane; rest_ && (lane = __builtin_ctz(rest_), 1);                  \
       rest_ &= rest_ - 1)

typedef struct Block Block;
typedef struct Device Device;
typedef struct SharedMemory SharedMemory;

// Ordering is tracked with vector clocks. An agent is whatever touches shared memory in an order
// of its own: a warp, each of its queues of asynchronous work, or the copies that signal one
// mbarrier. An access made at `time` by `agent` happens before a warp iff seen[agent] >= time.
enum { NAMED_BARRIERS = 16, MAX_MBARRIERS = 128, MAX_FIXED_AGENTS = 4 * MAX_WARPS };

typedef struct {
  uint32_t seen[MAX_FIXED_AGENTS + MAX_MBARRIERS];
  uint32_t fenced[MAX_FIXED_AGENTS]; // as `seen`, but with a proxy fence on the way
} Clock;

// Asynchronous work that is committed in groups and waited for by age.
enum { REMEMBERED_GROUPS = 64 };
typedef enum { COPIES, BULK_STORES, PRODUCTS, QUEUE_KINDS } QueueKind;

typedef struct {
  uint32_t agent;
  uint32_t now;    // the time of work issued from here on
  uint32_t issued; // the time of the latest work
  uint32_t done;   // the latest time that this warp has waited for
  uint32_t groups;
  uint32_t committed[REMEMBERED_GROUPS];
} Queue;

// Threads of a warp that are at the same instruction.
typedef struct {
  uint32_t pc;
  Lanes lanes;
  bool stalled; // until the warp's next turn
} Path;

typedef uint32_t Row[LANES];

// What a warp knows of a register that wgmma may hold a matrix in.
typedef struct {
  uint32_t produced; // the time of the wgmma whose result it holds
  uint32_t consumed; // the time of the last wgmma that read it as a part of A
  uint32_t fences;   // how many the warp had executed at the last access
  const Instruction *access;
} Fragment;

// A warp's setmaxnreg, and its time.
typedef struct {
  const Instruction *in;
  uint32_t time;
} Adjustment;

struct Warp {
  Row *low, *high; // the halves of each slot; a reader ignores the bits above its type
  Block *block;
  uint32_t index; // also its agent
  Lanes live;
  Lanes early; // the threads that may be running beside earlier kernels

  Path paths[LANES], *path;
  uint32_t path_count;
  bool reschedule;
  const Instruction *in, *waiting_at; // the current instruction, and the last that yielded
  int barrier; // the named barrier that it sleeps on, or -1

  Clock clock;
  // Its threads need not run in step either. The others are ordered after what one of them did at
  // some `stamp` iff published[lane] >= stamp, and after its cp.async of some time likewise.
  uint32_t stamp, published[LANES], published_copies;
  Queue queues[QUEUE_KINDS];

  Fragment *fragments; // for each slot
  uint32_t wgmma_fences;
  uint32_t registers, adjustment_count; // the former for each thread
  Adjustment adjustments[2];            // the latest, by the parity of their number
  uint8_t *local;
};

typedef struct {
  uint32_t arrived, expected; // warps; `expected` is 0 for all that are live
  uint32_t voters, votes;
  Clock clock;
} NamedBarrier;

typedef struct {
  uint32_t address;
  bool valid;
  uint32_t initialiser, initialised; // a thread, and its warp's time
  uint32_t fenced;                   // the time of that thread's next fence for the cluster, or 0
  uint32_t phase, time;
  int64_t expected, pending, bytes;
  Clock arriving, completed;
} Mbarrier;

// Mirrored in core.py, as is Fault.
typedef struct {
  uint32_t grid[3], block[3];
  uint32_t shared_bytes, dynamic_shared_bytes, parameter_bytes;
  uint32_t registers; // that each thread starts with
  const uint8_t *parameters;
  Counters *counters;
  uint64_t branch_limit;
  bool dependent; // it may start while earlier kernels run
} Launch;

typedef struct {
  uint32_t line, block[3], thread[3];
  char message[512];
} Fault;

struct Block {
  Launch launch;
  const Kernel *kernel;
  Device *device;
  SharedMemory *shared;
  Fault *fault;
  jmp_buf escape;

  uint64_t number; // in the grid, x fastest
  uint32_t index[3];
  uint64_t steps, branches;
  bool progressed;   // something happened that a waiting warp could be waiting for
  bool communicates; // it used a global atomic or strong load, so it may read other blocks' data

  Warp *warps;
  uint32_t warp_count, live_warps;
  uint32_t spare_registers; // the pool of setmaxnreg, in rows of one for each thread of a warp
  uint32_t epoch; // how many barriers every warp has waited at
  Clock departed; // of the warps that have exited
  NamedBarrier barriers[NAMED_BARRIERS];
  uint32_t mbarrier_count;
  Mbarrier mbarriers[MAX_MBARRIERS];
};

// One thread at its warp's current instruction.
typedef struct {
  Warp *warp;
  unsigned lane;
} Site;

static inline unsigned thread_of(Site site) { return site.warp->index * LANES + site.lane; }

static inline Site first_site(Warp *warp, Lanes lanes) {
  return (Site){warp, __builtin_ctz(lanes)};
}

static inline Counters *counters_of(const Warp *warp) {
  return &warp->block->launch.counters[warp->in - warp->block->kernel->code];
}

// launch.c: abandons the launch.
_Noreturn void fail(Site site, const char *format, ...) __attribute__((format(printf, 2, 3)));

// control.c
void run_warp(Warp *warp);
void yield(Warp *warp);
void retry(Warp *warp);
void require_full_warp(Warp *warp, Lanes lanes);
Site require_warpgroup(Warp *warp, Lanes lanes);
OPERATION(bra);
OPERATION(brx);
OPERATION(exit);

// barrier.c
void leave_barriers(Warp *warp);

// mbarrier.c
Mbarrier *find_mbarrier(Site site, unsigned operand);
uint32_t mbarrier_agent(const Block *block, const Mbarrier *barrier);
void require_fenced_initialisation(Site site, const Mbarrier *barrier);
void complete_bytes(Site site, Mbarrier *barrier, uint32_t bytes);

// ordering.c
void start_clock(Warp *warp);
uint32_t reading_agents(const Block *block);
uint32_t fixed_agents(const Block *block);
void join(const Block *block, Clock *into, const Clock *from);
void release(Warp *warp, Clock *into);
void publish(Warp *warp, Lanes lanes);
uint32_t issue(Queue *queue);
void commit(Queue *queue);
uint32_t time_before_groups(const Queue *queue, uint32_t newest);
void wait_until(Warp *warp, Queue *queue, uint32_t time);

// register_pool.c
void check_overdraft(Warp *warp);
void check_adjustments(Warp *warp);

// wgmma.c
bool mark_fragments(Kernel *kernel);
void access_fragments(Warp *warp, const Instruction *in, Lanes lanes);
void check_accumulators(Warp *warp, const Instruction *in, Lanes lanes);
