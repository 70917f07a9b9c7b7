"""Mutates IR text. Each mutant must get a diagnostic, or compile and match the reference.

    python test/dialects/fuzz_ir_text.py --count 20000 [--seed 0] [--simulator]

Cases run in a child process, so that an abort or a hang is seen and the run goes on.
"""

import argparse
import faulthandler
import math
import re
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
from mlir import ir

import rabbet
from rabbet_dialect import create_context, reference
from rabbet_dialect.module import check_program, entry_function
from rabbet_dialect.text import screen
from rabbet_dialect.types import numpy_dtype, shape_of
from rabbet_runtime import extent

SEEDS = re.split(r"(?m)^//.*\n", (Path(__file__).parent / "data/fuzz-seeds.mlir").read_text())
SEEDS = [seed for seed in SEEDS if seed.strip()]
SECONDS_PER_CASE = 120
MAX_ELEMENTS_RUN = 100_000

# A token is most often replaced by another of its family, which keeps many mutants valid.
FAMILIES = [
    "0 0 1 1 2 3 4 5 8 16 17 33 -1 2147483648 1099511627776 9223372036854775807",
    "i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64 f16 bf16 f32 f64 index",
    "neg abs not exp expm1 log log1p sqrt tanh erf sin cos floor round",
    "add sub mul div rem pow max min atan2 and or xor shift_left shift_right",
    '"set" "sum" "prod" "max" "min"',
    '"eq" "ne" "lt" "le" "gt" "ge"',
    "true false",
    "n m n+1 2*n n*n n-2 (n+1)floordiv(2) (7)floordiv(n)",
    "+ - * floordiv",
    "0.5 0.0 -2.0 1.5 1.0e39",
]
FAMILIES = [family.split() for family in FAMILIES]
STRAYS = [
    "?",
    "*",
    "x",
    "tuple<>",
    "si32",
    "f80",
    "complex<f32>",
    '""',
    '"\\FF"',
    "private",
    "unit",
]
TOKEN = re.compile(r'"[^"]*"|[%@!^]\w+|\d+\.\d+|\d+|(?<=[\d?])x|\w+|->|\s+|.')


def family_of(token):
    if token.isdigit():
        return FAMILIES[0]
    return next((family for family in FAMILIES if token in family), None)


def mutate(text, random):
    tokens = TOKEN.findall(text)
    places = [i for i, token in enumerate(tokens) if not token.isspace()]
    related = [i for i in places if family_of(tokens[i])]
    if related and random.random() < 0.55:
        place = random.choice(related)
        old, new = tokens[place], random.choice(family_of(tokens[place]))
        if random.random() < 0.6:
            return "".join(new if token == old else token for token in tokens)
        tokens[place] = new
        return "".join(tokens)

    lines = text.splitlines(keepends=True)
    place, line = random.choice(places), random.randrange(len(lines))
    match random.randrange(8):
        case 0:
            tokens[place] = ""
        case 1:
            tokens[place] = random.choice(STRAYS)
        case 2:
            tokens.insert(place, tokens[random.choice(places)])
        case 3:
            alike = [token for token in tokens if token[0] == tokens[place][0]]
            tokens[place] = random.choice(alike)
        case 4:
            tokens[place] = random.choice(TOKEN.findall(random.choice(SEEDS)))
        case 5:
            tokens = lines[:line] + lines[line + 1 :]
        case 6:
            donor = random.choice([text, random.choice(SEEDS)]).splitlines(keepends=True)
            tokens = [*lines[:line], random.choice(donor), *lines[line:]]
        case 7:
            tokens = [text.replace(random.choice(re.findall(r"\d+x|, \w+|$", text)), "")]
    return "".join(tokens)


def mutant(seed, index):
    random = Random(f"{seed} {index}")
    text = random.choice(SEEDS)
    for _ in range(random.choice([1, 1, 2, 2, 3])):
        text = mutate(text, random) if text.strip() else text
    return text


def return_unused_values(module):
    """So that no op is dead, and all reach the back end."""
    entry = entry_function(module)
    *body, terminator = entry.body.blocks[0]
    unused = [value for op in body for value in op.results if not any(True for _ in value.uses)]
    values = [*terminator.operands, *unused]
    ir.Operation.create("func.return", [], values, ip=ir.InsertionPoint(terminator))
    terminator.erase()
    signature = ir.FunctionType.get(entry.type.inputs, [value.type for value in values])
    entry.attributes["function_type"] = ir.TypeAttr.get(signature)


