"""Breaks a copy of the code in one way at a time, and expects a test to fail.

    .tools/vision/bin/python benchmarks/mutations.py [WORD ...]

It tries the mutations whose names hold all the words. A mutation either replaces a piece of the source, or makes one
setting read as its default whatever the config says. The tests must pass before any is tried. Only the mutations
of timm's settings need the environment of `make test-vision`.
"""

import importlib
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parents[1]
ENGINE = "tests/engine/test_options.py"
COMPILE = "tests/engine/test_compile.py"
PLAIN = "tests/engine/test_against_plain_pytorch.py"
REPLAY = "tests/engine/test_replay.py"
RANKS = "tests/engine/test_ranks.py"
RESUME = "tests/engine/test_resume.py"
OPTIMIZER = "tests/optim/test_options.py"
SAMPLING = "tests/data/test_sampling.py"
TASKS = "tests/tasks/test_options.py"
ADVERSARIAL = "tests/tasks/test_adversarial.py"
ROBUSTNESS = "tests/tasks/test_robustness.py"
FIDELITY = "tests/tasks/test_fidelity.py"
CALLBACKS = "tests/engine/test_callbacks.py"
GAN = "tests/tasks/test_gan.py"
MODELS = "tests/models/test_options.py"
CHAT = "tests/tasks/test_chat.py"
LORA = "tests/models/test_lora.py"
DIVERGENCE = "tests/engine/test_divergence.py"
PIECES = "tests/sharding/test_checkpoints.py"
IN_PLACE = "tests/data/test_in_place.py"
STREAMS = "tests/user_dataset/test_streams.py"
AWD = "tests/models/test_awd.py"


@dataclass(frozen=True)
class Tests:
    """The tests that should notice a mutation: those in a file that match an expression for pytest's `-k`."""

    file: str
    keyword: str = ""


@dataclass(frozen=True)
class Replacement:
    """A mutation that replaces text which occurs once in a file of the package."""

    file: str
    old: str
    new: str
    tests: Tests

    def apply(self, package: Path) -> None:
        path = package / self.file
        source = path.read_text()
        if source.count(self.old) != 1:
            raise LookupError(f"{self.file} no longer has {self.old!r} once. Update this mutation.")
        path.write_text(source.replace(self.old, self.new))


@dataclass(frozen=True)
class IgnoredSetting:
    """A mutation under which a setting is accepted and stored, and has no effect."""

    setting: str
    tests: Tests

    def apply(self, package: Path) -> None:
        """The call goes into the package, so that it also holds in the workers that a test starts."""
        with open(package / "config" / "settings.py", "a") as source:
            source.write(f"\nfrom benchmarks.mutations import ignore\nignore({self.setting!r})\n")


Mutation = Replacement | IgnoredSetting

