"""Edited text of any phase is refused with a diagnostic, or computes what it says.

For a longer run, and a table of the outcomes:

    RABBET_MUTANTS=5000 RABBET_FIRST_MUTANT=0 pytest -s test/lowering/test_mutants.py -k every
"""

import os
import re
from collections import Counter
from functools import cache, lru_cache

import foreign_linalg
import mutations
import numpy as np
import pytest
import small_graphs
from mlir import ir
from upstream_oracle import Oracle, Undefined

import rabbet
from rabbet_dialect import create_context, reference
from rabbet_lowering.kernel.schedule import registered
from rabbet_lowering.normalize import NormalizeLinalg
from rabbet_lowering.passes import Upstream
from rabbet_lowering.pipeline import run

GRAPHS = list(small_graphs.BUILDERS)
PHASES = ("rabbet", "foreign", "linalg", "linalg", "kernels", "kernels", *["scheduled"] * 3)
TARGETS = {
    "cpu": {"target": "cpu"},
    "sm_80": {"target": "cuda", "arch": "sm_80"},
    "sm_90a": {"target": "cuda", "arch": "sm_90a"},
}
built = cache(small_graphs.build)


@cache
def inputs_of(name, phase):
    if phase == "foreign":
        return foreign_linalg.inputs_for(foreign_linalg.ACCEPTED[name])
    return built(name)[1]


@cache
def text_of(name, phase, target):
    if phase == "foreign":
        return str(ir.Module.parse(foreign_linalg.ACCEPTED[name], create_context()))
    return rabbet.lower(built(name)[0], phase, weights=True, **TARGETS[target])


@cache
def schedules(target):
    texts = [text_of(name, "scheduled", target) for name in GRAPHS]
    return sorted({found for text in texts for found in re.findall(mutations.SCHEDULE, text)})


def mutant(seed):
    """A graph's name, a phase, a target, and an edit of that text."""
    rng = np.random.default_rng(seed)
    while True:
        phase = PHASES[seed % len(PHASES)]
        name = mutations.pick(rng, list(foreign_linalg.ACCEPTED) if phase == "foreign" else GRAPHS)
        target = mutations.pick(rng, ["cpu", "cpu", "sm_80", "sm_90a"])
        text = original = text_of(name, phase, target)
        for _ in range(mutations.pick(rng, [1, 1, 2, 3])):
            if phase == "scheduled" and rng.random() < 0.7:
                source = target if rng.random() < 0.95 else mutations.pick(rng, list(TARGETS))
                text = mutations.other_schedule(rng, text, lambda s=source: schedules(s)) or text
            else:
                edits = mutations.OF_GRAPHS if phase == "rabbet" else mutations.OF_LINALG
                text = mutations.pick(rng, edits)(rng, text) or text
        if text != original:
            return name, phase, target, text


