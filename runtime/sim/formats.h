// Floating-point formats. Rounding is done in software: the host's mode is never changed.
#pragma once

#include "registers.h"

// A real number, as the nearest double and the sign of what that leaves out.
typedef struct {
  f64 nearest, error;
} Real;

INLINE Real exactly(f64 value) { return (Real){value, 0}; }

INLINE f32 half_to_float(u32 bits) {
  u32 magnitude = bits & 0x7fff;
  u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  u32 subnormal = BITCAST(u32, f32, (f32)(s32)magnitude * 0x1p-24f);
  return BITCAST(f32, u32, (magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Tensor cores ignore the low bits of a TF32 operand; they do not round.
INLINE f32 decode_narrow(Type type, u32 bits) {
  if (type == F16)
    return half_to_float(bits);
  return BITCAST(f32, u32, type == BF16 ? bits << 16 : type == TF32 ? bits & ~0x1fffu : bits);
}

// An operand of the tensor cores that has one byte. E4M3 has no infinity, and one NaN.
INLINE f32 decode_byte(Type type, u8 bits) {
  if (!is_float(type))
    return type == S8 ? (f32)(int8_t)bits : (f32)bits;
  if (type == E5M2 || (bits & 0x7f) == 0x7f)
    return half_to_float(bits << 8);
  return 256 * half_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

INLINE f64 decode(Type type, u64 bits) {
  return type == F64 ? BITCAST(f64, u64, bits) : decode_narrow(type, bits);
}

INLINE bool is_pair(Type type) { return type >= F16X2; }

INLINE Type element_of(Type type) {
  return type == F16X2 ? F16 : type == BF16X2 ? BF16 : type == F32X2 ? F32 : type;
}

u64 flush_subnormal(Type type, u64 bits);
u64 encode(Type type, Real value, Rounding rounding);

// These apply the FLUSH, SATURATE, RELU and FINITE flags.
f64 decode_operand(Type type, u64 bits, u32 flags);
u64 encode_result(Type type, Real value, Rounding rounding, u32 flags);
