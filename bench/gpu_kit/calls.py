"""Races of whole calls from Python, by the host's clock: what a user would feel.

Inputs start as NumPy arrays and the first output ends as one, for both contenders. A key-value
cache stays on the GPU. PyTorch runs eagerly, since a graph of its would serve only one size.
"""

import statistics
import time

import formats
import timing
import torch
from cases import CASES
from torch.nn.attention import SDPBackend, sdpa_kernel

WARM_UP_CALLS, CALLS = 10, 150
# Not cuDNN's attention, which builds a plan for each new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def rabbet_caller(model, case):
    def call(inputs, cache):
        return formats.as_tuple(model(*inputs))[0], ()

    def call_with_cache(inputs, cache):
        named = zip(names, [inputs[0], *(cache or inputs[1:])], strict=True)
        first, *cache = model.run_on_device(dict(named)).values()
        return first.numpy(), cache

    def call_in_session(inputs, cache):
        if not cache:
            session.truncate(0)
        (first,) = session.run({names[0]: inputs[0]}).values()
        return first, session

    names, session = [spec.name for spec in model.inputs], case.state and model.session()
    return call_in_session if session else call_with_cache if case.keeps_cache else call


def torch_caller(forward):
    def call(inputs, cache):
        tensors = map(timing.to_device, inputs[:1] if cache else inputs)
        first, *cache = forward(*tensors, *cache)
        return timing.to_host(first), cache

    return call


def play(call, traffic, pattern):
    """The seconds of each call, and the last result."""
    seconds, cache = [], ()
    for inputs in traffic:
        start = time.perf_counter()
        result, cache = call(inputs, cache if pattern == "decode" else ())
        seconds.append(time.perf_counter() - start)
    return seconds, result


@torch.no_grad()
@sdpa_kernel(ATTENTION)
def time_case(kit, name, pattern):
    case = CASES[name]
    timing.configure(kit, case.precision)
    callers = {
        "rabbet": rabbet_caller(kit.load(kit.program(name)), case),
        "peer": torch_caller(case.on_torch(kit, timing.weight_to_device)),
    }
    # The warm-up draws sizes of its own, so the timed calls pay for whatever a new size costs.
    warm_up = case.traffic(kit, pattern, WARM_UP_CALLS, seed=0)
    traffic = case.traffic(kit, pattern, CALLS, seed=1)
    row, results = {"peer": "eager", "seconds": {}, "mean_seconds": {}, "first_seconds": {}}, {}
    for contender, call in callers.items():
        row["first_seconds"][contender] = play(call, warm_up, pattern)[0][0]
        seconds, results[contender] = play(call, traffic, pattern)
        row["seconds"][contender] = statistics.median(seconds)
        row["mean_seconds"][contender] = statistics.fmean(seconds)
    return row | timing.judge_race(results["rabbet"], results["peer"], case)
