"""The random operators: their generator, their distributions, and what a seed promises."""

import math
import pickle

import numpy as np
import pytest
from onnx_helpers import Interpreted, assert_same, parse

import rabbet
import rabbet_runtime
from rabbet._cli.main import main
from rabbet._graph.randomness import philox

COUNT = 40_000
NOISE = parse(
    """g (float[n, 3] x) => (float[n, 3] y, float[n, 3] u) {
        noise = RandomNormalLike(x)  y = Add(x, noise)  u = RandomUniformLike(x) }"""
)
X = {"x": np.zeros((50, 3), np.float32)}


def draw(graph, opset=18, functions="", **inputs):
    return list(Interpreted(parse(graph, opset, functions)).run(inputs).values())


def assert_distributed(values, cdf):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    ranks = (np.arange(values.size) + 0.5) / values.size
    distance = np.abs(cdf(np.sort(values.astype(np.float64), None)) - ranks).max()
    assert distance < 1.95 / math.sqrt(values.size)


def test_philox_gives_the_known_answers():
    graph = rabbet.Graph()
    words = [[0, 2**32 - 1, last] for last in (0x243F6A88, 0x85A308D3, 0x13198A2E)]
    results = philox(*(graph.constant(np.array(word, np.uint64)) for word in words))
    for name, result in zip("ab", results, strict=True):
        graph.output(name, result)
    assert [x.tolist() for x in graph.evaluate().values()] == [
        [0xFF1DAE59, 0x2C3F628B, 0xDD7CE038],
        [0x6CD10DF2, 0xAB4FD7AD, 0xF62A4C12],
    ]


