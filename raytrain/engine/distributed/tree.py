"""The fixed binary tree in which the slices of a batch are added, since a floating-point sum depends on its order.

Slices 0 and 1 are added, and 2 and 3, and then those two sums, and so on. A rank takes a run of neighbouring slices, so
it can add whole subtrees by itself, and the result is the same wherever the runs are cut.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Subtree(NamedTuple, Generic[T]):
    """Holds the sum of `size` slices from `start`. The size is a power of two, and divides the start."""

    start: int
    size: int
    value: T


class Tree(Generic[T]):
    """Takes neighbouring subtrees from left to right, and adds two as soon as they are siblings."""

    def __init__(self, add: Callable[[T, T], T], subtrees: Iterable[Subtree[T]] = ()) -> None:
        self.subtrees: list[Subtree[T]] = []
        self._add = add
        for subtree in subtrees:
            self.push(*subtree)

    def push(self, start: int, size: int, value: T) -> None:
        while self.subtrees and self.subtrees[-1].size == size and start // size % 2 == 1:
            left = self.subtrees.pop()
            start = left.start
            size *= 2
            value = self._add(left.value, value)
        self.subtrees.append(Subtree(start, size, value))

    def total(self) -> T:
        """Adds what is left, from the right. That is the whole tree's sum with its missing leaves left out."""
        *earlier, value = (subtree.value for subtree in self.subtrees)
        for left in reversed(earlier):
            value = self._add(left, value)
        return value


Plan = tuple[tuple[Subtree[None], ...], ...]
"""For each rank, the subtrees that it has once it has added its own slices."""


def share_of(rank: int, ranks: int, count: int) -> range:
    """Returns a rank's run of `count` slices. The first ranks get work first."""
    busy = max(1, min(ranks, count))
    return range(math.ceil(rank * count / busy), min(count, math.ceil((rank + 1) * count / busy)))


@functools.cache
def plan_of(ranks: int, count: int, present: int) -> Plan:
    """Plans a batch that has only the first `present` of `count` slices, as an epoch's last batch may."""
    plan = []
    for rank in range(ranks):
        leaves = (Subtree(index, 1, None) for index in share_of(rank, ranks, count) if index < present)
        plan.append(tuple(Tree(lambda *_: None, leaves).subtrees))
    return tuple(plan)


@functools.cache
def additions_of(plan: Plan) -> list[list[tuple[int, int]]]:
    """Numbers the plan's subtrees, and lists rounds of independent `left += right` that leave their sum in number 0."""
    rounds: list[list[tuple[int, int]]] = []
    subtrees = [subtree for of_rank in plan for subtree in of_rank]
    ready_at = [0] * len(subtrees)

    def record(left: int, right: int) -> int:
        depth = max(ready_at[left], ready_at[right])
        if depth == len(rounds):
            rounds.append([])
        rounds[depth].append((left, right))
        ready_at[left] = depth + 1
        return left

    Tree(record, (Subtree(start, size, number) for number, (start, size, _) in enumerate(subtrees))).total()
    return rounds


def add_by_key(left: dict[T, Any], right: dict[T, Any]) -> dict[T, Any]:
    """Adds two dicts of arrays or tensors. A key that only one of them has keeps its value."""
    return left | right | {key: left[key] + right[key] for key in left.keys() & right.keys()}
