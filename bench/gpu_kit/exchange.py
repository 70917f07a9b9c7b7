"""DLPack to and from PyTorch, on a side stream that is kept busy so that a missing wait shows.

Each way is tried several times with new values, since CUDA waits for everything when it first
loads a kernel or asks for memory, and that would hide a race.
"""

import formats
import numpy as np
import on_numpy
import timing
import torch
from cases import CASES

ROUNDS = 4
BUSY_CYCLES = 200_000_000  # about a tenth of a second


def written_late(run, values):
    """PyTorch has only queued the write of the input."""
    source = timing.to_device(values)
    x = torch.zeros_like(source)
    torch.cuda._sleep(BUSY_CYCLES)
    x.copy_(source)
    return run(x).numpy()


def read_at_once(run, values):
    return timing.to_host(torch.from_dlpack(run(timing.to_device(values))))


def dropped_early(run, values):
    """PyTorch has only queued its read of a result, when that is freed and others are made."""
    result = torch.from_dlpack(run(values))
    copy = torch.zeros_like(result)
    torch.cuda._sleep(BUSY_CYCLES)
    copy.copy_(result)
    del result
    others = [run(-values) for _ in range(4)]
    seen = timing.to_host(copy)
    del others
    return seen


def check(kit, name, way):
    """`name` is a softmax in float32."""
    case, model = CASES[name], kit.load(kit.program(name))
    (spec,), generator, errors = model.inputs, np.random.default_rng(0), []
    timing.configure(kit, case.precision)

    def run(x):
        (result,) = model.run_on_device({spec.name: x}).values()
        return result

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(ROUNDS):
            values = generator.standard_normal(spec.shape, np.float32)
            result = WAYS[way](run, values)
            errors.append(formats.relative_error(result, on_numpy.softmax(values)))
    return formats.judged(float(np.max(errors)), case.tolerance)


WAYS = {way.__name__: way for way in (written_late, read_at_once, dropped_early)}
