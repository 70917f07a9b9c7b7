// A warp's share of a tensor-core product: 16 rows of D = A * B + C.
#pragma once

#include "formats.h"

enum { TILE_ROWS = 16, MAX_DEPTH = 32, MAX_COLUMNS = 256 };

typedef struct {
  unsigned columns, depth;
  f32 a[TILE_ROWS * MAX_DEPTH];   // [row][MAX_DEPTH]
  f32 b[MAX_DEPTH * MAX_COLUMNS]; // [depth][columns]
  f32 d[TILE_ROWS * MAX_COLUMNS]; // [row][columns]
  s32 whole[TILE_ROWS * MAX_COLUMNS]; // C, if it is of integers: D then holds only A * B, exactly
} Product;

// mma.sync and wgmma spread these over a warp's registers in the same way.
void read_a_fragments(Product *product, const Warp *warp, const u32 *slots, Type type);
void read_accumulators(Product *product, const Warp *warp, const u32 *slots, Type type);
void write_accumulators(const Product *product, Warp *warp, const u32 *slots, Type type);

void multiply(Product *product, Counters *counters);
