// setmaxnreg, by which the warpgroups of a block trade registers through a pool.
//
// The pool starts empty. The PTX ISA does not say that a warp's exit adds to it, so it does not.
#include "registers.h"

static Adjustment *adjustment(Warp *warp, u32 number) { return &warp->adjustments[number % 2]; }

static Warp *warpgroup_of(Warp *warp) { return warp - warp->index % WARPGROUP; }

static void check_against_warpgroup(Site site) {
  Warp *warp = site.warp, *group = warpgroup_of(warp);
  u32 number = warp->adjustment_count;
  for (Warp *other = group; other < group + WARPGROUP; other++) {
    if (number && (other->adjustment_count < number ||
                   warp->clock.seen[other->index] < adjustment(other, number - 1)->time))
      fail(site, "a warpgroup must synchronise between one setmaxnreg and the next");
    if (other->adjustment_count > number && adjustment(other, number)->in != warp->in)
      fail(site, "a warpgroup must execute the same setmaxnreg, but warp %u took that at line %u",
           other->index, adjustment(other, number)->in->line);
  }
}

// setmaxnreg count; the variant is 1 for .inc, which waits until the pool has enough.
OPERATION(setmaxnreg) {
  Site site = require_warpgroup(warp, lanes);
  Block *block = warp->block;
  u32 count = operand32(site, 0);
  if (count < 24 || count > 256 || count % 8)
    fail(site, "%u registers is not a multiple of 8 from 24 to 256", count);
  if (in->form.variant ? count < warp->registers : count > warp->registers)
    fail(site, "setmaxnreg cannot %s from %u registers to %u",
         in->form.variant ? "increase" : "decrease", warp->registers, count);
  check_against_warpgroup(site);
  if (count > warp->registers + block->spare_registers) {
    retry(warp);
    return;
  }
  block->spare_registers += warp->registers - count;
  block->progressed = true;
  warp->registers = count;
  *adjustment(warp, warp->adjustment_count++) = (Adjustment){in, warp->clock.seen[warp->index]};
}

// Called at a deadlock, to report its cause if that is this warp's wait for registers.
void check_overdraft(Warp *warp) {
  if (warp->waiting_at->form.run != op_setmaxnreg || warp->path_count > 1)
    return;
  Site site = {warp, 0};
  warp->in = warp->waiting_at;
  fail(site, "deadlock: setmaxnreg overdraws the block's register pool. Each thread started with "
             "%u registers, this warp asks for %u more, and the pool has %u",
       warp->block->launch.registers, operand32(site, 0) - warp->registers,
       warp->block->spare_registers);
}

// Called when the block has finished.
void check_adjustments(Warp *warp) {
  Warp *group = warpgroup_of(warp);
  for (Warp *other = group; warp->adjustment_count && other < group + WARPGROUP; other++)
    if (other->adjustment_count < warp->adjustment_count) {
      warp->in = adjustment(warp, warp->adjustment_count - 1)->in;
      fail((Site){warp, 0}, "a warpgroup must execute the same setmaxnreg, but warp %u took none",
           other->index);
    }
}