REPLACEMENTS = {
    "recurrent state dropped at a resume": Replacement(
        "engine/step/carry.py", "if index in self._own:", "if False:", Tests(RESUME, "end_of_an_epoch")
    ),
    "recurrent state dropped between steps": Replacement(
        "engine/step/update.py", "batch.position.batch == 0", "True", Tests(PLAIN, "recurrent_steps")
    ),
    "a checkpoint's checksum skipped": Replacement(
        "runs/checkpoints.py",
        "if found != self:",
        "if not found or found.size != self.size:",
        Tests("tests/runs/test_checkpoints.py", "is_passed_over and flip_a_byte"),
    ),
    "a shard's checksum skipped": Replacement(
        "data/prepared/split.py",
        " and file_sha256(path) == shard.sha256",
        "",
        Tests("tests/data/test_dataset.py", "test_a_damaged"),
    ),
    "a tar sample's checksum skipped": Replacement(
        "data/in_place/tars.py", " and _checksum(members) == row.checksum", "", Tests(IN_PLACE, "changes_during")
    ),
    "a stream's state believed": Replacement(
        "user_dataset/streams.py",
        "return digests_of(chunks, self.offset) == self.upcoming",
        "return True",
        Tests(STREAMS, "leaves_something_out"),
    ),
    "a stream taken back by a rollback": Replacement(
        "engine/checkpoint/rollback.py", "if state.streams:", "if False:", Tests(STREAMS, "a_rollback")
    ),
    "a resumed position off by one": Replacement(
        "engine/progress.py",
        "saved.fit_epoch(self.batches_per_epoch)",
        "saved.batch += 1",
        Tests(RESUME, "end_of_an_epoch"),
    ),
    "a window's position off by one": Replacement(
        "data/batches/tokens.py",
        "position.batch * self.window,",
        "position.batch * self.window + 1,",
        Tests("tests/data/test_batches.py"),
    ),
    "an unseeded slice": Replacement(
        "engine/step/slices.py",
        "seed_generators(group.device, request.seeds[index])",
        "pass",
        Tests(RANKS, "do_not_depend_on_the_workers"),
    ),
    "one seed for all slices": Replacement(
        "engine/step/slices.py", "name, repeat, index)", "name, repeat)", Tests(RANKS, "same_global_batch")
    ),
    "buffers not restored between slices": Replacement(
        "engine/step/slices.py", "is_first=not results", "is_first=True", Tests(RANKS, "phases_buffers")
    ),
    "gradients added in any order": Replacement(
        "engine/step/slices.py", "self.group, slices, exact,", "self.group, slices, False,", Tests(ENGINE, "in_a_tree")
    ),
    "short slices compiled": Replacement(
        "engine/step/slices.py",
        "if is_whole and self._compiled_loss",
        "if self._compiled_loss",
        Tests(COMPILE, "same_bits"),
    ),
    "a graph kept after a hook's change": Replacement(
        "engine/step/replay.py",
        ")) != self._conditions:",
        ")) and not self._conditions:",
        Tests(REPLAY, "capturable_task and Switched"),
    ),
    "a replay on the last batch's rows": Replacement(
        "engine/step/replay.py", "overwrite(target, column)", "pass", Tests(REPLAY, "on_and_off and mixup")
    ),
    "a later slice in a graph not started from the snapshot": Replacement(
        "engine/step/snapshot.py",
        "unflatten_into(holders, self._values)",
        "pass",
        Tests(REPLAY, "capturable_task and adamw-Counting"),
    ),
    "a compile mode dropped": Replacement(
        "engine/step/compiling.py", "mode=mode", "mode=None", Tests(COMPILE, "compile_mode")
    ),
    "half precision without autocast": Replacement(
        "engine/runtime.py", "cache_enabled=False", "enabled=False", Tests(ENGINE, "computes_in_its_type")
    ),
    "an fp16 loss not scaled": Replacement(
        "engine/step/slices.py", "loss.total * self.loss_scale.value", "loss.total", Tests(ENGINE, "do_not_underflow")
    ),
    "packed chats attend to each other": Replacement(
        "tasks/readers.py", 'if "positions" in rows:', "if False:", Tests(CHAT, "each_chat_alone and llama")
    ),
    "a changed teacher left out of the checkpoint": Replacement(
        "engine/checkpoint/frozen.py",
        " if not has_changed",
        "",
        Tests(LORA, "a_teacher_is_stored_once and True"),
    ),
    "a reference without init's weights": Replacement(
        "tasks/preferences.py",
        "self.reference.load_state_dict(self.model.state_dict())",
        "pass",
        Tests(CHAT, "dpos_reference"),
    ),
    "a piece's checksum skipped": Replacement(
        "runs/pieces.py",
        "block_checksums(content) != piece.blocks[missing[0] : missing[-1] + 1]",
        "False",
        Tests(PIECES, "damage_sends and flip"),
    ),
    "a sharded update fused": Replacement(
        "optim/optimizer.py", "gradients.regular = False", "pass", Tests("tests/sharding/test_norms.py", "rounds_alike")
    ),
    "kernels left nondeterministic": Replacement(
        "engine/runtime.py",
        "if self.exact:",
        "if False:",
        Tests(ENGINE, "deterministic_kernels"),
    ),
}

