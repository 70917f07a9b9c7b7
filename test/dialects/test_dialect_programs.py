"""What MLIR's verifier lets through but Rabbet cannot compile is refused, at its line."""

import re
from pathlib import Path

import pytest
from mlir import ir

from rabbet_dialect.diagnostics import as_verify_error
from rabbet_dialect.module import check_program, entry_function, input_names, output_names
from rabbet_dialect.text import screen
from rabbet_runtime.errors import (
    DTypeError,
    ModelError,
    ShapeError,
    UnsupportedError,
    VerifyError,
)

N = "tensor<?xi64, #rabbet.shape<[n]>>"
BIND = 'rabbet.bind %size {symbol = "n"} : tensor<i64>'


def function(*body, arguments="", name="@main"):
    """A function with no results. Its header is line 1."""
    return "\n".join([f"func.func {name}({arguments}) {{", *body, "return }\n"])


def with_resource(tensor, data):
    constant = f"%0 = rabbet.constant dense_resource<w> : {tensor}"
    return function(constant) + f'{{-# dialect_resources: {{builtin: {{w: "{data}"}}}} #-}}'


def call(name):
    return f"func.call @{name}() : () -> ()"


def nested(depth, inner=""):
    opening = "rabbet.cond %p : tensor<i1> { rabbet.yield } else {"
    return f"%p = rabbet.constant dense<true> : tensor<i1> {opening * depth} {inner} " + (
        "rabbet.yield }" * depth
    )


REFUSED = {
    "no entry": (function(name="@a") + function(name="@b"), VerifyError, "2 public functions", 0),
    "foreign op": (
        function("%0 = math.exp %x : tensor<2xf32>", arguments="%x: tensor<2xf32>"),
        *(UnsupportedError, "math.exp is not part of a source program", 2),
    ),
    "lowered op": (function("%0 = rabbet.dim {value = 3}"), UnsupportedError, "rabbet.dim", 2),
    "op outside a function": (
        function() + "%0 = rabbet.extent {value = 1}",
        *(UnsupportedError, "outside any function", 3),
    ),
    "scalar constant": (function("%0 = arith.constant 1 : i32"), ShapeError, "constant.value", 2),
    "constant of index": (
        function("%0 = arith.constant dense<1> : tensor<2xindex>"),
        *(DTypeError, "op.dtype", 2),
    ),
    "recursion": (function(call("main")), UnsupportedError, "@main is recursive", 2),
    "bodiless call": (
        function(call("f")) + "func.func private @f()",
        *(UnsupportedError, "has no body", 2),
    ),
    "scalar argument": (function(arguments="%x: f32"), ShapeError, "op.tensor", 1),
    "unnamed extent": (function(arguments="%x: tensor<?xf32>"), ShapeError, "op.named-extents", 1),
    "several blocks": (function("return", "^next:"), UnsupportedError, "several blocks", 1),
    "duplicate names": (
        function(arguments='%a: tensor<f32> {rabbet.name = "input1"}, %b: tensor<f32>'),
        *(VerifyError, "2 inputs are named 'input1'", 1),
    ),
    "name is a number": (
        function(arguments="%a: tensor<f32> {rabbet.name = 1}"),
        *(VerifyError, "Make it a string", 1),
    ),
    "missing resource": (
        function("%0 = rabbet.constant dense_resource<w> : tensor<2xf32>"),
        *(VerifyError, "is missing", 2),
    ),
    "short resource": (
        with_resource("tensor<2xf32>", "0x040000000000803F"),
        *(VerifyError, "needs 8 bytes, but has 4", 2),
    ),
    "bool resource": (with_resource("tensor<2xi1>", "0x010000000102"), VerifyError, "0 and 1", 2),
    "use before bind": (
        function("%0 = rabbet.extent {value = n}", BIND, arguments="%size: tensor<i64>"),
        *(VerifyError, "'n' where it is not bound", 2),
    ),
    "use after the bind's block": (
        function(nested(1, BIND), "%0 = rabbet.extent {value = n}", arguments="%size: tensor<i64>"),
        *(VerifyError, "'n' where it is not bound", 3),
    ),
    "symbol escapes a call": (
        function(f"%0 = call @f(%s) : (tensor<i64>) -> {N}", arguments="%s: tensor<i64>")
        + f"""func.func private @f(%size: tensor<i64>) -> {N} {{
              {BIND}
              %0 = rabbet.iota {{size = n, dtype = i64}}
              return %0 : {N} }}""",
        *(VerifyError, "'n' where it is not bound", 2),
    ),
    "unsolvable inputs": (
        function(arguments="%x: tensor<?xf32, #rabbet.shape<[a + b]>>"),
        *(UnsupportedError, "is a + b", 1),
    ),
    "deep once inlined": (
        function(nested(20, call("f"))) + function(nested(20), name="private @f"),
        *(UnsupportedError, "more than 32 deep", 1),
    ),
    "vast once inlined": (
        function(call("f40"))
        + function(name="private @f0")
        + "".join(function(*[call(f"f{i}")] * 2, name=f"private @f{i + 1}") for i in range(40)),
        *(UnsupportedError, "over 2,000,000 ops", 1),
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(context, case):
    text, expected, words, line = REFUSED[case]
    module = ir.Module.parse(text)
    before = str(module)
    with pytest.raises(expected) as refusal:
        check_program(module)
    assert words in refusal.value.message
    assert f":{line}:" in refusal.value.origin
    assert str(module) == before


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("tensor<?xf32, #rabbet.shape<[n]>>", DTypeError),
        ("tensor<?xf32, #rabbet.shape<[m]>>", ShapeError),
        ("tensor<2xi64>", ShapeError),
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        "return %y : {other}",
        "return %x : {other}",
        "%0:2 = call @f(%y) : ({other}) -> ({N}, tensor<i1>)  return %x : {N}",
        "%0:2 = call @f(%x) : ({N}) -> ({other}, tensor<i1>)  return %x : {N}",
    ],
)
def test_a_return_a_use_or_a_call_that_does_not_fit(context, body, other, expected):
    with pytest.raises(ir.MLIRError) as refusal:
        ir.Module.parse(f"""
            func.func private @f({N}) -> ({N}, tensor<i1>)
            func.func @main(%x: {N}, %y: {other}) -> {N} {{ {body.format(N=N, other=other)} }}""")
    assert type(as_verify_error(refusal.value)) is expected


