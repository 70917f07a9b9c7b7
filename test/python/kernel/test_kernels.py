"""Users' kernels give NumPy's results on both targets, fuse with their neighbours, and print."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from random_tile_programs import random_graph

import rabbet
from rabbet import kernel, ops
from rabbet._cli.main import main
from rabbet._from_onnx.table import CONVERTERS

EXAMPLES = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "kernels.py"))
matmul, distances = EXAMPLES["matmul"], EXAMPLES["distances"]
RNG = np.random.default_rng(0)


def sample(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def graph_of(function, *inputs):
    """Each input is an array, or a shape and an array."""
    graph = rabbet.Graph()
    pairs = [x if isinstance(x, tuple) else (x.shape, x) for x in inputs]
    results = function(*(graph.input(f"x{n}", s, x.dtype) for n, (s, x) in enumerate(pairs)))
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{number}", result)
    return graph, {f"x{n}": x for n, (_, x) in enumerate(pairs)}


def launches(graph, target):
    return rabbet.lower(graph, to="kernels", target=target["target"]).count("rabbet.launch")


def agree(function, reference, *inputs, target, launched=1, tolerance=1e-4, **options):
    """The interpreter and the target both give the reference's results, and spare the inputs."""
    graph, feed = graph_of(function, *inputs)
    copies = [x.copy() for x in feed.values()]
    expected = reference(*(x.copy() for x in copies))
    model = rabbet.compile(graph, **target, **options)
    for results in (graph.evaluate(feed), model.run(feed)):
        wanted = expected if isinstance(expected, tuple) else [expected]
        for got, want in zip(results.values(), wanted, strict=True):
            assert got.shape == np.shape(want)
            np.testing.assert_allclose(got.astype(float), want, rtol=tolerance, atol=tolerance)
    for given, copy in zip(feed.values(), copies, strict=True):
        np.testing.assert_array_equal(given, copy)
    assert launched is None or launches(graph, target) == launched
    return model


def l1(a, b):
    return np.abs(a[:, :, None] - b).sum(axis=1)


def test_one_binary_serves_every_size(target):
    inputs = (("m", "k"), sample(3, 4)), (("k", "n"), sample(4, 5))
    model = agree(distances, l1, *inputs, target=target)
    for m, k, n in [(1, 1, 1), (70, 65, 130), (0, 3, 2), (3, 0, 2), (2, 3, 0)]:
        a, b = sample(m, k), sample(k, n)
        np.testing.assert_allclose(model(a, b), l1(a, b), rtol=1e-5)


def test_producers_and_consumers_fuse(target):
    def layer(x, w, bias, distances=distances, ops=ops):
        return ops.maximum(distances(ops.exp(x) + x, w.T) - bias, 0).T

    inputs = (("m", 9), sample(33, 9)), sample(21, 9), sample(21)
    agree(layer, lambda *x: layer(*x, distances=l1, ops=np), *inputs, target=target)


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shapes", [(("m", "k"), ("k", "n")), (("m", 136), (136, 72))])
def test_a_matmul(dtype, shapes, target):
    a, b = sample(77, 136, dtype=dtype), sample(136, 72, dtype=dtype)
    tolerance = 1e-4 if dtype == "float32" else 1e-2

    def reference(a, b):
        return a.astype(float) @ b.astype(float)

    agree(matmul, reference, (shapes[0], a), (shapes[1], b), target=target, tolerance=tolerance)


@pytest.mark.parametrize("precision", ["tf32", "float16"])
def test_a_matmul_follows_precision(precision, target):
    inputs = sample(40, 64) / 4, sample(64, 48) / 4
    agree(matmul, np.matmul, *inputs, target=target, tolerance=1e-2, precision=precision)


def test_an_infinity_stays_in_its_own_row_and_column(target):
    a, b = np.abs(sample(19, 21)), np.abs(sample(21, 23))
    a[18, 20] = b[20, 22] = np.inf
    agree(
        matmul,
        lambda a, b: (a[:, :, None] * b).sum(axis=1),
        (("m", "k"), a),
        (("k", "n"), b),
        target=target,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3)])
