// Running a grid: setting up each block, giving its warps turns, and reporting faults.
#include "memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
  STEPS_PER_CALL = 1 << 23, // then control returns to Python, which can be interrupted
  IDLE_ROUNDS = 1000,       // of nothing but failed waits, before they count as a deadlock
};

typedef enum { FINISHED, UNFINISHED, FAULTED } Status;

static void split_index(u64 number, const u32 sizes[3], u32 index[3]) {
  for (unsigned axis = 0; axis < 3; number /= sizes[axis++])
    index[axis] = number % sizes[axis];
}

void fail(Site site, const char *format, ...) {
  Block *block = site.warp->block;
  Fault *fault = block->fault;
  fault->line = site.warp->in->line;
  memcpy(fault->block, block->index, sizeof fault->block);
  split_index(thread_of(site), block->launch.block, fault->thread);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault->message, sizeof fault->message, format, arguments);
  va_end(arguments);
  longjmp(block->escape, 1);
}

static u32 thread_count(const Launch *launch) {
  return launch->block[0] * launch->block[1] * launch->block[2];
}

static void fill_slot(Warp *warp, u32 slot, u64 value) {
  for (unsigned lane = 0; lane < LANES; lane++) {
    warp->low[slot][lane] = value;
    warp->high[slot][lane] = value >> 32;
  }
}

// Fills the slots that stay the same for the whole launch.
static void fill_constants(Warp *warp) {
  const Launch *launch = &warp->block->launch;
  const Listing *listing = &warp->block->kernel->listing;
  for (u32 i = 0; i < listing->constant_count; i++)
    fill_slot(warp, listing->constants[i].slot, listing->constants[i].value);
  for (unsigned axis = 0; axis < 3; axis++) {
    fill_slot(warp, BLOCK_SIZE + axis, launch->block[axis]);
    fill_slot(warp, GRID_SIZE + axis, launch->grid[axis]);
  }
  fill_slot(warp, WARP_INDEX, warp->index);
  fill_slot(warp, DYNAMIC_SHARED_SIZE, launch->dynamic_shared_bytes);
  for (unsigned lane = 0; lane < LANES; lane++) {
    u32 thread[3];
    split_index(warp->index * LANES + lane, launch->block, thread);
    for (unsigned axis = 0; axis < 3; axis++)
      warp->low[THREAD_INDEX + axis][lane] = thread[axis];
    warp->low[LANE_INDEX][lane] = lane;
    warp->low[LANES_BELOW][lane] = (1u << lane) - 1;
    warp->low[LANES_ABOVE][lane] = ~1u << lane;
  }
}

static bool create_warp(Block *block, u32 index) {
  const Listing *listing = &block->kernel->listing;
  Warp *warp = &block->warps[index];
  warp->block = block;
  warp->index = index;
  warp->low = calloc(2 * (size_t)listing->slots, sizeof(Row));
  warp->fragments = calloc(listing->slots, sizeof *warp->fragments);
  warp->local = calloc(LANES, listing->local_bytes + 1);
  if (!warp->low || !warp->fragments || !warp->local)
    return false;
  warp->high = warp->low + listing->slots;
  fill_constants(warp);
  return true;
}

EXPORT void destroy_launch(Block *block) {
  for (u32 i = 0; block->warps && i < block->warp_count; i++) {
    free(block->warps[i].low);
    free(block->warps[i].fragments);
    free(block->warps[i].local);
  }
  destroy_shared(block->shared);
  free(block->warps);
  free(block);
}

// The caller has checked the launch against the device's limits. Returns NULL without memory.
EXPORT Block *create_launch(Device *device, const Kernel *kernel, const Launch *launch) {
  Block *block = calloc(1, sizeof *block);
  if (!block)
    return NULL;
  block->launch = *launch;
  block->kernel = kernel;
  block->device = device;
  block->warp_count = (thread_count(launch) + LANES - 1) / LANES;
  block->warps = calloc(block->warp_count, sizeof(Warp));
  block->shared = create_shared(block);
  bool created = block->warps && block->shared;
  for (u32 i = 0; created && i < block->warp_count; i++)
    created = create_warp(block, i);
  if (!created) {
    destroy_launch(block);
    return NULL;
  }
  start_global_launch(device);
  return block;
}

