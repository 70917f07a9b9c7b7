// Barriers in shared memory, which count arrivals and the bytes of asynchronous copies.
#include "memory.h"

enum { MAX_COUNT = (1 << 20) - 1 };

static Mbarrier *mbarrier_at(Block *block, u32 address) {
  for (u32 i = 0; i < block->mbarrier_count; i++)
    if (block->mbarriers[i].address == address)
      return &block->mbarriers[i];
  return NULL;
}

Mbarrier *find_mbarrier(Site site, unsigned operand) {
  u32 address = shared_operand(site, operand);
  Mbarrier *barrier = mbarrier_at(site.warp->block, address);
  if (!barrier || !barrier->valid)
    fail(site, "there is no initialised mbarrier at shared address 0x%x", address);
  peek_shared(site, BY_THREAD, address, 8); // Its initialisation must be ordered before its use.
  return barrier;
}

u32 mbarrier_agent(const Block *block, const Mbarrier *barrier) {
  return fixed_agents(block) + (barrier - block->mbarriers);
}

static void complete_phase_if_ready(Site site, Mbarrier *barrier) {
  Block *block = site.warp->block;
  block->progressed = true;
  if (barrier->bytes < -MAX_COUNT || barrier->bytes > MAX_COUNT)
    fail(site, "the mbarrier's transaction count leaves its range of 20 bits");
  if (barrier->pending || barrier->bytes)
    return;
  barrier->arriving.seen[mbarrier_agent(block, barrier)] = barrier->time++;
  barrier->completed = barrier->arriving;
  barrier->pending = barrier->expected;
  barrier->phase++;
}

void complete_bytes(Site site, Mbarrier *barrier, u32 bytes) {
  barrier->bytes -= bytes;
  complete_phase_if_ready(site, barrier);
}

static void arrive(Site site, Mbarrier *barrier, u32 count) {
  if (count > barrier->pending)
    fail(site, "the mbarrier gets more arrivals in one phase than its count of %d",
         (int)barrier->expected);
  barrier->pending -= count;
  complete_phase_if_ready(site, barrier);
}

// mbarrier.init [address], count
OPERATION(mbarrier_init) {
  Block *block = warp->block;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u32 address = shared_operand(site, 0);
    u64 count = operand32(site, 2);
    if (count < 1 || count > MAX_COUNT)
      fail(site, "an mbarrier's count must be from 1 to %d, not %u", MAX_COUNT, (u32)count);
    require_aligned(site, address, 8);
    write_shared(site, thread_actor(warp, BY_THREAD), address, &count, 8);
    Mbarrier *barrier = mbarrier_at(block, address);
    u32 time = barrier ? barrier->time + 1 : 1;
    if (!barrier && block->mbarrier_count == MAX_MBARRIERS)
      fail(site, "the simulator allows a block %d mbarriers", MAX_MBARRIERS);
    if (!barrier)
      barrier = &block->mbarriers[block->mbarrier_count++];
    *barrier = (Mbarrier){address, true, thread_of(site), warp->clock.seen[warp->index],
                          .time = time, .expected = count, .pending = count};
  }
}

// A fence that releases to the cluster or beyond, of which fence.mbarrier_init is the lightest.
OPERATION(fence_cluster) {
  Block *block = warp->block;
  for (Mbarrier *barrier = block->mbarriers; barrier < block->mbarriers + block->mbarrier_count;
       barrier++) {
    u32 thread = barrier->initialiser;
    if (!barrier->fenced && thread / LANES == warp->index && lanes >> thread % LANES & 1)
      barrier->fenced = warp->clock.seen[warp->index];
  }
}

// A copy to .shared::cluster reaches its mbarrier through the cluster, and a block's barrier
// releases only to the block. The thread that initialised it has program order to rely on.
void require_fenced_initialisation(Site site, const Mbarrier *barrier) {
  const Clock *clock = &site.warp->clock;
  u32 agent = barrier->initialiser / LANES;
  if (!(site.warp->in->form.flags & CLUSTER) || barrier->initialiser == thread_of(site) ||
      (barrier->fenced && clock->seen[agent] >= barrier->fenced) ||
      clock->fenced[agent] >= barrier->initialised)
    return;
  fail(site, "missing fence.mbarrier_init: thread %u must execute one between initialising this "
             "mbarrier and the barrier that leads to this copy", barrier->initialiser);
}

OPERATION(mbarrier_inval) {
  FOR_LANES(lane, lanes) find_mbarrier((Site){warp, lane}, 0)->valid = false;
}

// A clock speaks for a whole warp, so it goes with the last of the lanes that arrive together. A
// phase that ends before that one, because its count is too low, then orders nothing.
static bool arrives_last(Site site, Lanes lanes, unsigned operand) {
  Lanes later = lanes & ~1u << site.lane;
  return !later ||
         shared_operand(first_site(site.warp, later), operand) != shared_operand(site, operand);
}

enum { EXPECTS_BYTES = 1, DROPS = 2 };

// mbarrier.arrive state, [address][, count or bytes]
OPERATION(mbarrier_arrive) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    Mbarrier *barrier = find_mbarrier(site, 1);
    u32 count = in->count > 3 ? operand32(site, 3) : 1;
    if (in->form.variant & EXPECTS_BYTES) {
      barrier->bytes += count;
      count = 1;
    }
    if (in->form.variant & DROPS)
      barrier->expected -= count;
    set_operand(site, 0, barrier->phase);
    if (arrives_last(site, lanes, 1))
      release(warp, &barrier->arriving);
    arrive(site, barrier, count);
  }
  publish(warp, lanes);
}

OPERATION(mbarrier_expect_tx) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    Mbarrier *barrier = find_mbarrier(site, 0);
    barrier->bytes += operand32(site, 2);
    complete_phase_if_ready(site, barrier);
  }
}

OPERATION(mbarrier_complete_tx) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    complete_bytes(site, find_mbarrier(site, 0), operand32(site, 2));
  }
}

// cp.async.mbarrier.arrive [address]; the variant is 1 for .noinc, where the arrival counts.
OPERATION(copies_arrive) {
  Queue *copies = &warp->queues[COPIES];
  u32 time = warp->published_copies = copies->now++;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    Mbarrier *barrier = find_mbarrier(site, 0);
    if (arrives_last(site, lanes, 0))
      barrier->arriving.seen[copies->agent] = time;
    arrive(site, barrier, in->form.variant);
  }
}

// mbarrier.try_wait done, [address], state or parity; the variant is 1 for .parity.
OPERATION(mbarrier_wait) {
  const Mbarrier *acquired = NULL;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    const Mbarrier *barrier = find_mbarrier(site, 1);
    u32 awaited = operand32(site, 3);
    if (in->form.variant && awaited > 1)
      fail(site, "an mbarrier's phase parity must be 0 or 1, not %u", awaited);
    // The hardware keeps only a phase's parity: a waiter that falls two phases behind hangs.
    bool done = (barrier->phase ^ awaited) & 1;
    set_operand(site, 0, done);
    if (!done) {
      yield(warp);
    } else if (barrier != acquired) {
      join(warp->block, &warp->clock, &barrier->completed);
      warp->block->progressed = true;
      acquired = barrier;
    }
  }
}
