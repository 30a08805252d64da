"""Rebuilds a trained model and its task from a checkpoint, with nothing but the run folder."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from raytrain.config.checking import check_stored
from raytrain.config.environment import variables_in
from raytrain.config.loading import load_config, reset_eval_attack
from raytrain.config.parsing import Override
from raytrain.config.settings import Config, flatten, show
from raytrain.data.prepared.schema import SCHEMA_FILE, Schema, parse_schema
from raytrain.engine.building import build_task
from raytrain.engine.checkpoint.frozen import FrozenFile, FrozenWeights
from raytrain.engine.checkpoint.task_state import TaskState
from raytrain.engine.progress import ARCHITECTURE_FILE, CONFIG_FILE, STATE_FILE, Progress, architecture_in
from raytrain.engine.runtime import Runtime, local_device
from raytrain.engine.step.snapshot import MutableState
from raytrain.errors import InputError
from raytrain.redaction import is_same_setting
from raytrain.rng import generators_restored
from raytrain.runs.checkpoints import AVERAGE_FILE, MODEL_FILE, TASK_FILE
from raytrain.runs.code import CODE_FILE, CodeRecord
from raytrain.runs.folder import RunFolder
from raytrain.runs.frozen import FROZEN_FILE
from raytrain.storage.location import Location
from raytrain.tasks.modules import TaskModules
from raytrain.tasks.task import Task
from raytrain.user_code.code import Code, collect
from raytrain.user_code.importer import importable

MODEL_FILES = (
    MODEL_FILE,
    AVERAGE_FILE,
    TASK_FILE,
    CONFIG_FILE,
    SCHEMA_FILE,
    STATE_FILE,
    ARCHITECTURE_FILE,
    CODE_FILE,
    FROZEN_FILE,
)
ON_CPU = {"cluster.gpus_per_worker": 0}

Use = Literal["model", "inputs", "evaluation"]
"""What the caller will run: the model alone, or also the code that reads new inputs, or all that evaluates."""


@dataclass(frozen=True)
class Trained:
    """Holds a checkpoint's task, with its weights loaded and its model in evaluation mode."""

    progress: Progress
    stored: Config
    """The settings that it was trained with."""
    config: Config
    """The stored settings with the caller's overrides."""
    schema: Schema
    task: Task
    mutable: MutableState
    frozen: FrozenWeights
    runtime: Runtime
    files: dict[str, bytes]
    code: Code


def open_trained(
    run: RunFolder,
    which: str | int,
    overrides: Iterable[Override],
    trust: bool,
    warn: Callable[[str], None],
    use: Use = "model",
    as_stored: bool = False,
) -> contextlib.AbstractContextManager[Trained]:
    """Opens one of a run's checkpoints: "best", "latest", or that of a step."""
    files = run.checkpoints.choose(which, warn, MODEL_FILES.__contains__).files
    return open_trained_files(run.location, files, overrides, trust, use, as_stored)


@contextlib.contextmanager
def open_trained_files(
    home: Location,
    files: dict[str, bytes],
    overrides: Iterable[Override],
    trust: bool,
    use: Use = "model",
    as_stored: bool = False,
    defers: bool = False,
) -> Iterator[Trained]:
    """Builds the task from a checkpoint's files. The user's code that `home` keeps can be imported during the block.

    With `as_stored` a LoRA base keeps its type, and does not take the one that this machine would compute in. With
    `defers` the weights stay in the store until they are used, unless the user's code has only ever had them whole.
    """
    values = json.loads(files[CONFIG_FILE])
    stored = check_stored(values, home)
    # The run may have trained on other hardware than is here.
    here = {"run.dir": "run", "cluster.gpus_per_worker": None, "train.shard_model": False}
    config = load_config(reset_eval_attack(values), [here, *overrides])
    config = config.model_copy(update={"run": config.run.model_copy(update={"dir": home.url})})
    _require_same_model(stored, config)
    references = [*config.model.references(), *config.task.references()]
    if use != "model":
        references += config.data.references()
    if use == "evaluation":  # An attack that only the caller names is the caller's own code.
        references += [name for name in config.eval.references() if name in stored.eval.references()]
    if not trust:
        if references:
            raise _untrusted(f"{home} names the code {' and '.join(references)}, and opening it would run that code.")
        if use == "evaluation" and (names := variables_in(stored.data.given())):
            raise _untrusted(
                f"{home} puts the variable {names[0]} into the address of its data, which would send its value there."
            )
    schema = parse_schema(files[SCHEMA_FILE])
    code, folders = _stored_code(home, files) if references else (Code(), [])
    if use == "evaluation" and (callers := [name for name in config.eval.references() if name not in references]):
        code = _with_callers_code(code, callers, home)
        folders.append(os.getcwd())
    runtime = Runtime.of(config, local_device(config), training=False)
    frozen = FrozenWeights(FrozenFile.open(home, files), None if as_stored else runtime.base_dtype)
    defers &= stored.train.shard_model or not references
    with importable(code, folders):
        with generators_restored():
            task = build_task(config, schema, runtime.device, architecture_in(files), frozen.load_base, defers)
        mutable = MutableState(TaskModules(task), runtime.device)
        TaskState(mutable, frozen).load_with_weights(files, config.eval.weights == "averaged")
        mutable.root.eval()
        progress = Progress.model_validate_json(files[STATE_FILE])
        yield Trained(progress, stored, config, schema, task, mutable, frozen, runtime, files, code)


def weights_override(weights: str | None) -> list[Override]:
    """Turns the `--weights` option into overrides."""
    if weights not in (None, "raw", "averaged"):
        raise InputError(f"--weights cannot be {weights!r}. Choose raw or averaged.")
    return [{"eval.weights": weights}] if weights else []


def require_average(files: dict[str, bytes], weights: str | None) -> None:
    if weights == "averaged" and AVERAGE_FILE not in files:
        raise InputError("This checkpoint has no averaged weights. Train with optimizer.average, or take the raw ones.")


def _require_same_model(stored: Config, config: Config) -> None:
    fixed = flatten(stored.model.values())
    for key, value in flatten(config.model.values()).items():
        if not is_same_setting(f"model.{key}", fixed.get(key), value):
            raise config.mistake(
                f"model.{key}", f"cannot change: the checkpoint has {show(fixed.get(key))}. Remove it."
            )


def _stored_code(home: Location, files: dict[str, bytes]) -> tuple[Code, list[str]]:
    """Returns the user's code that the checkpoint names, and the folders to import from."""
    code = CodeRecord.model_validate_json(files[CODE_FILE]).load(home) if CODE_FILE in files else Code()
    folders = [os.getcwd()]
    if home.is_local and code.sources:
        folders.append((home / "code" / code.digest).url)
    return code, folders


def _with_callers_code(stored: Code, references: list[str], home: Location) -> Code:
    """Adds the caller's modules as they are now. One process cannot hold two versions of a module."""
    own = collect([name.partition(":")[0] for name in references], [os.getcwd()], {})
    if edited := [path for path in own.changed_since(stored) if path in own.sources and path in stored.sources]:
        raise InputError(
            f"{references[0]} needs {edited[0]}, which has changed since {home} was trained with it. Move it to a "
            "module of its own."
        )
    return Code(sources=own.sources | stored.sources)


def _untrusted(danger: str) -> InputError:
    return InputError(f"{danger} If you trust the run, pass --trust (in Python, trust=True).")
