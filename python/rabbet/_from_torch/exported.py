"""Builds a module from a `torch.export.ExportedProgram`, or from the `.pt2` file of one.

Unlike a graph of `torch.compile`, it must run with no PyTorch: weights are constants, every size
follows from the inputs, and there is nobody to leave an operator to.
"""

from __future__ import annotations

import importlib
import io
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from mlir import ir
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.pt2_archive._package import load_pt2
from torch.fx import Node
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

from rabbet import ops
from rabbet._from_torch.converters.complex_numbers import Complex
from rabbet._from_torch.converters.interpolation import keeping_whole
from rabbet._from_torch.exported_guards import require_guard
from rabbet._from_torch.exported_names import input_names, named_by, output_names, symbol_names
from rabbet._from_torch.importer import _Importer, check_supported
from rabbet._from_torch.size_floats import compute_size_floats
from rabbet._from_torch.symbols import SYMBOLIC, symbol_name
from rabbet._from_torch.table import CONVERTERS, dtype_of, name_of
from rabbet._from_torch.training import training_decompositions
from rabbet._graph.state import located
from rabbet._graph.tensor import Tensor
from rabbet_lowering.errors import restoring_interrupts
from rabbet_lowering.graph.state import DeclareState
from rabbet_runtime.errors import ModelError, UnsupportedError
from rabbet_runtime.extent import Extent, symbol

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
_OF_WEIGHTS = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION
_CLASS = re.compile(r'\\"type\\": \\"(\w+\.[\w.]+)\\"')  # in a TreeSpec, as JSON within JSON


def load(source: Path | bytes) -> ExportedProgram:
    """The program that `torch.export.save` wrote."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            _prepare(file)
            file.seek(0)
            programs = list(load_pt2(file).exported_programs.values())
        if len(programs) != 1:
            raise ValueError(f"it holds {len(programs)} programs")
    except Exception as error:  # PyTorch's reader raises every kind.
        name = "the bytes" if isinstance(source, bytes) else source
        reason = " ".join(str(error.__cause__ or error).split())[:400] or type(error).__name__
        raise ModelError(
            f"{name} cannot be read as a file of torch.export.save: {reason}\n"
            "Export it again; or if it uses a class or an operator of yours, import that first."
        ) from error
    _forget_derived_ranges(programs[0])
    return programs[0]


def _forget_derived_ranges(program: ExportedProgram) -> None:
    """PyTorch's reader lists `2 * k` among its symbols, and then cannot decompose the program."""
    for size in _extents_of(_user_inputs(program)):
        if isinstance(size, torch.SymInt) and not size.node.expr.is_Symbol:
            size.node.shape_env.var_to_range.pop(size.node.expr, None)


def _prepare(file: IO[bytes]) -> None:
    """Check the archive's checksums, and import the classes of its inputs and outputs.

    PyTorch does neither, and knows Transformers' outputs, say, only once their module is imported.
    """
    with zipfile.ZipFile(file) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} is damaged")
        for member in archive.namelist():
            if "/aotinductor/" in member:
                raise ValueError("it holds code that AOTInductor compiled")
            classes = _CLASS.findall(archive.read(member).decode()) if "/models/" in member else []
            for name in sorted(set(classes) - SERIALIZED_TYPE_TO_PYTHON_TYPE.keys()):
                importlib.import_module(name.rpartition(".")[0])


@restoring_interrupts()
def import_program(exported: ExportedProgram) -> ir.Module:
    """A buffer that the program writes to is declared as state."""
    program = _decomposed(exported)
    compute_size_floats(program.graph)
    check_supported(program.graph, is_exported=True)
    importer = _ProgramImporter(program, exported)
    graph = importer.imported.graph
    with graph:
        with located(graph, "the exported program"):
            importer.add_inputs()
        for node in program.graph.nodes:
            if node.op not in ("placeholder", "output"):
                importer.add(node)
        importer.add_outputs()
    if state := importer.state:
        with graph.module.context, ir.Location.unknown():
            DeclareState({name: _next(name) for name in state}).run(graph.module)
    return graph.module


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    rules = torch.export.default_decompositions().materialize()
    rules = {op: rule for op, rule in rules.items() if name_of(op) not in CONVERTERS}
    rules |= training_decompositions(has_gradients=False)
    rules |= keeping_whole(rules)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, of its own code
        return program.run_decompositions(rules)


def _next(name: str) -> str:
    return f"{name}.next"


