"""raytrain beside a plain script on one GPU, without Ray or MLflow.

    python benchmarks/gpu.py --data DIR

DIR is as for throughput.py, with mnist/ too. Both sides get the same first weights, batches and precision, and the same
switches: TF32, fused optimizers and attention, channels-last images and a padded vocabulary. The plain script takes its
batch in one piece where that fits, and lets cuDNN choose by timing. All contenders warm up and compile side by side,
and then take turns on the GPU. `--device cpu` tries the script itself, with few steps and a tiny GPT-2.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from throughput import PEERS, WORKLOADS, Contest, Workload, spread

from raytrain.config.loading import load_config
from raytrain.engine.monitoring.reporting import peak_flops

GPT2_VOCABULARY = 50_257
# Made-up words stand in for GPT-2's tokens. Its slices are as shipped, and its batch is a quarter.
GPT2_SETTINGS = ("data.tokenizer=word", "data.valid_fraction=0", "train.batch_size=128")
MNIST = "mnist/train-images-idx3-ubyte.gz"
# Here `steps` are those of one turn. The ResNet's warm-up has seen an epoch's short last batch.
ON_GPU = {
    "gpt2": Workload("gpt2-124m", "words.txt", 2, 6, 2, GPT2_SETTINGS, slice_size=16),
    "resnet": replace(WORKLOADS["resnet"], steps=100, warm_up=100, every=50),
    "resnet-in-8": replace(WORKLOADS["resnet"], steps=100, warm_up=100, every=50, slice_size=16),
    "gpt": replace(WORKLOADS["gpt"], config="shakespeare-gpt", steps=50, warm_up=50, every=50),
    "mnist-pgd": Workload("mnist-pgd", MNIST, 20, 20, 20),
    "lstm": replace(WORKLOADS["lstm"], steps=200, warm_up=200, every=50),
}
TINY = {"gpt2": ("model={hidden: 24, layers: 1}", "task.window=4"), "gpt": ("model.layers=1", "task.window=8")}
PLAIN = {
    "plain": None,
    "plain-compiled": "default",
    "plain-reduce-overhead": "reduce-overhead",
    "plain-max-autotune": "max-autotune",
}
OWN = {
    "raytrain": [],
    "raytrain-one-slice": [],
    "raytrain-eager": ["train.cuda_graphs=false"],
    "raytrain-inexact": ["train.exact=false"],
    "raytrain-ordered-sum": ["train.exact=false"],  # The kernels are free, and the sum is that of train.exact.
    "raytrain-compiled": ["train.compile=true"],
    "raytrain-compiled-one-slice": ["train.compile=true"],
    "raytrain-compiled-inexact": ["train.compile=true", "train.exact=false"],
}
COMMON = ["plain", "plain-reduce-overhead", "plain-max-autotune", "raytrain", "raytrain-eager", "raytrain-inexact"]
# The contenders of each workload. A group is what one H100 can hold at once.
GROUPS = [
    {"gpt2": ["plain-compiled", "raytrain-compiled", "raytrain-compiled-inexact"]},
    {
        "gpt": [*COMMON, "plain-compiled", "raytrain-compiled", "raytrain-compiled-one-slice"],
        "resnet": [*COMMON, "raytrain-compiled"],
        "mnist-pgd": COMMON,
        "lstm": [*COMMON, "plain-compiled"],
        "resnet-in-8": ["raytrain-inexact", "raytrain-ordered-sum", "raytrain"],
    },
]


@dataclass
class Contender:
    """A process that trains one workload in one way."""

    name: str
    process: subprocess.Popen[str]
    loss: float = float("nan")
    """The mean over the last logged steps of the warm-up."""

    def wait(self) -> float:
        """Returns the seconds of a step in the turn that has just ended, or NaN if the process has failed."""
        for line in self.process.stdout:
            word, _, value = line.partition(" ")
            if word == "loss":
                self.loss = float(value)
            elif word == "seconds":
                return float(value)
        return float("nan")

    def take_turn(self, kernels_file: str = "") -> float:
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{kernels_file}\n".encode())
        return self.wait()


class OneDevice(Contest):
    """A workload in single processes, where neither side has a process group."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        workload = workload_for(name, options.device == "cuda")
        steps = workload.warm_up + (options.rounds + 1) * workload.steps + 1
        super().__init__(name, replace(workload, steps=steps), options)
        self.job |= {"warm_up": workload.warm_up, "turn": workload.steps, "config": workload.config}
        self.job["workload"] = name.removesuffix("-in-8")

    def start(self, contender: str, processes: contextlib.ExitStack) -> Contender:
        job = {**self.job, "name": f"{self.name}, {contender}", "tuned": True}
        if contender in PLAIN:
            script = "on_one_device.py"
            job["compile"] = PLAIN[contender]
        else:
            script = "raytrain_in_turns.py"
            job["settings"] = [
                *self.settings,
                "train.compile=false",
                *OWN[contender],
                f"run.dir=runs/{self.name}-{contender}",
            ]
            job["settings"] += ["cluster.launcher=local", "tracking.uri=none", "checkpoint.every_seconds=3600"]
            if "one-slice" not in contender and not self.workload.slice_size:
                shipped = load_config(self.workload.config).train.micro_batch_size
                job["settings"].append(f"train.micro_batch_size={shipped}")
        command = [sys.executable, str(PEERS / script), json.dumps(job)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return Contender(contender, processes.enter_context(process))

    def race(self, contenders: list[Contender]) -> bool:
        """Prints a table whose ratios pair the turns of one round. Returns whether all losses agree."""
        seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        for index in range(self.options.rounds):
            for contender in contenders[::-1] if index % 2 else contenders:
                seconds[contender.name].append(contender.take_turn())
        first = contenders[0]
        peak = peak_flops(torch.device(self.options.device))
        print(f"\n| {self.name} | Step, ms | {self.unit}/s | Speed over {first.name} | Of peak FLOPs | Loss off by |")
        agree = True
        for contender in contenders:
            step = statistics.median(seconds[contender.name])
            rate = self.units_per_step / step
            ratios = [base / own for base, own in zip(seconds[first.name], seconds[contender.name], strict=True)]
            of_peak = f"{rate * self.flops / peak:.1%}" if peak else "-"
            off = abs(contender.loss / first.loss - 1)
            agree &= off < 0.1
            figures = f"{1000 * step:.2f} | {rate:,.0f} | {spread(ratios)} | {of_peak} | {off:.2%}"
            print(f"| {contender.name} | {figures} |", flush=True)
        return agree


def workload_for(name: str, on_gpu: bool) -> Workload:
    workload = ON_GPU[name]
    if name == "gpt2":
        words = torch.randperm(70 * GPT2_VOCABULARY, generator=torch.Generator().manual_seed(0))
        lines = (words % (GPT2_VOCABULARY - 2)).split(1000)
        Path(workload.file).write_text("\n".join(" ".join(map(str, line.tolist())) for line in lines))
        workload = replace(workload, file=os.path.abspath(workload.file))
    if on_gpu:
        return workload
    return replace(workload, steps=1, warm_up=2, every=2, overrides=workload.overrides + TINY.get(name, ()))


def run(entries: dict[str, list[str]], options: argparse.Namespace) -> bool:
    """Races the contenders that are entered for each workload. Returns whether all losses agree."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.ExitStack() as processes:
        fields = {}
        for name, names in entries.items():
            contest = OneDevice(name, options)
            fields[contest] = [contest.start(contender, processes) for contender in names]
        everyone = [contender for contenders in fields.values() for contender in contenders]
        for contender in everyone:
            contender.wait()
        agreements = [contest.race(contenders) for contest, contenders in fields.items()]
        for contender in everyone:
            if options.kernels and contender.name in OWN:
                contender.take_turn(options.kernels)
            contender.process.stdin.close()
        return all(agreements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=os.path.abspath, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=["bf16", "tf32", "fp32"], default="bf16")
    parser.add_argument("--workloads", nargs="+", choices=ON_GPU, default=list(ON_GPU))
    parser.add_argument("--contenders", nargs="+", choices=[*PLAIN, *OWN])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", type=os.path.abspath, help="A file that gets the time of raytrain's kernels.")
    options = parser.parse_args(namespace=argparse.Namespace(workers=1))
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("There is no GPU here. `--device cpu` tries the script without one.")
    print(torch.cuda.get_device_name() if on_gpu else "CPU", "with torch", torch.__version__, "in", options.precision)
    agreements = [
        run({name: options.contenders or names for name, names in group.items() if name in options.workloads}, options)
        for group in GROUPS
    ]
    if not all(agreements):
        sys.exit("The losses do not agree.")


if __name__ == "__main__":
    main()
