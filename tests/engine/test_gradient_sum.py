"""The sum of the slices' gradients on real ranks, against a recursive sum in one process."""

import itertools
import operator
import os
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from raytrain.engine.distributed import buckets
from raytrain.engine.distributed.gradient_sum import GradientSum
from raytrain.engine.distributed.group import Group
from raytrain.errors import TrainingError
from raytrain.rng import CPU
from tests.support.ranks import call_on


def awkward_parameters():
    types = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
    tensors = [torch.ones(5, 3, dtype=dtype) for dtype in types]
    tensors += [torch.ones(()), torch.ones(0, 2), torch.ones(3, 5).T, torch.ones(6, 8).T[:5, :3], torch.ones(5, 3)]
    return list(map(nn.Parameter, tensors))


def slice_loss(parameters, update, index):
    """Uses a random half of the parameters, with gradients of very unequal sizes. The last one's is sparse."""
    draws = random.Random(f"{update} {index}")
    generator = torch.Generator().manual_seed(draws.getrandbits(32))
    loss = torch.zeros((), requires_grad=True)
    for parameter in parameters:
        if draws.random() < 0.5:
            continue
        if parameter is parameters[-1]:
            parameter = F.embedding(torch.randint(5, (4,), generator=generator), parameter, sparse=True)
        factors = torch.randn(parameter.shape, generator=generator) * 10 ** draws.randint(-3, 2)
        factors = factors * (factors.abs() > factors.abs().mean())  # Zeros of either sign.
        loss = loss + (parameter * factors).real.sum()
    return loss


def recursive_sum(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    left = recursive_sum(terms[:half])
    right = recursive_sum(terms[half:])
    if left is None or right is None:
        return right if left is None else left
    return (left + right).coalesce() if left.is_sparse else left + right


def plain_gradients(update, present):
    by_slice = []
    for index in range(present):
        parameters = awkward_parameters()
        slice_loss(parameters, update, index).backward()
        parameters[-1].grad = parameters[-1].grad.coalesce() if parameters[-1].grad is not None else None
        by_slice.append([parameter.grad for parameter in parameters])
    return [recursive_sum(terms) for terms in zip(*by_slice, strict=True)]


def run_update(total, group, slices, present, loss_of):
    total.begin(present)
    for index in group.share(slices):
        if index < present:
            total.add(index, loss_of(index).backward, torch.tensor(index + 1))
    count, _ = total.finish(total.own(), group.any)
    assert count == present * (present + 1) / 2


def compare_with_plain_sums():
    group = Group(CPU)
    compared = 0
    buckets._BUCKET_BYTES = 100
    for shares, ordered, slices in itertools.product("01", (True, False), (1, 2, 3, 7, 16)):
        os.environ["RAYTRAIN_SHARED_MEMORY"] = shares
        parameters = awkward_parameters()
        total = GradientSum(parameters, group, slices, ordered, copies=False)
        for update, present in enumerate((1, slices, slices, (slices + 1) // 2, slices)):
            run_update(total, group, slices, present, partial(slice_loss, parameters, update))
            for parameter, expected in zip(parameters, plain_gradients(update, present), strict=True):
                require_equal(parameter.grad, expected, ordered)
                compared += expected is not None
    return compared


def require_equal(gradient, expected, ordered):
    if expected is None:
        assert gradient is None
    elif not ordered:
        largest = float(expected.to_dense().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(gradient.to_dense(), expected.to_dense(), rtol=0, atol=0.03 * largest)
    else:
        torch.testing.assert_close(gradient, expected, rtol=0, atol=0, check_stride=not expected.is_sparse)
        if not (expected.is_sparse or expected.is_complex()):
            assert gradient.signbit().equal(expected.signbit())


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_every_kind_of_gradient_has_the_trees_bits_over_gloo_and_shared_memory(workers):
    assert min(call_on(workers, compare_with_plain_sums)) > 500


def observe_sending(reentrant_from):
    """Returns for each of three updates whether the last layer's gradient had left when the first's arrived."""
    os.environ["RAYTRAIN_SHARED_MEMORY"] = "0"
    buckets._BUCKET_BYTES = 1
    group = Group(CPU)
    torch.manual_seed(0)
    first, middle, last = (nn.Linear(4, 4, bias=False) for _ in range(3))
    total = GradientSum([first.weight, middle.weight, last.weight], group, 2, ordered=True, copies=False)
    sent_early = []

    def loss_of(update, index):
        hidden = first(torch.full((4,), index + 1.0))
        for _ in range(2):
            hidden = checkpoint(middle, hidden, use_reentrant=update >= reentrant_from)
        return last(hidden).square().sum()

    for update in range(3):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sending:
            handle = first.weight.register_hook(lambda _, sending=sending: sent_early.append(sending.called))
            try:
                run_update(total, group, 2, 2, partial(loss_of, update))
            except TrainingError as error:
                return str(error)
            handle.remove()
        (expected,) = torch.autograd.grad(loss_of(-1, 0) + loss_of(-1, 1), middle.weight)
        torch.testing.assert_close(middle.weight.grad, expected)
    return sent_early


def observe_three_ways():
    return [observe_sending(reentrant_from) for reentrant_from in (3, 0, 2)]


def test_buckets_leave_during_the_backward_pass_unless_a_gradient_may_come_twice():
    for ordinary, reentrant, turned_reentrant in call_on(2, observe_three_ways):
        assert ordinary == [False, True, True]
        assert reentrant == [False, False, False]
        assert "Call checkpoint() with use_reentrant=False" in turned_reentrant


def use_small_collectives():
    group = Group(CPU)
    with mock.patch.object(dist, "isend", wraps=dist.isend) as sending:
        flags = group.any(*(rank == group.rank for rank in range(6)))
    return flags, sending.call_count, group.reduce_object([group.rank], operator.add)


def test_flags_and_objects_cross_five_ranks_in_three_rounds():
    results = call_on(5, use_small_collectives)
    assert [result[:2] for result in results] == [([True] * 5 + [False], 3)] * 5
    assert results[0][2] == [0, 1, 2, 3, 4]
