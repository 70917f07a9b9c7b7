// The dialect, the attributes that hold extents, and the classes from which its operations are declared.

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Rabbet_Dialect : Dialect {
  let name = "rabbet";
  let summary = "Strict tensor primitives with symbolic extents";
  let cppNamespace = "::rabbet";
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasConstantMaterializer = 1;
  // One parser, printer and checker serve every op, by reading attributes from a dictionary.
  let usePropertiesForAttributes = 0;
  let extraClassDeclaration = "void registerAttributesAndTypes();";
}

class Rabbet_Attr<string name, string keyword> : AttrDef<Rabbet_Dialect, name> {
  let mnemonic = keyword;
  let hasCustomAssemblyFormat = 1;
}

def Rabbet_ExtentAttr : Rabbet_Attr<"Extent", "extent"> {
  let summary = "an extent";
  let parameters = (ins "::rabbet::Extent":$value);
}

def Rabbet_ShapeAttr : Rabbet_Attr<"Shape", "shape"> {
  let summary = "a list of extents";
  let parameters = (ins AttrParameter<"::rabbet::Shape", "", "::rabbet::ShapeRef">:$extents);
}

// ODS checks nothing here, so that the inference function is the one judge of types.
def Rabbet_Tensor : Type<CPred<"((void)$_self, true)">, "tensor">;

// A named constraint. The name appears in the error, the reference page and a negative test.
// One that ends in `dtype` is raised as a DTypeError, and any other as a ShapeError.
class Rule<string ruleName, string ruleText> {
  string name = ruleName;
  string text = ruleText;
}

def Rabbet_CommonRules {
  list<Rule> rules = [
    Rule<"op.operand-count", "The op has as many operands as its signature says.">,
    Rule<"op.unknown-attribute", "An attribute is one of the op's own, or has a dot in its name.">,
    Rule<"op.tensor", "Operands and results are ranked tensors.">,
    Rule<"op.dtype", "Elements are `i1`, `i8` to `i64`, `ui8` to `ui64`, `f16`, `bf16`, `f32`, `f64`, or [narrow](#quantisation).">,
    Rule<"op.narrow-dtype", "An op that computes does not take a narrow dtype.">,
    Rule<"op.named-extents", "A type with a `?` has a `#rabbet.shape` that is symbolic exactly there and agrees elsewhere. A static type has no encoding.">,
    Rule<"op.negative-extent", "No extent of a tensor is provably negative.">,
    Rule<"op.rank-limit", "A tensor has at most 32 dimensions.">,
    Rule<"op.element-limit", "A tensor has at most 2^47 elements. An extent of 0 counts as 1, and a symbolic one as the sum of its coefficients' magnitudes, which is also limited inside a division.">,
    Rule<"op.shape-limit", "Multiplied out, a tensor's extents give at most 256 terms of 32 factors. They have at most 4,096 characters of factors, and divisions at most 12 deep.">,
    Rule<"op.extent-limit", "Any extent has 64-bit coefficients, at most 1,024 terms of 64 factors, at most 2^20 characters of factors, and divisions at most 24 deep.">,
    Rule<"op.axis", "An axis is at least 0 and less than the rank.">,
    Rule<"op.repeated-axis", "A list of axes names none twice.">,
    Rule<"op.choice", "A `kind` or a `predicate` is one of those that the op lists.">,
    Rule<"op.result-type", "Declared results are exactly the inferred ones, in number, shape and encoding.">,
    Rule<"op.result-dtype", "A declared result has the inferred dtype.">,
    Rule<"attribute.field", "Each field of a target, a schedule or a packing is what its entry below says.">,
    Rule<"op.unbound-symbol", "Every symbol is in a function's argument types, or is bound by `rabbet.bind`.">,
    Rule<"op.symbol-range", "A range on a symbol, as in `n[to 512]`, is one that the shape of an input has.">
  ];
}

// `infer` names the function of Rules.h that holds all of the op's checks and gives its result
// types. The builder, the parser and the verifier all call it.
class Rabbet_Op<string mnemonic, string infer, list<Trait> traits = [Pure]>
    : Op<Rabbet_Dialect, mnemonic,
         traits # [DeclareOpInterfaceMethods<InferTypeOpInterface,
                                             ["inferReturnTypes", "refineReturnTypes"]>]> {
  dag inputs = (ins);
  dag options = (ins);
  int minOperands = !size(inputs);
  int maxOperands = !size(inputs); // -1 for any number
  list<Rule> rules = [];
  string folder = ""; // a function of Folders.h

  let arguments = !con(inputs, options);
  let results = (outs Rabbet_Tensor:$result);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let hasFolder = !ne(folder, "");
  let extraClassDefinition =
      "RABBET_DEFINE_OP($cppClass, " # infer # ", " # minOperands # ", " # maxOperands # ")" #
      !if(!empty(folder), "", " RABBET_DEFINE_FOLDER($cppClass, " # folder # ")");
}

defvar kindDtype = Rule<"combine.dtype", "`sum` and `prod` do not take bool.">;
