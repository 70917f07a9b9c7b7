"""`tune`, `tuning` and `rabbet tune`. Programs run, but their times and the clock are made up."""

import dataclasses
import json
import pickle
import re
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import rabbet
from rabbet import ops
from rabbet._cli.main import main
from rabbet._driver.tuning import trials
from rabbet_lowering import compiler
from rabbet_lowering.cpu.contraction import RegisterTiles
from rabbet_lowering.kernel.launches import refusal
from rabbet_lowering.tunable import Tunable, number_of
from rabbet_runtime.model import executor_of

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 32), np.float32)
WEIGHTS = RNG.standard_normal((8, 32, 32), np.float32) / 4
USUAL, FAST = "rows = 6,", "rows = 5,"


def layers(count=1, rows=24, name="layers"):
    graph = rabbet.Graph(name)
    y = graph.input("x", (rows, 32), "float32")
    for weight in WEIGHTS[:count]:
        y = ops.tanh(y @ graph.constant(weight))
    graph.output("y", y)
    return graph


class World:
    """A launch takes `seconds(schedule, inputs)`, by a clock that only those and builds move."""

    def __init__(self, monkeypatch):
        self.now, self.trials, self.calls = 0.0, [], []
        self.seconds = lambda schedule, inputs: 0.005 if FAST in schedule else 0.01
        self.on_trial = lambda: None
        real_trial, real_profile = Tunable.trial, trials.profile

        def trial(tunable, schedules):
            self.on_trial()
            self.now += 1
            self.trials.append(dict(schedules))
            chosen = dict(enumerate(map(tunable.untuned.get, tunable.launched))) | schedules
            return dataclasses.replace(real_trial(tunable, schedules), metadata=chosen)

        def profile(model, inputs):
            self.calls.append({name: np.shape(x) for name, x in inputs.items()})
            program, times = executor_of(model).program, []
            for timed in real_profile(model, inputs):
                schedule = program.metadata[number_of(timed.launch, program)]
                times.append(dataclasses.replace(timed, seconds=self.seconds(schedule, inputs)))
            self.now += sum(t.seconds for t in times)
            return times

        def alternatives(cls, task):
            (usual,) = cls.candidates(task)
            return [dataclasses.replace(usual, rows=rows) for rows in (6, 5, 4, 3, 2)]

        monkeypatch.setattr(Tunable, "trial", trial)
        monkeypatch.setattr(trials, "profile", profile)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(RegisterTiles, "alternatives", classmethod(alternatives))


