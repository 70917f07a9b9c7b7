// Hopper's asynchronous warpgroup products. Each of the four warps computes its own 16 rows.
#include "matrix.h"
#include "memory.h"

#include <stdlib.h>

// A matrix descriptor: the operand is made of core matrices of 8 rows by 16 bytes.
typedef struct {
  u32 start, leading, stride, swizzle;
} Layout;

static Layout read_descriptor(Site site, unsigned operand) {
  static const u32 spans[] = {0, 128, 64, 32};
  u64 bits = operand64(site, operand);
  FOR_LANES(lane, ALL_LANES)
    if (operand64((Site){site.warp, lane}, operand) != bits)
      fail((Site){site.warp, lane}, "threads disagree on a matrix descriptor");
  if (bits >> 49 & 7)
    fail(site, "the simulator does not model a matrix descriptor's base offset");
  return (Layout){(bits & 0x3fff) << 4, (bits >> 16 & 0x3fff) << 4, (bits >> 32 & 0x3fff) << 4,
                  spans[bits >> 62]};
}

// The address of 16 bytes that run along K: the `chunk`-th of row (or column) `outer`.
static u32 along_depth(Layout layout, u32 outer, u32 chunk) {
  u32 group = layout.start + outer / 8 * layout.stride;
  if (!layout.swizzle)
    return group + outer % 8 * GRANULE + chunk * layout.leading;
  return swizzle(group + outer % 8 * layout.swizzle + chunk * GRANULE, layout.swizzle);
}

// The address of 16 bytes that run along M or N: the `chunk`-th at depth `k`.
static u32 across_depth(Layout layout, u32 k, u32 chunk) {
  if (!layout.swizzle)
    return layout.start + chunk * layout.stride + k % 8 * GRANULE + k / 8 * layout.leading;
  u32 chunks = layout.swizzle / GRANULE;
  return swizzle(layout.start + chunk / chunks * layout.leading + chunk % chunks * GRANULE +
                     k % 8 * layout.swizzle + k / 8 * layout.stride,
                 layout.swizzle);
}

INLINE void unpack_granule(const u8 *bytes, Type type, f32 *to, unsigned stride) {
  if (bits_of(type) == 8) {
    for (unsigned i = 0; i < GRANULE; i++)
      to[i * stride] = decode_byte(type, bytes[i]);
    return;
  }
  u16 halves[8];
  u32 words[4];
  f32 values[8];
  memcpy(halves, bytes, GRANULE);
  memcpy(words, bytes, GRANULE);
  if (type == F16)
    for (unsigned i = 0; i < 8; i++)
      values[i] = decode_narrow(F16, halves[i]);
  else
    for (unsigned i = 0; i < 8; i++)
      values[i] = type == BF16 ? decode_narrow(BF16, halves[i]) : decode_narrow(TF32, words[i % 4]);
  for (unsigned i = 0; i < (type == TF32 ? 4 : 8); i++)
    to[i * stride] = values[i];
}

// Rows of A, or columns of B, and where they go.
typedef struct {
  Type type;
  unsigned first, count;
  f32 *values;
  unsigned outer_stride, depth_stride;
} Panel;

VECTORISED static void read_panel(Site site, Actor actor, Layout layout, bool transposed,
                                  Panel panel) {
  Type type = panel.type;
  unsigned width = 128 / bits_of(type);
  for (unsigned i = 0; i < 2 * panel.count; i++) {
    unsigned outer = transposed ? i / 16 * 8 : i / 2, k = transposed ? i % 16 : i % 2 * width;
    u32 address = transposed ? across_depth(layout, k, (panel.first + outer) / 8)
                             : along_depth(layout, panel.first + outer, i % 2);
    unpack_granule(read_shared(site, actor, address, GRANULE), type,
                   panel.values + outer * panel.outer_stride + k * panel.depth_stride,
                   transposed ? panel.outer_stride : panel.depth_stride);
  }
}

static unsigned accumulator_count(const Instruction *in) {
  return in->form.variant / (in->form.type == F16 ? 4 : 2);
}

static bool is_negated(Site site, unsigned operand) {
  s32 scale = operand32(site, operand);
  if (scale != 1 && scale != -1)
    fail(site, "wgmma scales an operand by 1 or -1, not %d", scale);
  return scale < 0;
}

