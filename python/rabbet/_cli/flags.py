"""The argument MODEL, and the options of `compile` as flags, which every subcommand takes."""

from __future__ import annotations

import argparse
from pathlib import Path

from rabbet._driver.cache import Cache
from rabbet._driver.compile import compile
from rabbet._driver.formats import is_saved_program
from rabbet._driver.model import Model
from rabbet._driver.options import TARGETS, Device, Options, Placement, resolve, resolve_tuning
from rabbet._driver.programs import Builder
from rabbet._driver.sources import check_dimensions, identify
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet_lowering.errors import OptionError
from rabbet_lowering.settings import PRECISIONS, WEIGHTS, split_archs
from rabbet_runtime import artifact
from rabbet_runtime.program import Program
from rabbet_runtime.seeds import Seeds


class _Listing(argparse.Action):
    """A repeated flag adds to a list with commas."""

    def __call__(
        self, parser: object, namespace: object, value: object, flag: object = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, value if earlier is None else f"{earlier},{value}")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help=".onnx, .onnxtxt, .mlir, .pt2 or .rabbet"
    )
    add = parser.add_argument_group("compilation").add_argument
    add(
        "--target",
        choices=TARGETS,
        default="auto",
        help="default: cuda if there is a GPU, else cpu",
    )
    description = "sm_75 or later, or LLVM's name of a CPU; may be several; default: this machine's"
    add("--arch", action=_Listing, help=description)
    add("--device", type=_device, help="the index of a GPU, or sim for the simulator")
    add("--threads", type=int, metavar="N", help="default: as many as the process may use")
    add("--precision", choices=PRECISIONS, help="default: float32, the model's own types")
    add("--weights", choices=WEIGHTS, help="quantise the large weights; default: as they are")
    description = "auto, or the inputs that a session feeds from outputs"
    add("--state", type=_state, metavar="auto|INPUT=OUTPUT,...", help=description)
    add("--tuning", type=Path, metavar="FILE", help="the schedules that `rabbet tune` measured")
    add("--no-cache", action="store_true", help="neither read nor write the disk cache")
    description = "run a Python file that registers converters; may be repeated"
    add("--plugin", action="append", default=[], metavar="FILE.py", help=description)
    add_sizes(parser, "--shape", "fix a named dimension; may be repeated")


def add_sizes(parser: argparse.ArgumentParser, flag: str, description: str) -> None:
    """Add a flag that collects pairs of a dimension's name and its size."""
    parser.add_argument(
        flag, type=_sizes, action="extend", default=[], metavar="NAME=N", help=description
    )


def as_dict(sizes: list[tuple[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, size in sizes:
        if found.setdefault(name, size) != size:
            raise OptionError(f"{name!r} is given two sizes, {found[name]} and {size}")
    return found


def check_output(output: Path | None, arguments: argparse.Namespace) -> None:
    read = [(arguments.model, "the model itself"), (arguments.tuning, "the tuning file")]
    for path, what in [*read, *((plugin, "a plugin") for plugin in arguments.plugin)]:
        if output and path and output.exists() and Path(path).exists() and output.samefile(path):
            raise OptionError(f"writing {output} would overwrite {what}")


def options(arguments: argparse.Namespace) -> Options:
    return Options(
        target=arguments.target,
        arch=arguments.arch,
        device=arguments.device,
        shapes=as_dict(arguments.shape),
        threads=arguments.threads,
        precision=arguments.precision or "float32",
        weights=arguments.weights,
        state=arguments.state,
        cache=not arguments.no_cache,
        tuning=arguments.tuning,
    )


def open_model(arguments: argparse.Namespace) -> Model:
    """MODEL, ready to run with the random numbers of `--seed`."""
    program = saved_program(arguments)
    if program is None:
        return compile(arguments.model, **options(arguments) | {"seed": arguments.seed})
    with artifact.naming_errors(arguments.model, "load"):
        placement = Placement(arguments.device, arguments.threads)
        return Model(program, placement, seeds=Seeds(arguments.seed))


def builder(arguments: argparse.Namespace, tune: float | None = None) -> Builder:
    """What compiles MODEL, for commands that do not run it and so need no GPU."""
    given = options(arguments) | {"tune": tune}
    settings, placement = resolve(given, will_run=False)
    tuning = resolve_tuning(given, settings, placement, arguments.model)
    cache = None if arguments.no_cache else Cache.from_environment()
    return Builder(identify(arguments.model), settings, cache, tuning)


def single_program(arguments: argparse.Namespace, purpose: str) -> Program:
    """The program that serves every call of MODEL, which a file or a library needs."""
    saved = saved_program(arguments)
    if saved and arguments.shape:
        raise OptionError(f"{arguments.model} is compiled already, and --shape cannot change it")
    program = saved or builder(arguments).program(Variant())
    if isinstance(program, Obstacle):
        raise program.error(purpose, as_flags=True)
    return program


def saved_program(arguments: argparse.Namespace) -> Program | None:
    """MODEL, if it is compiled already. Then `--shape` only sizes random inputs.

    Of a file with several archs, `--arch` picks some.
    """
    if not is_saved_program(arguments.model):
        return None
    program = artifact.read(arguments.model)
    asked = set(split_archs(arguments.arch))
    agreement = {
        "--target": arguments.target in ("auto", program.target),
        "--arch": asked <= set(split_archs(program.archs)),
        "--precision": arguments.precision is None,
        "--weights": arguments.weights is None,
        "--state": arguments.state is None,
        "--tuning": arguments.tuning is None,
    }
    for flag, agrees in agreement.items():
        if not agrees:
            raise OptionError(
                f"{arguments.model} is compiled already, for {program.target} "
                f"({program.archs}), and {flag} cannot change that"
            )
    check_dimensions(as_dict(arguments.shape), program.own_inputs)
    return Program.of_choices(x for x in program.choices if not asked or x.code.arch in asked)


def check_one_arch(archs: str | None, purpose: str) -> None:
    if len(split_archs(archs)) > 1:
        raise OptionError(f"{purpose} is for one arch: pick one of {archs} with --arch")


def _device(text: str) -> Device:
    if text == "sim":
        return "sim"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected the index of a GPU or sim, given {text!r}")
    return int(text)


def _state(text: str) -> dict[str, str] | str:
    pairs = [entry.split("=") for entry in text.split(",")]
    if text != "auto" and any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError(f"expected auto or INPUT=OUTPUT, given {text!r}")
    if len({pair[0] for pair in pairs}) < len(pairs):
        raise argparse.ArgumentTypeError(f"an input is named twice in {text!r}")
    return text if text == "auto" else dict(pairs)


def _sizes(text: str) -> list[tuple[str, int]]:
    pairs = [entry.rpartition("=") for entry in text.split(",")]
    if not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch_size=1, given {text!r}")
    return [(name.strip(), int(size)) for name, _, size in pairs]
