"""What a GPU can compute at best: NVIDIA's figures for dense 16-bit products."""

import re

import torch

# The first whose words are all in the device's name.
_TERAFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "L40S": 362,
    "L4": 121,
    "A100": 312,
    "A10": 125,
    "V100": 125,
    "T4": 65,
}


def peak_flops(device: torch.device) -> float | None:
    return peak_of(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def peak_of(name: str) -> float | None:
    words = set(re.split(r"[ -]", name))
    known = (1e12 * peak for model, peak in _TERAFLOPS.items() if words.issuperset(model.split()))
    return None if "MIG" in words else next(known, None)
