#include "Inference.h"

#include "mlir/IR/BuiltinTypes.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/ConvertUTF.h"

using namespace mlir;

namespace rabbet {

constexpr size_t kMaxRank = 32;
constexpr double kMaxElements = int64_t(1) << 47;
constexpr size_t kMaxShapeTerms = 256;
constexpr size_t kMaxShapeText = 4096;
constexpr unsigned kMaxShapeDepth = 12;
constexpr size_t kMaxListedTypes = 8;

//===--- Messages ---------------------------------------------------------------------------===//

Refusal::Refusal(std::optional<Location> location, StringRef opName, StringRef rule, StringRef fix,
                 TypeRange operands)
    : location(location), text(("'" + opName + "' op [" + rule + "] ").str()), fix(fix),
      operands(operands) {}

Refusal::~Refusal() {
  if (!operands.empty())
    *this << "; its operands are " << operands;
  if (location)
    emitError(*location) << text << ". " << fix;
}

Refusal &Refusal::operator<<(StringRef words) {
  text += words;
  return *this;
}

Refusal &Refusal::operator<<(const Extent &extent) { return *this << extent.str(); }
Refusal &Refusal::operator<<(const Shape &shape) { return *this << str(shape); }
Refusal &Refusal::operator<<(int64_t number) { return *this << std::to_string(number); }

Refusal &Refusal::operator<<(StringAttr quoted) {
  llvm::raw_string_ostream(text) << Attribute(quoted);
  return *this;
}

Refusal &Refusal::operator<<(Type type) {
  llvm::raw_string_ostream(text) << type;
  return *this;
}

Refusal &Refusal::operator<<(TypeRange types) {
  *this << "(";
  for (size_t i = 0; i < std::min(types.size(), kMaxListedTypes); ++i)
    *this << (i ? ", " : "") << types[i];
  return *this << (types.size() > kMaxListedTypes ? ", ...)" : ")");
}

Refusal Inference::refuse(StringRef rule, StringRef fix) const {
  return Refusal(location, name, rule, fix, operandTypes);
}

bool isText(StringRef bytes) {
  const llvm::UTF8 *start = bytes.bytes_begin();
  return llvm::isLegalUTF8String(&start, bytes.bytes_end());
}

//===--- Tensor types -----------------------------------------------------------------------===//

static bool isBool(Type type) { return type.isSignlessInteger(1); }
static bool isFloat(Type type) {
  return type.isF16() || type.isBF16() || type.isF32() || type.isF64();
}
static bool isInteger(Type type) {
  auto integer = dyn_cast<IntegerType>(type);
  return integer && !integer.isSigned() &&
         llvm::is_contained({8u, 16u, 32u, 64u}, integer.getWidth());
}

bool isNarrow(Type type) {
  return type.isSignlessInteger(4) || type.isUnsignedInteger(4) ||
         isa<Float8E4M3FNType, Float8E4M3FNUZType, Float8E5M2Type, Float8E5M2FNUZType>(type);
}

Type Inference::boolType() const { return IntegerType::get(context, 1); }
Type Inference::int64Type() const { return IntegerType::get(context, 64); }

static RankedTensorType tensorType(const Shape &shape, Type dtype) {
  SmallVector<int64_t> sizes;
  for (const Extent &extent : shape)
    sizes.push_back(extent.asConstant().value_or(ShapedType::kDynamic));
  if (!ShapedType::isDynamicShape(sizes))
    return RankedTensorType::get(sizes, dtype);
  return RankedTensorType::get(sizes, dtype, ShapeAttr::get(dtype.getContext(), shape));
}

LogicalResult Inference::checkDtype(Type dtype) const {
  if (isBool(dtype) || isInteger(dtype) || isFloat(dtype) || isNarrow(dtype))
    return success();
  return refuse("op.dtype", "Use i1, i4 to i64, ui4 to ui64, an 8-bit float, f16, bf16, f32 or f64.")
         << dtype << " is not a dtype of this dialect";
}

LogicalResult Inference::checkShape(const Shape &shape) const {
  if (shape.size() > kMaxRank)
    return refuse("op.rank-limit", "Merge some dimensions.")
           << "a tensor has rank " << int64_t(shape.size()) << ", and the limit is 32";

  // Bounds on the expression for the number of elements, found without multiplying it out.
  double elements = 1, terms = 1;
  size_t factors = 0, characters = 0;
  for (const Extent &extent : shape) {
    if (extent.isTooLarge())
      return refuse("op.extent-limit", "Give some of the symbols fixed values.")
             << "an extent overflows, or is too long an expression";
    Measure size = extent.measure();
    terms *= std::max<size_t>(size.terms, 1);
    factors += size.factors;
    characters += size.characters;
    if (terms > kMaxShapeTerms || factors > kMaxRank || characters > kMaxShapeText ||
        size.depth > kMaxShapeDepth)
      return refuse("op.shape-limit", "Give some of the symbols fixed values.")
             << "the shape " << shape << " is too complex";
    if (extent.provablyBelow(0))
      return refuse("op.negative-extent", "Extents count elements, so give each one in full.")
             << "the shape " << shape << " has a negative extent";
    elements *= std::max(size.weight, 1.0);
    if (std::max(elements, size.innerWeight) > kMaxElements)
      return refuse("op.element-limit", "Work on smaller pieces.")
             << "the shape " << shape << " is past the limit of 2^47 elements";
  }
  return success();
}

LogicalResult Inference::read(Type type, Tensor &tensor) const {
  auto ranked = dyn_cast<RankedTensorType>(type);
  if (!ranked)
    return refuse("op.tensor", "A scalar is a tensor of rank 0, such as tensor<f32>.")
           << type << " is not a ranked tensor";
  tensor.dtype = ranked.getElementType();
  if (failed(checkDtype(tensor.dtype)))
    return failure();

  auto names = dyn_cast_or_null<ShapeAttr>(ranked.getEncoding());
  ArrayRef<int64_t> sizes = ranked.getShape();
  tensor.shape = names ? names.getExtents().vec() : Shape(sizes.begin(), sizes.end());
  auto agrees = [](const Extent &extent, int64_t size) {
    return extent.asConstant().value_or(ShapedType::kDynamic) == size;
  };
  bool isNamed = ranked.hasStaticShape()
                     ? !ranked.getEncoding()
                     : names && std::equal(tensor.shape.begin(), tensor.shape.end(), sizes.begin(),
                                           sizes.end(), agrees);
  if (!isNamed)
    return refuse("op.named-extents", "Write tensor<?x3xf32, #rabbet.shape<[n, 3]>>, or, if all "
                                      "extents are constants, no encoding.")
           << "the encoding of " << type << " does not name its extents";
  return checkShape(tensor.shape);
}

LogicalResult Inference::give(const Shape &shape, Type dtype) {
  if (failed(checkDtype(dtype)) || failed(checkShape(shape)))
    return failure();
  results.push_back(tensorType(shape, dtype));
  return success();
}

//===--- Running a rule ---------------------------------------------------------------------===//

LogicalResult Inference::infer(LogicalResult (*rule)(Inference &), int least, int most,
                               ArrayRef<StringRef> known) {
  for (NamedAttribute attribute : attributes) {
    StringRef key = attribute.getName();
    if (!key.contains('.') && !llvm::is_contained(known, key))
      return refuse("op.unknown-attribute", "Its attributes are [" + llvm::join(known, ", ") + "].")
             << "it has no attribute " << attribute.getName();
  }
  int64_t count = operandTypes.size();
  if (count < least || (most >= 0 && count > most)) {
    StringRef limit = least == most ? "" : count < least ? "at least " : "at most ";
    return refuse("op.operand-count", "See the op's reference page.")
           << "it takes " << limit << int64_t(count < least ? least : most) << " operand(s), not "
           << count;
  }
  operands.resize(count);
  for (int64_t i = 0; i < count; ++i)
    if (failed(read(operandTypes[i], operands[i])))
      return failure();
  return rule(*this);
}

LogicalResult Inference::matchResults(TypeRange declared) const {
  return checkSameTypes("op.result-type", "op.result-dtype",
                        "Correct the declared type, or leave it out.", "it gives ", results,
                        ", but is declared to give ", declared);
}

//===--- Attributes -------------------------------------------------------------------------===//

int64_t Inference::integer(StringRef attribute) const {
  return attributes.getAs<IntegerAttr>(attribute).getInt();
}
ArrayRef<int64_t> Inference::integers(StringRef attribute) const {
  return attributes.getAs<DenseI64ArrayAttr>(attribute).asArrayRef();
}
double Inference::real(StringRef attribute) const {
  return attributes.getAs<FloatAttr>(attribute).getValueAsDouble();
}
bool Inference::flag(StringRef attribute) const {
  return attributes.getAs<BoolAttr>(attribute).getValue();
}
StringRef Inference::string(StringRef attribute) const {
  return attributes.getAs<StringAttr>(attribute).getValue();
}
Type Inference::type(StringRef attribute) const {
  return attributes.getAs<TypeAttr>(attribute).getValue();
}
Shape Inference::extents(StringRef attribute) const { return extentsIn(attributes.get(attribute)); }

//===--- Shared checks ----------------------------------------------------------------------===//

LogicalResult Inference::checkDomain(StringRef rule, Type dtype, Domain domain) const {
  auto expect = [&](bool holds, StringRef expected) -> LogicalResult {
    if (holds)
      return success();
    return refuse(rule, "Convert it with astype (rabbet.cast).")
           << "it takes " << expected << ", not " << dtype;
  };
  if (isNarrow(dtype))
    return refuse("op.narrow-dtype", "Widen it with astype (rabbet.cast).")
           << "it cannot compute in " << dtype;
  switch (domain) {
  case Domain::Floats:
    return expect(isFloat(dtype), "floats");
  case Domain::Integers:
    return expect(isInteger(dtype), "integers");
  case Domain::Numbers:
    return expect(!isBool(dtype), "floats or integers");
  case Domain::Bits:
    return expect(!isFloat(dtype), "bool or integers");
  case Domain::Everything:
    break;
  }
  return success();
}

LogicalResult Inference::checkSameDtype(StringRef rule, ArrayRef<Tensor> tensors) const {
  for (const Tensor &tensor : tensors)
    if (tensor.dtype != tensors.front().dtype)
      return refuse(rule, "Convert one of them with astype (rabbet.cast).")
             << "the dtypes " << tensors.front().dtype << " and " << tensor.dtype << " differ";
  return success();
}

LogicalResult Inference::checkAxes(ArrayRef<int64_t> axes, int64_t rank) const {
  std::vector<bool> seen(rank);
  for (int64_t axis : axes) {
    if (axis < 0 || axis >= rank)
      return refuse("op.axis", "Count axes from 0, and stay below the rank.")
             << "a tensor of rank " << rank << " has no axis " << axis;
    if (seen[axis])
      return refuse("op.repeated-axis", "Name each axis once.")
             << "axis " << axis << " is repeated";
    seen[axis] = true;
  }
  return success();
}

LogicalResult Inference::checkChoice(StringRef attribute, ArrayRef<StringRef> choices) const {
  StringRef choice = string(attribute);
  if (llvm::is_contained(choices, choice))
    return success();
  return refuse("op.choice", "Use one of: " + llvm::join(choices, ", ") + ".")
         << "there is no " << attribute << " " << StringAttr::get(context, choice);
}

LogicalResult Inference::checkKind(ArrayRef<StringRef> choices) const {
  if (failed(checkChoice("kind", choices)))
    return failure();
  if (string("kind") == "set") // It only moves elements.
    return success();
  bool isArithmetic = string("kind") == "sum" || string("kind") == "prod";
  return checkDomain("combine.dtype", operands[0].dtype,
                     isArithmetic ? Domain::Numbers : Domain::Everything);
}

static bool differInDtypeAtMost(Type a, Type b) {
  auto first = dyn_cast<RankedTensorType>(a), second = dyn_cast<RankedTensorType>(b);
  return first && second && first.getShape() == second.getShape() &&
         first.getEncoding() == second.getEncoding();
}

LogicalResult Inference::checkSameTypes(StringRef rule, StringRef dtypeRule, StringRef fix,
                                        StringRef firstLabel, TypeRange first,
                                        StringRef secondLabel, TypeRange second) const {
  if (first == second)
    return success();
  bool sameShapes =
      std::equal(first.begin(), first.end(), second.begin(), second.end(), differInDtypeAtMost);
  return refuse(sameShapes ? dtypeRule : rule, fix) << firstLabel << first << secondLabel << second;
}

} // namespace rabbet
