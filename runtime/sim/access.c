// Loads, stores and atomics in any space, and conversion of addresses between spaces.
#include "formats.h"
#include "memory.h"

enum { WIDEST_ACCESS = 32 };

u64 address_operand(Site site, unsigned operand) {
  return operand64(site, operand) + operand64(site, operand + 1);
}

void require_aligned(Site site, u64 address, unsigned alignment) {
  if (address & (alignment - 1))
    fail(site, "misaligned address 0x%llx: it must be a multiple of %u",
         (unsigned long long)address, alignment);
}

INLINE Space space_of_generic(u64 address) {
  u64 inner = address - WINDOW;
  return inner >> 32 ? GLOBAL : inner >= PARAM_BASE ? PARAM : inner >= LOCAL_BASE ? LOCAL : SHARED;
}

// The space that an access really goes to. Only global addresses have more than 32 bits.
INLINE Space resolve(Space space, u64 *address) {
  if (space == GENERIC)
    space = space_of_generic(*address);
  if (space != GLOBAL)
    *address = (u32)*address;
  // The parameters of device functions live in local memory.
  return space == PARAM && *address < PARAM_BASE ? LOCAL : space;
}

u32 shared_operand(Site site, unsigned operand) {
  u64 address = address_operand(site, operand);
  if (resolve(site.warp->in->form.space, &address) != SHARED)
    fail(site, "generic address 0x%llx is not in shared memory", (unsigned long long)address);
  return address;
}

static u8 *local_bytes(Site site, u64 address, unsigned size) {
  u32 at = address - LOCAL_BASE, total = site.warp->block->kernel->listing.local_bytes;
  if ((u64)at + size > total)
    fail(site, "out-of-bounds local access of %u bytes at offset %d; the thread has %u bytes", size,
         (s32)at, total);
  return site.warp->local + (size_t)site.lane * total + at;
}

static const u8 *parameter_bytes(Site site, u64 address, unsigned size) {
  const Launch *launch = &site.warp->block->launch;
  u32 at = address - PARAM_BASE;
  if ((u64)at + size > launch->parameter_bytes)
    fail(site, "out-of-bounds load of %u bytes at offset %u of %u bytes of parameters", size, at,
         launch->parameter_bytes);
  return launch->parameters + at;
}

INLINE Actor actor_of(Site site) {
  return thread_actor(site.warp, site.warp->in->form.flags & STRONG ? BY_ATOMIC : BY_THREAD);
}

INLINE const u8 *read_resolved(Site site, Space space, u64 address, unsigned size) {
  switch (space) {
  case GLOBAL:
    if (size > GRANULE)
      read_global(site, address + GRANULE, GRANULE);
    return read_global(site, address, size > GRANULE ? GRANULE : size);
  case SHARED:
    if (site.warp->in->form.flags & STRONG)
      return peek_shared(site, BY_ATOMIC, address, size);
    return read_shared(site, actor_of(site), address, size);
  case LOCAL:
    return local_bytes(site, address, size);
  default:
    return parameter_bytes(site, address, size);
  }
}

const u8 *read_memory(Site site, Space space, u64 address, unsigned size) {
  space = resolve(space, &address);
  return read_resolved(site, space, address, size);
}

INLINE void write_resolved(Site site, Space space, u64 address, const u8 *data, unsigned size) {
  switch (space) {
  case GLOBAL:
    if (size > GRANULE)
      write_global(site, address + GRANULE, data + GRANULE, GRANULE);
    write_global(site, address, data, size > GRANULE ? GRANULE : size);
    break;
  case SHARED:
    write_shared(site, actor_of(site), address, data, size);
    break;
  case LOCAL:
    memcpy(local_bytes(site, address, size), data, size);
    break;
  default:
    fail(site, "a kernel's parameters cannot be written");
  }
}

// A warp's addresses, and the lanes that go to each space.
typedef struct {
  unsigned size;
  u64 addresses[LANES];
  u8 spaces[LANES];
  Lanes global, shared;
} Request;

INLINE void make_request(Request *request, Warp *warp, const Instruction *in, Lanes lanes,
                         unsigned operand, unsigned size) {
  Lanes global = 0, shared = 0;
  u64 stray_bits = 0;
  for (unsigned lane = 0; lane < LANES; lane++) {
    Site site = {warp, lane};
    request->addresses[lane] = operand64(site, operand) + operand64(site, operand + 1);
    stray_bits |= request->addresses[lane] & (size - 1);
  }
  FOR_LANES(lane, lanes) {
    if (stray_bits)
      require_aligned((Site){warp, lane}, request->addresses[lane], size);
    Space space = request->spaces[lane] = resolve(in->form.space, &request->addresses[lane]);
    global |= (Lanes)(space == GLOBAL) << lane;
    shared |= (Lanes)(space == SHARED) << lane;
  }
  request->size = size;
  request->global = global;
  request->shared = shared;
}

static void count_request(Counters *counters, const Request *request, bool stores) {
  if (request->shared)
    count_wavefronts(counters, request->addresses, request->shared, request->size);
  if (request->global) {
    u64 *bytes = stores ? &counters->global_store_bytes : &counters->global_load_bytes;
    *bytes += __builtin_popcount(request->global) * request->size;
    count_sectors(counters, request->addresses, request->global, request->size);
  }
}

