"""The first float32 sample of each operator in PyTorch's own tests."""

import random
import tomllib
from pathlib import Path

import pytest
import torch
from op_db_sweep import OPERATORS, outcome

LISTED = tomllib.loads(Path(__file__).with_name("op_db_refusals.toml").read_text())
EXPECTED = {
    name: kind for kind, groups in LISTED.items() for group in groups for name in group["operators"]
}
NAMES = [name for name, op in OPERATORS.items() if op.supports_dtype(torch.float32, "cpu")]
QUICK = random.Random(0).sample(NAMES, 12)


def test_the_list_has_only_operators_and_leaves_most_to_rabbet():
    assert set(EXPECTED) <= set(NAMES)
    assert len(NAMES) - len(EXPECTED) >= 500


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES]
)
def test_an_operator_is_right_or_is_listed(name):
    sample = next(iter(OPERATORS[name].sample_inputs("cpu", torch.float32)))
    result = outcome(name, sample)
    assert result.startswith(EXPECTED.get(name, "right")), "update op_db_refusals.toml"
    if result.startswith("refused"):
        assert outcome(name, sample, fallback=True) == "right"
