"""`rabbet-opt`: a stand-in for `mlir-opt` that knows the `rabbet` dialect and our Python passes."""

from __future__ import annotations

import argparse
import ctypes
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from mlir import _mlir_libs, ir

from rabbet import __version__
from rabbet._cli.exits import exit_status
from rabbet._cli.opt_session import Session
from rabbet._cli.plugins import load_plugin
from rabbet._driver import mlir_text
from rabbet._driver.formats import MLIR_BYTECODE_MAGIC
from rabbet_dialect import create_context
from rabbet_lowering import catalog, pipeline, pipeline_syntax
from rabbet_lowering.errors import OptionError
from rabbet_lowering.passes import Pass
from rabbet_runtime.artifact.container import MAGIC

_SPLIT_MARKER = "// -----"
_SWITCHES = {
    "split-input-file": f"process each part between '{_SPLIT_MARKER}' lines on its own",
    "verify-diagnostics": "check diagnostics against the expected-error comments of the input",
    "verify-roundtrip": "check that the input reads back the same from its text and its bytecode",
    "run-reproducer": "replay the failure that is saved in FILE, and load the plugins it names",
    "emit-bytecode": "write bytecode instead of text",
    "allow-unregistered-dialect": "accept operations of unknown dialects",
    "mlir-print-ir-before-all": "print the IR before each pass, to standard error",
    "mlir-print-ir-after-all": "print the IR after each pass, to standard error",
    "mlir-print-ir-after-change": "leave out the dumps after passes that changed nothing",
    "mlir-print-ir-after-failure": "print the IR as a pass that fails leaves it",
    "mlir-print-op-generic": "print operations in their generic form",
    "mlir-print-debuginfo": "print locations",
    "mlir-pretty-debuginfo": "print those locations in a short form, which does not parse back",
    "mlir-print-local-scope": "print attributes and locations in place, without aliases",
    "mlir-timing": "report the time of each pass, to standard error",
    "dump-pass-pipeline": "print the pipeline, to standard error",
    "show-dialects": "list the dialects",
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
        load_plugin(plugin)
    if arguments.show_dialects:
        print(f"Available Dialects: {','.join(_dialects())}")
        return 0
    if arguments.help or arguments.list_passes:
        print(parser.format_help() if arguments.help else "", _our_passes(), sep="\n", flush=True)
        if arguments.list_passes:
            _print_upstream_passes()
        return 0

    is_piped = arguments.file == "-"
    data = sys.stdin.buffer.read() if is_piped else _read(Path(arguments.file))
    text = ""
    if not data.startswith(MLIR_BYTECODE_MAGIC):
        text = mlir_text.as_utf8(data).decode(errors="replace")
    replay, plugins = pipeline.reproducer_flags(text) or (None, [])
    if arguments.run_reproducer:
        if replay is None:
            raise OptionError(f"{arguments.file} is not a reproducer that Rabbet wrote")
        # A plugin is code, so a file can have one run only when that flag asks for it.
        if not arguments.load_pass_plugin:
            arguments.load_pass_plugin = plugins
            for plugin in plugins:
                load_plugin(plugin)
    with create_context():
        passes = _passes(arguments, flags, replay)
        for name in arguments.mlir_print_ir_before + arguments.mlir_print_ir_after:
            _check_is_pass(name)
    if arguments.dump_pass_pipeline:
        print(pipeline_syntax.to_text(passes), file=sys.stderr)

    # Only a file that MLIR reads itself gets its name into the locations.
    is_whole_file = not (is_piped or arguments.split_input_file) and Path(arguments.file).is_file()
    is_whole_file &= mlir_text.as_utf8(data) == data
    session = Session(arguments, passes, "<stdin>" if is_piped else arguments.file, is_whole_file)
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
    for moment in ("before", "after"):
        add(
            f"--mlir-print-ir-{moment}",
            type=lambda names: names.split(","),
            action="extend",
            default=[],
            metavar="PASS,...",
            help=f"print the IR {moment} these passes",
        )
    description = "run a Python file that registers more passes"
    add("--load-pass-plugin", action="append", default=[], metavar="FILE.py", help=description)
    description = "where to write the reproducer if a pass fails; default: the temporary folder"
    add("--mlir-pass-pipeline-crash-reproducer", metavar="FILE", help=description)
    limits = {
        "mlir-elide-elementsattrs-if-larger": "leave out constants of more than N elements",
        "mlir-elide-resource-strings-if-larger": "leave out weights of more than N characters",
    }
    for flag, description in limits.items():
        add(f"--{flag}", type=int, metavar="N", help=description)
    return parser


def _is_pass_flag(word: str, parser: argparse.ArgumentParser) -> bool:
    return word.startswith("--") and word.partition("=")[0] not in parser._option_string_actions


def _read(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(MAGIC):
        raise OptionError(f"{path} is compiled already, and holds no MLIR")
    if path.suffix.lower() in (".onnx", ".onnxtxt", ".pt2"):
        command = f"rabbet compile {path} --emit rabbet --weights"
        raise OptionError(f"{path} is not MLIR: `{command}` prints it as that")
    return data


def _check_is_pass(name: str) -> None:
    try:
        catalog.find(name) or pipeline_syntax.parse_flag(name, "")
    except OptionError:
        raise OptionError(f"{name!r} is not a pass; see rabbet-opt --list-passes") from None


def _passes(arguments: argparse.Namespace, flags: list[str], replay: str | None) -> list[Pass]:
    if flags and arguments.pass_pipeline is not None:
        raise OptionError(f"{flags[0]} cannot be combined with --pass-pipeline: name it there")
    if flags:
        return [pipeline_syntax.parse_flag(*flag[2:].partition("=")[::2]) for flag in flags]
    if arguments.pass_pipeline is not None:
        return pipeline_syntax.parse(arguments.pass_pipeline)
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


def _dialects() -> list[str]:
    # The bindings cannot list them, but the parser does when it meets one that it lacks.
    try:
        ir.Module.parse("no.op", create_context())
    except ir.MLIRError as error:
        return re.findall(r"\w+", str(error).partition(" dialects: ")[2].partition(";")[0])
    raise AssertionError("there is no such dialect")


def _print_upstream_passes() -> None:
    # Neither the bindings nor the C API expose the registry: this is mlir::printRegisteredPasses().
    library = ctypes.CDLL(str(Path(_mlir_libs.__path__[0], "libMLIRPythonCAPI.so")))
    library["_ZN4mlir21printRegisteredPassesEv"]()
