"""The memory, the bytes and the speed of a sharded run on CPUs: python benchmarks/sharding.py PART...

workers  a worker's peak through a start, a save and a resume, sharded and whole, and the bytes that it writes and reads
driver   the peaks of the driver, `check`, `export`, `verify` and `init`, as the model grows
check    the figure of `raytrain check`, beside the busiest worker's peak
speed    a step beside that of a plain FSDP2 script, in alternating runs

Workers run under Ray. A peak is a process's most resident memory, so it needs Linux, and 16 GB. `check` needs
SmolLM2 in the Hugging Face cache.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import psutil

import raytrain
from raytrain.engine.checkpoint.saver import Saver
from raytrain.runs.pieces import PIECE_NAME
from raytrain.storage.location import Location
from tests.support.ranks import call_on
from tests.support.runs import COMMAND, entries

WORDS = 4000
BASE = {
    "run": {"dir": "run"},
    "data": {"train": "train.txt", "valid_fraction": 0},
    "task": {"window": 64, "sample_tokens": 0},
    "model": {"kind": "llama", "hidden": 1024, "heads": 16, "layers": 23, "dropout": 0.1},
    "optimizer": {"kind": "adamw", "lr": 1e-4, "clip": 1},
    "train": {"steps": 3, "batch_size": 4, "micro_batch_size": 1, "shard_model": True, "exact": True},
    "checkpoint": {"every_steps": 2, "keep": 1},
    "cluster": {"workers": 4, "gpus_per_worker": 0, "cpus_per_worker": 0.5, "hang_seconds": 600},
    "tracking": {"uri": "none"},
}
# No rank 0 of a whole model needs less than this one, which neither exchanges nor holds a partial sum.
WHOLE = ["train.shard_model=false", "cluster.workers=1", "train.batch_size=1"]
SMALLER = ["model.hidden=512", "model.layers=8"]
LONG = [*SMALLER, "model.dropout=0", "task.window=512", "train.micro_batch_size=8", "train.batch_size=16"]
SMOL = ["model={kind: huggingface, name: HuggingFaceTB/SmolLM2-135M-Instruct}", "task.window=256"]
CHECKED = {
    "300M, sharded on 4": [],
    "300M, whole on 1": WHOLE,
    "30M, sharded on 2": [*SMALLER, "cluster.workers=2"],
    "30M, whole on 1, 4 slices": [*SMALLER, *WHOLE, "train.batch_size=4"],
    "30M, whole on 1, 4,096 tokens a slice": [*WHOLE, *LONG],
    "30M, sharded on 2, 4,096 tokens a slice": [*LONG, "cluster.workers=2"],
    "the same, with activation checkpointing": [*LONG, "cluster.workers=2", "train.activation_checkpointing=true"],
    # The estimate's constants were fitted to the cases above, and not to these.
    "an LSTM, whole on 1": [*WHOLE, *LONG, "model={kind: lstm, hidden: 1500}", "task.window=70"],
    "GPT-2's layout with dropout, whole on 1": [*WHOLE, *LONG, "model={kind: transformer, hidden: 256, dropout: 0.1}"],
    "SmolLM2-135M, sharded on 2": [*SMOL, "cluster.workers=2"],
    "SmolLM2-135M with LoRA, whole on 1": [*SMOL, *WHOLE, "model.lora=true"],
}


def status_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(field)), 0)


def peaks(*arguments: str) -> tuple[int, int]:
    """Runs a command. Returns its own peak, and the largest of any process that it has started."""
    process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    seen = {0: 0}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for each in (process, *psutil.Process(process.pid).children(recursive=True)):
                seen[each.pid] = max(seen.get(each.pid, 0), status_bytes(each.pid, "VmHWM"))
        time.sleep(0.1)
    assert process.returncode == 0, f"This failed: raytrain {' '.join(arguments)}"
    return seen.pop(process.pid), max(seen.values())


def new_run(*overrides: str) -> tuple[int, int]:
    shutil.rmtree("run", ignore_errors=True)
    return peaks("train", "job.yaml", *overrides)


def traffic_of_a_rank(steps: int) -> dict[str, int]:
    """Trains, and counts the bytes of pieces that this rank writes and reads, and what its first save adds."""
    counts = {"write": 0, "read_range": 0}

    def counting(name: str, method):
        def counted(location, *arguments):
            result = method(location, *arguments)
            counts[name] += len(result or arguments[0]) if PIECE_NAME.fullmatch(location.name) else 0
            return result

        return counted

    def measured(store, saver: Saver, is_last: bool) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        before = status_bytes(os.getpid(), "VmRSS")
        store(saver, is_last)
        saver.wait()
        counts.setdefault("added", status_bytes(os.getpid(), "VmHWM") - before)

    for name in ("write", "read_range"):
        setattr(Location, name, counting(name, getattr(Location, name)))
    store = Saver._store
    Saver._store = lambda saver, is_last: measured(store, saver, is_last)
    raytrain.train("job.yaml", "cluster.launcher=torchrun", f"train.steps={steps}", quiet=True)
    return counts


def workers() -> None:
    results = {}
    for name, overrides in (("whole, on 1 worker", WHOLE), ("sharded, on 4", [])):
        results[name] = new_run(*overrides)[1], peaks("train", "job.yaml", *overrides, "train.steps=5")[1]
        print(f"{name}: {results[name][0] / 1e9:.2f} GB through start and save, {results[name][1] / 1e9:.2f} resumed")
    whole, sharded = map(max, results.values())
    print(f"sharded / whole: {sharded / whole:.0%}")
    shutil.rmtree("run")
    first = call_on(4, partial(traffic_of_a_rank, 1))
    total = sum(counts["write"] for counts in first)
    print(
        f"a checkpoint of {total / 1e9:.2f} GB; each of 4 ranks writes", *(f"{c['write'] / total:.2%}" for c in first)
    )
    print("a save adds this many times a rank's part:", *(f"{c['added'] / c['write']:.2f}" for c in first))
    resumed = call_on(3, partial(traffic_of_a_rank, 2))
    print("each of 3 ranks reads", *(f"{counts['read_range'] / total:.2%}" for counts in resumed))


def driver() -> None:
    for layers in (2, 8, 23):
        size = [f"model.layers={layers}", "cluster.workers=2"]
        measured = {
            "train": new_run(*size, "train.steps=1")[0],
            "init": peaks("train", "job.yaml", *size, "train.steps=0", "init.source=run", "run.dir=next")[0],
            "check": peaks("check", "job.yaml", *size, "--steps", "0")[0],
            "status": peaks("status", "run")[0],
            "verify": peaks("verify", "run")[0],
        }
        for format in ("safetensors", "npz", "huggingface"):
            measured[f"export {format}"] = peaks("export", "run", "--format", format, "--out", f"next/{format}")[0]
        shutil.rmtree("next")
        print(f"{layers} layers, in MB:", ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in measured.items()))


def check() -> None:
    for name, overrides in CHECKED.items():
        expected = raytrain.check("job.yaml", *overrides, steps=0, quiet=True)["memory_bytes"]
        _, peak = new_run(*overrides)
        print(f"{name}: check says {expected / 1e9:.2f} GB, measured {peak / 1e9:.2f}, {expected / peak - 1:+.0%}")


def speed() -> None:
    model = {"hidden": 512, "heads": 8, "layers": 8}
    script = Path(__file__).resolve().with_name("peers") / "with_fsdp2.py"
    for slice_size, batch_size in ((4, 8), (2, 8)):
        job = {"model": model, "vocabulary": WORDS + 2, "window": 256, "steps": 12, "warm_up": 3}
        job |= {"slice_size": slice_size, "batch_size": batch_size}
        settings = {"model": {**model, "dropout": 0}, "task.window": job["window"], "log.every_steps": job["warm_up"]}
        settings |= {"train": {"steps": job["steps"], "batch_size": batch_size, "micro_batch_size": slice_size}}
        settings |= {"cluster": {"workers": 2, "cpus_per_worker": 1}, "checkpoint.every_steps": None}
        ratios = []
        for _ in range(3):
            command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", script, json.dumps(job)]
            plain = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
            shutil.rmtree("run", ignore_errors=True)
            raytrain.train("job.yaml", settings, quiet=True)
            times = [entry.time for entry in entries() if "train/loss" in entry.metrics]
            ours = (times[-1] - times[0]) / (job["steps"] - job["warm_up"])
            ratios.append(plain / ours)
            print(f"  a step takes {ours:.3f} s, and {plain:.3f} s in the script", flush=True)
        print(
            f"{batch_size // slice_size} slices on 2 workers: {statistics.median(ratios):.2f} times the script's speed"
        )


def main() -> None:
    parts = {part.__name__: part for part in (workers, driver, check, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    chosen = parser.parse_args().parts
    root = str(Path(__file__).resolve().parents[1])
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(RAYTRAIN_CACHE_DIR=f"{scratch}/cache", OMP_NUM_THREADS="1", PYTHONPATH=root)
        words = [f"w{number}" for number in range(WORDS)] * 20
        random.Random(0).shuffle(words)
        Path("train.txt").write_text(" ".join(words))
        Path("job.yaml").write_text(json.dumps(BASE))
        for name in chosen:
            parts[name]()


if __name__ == "__main__":
    from benchmarks import sharding  # The ranks import its functions by name.

    sharding.main()
