"""Rewrite the reference at the end of passes.md from the passes' own dataclasses."""

import dataclasses
import inspect
from pathlib import Path

from rabbet_lowering import catalog
from rabbet_lowering.pipeline_syntax import value_text

PAGE = Path(__file__).with_name("passes.md")
MARKER = "<!-- Generated from the passes by docs/generate_passes.py. -->\n"


def option(name, field):
    if field.default is not dataclasses.MISSING and field.default is not None:
        return f"`{name}` (default `{value_text(field.default)}`)"
    is_required = field.default is field.default_factory is dataclasses.MISSING
    return f"`{name}` (required)" if is_required else f"`{name}`"


def entry(cls):
    paragraphs = [f"### `{cls.name}`", inspect.getdoc(cls)]
    if options := [option(*item) for item in catalog.options(cls).items()]:
        paragraphs.append(f"Options: {', '.join(options)}.")
    if cls.is_function_pass:
        paragraphs.append("It may be nested in `func.func(...)`.")
    return "".join(f"\n{paragraph}\n" for paragraph in paragraphs)


def page():
    ours = [cls for cls in catalog.all_passes() if cls.__module__.startswith("rabbet_lowering")]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(map(entry, ours))


if __name__ == "__main__":
    PAGE.write_text(page())
