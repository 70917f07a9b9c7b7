// Asynchronous copies between global and shared memory: cp.async, bulk copies and tensor copies.
#include "formats.h"
#include "memory.h"

enum { BYPASSES_L1 = 1, PREDICATED_SOURCE = 2 };

// cp.async [shared], [global], size[, bytes to read, or a predicate to read none]
OPERATION(cp_async) {
  Queue *queue = &warp->queues[COPIES];
  Actor actor = {BY_COPY, queue->agent, issue(queue)};
  Counters *counters = counters_of(warp);
  u32 size = operand32(first_site(warp, lanes), 4);
  if (size != 16 && (in->form.variant & BYPASSES_L1 || (size != 4 && size != 8)))
    fail(first_site(warp, lanes), "this cp.async cannot copy %u bytes", size);
  u64 destinations[LANES], sources[LANES];
  Lanes reading = 0;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u32 present = in->count > 5 ? operand32(site, 5) : size;
    if (in->form.variant & PREDICATED_SOURCE)
      present = present & 1 ? 0 : size;
    if (present > size)
      fail(site, "cp.async reads %u bytes for a copy of %u", present, size);
    u8 data[GRANULE] = {0};
    if (present) {
      sources[lane] = address_operand(site, 2);
      require_aligned(site, sources[lane], size);
      memcpy(data, read_global(site, sources[lane], present), present);
      counters->global_load_bytes += present;
      reading |= 1u << lane;
    }
    destinations[lane] = shared_operand(site, 0);
    require_aligned(site, destinations[lane], size);
    write_shared(site, actor, destinations[lane], data, size);
  }
  count_sectors(counters, sources, reading, size);
  count_wavefronts(counters, destinations, lanes, size);
}

// One thread's bulk copy, which moves a granule at a time.
typedef struct {
  Site site;
  Actor actor;
  Mbarrier *barrier; // NULL for a copy to global memory
  bool rounds_to_tf32;
  u64 last_sector;
} Transfer;

static Transfer start_load(Site site, unsigned barrier_operand) {
  Mbarrier *barrier = find_mbarrier(site, barrier_operand);
  require_fenced_initialisation(site, barrier);
  Actor actor = {BY_BULK, mbarrier_agent(site.warp->block, barrier), barrier->time};
  return (Transfer){site, actor, .barrier = barrier};
}

static Transfer start_store(Site site) {
  Queue *queue = &site.warp->queues[BULK_STORES];
  return (Transfer){site, {BY_BULK, queue->agent, issue(queue)}, .barrier = NULL};
}

// Only the first `present` bytes exist in global memory; a load fills the rest with zeros.
static void move_granule(Transfer *transfer, u32 shared, u64 global, unsigned present) {
  Site site = transfer->site;
  Counters *counters = counters_of(site.warp);
  if (transfer->barrier) {
    u32 data[GRANULE / 4] = {0};
    if (present)
      memcpy(data, read_global(site, global, present), present);
    for (unsigned i = 0; transfer->rounds_to_tf32 && i < GRANULE / 4; i++)
      data[i] = encode(TF32, exactly(decode(F32, data[i])), NEAREST);
    write_shared(site, transfer->actor, shared, data, GRANULE);
    counters->global_load_bytes += present;
  } else if (present) {
    write_global(site, global, read_shared(site, transfer->actor, shared, present), present);
    counters->global_store_bytes += present;
  }
  if (present) {
    counters->sector_bytes_used += present;
    counters->sectors += global / 32 != transfer->last_sector;
    transfer->last_sector = global / 32;
  }
}

static void move_range(Transfer transfer, u32 shared, u64 global, u32 size) {
  require_aligned(transfer.site, shared, GRANULE);
  require_aligned(transfer.site, global, GRANULE);
  if (size % GRANULE)
    fail(transfer.site, "a bulk copy's size must be a multiple of 16, not %u", size);
  for (u32 at = 0; at < size; at += GRANULE)
    move_granule(&transfer, shared + at, global + at, GRANULE);
  if (transfer.barrier)
    complete_bytes(transfer.site, transfer.barrier, size);
}

