"""A plain DDP script."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import Log, job_of_command, load


def train(job):
    device = torch.device(job["device"])
    model, batches = load(job, dist.get_rank(), dist.get_world_size())
    wrapped = DistributedDataParallel(model.to(device), gradient_as_bucket_view=job["tuned"])
    optimizer = model.optimizer()
    log = Log(job, dist.get_rank())
    for batch in batches:
        optimizer.zero_grad()
        loss = wrapped(*(column.to(device, non_blocking=True) for column in batch))
        loss.backward()
        if model.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), model.clip)
        optimizer.step()
        log.step(loss)
    dist.barrier()


if __name__ == "__main__":
    job = job_of_command()
    alone_on_gpu = job["device"] == "cuda" and os.environ["WORLD_SIZE"] == "1"
    dist.init_process_group("nccl" if alone_on_gpu else "gloo")
    train(job)
    dist.destroy_process_group()
