"""Tar shards and Parquet that are read where they are."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import raytrain
from raytrain.data.batches import pieces
from raytrain.data.batches.base import Position
from raytrain.data.in_place import counting, indexing, tars
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.disk import cache_folder
from raytrain.storage.location import Location
from tests.support.images import COLOURS
from tests.support.ranks import require_same_bits
from tests.support.runs import cli, refusal, train
from tests.support.shards import (
    OWN_TASK,
    PARQUET,
    SHARDS,
    encoded,
    members_of,
    number_of,
    numbers_in,
    picture,
    require_same_samples_under_kills,
    samples_of,
    write_members,
    write_parquet,
    write_tars,
)

RECORDED = {**OWN_TASK, "data.transform": "tests.support.shards:shaken"}
FORMATS = {"tar": (write_tars, {}), "parquet": (write_parquet, PARQUET)}


@pytest.fixture
def shards(monkeypatch):
    monkeypatch.setattr(tars, "PIECE_SAMPLES", 4)
    write_tars()


@pytest.fixture(params=FORMATS)
def either(request, monkeypatch):
    """The settings for shards of one format."""
    monkeypatch.setattr(tars, "PIECE_SAMPLES", 4)
    write, settings = FORMATS[request.param]
    write()
    return {"data": {**SHARDS["data"], **settings.get("data", {})}}


def moved(settings, folder):
    for path in Path("shards").iterdir():
        (Location.of(folder) / path.name).upload(path)
    return {f"data.{split}": settings["data"][split].replace("shards", folder) for split in ("train", "valid")}


def comparable(value):
    if isinstance(value, Image.Image | np.ndarray):
        return np.asarray(value).tolist()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key not in ("__url__", "__local_path__")}
    return list(map(comparable, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz"])
def test_tar_samples_are_those_that_webdataset_reads(name, anywhere):
    import webdataset

    with webdataset.TarWriter(name) as shard:
        for number in range(300):
            fields = {
                "jpg": picture(number).convert(("RGB", "L", "CMYK")[number % 3]),
                "cls": number,
                "txt": f"Grüße {number}",
            }
            fields |= {"json": {"a": [number, None]}, "left.npy": np.arange(number % 5), "flac": bytes([number % 256])}
            fields |= {"npz": {"x": np.eye(2) * number}, "txt.gz": "packed"}
            shard.write({"__key__": f"{'long/' * (number % 40)}ü-{number}", **fields})
    expected = list(webdataset.WebDataset(name, shardshuffle=False).decode("pil"))
    (Location.of(anywhere) / name).upload(Path(name))
    assert comparable(samples_of({"data.train": f"{anywhere}/{name}"})) == comparable(expected)


def test_parquet_samples_are_those_that_datasets_reads(anywhere):
    import datasets

    image = datasets.Image()
    features = {"image": image, "views": datasets.List(image), "meta": {"mask": image, "id": datasets.Value("int8")}}
    features |= {"text": datasets.Value("string"), "ids": datasets.List(datasets.Value("int32"))}
    rows = [
        {
            "image": picture(number),
            "views": [picture(view) for view in range(number % 3)],
            "meta": {"mask": picture(number).convert("P"), "id": number},
            "text": None if number == 4 else f"Grüße {number}",
            "ids": list(range(number % 4)),
        }
        for number in range(23)
    ]
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet("all.parquet", batch_size=5)
    expected = list(datasets.Dataset.from_parquet("all.parquet", cache_dir="hf"))
    (Location.of(anywhere) / "all.parquet").upload(Path("all.parquet"))
    found = samples_of({"data": {"kind": "parquet", "train": anywhere}})
    assert comparable(found) == comparable(expected)


def test_a_pickle_in_a_shard_stays_bytes():
    write_members("a.tar", [("1.pkl", b"cos\nsystem\n(S'touch ran'\ntR."), ("1.pth", b"x")])
    (sample,) = samples_of("data.train=a.tar")
    assert (type(sample["pkl"]), sample["pth"], Path("ran").exists()) == (bytes, b"x", False)


def test_killed_and_resized_at_random_an_epoch_has_each_sample_once_in_the_unbroken_order(either, bucket):
    steps = require_same_samples_under_kills(SHARDS, either, moved(either, bucket), RECORDED, steps=14)
    assert sorted(numbers_in(steps[:7])) == sorted(numbers_in(steps[7:])) == list(range(63))
    assert steps[:7] != steps[7:]


@pytest.mark.usefixtures("shards")
def test_random_crops_resume_exactly_on_other_workers_and_loaders():
    settings = {"data.resized_crop": 0.3, "data.center_crop": 0.875, "task.flip": True}
    status = require_same_bits(settings, config=SHARDS, kill_after=9, then=["data.loaders=2"])
    whole = train(settings, "data.center_crop=null", "run.dir=a", config=SHARDS)
    assert whole.weights_sha256 == status.weights_sha256
    assert whole.metrics["valid/loss"] != status.metrics["valid/loss"]
    assert status.weights_sha256 != train(settings, "data.resized_crop=null", "run.dir=b", config=SHARDS).weights_sha256


@pytest.mark.usefixtures("shards")
def test_a_sharded_model_trains_on_them_with_more_workers_than_slices():
    require_same_bits("train.shard_model=true", "train.micro_batch_size=10", config=SHARDS, kill_after=9)


def test_a_classifier_learns_and_predict_crops_as_the_evaluation_did(either):
    status = train(either, "train.steps=40", "data.center_crop=0.75", "optimizer.lr=0.02", config=SHARDS)
    assert status.metrics["valid/accuracy"] == 1
    assert raytrain.evaluate("run", checkpoint="latest")["loss"] == status.metrics["valid/loss"]
    is_tar = either["data"]["kind"] == "webdataset"
    stored = [content for name, content in members_of("shards/valid-0.tar") if name[-1] == "g"] if is_tar else []
    for number in range(12):
        Path(f"{number:02}.png").write_bytes(stored[number] if is_tar else encoded(picture(900 + number)))
    results = raytrain.predict("run", *sorted(Path().glob("*.png")), checkpoint="latest")
    assert [result["class"] for result in results] == 4 * (["0", "1", "2"] if is_tar else COLOURS)
    loss = -np.log([result["probability"] for result in results]).mean()
    assert loss == pytest.approx(status.metrics["valid/loss"], rel=1e-3)


@pytest.mark.usefixtures("shards")
@pytest.mark.parametrize(
    "settings",
    [
        {"data.transform": "tests.support.shards:Resized"},
        {"data.transform": "tests.support.shards:Resized", "task.kind": "gan", "model": "dcgan"},
        {"task": {"kind": "adversarial", "attack": {"kind": "fgsm", "epsilon": 0.1}}, "data.sampling": "balanced"},
        {**OWN_TASK, "task.kind": "tests.support.shards:Captioned", "data.size": [9, 14]},
    ],
    ids=["transform", "gan", "adversarial", "own-task"],
)
def test_tasks_train_on_them_and_check_finds_them_sound(settings):
    assert train(settings, "train.steps=3", config=SHARDS).state == "finished"
    assert raytrain.check(SHARDS, settings, "run.dir=other", steps=2)["sound"]


def test_nothing_is_copied_and_a_shard_is_counted_once_even_after_a_move_within_s3(bucket, monkeypatch):
    write_tars(shards=4, each=40)
    counted = []
    count = counting._Counter.count
    monkeypatch.setattr(
        counting._Counter, "count", lambda self, shard: counted.append(shard.relative) or count(self, shard)
    )
    first = raytrain.prepare(SHARDS, moved(SHARDS, f"{bucket}/a"), "data.workers=1")
    assert len(counted) == 4
    assert raytrain.prepare(SHARDS, moved(SHARDS, f"{bucket}/b"), "data.workers=1") == first
    more = raytrain.prepare(SHARDS, {"data.train": f"{bucket}/b", "data.valid": f"{bucket}/b"}, "data.workers=1")
    assert (counted[4:], more["splits"]["train"]["examples"]) == (["train-3.tar"], 160)
    index = sum(path.stat().st_size for path in Path(first["dir"]).iterdir())
    assert index < sum(path.stat().st_size for path in Path("shards").iterdir()) / 30


def test_a_run_follows_its_shards_to_another_place(either, bucket):
    unbroken = train(either, "run.dir=unbroken", config=SHARDS)
    train(either, "train.steps=5", config=SHARDS)
    elsewhere = moved(either, bucket)
    shutil.rmtree("shards")
    assert train(either, elsewhere, config=SHARDS).weights_sha256 == unbroken.weights_sha256


def test_a_cache_that_is_too_small_or_damaged_changes_no_sample(either, bucket):
    expected = comparable(samples_of(either))
    remote = moved(either, bucket)
    assert comparable(samples_of(either, remote)) == expected
    for path in cache_folder().rglob("*.piece"):
        path.write_bytes(path.read_bytes().replace(b"PNG", b"BAD"))
    assert comparable(samples_of(either, remote)) == expected
    assert comparable(samples_of(either, remote, "data.cache_gb=1e-9", "data.loaders=1")) == expected
    assert not list(cache_folder().rglob("*.piece"))


def damage(path="shards/train-1.tar"):
    members = dict(members_of(path))
    members["s/00023.jpg"] = members["s/00023.jpg"][:-30]
    members["s/00024.json"] = b"{"
    del members["s/00025.cls"]
    write_members(path, members.items())


@pytest.mark.usefixtures("shards")
def test_damaged_samples_are_named_and_a_stated_number_are_left_out(capsys):
    damage()
    message = refusal("data.skip_damaged=2", config=SHARDS)
    assert message.startswith("3 samples are damaged")
    assert "shards/train-1.tar, sample s/00023, has a damaged field. Cannot read the image in jpg" in message
    assert "sample s/00024, has a field json that cannot be read" in message
    assert "sample s/00025, does not have a label among jpg, json" in message
    assert message.endswith("data.skip_damaged=3.")
    settings = RECORDED, "data.skip_damaged=3", "data.label_column=cls"
    steps = require_same_samples_under_kills(SHARDS, *settings, seed=1, steps=6)
    assert sorted(numbers_in(steps)) == [number for number in range(63) if number not in (23, 24, 25)]
    assert "Left out: shards/train-1.tar, sample s/00024," in capsys.readouterr().err


def test_a_damaged_image_in_parquet_is_named_by_its_row():
    images = [encoded(picture(1)), b"not an image", encoded(picture(2))]
    pq.write_table(pa.table({"image": images, "label": ["a", "b", "b"]}), "a.parquet", row_group_size=1)
    assert "a.parquet, row 2, has a damaged field" in refusal(
        {"data": {"kind": "parquet", "train": "a.parquet"}}, config=SHARDS
    )


def flip_a_byte(location):
    content = bytearray(location.read())
    content[content.index(b"IDAT") + 9] ^= 1
    location.write(bytes(content))


def test_a_shard_that_has_changed_is_refused_at_a_resume(either):
    train(either, "train.steps=3", config=SHARDS)
    path = sorted(Path("shards").iterdir())[1]
    original = path.read_bytes()
    path.write_bytes(path.with_stem("train-0").read_bytes())
    assert f"{path} has changed since it was counted" in refusal(either, config=SHARDS)
    path.write_bytes(original)
    assert train(either, "train.steps=4", config=SHARDS).step == 4


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_shard_that_changes_during_a_run_ends_it_before_it_is_trained_on(either, anywhere, loaders, monkeypatch):
    from raytrain.launch.planning import Plan

    begin = Plan.begin
    remote = moved(either, anywhere)
    shard = next(file for file in Location.of(anywhere).files() if "train-1" in file.name)
    monkeypatch.setattr(Plan, "begin", lambda *arguments: (begin(*arguments), flip_a_byte(shard))[0])
    with pytest.raises(raytrain.RaytrainError, match=f"{shard.name} has changed since it was counted") as caught:
        train(either, remote, {"data.loaders": loaders}, config=SHARDS)
    assert "Traceback" not in str(caught.value)


@pytest.mark.usefixtures("shards")
def test_a_folder_that_has_gained_a_shard_is_refused_at_a_resume():
    folder = {"data.train": "shards", "data.valid": "shards"}
    train(folder, "train.steps=1", config=SHARDS)
    shutil.copy("shards/train-0.tar", "shards/train-3.tar")
    assert "began on 4 shards, and there are now 5" in refusal(folder, config=SHARDS)


def test_shards_as_people_pack_them_give_the_same_samples():
    write_tars(shards=1)
    expected = [{**sample, "__key__": ""} for sample in comparable(samples_of("data.train=shards/train-0.tar"))]
    members = [("README", b"no dot"), ("__meta__/a.txt", b"")]
    for name, content in members_of("shards/train-0.tar"):
        stem, _, field = name.removeprefix("s/").partition(".")
        members += [
            (f"./a.b/._{stem}.{field}", b"Mac OS X"),
            (f"./a.b/{stem}.{field.upper()}", content + b"\n" * (field == "cls")),
        ]
    Path("mine {1}").mkdir()
    write_members("mine {1}/{a,b}.tar", members)
    Path("mine {1}/sizes.json").write_text("{}")
    for name in ("mine {1}", "mine {1}/{a,b}.tar"):
        assert [{**sample, "__key__": ""} for sample in comparable(samples_of({"data.train": name}))] == expected


@pytest.mark.usefixtures("shards")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[: content.index(b"s/00005.cls")], "cannot be read as tar after the sample s/0000"),
        (lambda content: content[:5000], "cannot be read as tar"),
        (lambda content: content.replace(b"s/00005.cls", b"s/0000X.cls"), "a header is damaged"),
        (gzip.compress, "If it is compressed, its name must say so"),
        (lambda _: b"", "cannot be read as tar from its start"),
    ],
    ids=["cut-at-a-header", "cut", "header", "compressed", "empty"],
)
def test_a_damaged_shard_is_refused_whatever_may_be_skipped(change, message):
    path = Path("shards/train-0.tar")
    path.write_bytes(change(path.read_bytes()))
    found = refusal("data.skip_damaged=100", config=SHARDS)
    assert message in found
    assert str(path) in found


@pytest.mark.usefixtures("shards")
def test_a_shard_that_is_not_sorted_by_name_is_refused():
    write_members("shards/train-0.tar", sorted(members_of("shards/train-0.tar"), key=lambda member: member[0][-3:]))
    assert "tar --sort=name" in refusal(config=SHARDS)


@pytest.mark.usefixtures("shards")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": "shards/train-{0..3}.tar"}, "finds no file at shards/train-3.tar"),
        ({"data.train": "shards/{0..99999999999}.tar"}, "over 1,000,000 files"),
        ({"data.valid": "shards/train-{0..2}.tar"}, "would not be held out"),
        ({"data.kind": "parquet"}, "Set data.kind=webdataset"),
        ({"data.label_column": "json.kind"}, "does not have json.kind among cls, json, png"),
        ({"data.image_column": "webp"}, "does not have webp"),
        ({"data.size": 8, "data.transform": "tests.support.shards:Resized"}, "does nothing beside data.transform"),
        ({"task.resized_crop": 0.5}, "Set data.resized_crop"),
        ({"task.kind": "lm"}, "must be tokens"),
        ({"data.collate": "builtins:list"}, "is for a task of your own"),
        ({"data.transform": "absent:transform"}, "data.transform.kind cannot be imported"),
        (
            {"data.transform": {"kind": "tests.support.shards:Resized", "args": {"label": 7}}},
            "the label 7, and it is stored with 0",
        ),
        ({"data.transform": "builtins:len"}, "needs the model's input"),
    ],
)
def test_a_mistake_is_explained(settings, message):
    assert message in refusal(settings, config=SHARDS)


@pytest.mark.usefixtures("shards")
def test_a_failure_of_the_transform_names_its_sample():
    Path("a.yaml").write_text(str(SHARDS))
    transform = "data.transform={kind: 'tests.support.shards:shaken', args: {fails_at: 30}}"
    result = cli("train", "a.yaml", *(f"{key}={value}" for key, value in OWN_TASK.items()), transform, "data.loaders=1")
    assert "shards/train-1.tar, sample s/00030, failed" in result.stderr
    assert "the transform's own bug" in result.stderr


def test_held_out_samples_come_from_few_pieces_and_take_their_copies_with_them(monkeypatch):
    monkeypatch.setattr(tars, "PIECE_SAMPLES", 10)
    monkeypatch.setattr(indexing, "_HELD_OUT_BYTES", 1)
    members = []
    for number in range(400):
        source = number % 380
        members += [(f"{number}.png", encoded(picture(source))), (f"{number}.json", b'{"number": %d}' % source)]
    write_members("a.tar", members)
    settings = {"data.train": "a.tar", "data.valid_fraction": 0.2}
    trained, held = ([number_of(each) for each in samples_of(settings, split=split)] for split in ("train", "valid"))
    assert sorted(trained + held) == sorted(number % 380 for number in range(400))
    assert not set(trained) & set(held)
    assert 80 <= len(held) <= 100
    assert len({number // 10 for number in held}) <= 16


def test_an_own_task_gets_classes_only_if_they_are_plain_or_asked_for():
    pq.write_table(pa.table({"image": [encoded(picture(1))] * 2, "label": ["cat", "dog"], "y": [4, 2]}), "a.parquet")
    pq.write_table(pa.table({"y": [4, 2]}), "train.parquet")
    pq.write_table(pa.table({"y": [9]}), "valid.parquet")
    numbers = {"data": {"kind": "parquet", "train": "train.parquet", "valid": "valid.parquet"}}
    assert len(raytrain.prepare(SHARDS, OWN_TASK, numbers)["classes"]) == 10
    named = {"data": {"kind": "parquet", "train": "a.parquet"}}, "data.transform=null"
    assert [sample["label"] for sample in samples_of(*named)] == ["cat", "dog"]
    assert [sample["label"] for sample in samples_of(*named, "data.label_column=label")] == [0, 1]


def test_eval_scores_other_shards_with_the_runs_classes():
    write_parquet()
    train(PARQUET, "train.steps=2", config=SHARDS)
    shutil.move("shards/train-2.parquet", "other.parquet")
    assert raytrain.evaluate("run", "data.test=other.parquet")["count"] == 21


def test_a_large_input_is_counted_by_ray_tasks():
    write_tars()
    serial = raytrain.prepare(SHARDS, "data.dir=serial")
    parallel = raytrain.prepare(SHARDS, "cluster.launcher=ray", "data.workers=2")
    assert (parallel["fingerprint"], len(os.listdir("prepared/counted"))) == (serial["fingerprint"], 4)
    assert len(Dataset.open(Location.of(parallel["dir"])).splits["train"]) == 63


class Numbers:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def take(self, indices):
        return {"row": indices}


@pytest.fixture
def small_windows(monkeypatch):
    for name, value in {"_TRACK_ROWS": 4, "_WINDOW_BYTES": 4, "_SHUFFLED_WHOLE_BYTES": 0}.items():
        monkeypatch.setattr(pieces, name, value)


@pytest.mark.usefixtures("small_windows")
@given(st.lists(st.integers(1, 9), min_size=1, max_size=60), st.integers(1, 30), st.integers(1, 30))
def test_an_epoch_has_each_row_once_however_its_batches_are_sliced(counts, batch_size, slice_size):
    batches = pieces.PieceRows(Numbers(sum(counts)), batch_size, 3, np.array(counts), len(counts))
    whole = []
    sliced = []
    for position in (Position(1, batch) for batch in range(batches.per_epoch)):
        size = batches.size(position)
        whole += batches.read(position, 0, size)["row"].tolist()
        for start in range(0, size, slice_size):
            sliced += batches.read(position, start, min(size, start + slice_size))["row"].tolist()
    assert sliced == whole
    assert sorted(whole) == list(range(sum(counts)))


def test_workers_need_different_pieces_briefly_and_a_batch_mixes_many():
    count = 4000
    batches = pieces.PieceRows(Numbers(36 * count), 256, 0, np.full(count, 36), count << 22)
    needed = np.array([batches.read(Position(0, batch), 0, 256)["row"] // 36 for batch in range(batches.per_epoch - 1)])
    assert sum(len(np.unique(quarter)) for quarter in np.split(needed, 4, axis=1)) <= count + 3
    assert np.mean([len(set(batch)) for batch in needed]) > 100
    steps = np.broadcast_to(np.arange(len(needed))[:, None], needed.shape)
    assert np.median([np.ptp(steps[needed == piece]) for piece in range(0, count, 50)]) < 20
