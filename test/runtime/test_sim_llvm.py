"""What LLVM's NVPTX back end emits for general code, libdevice included, against NumPy."""

import functools
import itertools
import math
import subprocess
from dataclasses import dataclass
from pathlib import Path

import llvm
import ml_dtypes
import numpy as np
import pytest
from cuda.pathfinder import find_bitcode_lib
from sim_harness import Out, loaded

TOOLS = Path(llvm.__path__[0]) / "bin"
COUNT = 1024
FLOATS = {"float16": "half", "bfloat16": "bfloat", "float32": "float", "float64": "double"}
INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


@dataclass(frozen=True)
class Case:
    """`code` computes %r of type {R} from %a and %b of type {T}; {B} is a vector of bits."""

    name: str
    source: str
    result: str
    code: str
    expected: object
    prepare: object = None
    ulps: float = 0


def llvm_type(dtype):
    return FLOATS.get(dtype) or f"i{np.dtype(dtype).itemsize * 8}"


def function(case, width):
    def vector(element):
        return element if width == 1 else f"<{width} x {element}>"

    source, result = vector(llvm_type(case.source)), vector(llvm_type(case.result))
    seven = "7" if width == 1 else f"splat ({llvm_type(case.source)} 7)"
    return f"""
define ptx_kernel void @{case.name}(ptr noalias readonly %x, ptr addrspace(1) %y, ptr %z) {{
entry:
  %i = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %pa = getelementptr {source}, ptr %x, i32 %i
  %pb = getelementptr {source}, ptr addrspace(1) %y, i32 %i
  %a = load {source}, ptr %pa
  %b = load {source}, ptr addrspace(1) %pb
  {case.code.format(T=source, R=result, B=vector("i1"), seven=seven)}
  %pr = getelementptr {result}, ptr %z, i32 %i
  store {result} %r, ptr %pr
  ret void
}}"""


def tool(name, *arguments, text):
    done = subprocess.run([TOOLS / name, *arguments], input=text, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def compile_ptx(cases, arch, width=1, top=""):
    functions = "".join(function(case, width) for case in cases)
    text = f'target triple = "nvptx64-nvidia-cuda"\n{top}\n{functions}'.encode()
    if "@__nv_" in top:
        libdevice = find_bitcode_lib("device")
        text = tool("llvm-link", "-", libdevice, "--only-needed", "--internalize", text=text)
        text = tool("opt", "-O2", f"-mcpu={arch}", text=text)
    return tool("llc", f"-mcpu={arch}", "-mattr=+ptx88", text=text).decode()


@functools.cache
def samples(dtype, seed):
    """Every pair of awkward values, then random values of all sizes."""
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2.5, np.inf, info.max, info.tiny, info.smallest_subnormal]
        edges = [np.nan, *map(float, edges), *(-float(edge) for edge in edges)]
        scales = np.exp2(rng.integers(-4, 5, COUNT) * rng.choice([1, 1, 3, 18], COUNT))
        values = (rng.standard_normal(COUNT) * scales).astype(dtype)
    else:
        info = np.iinfo(dtype)
        edges = [0, 1, 2, 3, info.max, info.max - 1, info.min, info.min + 1, max(info.min, -1)]
        values = rng.integers(info.min, info.max, COUNT, dtype, endpoint=True)
        values >>= rng.integers(0, info.bits, COUNT, dtype) * rng.integers(0, 2, COUNT, dtype)
    pairs = [pair[seed] for pair in itertools.product(edges, repeat=2)]
    values[: len(pairs)] = np.array(pairs, dtype)
    return values


def check(cases, arch, width=1, top=""):
    ptx = compile_ptx(cases, arch, width, top)
    with loaded(ptx) as launch, np.errstate(all="ignore"):
        for case in cases:
            a, b = samples(case.source, 0), samples(case.source, 1)
            if case.prepare:
                a, b = case.prepare(a, b)
            expected = np.asarray(case.expected(a, b)).astype(case.result)
            *_, actual = launch(a, b, Out(COUNT, case.result), block=COUNT // width, name=case.name)
            compare(case, actual, expected)


def compare(case, actual, expected):
    if case.result not in FLOATS:
        np.testing.assert_array_equal(actual, expected, case.name)
        return
    info = ml_dtypes.finfo(case.result)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    rtol, atol = case.ulps * float(info.eps), case.ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=case.name)