@pytest.mark.parametrize(("element", "dtype"), [(1, "float32"), (10, "float16"), (11, "float64")])
def test_normal_and_uniform_numbers_have_their_distributions(element, dtype):
    normal, uniform = draw(
        f"""g () => (float a, float b) {{
            a = RandomNormal<shape = [{COUNT}], dtype = {element}, mean = 3.0, scale = 2.0>()
            b = RandomUniform<shape = [2, {COUNT // 2}], dtype = {element}, low = -1.0>() }}"""
    )
    assert (normal.dtype, uniform.dtype, uniform.shape) == (dtype, dtype, (2, COUNT // 2))
    assert_distributed(normal, np.vectorize(lambda x: (1 + math.erf((x - 3) / 8**0.5)) / 2))
    assert_distributed(uniform, lambda x: (x + 1) / 2)
    assert uniform.min() >= -1 and uniform.max() < 1
    assert np.abs(np.corrcoef([normal[1:], normal[:-1], uniform.flat[1:]]) - np.eye(3)).max() < 0.02


def test_bernoulli_and_multinomial_have_their_frequencies():
    chances = np.float32([0, 0.2, 0.7, 0, 0.1, 1])
    logits = np.float32([[-np.inf, 1000, 1001, -np.inf], [0, 0, 0, 0]])
    coins, picks = draw(
        f"""g (float[n, 6] p, float[b, c] logits) => (bool coins, int64 picks) {{
            coins = Bernoulli<dtype = 9>(p)
            picks = Multinomial<sample_size = {COUNT}, dtype = 7>(logits) }}""",
        p=np.tile(chances, (COUNT, 1)),
        logits=logits,
    )
    assert (coins.dtype, picks.dtype, picks.shape) == (bool, np.int64, (2, COUNT))
    found = np.concatenate([coins.mean(0), *(np.bincount(p, minlength=4) / COUNT for p in picks)])
    expected = [*chances, 0, 1 / (1 + math.e), 1 / (1 + 1 / math.e), 0, *[0.25] * 4]
    np.testing.assert_allclose(found, expected, rtol=0.04)


def test_multinomial_draws_only_the_classes_at_infinity(target):
    source = "g (float[1, 4] x) => (int32[1, 400] y) { y = Multinomial<sample_size = 400>(x) }"
    model = rabbet.compile(parse(source), seed=0, **target)
    picks = model(np.float32([[1e30, np.inf, 0, np.inf]]))
    np.testing.assert_allclose(np.bincount(picks[0]), [0, 200, 0, 200], rtol=0.2)
    for row in ([0, np.nan, 0, 0], [-np.inf] * 4):
        with pytest.raises(rabbet.InputError, match="a logit above -inf, and no NaN"):
            model(np.float32([row]))


def test_dropout_drops_only_in_training_and_needs_no_specialising():
    source = (
        "g (float[n] x, float r, bool t) => (float[n] y, bool[n] m) { y, m = Dropout(x, r, t) }"
    )
    graph, x = Interpreted(parse(source)).model.to_graph(), np.arange(COUNT, dtype=np.float32)
    y, kept = graph.evaluate({"x": x, "r": np.float32(0.25), "t": True}).values()
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(y, x * kept / 0.75, rtol=1e-6)
    y, kept = graph.evaluate({"x": x, "r": np.float32(0.25), "t": False}).values()
    assert kept.all() and (y == x).all()


def test_every_node_call_of_a_function_and_trip_has_its_own_stream():
    results = draw(
        """g (int64 n, float[3, 2] x) => (float a, float b, float c, float d, float e, float f) {
            a = local.F(x)  b = local.F(x)
            c = RandomUniformLike<seed = 1.0, dtype = 11>(x)
            d = RandomUniformLike<seed = 1.0, dtype = 11>(x)
            e = Loop<body = outer (int64 i, bool on) => (bool on, float rows) {
                rows = Scan<num_scan_inputs = 1, body = inner (float[2] row) => (float r) {
                    r = local.F(row) }>(x) }>(n, "")
            items = SplitToSequence(x)
            mapped = SequenceMap<body = each (float item) => (float r) { r = local.F(item) }>(items)
            f = ConcatFromSequence<axis = 0>(mapped) }""",
        functions="""<domain: "local", opset_import: ["" : 18]>
            F (x) => (y) { y = RandomUniformLike<dtype = 11>(x) }""",
        n=np.int64(34),
        x=np.zeros((3, 2), np.float32),
    )
    values = np.concatenate(results, None)
    assert np.unique(values).size == values.size == 39 * 6


def test_a_loop_that_stops_by_chance_stacks_the_numbers_that_stopped_it(target):
    model = parse(
        """g (bool start) => (float[n] draws) <float limit = {0.9}> {
            draws = Loop<body = trip (int64 i, bool on) => (bool more, float u) {
                u = RandomUniformLike(limit)  more = Less(u, limit) }>("", start) }"""
    )
    compiled = rabbet.compile(model, seed=0, **target)
    runs = [compiled(np.array(True)) for _ in range(5)]
    assert all((draws[:-1] < 0.9).all() and draws[-1] >= 0.9 for draws in runs)
    assert np.unique(np.concatenate(runs)).size == sum(map(len, runs)) > 5


def test_a_seed_gives_the_same_series_of_calls_everywhere(target, tmp_path):
    model = rabbet.compile(NOISE, seed=0, **target)
    assert [spec.name for spec in model.inputs] == ["x"]
    first, second = model.run(X), model.run(X)
    assert (first["u"] != second["u"]).all()
    expected = Interpreted(NOISE).run(X)
    assert_same(first, expected)
    assert (first["u"] == expected["u"]).all()

    model.save(tmp_path / "noise.rabbet")
    options = {"device": target.get("device"), "seed": 0}
    loaded = [
        load(tmp_path / "noise.rabbet", **options) for load in (rabbet.load, rabbet_runtime.load)
    ]
    copies = pickle.loads(pickle.dumps([model, *loaded]))
    model.reseed(0)
    for again in (model, *loaded, *copies):
        assert_same(again.run(X), first, 0, 0)
        with pytest.raises(rabbet.InputError, match="'x'"):
            again(np.zeros((2, 2), np.float32))
        assert_same(again.run(X), second, 0, 0)
    for seed in (1, None, None):
        model.reseed(seed)
        first, before = model.run(X), first
        assert (first["u"] != before["u"]).any()


def test_the_programs_of_a_model_that_specialises_share_one_count_of_calls():
    source = "g (float[n] x, float[m] z) => (float y) { s = Add(x, z)  y = RandomUniformLike(s) }"
    model, x = rabbet.compile(parse(source), seed=3), np.zeros(8, np.float32)
    mixed = [model(x, x), model(x, x[:1]), model(x, x)]
    model.reseed(3)
    np.testing.assert_array_equal(mixed, [model(x, x) for _ in mixed])


def test_a_nodes_own_seed_takes_the_place_of_the_callers():
    source = "g () => (float[8] y) {{ y = RandomUniform<shape = [8], seed = {}>() }}".format
    model = rabbet.compile(parse(source(5.0)))
    first, second = model(), model()
    model.reseed(1)
    assert (model() == first).all() and (first != second).all()
    assert (draw(source(5.0))[0] == first).all() and (draw(source(6.0))[0] != first).all()


def test_the_command_line_seeds_the_model(tmp_path, capsys):
    path = tmp_path / "noise.onnx"
    path.write_bytes(NOISE.SerializeToString())
    np.savez(tmp_path / "in.npz", **X)
    flags = [str(path), "--seed", "9", "--inputs", str(tmp_path / "in.npz")]
    assert main(["run", *flags, "-o", str(tmp_path / "out.npz")]) == 0
    assert_same(dict(np.load(tmp_path / "out.npz")), rabbet.compile(path, seed=9).run(X), 0, 0)
    assert main(["compare", *flags]) == 0, capsys.readouterr().out


def test_bad_seeds_and_types_are_refused():
    with pytest.raises(rabbet.InputError, match="seed must be an integer"):
        rabbet.compile(NOISE, seed=1.5)
    with pytest.raises(rabbet.DTypeError, match="draws floats, not int64"):
        draw("g (int64[1] x) => (float y) { y = RandomNormalLike(x) }", x=[1])
