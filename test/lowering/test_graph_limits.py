"""Long chains and deep calls take no stack, and what would not fit is refused."""

import pytest
from mlir import ir

import rabbet
from rabbet._graph import primitives as p
from rabbet_dialect import create_context
from rabbet_lowering import graph
from rabbet_lowering.linalg import ConvertToLinalg

T = "tensor<i1>"
LENGTH = 1500  # More than Python's default recursion limit.


def call(number, operand="%x", result="%y"):
    return f"{result} = func.call @f{number}({operand}) : ({T}) -> {T}"


def inlined(count, body):
    """Inline `count` functions, each of which has `body(the next one's number)`."""
    bodies = [body(number + 1) for number in range(count)] + [f"%y = rabbet.not %x : {T}"]
    text = "\n".join(
        f"func.func {'private' * bool(n)} @f{n}(%x: {T}) -> {T} {{ {ops}\n return %y : {T} }}"
        for n, ops in enumerate(bodies)
    )
    with create_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        graph.InlineCalls().run(module)
        module.operation.verify()
        return str(module)


def test_a_deep_chain_of_calls_is_inlined():
    text = inlined(LENGTH, lambda n: f"{call(n, result='%z')}\n %y = rabbet.not %z : {T}")
    assert text.count("rabbet.not") == LENGTH + 1


def test_exponential_growth_is_refused_before_it_starts():
    with pytest.raises(rabbet.ModelError, match="more than 2,000,000 ops"):
        inlined(100, lambda n: f"{call(n, result='%z')}\n {call(n, operand='%z')}")


def test_recursion_is_refused():
    with pytest.raises(rabbet.ModelError, match="cycle"):
        inlined(3, lambda n: call(1 + n % 2))


def test_calls_cannot_nest_regions_past_the_limit():
    def branch(n):
        then = f"{call(n, result='%z')}\n rabbet.yield %z : {T}"
        return f"%y = rabbet.cond %x : {T} {{ {then} }} else {{ rabbet.yield %x : {T} }}"

    assert inlined(32, branch).count("rabbet.cond") == 32
    with pytest.raises(rabbet.ModelError, match="nest 33 deep"):
        inlined(33, branch)


def test_a_rule_does_not_follow_a_long_chain():
    g = rabbet.Graph("chain")
    x = y = g.input("x", (2,), "float32")
    for _ in range(LENGTH):
        y = p.concat([y, x], 0)
    g.output("first", p.slice(y, [1], [1], [1]))
    with g.module.context, ir.Location.unknown():
        for step in [*graph.pipeline(), ConvertToLinalg()]:
            step.run(g.module)
        assert g.module.operation.verify()