def exact(function):
    """Applies a function of Python's integers, and wraps its result."""

    def apply(a, b):
        values = [function(x, y) % 2**64 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        return np.array(values, np.uint64)

    return apply


def call(name, *arguments):
    return f"%r = call {{R}} @{name}({', '.join(arguments)})"


A, B = "{T} %a", "{T} %b"


def integer_cases(dtype):
    info = np.iinfo(dtype)
    s, bits, mask = "s" if info.min else "u", info.bits, 2**info.bits - 1

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    def divisors(a, b):
        return a, np.where((b == 0) | ((a == info.min) & (b == -1)), 7, b).astype(dtype)

    def shifts(a, b):
        return a, b % bits

    def instruction(name):
        return f"%r = {name} {A}, %b"

    def by_constant(name):
        return f"%r = {name} {A}, {{seven}}"

    table = {
        **{
            name: (instruction(name), getattr(np, numpy_name))
            for name, numpy_name in [
                ("add", "add"),
                ("sub", "subtract"),
                ("mul", "multiply"),
                ("and", "bitwise_and"),
                ("or", "bitwise_or"),
                ("xor", "bitwise_xor"),
            ]
        },
        "div": (instruction(f"{s}div"), exact(quotient), divisors),
        "rem": (instruction(f"{s}rem"), np.fmod, divisors),
        "div7": (by_constant(f"{s}div"), exact(lambda a, b: quotient(a, 7))),
        "rem7": (by_constant(f"{s}rem"), lambda a, b: np.fmod(a, 7)),
        "shl": (instruction("shl"), np.left_shift, shifts),
        "shr": (instruction("ashr" if info.min else "lshr"), np.right_shift, shifts),
        "min": (call(f"llvm.{s}min", A, B), np.minimum),
        "max": (call(f"llvm.{s}max", A, B), np.maximum),
        "saturating": (
            call(f"llvm.{s}add.sat", A, B),
            exact(lambda a, b: min(max(a + b, info.min), info.max)),
        ),
        "select": (
            f"%c = icmp {s}le {A}, %b\n%s = sub {A}, %b\n%r = select {{B}} %c, {{T}} %s, {B}",
            lambda a, b: np.where(a <= b, a - b, b),
        ),
    }
    if info.min:
        table["abs"] = (call("llvm.abs", A, "i1 0"), lambda a, b: np.abs(a))
    else:
        table |= {
            "popcount": (call("llvm.ctpop", A), lambda a, b: np.bitwise_count(a)),
            "leading": (call("llvm.ctlz", A, "i1 0"), exact(lambda a, b: bits - a.bit_length())),
            "reverse": (
                call("llvm.bitreverse", A),
                exact(lambda a, b: int(f"{a:0{bits}b}"[::-1], 2)),
            ),
            "funnel": (
                call("llvm.fshl", A, B, B),
                exact(lambda a, b: ((a << bits | b) << b % bits >> bits) & mask),
            ),
        }
    return [Case(f"{name}_{dtype}", dtype, dtype, *row) for name, row in table.items()]


def float_cases(dtype):
    def wide(function):
        return lambda a, b: function(a.astype(np.float64), b.astype(np.float64))

    def unary(function):
        return wide(lambda a, b: function(a))

    table = {
        "add": (f"%r = fadd {A}, %b", np.add),
        "sub": (f"%r = fsub {A}, %b", np.subtract),
        "mul": (f"%r = fmul {A}, %b", np.multiply),
        "div": (f"%r = fdiv {A}, %b", np.divide),
        "neg": (f"%r = fneg {A}", unary(np.negative)),
        "abs": (call("llvm.fabs", A), unary(np.abs)),
        "sqrt": (call("llvm.sqrt", A), unary(np.sqrt)),
        "floor": (call("llvm.floor", A), unary(np.floor)),
        "ceil": (call("llvm.ceil", A), unary(np.ceil)),
        "trunc": (call("llvm.trunc", A), unary(np.trunc)),
        "even": (call("llvm.roundeven", A), unary(np.rint)),
        "copysign": (call("llvm.copysign", A, B), wide(np.copysign)),
        "minimum": (call("llvm.minimum", A, B), wide(np.minimum)),
        "maximum": (call("llvm.maximum", A, B), wide(np.maximum)),
        "minnum": (call("llvm.minnum", A, B), wide(np.fmin)),
        "maxnum": (call("llvm.maxnum", A, B), wide(np.fmax)),
    }
    comparisons = {
        "oeq": np.equal,
        "une": np.not_equal,
        "olt": np.less,
        "oge": np.greater_equal,
        "ugt": lambda a, b: ~(a <= b),
        "one": lambda a, b: (a < b) | (a > b),
        "uno": lambda a, b: np.isnan(a) | np.isnan(b),
    }
    cases = [Case(f"{name}_{dtype}", dtype, dtype, *row) for name, row in table.items()]
    for name, expected in comparisons.items():
        code = f"%c = fcmp {name} {A}, %b\n%r = zext {{B}} %c to {{R}}"
        cases.append(Case(f"{name}_{dtype}", dtype, "uint8", code, wide(expected)))
    return cases


def cast_case(source, result):
    sizes = np.dtype(source).itemsize, np.dtype(result).itemsize
    name, expected, ulps = f"{source}_to_{result}", lambda a, b: a, 0
    if source in FLOATS and result not in FLOATS:
        info = np.iinfo(result)

        def saturate(a, b):
            values = np.nan_to_num(a.astype(np.float64)).tolist()
            return np.array([min(max(int(x), info.min), info.max) for x in values], result)

        code = call(f"llvm.fpto{'s' if info.min else 'u'}i.sat", A)
        return Case(name, source, result, code, saturate)
    if source in FLOATS:
        operation = "fpext" if sizes[0] < sizes[1] else "fptrunc"
    elif result in FLOATS:
        operation = "uitofp" if source[0] == "u" else "sitofp"
    else:
        operation = "trunc" if sizes[0] > sizes[1] else "zext" if source[0] == "u" else "sext"
    if result == "bfloat16" and source != "float32":
        ulps = 1  # ml_dtypes rounds twice, through float32.
    return Case(name, source, result, f"%r = {operation} {A} to {{R}}", expected, ulps=ulps)


def cast_cases():
    dtypes = [*INTEGERS, *FLOATS]
    return [
        cast_case(source, result)
        for source, result in itertools.permutations(dtypes, 2)
        if (source in FLOATS) != (result in FLOATS)
        or np.dtype(source).itemsize != np.dtype(result).itemsize
    ]


SETTINGS = [
    ("sm_75", 1),
    ("sm_80", 4),
    ("sm_90", 4),
    *(
        pytest.param(*setting, marks=pytest.mark.slow)
        for setting in [("sm_75", 4), ("sm_80", 1), ("sm_90", 1), ("sm_100", 8), ("sm_120", 2)]
    ),
]


@pytest.mark.parametrize(("arch", "width"), SETTINGS)
def test_integer_arithmetic(arch, width):
    check([case for dtype in INTEGERS for case in integer_cases(dtype)], arch, width)


@pytest.mark.parametrize(("arch", "width"), SETTINGS)
def test_float_arithmetic(arch, width):
    check([case for dtype in FLOATS for case in float_cases(dtype)], arch, width)


@pytest.mark.parametrize(("arch", "width"), SETTINGS)
def test_casts(arch, width):
    check(cast_cases(), arch, width)


UNARY = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "sinh", "cosh", "cbrt")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh")},
    **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rint": np.rint,
}
BINARY = {"pow": np.power, "atan2": np.arctan2, "fmod": np.fmod}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice(dtype):
    cases, declarations, type_ = [], "", FLOATS[dtype]
    for name, reference in (UNARY | BINARY).items():
        symbol, arity = f"__nv_{name}{'f' * (dtype == 'float32')}", 1 + (name in BINARY)

        def expected(*operands, reference=reference, arity=arity):
            return reference(*(operand.astype(np.float64) for operand in operands[:arity]))

        declarations += f"declare {type_} @{symbol}({', '.join([type_] * arity)})\n"
        code = call(symbol, *(A, B)[:arity])
        cases.append(Case(f"test_{name}", dtype, dtype, code, expected, ulps=4))
    check(cases, "sm_80", top=declarations)


