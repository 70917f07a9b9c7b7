"""Files as they come, and the errors for those that are not models."""

import itertools
import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_helpers import Interpreted, op_names, parse

import rabbet
from rabbet._from_onnx import limits
from rabbet._from_onnx.model import open_model

WEIGHT = np.arange(1024, dtype=np.float32)
X = {"x": np.ones(1024, np.float32)}


def weighted(weight=None):
    model = parse("g (float[1024] x) => (float[1024] y) { y = Add(x, w) }")
    model.graph.initializer.append(weight or numpy_helper.from_array(WEIGHT, "w"))
    return model


def save_external(path, location="w.bin", **notes):
    tensor = TensorProto(name="w", dims=[1024], data_type=TensorProto.FLOAT)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **notes}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(weighted(tensor).SerializeToString())
    return path


def refusal(source, kind=rabbet.ModelError):
    with pytest.raises(kind) as caught:
        open_model(source).to_graph()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    return str(caught.value)


def test_a_path_with_spaces_and_accents_and_bytes_and_a_proto(tmp_path):
    path = tmp_path / "mon modèle ü.onnx"
    onnx.save(weighted(), path)
    for source in (path, str(path), path.read_bytes(), weighted()):
        np.testing.assert_array_equal(Interpreted(source).run(X)["y"], WEIGHT + 1)


@pytest.mark.parametrize("is_external", [False, True])
def test_opening_does_not_copy_weights(tmp_path, is_external):
    model = weighted(numpy_helper.from_array(np.zeros((4096, 1024), np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external, location="w.bin")
    tracemalloc.start()
    open_model(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_weights_in_constant_nodes_and_subgraphs():
    model = parse("""g (bool c, float[1024] x) => (float[1024] y) {
        y = If<then_branch = a () => (float[1024] p) {
                   k = Constant<value = float {0}>() p = Add(x, k) },
               else_branch = b () => (float[1024] q) { q = Sub(x, w) }>(c) }""")
    then_branch, else_branch = (attribute.g for attribute in model.graph.node[0].attribute)
    then_branch.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHT))
    else_branch.initializer.append(numpy_helper.from_array(2 * WEIGHT, "w"))
    np.testing.assert_array_equal(Interpreted(model).run({"c": True, **X})["y"], 1 + WEIGHT)
    np.testing.assert_array_equal(Interpreted(model).run({"c": False, **X})["y"], 1 - 2 * WEIGHT)


def test_a_weight_past_2_gb(tmp_path):
    path = save_external(tmp_path / "m.onnx", offset=3 << 30, length=4096)
    with (tmp_path / "w.bin").open("wb") as file:  # sparse, so it takes no room
        file.seek(3 << 30)
        file.write(WEIGHT.tobytes())
    assert open_model(path).external_locations == ("w.bin",)
    np.testing.assert_array_equal(Interpreted(path).run(X)["y"], WEIGHT + 1)


@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "absolute", "link.bin"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    WEIGHT.tofile(tmp_path / "w.bin")
    location = tmp_path / "w.bin" if location == "absolute" else location
    path = save_external(tmp_path / "model/m.onnx", location)
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "w.bin")
    assert "outside the model's folder" in refusal(path)


def test_a_download_cache_of_links_into_one_folder(tmp_path):
    blob = save_external(tmp_path / "blobs/1")
    WEIGHT.tofile(tmp_path / "blobs/2")
    (tmp_path / "m.onnx").symlink_to(blob)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to(blob)
    (tmp_path / "snapshot/w.bin").symlink_to(tmp_path / "blobs/2")
    np.testing.assert_array_equal(Interpreted(tmp_path / "snapshot/m.onnx").run(X)["y"], WEIGHT + 1)


def download(hub, name, content, shard=None):
    """Lay a file out as Hugging Face's cache does: in the repository's blobs, or in a `shard`."""
    repository = hub / "models--acme--net"
    chain = [repository / "snapshots/main" / name, repository / "blobs" / name.encode().hex()]
    chain += [hub / "blobs" / shard / name.encode().hex()] if shard else []
    for path in chain:
        path.parent.mkdir(parents=True, exist_ok=True)
    chain[-1].write_bytes(content)
    for link, target in itertools.pairwise(chain):
        link.symlink_to(os.path.relpath(target, link.parent))
    return chain[0]


