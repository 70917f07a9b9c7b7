"""What a library's users see: its header, the functions declared there, and its CMake package."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rabbet_runtime.cpu import native
from rabbet_runtime.program import Program, Require, TensorSpec
from rabbet_runtime.sizing import Stages
from rabbet_runtime.state_layout import StateSignature

# The result, name, parameters and description of each. `@` stands for the library's name.
_FUNCTIONS = (
    (
        "@_context *",
        "create",
        "int threads",
        "A context serves one thread at a time, and runs on `threads`: with 0, as many as the\n"
        "process may use. Returns NULL on failure, and @_error(NULL) then says why.",
    ),
    (
        "int ",
        "run",
        "@_context *context, const rabbet_tensor *inputs, rabbet_tensor *outputs",
        "Reads @_INPUT_COUNT tensors, and fills in @_OUTPUT_COUNT. Their data is the context's\n"
        "until its next call, which may take them as inputs. Returns 0 on success. A call that\n"
        "fails leaves the context's state as it was.",
    ),
    ("const char *", "error", "const @_context *context", "Why the last call failed."),
    ("void ", "reset", "@_context *context", "Starts its state and its random numbers again."),
    ("void ", "seed", "@_context *context, int64_t seed", "Makes its random numbers repeatable."),
    ("void ", "destroy", "@_context *context", "The library's threads end with its last context."),
)

_PACKAGE = """\
# For find_package(@ CONFIG): link to @::@, or to @::static.
find_package(Threads REQUIRED)
if(NOT TARGET @::@)
  add_library(@::@ SHARED IMPORTED)
  set_target_properties(@::@ PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib@.so"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
  add_library(@::static STATIC IMPORTED)
  set_target_properties(@::static PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/lib@.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    INTERFACE_LINK_LIBRARIES "Threads::Threads;m")
endif()
"""


def exported_names(name: str) -> dict[str, str]:
    """Each function's name in `entry_points`, where no `name` can clash, and in the header."""
    return {f"exported_{function}": f"{name}_{function}" for _, function, _, _ in _FUNCTIONS}


def header(name: str, programs: Sequence[Program]) -> str:
    """The text of NAME.h."""
    signature = StateSignature(programs[0], stages := Stages(programs[0]))
    archs = ", ".join(program.code.arch for program in programs)
    states = [n for group in signature.groups if not group.is_hidden for n in group.names]
    summary = f"The model {name}, compiled by Rabbet for {archs}. Extents of one name must agree."
    if states:
        summary += f"\nA context keeps its state, and starts it from zeros: {', '.join(states)}."
    for check in dict.fromkeys(map(_condition, stages.input_requirements)):
        summary += f"\nEach call checks that {check}."
    parts = [
        f"{_comment(summary)}\n#ifndef RABBET_MODEL_{name}_H\n#define RABBET_MODEL_{name}_H",
        (native.sources() / "tensor.h").read_text(encoding="utf-8").rstrip(),
        _positions(f"{name}_INPUT", signature.given.given),
        _positions(f"{name}_OUTPUT", signature.returned.values()),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        f"typedef struct {name}_context {name}_context;",
        *(f"{_comment(text)}\n{r}@_{f}({p});".replace("@", name) for r, f, p, text in _FUNCTIONS),
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n\n".join(parts)


def entry_points(programs: Sequence[str], weights: str, size: int) -> str:
    """The C file that defines the header's functions, given the library's symbols."""
    lines = ['#include "model.h"', "typedef struct context @_context;"]
    lines += [f"extern const struct program {program};" for program in programs]
    addresses = "".join(f"&{program}, " for program in programs)
    lines += [
        f"extern const char {weights}[];",
        f"static const struct program *const programs[] = {{{addresses}NULL}};",
        f"static const struct library library = {{programs, {weights}, {size}}};",
    ]
    for result, function, parameters, _ in _FUNCTIONS:
        arguments = ["&library"] * (function == "create") + re.findall(r"(\w+)(?:,|$)", parameters)
        call = f"{'return ' * (result != 'void ')}model_{function}({', '.join(arguments)});"
        lines.append('__attribute__((visibility("default")))')
        lines.append(f"{result}exported_{function}({parameters}) {{ {call} }}")
    return "\n".join(lines).replace("@", "rabbet") + "\n"


def cmake_package(name: str) -> str:
    """The text of NAMEConfig.cmake."""
    return _PACKAGE.replace("@", name)


def _condition(step: Require) -> str:
    return f"{step.lhs} {'==' if step.predicate == 'eq' else '<='} {step.rhs}"


def _positions(prefix: str, specs: Iterable[TensorSpec]) -> str:
    """An enumerator for each tensor's position, beside its type."""
    taken, lines = {"COUNT"}, []
    for spec in specs:
        word = re.sub(r"\W+", "_", spec.name, flags=re.ASCII)
        while word in taken:
            word += "_"
        taken.add(word)
        lines.append(f"  {prefix}_{word}, {_comment(str(spec))}")
    return "\n".join(["enum {", *lines, f"  {prefix}_COUNT", "};"])


def _comment(text: str) -> str:
    """Names come from the model, and must not end the comment or the line."""
    safe = re.sub(r"[^\n -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", text)
    return "/* " + safe.replace("\n", "\n   ") + " */"
