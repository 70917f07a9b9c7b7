"""Greedy text generation with SmolLM2-135M. One compile serves the prompt and every token.

    pip install huggingface_hub tokenizers torch transformers onnxscript
    python examples/generate_text.py "The capital of France is"
    python examples/generate_text.py --chat --tokens 100 "Why is the sky blue?"

On first use the model (270 MB) is downloaded, and export_smollm2.py exports it with PyTorch.
"""

import argparse
import itertools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import rabbet

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_OF_TURN = 2


def empty_cache(model):
    """The inputs after `input_ids`, for one sequence with no positions yet."""
    shapes = [spec.shape for spec in model.inputs[1:]]
    return [np.zeros((1, heads, 0, size), np.float32) for _, heads, _, size in shapes]


def generate(step, cache, ids):
    """Yields the likeliest next token, for ever. The first step reads the whole prompt."""
    while True:
        logits, *cache = step(np.array([ids]), *cache)
        ids = [int(logits[0].argmax())]
        yield ids[0]


def export(path):
    print(f"Exporting the model to {path}, which takes a few minutes.", file=sys.stderr)
    script = Path(__file__).with_name("export_smollm2.py")
    if subprocess.run([sys.executable, script, path], check=False).returncode:
        raise SystemExit("The export failed. It needs: pip install torch transformers onnxscript")


def load_tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # Since 1.0 a tokenizer is compiled before use, but transformers installs an older release.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="A compiler is a program that")
    parser.add_argument("--chat", action="store_true", help="answer the prompt, not continue it")
    parser.add_argument("--tokens", type=int, default=32, help="at most this many (default: 32)")
    parser.add_argument("--model", type=Path, default=Path("build/models/smollm2_cached.onnx"))
    parser.add_argument("--target", default="auto", choices=["auto", "cpu", "cuda"])
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.tokens < 1:
        parser.error("give a prompt that is not empty, and at least one token")

    if not arguments.model.exists():
        export(arguments.model)
    tokenizer = load_tokenizer()
    prompt = CHAT.format(arguments.prompt) if arguments.chat else arguments.prompt
    model = rabbet.compile(arguments.model, target=arguments.target)

    start = time.perf_counter()
    tokens = generate(model, empty_cache(model), tokenizer.encode(prompt).ids)
    turn = itertools.takewhile(lambda token: token != END_OF_TURN, tokens)
    ids = list(itertools.islice(turn, arguments.tokens))
    seconds = time.perf_counter() - start
    print(("" if arguments.chat else prompt) + tokenizer.decode(ids))
    print(f"{len(ids)} tokens in {seconds:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
