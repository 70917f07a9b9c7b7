"""Quantised models against ONNX Runtime and OpenVINO: speed, memory, and what `weights` costs.

    python bench/quantized.py --models build/models             what quantize_models.py writes
    python bench/quantized.py --models build/models MODEL ...   the race alone, of any models

In a quantised model a last digit's difference moves a value by a whole step, so results are
compared by their cosine, with ONNX Runtime's when its optimisations are off. The last column is
the same for ONNX Runtime with them on: it shows how much a model makes of such digits.
"""

import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import engines
import numpy as np
import race
import suite

EIGHT_BITS = (
    "minilm_quantized",
    "distilbert_quantized",
    "resnet50_quantized_qdq",
    "resnet18_quantized_qoperator",
)
FOUR_BITS = ("smollm2_quantized_qdq", "smollm2_quantized_nbits")
LEAST_COSINE = 0.99
# The ordinary text: the starts of some of Python's help pages.
TOPICS = ("objects", "execmodel", "exceptions", "debugger", "import", "typesmapping", "naming")
TOKENS = 256
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cosine(outputs, expected):
    """That of the worst output."""
    pairs = zip(outputs, expected, strict=True)
    vectors = [(a.astype(float).ravel(), b.astype(float).ravel()) for a, b in pairs]
    return np.min([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in vectors])


def report_speed(names, arguments):
    """The models whose cosine is too low."""
    suite.print_heading("median ms", "rabbet", *race.PEERS, "speed", "cosine", "the peer's")
    results = []
    for name in names:
        results.append(result := race.race(name, arguments, cosine))
        times = [f"{result['seconds'].get(e, np.nan) * 1e3:.2f}" for e in ("rabbet", *race.PEERS)]
        cosines = [f"{result['errors'][engine]:.4f}" for engine in ("rabbet", "onnxruntime")]
        suite.print_row(name, *times, f"{result['speed']:.2f}", *cosines)
    print(f"\nGeometric mean: {statistics.geometric_mean(r['speed'] for r in results):.2f}")
    pairs = zip(names, results, strict=True)
    return [name for name, result in pairs if not result["errors"]["rabbet"] >= LEAST_COSINE]


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes(saved, inputs, threads):
    """The most that a process holds, once it has loaded a model and run it."""
    import rabbet_runtime

    rabbet_runtime.load(saved, threads=threads).run(inputs)
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def report_memory(arguments):
    import rabbet

    suite.print_heading("MB", "ONNX file", "loaded", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        saved, empty = Path(folder, "model.rabbet"), rabbet.Graph()
        empty.output("y", -empty.input("x", (1,), "float32"))
        rabbet.compile(empty, target="cpu").save(saved)
        own = in_a_new_process(resident_bytes, saved, {"x": np.ones(1, "f")}, arguments.threads)
        for name in FOUR_BITS:
            path, inputs, _ = race.load_case(arguments.models, name, arguments.threads)
            rabbet.compile(path, target="cpu").save(saved)
            held = in_a_new_process(resident_bytes, saved, inputs, arguments.threads) - own
            size = path.stat().st_size
            suite.print_row(name, f"{size / 1e6:.0f}", f"{held / 1e6:.0f}", f"{held / size:.2f}")


def log_probabilities(run, step, texts):
    """Of the token after each one of `texts`. `step` has the inputs of any decoding step."""
    first, *caches = step
    empty, rows = {name: step[name][:, :, :0] for name in caches}, []
    for ids in texts:
        cache = empty
        for token in ids:  # The model gives the logits of the last position alone.
            logits, *presents = run({first: np.array([[token]]), **cache})
            cache = {name: np.array(x) for name, x in zip(caches, presents, strict=True)}
            rows.append(logits.ravel() - logits.max())
    rows = np.stack(rows)
    return rows - np.log(np.exp(rows).sum(1, keepdims=True))


def report_divergence(arguments):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    texts = [tokenizer(" ".join(topics[t].split()[2:]))["input_ids"][:TOKENS] for t in TOPICS]
    threads, path = arguments.threads, suite.model_path(arguments.models, "smollm2_cached")
    peer_path, step, _ = race.load_case(arguments.models, FOUR_BITS[1], threads)
    exact = log_probabilities(engines.onnxruntime(path, threads), step, texts)
    runners = {
        "onnxruntime, 4-bit file": engines.onnxruntime(peer_path, threads),
        'weights="int4"': engines.rabbet(path, threads, weights="int4"),
        'weights="int8"': engines.rabbet(path, threads, weights="int8"),
    }
    times = engines.interleave({k: lambda run=run: run(step) for k, run in runners.items()}, 3)
    suite.print_heading("SmolLM2", "mean KL", "over the peer's", "ms a step")
    peers = None
    for name, run in runners.items():
        loss = (np.exp(exact) * (exact - log_probabilities(run, step, texts))).sum(1).mean()
        peers = peers or loss
        suite.print_row(name, f"{loss:.4f}", f"{loss / peers:.3f}", f"{times[name] * 1e3:.2f}")


def main():
    parser = suite.argument_parser(__doc__, EIGHT_BITS + FOUR_BITS)
    parser.add_argument("--rounds", type=int, default=6, help="default: %(default)s")
    parser.set_defaults(peers=race.PEERS)
    arguments = parser.parse_args()
    print(f"{suite.describe_machine(arguments.threads)}; {engines.versions(*race.PEERS)}")
    if tuple(arguments.names) != EIGHT_BITS + FOUR_BITS:
        missed = report_speed(arguments.names, arguments)
    else:
        missed = report_speed(EIGHT_BITS, arguments) + report_speed(FOUR_BITS, arguments)
        report_memory(arguments)
        report_divergence(arguments)
    for name in missed:
        print(f"rabbet's cosine is under {LEAST_COSINE} on {name}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
