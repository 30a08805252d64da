"""Seeds the global random number generators from a key, so that no generator's state has to be saved."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from raytrain.data.batches.shuffle import derive_seed

CPU = torch.device("cpu")


def reseed(device: torch.device, *key: int | str) -> None:
    """Seeds Python's, NumPy's and torch's global generators from a hash of the key."""
    seed_generators(device, derive_seed(*key))


def seed_generators(device: torch.device, seed: int) -> None:
    random.seed(seed)
    # NumPy uses the same algorithm as Python, so with the same seed it would repeat Python's draws.
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    # torch.manual_seed visits every kind of device, and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def generators_restored(device: torch.device = CPU) -> Iterator[None]:
    """Puts the global generators back after the block. The caller may be a notebook that draws from them too."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
