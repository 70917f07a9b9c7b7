"""Each kernel's own text, in every phase from linalg to assembly or PTX."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from mlir import ir

from rabbet_dialect import operation_text
from rabbet_lowering import compiler
from rabbet_lowering.module_state import code_modules, kernels_of, phase_of, target_of
from rabbet_lowering.phases import PHASES
from rabbet_lowering.settings import Settings

_FLAGS = re.MULTILINE | re.DOTALL
_KERNEL_TEXT = {
    "ptx": re.compile(r"^\.visible \.entry (\w+)\(.*?^\}", _FLAGS),
    "asm": re.compile(r"^\t\.file\b.*?^\t\.globl\t(\w+).*?(?=^\t\.file\b|\Z)", _FLAGS),
}


def kernel_listings(module: ir.Module, settings: Settings) -> dict[str, dict[str, str]]:
    """By the kernel's name and then by phase. The scheduled kernel counts as its `linalg`."""
    listings: dict[str, dict[str, str]] = defaultdict(dict)
    *phases, _, last = route = PHASES[target_of(module) or settings.target]
    start = route.index(phase_of(module) or "kernels")
    for phase in phases[max(start, route.index("scheduled")) :]:
        lowered = compiler.lower(module, settings, phase)
        assert isinstance(lowered, ir.Module)
        module, settings = lowered, settings.past_the_graph
        for function in _kernel_functions(module):
            name = ir.StringAttr(function.attributes["sym_name"]).value.removesuffix(".body")
            text = operation_text(function.operation).decode()
            listings[name].setdefault("linalg" if phase == "scheduled" else phase, text)
    for name, text in split_by_kernel(str(compiler.lower(module, settings, last)), last).items():
        listings[name][last] = text
    return listings


def split_by_kernel(text: str, phase: str) -> dict[str, str]:
    """The parts of a program's `ptx` or `asm`, by the kernel's name."""
    return {match[1]: match[0] for match in _KERNEL_TEXT[phase].finditer(text)}


def _kernel_functions(module: ir.Module) -> Iterator[ir.OpView]:
    yield from (kernel for kernel in kernels_of(module).values() if kernel.body.blocks)
    for code in code_modules(module):
        yield from (op for op in code.regions[0].blocks[0] if op.regions)
