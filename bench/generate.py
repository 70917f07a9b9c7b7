"""Race Transformers' `generate()` under `torch.compile`: Rabbet, Inductor and eager PyTorch.

    python bench/generate.py                                   everything, which takes a while
    python bench/generate.py --models whisper --caches static  one case
    python bench/generate.py --engines rabbet eager --cold     with an empty cache of programs

Each engine has a process of its own, for its peak memory. It first generates from prompts of
several lengths, which compiles. Then the processes take turns at one more prompt, and are timed.
The exit status is 1 unless Rabbet gives eager's tokens, from a few programs, in no more than
eager's memory and 1.5 times the weights, and is the fastest.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import engines
import suite

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Inductor's own choice is under /tmp.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(Path.home() / ".cache" / "torchinductor"))

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "whisper": "openai/whisper-tiny"}
CACHES = ("dynamic", "static")
ENGINES = ("rabbet", "inductor", "eager")
#: The length of each prompt, and how many tokens follow it. The last is the one that is timed.
CALLS = ((7, 6), (12, 9), (21, 5), (16, 32))
MOST_PROGRAMS = 8
TEXT = (
    "A rabbet is a step cut along the edge of a board, so that another board fits into it. "
    "Joiners use it for the backs of cabinets, and to hold the glass in a window. To cut one, first"
)


def smollm2(dtype):
    """The model, its modules that `generate` calls, and its inputs for a prompt of any length."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS["smollm2"], dtype=dtype)
    text = transformers.AutoTokenizer.from_pretrained(MODELS["smollm2"])(TEXT, return_tensors="pt")
    return model, [model], lambda length: {name: x[:, :length] for name, x in text.items()}


def whisper(dtype):
    """The sound is a rising tone, of a length that goes with the prompt's."""
    import torch
    import transformers

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODELS["whisper"], dtype=dtype)
    extract = transformers.AutoFeatureExtractor.from_pretrained(MODELS["whisper"])

    def inputs(length):
        sound = torch.sin((torch.arange(length * 8000) / 400) ** 2).numpy()
        features = extract(sound, sampling_rate=16000, return_tensors="pt").input_features
        return {"input_features": features.to(model.dtype), "language": "en"}

    return model, [model, model.get_encoder()], inputs


def serve(pipe, name, cache, engine, arguments):
    """Send what the first calls gave and cost. Then time the last again, at each request."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    model, modules, inputs = {"smollm2": smollm2, "whisper": whisper}[name](arguments.dtype)
    programs = count_programs() if engine == "rabbet" else None
    options = {"threads": arguments.threads, "fallback": False} if engine == "rabbet" else None
    for module in modules if engine != "eager" else ():
        module.forward = torch.compile(module.forward, backend=engine, options=options)

    def generate(prompt, count):
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        kind = {"cache_implementation": cache} if cache == "static" else {}
        return model.generate(**prompt, **lengths, **kind, do_sample=False).tolist()

    start = time.perf_counter()
    tokens = [generate(inputs(length), count) for length, count in CALLS]
    pipe.send(
        {
            "tokens": tokens,
            "first": time.perf_counter() - start,
            "programs": programs and len(programs),
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "weights": sum(weight.nbytes for weight in model.parameters()),
        }
    )
    prompt, count = inputs(CALLS[-1][0]), CALLS[-1][1]
    with contextlib.suppress(EOFError):
        while pipe.recv():
            pipe.send(engines.seconds(generate, prompt, count))


def count_programs():
    """A list that grows with each program that Rabbet compiles, or finds in its cache."""
    from rabbet._torch import function

    programs, compile_graph = [], function.compile
    function.compile = lambda *a, **options: programs.append(1) or compile_graph(*a, **options)
    return programs


def race(name, cache, arguments):
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as stack:
        for engine in arguments.engines:
            pipes[engine], theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, name, cache, engine, arguments))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(pipes[engine].close)
            results[engine] = pipes[engine].recv() | {"times": []}
        for _ in range(arguments.rounds):
            for engine, pipe in pipes.items():
                time.sleep(engines.PAUSE_SECONDS)
                pipe.send(True)
                results[engine]["times"].append(pipe.recv())
    return results


def report(case, results):
    """Print a row for each engine. Returns what Rabbet falls short in."""
    eager, ours, faults = results.get("eager"), results.get("rabbet"), []
    for engine, result in results.items():
        result["time"] = statistics.median(result["times"])
        result["agrees"] = not eager or result["tokens"] == eager["tokens"]
        result["excess"] = (result["peak"] - eager["peak"]) / eager["weights"] if eager else 0
        suite.print_row(
            f"{case} {engine}",
            f"{result['time'] * 1e3:.0f}",
            f"{result['first']:.1f}",
            result["programs"] or "",
            f"{result['peak'] / 1e6:.0f}",
            f"{result['excess']:.2f}" if eager else "",
            ("same" if result["agrees"] else "differ") if eager else "",
        )
    if ours:
        faults += ["tokens"] * (not ours["agrees"]) + ["memory"] * (ours["excess"] > 1.5)
        faults += ["programs"] * (ours["programs"] > MOST_PROGRAMS)
        faults += [f"speed, to {name}" for name, x in results.items() if x["time"] < ours["time"]]
    return [f"{case}: {fault}" for fault in faults]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, choices in (("--models", MODELS), ("--caches", CACHES), ("--engines", ENGINES)):
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--dtype", default="float32", help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--cold", action="store_true", help="give Rabbet an empty cache")
    arguments = parser.parse_args()

    versions = engines.versions("torch", "transformers")
    print(f"{suite.describe_machine(arguments.threads)}; {versions}; {arguments.dtype}")
    print(f"Median ms for {CALLS[-1][1]} tokens. Excess is memory over eager's, in weights.")
    suite.print_heading("", "ms", "first calls, s", "programs", "peak MB", "excess", "tokens")
    faults = []
    for name in arguments.models:
        for cache in arguments.caches:
            with tempfile.TemporaryDirectory() as folder:
                if arguments.cold:
                    os.environ["RABBET_CACHE_DIR"] = folder
                faults += report(f"{name} {cache}", race(name, cache, arguments))
    for fault in faults:
        print(f"Rabbet falls short in {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
