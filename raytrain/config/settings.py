"""The Config class, those of its sections that have no `kind`, and the comparing of two configs."""

import json
import os
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from raytrain.config.attacks import AttackSettings
from raytrain.config.callbacks import NamedCallbacks
from raytrain.config.cluster import ClusterSettings
from raytrain.config.data import CustomDataSettings, DataSettings, TokenSettings
from raytrain.config.environment import may_use_env, variables_in
from raytrain.config.features import FeatureSettings
from raytrain.config.fields import LISTED, Count, Positive, Text, Whole, one_message
from raytrain.config.in_place import InPlaceSettings
from raytrain.config.init import InitSettings
from raytrain.config.models import ModelSettings, RecurrentSettings
from raytrain.config.optimizers import AdamSettings, OptimizerSettings
from raytrain.config.parsing import Origins
from raytrain.config.section import Section, SettingError
from raytrain.config.sequences import TextsSettings
from raytrain.config.tasks import LanguageSettings, TaskSettings
from raytrain.errors import InputError
from raytrain.redaction import is_same_setting, redact_settings, watch_for

SplitNames = Annotated[list[Literal["train", "valid", "test"]], LISTED]
CompileMode = Literal["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_COMPILE_MODES = get_args(CompileMode)
VARIED_PREFIXES = ("data.", "task.", "model.", "optimizer.", "init.", "train.", "run.seed.")
"""The keys that a sweep may vary begin with one of these."""
_ELEMENTWISE_OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "rmsprop")


def _compile_mode(value: Any) -> Any:
    if value in _COMPILE_MODES:
        return value
    try:
        return value == "default" or TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"should be true, false, {', '.join(_COMPILE_MODES)}, not {value!r}.") from None


def _flag_or_auto(value: Any) -> Any:
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"should be auto, true or false, not {value!r}.") from None


def _count_or_auto(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"should be auto, or a whole number from 1 up, not {value!r}.") from None


class RunSettings(Section):
    """Where the run is stored, and its random seed."""

    dir: Text = Field(
        "runs/run",
        description="The run folder: a path or an fsspec URL. It may include the values of settings, as in "
        "`runs/lr-{optimizer.lr}`. Unset: `runs/` followed by the config's name.",
    )
    seed: Whole = Field(
        0, description="Decides the initial weights, the order of the data and every other random number."
    )


