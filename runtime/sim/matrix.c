// Warp-level matrix instructions: ldmatrix, stmatrix, movmatrix and mma.sync.
//
// A register across a warp holds an 8 x 16-byte matrix: lane l has word l % 4 of row l / 4.
#include "matrix.h"
#include "memory.h"

static void transpose_halves(Row matrix) {
  u16 halves[8][8], transposed[8][8];
  memcpy(halves, matrix, sizeof halves);
  for (unsigned row = 0; row < 8; row++)
    for (unsigned column = 0; column < 8; column++)
      transposed[column][row] = halves[row][column];
  memcpy(matrix, transposed, sizeof transposed);
}

// Lane 8 * i + r has the address of row r of matrix i.
static void find_rows(Warp *warp, const Instruction *in, unsigned operand, u64 addresses[LANES]) {
  Lanes rows = ALL_LANES >> (LANES - 8 * (in->count - 2));
  FOR_LANES(lane, rows) {
    Site site = {warp, lane};
    addresses[lane] = shared_operand(site, operand);
    require_aligned(site, addresses[lane], GRANULE);
  }
  count_wavefronts(counters_of(warp), addresses, rows, GRANULE);
}

// ldmatrix {matrices}, [row]
OPERATION(ldmatrix) {
  require_full_warp(warp, lanes);
  u64 addresses[LANES];
  find_rows(warp, in, in->count - 2, addresses);
  Actor actor = thread_actor(warp, BY_THREAD);
  for (unsigned i = 0; i < in->count - 2; i++) {
    u32 *matrix = warp->low[in->operands[i]];
    for (unsigned row = 0, lane = 8 * i; row < 8; row++, lane++)
      memcpy(matrix + 4 * row, read_shared((Site){warp, lane}, actor, addresses[lane], GRANULE),
             GRANULE);
    if (in->form.flags & TRANSPOSE)
      transpose_halves(matrix);
  }
}

// stmatrix [row], {matrices}
OPERATION(stmatrix) {
  require_full_warp(warp, lanes);
  u64 addresses[LANES];
  find_rows(warp, in, 0, addresses);
  Actor actor = thread_actor(warp, BY_THREAD);
  for (unsigned i = 0; i < in->count - 2; i++) {
    Row matrix;
    memcpy(matrix, warp->low[in->operands[2 + i]], sizeof matrix);
    if (in->form.flags & TRANSPOSE)
      transpose_halves(matrix);
    for (unsigned row = 0, lane = 8 * i; row < 8; row++, lane++)
      write_shared((Site){warp, lane}, actor, addresses[lane], matrix + 4 * row, GRANULE);
  }
}

OPERATION(movmatrix) {
  require_full_warp(warp, lanes);
  memmove(warp->low[in->operands[0]], warp->low[in->operands[1]], sizeof(Row));
  transpose_halves(warp->low[in->operands[0]]);
}

// Unpacks one register's matrix, of 8 rows of 16 bytes, into `tile`.
VECTORISED static void unpack_matrix(const Row matrix, Type type, f32 *tile, unsigned row_stride,
                                     unsigned column_stride) {
  f32 values[4 * LANES];
  u16 halves[2 * LANES];
  memcpy(halves, matrix, sizeof halves);
  if (bits_of(type) == 8)
    for (unsigned i = 0; i < 4 * LANES; i++)
      values[i] = decode_byte(type, matrix[i / 4] >> i % 4 * 8);
  else if (type == F16)
    for (unsigned i = 0; i < 2 * LANES; i++)
      values[i] = decode_narrow(F16, halves[i]);
  else if (type == BF16)
    for (unsigned i = 0; i < 2 * LANES; i++)
      values[i] = decode_narrow(BF16, halves[i]);
  else
    for (unsigned i = 0; i < LANES; i++)
      values[i] = decode_narrow(TF32, matrix[i]);
  unsigned columns = 128 / bits_of(type);
  for (unsigned row = 0; row < 8; row++)
    for (unsigned column = 0; column < columns; column++)
      tile[row * row_stride + column * column_stride] = values[row * columns + column];
}

