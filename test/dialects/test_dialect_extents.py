"""The dialect's extents against the runtime's, and both against plain integers."""

import re
from random import Random

import pytest
from mlir import ir

from rabbet_dialect import rabbet, types
from rabbet_runtime import extent
from rabbet_runtime.errors import DTypeError, ShapeError

# Each symbol, and values that it may have.
SYMBOLS = {
    **dict.fromkeys(["a", "b", "seq"], (0, 1, 2, 3, 7, 64, 1001)),
    "short[from 2 to 6]": (2, 3, 6),
    "tiled[from 1 by 4]": (4, 8, 12, 1000),
    "both[to 33 by 8]": (0, 8, 32),
}
NAMES = tuple(SYMBOLS)


def random_expression(random, depth):
    """Unsimplified text, in syntax that both Python and the dialect read but for `//`."""
    if depth == 0 or random.random() < 0.15:
        return random.choice([*NAMES, *NAMES[:3], "0", "1", "2", "3", "4", "6", "32", "-2"])
    left = random_expression(random, depth - 1)
    if random.random() < 0.3:
        return f"({left} // {random.choice([2, 2, 3, 4, 8])})"
    if random.random() < 0.25:
        return f"{random.choice(['min', 'max'])}({left}, {random_expression(random, depth - 1)})"
    operator = random.choice(["+", "+", "-", "*", "*", "//"])
    return f"({left} {operator} {random_expression(random, depth - 1)})"


def expressions(count):
    random = Random(0)
    return [random_expression(random, random.randint(1, 4)) for _ in range(count)]


def plain(text):
    return re.sub(r"\[.*?\]", "", text)


def simplified(text):
    return ir.Attribute.parse(f"#rabbet.extent<{text.replace('//', 'floordiv')}>")


@pytest.mark.parametrize("count", [2_000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_both_sides_reach_one_normal_form(context, count):
    for text in expressions(count):
        attribute, expected = simplified(text), extent.parse(text)
        assert str(attribute) == f"#rabbet.extent<{expected}>", text
        assert types.extent_attr(expected) == attribute, text
        assert types.extent_of(attribute) == expected, text


@pytest.mark.parametrize("count", [1_000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_simplifying_keeps_the_value(context, count):
    random = Random(1)
    for text in expressions(count):
        result = types.extent_of(simplified(text))
        for _ in range(4):
            values = {plain(name): random.choice(sizes) for name, sizes in SYMBOLS.items()}
            try:
                expected = eval(plain(text), {}, values)
            except ZeroDivisionError:
                continue
            assert extent.evaluate(result, values) == expected, (text, values)
            assert extent.substitute(result, values) == expected, (text, values)
            assert expected >= 0 or not extent.is_nonnegative(result), (text, values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("min(5, n)", "min(n, 5)"),
        ("min(n, 5) + max(n, 5)", "n + 5"),
        ("min(2 * n + 2, 12)", "2 * min(n, 5) + 2"),
        ("min(min(n, 5), 3)", "min(n, 3)"),
        ("max(max(n - 2, 0) - 3, 0)", "n - min(n, 5)"),
        ("min(min(n, 5), min(n, 30))", "min(n, 5)"),
        ("min(n, 5) // 8", "0"),
        ("min(n[to 5], 5)", "n[to 5]"),
        ("max(n[from 3] - 3, 0)", "n[from 3] - 3"),
        ("min(n[to 4] * m[to 8], 32)", "m[to 8] * n[to 4]"),
        ("(n[by 8] + 7) // 8 * 8", "n[by 8]"),
        ("n[by 8] // 4 * 4", "n[by 8]"),
        ("n[from 1 to 100 by 8]", "n[from 8 to 96 by 8]"),
        ("n[from 0 by 1]", "n"),
    ],
)
def test_minima_and_ranges(context, text, expected):
    assert str(extent.parse(text)) == expected
    assert str(simplified(text)) == f"#rabbet.extent<{expected}>"


@pytest.mark.parametrize(
    "text",
    ["min(n)", "max(n, 1, 2)", "n[from 5 to 4]", "n[from 1 to 7 by 8]", "n[by 0]", "n[to -1]"],
)
def test_both_sides_refuse(context, text):
    with pytest.raises(ValueError, match="is not an extent"):
        extent.parse(text)
    with pytest.raises(ir.MLIRError):
        simplified(text)


@pytest.mark.parametrize("divisor", ["n + 1", "past + seq", "b - a"])
def test_a_square_divides_by_its_root(context, divisor):
    text = f"({divisor}) * ({divisor}) // ({divisor})"
    assert types.extent_of(simplified(text)) == extent.parse(text) == extent.parse(divisor)


def test_both_sides_prove_the_same_extents_negative(context):
    for text in expressions(1_000):
        size = extent.parse(text)
        try:
            rabbet.IotaOp(size, types.element_type("int64")).erase()
            refused = False
        except ir.MLIRError as error:
            refused = "op.negative-extent" in str(error)
        assert refused == extent.is_nonnegative(-size - 1), text


@pytest.mark.parametrize(
    "name",
    [
        "f32",
        "floordiv",
        "min",
        "to",
        "true",
        "loc",
        "x",
        "a.b",
        "1st",
        'a, "b"]>',
        "a\\",
        "größe",
        "\n",
    ],
)
def test_any_name_can_be_a_symbol(context, name):
    shape = (extent.symbol(name), 3, extent.minimum(2 * extent.symbol(name) + 1, 4))
    tensor = types.tensor_type(shape, types.element_type("float32"))
    assert types.shape_of(ir.Type.parse(str(tensor))) == shape


@pytest.mark.parametrize(
    "text",
    [
        "(" * 100_000 + "n" + ")" * 100_000,
        "-" * 100_000 + "n",
        " * ".join(["n"] * 10_000),
        " + ".join(f"n{i}" for i in range(10_000)),
        "n" + " floordiv m" * 10_000,
        "-9223372036854775808",
        "1" * 100,
    ],
    ids=["parentheses", "negations", "degree", "terms", "divisions", "least", "digits"],
)
def test_a_huge_expression_is_refused(context, text):
    with pytest.raises(ir.MLIRError, match=r"op\.extent-limit"):
        ir.Attribute.parse(f"#rabbet.extent<{text}>")


def test_a_static_type_has_no_encoding(context):
    assert str(types.tensor_type((6, 0), types.element_type("uint8"))) == "tensor<6x0xui8>"


def test_a_static_extent_wins_over_a_stale_encoding(context):
    tensor = ir.Type.parse("tensor<4x?xf32, #rabbet.shape<[n, m]>>")
    assert types.shape_of(tensor) == (4, extent.symbol("m"))


def test_impossible_types_are_refused(context):
    for size in (-1, -(2**63), 2**63):
        with pytest.raises(ShapeError):
            types.tensor_type((size,), types.element_type("float32"))
    with pytest.raises(DTypeError, match="complex64"):
        types.element_type("complex64")
    for text in ("si32", "ui1", "i2", "index", "f8E3M4"):
        with pytest.raises(DTypeError, match=text):
            types.dtype_name(ir.Type.parse(text))