@pytest.mark.parametrize("data_shard", [None, "0a", "f3"])
@pytest.mark.parametrize("model_shard", [None, "0a"])
def test_the_hugging_face_cache(tmp_path, model_shard, data_shard):
    content = save_external(tmp_path / "m.onnx").read_bytes()
    path = download(tmp_path / "hub", "onnx/m.onnx", content, model_shard)
    download(tmp_path / "hub", "onnx/w.bin", WEIGHT.tobytes(), data_shard)
    np.testing.assert_array_equal(Interpreted(path).run(X)["y"], WEIGHT + 1)


def test_links_into_the_shards_of_one_folder(tmp_path):
    (tmp_path / "blobs/f3").mkdir(parents=True)
    WEIGHT.tofile(tmp_path / "blobs/f3/2")
    (tmp_path / "net").mkdir()
    (tmp_path / "net/m.onnx").symlink_to(save_external(tmp_path / "blobs/0a/1"))
    (tmp_path / "net/w.bin").symlink_to(tmp_path / "blobs/f3/2")
    np.testing.assert_array_equal(Interpreted(tmp_path / "net/m.onnx").run(X)["y"], WEIGHT + 1)


@pytest.mark.parametrize("outside", ["w.bin", "hub/w.bin", "hub/models--acme--net/w.bin"])
def test_a_link_out_of_the_blobs_is_refused_though_the_program_is_cached(tmp_path, outside):
    content = save_external(tmp_path / "m.onnx").read_bytes()
    path = download(tmp_path / "hub", "m.onnx", content, "0a")
    data = download(tmp_path / "hub", "w.bin", WEIGHT.tobytes(), "f3")
    np.testing.assert_array_equal(rabbet.compile(path, target="cpu").run(X)["y"], WEIGHT + 1)
    WEIGHT.tofile(tmp_path / outside)
    data.unlink()
    data.symlink_to(tmp_path / outside)
    with pytest.raises(rabbet.ModelError, match="outside the model's folder"):
        rabbet.compile(path, target="cpu")


@pytest.mark.parametrize("length", [{}, {"length": 0}])
def test_external_data_with_no_length_takes_what_its_shape_needs(tmp_path, length):
    path = save_external(tmp_path / "m.onnx", offset=64, **length)
    (tmp_path / "w.bin").write_bytes(bytes(64) + WEIGHT.tobytes() + bytes(100))
    np.testing.assert_array_equal(Interpreted(path).run(X)["y"], WEIGHT + 1)
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    assert "truncated" in refusal(path)


def test_missing_short_and_unreachable_external_data(tmp_path):
    path = save_external(tmp_path / "m.onnx", length=4096)
    assert "'w.bin' is missing" in refusal(path)
    assert "give the model's path" in refusal(path.read_bytes())
    (tmp_path / "w.bin").write_bytes(bytes(100))
    assert "truncated" in refusal(path)


