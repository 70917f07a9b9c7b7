// What a warp's request costs: 32-byte sectors of global memory, and passes over the shared banks.
#include "memory.h"

enum { SECTOR = 32, BANKS = 32, BANK_BYTES = 4 };

void count_sectors(Counters *counters, const u64 addresses[LANES], Lanes lanes, unsigned size) {
  u64 sectors[LANES], highest = 0;
  u32 used[LANES], count = 0;
  FOR_LANES(lane, lanes) {
    u64 sector = addresses[lane] / SECTOR;
    u32 after = sector > highest ? 0 : count; // Ascending addresses need no search.
    while (after && sectors[after - 1] != sector)
      after--;
    if (!after) {
      sectors[count] = sector;
      used[count] = 0;
      after = ++count;
      highest = sector > highest ? sector : highest;
    }
    used[after - 1] |= ((UINT64_C(1) << size) - 1) << addresses[lane] % SECTOR;
  }
  counters->sectors += count;
  for (u32 i = 0; i < count; i++)
    counters->sector_bytes_used += __builtin_popcount(used[i]);
}

// The most distinct units (of 2^shift bytes) that `lanes` want from one group of banks.
static u32 conflict_degree(const u64 addresses[LANES], Lanes lanes, unsigned shift) {
  u32 groups = BANKS * BANK_BYTES >> shift, degree = 1;
  u32 units[BANKS][LANES];
  u8 counts[BANKS] = {0};
  FOR_LANES(lane, lanes) {
    u32 unit = addresses[lane] >> shift, group = unit & (groups - 1), i = 0;
    while (i < counts[group] && units[group][i] != unit)
      i++;
    if (i == counts[group]) {
      units[group][counts[group]++] = unit;
      degree = i + 1 > degree ? i + 1 : degree;
    }
  }
  return degree;
}

// Accesses of 8 bytes are served by half-warps, and those of 16 by quarters.
void count_wavefronts(Counters *counters, const u64 addresses[LANES], Lanes lanes, unsigned size) {
  unsigned unit = size < BANK_BYTES ? BANK_BYTES : size, together = BANKS * BANK_BYTES / unit;
  for (unsigned first = 0; first < LANES; first += together) {
    Lanes served = lanes & ALL_LANES >> (LANES - together) << first;
    if (served) {
      counters->wavefronts += conflict_degree(addresses, served, __builtin_ctz(unit));
      counters->ideal_wavefronts++;
    }
  }
}
