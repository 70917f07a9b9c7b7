// The rules of Elementwise.td, Reductions.td, Contractions.td and Quantisation.td.

#include "Rules.h"

#include <cmath>

using namespace mlir;

namespace rabbet {

//===--- Elementwise ------------------------------------------------------------------------===//

static LogicalResult checkSameShape(const Inference &op) {
  for (const Tensor &operand : op.operands)
    if (operand.shape != op.operands[0].shape)
      return op.refuse("elementwise.same-shape", "Broadcast or reshape them to one shape.")
             << "the shapes " << op.operands[0].shape << " and " << operand.shape << " differ";
  return success();
}

static LogicalResult checkSameType(const Inference &op) {
  return success(succeeded(op.checkSameDtype("elementwise.same-dtype", op.operands)) &&
                 succeeded(checkSameShape(op)));
}

static LogicalResult checkComputable(const Inference &op) {
  return op.checkDomain("op.narrow-dtype", op.operands[0].dtype, Domain::Everything);
}

LogicalResult inferElementwise(Inference &op, Domain domain) {
  if (failed(checkSameType(op)) ||
      failed(op.checkDomain("elementwise.dtype", op.operands[0].dtype, domain)))
    return failure();
  op.results.push_back(op.operandTypes[0]);
  return success();
}

LogicalResult inferCompare(Inference &op) {
  if (failed(op.checkChoice("predicate", {"eq", "ne", "lt", "le", "gt", "ge"})) ||
      failed(checkSameType(op)) || failed(checkComputable(op)))
    return failure();
  return op.give(op.operands[0].shape, op.boolType());
}

LogicalResult inferSelect(Inference &op) {
  if (op.operands[0].dtype != op.boolType())
    return op.refuse("select.condition-dtype", "Compare it with zero first.")
           << "the condition is " << op.operands[0].dtype << ", not bool";
  if (failed(op.checkSameDtype("select.same-dtype", ArrayRef(op.operands).drop_front())) ||
      failed(checkSameShape(op)))
    return failure();
  return op.give(op.operands[1]);
}

LogicalResult inferCast(Inference &op) { return op.give(op.operands[0].shape, op.type("dtype")); }

LogicalResult inferBitcast(Inference &op) {
  Type from = op.operands[0].dtype, to = op.type("dtype");
  if (failed(op.checkDtype(to)))
    return failure();
  if (from == op.boolType() || from.getIntOrFloatBitWidth() != to.getIntOrFloatBitWidth())
    return op.refuse("bitcast.dtype", "Choose a dtype of the same width, other than bool.")
           << "it cannot read " << from << " as " << to;
  return op.give(op.operands[0].shape, to);
}

//===--- Reductions -------------------------------------------------------------------------===//

static Shape without(const Shape &shape, ArrayRef<int64_t> axes) {
  Shape kept;
  for (auto [axis, extent] : llvm::enumerate(shape))
    if (!llvm::is_contained(axes, int64_t(axis)))
      kept.push_back(extent);
  return kept;
}

static LogicalResult checkAxis(const Inference &op) {
  return op.checkAxes(op.integer("axis"), op.operands[0].rank());
}

LogicalResult inferReduce(Inference &op) {
  const Tensor &input = op.operands[0];
  if (failed(op.checkKind({"sum", "prod", "max", "min"})) ||
      failed(op.checkAxes(op.integers("axes"), input.rank())))
    return failure();
  return op.give(without(input.shape, op.integers("axes")), input.dtype);
}

LogicalResult inferArgReduce(Inference &op) {
  if (failed(op.checkKind({"max", "min"})) || failed(checkAxis(op)))
    return failure();
  const Shape &shape = op.operands[0].shape;
  int64_t axis = op.integer("axis");
  if (shape[axis] == 0)
    return op.refuse("arg_reduce.empty-axis", "Pad the axis to at least one element.")
           << "axis " << axis << " is empty, so no position is the answer";
  return op.give(without(shape, axis), op.int64Type());
}

LogicalResult inferScan(Inference &op) {
  if (failed(op.checkKind({"sum", "prod", "max", "min"})) || failed(checkAxis(op)))
    return failure();
  return op.give(op.operands[0]);
}

LogicalResult inferSort(Inference &op) {
  if (op.attributes.contains("first") &&
      (op.integer("first") < 1 || op.integer("first") > INT32_MAX))
    return op.refuse("sort.first", "Leave it out to sort everything.")
           << "first is " << op.integer("first");
  if (failed(checkComputable(op)) || failed(checkAxis(op)) || failed(op.give(op.operands[0])))
    return failure();
  return op.give(op.operands[0].shape, op.int64Type());
}

LogicalResult inferCompact(Inference &op) {
  const Tensor &mask = op.operands[0];
  if (mask.dtype != op.boolType() || mask.rank() == 0)
    return op.refuse("compact.mask", "Compare it with zero, or reshape it, first.")
           << "it takes rows of bools, not " << op.operandTypes[0];
  Shape shape = mask.shape;
  shape.back() = op.extents("count")[0];
  return op.give(shape, op.int64Type());
}

LogicalResult inferSuppress(Inference &op) {
  const Tensor &edges = op.operands[0], &eligible = op.operands[1];
  const Tensor &overlap = op.operands[2], &most = op.operands[3];
  if (!edges.dtype.isF32() || eligible.dtype != op.boolType() || !overlap.dtype.isF32() ||
      most.dtype != op.int64Type())
    return op.refuse("suppress.dtype", "Cast the operands.")
           << "it takes float32, bool, float32 and int64";
  int64_t axis = eligible.rank() - 1;
  if (axis < 0 || edges.rank() != axis + 2 || edges.shape[axis] != 4 ||
      without(edges.shape, axis) != eligible.shape ||
      overlap.shape != without(eligible.shape, axis) || most.shape != overlap.shape)
    return op.refuse("suppress.shape", "Broadcast or reshape the operands.")
           << "the shapes are not [rows..., 4, n], [rows..., n], [rows...] and [rows...]";
  return op.give(eligible);
}

LogicalResult inferSoftmax(Inference &op) {
  if (failed(op.checkDomain("softmax.dtype", op.operands[0].dtype, Domain::Floats)) ||
      failed(checkAxis(op)))
    return failure();
  return op.give(op.operands[0]);
}

LogicalResult inferNormalize(Inference &op) {
  if (failed(op.checkDomain("normalize.dtype", op.operands[0].dtype, Domain::Floats)) ||
      failed(checkAxis(op)))
    return failure();
  if (!std::isfinite(op.real("epsilon")) || op.real("epsilon") < 0)
    return op.refuse("normalize.epsilon", "A usual value is 1e-5.")
           << "epsilon is negative, or not finite";
  return op.give(op.operands[0]);
}

//===--- Contractions and windows -----------------------------------------------------------===//

/// Adds the result, each of whose elements combines `product(terms)` terms.
static LogicalResult giveCombined(Inference &op, const Shape &shape, ShapeRef terms) {
  bool accumulates = op.attributes.contains("accumulator");
  if (failed(op.give(shape, accumulates ? op.type("accumulator") : op.operands[0].dtype)))
    return failure();
  double work = 1;
  for (ShapeRef extents : {ShapeRef(shape), terms})
    for (const Extent &extent : extents)
      work *= std::max(extent.measure().weight, 1.0);
  if (work > kMaxWork)
    return op.refuse("contraction.work-limit", "Work on smaller pieces.")
           << "it combines more than 2^56 terms";
  return success();
}

static bool isFloat8(Type dtype) { return isNarrow(dtype) && isa<FloatType>(dtype); }

static LogicalResult checkFactors(const Inference &op, StringRef sameRule, StringRef domainRule) {
  Type lhs = op.operands[0].dtype, rhs = op.operands[1].dtype;
  if (!op.attributes.contains("accumulator"))
    return success(succeeded(op.checkSameDtype(sameRule, op.operands)) &&
                   succeeded(op.checkDomain(domainRule, lhs, Domain::Numbers)));
  Type total = op.type("accumulator");
  if ((total.isSignlessInteger(32) && lhs.isInteger(8) && rhs.isInteger(8)) ||
      (total.isF32() && isFloat8(lhs) && isFloat8(rhs)))
    return success();
  return op.refuse("accumulator.dtype", "Leave it out, and cast the operands.")
         << "it cannot sum products of " << lhs << " and " << rhs << " in " << total;
}

LogicalResult inferMatmul(Inference &op) {
  const Tensor &lhs = op.operands[0], &rhs = op.operands[1];
  if (failed(checkFactors(op, "matmul.same-dtype", "matmul.dtype")))
    return failure();
  if (lhs.rank() < 2 || rhs.rank() < 2)
    return op.refuse("matmul.rank", "Reshape a vector to one row or one column.")
           << "it multiplies matrices, but the ranks are " << lhs.rank() << " and " << rhs.rank();
  Shape lhsBatch = ShapeRef(lhs.shape).drop_back(2), rhsBatch = ShapeRef(rhs.shape).drop_back(2);
  if (!rhsBatch.empty() && lhsBatch != rhsBatch)
    return op.refuse("matmul.batch-dims", "Broadcast them to one batch.")
           << "the batches " << lhsBatch << " and " << rhsBatch << " differ";
  const Extent &columns = lhs.shape.back(), &rows = rhs.shape[rhs.rank() - 2];
  if (columns != rows)
    return op.refuse("matmul.contracting-dims", "One of them may need transposing.")
           << "lhs has " << columns << " columns, but rhs has " << rows << " rows";
  Shape shape = lhs.shape;
  shape.back() = rhs.shape.back();
  return giveCombined(op, shape, columns);
}

/// Replaces each of `extents` by the number of places that the window takes along it.
static LogicalResult slideWindow(const Inference &op, MutableArrayRef<Extent> extents,
                                 ShapeRef window) {
  ArrayRef<int64_t> strides = op.integers("strides"), dilations = op.integers("dilations");
  size_t rank = extents.size();
  if (window.size() != rank || strides.size() != rank || dilations.size() != rank)
    return op.refuse("window.rank", "Give one entry for each of those dimensions.")
           << "the window slides along " << int64_t(rank) << " dimensions, but has "
           << int64_t(window.size()) << " sizes, " << int64_t(strides.size()) << " strides and "
           << int64_t(dilations.size()) << " dilations";
  for (auto [extent, size, stride, dilation] : llvm::zip(extents, window, strides, dilations)) {
    if (size.provablyBelow(1) || stride < 1 || dilation < 1)
      return op.refuse("window.positive", "Each must be at least 1.")
             << "a window has size " << size << ", stride " << stride << " and dilation "
             << dilation;
    Extent span = (size - 1) * dilation + 1;
    if (span != 1 && extent.provablyBelow(span))
      return op.refuse("window.fits", "Pad the input, or use a smaller window.")
             << "a window that spans " << span << " does not fit in an extent of " << extent;
    extent = (extent - span).floorDiv(stride) + 1;
  }
  return success();
}

LogicalResult inferConv(Inference &op) {
  const Tensor &input = op.operands[0], &weight = op.operands[1];
  if (failed(checkFactors(op, "conv.same-dtype", "conv.dtype")))
    return failure();
  if (input.rank() < 3 || input.rank() > 5 || weight.rank() != input.rank())
    return op.refuse("conv.rank", "Each has two dimensions besides the one to three spatial ones.")
           << "the input has rank " << input.rank() << " and the weight rank " << weight.rank();

  int64_t groups = op.integer("groups");
  const Extent &outputs = weight.shape[0];
  if (groups < 1 || outputs.floorDiv(groups) * groups != outputs)
    return op.refuse("conv.groups", "Choose a number of groups that divides them.")
           << outputs << " output channels do not split into " << groups << " groups";
  bool channelsLast = op.flag("channels_last");
  Shape shape = input.shape;
  Extent &channels = channelsLast ? shape.back() : shape[1];
  if (channels != weight.shape[1] * groups)
    return op.refuse("conv.channels", "The weight is [outputs, channels / groups, window...].")
           << "the input has " << channels << " channels, but the weight reads " << weight.shape[1]
           << " in each of " << groups << " groups";
  channels = outputs;

  auto spatial = MutableArrayRef(shape).slice(channelsLast ? 1 : 2, input.rank() - 2);
  if (failed(slideWindow(op, spatial, ShapeRef(weight.shape).drop_front(2))))
    return failure();
  return giveCombined(op, shape, ShapeRef(weight.shape).drop_front());
}

LogicalResult inferPool(Inference &op) {
  Shape shape = op.operands[0].shape;
  Shape window(op.integers("window").begin(), op.integers("window").end());
  if (failed(op.checkKind({"sum", "max", "min"})) || failed(slideWindow(op, shape, window)))
    return failure();
  return giveCombined(op, shape, window);
}

LogicalResult inferAttention(Inference &op) {
  ArrayRef<Tensor> floats = op.operands;
  if (floats.size() > 3 && floats.back().dtype.isInteger(1))
    floats = floats.drop_back();
  // Halves are scored in f32, so their bias may be one.
  bool hasWideBias = floats.size() == 4 && floats[3].dtype.isF32() &&
                     (floats[0].dtype.isF16() || floats[0].dtype.isBF16());
  if (failed(op.checkSameDtype("attention.same-dtype", floats.drop_back(hasWideBias))) ||
      failed(op.checkDomain("attention.dtype", op.operands[0].dtype, Domain::Floats)))
    return failure();
  for (const Tensor &operand : op.operands)
    if (operand.rank() != 4)
      return op.refuse("attention.rank", "Reshape it to [batch, heads, length, depth].")
             << "an operand has rank " << operand.rank() << ", not 4";

  const Shape &query = op.operands[0].shape, &key = op.operands[1].shape;
  const Shape &value = op.operands[2].shape;
  if (query[0] != key[0])
    return op.refuse("attention.batch", "Broadcast them to one batch.")
           << "the query has a batch of " << query[0] << ", and the key of " << key[0];
  if (query[1].floorDiv(key[1]) * key[1] != query[1])
    return op.refuse("attention.heads", "Each key head serves equally many query heads.")
           << key[1] << " key heads do not divide " << query[1] << " query heads";
  if (query[3] != key[3])
    return op.refuse("attention.depth", "Pass the key as [batch, heads, length, depth].")
           << "the query has depth " << query[3] << ", and the key " << key[3];
  if (ShapeRef(key).drop_back() != ShapeRef(value).drop_back())
    return op.refuse("attention.values", "Give one value for each key.")
           << "the key is " << key << ", but the value is " << value;
  Shape scores = {query[0], query[1], query[2], key[2]};
  if (floats.size() > 4)
    return op.refuse("attention.bias", "Add them.") << "there are two biases";
  for (const Tensor &mask : ArrayRef<Tensor>(op.operands).drop_front(3))
    if (mask.shape != scores)
      return op.refuse("attention.bias", "Broadcast it.")
             << "the scores are " << scores << ", but the "
             << (mask.dtype.isInteger(1) ? "mask" : "bias") << " is " << mask.shape;
  if (!std::isfinite(op.real("scale")))
    return op.refuse("attention.scale", "The usual value is 1 / sqrt(depth).")
           << "the scale is not finite";
  return giveCombined(op, {query[0], query[1], query[2], value[3]}, {key[2], key[3]});
}

//===--- Quantisation -----------------------------------------------------------------------===//

static LogicalResult checkScales(const Inference &op) {
  const Shape &shape = op.operands[0].shape, &scales = op.operands[1].shape;
  int64_t block = op.attributes.contains("block") ? op.integer("block") : 1;
  if (block < 1 || block > INT32_MAX)
    return op.refuse("scale.block", "A usual value is 32.") << "the block is " << block;
  auto covers = [&](const Extent &count, const Extent &extent) {
    return count == 1 || count == extent || count == (extent + (block - 1)).floorDiv(block);
  };
  if (!scales.empty() &&
      !std::equal(scales.begin(), scales.end(), shape.begin(), shape.end(), covers))
    return op.refuse("scale.shape", "Reshape the scale to the input's rank.")
           << "scales of shape " << scales << " do not cover " << shape << " in blocks of " << block;
  if (op.operands.size() == 3 && op.operands[2].shape != scales)
    return op.refuse("scale.zero-shape", "Broadcast them to one shape.")
           << "the scale is " << scales << ", but the zero point is " << op.operands[2].shape;
  return success();
}

static bool isIntegerOfUpTo(Type dtype, unsigned bits) {
  return dtype.isInteger() && !dtype.isInteger(1) && dtype.getIntOrFloatBitWidth() <= bits;
}

LogicalResult inferDequantize(Inference &op) {
  const Tensor &input = op.operands[0];
  Type scale = op.operands[1].dtype;
  bool isReal = scale.isF16() || scale.isBF16() || scale.isF32();
  if (isIntegerOfUpTo(input.dtype, 32) ? !isReal && !scale.isSignlessInteger(32)
                                       : !isReal || !isFloat8(input.dtype))
    return op.refuse("dequantize.dtype", "Convert them with astype (rabbet.cast).")
           << "it cannot scale " << input.dtype << " by " << scale;
  if (op.operands.size() == 3 &&
      failed(op.checkSameDtype("dequantize.same-dtype", {input, op.operands[2]})))
    return failure();
  Type result = isReal ? Float32Type::get(op.context) : scale;
  return failed(checkScales(op)) ? failure() : op.give(input.shape, result);
}

LogicalResult inferQuantize(Inference &op) {
  const Tensor &input = op.operands[0];
  Type scale = op.operands[1].dtype, zero = op.operands[2].dtype;
  if (!input.dtype.isF32() || !scale.isF32() || !isIntegerOfUpTo(zero, 16))
    return op.refuse("quantize.dtype", "Convert them with astype (rabbet.cast).")
           << "it cannot quantise " << input.dtype << " by " << scale << " to " << zero;
  return failed(checkScales(op)) ? failure() : op.give(input.shape, zero);
}

} // namespace rabbet
