"""Finds and verifies checkpoints. One exists once its manifest does; the listing is trusted over the pointers."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raytrain.errors import InputError
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record, SealedRecord

MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)-attempt-(\d+)")

Contents = Mapping[str, bytes | bytearray]


class StoredFile(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes | bytearray) -> "StoredFile":
        return cls(size=len(content), sha256=hashlib.sha256(content).hexdigest())


class Manifest(SealedRecord):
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
    """Never pruned, whatever later settings say."""
    files: dict[str, StoredFile] = {}


class Pointer(Record):
    folder: str
    step: int
    epoch: int
    batch: int


@dataclass(frozen=True, order=True)
class CheckpointName:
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
    """Verified contents, in memory."""

    name: CheckpointName
    manifest: Manifest
    files: dict[str, bytes]

    def json(self, name: str) -> Any:
        return json.loads(self.files[name])


@dataclass(frozen=True)
class Checkpoints:
    run: Location

    def location(self, name: CheckpointName) -> Location:
        return self.run / "checkpoints" / str(name)

    def folders(self) -> list[CheckpointName]:
        """Newest first, unfinished ones included."""
        return sorted(filter(None, map(CheckpointName.parse, (self.run / "checkpoints").names())), reverse=True)

    def manifest(self, name: CheckpointName) -> Manifest | None:
        return Manifest.read(self.location(name) / MANIFEST)

    def committed(self, known: Mapping[CheckpointName, Manifest] = {}) -> Iterator[tuple[CheckpointName, Manifest]]:
        """Those with a readable manifest, newest first."""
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
        if (manifest := self.manifest(name)) is None:
            raise DamagedError(f"{self.location(name)} has no manifest, so its save did not finish.")
        files = {}
        for file in filter(wanted, manifest.files):
            content = (self.location(name) / file).read()
            if content is None or StoredFile.of(content) != manifest.files[file]:
                problem = "is missing" if content is None else "does not match its checksum"
                raise DamagedError(f"{self.location(name) / file} {problem}.")
            files[file] = content
        return Checkpoint(name, manifest, files)

    def load_latest(
        self, warn: Callable[[str], None], wanted: Callable[[str], bool] = lambda _: True
    ) -> Checkpoint | None:
        """The newest sound checkpoint; None only if the run has never had one."""
        problems = []
        for name in self.folders():
            try:
                checkpoint = self.load(name, wanted)
            except DamagedError as error:
                problems.append(str(error).removesuffix(" Restore it from a copy."))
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

    def choose(self, which: str | int, warn: Callable[[str], None], wanted: Callable[[str], bool]) -> Checkpoint:
        """Loads `best`, `latest` or a step. A run that has no best gives its latest."""
        committed = dict(self.committed())
        name = None
        if which == "best":
            newest = next(iter(committed.values()), None)
            name = CheckpointName.parse(newest.best or "") if newest else None
        elif which != "latest":
            name = next((name for name in committed if str(name.step) == str(which)), None)
            if name is None and committed:
                steps = ", ".join(map(str, sorted({name.step for name in committed})))
                raise InputError(f"{self.run} has no checkpoint {which}. Choose best, latest, or a step: {steps}.")
        try:
            checkpoint = self.load(name, wanted) if name else self.load_latest(warn, wanted)
        except DamagedError as error:
            advice = " Choose another with --checkpoint, such as latest." if name else ""
            raise DamagedError(f"{error}{advice}") from None
        if checkpoint is None:
            raise InputError(f"{self.run} has no checkpoint yet. Let it train until its first save.")
        return checkpoint
