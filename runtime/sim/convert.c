// cvt, between any two of the integer and floating-point types.
#include "formats.h"

#include <math.h>

static s128 integer_value(Type type, u64 bits) {
  return is_signed(type) ? (s128)(s64)extend(type, bits) : (s128)extend(type, bits);
}

static u64 saturate(Type type, s128 value) {
  s128 most = ((s128)1 << (bits_of(type) - is_signed(type))) - 1;
  s128 least = is_signed(type) ? -most - 1 : 0;
  return value < least ? least : value > most ? most : value;
}

static f64 round_to_integer(f64 value, Rounding rounding) {
  switch (rounding) {
  case TO_ZERO:
    return trunc(value);
  case DOWN:
    return floor(value);
  case UP:
    return ceil(value);
  default:
    return rint(value);
  }
}

static u64 float_to_integer(const Form *form, f64 value) {
  // The PTX ISA gives NaN the integer's top bit if either type has 64 bits, and otherwise 0.
  if (isnan(value)) {
    bool wide = form->source == F64 || bits_of(form->type) == 64;
    return wide ? extend(form->type, UINT64_C(1) << (bits_of(form->type) - 1)) : 0;
  }
  return saturate(form->type, (s128)fmax(-0x1p65, fmin(value, 0x1p65)));
}

// In a conversion, .ftz concerns only the side that is f32.
static u32 flags_for(const Form *form, Type type) {
  return type == F32 ? form->flags : form->flags & ~FLUSH;
}

static u64 convert(const Form *form, u64 bits) {
  Type type = element_of(form->type);
  Real value;
  if (is_float(form->source)) {
    value = exactly(decode_operand(form->source, bits, flags_for(form, form->source)));
    if (form->flags & INTEGRAL)
      value.nearest = round_to_integer(value.nearest, form->rounding);
    if (!is_float(type))
      return float_to_integer(form, value.nearest);
  } else {
    s128 integer = integer_value(form->source, bits);
    if (!is_float(type))
      return saturate(type, integer);
    value.nearest = is_signed(form->source) ? (f64)(s64)integer : (f64)(u64)integer;
    value.error = bits_of(form->source) == 64 ? (s64)(integer - (s128)value.nearest) : 0;
  }
  return encode_result(type, value, form->rounding, flags_for(form, type));
}

OPERATION(cvt) {
  FOR_LANES(lane, lanes) {
    Site site = {warp, lane};
    u64 result = convert(&in->form, operand64(site, 1));
    if (is_pair(in->form.type))
      result = result << 16 | convert(&in->form, operand64(site, 2));
    set_operand(site, 0, result);
  }
}

// The common cases that need no rounding. A register may be wider than the type that it gets.
LANEWISE(cvt_integer, 64, u64, u64, u64, extend(in->form.type, extend(in->form.source, a)))
LANEWISE(cvt_u64_u32, 64, u32, u32, u32, a)
LANEWISE(cvt_s64_s32, 64, s32, s32, s32, (s64)a)
LANEWISE(cvt_f32_f16, 32, u32, u32, u32, bits_f32(half_to_float(a)))
LANEWISE(cvt_f32_bf16, 32, u32, u32, u32, a << 16)
