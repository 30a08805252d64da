"""Double DQN (van Hasselt, Guez and Silver, 2016) on stored transitions: python dqn.py [KEY=VALUE ...].

Each move on a square grid costs 1 until the agent reaches the last corner, so the optimal values are known.
"""

import copy
import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import raytrain

SIDE = 4
DISCOUNT = 0.9
MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]


def write_transitions(path: str, count: int = 4000) -> None:
    """Saves random moves from random squares."""
    generator = np.random.default_rng(0)
    state = generator.integers(SIDE**2 - 1, size=count)
    action = generator.integers(len(MOVES), size=count)
    position = (np.stack(np.divmod(state, SIDE), 1) + np.array(MOVES)[action]).clip(0, SIDE - 1)
    next_state = position[:, 0] * SIDE + position[:, 1]
    np.savez(path, state=state, action=action, reward=-np.ones(count), next=next_state, done=next_state == SIDE**2 - 1)


def optimal_values(states: Tensor) -> Tensor:
    moves_left = 2 * (SIDE - 1) - states // SIDE - states % SIDE
    return -(1 - DISCOUNT**moves_left) / (1 - DISCOUNT)


class QNetworks(nn.Module):
    """Holds the online and the target network. The target is part of the model, so it is saved with it."""

    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.online = nn.Sequential(nn.Embedding(SIDE**2, hidden), nn.ReLU(), nn.Linear(hidden, len(MOVES)))
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, states: Tensor) -> Tensor:
        return self.online(states)


class DoubleDqn(raytrain.Task):
    """Regresses each move's value on the target network's value of the move that the online one would make next."""

    unit = "transitions"
    metrics = {"value_error": "min"}

    def __init__(self, model: QNetworks, copy_every: int = 40) -> None:
        super().__init__(model)
        self.copy_every = copy_every

    def loss(self, rows: raytrain.Slice) -> raytrain.Loss:
        values = self.model(rows["state"])
        with torch.no_grad():
            choice = self.model(rows["next"]).argmax(1, keepdim=True)
            future = self.model.target(rows["next"]).gather(1, choice).squeeze(1)
        taken = values.gather(1, rows["action"][:, None]).squeeze(1)
        loss = F.smooth_l1_loss(taken, rows["reward"] + DISCOUNT * future * ~rows["done"])
        error = (values.amax(1) - optimal_values(rows["state"])).abs().mean()
        return raytrain.Loss.mean(loss, len(values), value_error=error)

    def after_step(self, step: int) -> None:
        if step % self.copy_every == 0:
            self.model.target.load_state_dict(self.model.online.state_dict())


CONFIG = {
    "run": {"dir": "runs/dqn"},
    "data": {"kind": "table", "train": "transitions.npz"},
    "model": QNetworks,
    "task": DoubleDqn,
    "optimizer": {"lr": 1e-2, "schedule": "cosine"},
    "train": {"steps": 800, "batch_size": 128, "micro_batch_size": 64},
    "eval": {"every_steps": 100},
    "cluster": {"workers": "auto"},
}

if __name__ == "__main__":
    write_transitions("transitions.npz")
    raytrain.train(CONFIG, *sys.argv[1:])
