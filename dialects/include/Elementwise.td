// Elementwise

defvar sameShape = Rule<"elementwise.same-shape", "The operands have one shape: nothing broadcasts.">;
defvar sameDtype = Rule<"elementwise.same-dtype", "The operands have one dtype: nothing is promoted.">;
defvar takesDtype = Rule<"elementwise.dtype", "The dtype is one that the op takes.">;

// The dtypes that an op takes: an enumerator of `Domain`, and its description.
class Domain<string cppName, string description> {
  string name = cppName;
  string text = description;
}
def Floats : Domain<"Floats", "floats">;
def Integers : Domain<"Integers", "integers">;
def Numbers : Domain<"Numbers", "floats and integers">;
def Bits : Domain<"Bits", "bool and integers">;
def Everything : Domain<"Everything", "any dtype">;

class Rabbet_UnaryOp<string mnemonic, Domain domain, string meaning>
    : Rabbet_Op<mnemonic, "inferElementwiseOn<Domain::" # domain.name # ">"> {
  let summary = meaning;
  let description = "Takes " # domain.text # ".";
  let inputs = (ins Rabbet_Tensor:$input);
  let rules = [takesDtype];
}

class Rabbet_BinaryOp<string mnemonic, Domain domain, string meaning, string details = "">
    : Rabbet_Op<mnemonic, "inferElementwiseOn<Domain::" # domain.name # ">"> {
  let summary = meaning;
  let description = "Takes " # domain.text # ". " # details;
  let inputs = (ins Rabbet_Tensor:$lhs, Rabbet_Tensor:$rhs);
  let rules = [sameShape, sameDtype, takesDtype];
  let folder = "foldBinary";
}

let folder = "foldInvolution" in
def Rabbet_NegOp : Rabbet_UnaryOp<"neg", Numbers, "Negation; integers wrap">;
def Rabbet_AbsOp : Rabbet_UnaryOp<"abs", Numbers, "Absolute value; the least integer stays as it is">;
let folder = "foldInvolution" in
def Rabbet_NotOp : Rabbet_UnaryOp<"not", Bits, "Inverts every bit">;
def Rabbet_ExpOp : Rabbet_UnaryOp<"exp", Floats, "The exponential">;
def Rabbet_Expm1Op : Rabbet_UnaryOp<"expm1", Floats, "`exp(x) - 1`, accurate near 0">;
def Rabbet_LogOp : Rabbet_UnaryOp<"log", Floats, "The natural logarithm">;
def Rabbet_Log1pOp : Rabbet_UnaryOp<"log1p", Floats, "`log(1 + x)`, accurate near 0">;
def Rabbet_SqrtOp : Rabbet_UnaryOp<"sqrt", Floats, "The square root">;
def Rabbet_TanhOp : Rabbet_UnaryOp<"tanh", Floats, "The hyperbolic tangent">;
def Rabbet_ErfOp : Rabbet_UnaryOp<"erf", Floats, "The error function">;
def Rabbet_SinOp : Rabbet_UnaryOp<"sin", Floats, "The sine">;
def Rabbet_CosOp : Rabbet_UnaryOp<"cos", Floats, "The cosine">;
def Rabbet_FloorOp : Rabbet_UnaryOp<"floor", Floats, "Rounds down">;
def Rabbet_RoundOp : Rabbet_UnaryOp<"round", Floats, "Rounds to the nearest integer, halves to even">;

def Rabbet_AddOp : Rabbet_BinaryOp<"add", Numbers, "Addition", "Integers wrap.">;
def Rabbet_SubOp : Rabbet_BinaryOp<"sub", Numbers, "Subtraction", "Integers wrap.">;
def Rabbet_MulOp : Rabbet_BinaryOp<"mul", Numbers, "Multiplication", "Integers wrap.">;
def Rabbet_DivOp : Rabbet_BinaryOp<"div", Numbers, "Division",
    "Integers truncate, give 0 for a divisor of 0, and wrap on overflow.">;
def Rabbet_RemOp : Rabbet_BinaryOp<"rem", Numbers, "The remainder, with the sign of `lhs`",
    "This is C's `%` and `fmod`. Integers give 0 for a divisor of 0.">;
def Rabbet_PowOp : Rabbet_BinaryOp<"pow", Numbers, "`lhs` to the power `rhs`",
    "Integers are exact, and wrap. A negative exponent gives 0 unless the base is 1 or -1.">;
def Rabbet_MaxOp : Rabbet_BinaryOp<"max", Everything, "The larger operand", "NaN propagates.">;
def Rabbet_MinOp : Rabbet_BinaryOp<"min", Everything, "The smaller operand", "NaN propagates.">;
def Rabbet_Atan2Op : Rabbet_BinaryOp<"atan2", Floats, "The angle of the point (`rhs`, `lhs`)">;
def Rabbet_AndOp : Rabbet_BinaryOp<"and", Bits, "Bitwise and">;
def Rabbet_OrOp : Rabbet_BinaryOp<"or", Bits, "Bitwise or">;
def Rabbet_XorOp : Rabbet_BinaryOp<"xor", Bits, "Bitwise exclusive or">;
def Rabbet_ShiftLeftOp : Rabbet_BinaryOp<"shift_left", Integers, "Shifts left",
    "A negative count, or one of the full width or more, gives 0.">;
def Rabbet_ShiftRightOp : Rabbet_BinaryOp<"shift_right", Integers, "Shifts right, keeping the sign",
    "A negative count, or one of the full width or more, leaves only the sign: 0 or -1.">;

def Rabbet_CompareOp : Rabbet_Op<"compare", "inferCompare"> {
  let summary = "Compares elements, and gives bool";
  let description = "`predicate` is `eq`, `ne`, `lt`, `le`, `gt` or `ge`. Only `ne` holds for NaN.";
  let inputs = (ins Rabbet_Tensor:$lhs, Rabbet_Tensor:$rhs);
  let options = (ins StrAttr:$predicate);
  let rules = [sameShape, sameDtype];
}

def Rabbet_SelectOp : Rabbet_Op<"select", "inferSelect"> {
  let summary = "`on_true` where `condition` holds, and `on_false` elsewhere";
  let inputs = (ins Rabbet_Tensor:$condition, Rabbet_Tensor:$on_true, Rabbet_Tensor:$on_false);
  let rules = [
    Rule<"select.condition-dtype", "`condition` is bool.">,
    Rule<"select.same-dtype", "`on_true` and `on_false` have one dtype.">,
    sameShape
  ];
  let folder = "foldSelect";
}

def Rabbet_CastOp : Rabbet_Op<"cast", "inferCast"> {
  let summary = "Converts values to another dtype";
  let description = [{
    From a float to an integer it truncates and saturates, and NaN gives 0. Between integers it
    wraps. To a float it rounds to nearest. To bool it is `!= 0`.
  }];
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins TypeAttr:$dtype);
  let folder = "foldCast";
}

def Rabbet_BitcastOp : Rabbet_Op<"bitcast", "inferBitcast"> {
  let summary = "Reads the same bits as another dtype";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins TypeAttr:$dtype);
  let rules = [Rule<"bitcast.dtype", "The two dtypes are equally wide, and neither is bool.">];
  let folder = "foldIdentity";
}
