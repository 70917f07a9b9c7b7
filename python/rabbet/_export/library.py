"""Builds a library from a model's programs, with the system's C compiler."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rabbet._export import interface
from rabbet._export.program_source import program_source
from rabbet_lowering.cpu import libllvm
from rabbet_lowering.errors import OptionError
from rabbet_runtime.artifact.container import Blobs
from rabbet_runtime.cpu import native
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.memory import HUGE_PAGE
from rabbet_runtime.program import CpuCode, Program

_FLAGS = ("-O2", "-fPIC", "-fvisibility=hidden", "-pthread")

# In .rodata an address lines up with its place in the file, as huge pages need. x86-64 links
# .lrodata last, so that larger weights put nothing else out of the code's 2 GB reach.
_MOST_NEAR_BYTES = 3 << 29
_WEIGHTS = """\
.section {section}
.balign 64
.globl {symbol}
.hidden {symbol}
{symbol}: .incbin "weights.bin"
.byte 0
.section .note.GNU-stack, "", %progbits
"""
_STANDARD_HEADERS = """assert complex ctype errno features fenv float inttypes iso646 limits locale
    math pthread sched setjmp signal stdalign stdarg stdatomic stdbit stdbool stdckdint stddef
    stdint stdio stdlib stdnoreturn string strings tgmath threads time uchar unistd wchar wctype"""


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise OptionError(
            f"the name {name!r} begins C functions: use letters, digits and _, with no digit first"
        )
    if name in _STANDARD_HEADERS.split():
        raise OptionError(f"{name}.h would hide the standard C header: choose another name")


def export(model: Program, folder: Path, name: str) -> list[Path]:
    """Write the libraries, the header and the CMake package."""
    programs = model.choices
    codes = [program.code for program in programs if isinstance(program.code, CpuCode)]
    if len(codes) < len(programs):
        raise UnsupportedError(
            f"a library is for the CPU, and this is a CUDA program ({model.archs}): "
            "export the model with --target cpu, or deploy a .rabbet file"
        )
    machines = sorted({code.triple.partition("-")[0] for code in codes})
    if len(machines) > 1:
        raise OptionError(f"one library cannot hold code for {' and '.join(machines)}: export each")
    header = interface.header(name, programs)
    folder.mkdir(parents=True, exist_ok=True)
    # Built aside and then renamed, as a process may be running the files that they replace.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
        build = _Build(Path(temporary), machines[0])
        build.libraries(programs, codes, name)
        for file in (file for program in programs for file in program.files):
            file.check()
        made = [build.write(f"{name}.h", header), f"lib{name}.so", f"lib{name}.a"]
        made.append(build.write(f"{name}Config.cmake", interface.cmake_package(name)))
        return [Path(temporary, file).replace(folder / file) for file in made]


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise OptionError(f"the environment variable {variable} is malformed: {error}") from None


class _Build:
    """Runs the tools in a folder of its own. `CC` and `CFLAGS` are the environment's."""

    def __init__(self, folder: Path, machine: str) -> None:
        self._folder, self._machine = folder, machine
        usual = "cc" if machine == platform.machine() else f"{machine}-linux-gnu-gcc"
        compiler, *options = _words("CC") or [usual]
        if not (found := shutil.which(compiler)):
            raise OptionError(
                f"a library is linked by a C compiler for {machine}, and there is no {compiler!r}: "
                "install one, or name it in the environment variable CC"
            )
        self._linker = [os.path.abspath(found), *options]
        self._compiler = [*self._linker, *_FLAGS, *_words("CFLAGS")]

    def libraries(self, programs: Sequence[Program], codes: Sequence[CpuCode], name: str) -> None:
        blobs, weights = Blobs(), f"rabbet_weights_of_{name}"
        symbols = [f"program_{number}" for number in range(len(programs))]
        sources, objects = [], []
        for program, code, symbol in zip(programs, codes, symbols, strict=True):
            kernels = {k.name: f"{symbol}_kernel_{i}" for i, k in enumerate(program.kernels)}
            offsets = [blobs.add(weight)[0] for weight in program.weights]
            text = program_source(program, symbol, list(kernels.values()), weights, offsets)
            sources.append(self.write(f"{symbol}.c", text))
            if code.objects:
                images = [self.write(f"{symbol}_{i}.o", x) for i, x in enumerate(code.objects)]
                objects.append(self._join(f"{symbol}_kernels.o", images, kernels))
        sources.append(self.write("entry.c", interface.entry_points(symbols, weights, blobs.size)))
        with open(self._folder / "weights.bin", "wb") as file:
            file.writelines(piece.data for piece in blobs.pieces)
        is_far = self._machine == "x86_64" and blobs.size > _MOST_NEAR_BYTES
        section = '.lrodata, "al", @progbits' if is_far else ".rodata"
        sources.append(self.write("weights.s", _WEIGHTS.format(section=section, symbol=weights)))
        runtime = sorted(map(str, native.sources().glob("*.c")))
        self._run([*self._compiler, "-c", "-I", str(native.sources()), *runtime, *sources])
        objects += [f"{Path(source).stem}.o" for source in (*runtime, *sources[:-1])]

        both = [self._join("code.o", objects, interface.exported_names(name)), "weights.o"]
        library = f"lib{name}.so"
        options = ["-shared", f"-Wl,-soname,{library}", "-Wl,-z,noexecstack"]
        self._run([*self._compiler, *options, *both, "-lm", "-o", "linked.so"])
        # Written in whole huge pages, the file can be cached and then mapped in them too.
        with (
            open(self._folder / "linked.so", "rb") as old,
            open(self._folder / library, "wb") as new,
        ):
            shutil.copyfileobj(old, new, HUGE_PAGE)
        shutil.copymode(old.name, new.name)
        self._run([str(libllvm.tool("llvm-ar")), "rcs", f"lib{name}.a", *both])

    def write(self, name: str, contents: str | bytes) -> str:
        data = contents.encode() if isinstance(contents, str) else contents
        (self._folder / name).write_bytes(data)
        return name

    def _join(self, output: str, objects: Sequence[str], names: Mapping[str, str]) -> str:
        """One object that shows only `names`, renamed. So two models link into one program."""
        listed = self.write("objects.txt", "\n".join(objects))
        self._run([*self._linker, "-r", "-nostdlib", f"@{listed}", "-o", output])
        kept = self.write("kept.txt", "\n".join(names))
        pairs = self.write("pairs.txt", "\n".join(map(" ".join, names.items())))
        options = [f"--keep-global-symbols={kept}", f"--redefine-syms={pairs}"]
        self._run([str(libllvm.tool("llvm-objcopy")), *options, output])
        return output

    def _run(self, command: list[str]) -> None:
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise OptionError(f"{command[0]} failed to build the library:\n{done.stderr[-2000:]}")
