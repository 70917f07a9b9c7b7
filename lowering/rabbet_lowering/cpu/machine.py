"""What the schedules know about a CPU."""

from __future__ import annotations

import platform
import re
import subprocess
from dataclasses import dataclass, replace
from functools import cache

from mlir import ir

from rabbet_dialect.records import fields_of, record_attr
from rabbet_lowering.cpu import libllvm
from rabbet_lowering.emit.scalar import bits
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.module_state import machine_of
from rabbet_runtime.cpu.native import available_cores


@dataclass(frozen=True)
class Machine:
    """Code is tuned for the CPU `name`, but uses only the instructions of the `baseline`.

    So a saved program runs on every CPU of its class, and `features` says exactly what it needs.
    A kernel that multiplies bytes may also use the feature `dot`, and its program then needs that.
    """

    name: str
    triple: str
    baseline: str
    features: tuple[str, ...]
    vector_bytes: int
    vector_registers: int
    l2_bytes: int
    cores: int = 2  # the fewest tasks to make, where more mean more work. The pool can cut them.
    dot: str = "none"

    @property
    def isa(self) -> str:
        return self.triple.partition("-")[0] if self.baseline == "generic" else self.baseline

    @property
    def is_x86(self) -> bool:
        return "sse2" in self.features

    def to_attribute(self) -> ir.Attribute:
        sizes = {"cores": self.cores, "l2_bytes": self.l2_bytes}
        return record_attr("cpu", name=self.name, isa=self.isa, dot=self.dot, **sizes)

    @staticmethod
    def of(module: ir.Module) -> Machine:
        """The CPU that the module's target describes."""
        attribute = machine_of(module)
        assert attribute is not None
        fields = fields_of(attribute)
        classes = {m.isa: m for family in _CLASSES.values() for m in family.values()}
        check_choice("isa", fields["isa"], classes)
        machine, name = classes[fields.pop("isa")], fields["name"]
        check_choice("dot", fields["dot"], {"none", _DOTS.get(machine.isa, "none")})
        is_known = name in (machine.baseline, libllvm.host_cpu()[0])
        if not is_known and describe(name).triple != machine.triple:
            raise OptionError(f"the target's CPU {name!r} does not have the isa {machine.isa!r}")
        return replace(machine, **fields)

    def lanes(self, element: str) -> int:
        """How many elements fill a register. Narrow ones count as 32 bits, which they widen to."""
        return self.vector_bytes * 8 // max(32, bits(element))


def _x86(baseline: str, features: str, vector_bytes: int, registers: int, l2: int) -> Machine:
    triple = "x86_64-unknown-linux-gnu"
    return Machine(baseline, triple, baseline, tuple(features.split()), vector_bytes, registers, l2)


_V2 = "sse2 sse3 ssse3 sse4.1 sse4.2 popcnt"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"

# Best first, each with what shows in the probe's assembly if a CPU belongs to it.
_CLASSES = {
    "x86_64": {
        "vpaddw\t%zmm": _x86("x86-64-v4", _V4, 64, 32, 1 << 20),
        "vpaddw\t%ymm": _x86("x86-64-v3", _V3, 32, 16, 1 << 19),
        "pcmpgtq": _x86("x86-64-v2", _V2, 16, 16, 1 << 18),
        "paddw": _x86("x86-64", "sse2", 16, 16, 1 << 18),
    },
    "aarch64": {
        ".8h": Machine(
            "generic", "aarch64-unknown-linux-gnu", "generic", ("neon",), 16, 32, 1 << 20
        )
    },
}
# For each class, the feature that has dot products of bytes; and those instructions.
_DOTS = {"x86-64-v4": "avx512vnni", "x86-64-v3": "avxvnni", "aarch64": "dotprod"}
DOT_INSTRUCTION = re.compile(r"\b(vpdpbusd|[su]dot)\b")
_PROBE = """
define <32 x i16> @add(<32 x i16> %a, <32 x i16> %b) {
  %c = add <32 x i16> %a, %b
  ret <32 x i16> %c
}
define <2 x i1> @greater(<2 x i64> %a, <2 x i64> %b) {
  %c = icmp sgt <2 x i64> %a, %b
  ret <2 x i1> %c
}
define i32 @bytes(<16 x i8> %a, <16 x i8> %b) {
  %x = EXTEND <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add(<16 x i32> %products)
  ret i32 %sum
}
"""


def describe(arch: str | None = None) -> Machine:
    """The CPU that LLVM calls `arch`, or this one, with the cores that the process may use."""
    if arch is not None and arch != "native":
        return _named(arch)
    host, (name, features) = platform.machine(), libllvm.host_cpu()
    for machine in _CLASSES.get(host, {}).values():
        if features.issuperset(machine.features):
            name = machine.baseline if name == "generic" else name
            dot = _DOTS[machine.isa] if _DOTS.get(machine.isa) in features else "none"
            return replace(machine, name=name, dot=dot, cores=available_cores())
    raise OptionError(f"this machine ({host}) is not supported: use x86-64 or AArch64")


@cache
def _named(arch: str) -> Machine:
    host = platform.machine()
    for family in sorted(_CLASSES, key=lambda family: family != host):
        # In a process of its own, since LLVM aborts on some names.
        command = [str(libllvm.tool("llc")), f"-mtriple={family}", f"-mcpu={arch}", "-o", "-"]
        text = _PROBE.replace("EXTEND", "zext" if family == "x86_64" else "sext")
        probe = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        for sign, machine in _CLASSES[family].items():
            if probe.returncode == 0 and not probe.stderr and sign in probe.stdout:
                has_dot = DOT_INSTRUCTION.search(probe.stdout) and machine.isa in _DOTS
                return replace(machine, name=arch, dot=_DOTS[machine.isa] if has_dot else "none")
    raise OptionError(
        f"unknown arch {arch!r}: give LLVM's name of an x86-64 or AArch64 CPU, "
        "such as x86-64-v3, znver4, sapphirerapids or neoverse-n1"
    )
