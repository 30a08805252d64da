"""How long a step stalls for a 500 MB checkpoint to MinIO: python benchmarks/checkpoints.py

Every way of saving is put into raytrain's own loop, on two ranks, so that the steps are the same. It starts its own
MinIO, and needs what `make setup` installs on the PATH.
"""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import s3fs
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

from raytrain.engine.checkpoint.saver import Saver
from tests.support.ranks import finish_on
from tests.support.runs import write_corpus
from tests.support.servers import Minio

EVERY = 25
SAVES = 3
# 42 million parameters, each with Adam's two moments.
SETTINGS = {"model.kind": "transformer", "model.hidden": 768, "model.layers": 6, "task.window": 24}
SETTINGS |= {"train.batch_size": 2, "train.micro_batch_size": 1, "train.steps": EVERY * (SAVES + 1) + 1}
SETTINGS |= {"optimizer.lr": 1e-4, "eval.splits": [], "eval.final_splits": [], "log.every_steps": 10}
SETTINGS |= {"checkpoint.every_steps": EVERY, "checkpoint.every_seconds": None}


def state_of(saver: Saver) -> dict:
    return {name: saver._state.parts[name].state_dict()["tensors"] for name in ("model", "optimizer/main")}


def blocking(saver: Saver) -> None:
    if saver._writer:
        with s3fs.S3FileSystem().open(f"runs/blocking-{saver._progress.step}.pt", "wb") as file:
            torch.save(state_of(saver), file)


def async_save(saver: Saver, pending: list = []) -> None:  # noqa: B006
    if saver._writer:
        while pending:
            pending.pop().result()
        writer = FsspecWriter(f"s3://runs/async-{saver._progress.step}", sync_files=False)
        pending.append(dcp.async_save(state_of(saver), storage_writer=writer, no_dist=True))


WAYS = {"none": lambda _: None, "raytrain": Saver._store, "blocking": blocking, "async_save": async_save}


def save_by(way: str, rank: int) -> None:
    """Makes this rank save in the given way, and times the first save to the end of the interval after the last."""
    stalls = []
    starts = []

    def save(saver: Saver) -> None:
        starts.append(time.perf_counter())
        if len(starts) <= SAVES:
            WAYS[way](saver)
            stalls.append(time.perf_counter() - starts[-1])
        elif len(starts) == SAVES + 1 and rank == 0:
            Path("result.json").write_text(json.dumps([stalls, starts[-1] - starts[0]]))

    Saver._store = save


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), Minio(Path(scratch)) as minio:
        os.environ.update(minio.variables, RAYTRAIN_CACHE_DIR=f"{scratch}/cache")
        s3fs.S3FileSystem().mkdir("runs")
        write_corpus(scratch)
        for index, way in enumerate([*WAYS, "none"]):
            finish_on(2, SETTINGS, f"run.dir=s3://runs/{index}", setup=partial(save_by, way), quiet=True)
            stalls, seconds = json.loads(Path("result.json").read_text())
            listed = ", ".join(f"{1000 * stall:.0f}" for stall in stalls)
            print(f"{way}: stalls of {listed} ms, median {1000 * statistics.median(stalls):.0f}", end="; ")
            print(f"{EVERY * SAVES} steps and {SAVES} saves take {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
