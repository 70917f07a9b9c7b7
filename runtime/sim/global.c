// Global memory: allocations, which bytes are initialised, and which block wrote them.
#include "memory.h"

#include <stdlib.h>

// An address is an allocation's number above an offset. A freed number rests until many others
// are free too, so that neither a stray offset nor a stale pointer lands in other data.
enum { OFFSET_BITS = 36, RESTING_NUMBERS = 4096 };
#define OFFSET_MASK ((UINT64_C(1) << OFFSET_BITS) - 1)

// The bytes of a granule that `block` wrote, that blocks before it in its launch wrote, and that
// its latest writer, `warp`, wrote at `time`. Reads leave no record.
typedef struct {
  u32 block, time;
  u16 own, earlier, latest, warp;
} Writers;

typedef struct {
  u8 *data; // NULL once freed
  u16 *initialised;
  Writers *writers; // NULL until a kernel writes, which spares the weights
  u64 size;
  u32 last_writer;
  u32 next_free;
} Allocation;

struct Device {
  Allocation *allocations; // number 0 stays empty, for null pointers
  u64 count, capacity;
  u32 free_count, oldest_free, newest_free;
  u32 block, first_block; // serial numbers of the running block and of its launch's first
};

EXPORT Device *create_device(void) { return calloc(1, sizeof(Device)); }

static void free_allocation(Allocation *allocation) {
  free(allocation->data);
  free(allocation->initialised);
  free(allocation->writers);
  *allocation = (Allocation){0};
}

EXPORT void destroy_device(Device *device) {
  for (u64 number = 1; number <= device->count; number++)
    free_allocation(&device->allocations[number]);
  free(device->allocations);
  free(device);
}

static u64 take_number(Device *device) {
  if (device->free_count > RESTING_NUMBERS) {
    u32 number = device->oldest_free;
    device->oldest_free = device->allocations[number].next_free;
    device->free_count--;
    return number;
  }
  if (device->count + 1 >= device->capacity) {
    u64 capacity = 2 * device->capacity + 16;
    bool fits = capacity < WINDOW >> OFFSET_BITS;
    Allocation *grown = fits ? realloc(device->allocations, capacity * sizeof *grown) : NULL;
    if (!grown)
      return 0;
    device->allocations = grown;
    device->capacity = capacity;
  }
  return ++device->count;
}

// Returns 0 without memory.
EXPORT u64 allocate_global(Device *device, u64 size) {
  if (size > OFFSET_MASK / 2)
    return 0;
  u64 granules = size / GRANULE + 1;
  Allocation made = {calloc(granules, GRANULE), calloc(granules, sizeof(u16)), .size = size};
  u64 number = made.data && made.initialised ? take_number(device) : 0;
  if (number) {
    memset(made.data + size, 0xFF, granules * GRANULE - size); // NaN, for widened loads to find
    device->allocations[number] = made;
  } else {
    free_allocation(&made);
  }
  return number << OFFSET_BITS;
}

INLINE Allocation *allocation_at(const Device *device, u64 address) {
  u64 number = address >> OFFSET_BITS;
  return number - 1 < device->count ? &device->allocations[number] : NULL;
}

EXPORT bool holds_range(const Device *device, u64 address, u64 size) {
  const Allocation *allocation = allocation_at(device, address);
  return allocation && allocation->data && size <= allocation->size &&
         (address & OFFSET_MASK) <= allocation->size - size;
}

EXPORT bool free_global(Device *device, u64 address) {
  if (address & OFFSET_MASK || !holds_range(device, address, 0))
    return false;
  u32 number = address >> OFFSET_BITS;
  free_allocation(&device->allocations[number]);
  if (device->free_count++)
    device->allocations[device->newest_free].next_free = number;
  else
    device->oldest_free = number;
  device->newest_free = number;
  return true;
}

// The host's side. Callers have checked their ranges with holds_range.

EXPORT u8 *host_view(const Device *device, u64 address) {
  return allocation_at(device, address)->data + (address & OFFSET_MASK);
}

