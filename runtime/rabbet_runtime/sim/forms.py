"""Reading an opcode: finding its rule, and turning its modifiers into the core's `Form`."""

import functools
import re
from dataclasses import dataclass

from rabbet_runtime.sim.core import ROUNDINGS, SPACES, TYPES, Flag, Form, find_operation
from rabbet_runtime.sim.instructions import RULES, Rule
from rabbet_runtime.sim.syntax import PtxError
from rabbet_runtime.sim.target import Target

_FLAGS = {
    "ftz": Flag.FLUSH,
    "sat": Flag.SATURATE,
    "satfinite": Flag.FINITE,
    "relu": Flag.RELU,
    "NaN": Flag.KEEP_NAN,
    "trans": Flag.TRANSPOSE,
    "nc": Flag.NONCOHERENT,
    "cc": Flag.CARRY_OUT,
    **dict.fromkeys(["rni", "rzi", "rmi", "rpi"], Flag.INTEGRAL),
    **dict.fromkeys(["volatile", "relaxed", "acquire", "release"], Flag.STRONG),
    **dict.fromkeys(["addc", "subc", "madc"], Flag.CARRY_IN),
}
_TYPE_NAMES = {
    **{name: name for name in TYPES},
    **{f"b{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    "pred": "u32",
}
_ARCH_OF_TYPE = {"bf16": 80, "bf16x2": 80, "f32x2": 100}


@dataclass(frozen=True)
class Choice:
    """How an opcode with operands of one shape runs."""

    form: Form
    sink: int | None


@functools.cache
def choose(opcode: str, shape: str, target: Target) -> Choice:
    parts = [part.partition("::")[0] for part in opcode.split(".")]
    types = [_TYPE_NAMES[part] for part in parts if part in _TYPE_NAMES] or ["u32"]
    vector = "r" * _vector_length(parts, types[0])
    problem = f"unknown instruction '{opcode}'"
    for rule in RULES:
        match = re.fullmatch(rule.pattern, opcode)
        if match and re.fullmatch(rule.shape.format(vector=vector), shape):
            _check_target(rule, parts, target)
            form = _form(rule, parts, types, match)
            return Choice(form, None if "|" in shape else rule.sink)
        if match:
            problem = f"wrong operands for '{opcode}'"
    raise PtxError(problem)


def _vector_length(parts: list[str], type_: str) -> int:
    for part in parts:
        if match := re.fullmatch(r"[vx](\d)|(\d)d", part):
            return int(match[1] or match[2])
        if match := re.fullmatch(r"m64n(\d{1,3})k\d+", part):
            return int(match[1]) // (4 if type_ == "f16" else 2)
    return 0


def _check_target(rule: Rule, parts: list[str], target: Target) -> None:
    needed = max(rule.arch, *(_ARCH_OF_TYPE.get(part, 0) for part in parts))
    if target.number < needed:
        raise PtxError(f"this instruction needs .target sm_{needed} or higher, not {target}")
    if parts[0] == "wgmma" and str(target) != "sm_90a":
        raise PtxError(f"wgmma needs .target sm_90a, not {target}")
    if parts[0] == "setmaxnreg" and not target.suffix:
        raise PtxError(f"setmaxnreg needs a .target such as sm_90a, not {target}")


def _form(rule: Rule, parts: list[str], types: list[str], match: re.Match[str]) -> Form:
    type_, source, second = (types[position % len(types)] for position in range(3))
    name = rule.operation.format(
        parts[0], *match.groups(), type=type_, source=source, bits=type_[1:]
    )
    operation = find_operation(name)
    variant = rule.variant
    if not isinstance(variant, int):
        variant = sum(variant.get(part, 0) for part in parts)
    if operation is None or (name.startswith("wgmma_") and "mma_async" in parts and not variant):
        raise PtxError(f"unknown instruction '{match[0]}'")

    flags = rule.flags | (Flag.CLUSTER if "shared::cluster" in match[0] else Flag.NONE)
    for part in parts:
        flags |= _FLAGS.get(part, Flag.NONE)
    rounding = _first([part.removesuffix("i") for part in parts], ROUNDINGS)
    if "shared" in parts:  # A copy names two spaces, and its global address needs no decoding.
        space = SPACES.index("shared")
    else:
        space = _first(["global" if part == "const" else part for part in parts], SPACES)
    numbers = map(TYPES.index, (type_, source))
    return Form(operation, flags, variant, *numbers, rounding, space, TYPES.index(second))


def _first(parts: list[str], names: tuple[str, ...]) -> int:
    return next((names.index(part) for part in parts if part in names), 0)
