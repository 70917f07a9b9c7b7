"""Packs small programs from the op tests and the fuzzer, with the simulator's results.

What is expected of them, and within what slack, is for those tests to say.
"""

import dataclasses

import ml_dtypes
import numpy as np
import op_harness
import rounding
import samples
from graph_steps import draft_of
from op_tables import TABLES

from packing.programs import compile_program
from rabbet_runtime.extent import symbol

FUZZ_STEPS, NOISY_RUNS = 8, 24


@dataclasses.dataclass
class Sample:
    """A call is its inputs and, by output, what is expected and its slack; or None, if refused."""

    name: str
    source: str
    graph: object
    calls: list


def from_op_tests(count):
    """Spread over the tables and the dtypes. Every other one has free extents."""
    table = [case for cases in TABLES.values() for case in cases]
    for number in range(min(count, len(table))):
        case = table[number * len(table) // min(count, len(table))]
        # The floats are where the hardware is likeliest to differ, and come first in each list.
        dtypes = case.dtypes if number % 3 == 2 else case.dtypes[:4]
        case = dataclasses.replace(case, dtype=dtypes[number // 2 % len(dtypes)])
        rounds = [op_harness.SIZES, op_harness.OTHER_SIZES][: 1 + number % 2]
        extents = {name: symbol(name) for name in rounds[0]} if number % 2 else rounds[0]
        calls = [(op_harness.inputs_of([case], sizes), _expected(case, sizes)) for sizes in rounds]
        yield Sample(f"op-{number}", str(case), op_harness.build([case], extents), calls)


def _expected(case, sizes):
    results = enumerate(case.expect(sizes))
    return {f"0:{position}": (x, op_harness.slack(x, case)) for position, x in results}


def from_fuzzer(count):
    for number in range(count):
        recipe = number, range(FUZZ_STEPS * number, FUZZ_STEPS * (number + 1))
        draft = draft_of(*recipe)
        calls = [(x, rounding.bounds(draft.graph, x, NOISY_RUNS)) for x in draft.calls()]
        yield Sample(f"fuzz-{number}", f"draft_of{recipe}", draft.graph, calls)


def pack(kits, sample):
    calls = [
        {"inputs": {name: _as_bits(x) for name, x in inputs.items()}, "outputs": _outputs(bounds)}
        for inputs, bounds in sample.calls
    ]
    for kit in kits:
        program = compile_program(sample.graph, kit.arch)
        kit.write_program(sample.name, program)
        model = kit.load(program)
        for call in calls:
            _simulate(model, call, kit.arch, sample)
    kits[0].write_record(sample.name, {"source": sample.source, "calls": calls})


def _simulate(model, call, arch, sample):
    results = rounding.outcome(model.run, call["inputs"])
    if call["outputs"] is None:
        # The op that the reference objects to may be dead code, and then there is nothing to ask.
        call["outputs"] = None if results is None else {}
        return
    if results is None:
        raise SystemExit(f"{sample.source}: the simulator refuses what the reference takes")
    for name, output in call["outputs"].items():
        output["simulated"][arch] = results[name]
        found = samples.difference(results[name], output["expected"], output)
        if found and found["wrong"]:
            raise SystemExit(f"{sample.source}: {name} is wrong on the simulator: {found}")


def _outputs(bounds):
    if bounds is None:
        return None
    return {
        name: {"dtype": x.dtype.name, "expected": _as_bits(x), "slack": slack, "simulated": {}}
        for name, (x, slack) in bounds.items()
    }


def _as_bits(array):
    return array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
