"""Export SmolLM2-135M to ONNX, with a key-value cache and free lengths, as smollm2_cached.onnx.

    pip install torch transformers onnxscript
    python bench/export_smollm2.py build/models

One graph serves the prompt and each later token. It takes `input_ids` [batch, new] and each
layer's cache [batch, heads, past, head size], where `past` may be 0. It returns the logits of the
next token, and the caches with `past + new` positions.

Beside the model goes a .json file with PyTorch's own greedy continuation of one prompt.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A compiler is a program that"
TOKENS = 32


class Step(torch.nn.Module):
    """The model with its cache as plain tensors: the keys, then the values, of each layer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = self.model(input_ids, past_key_values=cache, logits_to_keep=1).logits
        return logits[:, 0], *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model, path):
    config = model.config
    names = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    # The exporter would fix a dimension that is 0 or 1 in the sample.
    input_ids = torch.zeros(2, 5, dtype=torch.int64)
    past = [torch.zeros(2, config.num_key_value_heads, 7, config.head_dim) for _ in names]
    torch.onnx.export(
        Step(model).eval(),
        (input_ids, past),
        path,
        input_names=["input_ids", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({0: "batch", 1: "new"}, [{0: "batch", 2: "past"} for _ in names]),
        opset_version=23,
        verbose=False,
    )


def continuation(model):
    prompt = transformers.AutoTokenizer.from_pretrained(REPOSITORY)(PROMPT, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0].tolist()
    length = prompt.input_ids.shape[1]
    return {"prompt": PROMPT, "prompt_ids": ids[:length], "ids": ids[length:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    path = parser.parse_args().folder / "smollm2_cached.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    with torch.no_grad():
        path.with_suffix(".json").write_text(json.dumps(continuation(model)))
        export(model, path)


if __name__ == "__main__":
    main()
