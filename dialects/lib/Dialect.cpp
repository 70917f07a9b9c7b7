// The generated operations, tied to their rules, and the C functions that Python calls.

#include "Assembly.h"
#include "Folders.h"
#include "Ops.h"
#include "Rules.h"

#include "mlir-c/IR.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/Transforms/InliningUtils.h"

using namespace mlir;

#include "Dialect.cpp.inc"

namespace rabbet {

/// Fills in `results`, or, if they are `declared`, checks them.
static LogicalResult inferResults(OpChecker check, StringRef name, MLIRContext *context,
                                  std::optional<Location> location, ValueRange operands,
                                  DictionaryAttr attributes, RegionRange regions,
                                  SmallVectorImpl<Type> &results, bool declared) {
  SmallVector<Type> inferred;
  Inference op{context,
               name,
               location,
               TypeRange(operands),
               attributes ? attributes : DictionaryAttr::get(context),
               {regions.begin(), regions.end()},
               declared ? inferred : results};
  return failure(failed(check(op)) || (declared && failed(op.matchResults(results))));
}

// Base.td puts this after each op. The adaptor that ODS generates checks the kinds of attributes.
#define RABBET_DEFINE_OP(Op, rule, least, most)                                                    \
  static LogicalResult check##Op(Inference &op) {                                                  \
    Location location = op.location.value_or(UnknownLoc::get(op.context));                         \
    if (failed(Op::Adaptor(ValueRange(), op.attributes).verify(location)))                         \
      return failure();                                                                            \
    return op.infer(rule, least, most, Op::getAttributeNames());                                   \
  }                                                                                                \
  LogicalResult Op::inferReturnTypes(MLIRContext *context, std::optional<Location> location,       \
                                     ValueRange operands, DictionaryAttr attributes,               \
                                     OpaqueProperties, RegionRange regions,                        \
                                     SmallVectorImpl<Type> &results) {                             \
    return inferResults(check##Op, getOperationName(), context, location, operands, attributes,    \
                        regions, results, /*declared=*/false);                                     \
  }                                                                                                \
  LogicalResult Op::refineReturnTypes(MLIRContext *context, std::optional<Location> location,      \
                                      ValueRange operands, DictionaryAttr attributes,              \
                                      OpaqueProperties, RegionRange regions,                       \
                                      SmallVectorImpl<Type> &results) {                            \
    return inferResults(check##Op, getOperationName(), context, location, operands, attributes,    \
                        regions, results, /*declared=*/true);                                      \
  }                                                                                                \
  LogicalResult Op::verify() { return verifyPlacement(*this); }                                    \
  ParseResult Op::parse(OpAsmParser &parser, OperationState &state) {                              \
    return parseOp(parser, state, check##Op);                                                      \
  }                                                                                                \
  void Op::print(OpAsmPrinter &printer) { printOp(printer, *this); }

#define RABBET_DEFINE_FOLDER(Op, folder)                                                           \
  OpFoldResult Op::fold(FoldAdaptor) { return folder(*this); }

namespace {
struct Inliner : DialectInlinerInterface {
  using DialectInlinerInterface::DialectInlinerInterface;

  bool isLegalToInline(Operation *, Region *, bool, IRMapping &) const final { return true; }
  bool isLegalToInline(Region *, Region *source, bool, IRMapping &) const final {
    return source->hasOneBlock();
  }
};
} // namespace

} // namespace rabbet

#define GET_OP_CLASSES
#include "Ops.cpp.inc"

void rabbet::RabbetDialect::initialize() {
  registerAttributesAndTypes();
  addOperations<
#define GET_OP_LIST
#include "Ops.cpp.inc"
      >();
  addInterfaces<Inliner>();
}

Operation *rabbet::RabbetDialect::materializeConstant(OpBuilder &builder, Attribute value,
                                                      Type type, Location location) {
  if (!isa<DenseIntOrFPElementsAttr, DenseResourceElementsAttr>(value) ||
      cast<ElementsAttr>(value).getType() != type)
    return nullptr;
  return ConstantOp::create(builder, location, type, value);
}

#define RABBET_EXPORT extern "C" __attribute__((visibility("default")))

RABBET_EXPORT void rabbetRegisterDialect(MlirDialectRegistry registry) {
  static_cast<DialectRegistry *>(registry.ptr)->insert<rabbet::RabbetDialect>();
}

/// The op before this one in its block, or null. The C API can only step forward.
RABBET_EXPORT void *rabbetPreviousOperation(MlirOperation op) {
  return static_cast<Operation *>(op.ptr)->getPrevNode();
}

/// A hash of an op and all that it holds, which tells whether they have changed since the last.
RABBET_EXPORT uint64_t rabbetFingerprint(MlirOperation root) {
  llvm::hash_code hash(0);
  static_cast<Operation *>(root.ptr)->walk([&](Operation *op) {
    hash = llvm::hash_combine(hash, op, op->getBlock(), OperationEquivalence::computeHash(op));
    for (Region &region : op->getRegions())
      for (Block &block : region)
        hash = llvm::hash_combine(hash, &block, TypeRange(block.getArguments()));
  });
  return hash;
}

// The bindings print a token at a time into Python, and set up a whole printer for one attribute.
// These two are many times quicker. The text lasts until the thread's next call.
static thread_local std::string text;

RABBET_EXPORT const char *rabbetOperationText(MlirOperation op) {
  text.clear();
  llvm::raw_string_ostream stream(text);
  OpPrintingFlags flags = OpPrintingFlags().useLocalScope().assumeVerified();
  static_cast<Operation *>(op.ptr)->print(stream, flags);
  return text.c_str();
}

RABBET_EXPORT const char *rabbetExtentsText(MlirAttribute attribute) {
  auto shape = dyn_cast<rabbet::ShapeAttr>(Attribute::getFromOpaquePointer(attribute.ptr));
  return shape ? (text = rabbet::str(shape.getExtents())).c_str() : nullptr;
}

/// Finds the bytes of a `dense` or `dense_resource` attribute, which Python's bindings hide.
/// Returns their number, or -1 if there are none.
RABBET_EXPORT int64_t rabbetElementsData(MlirAttribute attribute, const char **data) {
  Attribute elements = Attribute::getFromOpaquePointer(attribute.ptr);
  ArrayRef<char> bytes;
  if (auto dense = dyn_cast<DenseIntOrFPElementsAttr>(elements)) {
    bytes = dense.getRawData();
  } else {
    auto resource = dyn_cast<DenseResourceElementsAttr>(elements);
    if (!resource || !resource.getRawHandle().getBlob())
      return -1;
    bytes = resource.getRawHandle().getBlob()->getData();
  }
  *data = bytes.data();
  return bytes.size();
}
