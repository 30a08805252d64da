"""Each shipped config, with its own model and precision, on stand-in data."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from PIL import Image

import raytrain
from raytrain.config.loading import load_config, shipped_configs
from tests.support.finetuning import ON_USERS_FILES, write_files, write_model
from tests.support.gpus import NEEDS_CUDA
from tests.support.ranks import require_same_bits
from tests.support.shards import picture, write_tars

pytestmark = [
    *NEEDS_CUDA,
    pytest.mark.parametrize("name", shipped_configs()),
]
SHORT = {"train.steps": 6, "train.batch_size": 6, "train.micro_batch_size": 2, "eval.max_batches": 1}
HERE = {"run.dir": "run", "cluster.launcher": "local", "tracking.uri": "none", "log.every_steps": 1}
HERE |= {"cluster.workers": "auto", "cluster.gpus_per_worker": 1}
# These would take minutes: to save, to gather over gloo for each token of a sample, and to compile.
SMALLER = {"llama-1b": {"model.layers": 1, "task.sample_tokens": 2}, "gpt2-124m": {"model.layers": 1}}


def stand_in_data(name):
    if name in ON_USERS_FILES:
        family, files = ON_USERS_FILES[name]
        write_files()
        if not family:
            return {"data": files}
        pytest.importorskip("peft")
        write_model(family, dtype=torch.bfloat16)
        return {"data": files, "model.name": "tiny"}
    if load_config(name).data.kind == "webdataset":
        pytest.importorskip("timm")
        pytest.importorskip("webdataset")
        write_tars()
        picture(0).save("one.png")
        return {"data": {"train": "shards", "valid": "shards", "loaders": 2}}
    if load_config(name).data.kind == "tokens":
        Path("book.txt").write_text("\n".join(topics[topic] for topic in ("specialnames", "types", "string-methods")))
        data = {"data": {"train": "book.txt", "valid": "book.txt", "test": None, "tokenizer": "char"}}
        return data | SMALLER.get(name, {})
    shape = (28, 28) if name.startswith("mnist") else (32, 32, 3)
    images = np.random.default_rng(0).integers(0, 256, (60, *shape), dtype=np.uint8)
    np.savez("images.npz", images=images, labels=np.arange(60) % 10)
    Image.fromarray(images[0]).save("one.png")
    data = {"data": {"train": "images.npz", "valid": "images.npz", "test": None}}
    if name == "mnist-gan-encoder":
        raytrain.train("mnist-dcgan", data, SHORT, HERE, "run.dir=runs/mnist-dcgan")
    return data


def test_it_takes_the_gpu_and_its_model_can_be_used(name):
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    data = stand_in_data(name)
    status = raytrain.train(name, data, SHORT, HERE)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations
    assert status.state == "finished"
    assert all(math.isfinite(value) for key, value in status.metrics.items() if key.endswith("loss"))
    kind = load_config(name, [data]).task.kind
    if kind == "lm":
        assert raytrain.generate("run", "The", tokens=5)
    if kind in ("classifier", "adversarial"):
        file, rows = ("texts-valid.csv", 10) if name in ON_USERS_FILES else ("one.png", 1)
        assert len(raytrain.predict("run", file)) == rows
    if kind in ("lm", "classifier", "adversarial"):
        scores = raytrain.evaluate("run", "eval.max_batches=1", checkpoint="latest")
        assert scores["loss"] == pytest.approx(status.metrics["valid/loss"], rel=0.02)


def test_it_ends_with_the_same_bits_after_a_kill_and_a_resize(name):
    require_same_bits(stand_in_data(name), SHORT, HERE, "train.exact=true", config=name, kill_after=5)