def test_a_size_from_data_may_be_passed_on_and_returned(context):
    module = ir.Module.parse(f"""
        func.func private @same(%x: {N}) -> {N} {{ return %x : {N} }}
        func.func @count(%size: tensor<i64> {{rabbet.name = "size"}}, %x: tensor<0xi1>) -> {N} {{
          {BIND}
          %0 = rabbet.iota {{size = n, dtype = i64}}
          %1 = call @same(%0) : ({N}) -> {N}
          return %1 : {N}
        }}""")
    check_program(module)
    entry = entry_function(module)
    assert (input_names(entry), output_names(entry)) == (["size", "input1"], ["output0"])


def test_the_deepest_nesting_is_accepted_in_either_syntax(context):
    module = ir.Module.parse(function(nested(32)))
    generic = module.operation.get_asm(print_generic_op_form=True)
    screen(generic.encode())
    check_program(ir.Module.parse(generic))

    predicate = '%0 = "rabbet.constant"() {value = dense<true> : tensor<i1>} : () -> tensor<i1>'
    done = '"rabbet.yield"() : () -> ()'
    deeper = f'"rabbet.cond"(%0) ({{ {done} }}, {{' * 33 + f"{done} }}) : (tensor<i1>) -> ()\n" * 33
    with pytest.raises(ir.MLIRError, match=r"region\.depth"):
        ir.Module.parse(function(predicate, deeper))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("module {" * 100_000, "brackets nest"),
        ("affine_map<(d) -> (" + "-" * 100_000, "negations nest"),
        ("dense<1.0> : tensor<4611686018427387904 x 3 x f32>", "2^63 elements"),
        ("dense<[(1, 2), (3, 4)]> : tensor<2xi32>", "pairs"),
        ('dense<["a", "b"]> : tensor<2xi32>', "strings"),
        ("array<index: 0>", "no width"),
        (r'loc("\FF")', "not UTF-8"),
        ('{-# dialect_resources: {builtin: {w: "0x0000000001"}} #-}', "alignment"),
    ],
    ids=lambda value: value[:20],
)
def test_text_that_would_abort_the_parser_is_screened_out(text, words):
    with pytest.raises(ModelError) as refusal:
        screen(f"// a comment\n{text}".encode())
    assert words in refusal.value.message
    assert refusal.value.origin == "  at line 2"


def test_screening_passes_strings_comments_and_valid_literals():
    screen(b'"' + b"(" * 999 + b'" // ' + b"<" * 999)
    screen(rb'loc("gr\C3\B6\C3\9Fe \\FF"), llvm.mlir.global @bytes("\FF")')
    screen(b'dense<"0x00000000"> : tensor<1xf32>, dense<(1.0, 2.0)> : tensor<2xcomplex<f32>>')


def test_the_manuals_examples_are_programs(context):
    manual = (Path(__file__).parents[2] / "docs/dialect.md").read_text()
    examples = re.findall(r"```mlir\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        check_program(ir.Module.parse(example))
