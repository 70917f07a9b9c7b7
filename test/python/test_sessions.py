"""Sessions, against the reference interpreter with the state carried by hand."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from plans import rewrites

import rabbet
import rabbet_runtime
from rabbet import ops
from rabbet._cli.main import main
from rabbet._cli.work import work_of
from rabbet._driver.model import general_program
from rabbet_runtime.extent import symbols
from rabbet_runtime.model import executor_of
from rabbet_runtime.program import walk

RNG = np.random.default_rng(0)
WORDS, HEADS, KEY_HEADS, DEPTH = 160, 4, 2, 32
WIDTH = HEADS * DEPTH


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def decoder(update, cache_length="past", layers=2):
    """`update(graph, past, new)` gives the next cache, and the part of it that is attended to."""
    g = rabbet.Graph()
    ids = g.input("ids", ("batch", "new"), "int64")
    batch, new = ids.shape
    x = g.constant(normal(WORDS, WIDTH))[ids]

    def heads(count):
        y = x @ g.constant(normal(WIDTH, count * DEPTH) / 12)
        return ops.permute_dims(y.reshape(batch, new, count, DEPTH), (0, 2, 1, 3))

    extras = update(g)
    for layer in range(layers):
        caches = []
        for kind in ("key", "value"):
            past = g.input(f"past.{layer}.{kind}", ("batch", KEY_HEADS, cache_length, DEPTH))
            caches.append(extras.write(past, heads(KEY_HEADS)))
            g.output(f"present.{layer}.{kind}", caches[-1])
        y = extras.attend(heads(HEADS), *caches)
        x = x + ops.permute_dims(y, (0, 2, 1, 3)).reshape(batch, new, WIDTH)
    # This look-up can fail after every update has been made.
    g.output("y", x * g.constant(np.ones(2, np.float32))[g.input("late", (), "int64")])
    return g


class Growing:
    def __init__(self, graph):
        pass

    def write(self, past, new):
        return ops.concat([past, new], axis=2)

    def attend(self, q, k, v):
        return ops.attention(q, k, v, causal=True)


class Sliding(Growing):
    def write(self, past, new):
        return super().write(past, new)[:, :, -6:]

    def attend(self, q, k, v):
        return ops.attention(q, k, v)


class Static:
    def __init__(self, graph):
        self.graph, start = graph, graph.input("past.count", (), "int64")
        with graph:
            self.positions = start + ops.arange("new")
        graph.output("present.count", start + self.positions.shape[0])

    def write(self, past, new):
        return past.at[:, :, self.positions].set(new)

    def attend(self, q, k, v):
        with self.graph:
            return ops.attention(q, k, v, ops.arange(k.shape[2]) <= self.positions[:, None])


class PaddedThenWritten(Static):
    def write(self, past, new):
        return super().write(ops.pad(past, [(0, 0), (0, 0), (0, new.shape[2]), (0, 0)]), new)


GRAPHS = {
    "growing": decoder(Growing),
    "sliding": decoder(Sliding),
    "static": decoder(Static, cache_length=160),
    "padded": decoder(PaddedThenWritten),
}


@pytest.fixture(scope="module")
def compiled(target):
    models = {}

    def model(name, **options):
        key = name, *options.items()
        if key not in models:
            models[key] = rabbet.compile(GRAPHS[name], state="auto", **target, **options)
        return models[key]

    return model


def step(count, batch=2, late=0):
    return {"ids": RNG.integers(0, WORDS, (batch, count)), "late": late}


class ByHand:
    def __init__(self, name, batch=2):
        self.graph = GRAPHS[name]
        shape = (batch, KEY_HEADS, 160 if name == "static" else 0, DEPTH)
        self.state = {"past.count": np.int64(0)} if name in ("static", "padded") else {}
        names = (f"past.{layer}.{kind}" for layer in range(2) for kind in ("key", "value"))
        self.state |= {name: np.zeros(shape, np.float32) for name in names}

    def run(self, inputs):
        outputs = self.graph.evaluate(inputs | self.state)
        self.state = {name: outputs[name.replace("past", "present")] for name in self.state}
        return outputs["y"]


def assert_alike(given, expected, tolerance=2e-4):
    assert list(given) == list(expected)
    for name, array in expected.items():
        assert given[name].dtype == array.dtype
        np.testing.assert_allclose(given[name], array, atol=tolerance, strict=True)


def follow(session, hand, *counts, tolerance=2e-4):
    for count in counts:
        inputs = step(count)
        assert_alike(session.run(inputs), {"y": hand.run(inputs)}, tolerance)
    assert_alike(session.state(), hand.state, tolerance)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_session_carries_the_state(compiled, name):
    """The long step outgrows the first buffers."""
    follow(compiled(name).session(), ByHand(name), 5, 1, 1, 2, 135, 1, 1)


@pytest.mark.parametrize("name", ["growing", "static", "padded"])
def test_a_step_writes_no_whole_cache(compiled, name):
    program = general_program(compiled(name))

    def is_cache(shape):
        is_long = any(symbols(n) - {"batch", "new"} for n in shape) or 160 in shape
        return is_long and shape[-1] == DEPTH and "changed" not in str(shape)

    assert not rewrites(program, program.plan, is_cache)
    used = {program.buffers[b] for launch in program.launches for b in launch.operands}
    caches = [state for state in program.state if program.inputs[state.input].dtype == "float32"]
    assert len(caches) == 4 and all(state.buffer is not None for state in caches)
    assert not {s.input for s in caches} & {b.index for b in used if b.space == "input"}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_failed_call_changes_nothing(compiled, name):
    session, hand = compiled(name).session(), ByHand(name)
    with pytest.raises(rabbet.InputError, match="out of range"):
        session.run(step(3, batch=3, late=2))  # It must not settle the batch.
    follow(session, hand, 4, 1)
    before = session.state()
    for bad in (step(2, late=2), step(140, late=2), step(1, batch=3), {"ids": [[1], [2]]}):
        with pytest.raises(rabbet.InputError):
            session.run(bad)
        assert_alike(session.state(), before, 0)
    follow(session, hand, 1, 1, 3)


@pytest.mark.parametrize("name", ["growing", "sliding", "padded"])
@pytest.mark.parametrize("granted", [0, 1, 5])
def test_running_out_of_memory_changes_nothing(compiled, name, granted, monkeypatch):
    executor = executor_of(compiled(name)._placed)
    allocate, left = executor.allocate, [np.inf]

    def rationed(size):
        left[0] -= 1
        if left[0] < 0:
            raise rabbet.DeviceError("out of memory")
        return allocate(size)

    monkeypatch.setattr(executor, "allocate", rationed)
    session, hand = compiled(name).session(), ByHand(name)
    follow(session, hand, 1, 1)
    left[0] = granted % 4 if name != "padded" else granted
    with pytest.raises(rabbet.DeviceError, match="out of memory"):
        session.run(step(135))
    left[0] = np.inf
    follow(session, hand, 1, 135, 1)


@pytest.mark.parametrize("name", GRAPHS)
def test_copies_go_their_own_ways(compiled, name):
    session, hand = compiled(name).session(), ByHand(name)
    follow(session.copy(), copy.copy(hand), 1)
    follow(session, hand, 3, 1, 1)
    for other in (session.copy(), copy.copy(session), compiled(name).session(session.state())):
        follow(other, copy.copy(hand), 2, 1)
    follow(session, hand, 1)
    session.reset()
    follow(session, ByHand(name), 2)


@pytest.mark.parametrize("name", ["growing", "sliding", "padded"])
def test_truncate_keeps_the_first_positions(compiled, name):
    session, hand = compiled(name).session(), ByHand(name)
    session.truncate(0)
    follow(session, hand, 4, 1)
    for length in (-1, 6, 2.0):
        with pytest.raises(rabbet.InputError, match="truncate"):
            session.truncate(length)
    session.truncate(3)
    hand.state = {key: x[:, :, :3] if x.ndim else x for key, x in hand.state.items()}
    follow(session, hand, *([] if name == "padded" else [1, 2]))


@pytest.mark.parametrize("name", GRAPHS)
def test_the_model_still_takes_and_returns_everything(compiled, name):
    model, hand = compiled(name), ByHand(name)
    hand.run(step(3))
    inputs = step(2) | hand.state
    expected = GRAPHS[name].evaluate(inputs)
    assert {spec.name for spec in model.inputs} == set(inputs)
    assert [spec.name for spec in model.outputs] == list(expected)
    assert_alike(model.run(inputs), expected)
    on_device = model.run_on_device(inputs)
    assert_alike({key: x.numpy() for key, x in on_device.items()}, expected)
    more = step(1) | {key: on_device[key.replace("past", "present")] for key in hand.state}
    assert_alike(
        model.run(more), GRAPHS[name].evaluate({k: np.asarray(x) for k, x in more.items()})
    )


@pytest.mark.parametrize("name", ["growing", "static"])
def test_a_saved_program_keeps_its_state(compiled, name, target, tmp_path):
    compiled(name).save(tmp_path / "saved.rabbet")
    for load in (rabbet.load, rabbet_runtime.load):
        model = load(tmp_path / "saved.rabbet", device=target.get("device"))
        follow(pickle.loads(pickle.dumps(model)).session(), ByHand(name), 2, 1)


@pytest.mark.parametrize("phase", ["rabbet", "linalg", "kernels", "scheduled", "plan"])
def test_each_phase_keeps_the_state(phase, target):
    text = rabbet.lower(GRAPHS["padded"], phase, state="auto", **target).encode()
    follow(rabbet.compile(text, **target).session(), ByHand("padded"), 2, 1)
    with pytest.raises(rabbet.OptionError, match="declares its state already"):
        rabbet.compile(text, state="auto", **target)


def test_state_can_be_given_to_a_lowered_module():
    text = rabbet.lower(GRAPHS["growing"], "linalg", target="cpu").encode()
    follow(rabbet.compile(text, state="auto", target="cpu").session(), ByHand("growing"), 2, 1)


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"precision": "float16"}], ids=str)
def test_a_narrow_model_has_a_half_cache(compiled, options):
    model = compiled("growing", **options)
    program = general_program(model)
    assert {program.inputs[state.buffer].dtype for state in program.state} == {"float16"}
    session = model.session()
    follow(session, ByHand("growing"), 3, 1, 1, tolerance=0.2)
    with pytest.raises(rabbet.InputError, match="float16, which cannot hold"):
        model.session({"past.0.key": session.state()["past.0.key"] + 1e6})


def test_a_log_keeps_its_dtype_and_its_old_rows_can_be_read(target):
    g = rabbet.Graph()
    log, x = g.input("log", (3, "length")), g.input("x", (3, "count"))
    longer = ops.concat([log, x, -x], axis=1)
    g.output("longer", longer)
    g.output("y", ops.sum(longer**2, axis=1) + ops.sum(log, axis=1))
    session = rabbet.compile(g, state={"log": "longer"}, weights="int4", **target).session()
    kept = np.zeros((3, 0), np.float32)
    for count in (2, 0, 3):
        inputs = {"x": normal(3, count)}
        expected = g.evaluate(inputs | {"log": kept})
        kept = expected.pop("longer")
        assert_alike(session.run(inputs), expected)
    assert_alike(session.state(), {"log": kept}, 0)


UPDATES = {
    "two appends": lambda log, x, i: ops.concat([ops.concat([log, x]), x + log[i]]),
    "a scatter, then an append": lambda log, x, i: ops.concat([log.at[i].add(x[0]), x]),
}
READS = {
    "a branch": lambda old, new, i: ops.cond(i > 0, lambda: new[i], lambda: old[0]),
    "a loop": lambda old, new, i: ops.while_loop(
        lambda j, _: j < i, lambda j, total: (j + 1, total + new[j]), (0, old[0])
    )[1],
}


@pytest.mark.parametrize(("update", "read"), list(zip(UPDATES, READS, strict=True)))
def test_chains_of_updates_and_reads_in_regions_copy_nothing(update, read, target):
    g = rabbet.Graph()
    log, x, i = g.input("past", ("p", 3)), g.input("x", (1, 3)), g.input("i", (), "int64")
    longer = UPDATES[update](log, x, i)
    g.output("present", longer)
    g.output("y", READS[read](log, longer, i))
    model, kept = rabbet.compile(g, state="auto", **target), normal(3, 3)
    program = general_program(model)
    assert not rewrites(program, walk(program.plan), lambda s: s and "p" in symbols(s[0]))
    session = model.session({"past": kept})
    for position in (2, 0, 3, 1):
        inputs = {"x": normal(1, 3), "i": np.int64(position)}
        expected = g.evaluate(inputs | {"past": kept})
        kept = expected.pop("present")
        assert_alike(session.run(inputs), expected)
    assert_alike(session.state(), {"past": kept})


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int4"])
def test_a_narrow_state_is_appended_to(dtype, target):
    g = rabbet.Graph()
    seen = ops.concat([g.input("past", ("p", 3), dtype), g.input("x", ("n", 3)).astype(dtype)])
    g.output("present", seen)
    g.output("y", seen.astype("float32"))
    session = rabbet.compile(g, state="auto", **target).session()
    x = np.arange(-6, 6, dtype=np.float32).reshape(4, 3)
    session.run({"x": x[:1]})
    np.testing.assert_array_equal(session.run({"x": x[1:]})["y"], x)


@pytest.mark.parametrize("kept", [slice(None), slice(-4, None)], ids=["all", "a window"])
def test_a_growing_state_starts_empty_though_an_input_has_its_length(kept):
    g = rabbet.Graph()
    past, mask = g.input("past", ("p",)), g.input("mask", ("p",))
    g.output("present", ops.concat([past, g.input("x", ("n",))])[kept])
    g.output("y", ops.sum(past * mask))
    session = rabbet.compile(g, state="auto", target="cpu").session()
    with pytest.raises(rabbet.InputError, match="p = 0"):
        session.run({"x": normal(2), "mask": normal(3)})
    session.run({"x": np.float32([1, 2]), "mask": normal(0)})
    assert session.run({"x": normal(1), "mask": np.float32([10, 100])})["y"] == 210


def recurrence(length="n"):
    g = rabbet.Graph()
    h, memory, x = (
        g.input("past_h", ("batch", 4)),
        g.input("past_m", (length,)),
        g.input("x", ("batch", 4)),
    )
    g.output("present_h", h * 2 + x)
    g.output("present_m", memory)
    g.output("y", h + ops.sum(memory))
    return g


def test_initial_state_is_checked_and_reset_returns_to_it(target):
    model, ones = rabbet.compile(recurrence(), state="auto", **target), np.ones((1, 4), np.float32)
    with pytest.raises(rabbet.InputError, match="no input says what 'n' is"):
        model.session().run({"x": ones})
    for initial in ({"x": ones}, {"past_h": ones[0]}, {"past_h": "text"}, [ones]):
        with pytest.raises(rabbet.InputError):
            model.session(initial)
    memory = np.float32([1, 2])
    session = model.session(initial={"past_m": memory})
    memory[:] = 0
    for _ in range(2):
        assert [session.run({"x": ones})["y"][0, 0] for _ in range(4)] == [3, 4, 6, 10]
        session.reset()
    with pytest.raises(rabbet.InputError, match="no state of this model grows"):
        session.truncate(0)
    with pytest.raises(rabbet.InputError, match="unknown input 'past_h'"):
        session.run({"x": ones, "past_h": ones})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nobody": "y"}, "no input 'nobody'"),
        ({"x": "nobody"}, "no output 'nobody'"),
        ({"past_m": "y"}, "cannot feed"),
        ({"x": "y", "past_h": "y"}, "feeds both"),
        ("yes", "must be 'auto'"),
        ({"x": 0}, "must be 'auto'"),
    ],
)
def test_wrong_pairs_are_refused(state, message):
    with pytest.raises(rabbet.OptionError, match=message):
        rabbet.compile(recurrence(), state=state, target="cpu")


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 20]>' + text)


def test_a_model_without_state_says_so():
    source = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(rabbet.OptionError, match="finds no input past"):
        rabbet.compile(source, state="auto", target="cpu")
    with pytest.raises(rabbet.InputError, match="has no state"):
        rabbet.compile(source, target="cpu").session()


def test_a_call_that_breaks_an_assumption_is_specialised(target):
    source = parsed("""g (float[n] x, float[m] past) => (float[k] present, float[2] y) {
        present = Concat<axis=0>(past, x)
        start = Constant<value_ints=[0]>()
        stop = Constant<value_ints=[3]>()
        y = Slice(present, start, stop) }""")
    session = rabbet.compile(source, state="auto", **target).session()
    found = [session.run({"x": np.float32([n])})["y"].tolist() for n in range(5)]
    assert found == [[0], [0, 1], [0, 1, 2], [0, 1, 2], [0, 1, 2]]


def test_an_empty_placeholder_leaves_its_state_as_it_was(target):
    source = parsed("""g (float[b,n] x, bool again, float[b,m] past, float[b,p] past2)
        => (float[] present, float[] y, float[] present2) {
        present2 = Concat<axis = 1>(past2, x)
        present, y = If(again) <
            then_branch = t () => (float[] none, float[] kept) {
                none = Constant<value = float[0,1] {}>() kept = Neg(past) },
            else_branch = e () => (float[] made, float[] same) { made = Abs(x) same = Neg(made) }>
        }""")
    session = rabbet.compile(source, state="auto", **target).session()
    for again, x, y in [(0, 1, 1), (1, 2, 1), (1, 3, 1), (1, 4, 1), (0, 5, 5), (1, 6, 5)]:
        inputs = {"x": np.full((2, 3), x, np.float32), "again": np.array(bool(again))}
        assert session.run(inputs)["y"].tolist() == [[-y] * 3] * 2
        session = session.copy() if x == 3 else session


def test_a_state_can_become_empty():
    g = rabbet.Graph()
    g.output("present", g.input("past", ("tracks", 2))[g.input("keep", ("tracks",), "bool")])
    session = rabbet.compile(g, state="auto", target="cpu").session({"past": normal(3, 2)})
    session.run({"keep": np.zeros(3, bool)})
    assert session.state()["past"].shape == (0, 2)


def test_a_batch_that_changes_does_not_hold_positions():
    g = rabbet.Graph()
    beams = g.input("past", ("b", "p"))[g.input("parents", ("k",), "int64")]
    x = g.input("x", ("k", 1))
    g.output("present", ops.concat([beams, x], axis=1))
    g.output("present_sum", (g.input("past_sum", ("k", 1)) + x)[:64])
    session = rabbet.compile(g, state="auto", target="cpu").session({"past": np.ones((1, 2), "f")})
    session.run({"parents": np.zeros(3, np.int64), "x": (step := normal(3, 1))})
    session.truncate(1)
    assert_alike(session.state(), {"past": np.ones((3, 1), "f"), "past_sum": step})


def test_the_tools_know_of_a_half_cache_that_is_written_in_place(tmp_path, capsys):
    g = rabbet.Graph()
    x = g.input("x", (1, 2, 1, 8))
    seen = ops.concat([g.input("past", (1, 2, "p", 8)), x], axis=2)
    g.output("y", ops.attention(x, seen, seen))
    g.output("present", seen)
    path = tmp_path / "model.mlir"
    path.write_text(str(g))
    assert main(["compare", str(path), "--state", "auto", "--weights", "int8"]) == 0
    program = general_program(rabbet.compile(g, state="auto", target="cpu"))
    (append,) = [x for x in program.launches if "scatter" in program.kernels[x.kernel].name]
    assert work_of(append, program, {"p": 900, "capacity0": 1000}).bytes <= 4 * x.size * 4


def test_each_session_draws_its_own_random_numbers(target):
    source = parsed("""g (float[m] past) => (float[k] present, float[2] y) {
        y = RandomUniform<shape=[2]>()
        present = Concat<axis=0>(past, y) }""")
    model = rabbet.compile(source, state="auto", seed=1, **target)
    first, second = model.session(), model.session()
    drawn = [first.run({})["y"] for _ in range(3)]
    assert len(set(np.ravel(drawn))) == 6
    assert (second.run({})["y"] == drawn[0]).all()
    for other in (second.copy(), second):
        assert (other.run({})["y"] == drawn[1]).all()
    np.testing.assert_array_equal(first.state()["past"], np.ravel(drawn))


def counter():
    g = rabbet.Graph()
    past = g.input("past", ("n", 256))
    g.output("present", ops.concat([past, g.input("x", (1, 256))]))
    return g


def test_threads_take_turns():
    session = rabbet.compile(counter(), state="auto", target="cpu").session()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: session.run({"x": np.full((1, 256), n, "f4")}), range(400)))
    assert sorted(session.state()["past"][:, 7]) == list(range(400))


def test_many_steps_grow_only_the_cache(tmp_path):
    rabbet.compile(counter(), state="auto", target="cpu").save(tmp_path / "counter.rabbet")
    script = """if True:
        import sys, tracemalloc, numpy as np, rabbet_runtime
        session, inputs = rabbet_runtime.load(sys.argv[1]).session(), {"x": np.ones((1, 256), "f4")}
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        session.run(inputs)
        start = resident()
        tracemalloc.start()
        for _ in range(5000):
            session.run(inputs)
        print(resident() - start, tracemalloc.get_traced_memory()[0])"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "counter.rabbet"])
    grown, traced = map(int, output.split())
    assert grown < 2 * 5000 * 1024 and traced < 200_000
