"""`rabbet compare` and `rabbet inspect --html`."""

from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

from rabbet._cli.main import main
from rabbet_lowering.emit.functions import FLOAT32_FUNCTIONS

MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
model (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    [first] a = MatMul(x, w)
    [root] b = Sqrt(a)
    [second] c = MatMul(b, w)
    [squash] d = Tanh(c)
    [spread] y = Softmax(d)
}"""
PLACES = ["--target=cpu", "--device=sim"]


@pytest.fixture
def rabbet(tmp_path, monkeypatch, capsys):
    """Runs a command on MODEL, or another, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("positive.npy", np.full((3, 2), 0.001, np.float32))
    np.save("negative.npy", np.full((3, 2), -1, np.float32))

    def run(command, *flags, model=None):
        onnx.save(model or onnx.parser.parse_model(MODEL), "m.onnx")
        status = main([command, "m.onnx", "--no-cache", *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("place", PLACES)
def test_a_sound_program_agrees_kernel_by_kernel(rabbet, place):
    status, text = rabbet("compare", "--inputs=positive.npy", place)
    assert status == 0, text
    assert [name in text for name in ("matmul_sqrt_0", "matmul_tanh_1", "softmax_2")] == [True] * 3


def test_the_first_wrong_kernel_is_named_with_its_nodes(rabbet, monkeypatch):
    monkeypatch.setitem(FLOAT32_FUNCTIONS, ("math.tanh", "f32", "f32"), lambda x: x)
    status, text = rabbet("compare", "--inputs=positive.npy", "--target=cpu")
    conclusion = text.partition("The first kernel that departs is ")[2].split()
    assert (status, conclusion[0], conclusion[-2:]) == (1, "matmul_tanh_1:", ["second", "squash"])


def test_the_first_nan_is_traced_to_its_kernel(rabbet):
    status, text = rabbet("compare", "--inputs=negative.npy", "--target=cpu")
    assert status == 1
    assert "The first kernel that yields NaN is matmul_sqrt_0: 6 of its elements" in text


@pytest.mark.parametrize(
    ("body", "flags", "tolerance"),
    [
        ("y = MatMul(x, x)", [], "0.0001"),
        ("y = MatMul(x, x)", ["--precision=float16"], "0.02"),
        ("y = MatMul(x, x)", ["--precision=bfloat16"], "0.1"),
        ("h = Cast<to = 10>(x)  p = MatMul(h, h)  y = Cast<to = 1>(p)", [], "0.02"),
    ],
)
def test_the_tolerance_allows_for_halves_that_no_kernel_stores(rabbet, body, flags, tolerance):
    header = '<ir_version: 8, opset_import: ["" : 18]> m (float[32, 32] x) => (float[32, 32] y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    status, text = rabbet("compare", "--target=cpu", *flags, model=model)
    assert (status, text.split()[-1]) == (0, f"{tolerance}."), text


def test_a_graph_of_nothing_is_compared(tmp_path):
    (tmp_path / "empty.mlir").write_text("func.func @main() { return }")
    assert main(["compare", str(tmp_path / "empty.mlir"), "--target=cpu"]) == 0


def test_a_model_that_is_specialised_on_use_is_compared(rabbet):
    text = """<ir_version: 8, opset_import: ["" : 18]>
        m (float[2, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"""
    np.savez("in.npz", x=np.ones((2, 3), np.float32), axes=[1])
    status, text = rabbet("compare", "--inputs=in.npz", model=onnx.parser.parse_model(text))
    assert (status, "float32[2]" in text) == (0, True), text


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("place", "code"), [(PLACES[0], "matmul_tanh_1.body:"), (PLACES[1], ".entry matmul_tanh_1(")]
)
def test_page_has_the_plan_and_every_phase_of_each_kernel(rabbet, place, code):
    assert rabbet("inspect", "--html=m.html", place)[0] == 0
    page = Page("m.html")
    assert (page.tags.count("rect"), page.tags.count("pre")) == (2, 3 * 4)
    assert "linalg.generic" in page.text
    assert code in page.text
    assert all(link.startswith("#") for link in page.links)


def test_names_from_the_model_stay_text(rabbet):
    name = '</td></pre><script>alert("&")</script>'
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    assert rabbet("inspect", "--html=m.html", "--target=cpu", model=model)[0] == 0
    page = Page("m.html")
    assert "script" not in page.tags
    assert name in page.text
