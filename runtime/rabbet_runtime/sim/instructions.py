"""The instructions that the simulator knows, and the operation in C that runs each."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rabbet_runtime.sim.core import Flag


@dataclass(frozen=True)
class Rule:
    """Opcodes that `pattern` matches, with operands that `shape` matches, run `operation`.

    A shape has `r` for a register or number, `a` for an address, `|` before a second result, and
    `<...>` around a vector; `{vector}` is as many `r` as the opcode calls for. `operation` is
    filled in from the pattern's groups, with `{0}` for the mnemonic, `{bits}` for the width, and
    `{type}` and `{source}` for the types (bN counts as uN).
    """

    pattern: str
    shape: str
    operation: str
    arch: int = 0  # the least that has it
    variant: int | Mapping[str, int] = 0  # a mapping gives the sum over the opcode's modifiers
    flags: Flag = Flag.NONE
    sink: int | None = None  # where to insert a discarded result, if no `|` gives one


_INT = r"[us](?:16|32|64)"
_BITS = r"b(?:16|32|64)"
_SCALAR = rf"(?:{_INT}|{_BITS}|f32|f64)"
_HALF = r"b?f16(?:x2)?"
_FLOAT = rf"(?:f32|f64|f32x2|{_HALF})"
_ROUND = r"\.r[nzmp]"
_CONVERTED = r"(?:[us](?:8|16|32|64)|b?f16|f32|f64)"
_SHARED = r"\.shared(?:::cta|::cluster)?"
_SPACE = rf"(?:\.global|\.local|\.const|\.param(?:::entry|::func)?|{_SHARED})"
_SCOPE = r"\.(?:cta|cluster|gpu|sys)"
_ORDER = rf"(?:\.(?:relaxed|acquire|release|acq_rel)|{_SCOPE})"
_HINT = r"\.L[12]::(?:evict_\w+|no_allocate|\d+B)"
_ACCESS = rf"(?:{_SPACE}|{_ORDER}|{_HINT}|\.(?:weak|volatile|nc|c[agsv]|lu|w[bt]))*"
_ELEMENT = r"\.(?:[bus](?:8|16|32|64)|f32|f64)"
_MBARRIER = rf"(?:{_ORDER}|{_SHARED})*\.b64"
_BARRIER = r"bar(?:rier)?(?:\.cta)?"
_BULK_LOAD = rf"{_SHARED}\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
_BULK_STORE = r"\.global\.shared::cta(?:\.tile)?\.bulk_group"

# Sets of outcomes: less 1, equal 2, greater 4, unordered 8.
_ORDERED = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
_UNSIGNED = {"lo": 1, "ls": 3, "hi": 4, "hs": 6}
_COMPARISONS = {
    **_ORDERED,
    **{f"{name}u": outcomes | 8 for name, outcomes in _ORDERED.items()},
    **_UNSIGNED,
    "num": 7,
    "nan": 8,
}
_COMPARE = rf"\.(?:{'|'.join(_COMPARISONS)})"
_CLASSES = {"notanumber": 1, "infinite": 2, "subnormal": 4, "normal": 8, "finite": 12, "number": 14}
_CHAINED = {"sub": 1, "subc": 1, "lo": 2, "hi": 3}
_CLAMP = {"clamp": 1}
_ATOMIC_NAMES = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
_ATOMICS = {name: number for number, name in enumerate(_ATOMIC_NAMES)}
_ATOMIC = (
    rf"(?:{_SPACE}|{_ORDER})*\.(?:add(?:\.noftz)?|min|max|and|or|xor|inc|dec|exch)"
    rf"(?:{_SPACE}|{_ORDER})*\.(?:{_SCALAR}|{_HALF})"
)
_SHUFFLES = {"down": 1, "bfly": 2, "idx": 3}
_BARRIERS = {"arrive": 1, "popc": 2, "and": 3, "or": 4}
_QUEUES = {"bulk": 1, "wgmma": 2}
_RANKS = {f"{rank}d": rank for rank in range(1, 6)}
_WARP, _MEMBERS = Flag.WHOLE_WARP, Flag.MEMBER_MASK

_INTEGER_RULES = [
    Rule(rf"mov\.(?:{_SCALAR}|pred)", "rr", "mov_{bits}", flags=Flag.MOVE),
    Rule(r"mov\.b(?:16|32|64)", "r<(?:rr|rrrr)>", "pack"),
    Rule(r"mov\.b(?:16|32|64)", "<(?:rr|rrrr)>r", "unpack"),
    Rule(rf"(?:add|sub)\.{_INT}", "rrr", "{0}_{bits}"),
    Rule(r"(?:add|sub)\.sat\.s32", "rrr", "{0}_sat"),
    Rule(r"(?:neg|abs)\.s(?:16|32|64)", "rr", "{0}_{bits}"),
    Rule(rf"mul\.lo\.{_INT}", "rrr", "mul_lo_{bits}"),
    Rule(rf"mad\.lo\.{_INT}", "rrrr", "mad_lo_{bits}"),
    Rule(rf"mul\.(hi|wide)\.{_INT}", "rrr", "mul_{1}_{type}"),
    Rule(rf"mad\.(hi|wide)\.{_INT}", "rrrr", "mad_{1}_{type}"),
    Rule(rf"(?:div|rem|min|max)\.{_INT}", "rrr", "{0}_{type}"),
    Rule(r"(?:add|min|max)\.([us]16x2)", "rrr", "{0}_{1}", 90),
    Rule(r"(?:min|max)\.relu\.(s32|s16x2)", "rrr", "{0}_relu_{1}", 90),
    Rule(rf"sad\.{_INT}", "rrrr", "sad_{type}"),
    Rule(r"dp4a\.[us]32\.[us]32", "rrrr", "dp4a"),
    Rule(r"(?:add|sub)c?(?:\.cc)?\.[us](?:32|64)", "rrr", "chained", variant=_CHAINED),
    Rule(r"madc?\.(?:lo|hi)(?:\.cc)?\.[us](?:32|64)", "rrrr", "chained", variant=_CHAINED),
    Rule(rf"(?:and|or|xor)\.(?:{_BITS}|pred)", "rrr", "{0}_{bits}"),
    Rule(rf"c?not\.(?:{_BITS}|pred)", "rr", "{0}_{bits}"),
    Rule(r"lop3\.b32", "rrrrr", "lop3"),
    Rule(rf"shl\.{_BITS}", "rrr", "shl_{bits}"),
    Rule(rf"shr\.(?:{_BITS}|{_INT})", "rrr", "shr_{type}"),
    Rule(r"shf\.([lr])\.(?:clamp|wrap)\.b32", "rrrr", "shf_{1}", variant=_CLAMP),
    Rule(r"(?:bmsk|szext)\.(?:clamp|wrap)\.[bus]32", "rrr", "{0}", variant=_CLAMP),
    Rule(r"(?:popc|clz|brev)\.b(?:32|64)", "rr", "{0}_{bits}"),
    Rule(r"bfind(?:\.shiftamt)?\.[us](?:32|64)", "rr", "bfind_{type}", variant={"shiftamt": 1}),
    Rule(r"bfe\.[us](?:32|64)", "rrrr", "bfe_{type}"),
    Rule(r"bfi\.b(?:32|64)", "rrrrr", "bfi_{bits}"),
    Rule(r"prmt\.b32", "rrrr", "prmt"),
    Rule(rf"selp\.{_SCALAR}", "rrrr", "selp_{bits}"),
]

_FLOAT_RULES = [
    Rule(r"(?:add|sub|mul|div)(?:\.rn)?\.f(?:32|64)", "rrr", "{0}_{type}"),
    Rule(r"div\.full\.f32", "rrr", "div_f32"),
    Rule(r"(?:fma|mad)\.rn\.f32", "rrrr", "fma_f32"),
    Rule(r"(?:add|sub|mul)(?:\.rn)?\.bf16(?:x2)?", "rrr", "float_{0}", 90),
    Rule(rf"(?:add|sub|mul)(?:{_ROUND})?(?:\.ftz)?(?:\.sat)?\.{_FLOAT}", "rrr", "float_{0}"),
    Rule(rf"(?:fma|mad){_ROUND}(?:\.ftz|\.sat|\.relu)*\.{_FLOAT}", "rrrr", "float_fma"),
    Rule(rf"div(?:{_ROUND}|\.full)(?:\.ftz)?\.f(?:32|64)", "rrr", "float_div"),
    Rule(rf"(?:rcp|sqrt){_ROUND}(?:\.ftz)?\.f(?:32|64)", "rr", "float_{0}"),
    Rule(r"div\.approx(?:\.ftz)?\.f32", "rrr", "float_approx_div"),
    Rule(r"(?:rcp|rsqrt)\.approx(?:\.ftz)?\.f(?:32|64)", "rr", "float_approx_{0}"),
    Rule(r"(?:sqrt|lg2|sin|cos)\.approx(?:\.ftz)?\.f32", "rr", "float_approx_{0}"),
    Rule(rf"(?:ex2|tanh)\.approx(?:\.ftz)?\.(?:f32|{_HALF})", "rr", "float_approx_{0}"),
    Rule(r"(?:min|max)(?:\.ftz)?\.f(?:32|64)", "rrr", "float_{0}"),
    Rule(rf"(?:min|max)(?:\.ftz|\.NaN)*\.(?:f32|{_HALF})", "rrr", "float_{0}", 80),
    Rule(r"(?:min|max)(?:\.ftz|\.NaN)*\.f32", "rrrr", "float_{0}", 100),
    Rule(rf"(?:neg|abs)(?:\.ftz)?\.{_FLOAT}", "rr", "float_{0}"),
    Rule(r"copysign\.f(?:32|64)", "rrr", "copysign_{type}"),
    Rule(rf"testp\.(?:{'|'.join(_CLASSES)})\.f(?:32|64)", "rr", "testp_{type}", variant=_CLASSES),
]

_COMPARED = rf"(?:\.ftz)?\.(?:{_SCALAR}|{_HALF})"
_COMPARISON_RULES = [
    Rule(rf"setp{_COMPARE}\.{_SCALAR}", "rrr", "setp_{type}", variant=_COMPARISONS),
    Rule(rf"setp{_COMPARE}{_COMPARED}", r"r(?:\|r)?rr", "setp", variant=_COMPARISONS, sink=1),
    Rule(
        rf"setp{_COMPARE}\.(and|or|xor){_COMPARED}",
        r"r(?:\|r)?rrr",
        "setp_{1}",
        variant=_COMPARISONS,
        sink=1,
    ),
    Rule(rf"set{_COMPARE}{_COMPARED}{_COMPARED}", "rrr", "set", variant=_COMPARISONS),
]

_CVT_MODIFIERS = r"(?:\.r[nzmp]i?|\.ftz|\.sat|\.relu|\.satfinite)*"
_CONVERSION_RULES = [
    Rule(r"cvt\.(u64\.u32|s64\.s32|f32\.b?f16)", "rr", "cvt_{type}_{source}"),
    Rule(r"cvt\.[us]\d+\.[us]\d+", "rr", "cvt_integer"),
    Rule(rf"cvt{_CVT_MODIFIERS}\.{_CONVERTED}\.{_CONVERTED}", "rr", "cvt"),
    Rule(rf"cvt{_CVT_MODIFIERS}\.b?f16x2\.f32", "rrr", "cvt", 80),
    Rule(r"cvt\.(?:rna|rn|rz)(?:\.relu|\.satfinite)*\.tf32\.f32", "rr", "cvt", 80),
    Rule(r"cvta(?:\.to)?\.(?:global|const)\.u64", "rr", "mov_64"),
    Rule(rf"cvta{_SPACE}\.u64", "rr", "to_generic"),
    Rule(rf"cvta\.to{_SPACE}\.u64", "rr", "from_generic"),
    Rule(rf"isspacep{_SPACE}", "rr", "isspacep"),
]

_MEMORY_RULES = [
    Rule(rf"ldu?{_ACCESS}{_ELEMENT}", "(?:r|<r>)a", "ld"),
    Rule(rf"st{_ACCESS}{_ELEMENT}", "a(?:r|<r>)", "st"),
    Rule(rf"ldu?{_ACCESS}\.(?:v2{_ELEMENT}|v4\.[busf](?:8|16|32))", "<{vector}>a", "ld"),
    Rule(rf"st{_ACCESS}\.(?:v2{_ELEMENT}|v4\.[busf](?:8|16|32))", "a<{vector}>", "st"),
    Rule(rf"ld\.global{_ACCESS}\.(?:v4\.[busf]64|v8\.[busf]32)", "<{vector}>a", "ld", 100),
    Rule(rf"st\.global{_ACCESS}\.(?:v4\.[busf]64|v8\.[busf]32)", "a<{vector}>", "st", 100),
    Rule(rf"atom{_ATOMIC}", "rar", "atom", variant=_ATOMICS),
    Rule(rf"atom(?:{_SPACE}|{_ORDER})*\.cas\.{_BITS}", "rarr", "atom", variant=_ATOMICS),
    Rule(rf"red{_ATOMIC}", "ar", "atom", variant=_ATOMICS, sink=0),
    Rule(rf"prefetch(?:{_SPACE})?\.(?:L1|L2|tensormap)(?:::evict_\w+)?", "a", "nop"),
    Rule(r"cp\.async\.bulk\.prefetch\.L2\.global", "ar", "bulk_prefetch", 90),
]

_CONTROL_RULES = [
    Rule(r"bra(?:\.uni)?", "r", "bra"),
    Rule(r"brx\.idx(?:\.uni)?", "rr+", "brx"),
    Rule(r"exit", "", "exit"),
    Rule(r"trap", "", "trap"),
    Rule(r"nanosleep\.u32", "r", "nop"),
    Rule(r"griddepcontrol\.launch_dependents", "", "nop", 90),
    Rule(r"griddepcontrol\.wait", "", "wait_for_grids", 90),
    Rule(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", "r", "setmaxnreg", 90, {"inc": 1}, _WARP),
    Rule(r"activemask\.b32", "r", "activemask"),
    Rule(
        r"shfl\.sync\.(?:up|down|bfly|idx)\.b32",
        r"r(?:\|r)?rrrr",
        "shfl",
        variant=_SHUFFLES,
        flags=_MEMBERS,
        sink=1,
    ),
    Rule(r"vote\.sync\.(all|any|uni)\.pred", "rrr", "vote_{1}", flags=_MEMBERS),
    Rule(r"vote\.sync\.ballot\.b32", "rrr", "vote_ballot", flags=_MEMBERS),
    Rule(r"match\.any\.sync\.b(?:32|64)", "rrr", "match_any", flags=_MEMBERS),
    Rule(r"redux\.sync\.(add|min|max|and|or|xor)\.[bus]32", "rrr", "redux_{1}", 80, flags=_MEMBERS),
    Rule(r"elect\.sync", r"r\|rr", "elect", 90, flags=_MEMBERS),
]

_SYNCHRONISATION_RULES = [
    Rule(r"bar\.warp\.sync", "r", "bar_warp", flags=_MEMBERS),
    Rule(rf"{_BARRIER}\.sync(?:\.aligned)?", "rr?", "bar", flags=_WARP),
    Rule(rf"{_BARRIER}\.arrive(?:\.aligned)?", "rr", "bar", variant=_BARRIERS, flags=_WARP),
    Rule(
        rf"{_BARRIER}\.red\.(?:popc|and|or)(?:\.aligned)?\.(?:u32|pred)",
        "rrrr?",
        "bar",
        variant=_BARRIERS,
        flags=_WARP,
    ),
    Rule(r"membar\.cta", "", "nop"),
    Rule(r"membar\.(?:gl|sys)", "", "fence_cluster"),
    Rule(r"fence\.mbarrier_init\.release\.cluster", "", "fence_cluster", 90),
    Rule(r"fence(?:\.sc|\.acq_rel|\.release)?\.(?:cluster|gpu|sys)", "", "fence_cluster"),
    Rule(rf"fence(?:\.sc|{_ORDER})+", "", "nop"),
    Rule(rf"fence\.proxy\.tensormap::generic\.acquire{_SCOPE}", "ar", "nop", 90),
    Rule(r"fence\.proxy\.async\.global", "", "nop", 90),
    Rule(rf"fence\.proxy\.async(?:{_SHARED})?", "", "fence_proxy", 90),
    Rule(rf"mbarrier\.init{_MBARRIER}", "ar", "mbarrier_init", 80),
    Rule(rf"mbarrier\.inval{_MBARRIER}", "a", "mbarrier_inval", 80),
    Rule(rf"mbarrier\.(expect_tx|complete_tx){_MBARRIER}", "ar", "mbarrier_{1}", 90),
    Rule(
        rf"mbarrier\.arrive(?:_drop)?(?:\.noComplete)?{_MBARRIER}",
        "rar?",
        "mbarrier_arrive",
        80,
        variant={"arrive_drop": 2},
    ),
    Rule(
        rf"mbarrier\.arrive(?:_drop)?\.expect_tx{_MBARRIER}",
        "rar",
        "mbarrier_arrive",
        90,
        variant={"expect_tx": 1, "arrive_drop": 2},
    ),
    Rule(
        rf"mbarrier\.test_wait(?:\.parity)?{_MBARRIER}", "rar", "mbarrier_wait", 80, {"parity": 1}
    ),
    Rule(
        rf"mbarrier\.try_wait(?:\.parity)?{_MBARRIER}", "rarr?", "mbarrier_wait", 90, {"parity": 1}
    ),
]

_COPY_RULES = [
    Rule(rf"cp\.async\.c[ag]{_SHARED}\.global(?:{_HINT})?", "aarr?", "cp_async", 80, {"cg": 1}),
    Rule(r"cp\.async\.(commit_group|wait_all)", "", "{1}", 80),
    Rule(r"cp\.async\.wait_group", "r", "wait_group", 80),
    Rule(
        rf"cp\.async\.mbarrier\.arrive(?:\.noinc)?{_MBARRIER}",
        "a",
        "copies_arrive",
        80,
        {"noinc": 1},
    ),
    Rule(r"cp\.async\.bulk\.commit_group", "", "commit_group", 90, _QUEUES),
    Rule(r"cp\.async\.bulk\.wait_group(?:\.read)?", "r", "wait_group", 90, _QUEUES),
    Rule(rf"cp\.async\.bulk{_BULK_LOAD}", "aara", "bulk_load", 90),
    Rule(rf"cp\.async\.bulk{_BULK_STORE}", "aar", "bulk_store", 90),
    Rule(
        rf"cp\.async\.bulk\.tensor\.[1-5]d{_BULK_LOAD}", "aa<{vector}>a", "tensor_load", 90, _RANKS
    ),
    Rule(
        rf"cp\.async\.bulk\.tensor\.[1-5]d{_BULK_STORE}", "a<{vector}>a", "tensor_store", 90, _RANKS
    ),
]

_MATRICES = rf"\.sync\.aligned(?:\.m8n8|\.x[124]|\.trans|{_SHARED})+\.b16"
_MMA_FORMS = [  # depth, types, registers of D, A and B, and arch
    (16, "f32.f16.f16.f32", 4, 4, 2, 80),
    (16, "f16.f16.f16.f16", 2, 4, 2, 80),
    (16, "f32.bf16.bf16.f32", 4, 4, 2, 80),
    (8, "f32.f16.f16.f32", 4, 2, 1, 75),
    (8, "f16.f16.f16.f16", 2, 2, 1, 75),
    (8, "f32.bf16.bf16.f32", 4, 2, 1, 80),
    (8, "f32.tf32.tf32.f32", 4, 4, 2, 80),
    (4, "f32.tf32.tf32.f32", 4, 2, 1, 80),
    *((32, f"s32.{a}8.{b}8.s32", 4, 4, 2, 80) for a in "us" for b in "us"),
]
_COLUMNS = {f"m64n{n}k{k}": n for n in range(8, 257, 8) for k in (8, 16, 32)}
_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n\d+"
_WGMMA_HALF = rf"{_WGMMA}k16\.(?:f32\.f16\.f16|f16\.f16\.f16|f32\.bf16\.bf16)"
_WGMMA_TF32 = rf"{_WGMMA}k8\.f32\.tf32\.tf32"
_WGMMA_BYTES = rf"{_WGMMA}k32\.s32\.[us]8\.[us]8"
_WGMMA_FLOAT8 = rf"{_WGMMA}k32\.f32(?:\.e4m3|\.e5m2){{2}}"

_MATRIX_RULES = [
    Rule(rf"ldmatrix{_MATRICES}", "<{vector}>a", "ldmatrix", 75, flags=_WARP),
    Rule(rf"stmatrix{_MATRICES}", "a<{vector}>", "stmatrix", 90, flags=_WARP),
    Rule(r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16", "rr", "movmatrix", 75, flags=_WARP),
    *(
        Rule(
            re.escape(f"mma.sync.aligned.m16n8k{depth}.row.col.")
            + r"(?:satfinite\.)?" * types.startswith("s32")
            + re.escape(types),
            "".join(f"<{'r' * count}>" for count in (d, a, b, d)),
            "mma",
            arch,
            variant=depth,
            flags=_WARP,
        )
        for depth, types, d, a, b, arch in _MMA_FORMS
    ),
    Rule(r"wgmma\.fence\.sync\.aligned", "", "wgmma_fence", 90, flags=_WARP),
    Rule(r"wgmma\.commit_group\.sync\.aligned", "", "commit_group", 90, _QUEUES, _WARP),
    Rule(r"wgmma\.wait_group\.sync\.aligned", "r", "wgmma_wait", 90, flags=_WARP),
    Rule(_WGMMA_HALF, "<{vector}>rrrrrrr", "wgmma_shared", 90, _COLUMNS, _WARP),
    Rule(_WGMMA_HALF, "<{vector}><rrrr>rrrrr", "wgmma_registers", 90, _COLUMNS, _WARP),
    Rule(_WGMMA_TF32, "<{vector}>rrrrr", "wgmma_shared", 90, _COLUMNS, _WARP),
    Rule(_WGMMA_TF32, "<{vector}><rrrr>rrrr", "wgmma_registers", 90, _COLUMNS, _WARP),
    Rule(_WGMMA_BYTES, "<{vector}>rrr", "wgmma_shared", 90, _COLUMNS, _WARP),
    Rule(_WGMMA_FLOAT8, "<{vector}>rrrrr", "wgmma_shared", 90, _COLUMNS, _WARP),
]

# The first rule that matches wins, so the fast forms of an instruction come before the general.
RULES = (
    *_INTEGER_RULES,
    *_FLOAT_RULES,
    *_COMPARISON_RULES,
    *_CONVERSION_RULES,
    *_MEMORY_RULES,
    *_CONTROL_RULES,
    *_SYNCHRONISATION_RULES,
    *_COPY_RULES,
    *_MATRIX_RULES,
)
