"""Search sentences by meaning, with the real all-MiniLM-L6-v2 compiled by Rabbet.

    pip install huggingface_hub tokenizers
    python examples/sentence_search.py "how do I bake bread?"
    python examples/sentence_search.py --corpus notes.txt "when is the meeting?"

The model (90 MB) is downloaded on first use. It is compiled once, for every batch and length.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import rabbet

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 16
SENTENCES = [
    "Knead the dough, let it rise, and put it in a hot oven.",
    "The train to the coast leaves from platform four.",
    "A compiler translates a program into machine code.",
    "Tomatoes need full sun and regular watering.",
    "The goalkeeper saved a penalty in the last minute.",
    "Interest rates rose again as inflation stayed high.",
    "Graphics cards multiply large matrices very quickly.",
    "The kitten fell asleep on the warm windowsill.",
]


class Embedder:
    """Turns sentences into unit vectors, so that a dot product is a cosine."""

    def __init__(self, **options):
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        # From version 1.0 of `tokenizers` on, only a compiled tokenizer encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.model = rabbet.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), **options)

    def __call__(self, sentences):
        starts = range(0, len(sentences), BATCH)
        return np.concatenate([self.embed(sentences[i : i + BATCH]) for i in starts])

    def embed(self, batch):
        # The tokenizer cuts or pads every sentence to 128 tokens. Rabbet needs only the longest.
        encodings = self.tokenizer.encode_batch(batch)
        longest = max(sum(encoding.attention_mask) for encoding in encodings)
        ids = np.array([encoding.ids[:longest] for encoding in encodings])
        mask = np.array([encoding.attention_mask[:longest] for encoding in encodings])
        hidden = self.model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        pooled = (hidden * mask[:, :, None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def read_corpus(path):
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    sentences = [line.strip() for line in lines if line.strip()]
    if not sentences:
        raise SystemExit(f"{path} has no sentences")
    return sentences


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "queries", nargs="*", default=["How do I bake bread?", "What is a GPU for?"]
    )
    parser.add_argument("--corpus", type=Path, help="a text file with one sentence on each line")
    parser.add_argument("--top", type=int, default=3, help="results for each query (default: 3)")
    parser.add_argument("--target", default="auto", choices=["auto", "cpu", "cuda"])
    arguments = parser.parse_args()

    sentences = read_corpus(arguments.corpus) if arguments.corpus else SENTENCES
    embed = Embedder(target=arguments.target)
    similarities = embed(arguments.queries) @ embed(sentences).T
    for query, scores in zip(arguments.queries, similarities, strict=True):
        print(query)
        for index in np.argsort(-scores)[: arguments.top]:
            print(f"  {scores[index]:5.2f}  {sentences[index]}")


if __name__ == "__main__":
    main()
