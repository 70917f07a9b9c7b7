"""RNN, GRU and LSTM. The inputs' share of the gates is one matrix product, before the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rabbet import ops
from rabbet._from_onnx.converters.activations import ACTIVATIONS
from rabbet._from_onnx.converters.indexing import reversed_prefixes
from rabbet._from_onnx.converters.loops import repeat
from rabbet._from_onnx.node import Node, check_rank
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, converted, sliced, widened
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError

Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class _Layer:
    """One direction of a layer. `recurrence` is [hidden, gates * hidden]."""

    node: Node
    recurrence: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def gates(self, x: Tensor) -> list[Tensor]:
        """The pieces of the last axis of `x`, each as long as the hidden state."""
        size, axis = self.recurrence.shape[0], x.ndim - 1
        count = self.node.static(x.shape[axis] // size)
        return [sliced(x, axis, gate * size, size) for gate in range(count)]

    def activate(self, which: int, x: Tensor) -> Tensor:
        bound = self.node.get("clip")
        return self.activations[which](x if bound is None else ops.clip(x, -bound, bound))


def _rnn_step(layer: _Layer, x: Tensor, h: Tensor) -> list[Tensor]:
    return [layer.activate(0, x + (prim.matmul(h, layer.recurrence) + layer.bias))]


def _gru_step(layer: _Layer, x: Tensor, h: Tensor) -> list[Tensor]:
    (x_z, x_r, x_n), size = layer.gates(x), h.shape[1]
    if layer.node.get("linear_before_reset"):
        h_z, h_r, h_n = layer.gates(prim.matmul(h, layer.recurrence) + layer.bias)
        h_n *= layer.activate(0, x_r + h_r)
    else:
        first_two = prim.matmul(h, sliced(layer.recurrence, 1, 0, 2 * size))
        h_z, h_r = layer.gates(first_two + sliced(layer.bias, 0, 0, 2 * size))
        reset = layer.activate(0, x_r + h_r) * h
        h_n = prim.matmul(reset, layer.gates(layer.recurrence)[2]) + layer.gates(layer.bias)[2]
    update = layer.activate(0, x_z + h_z)
    return [(1 - update) * layer.activate(1, x_n + h_n) + update * h]


def _lstm_step(layer: _Layer, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, o, f, candidate = layer.gates(x + (prim.matmul(h, layer.recurrence) + layer.bias))
    peepholes = [] if layer.peepholes is None else layer.gates(layer.peepholes)
    if peepholes:
        i, f = i + peepholes[0] * c, f + peepholes[2] * c
    i = layer.activate(0, i)
    f = 1 - i if layer.node["input_forget"] else layer.activate(0, f)
    c = f * c + i * layer.activate(1, candidate)
    o = layer.activate(0, o + peepholes[1] * c if peepholes else o)
    return [o * layer.activations[2](c), c]


@dataclass(frozen=True)
class _Cell:
    step: Callable[..., list[Tensor]]
    gates: int
    states: int
    activations: tuple[str, ...]


_CELLS = {
    "RNN": _Cell(_rnn_step, 1, 1, ("Tanh",)),
    "GRU": _Cell(_gru_step, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": _Cell(_lstm_step, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@converter(*_CELLS)
def recurrent(node: Node, x: Tensor, w: Tensor, r: Tensor, *rest: Tensor | None) -> list[Tensor]:
    cell, reversals = (
        _CELLS[node.operator.removeprefix("DynamicQuantize")],
        node.choice("direction", _REVERSALS),
    )
    bias, lengths, *initial, peepholes = (*rest, *[None] * 5)[:5]
    for name, tensor in {"X": x, "W": w, "R": r}.items():
        check_rank(tensor, name, 3)
    is_batch_first = bool(node.get("layout"))
    steps = widened(ops.moveaxis(x, 0, 1) if is_batch_first else x)
    count, size, depth = len(reversals), node.get("hidden_size", r.shape[2]), w.shape[2]
    if size == 0:
        raise ModelError("the hidden size is 0")
    steps = node.sizes.conform(steps, [*steps.shape[:2], depth], "X has the input size of W")

    def by_direction(given: Tensor | None, name: str, *shape: object) -> Sequence[Tensor]:
        full: list = [count, *shape]  # type: ignore[type-arg]
        if given is None:
            return ops.unstack(ops.zeros(full, dtype=steps.dtype))
        return ops.unstack(node.sizes.conform(widened(given), full, f"the shape of {name}"))

    width = cell.gates * size
    weights, recurrences = by_direction(w, "W", width, depth), by_direction(r, "R", width, size)
    biases, peeps = by_direction(bias, "B", 2 * width), by_direction(peepholes, "P", 3 * size)
    initial = [ops.moveaxis(s, 0, 1) if is_batch_first and s is not None else s for s in initial]
    states = [
        by_direction(s, "an initial state", steps.shape[1], size) for s in initial[: cell.states]
    ]
    activations = _activations(node, cell, count)

    results = []
    for d, is_reversed in enumerate(reversals):
        own = sliced(biases[d], 0, width, width)
        layer = _Layer(
            node, recurrences[d].mT, own, None if peepholes is None else peeps[d], activations[d]
        )
        projected = prim.matmul(steps, weights[d].mT) + sliced(biases[d], 0, 0, width)
        results.append(_run(layer, cell, projected, [s[d] for s in states], lengths, is_reversed))
    every, *finals = zip(*results, strict=True)
    outputs = [ops.stack(every, axis=1), *(ops.stack(final) for final in finals)]
    if is_batch_first:
        outputs = [ops.moveaxis(output, -2, 0) for output in outputs]
    return [converted(output, x.dtype) for output in outputs]


def _run(
    layer: _Layer,
    cell: _Cell,
    projected: Tensor,
    state: Sequence[Tensor],
    lengths: Tensor | None,
    is_reversed: bool,
) -> list[Tensor]:
    """Every hidden state, then the final states. A sample past its length stands still."""
    node = layer.node
    if lengths is not None:
        what = "sequence_lens has a length for each sample"
        lengths = converted(node.sizes.conform(lengths, [projected.shape[1]], what), "int64")

    def directed(x: Tensor) -> Tensor:
        if not is_reversed or lengths is None:
            return prim.reverse(x, [0]) if is_reversed else x
        return ops.moveaxis(reversed_prefixes(node, ops.moveaxis(x, 0, 1), lengths), 0, 1)

    source = directed(projected)

    def step(time: Tensor, before: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        after = cell.step(layer, prim.gather(source, [time]), *before)
        row = after[0]
        if lengths is not None:
            is_live = along(time < lengths, 0, 2)
            row = ops.where(is_live, row, 0)
            after = [ops.where(is_live, new, old) for new, old in zip(after, before, strict=True)]
        return after, [row] if node.wants(0) else []

    final, stacks = repeat(node, projected.shape[0], state, step)
    if lengths is not None:
        final = [ops.where(along(lengths > 0, 0, 2), x, 0) for x in final]
    return [directed(stacks[0]) if stacks else ops.expand_dims(final[0], 0), *final]


def _activations(node: Node, cell: _Cell, directions: int) -> list[list[Activation]]:
    """Those of each direction. Only functions that take an alpha or a beta use one up."""
    each = len(cell.activations)
    names = node.get("activations") or cell.activations * directions
    if len(names) < each * directions or any(name.lower() not in ACTIVATIONS for name in names):
        raise ModelError(f"{list(names)} is not a list of {each * directions} known activations")
    pools = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))

    def bound(name: str) -> Activation:
        function, defaults = ACTIVATIONS[name.lower()]
        parameters = [next(pool, default) for pool, default in zip(pools, defaults, strict=False)]
        return lambda x: function(x, *parameters)

    return [[bound(name) for name in names[d * each : (d + 1) * each]] for d in range(directions)]