@pytest.fixture
def world(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return World(monkeypatch)


def records(path="t.json"):
    return json.loads(Path(path).read_bytes())["records"]


def tile(source, **options):
    text = rabbet.lower(source, to="scheduled", target="cpu", **options)
    return re.search(r"register_tiles<(rows = \d+,)", text)[1]


def tune(source, seconds=30, **options):
    return rabbet.compile(source, target="cpu", tune=seconds, **{"tuning": "t.json"} | options)


def code(model):
    return model._general.code.objects


def edit(change):
    document = json.loads(Path("t.json").read_bytes())
    change(document["records"][0])
    Path("t.json").write_text(json.dumps(document))


def test_the_fastest_is_kept_and_then_followed(world):
    graph = layers()
    tuned = tune(graph)
    np.testing.assert_allclose(tuned(X), np.tanh(X @ WEIGHTS[0]), atol=1e-5)
    (record,) = records()
    assert (record["model"], record["sizes"]) == ("layers", [{"x": [24, 32]}])
    assert record["hardware"]["device"] and record["hardware"]["target"].startswith("#rabbet.cpu")
    assert (record["confirmed"], record["speedup"]) == (True, 2)

    world.trials.clear()
    followed = rabbet.compile(graph, target="cpu", tuning="t.json")
    assert code(followed) == code(tuned) != code(rabbet.compile(graph, target="cpu"))
    assert code(tune(graph, tuning=None)) == code(pickle.loads(pickle.dumps(tuned))) == code(tuned)
    assert (tile(graph), tile(graph, tuning="t.json")) == (USUAL, FAST)


@pytest.mark.parametrize(("speedup", "spread"), [(1.01, 0), (1.05, 0.5)])
def test_a_gain_within_the_noise_is_not_kept(world, speedup, spread):
    noise = np.random.default_rng(1)
    world.seconds = lambda s, _: 0.1 * noise.lognormal(0, spread) / (speedup if FAST in s else 1)
    tune(layers())
    assert tile(layers(), tuning="t.json") == USUAL


def test_a_win_that_is_not_repeated_is_not_kept(world):
    world.seconds = lambda s, _: 0.005 if FAST in s and len(world.trials) <= 2 else 0.01
    tune(layers())
    assert FAST in world.trials[-1][0] and tile(layers(), tuning="t.json") == USUAL


def test_a_kernel_that_wins_at_the_cost_of_the_model_is_not_kept(world):
    graph = rabbet.Graph("g")
    product = graph.input("x", (24, 32), "float32") @ graph.constant(WEIGHTS[0])
    graph.output("y", ops.cumulative_sum(product, axis=0))
    before = [""]

    def seconds(schedule, _):
        is_disturbed, before[0] = FAST in before[0], schedule
        return 0.005 if FAST in schedule else 0.03 if is_disturbed else 0.01

    world.seconds = seconds
    tune(graph)
    assert FAST in world.trials[-1][0] and tile(graph, tuning="t.json") == USUAL


@pytest.mark.parametrize("fault", ["misplaces rows", "stores nothing"])
def test_a_wrong_candidate_is_named_and_not_kept(world, monkeypatch, fault):
    real = RegisterTiles.emit

    def emit(self, task):
        if self.rows == 5:
            store = task.store if fault == "misplaces rows" else lambda *_: None
            task.store = lambda reader, at: store(reader, (at[0] // 2, *at[1:]))
        real(self, task)

    monkeypatch.setattr(RegisterTiles, "emit", emit)
    world.seconds = lambda s, _: 0.001 if FAST in s else 0.005 if "rows = 4" in s else 0.01
    with pytest.warns(UserWarning, match="rows = 5.*departs") as caught:
        tune(layers(8))
    assert len(caught) == 1 and tile(layers(8), tuning="t.json") == "rows = 4,"


def test_a_candidate_is_not_blamed_for_the_rounding_of_another(world):
    """The last kernel amplifies any difference, such as that of a sum in another order."""
    graph = rabbet.Graph("chaos")
    y = graph.input("x", (24, 1024), "float32")
    y = ops.cumulative_sum(ops.sum(ops.reshape(y, (24, 4, 256)), axis=-1), axis=1)
    graph.output("y", ops.sin(y * 1e6) @ graph.constant(WEIGHTS[0, :4]))
    tune(graph)
    assert any("vector_loops" in s for s in world.trials[1].values())
    assert tile(graph, tuning="t.json") == FAST


def test_a_candidate_that_cannot_be_emitted_costs_the_others_nothing(world, monkeypatch):
    real = RegisterTiles.emit

    def emit(self, task):
        if self.rows == 4:
            raise refusal(task.kernel, "it is too large")
        real(self, task)

    monkeypatch.setattr(RegisterTiles, "emit", emit)
    tune(layers(8))
    assert tile(layers(8), tuning="t.json") == FAST


def test_time_goes_to_the_kernels_that_cost_most(world):
    graph = rabbet.Graph("g")
    y = ops.softmax(graph.input("x", (24, 1024), "float32"), axis=-1)[:, :32]
    for weight in WEIGHTS:
        y = y @ graph.constant(weight)
    graph.output("y", y)
    world.seconds = lambda s, _: 0.01 if "register_tiles" in s else 1e-5
    tune(graph)
    assert all(kernel.startswith("matmul") for kernel in records()[0]["kernels"])
    assert len(set(world.trials[1].values())) > 2  # in one build, by different launches


def test_it_ends_in_time_and_goes_on_from_there(world):
    world.seconds = lambda s, _: 0.005 if "rows = 2" in s else 0.01
    tune(layers(), seconds=7)
    assert 3 < world.now <= 7 and tile(layers(), tuning="t.json") == USUAL
    first = [trial[0] for trial in world.trials if trial]
    world.trials.clear()
    tune(layers())
    assert first and not {*first} & {trial[0] for trial in world.trials if trial}
    world.trials.clear()
    tune(layers())
    assert world.trials == [{}] and tile(layers(), tuning="t.json") == "rows = 2,"


def test_too_little_time_is_said(world):
    world.seconds = lambda *_: 3
    with pytest.warns(UserWarning, match="too little time"):
        tune(layers(), seconds=10)
    assert world.trials == [{}] and tile(layers(), tuning="t.json") == USUAL


@pytest.mark.parametrize("rows", [0, 24])
@pytest.mark.parametrize("count", [0, 1])
def test_a_model_with_little_or_nothing_to_tune(world, rows, count):
    graph = layers(count, rows)
    result = tune(graph)(X[:rows])
    np.testing.assert_allclose(result, graph.evaluate({"x": X[:rows]})["y"], atol=1e-5)
    assert records()[0]["confirmed"] and records()[0]["speedup"] == (2 if rows and count else 1)


def test_a_branch_that_the_inputs_do_not_take_is_left_alone(world):
    graph = rabbet.Graph("branch")
    x, weight = graph.input("x", (24, 32), "float32"), graph.constant(WEIGHTS[0])
    y = ops.cond(graph.input("first", (), "bool"), lambda: x @ weight, lambda: ops.tanh(x @ weight))
    graph.output("y", y)
    for first in (True, False):  # The second call finds a choice for a kernel that it never runs.
        model = tune(graph, tune_inputs={"x": X, "first": np.array(first)})
        assert len(records()[0]["kernels"]) == 2 - first
    np.testing.assert_allclose(model(X, np.array(True)), X @ WEIGHTS[0], atol=1e-5)


def test_an_interrupt_keeps_what_was_found(world):
    def interrupt():
        if len(world.trials) == 2:
            raise KeyboardInterrupt

    world.on_trial = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(layers())
    assert not records()[0]["confirmed"] and tile(layers(), tuning="t.json") == FAST
    world.on_trial = lambda: None
    tune(layers())
    assert records()[0]["confirmed"] and tile(layers(), tuning="t.json") == FAST


def test_free_dimensions_are_measured_small_and_large(world):
    world.seconds = lambda s, x: 0.01 if FAST not in s else 0.001 if len(x["x"]) == 1 else 0.011
    graph = layers(rows="batch")
    tune(graph)
    assert records()[0]["sizes"] == [{"x": [1, 32]}, {"x": [256, 32]}]
    assert tile(graph, tuning="t.json") == USUAL
    tuned = tune(graph, tune_inputs={"x": X[:1]})
    assert [r["sizes"] for r in records()] == [[{"x": [1, 32]}]]
    assert tile(graph, tuning="t.json") == FAST
    np.testing.assert_allclose(tuned(X), np.tanh(X @ WEIGHTS[0]), atol=1e-5)


def test_state_is_measured_on_a_prompt_and_on_a_step(world):
    graph = rabbet.Graph("decoder")
    new = graph.input("x", ("batch", "new", 32), "float32") @ graph.constant(WEIGHTS[0])
    present = ops.concat([graph.input("past", ("batch", "past", 32), "float32"), new], axis=1)
    graph.output("present", present)
    graph.output("y", ops.sum(present, axis=1))
    session = tune(graph, state="auto").session()
    assert [(c["x"][1], c["past"][1]) for c in records()[0]["sizes"]] == [(128, 128), (1, 128)]
    assert tile(graph, state="auto", tuning="t.json") == FAST
    session.run({"x": X[None, :20]})
    total = session.run({"x": X[None, 20:]})["y"]
    np.testing.assert_allclose(total[0], (X @ WEIGHTS[0]).sum(0), atol=1e-4)


def test_a_kernel_in_a_loop_is_tuned(world):
    graph = rabbet.Graph("loop")
    x, weight = graph.input("x", (24, 32), "float32"), graph.constant(WEIGHTS[0])
    start = graph.constant(np.int64(0))
    _, y = ops.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y @ weight), (start, x))
    graph.output("y", y)
    np.testing.assert_allclose(tune(graph)(X), graph.evaluate({"x": X})["y"], atol=1e-4)
    assert tile(graph, tuning="t.json") == FAST


def test_jit_tunes_each_signature_on_its_arguments(world):
    def project(x):
        return x @ WEIGHTS[0]

    tuned = rabbet.jit(project, target="cpu", tune=30, tuning="t.json")
    for x in (X, X[:12], X):
        np.testing.assert_allclose(tuned(x), project(x), atol=1e-5)
    assert [r["sizes"] for r in records()] == [[{"input0": [n, 32]}] for n in (24, 12)]
    assert tile(tuned.graph(X), tuning="t.json") == FAST


def test_torch_tunes_on_its_arguments(world):
    import torch

    layer, x = torch.nn.Linear(32, 32), torch.from_numpy(X)
    options = {"tune": 30, "tuning": "t.json"}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        compiled = torch.compile(layer, backend="rabbet", dynamic=True, options=options)
        torch.testing.assert_close(compiled(x), layer(x))
    (record,) = records()
    assert [24, 32] in record["sizes"][0].values() and record["speedup"] > 1


def test_the_record_is_part_of_the_cache_key(world, monkeypatch):
    graph = layers()
    tune(graph)
    first = rabbet.compile(graph, target="cpu", tuning="t.json")
    Path("t.json").write_text(Path("t.json").read_text().replace(FAST, "rows = 3,"))
    second = rabbet.compile(graph, target="cpu", tuning="t.json")
    monkeypatch.delattr(compiler, "build")
    assert code(first) != code(second) == code(rabbet.compile(graph, target="cpu", tuning="t.json"))


def schedule_is(text):
    return lambda record: next(iter(record["kernels"].values())).update(schedule=text)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r["hardware"].update(device="Z80"), "other hardware.*Z80"),
        (lambda r: r["hardware"].update(target="#rabbet.gpu<>"), "other hardware"),
        (lambda r: r["hardware"].update(threads=7), "other hardware.*threads=7"),
        (lambda r: r.update(digest="0"), r"layers \(at x \[24, 32\]\) is stale"),
        (lambda r: r.update(digest="0", model="other"), "no record of layers, only of other"),
        (lambda r: r.update(kernels={"k": {"schedule": ""}}), "no such kernel"),
        (schedule_is("#rabbet.register_tiles<rows = 99, vectors = 1, lanes = 4>"), "rows must"),
        (schedule_is("#rabbet.register_tiles<rows = 14, vectors = 4, lanes = 4>"), "registers"),
        (schedule_is("#rabbet.points<lanes = 1>"), "not a kind of schedule for this"),
        (schedule_is("#rabbet.gone"), "gone"),
        (schedule_is("3"), "not a kind of schedule"),
    ],
)
def test_a_stale_or_foreign_record_is_ignored_with_a_warning(world, change, message):
    graph = layers()
    tune(graph, seconds=5, threads=1)
    edit(change)
    for _ in ("compiled", "cached"):
        with pytest.warns(UserWarning, match=message) as caught:
            model = rabbet.compile(graph, target="cpu", threads=1, tuning="t.json")
        assert caught[0].filename == __file__
        assert code(model) == code(rabbet.compile(graph, target="cpu"))


