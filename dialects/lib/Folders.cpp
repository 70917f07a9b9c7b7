// Each identity holds for infinities, NaN and both zeros, and none reads a resource.
//
// A driver may fold an op that nothing has verified, and MLIR's assertions abort the process. So
// operands, attributes and types are reached only through the functions at the top, which give
// null for what is not there.

#include "Folders.h"
#include "Attributes.h"

#include "mlir/IR/BuiltinTypes.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;

namespace rabbet {

static Value operand(Operation *op, unsigned position = 0) {
  return op && position < op->getNumOperands() ? op->getOperand(position) : Value();
}

static RankedTensorType tensorOf(Value value) {
  return value ? dyn_cast<RankedTensorType>(value.getType()) : RankedTensorType();
}

static Type dtypeOf(Value value) {
  return tensorOf(value) ? tensorOf(value).getElementType() : Type();
}

static ArrayRef<int64_t> integers(Operation *op, StringRef name) {
  auto attribute = op->getAttrOfType<DenseI64ArrayAttr>(name);
  return attribute ? attribute.asArrayRef() : ArrayRef<int64_t>();
}

static bool areZero(Operation *op, StringRef name) {
  auto attribute = op->getAttrOfType<ShapeAttr>(name);
  return attribute && llvm::all_of(attribute.getExtents(), [](const Extent &n) { return n == 0; });
}

/// The op that makes `value`, if it has this name.
static Operation *producer(Value value, StringRef name) {
  Operation *op = value ? value.getDefiningOp() : nullptr;
  return op && op->getName().getStringRef() == name ? op : nullptr;
}

/// The op that makes the first operand, if it is another of the same kind.
static Operation *sameBefore(Operation *op) {
  Operation *inner = producer(operand(op), op->getName().getStringRef());
  return operand(inner) && operand(inner) != operand(op) ? inner : nullptr;
}

static DenseIntOrFPElementsAttr inlineConstant(Value value) {
  Operation *op = producer(value, "rabbet.constant");
  return op ? op->getAttrOfType<DenseIntOrFPElementsAttr>("value") : nullptr;
}

/// The one number that fills a constant or its broadcast.
static Attribute splat(Value value) {
  Operation *broadcast = producer(value, "rabbet.broadcast");
  DenseIntOrFPElementsAttr elements = inlineConstant(broadcast ? operand(broadcast) : value);
  return elements && elements.isSplat() ? elements.getSplatValue<Attribute>() : Attribute();
}

/// `value`, if it can stand for the result of `op`.
static OpFoldResult replacement(Operation *op, Value value) {
  bool fits = value && value != op->getResult(0) && value.getType() == op->getResult(0).getType();
  return fits ? value : OpFoldResult();
}

/// Makes `op` read what `inner`, its producer, reads.
static OpFoldResult skip(Operation *op, Operation *inner) {
  op->setOperand(0, operand(inner));
  return op->getResult(0);
}

//===--- Constants --------------------------------------------------------------------------===//

OpFoldResult foldConstant(Operation *op) {
  Attribute value = op->getAttr("value");
  return value ? value : UnitAttr::get(op->getContext()); // MLIR asserts that a constant folds.
}

OpFoldResult foldExtent(Operation *op) {
  auto extent = op->getAttrOfType<ExtentAttr>("value");
  std::optional<int64_t> value = extent ? extent.getValue().asConstant() : std::nullopt;
  auto type = RankedTensorType::get({}, IntegerType::get(op->getContext(), 64));
  if (!value || op->getResult(0).getType() != type)
    return {};
  return DenseElementsAttr::get(type, *value);
}

//===--- Elementwise ------------------------------------------------------------------------===//

OpFoldResult foldInvolution(Operation *op) { return replacement(op, operand(sameBefore(op))); }

/// Whether `number`, as the right operand, leaves the left as it is.
static bool isNeutral(StringRef kind, Attribute number) {
  if (auto real = dyn_cast_or_null<FloatAttr>(number)) {
    APFloat value = real.getValue();
    return llvm::StringSwitch<bool>(kind)
        .Case("add", value.isNegZero()) // -0.0 + 0.0 is 0.0
        .Case("sub", value.isPosZero())
        .Cases({"mul", "div", "pow"}, value.isExactlyValue(1))
        .Case("max", value.isNegInfinity())
        .Case("min", value.isPosInfinity())
        .Default(false);
  }
  auto integer = dyn_cast_or_null<IntegerAttr>(number);
  if (!integer)
    return false;
  APInt value = integer.getValue();
  bool isBool = value.getBitWidth() == 1;
  return llvm::StringSwitch<bool>(kind)
      .Cases({"add", "sub", "or", "xor", "shift_left", "shift_right"}, value.isZero())
      .Cases({"mul", "div", "pow"}, value.isOne())
      .Case("and", value.isAllOnes())
      .Case("max", isBool && value.isZero())
      .Case("min", isBool && value.isOne())
      .Default(false);
}

static bool isAbsorbing(StringRef kind, Attribute number) {
  auto integer = dyn_cast_or_null<IntegerAttr>(number);
  return integer && integer.getValue().isZero() && (kind == "mul" || kind == "and");
}

OpFoldResult foldBinary(Operation *op) {
  StringRef kind = op->getName().stripDialect();
  Value lhs = operand(op, 0), rhs = operand(op, 1);
  bool isIdempotent = kind == "max" || kind == "min" || kind == "and" || kind == "or";
  bool commutes = isIdempotent || kind == "add" || kind == "mul" || kind == "xor";
  Attribute left = splat(lhs), right = splat(rhs);
  if ((isIdempotent && lhs == rhs) || isNeutral(kind, right) || isAbsorbing(kind, left))
    return replacement(op, lhs);
  if ((commutes && isNeutral(kind, left)) || isAbsorbing(kind, right))
    return replacement(op, rhs);
  return {};
}

OpFoldResult foldSelect(Operation *op) {
  Value condition = operand(op, 0), onTrue = operand(op, 1), onFalse = operand(op, 2);
  if (op->getNumOperands() != 3)
    return {};
  if (onTrue == onFalse)
    return replacement(op, onTrue);
  if (auto decided = dyn_cast_or_null<IntegerAttr>(splat(condition)))
    return replacement(op, decided.getValue().isZero() ? onFalse : onTrue);
  Value opposite = operand(producer(condition, "rabbet.not"));
  if (!opposite || opposite == condition)
    return {};
  op->setOperands({opposite, onFalse, onTrue});
  return op->getResult(0);
}

/// Whether `to` holds every value of `from`, and casts onward by the same rules. An integer held in
/// a float does not: from there it would saturate where it used to wrap.
static bool widens(Type from, Type to) {
  if (!from || !to || !from.isIntOrFloat() || !to.isIntOrFloat())
    return false;
  if (from.isInteger(1))
    return true;
  bool keepsSign = from.isUnsignedInteger() || !to.isUnsignedInteger();
  return isa<FloatType>(from) == isa<FloatType>(to) && keepsSign &&
         from.getIntOrFloatBitWidth() < to.getIntOrFloatBitWidth();
}

OpFoldResult foldCast(Operation *op) {
  Operation *inner = sameBefore(op);
  if (inner && widens(dtypeOf(operand(inner)), dtypeOf(operand(op))))
    return skip(op, inner);
  return foldIdentity(op);
}

//===--- Movement ---------------------------------------------------------------------------===//

OpFoldResult foldIdentity(Operation *op) { return replacement(op, operand(op)); }

OpFoldResult foldBroadcast(Operation *op) {
  if (OpFoldResult same = foldIdentity(op))
    return same;
  Operation *inner = sameBefore(op);
  return inner ? skip(op, inner) : OpFoldResult();
}

OpFoldResult foldReshape(Operation *op) {
  if (OpFoldResult folded = foldBroadcast(op))
    return folded;
  // Any other constant would be stored twice, for as long as the context lives.
  DenseIntOrFPElementsAttr elements = inlineConstant(operand(op));
  RankedTensorType type = tensorOf(op->getResult(0));
  if (!elements || !elements.isSplat() || !type || !type.hasStaticShape() ||
      type.getElementType() != elements.getElementType())
    return {};
  return elements.resizeSplat(type);
}

OpFoldResult foldTranspose(Operation *op) {
  ArrayRef<int64_t> outer = integers(op, "permutation");
  if (llvm::is_sorted(outer))
    return foldIdentity(op);
  Operation *inner = sameBefore(op);
  if (!inner)
    return {};
  ArrayRef<int64_t> first = integers(inner, "permutation");
  SmallVector<int64_t> both;
  for (int64_t axis : outer) {
    if (uint64_t(axis) >= first.size())
      return {};
    both.push_back(first[axis]);
  }
  op->setAttr("permutation", DenseI64ArrayAttr::get(op->getContext(), both));
  return skip(op, inner);
}

/// The axes of a `reverse` that may have more than one element, as a mask.
static std::optional<uint64_t> reversedAxes(Operation *op) {
  RankedTensorType type = tensorOf(operand(op));
  uint64_t mask = 0;
  for (int64_t axis : integers(op, "axes")) {
    if (!type || axis < 0 || axis >= std::min<int64_t>(type.getRank(), 64))
      return std::nullopt;
    mask |= uint64_t(type.getDimSize(axis) != 1) << axis;
  }
  return mask;
}

OpFoldResult foldReverse(Operation *op) {
  std::optional<uint64_t> axes = reversedAxes(op);
  if (axes == 0u || splat(operand(op)))
    return foldIdentity(op);
  Operation *inner = sameBefore(op);
  return axes && inner && axes == reversedAxes(inner) ? foldInvolution(op) : OpFoldResult();
}

/// Only a slice that has no bound left to check may go.
OpFoldResult foldSlice(Operation *op) {
  RankedTensorType type = tensorOf(operand(op));
  if (!type || !areZero(op, "starts"))
    return {};
  for (auto [size, stride] : llvm::zip(type.getShape(), integers(op, "strides")))
    if (stride != 1 && size != 1)
      return {};
  return foldIdentity(op);
}

OpFoldResult foldPad(Operation *op) {
  bool spreads = llvm::any_of(integers(op, "interior"), [](int64_t gap) { return gap != 0; });
  return !spreads && areZero(op, "low") && areZero(op, "high") ? foldIdentity(op) : OpFoldResult();
}

} // namespace rabbet
