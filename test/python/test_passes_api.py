"""`rabbet.passes`: pipelines from Python, passes of one's own, and reproducers."""

import gc
import pickle
import runpy
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pytest

import rabbet
from rabbet import ops, passes
from rabbet._cli import opt
from rabbet.passes import dialect
from rabbet_lowering import cpu, pipeline_syntax
from rabbet_lowering.graph import Simplify
from rabbet_lowering.passes import REGISTRY

PLUGIN = """
from dataclasses import dataclass
from rabbet import passes

@passes.register
@dataclass(frozen=True)
class Choke(passes.Pass):
    name = "choke"
    on: str

    def run(self, module):
        if self.on in str(module):
            raise KeyError(self.on)
"""


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch):
    """Reproducers go to `tmp_path`, and the passes of this file are forgotten afterwards."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    for name in [name for name in REGISTRY if "rabbet" not in name]:
        del REGISTRY[name]


def graph():
    g = rabbet.Graph()
    x = g.input("x", (200,))
    g.output("y", ops.sqrt(x) / g.constant(np.arange(1, 201, dtype=np.float32)))
    return g


def reproducer_of(error):
    return Path(str(error).split()[-1])


def test_linalg_that_upstream_has_fused_still_compiles(target):
    g = rabbet.Graph()
    g.output("y", ops.max_pool(ops.reshape(-g.input("x", (2, 64)), (2, 2, 8, 4)), 2))
    fused = passes.run(g, "convert-rabbet-to-linalg,linalg-fuse-elementwise-ops")
    x = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    result = rabbet.compile(str(fused).encode(), **target)(x)
    np.testing.assert_array_equal(result, -x.reshape(2, 2, 4, 2, 2, 2).min(axis=(3, 5)))


def test_codegen_refuses_a_module_that_is_not_lowered():
    with pytest.raises(rabbet.OptionError, match="phase 'llvm'"):
        passes.run(graph(), "rabbet-codegen")


def test_a_pattern_builds_ops_and_its_result_compiles():
    @passes.pattern(dialect.DivOp)
    def multiply_by_reciprocal(op):
        if not isinstance(op.rhs.owner, dialect.ConstantOp):
            return None
        reciprocal = passes.to_attribute(1 / passes.to_array(op.rhs.owner.value))
        return dialect.MulOp(op.lhs, dialect.ConstantOp(reciprocal).result).result

    g = graph()
    for step in (multiply_by_reciprocal, "builtin.module(multiply-by-reciprocal, cse)"):
        module = passes.run(g, step)
        assert "rabbet.div" not in str(module)
        assert "rabbet.div" in str(g)
    result = rabbet.compile(module, target="cpu")(np.full(200, 4, np.float32))
    np.testing.assert_allclose(result, 2 / np.arange(1, 201), rtol=1e-6)


def test_options_of_every_type_print_and_parse_back():
    @passes.register
    @dataclass(frozen=True)
    class Everything(passes.Pass):
        name: ClassVar[str] = "everything"
        is_on: bool = False
        ratio: float = 1.0
        label: str | None = None
        mode: Literal["a", "b"] = "a"
        tiles: tuple[int, ...] = ()
        sizes: Mapping[str, int] = field(default_factory=dict)

        def run(self, module):
            pass

    awkward = 'it\'s, "x"={y} \\\n'
    steps = [Everything(), Everything(True, 1e-3, awkward, "b", (4, 8), {awkward: 1, "n": 2})]
    assert pipeline_syntax.parse(pipeline_syntax.to_text(steps)) == steps
    assert pipeline_syntax.parse("everything{is-on label='a b'}") == [Everything(True, label="a b")]
    with pytest.raises(rabbet.OptionError, match="expected one of a, b"):
        passes.run(graph(), "everything{mode=c}")


def test_a_failing_pass_leaves_a_reproducer_that_replays(tmp_path, capsys):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(PLUGIN)
    runpy.run_path(plugin)
    with pytest.raises(rabbet.CompilerError, match="'choke' failed: KeyError") as caught:
        passes.run(graph(), "convert-rabbet-to-linalg, choke{on=math.sqrt}, cse")
    assert isinstance(caught.value.__cause__, KeyError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)

    reproducer = reproducer_of(caught.value)
    assert "builtin.module(choke{on=math.sqrt})" in reproducer.read_text()
    assert opt.main(["--run-reproducer", str(reproducer), f"--load-pass-plugin={plugin}"]) == 1
    assert "the pass 'choke' failed: KeyError: 'math.sqrt'" in capsys.readouterr().err


def test_a_plugin_that_crashes_in_opt_leaves_a_reproducer_that_loads_it(tmp_path, capsys):
    plugin, source = tmp_path / "a plugin.py", tmp_path / "graph.mlir"
    plugin.write_text(PLUGIN)
    source.write_text(str(graph()))
    assert opt.main([str(source), f"--load-pass-plugin={plugin}", "--cse", "--choke=on=sqrt"]) == 1
    reproducer = capsys.readouterr().err.split()[-1]

    del REGISTRY["choke"]
    assert opt.main([reproducer]) == 1  # Unasked, no file makes it run code.
    assert "choke" not in REGISTRY
    assert opt.main(["--run-reproducer", reproducer]) == 1
    assert "the pass 'choke' failed: KeyError: 'sqrt'" in capsys.readouterr().err


def test_invalid_ir_is_the_fault_of_the_pass_that_left_it():
    @passes.pattern("rabbet.div")
    def drop_a_dimension(op):
        op.operands[0] = dialect.ReduceOp(op.lhs, "sum", [0]).result if op.lhs.type.rank else op.lhs

    with pytest.raises(rabbet.CompilerError, match="'drop-a-dimension' failed: MLIRError"):
        passes.run(graph(), "cse", drop_a_dimension, "cse")


def test_ir_is_verified_even_if_a_pass_changes_only_an_arguments_type():
    class Retype(passes.Pass):
        name = "retype"

        def run(self, module):
            argument = module.body.operations[0].arguments[0]
            argument.set_type(argument.type.element_type)

    with pytest.raises(rabbet.CompilerError, match="'retype' failed: MLIRError"):
        passes.run(graph(), "cse", Retype(), "cse")


def test_compiling_leaves_the_interpreters_settings_as_they_were():
    before = sys.getswitchinterval(), gc.get_threshold()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: rabbet.compile(graph(), target="cpu", cache=False), range(6)))
    assert (sys.getswitchinterval(), gc.get_threshold()) == before


@pytest.mark.parametrize(
    ("owner", "function", "name"),
    [
        (Simplify, "run", "rabbet-simplify"),
        (cpu.codegen, "_add_entry_point", "rabbet-choose-schedules,.*,rabbet-convert-to-llvm"),
        (cpu.Compilations, "finish", "rabbet-codegen"),
    ],
)
def test_a_bug_anywhere_in_compile_can_be_replayed(owner, function, name, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(owner, function, lambda *_: 1 / 0)
        with pytest.raises(rabbet.CompilerError, match=f"'{name}' failed: ZeroDiv") as caught:
            rabbet.compile(graph(), target="cpu", cache=False)
        assert opt.main([str(reproducer_of(caught.value))]) == 1
        assert "ZeroDivisionError" in capsys.readouterr().err
    assert opt.main([str(reproducer_of(caught.value))]) == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt(), rabbet.UnsupportedError("not yet")])
def test_what_is_no_bug_passes_through_and_writes_nothing(error, tmp_path):
    @passes.pattern(dialect.SqrtOp)
    def stop(op):
        raise error

    with pytest.raises(type(error)):
        passes.run(graph(), stop)
    rabbet.compile(graph(), target="cpu", cache=False)
    assert not list(tmp_path.iterdir())


def test_a_graph_that_was_only_converted_to_linalg_compiles(target):
    double = ops.function(lambda v: v + v)
    graph = rabbet.Graph()
    x = graph.input("x", ("n",))
    graph.output("y", double(x) * double(x + 1))
    module = passes.run(graph, "convert-rabbet-to-linalg, canonicalize, cse")
    assert rabbet.compile(module, **target)([1, 2]).tolist() == [8, 24]
