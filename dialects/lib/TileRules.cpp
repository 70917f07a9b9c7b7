// The rules of Tiles.td.

#include "Ops.h"
#include "Rules.h"

using namespace mlir;

namespace rabbet {

constexpr int64_t kLongestStep = 1 << 30;

static ArrayRef<int64_t> updatesOf(TiledOp op) {
  return op.getUpdates().value_or(ArrayRef<int64_t>());
}

static LogicalResult verifyInTiled(Operation *op) {
  if (!isa_and_nonnull<TiledOp, TilesOp, StepsOp>(op->getParentOp()))
    return refuse(op, "tiled.placement", "Move it into the body of a rabbet.tiled.")
           << "it is not among the loops of a kernel";
  return verifyPlacement(op);
}

LogicalResult TiledOp::verify() {
  if (failed(checkTensors(*this, getOperandTypes())) ||
      failed(checkTensors(*this, getResultTypes())))
    return failure();
  if ((*this)->getParentOfType<TiledOp>())
    return refuse(*this, "tiled.placement", "Call it outside, or share a Python function.")
           << "one kernel is inside another";

  ArrayRef<int64_t> updates = updatesOf(*this);
  int64_t fresh = int64_t(getNumResults()) - int64_t(updates.size());
  bool fits = getNumResults() > 0 && fresh >= 0;
  for (auto [number, position] : llvm::enumerate(updates))
    fits = fits && position >= 0 && position < getNumOperands() &&
           llvm::count(updates, position) == 1 &&
           getOperand(position).getType() == getResult(fresh + number).getType();
  if (!fits)
    return refuse(*this, "tiled.updates", "List the new results, then the updated operands.")
           << "it has no result, or the last ones are not those of updates";

  SmallVector<Type> buffers(getOperandTypes());
  llvm::append_range(buffers, getResults().take_front(fresh).getTypes());
  for (Type &type : buffers)
    type = BufferType::get(getContext(), cast<RankedTensorType>(type));
  TypeRange taken = getBodyRegion().getArgumentTypes();
  if (taken != TypeRange(buffers))
    return refuse(*this, "tiled.arguments", "Correct the block's arguments.")
           << "the body takes " << taken << ", but is given " << TypeRange(buffers);
  return verifyPlacement(*this);
}

SmallVector<StringRef, 2> loopSymbols(Operation *op) {
  if (!isa<TilesOp, StepsOp>(op))
    return {};
  SmallVector<StringRef, 2> names;
  for (StringRef attribute : {"start", "size"})
    if (auto name = op->getAttrOfType<StringAttr>(attribute))
      names.push_back(name);
  return names;
}

LogicalResult verifyLoopOp(Operation *op) {
  SmallVector<StringRef> names;
  for (Operation *outer = op; outer; outer = outer->getParentOp())
    llvm::append_range(names, loopSymbols(outer));
  for (StringRef name : loopSymbols(op))
    if (name.empty() || !isText(name) || llvm::count(names, name) > 1)
      return refuse(op, "loop.symbols", "Choose a new name.")
             << "a symbol is empty, is not UTF-8, or is already bound";
  if (op->getRegion(0).getNumArguments() != 0)
    return refuse(op, "loop.symbols", "Use its symbols.") << "the body takes values";
  auto step = op->getAttrOfType<IntegerAttr>("step");
  if (step && (step.getInt() < 1 || step.getInt() > kLongestStep))
    return refuse(op, "loop.step", "Give a size from 1 to 2^30, or leave it to the schedule.")
           << "a tile cannot have the size " << step.getInt();
  return verifyInTiled(op);
}

LogicalResult LocalOp::verify() {
  return failure(failed(verifyInTiled(*this)) || failed(checkTensors(*this, getType().getTensor())));
}

template <typename Access> static LogicalResult verifyAccess(Access op, Type type) {
  RankedTensorType whole = op.getBuffer().getType().getTensor();
  if (failed(verifyInTiled(op)) || failed(checkTensors(op, {type, whole})))
    return failure();
  auto tile = cast<RankedTensorType>(type);
  size_t rank = whole.getRank();
  if (size_t(tile.getRank()) != rank || op.getStartsAttr().getExtents().size() != rank ||
      op.getStrides().size() != rank)
    return refuse(op, "access.rank", "Give each one entry for each dimension.")
           << "its tensor, starts and strides must have the buffer's rank, " << int64_t(rank);
  for (int64_t stride : op.getStrides())
    if (stride < 1 || stride > kLongestStep)
      return refuse(op, "access.strides", "Reverse the tile itself, with flip.")
             << "it has the stride " << stride;
  if (tile.getElementType() != whole.getElementType())
    return refuse(op, "access.dtype", "Convert it with astype (rabbet.cast).")
           << "the tile is " << tile.getElementType() << ", but the buffer holds "
           << whole.getElementType();
  return success();
}

LogicalResult ReadOp::verify() { return verifyAccess(*this, getType()); }

LogicalResult WriteOp::verify() {
  if (failed(verifyAccess(*this, getTile().getType())))
    return failure();
  auto argument = dyn_cast<BlockArgument>(getBuffer());
  auto tiled = argument ? dyn_cast<TiledOp>(argument.getOwner()->getParentOp()) : nullptr;
  if (tiled && argument.getArgNumber() < tiled.getNumOperands() &&
      !llvm::is_contained(updatesOf(tiled), argument.getArgNumber()))
    return refuse(*this, "write.writable", "Write to a result, or name this argument in updates.")
           << "it writes to argument " << int64_t(argument.getArgNumber()) << ", which is read-only";
  return success();
}

} // namespace rabbet
