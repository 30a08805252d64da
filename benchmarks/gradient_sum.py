"""Counts the bytes that each rank sends in a step with `train.exact`, beside an all-reduce of the same gradients.

    python -m benchmarks.gradient_sum --workers 4 --slices 4 16 64

The ranks are processes that talk over gloo, and Linux counts what they write to their TCP sockets.
"""

import argparse
import contextlib
import os
import socket
import struct
import tempfile
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import raytrain
from benchmarks.zoo.processes import forked

_WIDTH = 1024
_LAYERS = 6
_FIRST_STEP = 3  # The steps before it also send the first weights, and lay out the buckets.
_STEPS = 4
_BYTES_ACKED = 120  # The offset of tcpi_bytes_acked in Linux's struct tcp_info.


def bytes_sent() -> int:
    """Returns what the other ranks have received from this one so far."""
    dist.barrier()
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(connection.fd)) as twin:
            total += struct.unpack_from("Q", twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), _BYTES_ACKED)[0]
    return total


def model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))


def rows() -> torch.utils.data.Dataset:
    return torch.utils.data.TensorDataset(torch.linspace(0, 1, 1024)[:, None].expand(-1, _WIDTH))


class Counted(raytrain.Task):
    """Notes after each step how many bytes this rank has sent."""

    def loss(self, rows):
        return raytrain.Loss(self.model(rows[0]).square().sum(), len(rows[0]))

    def after_step(self, step):
        Path(f"sent-{dist.get_rank()}-{step}").write_text(str(bytes_sent()))


def most_of_any_rank(count: float) -> float:
    most = torch.tensor(count, dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return float(most)


def bytes_of_a_step(slices: int) -> float:
    here = "benchmarks.gradient_sum"
    config = {
        "run": {"dir": f"run-{slices}"},
        "data": {"kind": f"{here}:rows", "valid_fraction": 0, "loaders": 0},
        "model": f"{here}:model",
        "task": f"{here}:Counted",
        "optimizer": {"kind": "sgd", "lr": 1e-4},
        "train": {"steps": _FIRST_STEP + _STEPS, "batch_size": slices, "micro_batch_size": 1, "exact": True},
        "cluster": {"launcher": "torchrun", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }
    raytrain.train(config, quiet=True)
    steps = (_FIRST_STEP, _FIRST_STEP + _STEPS)
    before, after = (int(Path(f"sent-{dist.get_rank()}-{step}").read_text()) for step in steps)
    return most_of_any_rank((after - before) / _STEPS)


def bytes_of_an_all_reduce() -> float:
    gradients = torch.ones(sum(parameter.numel() for parameter in model().parameters()))
    before = bytes_sent()
    dist.all_reduce(gradients)
    return most_of_any_rank(bytes_sent() - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--slices", type=int, nargs="+", default=[4, 16, 64])
    options = parser.parse_args()
    os.environ["RAYTRAIN_SHARED_MEMORY"] = "0"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        all_reduce = forked(bytes_of_an_all_reduce, options.workers)
        print(f"An all-reduce on {options.workers} workers sends {all_reduce / 1e6:.2f} MB from each.")
        for slices in options.slices:
            sent = forked(partial(bytes_of_a_step, slices), options.workers)
            print(f"With {slices} slices, the busiest rank sends {sent / 1e6:.2f} MB: {sent / all_reduce:.3f} times.")


if __name__ == "__main__":
    main()
