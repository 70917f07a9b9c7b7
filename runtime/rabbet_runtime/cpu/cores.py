"""How many cores this process may keep busy: its affinity, within its cgroups' quotas."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress


def available_cores(root: str = "/") -> int:
    """The default number of threads. `root` is where /proc and /sys are.

    A fractional quota is rounded down: more threads than that would be throttled in mid-call.
    """
    return max(1, min([len(os.sched_getaffinity(0)), *_quotas(root)]))


def _quotas(root: str) -> Iterator[int]:
    for folder in _cgroup_folders(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, then 1
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join(_read(os.path.join(folder, name)) for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota // period


def _cgroup_folders(root: str) -> Iterator[str]:
    """The process's own groups and their ancestors, up to the one that a container mounts."""
    with suppress(OSError, ValueError):
        for line in _read(os.path.join(root, "proc/self/cgroup")).splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "" or "cpu" in controllers.split(","):
                mount = os.path.join(root, "sys/fs/cgroup", controllers and "cpu")
                names = [name for name in path.split("/") if name]
                for depth in range(len(names) + 1):
                    yield os.path.join(mount, *names[:depth])


def _read(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()
