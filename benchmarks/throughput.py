"""Trains the same models from the same weights and batches under raytrain and its peers, in alternating runs.

    python benchmarks/throughput.py --data DIR --peer-python peers/bin/python

DIR has ptb/ptb.train.txt, tinyshakespeare/input.txt and cifar10/train.parquet. `--peer-python` has Lightning and
Accelerate installed. raytrain runs as shipped: through Ray, with MLflow, checkpoints and `train.exact`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

import raytrain
from raytrain.config.loading import load_config
from raytrain.data.batches.base import Position
from raytrain.data.prepared.dataset import Dataset
from raytrain.engine.building import build_batches, build_task
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.storage.location import Location

PEERS = Path(__file__).resolve().with_name("peers")
# Only the training steps are compared.
STEPS_ALONE = ["optimizer.schedule={kind: constant, warmup_steps: 0}", "eval.splits=[]", "eval.final_splits=[]"]
ATTACK = ["task.kind=adversarial", "task.attack={kind: pgd, epsilon: 8/255, steps: 10, step_size: 2/255}"]


@dataclass(frozen=True)
class Workload:
    """A shipped config, its data file, and how many of its steps are run and then timed."""

    config: str
    file: str
    steps: int
    warm_up: int
    every: int = 10
    overrides: tuple[str, ...] = ()
    slice_size: int | None = None
    """Unset: a worker's share of the batch."""


WORKLOADS = {
    "lstm": Workload("ptb-small", "ptb/ptb.train.txt", 120, 40, overrides=("data.valid_fraction=0",)),
    "gpt": Workload("shakespeare-gpt-cpu", "tinyshakespeare/input.txt", 220, 60),
    "resnet": Workload("cifar10-resnet20", "cifar10/train.parquet", 30, 10),
    "pgd": Workload("cifar10-resnet20", "cifar10/train.parquet", 5, 1, 1, tuple(ATTACK)),
}
SCRIPTS = {
    "plain": "with_torchrun.py",
    "tuned": "with_torchrun.py",
    "lightning": "with_lightning.py",
    "accelerate": "with_accelerate.py",
    "ray-plain": "with_ray_train.py",
    "ray-tuned": "with_ray_train.py",
}
# These are raytrain too. All but the first exchange gradients over gloo, as workers on several machines do.
VARIANTS = {"raytrain": [], "raytrain-gloo": [], "exact": ["train.exact=true"], "inexact": ["train.exact=false"]}
CONTENDERS = ["raytrain", "plain", "lightning", "accelerate", "ray-plain", "ray-tuned", "raytrain-gloo"]


@dataclass(frozen=True)
class Result:
    """What one run of one contender has measured."""

    step_seconds: float
    first_step_seconds: float
    largest_mb: float
    total_mb: float
    losses: list[float]
    """The mean over each record's steps."""