def test_flash_attention(dtype, tolerance, target):
    def reference(*arrays):
        return EXAMPLES["attention_in_numpy"](*(x.astype(float) for x in arrays))

    inputs = [(("heads", "n", 40), sample(2, 150, 40, dtype=dtype)) for _ in range(3)]
    agree(EXAMPLES["flash_attention"], reference, *inputs, target=target, tolerance=tolerance)


def test_flash_attention_with_a_free_depth(target):
    inputs = [(("heads", "n", "d"), sample(2, 40, 9)) for _ in range(3)]
    agree(EXAMPLES["flash_attention"], EXAMPLES["attention_in_numpy"], *inputs, target=target)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_a_tile_can_be_scanned(dtype, target):
    @kernel.define("(m, n) -> (m, n)")
    def running(x, out):
        for i in kernel.tiles(x.shape[0]):
            carry = kernel.local((i.size, 1), x.dtype)
            for k in kernel.steps(x.shape[1]):
                sums = ops.cumulative_sum(x[i, k], axis=1) + carry[...]
                out[i, k], carry[...] = sums, sums[:, -1:]

    x = RNG.integers(-3, 4, (20, 150)).astype(dtype)
    agree(running, lambda x: np.cumsum(x, axis=1), (("m", "n"), x), target=target)


def test_a_selective_scan_is_one_launch(target):
    x, delta, a = sample(40, 21), np.abs(sample(40, 21)), -np.abs(sample(21, 16))
    inputs = (("l", 21), x), (("l", 21), delta), a, *((("l", 16), sample(40, 16)) for _ in "bc")
    agree(EXAMPLES["selective_scan"], EXAMPLES["scan_in_numpy"], *inputs, target=target)


def test_an_n_body_step_takes_keywords_and_updates_its_velocities(target):
    inputs = (("n", 3), sample(70, 3)), (("n",), np.abs(sample(70))), (("n", 3), sample(70, 3))
    step, reference = EXAMPLES["n_body_step"], EXAMPLES["n_body_in_numpy"]
    agree(lambda *x: step(*x, dt=0.5), lambda *x: reference(*x, dt=0.5), *inputs, target=target)


@kernel.define("(n, d), (m, d)", updates="cache")
def set_rows(cache, rows):
    for i in kernel.tiles(rows.shape[0]):
        cache[i + 2] = rows[i]


def with_rows(cache, rows):
    cache = cache.copy()
    cache[2 : 2 + len(rows)] = rows
    return cache


def test_an_update_works_in_its_arguments_memory(target):
    def twice(cache, rows):
        return set_rows(set_rows(cache * 2, rows), -rows[:1])

    def reference(cache, rows):
        return with_rows(with_rows(cache * 2, rows), -rows[:1])

    inputs = sample(9, 4), sample(3, 4)
    agree(twice, reference, *inputs, target=target, launched=3)
    assert "rabbet.copy" not in rabbet.lower(graph_of(twice, *inputs)[0], to="plan", target="cpu")


def test_an_update_leaves_the_old_value_to_its_other_readers(target):
    weights = sample(9, 4)

    def function(x, update=set_rows):
        doubled = x * 2
        return update(doubled, doubled[:7]), doubled + 1, update(weights, x[:2]), update(x, x[6:])

    def reference(x):
        return function(x, with_rows)

    agree(function, reference, sample(9, 4), target=target, launched=None)


def test_each_result_has_its_own_dtype_and_epilogue(target):
    @kernel.define("(m, n) -> (m), (m), ()", dtypes=[None, "int64", "bool"])
    def peaks(x, top, where, unused):
        for i in kernel.steps(x.shape[0]):
            top[i], where[i] = ops.max(x[i], axis=1), ops.argmax(x[i], axis=1)
        unused[...] = True

    def function(x):
        top, where, _ = peaks(x)
        return ops.exp(top), where * 2

    def reference(x):
        return np.exp(x.max(axis=1)), x.argmax(axis=1) * 2

    agree(function, reference, (("m", "n"), sample(45, 300)), target=target)


