// Integer arithmetic, logic, bit fields and moves.
#include "registers.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE u64 low_bits(u32 count) { return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1; }

INLINE u64 extract_field(u64 value, u32 start, u32 length, u32 width, bool is_signed) {
  start &= 0xff, length &= 0xff;
  u32 present = start < width ? MIN(length, width - start) : 0;
  u64 field = present ? value >> start & low_bits(present) : 0;
  bool negative = is_signed && length && value >> MIN(start + length - 1, width - 1) & 1;
  return negative ? field | ~low_bits(present) : field;
}

INLINE u64 insert_field(u64 field, u64 base, u32 start, u32 length) {
  start &= 0xff;
  u64 mask = start < 64 ? low_bits(length & 0xff) << start : 0;
  return (base & ~mask) | (field << start % 64 & mask);
}

INLINE u64 reverse_bits(u64 value) {
  value = (value & 0x5555555555555555) << 1 | (value >> 1 & 0x5555555555555555);
  value = (value & 0x3333333333333333) << 2 | (value >> 2 & 0x3333333333333333);
  value = (value & 0x0f0f0f0f0f0f0f0f) << 4 | (value >> 4 & 0x0f0f0f0f0f0f0f0f);
  return __builtin_bswap64(value);
}

INLINE s32 highest_bit(u64 value) { return value ? 63 - __builtin_clzll(value) : -1; }

// bfind's variant is 1 for .shiftamt.
INLINE u32 find_bit(u64 value, u32 width, bool as_shift) {
  return value && as_shift ? width - 1 - highest_bit(value) : (u32)highest_bit(value);
}

