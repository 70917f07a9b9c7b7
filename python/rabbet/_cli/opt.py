"""`rabbet-opt`: a stand-in for `mlir-opt` that knows the `rabbet` dialect and our Python passes."""

from __future__ import annotations

import argparse
import ctypes
import io
import re
import runpy
import sys
import textwrap
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from mlir import _mlir_libs, ir

from rabbet import __version__, _mlir_text
from rabbet._cli import diagnostics
from rabbet._cli.diagnostics import Diagnostic
from rabbet._cli.exits import exit_status
from rabbet._sources import MLIR_BYTECODE_MAGIC
from rabbet_dialect import create_context
from rabbet_dialect.text import screen
from rabbet_lowering import catalog, pipeline, pipeline_syntax
from rabbet_lowering.errors import OptionError
from rabbet_lowering.passes import Pass
from rabbet_runtime.errors import Error

_SPLIT_MARKER = "// -----"
_SWITCHES = {
    "split-input-file": f"process each part between '{_SPLIT_MARKER}' lines on its own",
    "verify-diagnostics": "check diagnostics against the expected-error comments of the input",
    "run-reproducer": "replay the failure that a CompilerError saved in FILE",
    "emit-bytecode": "write bytecode instead of text",
    "allow-unregistered-dialect": "accept operations of unknown dialects",
    "mlir-print-ir-before-all": "print the IR before each pass, to standard error",
    "mlir-print-ir-after-all": "print the IR after each pass, to standard error",
    "mlir-print-ir-after-change": "leave out the dumps after passes that changed nothing",
    "mlir-print-op-generic": "print operations in their generic form",
    "mlir-print-debuginfo": "print locations",
    "mlir-pretty-debuginfo": "print those locations in a short form, which does not parse back",
    "mlir-print-local-scope": "print attributes and locations in place, without aliases",
    "mlir-timing": "report the time of each pass, to standard error",
    "dump-pass-pipeline": "print the pipeline, to standard error",
    "list-passes": "list our passes and upstream's, with their options",
}
# Rabbet always runs passes on one thread, verifies after each, and dumps the whole module.
_IGNORED_SWITCHES = ("mlir-disable-threading", "verify-each", "mlir-print-ir-module-scope")
_TRUTH_VALUES = {"true": True, "1": True, "false": False, "0": False}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `rabbet-opt`, and return its exit status."""
    return exit_status("rabbet-opt", lambda: _main(sys.argv[1:] if argv is None else argv))


def _main(argv: Sequence[str]) -> int:
    argv = [respelt for word in argv for respelt in _for_argparse(word)]
    parser = _parser()
    flags = [word for word in argv if _is_pass_flag(word, parser)]
    arguments = parser.parse_args([word for word in argv if word not in flags])
    for plugin in arguments.load_pass_plugin:
        runpy.run_path(plugin)
    if arguments.help or arguments.list_passes:
        print(parser.format_help() if arguments.help else "", _our_passes(), sep="\n", flush=True)
        if arguments.list_passes:
            _print_upstream_passes()
        return 0

    is_piped = arguments.file == "-"
    data = sys.stdin.buffer.read() if is_piped else Path(arguments.file).read_bytes()
    text = ""
    if not data.startswith(MLIR_BYTECODE_MAGIC):
        text = _mlir_text.as_utf8(data).decode(errors="replace")
    with create_context():
        passes = _passes(arguments, flags, text)
    if arguments.dump_pass_pipeline:
        print(pipeline_syntax.to_text(passes), file=sys.stderr)

    # Only a file that MLIR reads itself gets its name into the locations.
    is_whole_file = not (is_piped or arguments.split_input_file) and Path(arguments.file).is_file()
    is_whole_file &= _mlir_text.as_utf8(data) == data
    session = _Session(arguments, passes, "<stdin>" if is_piped else arguments.file, is_whole_file)
    parts = _split(text) if arguments.split_input_file and text else [text or data]
    outputs = [session.process(part) for part in parts]
    if arguments.mlir_timing:
        session.report_timing()
    output = f"{_SPLIT_MARKER}\n".encode().join(outputs)
    if arguments.output == "-":
        sys.stdout.buffer.write(output)
    elif not session.failed:
        Path(arguments.output).write_bytes(output)
    return int(session.failed)


def _for_argparse(word: str) -> list[str]:
    """LLVM's tools take one dash as well as two, and a switch with a value, as in `--flag=0`."""
    word = f"-{word}" if re.match(r"-[a-z][\w-]+(=|$)", word) else word
    flag, _, value = word.partition("=")
    if flag.removeprefix("--") in (*_SWITCHES, *_IGNORED_SWITCHES) and value in _TRUTH_VALUES:
        return [flag] if _TRUTH_VALUES[value] else []
    return [word]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see rabbet-opt --help")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rabbet-opt",
        usage="%(prog)s [FILE] [--PASS[='OPTION=VALUE ...'] ... | --pass-pipeline=TEXT] [options]",
        description="Run Rabbet's passes and upstream MLIR's on a module.",
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", metavar="FILE", help="text or bytecode; default: stdin")
    add("-h", "--help", action="store_true", help="show this help")
    add("--version", action="version", version=f"rabbet-opt {__version__}")
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    add("-p", "--pass-pipeline", metavar="TEXT", help="such as 'builtin.module(func.func(cse))'")
    for switch, description in _SWITCHES.items():
        add(f"--{switch}", action="store_true", help=description)
    for switch in _IGNORED_SWITCHES:
        add(f"--{switch}", action="store_true", help=argparse.SUPPRESS)
    add("--mlir-timing-display", choices=("list", "tree"), help=argparse.SUPPRESS)  # never nested
    repeated = {
        "mlir-print-ir-before": ("PASS", "print the IR before this pass"),
        "mlir-print-ir-after": ("PASS", "print the IR after this pass"),
        "load-pass-plugin": ("FILE.py", "run a Python file that registers more passes"),
    }
    for flag, (metavar, description) in repeated.items():
        add(f"--{flag}", action="append", default=[], metavar=metavar, help=description)
    limits = {
        "mlir-elide-elementsattrs-if-larger": "leave out constants of more than N elements",
        "mlir-elide-resource-strings-if-larger": "leave out weights of more than N characters",
    }
    for flag, description in limits.items():
        add(f"--{flag}", type=int, metavar="N", help=description)
    return parser