def random_inputs(module, random):
    """Small exact numbers, or None if the program might be too large or too long to run."""
    entry, text = entry_function(module), str(module)
    has_large_number = re.search(r"(?<![.\d])\d{7}", text.partition("{-#")[0])
    if has_large_number or "while_loop" in text:
        return None
    shapes = [shape_of(tensor) for tensor in entry.type.inputs]
    names = sorted({name for shape in shapes for size in shape for name in extent.symbols(size)})
    sizes = {name: random.choice([0, 1, 2, 3, 5, 5, 18]) for name in names}
    shapes = [[extent.evaluate(size, sizes) for size in shape] for shape in shapes]
    if any(min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS_RUN for shape in shapes):
        return None
    numbers, inputs = np.random.default_rng(random.getrandbits(32)), []
    for shape, tensor in zip(shapes, entry.type.inputs, strict=True):
        dtype = numpy_dtype(tensor.element_type)
        whole = numbers.integers(0 if dtype.kind in "bu" else -3, 3, shape)
        inputs.append(np.asarray(whole if dtype.kind in "biu" else whole * 0.75).astype(dtype))
    return inputs


def compare(model, module, inputs):
    try:
        expected = reference.run(module, inputs)
    except rabbet.InputError:
        try:
            model(*inputs)
        except rabbet.InputError:
            return "inputs refused by both"
        raise
    names = [spec.name for spec in model.inputs]
    outputs = model.run(dict(zip(names, inputs, strict=True)))
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted)
        else:
            tolerance = 3e-2 if wanted.itemsize == 2 else 1e-4
            wide = actual.astype(float), wanted.astype(float)
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
    return "compiled and matched"


def try_case(text, target, random, seen):
    try:
        screen(text.encode())
        module = ir.Module.parse(text)
    except (ir.MLIRError, rabbet.ModelError):
        return "refused by the parser or the verifier"
    try:
        check_program(module)
    except (rabbet.VerifyError, rabbet.UnsupportedError):
        return "refused by check_program"
    return_unused_values(module)
    if (program := str(module)) in seen:
        return "valid, and seen before"
    seen.add(program)
    try:
        model = rabbet.compile(program.encode(), cache=False, **target)
    except rabbet.DeviceError as error:
        if "out of memory" not in error.message:
            raise
        return "compiled, but too large to load"
    inputs = random_inputs(module, random)
    return "compiled" if inputs is None else compare(model, module, inputs)


def work(seed, start, count, simulator):
    """The child: prints one line for each case."""
    target = {"target": "cuda", "device": "sim"} if simulator else {"target": "cpu", "threads": 1}
    context, seen = create_context(), set()
    for index in range(start, count):
        faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
        try:
            with context, ir.Location.unknown():
                outcome = try_case(mutant(seed, index), target, Random(index), seen)
        except Exception:
            traceback.print_exc(limit=-3)
            outcome = "FAILED"
        print(outcome, flush=True)


def fuzz(count, seed=0, simulator=False, start=0):
    """How many cases had each outcome. The text of each that fails goes to standard error."""
    outcomes, index = Counter(), start

    def record(outcome):
        nonlocal index
        outcomes[outcome] += 1
        if outcome.isupper():
            print(f"^ case {index} {outcome}:\n{mutant(seed, index)}", file=sys.stderr, flush=True)
        index += 1

    while index < count:
        options = [f"--seed={seed}", f"--start={index}", f"--count={count}"]
        command = [sys.executable, __file__, "--child", *options, *["--simulator"] * simulator]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                record(line.strip())
        if child.returncode:
            record("ABORTED")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="skip the cases before this one")
    parser.add_argument("--simulator", action="store_true", help="compile to PTX, and simulate it")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return work(options.seed, options.start, options.count, options.simulator)
    outcomes = fuzz(options.count, options.seed, options.simulator, options.start)
    for outcome, count in outcomes.most_common():
        print(f"{count:7} {outcome}")
    return any(outcome.isupper() for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
