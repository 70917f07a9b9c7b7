"""Loads a program's object files into this process, with LLVM's JIT linker."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import binding as llvm

from rabbet_runtime.errors import ArtifactError
from rabbet_runtime.forking import delaying_fork
from rabbet_runtime.program import CpuCode


class LinkedCode:
    """The addresses of the functions `names`, which are valid while this object lives."""

    @delaying_fork()  # llvmlite has one lock for all calls.
    def __init__(self, code: CpuCode, names: Sequence[str]) -> None:
        if lack := lacks_of_host(code):
            raise ArtifactError(lack)
        self.addresses: list[int] = []
        if not names:
            return
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in code.objects:
            builder.add_object_img(image)
        for name in names:
            builder.export_symbol(name)

        # A JIT for each program, since one that is shared never forgets a library's names.
        jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        try:
            library = builder.link(jit, "program")
        except RuntimeError as error:
            raise ArtifactError(f"the program's code cannot be linked: {error}") from None
        self.addresses = [library[name] for name in names]
        # Not at exit, when a daemon thread may still be running the code.
        weakref.finalize(self, _unload, library, jit).atexit = False


def lacks_of_host(code: CpuCode) -> str | None:
    """Why this machine cannot execute `code`, if it cannot."""
    machine, features = _host()
    advice = "compile it on this machine, or with an arch= that this machine supports"
    if code.triple.split("-")[0] != machine:
        return f"the program is for {code.triple}, and this is {machine}; {advice}"
    if missing := [name for name in code.features if name not in features]:
        return (
            f"the program was compiled for {code.arch}, and needs instructions that this CPU "
            f"lacks ({', '.join(missing)}); {advice}"
        )
    return None


@cache
@delaying_fork()
def _host() -> tuple[str, frozenset[str]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    return llvm.get_process_triple().split("-")[0], features


@delaying_fork()
def _unload(library: Any, jit: Any) -> None:
    library.close()
    jit.close()
