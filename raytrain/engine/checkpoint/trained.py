"""A checkpoint's model, rebuilt from the run folder alone."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from raytrain.config.attack_layers import reopened
from raytrain.config.checking import check_stored
from raytrain.config.environment import variables_in
from raytrain.config.loading import load_config
from raytrain.config.parsing import Override
from raytrain.config.settings import Config, flatten, show
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.engine.building import build_task
from raytrain.engine.checkpoint.weights import AVERAGE_FILE, MODEL_FILE, load_weights, stored_weights
from raytrain.engine.progress import ARCHITECTURE_FILE, CONFIG_FILE, STATE_FILE, Progress
from raytrain.engine.runtime import Runtime, local_device
from raytrain.errors import InputError
from raytrain.redaction import is_same_setting
from raytrain.rng import generators_restored
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location
from raytrain.tasks.task import Task
from raytrain.user_code.code import Code
from raytrain.user_code.importer import importable

MODEL_FILES = (MODEL_FILE, AVERAGE_FILE, CONFIG_FILE, SCHEMA_FILE, STATE_FILE, ARCHITECTURE_FILE, CODE_FILE)
ON_CPU = {"cluster.gpus_per_worker": 0}


@dataclass(frozen=True)
class Trained:
    progress: Progress
    stored: Config
    config: Config
    """The stored settings with the caller's overrides."""
    schema: Schema
    task: Task
    runtime: Runtime
    files: dict[str, bytes]
    code: Code


def open_trained(
    run: RunFolder,
    which: str | int,
    overrides: Iterable[Override],
    trust: bool,
    warn: Callable[[str], None],
    with_data: bool = False,
) -> contextlib.AbstractContextManager[Trained]:
    files = run.checkpoints.choose(which, warn, MODEL_FILES.__contains__).files
    return rebuilt(run.location, files, overrides, trust, with_data)


@contextlib.contextmanager
def rebuilt(
    home: Location, files: dict[str, bytes], overrides: Iterable[Override], trust: bool, with_data: bool = False
) -> Iterator[Trained]:
    """The code that is kept in `home` can be imported during the block. `with_data` says that its Dataset will be."""
    values = json.loads(files[CONFIG_FILE])
    stored = check_stored(values, home)
    # The run may have trained on other hardware than is here.
    config = load_config(reopened(values), [{"run.dir": "run", "cluster.gpus_per_worker": None}, *overrides])
    config = config.model_copy(update={"run": config.run.model_copy(update={"dir": home.url})})
    fixed, given = flatten(stored.model.values()), flatten(config.model.values())
    for key in (key for key in given if not is_same_setting(f"model.{key}", fixed.get(key), given[key])):
        raise config.mistake(f"model.{key}", f"cannot change: the checkpoint has {show(fixed.get(key))}. Remove it.")
    needed = [
        name for section in (config.model, config.task, *[config.data] * with_data) for name in section.references()
    ]
    if needed and not trust:
        raise InputError(
            f"{home} names the code {' and '.join(needed)}, and opening it would run that code. "
            "If you trust the run, pass --trust (in Python, trust=True)."
        )
    if with_data and not trust and (names := variables_in(stored.data.given())):
        raise InputError(
            f"{home} puts the variable {names[0]} into the address of its data, which would send its value there. "
            "If you trust the run, pass --trust (in Python, trust=True)."
        )
    code = CodeRecord.model_validate_json(files[CODE_FILE]).load(home) if needed and CODE_FILE in files else Code()
    folders = [os.getcwd(), *([(home / "code" / code.digest).url] if home.is_local and code.sources else [])]
    schema, runtime = parse_schema(files[SCHEMA_FILE]), Runtime.of(config, local_device(config), training=False)
    with importable(code, folders if needed else []):
        with generators_restored():
            task = build_task(config, schema, runtime.device, json.loads(files.get(ARCHITECTURE_FILE, "null")))
        load_weights(task.model, stored_weights(files, config.eval.weights == "averaged"))
        task.model.eval()
        yield Trained(
            Progress.model_validate_json(files[STATE_FILE]), stored, config, schema, task, runtime, files, code
        )


def weights_override(weights: str | None) -> list[Override]:
    if weights not in (None, "raw", "averaged"):
        raise InputError(f"--weights cannot be {weights!r}. Choose raw or averaged.")
    return [{"eval.weights": weights}] if weights else []


def require_average(files: dict[str, bytes], weights: str | None) -> None:
    if weights == "averaged" and AVERAGE_FILE not in files:
        raise InputError("This checkpoint has no averaged weights. Train with optimizer.average, or take the raw ones.")
