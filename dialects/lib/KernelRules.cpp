// The rules of Kernels.td.

#include "Ops.h"
#include "Rules.h"

#include "mlir/IR/Matchers.h"
#include "mlir/Interfaces/FunctionImplementation.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace rabbet {

Refusal refuse(Operation *op, StringRef rule, StringRef fix) {
  return Refusal(op->getLoc(), op->getName().getStringRef(), rule, fix);
}

/// Runs `check` with the graph's own checks of types at hand.
static LogicalResult withInference(Operation *op, function_ref<LogicalResult(Inference &)> check) {
  SmallVector<Type> results;
  Inference inference{op->getContext(), op->getName().getStringRef(), op->getLoc(), {}, {}, {},
                      results};
  return check(inference);
}

LogicalResult checkTensors(Operation *op, TypeRange types) {
  return withInference(op, [&](Inference &inference) {
    return success(llvm::all_of(types, [&](Type type) {
      Tensor tensor;
      return succeeded(inference.read(type, tensor));
    }));
  });
}

//===--- The module -------------------------------------------------------------------------===//

static LogicalResult verifyOnce(Operation *op) {
  for (Operation *earlier = op->getPrevNode(); earlier; earlier = earlier->getPrevNode())
    if (earlier->getName() == op->getName())
      return refuse(op, "module.once", "Remove one.") << "the module has another";
  return verifyPlacement(op);
}

LogicalResult AllowTf32Op::verify() { return verifyOnce(*this); }
LogicalResult TargetOp::verify() { return verifyOnce(*this); }

/// The signature of the module's only public function, or else of `@main`.
static FunctionType entryType(Operation *module) {
  SmallVector<FunctionOpInterface> entries;
  for (auto function : module->getRegion(0).getOps<FunctionOpInterface>())
    if (!isa<KernelOp>(function) && function.isPublic())
      entries.push_back(function);
  for (FunctionOpInterface entry : entries)
    if (entries.size() == 1 || entry.getName() == "main")
      return dyn_cast<FunctionType>(entry.getFunctionType());
  return nullptr;
}

static Type tensorOf(Type type) {
  auto buffer = dyn_cast<BufferType>(type);
  return buffer ? buffer.getTensor() : type;
}

static SmallVector<IntegerAttr> argumentsOf(StateOp state) {
  SmallVector<IntegerAttr> positions;
  for (StringAttr name :
       {state.getInputAttrName(), state.getBufferAttrName(), state.getCurrentAttrName()})
    if (auto position = state->getAttrOfType<IntegerAttr>(name))
      positions.push_back(position);
  return positions;
}

static bool hasItsOwnPositions(StateOp state, FunctionType entry) {
  SmallVector<IntegerAttr> arguments = argumentsOf(state);
  for (StateOp other : state->getBlock()->getOps<StateOp>()) {
    if (other == state)
      break;
    if (other.getOutputAttr() == state.getOutputAttr())
      return false;
    llvm::append_range(arguments, argumentsOf(other));
  }
  auto isOwn = [&](IntegerAttr position) {
    return position.getValue().ult(entry.getNumInputs()) && llvm::count(arguments, position) == 1;
  };
  return state.getOutput() < entry.getNumResults() && llvm::all_of(argumentsOf(state), isOwn);
}

static bool hasFittingTypes(StateOp state, FunctionType entry) {
  auto input = dyn_cast<RankedTensorType>(tensorOf(entry.getInput(state.getInput())));
  Type given = entry.getResult(state.getOutput());
  auto output = dyn_cast<RankedTensorType>(tensorOf(given));
  if (!input || !output)
    return false;
  if (!state.getBuffer())
    return !state.getShape() && !state.getAxis() && !state.getCurrent() &&
           input.getRank() == output.getRank() && input.getElementType() == output.getElementType();
  uint64_t rank = input.getRank();
  return output.getRank() == 2 && entry.getInput(*state.getBuffer()) == given &&
         entry.getInput(state.getCurrent().value_or(*state.getBuffer())) == given &&
         state.getShape() && state.getShapeAttr().getExtents().size() == rank &&
         state.getAxis().value_or(0) < rank;
}

