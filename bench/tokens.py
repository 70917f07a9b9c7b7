"""Race Rabbet against ONNX Runtime at greedy generation with SmolLM2-135M and a key-value cache.

    python examples/export_smollm2.py build/models/smollm2_cached.onnx
    python bench/tokens.py --models build/models

Both engines take and return the cache as NumPy arrays. Both must give PyTorch's tokens.
"""

import functools
import json
import sys

import engines
import numpy as np
import onnx
import suite

LONG_PROMPT = 512


def empty_cache(path):
    graph = onnx.load(path, load_external_data=False).graph
    cache = {}
    for value in graph.input[1:]:
        _, heads, _, size = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
        cache[value.name] = np.zeros((1, heads, 0, size), np.float32)
    return cache


def generate(run, cache, ids, count):
    """The next `count` tokens, and the cache that holds all before the last."""
    tokens = []
    for _ in range(count):
        logits, *present = run({"input_ids": np.array([ids]), **cache})
        cache = dict(zip(cache, present, strict=True))
        ids = [int(logits[0].argmax())]
        tokens += ids
    return tokens, cache


def race(label, runners, arguments, tokens, rounds):
    calls = {name: functools.partial(generate, run, *arguments) for name, run in runners.items()}
    ours, peer = engines.interleave(calls, rounds).values()
    suite.print_row(label, f"{tokens / ours:.1f}", f"{tokens / peer:.1f}", f"{peer / ours:.2f}")


def main():
    parser = suite.argument_parser(__doc__, names=())
    parser.add_argument("--rounds", type=int, default=4, help="default: %(default)s")
    arguments = parser.parse_args()
    path = arguments.models / "smollm2_cached.onnx"
    if not path.exists():
        raise SystemExit(f"{path} does not exist: run `python examples/export_smollm2.py {path}`")
    expected = json.loads(path.with_suffix(".json").read_text())
    prompt, count, empty = expected["prompt_ids"], len(expected["ids"]), empty_cache(path)
    runners = {
        "rabbet": engines.rabbet(path, arguments.threads),
        "onnxruntime": engines.onnxruntime(path, arguments.threads),
    }
    for name, run in runners.items():
        if generate(run, empty, prompt, count)[0] != expected["ids"]:
            print(f"{name} does not give PyTorch's {count} tokens", file=sys.stderr)
            return 1

    print(f"{suite.describe_machine(arguments.threads)}; {engines.versions('onnxruntime')}")
    suite.print_heading("tokens per second", *runners, "speed")
    for ids in (prompt, np.resize(prompt + expected["ids"], LONG_PROMPT).tolist()):
        race(f"prefill of {len(ids)}", runners, (empty, ids, 1), len(ids), arguments.rounds)
        first, cache = generate(runners["rabbet"], empty, ids, 1)
        label = f"decode of {count} after {len(ids)}"
        race(label, runners, (cache, first, count), count, arguments.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