def test_naming_the_arch_follows_a_record_of_a_machine_that_has_it(world):
    tune(layers())
    target = records()[0]["hardware"]["target"]
    edit(lambda r: r["hardware"].update(target=re.sub(r"cores = \d+", "cores = 77", target)))
    assert tile(layers(), tuning="t.json", arch=target.split('"')[1]) == FAST
    with pytest.warns(UserWarning, match="other hardware"):
        assert tile(layers(), tuning="t.json") == USUAL


def test_a_record_for_nibbles_is_not_one_for_bytes(world):
    graph = rabbet.Graph("wide")
    weight = graph.constant(RNG.standard_normal((256, 256), np.float32))
    graph.output("y", graph.input("x", (1, 256), "float32") @ weight)
    world.seconds = lambda *_: 3
    with pytest.warns(UserWarning, match="too little time"):
        tune(graph, seconds=1, weights="int4")
    with pytest.warns(UserWarning, match="stale"):
        rabbet.lower(graph, to="scheduled", target="cpu", weights="int8", tuning="t.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_read(world, encoding):
    tune(layers())
    Path("t.json").write_text(Path("t.json").read_text(), encoding, newline="\r\n")
    assert tile(layers(), tuning="t.json") == FAST


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'{"format": "rabbet-tuning", "vers', "not JSON.*line 1"),
        (b"\x08\xff\xfe", "not JSON"),
        (b'{"name": "a package"}', "does not say"),
        (b'{"format": "rabbet-tuning", "version": 2}', "version is 2"),
        (b'{"format": "rabbet-tuning", "version": 1, "records": [3]}', r"records\[0\] must be"),
        (b'{"format": "rabbet-tuning", "version": 1, "records": [{}]}', "hardware is missing"),
    ],
)
@pytest.mark.parametrize("seconds", [None, 30])
def test_a_damaged_file_is_named_and_left(world, contents, message, seconds):
    Path("t.json").write_bytes(contents)
    with pytest.raises(rabbet.OptionError, match=f"t.json is not a tuning file.*{message}"):
        tune(layers(), seconds)
    assert Path("t.json").read_bytes() == contents and not world.trials