LogicalResult StateOp::verify() {
  FunctionType entry = entryType((*this)->getParentOp());
  if (!entry || !hasItsOwnPositions(*this, entry))
    return refuse(*this, "state.positions", "Count the entry's arguments and results from 0.")
           << "it names an argument or a result that is not there, or is taken";
  if (!hasFittingTypes(*this, entry))
    return refuse(*this, "state.types", "Pair an argument with the result that replaces it.")
           << "result " << int64_t(getOutput()) << " cannot be the next value of argument "
           << int64_t(getInput());
  return verifyPlacement(*this);
}

//===--- Kernels ----------------------------------------------------------------------------===//

ParseResult KernelOp::parse(OpAsmParser &parser, OperationState &state) {
  auto buildType = [](Builder &builder, ArrayRef<Type> inputs, ArrayRef<Type> results, auto,
                      std::string &) { return builder.getFunctionType(inputs, results); };
  return function_interface_impl::parseFunctionOp(
      parser, state, /*allowVariadic=*/false, getFunctionTypeAttrName(state.name), buildType,
      getArgAttrsAttrName(state.name), getResAttrsAttrName(state.name));
}

void KernelOp::print(OpAsmPrinter &printer) {
  function_interface_impl::printFunctionOp(printer, *this, /*isVariadic=*/false,
                                           getFunctionTypeAttrName(), getArgAttrsAttrName(),
                                           getResAttrsAttrName());
}

PackingAttr KernelOp::getPacking(unsigned argument) {
  DictionaryAttr packings = getPackingsAttr();
  return packings ? packings.getAs<PackingAttr>("arg" + std::to_string(argument)) : nullptr;
}

static ArrayRef<int64_t> entriesOf(DenseI64ArrayAttr list) {
  return list ? list.asArrayRef() : ArrayRef<int64_t>();
}

static LogicalResult checkBounds(Operation *op, PackingAttr packing, Type type) {
  auto tensor = cast<RankedTensorType>(type);
  unsigned bits = cast<RankedTensorType>(type).getElementTypeBitWidth();
  if (packing.getGroup() > 1 && packing.getGroup() * bits != 32)
    return refuse(op, "packing.bounds", "Correct the packing, or remove it.")
           << "a group of " << packing.getGroup() << " elements of " << type << " is not 32 bits";
  double first = packing.getStart(), last = first, count = 1;
  for (auto [extent, stride] : llvm::zip(packing.getShape(), packing.getStrides())) {
    (stride < 0 ? first : last) += double(extent - 1) * stride;
    count *= stride == 0 ? 1 : extent;
  }
  if (tensor.hasStaticShape() && first >= 0 && last < tensor.getNumElements() &&
      count <= tensor.getNumElements())
    return success();
  return refuse(op, "packing.bounds", "Correct the packing, or remove it.")
         << "a packing reads beyond its constant, which is " << type;
}

static LogicalResult checkArguments(KernelOp kernel) {
  int64_t count = kernel.getNumArguments();
  SmallVector<int64_t> named(entriesOf(kernel.getConstantsAttr()));
  if (ArrayAttr maps = kernel.getTensorMapsAttr())
    for (TensorMapAttr map : maps.getAsRange<TensorMapAttr>())
      if (map.getBuffer() >= count + kernel.getNumResults()) // Results count on from arguments.
        named.push_back(map.getBuffer());
  for (int64_t position : named)
    if (position < 0 || position >= count)
      return refuse(kernel, "kernel.argument", "Count the arguments from 0.")
             << "there is no argument " << position;

  size_t packed = 0;
  for (int64_t position = 0; position < count; ++position) {
    PackingAttr packing = kernel.getPacking(position);
    if (!packing || !llvm::is_contained(entriesOf(kernel.getConstantsAttr()), position))
      continue;
    if (failed(checkBounds(kernel, packing, kernel.getArgumentTypes()[position])))
      return failure();
    ++packed;
  }
  if (kernel.getPackings() && kernel.getPackings()->size() != packed)
    return refuse(kernel, "kernel.argument", "Write each as arg1 = #rabbet.packing<...>.")
           << "an entry of packings is not the packing of a constant";
  return success();
}

