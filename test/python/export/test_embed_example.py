"""examples/embed builds with CMake, and runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from c_library import export
from huggingface_hub import hf_hub_download

import rabbet

EXAMPLES = Path(__file__).parents[3] / "examples"


def ranking(model, vocabulary, sentences, folder):
    export(model, folder, "minilm")
    cmake, build = Path(sys.executable).with_name("cmake"), folder / "build"
    for arguments in (
        ["-S", EXAMPLES / "embed", "-B", build, f"-Dminilm_DIR={folder}"],
        ["--build", build],
    ):
        subprocess.run([cmake, *arguments], check=True, capture_output=True)
    text = subprocess.check_output([build / "embed", vocabulary, *sentences], text=True, env={})
    return {line[8:]: float(line[:6]) for line in text.splitlines()}


def test_with_a_model_that_only_counts_tokens(tmp_path):
    pieces = ["[UNK]", "[CLS]", "[SEP]", "bak", "##ing", "bread", "!"]
    (vocabulary := tmp_path / "vocab.txt").write_bytes("\r\n".join(pieces).encode())
    g = rabbet.Graph()
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, *_ = (g.input(name, ("batch", "length"), "int64") for name in names)
    g.output("last_hidden_state", g.constant(np.eye(7, dtype=np.float32))[ids])
    sentences = ["Baking bread!", "bakery", "bread baking"]
    found = ranking(rabbet.compile(g, target="cpu"), vocabulary, sentences, tmp_path)
    assert list(found) == ["bread baking", "bakery"]
    assert list(found.values()) == pytest.approx([5 / 30**0.5, 2 / 18**0.5], abs=1e-3)


@pytest.mark.slow
def test_with_minilm_it_agrees_with_the_python_example(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from sentence_search import REPOSITORY, SENTENCES, Embedder

    embed, sentences = Embedder(target="cpu"), ["How do I bake bread?", *SENTENCES]
    found = ranking(embed.model, hf_hub_download(REPOSITORY, "vocab.txt"), sentences, tmp_path)
    query, *others = embed(sentences)
    assert found == pytest.approx(dict(zip(SENTENCES, others @ query, strict=True)), abs=2e-3)
