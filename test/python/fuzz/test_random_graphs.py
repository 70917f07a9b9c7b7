"""What builds, compiles: random graphs match the reference on the CPU and on the simulator.

RABBET_FUZZ_CASES says how many graphs to try, and RABBET_FUZZ_SEED which. RABBET_FUZZ_STEPS
limits their length. `pytest -s` shows counts.
"""

import os
from collections import Counter

import hypothesis
import numpy as np
import pytest
from graph_steps import RECIPES, draft_of
from rounding import fault, outcome

import rabbet
from rabbet import ops
from rabbet_dialect import rabbet as dialect

CASES = int(os.environ.get("RABBET_FUZZ_CASES", "20"))
SEED = int(os.environ.get("RABBET_FUZZ_SEED", "0"))


def check(graph, calls, target):
    """Raises if the compiled graph is wrong. Returns how many calls the reference refuses."""
    model = rabbet.compile(graph, cache=False, **target)
    expected = [outcome(graph.evaluate, inputs) for inputs in calls]
    for inputs, outputs in zip(calls, expected, strict=True):
        found = fault(graph, inputs, outputs, outcome(model.run, inputs))
        assert not found, f"{found}, for shapes { ({k: v.shape for k, v in inputs.items()}) }"
    return expected.count(None)


def shrunk(seed, steps, target):
    """The graph of a failing recipe, without the steps that the failure does not need."""
    for position in reversed(range(len(steps))):
        fewer = steps[:position] + steps[position + 1 :]
        draft = draft_of(seed, fewer)
        try:
            check(draft.graph, draft.calls(), target)
        except Exception:
            steps = fewer
    return f"The smallest failing graph is draft_of{seed, steps}:\n{draft_of(seed, steps).graph}"


def test_random_graphs_match_the_reference(target):
    counts, passed = Counter(), set()

    # Hypothesis would shrink by trying other seeds, which is slow and gives nothing smaller.
    @hypothesis.settings(
        max_examples=CASES,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.seed(SEED)
    @hypothesis.given(RECIPES)
    def run(recipe):
        draft = draft_of(*recipe)
        text, calls = str(draft.graph), draft.calls()
        hypothesis.assume(hash(text) not in passed)
        try:
            refused = check(draft.graph, calls, target)
        except Exception as error:
            error.add_note(shrunk(*recipe, target))
            raise
        counts.update(graphs=1, misfits=draft.refusals, calls=len(calls), refused_calls=refused)
        passed.add(hash(text))

    run()
    print(f"\nseed {SEED} on {target}: {dict(counts)}")


def test_random_graphs_hold_every_primitive():
    graphs = [draft_of(seed, range(10 * seed, 10 * seed + 10)).graph for seed in range(100)]
    seen = {word for graph in graphs for word in str(graph).split()}
    names = (getattr(op, "OPERATION_NAME", None) for op in vars(dialect).values())
    later = "dim check_index allow_tf32 state target kernel launch slot output weight copy load"
    later += " tiled tiles steps local read write"  # test/python/kernel draws those
    assert set(filter(None, names)) - seen == {f"rabbet.{name}" for name in later.split()}


@pytest.mark.parametrize(
    ("build", "error", "is_fault"),
    [
        (lambda x: x * 3, 1e-7, False),
        (lambda x: x * 3, 1e-4, True),
        (lambda x: (x + 1000) - 1000, 1e-4, False),
        (lambda x: ops.floor(x * 6), -1, False),
        (lambda x: ops.floor(x * 5), -1, True),
        (lambda x: -x, 1e-7, True),
        (lambda x: ops.layer_norm(x + 100), 1e-5, False),
        (lambda x: ops.layer_norm(x), 1e-5, True),
    ],
)
def test_only_rounding_is_excused(build, error, is_fault):
    g = rabbet.Graph()
    g.output("y", build(g.input("x", (2,))))
    inputs = {"x": np.float32([0.5, 1.5])}
    expected = g.evaluate(inputs)
    assert bool(fault(g, inputs, expected, {"y": expected["y"] + np.float32(error)})) == is_fault
