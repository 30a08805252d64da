"""`data.dir`: prepared data under its fingerprint, and an index from sources to fingerprints."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from raytrain.config.importing import implementation, resolve
from raytrain.config.section import SettingError
from raytrain.config.settings import Config
from raytrain.data.dataset import Dataset
from raytrain.data.manifest import MANIFEST
from raytrain.data.schema import SCHEMA_FILE, Schema
from raytrain.data.sources import Source, find_sources, stamp
from raytrain.data.staging import Staging
from raytrain.errors import StorageError
from raytrain.storage.location import Location

# Part of every stamp. Raise it when the same files would be read into different rows.
_READER_VERSION = 1


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    stamp: str | None


class DataStore:
    def __init__(self, config: Config, note: Callable[[str], None]) -> None:
        self._config, self._note = config, note
        run = Location.of(config.run.dir)
        default = Location.of("prepared") if run.is_local else run.parent / "prepared"
        self.location = Location.of(config.data.dir) if config.data.dir else default

    def find(self, fingerprint: str, *elsewhere: Location) -> Dataset | None:
        places = (self.location / fingerprint, *elsewhere)
        return next(filter(None, (Dataset.find(place, self._config.data.cache_gb) for place in places)), None)

    def stamp(self) -> str | None:
        with self._explained():
            return self._stamp(find_sources(self._config.data.sources()))

    @contextlib.contextmanager
    def staged(self) -> Iterator[Prepared]:
        """The config's data: from the store if its sources are unchanged, or else prepared in a scratch folder."""
        current = self.stamp()
        known = (self.location / "sources" / current).read() if current else None
        if known and (dataset := self.find(known.decode(errors="replace").strip())):
            yield Prepared(dataset, current)
            return
        self._note("Preparing the data...")
        with self.read(self._config.data.sources()) as dataset:
            yield Prepared(dataset, current)

    @contextlib.contextmanager
    def read(self, names: dict[str, list[str]], schema: Schema | None = None) -> Iterator[Dataset]:
        """Prepares these splits in a scratch folder, which lasts as long as the block."""
        settings = self._config.data
        with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
            with self._explained():
                staging = Staging(Path(scratch), settings.shard_mb, self._note)
                dataset = implementation(settings)(settings, find_sources(names), staging, schema)
            yield dataset

    def publish(self, prepared: Prepared) -> Prepared:
        """Copies the data into the store, unless it is there."""
        staged = prepared.dataset
        target = self.location / staged.fingerprint
        if staged.location == target:
            return prepared
        if self.find(staged.fingerprint) is None:
            shards = [shard.file for split in staged.manifest.splits.values() for shard in split.shards]
            for name in (*shards, SCHEMA_FILE):
                (target / name).copy_from(staged.location / name)
            (target / MANIFEST).create(staged.manifest.to_bytes())
        if prepared.stamp:
            (self.location / "sources" / prepared.stamp).write(f"{staged.fingerprint}\n".encode())
        return Prepared(Dataset.open(target, self._config.data.cache_gb), prepared.stamp)

    def _stamp(self, sources: dict[str, list[Source]]) -> str | None:
        settings = self._config.data
        reading = {key: value for key, value in settings.content_values().items() if key not in sources}
        if settings.companions:
            files = [source for listed in sources.values() for source in listed]
            sources = {**sources, "companions": resolve(settings.companions)(settings, files)}
        return stamp(sources, {**reading, "version": _READER_VERSION})

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            raise self._config.mistake(f"data.{error.key}", error.problem) from None
        except OSError as error:
            advice = f"Preparing needs room in {tempfile.gettempdir()}; TMPDIR chooses another folder."
            raise StorageError(f"Cannot prepare the data: {error}. {advice}") from None
