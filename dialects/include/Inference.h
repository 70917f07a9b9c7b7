// What an inference function sees of an operation, and how it refuses one.
//
// MLIR's assertions abort the process, and inference runs on operations that nothing has verified.
// So `infer` first establishes that operands are tensors of the dialect, in the right number, and
// that attributes have their declared kinds. The functions of Rules.h rely on that much, no more.

#ifndef RABBET_INFERENCE_H
#define RABBET_INFERENCE_H

#include "Attributes.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/IR/TypeRange.h"

namespace rabbet {

using llvm::ArrayRef;
using llvm::LogicalResult;
using llvm::StringRef;

constexpr int kMaxRegionDepth = 32;
// Later phases count operations and compare bounds in 64 bits, with factors of their own.
constexpr double kMaxWork = int64_t(1) << 56;

struct Tensor {
  Shape shape;
  mlir::Type dtype;

  int64_t rank() const { return shape.size(); }
};

/// A set of dtypes. None has the narrow ones.
enum class Domain { Floats, Integers, Numbers, Bits, Everything };

/// A broken rule. Stream the details into it; the error is emitted as it goes out of scope.
class Refusal {
public:
  Refusal(std::optional<mlir::Location> location, StringRef opName, StringRef rule, StringRef fix,
          mlir::TypeRange operands = {});
  Refusal(const Refusal &) = delete;
  ~Refusal();

  Refusal &operator<<(StringRef words);
  Refusal &operator<<(const Extent &extent);
  Refusal &operator<<(const Shape &shape);
  Refusal &operator<<(mlir::StringAttr quoted);
  Refusal &operator<<(mlir::Type type);
  Refusal &operator<<(mlir::TypeRange types);
  Refusal &operator<<(int64_t number);
  operator LogicalResult() const { return llvm::failure(); }

private:
  std::optional<mlir::Location> location;
  std::string text, fix;
  mlir::TypeRange operands;
};

class Inference {
public:
  mlir::MLIRContext *context;
  StringRef name;
  std::optional<mlir::Location> location;
  mlir::TypeRange operandTypes;
  mlir::DictionaryAttr attributes;
  std::vector<mlir::Region *> regions;
  llvm::SmallVectorImpl<mlir::Type> &results;
  std::vector<Tensor> operands = {};

  /// Runs `rule`, if there are `least` to `most` (or -1) operands, all tensors, and no attributes
  /// but the `known` ones.
  LogicalResult infer(LogicalResult (*rule)(Inference &), int least, int most,
                      ArrayRef<StringRef> known);
  /// Checks that `declared` is what was inferred.
  LogicalResult matchResults(mlir::TypeRange declared) const;

  Refusal refuse(StringRef rule, StringRef fix) const;
  /// Adds a result, if a tensor can have that shape and dtype.
  LogicalResult give(const Shape &shape, mlir::Type dtype);
  LogicalResult give(const Tensor &tensor) { return give(tensor.shape, tensor.dtype); }
  /// Checks that `type` is a tensor of the dialect, and reads it.
  LogicalResult read(mlir::Type type, Tensor &tensor) const;

  int64_t integer(StringRef attribute) const;
  ArrayRef<int64_t> integers(StringRef attribute) const;
  double real(StringRef attribute) const;
  bool flag(StringRef attribute) const;
  StringRef string(StringRef attribute) const;
  mlir::Type type(StringRef attribute) const;
  Shape extents(StringRef attribute) const;

  // Checks that several ops share. A `rule` argument is the name to refuse under.
  LogicalResult checkDtype(mlir::Type dtype) const;
  LogicalResult checkDomain(StringRef rule, mlir::Type dtype, Domain domain) const;
  LogicalResult checkSameDtype(StringRef rule, ArrayRef<Tensor> tensors) const;
  LogicalResult checkAxes(ArrayRef<int64_t> axes, int64_t rank) const;
  LogicalResult checkChoice(StringRef attribute, ArrayRef<StringRef> choices) const;
  /// Checks that `kind` is one of `choices`, and can combine elements of the first operand.
  LogicalResult checkKind(ArrayRef<StringRef> choices) const;
  /// Checks that two lists of types are equal, under `dtypeRule` if only dtypes differ.
  LogicalResult checkSameTypes(StringRef rule, StringRef dtypeRule, StringRef fix,
                               StringRef firstLabel, mlir::TypeRange first, StringRef secondLabel,
                               mlir::TypeRange second) const;

  mlir::Type boolType() const;
  mlir::Type int64Type() const;

private:
  LogicalResult checkShape(const Shape &shape) const;
};

bool isNarrow(mlir::Type dtype);
bool isText(StringRef bytes);

} // namespace rabbet

#endif // RABBET_INFERENCE_H
