"""Times `raytrain list` on 1,000 runs in MinIO.

    python benchmarks/listing.py

The runs are copies of one tiny finished run, each with another learning rate. It then times the list with the
summaries deleted from a tenth of them, as for runs that are training or were killed. It starts its own MinIO, which
must be on the PATH.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import s3fs

import raytrain
from tests.support.servers import Minio

RUNS = 1000
TINY = {"model.hidden": 8, "train.steps": 2, "eval.max_batches": 1}
RATE = 0.123456


def upload_copies(store: s3fs.S3FileSystem) -> None:
    files = {path.relative_to("run"): path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for number in range(RUNS):
        rate = str(round((number + 1) * 1e-4, 4)).encode()
        copies = {
            f"lab/runs/{number:04d}/{path}": content.replace(str(RATE).encode(), rate)
            if path.name in ("summary.json", "attempt.json", "run.json")
            else content
            for path, content in files.items()
        }
        store.pipe(copies)


def timed(what: str) -> None:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "raytrain", "list", "s3://lab/runs", "--json"])
        seconds.append(time.perf_counter() - began)
        runs = json.loads(output)["runs"]
        assert len({run["settings"]["optimizer.lr"] for run in runs if run["state"] == "finished"}) == RUNS
    print(f"{what}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Minio(Path(folder)) as minio:
        os.environ.update(minio.variables, AWS_EC2_METADATA_DISABLED="true")
        here = {"run.dir": "run", "cluster.launcher": "local", "tracking.uri": "none", "optimizer.lr": RATE}
        raytrain.train("demo", here, TINY, quiet=True)
        store = s3fs.S3FileSystem()
        store.mkdir("lab")
        upload_copies(store)
        timed(f"{RUNS:,} ended runs")
        store.rm([f"lab/runs/{number:04d}/summary.json" for number in range(0, RUNS, 10)])
        timed("A tenth without a summary")


if __name__ == "__main__":
    main()