class _ProgramImporter(_Importer):
    """`program` is `exported` in core ATen, which has lost the guards and the names of `Dim`s."""

    def __init__(self, program: ExportedProgram, exported: ExportedProgram) -> None:
        super().__init__(program.graph_module, None, ())
        self._program, self._exported, self._graph = program, exported, self.imported.graph
        self._inputs = _user_inputs(program)
        outputs = program.graph_signature.output_specs
        self.state = [spec.target for spec in outputs if spec.kind in _OF_WEIGHTS]

    def add_inputs(self) -> None:
        traced = {name: node.meta.get("val") for name, node in _user_inputs(self._exported).items()}
        self._extents |= {old: symbol(new) for old, new in symbol_names(traced).items()}
        self._sizes.node = "the exported program"
        for name, node in self._inputs.items():
            self._add_input(name, node)
        self._require_ranges(traced)
        weights = {**self._program.constants, **self._program.state_dict}
        for spec, node in _arguments(self._program):
            if spec.kind in _WEIGHTS and spec.target in self.state:
                _check_state(spec.target, weights[spec.target])
                self._add_input(spec.target, node)
            elif spec.kind in _WEIGHTS and node.users:
                self.values[node] = self._constant(_with_data(spec.target, weights[spec.target]))

    def _add_input(self, name: str, node: Node) -> None:
        """An argument that is no tensor and no dynamic integer is built into the program."""
        traced = node.meta.get("val")
        if isinstance(traced, torch.Tensor):
            shape = (*self._shape(traced), *[2] * traced.is_complex())
            x = self._graph.input(name, shape, dtype_of(traced.dtype))
            self.values[node] = Complex.of_pairs(x) if traced.is_complex() else x
        elif own := symbol_name(traced):
            value = self._graph.bind(self._graph.input(name, (), "int64"), str(self._extents[own]))
            if own in map(symbol_name, _extents_of(self._inputs)):
                self._sizes.require(value, "==", self._extents[own], f"{name} is a dimension")
            else:
                self._extents[own] = value
        else:
            self.values[node] = traced

    def _require_ranges(self, traced: Mapping[str, Any]) -> None:
        for size, bounds in self._exported.range_constraints.items():
            if size.is_Symbol and (extent := self._extents.get(size.name)) is not None:
                what = f"{extent} must lie in the range that it was exported for"
                if bounds.lower > 2:  # PyTorch traces as if sizes were at least 2, yet takes less.
                    self._sizes.require(int(bounds.lower), "<=", extent, what)
                if bounds.upper.is_Integer:
                    self._sizes.require(extent, "<=", int(bounds.upper), what)

        def lookup(source: str) -> Extent | None:
            size = named_by(source, traced)
            return self._number(size) if isinstance(size, int | torch.SymInt) else None

        for guard in self._exported._guards_code:
            require_guard(self._sizes, guard, lookup)

    def add_outputs(self) -> None:
        """The user's, then the new value of each input and buffer that is written to."""
        specs, results = self._program.graph_signature.output_specs, self._results
        written = {node.name: name for name, node in self._inputs.items()}
        own = [x for x, s in zip(results, specs, strict=True) if s.kind is OutputKind.USER_OUTPUT]
        outputs = dict(zip(output_names(self._exported), own, strict=True))
        for spec, result in zip(specs, results, strict=True):
            if spec.kind in _OF_WEIGHTS:
                outputs[_next(spec.target)] = result
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                outputs[_next(written[spec.target])] = result
        for name, result in outputs.items():
            value = self._value(result) if isinstance(result, Node) else result
            if isinstance(value, Complex):
                value = value.pairs()
            if isinstance(value, str):
                raise UnsupportedError(f"the result {name!r} is a string: return only tensors")
            if value is not None:
                self._graph.output(name, value if isinstance(value, Tensor) else ops.asarray(value))

    @property
    def _results(self) -> list[Any]:
        return list(self._program.graph.output_node().args[0])

    def _number(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC[1:]) and value.node.expr.free_symbols:
            raise self._no_extent(value.node.expr)
        return super()._number(value)

    def _extent(self, expression: Any) -> Extent:
        if expression.free_symbols and str(expression) not in self._extents:
            raise self._no_extent(expression)
        return super()._extent(expression)

    def _no_extent(self, expression: Any) -> UnsupportedError:
        known = {s: self._extents.get(s.name, s) for s in expression.free_symbols}
        shown = expression.xreplace({s: type(s)(str(name)) for s, name in known.items()})
        problem = f"Rabbet cannot compute {shown} as the program runs"
        return UnsupportedError(f"{problem}: export the model with that dimension fixed")


def _arguments(program: ExportedProgram) -> list[tuple[Any, Node]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(program.graph_signature.input_specs, nodes, strict=True))


def _user_inputs(program: ExportedProgram) -> dict[str, Node]:
    nodes = [node for spec, node in _arguments(program) if spec.kind is InputKind.USER_INPUT]
    return dict(zip(input_names(program), nodes, strict=True))


def _extents_of(inputs: Mapping[str, Node]) -> list[Any]:
    return [size for node in inputs.values() for size in getattr(node.meta.get("val"), "shape", ())]


def _with_data(name: str, weight: torch.Tensor) -> torch.Tensor:
    if weight.is_meta or torch._subclasses.fake_tensor.is_fake(weight):
        raise ModelError(f"the weight {name!r} has no data: load the weights, then export")
    return weight


def _check_state(name: str, initial: torch.Tensor) -> None:
    if _with_data(name, initial).any():
        raise UnsupportedError(
            f"the model writes to its buffer {name!r}, which is not all zeros, as a session's "
            "state is at first. Call the model's eval() if it is in training mode; or else pass "
            "the buffer as an argument, and return its new value"
        )
