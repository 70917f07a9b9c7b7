"""A progress bar for compiles that take long enough to need one, and only on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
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
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    start = time.monotonic()
    bar: Progress | None = None

    @contextmanager
    def observe(step: Pass) -> Iterator[None]:
        nonlocal bar
        if bar is None and time.monotonic() - start > _QUIET_SECONDS:
            bar = stack.enter_context(_new_bar())
        if bar is not None:
            bar.update(bar.task_ids[0], description=pipeline_syntax.label(step)[:40], refresh=True)
        yield

    with ExitStack() as stack:
        yield observe


def _new_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bar = Progress(
        "Compiling",
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    # The passes take such unequal times that a count of them would mislead, so the bar only pulses.
    bar.add_task("", total=None)
    return bar
