"""MLIR's text form of a pipeline, for our passes and upstream's together.

    builtin.module(rabbet-simplify, func.func(cse), rabbet-specialize-shapes{shapes=batch=1,seq=8})

MLIR's registry cannot hold passes written in Python. So the text is split here, our names are
looked up in `catalog`, and each other element goes to MLIR as it was written.
"""

from __future__ import annotations

import json
import re
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from mlir import ir
from mlir.passmanager import PassManager

from rabbet_lowering import catalog
from rabbet_lowering.errors import OptionError
from rabbet_lowering.passes import Interleaved, Pass, Upstream

_MODULE_ANCHORS = ("builtin.module", "any")
_ELEMENT = re.compile(r"([\w.-]+)\s*(?:\{(?P<options>.*)\}|\((?P<nested>.*)\))?", re.DOTALL)
_TOKEN = re.compile(r"""  "(?:\\.|[^"\\])*"  |  '[^']*'  |  .  """, re.DOTALL | re.VERBOSE)
_RESTRICTED = re.compile(r"restricted to '([\w.]+)'")
_BOOLEANS = {"": True, "true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class InNestedModules(Pass):
    """Runs one of our passes on each module directly inside this one."""

    name: ClassVar[str] = "builtin.module"
    inner: Pass

    def run(self, module: ir.Module) -> None:
        for op in module.body.operations:
            if op.operation.name == "builtin.module":
                # The bindings cannot view an operation as a module, so one borrows its contents.
                borrower = ir.Module.create(op.location)
                _move_contents(op.operation, borrower.operation)
                self.inner.run(borrower)
                _move_contents(borrower.operation, op.operation)


def _move_contents(source: ir.Operation, destination: ir.Operation) -> None:
    for name in source.attributes:
        destination.attributes[name] = source.attributes[name]
    for op in list(source.regions[0].blocks[0].operations):
        destination.regions[0].blocks[0].append(op)


def parse(text: str) -> list[Pass]:
    """The passes of a pipeline. The outer `builtin.module(...)` may be left out."""
    elements = _split(text, ",")
    if len(elements) == 1:
        name, _, nested = _parse_element(elements[0])
        if name in _MODULE_ANCHORS and nested is not None:
            elements = _split(nested, ",")
    return [step for element in elements for step in _parse_under((), element)]


def parse_flag(name: str, options: str) -> Pass:
    """The pass of `--name=options`. As in mlir-opt, it nests under the op that it runs on."""
    if cls := catalog.find(name):
        return _instantiate(cls, options)
    text = f"{name}{{{options}}}" if options else name
    try:
        return _upstream((), text)
    except OptionError as error:
        if "does not refer to a registered pass" in error.message:
            advice = "see rabbet-opt --help, or --list-passes"
            raise OptionError(f"--{name} is neither a flag nor a pass; {advice}") from None
        restricted = _RESTRICTED.search(error.message)
        if restricted is None:
            raise
        return _upstream((restricted[1],), text)


def to_text(passes: Sequence[Pass]) -> str:
    """The text that `parse` reads back as `passes`."""
    return f"builtin.module({','.join(_element_text(step) for step in passes)})"


def label(step: Pass) -> str:
    """A short name for a pass, for reports."""
    if isinstance(step, Upstream):
        return " ".join(step.pipeline.split())
    if isinstance(step, InNestedModules):
        return f"{step.name}({label(step.inner)})"
    if isinstance(step, Interleaved):
        return ",".join(map(label, step.steps))
    return getattr(step, "name", type(step).__name__)


def value_text(value: object) -> str:
    """An option's value as a pipeline spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return ",".join(f"{value_text(key)}={value_text(item)}" for key, item in value.items())
    if isinstance(value, tuple | list):
        return ",".join(value_text(item) for item in value)
    return str(value) if re.fullmatch(r"[\w.+-]+", str(value)) else json.dumps(str(value))


def _parse_under(anchors: tuple[str, ...], element: str) -> list[Pass]:
    name, options, nested = _parse_element(element)
    if nested is not None:
        inner = _split(nested, ",")
        return [step for part in inner for step in _parse_under((*anchors, name), part)]
    cls = catalog.find(name)
    if cls is None:
        return [_upstream(anchors, element)]
    step = _instantiate(cls, options or "")
    if anchors[-1:] == ("func.func",) and cls.is_function_pass:
        anchors = anchors[:-1]
    for anchor in anchors:
        if anchor not in _MODULE_ANCHORS:
            raise OptionError(f"'{name}' runs on a whole module: move it out of '{anchor}(...)'")
        step = InNestedModules(step)
    return [step]


def _parse_element(element: str) -> tuple[str, str | None, str | None]:
    match = _ELEMENT.fullmatch(element)
    if match is None:
        raise OptionError(f"expected NAME, NAME{{OPTIONS}} or OP(PASSES), but found '{element}'")
    return match[1], match["options"], match["nested"]


def _upstream(anchors: tuple[str, ...], element: str) -> Upstream:
    for anchor in reversed(anchors):
        element = f"{anchor}({element})"
    try:
        PassManager.parse(f"builtin.module({element})", context=ir.Context.current or ir.Context())
    except ValueError as error:
        reason = re.sub(r"^.*?(error|Parser>): ", "", str(error).splitlines()[0])
        raise OptionError(f"cannot add '{element}' to the pipeline: {reason}") from None
    return Upstream(element)


def _instantiate(cls: type[Pass], text: str) -> Pass:
    fields, hints = catalog.options(cls), typing.get_type_hints(cls)
    arguments = {}
    for option in _split(text, " \t\n"):
        key, _, value = option.partition("=")
        if key not in fields:
            known = f"its options are {', '.join(fields)}" if fields else "it takes none"
            raise OptionError(f"'{cls.name}' has no option '{key}': {known}")
        try:
            arguments[fields[key].name] = _parse_value(value, hints[fields[key].name])
        except ValueError as error:
            raise OptionError(f"bad value '{value}' for '{key}' of '{cls.name}': {error}") from None
    try:
        return cls(**arguments)
    except (TypeError, ValueError) as error:
        raise OptionError(f"cannot make the pass '{cls.name}': {error}") from None


def _parse_value(text: str, hint: Any) -> object:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1]
    if origin in (types.UnionType, typing.Union):
        return _parse_value(text, next(item for item in arguments if item is not type(None)))
    if origin in (Mapping, dict):
        return dict(_parse_entry(entry, *arguments) for entry in _split(text, ","))
    if origin in (Sequence, tuple):
        return tuple(_parse_value(item, arguments[0]) for item in _split(text, ","))
    if _TOKEN.fullmatch(text) and text[0] in "\"'":
        text = json.loads(text) if text[0] == '"' else text[1:-1]
    if origin is typing.Literal or hint is bool:
        choices = _BOOLEANS if hint is bool else {str(item): item for item in arguments}
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(filter(None, choices))}")
        return choices[text]
    return hint(text)


def _parse_entry(text: str, key_hint: Any, value_hint: Any) -> tuple[object, object]:
    parts = _split(text, "=")
    if len(parts) != 2:
        raise ValueError("expected NAME=VALUE,NAME=VALUE")
    return _parse_value(parts[0], key_hint), _parse_value(parts[1], value_hint)


def _element_text(step: Pass) -> str:
    if isinstance(step, Upstream):
        return label(step)
    if isinstance(step, InNestedModules):
        return f"{step.name}({_element_text(step.inner)})"
    if isinstance(step, Interleaved):
        return ",".join(map(_element_text, step.steps))
    values = {key: getattr(step, field.name) for key, field in catalog.options(type(step)).items()}
    options = [f"{key}={value_text(value)}" for key, value in values.items() if value is not None]
    return label(step) + (f"{{{' '.join(options)}}}" if options else "")


def _split(text: str, separators: str) -> list[str]:
    """The non-empty parts of `text`, cut at those separators outside all brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "{")) - (token in (")", "}"))
        if depth < 0:
            break
        if depth == 0 and token in separators:
            parts.append("")
        else:
            parts[-1] += token
    if depth != 0:
        raise OptionError(f"unbalanced brackets in the pipeline '{text}'")
    return [part.strip() for part in parts if part.strip()]