static void start_warp(Warp *warp) {
  const Block *block = warp->block;
  u32 threads = thread_count(&block->launch) - warp->index * LANES;
  warp->live = threads >= LANES ? ALL_LANES : (1u << threads) - 1;
  warp->early = block->launch.dependent ? ALL_LANES : 0;
  warp->paths[0] = (Path){0, warp->live, false};
  warp->path_count = 1;
  warp->barrier = -1;
  if (warp->wgmma_fences)
    memset(warp->fragments, 0, block->kernel->listing.slots * sizeof *warp->fragments);
  warp->wgmma_fences = warp->adjustment_count = 0;
  warp->registers = block->launch.registers;
  start_clock(warp);
  for (unsigned axis = 0; axis < 3; axis++)
    fill_slot(warp, BLOCK_INDEX + axis, block->index[axis]);
}

static void start_block(Block *block) {
  split_index(block->number, block->launch.grid, block->index);
  block->branches = block->epoch = block->mbarrier_count = block->spare_registers = 0;
  block->communicates = false;
  block->live_warps = block->warp_count;
  block->departed = (Clock){0};
  for (unsigned i = 0; i < NAMED_BARRIERS; i++)
    block->barriers[i].arrived = 0;
  clear_shared(block->shared);
  start_global_block(block->device);
  for (u32 i = 0; i < block->warp_count; i++)
    start_warp(&block->warps[i]);
}

static _Noreturn void report_deadlock(Block *block) {
  char waits[400] = "";
  size_t length = 0;
  Warp *first = NULL, *end = block->warps + block->warp_count;
  for (Warp *warp = block->warps, *last; warp < end && length < sizeof waits; warp = last + 1) {
    last = warp;
    if (!warp->live)
      continue;
    check_overdraft(warp);
    while (last + 1 < end && last[1].live && last[1].waiting_at == warp->waiting_at)
      last++;
    char who[32];
    snprintf(who, sizeof who, last == warp ? "warp %u" : "warps %u to %u", warp->index,
             last->index);
    length += snprintf(waits + length, sizeof waits - length, "%s%s%s at line %u",
                       first ? ", " : "", who, warp->path_count > 1 ? " (diverged)" : "",
                       warp->waiting_at->line);
    first = first ? first : warp;
  }
  first->in = first->waiting_at;
  fail(first_site(first, first->live), "deadlock: every warp is waiting (%s)",
       waits);
}

static void run_block(Block *block) {
  start_block(block);
  for (unsigned idle = 0; block->live_warps; idle = block->progressed ? 0 : idle + 1) {
    if (idle == IDLE_ROUNDS)
      report_deadlock(block);
    block->progressed = false;
    for (u32 i = 0; i < block->warp_count; i++)
      run_warp(&block->warps[i]);
  }
  for (u32 i = 0; i < block->warp_count; i++)
    check_adjustments(&block->warps[i]);
}

// Runs some more of the grid's blocks.
EXPORT Status advance_launch(Block *block, Fault *fault) {
  block->fault = fault;
  if (setjmp(block->escape))
    return FAULTED;
  const u32 *grid = block->launch.grid;
  for (block->steps = 0; block->number < (u64)grid[0] * grid[1] * grid[2]; block->number++) {
    if (block->steps >= STEPS_PER_CALL)
      return UNFINISHED;
    run_block(block);
  }
  return FINISHED;
}

// Whether this thread rounds to nearest and keeps subnormals, as the arithmetic here assumes.
EXPORT bool has_default_float_mode(void) {
  volatile f32 subnormal = 0x1p-140f, one = 1, tiny = 0x1p-30f;
  return subnormal * one != 0 && one + tiny == 1 && one - tiny == 1;
}
