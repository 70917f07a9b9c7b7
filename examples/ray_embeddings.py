"""Embed each line of a text corpus, on as many machines as a Ray cluster has.

    pip install 'ray[data]' tokenizers
    rabbet compile model.onnx -o minilm.rabbet --target cpu --arch x86-64-v3
    python examples/ray_embeddings.py minilm.rabbet tokenizer.json corpus.txt out/

The model is a BERT-style encoder, such as all-MiniLM-L6-v2. It is compiled once, for the oldest CPU
in the cluster, and the workers need only `rabbet-runtime` and `tokenizers`. The results are Parquet
files with the columns `text` and `embedding`. With `--address`, the corpus and the results must be
where every machine can reach them.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
from tokenizers import Tokenizer

import rabbet_runtime


class Embedder:
    """One worker. Its model came as a pickle, so it compiles nothing and opens no file."""

    def __init__(self, shared):
        self.model, tokenizer_json = ray.get(shared)
        tokenizer = Tokenizer.from_str(tokenizer_json)
        # From version 1.0 of `tokenizers` on, only a compiled tokenizer encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def __call__(self, batch):
        encodings = self.tokenizer.encode_batch(batch["text"].tolist())
        lengths = np.array([sum(encoding.attention_mask) for encoding in encodings])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        for row, encoding, length in zip(ids, encodings, lengths, strict=True):
            row[:length] = encoding.ids[:length]
        hidden = self.model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        pooled = (hidden * mask[:, :, None]).sum(axis=1)
        return {**batch, "embedding": pooled / np.linalg.norm(pooled, axis=1, keepdims=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("program", type=Path, help="a .rabbet file")
    parser.add_argument("tokenizer", type=Path, help="the model's tokenizer.json")
    parser.add_argument("corpus", help="a text file, or a folder of them")
    parser.add_argument("output", help="a folder for the results")
    parser.add_argument("--address", help="a cluster to join (default: start one here)")
    parser.add_argument("--workers", type=int, default=2, help="each uses one core (default: 2)")
    parser.add_argument("--batch", type=int, default=16, help="lines in a call (default: 16)")
    arguments = parser.parse_args()

    # One thread for each worker gives the most throughput, and is what Ray reserves for it.
    model = rabbet_runtime.load(arguments.program, threads=1)
    if arguments.address:
        ray.init(arguments.address)
    else:  # Reading and writing need a core beside those that the workers keep.
        ray.init("local", num_cpus=arguments.workers + 1, include_dashboard=False)
    shared = ray.put((model, arguments.tokenizer.read_text(encoding="utf-8")))
    embedded = ray.data.read_text(arguments.corpus).map_batches(
        Embedder,
        fn_constructor_args=(shared,),
        batch_size=arguments.batch,
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=1,
    )
    embedded.write_parquet(arguments.output)


if __name__ == "__main__":
    main()
