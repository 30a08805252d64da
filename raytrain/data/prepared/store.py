"""The store in `data.dir`, which holds prepared data by fingerprint, and an index from stamps to fingerprints."""

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from raytrain.config.data import SPLITS
from raytrain.config.importing import code_of, resolve
from raytrain.config.section import Custom, SettingError
from raytrain.config.settings import Config
from raytrain.data.files.overlaps import without_overlaps
from raytrain.data.files.sources import Files, all_files, find_sources, scratch_folder, stamp
from raytrain.data.notes import Note
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.schema import Schema
from raytrain.data.prepared.staging import Map, Staging, write_dataset
from raytrain.errors import InputError, StorageError
from raytrain.storage.location import Location

# Part of every stamp. Raise it when the same files would be read into different rows.
READER_VERSION = 3

Parallel = Callable[[list[Location]], contextlib.AbstractContextManager[Map]]
"""Gives a map whose processes see these files."""


@dataclass(frozen=True)
class Prepared:
    """This is a data set, with the stamp of the files that it was prepared from."""

    dataset: Dataset
    stamp: str | None


class DataStore:
    """The store finds a config's prepared data, or prepares it from the config's files."""

    def __init__(self, config: Config, note: Note, parallel: Parallel | None = None) -> None:
        self._config = config
        self._settings = config.data
        self._note = note
        self._parallel = parallel
        self._overlap_notes: list[str] = []
        run = Location.of(config.run.dir)
        default = Location.of("prepared") if run.is_local else run.parent / "prepared"
        self.location = Location.of(config.data.dir) if config.data.dir else default

    def find(self, fingerprint: str, *elsewhere: Location) -> Dataset | None:
        """The data with this fingerprint, from the store or else from one of the other folders."""
        for folder in (self.location / fingerprint, *elsewhere):
            if dataset := Dataset.find(folder, self._settings.cache_gb):
                return dataset
        return None

    def stamp(self) -> str | None:
        """A digest of the files' names and versions, and of the settings that say how to read them."""
        files = self._files
        if isinstance(self._settings, Custom):
            return None  # Only the user's code knows which files it reads.
        reading = {key: value for key, value in self._settings.content_values().items() if key not in files}
        if self._settings.references():  # A transform decides the schema.
            reading["code"] = code_of(self._config).digest
        with self._translating_errors():
            return stamp(files, {**reading, "version": READER_VERSION})

    def was_written_since(self, time: float, splits: Iterable[str] = SPLITS) -> bool:
        """Whether any of the splits' files is newer than `time`. Those that can no longer be found don't count."""
        files = []
        for split in splits:
            for name in self._settings.sources().get(split, []):
                with contextlib.suppress(InputError, SettingError):
                    files += find_sources({split: [name]})[split]
        return any((file.modified or 0) > time for file in files)

    def is_large(self) -> bool:
        """Whether the work is worth sharing out, and keeping through an interruption."""
        size = sum(file.size for file in all_files(self._files))
        return bool(self._settings.workers) or size > 2 * self._settings.part_mb * 2**20

    @contextlib.contextmanager
    def staged(self) -> Iterator[Prepared]:
        """The config's data: from the store if its sources are unchanged, or else prepared.

        A small input is prepared in a scratch folder, so that a command that then fails has written nothing.
        """
        current = self.stamp()
        if dataset := self._known(current):
            yield Prepared(self._located(dataset, self._files), current)
            return
        self._note("Preparing the data...")
        for text in dict.fromkeys(self._overlap_notes):
            self._note(text)
        sources = {split: self._files[split] for split in self._settings.sources()}
        if self.is_large():
            yield self._prepare_in_store(sources, current)
        else:
            with self._in_scratch(sources, None) as dataset:
                yield Prepared(dataset, current)

    def read(self, split: str, schema: Schema) -> contextlib.AbstractContextManager[Dataset]:
        """Prepares one split for a trained model, in a scratch folder that lasts as long as the block."""
        with self._translating_errors():
            files = find_sources({split: self._settings.sources().get(split, [])})
            return self._in_scratch(self._selected(files, self._note), schema)

    def publish(self, prepared: Prepared) -> Prepared:
        """Copies the data into the store, unless it is there."""
        staged = prepared.dataset
        target = self.location / staged.fingerprint
        if staged.location != target:
            shards = {shard.file: staged.location / shard.file for shard in staged.manifest.shards()}
            write_dataset(target, shards, staged.schema_bytes(), staged.manifest)
        if prepared.stamp and not self._known(prepared.stamp):
            (self.location / "sources" / prepared.stamp).write(f"{staged.fingerprint}\n".encode())
        published = Dataset.open(target, self._settings.cache_gb)
        published.sources = staged.sources
        return Prepared(published, prepared.stamp)

    @functools.cached_property
    def _files(self) -> Files:
        """Each split's files, and under `companions` the other files that reading them will open."""
        settings = self._settings
        with self._translating_errors():
            files = without_overlaps(find_sources(settings.sources()), self._overlap_notes.append)
            files = self._selected(files, self._overlap_notes.append)
            companions = resolve(settings.companions)(settings, all_files(files)) if settings.companions else []
        return {**files, "companions": companions}

    def _selected(self, files: Files, note: Note) -> Files:
        selection = self._settings.selection
        return dict(resolve(selection)(self._settings, files, note)) if selection else files

    def _located(self, dataset: Dataset, files: Files) -> Dataset:
        """Tells data that is read in place where its files are now."""
        if dataset.pieces:
            dataset.sources = [file.location.url for split in SPLITS for file in files.get(split, [])]
        return dataset

    def _known(self, current: str | None) -> Dataset | None:
        """The data that the index has for this stamp."""
        known = (self.location / "sources" / current).read() if current else None
        return self.find(known.decode(errors="replace").strip()) if known else None

    @contextlib.contextmanager
    def _in_scratch(self, sources: Files, schema: Schema | None) -> Iterator[Dataset]:
        with scratch_folder() as scratch:
            here = Location.of(scratch)
            staging = Staging(scratch, here / "work", here / "prepared", self._settings.shard_mb, self._note)
            yield self._prepare(sources, staging, schema)

    def _prepare_in_store(self, sources: Files, current: str | None) -> Prepared:
        """Prepares in a folder of the store, where the same command finds the finished parts again."""
        identity = json.dumps([self._settings.content_values(), READER_VERSION], sort_keys=True)
        work = self.location / "partial" / hashlib.sha256(identity.encode()).hexdigest()[:20]
        with scratch_folder() as scratch, contextlib.ExitStack() as stack:
            staging = Staging(
                scratch, work, self.location, self._settings.shard_mb, self._note, self._lazy_map(work, stack)
            )
            try:
                dataset = self._prepare(sources, staging)
            except StorageError:
                # Another job may have finished the same data, and cleared the folder that both were working in.
                if (finished := self._known(current)) is None:
                    raise
                dataset = self._located(finished, sources)
        prepared = self.publish(Prepared(dataset, current))
        with contextlib.suppress(StorageError):
            work.remove()
        return prepared

    def _lazy_map(self, work: Location, stack: contextlib.ExitStack) -> Map:
        """A map that reaches the cluster at its first call, since that takes seconds and some inputs need none."""

        @functools.cache
        def started() -> Map:
            if self._parallel is None:
                return map
            marker = work / "started"
            marker.write(b"started\n")
            # A node that sees the marker, and each split's first and last file, is taken to see them all.
            ends = [file.location for files in self._files.values() for file in (*files[:1], *files[-1:])]
            return stack.enter_context(self._parallel([marker, *ends]))

        return lambda function, parts: started()(function, parts)

    def _prepare(self, sources: Files, staging: Staging, schema: Schema | None = None) -> Dataset:
        """Calls the function that prepares this kind of data."""
        with self._translating_errors():
            dataset: Dataset = resolve(self._settings.target)(self._settings, sources, staging, schema)
        return self._located(dataset, sources)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Gives a mistake in a setting its place in the config, and a disk's error some advice."""
        try:
            yield
        except SettingError as error:
            raise self._config.mistake(f"data.{error.key}", error.problem) from None
        except OSError as error:
            advice = f"Preparing needs room in {tempfile.gettempdir()}; TMPDIR chooses another folder."
            raise StorageError(f"Cannot prepare the data: {error}. {advice}") from None
