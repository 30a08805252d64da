"""The peers' side of data.py. Their imports and the writing of their own formats are not timed."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

WINDOW = 1024
BATCH = 16
REPEATS = 3
END_TOKEN = 50256


def mapped(records: str, tokenizer_file: str, scratch: str) -> dict:
    import datasets
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    start = time.perf_counter()

    def encode(batch: dict) -> dict:
        return {"ids": [[*encoding.ids, END_TOKEN] for encoding in tokenizer.encode_batch(batch["text"])]}

    rows = datasets.Dataset.from_json(records, cache_dir=scratch)
    features = datasets.Features(ids=datasets.List(datasets.Value("uint16")))
    rows = rows.map(encode, batched=True, num_proc=2, remove_columns="text", features=features)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "tokens": sum(len(chunk.values) for chunk in rows.data["ids"].chunks)}


def bare(records: str, tokenizer_file: str, _: str) -> dict:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    texts = [json.loads(line)["text"] for line in Path(records).read_text().splitlines()]
    start = time.perf_counter()
    batches = (tokenizer.encode_batch(texts[first : first + 1000]) for first in range(0, len(texts), 1000))
    tokens = sum(len(encoding) + 1 for batch in batches for encoding in batch)
    return {"seconds": time.perf_counter() - start, "tokens": tokens}


def windows(prepared: str) -> np.ndarray:
    tokens = np.concatenate(
        [pa.ipc.open_file(file).get_batch(0)["tokens"] for file in sorted(Path(prepared).glob("*.arrow"))]
    )
    return tokens[: len(tokens) // (WINDOW + 1) * (WINDOW + 1)].reshape(-1, WINDOW + 1)


def speeds(epoch) -> list[float]:
    def once() -> float:
        start = time.perf_counter()
        return sum(len(batch) * WINDOW for batch in epoch()) / (time.perf_counter() - start) / 1e6

    return [once() for _ in range(REPEATS)]


def read_datasets(prepared: str, scratch: str) -> list[float]:
    import datasets

    column = pa.FixedSizeListArray.from_arrays(windows(prepared).ravel(), WINDOW + 1)
    datasets.Dataset(pa.table({"ids": column})).save_to_disk(scratch)
    rows = datasets.load_from_disk(scratch).with_format("numpy")
    return speeds(lambda: (batch["ids"] for batch in rows.shuffle().iter(BATCH)))


def read_litdata(prepared: str, scratch: str) -> list[float]:
    import torch
    from litdata.streaming import Cache, StreamingDataset, TokensLoader

    cache = Cache(scratch, chunk_bytes="8MB", item_loader=TokensLoader())
    for index, row in enumerate(windows(prepared)):
        cache[index] = row
    cache.done()
    cache.merge()
    rows = StreamingDataset(scratch, item_loader=TokensLoader(WINDOW + 1), shuffle=True)
    return speeds(lambda: (batch.long() for batch in torch.utils.data.DataLoader(rows, BATCH)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure = {"map": mapped, "bare": bare, "datasets": read_datasets, "litdata": read_litdata}[sys.argv[1]]
        print(json.dumps(measure(*sys.argv[2:], folder)))
