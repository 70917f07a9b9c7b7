"""GPU architectures, and the limits that the driver enforces for each."""

from __future__ import annotations

import re
from dataclasses import dataclass

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_LOCAL_BYTES = 512 * 1024

# The most shared memory that a block can opt in to, in KiB.
_SHARED_KIB = {
    75: 64,
    **dict.fromkeys([80, 87], 163),
    **dict.fromkeys([86, 88, 89, 120, 121], 99),
    **dict.fromkeys([90, 100, 101, 103, 110], 227),
}
KNOWN = ", ".join(f"sm_{number}" for number in sorted(_SHARED_KIB))


def most_registers(warps: int) -> int:
    """For each thread, if an SM holds `warps`. Each quarter of it has 512 a lane, in eights."""
    return min(256, 512 // -(-warps // 4) // 8 * 8)


@dataclass(frozen=True)
class Target:
    number: int
    suffix: str = ""  # "a" runs only on this architecture, "f" only within its family

    @staticmethod
    def parse(name: str) -> Target | None:
        match = re.fullmatch(r"sm_(\d+)([af]?)", name)
        return Target(int(match[1]), match[2]) if match else None

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def is_known(self) -> bool:
        return self.number in _SHARED_KIB

    @property
    def max_shared_bytes(self) -> int:
        return _SHARED_KIB[self.number] * 1024

    def runs_on(self, device: Target) -> bool:
        if self.suffix == "a":
            return self.number == device.number
        same_family = self.number // 10 == device.number // 10
        return self.number <= device.number and (same_family or not self.suffix)
