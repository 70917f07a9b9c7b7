"""A mistake in a kernel raises at its own line, which each test marks with `# here`."""

import inspect
import pickle
import types
from contextlib import contextmanager

import numpy as np
import pytest

import rabbet
from rabbet import kernel, ops


@contextmanager
def refused(kind, words):
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back.f_back)
    (line,) = (first + number for number, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(kind, match=words) as caught:
        yield
    assert f"{__file__}:{line}" in str(pickle.loads(pickle.dumps(caught.value)))


def traced(body, *shapes, signature="(n) -> (n)", **options):
    graph = rabbet.Graph()
    inputs = [graph.input(f"x{number}", shape) for number, shape in enumerate(shapes or [("n",)])]
    graph.output("y", kernel.define(signature, **options)(body)(*inputs))
    return graph


@kernel.define("(m, k), (k, n) -> (m, n)")
def product(a, b, out):
    for i, j in kernel.tiles(*out.shape):
        out[i, j] = a[i] @ b[:, j]


@pytest.mark.parametrize("shape", [(4, 5), ("j", 5), (3,), (3, 5, 1)])
def test_a_call_that_breaks_the_signature(shape):
    graph = rabbet.Graph()
    a, b = graph.input("a", (2, 3)), graph.input("b", shape)
    before = str(graph)
    with refused(rabbet.ShapeError, r"`b` has the shape .* needs \(3, "):
        product(a, b)  # here
    assert str(graph) == before


def test_a_call_with_too_few_arguments():
    with refused(rabbet.VerifyError, "Pass a, b"):
        product(rabbet.Graph().input("a", (2, 3)))  # here


@pytest.mark.parametrize(
    ("signature", "options", "words"),
    [
        ("n -> n", {}, "not a signature"),
        ("(n -> (n)", {}, "not a signature"),
        ("(n), (n) -> (n)", {}, "takes 2 buffers"),
        ("(n)", {}, "a result or an update"),
        ("(n) -> (n)", {"updates": "out"}, "updates is 'out'"),
        ("(n) -> (n)", {"dtypes": ["int8", "int8"]}, "2 entries"),
    ],
)
def test_a_bad_definition(signature, options, words):
    with refused(rabbet.VerifyError, words):
        kernel.define(signature, **options)(lambda x, out: None)  # here


@pytest.mark.parametrize("extent", ["n", 64])
@pytest.mark.parametrize("size", [None, 1, 16, 24])
@pytest.mark.parametrize("shift", [1, -1])
def test_an_index_that_is_certain_to_be_out_of_range(extent, size, shift):
    def body(x, out):
        for i in kernel.tiles(x.shape[0], size=size):
            out[i] = x[i + shift]  # here

    with refused(rabbet.ShapeError, "must lie within axis 0"):
        traced(body, (extent,))


def test_an_index_that_depends_on_sizes_is_checked_on_each_call(target):
    def body(x, y, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = x[i] + y[i]  # here

    graph = traced(body, ("n",), ("m",), signature="(n), (m) -> (n)")
    model, ones = rabbet.compile(graph, **target), np.ones(50, np.float32)
    for run in (graph.evaluate, model.run):
        assert run({"x0": ones[:40], "x1": ones})["y"].tolist() == [2] * 40
        assert run({"x0": ones[:0], "x1": ones[:0]})["y"].size == 0
        with refused(rabbet.InputError, "must lie within axis 0"):
            run({"x0": ones, "x1": ones[:49]})


def test_an_index_that_cannot_be_bounded():
    def body(x, out):
        for t in kernel.range(x.shape[0]):
            out[t] = x[t * t]  # here

    with refused(rabbet.ShapeError, "cannot be shown"):
        traced(body)


def test_a_computed_index_must_be_clipped():
    def body(x, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = x[x[i].astype("int64")]  # here

    with refused(rabbet.UnsupportedError, r"ops\.clip"):
        rabbet.compile(traced(body), target="cpu")


@pytest.mark.parametrize(
    "index", [lambda i, j: (i, 0), lambda i, j: (0, j), lambda i, j: (i.start // 2, j.start)]
)
def test_parallel_tiles_that_store_to_one_element(index):
    def body(x, out):
        for i, j in kernel.tiles(*x.shape):
            out[index(i, j)] = ops.sum(x[i, j])  # here

    with refused(rabbet.VerifyError, "two parallel tiles may store to one element"):
        traced(body, ("m", "n"), signature="(m, n) -> (m, n)")


def test_parallel_tiles_that_overlap():
    def body(x, out):
        for i in kernel.tiles(x.shape[0], size=8):
            out[i] = x[i]
            out[i + 1] = x[i]  # here

    with refused(rabbet.VerifyError, "may store to one element"):
        traced(body, signature="(n) -> (n + 1)")


def test_a_tile_that_reads_what_another_stores():
    def body(x):
        for i in kernel.tiles(x.shape[0] - 1):
            before = x[i]  # here
            x[i + 1] = before

    with refused(rabbet.VerifyError, "may read and store one element"):
        traced(body, signature="(n)", updates="x")


def test_a_local_that_parallel_tiles_share():
    def body(x, out):
        total = kernel.local(())
        for i in kernel.tiles(x.shape[0]):
            total[...] += ops.sum(x[i])  # here
        out[...] = total[...]

    with refused(rabbet.VerifyError, "two parallel tiles"):
        traced(body, signature="(n) -> ()")


def test_work_that_waits_for_all_parallel_tiles():
    def body(x, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = x[i]
        out[0] = 1  # here

    with refused(rabbet.VerifyError, "outside the kernel's parallel tiles"):
        traced(body)


def test_a_tile_too_large_for_the_target(target):
    def body(x, out):
        for i, j in kernel.tiles(*x.shape, size=16384):
            total = kernel.local((i.size, j.size))  # here
            total[...] = x[i, j]
            out[i, j] = total[...]

    with refused(rabbet.ShapeError, "too large for the target: .* bytes"):
        rabbet.compile(traced(body, ("m", "n"), signature="(m, n) -> (m, n)"), **target)


def test_a_gpu_checks_a_free_dimension_against_its_shared_memory():
    def body(x, out):
        row = kernel.local(x.shape)
        row[...] = x[...]
        out[...] = ops.flip(row[...])

    x = np.arange(20_000, dtype=np.float32)
    np.testing.assert_array_equal(rabbet.compile(traced(body), target="cpu")(x), x[::-1])
    model = rabbet.compile(traced(body), target="cuda", device="sim")
    np.testing.assert_array_equal(model(x[:16_384]), x[16_383::-1])
    with pytest.raises(rabbet.InputError, match="whose extent n is at most 16384"):
        model(x)


def test_a_tensor_that_is_rebound_in_a_loop():
    def body(x, out):
        total = ops.zeros(())
        for t in kernel.range(x.shape[0]):  # here
            total = total + x[t]
            out[t] = total

    with refused(rabbet.VerifyError, "`total` is given a new value.*kernel.local"):
        traced(body)


def test_a_number_that_is_rebound_in_a_loop():
    def body(x, out):
        scale = 1.0
        for t in kernel.range(x.shape[0]):  # here
            out[t] = x[t] * scale
            scale /= 2

    with refused(rabbet.VerifyError, "`scale` is given a new value"):
        traced(body)


def test_an_entry_that_is_rebound_in_a_loop():
    def body(x, out):
        state = types.SimpleNamespace(totals=[ops.zeros(())])
        for t in kernel.range(x.shape[0]):  # here
            state.totals[0] += x[t]
            out[t] = state.totals[0]

    with refused(rabbet.VerifyError, r"`state.totals\[0\]` is given a new value"):
        traced(body)


def test_a_list_that_grows_in_a_loop_and_is_read_there():
    def body(x, out):
        history = [ops.zeros(())]
        for t in kernel.range(x.shape[0]):  # here
            history.append(history[-1] + x[t])
            out[t] = history[-1]

    with refused(rabbet.VerifyError, "`history.*` is given a new value"):
        traced(body)


def test_names_from_an_earlier_loop_are_free():
    def body(x, out):
        for _ in range(2):
            i = x.shape[0]
            for i in kernel.steps(i):  # noqa: B020
                piece, size = [x[i]], i.size
                out[i] += piece[0][:size]

    assert traced(body).evaluate({"x0": np.ones(3, np.float32)})["y"].tolist() == [2, 2, 2]


def test_a_tensor_that_is_used_after_its_loop():
    def body(x, out):
        for t in kernel.range(x.shape[0]):
            last = x[t]
        out[...] = last  # here

    with refused(rabbet.VerifyError, "belongs to another branch, loop"):
        traced(body)


@pytest.mark.parametrize("test", [lambda t: t == 0, lambda t: t % 2 != 1, lambda t: t])
def test_python_cannot_branch_on_an_index(test):
    def body(x, out):
        for t in kernel.range(x.shape[0]):
            if test(t):  # here
                out[t] = x[t]

    with refused(rabbet.VerifyError, "Python cannot branch on it"):
        traced(body)


def test_tiles_cannot_be_compared():
    def body(x, out):
        for i, j in kernel.steps(*x.shape * 2):
            out[i] = i == j  # here

    with refused(rabbet.VerifyError, "cannot be compared"):
        traced(body)


def test_a_loop_that_is_left_early():
    def body(x, out):
        for i in kernel.steps(x.shape[0]):  # here
            out[i] = x[i]
            break

    with refused(rabbet.VerifyError, "break or return"):
        traced(body)


def test_a_loop_that_is_enumerated():
    def body(x, out):
        for number, i in enumerate(kernel.steps(x.shape[0])):  # here
            out[i] = number

    with refused(rabbet.VerifyError, "plain `for`"):
        traced(body)


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        (lambda x, i: x[i].astype("float16"), rabbet.DTypeError, "the buffer holds f32"),
        (lambda x, i: x[...], rabbet.ShapeError, "broadcast"),
        (lambda x, i: x, rabbet.VerifyError, "is memory, not a tensor"),
    ],
)
def test_a_store_that_does_not_fit(value, kind, words):
    def body(x, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = value(x, i)  # here

    with refused(kind, words):
        traced(body)


def test_a_store_to_an_argument_that_is_not_updated():
    def body(x, out):
        x[0] = 1  # here

    with refused(rabbet.VerifyError, "read-only.*updates"):
        traced(body)


def test_an_op_that_no_tile_can_do():
    def body(x, out):
        out[...] = ops.sort(x[...])  # here

    with refused(rabbet.UnsupportedError, "cannot be computed on a tile"):
        traced(body)


def test_a_loop_outside_a_kernel():
    with refused(rabbet.VerifyError, "outside any kernel"):
        for _ in kernel.tiles(4):  # here
            pass


def test_check_passes_a_right_kernel():
    assert kernel.check(product, np.matmul, shapes={"k": 5}, dtypes="float16") is None


def test_check_finds_a_fault_at_an_edge():
    @kernel.define("(n) -> ()")
    def mean(x, out):
        total = kernel.local(())
        for k in kernel.steps(x.shape[0], size=16):
            total[...] += ops.mean(x[k])
        out[...] = total[...] / ((x.shape[0] + 15) // 16)  # here

    with refused(kernel.CheckError, "mean on the interpreter, at n=17: result 0 differs"):
        kernel.check(mean, np.mean)


def test_check_runs_the_targets_own_tiles():
    @kernel.define("(n) -> (n)")
    def counts_on_a_size(x, out):
        for i in kernel.tiles(x.shape[0]):
            out[i] = ops.arange(i.size).astype(x.dtype)  # here

    with refused(kernel.CheckError, "on (cpu|sim), at n="):
        kernel.check(counts_on_a_size, lambda x: np.arange(len(x)) % 37)


def test_a_result_that_is_rebound_and_not_stored_to():
    def body(x, out):
        out = x[...] + 1  # noqa: F841

    with pytest.raises(rabbet.VerifyError, match="rebinds `out`, and never stores"):
        traced(body)


@pytest.mark.parametrize(
    "question",
    [
        lambda i, n: i.size == 16,
        lambda i, n: n == 40,
        lambda i, n: i.start in {0, 1},
        lambda i, n: i.start == np.int64(0),
    ],
)
def test_python_cannot_branch_on_what_has_no_value_yet(question):
    def body(x, out):
        for i in kernel.tiles(x.shape[0], size=16):
            out[i] = x[i] if question(i, x.shape[0]) else -x[i]

    with pytest.raises(rabbet.Error, match="Python"):
        traced(body)


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0

    def add(self, x):
        self.total += x


def in_a_closure():
    total = 0

    def add(x):
        nonlocal total
        total += x

    return add


def counting():
    counts = []
    return types.MethodType(lambda self, _: self.append(1), counts)


@pytest.mark.parametrize("make", [lambda: Slotted().add, in_a_closure, counting])
def test_state_that_a_helper_changes_in_a_loop(make):
    def body(x, out):
        add = make()
        for t in kernel.range(x.shape[0]):
            add(x[t])
            out[t] = x[t]

    with pytest.raises(rabbet.VerifyError, match="is given a new value"):
        traced(body)


def test_a_check_reaches_past_a_large_tile():
    @kernel.define("(n) -> (n)")
    def forgets_the_carry(x, out):
        for i in kernel.tiles(x.shape[0], size=512):
            out[i] = ops.cumulative_sum(x[i])

    with pytest.raises(kernel.CheckError, match="n=1025"):
        kernel.check(forgets_the_carry, np.cumsum, on=())
