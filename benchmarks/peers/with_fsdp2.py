"""A plain FSDP2 script, as torch's tutorial has it: torchrun --nproc-per-node W with_fsdp2.py SETTINGS_JSON

It trains raytrain's Llama on random tokens, and prints the seconds that a step takes.
"""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

from raytrain.config.models import LlamaSettings
from raytrain.models.llama import Llama


def main() -> None:
    job = json.loads(sys.argv[1])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = Llama(LlamaSettings(**job["model"]), job["vocabulary"])
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    rounds = job["batch_size"] // (job["slice_size"] * dist.get_world_size())
    ends = []
    for _ in range(job["steps"]):
        for _ in range(rounds):
            tokens = torch.randint(job["vocabulary"], (job["slice_size"], job["window"] + 1))
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
            (loss / rounds).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    if dist.get_rank() == 0:
        print((ends[-1] - ends[job["warm_up"] - 1]) / (job["steps"] - job["warm_up"]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
