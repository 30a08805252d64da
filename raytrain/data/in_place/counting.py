"""Counts one shard: where each sample is, its label, and whether it is damaged. The result is kept, by the shard."""

import hashlib
import io
import json
import zipfile
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from raytrain.config.in_place import InPlaceSettings
from raytrain.data.arrays import Columns
from raytrain.data.files.sources import Source
from raytrain.data.images.examples import Label, as_label
from raytrain.data.images.pixels import in_channels, is_deep, is_grey, upright
from raytrain.data.in_place import parquet, tars
from raytrain.data.in_place.samples import (
    DamagedSample,
    Extent,
    Fields,
    StoredSample,
    field_names,
    image_field,
    label_field,
    value_at,
    with_images,
)
from raytrain.data.labels import declared_classes
from raytrain.data.prepared.store import READER_VERSION
from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import Record

_MEASURE_EVERY = 16
MAX_NUMBERED_CLASSES = 100_000
# Each is one number for each sample. `digest` is the same for copies, and `label` is a place in the shard's labels.
_COLUMNS = {"piece": "i", "offset": "q", "size": "I", "checksum": "I", "label": "i", "digest": "Q"}


class Findings(Record):
    """This is what a shard holds, apart from where. It does not name the shard, which may be copied elsewhere."""

    samples: int = 0
    damaged: list[str] = []
    """Sentences that each begin with a sample's key."""
    labels: list[Label] = []
    label_keys: list[str] = []
    """The first sample with each of the labels."""
    classes: list[str] | None = None
    """The names that the file gives to the labels 0, 1, 2..."""
    images: int = 0
    has_colour: bool = False
    deep_key: str | None = None
    """A sample whose image has over 8 bits."""
    sizes: list[tuple[int, int, int]] = []
    """A height and a width, and how many of the measured images have them."""
    moments: list[float] = [0.0] * 8
    """Over the measured images, the sums of the means of red, green, blue and grey, and then of their squares."""


@dataclass(frozen=True)
class Count:
    """This is a shard's findings, the index of its sound samples, and the extents of its pieces."""

    findings: Findings
    rows: Columns
    pieces: Columns


@dataclass(frozen=True)
class Counting:
    """This is all that a process needs to count one shard, or to find that it has been."""

    shard: Source
    settings: InPlaceSettings
    folder: Location

    def result(self) -> Count:
        settings = self.settings
        reading = [
            settings.kind,
            settings.image_column,
            settings.label_column,
            settings.needs_labels,
            self._sizes_images,
        ]
        version = self.shard.content_version()
        key = json.dumps([version, reading, READER_VERSION], sort_keys=True)
        file = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
        if version and (kept := _from_bytes(file.read() or b"")):
            return kept
        count = _Counter(settings, self._sizes_images).count(self.shard)
        if version:
            file.write(_to_bytes(count))
        return count

    @property
    def _sizes_images(self) -> bool:
        return self.settings.for_built_in_task and not self.settings.transform


def summarize(counting: Counting) -> tuple[Findings, int, int]:
    """Counts a shard. Returns its findings, the number of its pieces, and their bytes."""
    count = counting.result()
    return count.findings, len(count.pieces["start"]), int((count.pieces["stop"] - count.pieces["start"]).sum())


