"""Einstein summation, as one matmul for each operand after the first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rabbet._graph.builder import operation
from rabbet._graph.operands import as_tensors, reduced, stretched, transposed
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import broadcast_shapes
from rabbet._graph.subscripts import axis_labels, malformed
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._linalg import contracted, diagonal
from rabbet.ops._manipulation import moveaxis
from rabbet_runtime.extent import Extent


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[str]

    def axes(self, labels: Sequence[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]


@operation
def einsum(subscripts: str, /, *operands: Operand) -> Tensor:
    """`numpy.einsum`, with the operands contracted from left to right."""
    if not isinstance(subscripts, str):
        raise malformed(f"the subscripts come first, and {subscripts!r} is not a string")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts, tensors = inputs.split(","), as_tensors(*operands)
    if len(texts) != len(tensors):
        raise malformed(f"there are {len(texts)} terms for {len(tensors)} operands")
    terms = [_Term(x, axis_labels(text, x.ndim)) for text, x in zip(texts, tensors, strict=True)]
    wanted = _output_labels(output if arrow else None, terms)
    result, *rest = _broadcast([_without_repeats(term) for term in terms])
    while rest:
        other = rest.pop(0)
        result = _contract(result, other, {*wanted, *(label for t in rest for label in t.labels)})
    result = _summed(result, wanted)
    return transposed(result.tensor, result.axes(wanted))


def _output_labels(text: str | None, terms: Sequence[_Term]) -> list[str]:
    counts = Counter(label for term in terms for label in term.labels)
    if text is None:
        once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
        text = "..." + "".join(once)
    hidden = sum(not label.isalpha() for label in counts)
    labels = axis_labels(text, len(text.replace(".", "")) + hidden)
    if len(set(labels)) != len(labels) or not counts.keys() >= set(labels):
        raise malformed(f"the output {text!r} repeats a label, or has one that no input has")
    return labels


def _without_repeats(term: _Term) -> _Term:
    """`term` with the diagonal taken wherever two axes share a label."""
    x, labels = term.tensor, term.labels
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if x.shape[pair[0]] != x.shape[pair[1]]:
            problem = f"the axes labelled {repeated[0]!r} differ in extent"
            raise shape_error("einsum.extents", problem, "give them different labels")
        x = diagonal(moveaxis(x, pair, (-2, -1)))
        labels = [label for axis, label in enumerate(labels) if axis not in pair] + repeated[:1]
    return _Term(x, labels)


def _broadcast(terms: Sequence[_Term]) -> list[_Term]:
    extents: dict[str, Extent] = {}
    for term in terms:
        for label, extent in zip(term.labels, term.tensor.shape, strict=True):
            (extents[label],) = broadcast_shapes([extent], [extents.get(label, 1)])
    return [_Term(stretched(t.tensor, [extents[n] for n in t.labels]), t.labels) for t in terms]


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(reduced(term.tensor, "sum", axes), [n for n in term.labels if n in kept])


def _contract(lhs: _Term, rhs: _Term, needed: set[str]) -> _Term:
    lhs, rhs = _summed(lhs, {*needed, *rhs.labels}), _summed(rhs, {*needed, *lhs.labels})
    shared = [label for label in lhs.labels if label in rhs.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    result = contracted(
        lhs.tensor, rhs.tensor, lhs.axes(summed), rhs.axes(summed), lhs.axes(batch), rhs.axes(batch)
    )
    return _Term(result, batch + [n for n in lhs.labels + rhs.labels if n not in shared])
