"""Seconds from the command to the first step on a private Ray, beside another checkout, in alternating runs.

    mkdir other && git archive COMMIT | tar -x -C other
    python benchmarks/startup.py --data DIR --beside other

DIR has ptb/ptb.train.txt. Each run is a first one: `ptb-small` on 2 workers in an empty folder, so it also prepares the
data and creates MLflow's database.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = ["cluster.workers=2", "train.steps=20", "log.every_steps=1", "eval.splits=[]", "eval.final_splits=[]"]


def timed(checkout: Path, data: Path) -> tuple[float, float]:
    """Runs the command, and returns the seconds to its first step and to its end."""
    command = [
        sys.executable,
        "-m",
        "raytrain",
        "train",
        "ptb-small",
        f"data.train={data}/ptb/ptb.train.txt",
        *SETTINGS,
    ]
    variables = {**os.environ, "PYTHONPATH": str(checkout), "RAY_ADDRESS": "local"}
    with tempfile.TemporaryDirectory() as folder:
        start = time.time()
        subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True)
        end = time.time()
        lines = [line for file in Path(folder).glob("runs/*/journal/*") for line in file.read_text().splitlines()]
    first = min(entry["time"] for entry in map(json.loads, lines) if "train/loss" in entry.get("metrics", {}))
    return first - start, end - start


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--beside", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    checkouts = [ROOT, options.beside.resolve()]
    runs: dict[Path, list[tuple[float, float]]] = {checkout: [] for checkout in checkouts}
    for index in range(options.rounds):
        order = checkouts[::-1] if index % 2 else checkouts
        for checkout in order:
            runs[checkout].append(timed(checkout, options.data.resolve()))
    print("| Seconds | This checkout | The other | Ratio within a round |")
    for column, name in enumerate(["To the first step", "The whole command, with 20 steps"]):
        own = [run[column] for run in runs[checkouts[0]]]
        other = [run[column] for run in runs[checkouts[1]]]
        ratios = [first / second for first, second in zip(own, other, strict=True)]
        print(f"| {name} | {spread(own)} | {spread(other)} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
