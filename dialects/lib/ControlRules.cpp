// The rules of Control.td, and those that depend on where an operation stands in its module.

#include "Rules.h"

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Operation.h"
#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace rabbet {

static bool isNamed(Operation *op, StringRef name) { return op->getName().getStringRef() == name; }
static bool isOurs(Operation *op) { return isa_and_nonnull<RabbetDialect>(op->getDialect()); }

//===--- Regions ----------------------------------------------------------------------------===//

/// Checks both regions of an op, each of which must take `arguments`.
static LogicalResult checkRegions(const Inference &op, TypeRange arguments) {
  auto isWellFormed = [](Region *region) {
    return region->hasOneBlock() && !region->front().empty() &&
           isNamed(&region->front().back(), "rabbet.yield");
  };
  if (op.regions.size() != 2 || !llvm::all_of(op.regions, isWellFormed))
    return op.refuse("region.block", "Give each one block, and end it with rabbet.yield.")
           << "it needs two regions that yield";
  for (Region *region : op.regions) {
    TypeRange taken = region->getArgumentTypes();
    if (taken != arguments)
      return op.refuse("region.arguments", "Correct the block's arguments.")
             << "a region takes " << taken << ", but is given " << arguments;
  }
  return success();
}

static TypeRange yielded(Region *region) { return region->front().back().getOperandTypes(); }

static LogicalResult checkPredicate(const Inference &op, Type type) {
  Tensor predicate;
  if (failed(op.read(type, predicate)))
    return failure();
  if (predicate.dtype != op.boolType())
    return op.refuse("region.predicate-dtype", "Compare it with zero first.")
           << "the predicate is " << predicate.dtype << ", not bool";
  if (predicate.rank() != 0)
    return op.refuse("region.predicate", "Reduce it to rank 0, or use select (where).")
           << "the predicate has shape " << predicate.shape;
  return success();
}

LogicalResult inferCond(Inference &op) {
  if (failed(checkPredicate(op, op.operandTypes[0])) || failed(checkRegions(op, {})) ||
      failed(op.checkSameTypes("cond.branches", "cond.branches-dtype",
                               "Make both branches give the same types.", "one branch gives ",
                               yielded(op.regions[0]), ", and the other ", yielded(op.regions[1]))))
    return failure();
  llvm::append_range(op.results, yielded(op.regions[0]));
  return success();
}

LogicalResult inferWhileLoop(Inference &op) {
  if (failed(checkRegions(op, op.operandTypes)))
    return failure();
  TypeRange verdict = yielded(op.regions[0]);
  if (verdict.size() != 1)
    return op.refuse("while_loop.condition", "Give only the predicate.")
           << "the condition gives " << verdict;
  if (failed(checkPredicate(op, verdict[0])) ||
      failed(op.checkSameTypes(
          "while_loop.carried", "while_loop.carried-dtype",
          "A carried value keeps its type; pad one that grows to its final size.",
          "the body takes ", op.operandTypes, ", but gives ", yielded(op.regions[1]))))
    return failure();
  llvm::append_range(op.results, op.operandTypes);
  return success();
}

LogicalResult inferNothing(Inference &) { return success(); }

LogicalResult refuseDepth(Location location, StringRef opName) {
  return Refusal(location, opName, "region.depth", "Flatten some of the branches or loops.")
         << "regions nest more than " << int64_t(kMaxRegionDepth) << " deep";
}

static LogicalResult verifyDepth(Operation *op) {
  int depth = 0;
  for (Operation *outer = op; outer; outer = outer->getParentOp())
    if (isOurs(outer) && ++depth > kMaxRegionDepth)
      return refuseDepth(op->getLoc(), op->getName().getStringRef());
  return success();
}

//===--- Symbols and checks -----------------------------------------------------------------===//

static LogicalResult checkScalar(const Inference &op) {
  const Tensor &operand = op.operands[0];
  if (operand.dtype != op.int64Type())
    return op.refuse("scalar.dtype", "Convert it with astype (rabbet.cast).")
           << "it takes i64, not " << operand.dtype;
  if (operand.rank() != 0)
    return op.refuse("scalar.rank", "Reshape it to rank 0.")
           << "it takes one number, not the shape " << operand.shape;
  return success();
}

LogicalResult inferBind(Inference &op) {
  if (op.string("symbol").empty() || !isText(op.string("symbol")))
    return op.refuse("bind.name", "Give it a name such as \"count\".")
           << "the symbol is empty, or is not UTF-8";
  return checkScalar(op);
}

LogicalResult inferRequire(Inference &op) { return op.checkChoice("predicate", {"eq", "le"}); }

LogicalResult inferDim(Inference &op) {
  op.results.push_back(IndexType::get(op.context));
  return success();
}

LogicalResult inferCheckIndex(Inference &op) { return checkScalar(op); }

//===--- Symbols across a module ------------------------------------------------------------===//
//
// Most of the module is not yet verified when this runs, so nothing about it is taken on trust.

using Visitor = Extent::SymbolVisitor;

static Attribute encodingOf(Type type) {
  auto buffer = dyn_cast<BufferType>(type);
  auto tensor = buffer ? buffer.getTensor() : dyn_cast<RankedTensorType>(type);
  return tensor ? tensor.getEncoding() : Attribute();
}

static void forEachSymbol(Attribute attribute, Visitor visit) {
  for (const Extent &extent : extentsIn(attribute))
    extent.forEachSymbol(visit);
}