def test_a_result_begins_as_zeros(target):
    @kernel.define("(m, k) -> (m), (m + 2)")
    def sums(x, total, shifted):
        for i in kernel.tiles(x.shape[0]):
            for k in kernel.steps(x.shape[1]):
                total[i] += ops.sum(x[i, k], axis=1)
            shifted[i + 1] = x[i, 0]

    def reference(x):
        return x.sum(axis=1), np.pad(x[:, 0], 1)

    agree(sums, reference, (("m", "k"), sample(50, 90)), target=target, launched=3)


def test_a_stencil_reads_a_padded_argument_and_its_own_array(target):
    taps = np.array([1, -2, 3], np.float32)

    @kernel.define("(n + 2) -> (n)")
    def stencil(x, out):
        for i in kernel.tiles(out.shape[0]):
            window = ops.stack([x[i], x[i + 1], x[i.start + 2 : i.stop + 2]], axis=1)
            out[i] = ops.sum(window * taps, axis=1)

    def function(x):
        return stencil(ops.pad(x, [(1, 1)]), n=x.shape[0])

    agree(function, lambda x: np.correlate(x, taps, "same"), (("n",), sample(99)), target=target)


def test_slices_of_a_buffer_can_be_strided_or_halves(target):
    @kernel.define("(n, d) -> (n, d), (n, d)")
    def rotate(x, pairs, halves):
        half = x.shape[1] // 2
        for i in kernel.tiles(x.shape[0]):
            pairs[i, 0::2], pairs[i, 1::2] = -x[i, 1::2], x[i, 0::2]
            halves[i, :half], halves[i, half:] = -x[i][:, half:], x[i, :-half]

    def reference(x):
        pairs = np.stack([-x[:, 1::2], x[:, 0::2]], axis=2).reshape(x.shape)
        return pairs, np.concatenate([-x[:, 3:], x[:, :3]], axis=1)

    agree(rotate, reference, (("n", 6), sample(41, 6)), target=target)


