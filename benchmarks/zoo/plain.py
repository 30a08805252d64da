"""The reference: what a DDP script with one rank for each micro-batch computes, in one process.

It takes raytrain's seeds and its order of rows. No other code of the engine's runs here.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.zoo.case import BATCH_SIZE, CLIP, EVERY, SEED, SLICE_SIZE, Case
from raytrain.rng import CPU, reseed

_RANKS = -(-BATCH_SIZE // SLICE_SIZE)
_OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}


@dataclass(frozen=True)
class Trained:
    """What a plain loop ends with."""

    first_weights: dict[str, Tensor]
    last_weights: dict[str, Tensor]
    parameters: int
    losses: dict[str, dict[int, float]]
    """Each curve by its name in raytrain, and then by step."""


def train_plainly(case: Case, batches: list[list[int]]) -> Trained:
    """Trains on `batches`, which list the rows of each step."""
    ranks = [_build(case) for _ in range(_RANKS)]
    model = ranks[0].model
    first_weights = _weights(model)
    train = case.dataset("train", **case.dataset_args)
    valid = case.dataset("valid", **case.dataset_args)
    options = dict(case.optimizer)
    optimizer = _OPTIMIZERS[options.pop("kind")](model.parameters(), **options)
    losses = {"train/loss": {}, "valid/loss": {}}
    for done, rows in enumerate(batches):
        step = done + 1
        losses["train/loss"][step] = _backward(ranks, _micro_batches(train, rows), done)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        _broadcast(ranks)
        last_weights = _weights(model)
        if step % EVERY == 0 or step == len(batches):
            losses["valid/loss"][step] = _validate(ranks, _micro_batches(valid, range(len(valid))))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Trained(first_weights, last_weights, parameters, losses)


def _weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _build(case):
    reseed(CPU, SEED, "weights")
    return case.task(case.model())


def _micro_batches(dataset, rows):
    samples = [dataset[row] for row in rows]
    return [dataset.collate(samples[start : start + SLICE_SIZE]) for start in range(0, len(samples), SLICE_SIZE)]


def _backward(ranks, micro_batches, done):
    """Leaves the gradient of the batch's mean loss on rank 0, and returns that loss."""
    losses = []
    for index, (task, rows) in enumerate(zip(ranks, micro_batches, strict=False)):
        reseed(CPU, SEED, done, "main", 0, index)
        losses.append(task.loss(rows))
    count = sum(loss.count for loss in losses)
    for task in ranks:
        task.model.zero_grad()
    for loss in losses:
        (loss.total / count).backward()
    for copies in zip(*(task.model.parameters() for task in ranks), strict=True):
        gradients = [copy.grad for copy in copies if copy.grad is not None]
        copies[0].grad = sum(gradients) if gradients else None
    return float(sum(loss.total.detach() for loss in losses) / count)


@torch.no_grad()
def _broadcast(ranks):
    """Gives every rank the parameters and buffers of rank 0."""
    tensors = [itertools.chain(task.model.parameters(), task.model.buffers()) for task in ranks]
    for source, *copies in zip(*tensors, strict=True):
        for copy in copies:
            copy.data = source.clone()  # A buffer may have grown.


@torch.no_grad()
def _validate(ranks, micro_batches):
    losses = []
    for index, (task, rows) in enumerate(zip(ranks, micro_batches, strict=False)):
        reseed(CPU, SEED, "evaluation", index, 0)
        task.model.eval()
        losses.append(task.evaluate(rows))
        task.model.train()
    return float(sum(loss.total for loss in losses) / sum(loss.count for loss in losses))
