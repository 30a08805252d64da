"""Preparing images: formats, classes, colours, and what is refused."""

import gzip
import io
import json
import struct
import tarfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import raytrain
from raytrain.data.images.pixels import measure, to_pixels
from raytrain.data.images.schema import Shape
from raytrain.data.prepared.dataset import Dataset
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
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def folders(root="my photos"):
    for index, label in enumerate(LABELS):
        put(f"{root}/{NAMES[label]}/é {index}.PNG", encoded(PIXELS[index]))
    for ignored in (".DS_Store", "ant/Thumbs.db", "ant/._é 0.PNG", ".ipynb_checkpoints/a.png", "README.txt"):
        put(f"{root}/{ignored}", "ignored")
    return root


def listing(header="path,label\n", row="{0}/é {1}.PNG,{0}\n", encoding="utf-8"):
    rows = "".join(row.format(NAMES[label], index) for index, label in enumerate(LABELS))
    return put(f"{folders()}/labels.CSV", (header + rows).encode(encoding))


def parquet(names=NAMES, name="train.parquet"):
    features = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
    columns = {"img": [{"bytes": encoded(image), "path": None} for image in PIXELS]}
    columns["label"] = [names.index(NAMES[label]) for label in LABELS]
    pq.write_table(pa.table(columns, metadata={"huggingface": features}), name)
    return name


def cifar(hundred=False, packed=True):
    coarse_label = b"\x09" if hundred else b""
    records = [
        coarse_label + bytes([label]) + image.transpose(2, 0, 1).tobytes()
        for image, label in zip(PIXELS, LABELS, strict=True)
    ]
    if hundred:
        files = {"train.bin": records, "test.bin": records[:1]}
    else:
        files = {"data_batch_1.bin": records[:2], "data_batch_2.bin": records[2:], "test_batch.bin": records[:1]}
    for name, batch in files.items():
        put(f"cifar/{name}", b"".join(batch))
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
    "csv with a title, between tabs": lambda: listing("Export\n\nimage\tspecies\n", "{0}/é {1}.PNG\t{0}\n"),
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
        (NAMES[label], image.tobytes()) for image, label in zip(PIXELS, LABELS, strict=True)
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
    train = contents(summary)
    valid = contents(summary, "valid")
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
    upright = PIXELS[0, :, :20]
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(np.rot90(upright), form, exif=exif, lossless=True)
    assert measure(content, "photo")[0] == (32, 20, 3)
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


def claiming(shape):
    with zipfile.ZipFile(npz(y=LABELS), "a") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return "data.npz"


def tree(*places):
    for index, place in enumerate(places):
        put(f"all/{place}/{index}.png", encoded(PIXELS[index]))
    return "all"


def class_folders_per_split():
    folders("all/train")
    folders("all/test")
    return "all"


def split_folders_by_name():
    tree("train2017", "test2017")
    return ["all/train2017", "all/test2017"]


def folders_with_a_cut_image():
    root = folders()
    cut(f"{root}/bee/é 2.PNG")
    return root


def folders_with_a_loose_image():
    root = folders()
    put(f"{root}/loose.png", "")
    return root


def folder_with_a_huge_image():
    put("a/huge.pgm", b"P5 13000 13000 255\n")
    return "a"


def frames(images):
    for index, image in enumerate(images):
        put(f"frames/{NAMES[LABELS[index]]}/{index}.tif", encoded(image, "TIFF"))
    return "frames"


