"""The whole config, and the sections that have no kinds."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, TypeAdapter, ValidationError, model_validator

from raytrain.config.attacks import AttackSettings
from raytrain.config.cluster import ClusterSettings
from raytrain.config.data import DataSettings
from raytrain.config.environment import may_refer, variables_in
from raytrain.config.init import InitSettings
from raytrain.config.models import ModelSettings, RecurrentSettings
from raytrain.config.optimizers import AdamSettings, OptimizerSettings
from raytrain.config.origins import Origins
from raytrain.config.section import LISTED, Count, Positive, Section, SettingError, Text, Whole
from raytrain.config.tasks import LanguageSettings, TaskSettings
from raytrain.errors import InputError
from raytrain.redaction import redact_settings, watch_for

SplitNames = Annotated[list[Literal["train", "valid", "test"]], LISTED]
CompileMode = Literal["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_COMPILE_MODES = get_args(CompileMode)


def _compile_mode(value: Any) -> Any:
    if value in _COMPILE_MODES:
        return value
    try:
        return value == "default" or TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"should be true, false, {', '.join(_COMPILE_MODES)}, not {value!r}.") from None


class RunSettings(Section):
    dir: Text = Field(
        "runs/run",
        description="A folder or fsspec URL. It may name settings, as in `runs/lr-{optimizer.lr}`. "
        "Unset: `runs/` and the config's name.",
    )
    seed: Whole = Field(0, description="Decides the first weights, the order of the data and every random number.")


class TrainSettings(Section):
    replaces: ClassVar = {"epochs": ("steps",), "steps": ("epochs",)}
    epochs: Whole | None = Field(None, description="The run ends at the first of `epochs` and `steps`.")
    steps: Whole | None = Field(None, description="With neither set, the run takes one epoch.")
    max_seconds: Positive | None = Field(None, description="Save and stop when one command has trained this long.")
    batch_size: Count = Field(32, description="Rows in the global batch, on any number of workers.")
    micro_batch_size: Count | None = Field(
        None, description="Rows in a slice. Unset: the batch over the workers at the first launch."
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = Field(
        "auto",
        description="`auto` is bf16 on GPUs that have it, and fp32 elsewhere. `fp16` scales the loss. "
        "On a GPU, all but `fp32` allow TF32.",
    )
    compile: Annotated[bool | CompileMode, BeforeValidator(_compile_mode)] = Field(
        False, description="Run full-size slices through `torch.compile`: `true`, or one of its modes."
    )
    activation_checkpointing: bool = Field(
        False, description="Run each block again in the backward pass, instead of keeping its activations."
    )
    shard_optimizer: bool = Field(False, description="Each worker keeps the optimizer state of only some parameters.")
    profile: Count | None = Field(None, description="Trace this many steps, and say where their time goes.")
    exact: bool | None = Field(
        None, description="Add gradients in slice order, with deterministic kernels. Unset: on for CPUs, off for GPUs."
    )
    max_skipped: Whole = Field(10, description="More non-finite gradients in a row than this end the run.")

    @model_validator(mode="after")
    def _exact_kernels_are_not_timed(self) -> Self:
        if "autotune" in str(self.compile) and self.exact is not False:
            raise SettingError("compile", "would choose kernels by timing them. Also set train.exact=false.")
        return self


class EvalSettings(Section):
    every_steps: Count | None = Field(None, description="Steps between validations. Unset: after each epoch.")
    max_batches: Count | None = Field(None, description="Score only this many batches of a split while training.")
    metric: Text | None = Field(None, description="What decides the best checkpoint. Unset: the task's first metric.")
    mode: Literal["min", "max"] | None = Field(None, description="Which way is better. Unset: as suits the metric.")
    patience: Count | None = Field(None, description="End the run after this many validations without a new best.")
    at_start: bool = Field(False, description="Also evaluate before the first step.")
    splits: SplitNames | None = Field(None, description="What each evaluation scores. Unset: `valid`.")
    final_splits: SplitNames | None = Field(
        None, description="What the best checkpoint is scored on at the end. Unset: `test`."
    )
    weights: Literal["averaged", "raw"] = Field(
        "averaged", description="Which to use, once `optimizer.average` has begun."
    )
    attack: AttackSettings | None = None

    @property
    def scheduled(self) -> list[str]:
        return ["valid"] if self.splits is None else list(dict.fromkeys(self.splits))

    @property
    def final(self) -> list[str]:
        return ["test"] if self.final_splits is None else list(dict.fromkeys(self.final_splits))


class LogSettings(Section):
    every_steps: Count = Field(10, description="Steps between records of the training metrics, which are means.")
    histogram_steps: Count = Field(500, description="Steps between TensorBoard's histograms of weights and gradients.")


class CheckpointSettings(Section):
    every_steps: Count | None = Field(None, description="Steps between saves.")
    every_epochs: Count | None = Field(None, description="Epochs between saves.")
    every_seconds: Positive | None = Field(120, description="The longest time between saves.")
    keep: Count = Field(2, description="How many of the newest to keep, besides the best.")
    keep_every_steps: Count | None = Field(None, description="Also save, and keep for good, at multiples of this.")


class TrackingSettings(Section):
    uri: Text | None = Field(
        None,
        description="An MLflow server or database; `none` turns tracking off. "
        "Unset: `MLFLOW_TRACKING_URI`, else SQLite in `./mlflow.db`.",
    )
    experiment: Text = Field("raytrain", description="The MLflow experiment.")
    name: Text | None = Field(None, description="The MLflow run's name. Unset: the run folder's.")
    tags: dict[str, str] = Field({}, description="Tags for the MLflow run.")
    tensorboard: bool = Field(False, description="Also write TensorBoard's files. It needs the `tensorboard` package.")


class Config(Section):
    run: RunSettings = Field(default_factory=RunSettings)
    data: DataSettings
    task: TaskSettings = Field(default_factory=LanguageSettings)
    model: ModelSettings = Field(default_factory=RecurrentSettings)
    optimizer: OptimizerSettings = Field(default_factory=AdamSettings)
    init: InitSettings = Field(default_factory=InitSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    tracking: TrackingSettings = Field(default_factory=TrackingSettings)

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        task, model = self.task, self.model
        self.__dict__["data"] = self.data.fitted_to(task, model)
        if task.model_family and model.family not in (None, task.model_family):
            suitable = [kind for kind, other in ModelSettings.kinds().items() if other.family == task.model_family]
            raise SettingError("model.kind", f"must be one of {', '.join(suitable)} for task.kind={task.kind}.")
        self.__dict__["model"] = model.fitted_to(task)
        self.__dict__["eval"] = self.eval.model_copy(update={"attack": task.evaluation_attack(self.eval.attack)})
        if self.init.vectors and self.data.kind != "tokens":
            raise SettingError("init.vectors", "are for text, and this data is not. Remove it.")
        if self.eval.patience and "valid" not in self.eval.scheduled:
            raise SettingError("eval.patience", "counts validations, so eval.splits must include valid.")
        kinds = [self.optimizer.kind, *(phase.get("kind", "") for phase in self.optimizer.phases.values())]
        if self.train.shard_optimizer and not all(isinstance(kind, str) and ":" not in kind for kind in kinds):
            raise SettingError(
                "train.shard_optimizer", "cannot know what your optimizer's state depends on. Remove it."
            )
        return self

    @model_validator(mode="after")
    def _credentials_stay_off_record(self) -> Self:
        watch_for(values := self.values())
        for key, value in flatten(values).items():
            # A Hugging Face model's `args` go into its config.json, which is stored.
            is_recorded = not may_refer(key) or (key.startswith("model.") and self.model.kind == "huggingface")
            if is_recorded and (names := variables_in(value)):
                raise SettingError(
                    key,
                    f"is kept on record, so it takes no ${{env:...}}. Let the shell fill in ${names[0]}.",
                )
        return self

    def references(self) -> list[str]:
        phases = [name for phase in self.optimizer.phases for name in self.optimizer.for_phase(phase).references()]
        return list(dict.fromkeys([*super().references(), *phases]))

    def stored_values(self) -> dict[str, Any]:
        """The settings as they may be written down: without credentials."""
        values: dict[str, Any] = redact_settings(self.values())
        return values

    def mistake(self, key: str, problem: str) -> InputError:
        """An error that names the file and line where `key` was set."""
        return InputError(self._origins.describe(tuple(key.split(".")), problem))

    @property
    def file(self) -> str | None:
        """What it was loaded from: an absolute path, a shipped config's name, or None for a mapping."""
        return self._origins.file

    @property
    def has_default_run_dir(self) -> bool:
        """Whether neither a file nor an override has set `run.dir`."""
        return ("run", "dir") not in self._origins.places

    @property
    def folders(self) -> list[str]:
        """Where its modules may lie: beside its files, beside the classes that it was given, or where it runs."""
        return list(dict.fromkeys([*self._origins.lifter.folders, *self._origins.folders, os.getcwd()]))

    @property
    def written_modules(self) -> dict[str, str]:
        """The text of the definitions that it was given from a script or notebook."""
        return self._origins.lifter.written


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def show(value: Any) -> str:
    """A setting's value as a user would type it."""
    if isinstance(value, list):
        return show(value[0]) if len(value) == 1 else f"[{', '.join(map(show, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {show(item)}' for key, item in value.items() if item not in (None, [], {}))}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