def test_a_file_that_is_overwritten_after_opening(tmp_path):
    large = numpy_helper.from_array(np.zeros((512, 1024), np.float32), "w")
    onnx.save(weighted(large), tmp_path / "m.onnx")
    model = open_model(tmp_path / "m.onnx")
    os.truncate(tmp_path / "m.onnx", 10)
    with pytest.raises(rabbet.ModelError, match="has changed"):
        model.to_graph()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (weighted().SerializeToString()[:2000], "truncated"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
    ],
    ids=["empty", "truncated", "html", "zip", "lfs"],
)
def test_files_that_are_not_models(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    message = refusal(tmp_path / "bad.onnx")
    assert cause in message
    assert "bad.onnx" in message


def test_a_missing_file_a_folder_and_bad_text(tmp_path):
    assert "does not exist" in refusal(tmp_path / "none.onnx")
    assert "folder" in refusal(tmp_path)
    (tmp_path / "m.onnxtxt").write_text("g (float x) => {")
    assert "text format" in refusal(tmp_path / "m.onnxtxt")


@pytest.mark.parametrize("data", [{"raw_data": bytes(4092)}, {"float_data": [1.0]}, {}])
def test_a_tensor_whose_data_does_not_fit(data):
    message = refusal(weighted(TensorProto(name="w", dims=[1024], data_type=1, **data)))
    assert "tensor 'w'" in message
    assert "fit its shape" in message


def test_sparse_initializers():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert Interpreted(model).run({"x": np.ones((2, 2), "f")})["y"].tolist() == [[1, 6], [8, 1]]


def test_unsorted_nodes_and_stale_types():
    model = parse("g (float[2] x) => (int8[9] y) <bool[7] t> { y = Neg(t) t = Add(x, x) }")
    assert Interpreted(model).run({"x": np.float32([1, 2])})["y"].tolist() == [-2, -4]


def test_a_long_chain_needs_no_recursion():
    steps = " ".join(f"t{i + 1} = Neg(t{i})" for i in reversed(range(3000)))
    model = parse(
        f"g (float[n] x) => (float[n] y) {{ t0 = Shape(x) {steps} y = Expand(x, t3000) }}"
    )
    assert op_names(open_model(model).to_graph()) == []


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Neg(a) a = Add(x, b) b = Neg(a)", "cycle through Add node 'a'"),
        ("y = Neg(nowhere)", "'nowhere'"),
        ("z = Neg(x)", "'y'"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ("y = Add(x)", "at least 2"),
        ("y = Concat(x, x)", "'axis' is missing"),
        ("y = Softmax<axis = 1.0>(x)", "of type INT"),
        ("y = Softmax<dim = 1>(x)", "no attribute 'dim'"),
    ],
)
def test_malformed_graphs(nodes, cause):
    assert cause in refusal(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("operator", "inputs", "kind"),
    [
        ("MatMul", "float[n,3] a, float[4,5] b", rabbet.ShapeError),
        ("Add", "float[n,3] a, float[4] b", rabbet.ShapeError),
        ("Conv", "float[1,3,8,8] a, float[4,2,3,3] b", rabbet.ShapeError),
        ("Add", "float[3] a, int64[3] b", rabbet.DTypeError),
        ("And", "float[3] a, float[3] b", rabbet.DTypeError),
    ],
)
def test_an_ill_typed_node_is_named(operator, inputs, kind):
    model = parse(f"g ({inputs}) => (float y) {{ [culprit] y = {operator}(a, b) }}")
    assert f"{operator} node 'culprit'" in refusal(model, kind)


def test_unknown_operators_are_listed_at_once():
    model = parse(
        """g (bool c, float x) => (float y) {
            [first] a = Frobnicate(x)
            b = local.F(a)
            y = If<then_branch = t () => (float p) { [third] p = StringSplit(b) },
                   else_branch = e () => (float q) { q = Frobnicate(b) }>(c) }""",
        functions='<domain: "local", opset_import: ["" : 18]> F (a) => (b) { b = acme.Warp(a) }',
    )
    message = refusal(model, rabbet.UnsupportedError)
    for part in ("Frobnicate (node 'first')", "acme.Warp", "StringSplit (node 'third')"):
        assert part in message


def test_an_opset_from_the_future():
    model = parse("g (float x) => (float y) { y = Neg(x) }", opset=999)
    assert "opset 999" in refusal(model, rabbet.UnsupportedError)


def chain_of_functions(depth, calls, last="b = Neg(a)"):
    head = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    bodies = [
        " ".join(f"t{k} = local.F{i + 1}(a)" for k in range(calls)) + " b = Neg(t0)"
        for i in range(depth)
    ]
    functions = [f"{head} F{i} (a) => (b) {{ {body} }}" for i, body in enumerate([*bodies, last])]
    return parse("g (float x) => (float y) { y = local.F0(x) }", functions="\n".join(functions))


def test_limits_on_functions():
    assert "cycle" in refusal(chain_of_functions(2, 1, last="b = local.F0(a)"))
    assert "nested deeper" in refusal(chain_of_functions(limits.NESTING + 1, 1))
    assert "nodes are past the limit" in refusal(chain_of_functions(12, 10))


def test_limits_on_rank_and_size():
    ones = ",".join("1" * (limits.RANK + 1))
    assert "rank" in refusal(parse(f"g (float[{ones}] x) => (float y) {{ y = Neg(x) }}"))
    assert "size limit" in refusal(weighted(TensorProto(name="w", dims=[2**40], data_type=1)))
    huge = "g () => (float y) <int64[2] s = {4000000000, 4000000000}> { y = ConstantOfShape(s) }"
    assert "size limit" in refusal(parse(huge))


def test_a_large_constant_is_not_built_to_find_a_size():
    model = parse("""g (float[1] x) => (float[n] y) <int64[2] s = {60000, 60000}> {
        ones = ConstantOfShape<value = int64[1] {1}>(s)
        peak = ReduceMax<keepdims = 0>(ones)
        y = Expand(x, peak) }""")
    assert "bind" in op_names(open_model(model).to_graph())
