"""Race Rabbet's sessions against llama.cpp and ONNX Runtime at generating with SmolLM2-135M.

    python bench/export_smollm2.py build/models
    python bench/llama_cpp.py build/models
    python bench/tokens.py --models build/models

Every engine is timed as llama-bench times itself: on random tokens, with the logits of the last
position alone, and without sampling. A figure is the median of all rounds, and llama.cpp's is the
better of flash attention on and off.

The share of bandwidth is what a decoding step must read, the weights and the cache, over what the
same threads read in that time, at their best in a round. Fails if a speed is under its bound, or if
a float32 session does not give PyTorch's greedy tokens.
"""

import json
import statistics
import sys
import time
from functools import partial
from typing import NamedTuple

import engines
import llama_cpp
import numpy as np
import suite

import rabbet
from rabbet._cli import peak
from rabbet._driver.model import general_program
from rabbet_runtime.program import ITEM_SIZES


class Case(NamedTuple):
    """After `depth` tokens, one call with `prompt` tokens or `steps` calls with one each."""

    label: str
    bound: float
    depth: int = 0
    prompt: int = 0
    steps: int = 0


CASES = (
    Case("decode after 8", 1.2, depth=8, steps=64),
    Case("decode after 512", 1.2, depth=512, steps=64),
    Case("prefill of 512", 1.3, prompt=512),
)
PEERS = {"int4": "Q4_0", "int8": "Q8_0", "float32": "onnxruntime"}
REPEATS = 4  # In each round. The first only warms up.
VOCABULARY = 49152


class PassedCache:
    """A session, for an engine that takes and returns its cache."""

    def __init__(self, run, empty):
        self._run, self._cache = run, empty

    def run(self, inputs):
        _, *present = self._run({**inputs, **self._cache})
        self._cache = dict(zip(self._cache, present, strict=True))

    def truncate(self, length):
        self._cache = {name: x[:, :, :length].copy() for name, x in self._cache.items()}


def greedy(session, ids, count):
    tokens = []
    for _ in range(count):
        ids = [int(session.run({"input_ids": np.array([ids])})["logits"].argmax())]
        tokens += ids
    return tokens


def session_seconds(new_session, *, depth, prompt, steps, repeats):
    """As `llama_cpp.seconds`."""
    draw, session, times = np.random.default_rng(0).integers, new_session(), []
    if depth:
        session.run({"input_ids": draw(VOCABULARY, size=(1, depth))})
    for _ in range(repeats):
        calls = draw(VOCABULARY, size=(1, 1, prompt) if prompt else (steps, 1, 1))
        start = time.perf_counter()
        for ids in calls:
            session.run({"input_ids": ids})
        times.append(time.perf_counter() - start)
        session.truncate(depth)
    return times


def peer_timers(name, model, path, arguments):
    if name in llama_cpp.FORMATS:
        timer = partial(llama_cpp.seconds, arguments.models, name, arguments.threads)
        return [partial(timer, flash_attention) for flash_attention in (False, True)]
    run = engines.onnxruntime(path, arguments.threads)
    return [partial(session_seconds, partial(PassedCache, run, model.session().state()))]


def race(timers, case, arguments):
    """The tokens a second of each of `timers`, which take turns, and the bandwidth between."""
    sizes = {"depth": case.depth, "prompt": case.prompt, "steps": case.steps}
    samples, bandwidths = [[] for _ in timers], []
    for turn in range(arguments.rounds):
        for index in np.roll(range(len(timers)), turn):
            time.sleep(engines.PAUSE_SECONDS)
            samples[index] += timers[index](**sizes, repeats=REPEATS)[1:]
        time.sleep(engines.PAUSE_SECONDS)
        bandwidths.append(peak.measure(arguments.threads).bytes)
    rates = [(case.prompt + case.steps) / statistics.median(times) for times in samples]
    return rates, statistics.median(bandwidths)


def bytes_per_step(model, case):
    """The embedding is also the last product's matrix, so a step reads every weight."""
    program, session = general_program(model), model.session()
    session.run({"input_ids": np.zeros((1, 1), np.int64)})
    sizes = (ITEM_SIZES[program.inputs[state.buffer].dtype] for state in program.state)
    position = sum(x.size * size for x, size in zip(session.state().values(), sizes, strict=True))
    weights = sum(x.nbytes for x in program.weights)
    return weights + position * (case.depth + (case.steps + 1) / 2)


def report(weights, model, path, arguments):
    """Prints one table, and returns the bounds that are missed."""
    peer, missed = PEERS[weights], []
    timers = [partial(session_seconds, model.session), *peer_timers(peer, model, path, arguments)]
    memory = ("MB a step", "GB/s", "share")
    suite.print_heading(f"{weights}, tokens/s", "rabbet", peer, "speed", *memory)
    for case in CASES:
        (ours, *theirs), bandwidth = race(timers, case, arguments)
        speed, cells = ours / max(theirs), ["", "", ""]
        if case.steps:
            read = bytes_per_step(model, case)
            cells = f"{read / 1e6:.0f}", f"{bandwidth / 1e9:.1f}", f"{read * ours / bandwidth:.0%}"
        suite.print_row(case.label, f"{ours:.1f}", f"{max(theirs):.1f}", f"{speed:.2f}", *cells)
        if peer in llama_cpp.FORMATS and speed < case.bound:
            missed.append(f"{weights}, {case.label}: {speed:.2f} of {peer}, under {case.bound}")
    return missed


def main():
    parser = suite.argument_parser(__doc__, names=())
    parser.add_argument("--rounds", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--weights", nargs="+", choices=PEERS, default=PEERS, help="default: all")
    arguments = parser.parse_args()
    models, threads = arguments.models, arguments.threads
    path = suite.model_path(models, "smollm2_cached", "export_smollm2.py")
    for kind in {PEERS[weights] for weights in arguments.weights} & set(llama_cpp.FORMATS):
        if not (file := llama_cpp.model_path(models, kind)).exists():
            raise SystemExit(f"{file} does not exist: run `python bench/llama_cpp.py {models}`")

    build = partial(rabbet.compile, path, target="cpu", state="auto", threads=threads)
    exact, expected = build(), json.loads(path.with_suffix(".json").read_text())
    if greedy(exact.session(), expected["prompt_ids"], len(expected["ids"])) != expected["ids"]:
        raise SystemExit("a float32 session does not give PyTorch's greedy tokens")

    peers = f"llama.cpp of llama-cpp-python {llama_cpp.VERSION}, {engines.versions('onnxruntime')}"
    print(f"{suite.describe_machine(threads)}; {peers}")
    missed = []
    for weights in arguments.weights:
        model = exact if weights == "float32" else build(weights=weights)
        missed += report(weights, model, path, arguments)
    for line in missed:
        print(line, file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