static bool isInOneForm(KernelOp kernel) {
  if (kernel.isExternal())
    return !kernel.getSchedule() && !kernel.getSizeClasses() && kernel.getGrid() &&
           kernel.getScratch() && kernel.getExtents();
  return !kernel.getGrid() && !kernel.getThreads() && !kernel.getParts() && !kernel.getScratch() &&
         !kernel.getExtents() && !kernel.getTensorMaps() && !kernel.getTied() &&
         !kernel.getFlops() && !kernel.getPersistent() && !kernel.getDependent() &&
         !kernel.getFlushDenormals();
}

LogicalResult KernelOp::verify() {
  StringRef name = getSymName();
  auto isWordLetter = [](char letter) { return llvm::isAlnum(letter) || letter == '_'; };
  if (name.empty() || llvm::isDigit(name.front()) || !llvm::all_of(name, isWordLetter))
    return refuse(*this, "kernel.name", "Rename it.")
           << getSymNameAttr() << " cannot be the name of a function";
  if (failed(checkTensors(*this, getArgumentTypes())) ||
      failed(checkTensors(*this, getResultTypes())))
    return failure();
  auto yield = isExternal() || front().empty() ? nullptr : dyn_cast<YieldOp>(front().back());
  if (getNumResults() == 0 ||
      (!isExternal() && (!yield || yield->getOperandTypes() != getResultTypes())))
    return refuse(*this, "kernel.yield", "End the body with a rabbet.yield of its results.")
           << "it does not yield " << TypeRange(getResultTypes());
  if (!isInOneForm(*this))
    return refuse(*this, "kernel.emitted", "Edit schedules in the phase 'scheduled'.")
           << (isExternal() ? "with no body, it needs a grid, scratch and extents, and no schedule"
                            : "it has a body, so its schedule decides how it is launched");
  return failure(failed(checkArguments(*this)) || failed(verifyPlacement(*this)));
}

//===--- Buffers ----------------------------------------------------------------------------===//

static PackingAttr packingOf(Value buffer) {
  auto weight = buffer.getDefiningOp<WeightOp>();
  return weight ? weight->getAttrOfType<PackingAttr>(weight.getPackingAttrName()) : nullptr;
}

static bool isStateBuffer(Value buffer) {
  auto argument = dyn_cast<BlockArgument>(buffer);
  Block *module = argument ? argument.getOwner()->getParentOp()->getBlock() : nullptr;
  return module && llvm::any_of(module->getOps<StateOp>(), [&](StateOp state) {
           auto position = state->getAttrOfType<IntegerAttr>(state.getBufferAttrName());
           return position && position.getValue() == argument.getArgNumber();
         });
}

static LogicalResult checkWritable(Operation *op, Value buffer) {
  if (isa_and_nonnull<SlotOp, OutputOp>(buffer.getDefiningOp()) || isStateBuffer(buffer))
    return success();
  return refuse(op, "buffer.writable", "Copy it to a slot first.")
         << "it writes to an input or a weight";
}

static LogicalResult checkUnpacked(Operation *op, Value buffer) {
  if (packingOf(buffer))
    return refuse(op, "buffer.contents", "Give it a weight of its own.")
           << "it reads a packed weight";
  return verifyPlacement(op);
}

LogicalResult verifyBufferOp(Operation *op) {
  return failure(failed(checkTensors(op, tensorOf(op->getResult(0).getType()))) ||
                 failed(verifyPlacement(op)));
}

