"""A library's context carries state as a session does, bit for bit."""

import ctypes

import numpy as np
import pytest
from c_library import Context, Refusal, assert_same_bits, export
from test_sessions import GRAPHS, parsed, recurrence, step

import rabbet
from rabbet._cli.main import main


def both(source, folder, **options):
    """A function that makes one call of a session and of a context, and compares them."""
    model = rabbet.compile(source, target="cpu", state="auto", threads=2, **options)
    session = model.session()
    context = Context(export(model, folder), len(session.outputs))

    def call(inputs):
        arrays = [np.asarray(inputs[spec.name], spec.dtype) for spec in session.inputs]
        try:
            expected = session.run(inputs).values()
        except rabbet.InputError:
            with pytest.raises(Refusal):
                context(*arrays)
        else:
            assert_same_bits(context(*arrays), expected)

    return call, session, context


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("padded", {}),
        pytest.param("growing", {"weights": "int4"}, marks=pytest.mark.slow),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("sliding", "static")),
    ],
)
def test_a_decoder_through_growth_failures_and_a_reset(name, options, tmp_path):
    call, session, context = both(GRAPHS[name], tmp_path, **options)
    call(step(3, batch=1, late=2))  # A first call that fails settles nothing.
    for inputs in (step(3), step(1), step(2, late=2), step(1), step(1, batch=3), step(140)):
        call(inputs)
    for _ in range(4):
        call(step(100))  # A static cache refuses these.
        call(step(1))
    session.reset(), context.call("reset")
    call(step(4, batch=3)), call(step(1, batch=3))


def test_a_placeholder_and_random_numbers(tmp_path):
    source = parsed("""g (float[b,n] x, bool again, float[b,m] past, float[b,p] past2)
        => (float[] present, float[] y, float[] present2, float[] own, float[] free) {
        present2 = Concat<axis = 1>(past2, x)
        own = RandomUniform<shape = [3], seed = 5.0>()
        free = RandomNormalLike(x)
        present, y = If(again) <
            then_branch = t () => (float[] none, float[] kept) {
                none = Constant<value = float[0,1] {}>() kept = Neg(past) },
            else_branch = e () => (float[] made, float[] same) { made = Abs(x) same = Neg(made) }>
        }""")
    call, _, context = both(source, tmp_path, seed=2**40)
    context.call("seed", ctypes.c_int64(2**40))
    for x, again in enumerate([0, 1, 1, 1, 0, 1] * 2):
        call({"x": np.full((2, 3), x, np.float32), "again": np.array(bool(again))})


@pytest.mark.slow
def test_a_state_that_is_replaced_whole(tmp_path):
    call, _, _ = both(recurrence(5), tmp_path)
    for batch in (2, 2, 3, 2):
        call({"x": np.ones((batch, 4), np.float32)})


def test_a_state_that_no_input_sizes_is_refused(tmp_path, capsys):
    (source := tmp_path / "m.mlir").write_text(str(recurrence()))
    assert main(["export", str(source), "--state=auto", "-o", str(tmp_path)]) == 1
    assert "give --shape n=N" in capsys.readouterr().err
