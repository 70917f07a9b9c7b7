// The attributes, and the syntax of extents and operations.
//
//   op    ::= operands? attributes? (`:` types (`->` types)?)? regions?
//   types ::= type (`,` type)* | `(` (type (`,` type)*)? `)`
//
// One operand type stands for all operands. Result types may be left out. An op with no operands
// writes its result type after the colon.

#include "Assembly.h"
#include "Rules.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace rabbet {

//===--- Extents ----------------------------------------------------------------------------===//

constexpr int kMaxParentheses = 80;

static ParseResult parseSum(AsmParser &parser, Extent &sum, int depth);

static ParseResult refuseLargeExtent(AsmParser &parser, SMLoc where) {
  return parser.emitError(where, "[op.extent-limit] an extent overflows, or is too long an "
                                 "expression. Give some of the symbols fixed values.");
}

/// range ::= `[` (`from` integer)? (`to` integer)? (`by` integer)? `]`
static ParseResult parseOptionalRange(AsmParser &parser, Range &range) {
  SMLoc where = parser.getCurrentLocation();
  if (failed(parser.parseOptionalLSquare()))
    return success();
  auto has = [&](StringRef word) { return succeeded(parser.parseOptionalKeyword(word)); };
  if ((has("from") && parser.parseInteger(range.least)) ||
      (has("to") && parser.parseInteger(range.most.emplace())) ||
      (has("by") && parser.parseInteger(range.divisor)) || parser.parseRSquare())
    return failure();
  if (!range.normalise())
    return parser.emitError(where, "no size lies in this range");
  return success();
}

static ParseResult parseFactor(AsmParser &parser, Extent &factor, int depth) {
  SMLoc where = parser.getCurrentLocation();
  if (depth > kMaxParentheses)
    return refuseLargeExtent(parser, where);
  if (succeeded(parser.parseOptionalMinus())) {
    if (parseFactor(parser, factor, depth + 1))
      return failure();
    factor = factor * -1;
    return success();
  }
  if (succeeded(parser.parseOptionalLParen()))
    return failure(parseSum(parser, factor, depth + 1) || parser.parseRParen());

  std::string name;
  if (succeeded(parser.parseOptionalKeywordOrString(&name))) {
    if (name.empty() || !isText(name))
      return parser.emitError(where, "a symbol's name must be UTF-8 text, and not empty");
    if ((name == "min" || name == "max") && succeeded(parser.parseOptionalLParen())) {
      Extent a, b;
      if (parseSum(parser, a, depth + 1) || parser.parseComma() || parseSum(parser, b, depth + 1))
        return failure();
      factor = name == "min" ? a.min(b) : a.max(b);
      return parser.parseRParen();
    }
    Range range;
    if (parseOptionalRange(parser, range))
      return failure();
    factor = Extent::symbol(name, range);
    return success();
  }
  APInt number;
  OptionalParseResult parsed = parser.parseOptionalInteger(number);
  if (!parsed.has_value())
    return parser.emitError(where, "expected an extent, such as 3, batch or (n + 1) floordiv 2");
  if (failed(*parsed))
    return failure();
  if (number.getSignificantBits() > 64)
    return refuseLargeExtent(parser, where);
  factor = number.getSExtValue();
  return success();
}

static ParseResult parseProduct(AsmParser &parser, Extent &product, int depth) {
  if (parseFactor(parser, product, depth))
    return failure();
  while (true) {
    bool multiplies = succeeded(parser.parseOptionalStar());
    if (!multiplies && failed(parser.parseOptionalKeyword("floordiv")))
      return success();
    Extent factor;
    if (parseFactor(parser, factor, depth))
      return failure();
    product = multiplies ? product * factor : product.floorDiv(factor);
  }
}

static ParseResult parseSum(AsmParser &parser, Extent &sum, int depth) {
  if (parseProduct(parser, sum, depth))
    return failure();
  while (true) {
    bool adds = succeeded(parser.parseOptionalPlus());
    if (!adds && failed(parser.parseOptionalMinus()))
      return success();
    Extent term;
    if (parseProduct(parser, term, depth))
      return failure();
    sum = adds ? sum + term : sum - term;
  }
}

ParseResult parseExtent(AsmParser &parser, Extent &extent) {
  SMLoc where = parser.getCurrentLocation();
  if (parseSum(parser, extent, 0))
    return failure();
  return extent.isTooLarge() ? refuseLargeExtent(parser, where) : ParseResult(success());
}

ParseResult parseShape(AsmParser &parser, Shape &shape) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square,
                                        [&] { return parseExtent(parser, shape.emplace_back()); });
}

//===--- Attributes -------------------------------------------------------------------------===//

Attribute ExtentAttr::parse(AsmParser &parser, Type) {
  Extent extent;
  if (parser.parseLess() || parseExtent(parser, extent) || parser.parseGreater())
    return {};
  return get(parser.getContext(), extent);
}