def colour_of_16_bits(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = b"IHDR" + struct.pack(">2I5B", 32, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    return put("deep/a/1.png", b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))


GREY = PIXELS[..., 0]
NARROW = GREY.astype(np.uint16) + 51_200
REFUSALS = {
    "holds the splits test and train,": lambda: tree("train/ant", "train/bee", "test"),
    "holds the splits test, not": lambda: tree("ant", "bee", "test"),
    "holds the splits seg_train, not": lambda: tree("seg_train/ant", "seg_train/bee", "seg_pred"),
    "holds the splits train and val, not": lambda: tree("ant/train", "ant/val", "bee/train"),
    "holds the splits test2017 and train2017": split_folders_by_name,
    "'ant,indoor' looks like several labels": lambda: listing(row='{0}/é {1}.PNG,"{0},indoor"\n'),
    "labels.CSV:2: there is no image 'ant/0'": lambda: listing("path,label\nant/0,ant\n"),
    "labels.CSV:1: there is no image 'ant/0'": lambda: listing("ant/0,ant\n"),
    "has the labels -1, 0 and 1": lambda: npz(x=PIXELS, y=np.array(LABELS) - 1),
    "claims the shape": lambda: claiming((10**6, 10**4, 10**4)),
    "8-bit images of up to 150,000,000": lambda: put(idx(bytes, ""), struct.pack(">4I", 0x803, 6, 1 << 31, 1 << 31)),
    "8 bits would flatten": lambda: frames(NARROW * (np.arange(1024).reshape(32, 32) > 0)),
    "1.tif has values that 8 bits would lose": lambda: frames([GREY[0], NARROW[1]]),
    "1.png has values that 8 bits would lose": lambda: colour_of_16_bits(PIXELS[0].astype(int) + 51_200),
    "Cannot read the image my photos/bee/é 2.PNG": folders_with_a_cut_image,
    "my photos/loose.png is beside the class folders": folders_with_a_loose_image,
    "holds the splits test and train, not classes": class_folders_per_split,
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
    "has over 150,000,000 pixels": folder_with_a_huge_image,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named_and_nothing_is_written(message):
    source = REFUSALS[message]()
    before = snapshot()
    with pytest.raises(raytrain.InputError, match=message):
        prepare(source)
    assert snapshot() == before


def test_a_class_that_training_lacks_is_refused():
    put("other/Cow/1.png", encoded(PIXELS[0]))
    with pytest.raises(raytrain.InputError, match="has the class 'Cow', which training lacks. Did you mean cow"):
        prepare(folders(), test="other")


def test_classes_may_have_a_splits_word_in_their_names():
    for names in (["bus", "test_tube", "train"], ["invalid", "valid"]):
        for name in names:
            put(f"{names[0]}-set/{name}/1.png", encoded(PIXELS[0]))
        assert prepare(f"{names[0]}-set")["classes"] == names


@pytest.mark.parametrize("row", ["{1}.png,{0}", "{1},{0}", "./{1}.png,{0}"])
def test_a_csv_finds_its_images_in_the_image_folder(row):
    for index, image in enumerate(PIXELS):
        put(f"train_images/{index}.png", encoded(image))
        put(f"test_images/{index}.png", encoded(255 - image))
    for split in ("train", "test"):
        put(f"lists/{split}.csv", "id,label\n" + "\n".join(map(row.format, LABELS, range(6))))
    settings = {"image_folder": ["train_images", "test_images"], "test": "lists/test.csv"}
    summary = prepare("lists/train.csv", **settings)
    assert contents(summary) == contents(prepare(npz(x=PIXELS, y=LABELS)))
    assert contents(summary, "test") == contents(prepare(npz(x=255 - PIXELS, y=LABELS)))
    put("train_images/0.png", encoded(PIXELS[1]))
    assert prepare("lists/train.csv", **settings)["fingerprint"] != summary["fingerprint"]
    put("train_images/2.jpg", encoded(PIXELS[1], "JPEG"))
    with pytest.raises(raytrain.InputError, match="'2' may be .*2.jpg or .*2.png"):
        prepare(put("lists/train.csv", "id,label\n2,ant\n"), **settings)


def test_an_image_that_another_split_lists_is_not_trained_on(capsys):
    valid = put("lists/valid.csv", "path,label\n../my photos/ant/é 0.PNG,ant\n")
    for train in (listing(), folders()):
        summary = prepare(train, valid=valid)
        assert len(contents(summary)) == len(set(contents(summary)) - set(contents(summary, "valid"))) == 5
    assert "Left 1 images out of data.train" in capsys.readouterr().err
    with pytest.raises(raytrain.InputError, match="data.train"):
        prepare(npz(x=PIXELS, y=LABELS), test="data.npz")


def test_keys_for_training_do_not_choose_the_test_images():
    npz(x_train=PIXELS[1:], y_train=LABELS[1:], x_test=PIXELS[:1], y_test=LABELS[:1])
    summary = prepare("data.npz", test="data.npz", image_column="x_train", label_column="y_train")
    assert contents(summary, "test") == [("0", PIXELS[0].tobytes())]


def test_copies_of_an_image_fall_on_one_side_of_the_hold_out_whatever_their_labels():
    pixels = np.tile(np.random.default_rng(0).integers(0, 256, (100, 4, 4), dtype=np.uint8), (3, 1, 1))
    summary = prepare(npz(x=pixels, y=np.arange(300) % 7 // 4), valid_fraction=0.15)
    train, valid = ([image for _, image in contents(summary, split)] for split in ("train", "valid"))
    assert (len(train) + len(valid), set(train) & set(valid)) == (300, set())
    assert 39 <= len(valid) <= 45


def test_minus_one_marks_an_image_without_a_label_unless_it_stands_against_plus_one(capsys):
    summary = prepare(npz(x=PIXELS, y=[0, 1, 2, -1, -1, 2]))
    assert (summary["classes"], len(contents(summary))) == (["0", "1", "2"], 4)
    assert "Left 2 images out of data.train" in capsys.readouterr().err
    assert prepare(npz(x=PIXELS, y=[1, -1] * 3))["classes"] == ["-1", "1"]
    assert len(contents(prepare(npz(x=PIXELS, y=[1, -1] * 3), classes=["no", "yes"]))) == 3


@pytest.mark.parametrize(
    "values",
    [NARROW, GREY.astype(np.int32) * 1000 - 7, GREY.astype(np.float32) / 16 + 290, GREY.astype(np.float32) / 2**14],
    ids=["16-bit", "32-bit", "kelvin", "faint"],
)
def test_narrow_values_keep_their_contrast_under_one_mapping(values):
    expected = contents(prepare(npz(x=GREY, y=NAMED)))
    summary = prepare(frames(values))
    assert contents(summary) == expected
    schema = Dataset.open(Location.of(summary["dir"])).schema
    one_grey = encoded(np.full((4, 4), values[0, 0, 0]), "TIFF")
    assert (to_pixels(one_grey, "frame", schema.shape, schema.levels) == GREY[0, 0, 0]).all()
    with pytest.raises(raytrain.InputError, match="photo is read with 8 bits"):
        to_pixels(encoded(GREY[0]), "photo", schema.shape, schema.levels)
    assert contents(prepare(npz(x=values, y=NAMED))) == expected


def test_a_dark_split_takes_the_scale_of_the_others():
    np.savez("dark.npz", x=np.full((1, 32, 32), 200, np.uint16), y=[0])
    summary = prepare(npz(x=GREY.astype(np.uint16) * 257, y=LABELS), valid="dark.npz")
    assert contents(summary, "valid") == [("0", bytes([1]) * 1024)]


def test_wide_16_bit_colour_is_read():
    assert contents(prepare(colour_of_16_bits(PIXELS[0].astype(int) * 257))) == [("a", PIXELS[0].tobytes())]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_only_the_orientation_in_exif_matters(orientation):
    valid_exif = Image.Exif()
    valid_exif[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(PIXELS[0, :20], exif=valid_exif)))))
    # The second tag is the horizontal resolution, as text.
    odd = b"Exif\0\0II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x0112, 3, 1, orientation, 0x011A, 2, 3, b"72", 0)
    content = encoded(PIXELS[0, :20], exif=odd)
    assert (to_pixels(content, "photo", measure(content, "photo")[0]) == expected).all()


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
def test_an_image_whose_exif_is_damaged_is_read_as_it_lies(form):
    content = encoded(PIXELS[0, :20], form, exif=b"Exif\0\0rubbish")
    assert to_pixels(content, "photo", measure(content, "photo")[0]).shape == (20, 32, 3)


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