// Operations that ignore signedness. WORD is the unsigned type that C computes them in.
#define MODULAR(N, WORD)                                                                           \
  LANEWISE(mov_##N, N, WORD, WORD, WORD, a)                                                        \
  LANEWISE(add_##N, N, WORD, WORD, WORD, a + b)                                                    \
  LANEWISE(sub_##N, N, WORD, WORD, WORD, a - b)                                                    \
  LANEWISE(neg_##N, N, WORD, WORD, WORD, -a)                                                       \
  LANEWISE(mul_lo_##N, N, WORD, WORD, WORD, a * b)                                                 \
  LANEWISE(mad_lo_##N, N, WORD, WORD, WORD, a * b + c)                                             \
  LANEWISE(and_##N, N, WORD, WORD, WORD, a & b)                                                    \
  LANEWISE(or_##N, N, WORD, WORD, WORD, a | b)                                                     \
  LANEWISE(xor_##N, N, WORD, WORD, WORD, a ^ b)                                                    \
  LANEWISE(not_##N, N, WORD, WORD, WORD, ~a)                                                       \
  LANEWISE(cnot_##N, N, u##N, u32, u32, !a)                                                        \
  LANEWISE(abs_##N, N, s##N, u32, u32, a < 0 ? -(WORD)a : (WORD)a)                                 \
  LANEWISE(shl_##N, N, WORD, u32, u32, b < N ? a << b : 0)                                         \
  LANEWISE(shr_u##N, N, u##N, u32, u32, b < N ? a >> b : 0)                                        \
  LANEWISE(shr_s##N, N, s##N, u32, u32, a >> MIN(b, N - 1))                                        \
  LANEWISE(selp_##N, N, WORD, WORD, u32, c & 1 ? a : b)                                            \
  LANEWISE(div_u##N, N, u##N, u##N, u32, b ? a / b : UINT64_MAX)                                   \
  LANEWISE(rem_u##N, N, u##N, u##N, u32, b ? a % b : UINT64_MAX)                                   \
  LANEWISE(div_s##N, N, s##N, s##N, u32, b == 0 ? UINT64_MAX : b == -1 ? -(u64)a : (u64)(a / b))   \
  LANEWISE(rem_s##N, N, s##N, s##N, u32, b == 0 ? -1 : b == -1 ? 0 : a % b)

MODULAR(16, u32)
MODULAR(32, u32)
MODULAR(64, u64)

#define ORDERED(T, N, WIDE)                                                                        \
  LANEWISE(min_##T, N, T, T, T, MIN(a, b))                                                         \
  LANEWISE(max_##T, N, T, T, T, MAX(a, b))                                                         \
  LANEWISE(mul_hi_##T, N, T, T, T, (WIDE)a * b >> N)                                               \
  LANEWISE(mad_hi_##T, N, T, T, T, (u64)((WIDE)a * b >> N) + c)                                    \
  LANEWISE(sad_##T, N, T, T, T, (u64)MAX(a, b) - MIN(a, b) + c)                                    \
  COMPARISON(T)

ORDERED(u16, 16, u32)
ORDERED(s16, 16, s32)
ORDERED(u32, 32, u64)
ORDERED(s32, 32, s64)
ORDERED(u64, 64, u128)
ORDERED(s64, 64, s128)

#define WIDENING(T, WIDE, N)                                                                       \
  LANEWISE(mul_wide_##T, N, T, T, T, (WIDE)a * b)                                                  \
  LANEWISE(mad_wide_##T, N, T, T, u##N, (WIDE)a * b + c)

WIDENING(u16, u32, 32)
WIDENING(s16, s32, 32)
WIDENING(u32, u64, 64)
WIDENING(s32, s64, 64)

#define BIT_FIELDS(N)                                                                              \
  LANEWISE(popc_##N, 32, u##N, u32, u32, __builtin_popcountll(a))                                  \
  LANEWISE(clz_##N, 32, u##N, u32, u32, N - 1 - highest_bit(a))                                    \
  LANEWISE(brev_##N, N, u##N, u32, u32, reverse_bits(a) >> (64 - N))                               \
  LANEWISE(bfind_u##N, 32, u##N, u32, u32, find_bit(a, N, in->form.variant))                       \
  LANEWISE(bfind_s##N, 32, s##N, u32, u32, find_bit(a < 0 ? ~a : a, N, in->form.variant))          \
  LANEWISE(bfe_u##N, N, u##N, u32, u32, extract_field(a, b, c, N, false))                          \
  LANEWISE(bfe_s##N, N, u##N, u32, u32, extract_field(a, b, c, N, true))                           \
  LANEWISE(bfi_##N, N, u##N, u##N, u32, insert_field(a, b, c, d))

BIT_FIELDS(32)
BIT_FIELDS(64)

#define PAIRWISE(name, T, function)                                                                \
  LANEWISE(name##_##T##x2, 32, u32, u32, u32,                                                      \
           (u16)function((T)a, (T)b) | (u32)function((T)(a >> 16), (T)(b >> 16)) << 16)
#define SUM(a, b) ((a) + (b))
#define MIN_RELU(a, b) MAX(MIN(a, b), 0)
#define MAX_RELU(a, b) MAX(MAX(a, b), 0)

PAIRWISE(add, u16, SUM)
PAIRWISE(add, s16, SUM)
PAIRWISE(min, u16, MIN)
PAIRWISE(min, s16, MIN)
PAIRWISE(max, u16, MAX)
PAIRWISE(max, s16, MAX)
PAIRWISE(min_relu, s16, MIN_RELU)
PAIRWISE(max_relu, s16, MAX_RELU)
LANEWISE(min_relu_s32, 32, s32, s32, s32, MIN_RELU(a, b))
LANEWISE(max_relu_s32, 32, s32, s32, s32, MAX_RELU(a, b))
LANEWISE(add_sat, 32, s32, s32, s32, MAX(MIN((s64)a + b, INT32_MAX), INT32_MIN))
LANEWISE(sub_sat, 32, s32, s32, s32, MAX(MIN((s64)a - b, INT32_MAX), INT32_MIN))

INLINE u32 permute_bytes(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (unsigned i = 0; i < 4; i++, selectors >>= 4) {
    u32 byte = bytes >> (selectors & 7) * 8 & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << i * 8;
  }
  return result;
}

INLINE u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (unsigned row = 0; row < 8; row++)
    if (table >> row & 1)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

INLINE u32 dot_bytes(const Form *form, u32 a, u32 b, u32 total) {
  for (unsigned shift = 0; shift < 32; shift += 8)
    total += extend(is_signed(form->type) ? S8 : U8, a >> shift) *
             extend(is_signed(form->source) ? S8 : U8, b >> shift);
  return total;
}

// The variant is 1 for .clamp and 0 for .wrap.
#define AMOUNT(n) (in->form.variant ? MIN(n, 32) : n % 32)
#define BOTH ((u64)b << 32 | a)

LANEWISE(shf_l, 32, u32, u32, u32, BOTH << AMOUNT(c) >> 32)
LANEWISE(shf_r, 32, u32, u32, u32, BOTH >> AMOUNT(c))
LANEWISE(bmsk, 32, u32, u32, u32, low_bits(AMOUNT(b)) << AMOUNT(a))
LANEWISE(szext, 32, u32, u32, u32, extract_field(a, 0, AMOUNT(b), 32, is_signed(in->form.type)))
LANEWISE(prmt, 32, u32, u32, u32, permute_bytes(BOTH, c))
LANEWISE(lop3, 32, u32, u32, u32, look_up(a, b, c, d))
LANEWISE(dp4a, 32, u32, u32, u32, dot_bytes(&in->form, a, b, c))

// Extended precision. After a subtraction, the carry flag holds the borrow.
typedef enum { ADD, SUBTRACT, MULTIPLY_LOW, MULTIPLY_HIGH } Chained;

OPERATION(chained) {
  Type type = in->form.type;
  unsigned width = bits_of(type);
  u64 mask = low_bits(width);
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 a = extend(type, operand64(site, 1)), b = extend(type, operand64(site, 2));
    if (in->form.variant >= MULTIPLY_LOW) {
      u128 product = is_signed(type) ? (u128)((s128)(s64)a * (s64)b) : (u128)a * b;
      a = in->form.variant == MULTIPLY_HIGH ? product >> width : product;
      b = operand64(site, 3);
    }
    u128 term = (u128)(b & mask) + (in->form.flags & CARRY_IN ? warp->low[CARRY][lane] : 0);
    u128 total = in->form.variant == SUBTRACT ? (a & mask) - term : (a & mask) + term;
    if (in->form.flags & CARRY_OUT)
      warp->low[CARRY][lane] = total >> width & 1;
    set_operand(site, 0, total);
  }
}

// mov d, {a, b, ...}
OPERATION(pack) {
  unsigned parts = in->count - 1, width = bits_of(in->form.type) / parts;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 whole = 0;
    for (unsigned i = 0; i < parts; i++)
      whole |= (operand64(site, 1 + i) & low_bits(width)) << i * width;
    set_operand(site, 0, whole);
  }
}

// mov {a, b, ...}, d
OPERATION(unpack) {
  unsigned parts = in->count - 1, width = bits_of(in->form.type) / parts;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 whole = operand64(site, parts);
    for (unsigned i = 0; i < parts; i++)
      set_operand(site, i, whole >> i * width);
  }
}