LogicalResult WeightOp::verify() {
  Type type = getType().getTensor();
  if (getValue().getType() != type)
    return refuse(*this, "buffer.contents", "Correct its type.")
           << "it holds " << Type(getValue().getType()) << ", not " << type;
  return failure(failed(verifyBufferOp(*this)) ||
                 (getPacking() && failed(checkBounds(*this, getPackingAttr(), type))));
}

LogicalResult CopyOp::verify() {
  return failure(failed(checkWritable(*this, getDestination())) ||
                 failed(checkUnpacked(*this, getSource())));
}

LogicalResult LoadOp::verify() { return checkUnpacked(*this, getBuffer()); }

//===--- Launches ---------------------------------------------------------------------------===//

static bool shareMemory(Value a, Value b) {
  auto slotOf = [](Value buffer) {
    auto slot = buffer.getDefiningOp<SlotOp>();
    return slot ? slot->getAttr(slot.getNumberAttrName()) : nullptr;
  };
  return a == b || (slotOf(a) && slotOf(a) == slotOf(b));
}

static int64_t tieOf(DenseI64ArrayAttr ties, size_t result) {
  return result < entriesOf(ties).size() ? ties[result] : -1;
}

// launch ::= symbol `(` values `)` (`outs` `(` values `:` types `)`)? attributes? `:` function-type
ParseResult LaunchOp::parse(OpAsmParser &parser, OperationState &state) {
  FlatSymbolRefAttr kernel;
  FunctionType type;
  SmallVector<OpAsmParser::UnresolvedOperand> inputs, outs;
  SmallVector<Type> outTypes;
  if (parser.parseAttribute(kernel) ||
      parser.parseOperandList(inputs, OpAsmParser::Delimiter::Paren) ||
      (succeeded(parser.parseOptionalKeyword("outs")) &&
       (parser.parseLParen() || parser.parseOperandList(outs) ||
        parser.parseColonTypeList(outTypes) || parser.parseRParen())) ||
      parser.parseOptionalAttrDict(state.attributes) || parser.parseColonType(type) ||
      parser.resolveOperands(inputs, type.getInputs(), parser.getNameLoc(), state.operands) ||
      parser.resolveOperands(outs, outTypes, parser.getNameLoc(), state.operands))
    return failure();
  state.attributes.set(getKernelAttrName(state.name), kernel);
  if (!outs.empty())
    state.attributes.set(getOutsAttrName(state.name),
                         parser.getBuilder().getI64IntegerAttr(outs.size()));
  state.addTypes(type.getResults());
  return success();
}

void LaunchOp::print(OpAsmPrinter &printer) {
  printer << ' ' << getKernelAttr() << '(' << getInputs() << ')';
  if (getOuts())
    printer << " outs(" << getDestinations() << " : " << getDestinations().getTypes() << ')';
  printer.printOptionalAttrDict((*this)->getAttrs(), {getKernelAttrName(), getOutsAttrName()});
  printer << " : ";
  printer.printFunctionalType(getInputs().getTypes(), getResultTypes());
}

LogicalResult LaunchOp::verify() {
  bool onBuffers = getOuts().has_value();
  if (onBuffers && (*getOuts() == 0 || *getOuts() > getNumOperands()))
    return refuse(*this, "launch.signature", "Correct it.") << "outs does not count operands";
  auto isOtherKind = [&](Type type) { return isa<BufferType>(type) != onBuffers; };
  if (llvm::any_of(getOperandTypes(), isOtherKind) || llvm::any_of(getResultTypes(), isOtherKind))
    return refuse(*this, "launch.signature", "Use only one kind.") << "it mixes tensors and buffers";
  for (auto [result, buffer] : llvm::enumerate(getDestinations())) {
    if (failed(checkWritable(*this, buffer)))
      return failure();
    for (auto [position, other] : llvm::enumerate(getOperands())) {
      bool mustShare = position == getInputs().size() + result ||
                       int64_t(position) == tieOf(getTiedAttr(), result);
      if (mustShare ? buffer != other : shareMemory(buffer, other))
        return refuse(*this, "launch.overlap", "Tie the two, or give the result another slot.")
               << "result " << int64_t(result) << (mustShare ? " is not" : " is")
               << " in the memory of operand " << int64_t(position);
    }
  }
  return verifyPlacement(*this);
}

