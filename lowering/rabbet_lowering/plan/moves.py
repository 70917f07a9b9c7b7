"""Settles the moves at returns, yields, loop entries and ties: by merging tensors, or by copies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from rabbet_lowering.plan.draft import (
    Draft,
    DraftBranch,
    DraftLoop,
    DraftStep,
    Move,
    Tensor,
    Transfer,
)

Copies: TypeAlias = list[tuple[Tensor, Tensor]]


def settle_moves(draft: Draft) -> dict[int, Copies]:
    """Merge what can be merged. Returns the (source, destination) copies left at each position."""
    copies: dict[int, Copies] = {}

    # In the order written, so that a tensor's life is known in full before it is itself merged.
    def visit(steps: Sequence[DraftStep]) -> None:
        for step in steps:
            match step:
                case Transfer(position, moves):
                    for move in moves:
                        _merge_if_safe(move, position)
                    copies[position] = _in_safe_order(step, draft)
                case DraftBranch(_, first, second) | DraftLoop(first, _, second):
                    visit(first)
                    visit(second)

    visit(draft.steps)
    return copies


def _merge_if_safe(move: Move, position: int) -> None:
    source, destination = move.source.root(), move.destination.root()
    if source is destination or source.space != "arena" or source.start <= move.free_after:
        return
    if move.overwritten and source.end > position:
        return
    source.home = destination
    destination.start = min(destination.start, source.start)


def _in_safe_order(transfer: Transfer, draft: Draft) -> Copies:
    """Order simultaneous copies so that none overwrites what another has yet to read."""
    pairs = [(move.source.root(), move.destination.root()) for move in transfer.moves]
    source_of = {destination: source for source, destination in pairs if source is not destination}
    readers = Counter(source_of.values())
    copies: Copies = []

    def copy_chain(destination: Tensor) -> None:
        """Fill `destination`, then the source that this has freed, and so on."""
        while destination in source_of and not readers[destination]:
            source = source_of.pop(destination)
            copies.append((source, destination))
            readers[source] -= 1
            destination = source

    for destination in list(source_of):
        copy_chain(destination)

    # What remains are cycles, such as a swap. Each is opened by setting one value aside.
    for destination in list(source_of):
        if destination in source_of:
            source = source_of[destination]
            spare = Tensor(source.type, source.size, transfer.position, transfer.position)
            draft.tensors.append(spare)
            copies.append((source, spare))
            source_of[destination] = spare
            readers[source] -= 1
            copy_chain(source)
    return copies
