"""Rabbet behind `onnx.backend.base.Backend`, the interface that ONNX's own test suite drives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from rabbet._driver.compile import compile
from rabbet._from_onnx import element_types, schemas
from rabbet._from_onnx.model import item_name
from rabbet._frontend.specialise import MOST_SIGNATURES, Specialiser
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import DeviceError, InputError

_TARGETS = {"CPU": "cpu", "CUDA": "cuda"}


class Backend(base.Backend):
    """Compiles ONNX models for the device "CPU", "CUDA" or "CUDA:N"."""

    @classmethod
    def prepare(  # type: ignore[override]
        cls, model: onnx.ModelProto, where: str = "CPU", **options: Any
    ) -> Prepared:
        """Compile `model` for a device, by default "CPU". The options are `rabbet.compile`'s.

        ONNX and `compile` both have a `device`, so the keyword takes either's: the simulator is
        `prepare(model, "CUDA:sim")` or `prepare(model, "CUDA", device="sim")`. `rtol` and `atol`,
        from ONNX's test runner, are ignored.
        """
        if not isinstance(model, onnx.ModelProto):
            raise OptionError(f"prepare takes a ModelProto, not a {type(model).__name__}")
        chosen = _options_for(where)
        if (device := options.pop("device", None)) is not None:
            chosen |= _options_for(device)
        given = {key: value for key, value in options.items() if key not in ("rtol", "atol")}
        return Prepared(model, chosen | given)

    @classmethod
    def run_model(  # type: ignore[override]
        cls, model: onnx.ModelProto, inputs: Any, where: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        """Compile `model`, and run it once."""
        return cls.prepare(model, where, **options).run(inputs)

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        where: str = "CPU",
        outputs_info: object = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else the newest, on an array for each named input."""
        names = [name for name in node.input if name]
        feeds = _by_name(names, inputs)
        declared = [_declaration(name, feeds.get(name)) for name in dict.fromkeys(names)]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = options.pop("opset_version", schemas.newest_opset(node.domain) or 1)
        model = helper.make_model(
            helper.make_graph([node], "node", declared, results),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, feeds, where, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether models can run on `device` on this machine."""
        identity = helper.make_node("Identity", ["x"], ["y"])
        try:
            cls.run_node(identity, [np.zeros(1, np.float32)], device, cache=False)
        except DeviceError:
            return False
        return True


class Prepared(base.BackendRep):
    """A compiled model. Sequence and optional inputs are compiled for each structure they have."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = model
        self._options = options
        self._structured = [v for v in model.graph.input if _is_structured(v.type)]
        self._specialiser = Specialiser(MOST_SIGNATURES)
        if not self._structured:
            self._specialiser.find((), lambda: self._compile(model), str)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run on a list or a dict of arrays. A sequence is a list, and an empty optional None."""
        graph = self._model.graph
        defaults = {tensor.name for tensor in graph.initializer}
        names = sorted((value.name for value in graph.input), key=lambda name: name in defaults)
        feeds = _by_name(names, inputs)
        given = {v.name: _items(v, feeds.pop(v.name, None)) for v in self._structured}
        key = tuple(None if items is None else len(items) for items in given.values())
        model = self._specialiser.find(
            key,
            lambda: self._compile(_with_plain_inputs(self._model, given)),
            lambda: f"the inputs {list(given)} hold {list(key)} tensors",
        )
        for items in given.values():
            feeds |= items or {}
        results = model.run({name: _carried(x) for name, x in feeds.items()})
        outputs = base.namedtupledict("Outputs", [value.name for value in graph.output])
        return tuple.__new__(outputs, [_restored(value, results) for value in graph.output])

    def _compile(self, model: onnx.ModelProto) -> Any:
        return compile(model, **self._options)


def _options_for(device: object) -> dict[str, Any]:
    """The options of `compile` that select ONNX's name of a device, a GPU's index or "sim"."""
    is_own = device == "sim" or isinstance(device, int)
    kind, _, index = (f"CUDA:{device}" if is_own else str(device)).partition(":")
    if kind not in _TARGETS or not (index in ("", "sim") or index.isdecimal()):
        raise DeviceError(f"there is no device {device!r}; use CPU, CUDA, CUDA:N or CUDA:sim")
    if kind == "CPU" or not index:
        return {"target": _TARGETS[kind]}
    return {"target": "cuda", "device": index if index == "sim" else int(index)}


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    is_single = isinstance(inputs, np.ndarray) or not isinstance(inputs, Iterable)
    values = [inputs] if is_single else list(inputs)
    if len(values) > len(names):
        raise InputError(f"the model takes the inputs {list(names)}, but got {len(values)} values")
    return dict(zip(names, values, strict=False))


def _declaration(name: str, value: Any) -> onnx.ValueInfoProto:
    """An input with the type and the shape of `value`."""
    if value is None:
        raise InputError(f"the input {name!r} is missing")
    try:
        array = np.asarray(value)
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        element = helper.np_dtype_to_tensor_dtype(dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"the input {name!r} is not a tensor: {error}") from None
    return helper.make_tensor_value_info(name, element, array.shape)


def _is_structured(declared: onnx.TypeProto) -> bool:
    return declared.WhichOneof("value") in ("sequence_type", "optional_type")


def _content(declared: onnx.TypeProto) -> onnx.TypeProto:
    """A type without the optional around it."""
    return declared.optional_type.elem_type if declared.HasField("optional_type") else declared


def _items(declared: onnx.ValueInfoProto, value: Any) -> dict[str, Any] | None:
    """The tensors of a sequence or an optional, by name; None for an empty optional."""
    name, is_sequence = declared.name, _content(declared.type).HasField("sequence_type")
    if value is None:
        if not declared.type.HasField("optional_type"):
            raise InputError(f"the input {name!r} is missing")
        return None
    if is_sequence and not isinstance(value, list | tuple):
        given = type(value).__name__
        raise InputError(f"input {name!r}: expected a list of tensors, given one {given}")
    return {item_name(name, i): item for i, item in enumerate(value if is_sequence else [value])}


def _with_plain_inputs(
    model: onnx.ModelProto, given: Mapping[str, Mapping[str, Any] | None]
) -> onnx.ModelProto:
    """A copy of `model` that takes the tensors of the `given` inputs, and puts them together."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.input[:]
    for value in model.graph.input:
        if value.name not in given:
            copy.graph.input.append(value)
            continue
        content, names = _content(value.type), list(given[value.name] or ())
        is_sequence = content.HasField("sequence_type")
        element = (
            content.sequence_type.elem_type if is_sequence else content
        ).tensor_type.elem_type
        copy.graph.input.extend(helper.make_tensor_value_info(n, element, None) for n in names)
        if given[value.name] is None or not is_sequence:
            node = helper.make_node("Optional", names, [value.name], type=content)
        elif names:
            node = helper.make_node("SequenceConstruct", names, [value.name])
        else:
            node = helper.make_node("SequenceEmpty", [], [value.name], dtype=element)
        copy.graph.node.append(node)
    return copy


def _carried(value: Any) -> Any:
    """An array of a narrow type in the dtype that carries it; anything else as it is."""
    dtype = getattr(value, "dtype", None)
    for element, carrier in element_types.NARROW.items():
        if isinstance(dtype, np.dtype) and dtype == element_types.exact_dtype(element):
            return value.astype(carrier)
    return value


def _restored(declared: onnx.ValueInfoProto, results: Mapping[str, Any]) -> Any:
    """An output in the form and the dtype that the model declares."""
    if declared.name in results:
        element, array = _content(declared.type).tensor_type.elem_type, results[declared.name]
        return (
            array.astype(element_types.exact_dtype(element))
            if element in element_types.NARROW
            else array
        )
    items: list[Any] = []
    while (name := item_name(declared.name, len(items))) in results:
        items.append(results[name])
    return None if not items and declared.type.HasField("optional_type") else items