class Contest:
    """Prepares one workload's first weights and batches, and runs any contender on them."""

    def __init__(self, name: str, workload: Workload, options: argparse.Namespace) -> None:
        self.name = name
        self.options = options
        self.workload = workload
        workers = options.workers
        self.steps = workload.steps
        self.warm_up = workload.warm_up
        self.settings = [
            f"data.train={Path(options.data, workload.file)}",
            f"data.dir={os.getcwd()}/data",
            *STEPS_ALONE,
        ]
        self.settings += [*workload.overrides, f"train.steps={self.steps}", f"log.every_steps={workload.every}"]
        self.batch_size = load_config(workload.config, workload.overrides).train.batch_size
        slice_size = workload.slice_size or self.batch_size // workers
        self.settings += [f"cluster.workers={workers}", f"train.micro_batch_size={slice_size}"]
        self.settings += [
            f"train.precision={options.precision}",
            f"cluster.gpus_per_worker={int(options.device == 'cuda')}",
        ]
        self.job = {"workload": name, "steps": self.steps, "every": workload.every, "workers": workers}
        self.job |= {"device": options.device, "precision": options.precision, "slice_size": slice_size}
        self.job |= self._write_inputs()

    def alternate(self, contenders: list[str]) -> dict[str, list[Result]]:
        results: dict[str, list[Result]] = {contender: [] for contender in contenders}
        for index in range(self.options.rounds):
            order = contenders[::-1] if index % 2 else contenders
            for contender in order:
                result = self.run(contender)
                results[contender].append(result)
                figures = f"{1000 * result.step_seconds:.1f} ms, first step at {result.first_step_seconds:.1f} s"
                print(f"{self.name}, {contender}: {figures}, loss {np.mean(result.losses):.4f}", file=sys.stderr)
        return results

    def run(self, contender: str) -> Result:
        with tempfile.TemporaryDirectory(dir=os.getcwd()) as out:
            started = time.time()
            memory = watched(self._command(contender, out))
            times, losses = self._own_record(out) if Path(out, "run").exists() else self._peer_record(out)
        steady = (times[self.steps] - times[self.warm_up]) / (self.steps - self.warm_up)
        return Result(steady, times[1] - started, *memory, losses)

    def _write_inputs(self) -> dict[str, object]:
        import safetensors.torch

        config = load_config(self.workload.config, self.settings)
        dataset = Dataset.open(Location.of(raytrain.prepare(self.workload.config, *self.settings, quiet=True)["dir"]))
        task = build_task(config, dataset.schema, torch.device("cpu"))
        files = {"weights": os.path.abspath(f"{self.name}.safetensors"), "batches": os.path.abspath(f"{self.name}.npz")}
        weights = {name: tensor.clone() for name, tensor in task.model.state_dict().items()}
        safetensors.torch.save_file(weights, files["weights"])
        batches = build_batches(config, task, dataset)
        columns = {}
        for step in range(self.steps):
            position = batches.after(Position(0, 0), step)
            rows = batches.read(position, 0, batches.size(position))
            inputs, targets = ("image", "label") if "image" in rows else ("inputs", "targets")
            columns[f"{step}/0"] = rows[inputs]
            columns[f"{step}/1"] = rows[targets].astype(np.int64)
        np.savez(files["batches"], **columns)
        self.unit = task.unit
        self.flops = task.flops()
        self.units_per_step = columns["0/1"].size
        return {**files, "model": config.model.values(), "optimizer": config.optimizer.values()}

    def _command(self, contender: str, out: str) -> list[str]:
        python = self.options.peer_python if contender in ("lightning", "accelerate") else sys.executable
        torchrun = [python, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--standalone"]
        torchrun += [f"--nproc-per-node={self.options.workers}"]
        if contender in SCRIPTS:
            job = json.dumps({**self.job, "out": out, "tuned": "tuned" in contender})
            launcher = [python] if contender.startswith("ray") else torchrun
            return [*launcher, str(PEERS / SCRIPTS[contender]), job]
        own = ["-m", "raytrain", "train", self.workload.config, *self.settings, f"run.dir={out}/run"]
        if VARIANTS[contender]:  # Two slices have the same sum in either order, so there would be nothing to compare.
            own += [*VARIANTS[contender], f"train.micro_batch_size={self.batch_size // 4}"]
        through_ray = not VARIANTS[contender] and self.options.workers > 1
        variables = ["env", f"RAYTRAIN_SHARED_MEMORY={int(contender == 'raytrain')}"]
        if through_ray:
            return [*variables, python, *own]
        return [*variables, *torchrun, *own, "tracking.uri=none"]

    def _own_record(self, out: str) -> tuple[dict[int, float], list[float]]:
        entries = list(JournalReader(RunFolder.open(f"{out}/run")).new_entries())
        records = [entry for entry in entries if "train/loss" in entry.metrics]
        first = next(entry.time for entry in entries if entry.kind == "system")  # It follows the first step.
        times = {1: first} | {record.step: record.time for record in records}
        return times, [record.metrics["train/loss"] for record in records]

    def _peer_record(self, out: str) -> tuple[dict[int, float], list[float]]:
        ranks = [json.loads(file.read_text()) for file in sorted(Path(out).glob("rank-*.json"))]
        assert len(ranks) == self.options.workers
        losses = np.mean([rank["losses"] for rank in ranks], 0).reshape(-1, self.workload.every).mean(1)
        return {int(step): when for step, when in ranks[0]["times"].items()}, losses.tolist()


def watched(command: list[str]) -> tuple[float, float]:
    """Runs a command, and returns the peak private memory, in MB, of its largest process and of all together."""
    largest = 0
    total = 0
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [member.memory_info() for member in (process, *process.children(recursive=True))]
                sizes = [(memory.rss - memory.shared) / 1e6 for memory in family]
                largest = max(largest, *sizes)
                total = max(total, sum(sizes))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
        log.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{log.read()[-4000:]}")
    return largest, total


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report(results: dict[str, dict[str, list[Result]]]) -> bool:
    """Prints tables whose ratios pair each run with the first contender's. Returns whether all losses agree."""
    ratios: dict[str, list[float]] = {}
    agree = True
    for name, contenders in results.items():
        base, ours = next(iter(contenders.items()))
        print(
            f"\n| {name} | Step, ms | Speed of {base} over it | First step, s | Largest, MB | All, MB | Loss off by |"
        )
        for contender, runs in contenders.items():
            paired = [run.step_seconds / own.step_seconds for run, own in zip(runs, ours, strict=True)]
            ratios.setdefault(contender, []).append(statistics.median(paired))
            # Augmentation draws other numbers in each, and rounding grows, so the means over the run are compared.
            off = max(abs(np.mean(run.losses) / np.mean(ours[0].losses) - 1) for run in runs)
            agree &= bool(off < 0.1)
            measured = [(run.step_seconds, run.first_step_seconds, run.largest_mb, run.total_mb) for run in runs]
            step, first, largest, total = np.median(measured, 0)
            figures = f"{1000 * step:.1f} | {spread(paired)} | {first:.1f} | {largest:.0f} | {total:.0f} | {off:.2%}"
            print(f"| {contender} | {figures} |")
    means = [f"{contender} {statistics.geometric_mean(values):.2f}" for contender, values in ratios.items()]
    print("\nGeometric means:", ", ".join(means))
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=os.path.abspath, required=True)
    parser.add_argument("--peer-python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=[*VARIANTS, *SCRIPTS], default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(namespace=argparse.Namespace(workers=2, device="cpu", precision="fp32"))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        contests = (Contest(name, WORKLOADS[name], options) for name in options.workloads)
        if not report({contest.name: contest.alternate(options.contenders) for contest in contests}):
            sys.exit("The losses do not agree.")


if __name__ == "__main__":
    main()