def _is_pass_flag(word: str, parser: argparse.ArgumentParser) -> bool:
    return word.startswith("--") and word.partition("=")[0] not in parser._option_string_actions


def _passes(arguments: argparse.Namespace, flags: list[str], text: str) -> list[Pass]:
    if flags and arguments.pass_pipeline is not None:
        raise OptionError(f"{flags[0]} cannot be combined with --pass-pipeline: name it there")
    if flags:
        return [pipeline_syntax.parse_flag(*flag[2:].partition("=")[::2]) for flag in flags]
    if arguments.pass_pipeline is not None:
        return pipeline_syntax.parse(arguments.pass_pipeline)
    replay = pipeline.reproducer_pipeline(text)
    if replay is None and arguments.run_reproducer:
        raise OptionError(f"{arguments.file} is not a reproducer that Rabbet wrote")
    return pipeline_syntax.parse(replay or "")


def _split(text: str) -> Iterator[str]:
    """The parts of `text`, each padded with empty lines so that it keeps its line numbers."""
    lines_before = 0
    for part in re.split(rf"^[ \t]*{_SPLIT_MARKER}[ \t\r]*$", text, flags=re.MULTILINE):
        yield "\n" * lines_before + part
        lines_before += part.count("\n")


def _our_passes() -> str:
    lines = ["Rabbet's passes (--list-passes adds upstream's, which are flags too):"]
    for cls in catalog.all_passes():
        options = " ".join(f"{name}=..." for name in catalog.options(cls))
        lines.append(f"  --{cls.name}" + (f"='{options}'" if options else ""))
        lines.append(textwrap.indent(textwrap.fill(catalog.summary(cls), 90), " " * 6))
    return "\n".join(lines)


def _print_upstream_passes() -> None:
    # Neither the bindings nor the C API expose the registry: this is mlir::printRegisteredPasses().
    library = ctypes.CDLL(str(Path(_mlir_libs.__path__[0], "libMLIRPythonCAPI.so")))
    library["_ZN4mlir21printRegisteredPassesEv"]()