# For some tests, the settings that they hold. A kind in brackets stands for all kinds that share its settings.
HELD_SETTINGS = {
    Tests(ENGINE, "ends_at_its_limit"): "train.steps train.epochs train.max_seconds",
    Tests(ENGINE, "cut_into_slices"): "train.batch_size train.micro_batch_size",
    Tests(ENGINE, "computes_in_its_type"): "train.precision",
    Tests(REPLAY, "refused_by_name"): "train.cuda_graphs",
    Tests(ENGINE, "runs_each_block_twice"): "train.activation_checkpointing",
    Tests(ENGINE, "share_of_the_optimizer_state"): "train.shard_optimizer",
    Tests(PIECES, "switched"): "train.shard_model",
    Tests(ENGINE, "a_profile_names"): "train.profile",
    Tests(ENGINE, "test_exact"): "train.exact",
    Tests(ENGINE, "as_many_updates"): "train.max_skipped",
    Tests(DIVERGENCE, "its_own_history"): "train.skip_spikes",
    Tests(DIVERGENCE, "whole_state_of_the_anchor"): "train.rollbacks",
    Tests(DIVERGENCE, "between_anchors"): "train.rollback_every_steps",
    Tests(COMPILE, "same_bits"): "train.compile",
    Tests(IN_PLACE, "random_crops"): "data[webdataset].resized_crop data[webdataset].center_crop",
    Tests(IN_PLACE, "stated_number"): "data[webdataset].skip_damaged data[webdataset].transform",
    Tests(ENGINE, "each_split_is_evaluated"): "eval.every_steps eval.at_start eval.splits eval.final_splits",
    Tests(ENGINE, "limit_on_batches"): "eval.max_batches",
    Tests(ENGINE, "decide_the_best"): "eval.metric eval.mode",
    Tests(OPTIMIZER, "ends_early"): "eval.patience",
    Tests(OPTIMIZER, "raw_weights"): "eval.weights",
    Tests(ENGINE, "saved_and_kept"): """
        checkpoint.every_steps checkpoint.every_epochs checkpoint.every_seconds checkpoint.keep
        checkpoint.keep_every_steps""",
    Tests(OPTIMIZER, "takes_torchs_steps"): """
        optimizer.lr optimizer.weight_decay optimizer[sgd].momentum optimizer[sgd].nesterov optimizer[adam].betas
        optimizer[adam].eps optimizer[rmsprop].alpha optimizer[rmsprop].momentum optimizer[rmsprop].eps""",
    Tests(OPTIMIZER, "muon_is_torchs"): "optimizer[muon].momentum optimizer[muon].betas optimizer[muon].eps",
    Tests(OPTIMIZER, "users_optimizer"): "optimizer.decay optimizer[module:name].args",
    Tests(OPTIMIZER, "clipping"): "optimizer.clip optimizer.clip_kind",
    Tests(OPTIMIZER, "each_phase"): "optimizer.phases",
    Tests(OPTIMIZER, "textbook"): """
        optimizer.groups optimizer.groups.include optimizer.groups.exclude optimizer.groups.lr
        optimizer.groups.lr_factor optimizer.groups.weight_decay""",
    Tests(OPTIMIZER, "misses_exactly"): """
        optimizer.freeze optimizer.freeze.include optimizer.freeze.exclude optimizer.freeze.until_step
        optimizer.freeze.until_epoch optimizer.groups.until_step optimizer.groups.until_epoch""",
    Tests(OPTIMIZER, "begins_at_its_step"): """
        optimizer.average optimizer.average[moving].decay optimizer.average[moving].start_step""",
    Tests(OPTIMIZER, "a_triggered_average"): "optimizer.average[triggered].window",
    Tests(OPTIMIZER, "plateau_outlasts"): "optimizer.schedule[plateau].factor optimizer.schedule[plateau].patience",
    Tests(OPTIMIZER, "schedules_rates"): """
        optimizer.schedule optimizer.schedule.warmup_steps optimizer.schedule.warmup_epochs optimizer.schedule.steps
        optimizer.schedule.epochs optimizer.schedule[epoch_decay].factor optimizer.schedule[epoch_decay].after_epochs
        optimizer.schedule[cosine].final_factor optimizer.schedule[stable_decay].decay_fraction
        optimizer.schedule[stable_decay].final_factor optimizer.schedule[triangular].peak_fraction
        optimizer.schedule[milestones].at_steps optimizer.schedule[milestones].at_fractions
        optimizer.schedule[milestones].at_epochs optimizer.schedule[milestones].factor
        optimizer.schedule[cosine_restarts].period_steps optimizer.schedule[cosine_restarts].period_epochs
        optimizer.schedule[cosine_restarts].period_factor optimizer.schedule[cosine_restarts].factor
        optimizer.schedule[cosine_restarts].final_factor optimizer.schedule[exponential].period_steps
        optimizer.schedule[exponential].period_epochs optimizer.schedule[exponential].factor
        optimizer.schedule[exponential].staircase optimizer.schedule[module:name].args
        optimizer.schedule[module:name].interval""",
    Tests(SAMPLING): "data[images].sampling data[table].sampling data[table].weight_column data[tokens].weights",
    Tests("tests/user_dataset/test_datasets.py", "by_their_weights"): "data[module:name].sampling",
    Tests(PLAIN, "transformers_evaluation"): "task[lm].window model[transformer].heads",
    Tests(TASKS, "asked_length"): "task[lm].sample_tokens",
    Tests(CHAT, "dpos_loss"): "task[dpo].beta",
    Tests(CHAT, "dpo_follows"): "task[dpo].window task[dpo].sample_tokens",
    Tests(CHAT, "each_chat_alone and llama"): "data[chat].pack",
    Tests(LORA, "shape_the_adapters"): """
        model.lora model.lora.rank model.lora.alpha model.lora.dropout model.lora.include model.lora.trainable""",
    Tests("tests/tasks/test_text_tasks.py", "sentence_lstm"): """
        model[sentence_lstm].embedding model[sentence_lstm].hidden model[sentence_lstm].dropout""",
    Tests("tests/tasks/test_gan_encoder.py", "errors_of"): "task[gan_encoder].latent_weight",
    Tests("tests/tasks/test_generation.py", "training_backwards"): "task[lm].reverse",
    Tests(AWD, "scaled_by_its_window"): "task[lm].variable_window",
    Tests(AWD, "penalties"): "task[lm].activation_penalty task[lm].temporal_penalty",
    Tests(TASKS, "augmented_images"): """
        task[classifier].crop_padding task[classifier].flip task[classifier].resized_crop task[classifier].color_jitter
        task[classifier].augmentation task[classifier].augmentation[module:name].args""",
    Tests("tests/tasks/test_augmentation.py", "mixup"): "task[classifier].mixup",
    Tests("tests/tasks/test_classifier.py", "smoothed_and_weighted"): """
        task[classifier].label_smoothing task[classifier].class_weights""",
    Tests(ADVERSARIAL, "trades"): "task[adversarial].loss task[adversarial].trades_beta",
    Tests(ADVERSARIAL, "clean_and_attacked_loss"): "task[adversarial].clean_weight",
    Tests(ADVERSARIAL, "epsilon_ramps"): "task[adversarial].ramp_epochs",
    Tests(ADVERSARIAL, "agree_with_foolbox"): """
        eval.attack eval.attack.epsilon eval.attack.norm eval.attack.step_size eval.attack.random_start
        eval.attack[pgd].steps""",
    Tests(ADVERSARIAL, "restarts_keep"): "eval.attack.restarts",
    Tests(ROBUSTNESS, "with_its_settings"): "eval.attack[apgd].steps eval.attack[apgd].loss",
    Tests(ROBUSTNESS, "plug_in"): "eval.attack[module:name].args",
    Tests(FIDELITY, "decides_the_best"): "eval.features eval.features[module:name].args",
    Tests(FIDELITY, "from_transformers"): "eval.features[huggingface].name",
    Tests("tests/vision/test_inception.py", "saved_images"): "eval.features[inception].weights",
    Tests(CALLBACKS, "lands_on_its_step"): "train.callbacks train.callbacks[module:name].args",
    Tests(GAN, "fisher"): "task[gan].loss task[gan].rho",
    Tests(GAN, "three_losses"): "task[gan].real_smoothing",
    Tests(GAN, "optimizer_and_repeats"): "task[gan].repeats",
    Tests(TASKS, "gans_weight"): "task[gan].penalty_weight task[gan].reconstruction_weight task[gan].kl_weight",
    Tests(ENGINE, "halves_its_scale"): "task[module:name].args",
    Tests(MODELS, "their_shapes and gru"): "model[lstm].hidden model[lstm].layers",
    Tests(MODELS, "their_shapes and transformer"): """
        model[transformer].hidden model[transformer].layers model[transformer].context model[transformer].bias""",
    Tests(MODELS, "their_shapes and llama"): """
        model[llama].hidden model[llama].layers model[llama].heads model[llama].kv_heads model[llama].mlp_hidden""",
    Tests(MODELS, "a_llama_has"): "model[llama].context model[llama].rotary_base",
    Tests(MODELS, "is_tied and llama"): "model[llama].tied",
    Tests(MODELS, "dropout and llama"): "model[llama].dropout",
    Tests(MODELS, "their_shapes and awd"): "model[awd_lstm].embedding model[awd_lstm].hidden model[awd_lstm].layers",
    Tests(MODELS, "their_shapes and resnet"): """
        model[resnet].layers model[resnet].width model[preact_resnet].width model[wide_resnet].layers
        model[wide_resnet].widen""",
    Tests(MODELS, "their_shapes and convnet"): "model[convnet].width model[convnet].hidden",
    Tests(MODELS, "their_shapes and dcgan"): """
        model[dcgan].width model[dcgan].latent model[dcgan].conditional model[dcgan].norm model[dcgan].encoder""",
    Tests(MODELS, "is_tied"): "model[lstm].tied model[transformer].tied model[awd_lstm].tied",
    Tests(MODELS, "dropout"): "model[lstm].dropout model[transformer].dropout model[wide_resnet].dropout",
    Tests(AWD, "each_dropout"): """
        model[awd_lstm].dropout model[awd_lstm].input_dropout model[awd_lstm].layer_dropout
        model[awd_lstm].embedding_dropout model[awd_lstm].weight_drop""",
    Tests(MODELS, "within_the_range"): "model[lstm].init_range",
    Tests(MODELS, "rotary"): "model[transformer].positions",
    Tests(MODELS, "hugging_face"): "model[huggingface].pretrained model[huggingface].size model[huggingface].args",
    Tests("tests/vision/test_timm.py", "reach_timm"): "model[timm].pretrained model[timm].size model[timm].args",
    Tests(MODELS, "users_model"): "model[module:name].args",
}
# These are filled in from other settings if they are unset. Ignored, they read as they would be filled in.
DERIVED_VALUES = {"model[transformer].context": 6, "model[dcgan].norm": "batch", "eval.attack.epsilon": 0.1}