static LogicalResult checkConstants(LaunchOp launch, KernelOp kernel) {
  for (auto [position, input] : llvm::enumerate(launch.getInputs())) {
    bool isConstant = matchPattern(input, m_Constant()) || input.getDefiningOp<WeightOp>();
    if (!isConstant && llvm::is_contained(entriesOf(kernel.getConstantsAttr()), position))
      return refuse(launch, "launch.constant", "Take it out of the kernel's constants.")
             << "operand " << int64_t(position) << " is not a constant";
    if (launch.getOuts() && packingOf(input) != kernel.getPacking(position))
      return refuse(launch, "launch.constant", "Give the weight the kernel's packing.")
             << "operand " << int64_t(position) << " is not packed as the kernel reads it";
  }
  return success();
}

static LogicalResult checkTies(LaunchOp launch, KernelOp kernel) {
  ArrayRef<int64_t> ties = entriesOf(launch.getTiedAttr());
  if (launch.getTied() && ties.size() != kernel.getNumResults())
    return refuse(launch, "launch.tied", "Write -1 for a result that is not tied.")
           << "tied needs an entry for each result";
  for (auto [result, operand] : llvm::enumerate(ties)) {
    if (operand == -1)
      continue;
    if (operand < 0 || operand >= kernel.getNumArguments() || llvm::count(ties, operand) > 1 ||
        kernel.getArgumentTypes()[operand] != kernel.getResultTypes()[result] ||
        llvm::is_contained(entriesOf(kernel.getConstantsAttr()), operand))
      return refuse(launch, "launch.tied", "Tie it to an operand of its own, of the same type.")
             << "result " << int64_t(result) << " cannot be in the memory of operand " << operand;
  }
  for (size_t result = 0; kernel.isExternal() && result < kernel.getNumResults(); ++result)
    if (tieOf(kernel.getTiedAttr(), result) != tieOf(launch.getTiedAttr(), result))
      return refuse(launch, "launch.tied", "Change ties before the kernel is emitted.")
             << "the kernel's code does not allow result " << int64_t(result) << " to be tied so";
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<KernelOp>(*this, getKernelAttr());
  if (!kernel)
    return refuse(*this, "launch.kernel", "Define it.")
           << "there is no kernel " << getKernelAttr().getAttr();
  SmallVector<Type> given = llvm::map_to_vector(getInputs().getTypes(), tensorOf);
  SmallVector<Type> made = llvm::map_to_vector(getDestinations().getTypes(), tensorOf);
  llvm::append_range(made, getResultTypes());
  auto checkSignature = [&](Inference &op) {
    auto check = [&](StringRef verb, TypeRange declared, TypeRange actual) {
      return op.checkSameTypes("launch.signature", "launch.signature-dtype",
                               "Make the launch match its kernel.", verb, declared,
                               ", but the launch has ", actual);
    };
    return failure(failed(check("the kernel takes ", kernel.getArgumentTypes(), given)) ||
                   failed(check("the kernel gives ", kernel.getResultTypes(), made)));
  };
  return failure(failed(withInference(*this, checkSignature)) ||
                 failed(checkConstants(*this, kernel)) || failed(checkTies(*this, kernel)));
}

/// On tensors a launch is pure, so upstream's passes may merge and remove launches.
void LaunchOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  if (!getOuts())
    return;
  effects.emplace_back(MemoryEffects::Read::get());
  effects.emplace_back(MemoryEffects::Write::get());
}

} // namespace rabbet