class TrainSettings(Section):
    """How long to train, on how large a batch, and how each step is computed."""

    replaces: ClassVar = {"epochs": ("steps",), "steps": ("epochs",)}
    epochs: Whole | None = Field(
        None, description="How many epochs to train. With `steps` set too, the run ends at whichever comes first."
    )
    steps: Whole | None = Field(
        None, description="How many steps to train. If neither this nor `epochs` is set, the run takes one epoch."
    )
    max_seconds: Positive | None = Field(
        None, description="Save and stop once one command has trained for this many seconds."
    )
    batch_size: Count = Field(
        32, description="The rows in the global batch, which is the same on any number of workers."
    )
    micro_batch_size: Annotated[Count | Literal["auto"] | None, WrapValidator(_count_or_auto)] = Field(
        None,
        description="The rows in a slice, which a worker runs in one forward pass. Unset: the batch size divided by "
        "the number of workers at the first launch. `auto`: that, or less if it would not fit in memory.",
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = Field(
        "auto",
        description="The number format. `auto` is bf16 on GPUs that support it, and fp32 elsewhere. `fp16` uses loss "
        "scaling. On a GPU, every choice but `fp32` allows TF32.",
    )
    compile: Annotated[bool | CompileMode, BeforeValidator(_compile_mode)] = Field(
        False, description="Run full-size slices through `torch.compile`. Give `true`, or the name of one of its modes."
    )
    cuda_graphs: Annotated[bool | Literal["auto"], BeforeValidator(_flag_or_auto)] = Field(
        "auto",
        description="On a GPU, capture the step once and then replay it, which gives the same bits without Python's "
        "delays. Where that cannot be done, `auto` says why and trains without, and `true` is an error.",
    )
    activation_checkpointing: bool = Field(
        False,
        description="Save memory by running each block again in the backward pass, instead of keeping its activations.",
    )
    shard_optimizer: bool = Field(
        False, description="Save memory by having each worker keep the optimizer state of only some parameters."
    )
    shard_model: bool = Field(
        False,
        description="Have each worker keep only its share of the weights, the gradients and the optimizer's state, for "
        "a model that does not fit on one device. It may be switched at a resume.",
    )
    profile: Count | None = Field(None, description="Profile this many steps, and report where their time goes.")
    exact: bool | None = Field(
        None,
        description="Add the slices' gradients in a fixed order and use deterministic kernels, so that the weights "
        "do not depend on the number of workers. Unset: on, and an operation that has no deterministic kernel trains "
        "with a warning. With `true`, that is an error.",
    )
    max_skipped: Whole = Field(
        10,
        description="An update whose gradient is not finite is skipped. More such updates "
        "in a row than this count as divergence.",
    )
    skip_spikes: Positive | None = Field(
        None,
        description="Skip an update whose gradient's norm is more than this many standard deviations above its recent "
        "values. 6 is usual.",
    )
    rollbacks: Whole = Field(
        0,
        description="How many times a run that diverges may go back to a sound checkpoint, and on with the batches "
        "after those that did it.",
    )
    rollback_every_steps: Count | None = Field(
        None,
        description="The steps between the checkpoints that a rollback can go to. Unset: 16 at first, and up to 1,024 "
        "as the run goes on.",
    )
    callbacks: NamedCallbacks = Field(
        {},
        description="Your subclasses of `raytrain.Callback`: a list of `module:name`, or by names of your choice, "
        "each with its `kind` and `args`.",
    )

    @model_validator(mode="after")
    def _check_autotune(self) -> Self:
        if "autotune" in str(self.compile) and self.exact is not False:
            raise SettingError("compile", "would choose kernels by timing them. Also set train.exact=false.")
        return self

    def references(self) -> list[str]:
        return [callback.kind for callback in self.callbacks.values()]

    @property
    def slice_size(self) -> int | None:
        """Is `micro_batch_size`, if that is a number."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size


class EvalSettings(Section):
    """When the model is evaluated, on which splits, and how the best checkpoint is chosen."""

    every_steps: Count | None = Field(
        None, description="The steps between evaluations. Unset: evaluate after each epoch."
    )
    max_batches: Count | None = Field(
        None, description="During training, score only this many batches of each split. Unset: the whole split."
    )
    metric: Text | None = Field(
        None, description="The validation metric that decides which checkpoint is best. Unset: the task's first metric."
    )
    mode: Literal["min", "max"] | None = Field(
        None, description="Whether a lower or a higher `metric` is better. Unset: whichever suits the metric."
    )
    patience: Count | None = Field(None, description="Stop early, after this many validations without a new best.")
    at_start: bool = Field(False, description="Also evaluate before the first step.")
    splits: SplitNames | None = Field(None, description="The splits that each evaluation scores. Unset: `valid`.")
    final_splits: SplitNames | None = Field(
        None, description="The splits that the best checkpoint is scored on when training ends. Unset: `test`."
    )
    weights: Literal["averaged", "raw"] = Field(
        "averaged", description="Which weights are evaluated, once `optimizer.average` has begun to average them."
    )
    attack: AttackSettings | None = None
    features: FeatureSettings | None = None

    @property
    def scheduled(self) -> list[str]:
        return ["valid"] if self.splits is None else list(dict.fromkeys(self.splits))

    @property
    def final(self) -> list[str]:
        return ["test"] if self.final_splits is None else list(dict.fromkeys(self.final_splits))


class LogSettings(Section):
    """How often training is logged."""

    every_steps: Count = Field(
        10,
        description="The steps between records of the training metrics. A record holds their means over those steps.",
    )
    histogram_steps: Count = Field(
        500, description="The steps between TensorBoard's histograms of weights and gradients."
    )


class CheckpointSettings(Section):
    """When checkpoints are saved, and which of them are kept."""

    every_steps: Count | None = Field(None, description="Save every this many steps.")
    every_epochs: Count | None = Field(None, description="Save every this many epochs.")
    every_seconds: Annotated[
        Positive | Literal["auto"] | None, one_message("should be auto, or a number of seconds above 0.")
    ] = Field(
        "auto",
        description="The longest time between saves, in seconds. `auto`: as often as 1% of the run's time pays for, "
        "and at most every 5 s.",
    )
    keep: Count = Field(2, description="How many of the newest checkpoints to keep, besides the best.")
    keep_every_steps: Count | None = Field(
        None, description="Also save at each multiple of this many steps, and never delete those checkpoints."
    )


class TrackingSettings(Section):
    """Where metrics are sent, besides the run folder and the terminal."""

    uri: Text | None = Field(
        None,
        description="The address of an MLflow server or database, or `none` to turn tracking off. Unset: "
        "`MLFLOW_TRACKING_URI`, or else SQLite in `./mlflow.db`.",
    )
    experiment: Text = Field("raytrain", description="The name of the MLflow experiment.")
    name: Text | None = Field(None, description="The name of the MLflow run. Unset: the name of the run folder.")
    tags: dict[str, str] = Field({}, description="Tags for the MLflow run.")
    tensorboard: bool = Field(False, description="Also write TensorBoard's files. It needs the `tensorboard` package.")


class Config(Section):
    """All the settings of a run, checked one by one and against each other."""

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
    def _complete_sections(self) -> Self:
        """Fills in the keys that follow from other sections, and refuses sections that do not go together."""
        task = self.task
        model = self.model
        # The class is frozen, so the completed sections go in through __dict__.
        self.__dict__["data"] = self.data.completed_for(task, model)
        if isinstance(self.data, CustomDataSettings) and self.train.steps is None and self.train.epochs is not None:
            self.__dict__["data"] = self.data.with_length_needed()
        if task.model_family and model.family not in (None, task.model_family):
            suitable = [kind for kind, other in ModelSettings.kinds().items() if other.family == task.model_family]
            choices = f"one of {', '.join(suitable)}" if suitable else "huggingface"
            raise SettingError("model.kind", f"must be {choices} for task.kind={task.kind}.")
        self.__dict__["model"] = model.completed_for(task)
        self.__dict__["eval"] = self.eval.model_copy(update={"attack": task.evaluation_attack(self.eval.attack)})
        if self.init.vectors and not isinstance(self.data, TokenSettings | TextsSettings):
            raise SettingError("init.vectors", "are for text, and this data is not. Remove it.")
        task.require_suitable(self.data.kind)
        if self.eval.features and task.kind != "gan":
            raise SettingError(
                "eval.features", f"are for a GAN's FID and KID, and this task is {task.kind}. Remove them."
            )
        if self.eval.patience and "valid" not in self.eval.scheduled:
            raise SettingError("eval.patience", "counts validations, so eval.splits must include valid.")
        kinds = [self.optimizer.kind, *(phase.get("kind", "") for phase in self.optimizer.phases.values())]
        if self.train.shard_optimizer and not all(isinstance(kind, str) and ":" not in kind for kind in kinds):
            raise SettingError(
                "train.shard_optimizer", "cannot know what your optimizer's state depends on. Remove it."
            )
        return self

    @property
    def reads_in_place(self) -> bool:
        return isinstance(self.data, InPlaceSettings)

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.train.shard_model and (obstacle := self.sharding_obstacle()):
            raise SettingError("train.shard_model", f"cannot take {obstacle}.")
        return self

    def sharding_obstacle(self) -> str | None:
        """Names the setting that a sharded model cannot train with, if there is one, and the way out."""
        kinds = [self.optimizer.kind, *(phase.get("kind", "sgd") for phase in self.optimizer.phases.values())]
        if others := [kind for kind in kinds if kind not in _ELEMENTWISE_OPTIMIZERS]:
            return f"optimizer.kind={others[0]}, whose update may need a whole weight. Use adamw, sgd or rmsprop"
        if self.task.kind == "adversarial" or self.eval.attack:
            return "an attack, which takes gradients of its own. Remove one of them"
        if self.train.compile in ("reduce-overhead", "max-autotune"):
            return f"train.compile={self.train.compile}, which replays CUDA graphs. Use train.compile=true"
        return None

    @model_validator(mode="after")
    def _check_environment_references(self) -> Self:
        values = self.values()
        watch_for(values)
        for key, value in flatten(values).items():
            # A published model's `args` go into its architecture, which is stored.
            is_recorded = not may_use_env(key) or (key.startswith("model.") and self.model.package)
            names = variables_in(value)
            if is_recorded and names:
                raise SettingError(
                    key,
                    f"is kept on record, so it takes no ${{env:...}}. Let the shell fill in ${names[0]}.",
                )
        return self

    def references(self) -> list[str]:
        phases = [name for phase in self.optimizer.phases for name in self.optimizer.for_phase(phase).references()]
        return list(dict.fromkeys([*super().references(), *phases]))

    def stored_values(self) -> dict[str, Any]:
        """Returns the settings as they may be written down: without credentials."""
        values: dict[str, Any] = redact_settings(self.values())
        return values

    def mistake(self, key: str, problem: str) -> InputError:
        """Returns an error that names the file and line where `key` was set."""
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
    def lifted_sources(self) -> dict[str, str]:
        """The source of the code that it was given from a script, a notebook or a run, by path."""
        return self._origins.sources | self._origins.lifter.sources


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings as one mapping with dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def show(value: Any) -> str:
    """Formats a setting's value as a user would type it."""
    if isinstance(value, list):
        return show(value[0]) if len(value) == 1 else f"[{', '.join(map(show, value))}]"
    if isinstance(value, dict):
        pairs = [f"{key}: {show(item)}" for key, item in value.items() if item not in (None, [], {})]
        return f"{{{', '.join(pairs)}}}"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


Changes = dict[str, tuple[Any, Any]]
"""The old and the new value, by dotted key."""

_SCORING_KEYS = ("eval.max_batches", "eval.weights", "eval.attack", "eval.features", "task.")


def differences(old: Config, new: Config) -> Changes:
    """Returns the changed settings, without credentials. A rotated key or a fresh URL signature is no change."""
    before = flatten(old.values())
    after = flatten(new.values())
    changed = [key for key in before | after if not is_same_setting(key, before.get(key), after.get(key))]
    # Where a kind has changed, the keys that came and went with it say nothing more.
    sections = tuple(key.removesuffix("kind") for key in changed if key.endswith(".kind"))
    shown_before = flatten(old.stored_values())
    shown_after = flatten(new.stored_values())
    return {
        key: (shown_before.get(key), shown_after.get(key))
        for key in changed
        if (key in before and key in after) or not key.startswith(sections)
    }


def scoring_changes(old: Config, new: Config) -> Changes:
    """Returns the changes under which the same weights would get other evaluation figures."""
    changes = differences(old, new)
    return {key: pair for key, pair in changes.items() if key.startswith(_SCORING_KEYS) and key != "task.sample_tokens"}
