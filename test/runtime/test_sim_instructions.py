"""Instructions that compilers emit only on request, against their definitions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from sim_harness import Out, kernel, run

LANES = np.arange(32, dtype=np.uint32)
REGISTERS = {2: "%h", 4: "%r", 8: "%d"}


def apply(code, result, *operands, arch="sm_90"):
    """Run `code` with one thread for each element; {0} is its result, and {1}... its operands."""
    dtypes = [np.dtype(result), *(operand.dtype for operand in operands)]
    names = [f"{REGISTERS[dtype.itemsize]}{i}" for i, dtype in enumerate(dtypes)]
    body = "".join(f"mad.wide.u32 %a{i}, %t, {t.itemsize}, %a{i};\n" for i, t in enumerate(dtypes))
    for i in range(1, len(dtypes)):
        body += f"ld.global.b{dtypes[i].itemsize * 8} {names[i]}, [%a{i}];\n"
    body += f"{code.format(*names)};\nst.global.b{dtypes[0].itemsize * 8} [%a0], {names[0]};"
    count = len(operands[0])
    ptx = kernel(body, buffers=len(dtypes), arch=arch)
    return run(ptx, Out(count, result), *operands, block=count)[0]


def rounded(value, dtype, mode, fraction_bits=None):
    """A rational number rounded to a format, by the definition."""
    info = ml_dtypes.finfo(dtype)
    magnitude = abs(value)
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    exponent -= magnitude < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - (fraction_bits or info.nmant))
    outward = mode == ("rp" if value > 0 else "rm")
    to_integer = {"rn": round, "rna": lambda x: math.floor(x + Fraction(1, 2))}.get(mode)
    result = (to_integer or (math.ceil if outward else math.floor))(magnitude / unit) * unit
    if result > Fraction(float(info.max)):
        result = math.inf if outward or to_integer else info.max
    return float(result) if value > 0 else -float(result)


def floats(dtype, seed, spread):
    rng = np.random.default_rng(seed)
    exponents = rng.integers(-spread, spread, 256) // rng.choice([1, 1, 50], 256)
    return np.ldexp(rng.uniform(1, 2, 256) * rng.choice([-1, 1], 256), exponents).astype(dtype)


MODES = ["rn", "rz", "rm", "rp"]
ARITHMETIC = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "rcp": lambda a: 1 / a,
    "sqrt": lambda a: Fraction(math.isqrt(int(a * 4**1200)), 2**1200),
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "type_"), [("float32", "f32"), ("float64", "f64")])
def test_arithmetic_rounds_in_each_direction(dtype, type_, mode):
    for name, function in ARITHMETIC.items():
        arity = function.__code__.co_argcount
        spread = 400 if (name, type_) == ("fma", "f64") else np.finfo(dtype).maxexp - 1
        operands = [floats(dtype, seed, spread) for seed in range(arity)]
        if name == "sqrt":
            operands = np.abs(operands)
        code = f"{name}.{mode}.{type_} " + ", ".join(f"{{{i}}}" for i in range(arity + 1))
        rows = zip(*(operand.tolist() for operand in operands), strict=True)
        expected = [rounded(function(*map(Fraction, row)), dtype, mode) for row in rows]
        assert apply(code, dtype, *operands).tolist() == expected, name


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("dtype", "type_"), [("float16", "f16"), ("bfloat16", "bf16"), ("float32", "f32")]
)
def test_conversions_round_once(dtype, type_, mode):
    info = ml_dtypes.finfo(dtype)
    ties = 1 + np.arange(8) * float(info.eps) / 2
    doubles = np.concatenate([floats("float64", 0, info.maxexp + 20), ties, ties + 2**-50])
    # The last ones lie just above a tie, by less than a double can hold.
    integers = np.random.default_rng(0).integers(-(2**63), 2**63, 64) >> np.arange(64)
    integers = np.append(integers, [2**62 + 2 ** (61 - info.nmant) + 1, -(2**62) - 1])
    for source, values in {"f64": doubles, "s64": integers[integers != 0]}.items():
        actual = apply(f"cvt.{mode}.{type_}.{source} {{0}}, {{1}}", dtype, values)
        expected = [rounded(Fraction(value), dtype, mode) for value in values.tolist()]
        assert actual.astype(np.float64).tolist() == expected


def test_tf32_rounds_ties_away():
    values = np.append(floats("float32", 0, 100), np.float32([1 + 2**-11, -1 - 2**-11]))
    expected = [rounded(Fraction(value), "float32", "rna", 10) for value in values.tolist()]
    assert apply("cvt.rna.tf32.f32 {0}, {1}", "float32", values).tolist() == expected


f32, u32, s32, nan, inf = np.float32, np.uint32, np.int32, np.nan, np.inf
SPOT_CHECKS = [
    ("cvt.rni.s32.f32", s32([2, 4, 0, 2**31 - 1]), f32([2.5, 3.5, nan, 1e20])),
    ("cvt.rmi.s32.f32", s32([-3, 2]), f32([-2.5, 2.5])),
    ("cvt.rpi.u32.f32", u32([0, 3]), f32([-2.5, 2.5])),
    ("cvt.rzi.s32.f64", s32([-(2**31), -2]), np.float64([nan, -2.9])),
    ("cvt.sat.u8.s32", u32([0, 255, 7]), s32([-5, 300, 7])),
    ("cvt.sat.s8.u32", s32([127, 7]), u32([2**32 - 1, 7])),
    ("cvt.s32.s8", s32([-1, 1]), u32([0x1FF, 0x301])),
    ("cvt.sat.f32.f32", f32([0, 0, 0.5, 1]), f32([nan, -2, 0.5, 3])),
    ("cvt.rn.relu.f16.f32", np.float16([0, 2, nan]), f32([-1, 2, nan])),
    ("cvt.rn.satfinite.f16.f32", np.float16([65504, -65504]), f32([1e9, -inf])),
    ("cvt.rn.bf16x2.f32", u32([0x3F804000]), f32([1]), f32([2])),
    ("add.ftz.f32", f32([0, 0]), f32([1e-40, 2e-38]), f32([1e-40, -1.5e-38])),
    ("fma.rn.f16", np.float16([2**-20]), *np.float16([[1 + 2**-10], [1 + 2**-10], [-1 - 2**-9]])),
    ("div.approx.f32", f32([0.5, 0]), f32([1, 2**126]), f32([2, 2**127])),
    ("ex2.approx.f32", f32([8, 0]), f32([3, -inf])),
    ("lg2.approx.ftz.f32", f32([3, -inf]), f32([8, 1e-40])),
    ("min.f32", u32([2**31, 2**31]), f32([0.0, -0.0]), f32([-0.0, 0.0])),
    ("add.rm.f32", u32([2**31, 0]), f32([1, 0]), f32([-1, 0])),
    ("set.lt.u32.f32", u32([2**32 - 1, 0]), f32([1, nan]), f32([2, 2])),
    ("set.lt.f32.s32", f32([1, 0]), s32([-1, 3]), s32([2, 2])),
    ("mul.hi.s32", s32([-1, 2**30]), s32([-1, -(2**31)]), s32([1, -(2**31)])),
    ("mul.wide.s16", s32([-90000]), np.int16([300]), np.int16([-300])),
    ("add.sat.s32", s32([2**31 - 1]), s32([2**31 - 5]), s32([9])),
    ("div.s32", s32([-(2**31), -1]), s32([-(2**31), 5]), s32([-1, 0])),
    ("shr.s32", s32([-1, 0]), s32([-8, 8]), u32([40, 32])),
    ("shl.b32", u32([0]), u32([1]), u32([32])),
    ("bfe.s32", s32([-6, 0, -8]), u32([0xA0, 0xFF, 2**31]), u32([4, 4, 28]), u32([4, 0, 9])),
    ("bfe.u32", u32([10, 8, 0]), u32([0xA0, 2**31, 7]), u32([4, 28, 40]), u32([4, 9, 3])),
    ("bfi.b32", u32([0xFF5F]), u32([0x35]), u32([0xFFFF]), u32([4]), u32([4])),
    ("bfind.s32", s32([2, 2, -1]), s32([5, -6, -1])),
    ("bfind.shiftamt.u32", s32([29, -1]), u32([5, 0])),
    ("prmt.b32", u32([0xFF881155]), u32([0x44332211]), u32([0x88776655]), u32([0xF704])),
    ("shf.r.clamp.b32", u32([0x21, 2]), u32([0x84, 1]), u32([0, 2]), u32([2, 40])),
    ("shf.l.wrap.b32", u32([3]), u32([2**31]), u32([1]), u32([33])),
    ("bmsk.clamp.b32", u32([0x38, 0xC0000000]), u32([3, 30]), u32([3, 40])),
    ("szext.wrap.s32", s32([-3, 0]), u32([5, 5]), u32([3, 32])),
    ("dp4a.s32.u32", s32([10 - 255 + 6]), u32([0x02FF]), u32([0x03FF]), s32([10])),
    ("sad.s32", s32([13]), s32([-5]), s32([7]), s32([1])),
]


@pytest.mark.parametrize("row", SPOT_CHECKS, ids=lambda row: row[0])
def test_edge_values(row):
    opcode, expected, *operands = row
    code = f"{opcode} " + ", ".join(f"{{{i}}}" for i in range(len(operands) + 1))
    np.testing.assert_array_equal(apply(code, expected.dtype, *operands), expected)


def test_literals_take_the_type_of_their_instruction():
    assert apply("add.f32 {0}, {1}, -1.5", "float32", f32([1])) == -0.5
    assert apply("add.f32 {0}, {1}, 0d4000000000000000", "float32", f32([1])) == 3
    assert apply("add.f64 {0}, {1}, 0f40000000", "float64", np.float64([1])) == 3
    assert apply("lop3.b32 {0}, {1}, 0xCC, 0252, 0x96", "uint32", u32([0xF0])) == 0x96


def test_carries_chain():
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, 64), np.uint64)
    split = "mov.b64 {{%r4, %r5}}, {1}; mov.b64 {{%r6, %r7}}, {2};"
    chains = {
        "add.cc.u32 %r8, %r4, %r6; addc.u32 %r9, %r5, %r7;": a + b,
        "sub.cc.u32 %r8, %r4, %r6; subc.u32 %r9, %r5, %r7;": a - b,
        "mad.lo.cc.u32 %r8, %r4, %r5, %r6; madc.hi.u32 %r9, %r4, %r5, %r7;": (
            (a & 0xFFFFFFFF) * (a >> 32) + b
        ),
    }
    for chain, expected in chains.items():
        actual = apply(split + chain + "mov.b64 {0}, {{%r8, %r9}}", "uint64", a, b)
        np.testing.assert_array_equal(actual, expected)


ODD = "and.b32 %r9, {1}, 1; setp.ne.u32 %p0, %r9, 0;"
AS_NUMBER = "selp.u32 {0}, 1, 0, %p1"
COLLECTIVES = {
    "shfl.sync.up.b32 {0}, {1}, 3, 0, -1": np.where(LANES < 3, LANES, LANES - 3),
    "shfl.sync.down.b32 {0}, {1}, 3, 0x181f, -1": np.where(LANES % 8 < 5, LANES + 3, LANES),
    "shfl.sync.bfly.b32 {1}, {1}, 5, 31, -1; mov.b32 {0}, {1}": LANES ^ 5,
    "shfl.sync.idx.b32 {0}, {1}, 2, 0x101f, -1": LANES // 16 * 16 + 2,
    "shfl.sync.down.b32 %r9|%p1, {1}, 4, 31, -1;" + AS_NUMBER: LANES < 28,
    ODD + "vote.sync.ballot.b32 {0}, !%p0, -1": 0x55555555,
    ODD + "vote.sync.any.pred %p1, %p0, -1;" + AS_NUMBER: 1,
    ODD + "vote.sync.all.pred %p1, %p0, -1;" + AS_NUMBER: 0,
    ODD + "match.any.sync.b32 {0}, %r9, -1": 0x55555555 << LANES % 2,
    ODD + "selp.b32 %r8, 0xaaaaaaaa, 0x55555555, %p0; redux.sync.add.u32 {0}, {1}, %r8": (
        240 + 16 * (LANES % 2)
    ),
    "sub.s32 %r9, {1}, 5; redux.sync.min.s32 {0}, %r9, -1": 2**32 - 5,
    "elect.sync _|%p1, -1;" + AS_NUMBER: LANES == 0,
    ODD + "bar.red.popc.u32 {0}, 1, %p0": 16,
    ODD + "setp.lt.and.u32 _|%p1, {1}, 9, !%p0;" + AS_NUMBER: (LANES >= 9) & (LANES % 2 == 0),
}


@pytest.mark.parametrize("code", COLLECTIVES)
def test_warp_collectives(code):
    np.testing.assert_array_equal(apply(code, "uint32", LANES), COLLECTIVES[code])


def test_divergent_threads_reconverge_wherever_their_blocks_are():
    code = """and.b32 %r9, {1}, 3; setp.eq.u32 %p0, %r9, 0; @!%p0 bra spin;
    join: activemask.b32 {0}; bra end;
    spin: sub.u32 %r9, %r9, 1; setp.ne.u32 %p0, %r9, 0; @%p0 bra spin; bra join;
    end: mov.b32 {0}, {0}"""
    np.testing.assert_array_equal(apply(code, "uint32", LANES), 2**32 - 1)


@pytest.mark.parametrize(
    ("code", "start", "expected"),
    [
        ("red.global.add.u32 [%a0], %t", s32([1]), 1 + 2 * sum(range(64))),
        ("sub.s32 %r0, %t, 9; atom.global.min.s32 %r1, [%a0], %r0", s32([1]), -9),
        ("atom.relaxed.gpu.max.u32 %r1, [%a0], %t", s32([1]), 63),
        ("atom.global.inc.u32 %r1, [%a0], 9", s32([0]), 128 % 10),
        ("atom.global.add.f32 %r1, [%a0], 0f3F000000", f32([1]), 65),
        ("mov.b16 %h0, 0x3c00; atom.global.add.noftz.f16 %h1, [%a0], %h0", np.float16([1]), 129),
        ("add.u32 %r0, %t, 1; atom.global.cas.b32 %r1, [%a0], %t, %r0", s32([0]), 64),
        (
            """again: atom.acquire.gpu.cas.b32 %r1, [%a0+4], 0, 1;
            setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
            ld.volatile.u32 %r2, [%a0]; add.u32 %r2, %r2, 1; st.volatile.u32 [%a0], %r2;
            atom.release.gpu.exch.b32 %r1, [%a0+4], 0""",
            s32([0, 0]),
            128,
        ),
    ],
)
def test_atomics(code, start, expected):
    assert run(kernel(code + ";"), start, grid=2, block=64)[0][0] == expected


def test_generic_addresses_reach_shared_memory():
    ptx = kernel(
        """.shared .align 4 .u32 total;
        mov.u64 %d0, total; cvta.shared.u64 %d0, %d0;
        st.u32 [%d0], 0; bar.sync 0;
        atom.add.u32 %r0, [%d0], %t; bar.sync 0;
        ld.shared.u32 %r0, [total]; st.u32 [%a0], %r0;"""
    )
    assert run(ptx, Out(1, "int32"), block=70)[0] == sum(range(70))


def test_tensor_cores_truncate_tf32_operands():
    code = """mov.b32 %r8, 0f3F800000; mov.b32 %r9, 0;
    mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32
        {{{0}, %r5, %r6, %r7}}, {{{1}, {1}}}, {{%r8}}, {{%r9, %r9, %r9, %r9}}"""
    just_below = np.full(32, 1 + 2**-9 - 2**-20, f32)
    np.testing.assert_array_equal(apply(code, "float32", just_below), 4 * (1 + 2**-10))


def test_mma_accumulates_in_halves():
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 8, 8)).astype(np.float16)
    code = """movmatrix.sync.aligned.m8n8.trans.b16 %r8, {2};
    mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16
        {{%r5, {0}}}, {{{2}, {1}}}, {{%r8}}, {{{1}, {2}}}"""
    actual = apply(code, "uint32", a.view(u32).ravel(), b.view(u32).ravel(), arch="sm_75")
    np.testing.assert_array_equal(actual.view(np.float16).reshape(8, 8), a @ b + b)
