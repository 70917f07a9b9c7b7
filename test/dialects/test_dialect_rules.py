"""One name finds a rule's description, its check and its test."""

import re
import runpy
from pathlib import Path
from random import Random

import pytest
from mlir import ir
from mlir.dialects import func

from rabbet_dialect import rabbet
from rabbet_dialect.diagnostics import as_verify_error
from rabbet_runtime.errors import DTypeError, ShapeError

TESTS = Path(__file__).parent
ROOT = TESTS.parent.parent
NAME = r"([a-z_]+\.[a-z-]+)"
OP_CLASSES = [value for name, value in vars(rabbet).items() if name.endswith("Op")]


def found_in(files, pattern):
    return {name for file in files for name in re.findall(pattern, file.read_text())}


def test_the_reference_page_is_current():
    generator = runpy.run_path(str(ROOT / "dialects/generate_reference.py"))
    page = (ROOT / "docs/ops.md").read_text()
    assert page == generator["render"](), "run python dialects/generate_reference.py"
    assert len(re.findall(r"^### \w", page, re.MULTILINE)) == len(OP_CLASSES)


def test_each_rule_is_documented_checked_and_tested():
    documented = found_in([ROOT / "docs/ops.md"], rf"\| `{NAME}` \|")
    strings = found_in((ROOT / "dialects/lib").glob("*.cpp"), rf'"\[?{NAME}["\]]')
    op_names = ("rabbet.", "func.", "builtin.")
    checked = {name for name in strings if not name.startswith(op_names)}
    tested = found_in(TESTS.glob("*.mlir"), rf"expected-error .*{{{{.*\[{NAME}\] \S")
    assert documented == checked == tested
    assert len(documented) > 70


def test_each_op_round_trips():
    written = found_in(TESTS.glob("round-trip*.mlir"), r"(?m)^ *(?:%\S+ = )?(rabbet\.\w+)")
    assert written == {op.OPERATION_NAME for op in OP_CLASSES}


def arguments_of(*types):
    function = func.FuncOp("main", ([ir.Type.parse(text) for text in types], []))
    return function, function.add_entry_block()


@pytest.mark.parametrize(
    ("rhs", "expected", "rule"),
    [
        ("tensor<4x2xf32>", ShapeError, "matmul.contracting-dims"),
        ("tensor<3x2xf16>", DTypeError, "matmul.same-dtype"),
        ("tensor<3x2xi2>", DTypeError, "op.dtype"),
        ("f32", ShapeError, "op.tensor"),
    ],
)
def test_a_misfit_is_refused_as_it_is_built(context, rhs, expected, rule):
    _function, block = arguments_of("tensor<2x3xf32>", rhs)
    here = ir.Location.file("model.py", 7, 3)
    with ir.InsertionPoint(block), pytest.raises(ir.MLIRError) as refusal:
        rabbet.MatmulOp(*block.arguments, loc=here)
    error = as_verify_error(refusal.value)
    assert type(error) is expected
    for part in ("rabbet.matmul", f"[{rule}]", "tensor<2x3xf32>", rhs, "model.py:7:3"):
        assert part in str(error)
    assert len(block.operations) == 0


TYPES = [
    *("f32", "index", "tensor<*xf32>", "tuple<>", "memref<2xf32>", "vector<2xf32>"),
    *("tensor<?xf32>", 'tensor<2xf32, "x">', "tensor<2xcomplex<f32>>", "tensor<2xindex>"),
    *("tensor<i1>", "tensor<i64>", "tensor<f32>", "tensor<0xf32>", "tensor<3xi64>"),
    *("tensor<2x3xf32>", "tensor<3x3x3xf32>", "tensor<2x2x2x2xf32>", "tensor<0x0x0x0xf32>"),
    "tensor<?x?x?xf32, #rabbet.shape<[n, m floordiv n, 9223372036854775807 * n]>>",
    "tensor<9223372036854775807x9223372036854775807xf32>",
]
EDGES = [0, 1, 1, 1, 2, 3, -1, 2**31, 2**63 - 1, -(2**63)]
EXTENTS = ["0", "1", "3", "-1", "n", "-n", "n floordiv m", "9223372036854775807"]
WORDS = ["sum", "max", "set", "eq", "le", ""]


def random_attribute(random, kind):
    def some(choices):
        return ", ".join(str(random.choice(choices)) for _ in range(random.randrange(5)))

    numbers = some(EDGES)
    texts = {
        "bool": random.choice(["true", "false"]),
        "dtype": random.choice(["i1", "ui8", "f32", "f80", "index", "none", "tensor<f32>"]),
        "elements": random.choice(["dense<1> : tensor<2xi8>", "dense<1> : vector<2xi8>", "unit"]),
        "extent": f"#rabbet.extent<{random.choice(EXTENTS)}>",
        "extents": f"#rabbet.shape<[{some(EXTENTS)}]>",
        "float": random.choice(["0.5", "-1.0", "0x7FF8000000000000 : f64"]),
        "integer": str(random.choice(EDGES)),
        "integers": f"array<i64: {numbers}>" if numbers else "array<i64>",
        "string": f'"{random.choice(WORDS)}"',
    }
    return ir.Attribute.parse(texts[kind if random.random() < 0.95 else random.choice([*texts])])


def test_inference_survives_any_operands_and_attributes(context):
    """An abort would end the test run. Whatever is built must also verify."""
    random = Random(0)
    page, _ = (ROOT / "docs/ops.md").read_text().split("## Targets and schedules")
    signatures = re.findall(r"`(rabbet\.\w+)\((.*?)\)(?: {(.*)})?", page)
    function, block = arguments_of(*TYPES)
    built = set()
    for name, operands, attributes in signatures * 300:
        count = len(re.findall(r"\w+", operands)) if random.random() < 0.8 else random.randrange(6)
        pool = [random.choice(block.arguments) for _ in range(random.randint(1, 2))]
        values = [random.choice(pool) for _ in range(count)]
        options = {
            key: random_attribute(random, kind)
            for key, kind in re.findall(r"(\w+)\??: (\w+)", attributes)
            if random.random() < 0.97
        }
        try:
            op = ir.Operation.create(name, None, values, options, infer_type=True)
        except ir.MLIRError as error:
            assert error.error_diagnostics
        else:
            assert name == "rabbet.yield" or op.verify()
            built.add(name)
            op.erase()
    assert len(built) > 45
    function.erase()
