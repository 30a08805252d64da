"""Finds, loads and verifies checkpoints.

A checkpoint exists once its manifest does. The folder's listing decides which is newest, since the pointers may lag.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raytrain.errors import InputError
from raytrain.redaction import redact
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, DamagedFileError, Record, SealedRecord

MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)-attempt-(\d+)")

Contents = Mapping[str, bytes | bytearray]


class StoredFile(Record):
    """The size and checksum of one file, as it was written."""

    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes | bytearray) -> "StoredFile":
        return cls(size=len(content), sha256=hashlib.sha256(content).hexdigest())

    def frozen_in(self, run: Location, name: str) -> Location:
        """Returns its place among the files that a run stores once."""
        return run / "frozen" / f"{self.sha256[:32]}-{name}"


class Manifest(SealedRecord):
    """Lists a checkpoint's files and its place in the run. It is written last, which commits the checkpoint."""

    format: int = 1
    step: int
    epoch: int
    batch: int
    """Batches done in that epoch."""
    weights_sha256: str
    best: str | None
    """The folder of the best checkpoint so far."""
    scheduled_best: str | None
    """The best if the run goes on. It differs when a run's last, unscheduled validation was its best."""
    earlier_bests: list[str] = []
    """The folders that were best under other settings of the evaluation. They are never pruned."""
    kept: bool = False
    """If set, it is never pruned, whatever later settings say."""
    files: dict[str, StoredFile] = {}
    shared: dict[str, StoredFile] = {}
    """The files that it shares with the run's other checkpoints, which lie once in `frozen`."""


class Pointer(Record):
    """The content of `latest.json` and `best.json`, which tell people and scripts where a checkpoint is."""

    folder: str
    step: int
    epoch: int
    batch: int


@dataclass(frozen=True, order=True)
class CheckpointName:
    """The name of a checkpoint's folder. Names sort by attempt, and then by step."""

    attempt: int
    step: int

    @classmethod
    def parse(cls, name: str) -> "CheckpointName | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[2]), int(match[1])) if match else None

    def __str__(self) -> str:
        return f"step-{self.step:08d}-attempt-{self.attempt:04d}"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have been read into memory and verified."""

    name: CheckpointName
    manifest: Manifest
    files: dict[str, bytes]

    def json(self, name: str) -> Any:
        return json.loads(self.files[name])


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints in one run folder, for reading."""

    run: Location

    def location(self, name: CheckpointName) -> Location:
        return self.run / "checkpoints" / str(name)

    def folders(self) -> list[CheckpointName]:
        """Lists all the checkpoints' folders, newest first, including those of unfinished saves."""
        return sorted(filter(None, map(CheckpointName.parse, (self.run / "checkpoints").names())), reverse=True)

    def manifest(self, name: CheckpointName) -> Manifest | None:
        return Manifest.read(self.location(name) / MANIFEST)

    def committed(self, known: Mapping[CheckpointName, Manifest] = {}) -> Iterator[tuple[CheckpointName, Manifest]]:
        """Yields those with a readable manifest, newest first. The `known` manifests are not read again."""
        for name in self.folders():
            with contextlib.suppress(DamagedError):
                if manifest := known.get(name) or self.manifest(name):
                    yield name, manifest

    def newest(self) -> Manifest | None:
        return next((manifest for _, manifest in self.committed()), None)

    def ever_saved(self) -> bool:
        files = [self.run / "latest.json", *(self.location(name) / MANIFEST for name in self.folders())]
        return any(file.read() is not None for file in files)

    def load(self, name: CheckpointName, wanted: Callable[[str], bool] = lambda _: True) -> Checkpoint:
        """Reads the `wanted` files of a checkpoint, and checks each against the manifest."""
        folder = self.location(name)
        manifest = self.manifest(name)
        if manifest is None:
            raise DamagedFileError(folder, "has no manifest, so its save did not finish.")
        files = {}
        expected = manifest.files | manifest.shared
        for file in filter(wanted, expected):
            location = expected[file].frozen_in(self.run, file) if file in manifest.shared else folder / file
            content = location.read()
            if content is None:
                raise DamagedFileError(location, "is missing.")
            if StoredFile.of(content) != expected[file]:
                raise DamagedFileError(location, "does not match its checksum.")
            files[file] = content
        return Checkpoint(name, manifest, files)

    def load_latest(
        self, warn: Callable[[str], None], wanted: Callable[[str], bool] = lambda _: True
    ) -> Checkpoint | None:
        """Loads the newest undamaged checkpoint. Returns None only if the run has never had one."""
        problems = []
        for name in self.folders():
            try:
                checkpoint = self.load(name, wanted)
            except DamagedFileError as error:
                problems.append(redact(f"{error.location} {error.problem}"))
                continue
            for problem in problems:
                warn(f"{problem} Using the checkpoint at step {name.step} instead.")
            return checkpoint
        if self.ever_saved():
            advice = "Restore one from a copy, or pass --fresh to set the run aside and start from zero."
            raise DamagedError("\n".join([*problems, f"{self.run} has no sound checkpoint. {advice}"]))
        for problem in problems:
            warn(f"{problem} There is no earlier checkpoint.")
        return None

    def choose(
        self, which: str | int, warn: Callable[[str], None], wanted: Callable[[str], bool], option: str = "--checkpoint"
    ) -> Checkpoint:
        """Loads `best`, `latest` or a step, which the user gave in `option`. A run without a best gives its latest."""
        if name := self._find(which):
            try:
                return self.load(name, wanted)
            except DamagedError as error:
                raise DamagedError(f"{error} Choose another with {option}, such as latest.") from None
        if checkpoint := self.load_latest(warn, wanted):
            return checkpoint
        raise InputError(f"{self.run} has no checkpoint yet. Let it train until its first save.")

    def best(self) -> CheckpointName | None:
        """Returns the checkpoint that the newest manifest names as the best."""
        newest = self.newest()
        return CheckpointName.parse(newest.best or "") if newest else None

    def _find(self, which: str | int) -> CheckpointName | None:
        """Returns the checkpoint that `which` stands for, or None for the latest."""
        committed = dict(self.committed())
        if which == "latest" or not committed:
            return None
        if which == "best":
            return self.best()
        for name in committed:
            if str(name.step) == str(which):
                return name
        steps = ", ".join(map(str, sorted({name.step for name in committed})))
        raise InputError(f"{self.run} has no checkpoint {which}. Choose best, latest, or a step: {steps}.")


_INITIAL_FOLDER = "initial"


def write_initial(run: Location, files: dict[str, bytes]) -> dict[str, StoredFile]:
    """Keeps the state that `init` chose in the run folder until the first checkpoint, so workers need no source."""
    for name, content in files.items():
        (run / _INITIAL_FOLDER / name).write(content)
    return {name: StoredFile.of(content) for name, content in files.items()}


def read_initial(run: Location, expected: dict[str, StoredFile]) -> dict[str, bytes]:
    files = {}
    for name, stored in expected.items():
        file = run / _INITIAL_FOLDER / name
        files[name] = file.read() or b""
        if StoredFile.of(files[name]) != stored:
            raise DamagedError(f"{file} is missing or damaged. Run the same command, which writes it again.")
    return files


def remove_initial(run: Location) -> None:
    (run / _INITIAL_FOLDER).remove()
