"""`rabbet.compile` of an `ExportedProgram` or a `.pt2` file, against the module that it is from."""

import collections
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional

import rabbet
from rabbet._cli.main import main

Pair = collections.namedtuple("Pair", "low high")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(12, 8)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, tokenIds, *, mask):
        x = self.norm(self.words(tokenIds) + self.places.weight[: tokenIds.shape[1]])[:, None]
        x = functional.scaled_dot_product_attention(x, x, x, mask[:, None, None])[:, 0]
        return {"logits": self.head(x), "pooled": x.mean(1)}


def tokens(batch, length):
    return torch.randint(20, (batch, length)), torch.arange(length).expand(batch, -1) % 3 < 2


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    module, (ids, mask) = Tagger().eval(), tokens(2, 5)
    dims = {0: Dim("batch"), 1: Dim("length", max=12)}
    program = export(module, (ids,), {"mask": mask}, dynamic_shapes=(dims, dims))
    path = tmp_path_factory.mktemp("exported") / "tagger.pt2"
    torch.export.save(program, path)
    return module, program, path


def check(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=1e-4, atol=1e-5)


def check_tagger(model, module, batch, length):
    ids, mask = tokens(batch, length)
    outputs = model.run({"tokenIds": ids.numpy(), "mask": mask.numpy()})
    assert list(outputs) == ["logits", "pooled"]
    for name, expected in module(ids, mask=mask).items():
        check(outputs[name], expected)


def test_a_program_keeps_its_names_and_dynamic_dimensions(tagger, target):
    module, program, _ = tagger
    model = rabbet.compile(program, **target)
    assert [list(map(str, spec.shape)) for spec in model.inputs] == [["batch", "length"]] * 2
    for batch, length in [(1, 1), (3, 12)]:
        check_tagger(model, module, batch, length)
    with pytest.raises(rabbet.InputError, match="length <= 12, given 13"):
        model(*(x.numpy() for x in tokens(2, 13)))


def test_lowering_fixes_a_dimension_and_leaves_the_program_alone(tagger):
    _, program, _ = tagger
    before = str(program)
    text = rabbet.lower(program, to="rabbet", shapes={"batch": 4, "length": 7})
    assert "tensor<4x7x3xf32>" in text and "rabbet.attention" in text
    assert str(program) == before


