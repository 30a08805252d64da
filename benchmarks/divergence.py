"""Poisoned batches: what they do to a plain PyTorch script, and to raytrain with each of its remedies.

    python benchmarks/divergence.py [--seeds 3] [--optimizer adamw]

An MLP learns a noisy function in one pass over generated rows. In the poisoned data, three rows have a target that is
100,000 times too large. A last run is sent SIGKILL during its first rollback, and resumed on two workers under Ray.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import raytrain
from raytrain.periodic import ticks

STEPS = 2000
BATCH = 32
FEATURES = 8
POISONED_ROWS = 3
RATES = {"momentum": 0.02, "adamw": 0.003}
REMEDIES = {"neither": "train.rollbacks=0", "skip_spikes": "train.skip_spikes=6", "rollbacks": "train.rollbacks=5"}


def points(count: int, seed: int, poisoned: int = 0) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, FEATURES, generator=generator)
    targets = (inputs[:, :4] * inputs[:, 4:].tanh()).sum(1) + torch.randn(count, generator=generator) / 2
    targets[:poisoned] *= 1e5
    return TensorDataset(inputs, targets[:, None])


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))


class Regression(raytrain.Task):
    """Fits the targets by least squares."""

    def loss(self, rows: raytrain.Slice) -> raytrain.Loss:
        inputs, targets = rows
        return raytrain.Loss(F.mse_loss(self.model(inputs), targets, reduction="sum"), len(inputs))


def plain_loss(kind: str, seed: int, poisoned: int) -> float:
    torch.manual_seed(seed)
    model = network()
    if kind == "momentum":
        optimizer = torch.optim.SGD(model.parameters(), RATES[kind], momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATES[kind], weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for inputs, targets in DataLoader(points(STEPS * BATCH, 0, poisoned), BATCH, shuffle=True):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
    inputs, targets = points(4096, 1).tensors
    return F.mse_loss(model(inputs), targets).item()


def config_of(kind: str, seed: int, poisoned: int, name: str) -> dict:
    train = {"count": STEPS * BATCH, "seed": 0, "poisoned": poisoned}
    return {
        "run": {"dir": f"{name}-{seed}", "seed": seed},
        "data": {"kind": "divergence:points", "train": train, "valid": {"count": 4096, "seed": 1}},
        "model": "divergence:network",
        "task": "divergence:Regression",
        "optimizer": {"kind": kind, "lr": RATES[kind], "weight_decay": 0, "schedule": {"kind": "cosine"}},
        "train": {"steps": STEPS, "batch_size": BATCH, "micro_batch_size": BATCH // 2},
        "cluster": {"launcher": "local", "gpus_per_worker": 0},
        "tracking": {"uri": "none"},
    }


def compare(kind: str, seed: int) -> None:
    print(f"Seed {seed}, {kind}: the last validation loss")
    print(
        f"  plain script    clean {plain_loss(kind, seed, 0):.4f}, poisoned {plain_loss(kind, seed, POISONED_ROWS):.4g}"
    )
    clean = raytrain.train(config_of(kind, seed, 0, "clean"), quiet=True).metrics["valid/loss"]
    print(f"  raytrain        clean {clean:.4f}")
    for name, setting in REMEDIES.items():
        try:
            status = raytrain.train(config_of(kind, seed, POISONED_ROWS, name), setting, quiet=True)
        except raytrain.TrainingError as error:
            print(f"  {name:<15} {str(error).partition('. ')[0]}")
            continue
        loss = status.metrics["valid/loss"]
        counts = f"{status.skipped_spikes} spikes skipped, {status.rollbacks} rollbacks"
        print(f"  {name:<15} {loss:.4f} ({loss / clean - 1:+.2%}), {counts}", flush=True)


def kill_during_rollback(kind: str) -> None:
    """The kill comes once the rollback has claimed its attempt, and before it has saved."""
    unbroken = raytrain.status("rollbacks-0")
    if not unbroken.rollbacks:
        print("That run made no rollback, so there is none to kill.")
        return
    Path("job.yaml").write_text(json.dumps(config_of(kind, 0, POISONED_ROWS, "killed")))
    command = [sys.executable, "-m", "raytrain", "train", "job.yaml", REMEDIES["rollbacks"]]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        for _ in ticks(0.001):
            if Path("killed-0/attempts/0002/attempt.json").exists() or process.poll() is not None:
                break
        process.kill()
    killed = raytrain.status("killed-0")
    assert (killed.attempts, killed.rollbacks) == (2, 0), "The kill has missed the rollback."
    subprocess.run([*command, "cluster.launcher=ray", "cluster.workers=2"], check=True)
    resumed = raytrain.status("killed-0")
    assert resumed.weights_sha256 == unbroken.weights_sha256, "The weights differ."
    print(f"Killed during a rollback and resumed on 2 workers: the same weights ({resumed.weights_sha256[:12]}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--optimizer", choices=RATES, default="momentum")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    source = Path(__file__).read_text()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("divergence.py").write_text(source)
        for seed in range(arguments.seeds):
            compare(arguments.optimizer, seed)
        kill_during_rollback(arguments.optimizer)


if __name__ == "__main__":
    main()
