"""What a compiled function shares with its caller, and what it refuses."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn import functional as F
from torch.testing import assert_close

import rabbet


def compiled(function, **options):
    return torch.compile(function, backend="rabbet", fullgraph=True, **options)


def refusal(function, *arguments, **options):
    with pytest.raises(BackendCompilerFailed) as caught:
        compiled(function, **options)(*arguments)
    assert isinstance(caught.value.inner_exception, rabbet.Error)
    return str(caught.value.inner_exception)


def test_an_update_of_a_static_cache_is_one_scatter(compiles):
    def update(keys, values, new, positions):
        keys.index_copy_(2, positions, new)
        values[:, :, 3:5] = new

    caches, expected = ([torch.zeros(2, 3, 8, 4) for _ in "kv"] for _ in range(2))
    new, positions = torch.randn(2, 3, 2, 4), torch.tensor([6, 1])
    compiled(update)(*caches, new, positions)
    update(*expected, new, positions)
    assert_close(caches, expected)
    assert len(re.findall(r"rabbet.scatter\W+%arg", compiles[0])) == 2


def test_mutated_inputs_and_buffers_are_written_back(compiles):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total.add_(x[0])
            x[1].mul_(2)
            return self.total * 10

    model, x = Counter(), torch.ones(2, 3)
    fast = compiled(model)
    assert [fast(x)[0].item() for _ in range(3)] == [10, 20, 30]
    assert x.tolist() == [[1] * 3, [8] * 3] and len(compiles) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_and_the_aliases_of_pytorch(dynamic):
    def function(x):
        y = x + 1
        return y, y, y[1:].T, x[1], x.clone(), x, x.shape[0] + 1

    fast = compiled(function, dynamic=dynamic)
    for offset in (1, 2):
        ours = torch.arange(42.0).reshape(7, 6)[offset : offset + 4].T
        theirs = torch.arange(42.0).reshape(7, 6)[offset : offset + 4].T
        actual, expected = fast(ours), function(theirs)
        for results in (actual, expected):
            results[0].mul_(2), results[3].neg_()
        assert_close(actual, expected, check_stride=True)


def test_a_view_as_another_dtype_shares_memory():
    def function(x):
        y = x + 1
        z = torch.view_as_complex(y)
        return y, y[1:].view(torch.uint8), x.view(torch.float64), z, z.conj(), z.conj().imag

    fast = compiled(function)
    for offset in (1, 2):
        ours, theirs = (torch.arange(12.0).reshape(6, 2)[offset : offset + 3] for _ in range(2))
        actual, expected = fast(ours), function(theirs)
        for results, x in ((actual, ours), (expected, theirs)):
            results[0].mul_(2), x.neg_()
        assert_close(actual, expected)


def test_complex_tensors_pass_in_and_out(target):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = nn.Buffer(torch.randn(8, 4, dtype=torch.complex64))

        def forward(self, z):
            return z * self.turns[: z.shape[0]]

    model = Rotary()
    fast = compiled(model, options=target)
    for z in (torch.randn(3, 4, dtype=torch.complex128), torch.randn(4, 5, dtype=torch.cfloat).mH):
        assert_close(fast(z), model(z))


def test_a_mask_needs_a_value_for_each_position(compiles):
    fast = compiled(lambda x, mask, values: x.index_put((mask,), values))
    x, values = torch.zeros(3), torch.tensor([1.0, 2.0])
    assert fast(x, torch.tensor([True, False, True]), values).tolist() == [1, 0, 2]
    assert fast(x, torch.tensor([False, True, True]), values).tolist() == [0, 1, 2]
    with pytest.raises(rabbet.InputError, match="index_put"):
        fast(x, torch.tensor([False, False, True]), values)
    assert len(compiles) == 1


def test_views_of_a_result_that_has_gaps():
    def function(x):
        y = torch.slice_scatter(x[1:], x[:1], 0, 0, 1)
        z = torch.slice_scatter(x[:, ::2], x[:1, :2], 0, 0, 1)
        return y, y[1], z, z.T

    x = torch.randn(5, 4)
    assert_close(compiled(function)(x), function(x))


def test_writing_to_inputs_that_overlap_is_left_to_pytorch():
    def function(a, b):
        return a.add_(1) * b

    x, y = torch.arange(6.0), torch.arange(6.0)
    with pytest.warns(UserWarning, match="PyTorch runs aten.as_strided"):
        assert_close((compiled(function)(x[1:4], x[2:5]), x), (function(y[1:4], y[2:5]), y))


def test_scalars_and_empty_tensors():
    def function(x, empty):
        return x.softmax(0), x.max(0)[1], empty.sum(), torch.cat([empty[0], x[None]]), x * x.item()

    fast = compiled(function)
    for value in (2.0, 3.0):
        arguments = torch.tensor(value), torch.ones(2, 0)
        assert_close(fast(*arguments), function(*arguments))


def test_the_manual_runs():
    page = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    assert examples
    with torch.enable_grad():  # as it is for a reader
        exec("\n".join(examples), {})


def test_an_integer_argument_is_a_symbol_of_either_sign(compiles):
    fast, x = compiled(lambda x, k: x * k + k, dynamic=True), torch.randn(4)
    for k, count in [(3, 1), (7, 1), (-2, 2), (-1, 2), (-9, 2), (5, 2)]:
        assert_close(fast(x, k), x * k + k)
        assert len(compiles) == count


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n:] * 2,
        lambda x, n: x[:n] + x[n],
        lambda x, n: x + n // 3 + 20 // n + n % 4 + 7 % n,
        lambda x, n: F.pad(x, (n, 2)) * 2,
        lambda x, n: (x[:, None] * x).triu(n),
        lambda x, n: torch.arange(n, 3) * x[0],
    ],
)
def test_one_program_serves_negative_integers(function, compiles):
    fast = compiled(function, dynamic=True)
    for x, n in [(torch.randn(9), -2), (torch.randn(9), -5), (torch.randn(12), -3)]:
        assert_close(fast(x, n), function(x, n))
    assert len(compiles) == 1


def test_a_slice_that_starts_before_its_axis_needs_one_program(compiles):
    fast, x = compiled(lambda x, n: x[n:] * 2, dynamic=True), torch.randn(4)
    for n in (-6, -7, -20):
        assert_close(fast(x, n), x * 2)
    assert len(compiles) == 1


def test_a_float_argument_may_change():
    fast, x = compiled(lambda x, k: (x * k).clamp(max=k)), torch.randn(4)
    for k in (0.5, 1.5, 0.25):
        assert_close(fast(x, k), (x * k).clamp(max=k))


def test_a_size_that_is_no_extent_is_worked_out_for_each_call(compiles):
    def function(x):
        return x.repeat(torch.sym_max(x.shape[0], 6))[: int(x.shape[0] * 0.7)] * 2

    fast = compiled(function, dynamic=True)
    for x in map(torch.randn, (8, 10, 3)):
        assert_close(fast(x), function(x))
    assert len(compiles) == 1


def test_a_fraction_of_sizes_is_specialised(compiles):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x)

    fast = compiled(function, dynamic=True)
    for x in (torch.randn(2, 2, 3, depth) for depth in (8, 4, 8)):
        assert_close(fast(x), function(x))
    assert len(compiles) == 2


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_a_slice_may_start_anywhere(dynamic, target):
    def function(x, n):
        y = x.clone()
        y[-n:] = 0
        return x[-n:] * 2, x[n:] * 2, x[n - 4 : n : 2] * 2, y

    fast, x = compiled(function, dynamic=dynamic, options=target), torch.randn(6)
    for n in (2, 3, 5, 9, 0, -2):
        assert_close(fast(x, n), function(x, n))


def test_a_graph_break_leaves_an_operator_to_pytorch():
    def function(x):
        return torch.compiler.disable(torch.lgamma)(x.abs()) + 1

    x = torch.randn(4)
    assert_close(torch.compile(function, backend="rabbet")(x), function(x))


def test_every_unknown_operator_is_listed():
    def function(x):
        return torch.fft.fft(x.i0()).tan() + x.igamma(x)

    message = refusal(function, torch.ones(4), options={"fallback": False})
    for name in ("aten.i0", "aten.igamma", "tan.default on complex", __file__):
        assert name in message


def test_unknown_options_are_refused():
    assert "threads" in refusal(torch.sin, torch.ones(4), options={"thread": 1})
    assert "Inductor" in refusal(torch.cos, torch.ones(4), mode="max-autotune")


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_that_pytorch_refuses_is_refused(index):
    with pytest.raises(rabbet.InputError, match="out of range"):
        compiled(nn.Embedding(5, 2))(torch.tensor([0, index]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_tensors_pass_through_dlpack(dtype):
    graph = rabbet.Graph()
    graph.output("y", graph.input("x", ("n", 3), dtype)[::-1])
    model = rabbet.compile(graph, target="cpu")
    x = torch.arange(6).reshape(3, 2).to(getattr(torch, dtype)).T
    result = model.run_on_device({"x": x})["y"]
    first, second = torch.from_dlpack(result), torch.from_dlpack(result)
    assert_close(first, x.flip(0))
    assert first.data_ptr() == second.data_ptr()
    assert np.array_equal(model(x), result.numpy())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("converter", "message"),
    [(lambda call, x: x.shape[9], "IndexError"), (lambda call, x: x[1:], "gives the shape")],
)
def test_a_converters_bug_is_reported_as_one(monkeypatch, converter, message, dynamic):
    from rabbet._from_torch import converters, table  # noqa: F401 (the first fills the second)

    monkeypatch.setitem(table.BUILT_IN, "neg", converter)
    negate = torch.compile(lambda x: -x, backend="rabbet", dynamic=dynamic)
    with pytest.raises(rabbet.CompilerError, match=rf"(?s)aten.neg.*{message}.*at neg \("):
        negate(torch.ones(3))


@pytest.mark.parametrize("part", [slice(3), slice(1, None), slice(-1, None), slice(-3, -1)])
def test_a_slice_of_what_a_mask_selects(part, compiles):
    def function(x):
        return x[x > 0][part] * 2

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for shift in (0, 1, 2, 5):
            x = torch.arange(-4.0, 1) + shift
            assert_close(fast(x), function(x))
    assert len(compiles) == 1