def all_mutations() -> dict[str, Mutation]:
    mutations: dict[str, Mutation] = dict(REPLACEMENTS)
    for tests, settings in HELD_SETTINGS.items():
        for setting in settings.split():
            mutations[f"{setting} ignored"] = IgnoredSetting(setting, tests)
    return mutations


def optional_settings() -> dict[str, tuple[type, str]]:
    """The class and the key of each setting that has a default, under its name in `HELD_SETTINGS`."""
    from raytrain.config.settings import Config  # Not at the top: a test must be the first to import its copy.

    settings = {}
    for name in Config.model_fields:
        settings.update(_settings_below(name, Config.subsection(name), inherited=set()))
    return settings


def _settings_below(name: str, section: Any, inherited: set[str]) -> Iterator[tuple[str, tuple[type, str]]]:
    """Yields the section's own keys, then those of its subsections and kinds."""
    for key, field in section.model_fields.items():
        if key == "kind" or key in inherited or field.is_required():
            continue
        yield f"{name}.{key}", (section, key)
        subsection = section.subsection(key) or section.item_section(key)
        if subsection:
            yield from _settings_below(f"{name}.{key}", subsection, inherited=set())
    if inherited or "kind" not in section.model_fields:
        return
    first_kinds: dict[Any, str] = {}
    for kind, variant in section.kinds().items():
        first_kinds.setdefault(variant, kind)
    for variant, kind in first_kinds.items():
        parent = next(base for base in variant.__mro__[1:] if base is section or base in first_kinds)
        yield from _settings_below(f"{name}[{kind}]", variant, inherited=set(parent.model_fields))


