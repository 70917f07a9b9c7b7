"""Settles the moves at returns, yields, loop entries and ties: by merging tensors, or by copies."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from rabbet_lowering.plan.draft import Draft, DraftBranch, DraftLoop, DraftStep, Tensor, Transfer

Copies: TypeAlias = list[tuple[Tensor, Tensor]]
_Lives: TypeAlias = list[tuple[int, int]]


def settle_moves(draft: Draft) -> dict[int, Copies]:
    """Merge what can be merged. Returns the (source, destination) copies left at each position.

    This is the coalescing of a register allocator: the two sides of a move share their memory
    unless there is a time when both are live.
    """
    lives: dict[Tensor, _Lives] = defaultdict(list)
    for tensor in draft.tensors:
        for life in tensor.lives():
            insort(lives[tensor.root()], life)
    transfers = list(_transfers(draft.steps))
    for move in (move for transfer in transfers for move in transfer.moves):
        _merge_if_safe(move.source.root(), move.destination.root(), lives)
    for root, times in lives.items():
        root.start, root.end = times[0][0], times[-1][1]
    return {transfer.position: _in_safe_order(transfer, draft) for transfer in transfers}


def _transfers(steps: Sequence[DraftStep]) -> Iterator[Transfer]:
    for step in steps:
        match step:
            case Transfer():
                yield step
            case DraftBranch(_, first, second) | DraftLoop(first, _, second):
                yield from _transfers(first + second)


def _merge_if_safe(a: Tensor, b: Tensor, lives: dict[Tensor, _Lives]) -> None:
    guest, home = (a, b) if a.space == "arena" else (b, a)
    if guest is home or guest.space != "arena" or not home.is_writable:
        return
    few, many = sorted((lives[guest], lives[home]), key=len)
    for start, end in few:
        before = bisect_left(many, (end,))
        if before and many[before - 1][1] > start:
            return
    for life in few:
        insort(many, life)
    del lives[guest]
    guest.home, lives[home] = home, many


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