// Hosts are little-endian, as the device is. Constant sizes let these copies be inlined.
INLINE u64 load_element(const u8 *bytes, unsigned size) {
  u64 value = 0;
  size == 4   ? memcpy(&value, bytes, 4)
  : size == 8 ? memcpy(&value, bytes, 8)
  : size == 2 ? memcpy(&value, bytes, 2)
              : memcpy(&value, bytes, 1);
  return value;
}

// ld {elements}, [address]
VECTORISED OPERATION(ld) {
  Type type = in->form.type;
  unsigned elements = in->count - 2, size = bits_of(type) / 8;
  Request request;
  make_request(&request, warp, in, lanes, elements, elements * size);
  const u8 *sources[LANES];
  FOR_LANES(lane, lanes)
    sources[lane] = read_resolved((Site){warp, lane}, request.spaces[lane],
                                  request.addresses[lane], request.size);
  for (unsigned i = 0; i < elements; i++) {
    u32 slot = in->operands[i], *row = warp->low[slot];
    if (size == 4 && lanes == ALL_LANES && !warp->block->kernel->listing.wide[slot])
      for (unsigned lane = 0; lane < LANES; lane++)
        row[lane] = load_element(sources[lane] + i * 4, 4);
    else
      FOR_LANES(lane, lanes) {
        u64 element = load_element(sources[lane] + i * size, size);
        set_operand((Site){warp, lane}, i, extend(type, element));
      }
  }
  count_request(counters_of(warp), &request, false);
  if (in->form.flags & STRONG) { // It may be polling for another warp's store.
    warp->block->progressed = true;
    yield(warp);
  }
}

// st [address], {elements}
VECTORISED OPERATION(st) {
  unsigned elements = in->count - 2, size = bits_of(in->form.type) / 8;
  Request request;
  make_request(&request, warp, in, lanes, 0, elements * size);
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u8 data[WIDEST_ACCESS + sizeof(u64)];
    for (unsigned i = 0; i < elements; i++) {
      u64 value = size == 8 ? operand64(site, 2 + i) : operand32(site, 2 + i);
      memcpy(data + i * size, &value, sizeof value); // The next element overwrites the excess.
    }
    write_resolved(site, request.spaces[lane], request.addresses[lane], data, request.size);
  }
  count_request(counters_of(warp), &request, true);
}

typedef enum { ADD, MIN, MAX, AND, OR, XOR, INCREMENT, DECREMENT, EXCHANGE, COMPARE_SWAP } Atomic;

static u64 add_floats(Type whole, Space space, u64 a, u64 b) {
  Type type = element_of(whole);
  u32 flags = type == F32 && space == GLOBAL ? FLUSH : 0;
  u64 result = 0;
  for (unsigned shift = 0; shift < bits_of(whole); shift += bits_of(type)) {
    f64 sum = decode_operand(type, a >> shift, flags) + decode_operand(type, b >> shift, flags);
    result |= encode_result(type, exactly(sum), NEAREST, flags) << shift;
  }
  return result;
}

static u64 updated(Site site, Space space, u64 old) {
  Type type = site.warp->in->form.type;
  u64 b = extend(type, operand64(site, 3));
  bool less = is_signed(type) ? (s64)old < (s64)b : old < b;
  switch ((Atomic)site.warp->in->form.variant) {
  case ADD:
    return is_float(type) ? add_floats(type, space, old, b) : old + b;
  case MIN:
    return less ? old : b;
  case MAX:
    return less ? b : old;
  case AND:
    return old & b;
  case OR:
    return old | b;
  case XOR:
    return old ^ b;
  case INCREMENT:
    return less ? old + 1 : 0;
  case DECREMENT:
    return old == 0 || old > b ? b : old - 1;
  case COMPARE_SWAP:
    return old == b ? operand64(site, 4) : old;
  default:
    return b;
  }
}

// atom old, [address], b[, c]
OPERATION(atom) {
  unsigned size = bits_of(in->form.type) / 8;
  Request request;
  make_request(&request, warp, in, lanes, 1, size);
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    Space space = request.spaces[lane];
    u64 address = request.addresses[lane];
    if (space != GLOBAL && space != SHARED)
      fail(site, "an atomic operation needs global or shared memory");
    u8 *global = space == GLOBAL ? update_global(site, address, size) : NULL;
    const u8 *bytes = global ? global : peek_shared(site, BY_ATOMIC, address, size);
    u64 old = extend(in->form.type, load_element(bytes, size)), new = updated(site, space, old);
    if (global)
      memcpy(global, &new, size);
    else
      write_shared(site, thread_actor(warp, BY_ATOMIC), address, &new, size);
    set_operand(site, 0, old);
  }
  count_request(counters_of(warp), &request, true);
  if (in->form.variant >= EXCHANGE) { // It may be spinning on a lock.
    warp->block->progressed = true;
    yield(warp);
  }
}

LANEWISE(to_generic, 64, u32, u32, u32, a + WINDOW)
LANEWISE(from_generic, 64, u64, u32, u32, a - WINDOW)
LANEWISE(isspacep, 32, u64, u32, u32, space_of_generic(a) == in->form.space)
