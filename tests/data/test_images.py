import gzip
import io
import json
import struct
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import raytrain
from raytrain.data.dataset import Dataset
from raytrain.data.images.pixels import native_shape, to_pixels
from raytrain.data.images.schema import Shape
from raytrain.storage.location import Location
from tests.support.runs import shared_data, snapshot

NAMES = ["ant", "bee", "cow"]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
LABELS = [0, 0, 1, 1, 2, 2]


def prepare(train, **settings):
    return raytrain.prepare({"data": {"kind": "images", "train": train, "valid_fraction": 0, **settings}})


def contents(summary, split="train"):
    rows = Dataset.open(Location.of(summary["dir"])).splits[split]
    columns = rows.take(np.arange(len(rows)))
    return [
        (summary["classes"][label], image.tobytes())
        for image, label in zip(columns["image"], columns["label"], strict=True)
    ]


def encoded(image, form="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def folders(root="my photos"):
    for index, label in enumerate(LABELS):
        put(f"{root}/{NAMES[label]}/é {index}.PNG", encoded(PIXELS[index]))
    for litter in (".DS_Store", "ant/Thumbs.db", "ant/._é 0.PNG", ".ipynb_checkpoints/a.png", "README.txt"):
        put(f"{root}/{litter}", "litter")
    return root


def listing(header="path,label\n", row="{0}/é {1}.PNG,{0}\n", encoding="utf-8"):
    rows = "".join(row.format(NAMES[label], index) for index, label in enumerate(LABELS))
    return put(f"{folders()}/labels.CSV", (header + rows).encode(encoding))


def parquet(names=NAMES, name="train.parquet"):
    features = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
    columns = {"img": [{"bytes": encoded(each), "path": None} for each in PIXELS]}
    columns["label"] = [names.index(NAMES[label]) for label in LABELS]
    pq.write_table(pa.table(columns, metadata={"huggingface": features}), name)
    return name


def cifar(hundred=False, packed=True):
    records = [
        bytes([9] * hundred + [label]) + image.transpose(2, 0, 1).tobytes()
        for image, label in zip(PIXELS, LABELS, strict=True)
    ]
    files = {"data_batch_1.bin": records[:2], "data_batch_2.bin": records[2:], "test_batch.bin": records[:1]}
    for name, own in ({"train.bin": records, "test.bin": records[:1]} if hundred else files).items():
        put(f"cifar/{name}", b"".join(own))
    put(f"cifar/{'fine_label_names.txt' if hundred else 'batches.meta.txt'}", "\n".join(NAMES) + "\n\n")
    with tarfile.open("cifar.tar.gz", "w:gz") as archive:
        archive.add("cifar")
    return "cifar.tar.gz" if packed else "cifar"


def npz(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


def idx(pack=gzip.compress, suffix=".gz", count=6):
    put(f"mnist/train-labels-idx1-ubyte{suffix}", pack(struct.pack(">2I", 0x801, count) + bytes(LABELS)))
    return put(
        f"mnist/train-images-idx3-ubyte{suffix}", pack(struct.pack(">4I", 0x803, 6, 32, 32) + PIXELS[..., 0].tobytes())
    )


NAMED = np.array(NAMES)[LABELS]
FORMATS = {
    "folders": folders,
    "glob": lambda: f"{folders()}/*/*.PNG",
    "list of classes": lambda: [f"{folders()}/{name}" for name in NAMES],
    "csv": listing,
    "csv without a header": lambda: listing(""),
    "csv from excel": lambda: listing("Class;File Name;Notes\r\n", '{0} ;"{0}\\é {1}.PNG";a,b\r\n;;\r\n', "utf-8-sig"),
    "csv with a title, in utf-16": lambda: listing("Export\n\nimage\tspecies\n", "{0}/é {1}.PNG\t{0}\n", "utf-16"),
    "csv from pandas": lambda: listing(",image,label\n", "{1},my photos/{0}/é {1}.PNG,{0}\n"),
    "parquet": parquet,
    "cifar-10": cifar,
    "cifar-100": lambda: cifar(hundred=True),
    "cifar unpacked": lambda: cifar(packed=False),
    "npz": lambda: npz(images=PIXELS, labels=NAMED),
    "npz of floats, channels first": lambda: npz(X=PIXELS.transpose(0, 3, 1, 2) / 255, y=NAMED[:, None]),
    "npz from keras": lambda: npz(x_test=PIXELS[:1], y_test=NAMED[:1], x_train=PIXELS, y_train=NAMED),
}


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_data(write):
    summary = prepare(write())
    assert sorted(contents(summary)) == sorted(
        (NAMES[label], each.tobytes()) for each, label in zip(PIXELS, LABELS, strict=True)
    )
    assert summary["fingerprint"] == prepare(npz(images=PIXELS[::-1], labels=NAMED[::-1]), dir="other")["fingerprint"]
    manifest = json.loads(Path(summary["dir"], "manifest.json").read_text())["summary"]
    assert manifest["mean"] == pytest.approx((PIXELS / 255).mean((0, 1, 2)))
    assert manifest["deviation"] == pytest.approx((PIXELS / 255).std((0, 1, 2)))


@pytest.mark.parametrize("saved", [{}, {"pack": bytes, "suffix": ""}, {"pack": bytes}])
def test_idx_files_find_their_labels(saved):
    expected = prepare(npz(x=PIXELS[..., 0], y=np.eye(3)[LABELS]))
    assert prepare(idx(**saved))["fingerprint"] == prepare("mnist")["fingerprint"] == expected["fingerprint"]
    assert (expected["classes"], expected["channels"]) == (["0", "1", "2"], 1)


def test_an_archive_gives_each_split_its_own_part():
    assert prepare(cifar(), test="cifar.tar.gz")["splits"] == {"train": {"examples": 6}, "test": {"examples": 1}}


def test_one_class_map_serves_all_splits():
    put("few/cow/1.png", encoded(PIXELS[4]))
    summary = prepare(parquet(["cow", "ant", "bee"]), valid="few", test=parquet(name="test.parquet"))
    assert summary["classes"] == ["cow", "ant", "bee"]
    assert contents(summary, "valid") == [("cow", PIXELS[4].tobytes())]
    assert contents(summary, "test") == contents(summary)


def test_numbers_sort_as_numbers_and_can_be_named():
    assert prepare(npz(x=PIXELS, y=[10, 10, 9, 9, 100, 100]))["classes"] == ["9", "10", "100"]
    shifted = contents(prepare(npz(x=PIXELS, y=LABELS), classes=["1", "2", "3"]))
    assert sorted(name for name, _ in shifted) == list("112233")
    expected = prepare(folders())["fingerprint"]
    for classes in (NAMES, put("names.txt", "\ufeffant\r\nbee\r\ncow")):
        assert prepare(npz(x=PIXELS, y=LABELS), classes=classes)["fingerprint"] == expected


def test_a_change_to_a_file_beside_the_named_one_is_noticed():
    before = [prepare(listing())["fingerprint"], prepare(idx(bytes, ""))["fingerprint"]]
    put("my photos/ant/é 0.PNG", encoded(PIXELS[5]))
    put("mnist/train-labels-idx1-ubyte", struct.pack(">2I", 0x801, 6) + bytes(LABELS[::-1]))
    assert prepare("my photos/labels.CSV")["fingerprint"] != before[0]
    assert prepare("mnist/train-images-idx3-ubyte")["fingerprint"] != before[1]


def test_sorted_input_is_mixed_across_shards_and_held_out_evenly():
    labels = np.repeat([0, 1, 2, 3], [600, 300, 99, 1])
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 4, 4), dtype=np.uint8)
    summary = prepare(npz(x=pixels, y=labels), valid_fraction=0.1, shard_mb=2000 / 2**20)
    train, valid = contents(summary), contents(summary, "valid")
    assert Counter(name for name, _ in valid) == {"0": 60, "1": 30, "2": 10}
    assert len(set(train + valid)) == 1000
    assert all({"0", "1", "2"} <= {name for name, _ in train[start : start + 100]} for start in range(0, 900, 100))
    assert len(list(Path(summary["dir"]).glob("train-*"))) == 9


