"""examples/ray_embeddings.py, on a cluster of its own that keeps to the loopback address."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import rabbet
from rabbet import ops

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_embeddings.py"
PYTHON = os.environ.get("RABBET_RAY_PYTHON", sys.executable)
WORDS = ["plane", "saw", "chisel", "mallet", "rasp"]
READ = """
import json, sys, pyarrow.parquet, ray.data
print(json.dumps(pyarrow.parquet.read_table(sys.argv[1]).to_pylist(), default=lambda a: a.tolist()))
"""


def environment(home, scratch):
    # Even with statistics off, Ray asks the cloud providers' metadata servers where it is running,
    # unless it finds a cluster's configuration in the home folder.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / "sitecustomize.py").write_text(f"import sys\nsys.path += {sys.path!r}\n")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        "HOME": str(home),
        "PYTHONPATH": str(home),
        "RAY_TMPDIR": scratch,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback only
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 << 20),
    }


def save_encoder(table, folder):
    graph = rabbet.Graph()
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, _, _ = (graph.input(name, ("batch", "length"), "int64") for name in names)
    graph.output("hidden", ops.tanh(graph.constant(table)[ids]))
    rabbet.compile(graph, target="cpu").save(folder / "encoder.rabbet")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.slow
def test_every_line_gets_its_embedding(tmp_path):
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('ray'))"
    if subprocess.run([PYTHON, "-c", probe], check=False).returncode:
        pytest.skip("needs Ray: set RABBET_RAY_PYTHON to a Python with ray[data]")
    rng = np.random.default_rng(0)
    table = rng.standard_normal((len(WORDS), 8), np.float32)
    save_encoder(table, tmp_path)
    lines = [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(50)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))

    files = [tmp_path / name for name in ("encoder.rabbet", "tokenizer.json", "corpus.txt", "out")]
    with tempfile.TemporaryDirectory() as scratch:  # short enough for the paths of Ray's sockets
        options = {"env": environment(tmp_path, scratch), "timeout": 600}
        subprocess.run([PYTHON, EXAMPLE, *files, "--batch=8"], check=True, **options)
        rows = json.loads(subprocess.check_output([PYTHON, "-c", READ, files[-1]], **options))

    assert sorted(row["text"] for row in rows) == sorted(lines)
    for row in rows:
        total = np.tanh(table[[WORDS.index(word) for word in row["text"].split()]]).sum(axis=0)
        np.testing.assert_allclose(row["embedding"], total / np.linalg.norm(total), atol=1e-5)
