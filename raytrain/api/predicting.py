"""Runs a trained model on the images, rows or texts of some files."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from raytrain.api.inference import open_run
from raytrain.data.sequences.schema import ChatSchema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.errors import InputError
from raytrain.launch.machine import cores
from raytrain.prediction.inputs import kept_name
from raytrain.prediction.predictor import Prediction, Predictor
from raytrain.prediction.writers import WRITERS, write_predictions
from raytrain.storage.destination import Destination
from raytrain.storage.filesystems import storage_errors
from raytrain.storage.location import Location
from raytrain.tasks.gan import Generation
from raytrain.tracking.counter import Counter
from raytrain.tracking.terminal import Terminal

_DEFAULT_WORKERS = 16


def predict(
    run: str | os.PathLike[str],
    *files: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    top: int | None = 5,
    keep: Sequence[str] = (),
    batch_size: int = 64,
    workers: int | None = None,
    checkpoint: str | int = "best",
    weights: str | None = None,
    overwrite: bool = False,
    trust: bool = False,
    quiet: bool = False,
) -> Any:
    """Predicts for image files, or those in folders. A run on a table or on texts takes the rows of files like its own.

    Each result has its `file`, and there its `row`, counted from 1, and the columns to `keep`. A classifier's has
    `class`, `probability`, and the `top` highest `probabilities` by class. If a row may have several classes, `classes`
    lists those that are more likely than not. A regression's result has `value`, a text-to-text model's has `text`, and
    that of your own task has what its `predict` returns. A bad input has `error` instead.

    It returns the results as a list. With `out`, it writes them to that .csv, .jsonl or .parquet file as they come, and
    returns its `path` and how many `rows` and `errors` it has.
    """
    for option, value in (("top", top), ("batch-size", batch_size), ("workers", workers)):
        if value is not None and value < 1:
            raise InputError(f"--{option} cannot be {value}. Use 1 or more.")
    if not files:
        raise InputError("There is nothing to predict for. Name a file, a folder or a URL.")
    keep = [keep] if isinstance(keep, str) else keep
    destination = _destination(out, overwrite) if out else None
    terminal = Terminal(quiet)
    with contextlib.ExitStack() as stack:
        trained = stack.enter_context(open_run(run, checkpoint, weights, trust, reads_data=True))
        if isinstance(trained.task, Generation) or isinstance(trained.schema, Tokenizer | ChatSchema):
            raise InputError(f"{run} is not a classifier, and predicts nothing. Use `raytrain generate` or `score`.")
        stack.enter_context(trained.runtime.applied())
        predictor = Predictor(trained, [os.fspath(file) for file in files], keep, top, stack)
        batches = predictor.predictions(batch_size, workers or min(cores(), _DEFAULT_WORKERS))
        tally = _Tally(Counter(terminal, "inputs", predictor.reader.total))
        rows = tally.counted(stack.enter_context(contextlib.closing(batches)))
        stack.enter_context(terminal.live())
        if destination is None:
            result: Any = list(rows)
        else:
            draft = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")), "predictions")
            leading = ["file", *(["row"] if predictor.reader.has_rows else []), *map(kept_name, keep)]
            with storage_errors("write", str(draft)):
                write_predictions(rows, draft, _format(destination.location), leading)
            destination.publish(draft)
            result = {"path": str(destination.location), "rows": tally.rows, "errors": tally.errors}
    tally.report(terminal)
    return result


class _Tally:
    """Counts the rows as they pass, and keeps the first error."""

    def __init__(self, counter: Counter) -> None:
        self.rows = 0
        self.errors = 0
        self._first_error = ""
        self._counter = counter

    def counted(self, batches: Iterable[list[Prediction]]) -> Iterator[Prediction]:
        for batch in batches:
            errors = [row["error"] for row in batch if "error" in row]
            self.rows += len(batch)
            self.errors += len(errors)
            self._first_error = self._first_error or "".join(errors[:1])
            self._counter.show(self.rows)
            yield from batch

    def report(self, terminal: Terminal) -> None:
        if self.errors and self.errors == self.rows:
            raise InputError(self._first_error if self.rows == 1 else f"No input could be read. {self._first_error}")
        if self.errors:
            terminal.warn(f"{self.errors:,} of {self.rows:,} inputs have an error. The first: {self._first_error}")


def _format(location: Location) -> str:
    return location.name.rpartition(".")[2].lower()


def _destination(out: str | os.PathLike[str], overwrite: bool) -> Destination:
    location = Location.of(out)
    if _format(location) not in WRITERS:
        raise InputError(f"--out cannot be {location}. End its name with .csv, .jsonl or .parquet.")
    return Destination(location, overwrite)
