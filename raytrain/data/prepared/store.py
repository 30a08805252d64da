"""`data.dir`: prepared data under its fingerprint, and an index from sources to fingerprints."""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.config.data import SPLITS
from raytrain.config.importing import resolve
from raytrain.config.section import Custom, SettingError
from raytrain.config.settings import Config
from raytrain.data.files.overlaps import without_overlaps
from raytrain.data.files.sources import Files, Source, find_sources, stamp
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Map, Staging, commit
from raytrain.errors import InputError, StorageError
from raytrain.storage.location import Location

# Part of every stamp. Raise it when the same files would be read into different rows.
READER_VERSION = 3

Parallel = Callable[[list[Location]], contextlib.AbstractContextManager[Map]]
"""Gives a map whose processes see these files."""


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    stamp: str | None


class DataStore:
    def __init__(self, config: Config, note: Callable[[str], None], parallel: Parallel | None = None) -> None:
        self._config, self._settings, self._note, self._parallel = config, config.data, note, parallel
        self._left_out: list[str] = []
        run = Location.of(config.run.dir)
        default = Location.of("prepared") if run.is_local else run.parent / "prepared"
        self.location = Location.of(config.data.dir) if config.data.dir else default

    def find(self, fingerprint: str, *elsewhere: Location) -> Dataset | None:
        places = (self.location / fingerprint, *elsewhere)
        return next(filter(None, (Dataset.find(place, self._settings.cache_gb) for place in places)), None)

    def stamp(self) -> str | None:
        return self._stamp(self._files)

    def present(self, split: str) -> list[Source]:
        """Those of a split's files that can still be found."""
        found = []
        for name in self._settings.sources().get(split, []):
            with contextlib.suppress(InputError, SettingError):
                found += find_sources({split: [name]})[split]
        return found

    def was_written_since(self, time: float, splits: Iterable[str] = SPLITS) -> bool:
        return any((file.modified or 0) > time for split in splits for file in self.present(split))

    def is_large(self) -> bool:
        """Whether the work is worth sharing out, and keeping through an interruption."""
        size = sum(file.size for files in self._files.values() for file in files)
        return bool(self._settings.workers) or size > 2 * self._settings.part_mb * 2**20

    @contextlib.contextmanager
    def staged(self) -> Iterator[Prepared]:
        """The config's data: from the store if its sources are unchanged, or else prepared.

        A small input is prepared in a scratch folder, so that a command that then fails has written nothing.
        """
        if dataset := self._known(current := self.stamp()):
            yield Prepared(dataset, current)
            return
        self._note("Preparing the data...")
        for remark in self._left_out:
            self._note(remark)
        sources = {split: self._files[split] for split in self._settings.sources()}
        if self.is_large():
            yield self.publish(Prepared(self._prepare_in_store(sources, current), current))
            return
        with self._in_scratch(sources, None) as dataset:
            yield Prepared(dataset, current)

    def read(self, split: str, schema: Schema) -> contextlib.AbstractContextManager[Dataset]:
        """Prepares one split for a trained model, in a scratch folder that lasts as long as the block."""
        with self._explained():
            return self._in_scratch(find_sources({split: self._settings.sources().get(split, [])}), schema)

    def publish(self, prepared: Prepared) -> Prepared:
        """Copies the data into the store, unless it is there."""
        staged = prepared.dataset
        target = self.location / staged.fingerprint
        if staged.location != target:
            names = [shard.file for split in staged.manifest.splits.values() for shard in split.shards]
            commit(target, {name: staged.location / name for name in names}, staged.schema_bytes(), staged.manifest)
        if prepared.stamp and not self._known(prepared.stamp):
            (self.location / "sources" / prepared.stamp).write(f"{staged.fingerprint}\n".encode())
        return Prepared(Dataset.open(target, self._settings.cache_gb), prepared.stamp)

    @functools.cached_property
    def _files(self) -> Files:
        settings = self._settings
        with self._explained():
            found = without_overlaps(find_sources(settings.sources()), self._left_out.append)
            files = [file for listed in found.values() for file in listed]
            return {**found, "companions": resolve(settings.companions)(settings, files) if settings.companions else []}

    def _known(self, current: str | None) -> Dataset | None:
        known = (self.location / "sources" / current).read() if current else None
        return self.find(known.decode(errors="replace").strip()) if known else None

    @contextlib.contextmanager
    def _in_scratch(self, sources: Files, schema: Schema | None) -> Iterator[Dataset]:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            here = Location.of(scratch)
            yield self._prepare(sources, Path(scratch), here / "work", here / "prepared", map, schema)

    def _prepare_in_store(self, sources: Files, current: str | None) -> Dataset:
        identity = json.dumps([self._settings.content_values(), READER_VERSION], sort_keys=True)
        work = self.location / "partial" / hashlib.sha256(identity.encode()).hexdigest()[:20]
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, contextlib.ExitStack() as stack:
            try:
                dataset = self._prepare(sources, Path(scratch), work, self.location, self._lazy_map(work, stack), None)
            except StorageError:
                # Another job may have finished the same data, and cleared the folder that both were working in.
                if (dataset := self._known(current)) is None:  # type: ignore[assignment]
                    raise
        self.publish(Prepared(dataset, current))
        with contextlib.suppress(StorageError):
            work.remove()
        return dataset

    def _lazy_map(self, work: Location, stack: contextlib.ExitStack) -> Map:
        """Some inputs turn out to need no map, and a cluster takes seconds to reach."""

        @functools.cache
        def started() -> Map:
            if self._parallel is None:
                return map
            (marker := work / "started").write(b"started\n")
            ends = [file.location for files in self._files.values() for file in (*files[:1], *files[-1:])]
            return stack.enter_context(self._parallel([marker, *ends]))

        def lazily(function: Callable[[Any], Any], parts: Iterable[Any]) -> Iterator[Any]:
            return started()(function, parts)

        return lazily

    def _prepare(
        self, sources: Files, scratch: Path, work: Location, store: Location, parallel: Map, schema: Schema | None
    ) -> Dataset:
        staging = Staging(scratch, work, store, self._settings.shard_mb * 2**20, self._note, parallel)
        with self._explained():
            dataset: Dataset = resolve(self._settings.target)(self._settings, sources, staging, schema)
        return dataset

    def _stamp(self, files: Files) -> str | None:
        if isinstance(self._settings, Custom):
            return None  # Only the user's code knows which files it reads.
        reading = {key: value for key, value in self._settings.content_values().items() if key not in files}
        with self._explained():
            return stamp(files, {**reading, "version": READER_VERSION})

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            raise self._config.mistake(f"data.{error.key}", error.problem) from None
        except OSError as error:
            advice = f"Preparing needs room in {tempfile.gettempdir()}; TMPDIR chooses another folder."
            raise StorageError(f"Cannot prepare the data: {error}. {advice}") from None
