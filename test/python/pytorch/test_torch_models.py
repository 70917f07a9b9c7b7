"""Whole models through `torch.compile`, against PyTorch, to which `fullgraph` leaves nothing."""

import importlib

import pytest
import torch
from torch import nn


@pytest.fixture
def transformers():
    """Only the slow tests need it, and `make test-all` installs it."""
    return importlib.import_module("transformers")


def compiled(model, **options):
    return torch.compile(model, backend="rabbet", fullgraph=True, **options)


def check(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_an_encoder_layer_is_compiled_once_for_all_sizes(compiles):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval()
    fast = compiled(layer, dynamic=True)
    for batch, length in [(2, 5), (3, 17)]:
        x = torch.randn(batch, length, 32)
        padding = torch.arange(length) >= torch.randint(1, length, (batch, 1))
        check(fast(x, src_key_padding_mask=padding), layer(x, src_key_padding_mask=padding))
    (graph,) = compiles
    assert "rabbet.attention" in graph and "rabbet.normalize" in graph


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_causal_encoder_layer(batch_first):
    options = {"activation": "gelu", "norm_first": True, "batch_first": batch_first}
    layer = nn.TransformerEncoderLayer(32, 4, 48, **options).eval()
    x, mask = torch.randn(6, 6, 32), nn.Transformer.generate_square_subsequent_mask(6)
    check(compiled(layer)(x, mask), layer(x, mask))


def test_multi_head_attention_gives_its_probabilities():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    check(compiled(layer)(x, x, x), layer(x, x, x))


@pytest.mark.slow
def test_a_hugging_face_encoder(transformers, compiles):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    model = transformers.BertModel(config).eval()
    fast = compiled(model)
    for batch, length in [(2, 7), (3, 12), (4, 9)]:
        ids = torch.randint(99, (batch, length))
        mask = (torch.arange(length) < torch.randint(1, length, (batch, 1))).long()
        check(fast(ids, mask).to_tuple(), model(ids, mask).to_tuple())
    assert len(compiles) == 2  # for the first sizes, and then for all
    assert compiles[1].count("rabbet.attention") == 2


@pytest.mark.slow
def test_a_hugging_face_decoder(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes, **heads)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (2, 7))
    check(compiled(model)(ids).logits, model(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_resnet(transformers, layout, compiles):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval().to(memory_format=layout)
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    fast = compiled(model)
    for shape in [(2, 3, 32, 32), (4, 3, 37, 45), (5, 3, 40, 33)]:
        images = torch.randn(shape).to(memory_format=layout)
        check(fast(images).logits, model(images).logits)
    assert len(compiles) == 2
    assert "rabbet.conv" in compiles[1] and "rabbet.pool" in compiles[1]


def test_cpu_tensors_can_run_on_the_simulator():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Softmax(1)).eval(), torch.randn(3, 8)
    check(compiled(model, options={"device": "sim"})(x), model(x))
