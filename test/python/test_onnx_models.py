"""Pretrained models. `make models` exports those that are read from $RABBET_MODELS."""

import json

import numpy as np
import pytest
from onnx_helpers import exported, onnx_runtime, op_names

import rabbet
from rabbet._from_onnx.model import open_model

pytestmark = pytest.mark.slow

OPTIONS = {"cpu": {"target": "cpu"}, "sim": {"target": "cuda", "device": "sim"}}


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, "cpu") for name in ("minilm", "resnet50", "vit", "distilgpt2", "smollm2_135m")),
        *((name, "sim") for name in ("minilm", "resnet50", "distilgpt2")),
    ],
)
def test_a_model_agrees_with_pytorch(name, where):
    path = exported(name)
    inputs, expected = (np.load(path.with_suffix(f".{x}.npz")) for x in ("inputs", "outputs"))
    outputs = rabbet.compile(path, cache=False, **OPTIONS[where]).run(dict(inputs))
    for actual, want in zip(outputs.values(), expected.values(), strict=True):
        assert actual.shape == want.shape
        assert np.abs(actual - want).max() <= 1e-4 * np.abs(want).max()


@pytest.mark.parametrize(("where", "count"), [("cpu", 32), ("sim", 6)])
def test_a_sessions_greedy_tokens_are_pytorchs(where, count):
    path = exported("smollm2_cached")
    expected = json.loads(path.with_suffix(".json").read_text())
    session = rabbet.compile(path, state="auto", cache=False, **OPTIONS[where]).session()
    ids = expected["prompt_ids"]
    for token in expected["ids"][:count]:
        ids = [int(session.run({"input_ids": [ids]})["logits"].argmax())]
        assert ids == [token]


def test_minilm_keeps_its_dimensions_free_and_no_shape_arithmetic():
    ops = op_names(open_model(exported("minilm")).to_graph())
    assert not {"extent", "bind", "concat"} & set(ops)


def pooled_cosines(model, path, inputs):
    (ours,), (theirs,) = model.run(inputs).values(), onnx_runtime(path, inputs).values()
    pairs = zip(ours.mean(axis=1), theirs.mean(axis=1), strict=True)
    return [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]


def test_the_quantised_minilm_agrees_with_onnx_runtime_on_a_passage():
    path = exported("minilm_quantized")
    model = rabbet.compile(path, target="cpu", cache=False)
    assert pooled_cosines(model, path, dict(np.load(path.with_suffix(".inputs.npz"))))[0] >= 0.999


def test_the_quantised_minilm_agrees_with_onnx_runtime_on_most_random_tokens():
    """One activation that rounds the other way changes every later layer's scales.

    So a few inputs agree less well, as they do between ONNX Runtime's own optimisation levels.
    """
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model = rabbet.compile(open_model(path).to_graph(), target="cpu", cache=False)
    rng = np.random.default_rng(0)
    cosines = []
    for shape in [(1, 128), (3, 33), (1, 7), (1, 12), (2, 20), (1, 64)]:
        ids = rng.integers(1000, 8000, shape)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        cosines += pooled_cosines(model, path, inputs)
    assert np.median(cosines) >= 0.999
    assert min(cosines) >= 0.99
