"""A weight is frozen into the program only for as long as no write to it can go unseen."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rabbet._from_torch import weights
from rabbet._torch import lookup_tables

# A small weight is compared on each call, and a large one is watched.
SMALL, LARGE = 16, 128


class Memory(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows if isinstance(rows, nn.Parameter) else nn.Buffer(rows)

    def forward(self, query):
        return self.rows @ query


def compiled(function, **options):
    return torch.compile(function, backend="rabbet", fullgraph=True, options=options)


def follows(model, write, steps=3, **options):
    """Checks a compiled `model` before and after each of some writes."""
    fast, query = compiled(model, **options), torch.ones(model.rows.shape[1])
    for step in range(steps + 1):
        assert_close(fast(query), model(query), rtol=1e-4, atol=1e-4)
        write(step)


def is_frozen(graph):
    return "%arg1" not in graph


WRITES = {
    "one element": lambda model, i: model.rows[i, 2].add_(1),
    "through data": lambda model, i: model.rows.data[i, 2].add_(1),
    "through NumPy": lambda model, i: model.rows.detach().numpy()[i].fill(7),
    "state": lambda model, i: model.load_state_dict({"rows": torch.randn_like(model.rows)}),
    "new data": lambda model, i: setattr(model.rows, "data", torch.randn_like(model.rows)),
    "transposed": lambda model, i: setattr(model.rows, "data", model.rows.data.T),
    "new tensor": lambda model, i: setattr(model, "rows", nn.Parameter(model.rows + 1)),
}


@pytest.mark.parametrize(
    ("size", "mode"),
    [
        (LARGE, torch.inference_mode),
        (SMALL, torch.no_grad),
        pytest.param(SMALL, torch.inference_mode, marks=pytest.mark.slow),
        pytest.param(LARGE, torch.no_grad, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("write", WRITES)
def test_every_write_is_seen(write, size, mode, compiles):
    with mode():
        model = Memory(nn.Parameter(torch.randn(size, size)))
        follows(model, lambda step: WRITES[write](model, step), steps=1)
    assert is_frozen(compiles[0])


def test_a_buffer_from_inference_mode_becomes_an_input_after_two_changes(target, compiles):
    with torch.inference_mode():
        model = Memory(torch.zeros(LARGE, LARGE))
        follows(model, lambda step: model.rows[step].fill_(1), steps=4, **target)
    assert list(map(is_frozen, compiles)) == [True, True, False]


def test_only_frozen_weights_are_quantised():
    torch.manual_seed(0)
    model, x = nn.Linear(LARGE, LARGE), torch.randn(4, LARGE)
    fast = compiled(model, weights="int8")
    assert 1e-4 < (fast(x) - model(x)).abs().max() < 0.05
    with torch.enable_grad(), pytest.warns(UserWarning, match="quantises frozen weights"):
        assert_close(fast(x), model(x))


def test_nothing_is_frozen_if_the_caller_says_so(compiles):
    model = Memory(torch.zeros(SMALL, SMALL))
    follows(model, lambda step: model.rows.add_(1), freeze=False)
    assert list(map(is_frozen, compiles)) == [False]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("is_parameter", [False, True])
@pytest.mark.parametrize("alias", ["numpy", "from_numpy", "dlpack"])
def test_an_array_from_before_the_first_call_may_be_written(alias, is_parameter, size):
    array = np.zeros((size, size), np.float32)
    rows = torch.from_numpy(array) if alias == "from_numpy" else torch.zeros(size, size)
    model = Memory(nn.Parameter(rows) if is_parameter else rows)
    del rows
    if alias != "from_numpy":
        lend = np.from_dlpack if alias == "dlpack" else torch.Tensor.numpy
        array = lend(model.rows.detach() if is_parameter else model.rows)
    follows(model, lambda step: array[step].fill(1), steps=1)


def test_another_graph_may_write_and_read_in_between():
    with torch.inference_mode():
        model = Memory(torch.zeros(LARGE, LARGE))
        write = compiled(lambda model, row: model.rows[3].add_(row))
        read = compiled(lambda model: model.rows.sum())
        follows(model, lambda step: (write(model, torch.ones(LARGE)), read(model)), steps=1)


@pytest.fixture
def checkpoint(tmp_path):
    torch.save(torch.randn(LARGE, LARGE), tmp_path / "rows.pt")
    return tmp_path / "rows.pt"


@pytest.mark.parametrize("written", ["memory", "file"])
def test_a_mapped_checkpoint_is_frozen_until_it_is_written(checkpoint, written, compiles):
    model = Memory(torch.load(checkpoint, mmap=True))
    array = model.rows.numpy()

    def write(step):
        if written == "memory":
            array[40 + step] = 1
        else:
            np.memmap(checkpoint, np.float32, shape=LARGE**2)[5000 + step] = 9

    follows(model, write, steps=2)
    assert is_frozen(compiles[0])


@pytest.mark.parametrize("source", ["new", "loaded", "mapped"])
def test_an_unchanged_weight_is_neither_read_nor_compiled_again(
    source, checkpoint, compiles, monkeypatch
):
    loaded = torch.load(checkpoint, mmap=source == "mapped")
    model = Memory(nn.Parameter(loaded.clone() if source == "new" else loaded))
    del loaded
    state = model.state_dict() if source == "new" else None
    fast, query = compiled(model), torch.ones(LARGE)
    fast(query)
    with monkeypatch.context() as patch:
        patch.delattr(weights, "to_array")
        assert_close(fast(query), model(query), rtol=1e-4, atol=1e-4)
        fast(query)
    del state
    model.rows.detach().numpy().sum()
    fast(query)
    assert list(map(is_frozen, compiles)) == [True]


def test_instances_of_one_class_keep_their_own_weights(compiles):
    models, x = [nn.Linear(LARGE, LARGE) for _ in range(2)], torch.randn(2, LARGE)
    apply = compiled(lambda model, x: model(x))
    for model in models * 2:
        assert_close(apply(model, x), model(x))
    assert len(compiles) == 2
    memory = weakref.ref(models.pop(0).weight.untyped_storage())
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    ("rows", "frozen"), [((1, 3), [False, True]), ((3, 1), [True, True])], ids=["step", "prompt"]
)
def test_a_large_table_is_copied_only_for_a_product_of_several_rows(
    rows, frozen, compiles, monkeypatch
):
    monkeypatch.setattr(lookup_tables, "_LEAST_BYTES", 0)
    table = nn.Embedding(LARGE, LARGE)

    def tied(table, ids):
        return table(ids) @ table.weight.T

    fast = torch.compile(tied, backend="rabbet", dynamic=False)
    for ids in map(torch.arange, rows):
        assert_close(fast(table, ids), tied(table, ids), rtol=1e-4, atol=1e-4)
    assert list(map(is_frozen, compiles)) == frozen
    monkeypatch.delattr(weights, "_digest")  # Neither graph's call counts as a write.
    for ids in map(torch.arange, rows):
        fast(table, ids)


def test_the_graphs_of_a_module_share_its_weights(tmp_path, monkeypatch, compiles):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    model = nn.Linear(512, 1024)
    fast = compiled(model)
    for x in (torch.randn(rows, 512) for rows in (3, 5)):
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(compiles) == 2
    assert 1 < sum(entry.stat().st_size for entry in tmp_path.iterdir()) / model.weight.nbytes < 1.2
