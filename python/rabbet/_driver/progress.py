"""Progress bars for tuning, and for compiles that take long enough. Only a terminal gets one."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rabbet_lowering import pipeline, pipeline_syntax
from rabbet_lowering.passes import Pass

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.3


@contextmanager
def showing_progress() -> Iterator[pipeline.Observer | None]:
    """An observer that names the current pass beside a bar, and removes both at the end."""
    if not _is_terminal():
        yield None
        return
    start = time.monotonic()
    bar: Progress | None = None

    @contextmanager
    def observe(step: Pass) -> Iterator[None]:
        nonlocal bar
        if bar is None and time.monotonic() - start > _QUIET_SECONDS:
            # The passes take such unequal times that a count would mislead, so it only pulses.
            bar = stack.enter_context(_new_bar("Compiling", None))
        if bar is not None:
            bar.update(bar.task_ids[0], description=pipeline_syntax.label(step)[:40], refresh=True)
        yield

    with ExitStack() as stack:
        yield observe


@contextmanager
def showing_tuning(
    start: float, seconds: float, *, or_lines: bool = False
) -> Iterator[Callable[[str], None]]:
    """Takes each status, and shows it beside a bar. Away from a terminal, it may print lines."""

    def show(status: str) -> None:
        elapsed = time.monotonic() - start
        if bar is not None:
            bar.update(bar.task_ids[0], description=status, completed=elapsed, refresh=True)
        elif or_lines:
            print(f"{elapsed:4.0f} s  {status}", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        bar = stack.enter_context(_new_bar("Tuning", seconds)) if _is_terminal() else None
        yield show


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _new_bar(title: str, total: float | None) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bar = Progress(
        title,
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=total is None,  # A thread that draws would disturb what is being timed.
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=total)
    return bar