ORANGE = Image.new("RGB", (4, 4), (255, 128, 0))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("L", (4, 4), 77)), [77, 77, 77]),
        (encoded(Image.new("1", (4, 4), 1)), [255, 255, 255]),
        (encoded(Image.new("I;16", (4, 4), 77 * 257)), [77, 77, 77]),
        (encoded(ORANGE.quantize(), "GIF"), [255, 128, 0]),
        (encoded(ORANGE.quantize(), transparency=0), [255, 255, 255]),
        (encoded(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), [255, 127, 127]),
        (encoded(Image.new("LA", (4, 4), (0, 0))), [255, 255, 255]),
        (encoded(ORANGE.convert("CMYK"), "JPEG", quality=100), [255, 128, 0]),
    ],
    ids=["grey", "1-bit", "16-bit", "palette", "clear palette", "rgba", "clear grey", "cmyk"],
)
def test_every_mode_gets_the_right_colour(content, colour):
    assert to_pixels(content, "image", Shape(2, 3, 3))[1, 2].tolist() == pytest.approx(colour, abs=1)


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
def test_a_photo_taken_sideways_is_turned_upright(form):
    upright, exif = PIXELS[0, :, :20], Image.Exif()
    exif[0x0112] = 6
    content = encoded(np.rot90(upright), form, exif=exif, lossless=True)
    assert native_shape(content, "photo") == (32, 20, 3)
    assert (to_pixels(content, "photo", Shape(32, 20, 3)) == upright).all()