EXPORT void mark_initialised(Device *device, u64 address, u64 size) {
  u16 *initialised = allocation_at(device, address)->initialised;
  for (u64 at = address & OFFSET_MASK, end = at + size, step; at < end; at += step) {
    step = GRANULE - at % GRANULE < end - at ? GRANULE - at % GRANULE : end - at;
    initialised[at / GRANULE] |= granule_bytes(at, step);
  }
}

// Copying uninitialised bytes is no fault, but they stay uninitialised.
EXPORT void copy_global(Device *device, u64 destination, u64 source, u64 size) {
  memmove(host_view(device, destination), host_view(device, source), size);
  u16 *to = allocation_at(device, destination)->initialised;
  const u16 *from = allocation_at(device, source)->initialised;
  destination &= OFFSET_MASK, source &= OFFSET_MASK;
  for (u64 i = 0, step; i < size; i += step) {
    u64 read = source + i, written = destination + i;
    step = (read | written) % GRANULE == 0 && size - i >= GRANULE ? GRANULE : 1;
    u16 moved = from[read / GRANULE] >> read % GRANULE << written % GRANULE;
    u16 bytes = granule_bytes(written, step);
    to[written / GRANULE] = (to[written / GRANULE] & ~bytes) | (moved & bytes);
  }
}

// The kernel's side.

void start_global_launch(Device *device) { device->first_block = device->block + 1; }
void start_global_block(Device *device) { device->block++; }

static _Noreturn void out_of_bounds(Site site, const char *verb, u64 address, unsigned size) {
  const Device *device = site.warp->block->device;
  u64 nearest = address + OFFSET_MASK / 2; // A negative offset borrows from the number.
  const Allocation *allocation = allocation_at(device, nearest);
  if (!allocation || !allocation->data)
    fail(site, "out-of-bounds global %s of %u bytes at 0x%llx, which is %s", verb, size,
         (unsigned long long)address, allocation ? "in freed memory" : "in no allocation");
  fail(site, "out-of-bounds global %s of %u bytes at offset %lld of an allocation of %llu bytes",
       verb, size, (long long)(address - (nearest & ~OFFSET_MASK)),
       (unsigned long long)allocation->size);
}

INLINE Allocation *checked(Site site, const char *verb, u64 address, unsigned size) {
  Allocation *allocation = allocation_at(site.warp->block->device, address);
  if (!allocation || (address & OFFSET_MASK) + size > allocation->size)
    out_of_bounds(site, verb, address, size);
  return allocation;
}

INLINE void require_initialised(Site site, const Allocation *allocation, u64 at, unsigned size) {
  if (granule_bytes(at, size) & ~allocation->initialised[at / GRANULE])
    fail(site, "uninitialised global read of %u bytes at offset %llu of an allocation of %llu",
         size, (unsigned long long)at, (unsigned long long)allocation->size);
}

// Kernels have run one after another here. On a GPU, any number of those before a dependent launch
// may still be running, so until its wait it may touch nothing that some kernel writes.
INLINE void require_waited(Site site, const char *verb) {
  if (site.warp->early >> site.lane & 1)
    fail(site, "global-memory race: this %s comes before griddepcontrol.wait, while earlier "
               "kernels may still run", verb);
}

OPERATION(wait_for_grids) { warp->early &= ~lanes; }

// cp.async.bulk.prefetch address, size
OPERATION(bulk_prefetch) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 address = address_operand(site, 0);
    u32 size = warp->low[in->operands[2]][lane];
    require_aligned(site, address, GRANULE);
    if (size % GRANULE)
      fail(site, "a prefetch's size must be a multiple of %d, not %u", GRANULE, size);
    checked(site, "prefetch", address, size);
  }
}

// A granule's writers, as the running block sees them.
INLINE Writers current_writers(const Device *device, Writers stored) {
  if (stored.block == device->block)
    return stored;
  u16 earlier = stored.block >= device->first_block ? stored.own | stored.earlier : 0;
  return (Writers){device->block, .earlier = earlier};
}