// cp.async.bulk [shared], [global], size, [mbarrier]
OPERATION(bulk_load) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    move_range(start_load(site, 5), shared_operand(site, 0), address_operand(site, 2),
               operand32(site, 4));
  }
}

// cp.async.bulk [global], [shared], size
OPERATION(bulk_store) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    move_range(start_store(site), shared_operand(site, 2), address_operand(site, 0),
               operand32(site, 4));
  }
}

// The simulator's encoding of a CUtensorMap, which tensor_map.py makes and validates.
enum { MAX_RANK = 5, TENSOR_MAP_MAGIC = 0x50414d54 };

typedef struct {
  u32 magic, rank, element_bytes, swizzle;
  u64 address, dims[MAX_RANK], strides[MAX_RANK];
  u32 box[MAX_RANK], is_tf32;
} TensorMap;

static TensorMap read_tensor_map(Site site, unsigned operand) {
  u64 address = address_operand(site, operand);
  require_aligned(site, address, 64);
  TensorMap map;
  for (unsigned at = 0; at < sizeof map; at += GRANULE)
    memcpy((u8 *)&map + at, read_memory(site, GENERIC, address + at, GRANULE), GRANULE);
  if (map.magic != TENSOR_MAP_MAGIC)
    fail(site, "there is no tensor map at 0x%llx", (unsigned long long)address);
  u32 rank = site.warp->in->form.variant;
  if (map.rank != rank)
    fail(site, "a copy of rank %u uses a tensor map of rank %u", rank, map.rank);
  if (map.swizzle && map.box[0] * map.element_bytes != map.swizzle)
    fail(site, "the simulator does not model boxes narrower than their swizzle");
  return map;
}

// Finds where the box's `row` starts in global memory, unless it lies outside the tensor.
static bool locate_row(const TensorMap *map, const s64 corner[], u32 row, u64 *address) {
  *address = map->address;
  for (unsigned axis = 1; axis < map->rank; row /= map->box[axis++]) {
    u64 index = corner[axis] + row % map->box[axis];
    if (index >= map->dims[axis])
      return false;
    *address += index * map->strides[axis];
  }
  return true;
}

static void move_box(Transfer transfer, u32 shared, unsigned map_operand) {
  Site site = transfer.site;
  TensorMap map = read_tensor_map(site, map_operand);
  require_aligned(site, shared, 128);
  if (map.is_tf32 && !transfer.barrier)
    fail(site, "the simulator does not model stores through a tfloat32 tensor map");
  transfer.rounds_to_tf32 = map.is_tf32;
  s64 corner[MAX_RANK] = {0};
  u32 rows = 1;
  for (unsigned axis = 0; axis < map.rank; axis++) {
    corner[axis] = (s32)operand32(site, map_operand + 2 + axis);
    rows *= axis ? map.box[axis] : 1;
    if (corner[axis] < 0 && !transfer.barrier)
      fail(site, "a tensor store cannot start at a negative coordinate");
  }
  s64 start = corner[0] * map.element_bytes, end = map.dims[0] * map.element_bytes;
  if (start % GRANULE)
    fail(site, "misaligned tensor copy: its innermost coordinate is %lld bytes, which must be a "
               "multiple of 16", (long long)start);

  u32 width = map.box[0] * map.element_bytes;
  for (u32 row = 0; row < rows; row++) {
    u64 global;
    bool inside = locate_row(&map, corner, row, &global);
    for (s64 at = start; at < start + width; at += GRANULE, shared += GRANULE) {
      s64 left = inside && at >= 0 && at < end ? end - at : 0;
      move_granule(&transfer, swizzle(shared, map.swizzle), global + at,
                   left < GRANULE ? left : GRANULE);
    }
  }
  if (transfer.barrier)
    complete_bytes(site, transfer.barrier, rows * width);
}

// cp.async.bulk.tensor [shared], [map, {coordinates}], [mbarrier]; the variant is the rank.
OPERATION(tensor_load) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    move_box(start_load(site, 4 + in->form.variant), shared_operand(site, 0), 2);
  }
}

// cp.async.bulk.tensor [map, {coordinates}], [shared]
OPERATION(tensor_store) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    move_box(start_store(site), shared_operand(site, 2 + in->form.variant), 0);
  }
}
