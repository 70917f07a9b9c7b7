// The rules of Movement.td.

#include "Rules.h"

#include "mlir/IR/BuiltinTypes.h"

using namespace mlir;

namespace rabbet {

LogicalResult inferConstant(Inference &op) {
  Attribute value = op.attributes.get("value");
  if (!isa<DenseIntOrFPElementsAttr, DenseResourceElementsAttr>(value) ||
      !cast<ElementsAttr>(value).getShapedType().hasStaticShape())
    return op.refuse("constant.value", "Write, for example, dense<1.0> : tensor<2x3xf32>.")
           << "the value is not a dense tensor of numbers with a static shape";
  Tensor tensor;
  if (failed(op.read(cast<ElementsAttr>(value).getType(), tensor)))
    return failure();
  return op.give(tensor);
}

LogicalResult inferIota(Inference &op) {
  if (op.type("dtype") == op.boolType())
    return op.refuse("iota.dtype", "Count in an integer dtype.") << "it cannot count in bool";
  if (failed(op.checkDomain("iota.dtype", op.type("dtype"), Domain::Everything)))
    return failure();
  return op.give(op.extents("size"), op.type("dtype"));
}

LogicalResult inferExtent(Inference &op) { return op.give({}, op.int64Type()); }

LogicalResult inferBroadcast(Inference &op) {
  const Tensor &input = op.operands[0];
  Shape shape = op.extents("shape");
  if (shape.size() < input.shape.size())
    return op.refuse("broadcast.rank", "Use reshape to drop dimensions.")
           << "it cannot broadcast " << input.shape << " to " << shape << ", of lower rank";
  for (auto [from, to] : llvm::zip(input.shape, ShapeRef(shape).take_back(input.rank())))
    if (from != to && from != 1)
      return op.refuse("broadcast.extents", "Shapes align at the end, and only a 1 can stretch.")
             << "it cannot broadcast " << input.shape << " to " << shape << ", as " << from
             << " is not " << to;
  return op.give(shape, input.dtype);
}

LogicalResult inferReshape(Inference &op) {
  const Tensor &input = op.operands[0];
  Shape shape = op.extents("shape");
  if (failed(op.give(shape, input.dtype)))
    return failure();
  if (product(input.shape) != product(shape))
    return op.refuse("reshape.element-count", "Choose a shape with as many elements.")
           << input.shape << " has " << product(input.shape) << " elements, but " << shape
           << " has " << product(shape);
  return success();
}

LogicalResult inferTranspose(Inference &op) {
  const Tensor &input = op.operands[0];
  ArrayRef<int64_t> permutation = op.integers("permutation");
  if (permutation.size() != input.shape.size())
    return op.refuse("transpose.permutation", "List every axis once.")
           << "the permutation has " << int64_t(permutation.size()) << " axes, and the input "
           << input.rank();
  if (failed(op.checkAxes(permutation, input.rank())))
    return failure();
  Shape shape;
  for (int64_t axis : permutation)
    shape.push_back(input.shape[axis]);
  return op.give(shape, input.dtype);
}

LogicalResult inferReverse(Inference &op) {
  if (failed(op.checkAxes(op.integers("axes"), op.operands[0].rank())))
    return failure();
  return op.give(op.operands[0]);
}

LogicalResult inferSlice(Inference &op) {
  const Tensor &input = op.operands[0];
  Shape starts = op.extents("starts"), sizes = op.extents("sizes");
  ArrayRef<int64_t> strides = op.integers("strides");
  size_t rank = input.rank();
  if (starts.size() != rank || sizes.size() != rank || strides.size() != rank)
    return op.refuse("slice.rank", "Give one entry for each dimension.")
           << "starts, sizes and strides do not all have " << input.rank() << " entries";
  for (auto [extent, start, size, stride] : llvm::zip(input.shape, starts, sizes, strides)) {
    if (stride < 1)
      return op.refuse("slice.strides", "Use reverse to go backwards.")
             << "the stride " << stride << " is not positive";
    Extent last = start + (size - 1) * stride;
    double scale = size.measure().weight * (last.measure().weight + extent.measure().weight);
    if (last.isTooLarge() || (!size.asConstant() && scale > kMaxWork))
      return op.refuse("slice.limit", "Give its symbols fixed values.")
             << "the bounds of " << size << " elements from " << start << " would overflow";
    bool overruns = size.provablyAtLeast(1) && last.provablyAtLeast(extent);
    if (start.provablyBelow(0) || overruns)
      return op.refuse("slice.bounds", "Keep the slice inside the input.")
             << size << " elements from " << start << ", " << stride
             << " apart, do not fit in an extent of " << extent;
  }
  return op.give(sizes, input.dtype);
}

LogicalResult inferPad(Inference &op) {
  Tensor result = op.operands[0];
  if (op.operands[1].rank() != 0)
    return op.refuse("pad.scalar-value", "Reshape it to rank 0.")
           << "the value has shape " << op.operands[1].shape;
  if (failed(op.checkSameDtype("pad.same-dtype", op.operands)))
    return failure();
  Shape lows = op.extents("low"), highs = op.extents("high");
  ArrayRef<int64_t> interiors = op.integers("interior");
  size_t rank = result.rank();
  if (lows.size() != rank || highs.size() != rank || interiors.size() != rank)
    return op.refuse("pad.rank", "Give one entry for each dimension.")
           << "low, high and interior do not all have " << result.rank() << " entries";
  for (auto [extent, low, high, interior] : llvm::zip(result.shape, lows, highs, interiors)) {
    if (low.provablyBelow(0) || high.provablyBelow(0) || interior < 0)
      return op.refuse("pad.amounts", "Use slice to remove elements.")
             << "one of low " << low << ", high " << high << " and interior " << interior
             << " is negative";
    Extent spread = extent == 0 ? 0 : (extent - 1) * (Extent(interior) + 1) + 1;
    extent = low + spread + high;
  }
  return op.give(result);
}

LogicalResult inferConcat(Inference &op) {
  const Tensor &first = op.operands[0];
  int64_t axis = op.integer("axis");
  if (failed(op.checkSameDtype("concat.same-dtype", op.operands)) ||
      failed(op.checkAxes(axis, first.rank())))
    return failure();
  Shape shape = first.shape;
  Extent total = 0;
  for (const Tensor &input : op.operands) {
    if (input.rank() == first.rank())
      shape[axis] = input.shape[axis];
    if (input.shape != shape)
      return op.refuse("concat.other-dims", "Make them agree, or join along another axis.")
             << "the shapes " << first.shape << " and " << input.shape
             << " differ elsewhere than on axis " << axis;
    total = total + input.shape[axis];
  }
  shape[axis] = total;
  return op.give(shape, first.dtype);
}

/// Finds the shape of what `indices` select from the first operand.
static LogicalResult selectedShape(const Inference &op, ArrayRef<Tensor> indices, Shape &selected) {
  const Tensor &input = op.operands[0];
  const Shape &positions = indices.front().shape;
  for (const Tensor &index : indices) {
    if (failed(op.checkDomain("indexing.index-dtype", index.dtype, Domain::Integers)))
      return failure();
    if (index.shape != positions)
      return op.refuse("indexing.index-shapes", "Broadcast them to one shape.")
             << "the indices have shapes " << positions << " and " << index.shape;
  }
  int64_t batch = op.integer("batch_dims"), count = indices.size();
  if (batch < 0 || batch > input.rank() - count)
    return op.refuse("indexing.rank", "Use fewer indices.")
           << "an input of rank " << input.rank() << " cannot have " << batch
           << " batch dimensions and " << count << " indexed ones";
  if (ShapeRef(input.shape).take_front(batch) != ShapeRef(positions).take_front(batch))
    return op.refuse("indexing.batch-dims", "Broadcast the indices over the batch.")
           << input.shape << " and " << positions << " differ in their first " << batch
           << " extents";
  selected = positions;
  selected.insert(selected.end(), input.shape.begin() + batch + count, input.shape.end());
  return success();
}

LogicalResult inferGather(Inference &op) {
  Shape shape;
  if (failed(selectedShape(op, ArrayRef(op.operands).drop_front(), shape)))
    return failure();
  return op.give(shape, op.operands[0].dtype);
}

LogicalResult inferScatter(Inference &op) {
  Shape shape;
  if (failed(op.checkKind({"set", "sum", "prod", "max", "min"})) ||
      failed(op.checkSameDtype("scatter.same-dtype", ArrayRef(op.operands).take_front(2))) ||
      failed(selectedShape(op, ArrayRef(op.operands).drop_front(2), shape)))
    return failure();
  if (op.operands[1].shape != shape)
    return op.refuse("scatter.updates", "Broadcast the updates.")
           << "the indices select " << shape << ", but the updates are " << op.operands[1].shape;
  return op.give(op.operands[0]);
}

} // namespace rabbet