class _Counter:
    """Decodes every sample of a shard, so that all damage is known before step 1."""

    def __init__(self, settings: InPlaceSettings, needs_image: bool) -> None:
        self._settings = settings
        self._needs_image = needs_image or bool(settings.image_column)
        self._findings = Findings()
        self._columns = {name: array(code) for name, code in _COLUMNS.items()}
        self._extents: list[Extent] = []
        self._labels: dict[Label, int] = {}
        self._sizes: Counter[tuple[int, int]] = Counter()
        self._label_field: str | None = None

    def count(self, shard: Source) -> Count:
        findings = self._findings
        is_parquet = self._settings.kind == "parquet"
        for found in parquet.scan(shard, self._settings.image_column) if is_parquet else tars.scan(shard):
            if isinstance(found, Extent):
                self._extents.append(found)
                continue
            try:
                self._add(found)
            except DamagedSample as error:
                findings.damaged.append(f"{found.key}, {error}.")
        if is_parquet and self._label_field:
            findings.classes = declared_classes(parquet.schema_of(shard), self._label_field)
        findings.labels = list(self._labels)
        findings.sizes = [(*size, count) for size, count in self._sizes.items()]
        rows = {name: np.array(column, column.typecode) for name, column in self._columns.items()}
        return Count(findings, rows, _as_columns(self._extents))

    def _add(self, sample: StoredSample) -> None:
        fields = sample.decode()
        label = self._label(fields)
        main = image_field(fields, self._settings.image_column)
        if main is None and self._needs_image:
            wanted = self._settings.image_column or "one image"
            raise DamagedSample(
                f"does not have {wanted} among {field_names(fields)}; data.image_column names the field"
            )
        is_measured = self._findings.images % _MEASURE_EVERY == 0
        images = {name: _checked(name, value, is_measured and name == main) for name, value in fields.items()}
        if main:
            self._note_image(images[main], sample.key, is_measured)
        if label not in self._labels:
            self._labels[label] = len(self._labels)
            self._findings.label_keys.append(sample.key)
        content = fields[main].content if main else ascii(sample.content).encode()
        digest = int.from_bytes(hashlib.sha256(content).digest()[:8])
        values = len(self._extents), *sample.row, self._labels[label], digest
        for column, value in zip(self._columns.values(), values, strict=True):
            column.append(value)
        self._findings.samples += 1

    def _label(self, fields: Fields) -> Label:
        """A label that is not needed counts only if it is plainly the number of a class, and is otherwise ''."""
        if self._label_field not in fields:
            self._label_field = label_field(fields, self._settings.label_column)
        value = value_at(fields, self._label_field)
        if not self._settings.needs_labels:
            return value if type(value) is int and 0 <= value < MAX_NUMBERED_CLASSES else ""
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if not isinstance(value, int | float | str | bytes | list) or value != value or value == "":
            wanted = self._settings.label_column or "a label"
            raise DamagedSample(
                f"does not have {wanted} among {field_names(fields)}; data.label_column names the field"
            )
        return as_label(value, "")

    def _note_image(self, image: Image.Image, key: str, is_measured: bool) -> None:
        findings = self._findings
        findings.images += 1
        findings.has_colour = findings.has_colour or not is_grey(image)
        if is_deep(image):
            findings.deep_key = findings.deep_key or key
        if is_measured:
            self._sizes[image.height, image.width] += 1
            histograms = np.reshape([*in_channels(image, 3).histogram(), *in_channels(image, 1).histogram()], (4, 256))
            sums = [*histograms @ np.arange(256) / 255, *histograms @ np.arange(256) ** 2 / 255**2]
            findings.moments = (np.array(sums) / (image.height * image.width) + findings.moments).tolist()


def _checked(name: str, value: Any, whole: bool) -> Any:
    try:
        return with_images(value, lambda content: upright(content, f"in {name}", smallest=not whole))
    except InputError as error:
        raise DamagedSample(f"has a damaged field. {str(error).rpartition('. ')[0]}") from None


def _as_columns(extents: list[Extent]) -> Columns:
    numbers = [name for name in Extent._fields if name != "sha256"]
    columns = {name: np.array([getattr(extent, name) for extent in extents], np.int64) for name in numbers}
    digests = np.frombuffer(b"".join(extent.sha256 for extent in extents), np.uint8)
    return {**columns, "sha256": digests.reshape(-1, 32)}


def _to_bytes(count: Count) -> bytes:
    arrays: dict[str, Any] = {"findings": np.frombuffer(json.dumps(count.findings.model_dump()).encode(), np.uint8)}
    arrays |= {f"rows.{name}": column for name, column in count.rows.items()}
    arrays |= {f"pieces.{name}": column for name, column in count.pieces.items()}
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def _from_bytes(content: bytes) -> Count | None:
    """None if the bytes are damaged, which zip's checksums show."""
    try:
        arrays = np.lib.npyio.NpzFile(io.BytesIO(content))
        rows = {name: arrays[f"rows.{name}"] for name in _COLUMNS}
        pieces = {name: arrays[f"pieces.{name}"] for name in Extent._fields}
        return Count(Findings.model_validate(json.loads(arrays["findings"].tobytes())), rows, pieces)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError):
        return None
