"""Operators that Rabbet lacks are left to PyTorch, and the rest is compiled around them."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import rabbet
from rabbet._from_torch.table import BUILT_IN

calls = []


@torch.library.custom_op("fallback_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.shape)
    return x.contiguous().flip(-1) * 2


opaque.register_fake(lambda x: x.new_empty(x.shape))
opaque.register_autograd(lambda _, grad: opaque(grad))


@torch.library.custom_op("fallback_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x += 1


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="rabbet", fullgraph=True, dynamic=dynamic, options=options
    )


@contextmanager
def left_to_pytorch(*names):
    """There is one warning for each of `names`, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    found = [str(w.message).split()[2] for w in caught if "PyTorch runs" in str(w.message)]
    assert sorted(found) == sorted(f"{name}," for name in names)


class Sandwich(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 7), nn.Linear(7, 3)

    def forward(self, x):
        hidden = self.first(x)
        doubled = opaque(torch.cat([hidden, hidden.relu()]))
        return self.second(doubled[1:] + hidden.sum(0)).reshape(-1) * x.shape[0]


def test_the_rest_is_compiled_with_free_sizes_and_frozen_weights(compiles):
    model = Sandwich()
    fast = compiled(model, dynamic=True)
    with left_to_pytorch("fallback_tests.opaque.default") as caught:
        for x in (torch.randn(4, 6), torch.randn(9, 6), torch.randn(2, 6)):
            assert_close(fast(x), model(x))
    assert __file__ in [warning.filename for warning in caught]
    assert len(compiles) == 2
    for graph in compiles:
        (signature,) = (line for line in graph.splitlines() if "func.func" in line)
        assert "rabbet.matmul" in graph
        assert "7x6x" not in signature
        assert "7x3x" not in signature
        assert "3x7x" not in signature
    model.second.weight.mul_(2)
    assert_close(fast(x), model(x))
    assert len(compiles) == 3


def test_one_warning_serves_every_graph():
    fast = compiled(lambda x: opaque(opaque(x)))
    with left_to_pytorch("fallback_tests.opaque.default"):
        for x in (torch.randn(2), torch.randn(3), torch.randn(2, 3)):
            assert_close(fast(x), x * 4)


def test_it_can_be_turned_off():
    with pytest.raises(Exception, match=r"(?s)UnsupportedError.*fallback_tests.opaque"):
        compiled(lambda x: opaque(x), fallback=False)(torch.ones(2))
    with pytest.raises(rabbet.UnsupportedError, match="as_strided of a view"):
        compiled(lambda x: x[1:].as_strided([2], [2]) + 1, fallback=False)(torch.ones(5))


def test_a_converter_that_refuses_its_arguments_or_dtypes():
    def function(x, n):
        strided = (x * 2)[1:, ::2].as_strided([2, 2], [1, 3]) + 1
        return opaque(strided), F.avg_pool2d(F.avg_pool2d(n, 2) + 1, 1), F.avg_pool2d(x[None], 2)

    fast, x, n = compiled(function), torch.randn(4, 5), torch.randint(9, (1, 4, 4))
    names = "aten.as_strided.default", "aten.avg_pool2d.default", "fallback_tests.opaque.default"
    with left_to_pytorch(*names):
        calls.clear()
        results = fast(x, n)
        assert len(calls) == 1
        assert_close(results, function(x, n))
        assert_close(fast(-x, n), function(-x, n))


@pytest.mark.parametrize(
    ("converter", "error"),
    [
        (lambda call, x: x.shape[9], rabbet.CompilerError),
        (lambda call, x: x + x[1:], rabbet.ShapeError),
        (lambda call, x: x + rabbet.ops.astype(x, "int32"), rabbet.DTypeError),
    ],
)
def test_a_bug_still_raises(monkeypatch, converter, error):
    monkeypatch.setitem(BUILT_IN, "neg", converter)
    with left_to_pytorch("fallback_tests.opaque.default"), pytest.raises(error):
        compiled(lambda x: -opaque(x))(torch.ones(3))


