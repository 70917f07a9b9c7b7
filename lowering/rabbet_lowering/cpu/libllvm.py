"""The few calls that we need of LLVM's C API, in the library that MLIR has already loaded.

Each compilation has its own LLVM context, so threads run in parallel. Only the slow calls release
the GIL, since to get it back from a thread that is running Python takes milliseconds.
"""

from __future__ import annotations

import ctypes
import importlib.util
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, PYFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from mlir import ir

from rabbet_dialect import translate_to_llvm
from rabbet_runtime.forking import delaying_fork

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ContextCreate": (c_void_p,),
    "ContextDispose": (None, c_void_p),
    "CreatePassBuilderOptions": (c_void_p,),
    "CreateTargetDataLayout": (c_void_p, c_void_p),
    "CreateTargetMachine": (c_void_p, c_void_p, c_char_p, c_char_p, c_char_p, c_int, c_int, c_int),
    "DisposeMemoryBuffer": (None, c_void_p),
    "DisposePassBuilderOptions": (None, c_void_p),
    "DisposeTargetData": (None, c_void_p),
    "GetBufferSize": (c_size_t, c_void_p),
    "GetBufferStart": (c_void_p, c_void_p),
    "GetErrorMessage": (c_char_p, c_void_p),
    "GetFirstFunction": (c_void_p, c_void_p),
    "GetHostCPUFeatures": (c_char_p,),
    "GetHostCPUName": (c_char_p,),
    "GetNextFunction": (c_void_p, c_void_p),
    "GetTargetFromTriple": (c_int, c_char_p, c_void_p, c_void_p),
    "GetValueName": (c_char_p, c_void_p),
    "IsDeclaration": (c_int, c_void_p),
    "RunPasses": (c_void_p, c_void_p, c_char_p, c_void_p, c_void_p),
    "SetModuleDataLayout": (None, c_void_p, c_void_p),
    "SetTarget": (None, c_void_p, c_char_p),
    "TargetMachineEmitToMemoryBuffer": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
}
_SLOW = ("RunPasses", "TargetMachineEmitToMemoryBuffer")
_OPTIMISE, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL = 2, 2, 0

_idle_machines: dict[tuple[str, ...], list[int]] = {}


def _root() -> Path:
    spec = importlib.util.find_spec("llvm")
    assert spec is not None and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations)))


def tool(name: str) -> Path:
    return _root() / "bin" / name


@cache
def _functions() -> dict[str, Callable[..., Any]]:
    library = ctypes.CDLL(str(_root() / "lib" / "libLLVM.so"))
    for target in ("X86", "AArch64"):
        for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
            library[f"LLVMInitialize{target}{part}"]()
    return {
        name: (CFUNCTYPE if name in _SLOW else PYFUNCTYPE)(*signature)((f"LLVM{name}", library))
        for name, signature in _SIGNATURES.items()
    }


def _call(name: str, *arguments: object) -> Any:
    return _functions()[name](*arguments)


def _checked(message: c_char_p, name: str, *arguments: object) -> None:
    if _call(name, *arguments):
        raise RuntimeError(f"LLVM{name}: {(message.value or b'').decode()}")


@delaying_fork()
def host_cpu() -> tuple[str, frozenset[str]]:
    """This CPU's name and features."""
    features = _call("GetHostCPUFeatures").decode().split(",")
    return _call("GetHostCPUName").decode(), frozenset(f[1:] for f in features if f.startswith("+"))


@contextmanager
def _target_machine(triple: str, cpu: str, features: Sequence[str]) -> Iterator[int]:
    """One that no other thread is using. They are kept, as each builds its tables on first use."""
    idle = _idle_machines.setdefault((triple, cpu, *features), [])
    try:
        machine = idle.pop()
    except IndexError:
        message, target = c_char_p(), c_void_p()
        _checked(message, "GetTargetFromTriple", triple.encode(), byref(target), byref(message))
        added = ",".join(f"+{feature}" for feature in features).encode()
        settings = added, _OPTIMISE, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL
        machine = _call("CreateTargetMachine", target, triple.encode(), cpu.encode(), *settings)
    try:
        yield machine
    finally:
        idle.append(machine)


class Module:
    """The LLVM IR of a module in the llvm dialect. It has a context of its own."""

    def __init__(self, code: ir.Operation) -> None:
        context = _call("ContextCreate")
        self.dispose = weakref.finalize(self, _call, "ContextDispose", context)
        self.dispose.atexit = False
        self.handle = translate_to_llvm(code, context)
        if self.handle is None:
            raise RuntimeError("MLIR cannot translate a kernel to LLVM IR")

    def declarations(self) -> Iterator[str]:
        """The names of the intrinsics and library functions that it calls."""
        function = _call("GetFirstFunction", self.handle)
        while function:
            if _call("IsDeclaration", function):
                yield _call("GetValueName", function).decode()
            function = _call("GetNextFunction", function)


@delaying_fork()
def compile_ir(
    source: Module, triple: str, cpu: str, features: Sequence[str], passes: str, *, as_text: bool
) -> bytes:
    """`source`, optimised by `passes`, as an object file or as assembly. That uses it up."""
    message, module, output = c_char_p(), source.handle, c_void_p()
    with _target_machine(triple, cpu, features) as machine, ExitStack() as stack:

        def owned(handle: object, dispose: str) -> object:
            stack.callback(_call, dispose, handle)
            return handle

        stack.callback(source.dispose)
        _call("SetTarget", module, triple.encode())
        layout = owned(_call("CreateTargetDataLayout", machine), "DisposeTargetData")
        _call("SetModuleDataLayout", module, layout)

        options = owned(_call("CreatePassBuilderOptions"), "DisposePassBuilderOptions")
        if error := _call("RunPasses", module, passes.encode(), machine, options):
            raise RuntimeError(f"LLVMRunPasses: {_call('GetErrorMessage', error).decode()}")
        kind = 0 if as_text else 1
        results = byref(message), byref(output)
        _checked(message, "TargetMachineEmitToMemoryBuffer", machine, module, kind, *results)
        owned(output, "DisposeMemoryBuffer")
        return ctypes.string_at(_call("GetBufferStart", output), _call("GetBufferSize", output))
