"""Random numbers as a function of where they are drawn."""

import torch

from raytrain.data.shuffle import derive_seed


def reseed(device: torch.device, *key: int | str) -> None:
    # torch.manual_seed visits every kind of device, and takes a hundred times as long.
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