def test_a_users_converter_may_decline_but_not_be_wrong():
    fast, x = compiled(lambda x: opaque(x)), torch.randn(3)
    rabbet.torch.converter(opaque)(lambda x, extra: x)
    with pytest.raises(rabbet.Error, match="missing a required argument"):
        fast(x)
    rabbet.torch.converter(opaque)(lambda x: x > 0)
    with pytest.raises(rabbet.DTypeError):
        fast(x)
    rabbet.torch.converter(opaque)(lambda x: NotImplemented)
    with left_to_pytorch("fallback_tests.opaque.default"):
        assert_close(fast(x), x.flip(0) * 2)


def test_a_converter_that_comes_later_takes_over():
    fast, x = compiled(lambda x: opaque(x)), torch.randn(3)
    with left_to_pytorch("fallback_tests.opaque.default"):
        fast(x)
    rabbet.torch.converter(opaque)(lambda x: x[::-1] * 2)
    calls.clear()
    assert_close(fast(x), x.flip(0) * 2)
    assert not calls


def test_random_numbers_are_drawn_in_order():
    def function(x):
        late, early = torch.rand_like(x + 1), torch.randn(3)
        return early * 2 + torch.randn(3), late

    x = torch.ones(4)
    expected = function(x)
    torch.manual_seed(0)
    with left_to_pytorch("aten.rand_like.default", "aten.randn.default"):
        assert_close(compiled(function)(x), expected)


def test_views_and_writes_cross_the_cut():
    def function(x, state):
        y = x + torch.tensor([1.0, 2.0, 3.0])
        bump(state)
        return y.T, y[1:], opaque(y.T) + y.T[:, :1] + state

    x, state, twin = torch.randn(2, 3), torch.zeros(2), torch.zeros(2)
    with left_to_pytorch("fallback_tests.bump.default", "fallback_tests.opaque.default"):
        results = compiled(function)(x, state)
    assert_close((results, state), (function(x, twin), twin), check_stride=True)
    assert results[0].untyped_storage().data_ptr() == results[1].untyped_storage().data_ptr()


def test_sizes_and_numbers_from_data_cross_the_cut(compiles):
    def function(x, n):
        chosen = x[x > 0]
        return opaque(chosen.repeat(2))[::2] * n.sum().item() + chosen, chosen.shape[0]

    fast = compiled(function)
    with left_to_pytorch("fallback_tests.opaque.default", "aten._local_scalar_dense.default"):
        for x, n in zip(torch.randn(3, 16), torch.randint(1, 9, (3, 2)), strict=True):
            assert_close(fast(x, n), function(x, n))
    assert len(compiles) <= 4


def test_factorisations_branches_and_other_dtypes():
    def function(x):
        _, r = torch.linalg.qr(x * 2)
        small = (r / 4).to(torch.float8_e5m2).T.float()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (small,)) + 1

    x = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="PyTorch runs"):
        assert_close(compiled(function)(x), function(x))


def test_a_refused_interpolation_goes_back_to_pytorchs_kernel(monkeypatch):
    def refuse(*_):
        raise rabbet.UnsupportedError("not this one")

    def function(x):
        return [
            F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
            F.interpolate(x, (3, 4), mode="bilinear", align_corners=True),
            torch.ops.aten._upsample_bicubic2d_aa(x, [3, 2], False),
        ]

    x = torch.randn(1, 2, 5, 6)
    assert_close(compiled(function, fallback=False)(x), function(x))
    monkeypatch.setitem(BUILT_IN, "rabbet.interpolate", refuse)
    with left_to_pytorch("rabbet.interpolate.default"):
        assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


def test_gradients_pass_through():
    model, x = Sandwich(), torch.randn(4, 6)
    with torch.enable_grad(), left_to_pytorch("fallback_tests.opaque.default"):
        got, expected = (
            torch.autograd.grad(f(x).square().sum(), list(model.parameters()))
            for f in (compiled(model, dynamic=True), model)
        )
    assert_close(got, expected, rtol=1e-4, atol=1e-4)