class _Session:
    """Runs one pipeline on each part of the input, and keeps what is reported at the end."""

    def __init__(
        self, arguments: argparse.Namespace, passes: list[Pass], name: str, is_whole_file: bool
    ) -> None:
        self.is_whole_file = is_whole_file
        self.arguments = arguments
        self.passes = passes
        self.name = name
        self.failed = False
        self.seconds: dict[str, float] = {}

    def process(self, source: str | bytes) -> bytes:
        """The output for one part, which is empty if the part failed."""
        found: list[Diagnostic] = []

        def record(diagnostic: ir.Diagnostic) -> bool:
            found.extend(diagnostics.collect(diagnostic))
            return True

        with create_context() as context, context.attach_diagnostic_handler(record):
            context.allow_unregistered_dialects = self.arguments.allow_unregistered_dialect
            output = self._transform(source, found)
        text = source if isinstance(source, str) else ""
        if self.arguments.verify_diagnostics:
            found = diagnostics.mismatches(text, found)
        for diagnostic in found:
            print(diagnostic.render(self.name, text), file=sys.stderr)
            self.failed |= diagnostic.severity == "error"
        return output

    def _transform(self, source: str | bytes, found: list[Diagnostic]) -> bytes:
        try:
            with self._timed("Parser"):
                if isinstance(source, str):
                    screen(source.encode())
                module = (
                    ir.Module.parseFile(self.name)
                    if self.is_whole_file
                    else ir.Module.parse(source)
                )
            pipeline.run_in_place(module, self.passes, lambda step: self._observe(step, module))
        except ir.MLIRError as error:
            found.extend(diagnostics.of_error(error))
        except pipeline.PassFailure as failure:
            found.extend(self._explain(failure))
        except Error as error:
            found.append(Diagnostic("error", str(error)))
        else:
            with self._timed("Output"):
                return self._serialize(module)
        return b""

    def _explain(self, failure: pipeline.PassFailure) -> list[Diagnostic]:
        cause, name = failure.__cause__, pipeline_syntax.label(failure.passes[-1])
        if isinstance(cause, ir.MLIRError):
            if not self.arguments.verify_diagnostics:
                print(f"rabbet-opt: the pass '{name}' failed", file=sys.stderr)
            return diagnostics.of_error(cause)
        traceback.print_exception(cause)
        return [Diagnostic("error", f"the pass '{name}' failed: {type(cause).__name__}: {cause}")]

    def _serialize(self, module: ir.Module) -> bytes:
        if not self.arguments.emit_bytecode:
            return f"{self._text(module)}\n".encode()
        buffer = io.BytesIO()
        module.operation.write_bytecode(buffer)
        return buffer.getvalue()

    def _text(self, module: ir.Module) -> str:
        return str(
            module.operation.get_asm(
                large_elements_limit=self.arguments.mlir_elide_elementsattrs_if_larger,
                large_resource_limit=self.arguments.mlir_elide_resource_strings_if_larger,
                enable_debug_info=self.arguments.mlir_print_debuginfo,
                pretty_debug_info=self.arguments.mlir_pretty_debuginfo,
                print_generic_op_form=self.arguments.mlir_print_op_generic,
                use_local_scope=self.arguments.mlir_print_local_scope,
            )
        )

    @contextmanager
    def _observe(self, step: Pass, module: ir.Module) -> Iterator[None]:
        arguments, label = self.arguments, pipeline_syntax.label(step)
        names = set(re.findall(r"[\w.-]+", label))
        heading = f"{type(step).__name__} ({label}) //----- //"
        if arguments.mlir_print_ir_before_all or names & set(arguments.mlir_print_ir_before):
            print(f"// -----// IR Dump Before {heading}\n{self._text(module)}", file=sys.stderr)
        before = self._text(module) if arguments.mlir_print_ir_after_change else None
        with self._timed(label):
            yield
        is_wanted = arguments.mlir_print_ir_after_all or names & set(arguments.mlir_print_ir_after)
        if is_wanted and (after := self._text(module)) != before:
            print(f"// -----// IR Dump After {heading}\n{after}", file=sys.stderr)

    @contextmanager
    def _timed(self, label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[label] = self.seconds.get(label, 0.0) + time.perf_counter() - start

    def report_timing(self) -> None:
        total, rule = sum(self.seconds.values()), f"==={'-' * 73}==="
        lines = [rule, f"{'... Execution time report ...':^79}", rule]
        lines += [f"  Total Execution Time: {total:.4f} seconds", ""]
        lines += ["  ----Wall Time----  ----Name----"]
        for label, seconds in (*self.seconds.items(), ("Total", total)):
            lines.append(f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {label}")
        print("\n".join(lines), file=sys.stderr)
