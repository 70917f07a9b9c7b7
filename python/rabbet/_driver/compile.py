"""`compile`, `lower` and `load`: the ways from a source or a saved file to something that runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from rabbet._driver.cache import Cache
from rabbet._driver.model import Model
from rabbet._driver.options import (
    Device,
    Options,
    Others,
    Placement,
    resolve,
    resolve_tuning,
    tune_inputs,
)
from rabbet._driver.programs import Builder, collecting_seldom
from rabbet._driver.sources import OnnxSource, SourceLike, identify
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet_lowering import phases
from rabbet_lowering.errors import check_choice
from rabbet_runtime import artifact
from rabbet_runtime.program import Program
from rabbet_runtime.seeds import Seeds


@collecting_seldom()
def compile(source: SourceLike, **options: Unpack[Options]) -> Model:
    """Compile a model.

    Args:
        source: a path (`.onnx`, `.onnxtxt`, `.mlir`, `.pt2`), the bytes of an ONNX, MLIR or `.pt2`
            file, an `onnx.ModelProto`, a `torch.export.ExportedProgram`, a `Graph`, or the module
            that `passes.run` returned.
        target: "cpu", "cuda", or the default "auto": what `arch` or `device` implies, else CUDA
            where there is a GPU, else the CPU.
        arch: "sm_75" or later, or LLVM's name of a CPU. The default is this machine's. A model for
            another machine can be saved, though not run. With several, such as "nehalem,znver5",
            the model has code for each, and runs the best that it can.
        device: the index of a GPU, or "sim" for the simulator.
        shapes: sizes for named dimensions, such as `{"batch_size": 1}`. The others stay free.
        threads: CPU threads. The default is as many as the process may use.
        precision: "float32" (the default: the model's own types), "tf32", "float16" or "bfloat16".
        weights: "int8" or "int4", to quantise the large constants of contractions and lookups.
        state: the inputs that `Model.session` feeds from outputs, as `{"past.0": "present.0"}`.
            "auto" pairs each `past…` with its `present…`.
        cache: whether to keep the program on disk, under `RABBET_CACHE_DIR` or the user's cache
            folder. The default is True.
        seed: makes the model's random numbers repeatable. By default they differ in every run.
        tune: seconds to spend measuring schedules on this machine. The default is none.
        tuning: a JSON file that keeps what `tune` chose. Without `tune`, it is followed.
        tune_inputs: what `tune` measures with: a dict of inputs, or a list of them. The default
            is random inputs, of usual sizes.
    """
    settings, placement = resolve(options)
    seeds = Seeds(options.get("seed"))
    cache = Cache.from_environment() if options.get("cache", True) else None
    tuning, calls = resolve_tuning(options, settings, placement, source), tune_inputs(options)
    builder = Builder(identify(source), settings, cache, tuning)
    general = builder.program(Variant(), calls)
    if isinstance(builder.source, OnnxSource):
        if isinstance(general, Program):
            builder.source.close()
        model = Model(general, placement, builder, seeds)
    else:
        # A module that is scheduled already names its machine, as `arch` does.
        is_foreign = isinstance(general, Program) and general.target != settings.target
        placement = replace(placement, may_be_foreign=True) if is_foreign else placement
        model = Model(general, placement, seeds=seeds)
    if calls and options.get("tune"):
        for call in calls:  # One that `general` refused now tunes its variant, or raises.
            model.run(call)
        model.reseed(options.get("seed"))
    return model


def lower(
    source: SourceLike, to: str, *, weights: bool | str | None = None, **options: Unpack[Others]
) -> str:
    """The text of a model in the phase `to`. Takes the options of `compile`, and needs no GPU.

    The phases are "rabbet", "linalg", "kernels" and "scheduled"; then "vector" and "llvm" for the
    CPU, or "gpu" and "nvvm" for CUDA; then "plan"; and last "asm" or "ptx". `compile` accepts the
    text of all but the last, if it has the weights. `weights` is True or False for that, and by
    default it has them up to 4 MB. It may also be "int8" or "int4", as for `compile`.
    """
    if isinstance(weights, str):
        text = phase_text(source, to, None, Options(**options, weights=weights))
    else:
        text = phase_text(source, to, weights, Options(**options, weights=None))
    if isinstance(text, Obstacle):
        raise text.error("to print")
    return text


def phase_text(
    source: SourceLike, to: str, weights: bool | None, options: Options
) -> str | Obstacle:
    """What `lower` returns, or why the model has no single program."""
    check_choice("phase", to, phases.ALL_PHASES)
    implied = phases.target_through(to)
    if implied and options.get("target", "auto") == "auto":
        options = options | {"target": implied}
    settings, placement = resolve(options, will_run=False)
    tuning = resolve_tuning(options, settings, placement, source)
    return Builder(identify(source), settings, None, tuning).text(to, weights, tune_inputs(options))


def load(
    path: artifact.Path,
    *,
    device: Device = None,
    threads: int | None = None,
    seed: int | None = None,
) -> Model:
    """Open a file that `Model.save` wrote. It holds native code, so trust it like a library."""
    placement = Placement(device, threads)
    program = artifact.read(path)
    with artifact.naming_errors(path, "load"):
        return Model(program, placement, seeds=Seeds(seed))
