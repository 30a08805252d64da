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

sys.path.insert(0, str(Path(__file__).parents[1]))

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
WINDOW, BATCH, REPEATS = 1024, 16, 3
# Its steps are short, so that any wait for data shows.
SMALL_MODEL = ["model.layers=1", "train.steps=400", "train.batch_size=4", "train.micro_batch_size=4", "task.window=256"]
SMALL_MODEL += [
    "eval.max_batches=1",
    "eval.every_steps=400",
    "cluster.launcher=local",
    "tracking.uri=none",
    "data.tokenizer=byte",
]


def write_corpora(text: str, megabytes: int) -> None:
    lines, generator = Path(text).read_text().splitlines(), random.Random(0)
    with open(f"{megabytes}.jsonl", "w") as records, open(f"{megabytes}.txt", "w") as plain:
        while plain.tell() < megabytes * 1e6:
            document = "\n".join(generator.choices(lines, k=generator.randrange(20, 200)))
            print(json.dumps({"text": document}), file=records)
            print(document, file=plain)


def measured(*command: object) -> tuple[float, float, str]:
    """A process's seconds, its peak memory in MB without the page cache, and its output."""
    start, peak = time.perf_counter(), 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=-1, stderr=log, text=True) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(IndexError, OSError):
                peak = max(peak, int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]))
            time.sleep(0.05)
        log.seek(0)
        assert process.returncode == 0, log.read()
        return time.perf_counter() - start, peak / 1000, process.stdout.read()


def prepare(options: argparse.Namespace, megabytes: int) -> tuple[float, float, str]:
    shutil.rmtree("subwords", ignore_errors=True)
    data = [
        f"data.train={megabytes}.jsonl",
        f"data.tokenizer={options.tokenizer}",
        "data.dir=subwords",
        "data.valid_fraction=0",
    ]
    return measured(*COMMAND, "prepare", "gpt2-124m", "--json", *data)


def preparing(options: argparse.Namespace) -> None:
    large, rounds = prepare(options, 1000), []
    for _ in range(REPEATS):
        ours = prepare(options, 100)
        peers = [
            json.loads(measured(options.peer_python, PEERS, name, "100.jsonl", options.tokenizer)[2])
            for name in ("map", "bare")
        ]
        assert all(each["tokens"] == json.loads(ours[2])["splits"]["train"]["tokens"] for each in peers)
        rounds.append([ours[0], *(each["seconds"] for each in peers)])
    for index, name in enumerate(
        ("raytrain prepare, whole command", "datasets.map, 2 processes", "encode_batch, in memory")
    ):
        seconds, ratios = [each[index] for each in rounds], [each[index] / each[0] for each in rounds]
        print(f"{name}: {spread(seconds)} s; ours is {spread(ratios)} times as fast")
    print(f"prepare, 100 MB and 1 GB: {ours[0]:.1f} and {large[0]:.1f} s, {ours[1]:.0f} and {large[1]:.0f} MB")


def reading(options: argparse.Namespace) -> None:
    folder = next(Path("subwords").glob("*/manifest.json"), None) or Path(
        json.loads(prepare(options, 100)[2])["dir"], "manifest.json"
    )
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(affinity)})
    for window in (WINDOW, 64):
        speeds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            batches = ShuffledWindows(Dataset.open(Location.of(folder.parent)).splits["train"], BATCH, window, 0)
            tokens = sum(
                batches.read(Position(0, index), 0, BATCH)["inputs"].size for index in range(batches.per_epoch)
            )
            speeds.append(tokens / (time.perf_counter() - start) / 1e6)
        print(f"raytrain, windows of {window}: {spread(speeds)} million tokens/s")
    for name in ("datasets", "litdata"):
        speeds = json.loads(measured(options.peer_python, PEERS, name, folder.parent)[2].splitlines()[-1])
        print(f"{name}, windows of {WINDOW}: {spread(speeds)} million tokens/s")
    os.sched_setaffinity(0, affinity)


def seeking(_: argparse.Namespace) -> None:
    """Only the finding is timed: every shard of the manifest opens as the same array."""
    import numpy as np

    count, tokens = 1 << 22, np.zeros(1 << 22, np.uint16)
    shards = [Shard(file="", count=count, size=2 * count, sha256="") for _ in range(10**12 // count + 1)]
    split, times = Split(lambda _: {"tokens": tokens}, shards), {0: [], 10**9: []}
    for step in [*times] * 15:
        start, batches = time.perf_counter(), ShuffledWindows(split, BATCH, WINDOW, 0)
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
        _, memory, _ = measured(*COMMAND, "train", "shakespeare-gpt-cpu", *SMALL_MODEL, *data, f"run.dir=run-{index}")
        waits, speeds = (
            curve(f"speed/{metric}", f"run-{index}").values() for metric in ("data_wait", "tokens_per_second")
        )
        share = sum(wait / speed for wait, speed in zip(waits, speeds, strict=True)) / sum(
            1 / speed for speed in speeds
        )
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
    download, fetched = Location.download, []
    Location.download = lambda location, target: (fetched.append(location), download(location, target))
    dataset = Dataset.open(Location.of(summary["dir"]), cache_gb=summary["splits"]["train"]["tokens"] * 2 / 10 / 2**30)
    batches = ShuffledWindows(dataset.splits["train"], BATCH, WINDOW, 0)
    for index in range(batches.per_epoch):
        batches.read(Position(0, index), 0, BATCH)
    shards = len(dataset.manifest.splits["train"].shards)
    print(f"An epoch through a cache of a tenth fetched each of {shards} shards {len(fetched) / shards:.2f} times")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parts = {each.__name__: each for each in (preparing, reading, seeking, training, fetching)}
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
            for megabytes in (100, 1000) if {"preparing", "training"} & set(options.only) else (100,):
                write_corpora(options.text, megabytes)
            for name in options.only:
                parts[name](options)


if __name__ == "__main__":
    main()