def test_mixed_images_take_the_commonest_size_and_any_colour():
    for name, mode, size in (("a/1", "L", (12, 10)), ("a/2", "L", (12, 10)), ("b/3", "RGB", (300, 7))):
        put(f"mixed/{name}.png", encoded(Image.new(mode, size)))
    assert [prepare("mixed")[key] for key in ("height", "width", "channels")] == [10, 12, 3]
    assert [prepare("mixed", size=5, channels=1)[key] for key in ("height", "width", "channels")] == [5, 5, 1]


def cut(name):
    return put(name, Path(name).read_bytes()[:-300])


def pickled_cifar():
    with tarfile.open("cifar.tgz", "w:gz") as archive:
        archive.add(put("cifar/data_batch_1", "pickle"))
    return "cifar.tgz"


REFUSALS = {
    "Cannot read the image my photos/bee/é 2.PNG": lambda: cut(f"{folders()}/bee/é 2.PNG") and "my photos",
    "my photos/loose.png is beside the class folders": lambda: put(f"{folders()}/loose.png", "") and "my photos",
    "holds the splits test and train, not classes": lambda: folders("all/train") and folders("all/test") and "all",
    "labels.CSV:2: there is no image 'gone/0.png'": lambda: listing(row="gone/{1}.png,{0}\n"),
    "labels.CSV:2 does not have one label": lambda: listing(row="{0}/é {1}.PNG,\n"),
    "Set data.label_column to one of: path, a, b": lambda: listing("path,a,b\n", "{0}/é {1}.PNG,{0},{1}\n"),
    "Cannot read train.parquet": lambda: cut(parquet()),
    "Cannot read cifar.tar.gz": lambda: cut(cifar()),
    "download the binary version": pickled_cifar,
    "end at image 6 of 6": lambda: cut(idx(bytes, "")),
    "does not hold labels for the 6 images": lambda: idx(count=5),
    "needs its labels beside it": lambda: put("t10k-images-idx3-ubyte", ""),
    "Cannot read data.npz: Object arrays cannot be loaded": lambda: npz(x=PIXELS, y=NAMED.astype(object)),
    "not normalised": lambda: npz(x=PIXELS / 128 - 1, y=LABELS),
    "6 images and 2 labels": lambda: npz(x=PIXELS, y=[0, 1]),
    "data.train has no images": lambda: npz(x=PIXELS[:0], y=[]),
    "names notes.txt, which is not images": lambda: put("notes.txt", "text"),
    "has over 150,000,000 pixels": lambda: put("a/huge.pgm", b"P5 13000 13000 255\n") and "a",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named_and_nothing_is_written(message):
    source, before = REFUSALS[message](), snapshot()
    with pytest.raises(raytrain.InputError, match=message):
        prepare(source)
    assert snapshot() == before


def test_a_class_that_training_lacks_is_refused():
    put("other/Cow/1.png", encoded(PIXELS[0]))
    with pytest.raises(raytrain.InputError, match="has the class 'Cow', which training lacks. Did you mean cow"):
        prepare(folders(), test="other")


def test_mnist_has_its_known_statistics():
    summary = prepare(str(shared_data("mnist/train-images-idx3-ubyte.gz")))
    assert summary["splits"] == {"train": {"examples": 60_000}}
    assert summary["mean"] + summary["deviation"] == pytest.approx([0.1307, 0.3081], abs=5e-5)


def test_real_images_of_many_kinds_are_read_or_named():
    odd = shared_data("odd/images")
    with pytest.raises(raytrain.InputError, match="multipage_rgb.tif"):
        prepare(str(odd))
    readable = [str(path) for path in odd.iterdir() if path.name != "multipage_rgb.tif"]
    assert prepare(readable, size=16)["splits"] == {"train": {"examples": 7}}


def test_classes_that_differ_only_in_case_stay_apart_with_a_note(capsys):
    labels = Path(listing())
    labels.write_bytes(labels.read_bytes().replace(b",bee", b",Bee", 1))
    assert prepare(str(labels))["classes"] == ["Bee", "ant", "bee", "cow"]
    assert "data.train has both 'Bee' and 'bee'" in capsys.readouterr().err
