// The generated attributes and types, and what their declared checks call.

#include "Attributes.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace rabbet {

// Schedules.td makes each verifier of these.
#define RABBET_REQUIRE(condition, text)                                                            \
  if (!(condition))                                                                                \
    return emitError() << "[attribute.field] in #rabbet." << getMnemonic() << ", " text ".";

static bool within(ArrayRef<int64_t> values, int64_t least, int64_t most) {
  return llvm::all_of(values, [&](int64_t value) { return least <= value && value <= most; });
}

static bool powersOfTwo(ArrayRef<int64_t> values, int64_t least, int64_t most) {
  return within(values, least, most) && llvm::all_of(values, llvm::isPowerOf2_64);
}

static FailureOr<SmallVector<int64_t>> parseIntegers(AsmParser &parser) {
  SmallVector<int64_t> values;
  auto parseOne = [&] { return parser.parseInteger(values.emplace_back()); };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseOne))
    return failure();
  return values;
}

} // namespace rabbet

#define GET_ATTRDEF_CLASSES
#include "Attributes.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "Types.cpp.inc"

void rabbet::RabbetDialect::registerAttributesAndTypes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "Attributes.cpp.inc"
      >();
  addTypes<BufferType>();
}