Attribute ShapeAttr::parse(AsmParser &parser, Type) {
  Shape shape;
  if (parser.parseLess() || parseShape(parser, shape) || parser.parseGreater())
    return {};
  return get(parser.getContext(), shape);
}

void ExtentAttr::print(AsmPrinter &printer) const { printer << '<' << getValue().str() << '>'; }
void ShapeAttr::print(AsmPrinter &printer) const { printer << '<' << str(getExtents()) << '>'; }

Shape extentsIn(Attribute attribute) {
  if (auto extent = dyn_cast_or_null<ExtentAttr>(attribute))
    return {extent.getValue()};
  if (auto shape = dyn_cast_or_null<ShapeAttr>(attribute))
    return shape.getExtents();
  return {};
}

//===--- Attribute lists --------------------------------------------------------------------===//
//
// An attribute's name tells its kind, so `{sizes = [n, 2], axis = 1}` needs no wrappers or types.
// MLIR's long forms are accepted too.

namespace {
enum class Kind { Extent, Shape, Integers, Other };
} // namespace

static Kind kindOf(OperationName op, StringAttr attribute) {
  if (!llvm::is_contained(op.getAttributeNames(), attribute) ||
      op.getStringRef() == "rabbet.constant")
    return Kind::Other;
  auto isOneOf = [&](ArrayRef<StringRef> names) {
    return llvm::is_contained(names, attribute.getValue());
  };
  if (isOneOf({"size", "count", "value", "lhs", "rhs", "bound", "causal_offset"}))
    return Kind::Extent;
  if (isOneOf({"shape", "starts", "sizes", "low", "high"}))
    return Kind::Shape;
  if (isOneOf({"axes", "permutation", "strides", "dilations", "window", "interior"}))
    return Kind::Integers;
  return Kind::Other;
}

static char peek(AsmParser &parser) { return *parser.getCurrentLocation().getPointer(); }

static ParseResult parseAttributeValue(AsmParser &parser, Kind kind, Attribute &value) {
  if (kind == Kind::Extent && peek(parser) != '#') {
    Extent extent;
    if (parseExtent(parser, extent))
      return failure();
    value = ExtentAttr::get(parser.getContext(), extent);
  } else if (kind == Kind::Shape && peek(parser) == '[') {
    Shape shape;
    if (parseShape(parser, shape))
      return failure();
    value = ShapeAttr::get(parser.getContext(), shape);
  } else if (kind == Kind::Integers && peek(parser) == '[') {
    SmallVector<int64_t> integers;
    if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
          return parser.parseInteger(integers.emplace_back());
        }))
      return failure();
    value = DenseI64ArrayAttr::get(parser.getContext(), integers);
  } else {
    return parser.parseAttribute(value);
  }
  return success();
}

static ParseResult parseAttributes(AsmParser &parser, OperationState &state) {
  return parser.parseCommaSeparatedList(AsmParser::Delimiter::OptionalBraces, [&]() -> ParseResult {
    SMLoc where = parser.getCurrentLocation();
    std::string text;
    if (parser.parseKeywordOrString(&text))
      return failure();
    if (text.empty() || state.attributes.get(text))
      return parser.emitError(where, "an attribute's name is empty or repeated");
    StringAttr name = parser.getBuilder().getStringAttr(text);
    Attribute value = parser.getBuilder().getUnitAttr();
    if (succeeded(parser.parseOptionalEqual()) &&
        parseAttributeValue(parser, kindOf(state.name, name), value))
      return failure();
    state.addAttribute(name, value);
    return success();
  });
}

static void printAttributeValue(OpAsmPrinter &printer, Kind kind, Attribute value) {
  auto integer = dyn_cast<IntegerAttr>(value);
  if (kind == Kind::Extent && isa<ExtentAttr>(value)) {
    printer << cast<ExtentAttr>(value).getValue().str();
  } else if (kind == Kind::Shape && isa<ShapeAttr>(value)) {
    printer << str(cast<ShapeAttr>(value).getExtents());
  } else if (kind == Kind::Integers && isa<DenseI64ArrayAttr>(value)) {
    printer << '[';
    llvm::interleaveComma(cast<DenseI64ArrayAttr>(value).asArrayRef(), printer);
    printer << ']';
  } else if (integer && integer.getType().isSignlessInteger(64)) {
    printer << integer.getInt();
  } else {
    printer << value;
  }
}

static void printAttributes(OpAsmPrinter &printer, Operation *op, ArrayRef<NamedAttribute> list) {
  if (list.empty())
    return;
  printer << " {";
  llvm::interleaveComma(list, printer, [&](NamedAttribute attribute) {
    printer.printKeywordOrString(attribute.getName());
    printer << " = ";
    printAttributeValue(printer, kindOf(op->getName(), attribute.getName()), attribute.getValue());
  });
  printer << '}';
}

