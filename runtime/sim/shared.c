// Shared memory, and the check that each access is ordered after those it conflicts with.
//
// Asynchronous work moves its bytes when it is issued, but is recorded as its queue's or its
// mbarrier's. No thread is ordered after that until it has waited, so none can see the difference
// without a fault.
#include "memory.h"

#include <stdlib.h>

typedef struct {
  u32 time, line, stamp;
  u16 thread;
  u8 agent, means;
} Write;

// An agent's latest reads of a granule.
typedef struct {
  u32 time, line;
  u16 bytes, thread;
} Read;

#define NEVER UINT32_MAX

typedef struct {
  u32 settles; // the block's epoch from which all its writes are ordered before every warp
  u16 initialised;
  u16 step; // a Write is kept for every `step` bytes, the size of the smallest recent store
  u32 reader, stamp; // the last warp to load from it, and that warp's stamp then
} Granule;

struct SharedMemory {
  u32 size, granule_count;
  u32 readers; // agents from this one on have never read
  u8 *data;
  Granule *granules;
  Write *writes; // [GRANULE][granule_count]
  Read *reads;   // [reading agents][granule_count]
  Lanes *lanes;  // for each byte, which of its granule's `reader` loaded it at that `stamp`
};

void destroy_shared(SharedMemory *shared) {
  if (!shared)
    return;
  free(shared->data);
  free(shared->granules);
  free(shared->writes);
  free(shared->reads);
  free(shared->lanes);
  free(shared);
}

SharedMemory *create_shared(const Block *block) {
  SharedMemory *shared = malloc(sizeof *shared);
  if (!shared)
    return NULL;
  u32 size = block->launch.shared_bytes, count = size / GRANULE + 1;
  *shared = (SharedMemory){size, count, block->warp_count, calloc(count, GRANULE),
                           calloc(count, sizeof(Granule)), calloc(count, GRANULE * sizeof(Write)),
                           calloc(count, reading_agents(block) * sizeof(Read)),
                           calloc(count, GRANULE * sizeof(Lanes))};
  if (shared->data && shared->granules && shared->writes && shared->reads && shared->lanes)
    return shared;
  destroy_shared(shared);
  return NULL;
}

// A granule's other records are reset by its first write.
void clear_shared(SharedMemory *shared) {
  memset(shared->granules, 0, shared->granule_count * sizeof(Granule));
}

INLINE Write *write_at(const SharedMemory *shared, u32 at) {
  return &shared->writes[at % GRANULE * shared->granule_count + at / GRANULE];
}

INLINE Read *read_at(const SharedMemory *shared, u32 agent, u32 at) {
  return &shared->reads[agent * shared->granule_count + at / GRANULE];
}

INLINE u32 checked_offset(Site site, const char *verb, u32 address, unsigned size) {
  u32 at = address - SHARED_BASE, total = site.warp->block->shared->size;
  if ((u64)at + size > total)
    fail(site, "out-of-bounds shared %s of %u bytes at offset %d; the block has %u bytes", verb,
         size, (s32)at, total);
  return at;
}

static const char *barrier_with(Site site, u32 thread) {
  return thread / LANES == site.warp->index ? "bar.warp.sync or other barrier" : "barrier";
}

static _Noreturn void report_write(Site site, const char *verb, u32 at, const Write *write) {
  if (write->means >= BY_COPY && site.warp->clock.seen[write->agent] < write->time)
    fail(site, "shared offset %u is %s before its asynchronous copy (line %u, thread %u) was "
               "waited for", at, verb, write->line, write->thread);
  fail(site, "shared-memory race: offset %u is %s here and written at line %u by thread %u, with "
             "no %s between", at, verb, write->line, write->thread,
       barrier_with(site, write->thread));
}

static _Noreturn void report_read(Site site, u32 at, u32 agent, const Read *read) {
  u32 warps = site.warp->block->warp_count;
  if (agent >= warps)
    fail(site, "shared offset %u is overwritten before the %s that reads it (line %u, thread %u) "
               "was waited for", at, agent < 2 * warps ? "bulk copy" : "wgmma", read->line,
         read->thread);
  fail(site, "shared-memory race: offset %u is written here and read at line %u by thread %u, "
             "with no %s between", at, read->line, read->thread, barrier_with(site, read->thread));
}

