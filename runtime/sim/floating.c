// Floating-point arithmetic and comparison.
#include "formats.h"

#include <math.h>

// The common cases, which round to nearest and have no modifiers, run on the host's vector unit.
#define HOST_ARITHMETIC(T, WIDTH)                                                                  \
  LANEWISE(add_##T, WIDTH, T, T, T, bits_##T(a + b))                                               \
  LANEWISE(sub_##T, WIDTH, T, T, T, bits_##T(a - b))                                               \
  LANEWISE(mul_##T, WIDTH, T, T, T, bits_##T(a * b))                                               \
  LANEWISE(div_##T, WIDTH, T, T, T, bits_##T(a / b))                                               \
  COMPARISON(T)

HOST_ARITHMETIC(f32, 32)
HOST_ARITHMETIC(f64, 64)

VECTORISED OPERATION(fma_f32) {
  const u32 *slots = in->operands;
  Row result;
  for (unsigned lane = 0; lane < LANES; lane++)
    result[lane] = bits_f32(fmaf(get_f32(warp, slots[1], lane), get_f32(warp, slots[2], lane),
                                 get_f32(warp, slots[3], lane)));
  put_row(warp->low[slots[0]], result, lanes);
  counters_of(warp)->multiply_adds += __builtin_popcount(lanes);
}

// The rest compute in double, keep the sign of the error, and round once to the result's format.

static Real two_sum(f64 a, f64 b) {
  f64 total = a + b, part = total - a;
  return (Real){total, (a - (total - part)) + (b - part)};
}

static Real unbounded(f64 nearest, bool finite_operands) {
  return (Real){nearest, finite_operands ? -nearest : 0};
}

static Real sum(f64 a, f64 b, Rounding rounding) {
  if (!isfinite(a + b))
    return unbounded(a + b, isfinite(a) && isfinite(b));
  // Terms that cancel give -0 when rounding down.
  return a + b == 0 && rounding == DOWN ? exactly(-(-a - b)) : two_sum(a, b);
}

// Residuals are taken on scaled operands, where they cannot underflow.
static Real product(f64 a, f64 b) {
  if (!isfinite(a * b))
    return unbounded(a * b, isfinite(a) && isfinite(b));
  int scale_a, scale_b;
  f64 x = frexp(a, &scale_a), y = frexp(b, &scale_b);
  return (Real){a * b, fma(x, y, -ldexp(a * b, -scale_a - scale_b))};
}

static Real quotient(f64 a, f64 b) {
  if (!isfinite(a / b) || isinf(b))
    return unbounded(a / b, isfinite(a) && isfinite(b) && b != 0);
  int scale_a, scale_b;
  f64 x = frexp(a, &scale_a), y = frexp(b, &scale_b);
  return (Real){a / b, fma(-ldexp(a / b, scale_b - scale_a), y, x) / y};
}

static Real root(f64 a) {
  f64 nearest = sqrt(a), scale = a < 1 ? 0x1p200 : 1;
  return (Real){nearest, fma(-nearest * scale, nearest * scale, a * scale * scale)};
}

// For doubles this is Boldo and Muller's error of an FMA, which is exact unless a * b leaves the
// normal range. The product of narrower operands is exact as it stands.
static Real fused(Type type, f64 a, f64 b, f64 c, Rounding rounding) {
  if (type != F64)
    return sum(a * b, c, rounding);
  f64 nearest = fma(a, b, c);
  if (!isfinite(nearest))
    return unbounded(nearest, isfinite(a) && isfinite(b) && isfinite(c));
  if (rounding == NEAREST)
    return exactly(nearest);
  Real low = two_sum(c, fma(a, b, -(a * b))), high = two_sum(a * b, low.nearest);
  f64 error = ((high.nearest - nearest) + high.error) + low.error;
  return (Real){nearest == 0 && rounding == DOWN ? -fma(-a, b, -c) : nearest, error};
}

static f64 least(f64 a, f64 b, u32 flags) {
  if (isnan(a) || isnan(b))
    return flags & KEEP_NAN ? NAN : isnan(a) ? b : a;
  return a < b || (a == b && signbit(a)) ? a : b;
}

static f64 least_operand(const Instruction *in, f64 a, f64 b, f64 c) {
  f64 result = least(a, b, in->form.flags);
  return in->count > 3 ? least(result, c, in->form.flags) : result;
}

// div.approx multiplies by a reciprocal, which underflows for the largest divisors.
static f64 quick_quotient(f64 a, f64 b) { return fabs(b) > 0x1p126 ? a * copysign(0, b) : a / b; }

// The approximations for doubles define only the upper word of the result.
static f64 coarse(Type type, f64 value) {
  return type == F64 ? BITCAST(f64, u64, bits_f64(value) >> 32 << 32) : value;
}

static f64 element(Site site, Type type, unsigned operand, unsigned shift) {
  if (operand >= site.warp->in->count)
    return 0;
  return decode_operand(type, operand64(site, operand) >> shift, site.warp->in->form.flags);
}

typedef Real Function(const Instruction *in, Type type, f64 a, f64 b, f64 c);

INLINE void apply(Warp *warp, const Instruction *in, Lanes lanes, Function *function) {
  Type type = element_of(in->form.type);
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 result = 0;
    for (unsigned shift = 0; shift < bits_of(in->form.type); shift += bits_of(type)) {
      Real value = function(in, type, element(site, type, 1, shift), element(site, type, 2, shift),
                            element(site, type, 3, shift));
      result |= encode_result(type, value, in->form.rounding, in->form.flags) << shift;
    }
    set_operand(site, 0, result);
  }
}

#define ROUNDED(name, expression)                                                                  \
  static Real real_##name(const Instruction *in, Type type, f64 a, f64 b, f64 c) {                 \
    return expression;                                                                             \
  }                                                                                                \
  OPERATION(float_##name) { apply(warp, in, lanes, real_##name); }

ROUNDED(add, sum(a, b, in->form.rounding))
ROUNDED(sub, sum(a, -b, in->form.rounding))
ROUNDED(mul, product(a, b))
ROUNDED(div, quotient(a, b))
ROUNDED(rcp, quotient(1, a))
ROUNDED(sqrt, root(a))
ROUNDED(min, exactly(least_operand(in, a, b, c)))
ROUNDED(max, exactly(-least_operand(in, -a, -b, -c)))
ROUNDED(approx_div, exactly(quick_quotient(a, b)))
ROUNDED(approx_rcp, exactly(coarse(type, 1 / a)))
ROUNDED(approx_rsqrt, exactly(in->form.flags & FLUSH ? coarse(type, 1 / sqrt(a)) : 1 / sqrt(a)))
ROUNDED(approx_sqrt, exactly(sqrt(a)))
ROUNDED(approx_ex2, exactly(exp2(a)))
ROUNDED(approx_lg2, exactly(log2(a)))
ROUNDED(approx_sin, exactly(sin(a)))
ROUNDED(approx_cos, exactly(cos(a)))
ROUNDED(approx_tanh, exactly(tanh(a)))

static Real real_fma(const Instruction *in, Type type, f64 a, f64 b, f64 c) {
  return fused(type, a, b, c, in->form.rounding);
}

OPERATION(float_fma) {
  apply(warp, in, lanes, real_fma);
  counters_of(warp)->multiply_adds += __builtin_popcount(lanes) << is_pair(in->form.type);
}

static void change_sign(Warp *warp, const Instruction *in, Lanes lanes, bool negate) {
  Type type = element_of(in->form.type);
  u64 sign = UINT64_C(1) << (bits_of(type) - 1);
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 result = 0;
    for (unsigned shift = 0; shift < bits_of(in->form.type); shift += bits_of(type)) {
      u64 bits = extend(type, operand64(site, 1) >> shift);
      if (in->form.flags & FLUSH)
        bits = flush_subnormal(type, bits);
      result |= (negate ? bits ^ sign : bits & ~sign) << shift;
    }
    set_operand(site, 0, result);
  }
}

OPERATION(float_neg) { change_sign(warp, in, lanes, true); }
OPERATION(float_abs) { change_sign(warp, in, lanes, false); }

LANEWISE(copysign_f32, 32, u32, u32, u32, (a & 1u << 31) | (b & INT32_MAX))
LANEWISE(copysign_f64, 64, u64, u64, u64, (a & UINT64_C(1) << 63) | (b & INT64_MAX))

// testp's variant is a set of these classes.
#define CLASS(a) (isnan(a) ? 1 : isinf(a) ? 2 : fpclassify(a) == FP_SUBNORMAL ? 4 : 8)
LANEWISE(testp_f32, 32, f32, f32, f32, (CLASS(a) & in->form.variant) != 0)
LANEWISE(testp_f64, 32, f64, f64, f64, (CLASS(a) & in->form.variant) != 0)

static bool holds(Site site, Type type, unsigned first, unsigned shift) {
  if (is_float(type)) {
    f64 a = element(site, type, first, shift), b = element(site, type, first + 1, shift);
    return OUTCOME(a, b) & site.warp->in->form.variant;
  }
  u64 bias = (u64)is_signed(type) << 63;
  u64 a = extend(type, operand64(site, first)) ^ bias;
  u64 b = extend(type, operand64(site, first + 1)) ^ bias;
  return OUTCOME(a, b) & site.warp->in->form.variant;
}

// setp p|q, a, b[, c] of any type. q is for the upper half of a pair, or else the complement.
#define SETP(name, combined)                                                                       \
  OPERATION(name) {                                                                                \
    Type type = element_of(in->form.type);                                                         \
    FOR_LANES(lane, lanes) {                                                                       \
      Site site = {warp, lane};                                                                \
      u32 results[2] = {holds(site, type, 2, 0)};                                                  \
      results[1] = is_pair(in->form.type) ? holds(site, type, 2, 16) : !results[0];                \
      __attribute__((unused)) u32 c = operand32(site, in->count - 1);                              \
      for (unsigned i = 0; i < 2; i++)                                                             \
        set_operand(site, i, results[i] combined);                                                 \
    }                                                                                              \
  }

SETP(setp, )
SETP(setp_and, &c)
SETP(setp_or, | c)
SETP(setp_xor, ^c)

// set gives 1.0 or all ones, in each half for a pair.
OPERATION(set) {
  Type type = element_of(in->form.type), source = element_of(in->form.source);
  bool pair = is_pair(in->form.source);
  u64 truth = is_float(type) ? encode(type, exactly(1), NEAREST) : pair ? 0xffff : UINT32_MAX;
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 upper = pair && holds(site, source, 1, 16) ? truth << 16 : 0;
    set_operand(site, 0, upper | (holds(site, source, 1, 0) ? truth : 0));
  }
}
