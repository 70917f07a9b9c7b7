"""The parts of a run, the most telling first. A new kind of job is an entry here."""

import dataclasses
from collections.abc import Callable

import oracle
from cases import CASES

EXCHANGED = "softmax-8x200-float32"
EXCHANGES = ("written_late", "read_at_once", "dropped_early")
SANITIZED = [("small", tool) for tool in ("memcheck", "racecheck", "synccheck", "initcheck")]
SANITIZED += [("minilm-float16", "memcheck"), ("resnet50-float16", "memcheck")]
WHOLE_CALLS = ("changing", "repeated", "decode", "prefill")


@dataclasses.dataclass(frozen=True)
class Part:
    """`jobs(kit)` lists the arguments, after the kit, that the worker calls `function` with.

    A job that takes more than `seconds` is taken to hang. A quiet part does not print what passes.
    """

    title: str
    function: str
    jobs: Callable
    seconds: float = 120
    needs_torch: bool = False
    needs_gpu: bool = False
    is_quiet: bool = False


def group(*groups):
    return lambda kit: [(name,) for name in dict.fromkeys(n for g in groups for n in kit.names(g))]


def races(*kinds):
    def jobs(kit):
        names = kit.names("networks") + kit.names("operations")
        return [(name, kind) for name in names for kind in CASES[name].races if kind in kinds]

    return jobs


def exchanges(kit):
    return [(EXCHANGED, way) for way in EXCHANGES if EXCHANGED in kit.names("small")]


def sanitized(kit):
    return [job for job in SANITIZED if kit.names(job[0]) or job[0] in kit.names("networks")]


def racing(what, function, jobs, seconds=120):
    title = f"{what}: microseconds for Rabbet and for its peer, and Rabbet's relative speed"
    return Part(title, function, jobs, seconds, needs_torch=True, needs_gpu=True)


PARTS = {
    "oracle": Part(
        "Other compilers' PTX", "oracle.check", lambda kit: [(n,) for n in oracle.names(kit)], 30
    ),
    "networks": Part("Real ONNX files against their references", "checks.check", group("networks")),
    "operations": Part(
        "Operations against NumPy", "checks.check", group("small", "operations"), 60
    ),
    "calls": racing("Whole calls", "calls.time_case", races(*WHOLE_CALLS)),
    "dlpack": Part("DLPack", "exchange.check", exchanges, needs_torch=True, needs_gpu=True),
    "replays": racing("Replayed graphs", "timing.time_case", races("replay")),
    "samples": Part(
        "Small programs against the simulator", "samples.check", group("samples"), 30, is_quiet=True
    ),
    "tiles": racing("The chosen tile and the fastest", "sweep.time_tiles", group("tiles")),
    "sanitizer": Part("compute-sanitizer", "sanitizer.check", sanitized, needs_gpu=True),
    "compiled": racing("torch.compile", "timing.time_case", races("compiled"), 180),
}
