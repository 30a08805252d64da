"""Runs a 12-trial sweep of shakespeare-gpt-cpu unbroken, and again with two kills, and compares the two.

    python benchmarks/sweep.py FOLDER TEXT [--full]

TEXT is tinyshakespeare. With --full it then trains the trials that were stopped early to their ends, to show which
would have won the whole grid.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import raytrain
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader

GRID = ["optimizer.lr=[5e-4,1e-3,2e-3,4e-3]", "optimizer.weight_decay=[0.01,0.1,0.5]"]
FULL_STEPS = 12 * 2000
# The first kill falls within the first rung, and the second within the last.
KILL_AFTER_STEPS = (1200, 5500)
RAYTRAIN = [sys.executable, "-m", "raytrain"]


def steps_trained(sweep: Path) -> int:
    """Counts the steps that ran, including those that ran twice."""
    total = 0
    for folder in sweep.glob("trial-*/run.json"):
        step = 0
        for entry in JournalReader(RunFolder.open(folder.parent)).new_entries():
            if entry.kind != "started":
                total += max(entry.step - step, 0)
            step = entry.step
    return total


def run_sweep(folder: Path, text: str, kills: tuple[int, ...]) -> dict:
    command = [*RAYTRAIN, "sweep", "shakespeare-gpt-cpu", *GRID, "sweep.stop_early=true", f"data.train={text}"]
    command += [f"run.dir={folder}", "--json"]
    began = time.monotonic()
    for steps in kills:
        process = subprocess.Popen(command, start_new_session=True)
        while steps_trained(folder) < steps:
            assert process.poll() is None, "The sweep ended before its kill."
            time.sleep(3)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    steps = steps_trained(folder)
    best = raytrain.status(report["best"])
    print(
        f"{folder.name}: {steps:,} steps, {steps / FULL_STEPS:.1%} of the grid's, in {time.monotonic() - began:.0f} s"
    )
    print(f"  best {report['trials'][0]['settings']}, loss {report['trials'][0]['value']:.4f}, {best.weights_sha256}")
    return report


def outcome(report: dict) -> list:
    return [
        (trial["settings"], trial["value"], raytrain.status(trial["run"]).weights_sha256) for trial in report["trials"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=os.path.abspath)
    parser.add_argument("--full", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    os.chdir(arguments.folder)
    unbroken = run_sweep(Path("unbroken"), arguments.text, ())
    killed = run_sweep(Path("killed"), arguments.text, KILL_AFTER_STEPS)
    print("All trials' scores and weights are equal:", outcome(unbroken) == outcome(killed), flush=True)
    if arguments.full:
        alone = ["cluster.launcher=local", "cluster.workers=1", "tracking.uri=none"]
        commands = [[*RAYTRAIN, "train", trial["run"], *alone] for trial in killed["trials"]]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda command: subprocess.run(command, check=True, capture_output=True), commands))
        for run in sorted(raytrain.list_runs("killed"), key=lambda run: run["best"]["value"]):
            print(f"  {run['run']}  loss {run['best']['value']:.4f}")


if __name__ == "__main__":
    main()