// wgmma {d}, {a} or descriptor, descriptor, keep[, scale a, scale b[[, transpose a], transpose b]]
// The variant is the number of columns.
static void issue_product(Site site, bool a_in_registers) {
  Warp *warp = site.warp;
  const Instruction *in = site.warp->in;
  if (!warp->wgmma_fences)
    fail(site, "a warp's first wgmma.mma_async needs a wgmma.fence before it");
  Queue *queue = &warp->queues[PRODUCTS];
  Actor actor = {BY_WGMMA, queue->agent, issue(queue)};
  unsigned a = accumulator_count(in), b = a + (a_in_registers ? 4 : 1);
  bool may_transpose = bits_of(in->form.source) == 16;

  Product product;
  product.columns = in->form.variant;
  product.depth = 256 / bits_of(in->form.source);
  if (a_in_registers)
    read_a_fragments(&product, warp, in->operands + a, in->form.source);
  else
    read_panel(site, actor, read_descriptor(site, a), may_transpose && operand32(site, b + 4),
               (Panel){in->form.source, warp->index % WARPGROUP * TILE_ROWS, TILE_ROWS, product.a,
                       MAX_DEPTH, 1});
  read_panel(site, actor, read_descriptor(site, b), may_transpose && operand32(site, in->count - 1),
             (Panel){in->form.second_source, 0, product.columns, product.b, 1, product.columns});
  if (in->form.type != S32 && is_negated(site, b + 2) != is_negated(site, b + 3))
    for (unsigned i = 0; i < product.depth * product.columns; i++)
      product.b[i] = -product.b[i];
  if (operand32(site, b + 1) & 1) {
    read_accumulators(&product, warp, in->operands, in->form.type);
  } else {
    memset(product.d, 0, TILE_ROWS * product.columns * sizeof(f32));
    memset(product.whole, 0, TILE_ROWS * product.columns * sizeof(s32));
  }

  multiply(&product, counters_of(warp));
  write_accumulators(&product, warp, in->operands, in->form.type);
  for (unsigned i = 0; i < a; i++)
    warp->fragments[in->operands[i]].produced = actor.time;
  for (unsigned i = a; a_in_registers && i < b; i++)
    warp->fragments[in->operands[i]].consumed = actor.time;
}

OPERATION(wgmma_shared) { issue_product(require_warpgroup(warp, lanes), false); }
OPERATION(wgmma_registers) { issue_product(require_warpgroup(warp, lanes), true); }

OPERATION(wgmma_fence) {
  require_warpgroup(warp, lanes);
  warp->wgmma_fences++;
}

// A product completes for its warpgroup as a whole, so one thread that has waited may hand its
// operands' memory back for all four warps.
OPERATION(wgmma_wait) {
  Site site = require_warpgroup(warp, lanes);
  Queue *queue = &warp->queues[PRODUCTS];
  u32 time = time_before_groups(queue, operand32(site, 0));
  const Warp *group = warp - warp->index % WARPGROUP;
  for (unsigned i = 0; i < WARPGROUP; i++)
    if (group[i].queues[PRODUCTS].now <= time) {
      retry(warp);
      return;
    }
  wait_until(warp, queue, time);
}

static bool is_product(const Instruction *in) {
  return in->form.run == op_wgmma_shared || in->form.run == op_wgmma_registers;
}

// How many of a product's first operands hold matrices: the accumulators, and perhaps A.
static unsigned fragment_count(const Instruction *in) {
  return accumulator_count(in) + (in->form.run == op_wgmma_registers ? 4 : 0);
}

// Flags the instructions that `access_fragments` must see. Returns false without memory.
bool mark_fragments(Kernel *kernel) {
  Instruction *end = kernel->code + kernel->listing.length;
  bool *is_fragment = calloc(kernel->listing.slots, sizeof *is_fragment);
  if (!is_fragment)
    return false;
  for (Instruction *in = kernel->code; in < end; in++)
    for (unsigned i = 0; is_product(in) && i < fragment_count(in); i++)
      is_fragment[in->operands[i]] = true;
  for (u32 i = 0; i < kernel->listing.constant_count; i++)
    is_fragment[kernel->listing.constants[i].slot] = false;
  for (Instruction *in = kernel->code; in < end; in++)
    for (unsigned i = 0; i < in->count; i++)
      in->form.flags |= is_fragment[in->operands[i]] ? FRAGMENT : 0;
  free(is_fragment);
  return true;
}

// Products of one shape may follow each other on an accumulator. Any two may read the same A.
static bool follows_without_fence(const Instruction *in, unsigned operand,
                                  const Instruction *last) {
  if (!is_product(last))
    return false;
  return operand >= accumulator_count(in) ||
         (last->form.variant == in->form.variant &&
          bits_of(last->form.source) == bits_of(in->form.source));
}

// A wgmma.fence must lie between any access to a register and a product that holds a matrix in it.
void access_fragments(Warp *warp, const Instruction *in, Lanes lanes) {
  if (!warp->wgmma_fences)
    return;
  bool multiplies = is_product(in);
  for (unsigned i = 0, count = multiplies ? fragment_count(in) : in->count; i < count; i++) {
    Fragment *fragment = &warp->fragments[in->operands[i]];
    if (!multiplies && fragment->consumed > warp->queues[PRODUCTS].done)
      fail(first_site(warp, lanes),
           "a register of matrix A is used before its wgmma was waited for");
    if (multiplies && fragment->fences == warp->wgmma_fences &&
        !follows_without_fence(in, i, fragment->access))
      fail(first_site(warp, lanes), "wgmma.mma_async needs a wgmma.fence after line %u, which "
           "accesses one of its registers", fragment->access->line);
    fragment->fences = warp->wgmma_fences;
    fragment->access = in;
  }
}

// Called before each instruction while a product is in flight. Compilers copy accumulators between
// virtual registers, and ptxas removes the copies, so a move only passes the condition on.
void check_accumulators(Warp *warp, const Instruction *in, Lanes lanes) {
  Fragment *fragments = warp->fragments;
  if (in->form.flags & MOVE) {
    fragments[in->operands[0]].produced = fragments[in->operands[1]].produced;
    return;
  }
  for (unsigned i = is_product(in) ? accumulator_count(in) : 0; i < in->count; i++)
    if (fragments[in->operands[i]].produced > warp->queues[PRODUCTS].done)
      fail(first_site(warp, lanes), "an accumulator is used before its wgmma was waited for");
}
