// Checked access to the memory spaces. An access lies within one aligned granule.
#pragma once

#include "registers.h"

enum { GRANULE = 16 };

// One bit for each byte of its granule that an access touches.
INLINE u16 granule_bytes(u64 address, unsigned size) {
  return ((1u << size) - 1) << address % GRANULE;
}

// access.c
u64 address_operand(Site site, unsigned operand);
u32 shared_operand(Site site, unsigned operand);
void require_aligned(Site site, u64 address, unsigned alignment);
const u8 *read_memory(Site site, Space space, u64 address, unsigned size);

// global.c
const u8 *read_global(Site site, u64 address, unsigned size);
void write_global(Site site, u64 address, const void *data, unsigned size);
u8 *update_global(Site site, u64 address, unsigned size);
void start_global_launch(Device *device);
void start_global_block(Device *device);

// shared.c
typedef enum {
  BY_THREAD,
  BY_THREADS, // several threads of a warp stored the same value
  BY_ATOMIC,
  BY_COPY, // cp.async
  BY_BULK, // cp.async.bulk
  BY_WGMMA,
} Means;

typedef struct {
  Means means;
  u32 agent, time;
} Actor;

INLINE Actor thread_actor(const Warp *warp, Means means) {
  return (Actor){means, warp->index, warp->clock.seen[warp->index]};
}

SharedMemory *create_shared(const Block *block);
void destroy_shared(SharedMemory *shared);
void clear_shared(SharedMemory *shared);
const u8 *peek_shared(Site site, Means means, u32 address, unsigned size);
const u8 *read_shared(Site site, Actor actor, u32 address, unsigned size);
void write_shared(Site site, Actor actor, u32 address, const void *data, unsigned size);

// The address that a swizzle of `span` bytes (or 0) moves a shared address to.
INLINE u32 swizzle(u32 address, u32 span) {
  return span ? address ^ (address >> 3 & (span - GRANULE)) : address;
}

// traffic.c: one request, in which each of `lanes` accesses `size` bytes.
void count_sectors(Counters *counters, const u64 addresses[LANES], Lanes lanes, unsigned size);
void count_wavefronts(Counters *counters, const u64 addresses[LANES], Lanes lanes, unsigned size);
