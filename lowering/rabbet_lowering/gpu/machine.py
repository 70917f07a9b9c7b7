"""What the schedules and their cost model know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mlir import ir

from rabbet_dialect.records import fields_of, record_attr
from rabbet_lowering.errors import OptionError
from rabbet_lowering.module_state import machine_of
from rabbet_runtime.extent import Extent, evaluate, symbols

WARP = 32
VECTOR_BYTES = 16  # the widest access that one thread can make


@dataclass(frozen=True)
class Gpu:
    """An architecture, with the size of its best-known chip. Rates are per cycle and processor."""

    name: str
    ptx_version: int  # the oldest that has the architecture and all that we use of it
    sms: int
    shared_kib: int  # the most that a block can have
    float_rate: int  # float32 multiply-adds
    tensor_rate: int  # float16 multiply-adds by mma.sync, summed in float32
    index_bits: int = 32

    def to_attribute(self) -> ir.Attribute:
        return record_attr("gpu", arch=self.name, sms=self.sms, index_bits=self.index_bits)

    @staticmethod
    def of(module: ir.Module) -> Gpu:
        """The GPU that the module's target describes."""
        attribute = machine_of(module)
        assert attribute is not None
        fields = fields_of(attribute)
        return replace(describe(fields["arch"]), sms=fields["sms"], index_bits=fields["index_bits"])

    @property
    def generation(self) -> int:
        return int(self.name.removeprefix("sm_").removesuffix("a"))

    @property
    def shared_bytes(self) -> int:
        return self.shared_kib * 1024

    @property
    def portable_shared_bytes(self) -> int:
        """The most that a kernel may use. Later GPUs run it too, and some of them have less."""
        if self.name.endswith("a"):
            return self.shared_bytes
        return min(gpu.shared_bytes for gpu in GPUS.values() if gpu.generation >= self.generation)

    @property
    def has_async_copies(self) -> bool:
        return self.generation >= 80

    @property
    def overlaps_launches(self) -> bool:
        return self.generation >= 90

    @property
    def has_warpgroups(self) -> bool:
        return self.name == "sm_90a"


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_75", 65, 40, 64, 64, 512),
        Gpu("sm_80", 70, 108, 163, 64, 1024),
        Gpu("sm_86", 71, 82, 99, 128, 256),
        Gpu("sm_87", 74, 16, 163, 128, 1024),
        Gpu("sm_88", 90, 12, 99, 128, 256),
        Gpu("sm_89", 78, 128, 99, 128, 256),
        Gpu("sm_90", 80, 132, 227, 128, 1280),
        Gpu("sm_90a", 80, 132, 227, 128, 1280),
        Gpu("sm_100", 86, 148, 227, 128, 1024),
        Gpu("sm_103", 88, 148, 227, 128, 1024),
        Gpu("sm_110", 90, 20, 227, 128, 1024),
        Gpu("sm_120", 87, 170, 99, 128, 256),
        Gpu("sm_121", 88, 48, 99, 128, 256),
    )
}


def describe(arch: str) -> Gpu:
    if arch not in GPUS:
        raise OptionError(
            f"unknown or unsupported GPU architecture {arch!r}: choose from {', '.join(GPUS)}"
        )
    return GPUS[arch]


def typical(extent: Extent, guess: int) -> int:
    """What a cost model takes `extent` to be: for a symbolic one, `guess` at the least.

    A lone symbol may be a batch of 1. Several, such as a height and a width, are seldom all small.
    """
    if isinstance(extent, int):
        return extent
    names = symbols(extent)
    return max(guess, evaluate(extent, dict.fromkeys(names, 1 if len(names) == 1 else 16)))


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
