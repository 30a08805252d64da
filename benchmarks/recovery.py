"""Seconds from a fault to the next step, for raytrain and for a plain Ray Train script with Ray's defaults.

    python benchmarks/recovery.py raytrain
    python benchmarks/recovery.py ray-train

Both train a tiny model on one or two workers, each on its own node. Keep the machine idle. The frozen
worker comes last, since Ray Train waits ten minutes for it. raytrain runs with cluster.hang_seconds=10.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.storage.location import Location
from tests.support.cluster import Cluster
from tests.support.runs import LSTM, write_corpus
from tests.support.servers import BIN, running, wait_for

# It loads no data and no checkpoint, and reports nothing, so it restarts as soon as Ray Train can.
PLAIN_SCRIPT = """
import os, time, torch, ray.train, ray.train.torch

def train(config):
    model = ray.train.torch.prepare_model(torch.nn.LSTM(12, 12))
    optimizer, context = torch.optim.Adam(model.parameters()), ray.train.get_context()
    while True:
        model(torch.randn(6, 4, 12))[0].sum().backward()
        optimizer.step()
        if context.get_world_rank() == 0:
            with open(config["steps"], "a") as file:
                print(time.time(), os.getpid(), context.get_world_size(), file=file)

ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"steps": os.path.abspath("steps")},
    scaling_config=ray.train.ScalingConfig(num_workers=(1, 2)),
    run_config=ray.train.RunConfig(storage_path=os.getcwd(), failure_config=ray.train.FailureConfig(max_failures=-1)),
).fit()
"""


class Step(NamedTuple):
    """A training step: when it ended, which group of workers took it, and that group's size."""

    time: float
    group: int
    size: int


class Steps:
    """Reads the steps of a running job, and keeps all that it has read."""

    def __init__(self, system: str) -> None:
        self.all: list[Step] = []
        self._system = system
        self._offset = 0
        self._size = 0
        self._journal = JournalReader(RunFolder(Location.of("run")))

    def first(self, size: int, after_group: int | None) -> Step:
        """Waits for a step by a group of this size, other than `after_group`."""
        read_steps = self._from_journal if self._system == "raytrain" else self._from_file

        def found():
            new_steps = list(read_steps())
            self.all += new_steps
            return next((step for step in new_steps if step.group != after_group and step.size == size), None)

        return wait_for(found, "the next step", seconds=900, pause=0.5)

    def _from_journal(self):
        for entry in self._journal.new_entries():
            self._size = entry.workers or self._size
            if "train/loss" in entry.metrics:
                yield Step(entry.time, entry.attempt, self._size)

    def _from_file(self):
        with contextlib.suppress(FileNotFoundError), open("steps") as file:
            file.seek(self._offset)
            for line in file.read().splitlines(keepends=True):
                if line.endswith("\n"):
                    self._offset += len(line)
                    when, process_id, size = line.split()
                    yield Step(float(when), int(process_id), int(size))


def command(system: str) -> list:
    if system == "ray-train":
        Path("plain.py").write_text(PLAIN_SCRIPT)
        return [sys.executable, "plain.py"]
    write_corpus(".")
    limits = {"train": {**LSTM["train"], "steps": 10**7}, "eval": {"every_steps": 10**7}}
    own = {"checkpoint": {"every_steps": 200}, "cluster": {"workers": [1, 2], "hang_seconds": 10, "max_restarts": 99}}
    Path("job.yaml").write_text(json.dumps({**LSTM, **limits, **own}))
    return [BIN / "raytrain", "train", "job.yaml"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=["raytrain", "ray-train"])
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--losses", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Cluster(jobs=False) as cluster:
        os.chdir(scratch)
        cluster.add_nodes(2)
        faults = {
            "worker killed": (lambda: cluster.nodes[-1].workers()[0].kill(), 2),
            "node lost": (lambda: cluster.lose(cluster.nodes[-1]), 1),
            "node joins": (cluster.add_nodes, 2),
            "drain notice": (lambda: cluster.drain(cluster.nodes[-1]), 1),
            "worker frozen": (lambda: cluster.nodes[-1].workers()[0].suspend(), 2),
        }
        order = ["worker killed"] * options.kills + ["node lost", "node joins"] * options.losses
        steps = Steps(options.system)
        seconds = {name: [] for name in faults}
        with running(command(options.system), Path("log").absolute(), cluster.access):
            group = steps.first(2, None).group
            for name in [*order, "drain notice", "node joins", "worker frozen"]:
                time.sleep(3)
                strike, size = faults[name]
                strike()
                struck = time.time()
                step = steps.first(size, group)
                group = step.group
                pause = step.time - steps.all[steps.all.index(step) - 1].time
                delay = step.time - struck
                seconds[name].append(delay)
                print(f"{name:<14} {delay:6.1f} s to the new group's first step, {pause:.1f} s idle", flush=True)
    for name, values in seconds.items():
        print(f"{name:<14} median {statistics.median(values):6.1f} s of {len(values)}")


if __name__ == "__main__":
    main()
