"""What free dimensions cost, on MiniLM: in steady state, at new sizes, and on a mixed stream."""

import functools
import statistics
import sys

import engines
import numpy as np
import suite

import rabbet
from rabbet._driver.model import general_program
from rabbet_runtime.sizing import Stages

FIXED = {"batch_size": 1, "sequence_length": 128}
SENTENCES = 200


def sentence(generator, length):
    ids = generator.integers(1000, 30000, (1, length))
    mask, types = np.ones_like(ids), np.zeros_like(ids)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def free_against_fixed(free, fixed, generator, rounds):
    inputs = sentence(generator, FIXED["sequence_length"])
    calls = {"free": functools.partial(free, inputs), "fixed": functools.partial(fixed, inputs)}
    times = engines.interleave(calls, rounds)
    report("1x128: free, fixed", times["free"], times["fixed"])


def first_against_repeat(fresh, generator):
    """`fresh` is a model that has seen no length yet. The median and the worst of 40 new ones."""
    fresh(sentence(generator, 4))
    pairs = []
    for length in generator.permutation(np.arange(5, 257))[:40]:
        inputs = sentence(generator, length)
        first = engines.seconds(fresh, inputs)
        pairs.append((first, statistics.median(engines.seconds(fresh, inputs) for _ in range(5))))
    pairs.sort(key=lambda pair: pair[0] / pair[1])
    report("first, repeat (median)", *pairs[len(pairs) // 2])
    report("first, repeat (worst)", *pairs[-1])


def ten_times_the_batch(path, threads, generator, rounds):
    """Time, and the bytes of intermediate tensors. Nothing else in a program grows with a batch."""
    model = rabbet.compile(path, target="cpu", threads=threads)
    one = sentence(generator, FIXED["sequence_length"])
    ten = {name: np.repeat(array, 10, axis=0) for name, array in one.items()}
    calls = {"ten": functools.partial(model.run, ten), "one": functools.partial(model.run, one)}
    report("10x128, 1x128", *engines.interleave(calls, rounds).values())
    stage = Stages(general_program(model)).first
    ten, one = (sum(stage.size({**FIXED, "batch_size": n}).slots) for n in (10, 1))
    suite.print_row(
        "their arenas, in MB", f"{ten / 1e6:.2f}", f"{one / 1e6:.2f}", f"{ten / one:.2f}"
    )


def stream(free, peer, generator, rounds):
    """Returns the error on the stream's worst sentence."""
    # As in real text, most sentences are short and a few are long.
    lengths = np.clip(generator.lognormal(3.2, 0.7, SENTENCES), 3, 256).astype(int)
    sentences = [sentence(generator, length) for length in lengths]
    calls = {
        "rabbet": lambda: [free(inputs) for inputs in sentences],
        "peer": lambda: [peer(inputs) for inputs in sentences],
    }
    times = engines.interleave(calls, max(rounds // 2, 1))
    report("stream: rabbet, ORT", times["rabbet"], times["peer"])
    return np.max([engines.relative_error(free(inputs), peer(inputs)) for inputs in sentences])


def report(label, first, second):
    suite.print_row(label, f"{first * 1e3:.2f}", f"{second * 1e3:.2f}", f"{first / second:.2f}")


def main():
    parser = suite.argument_parser(__doc__, names=())
    parser.add_argument("--rounds", type=int, default=6, help="default: %(default)s")
    arguments = parser.parse_args()
    path, threads = suite.model_path(arguments.models, "minilm"), arguments.threads
    generator = np.random.default_rng(0)

    print(f"{suite.describe_machine(threads)}; {engines.versions('onnxruntime')}")
    suite.print_heading("MiniLM", "ms", "against ms", "time ratio")
    free, fixed = engines.rabbet(path, threads), engines.rabbet(path, threads, shapes=FIXED)
    free_against_fixed(free, fixed, generator, arguments.rounds)
    first_against_repeat(engines.rabbet(path, threads), generator)
    ten_times_the_batch(path, threads, generator, arguments.rounds)
    error = stream(free, engines.onnxruntime(path, threads), generator, arguments.rounds)
    print(f"\nThe stream has {SENTENCES} sentences. Largest error in it: {error:.1e}")
    return int(not error <= engines.TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
