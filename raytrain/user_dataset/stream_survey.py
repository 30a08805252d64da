"""Learns what it can of a stream before step 1: its length, its classes and what its samples look like."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from raytrain.config.data import CustomDataSettings
from raytrain.config.section import SettingError
from raytrain.data.notes import Note, throttled
from raytrain.data.prepared.manifest import StreamManifest
from raytrain.user_dataset.datasets import class_names, collate_of
from raytrain.user_dataset.samples import Collate, Key
from raytrain.user_dataset.streams import Stream
from raytrain.user_dataset.survey import Survey

_PART_SAMPLES = 256
_MAX_SAMPLES_FOR_CLASSES = 20_000
_SECONDS_BETWEEN_NOTES = 10


class _Part(list[Any]):
    """These are some samples of a stream, as a Dataset with its collate function."""

    def __init__(self, samples: Iterable[Any], collate: Collate) -> None:
        super().__init__(samples)
        self.collate_fn = collate


class StreamSurvey:
    """Reads a split's first samples. It reads on only for a length or classes that are needed and not stated."""

    def __init__(self, settings: CustomDataSettings, split: str) -> None:
        self._settings = settings
        stream = Stream(settings, split, 0, _PART_SAMPLES)
        self._dataset = stream.dataset()
        self._samples = stream.samples()
        self.first = _Part(itertools.islice(self._samples, _PART_SAMPLES), collate_of(settings, self._dataset))
        if not self.first:
            raise SettingError(split, f"has no samples: {settings.kind} ends at once. Check its arguments.")
        self.facts = StreamManifest()
        with contextlib.suppress(TypeError, NotImplementedError):
            if length := len(self._dataset):
                self.facts = StreamManifest(length=length, is_stated=True)
        self.labels: list[Any] | None = None
        self.label_key: Key | None = None
        self.class_names: list[str] = []

    def read_training(self, note: Note) -> None:
        settings = self._settings
        if settings.sampling != "shuffled":
            raise SettingError("sampling", "cannot choose among the samples of a stream. Remove it.")
        labels = self._labels_of(self.first)
        self.class_names = class_names(self._dataset, self.label_key)
        limit: int | None = 0
        if settings.needs_length and not self.facts.length:
            limit = None
            note("Counting the stream's samples. If it has no end, stop this and set train.steps.")
        elif settings.labelled and not self.class_names:
            limit = self.facts.length or _MAX_SAMPLES_FOR_CLASSES
            note(f"Reading up to {limit:,} samples for their classes. A `classes` attribute would spare this.")
        count = len(self.first)
        progress = throttled(note, _SECONDS_BETWEEN_NOTES)
        rest = itertools.islice(self._samples, None if limit is None else max(0, limit - count))
        while part := _Part(itertools.islice(rest, _PART_SAMPLES), self.first.collate_fn):
            labels += self._labels_of(part)
            count += len(part)
            progress(f"Read {count:,} samples of the stream.")
        if limit is None:
            self.facts = StreamManifest(length=count)
        self.labels = labels or None

    def _labels_of(self, part: _Part) -> list[Any]:
        if not self._settings.labelled:
            return []
        survey = Survey(self._settings, part, lambda _: None)
        survey.run(False, self.label_key)
        self.label_key = survey.label_key
        return survey.labels or []