static void forEachArgumentSymbol(Operation *function, Visitor visit) {
  if (function->getNumRegions() == 1)
    for (Type type : function->getRegion(0).getArgumentTypes())
      forEachSymbol(encodingOf(type), visit);
}

/// `@main`, or failing that, every public function.
static SmallVector<Operation *> possibleEntries(ArrayRef<Operation *> functions) {
  SmallVector<Operation *> entries;
  for (Operation *function : functions) {
    auto name = function->getAttrOfType<StringAttr>("sym_name");
    auto visibility = function->getAttrOfType<StringAttr>("sym_visibility");
    if (visibility && visibility != "public")
      continue;
    if (name && name == "main")
      return {function};
    entries.push_back(function);
  }
  return entries;
}

static LogicalResult verifySymbols(Operation *root) {
  SmallVector<Operation *> functions, ours;
  root->walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isOurs(op))
      ours.push_back(op);
    else if (isNamed(op, "func.func"))
      functions.push_back(op);
  });

  // Proofs rely on ranges, and a call checks only those of the inputs.
  llvm::StringSet<> bound, checkedRanges;
  auto bind = [&](StringRef name, StringRef) { bound.insert(name); };
  for (Operation *entry : possibleEntries(functions))
    forEachArgumentSymbol(entry, [&](StringRef name, StringRef ranged) {
      bound.insert(name);
      checkedRanges.insert(ranged);
    });
  for (Operation *op : ours) {
    auto symbol = isNamed(op, "rabbet.bind") ? op->getAttrOfType<StringAttr>("symbol") : nullptr;
    if (symbol && !symbol.empty() && !bound.insert(symbol).second)
      return Refusal(op->getLoc(), "rabbet.bind", "bind.fresh", "Choose a new name.")
             << "the symbol " << Extent::symbol(symbol) << " is already bound";
  }
  for (Operation *function : functions)
    forEachArgumentSymbol(function, bind);

  // A loop's symbols last only for its body, so other loops may have the same.
  llvm::StringSet<> ofLoops;
  for (Operation *op : ours)
    for (StringRef name : loopSymbols(op)) {
      if (bound.contains(name))
        return refuse(op, "loop.symbols", "Choose a new name.")
               << "the symbol " << Extent::symbol(name) << " is already bound";
      ofLoops.insert(name);
    }
  auto isBoundAt = [&](Operation *op, StringRef name) {
    if (!ofLoops.contains(name))
      return bound.contains(name);
    while ((op = op->getParentOp()))
      if (llvm::is_contained(loopSymbols(op), name))
        return true;
    return false;
  };

  // A symbol in a result type comes from an operand or an attribute, so attributes are enough.
  for (Operation *op : ours) {
    std::string unbound, unchecked;
    for (NamedAttribute attribute : op->getAttrs())
      forEachSymbol(attribute.getValue(), [&](StringRef name, StringRef ranged) {
        if (!isBoundAt(op, name))
          unbound = name;
        else if (!ranged.empty() && !checkedRanges.contains(ranged))
          unchecked = ranged;
      });
    if (!unbound.empty())
      return Refusal(op->getLoc(), op->getName().getStringRef(), "op.unbound-symbol",
                     "Use it in the shape of an input, or compute it and bind it.")
             << "nothing binds the symbol " << Extent::symbol(unbound);
    if (!unchecked.empty())
      return Refusal(op->getLoc(), op->getName().getStringRef(), "op.symbol-range",
                     "Write the symbol as the shape of an input has it.")
             << "no input gives the range in " << unchecked;
  }
  return success();
}

template <typename Unit> static bool holdsOurs(Unit &unit) {
  auto stopAtOurs = [](Operation *op) {
    return isOurs(op) ? WalkResult::interrupt() : WalkResult::advance();
  };
  return unit.template walk<WalkOrder::PreOrder>(stopAtOurs).wasInterrupted();
}

/// Whether no op of the dialect comes before `op`. Each op looks back only as far as the last such
/// op, so asking this of all of them takes linear time.
static bool isFirstOfOurs(Operation *op) {
  for (; Operation *parent = op->getParentOp(); op = parent) {
    for (Operation *earlier = op->getPrevNode(); earlier; earlier = earlier->getPrevNode())
      if (holdsOurs(*earlier))
        return false;
    for (Block *earlier = op->getBlock()->getPrevNode(); earlier; earlier = earlier->getPrevNode())
      if (holdsOurs(*earlier))
        return false;
    unsigned position = op->getParentRegion()->getRegionNumber();
    if (isOurs(parent) ||
        llvm::any_of(parent->getRegions().take_front(position), holdsOurs<Region>))
      return false;
  }
  return true;
}

LogicalResult verifyPlacement(Operation *op) {
  if (op->getNumRegions() != 0 && failed(verifyDepth(op)))
    return failure();

  // MLIR gives a dialect no hook on a module, so the first of our ops answers for all of it. With
  // threads, a pass could be changing another function meanwhile; Rabbet's contexts have none.
  if (op->getContext()->isMultithreadingEnabled() || !isFirstOfOurs(op))
    return success();
  Operation *root = op;
  while (root->getParentOp())
    root = root->getParentOp();
  return isNamed(root, "builtin.module") ? verifySymbols(root) : success();
}

} // namespace rabbet