def test_an_index_counts_backwards_divides_and_compares(target):
    @kernel.define("(t, g) -> (t, 2 * g)")
    def suffix_sums(x, out):
        for h in kernel.tiles(out.shape[1], size=1):
            total = kernel.local((), out.dtype)
            for t in kernel.range(x.shape[0]):
                total[...] += ops.where(t == 0, 100.0, x[-1 - t, h.start // 2])
                out[-1 - t, h] = total[...]

    def reference(x):
        x[-1] = 100
        return np.repeat(np.cumsum(x[::-1], axis=0)[::-1], 2, axis=1)

    agree(suffix_sums, reference, (("t", "g"), sample(11, 3)), target=target)


def test_a_read_keeps_its_value_when_the_buffer_changes(target):
    @kernel.define("(n, 8, 8) -> (n, 8, 8)")
    def shuffle(x, out):
        for b in kernel.tiles(x.shape[0], size=1):
            mine = kernel.local((8, 8), x.dtype)
            mine[...] = x[b]
            first = mine[...]
            for _ in kernel.range(2):
                mine[...] = mine[...].T + first
                mine[1:] = mine[:-1]
            mine[...] = mine[...] @ mine[...]
            out[b] = mine[...] + first

    def reference(x):
        mine = x
        for _ in range(2):
            mine = mine.transpose(0, 2, 1) + x
            mine[:, 1:] = mine[:, :-1].copy()
        return mine @ mine + x

    agree(shuffle, reference, sample(3, 8, 8), target=target)


def test_a_softmax_between_two_products_stays_in_the_kernel(target):
    @kernel.define("(b, m, d), (b, n, d) -> (b, m, d)")
    def attend(q, k, out):
        for b, i in kernel.tiles(*q.shape[:2]):
            out[b, i] = ops.softmax(q[b, i] @ k[b].mT, axis=-1) @ k[b]

    def reference(q, k):
        weights = np.exp(q @ k.transpose(0, 2, 1))
        return weights / weights.sum(axis=2, keepdims=True) @ k

    agree(
        attend,
        reference,
        (("b", "m", 8), sample(3, 20, 8)),
        (("b", 12, 8), sample(3, 12, 8)),
        target=target,
    )
    agree(
        attend,
        reference,
        (("b", "m", 8), sample(3, 20, 8)),
        (("b", 12, 8), sample(3, 12, 8)),
        target=target,
        shapes={"m": 20},
    )


def test_a_tile_that_is_never_kept_may_be_of_any_size(target):
    @kernel.define("(m, n) -> (n, m)")
    def transpose(x, out):
        for i, j in kernel.tiles(*x.shape, size=1 << 20):
            out[j, i] = x[i, j].T

    agree(transpose, np.transpose, (("m", "n"), sample(9, 70)), target=target)


def test_a_long_unrolled_chain_does_not_recurse(target):
    def halved(x):
        for _ in range(200):
            x = x * 0.99 + 0.01
        return x

    @kernel.define("(n) -> (n)")
    def chain(x, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = halved(x[i])

    agree(chain, halved, sample(40), target=target)


@kernel.define("(rows, d), (n, bag) -> (n, d)")
def bags(table, ids, out):
    for i, j in kernel.tiles(*out.shape):
        computed = ops.clip(ids[i, 0].astype("int64") * 9, 0, table.shape[0] - 1)
        out[i, j] = ops.sum(table[ids[i], j], axis=1) + table[computed, j]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_argument_can_hold_indices(dtype, target):
    def reference(table, ids):
        return table[ids].sum(axis=1) + table[np.clip(ids[:, 0] * 9, 0, 9)]

    table, ids = sample(10, 7), RNG.integers(-10, 10, (20, 3), dtype)
    model = agree(bags, reference, (("rows", 7), table), (("n", 3), ids), target=target, launched=2)
    ids[7, 1] = 10
    with pytest.raises(rabbet.InputError, match="input 'x1' is out of range"):
        model(table, ids)


def test_a_kernel_runs_in_a_loop_and_under_jit(target):
    @rabbet.jit(**target)
    def power(a):
        def step(count, x):
            return count + 1, matmul(x, a)

        return ops.while_loop(lambda count, _: count < 2, step, (ops.asarray(0), a))[1]

    a = sample(9, 9)
    np.testing.assert_allclose(power(a), a @ a @ a, atol=1e-4)


def test_the_command_line_compares_a_kernel_with_the_interpreter(tmp_path):
    path = tmp_path / "kernel.mlir"
    path.write_text(str(graph_of(matmul, sample(9, 7), sample(7, 5))[0]))
    assert main(["compare", str(path), "--target=cpu"]) == 0


def test_two_calls_share_their_code():
    graph, _ = graph_of(lambda a, b: distances(distances(a, b), b), sample(4, 4), sample(4, 4))
    text = rabbet.lower(graph, to="kernels", target="cpu")
    assert (text.count("rabbet.kernel @distances"), text.count("rabbet.launch")) == (1, 2)


@pytest.mark.parametrize("phase", [None, "rabbet", "linalg", "kernels", "scheduled"])
def test_compilation_resumes_from_text(phase, target):
    inputs = (("n", 3), sample(20, 3)), (("n",), np.abs(sample(20))), (("n", 3), sample(20, 3))
    graph, feed = graph_of(EXAMPLES["n_body_step"], *inputs)
    text = rabbet.lower(graph, to=phase, target=target["target"]) if phase else str(graph)
    resumed, direct = (rabbet.compile(x, **target).run(feed) for x in (text.encode(), graph))
    for name, expected in direct.items():
        np.testing.assert_array_equal(resumed[name], expected)


def test_an_edited_loop_is_checked_again():
    graph, _ = graph_of(distances, sample(5, 7), sample(7, 6))
    text = rabbet.lower(graph, to="kernels", target="cpu")
    with pytest.raises(rabbet.ShapeError, match="must lie within axis 1, of extent 7"):
        rabbet.compile(text.replace("of <7>", "of <8>").encode(), target="cpu")
    with pytest.raises(rabbet.UnsupportedError, match="must write all of a new result"):
        rabbet.compile(text.replace("of <5>", "of <4>").encode(), target="cpu")


def test_an_edited_schedule_takes_effect_or_is_refused(target):
    graph, feed = graph_of(matmul, sample(50, 70), sample(70, 60))
    text = rabbet.lower(graph, to="scheduled", target=target["target"])

    def with_sizes(sizes):
        return rabbet.compile(
            re.sub(r"sizes = \[.*?\]", f"sizes = {sizes}", text).encode(), **target
        )

    np.testing.assert_allclose(
        with_sizes([7, 19, 33])(**feed), np.matmul(*feed.values()), atol=1e-4
    )
    with pytest.raises(rabbet.VerifyError, match="3 of its loops have no step"):
        with_sizes([8, 8])


@pytest.mark.parametrize(
    "seed", [*range(6, 14), *(pytest.param(n, marks=pytest.mark.slow) for n in range(14, 200))]
)
def test_a_random_kernel_agrees_with_the_interpreter(seed, target):
    graph, feeds = random_graph(seed)
    model = rabbet.compile(graph, **target)
    for feed in feeds:
        results = model.run(feed)
        for name, expected in graph.evaluate(feed).items():
            np.testing.assert_array_equal(results[name], expected, err_msg=name)


@pytest.mark.parametrize("length", [1, 2, 38])
def test_ranges_and_arithmetic_on_extents_as_in_python(length, target):
    def steps(x, out, range):
        _, n = None, x.shape[0]
        for t in range(1, n):
            out[t] = out[t - 1] + x[t] / (t + 1) + 0.9**t * n**-0.5
        for t in reversed(range(0, n - 1, 3)):
            for _ in (0, 1):
                out[t] += out[t + 1] * (t * 0.5)
        for t in range(n - 1, 0, -2):
            out[t - 1] -= out[t]

    def reference(x):
        steps(x, out := np.zeros_like(x), range)
        return out

    each = kernel.define("(n) -> (n)")(lambda x, out: steps(x, out, kernel.range))
    agree(each, reference, (("n",), sample(length)), target=target, launched=2)


def test_one_result_for_each_tile_with_clamped_neighbours(target):
    @kernel.define("(n) -> ((n + 15) floordiv 16)")
    def variation(x, out):
        for i in kernel.tiles(x.shape[0], size=16):
            left, right = ops.maximum(i.indices - 1, 0), ops.minimum(i.indices + 1, x.shape[0] - 1)
            out[i.start // 16] = ops.sum(x[right] - x[left]) + ops.where(i.size == 16, 1.0, 0.0)

    def reference(x):
        padded = np.pad(x, 1, "edge")
        return np.add.reduceat(padded[2:] - padded[:-2], [0, 16, 32]) + np.array([1, 1, 0])

    agree(variation, reference, (("n",), sample(40)), target=target, launched=2)


def test_a_long_free_row_fits_a_block(target):
    @kernel.define("(m, n) -> (m, n)")
    def prefix_sums(x, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = ops.cumulative_sum(x[i], axis=1)

    agree(
        prefix_sums,
        lambda x: x.cumsum(1),
        (("m", "n"), sample(2, 5000)),
        target=target,
        tolerance=1e-3,
    )


def test_a_converter_that_calls_a_kernel_is_one_launch_with_its_neighbours(target, monkeypatch):
    monkeypatch.setattr(CONVERTERS, "maps", [{}, *CONVERTERS.maps[1:]])
    rabbet.onnx.converter("acme", "Distances")(lambda a, b: distances(a, b))
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "acme" : 1]>
        g (float[m, 7] a, float[7, n] b) => (float[m, n] y) {
          twice = Add(a, a)  d = acme.Distances(twice, b)  y = Neg(d)
        }""")
    a, b = sample(35, 7), sample(7, 9)
    expected = -np.abs(2 * a[:, :, None] - b).sum(axis=1)
    np.testing.assert_allclose(rabbet.compile(source, **target)(a, b), expected, rtol=1e-5)
    assert launches(source, target) == 1
