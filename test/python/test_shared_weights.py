"""Programs share their equal weights, in memory and in the cache, and no others."""

import gc
import pickle

import numpy as np
import onnx
import pytest

import rabbet
from rabbet._driver.model import general_program, serving
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.plan.weights import Weight
from rabbet_runtime.memory import address_of
from rabbet_runtime.model import executor_of

W = np.random.default_rng(0).standard_normal((512, 1024), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    gc.collect()
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def product(rows, weight=W, **options):
    graph = rabbet.Graph()
    graph.output("y", graph.input("x", (rows, 512)) @ graph.constant(weight))
    return rabbet.compile(graph, target="cpu", **options)


def checked(model, weight=W, **others):
    """Where the weight of the program that serves a call is."""
    rows = model.inputs[0].shape[0]
    x = np.random.default_rng(1).standard_normal((rows, 512), np.float32)
    result = model.run({"x": x, **others})["y"]
    np.testing.assert_allclose(result.reshape(rows, -1), x @ weight, atol=1e-3)
    program = executor_of(serving(model, {"x": x, **others})[0]).program
    return address_of(max(program.weights, key=len))


def copies_in(folder):
    return round(sum(entry.stat().st_size for entry in folder.iterdir()) / W.nbytes)


def bundle_in(folder):
    (bundle,) = folder.glob("*.weights")
    return bundle


@pytest.mark.parametrize("cache", [True, False])
def test_graphs_share_a_weight(cache, folder):
    models = [product(rows, cache=cache) for rows in (1, 7, 7)]
    assert len(set(map(checked, models))) == 1
    assert not cache or copies_in(folder) == 1


@pytest.mark.parametrize("arch", ["haswell", "znver5"])
def test_a_step_and_a_prompt_pack_a_weight_alike(arch):
    step, prompt = (general_program(product(rows, arch=arch)) for rows in (1, "n"))
    assert step.weights[0] is prompt.weights[0]


def test_the_cache_lends_what_no_program_holds(folder, builds):
    checked(product(3))
    gc.collect()
    models = [product(7), product(3)]
    assert len(set(map(checked, models))) == 1
    assert (copies_in(folder), len(builds)) == (1, 2)


def test_the_variants_of_an_onnx_model_share_a_weight(folder):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        net (float[3, 512] x, int64[1] axes) => (float[a, b, c] y) {
            p = MatMul(x, w)
            y = Unsqueeze(p, axes)
        }
    """)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    model = rabbet.compile(proto, target="cpu")
    assert len({checked(model, axes=np.array([axis])) for axis in range(3)}) == 1
    assert copies_in(folder) == 1


@pytest.mark.parametrize("place", [(0, 1), (511, 1023)])
def test_a_weight_that_differs_in_one_element_is_not_shared(place):
    other = W.copy()
    other[place] += 1
    assert Weight(other).label() == Weight(W).label()
    for _ in range(2):  # and then from the cache
        models = [product(3), product(3, other)]
        assert checked(models[0]) != checked(models[1], other)


@pytest.mark.parametrize(
    "packing",
    [
        None,
        Packing(0, (512, 1000), (1024, 1), outer=0, panel=48),
        Packing(3, (1000, 500), (1, 1024), outer=0, panel=32, group=4),
        Packing(0, (2, 256, 1024), (256 * 1024, 1024, 1), outer=1, panel=64),
    ],
)
def test_a_stored_weight_is_compared_to_its_last_byte(packing):
    weight = Weight((W * 30).astype(np.int8), packing)
    stored = weight.write(np.empty(weight.nbytes, np.uint8)).copy()
    assert weight.is_stored_as(stored)
    stored[-1] ^= 1
    assert not weight.is_stored_as(stored)


def test_a_saved_program_is_whole(folder, tmp_path):
    product(3)
    gc.collect()
    model = product(7)
    model.save(tmp_path / "m.rabbet")
    pickled = pickle.dumps(model)
    entry = next(folder.glob("*.rabbet"))
    with pytest.raises(rabbet.ArtifactError, match="weights are in another file"):
        rabbet.load(entry)
    for entry in folder.iterdir():
        entry.unlink()
    for each in (model, rabbet.load(tmp_path / "m.rabbet"), pickle.loads(pickled)):
        checked(each)


@pytest.mark.parametrize("lose", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_lost_weights_are_a_miss(lose, folder, builds):
    product(3)
    gc.collect()
    lose(bundle_in(folder))
    for _ in range(2):
        checked(product(3))
        gc.collect()
    assert (copies_in(folder), len(builds)) == (1, 2)


def test_weights_that_the_cache_has_no_room_for_leave_no_entry(folder, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_MB", "1")
    checked(product(3))
    assert {entry.suffix for entry in folder.iterdir()} <= {".note"}


def test_old_weights_make_room_for_new(folder, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_MB", "3")
    for weight in (W, W + 1, W):
        checked(product(3, weight), weight)
    assert copies_in(folder) == 1


def test_weights_that_are_overwritten_are_neither_run_nor_shared(folder):
    product(3)
    gc.collect()
    models = [product(3), product(7)]
    bundle_in(folder).write_bytes(b"")
    for model in models:
        with pytest.raises(rabbet.ArtifactError, match="overwritten"):
            checked(model)
    checked(product(4))
