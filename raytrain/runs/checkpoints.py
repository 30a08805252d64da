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
from raytrain.runs.pieces import Part, PieceReader, TensorIndex, file_chunks, part_name
from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, DamagedFileError, Record, SealedRecord

MANIFEST = "manifest.json"
MODEL_FILE = "model.safetensors"
AVERAGE_FILE = "average.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
TASK_FILE = "task.safetensors"
_NAME = re.compile(r"step-(\d+)-attempt-(\d+)")

Contents = Mapping[str, bytes | bytearray]


class StoredFile(Record):
    """The size and checksum of one file, as it was written."""

    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes | bytearray) -> "StoredFile":
        return cls(size=len(content), sha256=hashlib.sha256(content).hexdigest())

    @classmethod
    def at(cls, file: Location) -> "StoredFile | None":
        """Reads a file a chunk at a time. Returns None if there is no such file."""
        if (size := (file.info() or {}).get("size")) is None:
            return None
        digest = hashlib.sha256()
        for chunk in file_chunks(file, size):
            digest.update(chunk)
        return cls(size=size, sha256=digest.hexdigest())

    def content_of(self, file: Location, streams: bool = False) -> bytes:
        """Returns the file's content, once it is checked. With `streams`, a file of tensors gives its index instead."""
        is_indexed = streams and file.name.endswith(".safetensors")
        content = None if is_indexed else file.read()
        found = StoredFile.at(file) if content is None else StoredFile.of(content)
        if found != self:
            raise DamagedFileError(file, "does not match its checksum." if found else "is missing.")
        return TensorIndex.of_file(file).pack() if content is None else content

    def frozen_in(self, run: Location, name: str) -> Location:
        """Returns its place among the files that a run stores once."""
        return run / "frozen" / f"{self.sha256[:32]}-{name}"


class Rollback(Record):
    """Records that a run diverged at `step`, and went on from there with the state of `to_step`."""

    step: int
    to_step: int
    passed_over: tuple[tuple[int, int], tuple[int, int]]
    """The epoch and batch of the first batch that has left no trace, and of the one after the last."""
    cause: str

    def __str__(self) -> str:
        return f"from step {self.step} to step {self.to_step}, since {self.cause}"


class Manifest(SealedRecord):
    """Lists a checkpoint's files and its place in the run. It is written last, which commits the checkpoint."""

    newest_format = 2
    format: int = 1
    """1 for a whole model, and 2 for a sharded one."""
    step: int
    epoch: int
    batch: int
    """Batches done in that epoch."""
    weights_sha256: str | None
    """A sharded run takes it only when it ends or stops, since all the weights must pass through one rank for it."""
    best: str | None
    """The folder of the best checkpoint so far."""
    scheduled_best: str | None
    """The best if the run goes on. It differs when a run's last, unscheduled validation was its best."""
    earlier_bests: list[str] = []
    """The folders that were best under other settings of the evaluation. They are never pruned."""
    anchors: list[str] = []
    """The folders that a rollback may yet go back to."""
    rollbacks: list[Rollback] = []
    skipped_spikes: int = 0
    kept: bool = False
    """If set, it is never pruned, whatever later settings say."""
    parts: int = 0
    """In format 2, how many ranks have written pieces. Each lists its own in a part, which is among the files."""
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
    """A checkpoint whose files have been read into memory and verified. A file of tensors may be a packed index."""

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

    def load(
        self, name: CheckpointName, wanted: Callable[[str], bool] = lambda _: True, streams: bool = False
    ) -> Checkpoint:
        """Reads the `wanted` files of a checkpoint, and checks each against the manifest.

        Files of tensors come as indices if they are in pieces, or with `streams`. A piece is checked when it is read.
        """
        folder = self.location(name)
        manifest = self.manifest(name)
        if manifest is None:
            raise DamagedFileError(folder, "has no manifest, so its save did not finish.")
        expected = manifest.files | manifest.shared
        parts = {file: expected.pop(file) for file in map(part_name, range(manifest.parts))}
        files = _indices(folder, parts, wanted) if parts else {}
        for file in filter(wanted, expected):
            location = expected[file].frozen_in(self.run, file) if file in manifest.shared else folder / file
            files[file] = expected[file].content_of(location, streams)
        return Checkpoint(name, manifest, files)

    def check(self, name: CheckpointName) -> Checkpoint:
        """Reads every byte of a checkpoint, a chunk at a time, and raises if any is not as it was written."""
        checkpoint = self.load(name, streams=True)
        for content in checkpoint.files.values():
            if checkpoint.manifest.parts and (index := TensorIndex.unpack(content)):
                PieceReader(index).check()
        return checkpoint

    def load_latest(
        self,
        warn: Callable[[str], None],
        wanted: Callable[[str], bool] = lambda _: True,
        streams: bool = False,
        damage: Mapping[CheckpointName, DamagedFileError] = {},
    ) -> Checkpoint | None:
        """Loads the newest undamaged checkpoint. Returns None only if the run has never had one.

        `damage` is what the caller has met while it read pieces.
        """
        problems = []
        for name in self.folders():
            try:
                if name in damage:
                    raise damage[name]
                checkpoint = self.load(name, wanted, streams)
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
        self,
        which: str | int,
        warn: Callable[[str], None],
        wanted: Callable[[str], bool],
        option: str = "--checkpoint",
        streams: bool = False,
    ) -> Checkpoint:
        """Loads `best`, `latest` or a step, which the user gave in `option`. A run without a best gives its latest."""
        if name := self._find(which):
            try:
                return self.load(name, wanted, streams)
            except DamagedError as error:
                raise DamagedError(f"{error} Choose another with {option}, such as latest.") from None
        if checkpoint := self.load_latest(warn, wanted, streams):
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


def _indices(folder: Location, expected: dict[str, StoredFile], wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """Joins the ranks' parts into an index for each file. Rank 0's part names all the files."""
    parts = (Part.model_validate_json(stored.content_of(folder / name)) for name, stored in expected.items())
    first = next(parts)
    if not (files := list(filter(wanted, first.files))):
        return {}
    every = [first, *parts]
    present = set(folder.names())
    indices = {}
    for file in files:
        index = TensorIndex.joined((part.files[file] for part in every if file in part.files), folder)
        if missing := [piece.name for piece in index.pieces if piece.name not in present]:
            raise DamagedFileError(folder / missing[0], "is missing.")
        indices[file] = index.pack()
    return indices
