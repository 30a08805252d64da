"""Seconds from a fault to the next step: for raytrain, another checkout of it, and a plain Ray Train script.

    python benchmarks/recovery.py raytrain ../raytrain-0.1.0 ray-train
    python benchmarks/recovery.py raytrain --hosts --faults silent join silent

Each trains a tiny model on one or two workers, each on its own node. Keep the machine idle. Ray Train, which has Ray's
defaults, waits ten minutes for a frozen worker. raytrain has its defaults too, but cluster.hang_seconds=10 if one is to
freeze. `--hosts` needs root, in a network namespace with no route out.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.storage.location import Location
from tests.support.cluster import Cluster
from tests.support.hosts import Network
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
# For each fault, what it does to the cluster and its last node, and how many workers are then left.
FAULTS = {
    "kill": (lambda cluster, node: node.workers()[0].kill(), 2),
    "lose": (lambda cluster, node: cluster.lose(node), 1),
    "join": (lambda cluster, node: cluster.add_nodes(), 2),
    "drain": (lambda cluster, node: cluster.drain(node), 1),
    "freeze": (lambda cluster, node: node.workers()[0].suspend(), 2),
    "silent": (lambda cluster, node: node.host.silence(), 1),
}
USUAL_FAULTS = ["kill"] * 5 + ["lose", "join"] * 2 + ["drain", "join", "freeze"]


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
        read_steps = self._from_file if self._system == "ray-train" else self._from_journal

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


def command(system: str, freezes: bool) -> list:
    if system == "ray-train":
        Path("plain.py").write_text(PLAIN_SCRIPT)
        return [sys.executable, "plain.py"]
    write_corpus(".")
    limits = {"train": {**LSTM["train"], "steps": 10**7}, "eval": {"every_steps": 10**7}}
    cluster = {"workers": [1, 2], "max_restarts": 99} | ({"hang_seconds": 10} if freezes else {})
    own = {"checkpoint": {"every_steps": 200}, "cluster": cluster}
    Path("job.yaml").write_text(json.dumps({**LSTM, **limits, **own}))
    return [BIN / "raytrain", "train", "job.yaml"]


def measure(system: str, options: argparse.Namespace) -> dict[str, list[float]]:
    variables = {} if system in ("raytrain", "ray-train") else {"PYTHONPATH": os.path.abspath(system)}
    seconds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        network = stack.enter_context(Network()) if options.hosts else None
        cluster = stack.enter_context(Cluster(variables, jobs=False, network=network))
        cluster.add_nodes(2)
        steps = Steps(system)
        train = command(system, "freeze" in options.faults)
        stack.enter_context(running(train, Path("log").absolute(), {**cluster.access, **variables}))
        group = steps.first(2, None).group
        for name in options.faults:
            time.sleep(options.pause)
            strike, size = FAULTS[name]
            strike(cluster, cluster.nodes[-1])
            struck = time.time()
            step = steps.first(size, group)
            group = step.group
            idle = step.time - steps.all[steps.all.index(step) - 1].time
            seconds[name].append(step.time - struck)
            print(f"{name:<7} {step.time - struck:6.1f} s to the new group's first step, {idle:.1f} s idle", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("systems", nargs="+", help="raytrain, ray-train, or the folder of another checkout")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=USUAL_FAULTS)
    parser.add_argument("--pause", type=float, default=30, help="the seconds of training before each fault")
    parser.add_argument("--hosts", action="store_true", help="put each node in namespaces")
    options = parser.parse_args()
    if "silent" in options.faults and not options.hosts:
        parser.error("A silent node needs --hosts.")
    for system in options.systems:
        for name, values in measure(system, options).items():
            spread = f"{min(values):.1f} to {max(values):.1f}"
            print(f"{system}: {name:<7} median {statistics.median(values):.1f} s ({spread}) of {len(values)}")


if __name__ == "__main__":
    main()
