"""raytrain beside a plain script on one GPU, in alternating runs, without Ray or MLflow.

    python benchmarks/gpu.py --data DIR

DIR is as for throughput.py. Both sides get the same first weights, batches, slices and precision, and the same kernels:
TF32, cuDNN's choice by timing, fused optimizers and attention, channels-last images and a padded vocabulary. Each is
run eager and compiled. `--device cpu` tries the script itself, with few steps and a tiny GPT-2.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from throughput import PEERS, WORKLOADS, Contest, Result, Workload, spread

from raytrain.engine.monitoring.reporting import peak_flops

GPT2_VOCABULARY = 50_257
# Made-up words stand in for GPT-2's tokens. Its slices are as shipped, and its batch is an eighth.
GPT2_SETTINGS = ("data.tokenizer=word", "data.valid_fraction=0", "train.batch_size=64")
ON_GPU = {
    "lstm": replace(WORKLOADS["lstm"], steps=1000, warm_up=200, every=50),
    "gpt": replace(WORKLOADS["gpt"], steps=500, warm_up=100, every=50),
    "resnet": replace(WORKLOADS["resnet"], steps=400, warm_up=100, every=50),
    "gpt2": Workload("gpt2-124m", "words.txt", 20, 5, 5, GPT2_SETTINGS, slice_size=16),
}
TINY_GPT2 = ("model={hidden: 24, layers: 1}", "task.window=4")


@dataclass(frozen=True)
class Contender:
    """One way to train a workload, and the contender whose speed it is divided by."""

    beside: str
    is_raytrain: bool = False
    compile: bool = False
    exact: bool = False


CONTENDERS = {
    "plain": Contender("plain"),
    "raytrain": Contender("plain", is_raytrain=True),
    "raytrain-exact": Contender("raytrain", is_raytrain=True, exact=True),
    "plain-compiled": Contender("plain", compile=True),
    "raytrain-compiled": Contender("plain-compiled", is_raytrain=True, compile=True),
}


class OneDevice(Contest):
    """A workload in a single process, where neither side has a process group."""

    def _command(self, contender: str, out: str) -> list[str]:
        chosen = CONTENDERS[contender]
        if not chosen.is_raytrain:
            job = {**self.job, "out": out, "tuned": True, "compile": chosen.compile}
            return [sys.executable, str(PEERS / "on_one_device.py"), json.dumps(job)]
        settings = [*self.settings, f"train.compile={chosen.compile}", f"train.exact={chosen.exact}"]
        settings += ["cluster.launcher=local", "tracking.uri=none", f"run.dir={out}/run"]
        return [sys.executable, "-m", "raytrain", "train", self.workload.config, *settings]


@contextlib.contextmanager
def busy_samples(on_gpu: bool) -> Iterator[list[tuple[float, float]]]:
    """Yields a list that fills with times, each with the share of the moment before it in which the GPU was busy."""
    samples: list[tuple[float, float]] = []
    if not on_gpu:
        yield samples
        return
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}", "--loop-ms=100"]
    command += ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as monitor:
        readings = ((time.time(), int(line) / 100) for line in monitor.stdout if line.strip().isdigit())
        reader = threading.Thread(target=samples.extend, args=(readings,))
        reader.start()
        try:
            yield samples
        finally:
            monitor.terminate()
            reader.join()


def report(contest: Contest, results: dict[str, list[Result]], samples: list[tuple[float, float]]) -> bool:
    """Prints a table whose ratios pair the runs of one round. Returns whether all losses agree."""
    peak = peak_flops(torch.device(contest.options.device))
    reference = np.mean(next(iter(results.values()))[0].losses)
    print(f"\n| {contest.name} | Step, ms | {contest.unit}/s | Speed ratio | Of peak FLOPs | GPU busy | Loss off by |")
    agree = True
    for name, runs in results.items():
        step = statistics.median(run.step_seconds for run in runs)
        rate = contest.units_per_step / step
        beside = CONTENDERS[name].beside
        ratio = "-"
        if beside != name and beside in results:
            paired = [other.step_seconds / run.step_seconds for run, other in zip(runs, results[beside], strict=True)]
            ratio = f"{spread(paired)} of {beside}"
        of_peak = f"{rate * contest.flops / peak:.1%}" if peak else "-"
        shares = [share for when, share in samples if any(run.steady[0] < when < run.steady[1] for run in runs)]
        busy = f"{statistics.mean(shares):.0%}" if shares else "-"
        off = max(abs(np.mean(run.losses) / reference - 1) for run in runs)
        agree &= bool(off < 0.1)
        print(f"| {name} | {1000 * step:.2f} | {rate:,.0f} | {ratio} | {of_peak} | {busy} | {off:.2%} |", flush=True)
    return agree


def workload_for(name: str, on_gpu: bool) -> Workload:
    workload = ON_GPU[name]
    if name == "gpt2":
        words = torch.randperm(40 * GPT2_VOCABULARY, generator=torch.Generator().manual_seed(0))
        lines = (words % (GPT2_VOCABULARY - 2)).split(1000)
        Path(workload.file).write_text("\n".join(" ".join(map(str, line.tolist())) for line in lines))
        workload = replace(workload, file=os.path.abspath(workload.file))
    if on_gpu:
        return workload
    overrides = workload.overrides
    if name == "gpt2":
        overrides += TINY_GPT2
    return replace(workload, steps=6, warm_up=2, every=2, overrides=overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=os.path.abspath, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=["bf16", "tf32", "fp32"], default="bf16")
    parser.add_argument("--workloads", nargs="+", choices=ON_GPU, default=list(ON_GPU))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(namespace=argparse.Namespace(workers=1))
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("There is no GPU here. `--device cpu` tries the script without one.")
    print(torch.cuda.get_device_name() if on_gpu else "CPU", "with torch", torch.__version__, "in", options.precision)
    agree = True
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in options.workloads:
            contest = OneDevice(name, workload_for(name, on_gpu), options)
            with busy_samples(on_gpu) as samples:
                results = contest.alternate(options.contenders)
            agree &= report(contest, results, samples)
    if not agree:
        sys.exit("The losses do not agree.")


if __name__ == "__main__":
    main()
