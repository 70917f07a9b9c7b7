"""Chat with a Llama, Mistral, Qwen2 or Qwen3 model, which is built here with `rabbet.ops`.

    pip install huggingface_hub jinja2 safetensors tokenizers
    python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
    echo "Why is the sky blue?" | python examples/chat.py path/to/folder --temperature 0

Each line that you type is a turn. One program reads the prompts and draws every token.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import rabbet
from rabbet import ops

IMPLEMENTED = {  # the first value of each is its default
    "model_type": ["llama", "mistral", "qwen2", "qwen3"],
    "hidden_act": ["silu"],
    "rope_type": ["default", "llama3"],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "sliding_window": [None],
    "quantization_config": [None],
}


def read_json(path, optional=False):
    return {} if optional and not path.exists() else json.loads(path.read_text("utf-8"))


def read_config(folder):
    """config.json, with the settings of the rotary embedding at its top level."""
    config = read_json(folder / "config.json")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= {"rope_type": rope.get("type", "default"), **rope}
    has_window = config.get("use_sliding_window", config.get("model_type") == "mistral")
    config["sliding_window"] = config.get("sliding_window", 4096) if has_window else None
    for key, values in IMPLEMENTED.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"{key} is {config[key]!r}, and this example implements only {values}")
    return config


def read_weights(folder):
    shards = read_json(folder / "model.safetensors.index.json", optional=True).get("weight_map", {})
    files = sorted(set(shards.values())) or ["model.safetensors"]
    return {name: array for file in files for name, array in load_file(folder / file).items()}


def rotary_frequencies(config, depth):
    frequencies = config.get("rope_theta", 10000.0) ** -(np.arange(0, depth, 2) / depth)
    if config["rope_type"] == "llama3":  # slow waves are stretched, and fast ones are kept
        turns = config["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        band = config["low_freq_factor"], config["high_freq_factor"]
        frequencies *= np.interp(turns, band, (1 / config["factor"], 1))
    return frequencies.astype(np.float32)


def decoder(g, config, weights):
    """Add to `g` the input `tokens` and a key-value cache. Returns the next token's logits."""
    heads = config["num_attention_heads"]
    depth = config.get("head_dim") or config["hidden_size"] // heads

    def weight(name):
        return g.constant(weights.pop(name)).astype("float32")  # halves stay halves in memory

    def linear(x, name):
        y = x @ weight(f"{name}.weight").T
        return y + weight(f"{name}.bias") if f"{name}.bias" in weights else y

    def norm(x, name):
        return ops.rms_norm(x, weight(f"{name}.weight"), eps=config.get("rms_norm_eps", 1e-6))

    def project(x, name, letter):
        """Queries, keys or values, of shape [1, heads, length, depth]."""
        y = linear(x, f"{name}.{letter}_proj").reshape(1, "length", -1, depth)
        if f"{name}.{letter}_norm.weight" in weights:
            y = norm(y, f"{name}.{letter}_norm")
        return ops.permute_dims(y, (0, 2, 1, 3))

    def rotate(x):
        return x * cos + ops.concat([-x[..., depth // 2 :], x[..., : depth // 2]], axis=-1) * sin

    def cached(name, new):
        """A session feeds each `present` to its `past`, and the concat becomes an append."""
        present = ops.concat([pasts[name], new], axis=2)
        g.output(f"present.{name}", present)
        return present

    tokens = g.input("tokens", ("length[from 1]",), "int64")
    layers = range(config["num_hidden_layers"])
    cache_shape = (1, config.get("num_key_value_heads") or heads, "past", depth)
    names = [f"{i}.{kind}" for i in layers for kind in ("key", "value")]
    pasts = {name: g.input(f"past.{name}", cache_shape) for name in names}
    positions = ops.arange("past", "past + length", graph=g).astype("float32")
    angles = positions[:, None] * np.tile(rotary_frequencies(config, depth), 2)
    cos, sin = ops.cos(angles), ops.sin(angles)

    embedding = weight("model.embed_tokens.weight")
    x = embedding[tokens]
    for i in layers:
        layer = f"model.layers.{i}"
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(y, f"{layer}.self_attn", letter) for letter in "qkv")
        keys, values = cached(f"{i}.key", rotate(k)), cached(f"{i}.value", v)
        y = ops.attention(rotate(q), keys, values, causal=True)
        y = ops.permute_dims(y, (0, 2, 1, 3)).reshape("length", -1)
        x += linear(y, f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        y = ops.silu(linear(y, f"{layer}.mlp.gate_proj")) * linear(y, f"{layer}.mlp.up_proj")
        x += linear(y, f"{layer}.mlp.down_proj")
    is_tied = config.get("tie_word_embeddings") and "lm_head.weight" not in weights
    logits = norm(x[-1:], "model.norm") @ (embedding if is_tied else weight("lm_head.weight")).T
    if unused := [name for name in weights if not name.endswith("rotary_emb.inv_freq")]:
        raise ValueError(f"this example has no use for the model's tensor {min(unused)}")
    return logits[0]


class Chat:
    """A conversation. `session` holds the keys and values of the tokens in `seen`."""

    def __init__(self, folder, top_k=None, **options):
        config = read_config(folder)
        self.read_tokenizer(folder, config)
        self.context = config["max_position_embeddings"]
        g = rabbet.Graph("chat")
        logits = decoder(g, config, read_weights(folder))
        temperature, top_p = g.input("temperature", ()), g.input("top_p", ())
        g.output("token", ops.sample(logits, temperature=temperature, top_k=top_k, top_p=top_p))
        self.session = rabbet.compile(g, state="auto", **options).session()
        self.messages, self.seen = [], []

    def read_tokenizer(self, folder, config):
        unlimited = read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(unlimited))
        # Since 1.0 a tokenizer is compiled before use.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if not isinstance(source, str):
            raise ValueError("it has no chat template: choose a model that is tuned to chat")
        special = {k: v for k, v in settings.items() if k.endswith("_token") and v}
        names = {k: v["content"] if isinstance(v, dict) else v for k, v in special.items()}
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.add_extension("jinja2.ext.loopcontrols")
        jinja.globals |= {"raise_exception": refuse, "strftime_now": time.strftime, **names}
        self.template = jinja.from_string(source)
        self.ends = set(self.encode(names.get("eos_token", "")))
        for each in (config, read_json(folder / "generation_config.json", optional=True)):
            self.ends.update(np.ravel(each.get("eos_token_id", [])))

    def encode(self, text):
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def generate(self, prompt, most, temperature, top_p):
        """Yields the tokens that follow `prompt`, of which only the part that is new is read."""
        if len(prompt) >= self.context:
            raise ValueError(f"the conversation has filled the model's {self.context} positions")
        pairs = enumerate(zip(self.seen, prompt[:-1], strict=False))
        common = next((i for i, (a, b) in pairs if a != b), min(len(self.seen), len(prompt) - 1))
        self.session.truncate(common)
        self.seen, new = prompt[:common], prompt[common:]
        settings = {"temperature": np.float32(temperature), "top_p": np.float32(top_p)}
        for _ in range(min(most, self.context - len(prompt))):
            token = int(self.session.run({"tokens": np.int64(new), **settings})["token"])
            self.seen += new
            if token in self.ends:
                return
            yield token
            new = [token]

    def reply(self, question, most, temperature, top_p):
        """Yields the answer in pieces. A character whose bytes span tokens waits for them all."""
        self.messages.append({"role": "user", "content": question})
        prompt = self.template.render(messages=self.messages, add_generation_prompt=True)
        tokens, shown = [], 0
        for token in self.generate(self.encode(prompt), most, temperature, top_p):
            tokens.append(token)
            whole = self.tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
            yield whole[shown:]
            shown = max(shown, len(whole))
        answer = self.tokenizer.decode(tokens)
        self.messages.append({"role": "assistant", "content": answer})
        yield answer[shown:]


def refuse(message):
    raise TemplateError(message)


def questions():
    sys.stdin.reconfigure(errors="strict")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--weights", choices=["int4", "int8"], help="round the weights to these")
    parser.add_argument("--target", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--system", help="the system prompt (default: the model's own)")
    parser.add_argument("--temperature", type=float, default=0.6, help="0 is greedy (default: 0.6)")
    parser.add_argument("--top-p", type=float, default=0.9, help="(default: 0.9)")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--seed", type=int, help="makes the answers repeatable")
    parser.add_argument("--tokens", type=int, default=512, help="most in an answer (default: 512)")
    args = parser.parse_args()
    try:
        files = ["*.json", "*.jinja", "model*.safetensors"]
        is_local = Path(args.model).is_dir()
        folder = args.model if is_local else snapshot_download(args.model, allow_patterns=files)
        options = {"weights": args.weights, "target": args.target, "seed": args.seed}
        chat = Chat(Path(folder), args.top_k, **options)
        chat.messages += [{"role": "system", "content": args.system}] if args.system else []
        for question in questions():
            for piece in chat.reply(question, args.tokens, args.temperature, args.top_p):
                print(piece, end="", flush=True)
            print()
    except (OSError, ValueError, SafetensorError, TemplateError, rabbet.Error) as error:
        sys.exit(f"{args.model}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