def test_writing_keeps_other_records_and_the_link(world):
    Path("real.json").touch(0o640)
    Path("t.json").symlink_to("real.json")
    tune(layers(name="first"))
    edit(lambda record: record.update(note="mine"))
    (first,) = records()
    tune(layers(2, name="second"))
    assert records("real.json")[0] == first and records()[1]["model"] == "second"
    assert Path("real.json").stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in Path().iterdir()) == ["real.json", "t.json"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"tune": bad}, "number of seconds") for bad in (True, -1, "45", np.nan, np.inf)),
        *(({"tuning": bad}, "path of a JSON file") for bad in (3, "", True)),
        ({"tuning": "absent.json"}, "does not exist"),
        ({"tuning": "~no-such-user/t.json"}, "does not exist"),
        ({"tuning": "."}, "is a folder"),
        ({"tune": 5, "tuning": "absent/t.json"}, "cannot be written"),
        ({"tune_inputs": {"x": X}}, "give that too"),
        ({"tune": 5, "tune_inputs": X}, "must be a dict"),
        ({"tune": 5, "device": "sim"}, "simulator gives no timings"),
    ],
)
def test_mistakes_are_refused_before_any_time_is_spent(world, options, message):
    with pytest.raises(rabbet.OptionError, match=message):
        rabbet.compile(layers(), **options)
    assert not world.trials


