"""Measures reading tar shards and Parquet in place from MinIO, beside the webdataset library.

    python benchmarks/streams.py --photos cifar.parquet [speed] [resuming] [memory]

`--photos` is a Parquet file of small images, as the hub has CIFAR-10. The benchmark starts its own MinIO, and needs
what `make setup` installs on the PATH.
"""

import argparse
import asyncio
import contextlib
import io
import json
import multiprocessing
import os
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs
import torch
import webdataset
from PIL import Image

import raytrain
from benchmarks.data import measured, spread
from raytrain.config.loading import load_config
from raytrain.data.batches.base import Position
from raytrain.data.batches.pieces import PieceRows, trained_pieces
from raytrain.data.images.cropping import random_crop
from raytrain.data.images.schema import Shape
from raytrain.data.prepared.store import DataStore
from raytrain.engine.distributed.group import Group
from raytrain.engine.step.feed import Prefetcher
from raytrain.storage.disk import cache_folder
from raytrain.user_dataset.loaders import loaders_for
from tests.support.runs import COMMAND
from tests.support.servers import Minio

BATCH = 64
LOADERS = 2
REPEATS = 3
DELAY_SECONDS = 0.03
# The size of the images, the side that they are cropped to, and the shards with the samples in each.
SETS = {"large": ((500, 375), 224, 16, 1000), "small": ((32, 32), 32, 16, 5000)}
HERE = {"run.dir": "run", "cluster.launcher": "local", "tracking.uri": "none", "data.valid_fraction": 0}
HERE["data.cache_gb"] = 0.5  # A third of the large images.


def jpegs(photos: str, size: tuple[int, int], count: int = 200) -> list[bytes]:
    """Enlarged photos get grain, so that they have about the bytes of ImageNet's."""
    generator = np.random.default_rng(0)
    column = next(field.name for field in pq.read_schema(photos) if pa.types.is_struct(field.type))
    files = []
    for cell in pq.read_table(photos, columns=[column])[column][:count].to_pylist():
        image = Image.open(io.BytesIO(cell["bytes"])).convert("RGB")
        pixels = np.asarray(image.resize(size)) + generator.normal(0, 14 * (image.size != size), (size[1], size[0], 1))
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=93)
        files.append(file.getvalue())
    return files


def write_shards(name: str, files: list[bytes], shards: int, each: int) -> str:
    for shard in range(shards):
        with webdataset.TarWriter("shard.tar") as tar:
            for number in range(shard * each, (shard + 1) * each):
                # Decoders pass over what follows a JPEG. It makes all files differ.
                tar.write(
                    {"__key__": f"{number:08}", "jpg": files[number % len(files)] + b"%d" % number, "cls": number % 10}
                )
        s3fs.S3FileSystem().put_file("shard.tar", f"data/{name}/{shard:04}.tar")
    return f"data/{name}/{{0000..{shards - 1:04}}}.tar"


