"""Random numbers as a function of where they are drawn."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from raytrain.data.batches.shuffle import derive_seed

CPU = torch.device("cpu")


def reseed(device: torch.device, *key: int | str) -> None:
    """Python's, NumPy's and torch's global generators."""
    seed = derive_seed(*key)
    # NumPy's generator is Python's, so given the same seed it would repeat Python's draws.
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    # torch.manual_seed visits every kind of device, and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def generators_restored(device: torch.device = CPU) -> Iterator[None]:
    """The caller may be a notebook, with random numbers of its own."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
