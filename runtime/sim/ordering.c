// Vector clocks, and the queues of asynchronous work that advance them.
//
// Agents are numbered: warps, their bulk stores, warpgroups' products (these three read shared
// memory), then warps' cp.async copies, and mbarriers.
#include "registers.h"

u32 reading_agents(const Block *block) {
  return 2 * block->warp_count + (block->warp_count + 3) / 4;
}

u32 fixed_agents(const Block *block) { return reading_agents(block) + block->warp_count; }

void start_clock(Warp *warp) {
  const Block *block = warp->block;
  warp->clock = (Clock){0};
  warp->clock.seen[warp->index] = warp->stamp = 1;
  warp->published_copies = 0;
  memset(warp->published, 0, sizeof warp->published);
  const u32 agents[QUEUE_KINDS] = {
      [BULK_STORES] = block->warp_count + warp->index,
      [PRODUCTS] = 2 * block->warp_count + warp->index / 4,
      [COPIES] = reading_agents(block) + warp->index,
  };
  for (unsigned kind = 0; kind < QUEUE_KINDS; kind++) {
    Queue *queue = &warp->queues[kind];
    queue->agent = agents[kind];
    queue->now = 1;
    queue->issued = queue->done = queue->groups = 0;
  }
}

INLINE void raise_all(u32 *restrict into, const u32 *restrict from, u32 count) {
  for (u32 i = 0; i < count; i++)
    into[i] = into[i] > from[i] ? into[i] : from[i];
}

void join(const Block *block, Clock *into, const Clock *from) {
  raise_all(into->seen, from->seen, fixed_agents(block) + block->mbarrier_count);
  raise_all(into->fenced, from->fenced, fixed_agents(block));
}

// Publishes what the warp has done and seen so far. What it does next is not included.
void release(Warp *warp, Clock *into) {
  join(warp->block, into, &warp->clock);
  warp->clock.seen[warp->index]++;
  warp->block->progressed = true;
}

// Orders what some of a warp's threads have done before what the others do next. Only barriers do
// this: threads also meet at a shuffle or an mma, but those promise nothing about memory.
void publish(Warp *warp, Lanes lanes) {
  FOR_LANES(lane, lanes) warp->published[lane] = warp->stamp;
  warp->stamp++;
  raise_all(&warp->published_copies, &warp->queues[COPIES].done, 1);
}

OPERATION(bar_warp) { publish(warp, lanes | ~warp->live); }

OPERATION(fence_proxy) {
  raise_all(warp->clock.fenced, warp->clock.seen, fixed_agents(warp->block));
  warp->clock.seen[warp->index]++;
}

u32 issue(Queue *queue) { return queue->issued = queue->now; }

void commit(Queue *queue) { queue->committed[queue->groups++ % REMEMBERED_GROUPS] = queue->now++; }

// The time of the last group before the `newest` ones, or 0.
u32 time_before_groups(const Queue *queue, u32 newest) {
  if (newest >= queue->groups)
    return 0;
  if (newest >= REMEMBERED_GROUPS)
    newest = REMEMBERED_GROUPS - 1;
  return queue->committed[(queue->groups - 1 - newest) % REMEMBERED_GROUPS];
}

void wait_until(Warp *warp, Queue *queue, u32 time) {
  raise_all(&queue->done, &time, 1);
  raise_all(&warp->clock.seen[queue->agent], &time, 1);
}

// The variant of these is the queue's kind.

OPERATION(commit_group) {
  commit(&warp->queues[in->form.variant]);
  warp->block->progressed = true;
}

OPERATION(wait_group) {
  Queue *queue = &warp->queues[in->form.variant];
  wait_until(warp, queue, time_before_groups(queue, operand32(first_site(warp, lanes), 0)));
}

OPERATION(wait_all) {
  Queue *queue = &warp->queues[in->form.variant];
  commit(queue);
  wait_until(warp, queue, time_before_groups(queue, 0));
}
