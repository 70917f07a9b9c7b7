"""The option `weights`."""

import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet._cli.main import main

RNG = np.random.default_rng(0)
TABLE, UP, DOWN = (
    RNG.standard_normal(shape, np.float32) / 8 for shape in ((800, 96), (200, 96), (200, 96))
)
IDS = RNG.integers(0, 800, 9)


def language_model(table=TABLE):
    """Its second product has a depth that blocks do not divide."""
    g = rabbet.Graph()
    words = g.constant(table)
    x = words[g.input("ids", ("n",), "int64")]
    x = ops.layer_norm(x + ops.relu(x @ g.constant(UP).mT) @ g.constant(DOWN))
    g.output("logits", x @ words.mT)
    return g


def constants(graph, **options):
    text = rabbet.lower(graph, "rabbet", **options)
    return {line.rpartition("tensor<")[2] for line in text.splitlines() if "constant" in line}


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.02), ("int4", 0.14)])
def test_the_error_is_that_of_the_rounding(weights, most, target):
    model = rabbet.compile(language_model(), weights=weights, **target)
    for ids in (IDS, IDS[:1]):
        expected = language_model().evaluate({"ids": ids})["logits"]
        assert 1e-4 < np.linalg.norm(model(ids) - expected) / np.linalg.norm(expected) < most


def test_a_tied_table_keeps_8_bits_and_is_stored_once(tmp_path):
    found = constants(language_model(), weights="int4")
    assert {"800x96xi8>", "200x96xui4>"} <= found
    assert not [type_ for type_ in found if "96xf32" in type_]
    rabbet.compile(language_model(np.tile(TABLE, (20, 1))), weights="int4").save(tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < 1.3 * 20 * TABLE.size


def test_weights_stored_as_halves_are_rounded_once(target):
    def product(weight):
        g = rabbet.Graph()
        g.output("y", g.input("x", ("n", 96)) @ g.constant(weight).astype("float32").mT)
        return rabbet.compile(g, weights="int8", **target)(DOWN[:3])

    halves = UP.astype(np.float16)
    np.testing.assert_array_equal(product(halves), product(halves.astype(np.float32)))


def test_a_weight_that_is_not_finite_stays_as_it_is():
    table = TABLE.copy()
    table[7, 7] = np.inf
    assert "800x96xf32>" in constants(language_model(table), weights="int8")


def test_blocks_of_zeros_and_a_nan_in_another_row_change_nothing(target):
    weight, x = UP.T.copy(), RNG.standard_normal((3, 96), np.float32)
    weight[:, 0], x[1], x[2, 5] = 0, 0, np.nan
    g = rabbet.Graph()
    g.output("y", g.input("x", ("n", 96)) @ g.constant(weight))
    y = rabbet.compile(g, weights="int4", **target)(x)
    assert (y[0, 0], np.abs(y[1]).max(), np.isfinite(y[0]).all()) == (0, 0, True)
    assert np.isnan(y[2]).all()


def test_a_convolution_in_half_precision(target):
    weight, x = (
        RNG.standard_normal((48, 40, 3, 3), np.float32),
        RNG.random((1, 40, 6, 6), np.float32),
    )
    g = rabbet.Graph()
    g.output("y", ops.conv(g.input("x", x.shape), g.constant(weight), padding=1))
    y = rabbet.compile(g, weights="int4", precision="float16", **target)(x)
    expected = g.evaluate({"x": x})["y"]
    assert 1e-3 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 0.01


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match=r"int3.*int8"):
        rabbet.compile(language_model(), weights="int3")


def test_the_command_line(tmp_path, capsys):
    path = tmp_path / "model.mlir"
    path.write_text(rabbet.lower(language_model(), "rabbet", weights=True))
    assert main(["compile", "--weights", str(path), "--emit", "rabbet", "--weights", "int4"]) == 0
    assert "xui4>" in capsys.readouterr().out
    np.savez(tmp_path / "ids.npz", ids=IDS)
    assert main(["compare", str(path), "--weights", "int4", "--inputs", f"{tmp_path}/ids.npz"]) == 0
    report = capsys.readouterr().out.partition("What --weights int4 costs")[2]
    name, _, _, cosine, *_ = report.splitlines()[2].replace(", ", ",").split()
    assert name == "logits"
    assert 0.99 < float(cosine) < 0.99999


def test_compare_takes_a_saved_program_with_its_weights(tmp_path):
    path, saved = tmp_path / "model.mlir", tmp_path / "model.rabbet"
    path.write_text(rabbet.lower(language_model(), "rabbet", weights=True))
    rabbet.compile(path, target="cpu", weights="int4").save(saved)
    command = ["compare", str(saved), "--source", str(path)]
    assert (main(command), main([*command, "--weights", "int4"])) == (1, 0)


def test_rotary_tables_and_narrow_ones_stay_as_they_are():
    g = rabbet.Graph()
    ids, x = g.input("ids", ("n",), "int64"), g.input("x", ("n", 192))
    cosines = g.constant(TABLE)[ids]
    g.output("turned", ops.layer_norm(x * (ops.concat([cosines, cosines], axis=1) * 3)))
    g.output("places", ops.layer_norm(g.constant(TABLE.reshape(-1, 4) + 1)[ids]))
    assert {"800x96xf32>", "19200x4xf32>"} <= constants(g, weights="int4")


def test_a_table_whose_rows_are_an_output_keeps_8_bits():
    g = rabbet.Graph()
    g.output("y", g.constant(TABLE)[g.input("ids", ("n",), "int64")] * 3)
    assert "800x96xi8>" in constants(g, weights="int4")


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_4_bits_in_half_precision(precision, target):
    weight, x = TABLE[:300].T.copy(), RNG.standard_normal((38, 96), np.float32)
    g = rabbet.Graph()
    g.output("y", ops.layer_norm(g.input("x", ("n", 96)) @ g.constant(weight)))
    y = rabbet.compile(g, weights="int4", precision=precision, **target)(x)
    expected = g.evaluate({"x": x})["y"]
    assert 0.03 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 0.1
