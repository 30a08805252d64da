"""Loading a config: its values, its overrides, and the messages for its mistakes."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain import InputError
from raytrain.config.loading import load_config, shipped_configs
from raytrain.config.reference import reference
from raytrain.config.settings import Config
from tests.support.finetuning import files_for
from tests.support.runs import ROOT

BASE = "data:\n  train: a.txt\n"


def load(text, *overrides):
    Path("mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("mine.yaml", overrides)


def refusal(text, *overrides):
    with pytest.raises(InputError) as caught:
        load(text, *overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "optimizer:\n  learning_rate: 1",
            "mine.yaml:4: optimizer.learning_rate is not a setting. Did you mean optimizer.lr?",
        ),
        ("modle:\n  hidden: 1", "mine.yaml:3: modle is not a setting. Did you mean model?"),
        ("model:\n  batch_size: 1", "mine.yaml:4: model.batch_size is not a setting. Did you mean train.batch_size?"),
        ("model:\n  heads: 2", "mine.yaml:4: model.heads is a setting only where model.kind is transformer"),
        ("model:\n  kind: lsmt", "mine.yaml:4: model.kind cannot be 'lsmt'. Did you mean lstm?"),
        ("model:\n  hidden: wide", "mine.yaml:4: model.hidden should be an integer, not 'wide'."),
        ("model:\n  hidden: true", "mine.yaml:4: model.hidden should be a number, not true."),
        ("model:\n  dropout: 1", "mine.yaml:4: model.dropout should be less than 1, not 1."),
        ("train: fast", "mine.yaml:3: train should hold keys and values, not 'fast'."),
        ("model:\n  kind: transformer\n  heads: 7", "mine.yaml:5: model.heads does not fit"),
        ("model:\n  kind: transformer\n  context: 7", "mine.yaml:5: model.context must be at least task.window"),
        ("optimizer:\n  lr: .nan", "mine.yaml:4: optimizer.lr should be"),
        ("optimizer:\n  lr: 1/0", "mine.yaml:4: optimizer.lr should be a number, or a fraction"),
        ("optimizer:\n  schedule:\n    kind: cosine\n    warmup: 3", "mine.yaml:6: optimizer.schedule.warmup is not"),
        ("optimizer:\n  phases:\n    main:\n      lr: -1", "mine.yaml:6: optimizer.phases.main.lr should be greater"),
        ("  valid: {a: 1}", "mine.yaml:3: data.valid.0 should be a string, not {a: 1}."),
        ("  encoding: rot13", "mine.yaml:3: data.encoding cannot be 'rot13'"),
        ("  train: b.txt", "mine.yaml:3: data.train is already set on line 2."),
        ("model:\n\thidden: 1", "mine.yaml:4: this is not YAML"),
        ("run:\n  dir: runs/{optimizer.rl}", "mine.yaml:4: run.dir names {optimizer.rl}, which is no setting"),
        ("run: !!python/object/apply:os.getcwd []", "mine.yaml:3: run has the tag"),
        ("extends: absent", "mine.yaml:3: extends fails: absent is neither a config file nor a shipped config"),
        ("extends: mine.yaml", "mine.yaml:3: extends leads back to mine.yaml"),
    ],
)
def test_a_mistake_is_named_with_its_file_line_and_key(text, message):
    assert message in refusal(BASE + text)


def test_every_mistake_is_reported_at_once():
    lines = refusal(BASE + "model:\n  hiden: 3\ntrain:\n  steps: -1\n", "log.every_steps=0").splitlines()
    assert [line.split(" is")[0].split(" should")[0] for line in lines] == [
        "mine.yaml:4: model.hiden",
        "mine.yaml:6: train.steps",
        "command line: log.every_steps",
    ]


def test_a_mistake_in_an_extended_config_names_that_file():
    Path("base.yaml").write_text(BASE + "model:\n  layers: 0\n")
    assert refusal("extends: base.yaml\n").startswith("base.yaml:4: model.layers")


@pytest.mark.parametrize(("text", "message"), [("", "data.train is missing"), ("- a", "a config is a mapping")])
def test_a_file_that_is_no_config_is_refused(text, message):
    assert message in refusal(text)


def test_an_override_needs_an_equals_sign():
    assert "Write key=value" in refusal(BASE, "train.steps")


@pytest.mark.parametrize(
    "text",
    [
        "#" * (1 << 21),
        "a: " + "[" * 600 + "]" * 600,
        "a: &a [*a]",
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)),
    ],
    ids=["size", "depth", "cycle", "aliases"],
)
def test_a_config_past_the_limits_is_refused(text):
    assert " over " in refusal(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding):
    assert load("data:\r\n  train: café.txt\r\n".encode(encoding)).data.train == ["café.txt"]


def test_numbers_read_as_people_write_them():
    config = load(BASE + "optimizer:\n  lr: 3e-4\n  clip: 5/35\ntrain:\n  steps: 1e5\n", "eval.every_steps=1_000")
    assert (config.optimizer.lr, config.optimizer.clip) == (3e-4, 5 / 35)
    assert (config.train.steps, config.eval.every_steps) == (100_000, 1000)


def test_a_heading_with_nothing_under_it_changes_nothing():
    assert load("extends: demo\nmodel:\n  # hidden: 3\n").model == load_config("demo").model


@pytest.mark.parametrize("text", ["1.10", "007", "true", "2026-01-02", "a: b #c", "$(x) `y`", "*", "@a", "x=y", "---"])
def test_text_in_an_override_stays_text(text):
    config = load(BASE, f"tracking.name={text}", f"tracking.tags.note={text}", f"data.train={text}")
    assert (config.tracking.name, config.tracking.tags, config.data.train) == (text, {"note": text}, [text])


def test_a_number_stays_text_within_a_key_that_takes_one_value_or_several():
    assert load(BASE, "init.source={source: 007}").init.source[0].source == "007"
    table = load(BASE, "task=mine:Task", "data.kind=table", "data.columns={x: [2023, 1.10]}").data
    assert table.columns == {"x": ["2023", "1.10"]}


@given(st.sampled_from(["train.steps", "model.kind", "data.train", "optimizer", "tracking.tags"]), st.text(max_size=12))
def test_any_override_is_taken_or_explained(key, text):
    try:
        assert isinstance(load(BASE, f"{key}={text}"), Config)
    except InputError as error:
        assert "command line" in str(error)  # noqa: PT017


def test_overriding_one_limit_drops_the_other():
    assert load_config("ptb-small", ["train.steps=5"]).train.epochs is None
    assert load_config("shakespeare-gpt", ["train.epochs=5"]).train.steps is None
    both = load_config("ptb-small", ["train.steps=5", "train.epochs=2"]).train
    assert (both.steps, both.epochs) == (5, 2)


def test_overriding_a_kind_drops_only_the_old_kinds_keys():
    config = load_config(
        "shakespeare-gpt", ["model.kind=gru", "optimizer.kind=sgd", "optimizer.schedule.kind=constant"]
    )
    assert (config.model.hidden, config.optimizer.clip, config.optimizer.schedule.warmup_steps) == (384, 1, 100)
    assert not hasattr(config.model, "heads")


def test_overriding_the_training_data_drops_the_other_splits():
    data = load_config("ptb-small", ["data.train=[a.txt, b.txt]"]).data
    assert data.sources() == {"train": ["a.txt", "b.txt"]}
    assert load_config("ptb-small", ["data.valid=v.txt", "data.train=a.txt"]).data.valid == ["v.txt"]


def test_the_run_folder_is_named_after_the_config_or_its_settings():
    assert load("extends: ptb-small\n").run.dir == "runs/mine"
    assert load(BASE, "run.dir=runs/lr-{optimizer.lr}", "optimizer.lr=3e-4").run.dir == "runs/lr-0.0003"


def test_a_config_knows_its_file_and_whether_it_chose_its_run_folder():
    Path("demo.yaml").write_text("extends: demo\n")
    Path("placed.yaml").write_text("extends: demo\nrun: {dir: runs/placed}\n")
    configs = [load_config(source) for source in ("demo.yaml", "mnist", {"extends": "placed.yaml"})]
    assert [config.file for config in configs] == [str(Path("demo.yaml").absolute()), "mnist", None]
    assert [config.has_default_run_dir for config in configs] == [True, True, False]
    assert not load_config("mnist", ["run.dir=runs/mnist"]).has_default_run_dir


def test_a_config_may_extend_the_shipped_one_of_the_same_name():
    Path("demo.yaml").write_text("extends: demo\nmodel: {hidden: 7}\n")
    config = load_config("demo.yaml")
    assert (config.model.hidden, config.data.tokenizer) == (7, "char")


def test_a_phase_overrides_the_shared_optimizer():
    optimizer = load(BASE, "optimizer.clip=2", "optimizer.phases.critic={kind: sgd, lr: 0.5}").optimizer
    critic = optimizer.for_phase("critic")
    other = optimizer.for_phase("other")
    assert (critic.kind, critic.lr, critic.clip, other.kind) == ("sgd", 0.5, 2, "adam")


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_survives_being_stored(name):
    config = load_config(name, [files_for(name)])
    assert Config.model_validate(config.stored_values()).values() == config.values()
    assert config.train.micro_batch_size


def test_stored_settings_hold_no_credentials():
    config = load(BASE, "tracking.uri=https://ann:hunter2@host/", "data.train=https://host/a.txt?Signature=hunter2")
    assert "hunter2" not in str(config.stored_values())


def test_the_reference_page_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference(), "Run `make docs`"