TOP = """
@table = addrspace(4) constant [4 x i32] [i32 5, i32 -7, i32 11, i32 13]
@halves = addrspace(1) global [2 x float] [float 2.5, float -1.5]
@zeros = addrspace(1) global [2 x i32] zeroinitializer

define internal {i32, i64} @steps(i32 %start) noinline {
entry:
  br label %loop
loop:
  %n = phi i32 [%start, %entry], [%half, %loop]
  %count = phi i64 [0, %entry], [%more, %loop]
  %half = lshr i32 %n, 1
  %more = add i64 %count, 1
  %again = icmp ne i32 %half, 0
  br i1 %again, label %loop, label %done
done:
  %first = insertvalue {i32, i64} poison, i32 %n, 0
  %both = insertvalue {i32, i64} %first, i64 %more, 1
  ret {i32, i64} %both
}

define internal void @double(ptr %p) noinline {
  %v = load i32, ptr %p
  %w = shl i32 %v, 1
  store i32 %w, ptr %p
  ret void
}
"""
BRANCHES = ["add", "sub", "mul", "xor", "and", "or"]
SWITCH = "\n".join(
    [
        "%k = and i32 %a, 7",
        f"switch i32 %k, label %join [{' '.join(f'i32 {k}, label %c{k}' for k in range(6))}]",
        *(f"c{k}:\n%v{k} = {op} i32 %a, %b\nbr label %join" for k, op in enumerate(BRANCHES)),
        f"join:\n%r = phi i32 [0, %entry], {', '.join(f'[%v{k}, %c{k}]' for k in range(6))}",
    ]
)
STRUCTURES = {
    "switch": (
        SWITCH,
        lambda a, b: np.choose(a & 7, [a + b, a - b, a * b, a ^ b, a & b, a | b, 0, 0]),
    ),
    "tables": (
        """%k = and i32 %a, 3
        %j = and i32 %b, 1
        %p = getelementptr i32, ptr addrspace(4) @table, i32 %k
        %q = getelementptr float, ptr addrspace(1) @halves, i32 %j
        %o = getelementptr i32, ptr addrspace(1) @zeros, i32 %j
        %u = load i32, ptr addrspace(4) %p
        %f = load float, ptr addrspace(1) %q
        %n = load i32, ptr addrspace(1) %o
        %v = fptosi float %f to i32
        %m = mul i32 %u, %v
        %r = add i32 %m, %n""",
        lambda a, b: np.array([5, -7, 11, 13])[a & 3] * np.array([2, -1])[b & 1],
    ),
    "calls": (
        """%s = call {{i32, i64}} @steps(i32 %a)
        %t = call {{i32, i64}} @steps(i32 %b)
        %u = extractvalue {{i32, i64}} %s, 1
        %v = extractvalue {{i32, i64}} %t, 0
        %w = trunc i64 %u to i32
        %r = add i32 %v, %w""",
        exact(lambda a, b: max(a.bit_length(), 1) + (b != 0)),
    ),
    "local": (
        """%array = alloca [2 x i32]
        %second = getelementptr i32, ptr %array, i32 1
        store i32 %a, ptr %array
        store i32 %b, ptr %second
        %k = and i32 %a, 1
        %p = getelementptr i32, ptr %array, i32 %k
        call void @double(ptr %p)
        %r = load i32, ptr %second""",
        lambda a, b: np.where(a & 1, b * 2, b),
    ),
}


def test_switches_tables_calls_and_local_memory():
    cases = [Case(f"test_{name}", "uint32", "uint32", *row) for name, row in STRUCTURES.items()]
    assert "brx.idx" in compile_ptx(cases, "sm_80", top=TOP)
    check(cases, "sm_80", top=TOP)
