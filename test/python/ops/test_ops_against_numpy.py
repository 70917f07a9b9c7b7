"""Every function of `rabbet.ops` against NumPy: interpreted, on the CPU and on the simulator."""

import re

import pytest
from op_harness import check, on_every_dtype, sample
from op_tables import TABLES

import rabbet
from rabbet import ops

SHAPES = ("fixed", "free", "empty")


def interpreted(graph):
    return graph.evaluate


def compiled(target):
    return lambda graph: rabbet.compile(graph, cache=False, **target).run


def test_every_function_has_a_case():
    texts = " ".join(case.text for table in TABLES.values() for case in table)
    functions = {name for name in ops.__all__ if hasattr(getattr(ops, name), "__wrapped__")}
    assert functions <= set(re.findall(r"(\w+)\(", texts))


@pytest.mark.parametrize("table", TABLES)
def test_interpreted_on_every_dtype(table):
    check(on_every_dtype(TABLES[table]), interpreted, "fixed")


@pytest.mark.parametrize("shapes", ["free", "empty"])
@pytest.mark.parametrize("table", TABLES)
def test_interpreted_on_free_and_empty_shapes(table, shapes):
    check(sample(TABLES[table], every=1), interpreted, shapes)


@pytest.mark.parametrize("shapes", ["fixed", "free"])
def test_a_compiled_sample(shapes, target):
    cases = [case for table in TABLES.values() for case in table]
    check(sample(cases, every=8, offset=4 * SHAPES.index(shapes)), compiled(target), shapes)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("table", TABLES)
def test_compiled_on_every_dtype(table, shapes, target):
    check(on_every_dtype(TABLES[table]), compiled(target), shapes)
