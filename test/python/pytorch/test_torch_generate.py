"""Transformers' `generate()`, and state in general, take a few programs whatever the lengths."""

import importlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import rabbet

DECODER = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "llama": DECODER,
    "qwen2": DECODER,
    "gpt2": {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 2},
    "t5": {
        "vocab_size": 99,
        "d_model": 32,
        "d_ff": 8,
        "num_layers": 1,
        "decoder_start_token_id": 0,
    },
}


def compiled(function, **options):
    return torch.compile(function, backend="rabbet", options={"fallback": False}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "batch", "options", "most"),
    [
        ("llama", 1, {}, 4),
        ("llama", 1, {"cache_implementation": "static"}, 4),
        ("qwen2", 2, {}, 4),
        ("gpt2", 1, {"num_beams": 3}, 4),
        ("t5", 1, {}, 6),
    ],
)
def test_generate_gives_eagers_tokens_from_a_few_programs(name, batch, options, most, compiles):
    transformers = importlib.import_module("transformers")  # which takes seconds
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name])).eval()

    def generate(length, count):
        prompt = torch.arange(3, 3 + batch * length).reshape(batch, length)
        mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **lengths, **options)

    calls = [(7, 5), (12, 9), (5, 20), (20, 4)]
    expected = [generate(*call) for call in calls]
    model.forward = compiled(model.forward)
    assert_close([generate(*call) for call in calls], expected)
    assert 0 < len(compiles) <= most


def test_a_cache_of_keys_and_values_may_grow(compiles):
    def step(keys, values, new):
        keys, values = torch.cat([keys, new], 2), torch.cat([values, -new], 2)
        return keys, values, F.scaled_dot_product_attention(new, keys, values)

    fast, cache = compiled(step), [torch.randn(1, 2, 3, 8) for _ in "kv"]
    for new in torch.randn(6, 1, 2, 1, 8):
        results = fast(*cache, new)
        assert_close(results, step(*cache, new))
        cache = results[:2]
    assert len(compiles) == 2  # for the first length, and then for all


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a.flatten() * b.flatten(), [[(2, 6), (3, 4)], [(5, 4), (2, 10)]]),
        (lambda a, b: a.reshape(-1, 2).sum(1) @ b[::3], [[(8,), (11,)], [(12,), (17,)]]),
    ],
)
def test_sizes_that_only_a_guard_relates_stay_free(function, shapes, compiles):
    fast = compiled(function, dynamic=True)
    for a, b in (map(torch.randn, pair) for pair in shapes):
        assert_close(fast(a, b), function(a, b))
    assert len(compiles) == 1


def test_specialising_says_why():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    fast, x = compiled(attend, dynamic=True), torch.randn(2, 2, 3, 8)
    with pytest.warns(UserWarning, match=r"(?s)each new set of sizes.*must be known.*\.py:\d+"):
        assert_close(fast(x), attend(x))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Rabbet")
        assert_close(fast(x[..., :4].clone()), attend(x[..., :4]))


class Recurrent(nn.Module):
    def __init__(self, kind, has_weight):
        super().__init__()
        self.kind, self.state = kind, kind(torch.zeros(4))
        self.weight = nn.Parameter(torch.randn(4)) if has_weight else 0.5

    def forward(self, x):
        new = self.state * self.weight + x
        if self.kind is not nn.Parameter:  # Dynamo cannot make one
            self.state = new
        return new


@pytest.mark.parametrize(
    ("kind", "has_weight"),
    [(nn.Buffer, True), (nn.Buffer, False), (torch.clone, True), (nn.Parameter, True)],
)
def test_state_that_is_reassigned_becomes_an_input(kind, has_weight, compiles):
    def history(call, models):
        states = []
        for x in torch.arange(24.0).reshape(6, 4):
            for model in models:
                states.append(call(model, x))
                if kind is nn.Parameter:
                    model.state = nn.Parameter(states[-1])
        return states

    def run(call):
        torch.manual_seed(0)
        return history(call, [Recurrent(kind, has_weight) for _ in range(2)])

    assert_close(run(compiled(lambda model, x: model(x))), run(lambda model, x: model(x)))
    assert len(compiles) <= 6  # for each module: two values, and then any
    assert not has_weight or "%arg2" not in compiles[-1]


def test_modules_that_come_and_go_or_share_a_weight_are_all_frozen(compiles):
    apply, x, shared = compiled(lambda model, x: model(x)), torch.randn(4), nn.Linear(4, 4)
    siblings = [nn.Linear(4, 4) for _ in range(3)]
    for model in siblings:
        model.bias = shared.bias
        assert_close(apply(model, x), model(x))
    for _ in range(3):
        model = nn.Linear(4, 4)
        assert_close(apply(model, x), model(x))
    assert len(compiles) == 6 and not any("%arg1" in graph for graph in compiles)


@pytest.mark.parametrize("index", [-1, 10, -(2**62)])
def test_a_bad_index_is_reported_as_the_user_gave_it(index, target):
    def look_up(table, batch):
        return F.embedding(batch["ids"], table)

    fast = torch.compile(look_up, backend="rabbet", options=target)
    message = rf"batch\['ids'\].* expected {0 if abs(index) <= 10 else -10} to 9, given {index}\n"
    with pytest.raises(rabbet.InputError, match=message):
        fast(torch.ones(10, 2), {"ids": torch.tensor([3, index])})
