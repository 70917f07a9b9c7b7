// Stepping one warp: guards, branches, divergence and reconvergence.
#include "registers.h"

// Lets other paths and warps run before the current path goes on.
void yield(Warp *warp) {
  warp->path->stalled = true;
  warp->waiting_at = warp->in;
  warp->reschedule = true;
}

// Yields, and then runs the current instruction again.
void retry(Warp *warp) {
  warp->path->pc--;
  counters_of(warp)->instructions--;
  yield(warp);
}

void require_full_warp(Warp *warp, Lanes lanes) {
  if (lanes != ALL_LANES)
    fail(first_site(warp, lanes), "this instruction needs all 32 threads of a warp, not %d",
         __builtin_popcount(lanes));
}

Site require_warpgroup(Warp *warp, Lanes lanes) {
  require_full_warp(warp, lanes);
  Site site = {warp, 0};
  if ((warp->index | (WARPGROUP - 1)) >= warp->block->warp_count)
    fail(site, "this instruction needs a whole warpgroup of 128 threads");
  return site;
}

// Whether all the threads that a synchronising instruction waits for have come to it.
static bool gathered(Warp *warp, const Instruction *in, Lanes lanes) {
  Lanes needed = in->form.flags & WHOLE_WARP ? ALL_LANES : 0;
  if (in->form.flags & MEMBER_MASK)
    FOR_LANES(lane, lanes) {
      Lanes members = warp->low[in->operands[in->count - 1]][lane];
      if (!(members >> lane & 1))
        fail((Site){warp, lane}, "the thread is not in its member mask 0x%08x", members);
      needed |= members;
    }
  needed &= warp->live;
  if (needed & ~warp->path->lanes)
    return false;
  if (needed & ~lanes)
    fail(first_site(warp, needed & ~lanes),
         "deadlock: the thread skips an instruction at which others of its warp wait for it");
  return true;
}

VECTORISED static void run_path(Warp *warp, Path *path) {
  Block *block = warp->block;
  const Instruction *code = block->kernel->code;
  const Queue *products = &warp->queues[PRODUCTS];
  warp->path = path;
  warp->reschedule = warp->path_count > 1;
  do {
    uint32_t pc = path->pc;
    const Instruction *in = warp->in = &code[pc];
    Lanes lanes = path->lanes;
    if (in->guard)
      lanes &= in->guard > 0 ? true_lanes(warp, in->guard) : ~true_lanes(warp, -in->guard);
    if (lanes && in->form.flags & (WHOLE_WARP | MEMBER_MASK) && !gathered(warp, in, lanes)) {
      yield(warp);
      return;
    }
    path->pc++;
    if (!lanes)
      continue;
    if (products->issued > products->done)
      check_accumulators(warp, in, lanes);
    if (in->form.flags & FRAGMENT)
      access_fragments(warp, in, lanes);
    block->launch.counters[pc].instructions++;
    block->steps++;
    in->form.run(warp, in, lanes);
  } while (!warp->reschedule);
}

// Drops the path that just ran if it is empty, and merges paths that have met.
static void tidy_paths(Warp *warp) {
  uint32_t kept = 0;
  for (uint32_t i = 0; i < warp->path_count; i++) {
    Path path = warp->paths[i];
    if (!path.lanes)
      continue;
    uint32_t same = 0;
    while (same < kept && warp->paths[same].pc != path.pc)
      same++;
    if (same == kept) {
      warp->paths[kept++] = path;
    } else {
      warp->paths[same].lanes |= path.lanes;
      warp->paths[same].stalled &= path.stalled;
    }
  }
  warp->path_count = kept;
}

static Path *earliest_path(Warp *warp) {
  const Instruction *code = warp->block->kernel->code;
  Path *earliest = NULL;
  for (Path *path = warp->paths; path < warp->paths + warp->path_count; path++)
    if (!path->stalled && (!earliest || code[path->pc].rank < code[earliest->pc].rank))
      earliest = path;
  return earliest;
}

// Runs a warp as far as it can go alone, which is the order most likely to expose a missing wait.
void run_warp(Warp *warp) {
  for (uint32_t i = 0; i < warp->path_count; i++)
    warp->paths[i].stalled = false;
  for (Path *path; warp->barrier < 0 && (path = earliest_path(warp));) {
    run_path(warp, path);
    tidy_paths(warp);
  }
}

static void jump(Warp *warp, Lanes lanes, uint32_t label) {
  Block *block = warp->block;
  if (++block->branches > block->launch.branch_limit)
    fail(first_site(warp, lanes),
         "the block has not finished after %llu branches: it loops for ever, or waits for a "
         "later block",
         (unsigned long long)block->launch.branch_limit);
  uint32_t target = warp->low[label][0];
  if (lanes == warp->path->lanes) {
    warp->path->pc = target;
    return;
  }
  warp->path->lanes &= ~lanes;
  warp->paths[warp->path_count++] = (Path){target, lanes, false};
  warp->reschedule = true;
}

OPERATION(bra) { jump(warp, lanes, in->operands[0]); }

// brx index, labels...
OPERATION(brx) {
  const uint32_t *indices = warp->low[in->operands[0]];
  while (lanes) {
    Site site = first_site(warp, lanes);
    uint32_t index = indices[site.lane];
    if (index >= in->count - 1)
      fail(site, "index %u is outside a table of %u branch targets", index, in->count - 1);
    Lanes same = 0;
    FOR_LANES(lane, lanes) same |= (Lanes)(indices[lane] == index) << lane;
    jump(warp, same, in->operands[1 + index]);
    lanes &= ~same;
  }
}

OPERATION(exit) {
  warp->path->lanes &= ~lanes;
  warp->live &= ~lanes;
  warp->reschedule = true;
  warp->block->progressed = true;
  if (warp->live)
    return;
  const Queue *stores = &warp->queues[BULK_STORES];
  if (stores->issued > stores->done)
    fail(first_site(warp, lanes),
         "the warp exits before its bulk copy out of shared memory was waited for");
  leave_barriers(warp);
}

OPERATION(trap) { fail(first_site(warp, lanes), "the kernel executed a trap"); }

OPERATION(nop) {}
