"""Measures preparing and reading text, beside Hugging Face's datasets and LitData.

    python benchmarks/data.py --text input.txt --tokenizer tokenizer.json --peer-python peers/bin/python

The corpora are the lines of `--text`, drawn at random. `--peer-python` has datasets and litdata installed. It starts
its own MinIO, and needs what `make setup` installs on the PATH.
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
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import s3fs

import raytrain
from raytrain.data.batches.base import Position
from raytrain.data.batches.tokens import ShuffledWindows
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.manifest import Shard
from raytrain.data.prepared.split import Split
from raytrain.storage.location import Location
from tests.support.runs import COMMAND, curve
from tests.support.servers import Minio

PEERS = Path(__file__).with_name("data_peers.py")
WINDOW = 1024
BATCH = 16
REPEATS = 3
# Its steps are short, so that any wait for data shows.
SMALL_MODEL = [
    "model.layers=1",
    "train.steps=400",
    "train.batch_size=4",
    "train.micro_batch_size=4",
    "task.window=256",
    "eval.max_batches=1",
    "eval.every_steps=400",
    "cluster.launcher=local",
    "tracking.uri=none",
    "data.tokenizer=byte",
]


def write_corpora(text: str, megabytes: int) -> None:
    lines = Path(text).read_text().splitlines()
    generator = random.Random(0)
    with open(f"{megabytes}.jsonl", "w") as records, open(f"{megabytes}.txt", "w") as plain:
        while plain.tell() < megabytes * 1e6:
            document = "\n".join(generator.choices(lines, k=generator.randrange(20, 200)))
            print(json.dumps({"text": document}), file=records)
            print(document, file=plain)


class Measurement(NamedTuple):
    """This is what one process took, and what it printed."""

    seconds: float
    peak_mb: float
    """Without the page cache."""
    output: str


def measured(*command: object) -> Measurement:
    start = time.perf_counter()
    peak = 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(IndexError, OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.split("RssAnon:")[1].split()[0]))
            time.sleep(0.05)
        log.seek(0)
        assert process.returncode == 0, log.read()
        return Measurement(time.perf_counter() - start, peak / 1000, process.stdout.read())


def prepare(options: argparse.Namespace, megabytes: int) -> Measurement:
    shutil.rmtree("subwords", ignore_errors=True)
    data = [
        f"data.train={megabytes}.jsonl",
        f"data.tokenizer={options.tokenizer}",
        "data.dir=subwords",
        "data.valid_fraction=0",
    ]
    return measured(*COMMAND, "prepare", "gpt2-124m", "--json", *data)


def preparing(options: argparse.Namespace) -> None:
    large = prepare(options, 1000)
    ours = []
    peers = {"map": [], "bare": []}
    for _ in range(REPEATS):
        small = prepare(options, 100)
        ours.append(small.seconds)
        for name, seconds in peers.items():
            peer = json.loads(measured(options.peer_python, PEERS, name, "100.jsonl", options.tokenizer).output)
            assert peer["tokens"] == json.loads(small.output)["splits"]["train"]["tokens"]
            seconds.append(peer["seconds"])
    times = {
        "raytrain prepare, whole command": ours,
        "datasets.map, 2 processes": peers["map"],
        "encode_batch, in memory": peers["bare"],
    }
    for name, seconds in times.items():
        print(f"{name}: {spread(seconds)} s; ours is {spread(np.divide(seconds, ours).tolist())} times as fast")
    memory = f"{small.peak_mb:.0f} and {large.peak_mb:.0f} MB"
    print(f"prepare, 100 MB and 1 GB: {small.seconds:.1f} and {large.seconds:.1f} s, {memory}")


def reading(options: argparse.Namespace) -> None:
    if not Path("subwords").exists():
        prepare(options, 100)
    folder = next(Path("subwords").glob("*/manifest.json")).parent
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(affinity)})
    for window in (WINDOW, 64):
        speeds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            batches = ShuffledWindows(Dataset.open(Location.of(folder)).splits["train"], BATCH, window, 0)
            tokens = sum(
                batches.read(Position(0, index), 0, BATCH)["inputs"].size for index in range(batches.per_epoch)
            )
            speeds.append(tokens / (time.perf_counter() - start) / 1e6)
        print(f"raytrain, windows of {window}: {spread(speeds)} million tokens/s")
    for name in ("datasets", "litdata"):
        speeds = json.loads(measured(options.peer_python, PEERS, name, folder).output.splitlines()[-1])
        print(f"{name}, windows of {WINDOW}: {spread(speeds)} million tokens/s")
    os.sched_setaffinity(0, affinity)


def seeking(_: argparse.Namespace) -> None:
    """Only the finding is timed: every shard of the manifest opens as the same array."""
    count = 1 << 22
    tokens = np.zeros(count, np.uint16)
    shards = [Shard(file="", count=count, size=2 * count, sha256="") for _ in range(10**12 // count + 1)]
    split = Split(lambda _: {"tokens": tokens}, shards)
    times = {0: [], 10**9: []}
    for step in [*times] * 15:
        start = time.perf_counter()
        batches = ShuffledWindows(split, BATCH, WINDOW, 0)
        batches.read(batches.after(Position(0, 0), step), 0, BATCH)
        times[step].append(1000 * (time.perf_counter() - start))
    print(f"A trillion tokens: step 0 in {spread(times[0])} ms, and step 10^9 in {spread(times[10**9])} ms")


def training(_: argparse.Namespace) -> None:
    cases = {"100 MB on disk": ["data.train=100.txt"], "1 GB on disk": ["data.train=1000.txt"]}
    cases["1 GB on MinIO, cache of a tenth"] = [
        "data.train=1000.txt",
        "data.dir=s3://data/large",
        "data.cache_gb=0.2",
        "data.shard_mb=2",
    ]
    for index, (name, data) in enumerate(cases.items()):
        raytrain.prepare("shakespeare-gpt-cpu", *SMALL_MODEL, *data, quiet=True)
        run = f"run-{index}"
        memory = measured(*COMMAND, "train", "shakespeare-gpt-cpu", *SMALL_MODEL, *data, f"run.dir={run}").peak_mb
        waits = list(curve("speed/data_wait", run).values())
        speeds = list(curve("speed/tokens_per_second", run).values())
        share = np.average(waits, weights=np.reciprocal(speeds))  # Each record counts by its duration.
        step = 1024e3 / statistics.median(speeds)
        print(f"{name}: the worker peaks at {memory:.0f} MB; steps of {step:.0f} ms wait {share:.2%}")


def fetching(_: argparse.Namespace) -> None:
    summary = raytrain.prepare(
        "shakespeare-gpt-cpu",
        *SMALL_MODEL,
        "data.train=100.txt",
        "data.dir=s3://data/small",
        "data.shard_mb=0.25",
        quiet=True,
    )
    download = Location.download
    fetched = []

    def recorded(location: Location, *arguments: object) -> None:
        fetched.append(location)
        download(location, *arguments)

    Location.download = recorded
    dataset = Dataset.open(Location.of(summary["dir"]), cache_gb=summary["splits"]["train"]["tokens"] * 2 / 10 / 2**30)
    batches = ShuffledWindows(dataset.splits["train"], BATCH, WINDOW, 0)
    for index in range(batches.per_epoch):
        batches.read(Position(0, index), 0, BATCH)
    shards = len(dataset.manifest.splits["train"].shards)
    print(f"An epoch through a cache of a tenth fetched each of {shards} shards {len(fetched) / shards:.2f} times")


def spread(values: list[float]) -> str:
    return "{:,g} ({:,g} to {:,g})".format(*(float(f"{pick(values):.3g}") for pick in (statistics.median, min, max)))


def main() -> None:
    parts = {part.__name__: part for part in (preparing, reading, seeking, training, fetching)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=os.path.abspath, required=True)
    parser.add_argument("--tokenizer", type=os.path.abspath, required=True, help="GPT-2's tokenizer.json")
    parser.add_argument("--peer-python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("minio").mkdir()
        with Minio(Path(scratch, "minio")) as minio:
            os.environ.update(minio.variables, RAYTRAIN_CACHE_DIR=f"{scratch}/cache")
            s3fs.S3FileSystem().mkdir("data")
            write_corpora(options.text, 100)
            if {"preparing", "training"} & set(options.only):
                write_corpora(options.text, 1000)
            for name in options.only:
                parts[name](options)


if __name__ == "__main__":
    main()