//===--- Operations -------------------------------------------------------------------------===//

/// The word between an op's two regions, or nothing if it has none.
static StringRef regionSeparator(OperationName op) {
  StringRef name = op.getStringRef();
  return name == "rabbet.cond" ? "else" : name == "rabbet.while_loop" ? "do" : "";
}

static ParseResult parseTypes(AsmParser &parser, SmallVectorImpl<Type> &types) {
  auto delimiter = peek(parser) == '(' ? AsmParser::Delimiter::Paren : AsmParser::Delimiter::None;
  return parser.parseCommaSeparatedList(delimiter,
                                        [&] { return parser.parseType(types.emplace_back()); });
}

/// Parses the operands' types and, if they are written, the results'.
static ParseResult parseSignature(AsmParser &parser, size_t operandCount,
                                  SmallVector<Type> &operands,
                                  std::optional<SmallVector<Type>> &results) {
  if (failed(parser.parseOptionalColon()))
    return operandCount == 0 ? ParseResult(success()) : parser.parseColon();
  if (parseTypes(parser, operands))
    return failure();
  if (succeeded(parser.parseOptionalArrow())) {
    if (parseTypes(parser, results.emplace()))
      return failure();
  } else if (operandCount == 0 && !operands.empty()) {
    std::swap(operands, results.emplace());
  }
  if (operands.size() == 1 && operandCount > 1)
    operands.assign(operandCount, Type(operands.front()));
  return success();
}

static ParseResult parseRegions(OpAsmParser &parser, OperationState &state) {
  // The parser recurses, so the limit on depth has to hold before there is anything to verify.
  static thread_local int depth = 0;
  llvm::SaveAndRestore deeper(depth, depth + 1);
  if (depth > kMaxRegionDepth)
    return refuseDepth(state.location, state.name.getStringRef());
  return failure(parser.parseRegion(*state.addRegion()) ||
                 parser.parseKeyword(regionSeparator(state.name)) ||
                 parser.parseRegion(*state.addRegion()));
}

ParseResult parseOp(OpAsmParser &parser, OperationState &state, OpChecker check) {
  SMLoc where = parser.getCurrentLocation();
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  if (state.name.getStringRef() == "rabbet.constant" && peek(parser) != '{') {
    Attribute value;
    if (parser.parseAttribute(value, "value", state.attributes))
      return failure();
  } else if (parser.parseOperandList(operands)) {
    return failure();
  }

  bool hasRegions = !regionSeparator(state.name).empty();
  SmallVector<Type> operandTypes;
  std::optional<SmallVector<Type>> declared;
  if (parseAttributes(parser, state) ||
      parseSignature(parser, operands.size(), operandTypes, declared) ||
      parser.resolveOperands(operands, operandTypes, where, state.operands) ||
      (hasRegions && parseRegions(parser, state)))
    return failure();

  std::vector<Region *> regions;
  for (const std::unique_ptr<Region> &region : state.regions)
    regions.push_back(region.get());
  MLIRContext *context = parser.getContext();
  Inference op{context,
               state.name.getStringRef(),
               state.location,
               operandTypes,
               state.attributes.getDictionary(context),
               regions,
               state.types};
  return failure(failed(check(op)) || (declared && failed(op.matchResults(*declared))));
}

static void printTypes(OpAsmPrinter &printer, TypeRange types, bool inParentheses) {
  printer << (inParentheses ? "(" : "");
  llvm::interleaveComma(types, printer);
  printer << (inParentheses ? ")" : "");
}

static void printSignature(OpAsmPrinter &printer, Operation *op) {
  TypeRange operands = op->getOperandTypes(), results = op->getResultTypes();
  bool isUniform =
      results.size() == 1 && size_t(llvm::count(operands, results[0])) == operands.size();
  if (op->getNumRegions() == 0 && (isUniform || results.empty())) {
    TypeRange types = isUniform ? results : operands;
    printer << (types.empty() ? "" : " : ");
    return printTypes(printer, types, false);
  }
  printer << " : ";
  printTypes(printer, operands, true);
  printer << " -> ";
  printTypes(printer, results, results.size() != 1);
}

void printOp(OpAsmPrinter &printer, Operation *op) {
  if (op->getName().getStringRef() == "rabbet.constant") {
    NamedAttrList others(op->getAttrDictionary());
    printer << ' ' << others.erase("value");
    return printAttributes(printer, op, others);
  }
  if (op->getNumOperands() != 0)
    printer << ' ' << op->getOperands();
  printAttributes(printer, op, op->getAttrs());
  printSignature(printer, op);
  if (op->getNumRegions() != 0) {
    printer << ' ';
    printer.printRegion(op->getRegion(0));
    printer << ' ' << regionSeparator(op->getName()) << ' ';
    printer.printRegion(op->getRegion(1));
  }
}

} // namespace rabbet
