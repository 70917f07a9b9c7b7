// A block's named barriers: bar.sync, bar.arrive and bar.red.
#include "registers.h"

typedef enum { SYNC, ARRIVE, COUNT, ALL, ANY } Variant;

static void wake(Warp *warp, const NamedBarrier *barrier) {
  join(warp->block, &warp->clock, &barrier->clock);
  warp->barrier = -1;
  const Instruction *in = warp->in;
  if (in->form.variant == SYNC)
    return;
  u32 result = in->form.variant == COUNT ? barrier->votes
               : in->form.variant == ALL ? barrier->votes == barrier->voters
                                         : barrier->votes != 0;
  FOR_LANES(lane, warp->live) set_operand((Site){warp, lane}, 0, result);
}

static void open_if_complete(Block *block, int number) {
  NamedBarrier *barrier = &block->barriers[number];
  u32 expected = barrier->expected ? barrier->expected : block->live_warps;
  if (!barrier->arrived || barrier->arrived < expected)
    return;
  if (!barrier->expected)
    join(block, &barrier->clock, &block->departed);
  u32 woken = 0;
  for (u32 i = 0; i < block->warp_count; i++)
    if (block->warps[i].barrier == number) {
      wake(&block->warps[i], barrier);
      woken++;
    }
  block->epoch += woken == block->warp_count;
  barrier->arrived = 0;
}

// A barrier for the whole block does not wait for warps that have exited.
void leave_barriers(Warp *warp) {
  Block *block = warp->block;
  release(warp, &block->departed);
  block->live_warps--;
  for (int number = 0; number < NAMED_BARRIERS; number++)
    open_if_complete(block, number);
}

// bar barrier[, threads], or bar.red result, barrier[, threads], predicate
OPERATION(bar) {
  Site site = first_site(warp, lanes);
  bool reduces = in->form.variant >= COUNT;
  bool counted = in->count == (reduces ? 4 : 2);
  u32 number = operand32(site, reduces), threads = counted ? operand32(site, reduces + 1) : 0;
  if (number >= NAMED_BARRIERS)
    fail(site, "there is no barrier %u: a block has %d", number, NAMED_BARRIERS);
  if (counted && (!threads || threads % LANES))
    fail(site, "a barrier's thread count must be a positive multiple of 32, not %u", threads);

  NamedBarrier *barrier = &warp->block->barriers[number];
  u32 expected = threads / LANES, whole = warp->block->warp_count;
  if (!barrier->arrived)
    *barrier = (NamedBarrier){.expected = expected};
  else if ((barrier->expected ? barrier->expected : whole) != (expected ? expected : whole))
    fail(site, "warps disagree on the thread count of barrier %u", number);
  barrier->arrived++;
  release(warp, &barrier->clock);
  publish(warp, ALL_LANES);
  if (reduces) {
    barrier->voters += __builtin_popcount(lanes);
    barrier->votes += __builtin_popcount(lanes & true_lanes(warp, in->operands[in->count - 1]));
  }
  if (in->form.variant != ARRIVE) {
    warp->barrier = number;
    yield(warp);
  }
  open_if_complete(warp->block, number);
}
