// Reading and writing operands, and a macro for operations that treat each lane alike.
#pragma once

#include "machine.h"

#include <string.h>

// Also compiles a function for AVX2 and FMA, and lets the loader choose. AArch64 has no need.
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("fma", "default")))
#else
#define VECTORISED
#endif

#define INLINE static inline __attribute__((always_inline))

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef unsigned __int128 u128;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

#define BITCAST(To, From, value) ((union { From from; To to; }){.from = (value)}.to)

INLINE u32 get_u32(const Warp *warp, u32 slot, unsigned lane) { return warp->low[slot][lane]; }

INLINE u64 get_u64(const Warp *warp, u32 slot, unsigned lane) {
  return warp->low[slot][lane] | (u64)warp->high[slot][lane] << 32;
}

#define get_u16 (u16) get_u32
#define get_s16 (s16) get_u32
#define get_s32 (s32) get_u32
#define get_s64 (s64) get_u64
#define get_f32(...) BITCAST(f32, u32, get_u32(__VA_ARGS__))
#define get_f64(...) BITCAST(f64, u64, get_u64(__VA_ARGS__))

// A GPU's arithmetic gives one NaN, whatever the operands' payloads.
INLINE u32 bits_f32(f32 value) { return value != value ? 0x7fffffff : BITCAST(u32, f32, value); }
INLINE u64 bits_f64(f64 value) { return BITCAST(u64, f64, value); }

// The low bits of `value`, sign- or zero-extended as `type` says.
INLINE u64 extend(Type type, u64 value) {
  unsigned spare = 64 - bits_of(type);
  return is_signed(type) ? (u64)((s64)(value << spare) >> spare) : value << spare >> spare;
}

INLINE u32 operand32(Site site, unsigned operand) {
  return get_u32(site.warp, site.warp->in->operands[operand], site.lane);
}

INLINE u64 operand64(Site site, unsigned operand) {
  return get_u64(site.warp, site.warp->in->operands[operand], site.lane);
}

INLINE void set_operand(Site site, unsigned operand, u64 value) {
  u32 slot = site.warp->in->operands[operand];
  site.warp->low[slot][site.lane] = value;
  if (site.warp->block->kernel->listing.wide[slot])
    site.warp->high[slot][site.lane] = value >> 32;
}

INLINE void put_row(Row row, const Row values, Lanes lanes) {
  if (lanes == ALL_LANES)
    for (unsigned lane = 0; lane < LANES; lane++)
      row[lane] = values[lane];
  else
    FOR_LANES(lane, lanes) row[lane] = values[lane];
}

// Only the lowest bit of a predicate counts, so that logic on predicates is logic on integers.
INLINE Lanes true_lanes(const Warp *warp, u32 slot) {
  Lanes lanes = 0;
  for (unsigned lane = 0; lane < LANES; lane++)
    lanes |= (warp->low[slot][lane] & 1) << lane;
  return lanes;
}

// Defines an operation whose result of WIDTH bits is `expression` of the operands a, b, c and d.
// It is computed for idle lanes too, so it must be defined for any values.
#define LANEWISE(name, WIDTH, A, B, C, expression)                                                 \
  VECTORISED OPERATION(name) {                                                                     \
    const u32 *slots = in->operands, count = in->count;                                            \
    Row low, high;                                                                                 \
    for (unsigned lane = 0; lane < LANES; lane++) {                                                \
      __attribute__((unused)) A a = get_##A(warp, slots[1], lane);                                 \
      __attribute__((unused)) B b = get_##B(warp, slots[count > 2 ? 2 : 0], lane);                 \
      __attribute__((unused)) C c = get_##C(warp, slots[count > 3 ? 3 : 0], lane);                 \
      __attribute__((unused)) u32 d = get_u32(warp, slots[count > 4 ? 4 : 0], lane);               \
      u64 result = (expression);                                                                   \
      low[lane] = result;                                                                          \
      high[lane] = result >> 32;                                                                   \
    }                                                                                              \
    put_row(warp->low[slots[0]], low, lanes);                                                      \
    if (WIDTH == 64)                                                                               \
      put_row(warp->high[slots[0]], high, lanes);                                                  \
  }

// A comparison's variant is the set of outcomes for which it holds.
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
#define OUTCOME(a, b) (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)
#define COMPARISON(T) LANEWISE(setp_##T, 32, T, T, T, (OUTCOME(a, b) & in->form.variant) != 0)