// Registers alternate between the upper and lower eight rows, then move along the depth.
void read_a_fragments(Product *product, const Warp *warp, const u32 *slots, Type type) {
  unsigned width = 128 / bits_of(type);
  for (unsigned i = 0; i < 2 * product->depth / width; i++)
    unpack_matrix(warp->low[slots[i]], type, product->a + i % 2 * 8 * MAX_DEPTH + i / 2 * width,
                  MAX_DEPTH, 1);
}

// Where a thread's accumulator `i` lies: pairs of columns, upper then lower rows, 8 columns a step.
INLINE unsigned accumulator_index(const Product *product, unsigned i, unsigned lane) {
  return (lane / 4 + (i & 2) * 4) * product->columns + i / 4 * 8 + lane % 4 * 2 + i % 2;
}

void read_accumulators(Product *product, const Warp *warp, const u32 *slots, Type type) {
  for (unsigned i = 0; i < product->columns / 2; i++)
    for (unsigned lane = 0; lane < LANES; lane++) {
      unsigned at = accumulator_index(product, i, lane);
      if (type == S32)
        product->whole[at] = get_u32(warp, slots[i], lane), product->d[at] = 0;
      else if (type == F32)
        product->d[at] = get_f32(warp, slots[i], lane);
      else
        product->d[at] = half_to_float(get_u32(warp, slots[i / 2], lane) >> i % 2 * 16);
    }
}

void write_accumulators(const Product *product, Warp *warp, const u32 *slots, Type type) {
  for (unsigned i = 0; i < product->columns / 2; i++)
    for (unsigned lane = 0; lane < LANES; lane++) {
      unsigned at = accumulator_index(product, i, lane);
      f32 value = product->d[at];
      if (type == S32) {
        s64 sum = (s64)product->whole[at] + (s32)value;
        bool saturates = warp->in->form.flags & FINITE && sum != (s32)sum;
        warp->low[slots[i]][lane] = saturates ? (sum < 0 ? INT32_MIN : INT32_MAX) : sum;
      } else if (type == F32) {
        warp->low[slots[i]][lane] = bits_f32(value);
      } else {
        u32 half = encode(F16, exactly(value), NEAREST), *pair = &warp->low[slots[i / 2]][lane];
        *pair = i % 2 ? *pair | half << 16 : half;
      }
    }
}

typedef f32 Eight __attribute__((vector_size(32), aligned(4), may_alias));

// The hardware's order of summation is unspecified. Products of these types are exact in f32.
VECTORISED static void accumulate(Product *product) {
  unsigned columns = product->columns;
  for (unsigned column = 0; column < columns; column += 8)
    for (unsigned top = 0; top < TILE_ROWS; top += 8) {
      f32 *d = product->d + top * columns + column;
      Eight sums[8];
      for (unsigned row = 0; row < 8; row++)
        sums[row] = *(Eight *)(d + row * columns);
      for (unsigned k = 0; k < product->depth; k++)
        for (unsigned row = 0; row < 8; row++)
          sums[row] += product->a[(top + row) * MAX_DEPTH + k] *
                       *(const Eight *)(product->b + k * columns + column);
      for (unsigned row = 0; row < 8; row++)
        *(Eight *)(d + row * columns) = sums[row];
    }
}

void multiply(Product *product, Counters *counters) {
  accumulate(product);
  counters->multiply_adds += TILE_ROWS * product->columns * product->depth;
}

// mma.m16n8 {d}, {a}, {b}, {c}; the variant is the depth.
OPERATION(mma) {
  require_full_warp(warp, lanes);
  Type type = in->form.type, source = in->form.source;
  Product product;
  product.columns = 8;
  product.depth = in->form.variant;
  unsigned width = 128 / bits_of(source), steps = product.depth / width;
  const u32 *a = in->operands + (type == F16 ? 2 : 4), *b = a + 2 * steps, *c = b + steps;
  read_a_fragments(&product, warp, a, source);
  for (unsigned i = 0; i < steps; i++)
    unpack_matrix(warp->low[b[i]], in->form.second_source, product.b + i * width * 8, 1, 8);
  read_accumulators(&product, warp, c, type);
  multiply(&product, counters_of(warp));
  write_accumulators(&product, warp, in->operands, type);
}
