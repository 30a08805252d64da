"""Keeps the figures of `raytrain eval` in the journal, in a file for each, apart from those of the attempts."""

import re
from collections.abc import Collection, Iterator, Mapping

from pydantic import ValidationError

from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import Entry

_NAME = re.compile(r"eval-(\d+)\.jsonl")


def record_evaluation(run: RunFolder, entry: Entry, samples: Mapping[str, bytes]) -> str:
    """Stores an evaluation under the next free number, and returns its name, with which its metrics then begin."""
    while True:
        name = f"eval-{max(_numbers(run), default=0) + 1}"
        metrics = {f"{name}/{key}": value for key, value in entry.metrics.items()}
        files = {f"samples/step-{entry.step:08d}-{name}-{key}": content for key, content in samples.items()}
        entries = [entry.model_copy(update={"metrics": metrics, "text": name})]
        entries += [Entry(kind="sample", step=entry.step, file=file) for file in files]
        lines = "".join(each.model_dump_json(exclude_none=True) + "\n" for each in entries)
        if (run.location / "journal" / f"{name}.jsonl").create(lines.encode()):
            for file, content in files.items():
                (run.location / file).write(content)
            return name


class EvaluationReader:
    """Follows a run's evaluations, and remembers which it has read."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._read: set[int] = set()

    def new_entries(self) -> Iterator[Entry]:
        for number in sorted(set(_numbers(self._run)) - self._read):
            lines = ((self._run.location / "journal" / f"eval-{number}.jsonl").read() or b"").splitlines()
            self._read.add(number)
            for line in lines:
                try:
                    yield Entry.model_validate_json(line)
                except ValidationError:
                    continue


def _numbers(run: RunFolder) -> Collection[int]:
    return [int(match[1]) for name in (run.location / "journal").names() if (match := _NAME.fullmatch(name))]