INLINE bool is_published(const Warp *warp, const Write *write) {
  return warp->published[write->thread % LANES] >= write->stamp;
}

INLINE bool is_ordered(Site site, Means means, const Write *write) {
  const Warp *warp = site.warp;
  if (means == BY_ATOMIC && write->means == BY_ATOMIC)
    return true;
  if (write->agent == warp->index)
    return is_published(warp, write) || write->thread == thread_of(site) ||
           write->means == BY_THREADS;
  // A thread waits only for its own copies.
  if (write->agent == warp->queues[COPIES].agent && write->time > warp->published_copies &&
      write->thread != thread_of(site))
    return false;
  return warp->clock.seen[write->agent] >= write->time;
}

INLINE void check_write_before_read(Site site, Means means, u32 at, const Write *write) {
  if (!is_ordered(site, means, write))
    report_write(site, "read", at, write);
  bool crosses_proxies = means >= BY_BULK && write->means < BY_BULK;
  if (crosses_proxies && site.warp->clock.fenced[write->agent] < write->time)
    fail(site, "missing proxy fence: shared offset %u was written at line %u by thread %u, and "
               "needs fence.proxy.async before an asynchronous read", at, write->line,
         write->thread);
}

static void check_writes_before_read(Site site, Means means, u32 at, unsigned size) {
  const SharedMemory *shared = site.warp->block->shared;
  const Granule *granule = &shared->granules[at / GRANULE];
  u32 end = granule->initialised ? at + size : 0;
  for (u32 byte = at & -granule->step; byte < end; byte += granule->step)
    if (granule->initialised >> byte % GRANULE & 1)
      check_write_before_read(site, means, at, write_at(shared, byte));
  if (granule_bytes(at, size) & ~granule->initialised)
    fail(site, "uninitialised shared read of %u bytes at offset %u (if another thread is to write "
               "them, this is a shared-memory race)", size, at);
}

INLINE u32 check_read(Site site, Means means, u32 address, unsigned size) {
  const Block *block = site.warp->block;
  u32 at = checked_offset(site, "load", address, size);
  const Granule *granule = &block->shared->granules[at / GRANULE];
  if (granule->step == GRANULE) // one write of it all, as a tile's copies are
    check_write_before_read(site, means, at, write_at(block->shared, at & -GRANULE));
  else if (granule->settles > block->epoch || means >= BY_BULK ||
           granule_bytes(at, size) & ~granule->initialised)
    check_writes_before_read(site, means, at, size);
  return at;
}

// A read that later writes are not checked against.
const u8 *peek_shared(Site site, Means means, u32 address, unsigned size) {
  return site.warp->block->shared->data + check_read(site, means, address, size);
}

INLINE void record_reader(Site site, SharedMemory *shared, u32 at, unsigned size) {
  const Warp *warp = site.warp;
  Granule *granule = &shared->granules[at / GRANULE];
  if (granule->stamp != warp->stamp || granule->reader != warp->index) {
    granule->reader = warp->index;
    granule->stamp = warp->stamp;
    memset(shared->lanes + (at & -GRANULE), 0, GRANULE * sizeof(Lanes));
  }
  Lanes *lanes = shared->lanes + at, lane = 1u << site.lane;
  if (size == GRANULE) // the common case, with a constant count
    for (unsigned i = 0; i < GRANULE; i++)
      lanes[i] |= lane;
  else
    for (unsigned i = 0; i < size; i++)
      lanes[i] |= lane;
}