def ignore(setting: str) -> None:
    """Makes a setting read as its default. A property on a class takes precedence over an instance's own value."""
    section, key = optional_settings()[setting]
    default = section.model_fields[key].get_default(call_default_factory=True)
    value = DERIVED_VALUES.get(setting, default)
    setattr(section, key, property(lambda _: value))


class FirstFailure:
    """A pytest plugin that keeps the name and the error of the first test to fail."""

    description: str | None = None

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo) -> None:
        if call.when == "call" and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self.description = f"{item.nodeid} ({call.excinfo.typename})"


def run_tests(copy: Path, tests: Tests) -> str | None:
    """Runs tests on a copy of the repository, and describes the first that fails. It needs a process of its own."""
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    os.environ["PYTHONPATH"] = str(copy)
    failure = FirstFailure()
    with open("pytest.log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    options = ["-x", "--tb=no", "--assert=plain", f"--basetemp={copy.parent / 'runs'}"]
    exit_code = pytest.main([*options, tests.file, "-k", tests.keyword], plugins=[failure])
    if exit_code and not failure.description:
        raise RuntimeError(f"{tests} could not be run:\n{Path('pytest.log').read_text()}")
    return failure.description


def first_failure(mutation: Mutation) -> str | None:
    """Describes the first test that fails under a mutation."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*"))
        mutation.apply(copy / "raytrain")
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            return process.submit(run_tests, copy, mutation.tests).result()


def main() -> None:
    importlib.import_module("torch._dynamo")  # Once, for all the processes that fork from this one.
    survivors = []
    for name, mutation in all_mutations().items():
        if all(word in name for word in sys.argv[1:]):
            failure = first_failure(mutation)
            print(f"{name}: {failure or 'NO TEST FAILS'}", flush=True)
            if failure is None:
                survivors.append(name)
    if survivors:
        sys.exit(f"No test fails for: {', '.join(survivors)}.")


if __name__ == "__main__":
    main()
