"""Mutated IR text gets a diagnostic, or compiles and matches the reference. Nothing aborts."""

import pytest
from fuzz_ir_text import SEEDS, fuzz
from mlir import ir

from rabbet_dialect.module import check_program


def test_the_seeds_are_valid(context):
    for seed in SEEDS:
        check_program(ir.Module.parse(seed))


@pytest.mark.parametrize("count", [250, pytest.param(5_000, marks=pytest.mark.slow)])
def test_mutants(count):
    outcomes = fuzz(count)
    assert not outcomes["FAILED"] and not outcomes["ABORTED"], outcomes
    assert outcomes["compiled and matched"] > count / 10