def test_a_scheduled_module_is_refused(world):
    text = rabbet.lower(layers(), to="scheduled", target="cpu")
    with pytest.raises(rabbet.OptionError, match="chosen already"):
        tune(text.encode())


def save_onnx(text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> model {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS[0], "w"))
    onnx.save(model, "m.onnx")


def test_a_model_that_is_compiled_on_use_is_tuned_on_that_call(world):
    save_onnx("""(float[24, 32] x, int64[1] axis) => (float[n] y) {
        p = MatMul(x, w)
        y = ReduceMax <keepdims = 0> (p, axis)
    }""")
    model = tune("m.onnx")
    assert not world.trials
    np.testing.assert_allclose(model(X, np.array([0])), (X @ WEIGHTS[0]).max(0), atol=1e-5)
    assert records()[0]["speedup"] > 1


def test_inputs_that_need_a_variant_tune_that(world):
    save_onnx("""(float[a, 32] x, float[b, 32] bias) => (float[a, 32] y) {
        p = MatMul(x, w)
        y = Add(p, bias)
    }""")
    call = {"x": X, "bias": X[:1]}
    np.savez("in.npz", **call)
    np.testing.assert_allclose(
        tune("m.onnx", tune_inputs=call)(**call), X @ WEIGHTS[0] + X[0], atol=1e-5
    )
    assert main(["tune", "m.onnx", "--target=cpu", "--tuning=u.json", "--inputs=in.npz"]) == 0
    assert records() == records("u.json") and records()[0]["speedup"] > 1