const u8 *read_shared(Site site, Actor actor, u32 address, unsigned size) {
  SharedMemory *shared = site.warp->block->shared;
  u32 at = check_read(site, actor.means, address, size);
  if (actor.agent >= shared->readers)
    shared->readers = actor.agent + 1;
  Read *read = read_at(shared, actor.agent, at);
  // The warps of a warpgroup share an agent, and one of them may be behind.
  if (read->time <= actor.time) {
    u16 bytes = granule_bytes(at, size) | (read->time == actor.time ? read->bytes : 0);
    *read = (Read){actor.time, site.warp->in->line, bytes, thread_of(site)};
  }
  if (actor.means == BY_THREAD)
    record_reader(site, shared, at, size);
  return shared->data + at;
}

// Returns how to record the write. Unordered stores of one value by like means are no race.
static Means check_writes_before_write(Site site, Means means, u32 at, const void *data,
                                       unsigned size) {
  const SharedMemory *shared = site.warp->block->shared;
  const Granule *granule = &shared->granules[at / GRANULE];
  Means recorded = means;
  for (u32 byte = at & -granule->step; byte < at + size; byte += granule->step) {
    if (!(granule->initialised >> byte % GRANULE & 1))
      continue;
    const Write *write = write_at(shared, byte);
    bool ordered = is_ordered(site, means, write);
    bool by_neighbours = write->means == BY_THREADS && write->agent == site.warp->index &&
                         !is_published(site.warp, write);
    if (ordered && !by_neighbours)
      continue;
    bool alike = (write->means == BY_THREADS ? BY_THREAD : write->means) == means;
    if (alike && means != BY_BULK && !memcmp(shared->data + at, data, size))
      recorded = means == BY_THREAD && write->agent == site.warp->index ? BY_THREADS : means;
    else if (!ordered)
      report_write(site, "written", at, write);
  }
  return recorded;
}

static void check_reads_before_write(Site site, u32 at, unsigned size) {
  const SharedMemory *shared = site.warp->block->shared;
  for (u32 agent = 0; agent < shared->readers; agent++) {
    const Read *read = read_at(shared, agent, at);
    if (read->time > site.warp->clock.seen[agent] && read->bytes & granule_bytes(at, size))
      report_read(site, at, agent, read);
  }
  const Warp *warp = site.warp;
  const Granule *granule = &shared->granules[at / GRANULE];
  if (!granule->stamp || granule->reader != warp->index)
    return;
  Lanes others = 0;
  for (unsigned i = 0; i < size; i++)
    others |= shared->lanes[at + i] & ~(1u << site.lane);
  FOR_LANES(lane, others)
    if (warp->published[lane] < granule->stamp)
      report_read(site, at, warp->index, &(Read){.line = read_at(shared, warp->index, at)->line,
                                                 .thread = warp->index * LANES + lane});
}

static void record_write(SharedMemory *shared, u32 at, unsigned size, Write write) {
  Granule *granule = &shared->granules[at / GRANULE];
  if (!granule->initialised || size == GRANULE)
    granule->step = size;
  if (size < granule->step) {
    for (u32 byte = at & -GRANULE, end = byte + GRANULE; byte < end; byte += size)
      *write_at(shared, byte) = *write_at(shared, byte & -granule->step);
    granule->step = size;
  }
  for (u32 byte = at; byte < at + size; byte += granule->step)
    *write_at(shared, byte) = write;
  granule->initialised |= granule_bytes(at, size);
}

// `size` is a power of two, and divides `address`.
void write_shared(Site site, Actor actor, u32 address, const void *data, unsigned size) {
  const Block *block = site.warp->block;
  SharedMemory *shared = block->shared;
  u32 at = checked_offset(site, "store", address, size);
  Granule *granule = &shared->granules[at / GRANULE];
  Means means = actor.means;
  if (granule->settles > block->epoch)
    means = check_writes_before_write(site, means, at, data, size);
  if (granule->initialised)
    check_reads_before_write(site, at, size);
  else
    for (u32 agent = 0; agent < shared->readers; agent++)
      read_at(shared, agent, at)->time = 0;

  record_write(shared, at, size, (Write){actor.time, site.warp->in->line, site.warp->stamp,
                                         thread_of(site), actor.agent, means});
  if (granule->settles != NEVER)
    granule->settles = means >= BY_COPY ? NEVER : block->epoch + 1;
  memcpy(shared->data + at, data, size);
}
