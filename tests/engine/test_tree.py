"""The tree in which slices are added, against a recursive definition of it."""

from hypothesis import given
from hypothesis import strategies as st

from raytrain.engine.distributed.tree import Subtree, Tree, additions_of, plan_of, share_of


def brackets(left, right):
    return f"({left}+{right})"


def expected(start, stop):
    """The left part is the largest power of two that leaves something for the right."""
    if stop - start == 1:
        return str(start)
    half = 1 << (stop - start - 1).bit_length() - 1
    return brackets(expected(start, start + half), expected(start + half, stop))


@given(st.integers(1, 70), st.integers(1, 70), st.data())
def test_any_number_of_ranks_adds_the_same_pairs(ranks, count, data):
    present = data.draw(st.integers(1, count))
    plan = plan_of(ranks, count, present)
    subtrees = []
    for rank in range(ranks):
        leaves = [Subtree(index, 1, str(index)) for index in share_of(rank, ranks, count) if index < present]
        own = Tree(brackets, leaves).subtrees
        assert [subtree[:2] for subtree in own] == [subtree[:2] for subtree in plan[rank]]
        subtrees += own
    assert Tree(brackets, subtrees).total() == expected(0, present)

    values = [subtree.value for subtree in subtrees]
    for pairs in additions_of(plan):
        assert len({number for pair in pairs for number in pair}) == 2 * len(pairs)
        for left, right in pairs:
            values[left] = brackets(values[left], values[right])
    assert values[0] == expected(0, present)


@given(st.integers(1, 600), st.integers(1, 600))
def test_the_shares_are_even_and_start_at_the_first_rank(ranks, count):
    shares = [share_of(rank, ranks, count) for rank in range(ranks)]
    assert [index for share in shares for index in share] == list(range(count))
    busy = [len(share) for share in shares[:count]]
    assert 0 < min(busy) >= max(busy) - 1


@given(st.integers(1, 64), st.integers(1, 600))
def test_a_rank_sends_at_most_the_documented_number_of_subtrees(ranks, count):
    longest = -(-count // ranks)
    assert max(map(len, plan_of(ranks, count, count))) <= max(1, 2 * (longest.bit_length() - 1) + 1)


@given(st.integers(1, 9), st.integers(0, 6))
def test_a_power_of_two_of_slices_on_each_rank_makes_one_subtree(ranks, exponent):
    count = ranks << exponent
    assert set(map(len, plan_of(ranks, count, count))) == {1}
