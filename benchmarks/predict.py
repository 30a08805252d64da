"""Times `raytrain predict` on a folder of images, beside a plain DataLoader loop on the same cores.

    python benchmarks/predict.py --photos cifar.parquet

`--photos` is a Parquet file of small images with labels, as the hub has CIFAR-10. Each side is a whole command, which
classifies JPEG copies of them with the same ResNet-20 and writes a CSV. Memory is the peak of all its processes' PSS.
"""

import argparse
import contextlib
import csv
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from PIL import Image

import raytrain

PLAIN = Path(__file__).resolve().parent / "peers" / "plain_predict.py"


def write_images(photos: str, folder: str, count: int) -> None:
    table = pq.read_table(photos)
    cells = next(column for column in table.columns if column.type.num_fields).to_pylist()
    for number in range(count):
        file = Path(folder, f"{number // 1000:03d}", f"{number:06d}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.open(io.BytesIO(cells[number % len(cells)]["bytes"])).convert("RGB").save(file, quality=93)


def measured(command: list[object]) -> tuple[float, float]:
    """Returns the command's seconds, and its peak memory in MB."""
    began = time.perf_counter()
    peak = 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while True:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
            with contextlib.suppress(psutil.TimeoutExpired):
                assert process.wait(0.5) == 0, command
                return time.perf_counter() - began, peak / 1e6


def classes_in(file: str) -> list[str]:
    with open(file, newline="") as table:
        return [row["class"] for row in csv.DictReader(table)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=os.path.abspath, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        here = {"run.dir": "run", "cluster.launcher": "local", "tracking.uri": "none"}
        raytrain.train("cifar10-resnet20", here, {"data.train": options.photos, "train.steps": 40}, quiet=True)
        write_images(options.photos, "few", 5000)
        write_images(options.photos, "many", 50_000)
        ours = [sys.executable, "-m", "raytrain", "predict", "run", "--overwrite", "--out"]
        commands = {
            "raytrain, 5,000": [*ours, "few.csv", "few"],
            "raytrain, 50,000": [*ours, "ours.csv", "many"],
            "plain, no loaders": [sys.executable, PLAIN, "run", "many", "plain.csv", 0],
            "plain, a loader a core": [sys.executable, PLAIN, "run", "many", "plain.csv", os.cpu_count()],
        }
        rounds = [{name: measured(command) for name, command in commands.items()} for _ in range(options.rounds)]
        for name in commands:
            seconds, memory = zip(*(each[name] for each in rounds), strict=True)
            print(
                f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}), "
                f"{statistics.median(memory):.0f} MB ({min(memory):.0f} to {max(memory):.0f})"
            )
        pairs = list(zip(classes_in("ours.csv"), classes_in("plain.csv"), strict=True))
        print(f"The classes agree for {sum(first == second for first, second in pairs):,} of {len(pairs):,} images.")


if __name__ == "__main__":
    main()
