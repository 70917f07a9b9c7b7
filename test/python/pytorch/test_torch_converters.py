"""Users' converters for PyTorch's operators, against the operators themselves."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import rabbet
from rabbet import ops
from rabbet.torch import converter


@torch.library.custom_op("tests::scale", mutates_args=())
def scale(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    return x * by


@torch.library.custom_op("tests::mix", mutates_args=())
def mix(
    xs: list[torch.Tensor],
    bias: torch.Tensor | None,
    axes: list[int],
    *,
    how: str = "sum",
    dtype: torch.dtype = torch.float64,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = sum(xs) + (0 if bias is None else bias)
    return getattr(total, how)(axes), total.to(dtype)


@torch.library.custom_op("tests::rows", mutates_args=())
def rows(x: torch.Tensor) -> list[torch.Tensor]:
    return [row.clone() for row in x]


@torch.library.custom_op("tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x += 1


@torch.library.custom_op("tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
for _operator in (scale, mix, rows):
    _operator.register_fake(_operator._init_fn)


def compiled(function, **options):
    options = {"options": {"fallback": False}, **options}
    return torch.compile(function, backend="rabbet", fullgraph=True, **options)


@pytest.mark.parametrize(
    "name", [scale, "tests::scale", torch.ops.tests.scale, torch.ops.tests.scale.default]
)
def test_one_program_serves_every_size(name, compiles):
    converter(name)(lambda x, by: x * by)
    fast = compiled(lambda x: scale(x.sin()) + 1, dynamic=True)
    for x in (torch.randn(2, 3), torch.randn(5, 4)):
        assert_close(fast(x), scale(x.sin()) + 1)
    assert len(compiles) == 1


def test_every_kind_of_argument_and_result(target):
    @converter(mix)
    def _(xs, bias, axes, *, how, dtype):
        total = sum(xs) + (0 if bias is None else bias)
        return getattr(ops, how)(total, axis=axes), total.astype(dtype)

    converter(rows)(lambda x: list(x))

    def function(x):
        return mix([x, x * x], None, [0]), mix(rows(x), x, [1], how="mean", dtype=torch.int32)

    x = torch.randn(2, 3)
    assert_close(compiled(function, options=target)(x), function(x))


def test_a_size_that_depends_on_data(compiles):
    converter(positives)(lambda x: x[x > 0])
    fast = compiled(lambda x: positives(x) * 2)
    for x in torch.randn(3, 9):
        assert_close(fast(x), positives(x) * 2)
    assert len(compiles) == 1


def test_static_shapes_are_numbers():
    converter(scale, static_shapes=True)(lambda x, by: x * by * float(x.shape[0]) / x.shape[0])
    fast = compiled(lambda x: scale(x), dynamic=True)
    for x in (torch.randn(2), torch.randn(5)):
        assert_close(fast(x), scale(x))


def test_an_unknown_operator_points_to_the_decorator_and_then_works():
    fast, x = compiled(lambda x: scale(x)), torch.randn(3)
    with pytest.raises(Exception, match=r"(?s)tests\.scale.*@rabbet\.torch\.converter"):
        fast(x)
    converter(scale)(lambda x, by: x * by)
    assert_close(fast(x), x * 2)


def test_an_edit_takes_effect():
    fast, x, extra = compiled(lambda x: scale(x)), torch.randn(3), [0]
    converter(scale)(lambda x, by: x * by)
    assert_close(fast(x), x * 2)
    converter(scale)(lambda x, by: x - by + extra[0])
    assert_close(fast(x), x - 2)
    extra[0] = 5
    torch.compiler.reset()
    assert_close(fast(x), x + 3)


def test_atens_operators_are_replaced_whether_converted_or_decomposed():
    converter(torch.ops.aten.neg)(lambda x: x + 1 if x.ndim == 1 else NotImplemented)
    converter("aten::hardswish")(lambda x: x * 7)
    x = torch.randn(2, 3)
    results = compiled(lambda x: (-x, -x[0], torch.nn.functional.hardswish(x)))(x)
    assert_close(results, (-x, x[0] + 1, x * 7))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x, by: x @ x, rabbet.ShapeError, "matmul"),
        (lambda x, by: x.shape[5], rabbet.Error, "IndexError"),
        (lambda x: x, rabbet.UnsupportedError, "too many positional"),
        (lambda x, by: x[1:], rabbet.ShapeError, r"shape \(1, 3\), and PyTorch \(2, 3\)"),
        (lambda x, by: x[0], rabbet.ShapeError, r"shape \(3,\), and PyTorch \(2, 3\)"),
        (lambda x, by: x > 0, rabbet.DTypeError, "astype"),
        (lambda x, by: (x, x), rabbet.Error, "gives 2 results"),
        (lambda x, by: NotImplemented, rabbet.UnsupportedError, "declines"),
    ],
)
def test_a_mistake_names_the_node_and_the_users_line(mistake, kind, words, dynamic):
    converter(scale)(mistake)
    with pytest.raises(rabbet.Error, match=rf"(?s){words}.*at scale \(") as caught:
        compiled(lambda x: scale(x), dynamic=dynamic)(torch.ones(2, 3))
    assert type(caught.value) is kind
    assert __file__ in caught.value.message


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        ("tests::absent", "has no operator"),
        (torch.sin, "is not an operator"),
        (torch.ops.aten.sum, "has overloads"),
        (bump, "writes to an argument"),
        (torch.ops.aten.permute, "returns a view"),
        (torch.ops.aten.equal, "only tensors"),
        (torch.ops.aten.linear.default, "taken apart"),
    ],
)
def test_an_operator_that_cannot_have_a_converter(operator, words):
    with pytest.raises(rabbet.Error, match=words):
        converter(operator)


def test_pytorch_is_imported_only_on_request():
    script = "import sys; from rabbet import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