def test_each_call_tunes_the_program_that_serves_it(world):
    save_onnx("""(float[a, 32] x, float[b, 32] bias, float[32, 32] w) => (float[a, 32] y) {
        p = MatMul(x, w)
        y = Add(p, bias)
    }""")
    calls = [{"x": X, "bias": X}, {"x": X, "bias": X[:1]}, {"x": X, "bias": X, "w": WEIGHTS[1]}]
    tune("m.onnx", tune_inputs=calls)
    measured = [[{name: list(x.shape) for name, x in call.items()}] for call in calls]
    assert [record["sizes"] for record in records()] == measured


def test_a_variant_that_refuses_a_call_is_built_once(world):
    save_onnx("""(float[a, 32] x, float[b, 32] bias, int64[1] axis) => (float[n] y) {
        p = MatMul(x, w)
        q = Add(p, bias)
        y = ReduceMax <keepdims = 0> (q, axis)
    }""")
    model = tune("m.onnx")
    model(X, X[:1], np.array([0]))
    world.trials.clear()
    model(X, X[:1], np.array([0]))
    assert not world.trials and len(records()) == 1


@pytest.mark.parametrize("call", [{}, {"x": X, "z": X}, {"x": X[:, :3]}, {"x": X[:1]}])
def test_a_call_that_nothing_serves_is_refused(world, call):
    with pytest.raises(rabbet.InputError):
        tune(layers(rows="n[from 2]"), tune_inputs=call)
    assert not Path("t.json").exists()


def test_the_command(world, capsys):
    save_onnx("(float[batch, 32] x) => (float[batch, 32] y) { y = MatMul(x, w) }")

    def run(line, status=0):
        assert main([*line.split(), "--target", "cpu"]) == status
        return "".join(capsys.readouterr())

    report = run("tune m.onnx --tuning t.json --size batch=40")
    assert re.search(r"x \[40, 32\].* 2.00 .*rows = 5.*trial 1: ", report, re.S)
    assert FAST in run("compile m.onnx --emit scheduled --tuning t.json")
    run("inspect m.onnx --tuning t.json --html m.html")
    assert FAST in Path("m.html").read_text()
    run("compare m.onnx --tuning t.json")
    run("compile m.onnx -o m.rabbet --tuning t.json")
    assert "compiled already" in run("tune m.rabbet --tuning t.json", 1)
    assert "compiled already" in run("run m.rabbet --tuning t.json", 1)
    assert "overwrite the tuning file" in run("bench m.onnx --tuning t.json --trace t.json", 1)
    assert "give --tuning" in run("tune m.onnx", 1)
    assert "more than 0" in run("tune m.onnx --tuning t.json --seconds 0", 1)


def test_the_command_names_no_file_that_it_has_not_written(world, capsys):
    save_onnx("(float[24, 32] x) => (float[24, 32] y) { y = MatMul(x, w) }")
    world.on_trial = lambda: signal.default_int_handler(signal.SIGINT, None)
    assert main(["tune", "m.onnx", "--target=cpu", "--tuning=t.json"]) == 130
    assert "no trial ran" in capsys.readouterr().err


def test_those_who_do_not_tune_import_none_of_it():
    script = """if True:
        import sys, rabbet
        graph = rabbet.Graph("g")
        graph.output("y", graph.input("x", (2,), "float32") + 1)
        rabbet.compile(graph, target="cpu")
        assert not [name for name in sys.modules if name.endswith(("tuning", "tunable"))]"""
    subprocess.run([sys.executable, "-c", script], check=True)