def computed(text, target, inputs):
    device = {} if target == "cpu" else {"device": "sim"}
    outputs = rabbet.compile(text.encode(), cache=False, **TARGETS[target], **device)(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


@lru_cache(maxsize=100)
def meaning(name, phase, text):
    """A function from inputs to what the text says that the outputs are."""
    if phase != "rabbet":
        return Oracle(text, inputs_of(name, phase)).run
    module = ir.Module.parse(text, create_context())
    return lambda arrays: reference.run(module, arrays)


def differences(actual, expected):
    """For each output, where it is not within rounding of the other."""
    for x, y in zip(actual, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if x.dtype.kind != "f":
            yield x != y
            continue
        tolerance = 5e-3 if x.dtype == np.float16 else 2e-4
        scale = max(np.median(np.abs(y[np.isfinite(y)])), 1) if np.isfinite(y).any() else 1
        yield ~np.isclose(x, y, rtol=tolerance, atol=tolerance * float(scale), equal_nan=True)


def is_only_rounding(actual, evaluate, inputs):
    """Whether each element that differs also changes when the inputs' last digits do."""
    expected, rng = evaluate(inputs), np.random.default_rng(0)
    wrong = list(differences(actual, expected))
    for _ in range(16):
        nudged = [
            (x * (1 + 8 * np.finfo(x.dtype).eps * rng.uniform(-1, 1, x.shape))).astype(x.dtype)
            if x.dtype.kind == "f"
            else x
            for x in inputs
        ]
        moved = differences(evaluate(nudged), expected)
        wrong = [a & ~b for a, b in zip(wrong, moved, strict=True)]
    return not any(where.any() for where in wrong)


def outcome(name, phase, target, text):
    """What became of a mutant. A fault of the compiler's raises."""
    inputs = inputs_of(name, phase)
    unscheduled = re.sub(
        r"packings = \{.*?\}, |schedule = #[\w.]+(<.*?>)?|rabbet.target .*", "", text
    )
    unscheduled = unscheduled.replace(", }", "}")
    try:
        actual = computed(text, target, inputs)
    except (rabbet.CompilerError, rabbet.DeviceError):
        raise
    except rabbet.InputError as error:
        if "is out of range for axis" in error.message:  # The oracle must find that read too.
            with pytest.raises(Undefined):
                meaning(name, phase, unscheduled)(inputs)
        return "refused when run"
    except rabbet.Error:
        return "refused"
    evaluate = meaning(name, phase, unscheduled)
    try:
        with np.errstate(all="ignore"):
            if not any(where.any() for where in differences(actual, evaluate(inputs))):
                return "matched"
            assert is_only_rounding(actual, evaluate, inputs), "the results differ"
    except Undefined:  # It compiled and ran without a fault, and that is all there is to check.
        return "undefined"
    return "ill-conditioned"


def test_every_mutant_is_refused_or_right(tmp_path):
    first = int(os.environ.get("RABBET_FIRST_MUTANT", 0))
    count = int(os.environ.get("RABBET_MUTANTS", 36))
    tally, faults = Counter(), []
    for seed in range(first, first + count):
        name, phase, target, text = found = mutant(seed)
        try:
            tally[phase, outcome(*found)] += 1
        except (rabbet.Error, AssertionError, pytest.fail.Exception) as error:
            (path := tmp_path / f"{seed}.mlir").write_text(text)
            faults.append(f"seed {seed}: {name}, {phase}, {target}, {path}: {str(error)[:300]}")
    for phase in dict.fromkeys(PHASES):
        counts = sorted((what, n) for (where, what), n in tally.items() if where == phase)
        print(f"\n{phase:10}", ", ".join(f"{n} {what}" for what, n in counts), end="")
    assert not faults, "\n".join(faults)
    # Refusing everything, or excusing it, would also pass.
    by_outcome = Counter(what for _, what in tally.elements())
    assert by_outcome["matched"] >= count * 0.4
    assert by_outcome["undefined"] + by_outcome["ill-conditioned"] <= count * 0.05 + 1


def test_the_graphs_reach_every_schedule():
    texts = [text_of(name, "scheduled", "sm_90a") for name in GRAPHS]
    texts += [
        rabbet.lower(built(name)[0], "scheduled", target="cpu", arch="haswell") for name in GRAPHS
    ]
    found = {kind for text in texts for kind in re.findall(r"schedule = #rabbet\.(\w+)", text)}
    kinds = {kind.mnemonic for target in ("cpu", "cuda") for kind in registered(target)}
    # Upstream cannot run a user's kernel, so test/python/kernel edits those.
    assert found == kinds - {"task_tiles", "block_tiles"}


@pytest.mark.parametrize("name", GRAPHS)
def test_normalisation_leaves_rabbets_own_linalg_alone(name):
    for phase in ("linalg", "kernels"):
        module = ir.Module.parse(text_of(name, phase, "cpu"), create_context())
        assert str(run(module, [NormalizeLinalg()])) == str(module)


@pytest.mark.parametrize("name", GRAPHS)
def test_labels_only_name_kernels(name):
    def code(text):
        lowered = rabbet.lower(text.encode(), "gpu", target="cuda", weights=False)
        return re.sub(r"@\w+_(\d+)", r"@\1", lowered)

    text = text_of(name, "linalg", "cpu")
    assert code(re.sub(r'attrs = +\{rabbet\.op = "[\w.]+"\}', "", text)) == code(text)


UPSTREAM = [
    "linalg-specialize-generic-ops",
    "canonicalize, cse",
    "linalg-fuse-elementwise-ops",
    "linalg-generalize-named-ops, linalg-inline-scalar-operands",
]


@pytest.mark.parametrize("pipeline", UPSTREAM)
@pytest.mark.parametrize("name", GRAPHS)
def test_what_upstreams_passes_make_of_it_compiles(name, pipeline, target):
    graph, inputs = built(name)
    module = ir.Module.parse(text_of(name, "linalg", "cpu"), create_context())
    text = str(run(module, [Upstream(pipeline)]))
    actual = computed(text, "cpu" if target["target"] == "cpu" else "sm_80", inputs)
    expected = graph.evaluate({f"x{i}": x for i, x in enumerate(inputs)}).values()
    assert not any(where.any() for where in differences(actual, expected))
