// Rounding to each floating-point format, in each direction.
#include "formats.h"

#include <math.h>

static unsigned fraction_bits(Type type) {
  return type == F64 ? 52 : type == F32 ? 23 : type == BF16 ? 7 : 10;
}

static unsigned exponent_bits(Type type) { return type == F64 ? 11 : type == F16 ? 5 : 8; }

static u64 infinity_of(Type type) {
  return ((UINT64_C(1) << exponent_bits(type)) - 1) << fraction_bits(type);
}

u64 flush_subnormal(Type type, u64 bits) {
  return bits & infinity_of(type) ? bits : bits & UINT64_C(1) << (bits_of(type) - 1);
}

static f64 round_double(Real value, Rounding rounding) {
  if (rounding == TO_ZERO)
    rounding = signbit(value.nearest) ? UP : DOWN;
  if (rounding == UP && value.error > 0)
    return nextafter(value.nearest, INFINITY);
  if (rounding == DOWN && value.error < 0)
    return nextafter(value.nearest, -INFINITY);
  return value.nearest;
}

// The bits of |value| in a format narrower than a double. `outward` says that a directed
// rounding points away from zero.
static u64 round_magnitude(Type type, Real value, Rounding rounding, bool outward) {
  u64 bits = bits_f64(fabs(value.nearest));
  // Rounding to odd first keeps the second rounding from being a double rounding.
  if ((value.error > 0 || value.error < 0) && !(bits & 1))
    bits += (value.error > 0) == (value.nearest > 0) ? 1 : -1;

  int exponent = (int)(bits >> 52) - 1023, least = 2 - (1 << (exponent_bits(type) - 1));
  u64 significand = (bits & ((UINT64_C(1) << 52) - 1)) | (u64)(bits >> 52 != 0) << 52;
  int dropped = 52 - fraction_bits(type) + (exponent < least ? least - exponent : 0);
  if (dropped > 63)
    dropped = 63;
  u64 kept = significand >> dropped, rest = significand - (kept << dropped);
  u64 half = UINT64_C(1) << (dropped - 1);
  if (rounding == NEAREST)
    kept += rest + (kept & 1) > half;
  else
    kept += rounding == NEAREST_AWAY ? rest >= half : outward && rest;

  // The leading bit of `kept`, and any carry out of it, add to the exponent field.
  u64 result = ((u64)(exponent < least ? 0 : exponent - least) << fraction_bits(type)) + kept;
  if (result < infinity_of(type))
    return result;
  bool overflows = rounding == NEAREST || rounding == NEAREST_AWAY || outward;
  return infinity_of(type) - !(overflows || isinf(value.nearest));
}

static u64 encode_narrow(Type type, Real value, Rounding rounding, bool finite) {
  if (isnan(value.nearest))
    return type == TF32 ? 0x7fffe000 : (UINT64_C(1) << (bits_of(type) - 1)) - 1;
  u64 negative = signbit(value.nearest) != 0;
  u64 magnitude = round_magnitude(type, value, rounding, rounding == (negative ? DOWN : UP));
  magnitude -= finite && magnitude == infinity_of(type);
  return negative << (bits_of(type) - 1) | magnitude << (type == TF32 ? 13 : 0);
}

u64 encode(Type type, Real value, Rounding rounding) {
  return encode_result(type, value, rounding, 0);
}

f64 decode_operand(Type type, u64 bits, u32 flags) {
  return decode(type, flags & FLUSH ? flush_subnormal(type, bits) : bits);
}

u64 encode_result(Type type, Real value, Rounding rounding, u32 flags) {
  if (flags & SATURATE && !(value.nearest > 0))
    value = exactly(0);
  if (flags & SATURATE && (value.nearest > 1 || (value.nearest == 1 && value.error > 0)))
    value = exactly(1);
  if (flags & RELU && value.nearest <= 0)
    value = exactly(0);
  u64 bits = type == F64 ? bits_f64(round_double(value, rounding))
                         : encode_narrow(type, value, rounding, flags & FINITE);
  return flags & FLUSH ? flush_subnormal(type, bits) : bits;
}
