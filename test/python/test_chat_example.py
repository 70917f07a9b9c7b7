"""examples/chat.py, against transformers: on tiny random models, and on a real one."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import rabbet

SCRIPT = Path(__file__).parents[2] / "examples/chat.py"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""
SIZES = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"head_dim": 16, "rope_parameters": LLAMA3, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 12, "rms_norm_eps": 0.1},
    "mistral": {"sliding_window": None, "num_key_value_heads": 4},
}


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("chat", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write_model(folder, family):
    """A model in bfloat16 shards, whose tokens are bytes. Returns the same in float32."""
    torch.manual_seed(0)
    settings = {**SIZES, "bos_token_id": 256, "eos_token_id": [257, 40], **FAMILIES[family]}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder, max_shard_size="20KB")

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer


def greedy_answers(model, tokenizer, questions, most):
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=most)[0].tolist()
        new = ids[prompt["input_ids"].shape[1] :]
        is_ended = new[-1] in np.ravel(model.generation_config.eos_token_id)
        answer = tokenizer.decode(new[:-1] if is_ended else new, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    return [message["content"] for message in messages[1::2]]


def piped(model, questions, *options):
    command = [sys.executable, "-X", "utf8", SCRIPT, model, "--target=cpu", *options]
    return subprocess.check_output(command, input="\n".join(questions).encode()).decode()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, *write_model(folder, "llama")


def changed_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    return json.dumps({key: value for key, value in config.items() if value != "absent"})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(example, family, tmp_path):
    model, _ = write_model(tmp_path, family)
    graph, config = rabbet.Graph(), example.read_config(tmp_path)
    graph.output("logits", example.decoder(graph, config, example.read_weights(tmp_path)))
    tokens = np.random.default_rng(0).integers(0, 258, 90)
    shape = (1, model.config.num_key_value_heads, 0, model.model.layers[0].self_attn.head_dim)
    empty = {f"past.{i}.{k}": np.zeros(shape, np.float32) for i in (0, 1) for k in ("key", "value")}
    actual = graph.evaluate({"tokens": tokens, **empty})["logits"]
    expected = model(torch.tensor(tokens)[None]).logits[0, -1].detach()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_the_older_spelling_of_rope_scaling_means_the_same(example, llama, tmp_path):
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    older = changed_config(llama[0], rope_parameters="absent", rope_scaling=scaling, rope_theta=500)
    (tmp_path / "config.json").write_text(older)
    old, new = (
        example.rotary_frequencies(example.read_config(f), 16) for f in (tmp_path, llama[0])
    )
    np.testing.assert_array_equal(old, new)


def test_a_piped_conversation_is_that_of_transformers(llama):
    folder, model, tokenizer = llama
    questions = ["Grüße 😀", "and then?", "more"]
    answers = greedy_answers(model, tokenizer, questions, 40)
    assert any(127 < ord(c) < 0xFFFD for c in "".join(answers)), "no character spans two tokens"
    actual = piped(folder, questions, "--temperature=0", "--tokens=40")
    assert actual == "".join(f"{answer}\n" for answer in answers)


def test_a_turn_reads_only_new_tokens_and_stops_at_an_end_token(example, llama, monkeypatch):
    chat, fed = example.Chat(llama[0], target="cpu"), []
    run = type(chat.session).run
    monkeypatch.setattr(
        type(chat.session), "run", lambda s, x: fed.append(len(x["tokens"])) or run(s, x)
    )
    assert chat.ends == {40, 257}
    answer = list(chat.generate([1, 2, 3], 4, 0, 1))
    list(chat.generate([1, 2, 3, *answer, 7], 1, 0, 1))
    chat.ends = {answer[2]}
    assert list(chat.generate([1, 2, 3], 4, 0, 1)) == answer[:2]
    assert fed == [3, 1, 1, 1, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"model_type": "mistral", "sliding_window": 64}, "sliding_window"),
        ({"model_type": "mistral"}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(example, llama, tmp_path, changes, name):
    (tmp_path / "config.json").write_text(changed_config(llama[0], **changes))
    with pytest.raises(ValueError, match=name):
        example.read_config(tmp_path)


@pytest.mark.slow
def test_smollm2_says_what_it_says_in_transformers():
    questions = ["What is the capital of France?", "And of Germany?"]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    answers = greedy_answers(model, tokenizer, questions, 40)
    actual = piped(SMOLLM2, questions, "--temperature=0", "--tokens=40")
    assert actual == "".join(f"{answer}\n" for answer in answers)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_smollm2_still_knows_with_rounded_weights(weights):
    options = "--weights", weights, "--seed=0", "--temperature=0.2", "--tokens=30"
    assert "Paris" in piped(SMOLLM2, ["What is the capital of France?"], *options)
