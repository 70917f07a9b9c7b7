"""The page of `rabbet inspect --html`: one file, with no script and nothing to fetch.

It is built as a tree of elements, so a name from the model can only ever be text.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from rabbet._cli import text
from rabbet._cli.lifetimes import Lifetime, arena_lifetimes
from rabbet._cli.work import work_of
from rabbet_runtime.program import Program

_WIDTH, _HEIGHT = 1000, 260
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(
    title: str, program: Program, sizes: Mapping[str, int], code: Mapping[str, Mapping[str, str]]
) -> str:
    """`code` has the text of each kernel, by the kernel's name and then by phase."""
    facts = f"{len(program.kernels)} kernels in {len(program.launches)} launches"
    at = f", at {text.sizes(sizes.items())}" if sizes else ""
    signature = [("input", str(spec)) for spec in program.own_inputs]
    signature += [("output", str(spec)) for spec in program.own_outputs]
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width"),
        _tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        _tag("title", text.printable(title)),
        _tag("style", files(__package__).joinpath("page.css").read_text()),
    )
    body = _tag(
        "body",
        _tag("h1", text.printable(title)),
        _tag("p", f"{facts}, for {program.code.arch}{at}."),
        _table((), [(kind, text.printable(spec)) for kind, spec in signature]),
        _tag("h2", "Memory plan"),
        *_memory_plan(program, sizes),
        _tag("h2", "Launches"),
        _launches(program, sizes),
        _tag("h2", "Kernels"),
        *(_kernel(i, k.name, code.get(k.name, {})) for i, k in enumerate(program.kernels)),
    )
    page = _tag("html", head, body, lang="en")
    return "<!DOCTYPE html>\n" + tostring(page, "unicode", method="html")


def _tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    element = Element(name, {key: str(value) for key, value in attributes.items()})
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend(part for part in content if not isinstance(part, str))
    return element


def _table(heading: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    top = _tag("tr", *(_tag("th", cell) for cell in heading))
    return _tag("table", top, *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))


def _launches(program: Program, sizes: Mapping[str, int]) -> Element:
    rows: list[Sequence[Element | str]] = []
    for number, launch in enumerate(program.launches):
        work = work_of(launch, program, sizes)
        results = [program.buffers[index] for index in launch.results]
        sources = [_tag("div", text.printable(source)) for source in launch.sources]
        summary = _tag("summary", text.printable(text.sources(launch.sources, show_all=False)))
        rows.append(
            (
                str(number),
                _tag("a", program.kernels[launch.kernel].name, href=f"#kernel{launch.kernel}"),
                text.printable(", ".join(f"{b.dtype}{list(b.shape)}" for b in results)),
                text.quantity(work.flops, "FLOP"),
                text.quantity(work.bytes, "B"),
                _tag("details", summary, *sources),
            )
        )
    return _table(("", "kernel", "results", "work", "traffic", "sources"), rows)


def _memory_plan(program: Program, sizes: Mapping[str, int]) -> list[Element]:
    lifetimes = arena_lifetimes(program, sizes)
    total = max((life.offset + life.bytes for life in lifetimes), default=0)
    if total == 0:
        return [_tag("p", "No intermediate tensor of a known size needs memory.")]
    launches = program.launches
    x, y = _WIDTH / max(len(launches), 1), _HEIGHT / total

    def box(life: Lifetime) -> Element:
        kernel = launches[min(life.first, len(launches) - 1)].kernel if launches else 0
        name = program.kernels[kernel].name if launches else "a copy"
        hint = f"{text.quantity(life.bytes, 'B')} from {name}, launches {life.first} to {life.last}"
        rectangle = _tag(
            "rect",
            _tag("title", hint),
            x=f"{life.first * x:.2f}",
            y=f"{_HEIGHT - (life.offset + life.bytes) * y:.2f}",
            width=f"{(life.last - life.first + 1) * x:.2f}",
            height=f"{max(life.bytes * y, 1):.2f}",
            fill=f"hsl({zlib.crc32(name.encode()) % 360} 55% 62%)",
        )
        return _tag("a", rectangle, href=f"#kernel{kernel}")

    caption = (
        f"The arena takes {text.quantity(total, 'B')}. Each box is a tensor, coloured by the "
        "kernel that writes it: launches run from left to right, and addresses from bottom to top."
    )
    picture = _tag("svg", *map(box, lifetimes), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    return [_tag("p", caption), picture]


def _kernel(number: int, name: str, phases: Mapping[str, str]) -> Element:
    shown = [
        _tag("details", _tag("summary", phase), _tag("pre", code)) for phase, code in phases.items()
    ]
    missing = _tag("p", "A saved program holds no IR: inspect its source to see that.")
    return _tag("section", _tag("h3", name), *shown or [missing], id=f"kernel{number}")