def test_a_file_compiles_to_one_that_needs_no_pytorch(tagger, tmp_path):
    module, _, path = tagger
    saved = str(tmp_path / "tagger.rabbet")
    assert not main(["compile", str(path), "--target", "cpu", "-o", saved])
    model = rabbet.load(saved)
    assert list(map(str, model.inputs[1].shape)) == ["tokenIds_dim0", "tokenIds_dim1"]
    check_tagger(model, module, 4, 9)
    script = (
        "import sys, numpy as np, rabbet; rabbet.compile; "
        f"rabbet.load({saved!r})(np.ones((1, 2), int), np.ones((1, 2), bool)); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_damaged_file_is_refused(tagger, tmp_path):
    data = tagger[2].read_bytes()
    weight = data.index(tagger[0].head.weight.detach().numpy().tobytes())
    flipped = data[:weight] + bytes([data[weight] ^ 1]) + data[weight + 1 :]
    path = tmp_path / "damaged.pt2"
    for damaged in (b"", b"not a zip", data[: len(data) // 2], flipped):
        path.write_bytes(damaged)
        with pytest.raises(rabbet.ModelError, match=r"damaged\.pt2 cannot be read"):
            rabbet.compile(path)
    with zipfile.ZipFile(tagger[2]) as whole, zipfile.ZipFile(path, "w") as copy:
        for name in whole.namelist():
            copy.writestr(name, b"{}" if name.endswith("model.json") else whole.read(name))
    torch.save(tagger[0].state_dict(), tmp_path / "weights.pt2")
    for source in (path, flipped, tmp_path / "weights.pt2"):
        with pytest.raises(rabbet.ModelError, match=r"torch\.export\.save"):
            rabbet.compile(source)


def test_arguments_and_results_of_any_structure():
    class Nested(nn.Module):
        def forward(self, batch, unused, factor, count):
            x = batch["x"] * factor + batch["more"][0]
            return Pair(x[:count], x), batch["x"], None, x.shape[0]

    batch, free = {"x": torch.randn(6), "more": [torch.randn(6)]}, {0: Dim("n", min=3)}
    dims = {"x": free, "more": [free]}, None, None, Dim.DYNAMIC
    program = export(Nested(), (batch, torch.ones(2), 1.5, 2), dynamic_shapes=dims)
    model = rabbet.compile(program)
    assert [spec.name for spec in model.inputs] == ["batch_x", "batch_more_0", "unused", "count"]
    x, more = torch.randn(2, 9)
    outputs = model.run({"batch_x": x, "batch_more_0": more, "unused": torch.ones(2), "count": 4})
    assert list(outputs) == ["output_0_low", "output_0_high", "output_1", "output_3"]
    check(outputs["output_0_low"], (x * 1.5 + more)[:4])
    check(outputs["output_1"], x)
    assert outputs["output_3"] == 9


@pytest.mark.parametrize(
    ("condition", "holds", "fails"),
    [
        (lambda n: n % 4 == 2, 10, 8),
        (lambda n: n != 7, 8, 7),
        (lambda n: (n > 9) | (n * n < 40), 10, 9),
    ],
)
def test_a_branch_on_a_size_is_checked(condition, holds, fails):
    module = Function(lambda x: x + 1 if condition(x.shape[1]) else x - 1)
    program = export(module, (torch.ones(1, 6),), dynamic_shapes=({1: Dim.AUTO},))
    model = rabbet.compile(program)
    check(model(np.ones((1, holds), np.float32)), module(torch.ones(1, holds)))
    with pytest.raises(rabbet.InputError):
        model(np.ones((1, fails), np.float32))


def test_variadic_arguments_and_sizes_from_data():
    class Variadic(nn.Module):
        def forward(self, *args):
            x, y = args
            return x[x > 0] / x.shape[0] ** 0.5 + (y.sum() if y.shape[0] > 2 else 0)

    dims = {"args": ({0: Dim.AUTO}, {0: Dim.AUTO})}
    program = export(Variadic(), (torch.ones(6), torch.ones(4)), dynamic_shapes=dims)
    model, x, y = rabbet.compile(program), torch.randn(9), torch.randn(5)
    check(model(args_0=x, args_1=y), Variadic()(x, y))
    with pytest.raises(rabbet.InputError, match="args_1_dim0"):
        model(x, y[:2])


def test_a_derived_dimension_and_a_resize():
    module = Function(lambda x: functional.interpolate(x, scale_factor=1.5, mode="bilinear"))
    program = export(module, (torch.ones(1, 4, 4, 6),), dynamic_shapes=({1: 2 * Dim("half")},))
    model, x = rabbet.compile(program), torch.randn(1, 6, 4, 6)
    assert str(model.inputs[0].shape[1]) == "2 * half"
    check(model(x), module(x))


class Accumulator(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.register_buffer("total", torch.full([3], start))

    def forward(self, x):
        self.total += x
        return self.total * x.mul_(2)


def test_a_buffer_that_is_written_to_is_state(tmp_path):
    module = Accumulator(0.0)
    rabbet.compile(export(Accumulator(0.0), (torch.ones(3),))).save(tmp_path / "saved.rabbet")
    session = rabbet.load(tmp_path / "saved.rabbet").session()
    for x in torch.randn(3, 3):
        outputs = session.run({"x": x.numpy()})
        check(outputs["output"], module(x))
        check(outputs["x.next"], x)
    check(session.state()["total"], module.total)


def test_dropout_follows_the_models_seed():
    program, x = export(nn.Dropout(0.25), (torch.ones(4000),)), np.ones(4000, np.float32)
    model = rabbet.compile(program, seed=1)
    first, second = model(x), model(x)
    model.reseed(1)
    assert (model(x) == first).all() and (first != second).any()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_what_cannot_run_alone_is_refused():
    with pytest.raises(rabbet.OptionError, match=r"torch\.export\.export"):
        rabbet.compile(nn.ReLU())
    with pytest.raises(rabbet.UnsupportedError, match=r"buffer 'total'.*eval\(\)"):
        rabbet.compile(export(Accumulator(1.0), (torch.ones(3),)))
    with pytest.raises(rabbet.UnsupportedError, match="linalg_qr"):
        rabbet.compile(export(Function(lambda x: torch.linalg.qr(x).Q), (torch.eye(3),)))
    module = Function(lambda x: x.new_ones(torch.sym_int(x.shape[0] * 1.5)))
    with pytest.raises(rabbet.UnsupportedError, match=r"x_dim0.*dimension fixed"):
        rabbet.compile(export(module, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},)))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_hugging_face_encoder(strict, tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    module, dims = transformers.BertModel(config).eval(), {0: Dim.AUTO, 1: Dim.AUTO}
    program = export(module, tokens(2, 5), dynamic_shapes=(dims, dims), strict=strict)
    torch.export.save(program, tmp_path / "bert.pt2")
    script = "import rabbet; rabbet.compile('bert.pt2').save('bert.rabbet')"
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=tmp_path
    )  # It lacks the classes.
    model = rabbet.load(tmp_path / "bert.rabbet")
    for ids, mask in (tokens(1, 3), tokens(3, 40)):
        outputs = model.run({"input_ids": ids, "attention_mask": mask})
        for name, expected in module(ids, mask).items():
            check(outputs[name], expected)


def test_a_squeezed_free_axis_may_not_be_1():
    module, dims = Function(lambda x: x.squeeze().softmax(0)), ({0: Dim("b", min=1, max=9)},)
    model = rabbet.compile(export(module, (x := torch.randn(4, 6),), dynamic_shapes=dims))
    check(model(x[:2].numpy()), module(x[:2]))
    with pytest.raises(rabbet.InputError, match="a squeezed axis is not 1"):
        model(x[:1].numpy())


def test_a_file_may_have_a_derived_dimension(tmp_path):
    module, dims = Function(lambda x: x[::2] + x[1::2]), ({0: 2 * Dim("k", max=9)},)
    torch.export.save(export(module, (torch.randn(4, 3),), dynamic_shapes=dims), tmp_path / "m.pt2")
    model, x = rabbet.compile(tmp_path / "m.pt2"), torch.randn(20, 3)
    check(model(x[:8].numpy()), module(x[:8]))
    with pytest.raises(rabbet.InputError, match="exported for"):
        model(x.numpy())
