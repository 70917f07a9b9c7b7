"""Runs the pipeline of `rabbet-opt`, with the dumps, timings and checks that its flags ask for."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from rabbet._cli import diagnostics
from rabbet._cli.diagnostics import Diagnostic
from rabbet_dialect import create_context
from rabbet_dialect.text import screen
from rabbet_lowering import pipeline, pipeline_syntax
from rabbet_lowering.passes import Pass, Upstream
from rabbet_runtime.errors import Error


class Session:
    """Runs one pipeline on each part of the input, and keeps what is reported at the end."""

    def __init__(
        self, arguments: argparse.Namespace, passes: list[Pass], name: str, is_whole_file: bool
    ) -> None:
        self.is_whole_file = is_whole_file
        self.arguments = arguments
        self.passes = passes
        self.name = name
        self.failed = False
        self.advice: list[str] = []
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
        while self.advice:
            print(self.advice.pop(), file=sys.stderr)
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
            if self.arguments.verify_roundtrip:
                _check_round_trip(module)
            self._run(module)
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

    def _run(self, module: ir.Module) -> None:
        arguments, original = self.arguments, pipeline.clone(module)
        path = arguments.mlir_pass_pipeline_crash_reproducer
        plugins = [os.path.abspath(plugin) for plugin in arguments.load_pass_plugin]
        try:
            pipeline.run_in_place(module, self.passes, lambda step: self._observe(step, module))
        except pipeline.PassFailure as failure:
            # When one of upstream's fails, it has a complaint about the input.
            is_crash = not isinstance(failure.passes[-1], Upstream)
            is_expected = arguments.verify_diagnostics or arguments.run_reproducer
            if path or (is_crash and not is_expected):
                reproducer = pipeline.Reproducer.of_failure(original, failure.passes)
                self.advice.append(reproducer.save(path, plugins))
            raise
        except Error:
            if path:
                self.advice.append(pipeline.Reproducer(original, self.passes).save(path, plugins))
            raise

    def _explain(self, failure: pipeline.PassFailure) -> list[Diagnostic]:
        cause, name = failure.__cause__, pipeline_syntax.label(failure.passes[-1])
        if isinstance(cause, ir.MLIRError):
            if not self.arguments.verify_diagnostics:
                print(f"rabbet-opt: the pass '{name}' failed", file=sys.stderr)
            return diagnostics.of_error(cause)
        traceback.print_exception(cause)
        return [Diagnostic("error", f"the pass '{name}' failed: {type(cause).__name__}: {cause}")]

    def _serialize(self, module: ir.Module) -> bytes:
        if self.arguments.emit_bytecode:
            return _bytecode(module)
        return f"{self._text(module)}\n".encode()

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
        try:
            with self._timed(label):
                yield
        except (pipeline.PassFailure, Error):
            if arguments.mlir_print_ir_after_failure:
                failed = f"{type(step).__name__} Failed ({label}) //----- //"
                print(f"// -----// IR Dump After {failed}\n{self._text(module)}", file=sys.stderr)
            raise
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


def _bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def _check_round_trip(module: ir.Module) -> None:
    """Refuse a module that reads back as another from one of the forms that it is written in."""
    generic = module.operation.get_asm(print_generic_op_form=True)
    forms = {"text": str(module), "generic form": generic, "bytecode": _bytecode(module)}
    for form, written in forms.items():
        context = create_context()  # In the same one, each resource would get a new name.
        context.allow_unregistered_dialects = module.context.allow_unregistered_dialects
        copy = ir.Module.parse(written, context)
        if copy.operation.get_asm(print_generic_op_form=True) != generic:
            raise Error(f"the module differs after a round trip through its {form}")