// Who wrote some of `bytes` with nothing to order that before this warp, if anyone did.
INLINE const char *rival(const Warp *warp, Writers writers, u16 bytes) {
  if (warp->block->communicates)
    return NULL;
  if (writers.earlier & bytes)
    return "another block of this launch";
  bool unordered = writers.latest & bytes && writers.time > warp->clock.seen[writers.warp];
  return unordered ? "with no barrier between, another warp of this block" : NULL;
}

// LLVM widens a run of read-only loads to an aligned power of two, and ignores the extra bytes.
// Those may lie past the end, where hardware cannot fault: they share a sector with the others.
INLINE unsigned without_widening(Site site, u64 address, unsigned size) {
  const Allocation *allocation = allocation_at(site.warp->block->device, address);
  u64 at = address & OFFSET_MASK;
  if (!allocation || !(site.warp->in->form.flags & NONCOHERENT) || at + size <= allocation->size)
    return size;
  return at + size / 2 < allocation->size ? allocation->size - at : size;
}

const u8 *read_global(Site site, u64 address, unsigned size) {
  Block *block = site.warp->block;
  size = without_widening(site, address, size);
  const Allocation *allocation = checked(site, "load", address, size);
  u64 at = address & OFFSET_MASK;
  require_initialised(site, allocation, at, size);
  if (block->launch.dependent && allocation->writers) {
    require_waited(site, "load of a kernel's result");
    if (site.warp->in->form.flags & NONCOHERENT)
      fail(site, "global-memory race: a non-coherent load of a kernel's result may be moved above "
                 "griddepcontrol.wait");
  }
  block->communicates |= (site.warp->in->form.flags & STRONG) != 0;
  if (allocation->last_writer >= block->device->first_block) {
    Writers writers = current_writers(block->device, allocation->writers[at / GRANULE]);
    u16 bytes = granule_bytes(at, size);
    const char *writer = rival(site.warp, writers, bytes);
    if (writer)
      fail(site, "global-memory race: %s writes offset %llu, which is read here", writer,
           (unsigned long long)at);
    if ((writers.earlier | writers.own) & bytes && site.warp->in->form.flags & NONCOHERENT)
      fail(site, "global-memory race: this launch writes offset %llu, which is read here through "
                 "the non-coherent cache", (unsigned long long)at);
  }
  return allocation->data + at;
}

void write_global(Site site, u64 address, const void *data, unsigned size) {
  const Block *block = site.warp->block;
  Allocation *allocation = checked(site, "store", address, size);
  require_waited(site, "store");
  u64 at = address & OFFSET_MASK;
  u16 bytes = granule_bytes(at, size);
  if (!allocation->writers)
    allocation->writers = calloc(allocation->size / GRANULE + 1, sizeof(Writers));
  if (!allocation->writers)
    fail(site, "the simulator is out of memory");
  if (!(site.warp->in->form.flags & STRONG)) {
    Writers writers = current_writers(block->device, allocation->writers[at / GRANULE]);
    const char *writer = rival(site.warp, writers, bytes);
    if (writer && memcmp(allocation->data + at, data, size))
      fail(site, "global-memory race: %s writes a different value at offset %llu", writer,
           (unsigned long long)at);
    u32 warp = site.warp->index, time = site.warp->clock.seen[warp];
    writers.latest = bytes | (writers.warp == warp && writers.time == time ? writers.latest : 0);
    writers.own |= bytes;
    writers.warp = warp;
    writers.time = time;
    allocation->writers[at / GRANULE] = writers;
    allocation->last_writer = writers.block;
  }
  allocation->initialised[at / GRANULE] |= bytes;
  memcpy(allocation->data + at, data, size);
}

u8 *update_global(Site site, u64 address, unsigned size) {
  const Allocation *allocation = checked(site, "atomic", address, size);
  require_waited(site, "atomic");
  require_initialised(site, allocation, address & OFFSET_MASK, size);
  site.warp->block->communicates = true;
  return allocation->data + (address & OFFSET_MASK);
}