def relay(listener: socket.socket, port: int) -> None:
    """Holds back whatever a client sends, and passes the answers on at once."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while content := await reader.read(1 << 22):
                await asyncio.sleep(delay)
                writer.write(content)
                await writer.drain()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
        await asyncio.gather(copy(reader, requests, DELAY_SECONDS), copy(answers, writer, 0))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def delayed() -> Iterator[None]:
    direct = os.environ["AWS_ENDPOINT_URL"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=relay, args=(listener, int(direct.rpartition(":")[2])))
        process.start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield
        finally:
            os.environ["AWS_ENDPOINT_URL"] = direct
            process.kill()


def seconds_to_read(settings: dict[str, Any], first_row: int = 0, batches: int | None = None) -> float:
    """From opening the index to a worker's last batch, with an empty cache. By default it reads an epoch."""
    config = load_config(settings, [HERE])
    shutil.rmtree(cache_folder(), ignore_errors=True)
    start = time.perf_counter()
    with DataStore(config, print).staged() as prepared:
        dataset = prepared.dataset
        order = PieceRows(dataset.splits["train"], BATCH, 0, *trained_pieces(dataset.pieces))
        loader = loaders_for(config, dataset, ["train"])["train"]
        feed = Prefetcher(order, loader, BATCH, range(1), 1, Group(torch.device("cpu")), False)
        with contextlib.closing(feed):
            for _ in range(batches or order.per_epoch):
                feed.take(Position(0, first_row // BATCH))
            return time.perf_counter() - start


def seconds_for_webdataset(pattern: str, side: int, count: int) -> float:
    """Its usual pipeline, which streams each shard through curl."""

    def cropped(image: Image.Image) -> np.ndarray:
        return random_crop(image, Shape(side, side, 3), 0.08)

    start = time.perf_counter()
    shards = webdataset.WebDataset(f"{os.environ['AWS_ENDPOINT_URL']}/{pattern}", shardshuffle=100)
    batches = shards.shuffle(1000).decode("pil").to_tuple("jpg", "cls").map_tuple(cropped, None).batched(BATCH)
    seen = 0
    for _, labels in torch.utils.data.DataLoader(batches, batch_size=None, num_workers=LOADERS):
        seen += len(labels)
        seconds = time.perf_counter() - start
    assert seen == count
    return seconds


def speed(options: argparse.Namespace) -> None:
    for name in options.images:
        size, side, shards, each = SETS[name]
        files = jpegs(options.photos, size)
        pattern = write_shards(name, files, shards, each)
        count = shards * each
        data = {
            "kind": "webdataset",
            "train": f"s3://{pattern}",
            "size": side,
            "resized_crop": 0.08,
            "loaders": LOADERS,
        }
        start = time.perf_counter()
        raytrain.prepare({"data": data}, HERE, quiet=True)
        rate = count / (time.perf_counter() - start)
        print(
            f"{count:,} {name} images of {statistics.mean(map(len, files)) / 1e3:.0f} kB; one core counts {rate:,.0f}/s"
        )
        for place, context in (("directly", contextlib.nullcontext), ("with 30 ms more", delayed)):
            with context():
                pairs = [
                    (count / seconds_to_read({"data": data}), count / seconds_for_webdataset(pattern, side, count))
                    for _ in range(options.repeats)
                ]
            ours, theirs = map(list, zip(*pairs, strict=True))
            ratios = sorted(mine / other for mine, other in pairs)
            print(
                f"  Images a second {place}: raytrain {spread(ours)}, webdataset {spread(theirs)}, "
                f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


def resuming(_: argparse.Namespace) -> None:
    rows = 100_000
    for file in range(102):
        numbers = np.arange(file * rows, (file + 1) * rows)
        pq.write_table(pa.table({"number": numbers}), "rows.parquet", row_group_size=10_000)
        s3fs.S3FileSystem().put_file("rows.parquet", f"data/rows/{file:03}.parquet")
    own = {"task": "tests.support.shards:Recording", "model": "tests.support.shards:Mean"}
    settings = {"data": {"kind": "parquet", "train": "s3://data/rows"}, **own}
    raytrain.prepare(settings, HERE, "cluster.launcher=ray", f"data.workers={LOADERS}", quiet=True)
    times: dict[int, list[float]] = {10: [], 10_000_000: []}
    for _ in range(11):
        for row, found in times.items():
            found.append(1000 * seconds_to_read(settings, row, batches=1))
            time.sleep(1)  # The fetches for the next batches end.
    for row, found in times.items():
        print(f"Milliseconds to the batch of sample {row:,}: {spread(found)}")


def memory(options: argparse.Namespace) -> None:
    files = jpegs(options.photos, (32, 32))
    for shards in (100, 1000):
        pattern = write_shards(f"memory-{shards}", files, shards, 100)
        config = {"data": {"kind": "webdataset", "train": f"s3://{pattern}"}, "model": {"layers": 8, "width": 4}}
        Path("memory.yaml").write_text(json.dumps({**config, "train": {"steps": 300, "batch_size": BATCH}}))
        overrides = [f"{key}={value}" for key, value in {**HERE, "run.dir": f"run-{shards}"}.items()]
        peaks = [measured(*COMMAND, verb, "memory.yaml", *overrides).peak_mb for verb in ("prepare", "train")]
        print(f"Peak MB with {shards:,} shards: {peaks[0]:.0f} to count them, {peaks[1]:.0f} to train")


def main() -> None:
    parts = {part.__name__: part for part in (speed, resuming, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=os.path.abspath, required=True)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--images", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Minio(Path(folder)) as minio:
        os.environ.update(minio.variables, RAYTRAIN_CACHE_DIR=f"{folder}/cache", AWS_EC2_METADATA_DISABLED="true")
        store = s3fs.S3FileSystem()
        store.mkdir("data")
        readable = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::data/*"}
        store.call_s3(
            "put_bucket_policy", Bucket="data", Policy=json.dumps({"Version": "2012-10-17", "Statement": [readable]})
        )
        for name in options.parts or parts:
            parts[name](options)


if __name__ == "__main__":
    main()
